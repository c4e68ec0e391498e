"""The reader of files in any format, and where in them an example lies."""

import bisect
import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.processors import Processor
from dethost.batching.raw import RawBatch
from dethost.batching.slices import Slicer
from dethost.formats.base import BYTES, ShardSet
from dethost.graphs.decoders import FeatureSpec, keys_in
from dethost.graphs.processors import GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.packing import PackRules
from dethost.sources.provenance import Depth, FileRecords, Origin, Provenance, Search
from dethost.sources.reader import Reader
from dethost.storage.store import common_folder, redact_url
from dethost.util.vectors import Ints, grouped


class ShardSetReader(Reader):
    """Reads a `ShardSet` as its format says. It has no identity, which suits merged reads."""

    def __init__(self, dataset: ShardSet[Any]) -> None:
        self.dataset = dataset
        self.facts = dataset.format.facts(dataset.files.store, dataset.listed)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawBatch:
        return self.dataset.read(indices, max_bytes)

    def make_decoder(self) -> Processor[Any]:
        return self.dataset.format.decoder()

    @property
    def identity(self) -> dict[str, Any]:
        return {}

    @property
    def provenance(self) -> Provenance:
        return FileProvenance(self.dataset)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = self.dataset.reader.kept_open()
        return context

    def stored_bytes(self, indices: Ints) -> float:
        exact = self.dataset.stored_bytes(indices)
        return super().stored_bytes(indices) if exact is None else exact

    def slicer(self, rules: PackRules) -> Slicer | None:
        return self.dataset.format.slicer(self.dataset, rules)

    @property
    def merge_key(self) -> Hashable | None:
        return self.dataset.merge_key

    def merged(self, readers: Sequence["ShardSetReader"]) -> Reader | None:
        dataset = ShardSet.merged([reader.dataset for reader in readers])
        return None if dataset is None else ShardSetReader(dataset)


class FileReader(ShardSetReader):
    """Loose files, which are known by their names, their sizes and the user's `name`."""

    def __init__(self, dataset: ShardSet[Any], name: str = "") -> None:
        super().__init__(dataset)
        named = {"name": name} if name else {}
        self._identity = {"dataset": {**named, **dataset.format.identity(dataset.listed)}}
        self._fingerprint = dataset.format.fingerprint(dataset.files.store, dataset.listed)

    @property
    def identity(self) -> dict[str, Any]:
        return self._identity

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._fingerprint


class RecordReader(FileReader):
    """Opaque records. With a spec, they are parsed as `tf.train.Example`s, in TensorFlow."""

    def __init__(self, dataset: ShardSet[Any], name: str, features: FeatureSpec | None) -> None:
        super().__init__(dataset, name)
        self._features = features
        if features and len(self):
            self._warn_of_absent(features)

    def _warn_of_absent(self, features: FeatureSpec) -> None:
        """A misspelt key of variable length would be empty in every example, without an error."""
        optional = [key for key, field in features.fields.items() if None in field.shape]
        if not optional:
            return
        first = self.dataset.read_records(np.array([0]))
        held = None if first.failures else keys_in(first.data[0])
        absent = [key for key in optional if held is not None and key not in held]
        if absent:
            logging.warning(
                "features names %s, which %s lacks: it has %s. What a record lacks comes as empty.",
                absent,
                self.provenance.describe(0),
                held,
            )

    def make_decoder(self) -> Processor[Any]:
        if self._features is None:
            return super().make_decoder()
        return GraphProcessor(self._features, ProcessOptions("decoding"))

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        if self._features is None and options.preprocess is None:
            return None
        return GraphProcessor(self._features or BYTES, options)


class FileProvenance(Provenance):
    def __init__(self, dataset: ShardSet[Any]) -> None:
        super().__init__(len(dataset))
        self._dataset = dataset

    def _stored_at(self, index: int) -> Origin:
        shard, record = self._dataset.shard_map.place_of(index)
        number = self._dataset.reader.record_number(shard, record)
        return Origin(str(self._dataset.files.shards[shard]), self._dataset.format.unit, number)

    def describe(self, index: int) -> str:
        return f"index {index} ({self._stored_at(index)})"

    def origins(self, index: int) -> list[Origin]:
        return [self._stored_at(index)]

    def indices_for(self, search: Search) -> list[int]:
        indices = super().indices_for(search)
        for shard, file in enumerate(self._dataset.files.shards):
            if not search.names(file.path):
                continue
            number_of = functools.partial(self._dataset.reader.record_number, shard)
            record = bisect.bisect_left(range(file.length), search.number, key=number_of)
            if record < file.length and number_of(record) == search.number:
                indices += self._dataset.shard_map.indices_of(shard, record)
        return indices

    def records(self, indices: Ints) -> list[FileRecords]:
        dataset = self._dataset
        paths = dataset.shard_map.paths
        common = len(common_folder([redact_url(min(paths)), redact_url(max(paths))])) + 1
        shards, records = dataset.shard_map.locate(indices)
        found = []
        for shard, rows in grouped(shards):
            path = redact_url(paths[shard])
            numbers = dataset.reader.record_numbers(shard, records[rows])
            found.append(FileRecords(path, path[common:], dataset.format.unit, rows, numbers))
        return found

    def block_start(self, index: int) -> int:
        return self.depth(index).first or 0

    def depth(self, index: int) -> Depth:
        shard, record = self._dataset.shard_map.place_of(index)
        before = record - int(self._dataset.reader.block_start(shard, record))
        file = self._dataset.files.shards[shard]
        example_bytes = self._dataset.format.facts(self._dataset.files.store, [file]).example_bytes
        return Depth(index - before, before * (example_bytes or 0))
