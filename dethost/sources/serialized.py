"""Loose TFRecord and ArrayRecord files as a reader."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.processors import Processor
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.formats.containers import ArrayRecord, ContainerReader, array_record_length
from dethost.formats.records import MakeReader, Records
from dethost.formats.shards import Shard
from dethost.formats.shelves import Indexes, samples
from dethost.formats.tfrecord import LOOSE_RECORDS, TfRecordReader
from dethost.graphs.decoders import FeatureSpec, keys_in
from dethost.graphs.processors import GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.sharded import ShardedReader, digest_of, indexed_content, names_and_sizes
from dethost.storage.store import Store

_BYTES = ExampleSpec(0, [ArraySpec((), np.dtype(object))])
_COUNTED_AT_ONCE = 16


class Serialized(ShardedReader):
    def __init__(
        self, store: Store, files: list[Shard], format: str, features: Any, index_dir: str | None
    ) -> None:
        self._form = None if features is None else FeatureSpec.of(features)
        reader: MakeReader
        if format == "tfrecord":
            shards = Indexes(store, LOOSE_RECORDS, index_dir).counted(files)
            reader = functools.partial(TfRecordReader, kind=LOOSE_RECORDS, index_dir=index_dir)
            content = indexed_content(shards)
        else:
            with ThreadPoolExecutor(_COUNTED_AT_ONCE if store.is_remote else 1) as threads:
                lengths = threads.map(functools.partial(array_record_length, store), files)
                shards = [x._replace(length=n) for x, n in zip(files, lengths, strict=True)]
            reader = functools.partial(ContainerReader, ArrayRecord)
            content = digest_of(samples(store, shards))
        what = {"format": format, "files": names_and_sizes(shards)}
        super().__init__(Records(store, shards, reader), what, {"content": content})
        if self._form and len(self):
            self._warn_of_absent(self._form)

    def _warn_of_absent(self, form: FeatureSpec) -> None:
        """A misspelt key of variable length would be empty in every example, without an error."""
        silent = [key for key, field in form.fields.items() if None in field.shape]
        if not silent or (stored := self.read(np.array([0]))).failures:
            return
        held = keys_in(stored.arrays[0][0])
        if held is not None and (absent := [key for key in silent if key not in held]):
            logging.warning(
                "features names %s, which %s lacks: it has %s. What a record lacks comes as empty.",
                *(absent, self.describe(0), held),
            )

    @functools.cached_property
    def decoder(self) -> Processor:
        return (
            _BYTES if self._form is None else GraphProcessor(self._form, ProcessOptions("decoding"))
        )

    def fused(self, settings: ProcessOptions) -> Processor | None:
        if self._form is None and settings.preprocess is None:
            return None
        return GraphProcessor(self._form or _BYTES, settings)
