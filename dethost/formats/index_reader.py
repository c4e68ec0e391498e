"""Reading records through their indexes, and mending an index that does not fit them."""

import collections
import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dethost.batching.failures import RowError
from dethost.batching.raw import RawRecords, check_budget
from dethost.errors import DataError
from dethost.formats.base import Format, ShardFiles, ShardReader
from dethost.formats.index import Index, IndexCache, IndexFormat, bind_checksums, data_end
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, changed
from dethost.util import threads
from dethost.util.vectors import Ints, objects, runs

# Past this many records, entries are read from the index files, so memory does not grow.
_MAX_ENTRIES_IN_MEMORY = 2**21


class Spans(NamedTuple):
    """Where records lie, as the index says. A corrupt entry has the length 0."""

    starts: Ints
    lengths: Ints
    checksums: np.ndarray


class Attempt(NamedTuple):
    """What one try at some records gave.

    Attributes:
        is_bad: The rows that fail a check.
        is_suspect: Those of them for which the index may be to blame, and not the data.
    """

    data: list[bytes]
    is_bad: np.ndarray
    is_suspect: np.ndarray


class IndexedReader(ShardReader):
    """Gives the bytes of each record that a format's `index_format` lists, with its CRC verified.

    It serves as it is wherever records are plain stretches of a file.
    """

    max_record_bytes = 2**62
    # How often one read may mend a shard's index.
    max_repairs = 1

    def __init__(self, files: ShardFiles, format: Format[Any]) -> None:
        super().__init__(files)
        assert format.index_format is not None
        self._unit = format.unit
        self.entries = Entries(files, format.index_format)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self.entries.kept_open()

    def spans(self, shards: Ints, records: Ints) -> Spans:
        return self.entries.spans(shards, records, self.max_record_bytes)

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self.spans(shards, records).lengths.sum())

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        spans = self.spans(shards, records)
        check_budget(spans.lengths.sum(), max_bytes)
        attempt = self.attempt(shards, spans)
        repairs: collections.Counter[int] = collections.Counter()
        # A mended index explains all records of its shard, but may bring another's to light.
        while attempt.is_suspect.any():
            suspects = np.unique(shards[attempt.is_suspect]).tolist()
            mendable = [shard for shard in suspects if repairs[shard] < self.max_repairs]
            if not mendable:
                break
            for shard in mendable:
                self.repair(shard)
            repairs.update(mendable)
            attempt = self.attempt(shards, self.spans(shards, records))
        failures = [
            self.failure(row, int(shards[row]), int(records[row]), attempt.is_suspect[row])
            for row in np.flatnonzero(attempt.is_bad).tolist()
        ]
        return RawRecords(objects(attempt.data), failures=failures)

    def attempt(self, shards: Ints, spans: Spans) -> Attempt:
        """Reads and verifies the records where the index says they are."""
        data = self.cut(shards, spans.starts, spans.lengths)
        checksums = np.fromiter(map(google_crc32c.value, data), np.uint32, len(data))
        is_bad = (checksums != spans.checksums) | (spans.lengths == 0)
        return Attempt(data, is_bad, is_suspect=is_bad)

    def cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        """Returns the bytes of each stretch."""
        return self.files.ranges.cut(shards, starts, lengths)

    def repair(self, shard: int) -> None:
        self.files.shards[shard].check_unchanged(self.files.store)
        self.entries.verify(shard)

    def failure(self, row: int, shard: int, record: int, is_suspect: bool) -> RowError:
        """Says what is wrong with a record that is still bad after all repairs."""
        detail = (
            f"it has changed since its index was built ({self.entries.place_of(shard)}). If that "
            "was meant, delete the index wherever it is kept"
        )
        number = self.record_number(shard, record)
        return self.files.shards[shard].damage(row, number, detail, self._unit)


class Entries:
    """Looks records up in their indexes. It finds or builds each index when it is first needed."""

    def __init__(self, files: ShardFiles, format: IndexFormat) -> None:
        self._store = files.store
        self._shards = files.shards
        # Indexes lie on the disk, also those of remote shards.
        self._disk = files.store if isinstance(files.store, LocalStore) else LocalStore()
        self._cache = IndexCache(files.store, format, files.index_dir, files.index_store)
        self._is_loose = bool(format.key)
        self._indexes: dict[int, Index] = {}
        self._ends = np.array(list(map(data_end, files.shards)), np.int64)
        self._first_entries = np.cumsum([0, *(shard.length + 1 for shard in files.shards)])
        count = self._first_entries[-1]
        self._table = np.zeros(count, format.entry) if count <= _MAX_ENTRIES_IN_MEMORY else None
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._disk.kept_open()

    def pairs(self, shards: Ints, records: Ints) -> tuple[np.ndarray, np.ndarray]:
        """Returns each record's entry, and the next one."""
        if len(self._indexes) < len(self._shards):
            self._load(np.unique(shards).tolist())
        if self._table is None:
            entries, following = _read_pairs(self._disk, self._indexes, shards, records).T
            return entries, following
        places = self._first_entries[shards] + records
        return self._table[places], self._table[places + 1]

    def spans(self, shards: Ints, records: Ints, max_record_bytes: int) -> Spans:
        entries, following = self.pairs(shards, records)
        starts = entries["start"].astype(np.int64)
        stops = following["start"].astype(np.int64)
        lengths = stops - starts
        is_usable = (starts >= 0) & (starts < stops) & (stops <= self._ends[shards])
        is_usable &= lengths <= max_record_bytes
        checksums = bind_checksums(entries["check"], records)
        return Spans(starts, np.where(is_usable, lengths, 0), checksums)

    def place_of(self, shard: int) -> str:
        """Says where a shard's index is."""
        return self._indexes[shard].path or "in memory"

    def verify(self, shard: int) -> None:
        """Makes sure that a loose file's entries are intact."""
        if self._indexes[shard].is_intact():
            with self._lock:
                self._adopt(shard, self._indexes[shard])
        else:
            self.rebuild(shard)

    def rebuild(self, shard: int) -> None:
        """Scans a shard again, unless it has changed."""
        file = self._shards[shard]
        if self._store.stat([file.path]) != [file.version]:
            raise changed(file.path)
        with self._lock:
            self._adopt(shard, self._cache.build(file))

    def _load(self, needed: Sequence[int]) -> None:
        # TFDS's local shards are all checked now, so a cut one fails every host at its first step.
        is_lazy = self._store.is_remote or self._is_loose
        wanted = needed if is_lazy else range(len(self._shards))
        if all(shard in self._indexes for shard in wanted):
            return
        with self._lock:
            missing = [shard for shard in wanted if shard not in self._indexes]
            found = self._cache.get([self._shards[shard] for shard in missing], self._shards)
            for shard, index in zip(missing, found, strict=True):
                self._adopt(shard, index)

    def _adopt(self, shard: int, index: Index) -> None:
        if index.shard != self._shards[shard]:
            raise DataError(
                f"{index.shard} has changed since the index was built by which its records were "
                "counted. Restore it, or restart the job on the new data, after `dethost index` "
                "if hosts share their indexes."
            )
        if self._table is not None:
            entries = index.entries()
            if entries is not None:
                self._table[self._first_entries[shard] : self._first_entries[shard + 1]] = entries
        self._indexes[shard] = index


def _read_pairs(
    disk: Store, indexes: Mapping[int, Index], shards: Ints, records: Ints
) -> np.ndarray:
    """Returns each record's entry and the next one, or zeros where the index's file is gone."""
    groups = [rows for _, rows in runs(shards)]
    used = [indexes[int(shards[rows.start])] for rows in groups]
    if all(index.path for index in used):
        with contextlib.suppress(DataError):
            return _read_pairs_from_files(disk, used, groups, records)
    if len(groups) > 1:
        parts = [_read_pairs(disk, indexes, shards[rows], records[rows]) for rows in groups]
        return np.concatenate(parts)
    entries = None if used[0].path else used[0].entries()
    if entries is None:
        return np.zeros((len(records), 2), used[0].format.entry)
    return np.stack([entries[records], entries[records + 1]], axis=1)


def _read_pairs_from_files(
    disk: Store, indexes: list[Index], groups: list[slice], records: Ints
) -> np.ndarray:
    format = indexes[0].format
    width = 2 * format.entry.itemsize
    # Before a file's pairs comes as much of its header's end, which names the shard's content.
    group_starts = np.array([group.start for group in groups])
    starts = format.header_size + format.entry.itemsize * records
    starts = np.insert(starts, group_starts, format.header_size - width)
    files = np.arange(len(groups)).repeat([group.stop - group.start + 1 for group in groups])
    paths = [str(index.path) for index in indexes]
    sizes = np.array([format.file_size(index.shard) for index in indexes])
    ranges = Ranges(paths, sizes, files, starts, np.full(len(starts), width))
    pairs = np.frombuffer(disk.read(ranges), format.entry).reshape(-1, 2)
    heads = group_starts + np.arange(len(groups))
    if pairs[heads].tobytes() != b"".join(index.head[-width:] for index in indexes):
        raise DataError("An index was rebuilt for another content of its shard.")
    return np.delete(pairs, heads, axis=0)
