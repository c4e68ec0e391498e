"""TFRecord, read at random through an index, with every checksum verified.

A record's *frame* is its length, the length's checksum, its data, and the data's checksum.
"""

import array
import dataclasses
import functools
import itertools
import math
import struct
from typing import Any

import google_crc32c
import numpy as np

from dethost.batching.failures import RowError
from dethost.batching.raw import RawRecords
from dethost.errors import DataError
from dethost.formats.base import Format, ShardFiles
from dethost.formats.discovery import COMPRESSED, NUMBERED, SIGNATURE_BYTES, refuse_other_content
from dethost.formats.index import IndexFormat, entries_of
from dethost.formats.index_reader import Attempt, IndexedReader, Spans
from dethost.formats.shards import UNCOUNTED, Shard, file_set
from dethost.storage.store import Ranges, Store, changed
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, runs

HEADER = 12
FOOTER = 4
OVERHEAD = HEADER + FOOTER
MAX_RECORD = 2**30

_LENGTH_AND_CHECKSUM = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_LARGE_RECORD = 32 << 10
_MAX_BYTES_AT_ONCE = 64 << 20


@dataclasses.dataclass(frozen=True)
class TfRecord(Format["TfRecordReader"]):
    """`is_loose` says that no metadata of TFDS counts the records."""

    name = "tfrecord"
    suffix = rf"\.(tfrecords?|tfrec){NUMBERED}({COMPRESSED})?"
    has_columns = False
    may_be_empty = True

    is_loose: bool = True

    @classmethod
    def for_tfds(cls) -> "TfRecord":
        return cls(is_loose=False)

    @property
    def index_format(self) -> IndexFormat:
        if not self.is_loose:
            return IndexFormat(scan, "")
        return IndexFormat(_scan_loose, ".records", flags=self.flags)

    def open(self, files: ShardFiles) -> "TfRecordReader":
        return TfRecordReader(files, self)


class TfRecordReader(IndexedReader):
    """A frame has checksums of its own, which tell a damaged record from a stale index."""

    max_record_bytes = MAX_RECORD + OVERHEAD
    # The second is for an index that another process deletes or replaces just then.
    max_repairs = 2

    def __init__(self, files: ShardFiles, format: TfRecord) -> None:
        super().__init__(files, format)
        self._served: set[int] = set()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return super().stored_bytes(shards, records) - OVERHEAD * len(records)

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        raw = super().read_sorted(shards, records, max_bytes)
        if self.files.store.is_remote:
            failed = [failure.row for failure in raw.failures if failure.row is not None]
            self._served.update(np.delete(shards, failed).tolist())
        return raw

    def attempt(self, shards: Ints, spans: Spans) -> Attempt:
        starts, lengths, checksums = spans
        is_usable = lengths >= OVERHEAD
        if not is_usable.all():
            return Attempt([b""] * len(shards), np.ones_like(is_usable), ~is_usable)
        parts = []
        for _, rows in runs(lengths.cumsum() // _MAX_BYTES_AT_ONCE):
            content, stops = self.files.ranges.gather(shards[rows], starts[rows], lengths[rows])
            parts.append(_verify(content, stops, lengths[rows], checksums[rows]))
        data, is_bad, is_suspect = zip(*parts, strict=True)
        return Attempt(
            list(itertools.chain(*data)), np.concatenate(is_bad), np.concatenate(is_suspect)
        )

    def repair(self, shard: int) -> None:
        file = self.files.shards[shard]
        # Where a store tells no versions, a new index would vouch for new data in mid-run.
        if shard in self._served and file.version.settled == math.inf:
            raise changed(file.path)
        self.entries.rebuild(shard)

    def failure(self, row: int, shard: int, record: int, is_suspect: bool) -> RowError:
        file = self.files.shards[shard]
        if is_suspect:
            raise DataError(
                f"{file} does not fit the index that was just built from it. Something keeps "
                "changing it or the index: stop that, or give this job a DETHOST_CACHE_DIR of its "
                "own."
            )
        return file.damage(row, record, "its checksum fails")


def _verify(content: bytes, stops: Ints, lengths: Ints, expected: np.ndarray) -> Attempt:
    """Cuts the data out of frames that end at `stops`, and checks it against the index."""
    starts = stops - lengths
    sizes = lengths - OVERHEAD
    bounds = map(slice, (starts + HEADER).tolist(), (stops - FOOTER).tolist())
    data = list(map(content.__getitem__, bounds))
    data_fits = mask(np.fromiter(map(google_crc32c.value, data), np.uint32, len(data))) == expected
    frame_fits = _integers_at(content, starts, "<i8") == sizes
    frame_fits &= _integers_at(content, stops - FOOTER, "<u4") == expected
    distinct, which = np.unique(sizes, return_inverse=True)
    length_checksums = np.array(list(map(length_checksum, distinct.tolist())), np.uint32)
    header_fits = _integers_at(content, starts + 8, "<u4") == length_checksums[which]
    # If either the data or its frame is what the index says, the other one is what is damaged.
    return Attempt(data, ~(data_fits & frame_fits & header_fits), ~(data_fits | frame_fits))


def mask(checksum: Any) -> Any:
    """Returns a CRC-32C, or an array of them, as TFRecord stores it."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1 << 14)
def length_checksum(length: int) -> int:
    checksum: int = mask(google_crc32c.value(length.to_bytes(8, "little")))
    return checksum


def _integers_at(content: bytes, positions: Ints, dtype: str) -> np.ndarray:
    """Reads a little-endian integer at each position, aligned or not."""
    count = len(content) - np.dtype(dtype).itemsize + 1
    integers: np.ndarray = np.ndarray((count,), dtype, content, strides=(1,))[positions]
    return integers


def scan(store: Store, shard: Shard) -> np.ndarray:
    """Returns the index's entries, with the checksums that the frames hold.

    Reading a record verifies both its checksums. Here, lengths only have to add up.
    """
    starts = array.array("Q", [0])
    checksums = array.array("I")
    size = shard.size
    content = b""  # The file's bytes from `base` on.
    base = position = length = 0
    while position + OVERHEAD <= size:
        if position + HEADER > base + len(content):
            base = position
            content = _read_ahead(store, shard, base, length)
        length, _ = _LENGTH_AND_CHECKSUM.unpack_from(content, position - base)
        end = position + OVERHEAD + length
        if end > size or length > MAX_RECORD:
            break
        if end > base + len(content):
            base = end - FOOTER
            content = _read_ahead(store, shard, base, length)
        checksums.append(_CHECKSUM.unpack_from(content, end - FOOTER - base)[0])
        starts.append(end)
        position = end
    if position != size or shard.length not in (UNCOUNTED, len(checksums)):
        raise _diagnose(store, shard, starts)
    return entries_of(np.frombuffer(starts, np.uint64), np.frombuffer(checksums, np.uint32))


def _scan_loose(store: Store, shard: Shard) -> np.ndarray:
    try:
        return scan(store, shard)
    except DataError:
        (head,) = file_set(store, [shard]).heads(SIGNATURE_BYTES)
        hint = "Its records cannot be reached by number that way, so decompress or convert it."
        refuse_other_content(shard.path, head, "TFRecord", hint)
        raise


def _read_ahead(store: Store, shard: Shard, position: int, last_length: int) -> bytes:
    """Reads from a position on, as far as is worth it for records as long as the last."""
    stop_if_cancelled()
    if store.is_remote:
        wanted = 16 << 20
    elif last_length > _LARGE_RECORD:
        wanted = OVERHEAD  # Hopping beats reading what lies between.
    else:
        wanted = 1 << 20
    length = min(wanted, shard.size - position)
    return store.read(Ranges.of(shard.path, shard.size, [position], [length]))


def _diagnose(store: Store, shard: Shard, starts: "array.array[int]") -> DataError:
    """Tells a damaged length, which leads the scan astray, from a cut or miscounted file."""
    content = b""
    base = length = 0
    for record, position in enumerate(starts):
        if position + HEADER > shard.size:
            break
        if position + HEADER > base + len(content):
            base = position
            content = _read_ahead(store, shard, base, length)
        length, checksum = _LENGTH_AND_CHECKSUM.unpack_from(content, position - base)
        if checksum != length_checksum(length):
            return shard.miscounted(record, f" before record {record}, whose length is damaged")
        if length > MAX_RECORD:
            detail = f" before record {record}, which claims {length} bytes (the limit is 2**30)"
            return shard.miscounted(record, detail)
    found = len(starts) - 1
    is_cut = starts[-1] != shard.size
    return shard.miscounted(found, f", and it ends within record {found}" if is_cut else "")
