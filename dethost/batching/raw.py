"""What a source has read and not yet decoded, and how much memory values take."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.util import trees
from dethost.util.vectors import Ints

# Each has one row for each example.
Arrays: TypeAlias = list[np.ndarray]

_SAMPLED_ITEMS, _SAMPLED_STRINGS = 3, 1024
# An example may point back at its dataset.
_DEPTH = 4


class Failure(NamedTuple):
    """Why one row could not be read. `max_bad_records` can make filler of a damaged one."""

    problem: str
    cause: Exception | None = None
    is_damage: bool = False


class Stored(NamedTuple):
    """The rows of a read. What the arrays hold in a row that has failed means nothing."""

    arrays: Arrays
    failures: Mapping[int, Failure]

    def take(self, rows: slice | Ints) -> "Stored":
        failures = {}
        if self.failures:
            kept = np.arange(len(self.arrays[0]))[rows]
            for row in np.flatnonzero(np.isin(kept, list(self.failures))).tolist():
                failures[row] = self.failures[kept[row]]
        return Stored([array[rows] for array in self.arrays], failures)

    @classmethod
    def joined(cls, parts: Sequence["Stored"]) -> "Stored":
        failures, start = {}, 0
        for part in parts:
            failures.update({start + row: failure for row, failure in part.failures.items()})
            start += len(part.arrays[0])
        columns = zip(*(part.arrays for part in parts), strict=True)
        return cls(list(map(np.concatenate, columns)), failures)


def size_of(value: Any, depth: int = 0) -> int:
    """Estimates the bytes that a value keeps alive."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (_size_of_items(value.ravel(), depth) if value.dtype == object else 0)
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple) and len(value) > _SAMPLED_ITEMS**2:
        return sys.getsizeof(value) + _size_of_items(value, depth)
    if depth > _DEPTH:
        return 0
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    branches = trees.children(tuple(value) if isinstance(value, list) else value)
    fields: Any = branches or getattr(value, "__dict__", {}).items()
    return sys.getsizeof(value) + sum(size_of(field, depth + 1) for _, field in fields)


def _size_of_items(items: Any, depth: int) -> int:
    if not len(items) or depth > _DEPTH:
        return 0
    if isinstance(items[0], str | bytes):
        with contextlib.suppress(TypeError):
            strings = items[:: -(-len(items) // _SAMPLED_STRINGS)]
            return sum(map(len, strings)) * len(items) // len(strings)
    if isinstance(items[0], int | float):
        return len(items) * sys.getsizeof(items[0])
    sample = items[:: -(-len(items) // _SAMPLED_ITEMS)]
    return sum(size_of(item, depth + 1) for item in sample) * len(items) // len(sample)
