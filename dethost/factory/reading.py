"""The first stage of `create_dataset`: a split of a builder as a stream of elements."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.factory import cardinality
from dethost.factory.instruction import Planned, plain_instruction
from dethost.factory.record_stream import check_shards_exist, read_records
from dethost.formats import tfds_splits
from dethost.formats.tfds import Catalog, is_stock
from dethost.graphs.decoders import Decoder, RecordDecoder, TreeDecoder
from dethost.planning.shares import Part, describe
from dethost.util.lazy import tf, tfds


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
    planned: Planned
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
    tfds_splits.resolve(plain_instruction(all_parts), info.splits)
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
        return as_dataset(plain_instruction(parts) if parts else request.split, False)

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
    share = cardinality.checked_epoch(_take(dataset, planned.own_parts), size)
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
