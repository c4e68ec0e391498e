"""Records that are bare stretches of a file, whose checksums only the index holds."""

import contextlib
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from dethost.batching.raw import Failure, Stored
from dethost.formats.entries import Entries, Spans
from dethost.formats.index import ENTRY, IndexFormat, entries_of
from dethost.formats.shards import Shard, files_of
from dethost.storage.store import Store
from dethost.util.vectors import Ints, objects


class Cutter:
    """Makes the entries of a file that passes by in chunks.

    Attributes:
        position: The end of the last chunk.
        end: The end of the last record.
    """

    def __init__(self, start: int = 0) -> None:
        self.position = self.end = start
        self._starts, self._checksums = [np.array([start])], [np.zeros(0, np.uint32)]
        self._begun = 0

    def add(self, chunk: bytes, ends: Ints) -> None:
        """Takes a chunk, and the places in it where records end."""
        bounds = ends.tolist()
        if bounds:
            first = google_crc32c.extend(self._begun, chunk[: bounds[0]])
            others = map(chunk.__getitem__, map(slice, bounds, bounds[1:]))
            self._checksums.append(np.array([first, *map(google_crc32c.value, others)], np.uint32))
            self._starts.append(self.position + ends)
            self._begun, self.end = 0, self.position + bounds[-1]
        self._begun = google_crc32c.extend(self._begun, chunk[bounds[-1] if bounds else 0 :])
        self.position += len(chunk)

    def entries(self, entry: Any = ENTRY) -> np.ndarray:
        return entries_of(np.concatenate(self._starts), np.concatenate(self._checksums), entry)


class SpanReader:
    """Gives each record's bytes."""

    noun = "Document"
    longest = 2**62

    def __init__(
        self, store: Store, shards: Sequence[Shard], kind: IndexFormat, index_dir: str | None
    ) -> None:
        self._store, self._shards, self._files = store, shards, files_of(store, shards)
        self._entries = Entries(store, shards, kind, index_dir)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._entries.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self._entries.spans(shards, records, self.longest).lengths.sum())

    def number_of(self, shard: int, record: int) -> int:
        """Returns the number by which users know a record."""
        return record

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        spans = self._entries.spans(shards, records, self.longest)
        if spans.lengths.sum() > most_bytes:
            return None
        data, bad = self._attempt(shards, spans)
        if not len(bad):
            return Stored([objects(data)], {})
        indexes = {shard: self._entries.renew(shard) for shard in np.unique(shards[bad]).tolist()}
        data, bad = self._attempt(shards, self._entries.spans(shards, records, self.longest))
        damage = {row: self._damage(shards[row], records[row], indexes) for row in bad.tolist()}
        return Stored([objects(data)], damage)

    def _attempt(self, shards: Ints, spans: Spans) -> tuple[list[bytes], Ints]:
        data = self._cut(shards, spans.starts, spans.lengths)
        checksums = np.fromiter(map(google_crc32c.value, data), np.uint32, len(data))
        return data, np.flatnonzero((checksums != spans.checksums) | (spans.lengths == 0))

    def _cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        return self._files.cut(shards, starts, lengths)

    def _damage(self, shard: int, record: int, indexes: dict[int, str]) -> Failure:
        index = indexes.get(shard) or self._entries.renew(shard)
        detail = (
            f"it has changed since its index was built ({index}). If that was meant, delete the "
            "index wherever it is kept"
        )
        return self._shards[shard].damage(self.number_of(shard, record), detail, self.noun)
