"""The records of a split spec, by index."""

import contextlib
from collections.abc import Sequence

import numpy as np

from dethost.arrays import Ints, objects
from dethost.errors import ArgumentError
from dethost.storage.containers import ArrayRecord, Container, ContainerReader, Parquet
from dethost.storage.shards import Reader, Shard
from dethost.storage.specs import ShardRange
from dethost.storage.stores import shown, store_for
from dethost.storage.tfrecord import TfRecordReader

_CONTAINERS: dict[str, type[Container]] = {"array_record": ArrayRecord, "parquet": Parquet}


class Layout:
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
    """Reads records in any order. A missing shard is an error at construction."""

    def __init__(
        self, ranges: Sequence[ShardRange], file_format: str, index_dir: str | None = None
    ) -> None:
        self.layout = layout = Layout(ranges)
        store = store_for(layout.paths[0] if ranges else "")
        self.is_remote = store.is_remote
        self.shards = list(
            map(Shard, layout.paths, layout.lengths.values(), store.stamps(layout.paths))
        )
        self._bases = np.cumsum([0, *layout.lengths.values()])
        self._reader: Reader
        if file_format == "tfrecord":
            self._reader = TfRecordReader(store, self.shards, index_dir)
        elif file_format in _CONTAINERS:
            self._reader = ContainerReader(_CONTAINERS[file_format], store, self.shards)
        else:
            raise ArgumentError(
                f"The file format {file_format!r} cannot be read. Prepare the dataset as "
                "tfrecord, array_record or parquet."
            )

    def _in_stored_order(self, indices: Ints) -> tuple[Ints, Ints, Ints]:
        shards, records = self.layout.locate(indices)
        _, firsts, order = np.unique(self._bases[shards] + records, True, True)
        return shards[firsts], records[firsts], order

    def read(self, indices: Ints) -> np.ndarray:
        """Returns an array of `bytes`, with `Damaged` where a checksum fails."""
        if not len(indices):
            return objects([])
        shards, records, order = self._in_stored_order(indices)
        return objects(self._reader.read(shards, records))[order]

    def stored_bytes(self, indices: Ints) -> int | None:
        return self._reader.stored_bytes(*self._in_stored_order(indices)[:2]) if len(indices) else 0

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._reader.kept_open()
