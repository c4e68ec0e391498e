"""The first stage of `create_dataset`: a split of a builder as a stream of elements."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dethost.batching.user_functions import Function
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.factory import counts
from dethost.formats import tfds_splits
from dethost.formats.records import Records
from dethost.formats.tfds import Catalog, is_stock
from dethost.formats.tfds_splits import ShardRange
from dethost.graphs import runtime
from dethost.graphs.decoders import Decoder, RecordDecoder, TreeDecoder
from dethost.graphs.runtime import as_written
from dethost.planning.shares import Part, describe
from dethost.storage.files import store_for
from dethost.storage.store import is_url, unreadable
from dethost.util.lazy import tf, tfds

if TYPE_CHECKING:
    from dethost.factory.instruction import Planned


@dataclasses.dataclass(frozen=True)
class Stream:
    """One epoch of a host's elements.

    Attributes:
        dataset: The elements.
        size: Their number before any filter, or tf.data's mark for endless or unknown.
        decoder: What makes examples of them.
        whole: Returns the elements of all hosts in stored order, to take the first one from.
        follows_plan: Whether each host is sure to get as many elements as its share has.
    """

    dataset: Any
    size: int
    decoder: Decoder
    whole: Callable[[], Any]
    follows_plan: bool


@dataclasses.dataclass(frozen=True)
class Request:
    split: Any
    planned: "Planned"
    decoders: Any
    as_supervised: bool
    shuffle: bool
    file_seed: int | None


def read(builder: Any, request: Request) -> Stream:
    if isinstance(builder, tf.data.Dataset):
        return _read_dataset(builder, request)
    if isinstance(builder, Catalog):
        return _read_stock(builder, request)
    if not hasattr(builder, "as_dataset"):
        raise ArgumentTypeError(
            "dataset_builder must be a TFDS builder, an object with `as_dataset`, or a "
            f"tf.data.Dataset, not {builder!r:.80}. For a prepared directory, pass "
            "tfds.builder_from_directory(directory)."
        )
    if is_stock(builder):
        return _read_stock(Catalog(builder), request)
    return _read_custom(builder, request)


def _read_stock(catalog: Catalog, request: Request) -> Stream:
    catalog.builder.assert_is_not_blocked()
    info = catalog.info
    parts = tfds_splits.resolve(request.split, info.splits)
    all_parts = request.planned.all_parts or parts
    # Fails on every host alike if the plan was made for a larger dataset than this one.
    if request.planned.cuts:
        tfds_splits.resolve(request.planned.whole_split, info.splits)
    if request.shuffle and info.disable_shuffling:
        raise ArgumentError(
            f"{info.name!r} is an ordered dataset, whose files TFDS does not let be shuffled. "
            "Pass shuffle=False, or use the Loader."
        )
    # Also those of other hosts, so that all of them fail together.
    check_shards_exist(catalog, all_parts)
    return Stream(
        read_records(catalog, parts, request.file_seed if request.shuffle else None),
        sum(shard.take for shard in catalog.shard_ranges(parts)),
        RecordDecoder(info, request.decoders, request.as_supervised),
        lambda: read_records(catalog, all_parts, None),
        follows_plan=True,
    )


def _read_custom(builder: Any, request: Request) -> Stream:
    def as_dataset(split: Any, shuffle: bool) -> Any:
        return builder.as_dataset(
            split=split,
            shuffle_files=shuffle,
            read_config=tfds.ReadConfig(shuffle_seed=request.file_seed),
            decoders=request.decoders,
            **({"as_supervised": True} if request.as_supervised else {}),
        )

    def whole() -> Any:
        parts = request.planned.all_parts
        return as_dataset(request.planned.whole_split if parts else request.split, False)

    try:
        dataset = as_dataset(request.split, request.shuffle)
    except ValueError:
        # TFDS refuses an empty range, also behind a builder that wraps it.
        own = request.planned.own_parts
        if not own or any(part.size for part in own):
            raise
        dataset = whole().take(0)
    decoder = TreeDecoder(dataset.element_spec)
    return Stream(dataset, int(dataset.cardinality()), decoder, whole, follows_plan=False)


def _read_dataset(dataset: Any, request: Request) -> Stream:
    if request.decoders is not None or request.as_supervised:
        raise ArgumentError(
            "decoders and as_supervised need a builder, and a tf.data.Dataset is decoded "
            "already. Leave them out, and reshape the examples in preprocess_fn."
        )
    decoder = TreeDecoder(dataset.element_spec)
    planned = request.planned
    if not planned.cuts:
        share = _take_spec(dataset, request.split)
        return Stream(share, int(share.cardinality()), decoder, lambda: share, follows_plan=False)
    size = sum(part.size for part in planned.own_parts)
    share = counts.checked_epoch(_take(dataset, planned.own_parts), size)
    whole = functools.partial(_take, dataset, planned.all_parts)
    return Stream(share, size, decoder, whole, follows_plan=True)


def _take_spec(dataset: Any, split: Any) -> Any:
    if split is None or (isinstance(split, str) and "[" not in split and "+" not in split):
        return dataset
    size = int(dataset.cardinality())
    if size >= 0:
        return _take(dataset, tfds_splits.resolve(split, tfds_splits.AnySplit(size)))
    # A range that does not depend on the size comes out the same for any two large sizes.
    limit = sys.maxsize // 4
    one, other = (
        tfds_splits.resolve(split, tfds_splits.AnySplit(size)) for size in (limit, limit // 2)
    )
    if one != other and not all(
        part.start == same.start and part.stop in (same.stop, limit)
        for part, same in zip(one, other, strict=True)
    ):
        raise ArgumentError(
            f"The split {split!r} depends on the size of the tf.data.Dataset, which is unknown. "
            "Use absolute bounds, or get_read_instruction_for_host(name, num_examples)."
        )
    return _take(dataset, one)


def _take(dataset: Any, parts: Sequence[Part]) -> Any:
    if len({part.split for part in parts}) > 1:
        raise ArgumentError(
            f"A tf.data.Dataset is one split, but {describe(parts)} names several. Concatenate "
            "the datasets, and plan for the result under one name."
        )
    pieces = (dataset.skip(part.start).take(part.size) for part in parts)
    return functools.reduce(lambda left, right: left.concatenate(right), pieces)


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
    if counts.has_first_stages():
        return counts.checked(records, sum(shard.take for shard in ranges))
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
        return counts.checked(records.skip(skip).take(take), count)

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
        return counts.checked(data, stop - start)

    return read
