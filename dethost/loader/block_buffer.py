"""Reading a `BlockShuffle`'s windows whole, in long runs, and handing out their rows."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import ArgumentError
from dethost.loader.collate import Reading
from dethost.loader.engine import Engine, Input, Task
from dethost.loader.views import View
from dethost.planning.block_shuffle import BlockEpoch, BlockShuffle
from dethost.planning.order import FILLER
from dethost.planning.plan import Cells, Plan
from dethost.util.threads import Threads, result_of
from dethost.util.vectors import Ints, runs

# The window in use, and the next one.
_HELD = 2


class _Window(NamedTuple):
    indices: Ints
    stored: Stored


class WindowBuffer:
    """Holds the current window of each of a host's lanes. Steps must come in order."""

    def __init__(self, engine: Engine, plan: Plan, view: View) -> None:
        reader, limit = engine.readers[0], engine.options.buffer_bytes
        self._engine, self._rows = engine, view.rows(plan.schedule.sizes[0])
        rows = self._rows
        assert isinstance(plan.shuffle, BlockShuffle)
        self._reader, self._plan, self._shuffle, self._limit = reader, plan, plan.shuffle, limit
        self._width = len(rows)
        lane_width = plan.schedule.sizes[0] // (self._shuffle.lanes or 1)
        self._lanes = np.unique(rows // lane_width)
        # Microbatches can give every host a part of every lane.
        share = len(rows) / (len(self._lanes) * lane_width) if view.microbatches else 1
        self._shares_lanes, self._lanes_held = share < 1, share * len(self._lanes)
        self._held: dict[tuple[int, int], Future[_Window]] = {}
        span = (self._shuffle.block_size or 1) * (self._shuffle.window or 1)
        longest_lane = -(-plan.size // (self._shuffle.lanes or 1))
        self._check(self._lanes_held * min(span, longest_lane), reader.example_bytes or 0)

    def _check(self, examples: float, each: float) -> None:
        needed = int(_HELD * examples * each)
        if needed <= self._limit:
            return
        block, lanes = self._shuffle.block_size or 1, self._shuffle.lanes
        # With room to spare, since some windows hold larger records than the average.
        span = int(0.8 * self._limit / (_HELD * self._lanes_held * each))
        fitting = BlockShuffle(min(block, span), max(1, span // block), lanes) if span else None
        raise ArgumentError(
            f"Two windows of {self._shuffle} take {needed} bytes on this host, more than "
            f"max_buffer_bytes={self._limit}. Raise that in LoaderOptions"
            + (f", or use {fitting}, which is another order." if fitting else ".")
        )

    def read(self, task: Task, fetcher: Threads) -> Input:
        """Reads a task's real rows. If `fetcher` has a thread, that reads the next window."""
        cells = self._plan.cells(task.step, task.count, task.rows)
        draws = self._engine.without_excluded(self._plan.draws_of(cells))
        real = np.flatnonzero(draws.indices != FILLER)
        readings = [Reading(0, real, self._stored(cells, real, fetcher))] if len(real) else []
        return Input(draws, readings)

    def _stored(self, cells: Cells, real: Ints, fetcher: Threads) -> Stored:
        indices, offsets = cells.indices[real], cells.offsets[real]
        in_last_step = real // self._width == real[-1] // self._width
        was_held = set(self._held)
        places, parts, kept = [], [], []
        for epoch, run in runs(cells.epochs[real]):
            order = self._plan.block_epoch(epoch)
            windows = order.windows(offsets[run])
            for number in np.unique(windows).tolist():
                key, rows = (epoch, number), run.start + np.flatnonzero(windows == number)
                # Earlier windows are over, unless the last step still draws from them.
                self._held = {k: held for k, held in self._held.items() if k >= key or k in kept}
                window = result_of(self._window(key, order, Threads(0)))
                found = np.searchsorted(window.indices, indices[rows])
                places.append(rows)
                parts.append(window.stored.take(found))
                if in_last_step[rows].any():
                    kept.append(key)
                del window
        # Not on a resume's first read, whose window may be the only one ever needed.
        if fetcher and was_held and len(self._held) < _HELD:
            self._fetch_after(key, order, fetcher)
        return Stored.joined(parts).take(np.concatenate(places).argsort())

    def _fetch_after(self, key: tuple[int, int], order: BlockEpoch, fetcher: Threads) -> None:
        epoch, number = key
        if number + 1 < order.window_count:
            self._window((epoch, number + 1), order, fetcher)
        elif epoch + 1 != self._plan.num_epochs:
            self._window((epoch + 1, 0), self._plan.block_epoch(epoch + 1), fetcher)

    def _window(self, key: tuple[int, int], order: BlockEpoch, on: Threads) -> Future[_Window]:
        def load() -> _Window:
            if self._shares_lanes:
                indices = order.window_indices_of(self._rows, key[1])
            else:
                indices = order.window_indices(self._lanes, key[1])
            if (exclusion := self._engine.exclusion) is not None:
                indices = indices[~exclusion.holds(0, indices)]
            self._check(len(indices), self._reader.stored_bytes(indices) / max(len(indices), 1))
            return _Window(indices, self._reader.read(indices))

        if key not in self._held:
            self._held[key] = on.submit(load)
        return self._held[key]


def window_buffer(engine: Engine, view: View) -> WindowBuffer | None:
    """Returns a buffer where the order has windows, and refuses those that are too large."""
    plan, reader = engine.order, engine.readers[0]
    if not isinstance(plan, Plan) or not isinstance(plan.shuffle, BlockShuffle):
        return None
    if reader.example_bytes is None:
        return None
    return WindowBuffer(engine, plan, view)
