"""An index of a file's records: its stored format, and how one is built."""

import dataclasses
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dethost.errors import DataError
from dethost.formats.shards import UNCOUNTED, Shard
from dethost.planning.state import check_version
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, redact_url
from dethost.util.vectors import Ints

VERSION = 1
ENTRY = np.dtype([("start", "<u8"), ("check", "<u4")])

_MAGIC = b"DETHOSTI"
# Every version begins alike, so that a newer file can be told from a corrupt one.
_PREAMBLE = struct.Struct("<8sII")
# The shard's records, its bytes, and the tag of its version.
_SHARD = struct.Struct("<QQQ")
_TAG = slice(_PREAMBLE.size + 16, _PREAMBLE.size + _SHARD.size)
# Where the last record ends, the entries' checksum, and the checksum of the header less its tag.
_SUMMARY = struct.Struct("<QII")


class IndexFormat(NamedTuple):
    """How the files of one format are indexed.

    Attributes:
        scan: Reads a file, and returns an entry for each record and one for the end of the last.
            `EntryBuilder` makes them.
        suffix: Goes into the name of a loose file's index, as in ".lines". Only TFDS's shards,
            which their metadata counts, have none. Their indexes have no summary either.
        entry: The dtype of an entry, which may add fields to `ENTRY`.
    """

    scan: Callable[[Store, Shard], np.ndarray]
    suffix: str = ""
    entry: np.dtype[Any] = ENTRY

    @property
    def header_size(self) -> int:
        return _TAG.stop + (_SUMMARY.size if self.suffix else 0)

    def file_size(self, shard: Shard) -> int:
        return self.header_size + self.entry.itemsize * (shard.length + 1)


def bind_checksums(checksums: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Ties each checksum to its record's number, so that a misplaced entry fits no record.

    Doing it twice undoes it.
    """
    bound: np.ndarray = checksums ^ records.astype(np.uint32) * np.uint32(0x9E3779B1)
    return bound


def entries_of(starts: np.ndarray, checksums: np.ndarray, entry: Any = ENTRY) -> np.ndarray:
    """`starts` has one more item than `checksums`: the end of the last record."""
    entries = np.zeros(len(starts), entry)
    entries["start"] = starts
    entries["check"][:-1] = bind_checksums(checksums, np.arange(len(checksums)))
    return entries


class EntryBuilder:
    """Makes the entries of a file that passes by in chunks, with a CRC-32C of each record.

    The first record begins at `start`, and each other where the one before it ends.

    Attributes:
        position: The end of the last chunk.
        end: The end of the last record.
    """

    def __init__(self, start: int = 0) -> None:
        self.position = self.end = start
        self._starts = [np.array([start])]
        self._checksums = [np.zeros(0, np.uint32)]
        # The checksum so far of the record that the last chunk has left open.
        self._open_checksum = 0

    def add(self, chunk: bytes, ends: Ints) -> None:
        """Takes the next chunk, and the places in it where records end."""
        bounds = ends.tolist()
        if bounds:
            first = google_crc32c.extend(self._open_checksum, chunk[: bounds[0]])
            others = map(chunk.__getitem__, map(slice, bounds, bounds[1:]))
            self._checksums.append(np.array([first, *map(google_crc32c.value, others)], np.uint32))
            self._starts.append(self.position + ends)
            self._open_checksum = 0
            self.end = self.position + bounds[-1]
        rest = chunk[bounds[-1] :] if bounds else chunk
        self._open_checksum = google_crc32c.extend(self._open_checksum, rest)
        self.position += len(chunk)

    def entries(self, entry: Any = ENTRY) -> np.ndarray:
        return entries_of(np.concatenate(self._starts), np.concatenate(self._checksums), entry)


class Index(NamedTuple):
    """One shard's entries, in a local file that begins with `head`.

    With no `path`, `head` is the whole index.
    """

    format: IndexFormat
    shard: Shard
    head: bytes
    path: str | None = None

    @classmethod
    def build(cls, format: IndexFormat, store: Store, shard: Shard) -> "Index":
        """Scans a shard. A loose one gets its length and summary from that."""
        if not format.suffix:
            return cls(format, shard, header_of(shard) + format.scan(store, shard).tobytes())
        entries = format.scan(store, dataclasses.replace(shard, length=UNCOUNTED))
        shard.check_unchanged(store)
        content = entries.tobytes()
        end = int(entries["start"][-1])
        shard = _with_summary(shard, len(entries) - 1, end, google_crc32c.value(content))
        return cls(format, shard, header_of(shard) + content)

    def write(self, path: str) -> "Index":
        """Moves an index from memory into a local file."""
        LocalStore().write(path, [self.head])
        return self._replace(head=self.head[: self.format.header_size], path=path)

    def entries(self) -> np.ndarray | None:
        """Returns all entries, or None if the file is gone."""
        content = self.head
        if self.path is not None:
            size = self.format.file_size(self.shard)
            try:
                content = LocalStore().read(Ranges.of(self.path, size, [0], [size]))
            except DataError:
                return None
        if not content.startswith(self.head):  # It was rebuilt for another content of the shard.
            return None
        return np.frombuffer(content, self.format.entry, offset=self.format.header_size)

    def is_intact(self) -> bool:
        """Whether a loose file's entries are as they were written."""
        entries = self.entries()
        _, checksum, _ = _SUMMARY.unpack(self.shard.index_summary)
        return entries is not None and google_crc32c.value(entries.tobytes()) == checksum


def header_of(shard: Shard) -> bytes:
    numbers = _SHARD.pack(shard.length, shard.size, shard.version.tag)
    return _preamble(VERSION) + numbers + shard.index_summary


def data_end(shard: Shard) -> int:
    """Returns where an indexed file's last record ends, once the file is decompressed."""
    return int(_SUMMARY.unpack(shard.index_summary)[0]) if shard.index_summary else shard.size


def match_header(
    format: IndexFormat, path: str, head: bytes, size: int, shard: Shard, *, is_cached: bool
) -> Shard | None:
    """Returns the shard, counted, if an index of `size` bytes that begins so may be its index.

    Copying data changes its timestamps, so only the cache relies on them. Reading a record
    checks it against its entry in any case.
    """
    if len(head) >= _PREAMBLE.size:
        _, version, _ = _PREAMBLE.unpack_from(head)
        if head.startswith(_preamble(version)):
            check_version(f"index {redact_url(path)}", version, VERSION)
    if len(head) < format.header_size:
        return None
    if shard.length == UNCOUNTED:
        length, _, _ = _SHARD.unpack_from(head, _PREAMBLE.size)
        end, checksum, _ = _SUMMARY.unpack_from(head, _TAG.stop)
        shard = _with_summary(shard, length, end, checksum)
    expected = bytearray(header_of(shard))
    if not is_cached:
        expected[_TAG] = head[_TAG]
    return shard if size == format.file_size(shard) and head.startswith(expected) else None


def _preamble(version: int) -> bytes:
    checksum = google_crc32c.value(_MAGIC + version.to_bytes(4, "little"))
    return _PREAMBLE.pack(_MAGIC, version, checksum)


def _with_summary(shard: Shard, length: int, end: int, checksum: int) -> Shard:
    fields = struct.pack("<QQQI", length, shard.size, end, checksum)
    summary = _SUMMARY.pack(end, checksum, google_crc32c.value(fields))
    return dataclasses.replace(shard, length=length, index_summary=summary)
