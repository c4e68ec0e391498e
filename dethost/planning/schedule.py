"""The global batch size of every step, and how a batch divides into microbatches."""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np

from dethost.errors import ArgumentError
from dethost.util import arguments
from dethost.util.vectors import Ints


class Schedule:
    """Batch sizes by step, and the positions in the stream that follow from them.

    >>> schedule = Schedule({0: 4, 10: 8})
    >>> schedule.position(12), schedule.place(57)
    (56, (12, 1))

    Attributes:
        steps: Step 0, and each step at which the size changes.
        sizes: The size from each of those steps on.
    """

    def __init__(self, global_batch_size: Any) -> None:
        given = global_batch_size
        if not isinstance(given, Mapping):
            given = {0: given}
        changes = sorted(_checked_change(step, size) for step, size in given.items())
        if not changes or changes[0][0] != 0:
            raise ArgumentError(
                f"The schedule global_batch_size={dict(given)} must begin at step 0, as in "
                "{0: 256, 10_000: 512}."
            )
        self.steps = [0]
        self.sizes = [changes[0][1]]
        self._positions = [0]
        for step, size in changes:
            if size != self.sizes[-1]:
                self._positions.append(self.position(step))
                self.steps.append(step)
                self.sizes.append(size)

    def size(self, step: int) -> int:
        """Returns the batch size of a step."""
        return self.sizes[bisect.bisect(self.steps, step) - 1]

    def sizes_from(self, step: int) -> list[int]:
        """Returns the size of this step, and those that follow it."""
        return self.sizes[bisect.bisect(self.steps, step) - 1 :]

    def next_change(self, step: int) -> int | None:
        """Returns the first later step at which the size changes, if there is one."""
        return next((change for change in self.steps if change > step), None)

    def position(self, step: int) -> int:
        """Returns the position of the step's first row."""
        run = bisect.bisect(self.steps, step) - 1
        return self._positions[run] + (step - self.steps[run]) * self.sizes[run]

    def place(self, position: int) -> tuple[int, int]:
        """Returns the step and row of a position."""
        run = bisect.bisect(self._positions, position) - 1
        steps, row = divmod(position - self._positions[run], self.sizes[run])
        return self.steps[run] + steps, row

    def changes(self, before: int | None = None) -> dict[int, int]:
        """Returns the sizes by their first step. With `before`, only those that begin earlier."""
        pairs = zip(self.steps, self.sizes, strict=True)
        return {step: size for step, size in pairs if before is None or step < before}

    @property
    def value(self) -> int | dict[int, int]:
        """The schedule as a user would write it."""
        return self.sizes[0] if len(self.sizes) == 1 else self.changes()

    def as_json(self) -> int | dict[str, int]:
        """Returns `value` with strings for its steps, as a state has it."""
        if len(self.sizes) == 1:
            return self.sizes[0]
        return {str(step): size for step, size in self.changes().items()}


def _checked_change(step: Any, size: Any) -> tuple[int, int]:
    return (
        arguments.integer("a step of global_batch_size", step_number(step)),
        arguments.integer("global_batch_size", size, least=1, most=arguments.MAX_BATCH_SIZE),
    )


def step_number(step: Any) -> Any:
    """Reads a step from a JSON or TOML file, where keys are strings."""
    if isinstance(step, str) and step.isdecimal() and len(step) < 40:
        return int(step)
    return step


def microbatch_size(batch_size: int, microbatches: int | None, holders: int, among: str) -> int:
    """Returns the rows of one microbatch, which must divide among so many holders.

    `among` is the word for them in an error: "hosts" or "devices".
    """
    if microbatches is None:
        return batch_size
    if batch_size % holders:
        raise ArgumentError(arguments.indivisible_message(batch_size, holders, among))
    if batch_size % (microbatches * holders):
        fitting = arguments.join_with_or(
            arguments.divisors_near(batch_size // holders, microbatches)
        )
        where = f" on {holders} {among}" if holders > 1 else ""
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
