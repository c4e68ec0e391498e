"""The offset index of a TFRecord shard: its format, and where it is found and kept."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from absl import logging

from dethost.errors import DataError
from dethost.formats import framing
from dethost.formats.shards import Shard
from dethost.planning.state import check_version
from dethost.storage import cache
from dethost.storage.local import LocalStore
from dethost.storage.opening import store_for
from dethost.storage.stores import Ranges, Store, is_url, shown
from dethost.util.vectors import Ints, runs

VERSION = 1
FOLDER = "dethost_index"
ENTRY = np.dtype([("start", "<u8"), ("check", "<u4")])

_MAGIC = b"DETHOSTI"
# Every version begins alike, so that a newer file can be told from a corrupt one.
_PREAMBLE = struct.Struct("<8sII")
_SHARD = struct.Struct("<QQQ")
_HEADER_SIZE = _PREAMBLE.size + _SHARD.size
_TAGGED_BYTES = 4096


def bound_checksums(checksums: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Ties each checksum to its record's number, so that a misplaced entry fits no record.

    Doing it twice undoes it.
    """
    bound: np.ndarray = checksums ^ records.astype(np.uint32) * np.uint32(0x9E3779B1)
    return bound


def _preamble(version: int) -> bytes:
    checksum = google_crc32c.value(_MAGIC + version.to_bytes(4, "little"))
    return _PREAMBLE.pack(_MAGIC, version, checksum)


def _header(shard: Shard) -> bytes:
    return _preamble(VERSION) + _SHARD.pack(shard.length, shard.stamp.size, shard.stamp.version)


def _file_size(shard: Shard) -> int:
    return _HEADER_SIZE + ENTRY.itemsize * (shard.length + 1)


def build(store: Store, shard: Shard) -> bytes:
    starts, checksums = framing.scan(store, shard)
    entries = np.zeros(len(starts), ENTRY)
    entries["start"] = starts
    entries["check"][:-1] = bound_checksums(checksums, np.arange(len(checksums)))
    return _header(shard) + entries.tobytes()


def _fits(path: str, head: bytes, size: int, shard: Shard, *, is_cached: bool) -> bool:
    """Whether an index of `size` bytes that begins with `head` may be this shard's.

    Copying data changes its timestamps, so only the cache relies on them. Reading a record
    checks it against its entry in any case.
    """
    if len(head) >= _PREAMBLE.size:
        version = _PREAMBLE.unpack_from(head)[1]
        if head.startswith(_preamble(version)):
            check_version(f"index {shown(path)}", version, VERSION)
    compared = _HEADER_SIZE if is_cached else _HEADER_SIZE - 8
    return size == _file_size(shard) and head[:compared] == _header(shard)[:compared]


def shared_path(shard_path: str, folder: str | None, tag: str = "") -> str:
    """Returns where a shard's index lies in `folder`, or by default beside the data."""
    directory, name = os.path.split(shard_path)
    return os.path.join(folder or os.path.join(directory, FOLDER), f"{name}{tag}.index")


def _tagged_paths(store: Store, shards: Sequence[Shard], folder: str) -> list[str]:
    """Returns names that tell shards of one name apart, and that hold for copies of them."""
    sizes = np.array([shard.stamp.size for shard in shards], np.int64)
    lengths, files = np.minimum(sizes, _TAGGED_BYTES), np.flatnonzero(sizes)
    starts = (sizes - lengths)[files]
    tails = store.read(Ranges([s.path for s in shards], sizes, files, starts, lengths[files]))
    paths, start = [], 0
    for shard, length in zip(shards, lengths.tolist(), strict=True):
        known = struct.pack("<QQ", shard.length, shard.stamp.size) + tails[start : start + length]
        paths.append(shared_path(shard.path, folder, f".{hashlib.sha256(known).hexdigest()[:16]}"))
        start += length
    return paths


def place_for(store: Store, shard: Shard, folder: str | None, content: bytes) -> str:
    """Returns where to write an index so that it is found, and replaces no other shard's."""
    plain = shared_path(shard.path, folder)
    if not folder:
        return plain
    (tagged,) = _tagged_paths(store, [shard], folder)
    at_plain, at_tagged = store_for(folder).read_optional([plain, tagged], _note, 2 * len(content))
    is_free = at_plain is None or at_plain[_HEADER_SIZE:] == content[_HEADER_SIZE:]
    return plain if is_free and at_tagged is None else tagged


def _note(error: DataError) -> None:
    logging.info("%s. The index counts as absent.", error)


class Index(NamedTuple):
    """One shard's entries, in a local file that begins with `head`.

    With no `path`, `head` is the whole index.
    """

    shard: Shard
    head: bytes
    path: str | None

    def entries(self) -> np.ndarray | None:
        """Returns all entries, or None if the file is gone."""
        content, size = self.head, _file_size(self.shard)
        if self.path is not None:
            try:
                content = LocalStore().read(Ranges.of(self.path, size, [0], [size]))
            except DataError:
                return None
        if not content.startswith(self.head):  # It was rebuilt for another content of the shard.
            return None
        return np.frombuffer(content, ENTRY, offset=_HEADER_SIZE)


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
    if own[0].path:
        return np.zeros((len(records), 2), ENTRY)
    entries = np.frombuffer(own[0].head, ENTRY, offset=_HEADER_SIZE)
    return np.stack([entries[records], entries[records + 1]], axis=1)


def _pairs_from_files(
    disk: Store, indexes: list[Index], groups: list[slice], records: Ints
) -> np.ndarray:
    # Before a file's pairs comes the part of its header that names the shard, which is as long.
    group_starts = np.array([group.start for group in groups])
    starts = np.insert(_HEADER_SIZE + ENTRY.itemsize * records, group_starts, _PREAMBLE.size)
    files = np.arange(len(groups)).repeat([group.stop - group.start + 1 for group in groups])
    paths = [str(index.path) for index in indexes]
    sizes = np.array([_file_size(index.shard) for index in indexes])
    ranges = Ranges(paths, sizes, files, starts, np.full(len(starts), _SHARD.size))
    pairs = np.frombuffer(disk.read(ranges), ENTRY).reshape(-1, 2)
    heads = group_starts + np.arange(len(groups))
    if pairs[heads].tobytes() != b"".join(index.head[_PREAMBLE.size :] for index in indexes):
        raise DataError("An index was rebuilt for another content of its shard.")
    return np.delete(pairs, heads, axis=0)


class Indexes:
    """Finds indexes in `index_dir`, beside the data or in the cache, and builds missing ones."""

    def __init__(self, store: Store, index_dir: str | None) -> None:
        self._store = store
        self._index_dir = index_dir
        self._has_warned = False

    def find(self, shards: Sequence[Shard]) -> list[Index | None]:
        # The cache goes first: it holds the rebuilt index where a shared one proved stale.
        found = [_open(_cache_path(shard), shard, is_cached=True) for shard in shards]
        places = [(self._index_dir, True), (self._index_dir, False)] if self._index_dir else []
        for folder, is_tagged in [*places, (None, False)]:
            missing = [number for number, index in enumerate(found) if index is None]
            shared = self._shared([shards[number] for number in missing], folder, is_tagged)
            for number, index in zip(missing, shared, strict=True):
                found[number] = index
        return found

    def _shared(
        self, shards: Sequence[Shard], folder: str | None, is_tagged: bool
    ) -> list[Index | None]:
        if folder and is_tagged:
            paths = _tagged_paths(self._store, shards, folder)
        else:
            paths = [shared_path(shard.path, folder) for shard in shards]
        if not paths or not is_url(paths[0]):
            return [_open(*pair, is_cached=False) for pair in zip(paths, shards, strict=True)]
        store = store_for(folder) if folder else self._store
        contents = store.read_optional(paths, _note, sum(map(_file_size, shards)))
        return [
            self._keep(shard, _header(shard) + content[_HEADER_SIZE:], _cache_path(shard))
            if content and _fits(path, content, len(content), shard, is_cached=False)
            else None
            for path, shard, content in zip(paths, shards, contents, strict=True)
        ]

    def build(self, shard: Shard) -> Index:
        content = build(self._store, shard)
        path = _cache_path(shard)
        if self._index_dir and not is_url(self._index_dir) and not os.path.exists(path):
            try:
                own = place_for(self._store, shard, self._index_dir, content)
                # One that is there may be in use for another shard, or for a copy of this one.
                if not os.path.exists(own):
                    LocalStore().write(own, [content])
                    return Index(shard, content[:_HEADER_SIZE], own)
            except DataError as error:
                logging.info("%s Using the cache folder instead.", error)
        return self._keep(shard, content, path)

    def _keep(self, shard: Shard, content: bytes, path: str) -> Index:
        try:
            LocalStore().write(path, [content])
        except DataError as error:
            if not self._has_warned:
                logging.warning(
                    "%s. The indexes stay in memory, and the next run builds them again. Set "
                    "DETHOST_CACHE_DIR to a writable folder, or run `dethost index`.",
                    error,
                )
            self._has_warned = True
            return Index(shard, content, None)
        return Index(shard, content[:_HEADER_SIZE], path)


def _cache_path(shard: Shard) -> str:
    return cache.path_for("indexes", shard.path, f".v{VERSION}.index")


def _open(path: str, shard: Shard, *, is_cached: bool) -> Index | None:
    try:
        with open(path, "rb", buffering=0) as file:
            head, size = file.read(_HEADER_SIZE), os.fstat(file.fileno()).st_size
    except OSError:
        return None
    return Index(shard, head, path) if _fits(path, head, size, shard, is_cached=is_cached) else None
