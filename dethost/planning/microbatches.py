"""A global batch as consecutive microbatches, of each of which a host has the same rows."""

import numpy as np

from dethost.errors import ArgumentError
from dethost.util import arguments
from dethost.util.vectors import Ints


def microbatch_size(batch_size: int, microbatches: int | None, holders: int, among: str) -> int:
    """Returns the rows of one microbatch, which must divide among the hosts or devices."""
    if microbatches is None:
        return batch_size
    if batch_size % holders:
        raise ArgumentError(arguments.indivisible(batch_size, holders, among))
    if batch_size % (microbatches * holders):
        fitting = arguments.either(arguments.divisors_near(batch_size // holders, microbatches))
        where = f" on {holders} {among}" * (holders > 1)
        raise ArgumentError(
            f"global_batch_size={batch_size} cannot be divided into microbatches={microbatches}"
            f"{where}. Use microbatches={fitting}, or make every batch size a multiple of "
            f"{microbatches * holders}."
        )
    return batch_size // microbatches


def in_each_microbatch(rows: Ints, size: int, batch_size: int) -> Ints:
    """Returns the global rows that are these rows of some microbatch.

    >>> in_each_microbatch(np.array([2, 3]), 4, 8)
    array([2, 3, 6, 7])
    """
    return (np.arange(0, batch_size, size)[:, None] + rows).ravel()
