"""The records of a split spec, by index."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.errors import ArgumentError
from dethost.formats.containers import ArrayRecord, Container, ContainerReader, Parquet
from dethost.formats.shards import Shard, ShardReader
from dethost.formats.specs import ShardRange
from dethost.formats.tfrecord import TfRecordReader
from dethost.storage.opening import store_for
from dethost.storage.stores import Store, shown
from dethost.util.vectors import Ints, objects

_CONTAINERS: dict[str, type[Container]] = {"array_record": ArrayRecord, "parquet": Parquet}


class ShardMap:
    """Where each index of a spec is stored, from the metadata alone."""

    def __init__(self, ranges: Sequence[ShardRange]) -> None:
        self.lengths = {shard.path: shard.length for shard in ranges}
        self.paths = list(self.lengths)
        numbers = {path: number for number, path in enumerate(self.paths)}
        self._shards = np.array([numbers[shard.path] for shard in ranges], np.int64)
        self._skips = np.array([shard.skip for shard in ranges], np.int64)
        self._starts = np.cumsum([0, *(shard.take for shard in ranges)])
        self.size = int(self._starts[-1])

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns each index's place in `paths`, and its record number in that shard."""
        which = np.searchsorted(self._starts, indices, "right") - 1
        return self._shards[which], indices - self._starts[which] + self._skips[which]

    def describe(self, index: int) -> str:
        (shard,), (record,) = self.locate(np.array([index]))
        return f"record {record} of {shown(self.paths[shard])}"


class Records:
    """Reads records in any order. A missing shard is an error at construction.

    A copy in another process expects the files as they were then.
    """

    def __init__(
        self, ranges: Sequence[ShardRange], file_format: str, index_dir: str | None = None
    ) -> None:
        self.shard_map = ShardMap(ranges)
        paths, lengths = self.shard_map.paths, self.shard_map.lengths.values()
        store = store_for(paths[0] if paths else "")
        self.is_remote = store.is_remote
        self.shards = list(map(Shard, paths, lengths, store.stamps(paths)))
        self._bases = np.cumsum([0, *lengths])
        self._format, self._index_dir = file_format, index_dir
        self._reader = self._new_reader(store)

    def _new_reader(self, store: Store) -> ShardReader:
        if self._format == "tfrecord":
            return TfRecordReader(store, self.shards, self._index_dir)
        if self._format in _CONTAINERS:
            return ContainerReader(_CONTAINERS[self._format], store, self.shards)
        raise ArgumentError(
            f"The file format {self._format!r} cannot be read. Prepare the dataset as "
            "tfrecord, array_record or parquet."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reader = self._new_reader(store_for(self.shards[0].path if self.shards else ""))

    def _in_stored_order(self, indices: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the shards and records to read, and each index's place among them."""
        shards, records = self.shard_map.locate(indices)
        numbers, places = np.unique(self._bases[shards] + records, return_inverse=True)
        shards = np.searchsorted(self._bases, numbers, "right") - 1
        return shards, numbers - self._bases[shards], places

    def read(self, indices: Ints) -> tuple[np.ndarray, dict[int, str]]:
        """Returns an array of `bytes`, and by row a message for each whose checksum fails."""
        found = self.read_within(indices, math.inf)
        assert found is not None
        return found

    def read_within(
        self, indices: Ints, most_bytes: float
    ) -> tuple[np.ndarray, dict[int, str]] | None:
        """Reads, or gives up with None where that would take more than `most_bytes`."""
        if not len(indices):
            return objects([]), {}
        shards, records, places = self._in_stored_order(indices)
        if (found := self._reader.read(shards, records, most_bytes)) is None:
            return None
        data, damage = found
        rows = np.flatnonzero(np.isin(places, list(damage))).tolist() if damage else []
        return objects(data)[places], {row: damage[places[row]] for row in rows}

    def stored_bytes(self, indices: Ints) -> int | None:
        return self._reader.stored_bytes(*self._in_stored_order(indices)[:2]) if len(indices) else 0

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._reader.kept_open()
