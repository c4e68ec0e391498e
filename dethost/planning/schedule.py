"""The global batch size of every step, and how a batch divides into microbatches."""

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from dethost.errors import ArgumentError
from dethost.util import arguments
from dethost.util.vectors import Ints

T = TypeVar("T")


class StepFunction(Generic[T]):
    """A setting that changes at some steps. It is made of `(step, value)` pairs from step 0 on.

    Attributes:
        steps: Step 0, and each step at which the value changes.
        values: The value from each of those steps on.
    """

    def __init__(self, ascending: Iterable[tuple[int, T]]) -> None:
        self.steps: list[int] = []
        self.values: list[T] = []
        for step, value in ascending:
            if not self.values or value != self.values[-1]:
                self.steps.append(step)
                self.values.append(value)

    def number_at(self, step: int) -> int:
        """Returns the place in `values` of the one that holds at a step."""
        return bisect.bisect(self.steps, step) - 1

    def changes(self, before: int | None = None) -> dict[int, T]:
        """Returns the values by their first step. With `before`, only those that begin earlier."""
        pairs = zip(self.steps, self.values, strict=True)
        return {step: value for step, value in pairs if before is None or step < before}

    @property
    def value(self) -> T | dict[int, T]:
        """The setting as a user would write it."""
        return self.values[0] if len(self.values) == 1 else self.changes()


class Schedule(StepFunction[int]):
    """Batch sizes by step, and the positions in the stream that follow from them.

    >>> schedule = Schedule({0: 4, 10: 8})
    >>> schedule.position(12), schedule.place(57)
    (56, (12, 1))

    Attributes:
        values: The batch sizes in rows, as the user gave them.
        sizes: The same in examples, each of which takes `repeats` rows. Positions count these.
    """

    def __init__(self, global_batch_size: Any, repeats: int = 1) -> None:
        given = global_batch_size
        if not isinstance(given, Mapping):
            given = {0: given}
        changes = sorted(_checked_change(step, size) for step, size in given.items())
        if not changes or changes[0][0] != 0:
            raise ArgumentError(
                f"The schedule global_batch_size={dict(given)} must begin at step 0, as in "
                "{0: 256, 10_000: 512}."
            )
        super().__init__(changes)
        self.sizes = [examples_in("global_batch_size", rows, repeats) for rows in self.values]
        self._positions = [0]
        for (start, stop), size in zip(itertools.pairwise(self.steps), self.sizes, strict=False):
            self._positions.append(self._positions[-1] + (stop - start) * size)

    def size(self, step: int) -> int:
        """Returns the number of examples in a step."""
        return self.sizes[self.number_at(step)]

    def rows(self, step: int) -> int:
        """Returns the number of rows in a step."""
        return self.values[self.number_at(step)]

    def next_change(self, step: int) -> int | None:
        """Returns the first later step at which the size changes, if there is one."""
        return next((change for change in self.steps if change > step), None)

    def position(self, step: int) -> int:
        """Returns the position of the step's first row."""
        run = self.number_at(step)
        return self._positions[run] + (step - self.steps[run]) * self.sizes[run]

    def place(self, position: int) -> tuple[int, int]:
        """Returns the step and row of a position."""
        run = bisect.bisect(self._positions, position) - 1
        steps, row = divmod(position - self._positions[run], self.sizes[run])
        return self.steps[run] + steps, row

    def as_json(self) -> int | dict[str, int]:
        """Returns `value` with strings for its steps, as a state has it."""
        if len(self.values) == 1:
            return self.values[0]
        return {str(step): size for step, size in self.changes().items()}


def examples_in(name: str, rows: int, repeats: int) -> int:
    """Returns the examples in a batch of so many rows. `name` is the argument that gave those."""
    if rows % repeats:
        below = rows - rows % repeats
        fitting = arguments.join_with_or([below, below + repeats] if below else [repeats])
        raise ArgumentError(
            f"{name}={rows} counts rows, so it must be a multiple of {repeats=}. Use {fitting}."
        )
    return rows // repeats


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
