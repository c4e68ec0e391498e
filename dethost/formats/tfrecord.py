"""Random access to TFRecord shards, with every checksum verified."""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from absl import logging

from dethost.errors import DataError
from dethost.formats import framing
from dethost.formats.framing import FOOTER, HEADER, OVERHEAD
from dethost.formats.index import ENTRY, Index, Indexes, bound_checksums, entry_pairs
from dethost.formats.shards import Shard
from dethost.storage import cache
from dethost.storage.local import LocalStore
from dethost.storage.stores import Ranges, Store, changed, shown
from dethost.util import forks
from dethost.util.progress import progress
from dethost.util.vectors import Ints, runs

# Past this many records, entries are read from the index files, so memory does not grow.
_MOST_ENTRIES_IN_MEMORY = 2**21
_LONGEST_REQUEST = 8 << 20
_MOST_BYTES_AT_ONCE = 64 << 20
# A remote request also fetches a gap of up to this many average records, and this many bytes.
_MOST_SKIPPED_RECORDS = 3
_MOST_SKIPPED_BYTES = 512 << 10
# The second is for an index that another process deletes or replaces just then.
_MOST_REBUILDS = 2


class _Frames(NamedTuple):
    """Where records lie, as the index says. A corrupt entry has the length 0."""

    starts: Ints
    lengths: Ints
    checksums: np.ndarray


class TfRecordReader:
    def __init__(self, store: Store, shards: Sequence[Shard], index_dir: str | None) -> None:
        self._store = store
        # Indexes lie there, also those of remote shards.
        self._disk = store if isinstance(store, LocalStore) else LocalStore()
        self._shards = shards
        self._finder = Indexes(store, index_dir)
        self._indexes: dict[int, Index] = {}
        self._has_announced = False
        self._served: set[int] = set()
        self._paths = [shard.path for shard in shards]
        self._sizes = np.array([shard.stamp.size for shard in shards], np.int64)
        self._bases = np.cumsum([0, *(shard.length + 1 for shard in shards)])
        small = self._bases[-1] <= _MOST_ENTRIES_IN_MEMORY
        self._table = np.zeros(self._bases[-1], ENTRY) if small else None
        forks.give_locks(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._disk.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        _, lengths, _ = self._look_up(shards, records)
        return int(lengths.sum()) - OVERHEAD * len(records)

    def read(
        self, shards: Ints, records: Ints, most_bytes: float
    ) -> tuple[list[bytes], dict[int, str]] | None:
        frames = self._look_up(shards, records)
        if frames.lengths.sum() > most_bytes:
            return None
        data, bad, unexplained = self._attempt(shards, frames)
        rebuilds: collections.Counter[int] = collections.Counter()
        # A new index explains every frame of its shard, but may bring the next bad one to light.
        while unexplained.any():
            for shard in np.unique(shards[unexplained]).tolist():
                rebuilds[shard] += 1
                if rebuilds[shard] > _MOST_REBUILDS:
                    raise DataError(
                        f"{shown(self._shards[shard].path)} does not fit the index that was just "
                        "built from it. Something keeps changing it or the index: stop that, or "
                        "give this job a DETHOST_CACHE_DIR of its own."
                    )
                self._rebuild(shard)
            data, bad, unexplained = self._attempt(shards, self._look_up(shards, records))
        if self._store.is_remote:
            self._served.update(shards[~bad].tolist())
        return data, {
            row: self._shards[shards[row]].damage(records[row], "its checksum fails")
            for row in np.flatnonzero(bad).tolist()
        }

    def _attempt(self, shards: Ints, frames: _Frames) -> tuple[list[bytes], np.ndarray, np.ndarray]:
        """Returns the data, which rows are bad, and for which the index may be to blame."""
        starts, lengths, expected = frames
        if not (usable := lengths >= OVERHEAD).all():
            return [b""] * len(shards), np.ones_like(usable), ~usable
        portions = lengths.cumsum() // _MOST_BYTES_AT_ONCE
        results = [
            _verify(
                *self._fetch(shards[run], starts[run], lengths[run]), lengths[run], expected[run]
            )
            for _, run in runs(portions)
        ]
        data, bad, unexplained = zip(*results, strict=True)
        return list(itertools.chain(*data)), np.concatenate(bad), np.concatenate(unexplained)

    def _look_up(self, shards: Ints, records: Ints) -> _Frames:
        if len(self._indexes) < len(self._shards):
            self._load(np.unique(shards).tolist())
        if self._table is not None:
            places = self._bases[shards] + records
            first, after = self._table[places], self._table[places + 1]
        else:
            first, after = entry_pairs(self._disk, self._indexes, shards, records).T
        starts, stops = first["start"].astype(np.int64), after["start"].astype(np.int64)
        lengths = stops - starts
        usable = (starts >= 0) & (starts < stops) & (stops <= self._sizes[shards])
        usable &= lengths <= framing.MAX_RECORD + OVERHEAD
        return _Frames(starts, lengths * usable, bound_checksums(first["check"], records))

    def _fetch(self, shards: Ints, starts: Ints, lengths: Ints) -> tuple[bytes, Ints]:
        """Reads frames, with neighbours in one request. Returns the bytes, and where each ends."""
        gaps = starts[1:] - starts[:-1] - lengths[:-1]
        widest = 0
        if self._store.is_remote:
            widest = min(_MOST_SKIPPED_RECORDS * int(lengths.mean() + 1), _MOST_SKIPPED_BYTES)
        begins = np.ones(len(starts), bool)
        begins[1:] = (gaps < 0) | (gaps > widest) | (shards[1:] != shards[:-1])
        begins[1:] |= starts[1:] // _LONGEST_REQUEST != starts[:-1] // _LONGEST_REQUEST
        spans = lengths.copy()
        spans[1:] += np.where(begins[1:], 0, gaps)
        heads = np.flatnonzero(begins)
        sizes = np.add.reduceat(spans, heads)
        ranges = Ranges(self._paths, self._sizes, shards[heads], starts[heads], sizes)
        return self._store.read(ranges), spans.cumsum()

    def _load(self, needed: Sequence[int]) -> None:
        # Local shards are all checked at once, so a cut one fails every host at its first step.
        wanted = needed if self._store.is_remote else range(len(self._shards))
        with self._lock:
            numbers = [number for number in wanted if number not in self._indexes]
            shards = [self._shards[number] for number in numbers]
            found = self._finder.find(shards)
            missing = sum(s.stamp.size for s, index in zip(shards, found, strict=True) if not index)
            if missing:
                self._announce()
            with progress("Indexing", missing, "B") if missing else contextlib.nullcontext() as bar:
                for number, shard, index in zip(numbers, shards, found, strict=True):
                    self._adopt(number, index or self._build(shard))
                    if bar is not None and not index:
                        bar.update(shard.stamp.size)

    def _announce(self) -> None:
        if self._has_announced:
            return
        self._has_announced = True
        cache.remove_abandoned("indexes")
        if self._store.is_remote:
            folder = shown(self._shards[0].path.rsplit("/", 1)[0])
            logging.warning(
                "There are no indexes beside %s. To build them, each host downloads every shard "
                "that it uses: up to %.1f MB in %d shards. `dethost index %s` does that once, for "
                "all hosts and runs.",
                *(folder, self._sizes.sum() / 1e6, len(self._shards), folder),
            )

    def _build(self, shard: Shard) -> Index:
        shard.check_unchanged(self._store)
        return self._finder.build(shard)

    def _rebuild(self, number: int) -> None:
        shard = self._shards[number]
        # A new index would vouch for new data, in the middle of a run.
        is_in_doubt = number in self._served and shard.stamp.settled == math.inf
        if is_in_doubt or self._store.stamps([shard.path]) != [shard.stamp]:
            raise changed(shard.path)
        with self._lock:
            self._adopt(number, self._finder.build(shard))

    def _adopt(self, number: int, index: Index) -> None:
        if self._table is not None and (entries := index.entries()) is not None:
            self._table[self._bases[number] : self._bases[number + 1]] = entries
        self._indexes[number] = index


def _verify(
    content: bytes, stops: Ints, lengths: Ints, expected: np.ndarray
) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    starts, sizes = stops - lengths, lengths - OVERHEAD
    bounds = map(slice, (starts + HEADER).tolist(), (stops - FOOTER).tolist())
    data = list(map(content.__getitem__, bounds))
    count = len(data)
    data_fits = (
        framing.masked(np.fromiter(map(google_crc32c.value, data), np.uint32, count)) == expected
    )
    frame_fits = framing.words_at(content, starts, "<i8") == sizes
    frame_fits &= framing.words_at(content, stops - FOOTER, "<u4") == expected
    distinct, which = np.unique(sizes, return_inverse=True)
    length_checksums = np.array(list(map(framing.length_checksum, distinct.tolist())), np.uint32)
    header_fits = framing.words_at(content, starts + 8, "<u4") == length_checksums[which]
    # If either the data or its frame is what the index says, the other one is what is damaged.
    return data, ~(data_fits & frame_fits & header_fits), ~(data_fits | frame_fits)
