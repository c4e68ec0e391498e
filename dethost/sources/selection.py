"""Some examples of another source."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.batching.processors import Processor
from dethost.batching.stored import Stored
from dethost.errors import ArgumentTypeError, OutOfRangeError
from dethost.graphs.tracing import Settings
from dethost.sources.reader import Reader
from dethost.sources.traits import digest
from dethost.util.vectors import Ints


class Selection(Reader):
    def __init__(self, reader: Reader, indices: Any) -> None:
        self._indices: Ints = _as_indices(indices, len(reader))
        self._reader: Reader = reader
        if isinstance(reader, Selection):
            self._reader, self._indices = reader._reader, reader._indices[self._indices]
        self.is_remote, self.example_bytes = reader.is_remote, reader.example_bytes
        self.runs_python, self.holds_gil = reader.runs_python, reader.holds_gil

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, indices: Ints) -> Stored:
        return self._reader.read(self._indices[indices])

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._reader.read_within(self._indices[indices], most_bytes)

    @property
    def decoder(self) -> Processor:
        return self._reader.decoder

    def fused(self, settings: Settings) -> Processor | None:
        return self._reader.fused(settings)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        own = digest(self._indices.astype("<i8", copy=False))
        return {**self._reader.identity, "selection": f"{len(self)} of {len(self._reader)}, {own}"}

    @property
    def traits(self) -> dict[str, Any]:
        return self._reader.traits

    def is_damaged(self, stored: Stored, row: int) -> bool:
        return self._reader.is_damaged(stored, row)

    def stored_bytes(self, indices: Ints) -> float:
        return self._reader.stored_bytes(self._indices[indices])

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._reader.kept_open()

    def describe(self, index: int) -> str:
        return f"index {index} (before selection, {self._reader.describe(self._indices[index])})"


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
