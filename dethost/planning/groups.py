"""The rows that one group of examples is packed into. It defines a stored format."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dethost.planning.fitting import best_fit
from dethost.planning.permutation import derive, permute
from dethost.util.vectors import Ints, counted_up


class Segments(NamedTuple):
    """The pieces of examples that some rows hold, row after row.

    Attributes:
        owners: Each one's place among the rows that were asked for.
        lengths: A column for each of the row's lengths.
    """

    owners: Ints
    indices: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def merged(cls, parts: Sequence["Segments"]) -> "Segments":
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        order = joined.owners.argsort(kind="stable")
        return cls(*(column[order] for column in joined))


class FittedGroup:
    """Rows of its own, in a fixed order in which neighbours are not alike.

    Attributes:
        extent: The number of rows.
    """

    def __init__(self, kept: Ints, capacities: Sequence[int], most: int | None, number: int):
        counts = (-(-kept // capacities)).max(axis=1)
        examples, pieces = np.arange(len(kept)).repeat(counts), counted_up(counts)
        sizes = np.minimum(kept[examples] - pieces[:, None] * capacities, capacities)
        rows, places = best_fit(sizes, capacities, most)
        held = np.bincount(rows)
        self.extent, self._stride = len(held), capacities[0]
        opened = permute(np.arange(self.extent), self.extent, derive(0, number))
        self._bounds = np.concatenate([[0], held[opened].cumsum()])
        heads, order = np.empty_like(held), np.empty_like(rows)
        heads[opened] = self._bounds[:-1]
        order[heads[rows] + places] = np.arange(len(rows))
        self._examples, self._pieces, self._sizes = (
            _narrowed(table)[order] for table in (examples, pieces, sizes)
        )

    def segments(self, starts: Ints, stops: Ints) -> Segments:
        """Returns what each of these ranges of rows holds."""
        heads = self._bounds[starts]
        counts = self._bounds[stops] - heads
        places = heads.repeat(counts) + counted_up(counts)
        tables = self._examples, self._pieces, self._sizes
        examples, pieces, sizes = (table[places].astype(np.int64) for table in tables)
        owners = np.arange(len(starts)).repeat(counts)
        return Segments(owners, examples, pieces * self._stride, sizes)

    @functools.cached_property
    def _by_example(self) -> tuple[Ints, Ints]:
        order = np.lexsort([self._pieces, self._examples])
        return self._examples[order].astype(np.int64), order

    def rows_of(self, example: int) -> Ints:
        examples, order = self._by_example
        places = order[slice(*np.searchsorted(examples, [example, example + 1]))]
        return np.searchsorted(self._bounds, places, "right") - 1


class JoinedGroup:
    """Examples end to end.

    Attributes:
        extent: The number of tokens.
    """

    def __init__(self, lengths: Ints) -> None:
        self._bounds = np.concatenate([[0], lengths.cumsum()])
        self.extent = int(self._bounds[-1])

    def segments(self, starts: Ints, stops: Ints) -> Segments:
        """Returns what each of these ranges of tokens holds."""
        first = np.searchsorted(self._bounds, starts, "right") - 1
        counts = np.maximum(np.searchsorted(self._bounds, stops, "left") - first, 0)
        owners = np.arange(len(starts)).repeat(counts)
        examples = first[owners] + counted_up(counts)
        begins = np.maximum(self._bounds[examples], starts[owners])
        lengths = np.minimum(self._bounds[examples + 1], stops[owners]) - begins
        segments = owners, examples, begins - self._bounds[examples], lengths[:, None]
        return Segments(*(column[lengths > 0] for column in segments))

    def tokens_of(self, example: int) -> range:
        return range(self._bounds[example], self._bounds[example + 1])


def _narrowed(table: Ints) -> np.ndarray:
    return table.astype(np.min_scalar_type(table.max(initial=0)))
