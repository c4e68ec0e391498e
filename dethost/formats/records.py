"""The records of some shards, by index."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import ArgumentError
from dethost.formats.containers import ArrayRecord, Container, ContainerReader, Parquet
from dethost.formats.shards import Shard, ShardReader
from dethost.formats.tfds_splits import ShardRange
from dethost.formats.tfrecord import LISTED_RECORDS, TfRecordReader
from dethost.storage.files import store_for
from dethost.storage.store import Store, redact_url
from dethost.util.vectors import Ints, objects

MakeReader = Callable[[Store, Sequence[Shard]], ShardReader]

_CONTAINERS: dict[str, type[Container]] = {"array_record": ArrayRecord, "parquet": Parquet}


class ShardMap:
    """Where each index of a spec is stored, from the metadata alone."""

    def __init__(self, ranges: Sequence[ShardRange]) -> None:
        self.lengths = {shard.path: shard.length for shard in ranges}
        self.paths = list(self.lengths)
        numbers = {path: number for number, path in enumerate(self.paths)}
        self.ranges = list(ranges)
        self._shards = np.array([numbers[shard.path] for shard in ranges], np.int64)
        self._skips = np.array([shard.skip for shard in ranges], np.int64)
        self._starts = np.cumsum([0, *(shard.take for shard in ranges)])
        self.size = int(self._starts[-1])

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "ShardMap":
        return cls([ShardRange(shard.path, shard.length, 0, shard.length) for shard in shards])

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns each index's place in `paths`, and its record number in that shard."""
        which = np.searchsorted(self._starts, indices, "right") - 1
        return self._shards[which], indices - self._starts[which] + self._skips[which]

    def place_of(self, index: int) -> tuple[int, int]:
        (shard,), (record,) = self.locate(np.array([index]))
        return int(shard), int(record)

    def indices_of(self, shard: int, record: int) -> list[int]:
        """A spec may hold a record several times, or not at all."""
        within = record - self._skips
        holds = (self._shards == shard) & (within >= 0) & (within < np.diff(self._starts))
        return list((self._starts[:-1] + within)[holds].tolist())

    def describe(self, index: int) -> str:
        shard, record = self.place_of(index)
        return f"record {record} of {redact_url(self.paths[shard])}"


class Records:
    """Reads records in any order. A copy in another process expects the files as they were."""

    def __init__(
        self,
        store: Store,
        shards: list[Shard],
        make_reader: MakeReader,
        shard_map: ShardMap | None = None,
    ) -> None:
        """Without a `shard_map`, the shards follow each other whole."""
        self.shard_map = shard_map or ShardMap.of(shards)
        self.shards = list({shard.path: shard for shard in shards}.values())
        self.is_remote = store.is_remote
        self._bases = np.cumsum([0, *(shard.length for shard in self.shards)])
        self._make_reader = make_reader
        self.reader: Any = make_reader(store, self.shards)

    @classmethod
    def of_tfds(
        cls, ranges: Sequence[ShardRange], file_format: str, index_dir: str | None = None
    ) -> "Records":
        """A missing shard is an error now."""
        shard_map = ShardMap(ranges)
        paths, lengths = shard_map.paths, shard_map.lengths.values()
        store = store_for(paths[0] if paths else "")
        shards = list(map(Shard, paths, lengths, store.stat(paths)))
        return cls(store, shards, _reader_for(file_format, index_dir), shard_map)

    def _settings(self) -> dict[str, Any]:
        assert isinstance(self._make_reader, functools.partial)
        return {"": self._make_reader.func, **self._make_reader.keywords}

    @property
    def kin(self) -> Hashable:
        """Equal for records that one reader can serve. Its dicts are by path, and may differ."""
        scheme = self.shards[0].path.partition("://")[0] if self.is_remote else ""
        return scheme, *(x for x in self._settings().values() if not isinstance(x, dict))

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records | None":
        """Lays kin end to end, unless two of them have seen a file in different states."""
        shards = [shard for part in parts for shard in part.shards]
        if not shards or len(set(shards)) > len({shard.path for shard in shards}):
            return None
        all_settings = [part._settings() for part in parts]
        settings = all_settings[0]
        for name in [name for name, value in settings.items() if isinstance(value, dict)]:
            settings[name] = {k: x for own in all_settings for k, x in own[name].items()}
        make_reader = functools.partial(settings.pop(""), **settings)
        shard_map = ShardMap([each for part in parts for each in part.shard_map.ranges])
        whole = cls(store_for(shards[0].path), shards, make_reader, shard_map)
        for part in parts if hasattr(whole.reader, "guard") else ():
            whole.reader.guard.adopt(part.reader.guard)
        return whole

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        store = store_for(self.shards[0].path if self.shards else "")
        self.reader = self._make_reader(store, self.shards)

    def _in_stored_order(self, indices: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the shards and records to read, and each index's place among them."""
        shards, records = self.shard_map.locate(indices)
        numbers, places = np.unique(self._bases[shards] + records, return_inverse=True)
        shards = np.searchsorted(self._bases, numbers, "right") - 1
        return shards, numbers - self._bases[shards], places

    def read(self, indices: Ints) -> Stored:
        stored = self.read_within(indices, math.inf)
        assert stored is not None
        return stored

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        """Reads, or gives up with None where that would take more than `most_bytes`."""
        if not len(indices):
            return Stored([objects([])], {})
        shards, records, places = self._in_stored_order(indices)
        stored: Stored | None = self.reader.read(shards, records, most_bytes)
        return None if stored is None else stored.take(places)

    def stored_bytes(self, indices: Ints) -> int | None:
        return self.reader.stored_bytes(*self._in_stored_order(indices)[:2]) if len(indices) else 0

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = self.reader.kept_open()
        return context


def _reader_for(file_format: str, index_dir: str | None) -> MakeReader:
    if file_format == "tfrecord":
        return functools.partial(TfRecordReader, kind=LISTED_RECORDS, index_dir=index_dir)
    if file_format in _CONTAINERS:
        return functools.partial(ContainerReader, _CONTAINERS[file_format])
    raise ArgumentError(
        f"The file format {file_format!r} cannot be read. Prepare the dataset as "
        "tfrecord, array_record or parquet."
    )
