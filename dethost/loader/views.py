"""Views: which rows of each global batch a host makes, and in what form it hands them out."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import numpy as np

from dethost.devices.placement import Placement, split_off_objects
from dethost.errors import ArgumentError
from dethost.planning.order import Order
from dethost.planning.plan import host_rows
from dethost.planning.schedule import in_each_microbatch, microbatch_size
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import Ints


class View(Protocol):
    """One host's part in every step. The engine makes its `rows`, and it delivers them."""

    @property
    def host(self) -> Hashable:
        """Tells hosts apart, since one Loader can make the batches of several."""

    def rows(self, batch_size: int) -> Ints:
        """Returns the ascending rows to make, or refuses the batch size."""

    def joined_rows(self, batch_size: int) -> Mapping[int, Ints]:
        """Returns the rows of the hosts whose batches become one global array, if any."""

    @property
    def batch_dims(self) -> tuple[int, ...]:
        """The leading axes that `batch_fn` sees, if they are not just the rows."""

    @property
    def microbatches(self) -> int | None:
        """Into how many parts a global batch is cut, of each of which the host has some rows."""

    def deliver(self, batch: Tree, batch_size: int) -> Any:
        """Turns a finished batch of this host's rows into what the iterator yields."""


@dataclasses.dataclass(frozen=True)
class HostView:
    """A host's run of rows, as NumPy arrays.

    Attributes:
        host: The host's id, and the number of hosts.
        dims: The user's `batch_dims`, which describe one microbatch if there are several.
    """

    host: tuple[int, int]
    dims: tuple[int, ...] = ()
    with_host_data: bool = False
    microbatches: int | None = None

    @property
    def host_count(self) -> int:
        return self.host[1]

    @property
    def batch_dims(self) -> tuple[int, ...]:
        return () if self.microbatches else self.dims

    def rows(self, batch_size: int) -> Ints:
        size = microbatch_size(batch_size, self.microbatches, self.host_count, "hosts")
        rows = host_rows(size, *self.host)
        if self.dims and math.prod(self.dims) != len(rows):
            each = " in each microbatch" if self.microbatches else ""
            raise ArgumentError(
                f"batch_dims={list(self.dims)} holds {math.prod(self.dims)} rows, but each of "
                f"{self.host_count} hosts gets {len(rows)} of global_batch_size={batch_size}"
                f"{each}. Choose batch_dims whose product is {len(rows)}."
            )
        return in_each_microbatch(np.arange(rows.start, rows.stop), size, batch_size)

    def joined_rows(self, batch_size: int) -> Mapping[int, Ints]:
        return {}

    def deliver(self, batch: Tree, batch_size: int) -> Any:
        if not self.with_host_data and not self.microbatches:
            return batch
        rows = with_batch_dims(self.rows(batch_size), self.batch_dims)
        if self.microbatches:
            batch, rows = _split_into_microbatches(
                batch, rows, (self.microbatches, *(self.dims or [-1]))
            )
        if not self.with_host_data:
            return batch
        numbers, objects = split_off_objects(batch)
        return numbers, _host_data(objects, rows)


class MeshView:
    """The rows that this host's devices hold, as global `jax.Array`s."""

    host = "mesh"
    batch_dims = ()

    def __init__(
        self,
        sharding: Any,
        with_host_data: bool,
        announced: set[str],
        has_mask: bool,
        microbatches: int | None,
    ) -> None:
        self.microbatches = microbatches
        self._placement = Placement(
            sharding,
            announced=None if with_host_data else announced,
            has_mask=has_mask,
            microbatches=microbatches,
        )
        self.spans_all_hosts = self._placement.spans_all_hosts
        self._with_host_data = with_host_data

    def rows(self, batch_size: int) -> Ints:
        return self._placement.rows(batch_size)

    def joined_rows(self, batch_size: int) -> Mapping[int, Ints]:
        return self._placement.rows_of_hosts(batch_size)

    def deliver(self, batch: Tree, batch_size: int) -> Any:
        arrays = self._placement.place(batch, batch_size)
        if not self._with_host_data:
            return arrays
        _, objects = split_off_objects(batch)
        rows = self.rows(batch_size).copy()
        if self.microbatches:
            objects, rows = _split_into_microbatches(objects, rows, (self.microbatches, -1))
        return arrays, _host_data(objects, rows)


def rows_by_size(view: View, order: Order, start_step: int) -> dict[int, Ints]:
    """Returns a view's rows at each batch size from a step on, or refuses a size."""
    rows: dict[int, Ints] = {}
    for bucket, size in order.shapes(start_step):
        try:
            rows[size] = rows[size] if size in rows else view.rows(size)
        except ArgumentError as error:
            if not order.has_buckets:
                raise
            # Host counts that suit this size alone would be bad advice.
            problem = str(error).partition(" To keep these batches")[0]
            raise type(error)(
                f"In the bucket {order.names[bucket]!r}: {problem} Buckets(batch_sizes=...) sets "
                "each bucket's global batch size."
            ) from None
    return rows


def with_batch_dims(rows: np.ndarray, batch_dims: tuple[int, ...]) -> np.ndarray:
    """Gives an array of rows these leading axes in place of its first, if there are any."""
    return rows.reshape(*batch_dims, *rows.shape[1:]) if batch_dims else rows


def _split_into_microbatches(batch: Tree, rows: Ints, dims: tuple[int, ...]) -> tuple[Tree, Ints]:
    """Gives a batch and its row numbers the leading axes of microbatches."""
    for path, leaf in trees.flatten(batch):
        if leaf.shape[:1] != rows.shape:
            raise ArgumentError(
                f"The leaf {trees.name_of(path)!r} has the shape {leaf.shape}, but microbatches "
                f"need this host's {len(rows)} rows on axis 0. Keep them there in batch_fn."
            )
    rows = rows.reshape(dims)
    return trees.map_leaves(lambda leaf: with_batch_dims(leaf, rows.shape), batch), rows


def _host_data(objects: Tree, rows: np.ndarray) -> dict[str, Any]:
    """Returns the string leaves under their names, with the global row numbers as `"rows"`."""
    if not trees.leaves(objects):
        return {"rows": rows}
    data = objects if isinstance(objects, dict) else {"example": objects}
    if "rows" in data:
        raise ArgumentError(
            "A string feature is named 'rows', like the row numbers in host_data. Rename it in "
            "preprocess_fn."
        )
    return {**data, "rows": rows}
