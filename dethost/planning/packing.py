"""Which pieces of which examples stand in each packed row, from their lengths alone."""

import collections
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.planning.best_fit import best_fit
from dethost.planning.permutation import derive, permute
from dethost.util import arguments, threads
from dethost.util.progress import progress
from dethost.util.vectors import Ints, grouped, ranges_up_to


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
        examples, pieces = np.arange(len(kept)).repeat(counts), ranges_up_to(counts)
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
        places = heads.repeat(counts) + ranges_up_to(counts)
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
        examples = first[owners] + ranges_up_to(counts)
        begins = np.maximum(self._bounds[examples], starts[owners])
        lengths = np.minimum(self._bounds[examples + 1], stops[owners]) - begins
        segments = owners, examples, begins - self._bounds[examples], lengths[:, None]
        return Segments(*(column[lengths > 0] for column in segments))

    def tokens_of(self, example: int) -> range:
        return range(self._bounds[example], self._bounds[example + 1])


def _narrowed(table: Ints) -> np.ndarray:
    return table.astype(np.min_scalar_type(table.max(initial=0)))


VERSION = 1
GROUP = 2**20
# So that a shuffle of up to this many groups need not plan them a second time.
_HELD_AT_FIRST = 32
METHODS = ("best_fit", "concat")
OVERFLOWS = ("error", "split", "truncate", "drop")


@dataclasses.dataclass(frozen=True)
class PackRules:
    """All that decides the rows, beside the lengths.

    Attributes:
        names: The features that have a length each, sorted. With None, all share one.
    """

    capacities: tuple[int, ...]
    names: tuple[str, ...] | None
    method: str
    overflow: str
    max_segments: int | None

    @classmethod
    def of(cls, length: Any, method: Any, overflow: Any, max_segments: Any) -> "PackRules":
        method = arguments.choice("method", method, METHODS)
        overflow = arguments.choice("overflow", overflow, OVERFLOWS)
        most = arguments.optional_integer(
            "max_segments", max_segments, least=1, most=arguments.MAX_PADDED_SIZE
        )
        if method == "concat" and most is not None:
            raise ArgumentError(
                f"method='concat' fills every row, so it cannot keep to max_segments={most}. "
                "Leave that out, or use method='best_fit'."
            )
        if not isinstance(length, Mapping):
            overflow = "split" if method == "concat" else overflow
            return cls((_capacity("length", length),), None, method, overflow, most)
        if not length or not all(isinstance(name, str) for name in length):
            raise ArgumentTypeError(
                f"length must be an integer, or lengths by feature such as {{'inputs': 64, "
                f"'targets': 48}}, not {length!r:.80}."
            )
        if method == "concat" or overflow == "split":
            raise ArgumentError(
                f"With length={dict(length)}, each feature has a length of its own, so an example "
                "has no one place at which to cut it. Use method='best_fit' with overflow='error', "
                "'truncate' or 'drop', or give all features one integer length."
            )
        names = tuple(sorted(length))
        capacities = tuple(_capacity(f"length[{name!r}]", length[name]) for name in names)
        return cls(capacities, names, method, overflow, most)

    @property
    def length(self) -> int | dict[str, int]:
        """The length as a user would write it."""
        if self.names is None:
            return self.capacities[0]
        return dict(zip(self.names, self.capacities, strict=True))

    def kept(self, lengths: Ints) -> Ints:
        """Returns how much of each example goes into rows."""
        if self.overflow == "split":
            return lengths
        if self.overflow == "truncate":
            return np.minimum(lengths, self.capacities)
        kept: Ints = lengths * (lengths <= self.capacities).all(axis=1, keepdims=True)
        return kept


def _capacity(name: str, value: Any) -> int:
    return arguments.integer(name, value, least=1, most=arguments.MAX_PADDED_SIZE)


@dataclasses.dataclass
class Overlong:
    """The examples that fit no row, and the one that exceeds its length most."""

    count: int = 0
    index: int = 0
    column: int = 0
    length: int = 0
    excess: int = 0

    def add(self, first: int, lengths: Ints, capacities: tuple[int, ...]) -> None:
        excess = lengths - capacities
        self.count += int((excess > 0).any(axis=1).sum())
        row, column = divmod(int(excess.argmax()), len(capacities))
        if excess[row, column] > self.excess:
            self.index, self.column = first + row, column
            self.length, self.excess = int(lengths[row, column]), int(excess[row, column])


class Packing:
    """The rows of `size` examples, of which `measure` gives the lengths. Threads may share it.

    A copy in a worker holds the plan of one group, and more only once reads come back to others.

    >>> lengths = np.array([[2], [3], [1], [2]])
    >>> packing = Packing(4, lengths.__getitem__, PackRules.of(4, "best_fit", "error", None))
    >>> len(packing), packing.segments(np.array([0])).indices
    (2, array([1, 2]))

    Attributes:
        tokens: The real tokens in all rows.
        lost_tokens: Those that `overflow` leaves out.
    """

    def __init__(self, size: int, measure: Callable[[Ints], Ints], rules: PackRules) -> None:
        self._size, self._measure, self.rules = size, measure, rules
        self._start_afresh(_HELD_AT_FIRST)
        self.tokens = self.lost_tokens = self.longest = 0
        self.overlong = Overlong()
        self._digests: list[str] = []
        extents = [0]
        with progress("Packing", size, " examples") as bar:
            for number in range(-(-size // GROUP)):
                lengths = self._lengths(number)
                kept = int(rules.kept(lengths).sum())
                self.tokens += kept
                self.lost_tokens += int(lengths.sum()) - kept
                self.longest = max(self.longest, int(lengths.max()))
                self.overlong.add(number * GROUP, lengths, rules.capacities)
                self._digests.append(_digest(lengths))
                extents.append(self._plan(number, lengths).extent)
                bar.update(len(lengths))
        # In tokens for "concat", whose rows may reach across groups, and otherwise in rows.
        self._bounds = np.cumsum(extents)
        self._row_extent = rules.capacities[0] if rules.method == "concat" else 1

    def _start_afresh(self, most_held: int) -> None:
        self._held: collections.OrderedDict[int, FittedGroup | JoinedGroup]
        self._held, self._most_held = collections.OrderedDict(), most_held
        self._were_read: set[int] = set()
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_held": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh(1)

    def __len__(self) -> int:
        return -(-int(self._bounds[-1]) // self._row_extent)

    @property
    def digest(self) -> str:
        """A digest of all lengths."""
        return hashlib.sha256(" ".join(self._digests).encode()).hexdigest()[:16]

    def _lengths(self, number: int) -> Ints:
        return self._measure(np.arange(number * GROUP, min((number + 1) * GROUP, self._size)))

    def _plan(self, number: int, lengths: Ints) -> FittedGroup | JoinedGroup:
        rules = self.rules
        while len(self._held) >= self._most_held:
            self._held.popitem(last=False)
        if rules.method == "concat":
            self._held[number] = JoinedGroup(lengths[:, 0])
        else:
            kept = rules.kept(lengths)
            self._held[number] = FittedGroup(kept, rules.capacities, rules.max_segments, number)
        return self._held[number]

    def _group(self, number: int, at_once: int = 1) -> FittedGroup | JoinedGroup:
        with self._lock:
            self._most_held = max(self._most_held, at_once)
            if number not in self._held:
                self._most_held += number in self._were_read
                if _digest(lengths := self._lengths(number)) != self._digests[number]:
                    raise DataError(
                        f"The examples from index {number * GROUP} on have other lengths than when "
                        "they were packed. Leave the data unchanged while it is being read."
                    )
                self._plan(number, lengths)
            self._were_read.add(number)
            self._held.move_to_end(number)
            return self._held[number]

    def segments(self, rows: Ints) -> Segments:
        """Returns what stands in at least one row."""
        starts = rows * self._row_extent
        stops = np.minimum(starts + self._row_extent, self._bounds[-1])
        if len(self._digests) == 1:
            return self._group(0).segments(starts, stops)
        first = np.searchsorted(self._bounds, starts, "right") - 1
        counts = np.searchsorted(self._bounds, stops, "left") - first
        owners = np.arange(len(rows)).repeat(counts)
        groups, parts = list(grouped(first[owners] + ranges_up_to(counts))), []
        for number, places in groups:
            own, (low, high) = owners[places], self._bounds[number : number + 2]
            ranges = (ends[own].clip(low, high) - low for ends in (starts, stops))
            part = self._group(number, len(groups)).segments(*ranges)
            indices = part.indices + number * GROUP
            parts.append(part._replace(owners=own[part.owners], indices=indices))
        return Segments.merged(parts)

    def rows_of(self, index: int) -> list[int]:
        """Returns the rows that hold an example, in the order of its pieces."""
        number, example = divmod(index, GROUP)
        group, base = self._group(number), int(self._bounds[number])
        if isinstance(group, FittedGroup):
            return [base + row for row in group.rows_of(example).tolist()]
        if not (tokens := group.tokens_of(example)):
            return []
        first, last = ((base + token) // self._row_extent for token in (tokens[0], tokens[-1]))
        return list(range(first, last + 1))


def _digest(lengths: Ints) -> str:
    return hashlib.sha256(np.ascontiguousarray(lengths, "<i8").data).hexdigest()
