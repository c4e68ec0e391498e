"""A TFDS split as a `tf.data.Dataset` of serialized records, in the order that TFDS reads it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.batching.user_functions import Function
from dethost.errors import DataError
from dethost.factory import cardinality
from dethost.formats.records import Records
from dethost.formats.tfds import Catalog
from dethost.formats.tfds_splits import ShardRange
from dethost.graphs import runtime
from dethost.graphs.runtime import as_written
from dethost.planning.shares import Part
from dethost.storage.files import store_for
from dethost.storage.store import is_url, unreadable
from dethost.util.lazy import tf

# TFDS's defaults. They are part of a seed's order.
_FILES_AT_ONCE = 16
_RUN_LENGTH = 16

_CHUNK_BYTES = 8 << 20
# Each of the interleaved files holds a chunk, and only a request makes a large one worth it.
_LOCAL_CHUNK_BYTES = 1 << 20


def check_shards_exist(catalog: Catalog, parts: Sequence[Part]) -> None:
    paths = sorted({shard.path for shard in catalog.shard_ranges(parts)})
    if not paths or catalog.url or not is_url(paths[0]):
        store_for(catalog.url or "").stat(paths)
        return
    # Through TensorFlow, which is also what reads them, and with one listing for each folder.
    listing = functools.cache(lambda folder: set(tf.io.gfile.listdir(folder)))
    for path in paths:
        folder, name = path.rsplit("/", 1)
        if name not in listing(folder):
            raise unreadable(path, FileNotFoundError())


def read_records(catalog: Catalog, parts: Sequence[Part], file_seed: int | None) -> Any:
    ranges = catalog.shard_ranges(parts)
    if not ranges:
        return tf.data.Dataset.from_tensors(b"").take(0)
    is_native = catalog.file_format == "tfrecord" and catalog.url is None
    read = _tfrecords(ranges) if is_native else _through_storage(ranges, catalog.file_format)
    records = interleaved(ranges, read, file_seed, catalog.info.disable_shuffling)
    if cardinality.has_first_stages():
        return cardinality.checked(records, sum(shard.take for shard in ranges))
    return records


def interleaved(
    ranges: Sequence[ShardRange], read: Function, file_seed: int | None, is_ordered: bool
) -> Any:
    """Mixes the datasets that `read` gives for each place in `ranges`."""
    files = tf.data.Dataset.range(len(ranges))
    if file_seed is not None:
        files = files.shuffle(len(ranges), seed=file_seed)
    # The order is the same either way. Threads pay only where reading has to wait.
    threads = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": True}
    return files.interleave(
        as_written(read),
        cycle_length=1 if is_ordered else _FILES_AT_ONCE,
        block_length=_RUN_LENGTH,
        **(threads if is_url(ranges[0].path) else {}),
    )


def _tfrecords(ranges: Sequence[ShardRange]) -> Any:
    paths = tf.constant([shard.path for shard in ranges])
    # Reading on to a shard's end finds one that holds more records than it is listed with.
    bounds = [(s.skip, -1 if s.skip + s.take == s.length else s.take, s.take) for s in ranges]
    table = tf.constant(bounds, tf.int64)

    def read(number: Any) -> Any:
        # Not `tf.unstack`: tf.data's optimizer crashes on a count that is an op's second output.
        skip, take, count = (table[number, column] for column in range(3))
        records = tf.data.TFRecordDataset(paths[number], buffer_size=_CHUNK_BYTES)
        return cardinality.checked(records.skip(skip).take(take), count)

    return read


def _through_storage(ranges: Sequence[ShardRange], file_format: str) -> Any:
    records = Records.of_tfds(ranges, file_format)
    each = sum(s.version.size for s in records.shards) / sum(s.length for s in records.shards)
    chunk_bytes = _CHUNK_BYTES if records.is_remote else _LOCAL_CHUNK_BYTES
    chunk = max(1, int(chunk_bytes / max(each, 256)))
    starts = tf.constant(np.cumsum([0, *(shard.take for shard in ranges)]), tf.int64)

    def fetch(start: int, stop: int) -> np.ndarray:
        (data,), damage = records.read(np.arange(start, min(start + chunk, stop)))
        if damage:
            raise DataError(damage[min(damage)].problem)
        return data

    callback = runtime.guarded(fetch)

    def read(number: Any) -> Any:
        start, stop = starts[number], starts[number + 1]

        def read_chunk(first: Any) -> Any:
            data = tf.numpy_function(callback, [first, stop], tf.string, stateful=False)
            return tf.ensure_shape(data, [None])

        data = tf.data.Dataset.range(start, stop, chunk).map(as_written(read_chunk)).unbatch()
        return cardinality.checked(data, stop - start)

    return read
