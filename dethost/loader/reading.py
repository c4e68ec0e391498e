"""Reading all rows of a task at once, where they fit its share of memory."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from dethost.batching.raw import OverBudget, RawBatch
from dethost.errors import Error
from dethost.planning.order import FILLER, Draws
from dethost.sources import index_maps
from dethost.sources.reader import Reader
from dethost.util.threads import ThreadPool, result_of
from dethost.util.vectors import Ints, grouped

T = TypeVar("T")


class Reading(NamedTuple):
    """The rows of a task that one source fills.

    Attributes:
        source: Its number. With `raw`, the rows may also be of other sources that decode alike.
        rows: The ascending places among the task's draws.
        raw: What was read for them. If None, they are read a few at a time, as they are processed.
    """

    source: int
    rows: Ints
    raw: RawBatch | None = None


def readings_of(draws: Draws) -> list[Reading]:
    """Returns the rows that are no filler, by source, and reads nothing."""
    rows = np.flatnonzero(draws.indices != FILLER)
    return [Reading(source, rows[places]) for source, places in grouped(draws.sources[rows])]


def read_rows(reader: Reader, indices: Ints, draws: Draws, max_bytes: float = math.inf) -> RawBatch:
    """Reads indices for some of these draws. An example that has several rows is read once."""
    if draws.copies is None:
        return reader.read(indices, max_bytes)
    is_first = np.diff(indices, prepend=FILLER) != 0
    raw = reader.read(indices[is_first], max_bytes * is_first.mean())
    return raw.take(is_first.cumsum() - 1)


class TaskReader:
    """Reads from a Loader's sources. Those that can be merged are read in one go."""

    def __init__(self, readers: Sequence[Reader], *, processes_alike: bool) -> None:
        """`processes_alike` says that no function, label or shape tells the sources' rows apart."""
        self._source_count = len(readers)
        # The sources' readers, and then the merged ones.
        self._readers = list(readers)
        self._processes_alike = processes_alike
        # By source, the place in that list of the reader to use, and its first index there.
        self._groups = np.arange(len(readers))
        self._offsets = np.zeros(len(readers), np.int64)
        by_key: dict[Hashable, list[int]] = collections.defaultdict(list)
        for source, reader in enumerate(readers):
            by_key[index_maps.merge_key(reader)].append(source)
        for key, sources in by_key.items():
            if key is not None and len(sources) > 1:
                with contextlib.suppress(Error):
                    self._merge(sources)

    def _merge(self, sources: list[int]) -> None:
        readers = [self._readers[source] for source in sources]
        merged = index_maps.merge(readers)
        if merged is not None:
            self._groups[sources] = len(self._readers)
            self._offsets[sources] = np.cumsum([0, *map(len, readers[:-1])])
            self._readers.append(merged)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for reader in self._readers:
                stack.enter_context(reader.kept_open())
            yield

    def stored_bytes(self, draws: Draws, at_once: int = 1) -> float:
        """Returns about how much memory `read` would take."""
        calls = [
            functools.partial(self._readers[group].stored_bytes, self._indices(draws, rows))
            for group, rows in self._rows_by_group(draws)
        ]
        return sum(_call_all(calls, at_once))

    def read(self, draws: Draws, max_bytes: float, at_once: int = 1) -> list[Reading]:
        """Reads the rows that are no filler, from up to `at_once` readers at a time."""
        row_bytes = max_bytes / max(int(np.count_nonzero(draws.indices != FILLER)), 1)
        calls = [
            functools.partial(self._read_group, group, draws, rows, row_bytes, at_once)
            for group, rows in self._rows_by_group(draws)
        ]
        return list(itertools.chain.from_iterable(_call_all(calls, at_once)))

    def _rows_by_group(self, draws: Draws) -> list[tuple[int, Ints]]:
        real = np.flatnonzero(draws.indices != FILLER)
        groups = self._groups[draws.sources[real]]
        return [(group, real[places]) for group, places in grouped(groups)]

    def _indices(self, draws: Draws, rows: Ints) -> Ints:
        """Returns these rows' indices in the reader of their group."""
        return draws.indices[rows] + self._offsets[draws.sources[rows]]

    def _read_group(
        self, group: int, draws: Draws, rows: Ints, row_bytes: float, at_once: int
    ) -> list[Reading]:
        if group < self._source_count:
            return [self._read_alone(group, draws, rows, row_bytes)]
        raw = self._read_merged(group, draws, rows, row_bytes)
        if raw is not None and self._processes_alike:
            return [Reading(int(draws.sources[rows].min()), rows, raw)]
        by_source = grouped(draws.sources[rows])
        if raw is not None:
            return [Reading(source, rows[among], raw.take(among)) for source, among in by_source]
        calls = [
            functools.partial(self._read_alone, source, draws, rows[among], row_bytes)
            for source, among in by_source
        ]
        return _call_all(calls, at_once)

    def _read_alone(self, source: int, draws: Draws, rows: Ints, row_bytes: float) -> Reading:
        reader = self._readers[source]
        try:
            raw = read_rows(reader, draws.indices[rows], draws, row_bytes * len(rows))
        except OverBudget:
            return Reading(source, rows)
        return Reading(source, rows, raw)

    def _read_merged(
        self, group: int, draws: Draws, rows: Ints, row_bytes: float
    ) -> RawBatch | None:
        """Returns None if anything fails. The sources themselves then tell why."""
        indices = self._indices(draws, rows)
        try:
            raw = read_rows(self._readers[group], indices, draws, row_bytes * len(rows))
        except (Error, OverBudget):
            return None
        return None if raw.failures else raw


def _call_all(calls: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    """Returns the results in order, or raises the error of the first call that has one."""
    count = min(len(calls), at_once)
    if count <= 1:
        return [call() for call in calls]
    threads = ThreadPool(count)
    try:
        futures = [threads.submit(call) for call in calls]
        return [result_of(future) for future in futures]
    finally:
        threads.stop()
        threads.join()
