"""The first stage of `create_dataset`: one epoch of a split, as a `tf.data.Dataset`.

There are three kinds of input. A stock TFDS builder's records are read here, in the order that
TFDS reads them. Any other builder is asked for its `as_dataset`. From a `tf.data.Dataset`, the
split's ranges are taken.
"""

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
from dethost.formats.registry import open_tfds
from dethost.formats.shards import ShardRange
from dethost.formats.tfds import Catalog, is_stock
from dethost.graphs.decoders import Decoder, RecordDecoder, TreeDecoder
from dethost.graphs.runtime import guarded, without_autograph
from dethost.planning.shares import Part, describe
from dethost.storage.files import store_for
from dethost.storage.store import is_url, unreadable
from dethost.util.lazy import tf, tfds

if TYPE_CHECKING:
    from dethost.factory.instruction import SplitPlan

# TFDS's defaults for interleaving files. They are part of a seed's order.
_CYCLE_LENGTH = 16
_BLOCK_LENGTH = 16

_CHUNK_BYTES = 8 << 20
# Each of the interleaved files holds a chunk, and only a remote request makes a large one worth it.
_LOCAL_CHUNK_BYTES = 1 << 20
_MIN_RECORD_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Request:
    """What to read, and how. `plan` is what `split` says about the shares of all hosts."""

    split: Any
    plan: "SplitPlan"
    decoders: Any
    as_supervised: bool
    shuffle: bool
    file_seed: int | None


@dataclasses.dataclass(frozen=True)
class Stream:
    """One epoch of a host's elements, which are serialized records or examples.

    Attributes:
        dataset: The elements.
        size: Their number before any filter, or tf.data's mark for endless or unknown.
        decoder: What makes examples of them.
        read_all: Returns the elements of all hosts in stored order. Filler is made from the first.
        follows_plan: Whether each host is sure to get as many elements as its share has.
    """

    dataset: Any
    size: int
    decoder: Decoder
    read_all: Callable[[], Any]
    follows_plan: bool


def read(builder: Any, request: Request) -> Stream:
    """Returns one epoch of anything that `create_dataset` takes as its `dataset_builder`."""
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
    all_parts = request.plan.all_parts or parts
    if request.plan.cuts:
        # Fails on every host alike if the plan was made for a larger dataset than this one.
        tfds_splits.resolve(request.plan.whole_split, info.splits)
    if request.shuffle and info.disable_shuffling:
        raise ArgumentError(
            f"{info.name!r} is an ordered dataset, whose files TFDS does not let be shuffled. "
            "Pass shuffle=False, or use the Loader."
        )
    # The other hosts' shards too, so that all hosts fail together.
    _check_shards_exist(catalog, all_parts)
    return Stream(
        dataset=_read_records(catalog, parts, request.file_seed if request.shuffle else None),
        size=sum(shard.take for shard in catalog.shard_ranges(parts)),
        decoder=RecordDecoder(info, request.decoders, request.as_supervised),
        read_all=lambda: _read_records(catalog, all_parts, None),
        follows_plan=True,
    )


def _check_shards_exist(catalog: Catalog, parts: Sequence[Part]) -> None:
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


def _read_records(catalog: Catalog, parts: Sequence[Part], file_seed: int | None) -> Any:
    ranges = catalog.shard_ranges(parts)
    if not ranges:
        return tf.data.Dataset.from_tensors(b"").take(0)
    if catalog.file_format == "tfrecord" and catalog.url is None:
        read_shard = _tfrecord_reader(ranges)
    else:
        read_shard = _storage_reader(ranges, catalog.file_format)
    records = interleaved(ranges, read_shard, file_seed, catalog.info.disable_shuffling)
    if counts.uses_v1_stages():
        return counts.assert_count(records, sum(shard.take for shard in ranges))
    return records


def interleaved(
    ranges: Sequence[ShardRange], read: Function, file_seed: int | None, is_ordered: bool
) -> Any:
    """Mixes shards as TFDS does. `read(n)` returns the dataset of `ranges[n]`."""
    files = tf.data.Dataset.range(len(ranges))
    if file_seed is not None:
        files = files.shuffle(len(ranges), seed=file_seed)
    # The order is the same either way. Threads pay only where reading has to wait.
    parallelism = {}
    if is_url(ranges[0].path):
        parallelism = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": True}
    return files.interleave(
        without_autograph(read),
        cycle_length=1 if is_ordered else _CYCLE_LENGTH,
        block_length=_BLOCK_LENGTH,
        **parallelism,
    )


def _tfrecord_reader(ranges: Sequence[ShardRange]) -> Function:
    """Returns a function that reads one of the ranges with TensorFlow's ops."""
    paths = tf.constant([shard.path for shard in ranges])
    bounds = []
    for shard in ranges:
        # Reading on to a shard's end finds one that holds more records than it is listed with.
        reaches_end = shard.skip + shard.take == shard.length
        bounds.append((shard.skip, -1 if reaches_end else shard.take, shard.take))
    table = tf.constant(bounds, tf.int64)

    def read_shard(number: Any) -> Any:
        # Not `tf.unstack`: tf.data's optimizer crashes on a count that is an op's second output.
        skip = table[number, 0]
        take = table[number, 1]
        count = table[number, 2]
        records = tf.data.TFRecordDataset(paths[number], buffer_size=_CHUNK_BYTES)
        return counts.assert_count(records.skip(skip).take(take), count)

    return read_shard


def _storage_reader(ranges: Sequence[ShardRange], file_format: str) -> Function:
    """Returns a function that reads one of the ranges through dethost's readers, in chunks."""
    dataset = open_tfds(ranges, file_format)
    total_bytes = sum(shard.size for shard in dataset.listed)
    record_bytes = total_bytes / sum(shard.length for shard in dataset.listed)
    chunk_bytes = _CHUNK_BYTES if dataset.files.store.is_remote else _LOCAL_CHUNK_BYTES
    chunk_size = max(1, int(chunk_bytes / max(record_bytes, _MIN_RECORD_BYTES)))
    starts = tf.constant(np.cumsum([0, *(shard.take for shard in ranges)]), tf.int64)

    def fetch(start: int, stop: int) -> np.ndarray:
        raw = dataset.read_records(np.arange(start, min(start + chunk_size, stop)))
        if raw.failures:
            raise DataError(raw.failures[0].problem)
        return raw.data

    callback = guarded(fetch)

    def read_shard(number: Any) -> Any:
        start = starts[number]
        stop = starts[number + 1]

        def read_chunk(chunk_start: Any) -> Any:
            data = tf.numpy_function(callback, [chunk_start, stop], tf.string, stateful=False)
            return tf.ensure_shape(data, [None])

        chunks = tf.data.Dataset.range(start, stop, chunk_size).map(without_autograph(read_chunk))
        return counts.assert_count(chunks.unbatch(), stop - start)

    return read_shard


def _read_custom(builder: Any, request: Request) -> Stream:
    plan = request.plan
    # A builder that is written for clu does not take this argument.
    optional = {"as_supervised": True} if request.as_supervised else {}

    def as_dataset(split: Any, shuffle: bool) -> Any:
        return builder.as_dataset(
            split=split,
            shuffle_files=shuffle,
            read_config=tfds.ReadConfig(shuffle_seed=request.file_seed),
            decoders=request.decoders,
            **optional,
        )

    def read_all() -> Any:
        return as_dataset(plan.whole_split if plan.all_parts else request.split, False)

    try:
        dataset = as_dataset(request.split, request.shuffle)
    except ValueError:
        # TFDS refuses an empty range, also behind a builder that wraps it.
        is_empty = plan.host_parts and not any(part.size for part in plan.host_parts)
        if not is_empty:
            raise
        dataset = read_all().take(0)
    decoder = TreeDecoder(dataset.element_spec)
    return Stream(dataset, int(dataset.cardinality()), decoder, read_all, follows_plan=False)


def _read_dataset(dataset: Any, request: Request) -> Stream:
    if request.decoders is not None or request.as_supervised:
        raise ArgumentError(
            "decoders and as_supervised need a builder, and a tf.data.Dataset is decoded "
            "already. Leave them out, and reshape the examples in preprocess_fn."
        )
    decoder = TreeDecoder(dataset.element_spec)
    plan = request.plan
    if not plan.cuts:
        share = _take_split(dataset, request.split)
        return Stream(share, int(share.cardinality()), decoder, lambda: share, follows_plan=False)
    size = sum(part.size for part in plan.host_parts)
    share = counts.assert_epoch_count(_take_parts(dataset, plan.host_parts), size)
    read_all = functools.partial(_take_parts, dataset, plan.all_parts)
    return Stream(share, size, decoder, read_all, follows_plan=True)


def _take_split(dataset: Any, split: Any) -> Any:
    """Takes the ranges of a split that did not come from the planner."""
    is_bare_name = isinstance(split, str) and "[" not in split and "+" not in split
    if split is None or is_bare_name:
        return dataset
    size = int(dataset.cardinality())
    if size >= 0:
        return _take_parts(dataset, tfds_splits.resolve(split, tfds_splits.AnySplit(size)))
    # A range that does not depend on the size is the same for any two large sizes, or has no end.
    huge = sys.maxsize // 4
    parts = tfds_splits.resolve(split, tfds_splits.AnySplit(huge))
    parts_of_half = tfds_splits.resolve(split, tfds_splits.AnySplit(huge // 2))
    for part, other in zip(parts, parts_of_half, strict=True):
        if part.start != other.start or part.stop not in (other.stop, huge):
            raise ArgumentError(
                f"The split {split!r} depends on the size of the tf.data.Dataset, which is "
                "unknown. Use absolute bounds, or get_read_instruction_for_host(name, "
                "num_examples)."
            )
    return _take_parts(dataset, parts)


def _take_parts(dataset: Any, parts: Sequence[Part]) -> Any:
    if len({part.split for part in parts}) > 1:
        raise ArgumentError(
            f"A tf.data.Dataset is one split, but {describe(parts)} names several. Concatenate "
            "the datasets, and plan for the result under one name."
        )
    pieces = (dataset.skip(part.start).take(part.size) for part in parts)
    return functools.reduce(lambda left, right: left.concatenate(right), pieces)
