"""Global `jax.Array`s from the rows that each host has.

The Loader asks a `Placement` which rows to read, and so can feed any sharding. `to_global` gets
rows that are read already, and so needs a sharding that gives each row to exactly one host.
"""

import functools
import math
import os
import threading
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import STRINGS, as_array
from dethost.devices.hosts import compare, has_peers
from dethost.errors import ArgumentError, ArgumentTypeError, ExampleError, ForkError
from dethost.planning.schedule import in_each_microbatch, microbatch_size
from dethost.util import arguments, trees
from dethost.util.lazy import jax
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints

_ANNOUNCE_LOCK = threading.Lock()
_ANNOUNCED_BY_TO_GLOBAL: set[str] = set()
# For each sharding and set of leaves, the shapes at `to_global`'s first call. None after a warning.
_FIRST_SHAPES: dict[Any, list[str] | None] = {}


class Placement:
    """Says which rows of a global batch a host must supply, and puts them on its devices.

    Args:
        sharding: A `NamedSharding`, or a tree prefix of the batch with them for leaves.
        announced: Remembers which left-out leaves have been logged, so that each is logged once.
            With None, they are left out in silence.
        has_mask: Whether batches have a padding mask, which does not count as a feature.
        microbatches: The length of an extra first axis, which is not sharded.
    """

    def __init__(
        self,
        sharding: Any,
        *,
        announced: set[str] | None,
        has_mask: bool,
        microbatches: int | None = None,
    ) -> None:
        self._prefix = tuple(sharding) if isinstance(sharding, list) else sharding
        self.shardings = trees.leaves(self._prefix)
        if not self.shardings or not all(map(_is_named_sharding, self.shardings)):
            raise ArgumentTypeError(
                "sharding must be a jax.sharding.NamedSharding, or a tree prefix of the batch with "
                f"them for leaves, not {sharding!r:.120}."
            )
        if any(each.spec.unreduced for each in self.shardings):
            raise ArgumentError(
                f"The sharding {sharding!r:.200} has unreduced axes, over which JAX would add up "
                "the copies of each row. Leave them out."
            )
        self._announced = announced
        self._has_mask = has_mask
        self._microbatches = microbatches
        self._pid = os.getpid()
        self._rows_by_batch_size: dict[int, dict[int, Ints]] = {}

    @property
    def spans_all_hosts(self) -> bool:
        """Whether every host of the job has a device in the shardings."""
        hosts = {device.process_index for each in self.shardings for device in each.device_set}
        return len(hosts) == int(jax.process_count())

    def rows_of_hosts(self, batch_size: int) -> Mapping[int, Ints]:
        """Returns, in ascending order, every row that a device of each host holds of any leaf."""
        if batch_size not in self._rows_by_batch_size:
            runs_by_host: dict[int, set[range]] = {}
            for sharding in self.shardings:
                shards = _shard_count(sharding, 0)
                size = microbatch_size(batch_size, self._microbatches, shards, "devices")
                for host, runs in _runs_by_host(sharding, size).items():
                    runs_by_host.setdefault(host, set()).update(runs)
            self._rows_by_batch_size[batch_size] = {
                host: in_each_microbatch(_rows_in(runs), size, batch_size)
                for host, runs in sorted(runs_by_host.items())
            }
        return self._rows_by_batch_size[batch_size]

    def rows(self, batch_size: int) -> Ints:
        """Returns the rows that this host must supply, in ascending order."""
        if os.getpid() != self._pid:
            raise ForkError.of("JAX was started")
        rows = self.rows_of_hosts(batch_size).get(jax.process_index())
        if rows is None:
            raise ArgumentError(
                f"The sharding has no device of host {jax.process_index()}. Iterate only on "
                "the hosts of its mesh."
            )
        return rows

    def place(self, batch: Tree, batch_size: int) -> Tree:
        """Makes global arrays of a batch that holds `rows(batch_size)`. Objects are left out."""
        numbers, objects = split_off_objects(batch)
        self._announce_left_out(objects, trees.leaves(numbers))
        shardings = dict(_shardings_by_path(self._prefix, numbers, ()))
        arrays = [
            self._place_leaf(trees.name_of(path), leaf, shardings[path], batch_size)
            for path, leaf in trees.flatten(numbers)
        ]
        return trees.unflatten(numbers, arrays)

    def _announce_left_out(self, objects: Tree, kept: list[np.ndarray]) -> None:
        """Warns once of the leaves that are left out, or raises if no feature remains."""
        left_out = trees.flatten(objects)
        if self._announced is None or not left_out:
            return
        keeps_only_mask = self._has_mask and [leaf.dtype for leaf in kept] == [bool]
        is_empty = not kept or keeps_only_mask
        paths = repr([path for path, _ in left_out])
        with _ANNOUNCE_LOCK:
            if paths in self._announced and not is_empty:
                return
            self._announced.add(paths)
        listed = ", ".join(_describe_objects(path, leaf) for path, leaf in left_out)
        message = f"Devices hold only numbers, so the batches leave out {listed}"
        hint = "The Loader gives them with iterate(with_host_data=True)."
        if is_empty:
            raise ArgumentError(
                f"{message}, and no feature is left. Make arrays, dicts, tuples or registered "
                f"pytrees of them in preprocess_fn. {hint}"
            )
        logging.warning("%s. %s", message, hint)

    def _place_leaf(self, name: str, leaf: np.ndarray, sharding: Any, batch_size: int) -> Any:
        rows = self.rows(batch_size)
        if leaf.shape[:1] != rows.shape:
            raise ArgumentError(
                f"The leaf {name!r} has the shape {leaf.shape}, but a global array needs this "
                f"host's {len(rows)} rows on axis 0. Keep them there in batch_fn."
            )
        sharding = _for_rank(sharding, leaf.ndim)
        _check_divisible(name, leaf, sharding)
        leaf = _in_device_dtype(name, leaf)
        row_shape = leaf.shape[1:]
        global_shape = (batch_size, *row_shape)
        row_axis = 0
        if self._microbatches:
            count = self._microbatches
            leaf = leaf.reshape(count, len(rows) // count, *row_shape)
            global_shape = (count, batch_size // count, *row_shape)
            row_axis = 1
            sharding = _with_axes(sharding, (None, *_axes(sharding.spec)))

        def shard_at(global_index: Any) -> np.ndarray:
            run = range(global_shape[row_axis])[global_index[row_axis]]
            start = int(np.searchsorted(rows, run.start))
            index = list(global_index)
            index[row_axis] = slice(start, start + len(run))
            shard: np.ndarray = leaf[tuple(index)]
            return shard

        # The global shape is always given: JAX's guess is wrong where hosts hold the same rows.
        with jax.transfer_guard("allow"):  # JAX takes this for a transfer that nobody asked for.
            return jax.make_array_from_callback(global_shape, sharding, shard_at)


def to_global(batch: Tree, sharding: Any) -> Tree:
    """Makes global `jax.Array`s of each host's batch from `create_dataset`.

    The first axes of the hosts' batches together are the first axis of the result. String leaves
    are left out. All hosts must call it with batches of the same shapes. They compare those at the
    first call, and a later change gets a warning.

    >>> import numpy as np
    >>> mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    >>> rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    >>> to_global({"x": np.ones((8, 3))}, rows)["x"].shape
    (8, 3)

    Args:
        batch: This host's batch, of NumPy arrays or TensorFlow tensors.
        sharding: A `NamedSharding`, or a tree prefix of them. It must give each row to one host
            only, since under host shares no two hosts have the same examples.
    """
    batch = trees.map_leaves(as_array, trees.tupled(batch))
    first_axes = {leaf.shape[:1] for leaf in trees.leaves(batch)}
    if len(first_axes) != 1 or () in first_axes:
        raise ArgumentError(
            "to_global needs leaves with one common first axis, but theirs are "
            f"{sorted(first_axes)}. Give create_dataset its batch_dims."
        )
    (host_batch_size,) = first_axes.pop()
    placement = Placement(sharding, announced=_ANNOUNCED_BY_TO_GLOBAL, has_mask=False)
    if len({_host_boundaries(each) for each in placement.shardings}) > 1:
        raise ArgumentError(
            "The shardings give a host other rows of some leaves than of others, so examples "
            "would be torn apart. Cut the first axis of every leaf among the hosts alike."
        )
    if has_peers():
        _check_shapes(batch, tuple(placement.shardings))
    return placement.place(batch, host_batch_size * jax.process_count())


def _check_shapes(batch: Tree, shardings: tuple[Any, ...]) -> None:
    """Compares shapes among the hosts at the first call, and with the first call from then on.

    Comparing among the hosts at every call would make each step wait for the one before.
    """
    leaves = {trees.name_of(path): x for path, x in trees.flatten(batch) if x.dtype != object}
    shapes = sorted(f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items())
    key = (shardings, frozenset(leaves))
    # From another thread, a collective could cross with those of the training step.
    if key not in _FIRST_SHAPES and threading.current_thread() is threading.main_thread():
        compare({"the shape of to_global's batch": shapes})
    first_shapes = _FIRST_SHAPES.setdefault(key, shapes)
    if first_shapes is not None and first_shapes != shapes:
        _FIRST_SHAPES[key] = None
        logging.warning(
            "to_global got %s after %s. Unless every host's batch changed alike, the global array "
            "is wrong. Give variable lengths a fixed shape in Padding.shapes.",
            shapes,
            first_shapes,
        )


@functools.lru_cache(maxsize=64)
def _host_boundaries(sharding: Any) -> tuple[tuple[Fraction, int], ...]:
    """Returns each fraction of the batch at which another host's rows begin, with that host.

    It refuses a sharding that does not divide the rows among all hosts, evenly and disjointly.
    """
    # One row for each shard of the first axis is enough to see who holds what.
    count = _shard_count(sharding, 0)
    starts_by_host = {
        host: sorted(run.start for run in runs)
        for host, runs in sorted(_runs_by_host(sharding, count).items())
    }
    host_count = int(jax.process_count())
    is_even = all(len(starts) * host_count == count for starts in starts_by_host.values())
    if len(starts_by_host) != host_count or not is_even:
        listed = dict(list(starts_by_host.items())[:4])
        raise ArgumentError(
            f"Host shares cannot feed the sharding {sharding.spec} on the mesh "
            f"{dict(sharding.mesh.shape)}: each of the {host_count} hosts must hold rows of its "
            f"own, but they hold these of the {count} pieces of a batch: {listed}. Use a mesh "
            "whose batch axis spans all hosts, or Loader.iterate(sharding=...), which feeds any "
            "mesh."
        )
    shards = sorted((start, host) for host, starts in starts_by_host.items() for start in starts)
    boundaries: list[tuple[Fraction, int]] = []
    for start, host in shards:
        if not boundaries or boundaries[-1][1] != host:
            boundaries.append((Fraction(start, count), host))
    return tuple(boundaries)


def split_off_objects(tree: Tree) -> tuple[Tree, Tree]:
    """Returns the tree without its leaves of strings and other objects, and with only those.

    >>> split_off_objects({"id": np.array(["a"], object), "x": np.array([1])})
    ({'x': array([1])}, {'id': array(['a'], dtype=object)})
    """
    return _filter_leaves(tree, objects=False), _filter_leaves(tree, objects=True)


def _filter_leaves(tree: Tree, *, objects: bool) -> Tree:
    """Keeps either the arrays of objects, or the others."""
    branches = trees.children(tree)
    if branches is None:
        return tree if (tree.dtype == object) == objects else None
    if not isinstance(tree, Mapping):
        # A tuple gets a None for each leaf that goes, so that its places keep their meaning.
        children = [_filter_leaves(child, objects=objects) for _, child in branches]
        return trees.rebuild(tree, children)
    kept = {}
    for key, child in branches:
        filtered = _filter_leaves(child, objects=objects)
        # A branch that never had a leaf stays with the numbers.
        if trees.leaves(filtered) or (not objects and not trees.leaves(child)):
            kept[key] = filtered
    return kept


def _describe_objects(path: Path, leaf: np.ndarray) -> str:
    types = set(map(type, leaf.flat))
    names = sorted({each.__name__ for each in types if not issubclass(each, STRINGS)})
    return f"{trees.name_of(path)!r} ({', '.join(names) or 'strings'})"


def _in_device_dtype(name: str, leaf: np.ndarray) -> np.ndarray:
    """Narrows integers as JAX would, but refuses a value that wraps around."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if leaf.dtype.kind not in "iu" or dtype == leaf.dtype:
        return leaf
    narrow = leaf.astype(dtype)
    wrapped = leaf[narrow != leaf]
    if wrapped.size:
        raise ExampleError(
            f"The leaf {name!r} holds {wrapped[0]}, which would wrap to {narrow.dtype} on a "
            "device. Enable jax_enable_x64, or leave the leaf out or make it a string in "
            "preprocess_fn."
        )
    return narrow


def _check_divisible(name: str, leaf: np.ndarray, sharding: Any) -> None:
    for axis, length in enumerate(leaf.shape[1:], 1):
        count = _shard_count(sharding, axis)
        if length % count:
            raise ArgumentError(
                f"Axis {axis} of the leaf {name!r} has the length {length}, which cannot be "
                f"divided among {count} devices. Pad it, or give this leaf its own sharding."
            )


def _shardings_by_path(prefix: Any, node: Tree, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf's path with the sharding that the tree prefix gives it."""
    if _is_named_sharding(prefix) or not trees.leaves(node):
        for leaf_path, _ in trees.flatten(node, path):
            yield leaf_path, prefix
        return
    branches = trees.children(node)
    prefixes = dict(trees.children(prefix) or ())
    if branches is None or not prefixes:
        raise ArgumentError(
            f"sharding= has no NamedSharding for {trees.name_of(path)!r}. Give one for every leaf "
            "of the batch, the mask included, or one for the whole batch."
        )
    for position, (key, child) in enumerate(branches):
        # A plain tuple of shardings also serves for a named tuple.
        by_position = prefixes.get(position) if isinstance(node, tuple) else None
        yield from _shardings_by_path(prefixes.get(key, by_position), child, (*path, key))


def _is_named_sharding(value: Any) -> bool:
    return isinstance(value, jax.sharding.NamedSharding)


def _axes(spec: Any) -> tuple[Any, ...]:
    # Newer versions of JAX refuse to iterate over a spec that has reduced axes.
    return tuple(getattr(spec, "partitions", spec))


def _with_axes(sharding: Any, axes: tuple[Any, ...]) -> Any:
    return sharding.update(spec=sharding.spec.update(partitions=axes))


def _for_rank(sharding: Any, rank: int) -> Any:
    """Drops the axes of the spec that an array of this rank does not have."""
    if len(sharding.spec) <= rank:
        return sharding
    return _with_axes(sharding, _axes(sharding.spec)[:rank])


def _shard_count(sharding: Any, axis: int) -> int:
    """Returns into how many shards an array's axis is cut."""
    axes = _axes(sharding.spec)
    if axis >= len(axes) or not axes[axis]:
        return 1
    mesh_axes = axes[axis] if isinstance(axes[axis], tuple) else [axes[axis]]
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes)


def _runs_by_host(sharding: Any, batch_size: int) -> dict[int, set[range]]:
    """Returns the runs of rows that each host's devices hold."""
    count = _shard_count(sharding, 0)
    if batch_size % count:
        raise ArgumentError(arguments.indivisible_message(batch_size, count, "devices"))
    runs: dict[int, set[range]] = {}
    for device, (rows,) in _for_rank(sharding, 1).devices_indices_map((batch_size,)).items():
        runs.setdefault(device.process_index, set()).add(range(batch_size)[rows])
    return runs


def _rows_in(runs: set[range]) -> Ints:
    return np.unique(np.concatenate([np.arange(run.start, run.stop) for run in runs]))
