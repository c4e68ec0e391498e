"""A batch as a pure function of step and rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.padding import Padding
from dethost.batching.raw import size_of
from dethost.batching.user_functions import (
    BatchFunction,
    Function,
    Preprocess,
    PythonBatchFunction,
    is_numpy_fn,
)
from dethost.errors import DataError, Error, ExampleError
from dethost.graphs.batch_function import TracedBatchFunction
from dethost.graphs.tracing import ProcessOptions
from dethost.loader.collate import (
    ROWS_UNSEEN,
    Damage,
    Finisher,
    Reading,
    RowMaker,
    Rows,
    readings_of,
)
from dethost.loader.options import LoaderOptions
from dethost.loader.reading import Intake
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import FILLER, Draws, Order
from dethost.sources.reader import Reader
from dethost.util.pickling import Snapshot
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

_DEFAULT_BYTES = 64 << 20


class Task(NamedTuple):
    """Some rows of `count` consecutive steps that have one batch size.

    Attributes:
        batch_dims: The leading axes of each leaf, if not just the rows.
        most_bytes: The task ends early to stay within this. It always makes one batch.
    """

    step: int
    count: int  # type: ignore[assignment]
    rows: Ints
    batch_dims: tuple[int, ...] = ()
    most_bytes: float = _DEFAULT_BYTES


class Input(NamedTuple):
    """What stands in a task's rows, and whatever of it has been read."""

    draws: Draws
    readings: list[Reading]


class Batch(NamedTuple):
    """A step's NumPy arrays, and the damaged records in whose place they have filler."""

    step: int
    tree: Tree
    damage: list[Damage]


@dataclasses.dataclass
class Outcome:
    """A task's first batches, and the error of the step after them if it has one.

    Attributes:
        nbytes: About how much memory the task has needed.
    """

    batches: list[Batch] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    nbytes: int = 0


class Engine:
    """Makes the same batches of a task in any thread or process, whatever was made before.

    Attributes:
        runs_python: Whether a user's Python code runs for each row or batch.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        order: Order,
        preprocess_fn: Function | None,
        batch_fn: Function | None,
        padding: Padding,
        options: LoaderOptions,
        index_key: str | None = None,
        exclusion: Exclusion | None = None,
    ) -> None:
        self.index_key, self.exclusion = index_key, exclusion
        self.readers, self.order, self.padding, self.options = readers, order, padding, options
        self.preprocess_fn, self.batch_fn = preprocess_fn, batch_fn
        # A graph keeps the values that it was traced with, and workers trace the function later.
        self._as_traced: Snapshot | None = None
        if options.num_workers and preprocess_fn is not None and not is_numpy_fn(preprocess_fn):
            with contextlib.suppress(Exception):  # The pool says what cannot be pickled.
                self._as_traced = Snapshot(preprocess_fn)
        tolerant = options.max_bad_records > 0
        self._has_filler = order.allows_filler or tolerant or exclusion is not None
        self.mask_key = padding.mask_key if self._has_filler else None
        preprocess = None
        if preprocess_fn is not None:
            preprocess = Preprocess(preprocess_fn, seeded=order.seed is not None)
        settings = ProcessOptions("preprocess_fn", preprocess, padding, options.allow_stateful)
        self.row_maker = RowMaker(readers, order, settings, exclusion, tolerant=tolerant)
        self.specimens = self.row_maker.specimens
        self._batch_function = _batch_function(batch_fn, options)
        self.has_examples = len(readers[0]) > 0
        self.runs_python = any(map(is_numpy_fn, (preprocess_fn, batch_fn))) or any(
            reader.runs_python for reader in readers
        )

    def __reduce__(self) -> tuple[Any, ...]:
        functions = self._as_traced or self.preprocess_fn, self.batch_fn
        others = self.padding, self.options, self.index_key, self.exclusion
        return Engine, (self.readers, self.order, *functions, *others)

    @functools.cached_property
    def finisher(self) -> Finisher:
        first_row = self.specimens.first_row if self.specimens.has_any else None
        keys = self.mask_key, self.index_key
        return Finisher(self.specimens.layout, *keys, self._batch_function, first_row)

    def check_settings(self) -> None:
        """Raises now whatever would fail every batch. An example's own failure waits its step."""
        if self.has_examples:
            with contextlib.suppress(ExampleError, DataError):
                blank = self.finisher.blank_batch(1)
                if self._batch_function is not None:
                    self._batch_function.check(blank, self.order.schedule.sizes[0])
                if self.exclusion is not None:
                    _ = self.specimens.filler
            self.specimens.check_seams()

    def warn_of_filler(self) -> None:
        if self._has_filler and self.has_examples and any(x.pad_values for x in self.readers):
            with contextlib.suppress(ExampleError, DataError):
                self.specimens.warn_of_lost_blanks()

    def check_shape(self, rows: int, batch_dims: tuple[int, ...]) -> None:
        """Raises now whatever would fail every batch of this shape."""
        if isinstance(self._batch_function, TracedBatchFunction) and self.has_examples:
            with contextlib.suppress(ExampleError, DataError):
                self._batch_function.outline(self.finisher.blank_batch(rows, batch_dims))

    @functools.cached_property
    def _intake(self) -> Intake:
        return Intake(self.readers, is_plain=self.preprocess_fn is None)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._intake.kept_open()

    def batch(self, step: int, rows: Ints) -> Batch:
        outcome = self.make(Task(step, 1, rows))
        if outcome.error is not None:
            raise outcome.error
        return outcome.batches[0]

    def make(self, task: Task, given: Input | None = None) -> Outcome:
        """Finishes as many of the steps as can be, so that an error comes at its own step."""
        outcome = Outcome()
        try:
            self._add_batches(outcome, task, given or self._read(task))
        except CancelledError:
            raise
        except Exception as error:
            outcome.error = error
        return outcome

    def without_excluded(self, draws: Draws) -> Draws:
        return draws if self.exclusion is None else self.exclusion.applied(draws)

    def _read(self, task: Task) -> Input:
        draws = self.without_excluded(self.order.draws(task.step, task.count, task.rows))
        return Input(draws, self._intake.read(draws, task.most_bytes))

    def _add_batches(self, outcome: Outcome, task: Task, given: Input) -> None:
        width = len(task.rows)
        read = size_of([reading.stored.arrays for reading in given.readings if reading.stored])
        made = 0
        is_sized = self.row_maker.is_sized(given.readings)
        stride = task.count if is_sized else max(1, ROWS_UNSEEN // width)
        for first in range(0, task.count, stride):
            stop, before = min(first + stride, task.count), made
            rows, failure = self._sound_rows(given, first * width, stop * width)
            read, made = max(read, rows.read_bytes), made + size_of(rows.leaves)
            read -= _passed_on(given.readings, rows.leaves)
            for batch in self._finished(task, rows, given.draws, first):
                made += 0 if self.batch_fn is None else size_of(batch.tree)
                outcome.nbytes = read + made
                outcome.batches.append(batch)
                # Rows that are made already are handed out, unless batch_fn would add to them.
                if self.batch_fn is not None and made > task.most_bytes:
                    return
            if failure is not None:
                raise self._named(failure, task, given.draws, first) from failure.__cause__
            # The next rows are taken to be as large as these.
            if made + (made - before) > task.most_bytes:
                return

    def _sound_rows(self, given: Input, start: int, stop: int) -> tuple[Rows, RowError | None]:
        """Returns the rows up to the first that fails, and its error."""
        draws, readings = given
        failure = None
        while stop > start:
            try:
                return self.row_maker.make(draws, readings, start, stop), failure
            except RowError as error:
                failure, stop = error, error.row
                # A numpy_fn may have changed what was read.
                readings = readings_of(draws, len(self.readers))
        return Rows(start, start), failure

    def _finished(self, task: Task, rows: Rows, draws: Draws, first: int) -> Iterator[Batch]:
        width = len(task.rows)
        damage: dict[int, list[Damage]] = {}
        for row, record in sorted(rows.damage.items()):
            damage.setdefault(task.step + row // width, []).append(record)
        indices = np.where(rows.mask, draws.indices[first * width :][: len(rows.mask)], FILLER)
        for number in range(len(rows.mask) // width):
            stop_if_cancelled()
            step, own = task.step + first + number, slice(number * width, (number + 1) * width)
            leaves = [leaf[own] for leaf in rows.leaves]
            tree = self.finisher.finished(leaves, indices[own], task.batch_dims, step)
            yield Batch(step, tree, damage.get(step, []))

    def _named(self, failure: RowError, task: Task, draws: Draws, first: int) -> Error:
        if failure.row < 0:
            return failure.named(f"At or soon after step {task.step + first}")
        example = self.readers[draws.sources[failure.row]].describe(draws.indices[failure.row])
        return failure.named(f"At step {task.step + failure.row // len(task.rows)}, {example}")


def _passed_on(readings: Sequence[Reading], leaves: Sequence[np.ndarray]) -> int:
    """Returns the bytes of the leaves that are what was read, and so take no more memory."""
    stored = readings[0].stored if len(readings) == 1 else None
    arrays = [array for array in stored.arrays if array.dtype != object] if stored else []
    return sum(x.nbytes for x in leaves if any(np.may_share_memory(x, y) for y in arrays))


def _batch_function(function: Function | None, options: LoaderOptions) -> BatchFunction | None:
    if function is None:
        return None
    if is_numpy_fn(function):
        return PythonBatchFunction(function)
    return TracedBatchFunction(function, options.allow_stateful)
