"""TFDS split specs, resolved to ranges of examples and of shards."""

import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats.shards import ShardRange
from dethost.planning.shares import Part, describe, overlaps
from dethost.util import arguments
from dethost.util.lazy import require, tfds


class AnySplit(dict[str, Any]):
    """Stands for a dataset's splits where only a size is known: every name has that size."""

    def __init__(self, size: int) -> None:
        self._info = types.SimpleNamespace(num_examples=size, shard_lengths=[size])
        super().__init__(train=self._info)

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> Any:
        return self._info


def _parse(spec: Any) -> Any:
    """Returns TFDS's instruction for a spec. Spaces in a string do not matter."""
    if isinstance(spec, str):
        require("tensorflow_datasets", f"The split {spec!r}")
        try:
            return tfds.core.ReadInstruction.from_spec("".join(spec.split()))
        except (ValueError, NotImplementedError) as error:
            raise ArgumentError(
                f"The split {spec!r} is not a spec that TFDS takes. Write it like 'train', "
                "'train[:80%]+test', 'train[100:-100]', 'train[2shard]' or 'all'."
            ) from error
    if not hasattr(spec, "to_absolute"):
        raise ArgumentTypeError(
            f"split must be a string or a TFDS read instruction, not {spec!r:.80}."
        )
    return spec


def resolve(spec: Any, splits: Mapping[str, Any]) -> tuple[Part, ...]:
    """Returns the ranges that a spec names, in its order, empty ones included."""
    instruction = _parse(spec)
    # `builder_from_directories` lists its splits in the order of a set, which "all" would follow.
    if any(hasattr(info, "split_infos") for info in splits.values()):
        splits = dict(sorted(splits.items()))
    try:
        ranges = instruction.to_absolute(splits)
    except (ValueError, KeyError, AssertionError) as error:
        sizes = ", ".join(f"{name} ({info.num_examples})" for name, info in splits.items())
        reason = str(error).split(". ")[0].strip(".")
        raise ArgumentError(
            f"The split {spec!r} does not fit this dataset: {reason}. Its splits and their sizes "
            f"are: {sizes or 'none, so prepare it first'}."
        ) from error
    parts = []
    for span in ranges:
        # `to=0` is an empty range. Only None means the end.
        stop = splits[span.splitname].num_examples if span.to is None else span.to
        part = Part(str(span.splitname), int(span.from_ or 0), int(stop))
        if part.size < 0:
            raise ArgumentError(f"The split {spec!r} starts after it ends, at {part}. Swap them.")
        parts.append(part)
    arguments.integer("the split's size", sum(part.size for part in parts), most=arguments.MAX_SIZE)
    return tuple(parts)


def instruction_for(part: Part) -> Any:
    """Returns the TFDS instruction that reads just this range."""
    return tfds.core.ReadInstruction(part.split, from_=part.start, to=part.stop, unit="abs")


def shard_ranges(parts: Sequence[Part], splits: Any) -> list[ShardRange]:
    """Returns where the examples of these ranges lie, in order."""
    return [
        ShardRange(os.fspath(file.filename), file.examples_in_shard, file.skip, file.take)
        for part in parts
        if part.size
        for file in splits[instruction_for(part)].file_instructions
    ]


def warn_of_overlap(spec: Any, parts: Sequence[Part]) -> None:
    """Warns if a spec, which resolves to `parts`, names some examples twice."""
    repeated = overlaps(parts)
    if repeated:
        logging.warning(
            "The parts of the split %r overlap in %s, so those examples are read more than "
            "once. Choose ranges that do not overlap.",
            spec,
            describe(repeated),
        )
