"""Which pieces of which examples stand in each packed row, from their lengths alone.

Examples are planned in groups of `GROUP`, so that memory does not grow with the data. Which rows
result is a stored format, of version `VERSION`.
"""

import collections
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.planning.best_fit import best_fit
from dethost.planning.permutation import derive, permute
from dethost.util import arguments, threads
from dethost.util.progress import progress
from dethost.util.vectors import Ints, concatenated_ranges, grouped

VERSION = 1
GROUP = 2**20
METHODS = ("best_fit", "concat")
OVERFLOWS = ("error", "split", "truncate", "drop")
# So that a shuffle of up to this many groups need not plan them a second time.
_GROUPS_HELD_AT_FIRST = 32
# About what "best_fit" takes for each piece while it plans a group, and how much draws a warning.
_PIECE_BYTES = 110
_MAX_PLANNING_BYTES = 2 << 30
_CONCAT_HINT = (
    "method='concat' cuts long examples at no such cost. If each token file is taken for one "
    "document, eos_id= tells where the documents end."
)


class Segments(NamedTuple):
    """The pieces of examples that some rows hold, row after row.

    Attributes:
        owners: For each piece, its row's place among the rows that were asked for.
        indices: The example that the piece is cut from.
        starts: The piece's first token within that example.
        lengths: The piece's tokens, with a column for each of the row's lengths.
    """

    owners: Ints
    indices: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def merged(cls, parts: Sequence["Segments"]) -> "Segments":
        """Joins parts that count the same rows. Within a row, the parts keep their order."""
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        order = joined.owners.argsort(kind="stable")
        return cls(*(column[order] for column in joined))


@dataclasses.dataclass(frozen=True)
class PackRules:
    """All that decides the rows, beside the lengths.

    Attributes:
        capacities: The row's length for each of `names`, or the one length of all features.
        names: The features that have a length each, sorted. With None, all share one.
    """

    capacities: tuple[int, ...]
    names: tuple[str, ...] | None
    method: str
    overflow: str
    max_segments: int | None

    @classmethod
    def of(cls, length: Any, method: Any, overflow: Any, max_segments: Any) -> "PackRules":
        """Returns the rules for the arguments of `Source.pack`, or refuses those."""
        method = arguments.choice("method", method, METHODS)
        overflow = arguments.choice("overflow", overflow, OVERFLOWS)
        max_segments = arguments.optional_integer(
            "max_segments", max_segments, least=1, most=arguments.MAX_PADDED_SIZE
        )
        if method == "concat" and max_segments is not None:
            raise ArgumentError(
                f"method='concat' fills every row, so it cannot keep to {max_segments=}. "
                "Leave that out, or use method='best_fit'."
            )
        if not isinstance(length, Mapping):
            overflow = "split" if method == "concat" else overflow
            return cls((_capacity("length", length),), None, method, overflow, max_segments)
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
        return cls(capacities, names, method, overflow, max_segments)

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
        fits = (lengths <= self.capacities).all(axis=1, keepdims=True)
        return np.where(fits, lengths, 0)


def _capacity(name: str, value: Any) -> int:
    return arguments.integer(name, value, least=1, most=arguments.MAX_PADDED_SIZE)


@dataclasses.dataclass
class Overlong:
    """The examples that fit no row, and the one that exceeds its length most.

    Attributes:
        count: How many there are.
        index: The index of the worst, whose feature `column` has `length`, `excess` too many.
    """

    count: int = 0
    index: int = 0
    column: int = 0
    length: int = 0
    excess: int = 0

    def add(self, first: int, lengths: Ints, capacities: tuple[int, ...]) -> None:
        """Takes in the lengths of the examples from index `first` on."""
        excess = lengths - capacities
        self.count += int((excess > 0).any(axis=1).sum())
        row, column = divmod(int(excess.argmax()), len(capacities))
        if excess[row, column] > self.excess:
            self.index = first + row
            self.column = column
            self.length = int(lengths[row, column])
            self.excess = int(excess[row, column])


class _FittedGroup:
    """A group's rows under "best_fit", in a fixed order in which neighbours are not alike.

    Attributes:
        extent: The number of rows.
    """

    def __init__(self, lengths: Ints, rules: PackRules, number: int) -> None:
        capacities = rules.capacities
        kept = rules.kept(lengths)
        piece_counts = (-(-kept // capacities)).max(axis=1)
        examples = np.arange(len(kept)).repeat(piece_counts)
        pieces = concatenated_ranges(piece_counts)
        sizes = np.minimum(kept[examples] - pieces[:, None] * capacities, capacities)
        rows, places = best_fit(sizes, capacities, rules.max_segments)

        pieces_in_row = np.bincount(rows)
        self.extent = len(pieces_in_row)
        self._piece_length = capacities[0]
        # Rows were opened from the longest piece to the shortest, so they are shuffled.
        shuffled = permute(np.arange(self.extent), self.extent, derive(0, number))
        self._bounds = np.concatenate([[0], pieces_in_row[shuffled].cumsum()])
        heads = np.empty_like(pieces_in_row)
        heads[shuffled] = self._bounds[:-1]
        order = np.empty_like(rows)
        order[heads[rows] + places] = np.arange(len(rows))
        # All pieces, row after row. `_bounds` has each row's first.
        self._examples = _narrow(examples)[order]
        self._pieces = _narrow(pieces)[order]
        self._sizes = _narrow(sizes)[order]

    def segments(self, starts: Ints, stops: Ints) -> Segments:
        """Returns what each of these ranges of rows holds."""
        heads = self._bounds[starts]
        counts = self._bounds[stops] - heads
        places = heads.repeat(counts) + concatenated_ranges(counts)
        return Segments(
            owners=np.arange(len(starts)).repeat(counts),
            indices=self._examples[places].astype(np.int64),
            starts=self._pieces[places].astype(np.int64) * self._piece_length,
            lengths=self._sizes[places].astype(np.int64),
        )

    @functools.cached_property
    def _by_example(self) -> tuple[Ints, Ints]:
        order = np.lexsort([self._pieces, self._examples])
        return self._examples[order].astype(np.int64), order

    def rows_of(self, example: int) -> Ints:
        """Returns the row of each of an example's pieces."""
        examples, order = self._by_example
        start, stop = np.searchsorted(examples, [example, example + 1])
        return np.searchsorted(self._bounds, order[start:stop], "right") - 1


class _JoinedGroup:
    """A group's examples under "concat", laid end to end.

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
        examples = first[owners] + concatenated_ranges(counts)
        begins = np.maximum(self._bounds[examples], starts[owners])
        lengths = np.minimum(self._bounds[examples + 1], stops[owners]) - begins
        segments = Segments(owners, examples, begins - self._bounds[examples], lengths[:, None])
        return Segments(*(column[lengths > 0] for column in segments))

    def tokens_of(self, example: int) -> range:
        """Returns where an example lies among the group's tokens."""
        return range(self._bounds[example], self._bounds[example + 1])


def _narrow(table: Ints) -> np.ndarray:
    """Returns the table in the smallest dtype that holds it."""
    return table.astype(np.min_scalar_type(table.max(initial=0)))


class PackPlan:
    """The rows of `size` examples, of which `measure` gives the lengths. Threads may share it.

    A copy in a worker holds the plan of one group, and more only once reads come back to others.

    >>> lengths = np.array([[2], [3], [1], [2]])
    >>> packing = PackPlan(4, lengths.__getitem__, PackRules.of(4, "best_fit", "error", None))
    >>> len(packing), packing.segments(np.array([0])).indices
    (2, array([1, 2]))

    Attributes:
        tokens: The real tokens in all rows.
        lost_tokens: Those that `overflow` leaves out.
        longest: The greatest length of any example.
        overlong: The examples that fit no row.
    """

    def __init__(self, size: int, measure: Callable[[Ints], Ints], rules: PackRules) -> None:
        self._size = size
        self._measure = measure
        self.rules = rules
        self._reset_cache(_GROUPS_HELD_AT_FIRST)
        self.tokens = 0
        self.lost_tokens = 0
        self.longest = 0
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
                extents.append(self._first_plan(number, lengths, kept).extent)
                bar.update(len(lengths))
        # In tokens for "concat", whose rows may reach across groups, and otherwise in rows.
        self._bounds = np.cumsum(extents)
        self._row_extent = rules.capacities[0] if rules.method == "concat" else 1

    def _reset_cache(self, max_held: int) -> None:
        self._held: collections.OrderedDict[int, _FittedGroup | _JoinedGroup]
        self._held = collections.OrderedDict()
        self._max_held = max_held
        self._were_read: set[int] = set()
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_held": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_cache(1)

    def __len__(self) -> int:
        return -(-int(self._bounds[-1]) // self._row_extent)

    @property
    def digest(self) -> str:
        """A digest of all lengths."""
        return hashlib.sha256(" ".join(self._digests).encode()).hexdigest()[:16]

    def _lengths(self, number: int) -> Ints:
        start = number * GROUP
        return self._measure(np.arange(start, min(start + GROUP, self._size)))

    @property
    def plans_twice(self) -> bool:
        """Whether there are more groups than are held until they are read."""
        return len(self._digests) > _GROUPS_HELD_AT_FIRST

    def _first_plan(self, number: int, lengths: Ints, tokens: int) -> _FittedGroup | _JoinedGroup:
        """Plans a group, and names the way out where its pieces take too much memory."""
        pieces = tokens // sum(self.rules.capacities)
        if self.rules.method == "concat" or pieces * _PIECE_BYTES <= _MAX_PLANNING_BYTES:
            return self._plan(number, lengths)
        cost = (
            f"overflow='split' cuts {len(lengths)} examples into {pieces} pieces, whose plan takes "
            f"about {pieces * _PIECE_BYTES / 1e9:.0f} GB"
        )
        logging.warning("%s. %s", cost, _CONCAT_HINT)
        try:
            return self._plan(number, lengths)
        except MemoryError:
            raise ArgumentError(f"{cost}, more than there is. {_CONCAT_HINT}") from None

    def _plan(self, number: int, lengths: Ints) -> _FittedGroup | _JoinedGroup:
        """Plans a group and holds it, in place of the least recently used if need be."""
        while len(self._held) >= self._max_held:
            self._held.popitem(last=False)
        if self.rules.method == "concat":
            self._held[number] = _JoinedGroup(lengths[:, 0])
        else:
            self._held[number] = _FittedGroup(lengths, self.rules, number)
        return self._held[number]

    def _group(self, number: int, at_once: int = 1) -> _FittedGroup | _JoinedGroup:
        """Returns a group's plan, for a read that needs `at_once` groups."""
        with self._lock:
            self._max_held = max(self._max_held, at_once)
            if number not in self._held:
                if number in self._were_read:  # Reads come back to groups, so more are held.
                    self._max_held += 1
                lengths = self._lengths(number)
                if _digest(lengths) != self._digests[number]:
                    raise DataError(
                        f"The examples from index {number * GROUP} on have other lengths than when "
                        "they were packed. Leave the data unchanged while it is being read."
                    )
                self._plan(number, lengths)
            self._were_read.add(number)
            self._held.move_to_end(number)
            return self._held[number]

    def segments(self, rows: Ints) -> Segments:
        """Returns what stands in these rows, of which there must be at least one."""
        starts = rows * self._row_extent
        stops = np.minimum(starts + self._row_extent, self._bounds[-1])
        if len(self._digests) == 1:
            return self._group(0).segments(starts, stops)
        first = np.searchsorted(self._bounds, starts, "right") - 1
        counts = np.searchsorted(self._bounds, stops, "left") - first
        owners = np.arange(len(rows)).repeat(counts)
        groups = list(grouped(first[owners] + concatenated_ranges(counts)))
        parts = []
        for number, places in groups:
            group = self._group(number, len(groups))
            in_group = owners[places]
            low, high = self._bounds[number : number + 2]
            part = group.segments(
                starts[in_group].clip(low, high) - low, stops[in_group].clip(low, high) - low
            )
            indices = part.indices + number * GROUP
            parts.append(part._replace(owners=in_group[part.owners], indices=indices))
        return Segments.merged(parts)

    def rows_of(self, index: int) -> list[int]:
        """Returns the rows that hold an example, in the order of its pieces."""
        number, example = divmod(index, GROUP)
        group = self._group(number)
        base = int(self._bounds[number])
        if isinstance(group, _FittedGroup):
            return [base + row for row in group.rows_of(example).tolist()]
        tokens = group.tokens_of(example)
        if not tokens:
            return []
        first = (base + tokens[0]) // self._row_extent
        last = (base + tokens[-1]) // self._row_extent
        return list(range(first, last + 1))


def _digest(lengths: Ints) -> str:
    return hashlib.sha256(np.ascontiguousarray(lengths, "<i8").data).hexdigest()
