"""The index of a file's records: its format."""

import contextlib
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dethost.errors import DataError
from dethost.formats.shards import UNCOUNTED, Shard
from dethost.planning.state import check_version
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, redact_url
from dethost.util.vectors import Ints, runs

VERSION = 1
ENTRY = np.dtype([("start", "<u8"), ("check", "<u4")])

_MAGIC = b"DETHOSTI"
# Every version begins alike, so that a newer file can be told from a corrupt one.
_PREAMBLE = struct.Struct("<8sII")
_SHARD = struct.Struct("<QQQ")
_TIME = slice(_PREAMBLE.size + 16, _PREAMBLE.size + _SHARD.size)
# Where the last record ends, the entries' checksum, and the checksum of the header less its time.
_SUMMARY = struct.Struct("<QII")


class IndexFormat(NamedTuple):
    """What an index lists.

    Attributes:
        scan: Returns an entry for each record, and one more for the end of the last.
        suffix: Names the index of a loose file, whose header ends with a summary.
    """

    scan: Callable[[Store, Shard], np.ndarray]
    suffix: str = ""
    entry: np.dtype[Any] = ENTRY

    @property
    def header_size(self) -> int:
        return _TIME.stop + _SUMMARY.size * bool(self.suffix)

    def file_size(self, shard: Shard) -> int:
        return self.header_size + self.entry.itemsize * (shard.length + 1)


def bound_checksums(checksums: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Ties each checksum to its record's number, so that a misplaced entry fits no record.

    Doing it twice undoes it.
    """
    bound: np.ndarray = checksums ^ records.astype(np.uint32) * np.uint32(0x9E3779B1)
    return bound


def _preamble(version: int) -> bytes:
    checksum = google_crc32c.value(_MAGIC + version.to_bytes(4, "little"))
    return _PREAMBLE.pack(_MAGIC, version, checksum)


def header(shard: Shard) -> bytes:
    numbers = _SHARD.pack(shard.length, shard.version.size, shard.version.tag)
    return _preamble(VERSION) + numbers + shard.summary


def entries_of(starts: np.ndarray, checksums: np.ndarray, entry: Any = ENTRY) -> np.ndarray:
    entries = np.zeros(len(starts), entry)
    entries["start"] = starts
    entries["check"][:-1] = bound_checksums(checksums, np.arange(len(checksums)))
    return entries


def _summarized(shard: Shard, end: int, checksum: int) -> Shard:
    told = struct.pack("<QQQI", shard.length, shard.version.size, end, checksum)
    return shard._replace(summary=_SUMMARY.pack(end, checksum, google_crc32c.value(told)))


def end_of(shard: Shard) -> int:
    """Returns where a loose file's last record ends, once the file is decompressed."""
    return int(_SUMMARY.unpack(shard.summary)[0])


class Index(NamedTuple):
    """One shard's entries, in a local file that begins with `head`.

    With no `path`, `head` is the whole index.
    """

    kind: IndexFormat
    shard: Shard
    head: bytes
    path: str | None = None

    @classmethod
    def built(cls, kind: IndexFormat, store: Store, shard: Shard) -> "Index":
        if not kind.suffix:
            return cls(kind, shard, header(shard) + kind.scan(store, shard).tobytes())
        entries = kind.scan(store, shard._replace(length=UNCOUNTED))
        shard.check_unchanged(store)
        content, shard = entries.tobytes(), shard._replace(length=len(entries) - 1)
        shard = _summarized(shard, int(entries["start"][-1]), google_crc32c.value(content))
        return cls(kind, shard, header(shard) + content)

    def written_to(self, path: str) -> "Index":
        LocalStore().write(path, [self.head])
        return self._replace(head=self.head[: self.kind.header_size], path=path)

    def entries(self) -> np.ndarray | None:
        """Returns all entries, or None if the file is gone."""
        content, size = self.head, self.kind.file_size(self.shard)
        if self.path is not None:
            try:
                content = LocalStore().read(Ranges.of(self.path, size, [0], [size]))
            except DataError:
                return None
        if not content.startswith(self.head):  # It was rebuilt for another content of the shard.
            return None
        return np.frombuffer(content, self.kind.entry, offset=self.kind.header_size)

    def is_valid(self) -> bool:
        """Whether a loose file's entries are as they were written."""
        entries, checksum = self.entries(), _SUMMARY.unpack(self.shard.summary)[1]
        return entries is not None and google_crc32c.value(entries.tobytes()) == checksum


def described(
    kind: IndexFormat, path: str, head: bytes, size: int, shard: Shard, *, is_cached: bool
) -> Shard | None:
    """Returns the shard, counted, if an index of `size` bytes that begins so may be its index.

    Copying data changes its timestamps, so only the cache relies on them. Reading a record
    checks it against its entry in any case.
    """
    if len(head) >= _PREAMBLE.size:
        version = _PREAMBLE.unpack_from(head)[1]
        if head.startswith(_preamble(version)):
            check_version(f"index {redact_url(path)}", version, VERSION)
    if len(head) < kind.header_size:
        return None
    if shard.length == UNCOUNTED:
        shard = shard._replace(length=_SHARD.unpack_from(head, _PREAMBLE.size)[0])
        shard = _summarized(shard, *_SUMMARY.unpack_from(head, _TIME.stop)[:2])
    expected = bytearray(header(shard))
    if not is_cached:
        expected[_TIME] = head[_TIME]
    return shard if size == kind.file_size(shard) and head.startswith(expected) else None


def entry_pairs(
    disk: Store, indexes: Mapping[int, Index], shards: Ints, records: Ints
) -> np.ndarray:
    """Returns each record's entry and the next one, or zeros where the file is gone."""
    groups = list(runs(shards))
    own = [indexes[shard] for shard, _ in groups]
    if all(index.path for index in own):
        with contextlib.suppress(DataError):
            return _pairs_from_files(disk, own, [run for _, run in groups], records)
    if len(groups) > 1:
        return np.concatenate(
            [entry_pairs(disk, indexes, shards[r], records[r]) for _, r in groups]
        )
    if own[0].path or (entries := own[0].entries()) is None:
        return np.zeros((len(records), 2), own[0].kind.entry)
    return np.stack([entries[records], entries[records + 1]], axis=1)


def _pairs_from_files(
    disk: Store, indexes: list[Index], groups: list[slice], records: Ints
) -> np.ndarray:
    kind = indexes[0].kind
    width = 2 * kind.entry.itemsize
    # Before a file's pairs comes as much of its header's end, which names the shard's content.
    group_starts = np.array([group.start for group in groups])
    starts = kind.header_size + kind.entry.itemsize * records
    starts = np.insert(starts, group_starts, kind.header_size - width)
    files = np.arange(len(groups)).repeat([group.stop - group.start + 1 for group in groups])
    paths = [str(index.path) for index in indexes]
    sizes = np.array([kind.file_size(index.shard) for index in indexes])
    ranges = Ranges(paths, sizes, files, starts, np.full(len(starts), width))
    pairs = np.frombuffer(disk.read(ranges), kind.entry).reshape(-1, 2)
    heads = group_starts + np.arange(len(groups))
    if pairs[heads].tobytes() != b"".join(index.head[-width:] for index in indexes):
        raise DataError("An index was rebuilt for another content of its shard.")
    return np.delete(pairs, heads, axis=0)
