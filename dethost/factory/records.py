"""A TFDS split as a `tf.data.Dataset` of serialized records, in the order that TFDS reads it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.lazy import tf
from dethost.planning.shares import Part
from dethost.storage import specs
from dethost.transform.runtime import as_written

# TFDS's defaults. They are part of a seed's order.
_FILES_AT_ONCE = 16
_RUN_LENGTH = 16


def read_records(
    info: Any, parts: Sequence[Part], required: Sequence[Part], file_seed: int | None
) -> Any:
    """Returns the records of `parts`, once the shards of `required` are known to exist."""
    ranges = specs.shard_ranges(parts, info.splits)
    if not ranges:
        return tf.data.Dataset.from_tensors(b"").take(0)
    paths = tf.constant([shard.path for shard in ranges])
    # Reading on to a shard's end finds one that holds more records than it is listed with.
    bounds = np.array(
        [(s.skip, s.take, -1 if s.skip + s.take == s.length else s.take) for s in ranges]
    )
    files = tf.data.Dataset.from_tensor_slices((paths, bounds.astype(np.int64)))
    if file_seed is not None:
        files = files.shuffle(len(ranges), seed=file_seed)

    def read(path: Any, bounds: Any) -> Any:
        records = tf.data.TFRecordDataset(path, buffer_size=8 << 20).skip(bounds[0]).take(bounds[2])
        return records.apply(tf.data.experimental.assert_cardinality(bounds[1]))

    records = files.interleave(
        as_written(read),
        cycle_length=1 if info.disable_shuffling else _FILES_AT_ONCE,
        block_length=_RUN_LENGTH,
    )
    total = sum(shard.take for shard in ranges)
    return records.apply(tf.data.experimental.assert_cardinality(total))
