"""The files of a dataset: where each index lies in them, and whether they have changed."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import json
import math
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np
from absl import logging

from dethost.batching.failures import RowError
from dethost.errors import DataError
from dethost.storage import cache
from dethost.storage.files import FileSet
from dethost.storage.local import LocalStore
from dethost.storage.store import FileVersion, Ranges, Store, changed, redact_url
from dethost.util import threads
from dethost.util.vectors import Ints

T = TypeVar("T")

UNCOUNTED = -1

_END_BYTES = 16 << 10
_FILES_AT_ONCE = 1024
_WATCHED_BYTES_IN_ALL = 32 << 20
_MIN_WATCHED_BYTES = 128 << 10
_WATCHED_RANGES = 4


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    """One file of a dataset, as it was when the dataset was opened.

    Attributes:
        length: Its number of records, or `UNCOUNTED` before that is known.
        index_summary: What its index says of its content, where no metadata lists the file.
        sidecar: A second file that belongs to it, such as Megatron's `.idx`.
        metadata: What its format has learnt of it, such as a Parquet footer. It pickles.
        found_by: The folder or glob that found it, if any.
        index_name: The name of its shared index, if a catalog tells that.
    """

    path: str
    length: int
    version: FileVersion
    index_summary: bytes = b""
    sidecar: "Shard | None" = None
    metadata: Any = dataclasses.field(default=None, compare=False)
    found_by: str | None = dataclasses.field(default=None, compare=False)
    index_name: str = dataclasses.field(default="", compare=False)

    @property
    def size(self) -> int:
        """Its bytes."""
        return self.version.size

    def __str__(self) -> str:
        """Its path as messages may show it."""
        return redact_url(self.path)

    def counted(self, length: int, metadata: Any = None) -> "Shard":
        """Returns the shard with what a format's survey has learnt."""
        # `dataclasses.replace` takes three times as long, which counts with 100,000 files.
        known = self.version, self.index_summary, self.sidecar
        return Shard(self.path, length, *known, metadata, self.found_by, self.index_name)

    def check_unchanged(self, store: Store) -> FileVersion:
        """Raises if the file has another size or tag now, and otherwise returns its version."""
        (now,) = store.stat([self.path])
        if (now.size, now.tag) != (self.version.size, self.version.tag):
            raise changed(self.path)
        return now

    def miscounted(self, found: int, detail: str = "") -> DataError:
        if self.length == UNCOUNTED:
            return DataError(
                f"{self} is cut or damaged: {found} records were found{detail}. Restore it."
            )
        return DataError(
            f"{self} should hold {self.length} records, as the dataset's metadata says, but "
            f"{found} were found{detail}. Restore it, or prepare the dataset again."
        )

    def damage(self, row: int, record: int, detail: str, unit: str = "record") -> RowError:
        """Returns the failure of a row whose record in this file is damaged."""
        sentence = f"{unit.capitalize()} {record} of {self} is damaged: {detail}."
        return RowError.damaged(row, sentence)


def unmeasurable(damage: RowError) -> DataError:
    """Returns the error for a damaged record whose length `pack` has asked for."""
    return DataError(
        f"{damage} Packing needs its length. Restore the file, or select the other examples first."
    )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For short steps that make objects for each file. Collecting would take half of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def file_set(store: Store, shards: Sequence[Shard]) -> FileSet:
    """Returns what reads byte ranges of these shards, which it knows by their places."""
    return FileSet(store, [shard.path for shard in shards], [shard.size for shard in shards])


def with_sidecars(shards: Sequence[Shard]) -> list[Shard]:
    return [*shards, *(shard.sidecar for shard in shards if shard.sidecar)]


def digest(content: Any) -> str:
    """Returns a short digest of bytes. States and the names of indexes hold such digests."""
    return hashlib.sha256(content).hexdigest()[:16]


def digest_of_json(values: Iterable[Any]) -> str:
    return digest(json.dumps(list(values)).encode())


def digests_of_ends(store: Store, shards: Sequence[Shard]) -> list[str]:
    """Returns a digest of each file's size and of both its ends."""
    return [content_digest for _, content_digest in heads_and_digests(store, shards)]


def heads_and_digests(store: Store, shards: Sequence[Shard]) -> Iterator[tuple[bytes, str]]:
    """Yields the same digests, each after the first bytes of its file."""
    for start in range(0, len(shards), _FILES_AT_ONCE):
        files = file_set(store, shards[start : start + _FILES_AT_ONCE])
        heads = files.heads(_END_BYTES)
        tails = files.tails(_END_BYTES)
        for size, head, tail in zip(files.sizes, heads, tails, strict=True):
            yield head, digest(struct.pack("<Q", size) + head + tail)


class ShardRange(NamedTuple):
    """Records `skip` to `skip + take` of a shard that is listed with `length` records."""

    path: str
    length: int
    skip: int
    take: int


class ShardMap:
    """Where each index is stored, if the indices count through these ranges of files.

    Attributes:
        paths: The files, each once. A shard's *number* is its place here.
        lengths: By path, the records in each file.
        size: The number of indices.
    """

    def __init__(self, ranges: Sequence[ShardRange]) -> None:
        self.ranges = list(ranges)
        self.lengths = {part.path: part.length for part in ranges}
        self.paths = list(self.lengths)
        numbers = {path: number for number, path in enumerate(self.paths)}
        self._shards = np.array([numbers[part.path] for part in ranges], np.int64)
        self._skips = np.array([part.skip for part in ranges], np.int64)
        self._starts = np.cumsum([0, *(part.take for part in ranges)])
        self.size = int(self._starts[-1])

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns the number of each index's shard, and of its record in that shard."""
        ranges = np.searchsorted(self._starts, indices, "right") - 1
        return self._shards[ranges], indices - self._starts[ranges] + self._skips[ranges]

    def place_of(self, index: int) -> tuple[int, int]:
        """Locates one index."""
        (shard,), (record,) = self.locate(np.array([index]))
        return int(shard), int(record)

    def indices_of(self, shard: int, record: int) -> list[int]:
        """Returns the indices of a record, which the ranges may hold several times, or never."""
        within = record - self._skips
        holds = (self._shards == shard) & (within >= 0) & (within < np.diff(self._starts))
        return list((self._starts[:-1] + within)[holds].tolist())

    def describe(self, index: int) -> str:
        shard, record = self.place_of(index)
        return f"record {record} of {redact_url(self.paths[shard])}"


class _Watch:
    """Notices that a local file was overwritten, also if its size and time were put back.

    It compares a sample of the content whenever the ctime changes, as that does under `chmod` too.
    """

    def __init__(self, shard: Shard, shard_count: int) -> None:
        self._shard = shard
        self._store = LocalStore()
        budget = max(_WATCHED_BYTES_IN_ALL // shard_count, _MIN_WATCHED_BYTES)
        self._is_whole = shard.size <= budget
        if self._is_whole:
            self._sample = Ranges.of(shard.path, shard.size, [0], [shard.size])
        else:
            length = budget // _WATCHED_RANGES
            stride = shard.size // _WATCHED_RANGES
            starts = [n * stride + (stride - length) // 2 for n in range(_WATCHED_RANGES)]
            self._sample = Ranges.of(shard.path, shard.size, starts, [length] * _WATCHED_RANGES)
        self._ctime_ns = shard.check_unchanged(self._store).ctime_ns
        self._checksum = self._checksum_now()

    def _checksum_now(self) -> int:
        return int(google_crc32c.value(self._store.read(self._sample)))

    def check(self) -> None:
        ctime_ns = self._shard.check_unchanged(self._store).ctime_ns
        if ctime_ns == self._ctime_ns:
            return
        if self._checksum_now() != self._checksum:
            raise changed(self._shard.path)
        self._ctime_ns = ctime_ns
        if not self._is_whole:
            logging.warning(
                "%s was touched while it was being read, as by chmod or a new link. Its size, its "
                "time and samples of its content are the same, so reading goes on. If it was "
                "overwritten, restart the job.",
                self._shard.path,
            )


class ChangeGuard:
    """For data without checksums, where a read is right only if the file has not changed."""

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store = store
        self._shard_count = len(shards)
        self._files = with_sidecars(shards)
        self._has_sidecars = len(self._files) > len(shards)
        self._has_warned = False
        self._watches: dict[int, _Watch] = {}
        # By file, the other guards that have it, with its number there.
        self._sharers: dict[int, list[tuple[ChangeGuard, int]]] = {}

    def share_with(self, other: "ChangeGuard") -> None:
        """Shares watches with a guard of some of these files, so that both find any change."""
        for number, file in enumerate(other._files):
            self._sharers.setdefault(self._numbers[file.path], []).append((other, number))

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {file.path: number for number, file in enumerate(self._files)}

    @contextlib.contextmanager
    def over(self, shards: Ints | Sequence[int]) -> Iterator[None]:
        """Checks that what is read of these shards is unchanged. A change explains other errors."""
        numbers = np.unique(np.asarray(shards, np.int64)).tolist()
        if self._has_sidecars:
            numbers += [number + self._shard_count for number in numbers]
        for number in numbers:
            if self._store.is_remote:
                self._require(self._files[number])
            elif number not in self._watches:
                self._start_watch(number)
        try:
            yield
        except DataError:
            self._check(numbers)
            raise
        if not self._store.is_remote:
            self._check(numbers)

    def over_local(self, shards: Ints | Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """Does the same on a disk, and nothing for remote shards."""
        return contextlib.nullcontext() if self._store.is_remote else self.over(shards)

    def _start_watch(self, number: int) -> None:
        sharers = [*self._sharers.get(number, []), (self, number)]
        earlier = (guard._watches.get(there) for guard, there in sharers)
        watch = next(filter(None, earlier), None) or _Watch(self._files[number], len(self._files))
        for guard, there in sharers:
            guard._watches.setdefault(there, watch)

    def _check(self, numbers: list[int]) -> None:
        if not self._store.is_remote:
            for number in numbers:
                self._watches[number].check()
            return
        files = [self._files[number] for number in numbers]
        versions = self._store.stat([file.path for file in files])
        for file, version in zip(files, versions, strict=True):
            if version != file.version:
                raise changed(file.path)

    def _require(self, file: Shard) -> None:
        self._store.require(file.path, file.version)
        if file.version.settled == math.inf and not self._has_warned:
            self._has_warned = True
            logging.warning(
                "The store tells no version of %s, so if it is replaced at the same size, "
                "batches change without an error. Leave it as it is, or read a copy.",
                file,
            )


class LocalCopies:
    """Local paths of shards. A remote shard is first copied whole into the cache folder."""

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store = store
        self._shards = shards
        self._created = time.time()
        self._private_suffix = f".{uuid.uuid4().hex[:12]}"
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._locks = [threading.Lock() for _ in self._shards]

    def open(self, number: int, opener: Callable[[str], T]) -> T:
        """Returns what `opener` makes of a shard's local path. It must keep the file open."""
        shard = self._shards[number]
        if not self._store.is_remote:
            return opener(shard.path)
        # Where a version cannot vouch for the content, no other reader's copy will do.
        suffix = self._private_suffix if self._created < shard.version.settled else ""
        with self._locks[number]:
            path = cache.local_copy(self._store, shard.path, shard.version, suffix)
            try:
                return opener(path)
            except (DataError, FileNotFoundError):
                # Another thread or process may have evicted the copy before it was open.
                return opener(cache.local_copy(self._store, shard.path, shard.version, suffix))
