"""Best-fit decreasing: which row each piece goes into. It defines a stored format."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dethost.util.vectors import Ints, concatenated_ranges, starts_of

# With several lengths, a piece is compared with about this many rows.
_ROWS_IN_PARTITION = 256
# Each feature's tokens count by the inverse of its length, in this many steps.
_WEIGHT_STEPS = 1024


class Fit(NamedTuple):
    """For each piece, its row in the order of opening, and how many came into that before it."""

    rows: Ints
    places: Ints


def best_fit(sizes: Ints, capacities: Sequence[int], max_pieces: int | None) -> Fit:
    """Fits pieces into rows of at most `max_pieces`. `sizes` has a column for each capacity.

    >>> best_fit(np.array([[2], [3], [1], [2]]), [4], None).rows
    array([1, 0, 0, 1])
    """
    max_pieces = max_pieces or len(sizes)
    if not len(sizes):
        return Fit(np.zeros(0, np.int64), np.zeros(0, np.int64))
    if len(capacities) == 1:
        # NumPy sorts narrow integers in linear time.
        rooms = (capacities[0] - sizes[:, 0]).astype(np.min_scalar_type(capacities[0]))
        order = rooms.argsort(kind="stable")
        found = _by_histogram(sizes[order, 0], capacities[0], max_pieces)
    else:
        weights = _WEIGHT_STEPS * max(capacities) // np.array(capacities)
        order = (-(sizes @ weights)).argsort(kind="stable")
        found = _by_partitions(sizes[order], np.array(capacities), weights, max_pieces)
    fit = Fit(np.empty_like(order), np.empty_like(order))
    fit.rows[order] = found.rows
    fit.places[order] = found.places
    return fit


class _Run(NamedTuple):
    """Consecutive rows that hold pieces of the same sizes, `held` of them."""

    first: int
    rows: int
    held: int


class _OpenRows:
    """Runs by the room that they have left. Of equal ones, the earliest to have it comes first."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._runs: dict[int, collections.deque[_Run]] = {}

    def take(self, size: int) -> tuple[int, _Run] | None:
        """Removes the run that has the least room for this size, and returns its room and it."""
        place = bisect.bisect_left(self._rooms, size)
        if place == len(self._rooms):
            return None
        room = self._rooms[place]
        run = self._runs[room].popleft()
        if not self._runs[room]:
            del self._rooms[place], self._runs[room]
        return room, run

    def queue(self, room: int) -> collections.deque[_Run]:
        """Returns the runs that have this room, for the caller to add one."""
        if room not in self._runs:
            bisect.insort(self._rooms, room)
            self._runs[room] = collections.deque()
        return self._runs[room]


def _placements(descending: Ints, capacity: int, max_pieces: int) -> Iterator[tuple[int, ...]]:
    """Yields the fields of a `_Run`, and how many more pieces go into each of its rows."""
    heads = np.flatnonzero(np.diff(descending, prepend=0))
    counts = np.diff(heads, append=len(descending))
    open_rows = _OpenRows()
    opened = 0
    for size, left in zip(descending[heads].tolist(), counts.tolist(), strict=True):
        while left:
            room, run = open_rows.take(size) or (capacity, _Run(opened, left, 0))
            each = min(room // size, max_pieces - run.held, left)
            used = min(run.rows, left // each)
            yield run.first, used, run.held, each
            left -= used * each
            if not run.held:
                opened += used
            elif used < run.rows:
                unused = _Run(run.first + used, run.rows - used, run.held)
                open_rows.queue(room).appendleft(unused)
            if room > each * size and run.held + each < max_pieces:
                open_rows.queue(room - each * size).append(_Run(run.first, used, run.held + each))


def _by_histogram(descending: Ints, capacity: int, max_pieces: int) -> Fit:
    """Gives what placing the pieces one by one would, in steps that handle equal ones at once."""
    first, used, held, each = np.array(list(_placements(descending, capacity, max_pieces))).T
    pieces = used * each
    rows, places = np.divmod(concatenated_ranges(pieces), each.repeat(pieces))
    return Fit(rows + first.repeat(pieces), places + held.repeat(pieces))


def _by_partitions(descending: Ints, capacities: Ints, weights: Ints, max_pieces: int) -> Fit:
    """Deals the pieces out in turn, so that each is compared with a few hundred rows only."""
    count = len(descending)
    rows_by_tokens = int((-(-descending.sum(axis=0) // capacities)).max())
    min_rows = max(rows_by_tokens, -(-count // max_pieces))
    partitions = -(-min_rows // _ROWS_IN_PARTITION)
    # For each row of each partition: its room in each feature, their weighted sum, and its pieces.
    shape = partitions, -(-count // partitions) + 1
    rooms = [np.full(shape, capacity, np.int32) for capacity in capacities]
    empty_room = int(capacities @ weights)
    weighted_room = np.full(shape, empty_room)
    held = np.zeros(shape, np.int64)

    rows = np.empty(count, np.int64)
    places = np.empty(count, np.int64)
    opened = 0
    for start in range(0, count, partitions):
        dealt = slice(start, start + partitions)
        sizes = descending[dealt]
        candidates = np.s_[: len(sizes), : opened + 1]
        fits = np.ones_like(weighted_room[candidates], bool)
        for room, size in zip(rooms, sizes.T.astype(np.int32), strict=True):
            fits &= room[candidates] >= size[:, None]
        best = np.where(fits, weighted_room[candidates], empty_room + 1).argmin(axis=1)
        chosen = np.arange(len(sizes)), best
        rows[dealt] = best
        places[dealt] = held[chosen]
        held[chosen] += 1
        weighted_room[chosen] -= sizes @ weights
        for room, size in zip(rooms, sizes.T, strict=True):
            room[chosen] = np.where(held[chosen] < max_pieces, room[chosen] - size, -1)
        opened = max(opened, int(best.max()) + 1)

    first_rows = starts_of((held > 0).sum(axis=1))
    return Fit(rows + first_rows[np.arange(count) % partitions], places)
