"""Reading all rows of a task at once, where they fit its share of memory."""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dethost.batching.raw import OverBudget, RawBatch
from dethost.errors import Error
from dethost.planning.order import FILLER, Draws
from dethost.sources import index_maps
from dethost.sources.reader import Reader
from dethost.util.vectors import Ints, grouped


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


class TaskReader:
    """Reads from a Loader's sources. Those that can be merged are read in one go."""

    def __init__(self, readers: Sequence[Reader], *, processes_alike: bool) -> None:
        """`processes_alike` says that no function or label tells the sources' rows apart."""
        self._readers = readers
        self._processes_alike = processes_alike
        self._merged: list[Reader] = []
        # By source, its merged reader's place in that list, and its first index there.
        self._groups = np.full(len(readers), -1)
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
            self._groups[sources] = len(self._merged)
            self._offsets[sources] = np.cumsum([0, *map(len, readers[:-1])])
            self._merged.append(merged)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for reader in (*self._readers, *self._merged):
                stack.enter_context(reader.kept_open())
            yield

    def read(self, draws: Draws, max_bytes: float) -> list[Reading]:
        real = np.flatnonzero(draws.indices != FILLER)
        row_bytes = max_bytes / max(len(real), 1)
        readings = []
        for group, places in grouped(self._groups[draws.sources[real]]):
            rows = real[places]
            raw = None if group < 0 else self._read_merged(group, draws, rows, row_bytes)
            if raw is not None and self._processes_alike:
                readings.append(Reading(int(draws.sources[rows].min()), rows, raw))
                continue
            for source, among in grouped(draws.sources[rows]):
                if raw is None:
                    readings.append(self._read_alone(source, draws, rows[among], row_bytes))
                else:
                    readings.append(Reading(source, rows[among], raw.take(among)))
        return readings

    def _read_alone(self, source: int, draws: Draws, rows: Ints, row_bytes: float) -> Reading:
        try:
            raw = self._readers[source].read(draws.indices[rows], row_bytes * len(rows))
        except OverBudget:
            return Reading(source, rows)
        return Reading(source, rows, raw)

    def _read_merged(
        self, group: int, draws: Draws, rows: Ints, row_bytes: float
    ) -> RawBatch | None:
        """Returns None if anything fails. The sources themselves then tell why."""
        indices = draws.indices[rows] + self._offsets[draws.sources[rows]]
        try:
            raw = self._merged[group].read(indices, row_bytes * len(rows))
        except (Error, OverBudget):
            return None
        return None if raw.failures else raw
