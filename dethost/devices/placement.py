"""Global `jax.Array`s from the rows that each host has."""

import functools
import itertools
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

_ANNOUNCING = threading.Lock()


def split_off_objects(tree: Tree) -> tuple[Tree, Tree]:
    """Returns the tree without its leaves of strings and other objects, and with only those.

    >>> split_off_objects({"id": np.array(["a"], object), "x": np.array([1])})
    ({'x': array([1])}, {'id': array(['a'], dtype=object)})
    """
    return _only(tree, objects=False), _only(tree, objects=True)


def _only(tree: Tree, *, objects: bool) -> Tree:
    branches = trees.children(tree)
    if branches is None:
        return tree if (tree.dtype == object) == objects else None
    kept = [_only(child, objects=objects) for _, child in branches]
    if not isinstance(tree, Mapping):
        return trees.rebuild(tree, kept)  # A tuple's places keep their meaning.
    return {
        key: own
        for (key, child), own in zip(branches, kept, strict=True)
        if trees.leaves(own) or not (objects or trees.leaves(child))
    }


def _described(path: Path, leaf: np.ndarray) -> str:
    others = {kind.__name__ for kind in set(map(type, leaf.flat)) if not issubclass(kind, STRINGS)}
    return f"{trees.name_of(path)!r} ({', '.join(sorted(others)) or 'strings'})"


def _axes(spec: Any) -> tuple[Any, ...]:
    # Newer versions of JAX refuse to iterate over a spec that has reduced axes.
    return tuple(getattr(spec, "partitions", spec))


def _for_rank(sharding: Any, rank: int) -> Any:
    if len(sharding.spec) <= rank:
        return sharding
    return _with_axes(sharding, _axes(sharding.spec)[:rank])


def _with_axes(sharding: Any, axes: tuple[Any, ...]) -> Any:
    return sharding.update(spec=sharding.spec.update(partitions=axes))


def cuts_of(sharding: Any, axis: int) -> int:
    """Returns into how many pieces an axis is cut."""
    names = (*_axes(sharding.spec), *[None] * (axis + 1))[axis] or ()
    return math.prod(
        sharding.mesh.shape[n] for n in (names if isinstance(names, tuple) else [names])
    )


def rows_by_host(sharding: Any, batch_size: int) -> dict[int, set[range]]:
    """Returns the runs of rows that each host's devices hold."""
    if batch_size % (count := cuts_of(sharding, 0)):
        raise ArgumentError(arguments.indivisible(batch_size, count, "devices"))
    found: dict[int, set[range]] = {}
    for device, (rows,) in _for_rank(sharding, 1).devices_indices_map((batch_size,)).items():
        found.setdefault(device.process_index, set()).add(range(batch_size)[rows])
    return found


def _rows_in(runs: set[range]) -> Ints:
    return np.unique(np.concatenate([np.arange(run.start, run.stop) for run in runs]))


class Placement:
    """Puts batches on the devices of one `NamedSharding`, or of a tree prefix of them."""

    def __init__(
        self,
        sharding: Any,
        *,
        announced: set[str] | None,
        has_mask: bool,
        microbatches: int | None = None,
    ) -> None:
        """`announced` collects the leaves that were logged as left out. With None, none is."""
        self._prefix = tuple(sharding) if isinstance(sharding, list) else sharding
        self.shardings = trees.leaves(self._prefix)
        if not self.shardings or not all(
            isinstance(each, jax.sharding.NamedSharding) for each in self.shardings
        ):
            raise ArgumentTypeError(
                "sharding must be a jax.sharding.NamedSharding, or a tree prefix of the batch with "
                f"them for leaves, not {sharding!r:.120}."
            )
        if any(each.spec.unreduced for each in self.shardings):
            raise ArgumentError(
                f"The sharding {sharding!r:.200} has unreduced axes, over which JAX would add up "
                "the copies of each row. Leave them out."
            )
        self._rows: dict[int, dict[int, Ints]] = {}
        self._announced, self._has_mask = announced, has_mask
        self._process, self._microbatches = os.getpid(), microbatches

    @property
    def spans_all_hosts(self) -> bool:
        hosts = {device.process_index for each in self.shardings for device in each.device_set}
        return len(hosts) == int(jax.process_count())

    def rows_of_hosts(self, batch_size: int) -> Mapping[int, Ints]:
        """Returns, in ascending order, every row that a device of each host holds of any leaf."""
        if batch_size not in self._rows:
            runs: dict[int, set[range]] = {}
            for sharding in self.shardings:
                cuts = cuts_of(sharding, 0)
                size = microbatch_size(batch_size, self._microbatches, cuts, "devices")
                for host, own in rows_by_host(sharding, size).items():
                    runs.setdefault(host, set()).update(own)
            self._rows[batch_size] = {
                host: in_each_microbatch(_rows_in(own), size, batch_size)
                for host, own in sorted(runs.items())
            }
        return self._rows[batch_size]

    def rows(self, batch_size: int) -> Ints:
        if os.getpid() != self._process:
            raise ForkError.of("JAX was started")
        if (rows := self.rows_of_hosts(batch_size).get(jax.process_index())) is None:
            raise ArgumentError(
                f"The sharding has no device of host {jax.process_index()}. Iterate only on "
                "the hosts of its mesh."
            )
        return rows

    def place(self, batch: Tree, batch_size: int) -> Tree:
        """Returns global arrays of a batch that holds `rows(batch_size)`, less its objects."""
        numbers, objects = split_off_objects(batch)
        self._announce(objects, trees.leaves(numbers))
        shardings = dict(_matched(self._prefix, numbers, ()))
        arrays = [
            self._global(trees.name_of(path), leaf, shardings[path], batch_size)
            for path, leaf in trees.flatten(numbers)
        ]
        return trees.unflatten(numbers, arrays)

    def _announce(self, objects: Tree, kept: list[np.ndarray]) -> None:
        leaves = trees.flatten(objects)
        if self._announced is None or not leaves:
            return
        is_empty = not kept or (self._has_mask and [leaf.dtype for leaf in kept] == [bool])
        names = repr([path for path, _ in leaves])
        with _ANNOUNCING:
            if names in self._announced and not is_empty:
                return
            self._announced.add(names)
        message = (
            "Devices hold only numbers, so the batches leave out "
            f"{', '.join(_described(*pair) for pair in leaves)}"
        )
        hint = "The Loader gives them with iterate(with_host_data=True)."
        if is_empty:
            raise ArgumentError(
                f"{message}, and no feature is left. Make arrays, dicts, tuples or registered "
                f"pytrees of them in preprocess_fn. {hint}"
            )
        logging.warning("%s. %s", message, hint)

    def _global(self, name: str, leaf: np.ndarray, sharding: Any, batch_size: int) -> Any:
        rows = self.rows(batch_size)
        if leaf.shape[:1] != rows.shape:
            raise ArgumentError(
                f"The leaf {name!r} has the shape {leaf.shape}, but a global array needs this "
                f"host's {len(rows)} rows on axis 0. Keep them there in batch_fn."
            )
        sharding = _for_rank(sharding, leaf.ndim)
        for axis, length in enumerate(leaf.shape[1:], 1):
            if length % (count := cuts_of(sharding, axis)):
                raise ArgumentError(
                    f"Axis {axis} of the leaf {name!r} has the length {length}, which cannot be "
                    f"divided among {count} devices. Pad it, or give this leaf its own sharding."
                )
        leaf, shape, axis = _narrowed(name, leaf), (batch_size, *leaf.shape[1:]), 0
        if count := self._microbatches or 0:
            leaf = leaf.reshape(count, len(rows) // count, *shape[1:])
            shape, axis = (count, batch_size // count, *shape[1:]), 1
            sharding = _with_axes(sharding, (None, *_axes(sharding.spec)))

        def piece(index: Any) -> np.ndarray:
            run = range(shape[axis])[index[axis]]
            start = int(np.searchsorted(rows, run.start))
            own: np.ndarray = leaf[*index[:axis], start : start + len(run), *index[axis + 1 :]]
            return own

        # The global shape is always given: JAX's guess is wrong where hosts hold the same rows.
        with jax.transfer_guard("allow"):  # JAX takes this for a transfer that nobody asked for.
            return jax.make_array_from_callback(shape, sharding, piece)


def _narrowed(name: str, leaf: np.ndarray) -> np.ndarray:
    on_device = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if leaf.dtype.kind not in "iu" or on_device == leaf.dtype:
        return leaf
    narrow = leaf.astype(on_device)
    if (wrapped := leaf[narrow != leaf]).size:
        raise ExampleError(
            f"The leaf {name!r} holds {wrapped[0]}, which would wrap to {narrow.dtype} on a "
            "device. Enable jax_enable_x64, or leave the leaf out or make it a string in "
            "preprocess_fn."
        )
    return narrow


def _matched(prefix: Any, node: Tree, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf's path with its sharding."""
    if isinstance(prefix, jax.sharding.NamedSharding) or not trees.leaves(node):
        yield from ((leaf, prefix) for leaf, _ in trees.flatten(node, path))
        return
    branches, given = trees.children(node), dict(trees.children(prefix) or ())
    if branches is None or not given:
        raise ArgumentError(
            f"sharding= has no NamedSharding for {trees.name_of(path)!r}. Give one for every leaf "
            "of the batch, the mask included, or one for the whole batch."
        )
    for place, (key, child) in enumerate(branches):
        own = given.get(key, given.get(place) if isinstance(node, tuple) else None)
        yield from _matched(own, child, (*path, key))


_ANNOUNCED: set[str] = set()
# For each sharding and set of leaves, their shapes at the first call. None after a warning.
_FIRST_SHAPES: dict[Any, list[str] | None] = {}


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
        sharding: A `NamedSharding`, or a tree prefix of them. It must give each host rows of its
            own, since under host shares no two hosts have the same examples.
    """
    batch = trees.map_leaves(as_array, trees.tupled(batch))
    lengths = {leaf.shape[:1] for leaf in trees.leaves(batch)}
    if len(lengths) != 1 or () in lengths:
        raise ArgumentError(
            f"to_global needs leaves with one common first axis, but theirs are {sorted(lengths)}. "
            "Give create_dataset its batch_dims."
        )
    ((own,),) = lengths
    placement = Placement(sharding, announced=_ANNOUNCED, has_mask=False)
    if len({_owners(each) for each in placement.shardings}) > 1:
        raise ArgumentError(
            "The shardings give a host other rows of some leaves than of others, so examples "
            "would be torn apart. Cut the first axis of every leaf among the hosts alike."
        )
    if has_peers():
        _check_shapes(batch, tuple(placement.shardings))
    return placement.place(batch, own * jax.process_count())


def _check_shapes(batch: Tree, shardings: tuple[Any, ...]) -> None:
    """Comparing at every call would make each step wait for the one before."""
    leaves = {trees.name_of(path): x for path, x in trees.flatten(batch) if x.dtype != object}
    shapes = sorted(f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items())
    key = shardings, frozenset(leaves)
    # From another thread, a collective could cross with those of the training step.
    if key not in _FIRST_SHAPES and threading.current_thread() is threading.main_thread():
        compare({"the shape of to_global's batch": shapes})
    if (first := _FIRST_SHAPES.setdefault(key, shapes)) not in (None, shapes):
        _FIRST_SHAPES[key] = None
        logging.warning(
            "to_global got %s after %s. Unless every host's batch changed alike, the global array "
            "is wrong. Give variable lengths a fixed shape in Padding.shapes.",
            *(shapes, first),
        )


@functools.lru_cache(maxsize=64)
def _owners(sharding: Any) -> tuple[tuple[Fraction, int], ...]:
    """Returns where in a batch each host's runs begin, if every row has one host."""
    # One row for each piece of the first axis is enough to see who holds what.
    count = cuts_of(sharding, 0)
    held = rows_by_host(sharding, count)
    hosts = int(jax.process_count())
    if len(held) != hosts or any(len(runs) * hosts != count for runs in held.values()):
        rows = {host: sorted(run.start for run in runs) for host, runs in sorted(held.items())[:4]}
        raise ArgumentError(
            f"Host shares cannot feed the sharding {sharding.spec} on the mesh "
            f"{dict(sharding.mesh.shape)}: each of the {hosts} hosts must hold rows of its own, "
            f"but they hold these of the {count} pieces of a batch: {rows}. Use a mesh whose batch "
            "axis spans all hosts, or Loader.iterate(sharding=...), which feeds any mesh."
        )
    owners = sorted(
        (Fraction(run.start, count), host) for host, runs in held.items() for run in runs
    )
    return tuple(next(alike) for _, alike in itertools.groupby(owners, lambda owner: owner[1]))
