"""Some examples of another source."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import ArgumentTypeError, OutOfRangeError
from dethost.planning.packing import PackRules
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import Reader, Wrapper
from dethost.sources.slicers import SelectedSlicer, Slicer
from dethost.sources.traits import digest
from dethost.util.vectors import Ints


class Selection(Wrapper):
    def __init__(self, reader: Reader, indices: Any) -> None:
        self._indices: Ints = _as_indices(indices, len(reader))
        if isinstance(reader, Selection):
            self._indices, reader = reader._indices[self._indices], reader._reader
        super().__init__(reader)
        self.part_boundaries = ()

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: Ints) -> Stored:
        return self._reader.read(self._indices[indices])

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._reader.read_within(self._indices[indices], most_bytes)

    def underlying(self, indices: Ints) -> tuple[Reader, Ints]:
        return self._reader.underlying(self._indices[indices])

    def slicer(self, rules: PackRules) -> Slicer | None:
        whole = self._reader.slicer(rules)
        return whole and SelectedSlicer(whole, self._indices)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        own = digest(self._indices.astype("<i8", copy=False))
        return {**self._reader.identity, "selection": f"{len(self)} of {len(self._reader)}, {own}"}

    def stored_bytes(self, indices: Ints) -> float:
        return self._reader.stored_bytes(self._indices[indices])

    def block_start(self, index: int) -> int:
        # For a selection in another order, it is as good as any.
        return 0 if self.block_stats else index

    def describe(self, index: int) -> str:
        return f"index {index} (before selection, {self._reader.describe(self._indices[index])})"

    def landmarks(self) -> list[int]:
        # An example mostly belongs with the landmark before it.
        parts = np.searchsorted(sorted(self._reader.landmarks()), self._indices, "right")
        return list(np.unique(parts, return_index=True)[1].tolist())

    def origins(self, index: int) -> list[Origin]:
        return self._reader.origins(int(self._indices[index]))

    def holders(self, search: Search) -> list[Holder]:
        return [
            (index, origin)
            for before, origin in self._reader.holders(search)
            for index in np.flatnonzero(self._indices == before).tolist()
        ]


def _as_indices(indices: Any, size: int) -> Ints:
    array = np.array(list(indices) if isinstance(indices, Iterator) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"select needs a flat sequence of integers, not {array.dtype} values of shape "
            f"{array.shape}. For a boolean mask, pass np.flatnonzero(mask)."
        )
    if len(outside := array[(array < 0) | (array >= size)]):
        raise OutOfRangeError(
            f"select got the index {outside[0]}, but the source has {size} examples, numbered "
            "from 0."
        )
    return array.astype(np.int64)
