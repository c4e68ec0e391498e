"""Best-fit decreasing: which row each piece goes into. It defines a stored format."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dethost.util.vectors import Ints, ranges_up_to

_ROWS_IN_PARTITION = 256
_WEIGHT_STEPS = 1024


class Fit(NamedTuple):
    """For each piece, its row in the order of opening, and how many came into that before it."""

    rows: Ints
    places: Ints


def best_fit(sizes: Ints, capacities: Sequence[int], most: int | None) -> Fit:
    """Fits pieces, of which `sizes` has a column for each feature, with `most` to a row.

    >>> best_fit(np.array([[2], [3], [1], [2]]), [4], None).rows
    array([1, 0, 0, 1])
    """
    most = most or len(sizes)
    if not len(sizes):
        return Fit(np.zeros(0, np.int64), np.zeros(0, np.int64))
    if len(capacities) == 1:
        # NumPy sorts narrow integers in linear time.
        rooms = (capacities[0] - sizes[:, 0]).astype(np.min_scalar_type(capacities[0]))
        order = rooms.argsort(kind="stable")
        found = _by_histogram(sizes[order, 0], capacities[0], most)
    else:
        weights = _WEIGHT_STEPS * max(capacities) // np.array(capacities)
        order = (-(sizes @ weights)).argsort(kind="stable")
        found = _by_partitions(sizes[order], np.array(capacities), weights, most)
    fit = Fit(np.empty_like(order), np.empty_like(order))
    fit.rows[order], fit.places[order] = found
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
        place = bisect.bisect_left(self._rooms, size)
        if place == len(self._rooms):
            return None
        room = self._rooms[place]
        run = self._runs[room].popleft()
        if not self._runs[room]:
            del self._rooms[place], self._runs[room]
        return room, run

    def queue(self, room: int) -> collections.deque[_Run]:
        if room not in self._runs:
            bisect.insort(self._rooms, room)
            self._runs[room] = collections.deque()
        return self._runs[room]


def _placements(descending: Ints, capacity: int, most: int) -> Iterator[tuple[int, ...]]:
    """Yields runs, each with how many more pieces go into each of its rows."""
    heads = np.flatnonzero(np.diff(descending, prepend=0))
    counts = np.diff(heads, append=len(descending))
    rows, opened = _OpenRows(), 0
    for size, left in zip(descending[heads].tolist(), counts.tolist(), strict=True):
        while left:
            room, run = rows.take(size) or (capacity, _Run(opened, left, 0))
            each = min(room // size, most - run.held, left)
            used = min(run.rows, left // each)
            yield run.first, used, run.held, each
            left -= used * each
            if not run.held:
                opened += used
            elif used < run.rows:
                rows.queue(room).appendleft(_Run(run.first + used, run.rows - used, run.held))
            if room > each * size and run.held + each < most:
                rows.queue(room - each * size).append(_Run(run.first, used, run.held + each))


def _by_histogram(descending: Ints, capacity: int, most: int) -> Fit:
    """Gives what placing the pieces one by one would, in steps that handle equal ones at once."""
    first, used, held, each = np.array(list(_placements(descending, capacity, most))).T
    pieces = used * each
    rows, places = np.divmod(ranges_up_to(pieces), each.repeat(pieces))
    return Fit(rows + first.repeat(pieces), places + held.repeat(pieces))


def _by_partitions(descending: Ints, capacities: Ints, weights: Ints, most: int) -> Fit:
    """Deals the pieces out in turn, so that each is compared with a few hundred rows only."""
    count = len(descending)
    fewest_rows = max(int((-(-descending.sum(axis=0) // capacities)).max()), -(-count // most))
    partitions = -(-fewest_rows // _ROWS_IN_PARTITION)
    shape = partitions, -(-count // partitions) + 1
    rooms = [np.full(shape, capacity, np.int32) for capacity in capacities]
    whole = int(capacities @ weights)
    total, held = np.full(shape, whole), np.zeros(shape, np.int64)
    rows, places = np.empty(count, np.int64), np.empty(count, np.int64)
    opened = 0
    for start in range(0, count, partitions):
        sizes = descending[start : start + partitions]
        looked_at = np.s_[: len(sizes), : opened + 1]
        fits = np.ones_like(total[looked_at], bool)
        for room, size in zip(rooms, sizes.T.astype(np.int32), strict=True):
            fits &= room[looked_at] >= size[:, None]
        best = np.where(fits, total[looked_at], whole + 1).argmin(axis=1)
        chosen = np.arange(len(sizes)), best
        rows[start : start + partitions], places[start : start + partitions] = best, held[chosen]
        held[chosen] += 1
        total[chosen] -= sizes @ weights
        for room, size in zip(rooms, sizes.T, strict=True):
            room[chosen] = np.where(held[chosen] < most, room[chosen] - size, -1)
        opened = max(opened, int(best.max()) + 1)
    rows_in_partitions = (held > 0).sum(axis=1)
    return Fit(
        rows + (rows_in_partitions.cumsum() - rows_in_partitions)[np.arange(count) % partitions],
        places,
    )
