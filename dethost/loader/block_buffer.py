"""Reading an order's windows whole, in long runs, and handing out their rows."""

import collections
import functools
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from dethost.batching.raw import RawBatch
from dethost.errors import ArgumentError
from dethost.loader.engine import Engine, Input, Task
from dethost.loader.reading import Reading
from dethost.loader.views import View
from dethost.planning.order import FILLER, Draws, WindowKey, Windows
from dethost.util.threads import ThreadPool, result_of
from dethost.util.vectors import Ints

# The window in use, and the next one.
_WINDOWS_HELD = 2
# A suggested shuffle leaves room, since some windows hold larger records than the average.
_SUGGESTED_FILL = 0.8


class _Examples(NamedTuple):
    """A source's ascending indices, and what was read for each."""

    indices: Ints
    raw: RawBatch


# By the number of the source.
_Window: TypeAlias = dict[int, _Examples]


class WindowBuffer:
    """Holds a host's current window and the next. Tasks must come in the order of their steps."""

    def __init__(self, engine: Engine, windows: Windows) -> None:
        self._engine = engine
        self._windows = windows
        self._held: dict[WindowKey, Future[_Window]] = {}
        example_bytes = max(reader.facts.example_bytes or 0 for reader in engine.readers)
        self._check_fits(windows.size, example_bytes)

    def _check_fits(self, examples: float, example_bytes: float) -> None:
        limit = self._engine.options.buffer_bytes
        needed = int(_WINDOWS_HELD * examples * example_bytes)
        if needed <= limit:
            return
        max_size = _SUGGESTED_FILL * limit / (_WINDOWS_HELD * example_bytes)
        fitting = self._windows.fitting_shuffle(max_size)
        alternative = f", or use {fitting}, which is another order" if fitting else ""
        raise ArgumentError(
            f"Two windows of {self._engine.order.shuffle} take {needed} bytes on this host, more "
            f"than max_buffer_bytes={limit}. Raise that in LoaderOptions{alternative}."
        )

    def read(self, task: Task, fetcher: ThreadPool) -> Input:
        """Reads a task's real rows. If `fetcher` has a thread, that reads the next window."""
        draws = self._engine.draws(task.step, task.count, task.rows)
        real = np.flatnonzero(draws.indices != FILLER)
        if not len(real):
            return Input(draws, [])
        is_first_read = not self._held
        last_step_start = real[-1] - real[-1] % len(task.rows)
        in_last_step: list[WindowKey] = []
        pieces = []
        for key, rows in self._windows.group(task.step, task.count, real):
            # Earlier windows are over, unless the last step still draws from them.
            self._held = {
                other: window
                for other, window in self._held.items()
                if other >= key or other in in_last_step
            }
            pieces += self._take(key, draws, rows)
            if rows[-1] >= last_step_start:
                in_last_step.append(key)
        # After a resume, the first window may be the only one that is ever needed.
        if fetcher and not is_first_read and len(self._held) < _WINDOWS_HELD:
            following = self._windows.after(key)
            if following is not None:
                self._fetch(following, fetcher)
        return Input(draws, _join_by_source(pieces))

    def _take(self, key: WindowKey, draws: Draws, rows: Ints) -> list[Reading]:
        """Returns what these rows draw from one window."""
        window = result_of(self._fetch(key, ThreadPool(0)))
        readings = []
        for source, examples in window.items():
            of_source = rows[draws.sources[rows] == source]
            if len(of_source):
                found = np.searchsorted(examples.indices, draws.indices[of_source])
                readings.append(Reading(source, of_source, examples.raw.take(found)))
        return readings

    def _fetch(self, key: WindowKey, threads: ThreadPool) -> Future[_Window]:
        if key not in self._held:
            self._held[key] = threads.submit(functools.partial(self._load, key))
        return self._held[key]

    def _load(self, key: WindowKey) -> _Window:
        readers = self._engine.readers
        exclusion = self._engine.exclusion
        wanted = {
            source: indices if exclusion is None else indices[~exclusion.holds(source, indices)]
            for source, indices in self._windows.contents(key).items()
        }
        count = sum(map(len, wanted.values()))
        nbytes = sum(readers[source].stored_bytes(indices) for source, indices in wanted.items())
        self._check_fits(count, nbytes / max(count, 1))
        return {
            source: _Examples(indices, readers[source].read(indices))
            for source, indices in wanted.items()
        }


def _join_by_source(pieces: list[Reading]) -> list[Reading]:
    """Returns one reading for each source, with its rows ascending."""
    by_source = collections.defaultdict(list)
    for piece in pieces:
        by_source[piece.source].append(piece)
    readings = []
    for source, parts in sorted(by_source.items()):
        rows = np.concatenate([part.rows for part in parts])
        first, *others = (part.raw for part in parts if part.raw is not None)
        raw = first.followed_by(others)
        ascending = rows.argsort()
        readings.append(Reading(source, rows[ascending], raw.take(ascending)))
    return readings


def window_buffer(engine: Engine, view: View, step: int) -> WindowBuffer | None:
    """Returns a buffer where the order has windows, and refuses those that are too large."""
    if any(reader.facts.example_bytes is None for reader in engine.readers):
        return None
    rows = view.rows(engine.order.batch_size(step))
    windows = engine.order.windows(rows, view.microbatches)
    return None if windows is None else WindowBuffer(engine, windows)
