"""Looking records up in their indexes."""

import contextlib
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dethost.errors import DataError
from dethost.formats.index import Index, IndexFormat, bound_checksums, end_of, entry_pairs
from dethost.formats.shards import Shard
from dethost.formats.shelves import Indexes
from dethost.storage.local import LocalStore
from dethost.storage.store import Store, changed, redact_url
from dethost.util import threads
from dethost.util.vectors import Ints

# Past this many records, entries are read from the index files, so memory does not grow.
_MOST_ENTRIES_IN_MEMORY = 2**21


class Spans(NamedTuple):
    """Where records lie, as the index says. A corrupt entry has the length 0."""

    starts: Ints
    lengths: Ints
    checksums: np.ndarray


class Entries:
    """Finds or builds each index when it is first needed."""

    def __init__(
        self, store: Store, shards: Sequence[Shard], kind: IndexFormat, index_dir: str | None
    ) -> None:
        self._store, self._shards = store, shards
        # Indexes lie there, also those of remote shards.
        self._disk = store if isinstance(store, LocalStore) else LocalStore()
        self._finder = Indexes(store, kind, index_dir)
        self._indexes: dict[int, Index] = {}
        self._ends = np.array(
            [end_of(s) if s.summary else s.version.size for s in shards], np.int64
        )
        self._bases = np.cumsum([0, *(shard.length + 1 for shard in shards)])
        small = self._bases[-1] <= _MOST_ENTRIES_IN_MEMORY
        self._table = np.zeros(self._bases[-1], kind.entry) if small else None
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._disk.kept_open()

    def pairs(self, shards: Ints, records: Ints) -> tuple[np.ndarray, np.ndarray]:
        """Returns each record's entry, and the next one."""
        if len(self._indexes) < len(self._shards):
            self._load(np.unique(shards).tolist())
        if self._table is None:
            first, after = entry_pairs(self._disk, self._indexes, shards, records).T
            return first, after
        places = self._bases[shards] + records
        return self._table[places], self._table[places + 1]

    def spans(self, shards: Ints, records: Ints, longest: int) -> Spans:
        first, after = self.pairs(shards, records)
        starts, stops = first["start"].astype(np.int64), after["start"].astype(np.int64)
        lengths = stops - starts
        usable = (starts >= 0) & (starts < stops) & (stops <= self._ends[shards])
        usable &= lengths <= longest
        return Spans(starts, lengths * usable, bound_checksums(first["check"], records))

    def _load(self, needed: Sequence[int]) -> None:
        # Local shards are all checked at once, so a cut one fails every host at its first step.
        wanted = needed if self._store.is_remote else range(len(self._shards))
        with self._lock:
            numbers = [number for number in wanted if number not in self._indexes]
            found = self._finder.get([self._shards[number] for number in numbers], self._shards)
            for number, index in zip(numbers, found, strict=True):
                self._adopt(number, index)

    def _refuse_changed(self, shard: Shard) -> None:
        if self._store.stat([shard.path]) != [shard.version]:
            raise changed(shard.path)

    def rebuild(self, number: int) -> None:
        self._refuse_changed(self._shards[number])
        with self._lock:
            self._adopt(number, self._finder.build(self._shards[number]))

    def renew(self, number: int) -> str:
        """Makes sure that a loose file's entries are as built, and says where they are."""
        self._shards[number].check_unchanged(self._store)
        if self._indexes[number].is_valid():
            with self._lock:
                self._adopt(number, self._indexes[number])
        else:
            self.rebuild(number)
        return self._indexes[number].path or "in memory"

    def _adopt(self, number: int, index: Index) -> None:
        if index.shard != self._shards[number]:
            raise DataError(
                f"{redact_url(index.shard.path)} has changed since the index was built by which its "
                "records were counted. Restore it, or restart the job on the new data, after "
                "`dethost index` if hosts share their indexes."
            )
        if self._table is not None and (entries := index.entries()) is not None:
            self._table[self._bases[number] : self._bases[number + 1]] = entries
        self._indexes[number] = index
