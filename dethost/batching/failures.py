"""A failure in one row of a batch, and the loop that finds such rows."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from dethost.errors import DataError, Error, ExampleError
from dethost.util.vectors import Ints

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class RowError(Exception):
    """Why one row could not be read or processed. Readers return it, and processors raise it.

    It never reaches users. Whoever knows the row's step or index turns it into their error, with
    `named`.

    Attributes:
        row: The row's place among those that were handled together. None if that is unknown, as
            when a TensorFlow graph fails on a whole batch.
        problem: What is wrong, worded to follow the example's name and a colon.
        is_damage: Whether the stored data is to blame, so that `max_bad_records` may mask the row.
        record: Names the damaged record, the same each time. `problem` is then a whole sentence.
    """

    row: int | None
    problem: str
    is_damage: bool = False
    record: str | None = None

    @classmethod
    def damaged(cls, row: int | None, sentence: str) -> "RowError":
        """Returns the failure of a record that `sentence` names and calls damaged."""
        return cls(row, sentence, is_damage=True, record=sentence)

    def __str__(self) -> str:
        return self.problem

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, dataclasses.astuple(self), {"__cause__": self.__cause__}

    def caused_by(self, cause: BaseException | None) -> "RowError":
        self.__cause__ = cause
        return self

    def at(self, row: int | None) -> "RowError":
        """Returns the same failure under another row number."""
        number = None if row is None else int(row)
        return dataclasses.replace(self, row=number).caused_by(self.__cause__)

    def among(self, rows: Ints | range) -> "RowError":
        """Renumbers the failure, for a batch that was these rows of a larger one."""
        return self.at(None if self.row is None else rows[self.row])

    def named(self, place: str) -> Error:
        """Returns the error for users. `place` is like "At step 3, index 17"."""
        kind = DataError if self.is_damage else ExampleError
        error = kind(self.problem if self.record else f"{place}: {self.problem}")
        error.__cause__ = self.__cause__
        return error


def in_row_order(failures: Iterable[RowError]) -> list[RowError]:
    return sorted(failures, key=lambda failure: failure.row or 0)


def isolate_failures(
    attempt: Callable[[Ints], T], count: int
) -> Iterator[tuple[Ints, T] | RowError]:
    """Runs `attempt` on `count` rows, and again on those around each row that fails.

    In the order of the rows, it yields runs of them with their result, and each row's failure. So
    the first failure is that of the first bad row, and a caller may stop there or go on. A failure
    that no row repeats on its own has no row, and is the last thing yielded.

    >>> def invert(rows):
    ...     if 2 in rows:
    ...         raise RowError(list(rows).index(2), "it is zero")
    ...     return 1 / (rows - 2)
    >>> [x.row if isinstance(x, RowError) else x[1].tolist() for x in isolate_failures(invert, 4)]
    [[-0.5, -1.0], 2, [1.0]]
    """
    pending: list[Ints | RowError] = [np.arange(count)]
    while pending:
        rows = pending.pop()
        if isinstance(rows, RowError):
            yield rows
            continue
        if not len(rows):
            continue
        try:
            result = attempt(rows)
        except RowError as error:
            failure = _locate(error, attempt, rows)
        else:
            yield rows, result
            continue
        if failure.row is None:
            yield failure
            return
        # The rest goes in halves, so that many bad rows do not cost a pass over all rows each.
        near, far = np.array_split(rows[rows > failure.row], 2)
        pending += [far, near, failure, rows[rows < failure.row]]


def _locate(error: RowError, attempt: Callable[[Ints], object], rows: Ints) -> RowError:
    """Gives a failure among `rows` its row number, if need be by trying each row alone."""
    if error.row is not None:
        return error.among(rows)
    if len(rows) == 1:
        return error.at(rows[0])
    for row in rows:
        try:
            attempt(np.array([row]))
        except RowError as alone:
            return alone.at(row)
    return error
