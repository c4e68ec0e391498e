"""Rows as a reader has read them, before they are decoded."""

import abc
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from dethost.batching.copying import copy_example
from dethost.batching.failures import RowError
from dethost.util import trees
from dethost.util.vectors import Ints, grouped

_SAMPLED_ITEMS = 3
_SAMPLED_STRINGS = 1024
# An example may point back at its dataset.
_MAX_DEPTH = 4


class OverBudget(Exception):
    """A read would take more memory than its caller allows. The caller then reads fewer rows."""


def check_budget(nbytes: float, max_bytes: float) -> None:
    if nbytes > max_bytes:
        raise OverBudget


@dataclasses.dataclass(frozen=True)
class RawBatch(abc.ABC):
    """Rows that were read and not yet decoded, in one of the four layouts below.

    All but a reader's own decoder treat it as opaque: they only cut and join it by rows. It
    pickles, so that it can go to a worker.

    Attributes:
        failures: The rows that could not be read, in their order. Their data means nothing.
    """

    failures: Sequence[RowError] = dataclasses.field(default=(), kw_only=True)

    @abc.abstractmethod
    def _parallel_arrays(self) -> list[np.ndarray]:
        """Returns the arrays that have an entry for each row."""

    def _with_arrays(self, arrays: list[np.ndarray]) -> Self:
        """Returns the batch that has these in place of `_parallel_arrays`, and no failures."""
        fields: list[Any] = arrays
        return type(self)(*fields)

    def __len__(self) -> int:
        return len(self._parallel_arrays()[0])

    @property
    def nbytes(self) -> int:
        """About how much memory it keeps alive."""
        return sum(map(size_of, self._parallel_arrays()))

    @property
    def is_reusable(self) -> bool:
        """Whether its rows may be processed again. If not, they must be read again first."""
        return True

    def take(self, rows: slice | Ints) -> Self:
        """Returns these rows in this order, with their failures. A slice gives views.

        A row may be taken several times, and its copies are then independent.
        """
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        taken = self._take_data(rows)
        if not self.failures:
            return taken
        by_row = {failure.row: failure for failure in self.failures}
        old_rows = np.arange(len(self))[rows].tolist()
        failures = [by_row[old].at(new) for new, old in enumerate(old_rows) if old in by_row]
        return dataclasses.replace(taken, failures=failures)

    def followed_by(self, others: Sequence[Self]) -> Self:
        """Returns this batch and others of the same reader, end to end."""
        batches = [self, *others]
        failures: list[RowError] = []
        start = 0
        for batch in batches:
            rows = range(start, start + len(batch))
            failures += [failure.among(rows) for failure in batch.failures]
            start = rows.stop
        return dataclasses.replace(self._join_data(batches), failures=failures)

    def _take_data(self, rows: slice | Ints) -> Self:
        return self._with_arrays([array[rows] for array in self._parallel_arrays()])

    def _join_data(self, batches: Sequence[Self]) -> Self:
        columns = zip(*(batch._parallel_arrays() for batch in batches), strict=True)
        return self._with_arrays([np.concatenate(column) for column in columns])


@dataclasses.dataclass(frozen=True)
class RawRecords(RawBatch):
    """Serialized records, such as lines, documents of tokens or `tf.train.Example`s.

    Attributes:
        data: An array of objects, with the `bytes` of each record, or an array of them.
        dims: A row of sizes for each record, where a format stores those apart from its bytes.
    """

    data: np.ndarray
    dims: Ints | None = None

    def _parallel_arrays(self) -> list[np.ndarray]:
        return [self.data] if self.dims is None else [self.data, self.dims]


@dataclasses.dataclass(frozen=True)
class RawArrays(RawBatch):
    """An array for each feature, with the rows on its first axis.

    Attributes:
        nulls: A `bool[rows, features]` of the values that stand for None, if any can.
    """

    values: list[np.ndarray]
    nulls: np.ndarray | None = None

    def _parallel_arrays(self) -> list[np.ndarray]:
        return self.values if self.nulls is None else [*self.values, self.nulls]

    def _with_arrays(self, arrays: list[np.ndarray]) -> Self:
        return type(self)(arrays) if self.nulls is None else type(self)(arrays[:-1], arrays[-1])


@dataclasses.dataclass(frozen=True)
class RawExamples(RawBatch):
    """Python examples, in an array of objects. A user's function gets them, and may change them."""

    examples: np.ndarray

    @property
    def is_reusable(self) -> bool:
        return False

    def _parallel_arrays(self) -> list[np.ndarray]:
        return [self.examples]

    def _take_data(self, rows: slice | Ints) -> Self:
        examples = self.examples[rows]
        if not isinstance(rows, slice):
            _, firsts = np.unique(rows, return_index=True)
            for repeat in np.delete(np.arange(len(rows)), firsts):
                examples[repeat] = copy_example(examples[repeat])
        return type(self)(examples)


@dataclasses.dataclass(frozen=True)
class RawParts(RawBatch):
    """Rows that come from several readers.

    Attributes:
        parts: For each row, the number of its reader.
        batches: By reader, its rows, in the order that they have here.
    """

    parts: Ints
    batches: Mapping[int, RawBatch]

    @functools.cached_property
    def places(self) -> Ints:
        """For each row, its place in its reader's batch."""
        places = np.empty_like(self.parts)
        for _, rows in grouped(self.parts):
            places[rows] = np.arange(len(rows))
        return places

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self.batches.values())

    @property
    def is_reusable(self) -> bool:
        return all(batch.is_reusable for batch in self.batches.values())

    def _parallel_arrays(self) -> list[np.ndarray]:
        return [self.parts]

    def _take_data(self, rows: slice | Ints) -> Self:
        parts = self.parts[rows]
        places = self.places[rows]
        batches = {part: self.batches[part].take(places[kept]) for part, kept in grouped(parts)}
        return type(self)(parts, batches)

    def _join_data(self, batches: Sequence[Self]) -> Self:
        joined = {}
        for part in {part for batch in batches for part in batch.batches}:
            first, *others = (batch.batches[part] for batch in batches if part in batch.batches)
            joined[part] = first.followed_by(others)
        return type(self)(np.concatenate([batch.parts for batch in batches]), joined)


def size_of(value: Any, depth: int = 0) -> int:
    """Estimates the bytes that a value keeps alive. Of long sequences, it looks at a sample."""
    if isinstance(value, np.ndarray):
        items = _size_of_items(value.ravel(), depth) if value.dtype == object else 0
        return value.nbytes + items
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple) and len(value) > _SAMPLED_ITEMS**2:
        return sys.getsizeof(value) + _size_of_items(value, depth)
    if depth > _MAX_DEPTH:
        return 0
    nbytes = getattr(value, "nbytes", None)
    if isinstance(nbytes, int):
        return nbytes
    branches = trees.children(tuple(value) if isinstance(value, list) else value)
    fields: Any = branches or getattr(value, "__dict__", {}).items()
    return sys.getsizeof(value) + sum(size_of(field, depth + 1) for _, field in fields)


def _size_of_items(items: Any, depth: int) -> int:
    if not len(items) or depth > _MAX_DEPTH:
        return 0
    if isinstance(items[0], str | bytes):
        with contextlib.suppress(TypeError):
            strings = _sample(items, _SAMPLED_STRINGS)
            return sum(map(len, strings)) * len(items) // len(strings)
    if isinstance(items[0], int | float):
        return len(items) * sys.getsizeof(items[0])
    sample = _sample(items, _SAMPLED_ITEMS)
    return sum(size_of(item, depth + 1) for item in sample) * len(items) // len(sample)


def _sample(items: Any, count: int) -> Any:
    """Returns up to `count` items, evenly spread."""
    stride = -(-len(items) // count)
    return items[::stride]
