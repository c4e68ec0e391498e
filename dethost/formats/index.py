"""An index of a file's records: its stored format, how one is built, and where it is kept."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import shlex
import struct
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np
from absl import logging

from dethost.errors import DataError
from dethost.formats.shards import UNCOUNTED, Shard, digest, digests_of_ends, file_set
from dethost.planning.state import check_version
from dethost.storage import cache
from dethost.storage.files import FileSet, store_for
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, base_name, is_url, redact_url
from dethost.util import processes, threads
from dethost.util.progress import progress
from dethost.util.vectors import Ints, runs, starts_of

T = TypeVar("T")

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
# Holds the shared indexes beside the data.
FOLDER = "dethost_index"
_TAGGED_BYTES = 4096
_MAX_DOUBTED_BYTES = 1 << 30
_MAX_NAME_BYTES = 160
_MAX_PRINTED_CHARACTERS = 10_000
# Work is counted in bytes: a task's, that which pays for starting a process, and that of any file.
TASK_BYTES = 16 << 20
_FILE_BYTES = 64 << 10
_REMOTE_FILES_AT_ONCE = 16


class IndexFormat(NamedTuple):
    """How the files of one format are indexed.

    Attributes:
        scan: Reads a file, and returns an entry for each record and one for the end of the last.
            `EntryBuilder` makes them.
        key: Goes into the name of an index, as in ".lines". An index of that name is used again,
            so the key must change with the scan and with every setting that it depends on. It is
            empty only for TFDS's shards, which their metadata counts, and which get no summary.
        entry: The dtype of an entry, which may add fields to `ENTRY`.
        flags: The format's `flags`, for the advice to run `dethost index`.
    """

    scan: Callable[[Store, Shard], np.ndarray]
    key: str
    entry: np.dtype[Any] = ENTRY
    flags: tuple[str, ...] = ()

    @property
    def header_size(self) -> int:
        return _TAG.stop + (_SUMMARY.size if self.key else 0)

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

    def end_record(self) -> None:
        """Makes a record of the bytes since the last one, as of a line without its newline."""
        if self.position > self.end:
            self.add(b"", np.array([0]))

    def entries(self, entry: Any = ENTRY) -> np.ndarray:
        """Returns the entries. Bytes after the last record's end belong to none."""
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
        if not format.key:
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


def map_files(
    function: Callable[[list[Any]], list[T]],
    files: list[Any],
    sizes: Sequence[int],
    executor: Executor | None = None,
) -> Generator[T, None, None]:
    """Yields a result for each file, in order, from a function that takes runs of them.

    It works on the executor, or else on all cores if `sizes`, the bytes to read, are worth it.
    """
    work = np.array(sizes, np.int64) + _FILE_BYTES
    tasks = [rows for _, rows in runs(starts_of(work) // TASK_BYTES)] if files else []
    workers = int(work.sum()) // TASK_BYTES
    results = processes.map_on_workers(function, [files[x] for x in tasks], workers, executor)
    with progress("Indexing", len(files), " files") as bar, contextlib.closing(results):
        for result in results:
            yield from result
            bar.update(len(result))


def map_in_task(function: Callable[[Any], T], files: Sequence[Any], store: Store) -> list[T]:
    """Works on each file, and on several at once where each waits for requests."""
    return threads.map_on_threads(function, files, _REMOTE_FILES_AT_ONCE if store.is_remote else 1)


class IndexCache:
    """Finds the indexes of one format, and builds missing ones.

    A *shared* index lies in `index_dir` or beside the data. A *tag* in its name is a digest that
    tells shards of one name apart, and holds for copies of them. A loose file's index always has
    one, and that of a TFDS shard only where its plain name is taken.
    """

    def __init__(
        self,
        store: Store,
        format: IndexFormat,
        index_dir: str | None,
        index_store: Store | None = None,
    ) -> None:
        self._store = store
        self._index_store = index_store or (store_for(index_dir) if index_dir else store)
        self._format = format
        self._is_loose = bool(format.key)
        self._index_dir = index_dir
        self._dataset: Sequence[Shard] = ()
        self._has_announced = False
        self._has_warned = False
        self._end_digests: dict[str, str] = {}

    def count(self, shards: Sequence[Shard]) -> list[Shard]:
        """Returns loose files with their lengths. Of a remote index, only the header is read."""
        uncounted = [shard for shard in shards if shard.length == UNCOUNTED]
        found = iter(self.get(uncounted, shards))
        return [next(found).shard if shard.length == UNCOUNTED else shard for shard in shards]

    def get(self, shards: Sequence[Shard], dataset: Sequence[Shard]) -> list[Index]:
        """Returns the indexes of some of a dataset's shards."""
        self._dataset = dataset
        found = self._find(shards)
        # A file that is newer than its index may only have been copied, so few are scanned again.
        doubted = [n for n, index in enumerate(found) if index and _is_older(index, shards[n])]
        if sum(shards[number].size for number in doubted) <= _MAX_DOUBTED_BYTES:
            for number in doubted:
                found[number] = None
        missing = [number for number, index in enumerate(found) if index is None]
        if missing:
            self._announce()
            files = [shards[number] for number in missing]
            settings = self._store, self._format, self._index_dir, self._index_store
            build = functools.partial(_build_each, settings)
            built = list(map_files(build, files, [file.size for file in files]))
            for number, index in zip(missing, built, strict=True):
                found[number] = index if index.path else self._keep(index)
        return [index for index in found if index is not None]

    def build(self, shard: Shard) -> Index:
        """Scans a shard, and keeps its index in a local `index_dir`, or else in the cache."""
        index = Index.build(self._format, self._store, shard)
        folder = self._index_dir
        if folder and not is_url(folder) and not os.path.exists(self._cache_path(shard)):
            try:
                path = self.shared_path(index)
                # One that is there may be in use for another shard, or for a copy of this one.
                if not os.path.exists(path):
                    return index.write(path)
            except DataError as error:
                logging.info("%s Using the cache folder instead.", error)
        return self._keep(index)

    def shared_path(self, index: Index) -> str:
        """Returns where to share an index so that it is found, and replaces no other shard's."""
        (plain,) = self._paths([index.shard], self._index_dir, is_tagged=False)
        if not self._index_dir or self._is_loose:
            return plain
        (tagged,) = self._paths([index.shard], self._index_dir, is_tagged=True)
        size = 2 * len(index.head)
        at_plain, at_tagged = self._index_store.read_optional([plain, tagged], _log_absent, size)
        entries = slice(self._format.header_size, None)
        is_free = at_plain is None or at_plain[entries] == index.head[entries]
        return plain if is_free and at_tagged is None else tagged

    def _find(self, shards: Sequence[Shard]) -> list[Index | None]:
        self._digest_ends([shard for shard in shards if shard.version.settled == math.inf])
        # The cache goes first: it holds the rebuilt index where a shared one proved stale.
        found = [self._open(self._cache_path(shard), shard, is_cached=True) for shard in shards]
        for folder, is_tagged in self._shared_places():
            missing = [number for number, index in enumerate(found) if index is None]
            shared = self._find_shared([shards[number] for number in missing], folder, is_tagged)
            for number, index in zip(missing, shared, strict=True):
                found[number] = index
        return found

    def _shared_places(self) -> list[tuple[str | None, bool]]:
        """Returns each folder to search, and whether for tagged names. None is beside the data."""
        places: list[tuple[str | None, bool]] = []
        if self._index_dir:
            places.append((self._index_dir, True))
            if not self._is_loose:
                places.append((self._index_dir, False))
        return [*places, (None, False)]

    def _find_shared(
        self, shards: Sequence[Shard], folder: str | None, is_tagged: bool
    ) -> list[Index | None]:
        paths = self._paths(shards, folder, is_tagged)
        if not paths or not is_url(paths[0]):
            return [self._open(*pair, is_cached=False) for pair in zip(paths, shards, strict=True)]
        store = self._index_store if folder else self._store
        if shards[0].length == UNCOUNTED:
            return self._fetch_headers(store, paths, shards)
        return self._download(store, paths, shards)

    def _fetch_headers(
        self, store: Store, paths: list[str], shards: Sequence[Shard]
    ) -> list[Index | None]:
        sizes = [version.size if version else 0 for version in store.stat_if_exists(paths)]
        heads = FileSet(store, paths, sizes).heads(self._format.header_size)
        return [
            self._match(path, head, size, shard, is_cached=False)
            for path, head, size, shard in zip(paths, heads, sizes, shards, strict=True)
        ]

    def _download(
        self, store: Store, paths: list[str], shards: Sequence[Shard]
    ) -> list[Index | None]:
        expected_bytes = sum(map(self._format.file_size, shards))
        contents = store.read_optional(paths, _log_absent, expected_bytes)
        found: list[Index | None] = []
        for path, shard, content in zip(paths, shards, contents, strict=True):
            if content and self._match(path, content, len(content), shard, is_cached=False):
                # With this shard's version in its header, by which the cache knows it.
                local = header_of(shard) + content[self._format.header_size :]
                found.append(self._keep(Index(self._format, shard, local)))
            else:
                found.append(None)
        return found

    def _open(self, path: str, shard: Shard, *, is_cached: bool) -> Index | None:
        try:
            with open(path, "rb", buffering=0) as file:
                head = file.read(self._format.header_size)
                size = os.fstat(file.fileno()).st_size
        except OSError:
            return None
        return self._match(path, head, size, shard, is_cached=is_cached)

    def _match(
        self, path: str, head: bytes, size: int, shard: Shard, *, is_cached: bool
    ) -> Index | None:
        counted = match_header(self._format, path, head, size, shard, is_cached=is_cached)
        return None if counted is None else Index(self._format, counted, head, path)

    def _paths(self, shards: Sequence[Shard], folder: str | None, is_tagged: bool) -> list[str]:
        paths = []
        tags = iter(self._tags([shard for shard in shards if not shard.index_name], is_tagged))
        for shard in shards:
            name = base_name(shard.path)
            if self._is_loose and len(os.fsencode(name)) > _MAX_NAME_BYTES:
                name = digest(os.fsencode(name))
            paths.append(index_path(shard, folder, shard.index_name or f"{name}{next(tags)}.index"))
        return paths

    def _tags(self, shards: Sequence[Shard], is_tagged: bool) -> list[str]:
        if self._is_loose:
            self._digest_ends(shards)
            return [f".{self._end_digests[shard.path]}{self._format.key}" for shard in shards]
        if not is_tagged:
            return [""] * len(shards)
        tails = file_set(self._store, shards).tails(_TAGGED_BYTES)
        return [
            "." + digest(struct.pack("<QQ", shard.length, shard.size) + tail)
            for shard, tail in zip(shards, tails, strict=True)
        ]

    def _digest_ends(self, shards: Sequence[Shard]) -> None:
        new = [shard for shard in shards if shard.path not in self._end_digests]
        for shard, ends in zip(new, digests_of_ends(self._store, new), strict=True):
            self._end_digests[shard.path] = ends

    def _cache_path(self, shard: Shard) -> str:
        suffix = f"{self._format.key}.v{VERSION}.index"
        if shard.version.settled == math.inf:  # Without a version, the file's ends have to tell.
            self._digest_ends([shard])
            suffix = f".{self._end_digests[shard.path]}{suffix}"
        return cache.path_for("indexes", shard.path, suffix)

    def _keep(self, index: Index) -> Index:
        try:
            return index.write(self._cache_path(index.shard))
        except DataError as error:
            if not self._has_warned:
                logging.warning(
                    "%s. The indexes stay in memory, and the next run builds them again. Set "
                    "DETHOST_CACHE_DIR to a writable folder, or run %s.",
                    error,
                    self._advise_command(),
                )
            self._has_warned = True
            return index

    def _announce(self) -> None:
        """Runs before the first index is built."""
        if self._has_announced:
            return
        self._has_announced = True
        cache.remove_abandoned("indexes")
        if self._store.is_remote:
            logging.warning(
                "There are no indexes beside %s. To build them, each host downloads every shard "
                "that it uses: up to %.1f MB in %d shards. To do that once, for all hosts and "
                "runs, run %s.",
                os.path.dirname(str(self._dataset[0])),
                sum(shard.size for shard in self._dataset) / 1e6,
                len(self._dataset),
                self._advise_command(),
            )

    def _advise_command(self) -> str:
        return advise_command(self._dataset, self._format.flags, self._index_dir, self._is_loose)


def _build_each(settings: tuple[Any, ...], shards: list[Shard]) -> list[Index]:
    indexes = IndexCache(*settings)
    indexes._has_warned = True  # That is for the caller, which may be another process.

    def build(shard: Shard) -> Index:
        shard.check_unchanged(indexes._store)
        return indexes.build(shard)

    return map_in_task(build, shards, indexes._store)


def index_path(shard: Shard, index_dir: str | None, name: str) -> str:
    """Returns where a shard's shared index of this name lies."""
    return os.path.join(index_dir or os.path.join(os.path.dirname(shard.path), FOLDER), name)


def advise_command(
    shards: Sequence[Shard], flags: Sequence[str], index_dir: str | None, is_loose: bool = True
) -> str:
    """Returns the command that indexes a dataset for all hosts, and what else that takes."""
    if is_loose:
        given = [shard.found_by or shard.path for shard in shards]
    else:
        given = [os.path.dirname(shard.path) for shard in shards]
    given = list(dict.fromkeys(given))
    places = list(map(_without_secrets, given))
    rest = "" if places == given else " with the URLs' passwords and signatures"
    if index_dir:
        flags = [*flags, "--index-dir", _without_secrets(index_dir)]
    elif places[0].startswith(("http://", "https://", "hf://")):
        flags = [*flags, "--index-dir", FOLDER]
        rest += ", and pass a copy of that folder as index_dir"
    listed = "\n".join(places)
    if len(listed) > _MAX_PRINTED_CHARACTERS:  # A command line has a limit.
        path = cache.path_for("lists", given[0], f".{digest(os.fsencode(listed))}.txt")
        with contextlib.suppress(DataError):
            LocalStore().write(path, [os.fsencode(listed)])
            places = [f"@{path}"]
    groups = [places] if is_loose else [[place] for place in places]
    commands = [shlex.join(["dethost", "index", *group, *flags]) for group in groups]
    return f"`{' && '.join(commands)}`{rest}"


def _without_secrets(place: str) -> str:
    """Unlike `redact_url`, it keeps a "?" that is a wildcard, and an "@" without a password."""
    return redact_url(place) if re.match(r"https?://|\w+://[^/]*:[^/]*@", place) else place


def _is_older(index: Index, shard: Shard) -> bool:
    """Whether a local file that is yet to be counted was written after this index."""
    if shard.length != UNCOUNTED or is_url(shard.path) or index.head == header_of(index.shard):
        return False
    with contextlib.suppress(OSError):
        return os.stat(str(index.path)).st_mtime_ns < shard.version.tag
    return False


def _log_absent(error: DataError) -> None:
    logging.info("%s. The index counts as absent.", error)
