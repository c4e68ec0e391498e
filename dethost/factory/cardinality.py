"""Lengths as tf.data states them: a count, or its marks for endless and unknown."""

from typing import Any

from dethost.graphs.runtime import as_written
from dethost.util import arguments
from dethost.util.lazy import tf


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
