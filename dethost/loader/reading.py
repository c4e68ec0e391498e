"""Reading the examples of a task from its sources."""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from dethost.errors import Error
from dethost.loader.collate import Reading, readings_of
from dethost.planning.order import Draws
from dethost.sources.joint import Joint, kin_of
from dethost.sources.reader import Reader


class Intake:
    """Reads sources of one kin together. `is_plain` says that no function tells them apart."""

    def __init__(self, readers: Sequence[Reader], *, is_plain: bool) -> None:
        self._readers, self._is_plain = readers, is_plain and readers[0].label is None
        families: dict[Hashable, list[int]] = collections.defaultdict(list)
        for source, reader in enumerate(readers if len(readers) > 1 else []):
            if (kin := kin_of(reader)) is not None:
                families[kin].append(source)
        # By source, its joint and its place among the members.
        self._places: dict[int, tuple[Joint, int]] = {}
        for sources in families.values():
            with contextlib.suppress(Error):
                if len(sources) > 1 and (joint := Joint.of([readers[n] for n in sources])):
                    self._places.update({n: (joint, place) for place, n in enumerate(sources)})

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        joints = {joint for joint, _ in self._places.values()}
        with contextlib.ExitStack() as stack:
            for reader in (*self._readers, *(joint.reader for joint in joints)):
                stack.enter_context(reader.kept_open())
            yield

    def read(self, draws: Draws, most_bytes: float) -> list[Reading]:
        wanted, found = readings_of(draws, len(self._readers)), []
        each = most_bytes / max(sum(len(reading.rows) for reading in wanted), 1)
        by_joint = collections.defaultdict(list)
        for reading in wanted:
            by_joint[self._places.get(reading.source, [None])[0]].append(reading)
        for joint, readings in by_joint.items():
            together = joint and self._together(joint, readings, draws, each)
            found += together or [self._alone(reading, draws, each) for reading in readings]
        return found

    def _alone(self, reading: Reading, draws: Draws, each: float) -> Reading:
        source, rows, _ = reading
        stored = self._readers[source].read_within(draws.indices[rows], each * max(len(rows), 1))
        return Reading(source, rows, stored)

    def _together(
        self, joint: Joint, readings: list[Reading], draws: Draws, each: float
    ) -> list[Reading] | None:
        indices = np.empty_like(draws.indices)
        for source, own, _ in readings:
            indices[own] = joint.indices(self._places[source][1], draws.indices[own])
        rows = np.sort(np.concatenate([reading.rows for reading in readings]))
        try:
            stored = joint.reader.read_within(indices[rows], each * len(rows))
        except Error:
            return None
        if stored is None or stored.failures:
            return None
        if self._is_plain:
            return [Reading(readings[0].source, rows, stored)]
        return [Reading(n, own, stored.take(rows.searchsorted(own))) for n, own, _ in readings]
