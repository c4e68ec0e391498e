"""Global arrays from host shares."""

import functools
import itertools
import threading
from fractions import Fraction
from typing import Any

from absl import logging

from dethost.batching.columns import as_array
from dethost.devices import agreement
from dethost.devices.placement import Placement, cuts_of, rows_by_host
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.lazy import jax
from dethost.util.trees import Tree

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
    if agreement.has_peers():
        _check_shapes(batch, tuple(placement.shardings))
    return placement.place(batch, own * jax.process_count())


def _check_shapes(batch: Tree, shardings: tuple[Any, ...]) -> None:
    """Comparing at every call would make each step wait for the one before."""
    leaves = {trees.name_of(path): x for path, x in trees.flatten(batch) if x.dtype != object}
    shapes = sorted(f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items())
    key = shardings, frozenset(leaves)
    # From another thread, a collective could cross with those of the training step.
    if key not in _FIRST_SHAPES and threading.current_thread() is threading.main_thread():
        agreement.compare({"the shape of to_global's batch": shapes})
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
