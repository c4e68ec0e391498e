"""TFRecord's framing: a length, its checksum, the data, and the data's checksum."""

import array
import functools
import struct
from typing import Any

import google_crc32c
import numpy as np

from dethost.errors import DataError
from dethost.formats.shards import UNCOUNTED, Shard
from dethost.storage.store import Ranges, Store
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints

HEADER, FOOTER = 12, 4
OVERHEAD = HEADER + FOOTER
MAX_RECORD = 2**30

_LENGTH_AND_CHECKSUM = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_LARGE_RECORD = 32 << 10


def masked(checksum: Any) -> Any:
    """Returns a CRC-32C, or an array of them, as TFRecord stores it."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1 << 14)
def length_checksum(length: int) -> int:
    checksum: int = masked(google_crc32c.value(length.to_bytes(8, "little")))
    return checksum


def words_at(content: bytes, positions: Ints, dtype: str) -> np.ndarray:
    """Reads a little-endian integer at each position, aligned or not."""
    count = len(content) - np.dtype(dtype).itemsize + 1
    words: np.ndarray = np.ndarray((count,), dtype, content, strides=(1,))[positions]
    return words


class _Window:
    """A moving view of a file, for reading a few bytes at ascending positions."""

    def __init__(self, store: Store, shard: Shard) -> None:
        self._store, self._shard = store, shard

    def at(self, position: int, last_length: int) -> bytes:
        stop_if_cancelled()
        wanted = 16 << 20 if self._store.is_remote else 1 << 20
        if last_length > _LARGE_RECORD and not self._store.is_remote:
            wanted = OVERHEAD  # Hopping beats reading what lies between.
        size = self._shard.version.size
        length = min(wanted, size - position)
        return self._store.read(Ranges.of(self._shard.path, size, [position], [length]))


def scan(store: Store, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Returns each record's start followed by the file's size, and each record's stored checksum.

    Reading a record verifies both its checksums. Here, lengths only have to add up.
    """
    starts, checksums = array.array("Q", [0]), array.array("I")
    window, size = _Window(store, shard), shard.version.size
    content, base, position, length = b"", 0, 0, 0
    while position + OVERHEAD <= size:
        if position + HEADER > base + len(content):
            content, base = window.at(position, length), position
        length, _ = _LENGTH_AND_CHECKSUM.unpack_from(content, position - base)
        end = position + OVERHEAD + length
        if end > size or length > MAX_RECORD:
            break
        if end > base + len(content):
            content, base = window.at(end - FOOTER, length), end - FOOTER
        checksums.append(_CHECKSUM.unpack_from(content, end - FOOTER - base)[0])
        starts.append(position := end)
    if position != size or shard.length not in (UNCOUNTED, len(checksums)):
        raise _diagnosis(store, shard, starts)
    return np.frombuffer(starts, np.uint64), np.frombuffer(checksums, np.uint32)


def _diagnosis(store: Store, shard: Shard, starts: "array.array[int]") -> DataError:
    """Tells a damaged length, which leads the scan astray, from a cut or miscounted file."""
    window, size = _Window(store, shard), shard.version.size
    content, base, length = b"", 0, 0
    for record, position in enumerate(starts):
        if position + HEADER > size:
            break
        if position + HEADER > base + len(content):
            content, base = window.at(position, length), position
        length, checksum = _LENGTH_AND_CHECKSUM.unpack_from(content, position - base)
        if checksum != length_checksum(length):
            return shard.miscounted(record, f" before record {record}, whose length is damaged")
        if length > MAX_RECORD:
            detail = f" before record {record}, which claims {length} bytes (the limit is 2**30)"
            return shard.miscounted(record, detail)
    found = len(starts) - 1
    return shard.miscounted(found, f", and it ends within record {found}" * (starts[-1] != size))
