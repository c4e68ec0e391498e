"""Random access to TFRecord shards, with every checksum verified."""

import collections
import contextlib
import itertools
import math
from collections.abc import Sequence

import google_crc32c
import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import DataError
from dethost.formats import framing, signatures
from dethost.formats.entries import Entries, Spans
from dethost.formats.framing import FOOTER, HEADER, OVERHEAD
from dethost.formats.index import IndexFormat, entries_of
from dethost.formats.shards import Shard, files_of
from dethost.storage.store import Store, changed, redact_url
from dethost.util.vectors import Ints, objects, runs

_MOST_BYTES_AT_ONCE = 64 << 20
# The second is for an index that another process deletes or replaces just then.
_MOST_REBUILDS = 2


def _scan(store: Store, shard: Shard) -> np.ndarray:
    return entries_of(*framing.scan(store, shard))


def _scan_loose(store: Store, shard: Shard) -> np.ndarray:
    try:
        return _scan(store, shard)
    except DataError:
        (head,) = files_of(store, [shard]).heads(signatures.HEAD)
        hint = "Its records cannot be reached by number that way, so decompress or convert it."
        signatures.refuse_other(shard.path, head, "TFRecord", hint)
        raise


LISTED_RECORDS, LOOSE_RECORDS = IndexFormat(_scan), IndexFormat(_scan_loose, ".records")


class TfRecordReader:
    def __init__(
        self, store: Store, shards: Sequence[Shard], kind: IndexFormat, index_dir: str | None
    ) -> None:
        self._store, self._shards, self._files = store, shards, files_of(store, shards)
        self._entries = Entries(store, shards, kind, index_dir)
        self._served: set[int] = set()

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._entries.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self._look_up(shards, records).lengths.sum()) - OVERHEAD * len(records)

    def _look_up(self, shards: Ints, records: Ints) -> Spans:
        return self._entries.spans(shards, records, framing.MAX_RECORD + OVERHEAD)

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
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
                        f"{redact_url(self._shards[shard].path)} does not fit the index that was just "
                        "built from it. Something keeps changing it or the index: stop that, or "
                        "give this job a DETHOST_CACHE_DIR of its own."
                    )
                self._rebuild(shard)
            data, bad, unexplained = self._attempt(shards, self._look_up(shards, records))
        if self._store.is_remote:
            self._served.update(shards[~bad].tolist())
        damage = {
            row: self._shards[shards[row]].damage(records[row], "its checksum fails")
            for row in np.flatnonzero(bad).tolist()
        }
        return Stored([objects(data)], damage)

    def _attempt(self, shards: Ints, frames: Spans) -> tuple[list[bytes], np.ndarray, np.ndarray]:
        """Returns the data, which rows are bad, and for which the index may be to blame."""
        starts, lengths, expected = frames
        if not (usable := lengths >= OVERHEAD).all():
            return [b""] * len(shards), np.ones_like(usable), ~usable
        results = []
        for _, run in runs(lengths.cumsum() // _MOST_BYTES_AT_ONCE):
            content, stops = self._files.gather(shards[run], starts[run], lengths[run])
            results.append(_verify(content, stops, lengths[run], expected[run]))
        data, bad, unexplained = zip(*results, strict=True)
        return list(itertools.chain(*data)), np.concatenate(bad), np.concatenate(unexplained)

    def _rebuild(self, number: int) -> None:
        shard = self._shards[number]
        # A new index would vouch for new data, in the middle of a run.
        if number in self._served and shard.version.settled == math.inf:
            raise changed(shard.path)
        self._entries.rebuild(number)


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
