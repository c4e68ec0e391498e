"""ArrayRecord, whose library reads local files. A remote shard is first copied whole."""

import collections
import contextlib
import dataclasses
import functools
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from dethost.batching.raw import RawRecords, check_budget
from dethost.errors import DataError
from dethost.formats.base import Description, Format, ShardFiles, ShardReader
from dethost.formats.discovery import NUMBERED
from dethost.formats.index import map_in_task
from dethost.formats.shards import UNCOUNTED, LocalCopies, Shard, digests_of_ends, file_set
from dethost.storage.store import Store
from dethost.util import lazy, threads
from dethost.util.vectors import Ints, objects, runs

_MAX_OPEN_FILES = 64
_BYTES_AT_ONCE = 8 << 20
_RECORDS_AT_ONCE = 2048
_FIRST_TAIL = 256 << 10
_MAX_TAIL = 1 << 30


@dataclasses.dataclass(frozen=True)
class ArrayRecord(Format["ArrayRecordReader"]):
    """Each file ends with a table of its records, and each chunk of them has a checksum."""

    name = "array_record"
    suffix = rf"\.array[_-]?records?{NUMBERED}"
    has_columns = False

    def __post_init__(self) -> None:
        lazy.require("array_record", "Reading ArrayRecord files")

    @classmethod
    def for_tfds(cls) -> Self:
        return cls()

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        lengths = map_in_task(functools.partial(_count, store), shards, store)
        pairs = zip(lengths, digests_of_ends(store, shards), strict=True)
        return [Description([length, digest]) for length, digest in pairs]

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        return self, [shard.counted(*shard.metadata.values) for shard in shards]

    def content_digests(self, store: Store, shards: Sequence[Shard]) -> list[str]:
        return [shard.metadata for shard in shards]

    def open(self, files: ShardFiles) -> "ArrayRecordReader":
        return ArrayRecordReader(files)


class ArrayRecordReader(ShardReader):
    """Reads through a bounded pool of open files."""

    def __init__(self, files: ShardFiles) -> None:
        super().__init__(files)
        self._copies = LocalCopies(files.store, files.shards)
        self._idle: collections.OrderedDict[int, _OpenFile] = collections.OrderedDict()
        self._users = 0
        self._is_checked = files.store.is_remote
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._shard_locks = [threading.Lock() for _ in self.files.shards]
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                self._trim()

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        data: list[bytes | None] = []
        bytes_read = 0
        with self.kept_open():
            self._check_all()
            for shard, rows in runs(shards):
                with self._borrow(shard) as file:
                    for part in file.read_in_parts(records[rows]):
                        bytes_read += sum(map(len, filter(None, part)))
                        check_budget(bytes_read, max_bytes)
                        data += part
        failures = [
            self.files.shards[shards[row]].damage(row, records[row], "its chunk's checksum fails")
            for row, record in enumerate(data)
            if record is None
        ]
        return RawRecords(objects(data), failures=failures)

    def _check_all(self) -> None:
        """Makes a cut shard fail every host at its first step."""
        if not self._is_checked:
            for shard in range(len(self.files.shards)):
                with self._borrow(shard):
                    pass
            self._is_checked = True

    @contextlib.contextmanager
    def _borrow(self, shard: int) -> Iterator["_OpenFile"]:
        # An open file that has changed would go on giving the old records, or a mix of both.
        with self._shard_locks[shard], self.files.guard.over_local([shard]):
            with self._lock:
                file = self._idle.pop(shard, None)
            if file is None:
                opener = functools.partial(_OpenFile, self.files.shards[shard])
                file = self._copies.open(shard, opener)
            try:
                yield file
            finally:
                with self._lock:
                    self._idle[shard] = file
                    self._trim()

    def _trim(self) -> None:
        while len(self._idle) > (_MAX_OPEN_FILES if self._users else 0):
            _, oldest = self._idle.popitem(last=False)
            oldest.close()


class _OpenFile:
    """A shard at a local path, checked against its listed length. It serves one thread at once."""

    def __init__(self, shard: Shard, path: str) -> None:
        self._shard = shard
        self._path = path
        self._reader = self._open()
        self.length = int(self._reader.num_records())

    def _open(self) -> Any:
        array_record_module = lazy.load("array_record.python.array_record_module")
        try:
            reader = array_record_module.ArrayRecordReader(
                self._path,
                "readahead_buffer_size:0,max_parallelism:0",
                file_reader_buffer_size=4096,
            )
        except RuntimeError as error:
            raise self._shard.miscounted(0, f", since it cannot be opened ({error})") from error
        # A cut file opens without an error, and then returns empty records.
        if not reader.ok():
            raise self._shard.miscounted(0, ", since it is cut or damaged")
        if self._shard.length not in (UNCOUNTED, reader.num_records()):
            raise self._shard.miscounted(reader.num_records())
        return reader

    def read_in_parts(self, records: Ints) -> Iterator[list[bytes | None]]:
        """Reads a few megabytes at a time, since a read's size is known only afterwards."""
        average = self._shard.size // max(self._shard.length, 1) + 1
        at_once = min(max(_BYTES_AT_ONCE // average, 1), _RECORDS_AT_ONCE)
        for start in range(0, len(records), at_once):
            yield self._read(records[start : start + at_once])

    def _read(self, records: Ints) -> list[bytes | None]:
        """Returns the bytes of each record, or None if its checksum fails."""
        with contextlib.suppress(RuntimeError):
            data: list[bytes | None] = self._reader.read(records.tolist())
            if self._reader.ok():
                return data
        self._reader = self._open()  # A reader stays failed.
        if len(records) == 1:
            return [None]
        return [record for half in np.array_split(records, 2) for record in self._read(half)]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._reader.close()


def _count(store: Store, shard: Shard) -> int:
    """Counts a loose file. Of a remote one, only the ends are fetched, where its table lies."""
    if not store.is_remote:
        return _count_local(shard, shard.path)
    files = file_set(store, [shard])
    tail = _FIRST_TAIL
    with tempfile.NamedTemporaryFile() as sparse:
        sparse.write(files.heads(_FIRST_TAIL // 4)[0])
        while True:
            sparse.seek(max(shard.size - tail, 0))
            sparse.write(files.tails(tail)[0])
            sparse.flush()
            try:
                return _count_local(shard, sparse.name)
            except DataError:
                if tail >= min(shard.size, _MAX_TAIL):
                    raise
            tail *= 4


def _count_local(shard: Shard, path: str) -> int:
    with contextlib.closing(_OpenFile(shard, path)) as file:
        return file.length
