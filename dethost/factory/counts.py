"""How many batches a host yields, and whether the other hosts yield as many."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from absl import logging

from dethost.errors import ArgumentError
from dethost.graphs.runtime import as_written
from dethost.planning.shares import batch_count, describe_hosts
from dethost.util import arguments
from dethost.util.lazy import tf

_HINT = "Plan the split with remainder_options='pad'"


@dataclasses.dataclass(frozen=True)
class Supply:
    """What is known of the examples ahead, over all epochs.

    Attributes:
        own: This host's examples before any filter, if known.
        planned: Runs of hosts with the examples that the plan gives each. Empty without a plan.
        follows_plan: Whether the builder is sure to give what the plan says.
        filtered: Whether a filter removes an unknown number of them.
        cardinality: The caller's upper bound.
    """

    own: int | None
    planned: Sequence[tuple[range, int]] = ()
    follows_plan: bool = False
    filtered: bool = False
    cardinality: int | None = None

    @property
    def exact(self) -> int | None:
        return None if self.filtered else self.own

    @property
    def has_peers(self) -> bool:
        return bool(self.planned) and self.planned[-1][0].stop > 1

    @property
    def certain(self) -> list[int]:
        """The example counts that some host is sure to have."""
        if self.exact is None:
            return []
        return [self.exact, *(size for _, size in self.planned if self.follows_plan)]


def as_batch_target(value: Any) -> int | str | None:
    if isinstance(value, str):
        return arguments.choice("pad_up_to_batches", value, ["auto"])
    return arguments.optional_integer("pad_up_to_batches", value)


def as_cardinality(value: Any) -> int | None:
    """Reads an upper bound. tf.data's negative marks for unknown and endless give none."""
    number = arguments.optional_integer("cardinality", value, least=-2)
    return None if number is None or number < 0 else number


def padded_count(supply: Supply, batch_size: int, target: int | str | None) -> int:
    """Returns the batch count to fill up to, which is the same on every host."""
    bound = _upper_bound(supply)
    count = target if isinstance(target, int) else batch_count(bound, batch_size)
    if count * batch_size > arguments.MAX_SIZE:
        raise ArgumentError(
            f"Padding to {count} batches of {batch_size} gives more than 2**62 examples. Lower "
            "pad_up_to_batches or cardinality."
        )
    examples = max(supply.certain, default=0)
    if supply.exact is None and not supply.has_peers:
        examples = supply.cardinality or 0
    needed = batch_count(examples, batch_size)
    if needed > count:
        asked = f"pad_up_to_batches={target}"
        if not isinstance(target, int):
            asked = "The planned share" if supply.has_peers else f"cardinality={bound}"
        raise ArgumentError(
            f"{asked} gives {count} batches of {batch_size}, too few for {examples} examples. "
            f"The smallest count that fits is pad_up_to_batches={needed}."
        )
    return count


def _upper_bound(supply: Supply) -> int:
    largest = max((size for _, size in supply.planned), default=None)
    # Count from the largest share: a host that stops early leaves the others in a collective.
    if supply.has_peers and largest is not None:
        return largest
    unfiltered = supply.own if supply.planned else None
    for bound in (supply.cardinality, supply.exact, unfiltered, largest):
        if bound is not None:
            return bound
    raise ArgumentError(
        "Cannot determine dataset cardinality. Padding needs an upper bound on the number of "
        "examples over all epochs. Pass cardinality=, or give create_dataset a split from "
        "get_read_instruction_for_host."
    )


def check_last_batch(supply: Supply, batch_dims: Sequence[int]) -> None:
    """Refuses `drop_remainder=False` if some host's last batch is no rectangle."""
    for examples in sorted(supply.certain):
        left = rows = examples % math.prod(batch_dims)
        for dim in reversed(batch_dims):
            if rows > dim and rows % dim:
                raise ArgumentError(
                    f"With drop_remainder=False, {examples} examples end in a batch of {left}, "
                    f"which cannot be stacked into batch_dims={list(batch_dims)}. {_HINT}, or "
                    "pass pad_up_to_batches='auto'."
                )
            rows = batch_count(rows, dim)


def warn_of_unequal_counts(supply: Supply, batch_size: int, drop_remainder: bool) -> None:
    counts = [
        (hosts, batch_count(size, batch_size, whole_only=drop_remainder))
        for hosts, size in supply.planned
    ]
    if supply.filtered and supply.has_peers:
        problem = "may yield unequal batch counts, since filter_fn keeps other numbers on each"
    elif len({count for _, count in counts}) > 1:
        listed = ", ".join(f"{count} on {describe_hosts(hosts)}" for hosts, count in counts)
        problem = f"will yield unequal batch counts ({listed})"
    else:
        return
    logging.warning(
        "The hosts %s, and a job that steps them together then hangs. %s, or pass "
        "pad_up_to_batches='auto'.",
        problem,
        _HINT,
    )


def check_countable(sizes: Sequence[tuple[range, int]], epochs: int) -> None:
    """tf.data's count of examples would wrap around, and could end a dataset at once."""
    if epochs * max(1, *(size for _, size in sizes)) > arguments.MAX_SIZE:
        raise ArgumentError(
            f"num_epochs={epochs} gives more than 2**62 examples, which cannot be counted. To "
            "repeat without end, pass num_epochs=None."
        )


def check_endless(sizes: Sequence[tuple[range, int]]) -> None:
    if empty := [describe_hosts(hosts) for hosts, size in sizes if not size]:
        raise ArgumentError(
            f"The share of {' and '.join(empty)} is empty, so it cannot be repeated without end. "
            "Use fewer hosts or a larger split, or set num_epochs."
        )


def has_first_stages() -> bool:
    """Whether to build the stages that a `tf.train.Checkpoint` of version 1 names."""
    return arguments.from_environment("DETHOST_DATASET_STAGES", 2) == 1


def checked(dataset: Any, count: Any) -> Any:
    """Makes the count known to tf.data, and any other count an error, after which it ends."""
    asserted = dataset.apply(tf.data.experimental.assert_cardinality(count))
    # The assertion fails again on every call after the end, so `ignore_errors` would never get
    # past it. A zip passes that error on once, and then ends.
    return asserted if has_first_stages() else tf.data.Dataset.zip(asserted)


def checked_epoch(dataset: Any, count: int) -> Any:
    """As `checked`, for at most `count` elements that other epochs or filler may follow."""
    if has_first_stages():
        return checked(dataset, count)
    # The error comes marked as an end, at which the next zip would end too. A shuffle of one
    # slot drops that mark, and `take` keeps tf.data from fusing it with a `repeat(0)`.
    return checked(dataset, count).shuffle(1, seed=0).take(count)


def numbered(dataset: Any) -> Any:
    """As `enumerate`, but without counting the errors that `ignore_errors` passes over."""
    if has_first_stages():
        return dataset.enumerate()
    return dataset.scan(tf.constant(0, tf.int64), as_written(lambda n, x: (n + 1, (n, x))))


def repeated(count: int, epochs: int | None) -> int:
    """Returns the length of a dataset after `repeat(epochs)`."""
    if count == 0 or epochs == 0:
        return 0
    if epochs is None:
        return int(tf.data.INFINITE_CARDINALITY)
    return count * epochs if count > 0 else count
