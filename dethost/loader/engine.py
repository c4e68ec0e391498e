"""The engine: NumPy batches as a pure function of steps and rows."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.failures import RowError, in_row_order
from dethost.batching.padding import Padding
from dethost.batching.raw import RawArrays, size_of
from dethost.batching.user_functions import (
    BatchFunction,
    Function,
    Preprocess,
    PythonBatchFunction,
    is_numpy_fn,
)
from dethost.errors import ArgumentError, DataError, Error, ExampleError
from dethost.graphs.batch_function import TracedBatchFunction
from dethost.graphs.tracing import ProcessOptions
from dethost.loader.collate import UNSIZED_ROWS, Collator, Finisher, Rows
from dethost.loader.options import LoaderOptions
from dethost.loader.reading import Reading, TaskReader
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import FILLER, Draws, Order, Shape
from dethost.sources.mixture import Member
from dethost.sources.reader import walk
from dethost.util.pickling import Snapshot
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

_DEFAULT_TASK_BYTES = 64 << 20


class Task(NamedTuple):
    """Some rows of `count` consecutive steps, which end by the order's `next_size_change`.

    Attributes:
        rows: By batch size, the rows to make of such a step.
        batch_dims: The leading axes of each leaf, if not just the rows.
        max_bytes: The task ends early to stay within this. It always makes one batch.
    """

    step: int
    count: int  # type: ignore[assignment]
    rows: Mapping[int, Ints]
    batch_dims: tuple[int, ...] = ()
    max_bytes: float = _DEFAULT_TASK_BYTES


class Input(NamedTuple):
    """What stands in a task's rows, and whatever of it has been read."""

    draws: Draws
    readings: list[Reading]


class Batch(NamedTuple):
    """A step's NumPy arrays, and the damaged records in whose place they have filler."""

    step: int
    shape: Shape
    tree: Tree
    damage: list[RowError]


class _Steps(NamedTuple):
    """The shape of each of a task's steps, and where its rows begin. `starts` has the end too."""

    shapes: list[Shape]
    starts: list[int]

    def number_of(self, row: int) -> int:
        return bisect.bisect(self.starts, row) - 1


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

    It asks the order for the task's draws. The `TaskReader` reads them, the `Collator` processes
    and pads them, and the `Finisher` makes each step's batch.

    Attributes:
        members: The sources, as the order numbers them.
        mask_key: None if batches get no mask.
        runs_python: Whether a user's Python code runs for each row or batch.
    """

    def __init__(
        self,
        members: Sequence[Member],
        order: Order,
        preprocess_fn: Function | None,
        batch_fn: Function | None,
        padding: Padding,
        options: LoaderOptions,
        index_key: str | None = None,
        exclusion: Exclusion | None = None,
        host_keys: Sequence[str] = (),
    ) -> None:
        self.members = members
        self.readers = [member.reader for member in members]
        self.order = order
        self.preprocess_fn = preprocess_fn
        self.batch_fn = batch_fn
        self.padding = padding
        self.options = options
        self.index_key = index_key
        self.exclusion = exclusion
        self.host_keys = host_keys
        # A graph keeps the values that it was traced with, and workers trace the function later.
        self._as_traced: Snapshot | None = None
        if options.num_workers and preprocess_fn is not None and not is_numpy_fn(preprocess_fn):
            with contextlib.suppress(Exception):  # The pool says what cannot be pickled.
                self._as_traced = Snapshot(preprocess_fn)
        masks_damage = options.max_bad_records > 0
        self._has_filler = order.allows_filler or masks_damage or exclusion is not None
        self.mask_key = padding.mask_key if self._has_filler else None
        preprocess = None
        if preprocess_fn is not None:
            preprocess = Preprocess(preprocess_fn, seeded=order.seed is not None)
        processing = ProcessOptions("preprocess_fn", preprocess, padding, options.allow_stateful)
        self.collator = Collator(
            members, order, processing, exclusion, masks_damage=masks_damage, host_keys=host_keys
        )
        self.template = self.collator.template
        self._batch_function = _as_batch_function(batch_fn, options, host_keys)
        self.has_examples = any(map(len, self.readers))
        has_numpy_fn = is_numpy_fn(preprocess_fn) or is_numpy_fn(batch_fn)
        self.runs_python = has_numpy_fn or any(x.facts.runs_python for x in self.readers)

    def __reduce__(self) -> tuple[Any, ...]:
        functions = self._as_traced or self.preprocess_fn, self.batch_fn
        others = self.padding, self.options, self.index_key, self.exclusion, self.host_keys
        return Engine, (self.members, self.order, *functions, *others)

    @functools.cached_property
    def finishers(self) -> list[Finisher]:
        """One for each bucket."""
        return [
            Finisher(self.template, bucket, self.mask_key, self.index_key, self._batch_function)
            for bucket in range(len(self.template.layouts))
        ]

    @functools.cached_property
    def task_reader(self) -> TaskReader:
        is_labelled = self.members[0].source_key is not None
        differ = self.preprocess_fn is not None or is_labelled or self.order.has_buckets
        return TaskReader(self.readers, processes_alike=not differ)

    def check_settings(self) -> None:
        """Raises now whatever would fail every batch. An example's own failure waits its step."""
        if not self.has_examples:
            return
        with contextlib.suppress(ExampleError, DataError):
            self.template.check_host_keys()
            first_sizes = dict(reversed(self.order.shapes()))
            for bucket, finisher in enumerate(self.finishers):
                blank = finisher.blank_batch(1)
                if self._batch_function is not None:
                    self._batch_function.check(blank, first_sizes[bucket])
                if self.exclusion is not None:
                    self.template.filler(bucket)
        self.template.check_boundaries()

    def check_shape(self, bucket: int, rows: int, batch_dims: tuple[int, ...]) -> None:
        """Raises now whatever would fail every batch of this shape."""
        if isinstance(self._batch_function, TracedBatchFunction) and self.has_examples:
            with contextlib.suppress(ExampleError, DataError):
                self._batch_function.outline(self.finishers[bucket].blank_batch(rows, batch_dims))

    def warn_of_filler(self) -> None:
        if self._has_filler and self.has_examples:
            with contextlib.suppress(ExampleError, DataError):
                self.template.warn_of_lost_pad_values()

    def exact_digests(self) -> dict[str, list[str | None]]:
        """Returns, by the name of each source, the `exact_digest` of its innermost readers."""
        return {
            name: [part.exact_digest for part in walk(reader) if not part.parts]
            for name, reader in zip(self.order.names, self.readers, strict=True)
        }

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which the sources' files may stay open between tasks."""
        return self.task_reader.kept_open()

    def draws(self, step: int, count: int, rows: Mapping[int, Ints]) -> Draws:
        """Returns the order's draws, with filler in the place of excluded examples."""
        draws = self.order.draws(step, count, rows)
        return draws if self.exclusion is None else self.exclusion.applied(draws)

    def batch(self, step: int, rows: Mapping[int, Ints]) -> Batch:
        """Makes these rows of one step, or raises its error."""
        outcome = self.make(Task(step, 1, rows))
        if outcome.error is not None:
            raise outcome.error
        return outcome.batches[0]

    def make(self, task: Task, given: Input | None = None) -> Outcome:
        """Finishes as many of the steps as can be, so that an error comes at its own step."""
        outcome = Outcome()
        try:
            given = self._read(task, given)
            meter = _MemoryMeter(given.readings, task.max_bytes)
            for batch in self._batches(task, given, meter):
                outcome.batches.append(batch)
                outcome.nbytes = meter.total
        except CancelledError:
            raise
        except Exception as error:
            outcome.error = error
        return outcome

    def _read(self, task: Task, given: Input | None) -> Input:
        """Reads all rows that have not been read yet."""
        draws, readings = given or Input(self.draws(task.step, task.count, task.rows), [])
        unread = draws._replace(indices=draws.indices.copy())
        for reading in readings:
            unread.indices[reading.rows] = FILLER
        return Input(draws, [*readings, *self.task_reader.read(unread, task.max_bytes)])

    def _batches(self, task: Task, given: Input, meter: "_MemoryMeter") -> Iterator[Batch]:
        """Yields the task's batches, until one fails or the meter is full."""
        steps = self._steps(task, given.draws)
        for start, stop in self._chunks(task, steps, given.readings):
            rows = self.collator.collate(given.draws, given.readings, start, stop)
            meter.add_rows(rows)
            for batch in self._finish(task, steps, given.draws, rows):
                if self.batch_fn is not None:
                    meter.add_result(batch.tree)
                yield batch
                # Rows that are made already are handed out, unless batch_fn would add to them.
                if self.batch_fn is not None and meter.is_full:
                    return
            if rows.failure is not None:
                raise self._name_failure(task, steps, given.draws, rows)
            if not meter.has_room_for_rows:
                return

    def _steps(self, task: Task, draws: Draws) -> _Steps:
        sizes = self.order.step_sizes(task.step, task.count)
        starts = [0, *itertools.accumulate(len(task.rows[size]) for size in sizes)]
        if not self.order.has_buckets:
            return _Steps([Shape(0, sizes[0])] * task.count, starts)
        return _Steps(list(map(Shape, draws.sources[starts[:-1]].tolist(), sizes)), starts)

    def _chunks(
        self, task: Task, steps: _Steps, readings: Sequence[Reading]
    ) -> Iterator[tuple[int, int]]:
        """Cuts a task's rows into runs of whole steps, which are short where sizes are unknown."""
        costs = steps.starts
        limit: float = math.inf
        if not self.collator.is_sized(readings):
            limit = UNSIZED_ROWS
        elif self.order.has_buckets:  # The task's steps may be larger than those it was sized by.
            row_bytes = np.array([layout.row_bytes for layout in self.template.layouts])
            step_bytes = np.diff(steps.starts) * row_bytes[[shape.bucket for shape in steps.shapes]]
            costs = [0, *step_bytes.cumsum().tolist()]
            limit = task.max_bytes
        first = 0
        while first < task.count:
            stop = max(first + 1, bisect.bisect(costs, costs[first] + limit) - 1)
            yield steps.starts[first], steps.starts[stop]
            first = stop

    def _finish(self, task: Task, steps: _Steps, draws: Draws, rows: Rows) -> Iterator[Batch]:
        """Yields the batch of each step that these rows hold whole."""
        damage = collections.defaultdict(list)
        for failure in in_row_order(rows.damage):
            damage[steps.number_of(failure.row or 0)].append(failure)
        indices = draws.indices[rows.start : rows.start + len(rows.is_real)]
        indices = np.where(rows.is_real, indices, FILLER)
        for number in range(steps.number_of(rows.start), steps.number_of(rows.stop)):
            stop_if_cancelled()
            step = task.step + number
            shape = steps.shapes[number]
            start, stop = steps.starts[number : number + 2]
            leaves = rows.take(shape.bucket, start, stop)
            of_step = indices[start - rows.start : stop - rows.start]
            tree = self.finishers[shape.bucket].finish(leaves, of_step, task.batch_dims, step)
            yield Batch(step, shape, tree, damage.get(number, []))

    def _name_failure(self, task: Task, steps: _Steps, draws: Draws, rows: Rows) -> Error:
        failure = rows.failure
        assert failure is not None
        step = task.step + steps.number_of(rows.stop)
        if failure.row is None:
            return failure.named(f"At or soon after step {step}")
        example = self.members[draws.sources[failure.row]].describe(draws.indices[failure.row])
        return failure.named(f"At step {step}, {example}")


class _MemoryMeter:
    """Counts what a task has read and what it has made. Only the latter is held to the limit."""

    def __init__(self, readings: Sequence[Reading], max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._raw = [reading.raw for reading in readings if reading.raw is not None]
        self._bytes_read = sum(raw.nbytes for raw in self._raw)
        self._bytes_made = 0
        self._made_before_rows = 0

    def add_rows(self, rows: Rows) -> None:
        self._made_before_rows = self._bytes_made
        self._bytes_made += size_of(rows.leaves)
        self._bytes_read = max(self._bytes_read, rows.bytes_read) - self._passed_on(rows.leaves)

    def _passed_on(self, leaves: Sequence[np.ndarray]) -> int:
        """Returns the bytes of the leaves that are what was read, and so take no more memory."""
        if len(self._raw) != 1 or not isinstance(self._raw[0], RawArrays):
            return 0
        read = [array for array in self._raw[0].values if array.dtype != object]
        return sum(x.nbytes for x in leaves if any(np.may_share_memory(x, y) for y in read))

    def add_result(self, batch: Tree) -> None:
        self._bytes_made += size_of(batch)

    @property
    def total(self) -> int:
        return self._bytes_read + self._bytes_made

    @property
    def is_full(self) -> bool:
        return self._bytes_made > self._max_bytes

    @property
    def has_room_for_rows(self) -> bool:
        """Whether more rows would fit, if they are as large as the last."""
        last = self._bytes_made - self._made_before_rows
        return self._bytes_made + last <= self._max_bytes


def _as_batch_function(
    function: Function | None, options: LoaderOptions, host_keys: Sequence[str]
) -> BatchFunction | None:
    if function is None:
        return None
    if is_numpy_fn(function):
        return PythonBatchFunction(function)
    if host_keys:  # Passing them around the function would be wrong if that moves rows.
        raise ArgumentError(
            f"batch_fn is traced by TensorFlow, which cannot hold the host_keys {list(host_keys)}. "
            "Write it in NumPy and mark it with dethost.numpy_fn, or do its work in the step."
        )
    return TracedBatchFunction(function, options.allow_stateful)
