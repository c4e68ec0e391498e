"""How many batches a host yields, whether the other hosts yield as many, and telling tf.data.

Each host works the counts out from the plan alone, so that all agree without communicating.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from absl import logging

from dethost.errors import ArgumentError
from dethost.graphs.runtime import without_autograph
from dethost.planning.shares import batch_count, describe_hosts
from dethost.util import arguments
from dethost.util.lazy import tf

# Runs of hosts, with the number of examples that each host of the run has.
ShareSizes: TypeAlias = Sequence[tuple[range, int]]

_PAD_HINT = "Plan the split with remainder_options='pad', or pass pad_up_to_batches='auto'."


@dataclasses.dataclass(frozen=True)
class Supply:
    """What is known of the number of examples, over all epochs.

    Attributes:
        unfiltered: This host's examples before any filter, if known.
        planned: The examples that the plan gives each host. Empty without a plan.
        follows_plan: Whether the builder is sure to give what the plan says.
        filtered: Whether a filter removes an unknown number of them.
        cardinality: The caller's upper bound.
    """

    unfiltered: int | None
    planned: ShareSizes = ()
    follows_plan: bool = False
    filtered: bool = False
    cardinality: int | None = None

    @property
    def exact(self) -> int | None:
        """This host's examples, if they can be counted without reading them."""
        return None if self.filtered else self.unfiltered

    @property
    def has_peers(self) -> bool:
        """Whether the plan has several hosts."""
        return any(hosts.stop > 1 for hosts, _ in self.planned)

    @property
    def certain(self) -> list[int]:
        """The example counts that some host is sure to have."""
        if self.exact is None:
            return []
        if not self.follows_plan:
            return [self.exact]
        return [self.exact, *(size for _, size in self.planned)]


def as_batch_target(value: Any) -> int | str | None:
    """Reads `pad_up_to_batches`."""
    if isinstance(value, str):
        return arguments.choice("pad_up_to_batches", value, ["auto"])
    return arguments.optional_integer("pad_up_to_batches", value)


def as_cardinality(value: Any) -> int | None:
    """Reads a count. tf.data's negative marks for unknown and endless become None."""
    number = arguments.optional_integer("cardinality", value, least=-2)
    return None if number is None or number < 0 else number


def cardinality_after_repeat(count: int, epochs: int | None) -> int:
    """Returns what tf.data's cardinality `count` becomes through `repeat(epochs)`."""
    if count == 0 or epochs == 0:
        return 0
    if epochs is None:
        return int(tf.data.INFINITE_CARDINALITY)
    return count * epochs if count > 0 else count


def padded_count(supply: Supply, batch_size: int, target: int | str | None) -> int:
    """Returns the batch count to fill up to, which is the same on every host."""
    bound = _upper_bound(supply)
    count = target if isinstance(target, int) else batch_count(bound, batch_size)
    if count * batch_size > arguments.MAX_SIZE:
        raise ArgumentError(
            f"Padding to {count} batches of {batch_size} gives more than 2**62 examples. Lower "
            "pad_up_to_batches or cardinality."
        )
    if supply.exact is None and not supply.has_peers:
        examples = supply.cardinality or 0
    else:
        examples = max(supply.certain, default=0)
    needed = batch_count(examples, batch_size)
    if needed <= count:
        return count
    if isinstance(target, int):
        origin = f"pad_up_to_batches={target}"
    elif supply.has_peers:
        origin = "The planned share"
    else:
        origin = f"cardinality={bound}"
    raise ArgumentError(
        f"{origin} gives {count} batches of {batch_size}, too few for {examples} examples. "
        f"The smallest count that fits is pad_up_to_batches={needed}."
    )


def _upper_bound(supply: Supply) -> int:
    largest_share = max((size for _, size in supply.planned), default=None)
    # Count from the largest share: a host that stops early leaves the others in a collective.
    if supply.has_peers and largest_share is not None:
        return largest_share
    unfiltered = supply.unfiltered if supply.planned else None
    for bound in (supply.cardinality, supply.exact, unfiltered, largest_share):
        if bound is not None:
            return bound
    raise ArgumentError(
        "Cannot determine dataset cardinality. Padding needs an upper bound on the number of "
        "examples over all epochs. Pass cardinality=, or give create_dataset a split from "
        "get_read_instruction_for_host."
    )


def unpadded_count(supply: Supply, batch_dims: Sequence[int], drop_remainder: bool) -> int | None:
    """Returns this host's batch count without filler, if known. It warns if others' may differ."""
    batch_size = math.prod(batch_dims)
    _warn_of_unequal_counts(supply, batch_size, drop_remainder)
    if not drop_remainder:
        for examples in sorted(supply.certain):
            _check_last_batch(examples, batch_dims)
    if supply.exact is None:
        return None
    return batch_count(supply.exact, batch_size, whole_only=drop_remainder)


def _warn_of_unequal_counts(supply: Supply, batch_size: int, drop_remainder: bool) -> None:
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
        "The hosts %s, and a job that steps them together then hangs. %s", problem, _PAD_HINT
    )


def _check_last_batch(examples: int, batch_dims: Sequence[int]) -> None:
    """Refuses a partial last batch that would be no rectangle."""
    left_over = examples % math.prod(batch_dims)
    rows = left_over
    for dim in reversed(batch_dims):
        if rows > dim and rows % dim:
            raise ArgumentError(
                f"With drop_remainder=False, {examples} examples end in a batch of {left_over}, "
                f"which cannot be stacked into batch_dims={list(batch_dims)}. {_PAD_HINT}"
            )
        rows = batch_count(rows, dim)


def check_countable(sizes: ShareSizes, epochs: int) -> None:
    """Refuses so many epochs that tf.data's count would wrap around, and could end at once."""
    largest_share = max(size for _, size in sizes)
    if epochs * max(1, largest_share) > arguments.MAX_SIZE:
        raise ArgumentError(
            f"num_epochs={epochs} gives more than 2**62 examples, which cannot be counted. To "
            "repeat without end, pass num_epochs=None."
        )


def check_endless(sizes: ShareSizes) -> None:
    """Refuses to repeat without end if any host has nothing to repeat."""
    empty = [describe_hosts(hosts) for hosts, size in sizes if not size]
    if empty:
        raise ArgumentError(
            f"The share of {' and '.join(empty)} is empty, so it cannot be repeated without end. "
            "Use fewer hosts or a larger split, or set num_epochs."
        )


def uses_v1_stages() -> bool:
    """Whether to build the stages that a `tf.train.Checkpoint` of version 1 names."""
    return arguments.from_environment("DETHOST_DATASET_STAGES", 2) == 1


def assert_count(dataset: Any, count: Any) -> Any:
    """Makes the count known to tf.data. Any other count is an error, and then the dataset ends."""
    asserted = dataset.apply(tf.data.experimental.assert_cardinality(count))
    if uses_v1_stages():
        return asserted
    # The assertion fails again on every call after the end, so `ignore_errors` would never get
    # past it. A zip passes that error on once, and then ends.
    return tf.data.Dataset.zip(asserted)


def assert_epoch_count(dataset: Any, count: int) -> Any:
    """As `assert_count`, for at most `count` elements that other epochs or filler may follow."""
    asserted = assert_count(dataset, count)
    if uses_v1_stages():
        return asserted
    # The error comes marked as an end, at which the next zip would end too. A shuffle of one
    # slot drops that mark, and `take` keeps tf.data from fusing it with a `repeat(0)`.
    return asserted.shuffle(1, seed=0).take(count)


def enumerate_elements(dataset: Any) -> Any:
    """As `enumerate`, but without counting the errors that `ignore_errors` passes over."""
    if uses_v1_stages():
        return dataset.enumerate()

    def attach_number(number: Any, element: Any) -> Any:
        return number + 1, (number, element)

    return dataset.scan(tf.constant(0, tf.int64), without_autograph(attach_number))
