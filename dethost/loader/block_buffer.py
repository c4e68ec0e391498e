"""Reading an order's windows whole, in long runs, and handing out their rows."""

import collections
import functools
import math
from concurrent.futures import Future

import numpy as np

from dethost.errors import ArgumentError
from dethost.loader.engine import Engine, Input, Task
from dethost.loader.reading import Reading
from dethost.loader.views import View
from dethost.planning.order import FILLER, Draws, WindowKey, Windows
from dethost.util.threads import ThreadPool, result_of
from dethost.util.vectors import Ints, concatenated_ranges, grouped

# The window in use, and the next one.
_WINDOWS_HELD = 2
# A suggested shuffle leaves room, since some windows hold larger records than the average.
_SUGGESTED_FILL = 0.8
# How many remote sources that cannot be merged are read at a time.
_REMOTE_SOURCES_AT_ONCE = 32


class _Window:
    """What was read for some draws.

    A row is found by its key, which tells an example's epochs apart. So no two rows get the same
    object, which a user's function may change.
    """

    def __init__(self, draws: Draws, readings: list[Reading]) -> None:
        self._readings = readings
        counts = np.array([len(reading.rows) for reading in readings], np.int64)
        rows = np.concatenate([counts[:0], *(reading.rows for reading in readings)])
        by_key = draws.keys[rows].argsort()
        # For each row, by ascending key: its draw, its reading, and its place in that.
        self._draws = _draws_at(draws, rows[by_key])
        self._numbers = np.arange(len(readings)).repeat(counts)[by_key]
        self._places = concatenated_ranges(counts)[by_key]

    def take(self, draws: Draws, rows: Ints) -> list[Reading]:
        """Returns those of a task's rows that this window holds."""
        if not self._readings:
            return []
        wanted = _draws_at(draws, rows)
        found = np.searchsorted(self._draws.keys[:-1], wanted.keys)
        held = _draws_at(self._draws, found)
        is_held = (held.sources == wanted.sources) & (held.indices == wanted.indices)
        is_held &= held.keys == wanted.keys
        rows = rows[is_held]
        found = found[is_held]
        taken = []
        for number, among in grouped(self._numbers[found]):
            source, _, raw = self._readings[number]
            assert raw is not None
            taken.append(Reading(source, rows[among], raw.take(self._places[found[among]])))
        return taken


def _draws_at(draws: Draws, rows: Ints) -> Draws:
    return Draws(draws.sources[rows], draws.indices[rows], draws.keys[rows])


class WindowBuffer:
    """Holds a host's current window and the next. Tasks must come in the order of their steps.

    Attributes:
        unbuffered: The sources without `example_bytes`, whose rows each task reads by itself.
    """

    def __init__(self, engine: Engine, windows: Windows) -> None:
        self._engine = engine
        self._windows = windows
        self._held: dict[WindowKey, Future[_Window]] = {}
        facts = [reader.facts for reader in engine.readers]
        self._is_buffered = np.array([each.example_bytes is not None for each in facts])
        self.unbuffered = [engine.readers[n] for n in np.flatnonzero(~self._is_buffered)]
        self._at_once = _REMOTE_SOURCES_AT_ONCE if any(each.is_remote for each in facts) else 1
        example_bytes = windows.mean_bytes([each.example_bytes or 0 for each in facts])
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
        """Reads a task's buffered rows. If `fetcher` has a thread, that reads the next window."""
        draws = self._engine.draws(task.step, task.count, task.rows)
        real = np.flatnonzero(draws.indices != FILLER)
        if not len(real):
            return Input(draws, [])
        is_first_read = not self._held
        width = len(draws.indices) // task.count
        last_step_start = real[-1] - real[-1] % width
        in_last_step: list[WindowKey] = []
        pieces = []
        for key, rows in self._windows.group(task.step, task.count, real):
            # Earlier windows are over, unless the last step still draws from them.
            self._held = {
                other: window
                for other, window in self._held.items()
                if other >= key or other in in_last_step
            }
            pieces += result_of(self._fetch(key, ThreadPool(0))).take(draws, rows)
            if rows[-1] >= last_step_start:
                in_last_step.append(key)
        # After a resume, the first window may be the only one that is ever needed.
        if fetcher and not is_first_read and len(self._held) < _WINDOWS_HELD:
            following = self._windows.after(key)
            if following is not None:
                self._fetch(following, fetcher)
        return Input(draws, _join_by_source(pieces))

    def _fetch(self, key: WindowKey, threads: ThreadPool) -> Future[_Window]:
        if key not in self._held:
            self._held[key] = threads.submit(functools.partial(self._load, key))
        return self._held[key]

    def _load(self, key: WindowKey) -> _Window:
        engine = self._engine
        cells = self._windows.contents(key)
        draws = Draws(cells.sources, cells.indices, engine.order.keys(cells))
        if engine.exclusion is not None:
            draws = engine.exclusion.applied(draws)
        wanted = np.flatnonzero(self._is_buffered[draws.sources] & (draws.indices != FILLER))
        in_stored_order = np.lexsort([draws.indices[wanted], draws.sources[wanted]])
        draws = _draws_at(draws, wanted[in_stored_order])
        nbytes = engine.task_reader.stored_bytes(draws, self._at_once)
        self._check_fits(len(wanted), nbytes / max(len(wanted), 1))
        return _Window(draws, engine.task_reader.read(draws, math.inf, self._at_once))


def _join_by_source(pieces: list[Reading]) -> list[Reading]:
    """Returns one reading for each source, with its rows ascending."""
    by_source = collections.defaultdict(list)
    for piece in pieces:
        by_source[piece.source].append(piece)
    readings = []
    for source, parts in sorted(by_source.items()):
        if len(parts) == 1:
            readings += parts
            continue
        rows = np.concatenate([part.rows for part in parts])
        first, *others = (part.raw for part in parts if part.raw is not None)
        raw = first.followed_by(others)
        ascending = rows.argsort()
        readings.append(Reading(source, rows[ascending], raw.take(ascending)))
    return readings


def window_buffer(engine: Engine, view: View, step: int) -> WindowBuffer | None:
    """Returns a buffer where the order has windows, and refuses those that are too large."""
    if all(reader.facts.example_bytes is None for reader in engine.readers):
        return None
    slots = view.rows(engine.order.batch_size(step)) // engine.order.repeats
    windows = engine.order.windows(slots, view.microbatches)
    return None if windows is None else WindowBuffer(engine, windows)
