"""ArrayRecord and Parquet shards, which their own libraries open as local files."""

import abc
import collections
import contextlib
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import ArgumentError, DataError
from dethost.formats.shards import UNCOUNTED, Shard, files_of
from dethost.formats.watch import Watch
from dethost.storage import cache
from dethost.storage.store import Store, unreadable
from dethost.util import threads
from dethost.util.vectors import Ints, objects, runs

_MOST_OPEN_FILES = 64
_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 8 << 20, 2048
_FIRST_TAIL, _LONGEST_TAIL = 256 << 10, 1 << 30


class Container(abc.ABC):
    """An open shard, used by one thread at a time. It is checked against its listed length."""

    def __init__(self, path: str, shard: Shard) -> None:
        self._path, self._shard = path, shard

    @property
    def most_records(self) -> int:
        """For one read, whose size is known only afterwards."""
        average = self._shard.version.size // max(self._shard.length, 1) + 1
        return min(max(_BYTES_AT_ONCE // average, 1), _RECORDS_AT_ONCE)

    @abc.abstractmethod
    def read(self, records: Ints) -> list[Any]:
        """Returns the bytes of each record, or None if its checksum fails."""

    @abc.abstractmethod
    def close(self) -> None: ...


class ArrayRecord(Container):
    def __init__(self, path: str, shard: Shard) -> None:
        super().__init__(path, shard)
        self._reader = self._open()
        self.length = int(self._reader.num_records())

    def _open(self) -> Any:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError as error:
            raise ArgumentError("ArrayRecord files need `pip install array_record`.") from error
        try:
            reader = ArrayRecordReader(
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

    def read(self, records: Ints) -> list[Any]:
        try:
            data: list[Any] = self._reader.read(records.tolist())
            if self._reader.ok():
                return data
        except RuntimeError:
            pass
        self._reader = self._open()  # A reader stays failed.
        if len(records) == 1:
            return [None]
        return [record for half in np.array_split(records, 2) for record in self.read(half)]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._reader.close()


def array_record_length(store: Store, shard: Shard) -> int:
    """Counts a loose file. Of a remote one, only the ends are fetched, where its table lies."""
    if not store.is_remote:
        with contextlib.closing(ArrayRecord(shard.path, shard)) as container:
            return container.length
    files, size, tail = files_of(store, [shard]), shard.version.size, _FIRST_TAIL
    with tempfile.NamedTemporaryFile() as sparse:
        sparse.write(files.heads(_FIRST_TAIL // 4)[0])
        while True:
            sparse.seek(max(size - tail, 0))
            sparse.write(files.tails(tail)[0])
            sparse.flush()
            try:
                with contextlib.closing(ArrayRecord(sparse.name, shard)) as container:
                    return container.length
            except DataError:
                if tail >= min(size, _LONGEST_TAIL):
                    raise
            tail *= 4


class Parquet(Container):
    most_records = sys.maxsize  # Each read decodes whole row groups.

    def __init__(self, path: str, shard: Shard) -> None:
        import pyarrow.parquet

        super().__init__(path, shard)
        with self._errors_translated():
            self._file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
            metadata = self._file.metadata
            groups = range(metadata.num_row_groups)
            self._starts = np.cumsum([0, *(metadata.row_group(n).num_rows for n in groups)])
        if self._starts[-1] != shard.length:
            raise shard.miscounted(self._starts[-1])

    @contextlib.contextmanager
    def _errors_translated(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, LookupError) as error:
            detail = f"{str(error).strip()} (it should hold {self._shard.length} records)"
            raise unreadable(self._shard.path, OSError(detail)) from error

    def read(self, records: Ints) -> list[Any]:
        data = []
        for group, run in runs(np.searchsorted(self._starts, records, "right") - 1):
            with self._errors_translated():
                column = self._file.read_row_group(group, ["data"], use_threads=False)["data"]
                column.validate(full=True)
                if (
                    len(column) != self._starts[group + 1] - self._starts[group]
                    or column.null_count
                ):
                    raise ValueError(f"row group {group} lacks records")
                data += [
                    column[row].as_py() for row in (records[run] - self._starts[group]).tolist()
                ]
        return data

    def close(self) -> None:
        self._file.close()


class ContainerReader:
    """Reads through a bounded pool of open shards. A remote shard is first copied whole."""

    def __init__(self, kind: type[Container], store: Store, shards: Sequence[Shard]) -> None:
        self._kind, self._store, self._shards = kind, store, shards
        self._idle: collections.OrderedDict[int, Container] = collections.OrderedDict()
        self._users = 0
        self._is_checked = store.is_remote
        self._watches: dict[int, Watch] = {}
        # Where a stamp cannot vouch for the content, no other reader's copy will do.
        self._made, self._name = time.time(), f".{uuid.uuid4().hex[:12]}"
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._shard_locks = [threading.Lock() for _ in self._shards]
        self._lock = threading.RLock()

    def stored_bytes(self, shards: Ints, records: Ints) -> None:
        return None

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

    def _trim(self) -> None:
        while len(self._idle) > (_MOST_OPEN_FILES if self._users else 0):
            self._idle.popitem(last=False)[1].close()

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        data = []
        with self.kept_open():
            self._check_all()
            for number, run in runs(shards):
                with self._opened(number) as container:
                    for start in range(run.start, run.stop, container.most_records):
                        own = container.read(records[start : run.stop][: container.most_records])
                        most_bytes -= sum(map(len, filter(None, own)))
                        if most_bytes < 0:
                            return None
                        data += own
        damage = {
            row: self._shards[shards[row]].damage(records[row], "its chunk's checksum fails")
            for row, record in enumerate(data)
            if record is None
        }
        return Stored([objects(data)], damage)

    def _check_all(self) -> None:
        """Makes a cut shard fail every host at its first step."""
        if not self._is_checked:
            for number in range(len(self._shards)):
                with self._opened(number):
                    pass
            self._is_checked = True

    @contextlib.contextmanager
    def _opened(self, number: int) -> Iterator[Container]:
        shard = self._shards[number]
        with self._shard_locks[number]:
            if not self._store.is_remote and number not in self._watches:
                self._watches[number] = Watch(shard, len(self._shards))
            with self._lock:
                container = self._idle.pop(number, None)
            try:
                container = container or self._open(shard)
                yield container
            finally:
                if container is not None:
                    with self._lock:
                        self._idle[number] = container
                        self._trim()
                # An open file would go on giving the old records, or a mix of old and new.
                if not self._store.is_remote:
                    self._watches[number].check()

    def _open(self, shard: Shard) -> Container:
        if not self._store.is_remote:
            return self._kind(shard.path, shard)
        owner = self._name if self._made < shard.version.settled else ""
        path = cache.local_copy(self._store, shard.path, shard.version, owner)
        try:
            return self._kind(path, shard)
        except DataError:
            # Another thread or process may have evicted the copy before it was open.
            return self._kind(
                cache.local_copy(self._store, shard.path, shard.version, owner), shard
            )
