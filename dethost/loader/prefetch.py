"""Making batches ahead of the consumer, in three stages.

An `Executor` runs the engine's tasks: in the calling thread, on threads, or in worker processes.
A `Lookahead` decides which tasks those are, within a bound on memory. A `Delivery` checks each
batch, and puts it into the form that the view asks for.
"""

import collections
import contextlib
import functools
import math
from concurrent.futures import Future
from typing import Any, NamedTuple

from absl import logging

from dethost.batching.copying import CALLS_TO_NOTICE
from dethost.devices import settings
from dethost.loader.block_buffer import window_buffer
from dethost.loader.checks import Checks
from dethost.loader.engine import Batch, Engine, Input, Outcome, Task
from dethost.loader.views import MeshView, View, rows_by_size
from dethost.util.threads import ThreadPool, result_of

# A task has a fixed cost, so small steps are made together, up to these limits.
_TASK_BYTES = 16 << 20
_TASK_ROWS = 16_384
_SLOW_TASK_ROWS = 1024
# Each so many further sources add that fixed cost again, and so `_TASK_BYTES` to the limit.
_SOURCES_PER_TASK_BYTES = 32
# A task may hold this many times what it was expected to, and ends early beyond that.
_LEEWAY = 2
# The batches that wait on the devices.
_PLACED_AHEAD = 2


class Executor:
    """Gives the same outcome for a task, wherever it runs. Nothing of it outlasts `close`.

    Attributes:
        capacity: How many tasks it takes to keep it busy.
        has_slow_rows: Whether each row costs calls of Python code, or a request.
        jax_settings: Those of the thread that made it, under which all tasks run.
    """

    def __init__(self, engine: Engine, view: View, step: int) -> None:
        self.jax_settings = settings.current()
        self._buffer = window_buffer(engine, view, step)
        # The first step that the buffer has not passed yet.
        self._buffer_step = 0
        unbuffered = self._buffer.unbuffered if self._buffer else engine.readers
        is_remote = any(reader.facts.is_remote for reader in unbuffered)
        self.has_slow_rows = engine.runs_python or is_remote
        self.capacity = _tasks_at_once(engine) + 1
        count = thread_count(engine)
        # On closing, all threads are asked to stop, the workers end, and then the threads do.
        with contextlib.ExitStack() as stack:
            stack.enter_context(engine.kept_open())
            self._make = engine.make
            self._makers = ThreadPool(count)
            # One thread takes rows from the buffer, in order, and another reads its next window.
            buffer_threads = 1 if count and self._buffer else 0
            self._reader = ThreadPool(buffer_threads)
            self._fetcher = ThreadPool(buffer_threads)
            for threads in (self._makers, self._reader, self._fetcher):
                stack.callback(threads.join)
            if engine.options.num_workers:
                from dethost.loader.workers import WorkerPool

                pool = WorkerPool(engine, max(count, 1))
                stack.callback(pool.close)
                self._make = pool.make
            for threads in (self._makers, self._reader, self._fetcher):
                stack.callback(threads.stop)
            self._resources = stack.pop_all()

    def submit(self, task: Task) -> Future[Outcome]:
        """Starts a task. Without threads, it is done when this returns."""
        given = None
        # Steps that an earlier task has left over are read directly: the buffer has moved on.
        if self._buffer and task.step >= self._buffer_step:
            given = self._reader.submit(functools.partial(self._buffer.read, task, self._fetcher))
            self._buffer_step = task.step + task.count
        return self._makers.submit(functools.partial(self._run, task, given))

    def _run(self, task: Task, given: Future[Input] | None) -> Outcome:
        with settings.applied(self.jax_settings):
            return self._make(task, None if given is None else result_of(given))

    def close(self) -> None:
        self._resources.close()
        self._buffer = None


def thread_count(engine: Engine) -> int:
    """Returns how many threads run an iterator's tasks. With 0, the consumer's thread does."""
    count = _tasks_at_once(engine)
    prefetch = engine.options.prefetch
    return count if prefetch is None else min(count, prefetch)


def _tasks_at_once(engine: Engine) -> int:
    options = engine.options
    if options.num_workers:
        # A worker gets a second task, to begin while the outcome of its first is being fetched.
        return 2 * options.num_workers
    only_reads = engine.preprocess_fn is None and engine.batch_fn is None
    if only_reads and all(reader.facts.holds_gil for reader in engine.readers):
        return options.num_threads or 1
    return options.threads


class _Pending(NamedTuple):
    """A submitted task. Its steps and bytes are the planned ones until it is done."""

    future: Future[Outcome]
    planned_steps: int
    reserved_bytes: float

    def outcome(self) -> Outcome | None:
        if not self.future.done() or self.future.cancelled() or self.future.exception():
            return None
        return self.future.result()

    @property
    def steps(self) -> int:
        outcome = self.outcome()
        return len(outcome.batches) if outcome and not outcome.error else self.planned_steps

    @property
    def nbytes(self) -> float:
        outcome = self.outcome()
        return outcome.nbytes if outcome else self.reserved_bytes


class Lookahead:
    """The batches from one step on, in order. It must not be used after an error.

    It sizes tasks by the bytes of the latest one, and never by the clock.
    """

    def __init__(self, engine: Engine, view: View, step: int, executor: Executor) -> None:
        self._order = engine.order
        self._view = view
        self._rows = rows_by_size(view, engine.order, step)
        self._executor = executor
        self._prefetch = engine.options.prefetch
        self._budget = engine.options.prefetch_bytes
        fixed_costs = 1 + math.ceil((len(engine.readers) - 1) / _SOURCES_PER_TASK_BYTES)
        share_of_budget = self._budget / (_LEEWAY * (executor.capacity + 1))
        self._task_bytes = min(_TASK_BYTES * fixed_costs, share_of_budget)
        self._first_step = step
        # The latest outcome that was taken, those of its batches that are left, and the step after.
        self._current = Outcome()
        self._ready: collections.deque[Batch] = collections.deque()
        self._end = step
        # By their first step.
        self._pending: dict[int, _Pending] = {}
        self._row_bytes = 0.0
        self._tasks_taken = 0

    def has_next(self) -> bool:
        """Whether `next` would give a batch without waiting."""
        if self._ready:
            return True
        if self._current.error or self._end not in self._pending:
            return False
        outcome = self._pending[self._end].outcome()
        return outcome is not None and bool(outcome.batches)

    def next(self, held: int = 0) -> Batch:
        """Returns the next batch. `held` counts those that the caller itself keeps ahead."""
        while not self._ready:
            if self._current.error is not None:
                raise self._current.error
            self._take()
            if self._current.error is None:
                self._look_ahead(held)
        return self._ready.popleft()

    def _take(self) -> None:
        """Waits for the task that begins at `_end`, and makes its outcome the current one."""
        if self._end not in self._pending:
            self._submit(self._end, self._steps_for(self._end))
        outcome = result_of(self._pending.pop(self._end).future)
        self._current = outcome
        steps = len(outcome.batches)
        if steps:
            self._row_bytes = outcome.nbytes / (steps * self._width(self._end))
        self._ready.extend(outcome.batches)
        outcome.batches.clear()  # A batch must not live longer than its consumer keeps it.
        self._end += steps
        self._tasks_taken += 1

    def _look_ahead(self, held: int) -> None:
        """Submits the next tasks, as far as the threads, `prefetch` and the budget allow."""
        stop = self._stop_step(held)
        pending_bytes = sum(pending.nbytes for pending in self._pending.values())
        room = self._budget - self._current.nbytes - pending_bytes
        step = self._end
        for _ in range(self._max_pending()):
            if step >= stop:
                return
            if step not in self._pending:
                count = self._steps_for(step)
                room -= self._reserved_bytes(step, count)
                # The very next task is started even if it is over the budget.
                if (room < 0 and step > self._end) or step + count > stop:
                    return
                self._submit(step, count)
            step += self._pending[step].steps

    def _max_pending(self) -> int:
        # The first tasks run one at a time, so that a function that reuses a buffer is noticed.
        if self._tasks_taken < CALLS_TO_NOTICE:
            return 1
        return max(self._executor.capacity, self._prefetch or 0)

    def _stop_step(self, held: int) -> float:
        """Returns the first step that must not be made yet."""
        end = math.inf if self._order.num_steps is None else self._order.num_steps
        if self._prefetch is None:
            return end
        next_step = self._end - len(self._ready)
        return min(end, next_step + 1 + self._prefetch - held)

    def _width(self, step: int) -> float:
        """Returns how many rows this host makes of an average step near this one."""
        size = self._order.batch_sizes(step)[0]
        return self._order.mean_batch_size(step) * len(self._rows[size]) / size

    def _expected_bytes(self, step: int, count: int) -> float:
        return count * self._width(step) * self._row_bytes

    def _max_bytes(self, step: int, count: int) -> float:
        return _LEEWAY * max(self._expected_bytes(step, count), self._task_bytes)

    def _reserved_bytes(self, step: int, count: int) -> float:
        """Until a task is done, it counts as all that it may hold. One step cannot end early."""
        return self._max_bytes(step, count) if count > 1 else self._expected_bytes(step, 1)

    def _steps_for(self, step: int) -> int:
        """Returns how many steps a task that begins at this one should make."""
        capacity = self._executor.capacity
        taken = self._end - self._first_step
        # Growing only as batches are taken keeps a short loop from reading far ahead.
        if self._executor.has_slow_rows:
            limits = [int(_SLOW_TASK_ROWS / self._width(step)), 1 + taken // (2 * capacity)]
        else:
            limits = [int(_TASK_ROWS / self._width(step)), 1 + 2 * taken]
        limits.append(int(self._task_bytes / max(self._expected_bytes(step, 1), 1)))
        if self._prefetch is not None:
            limits.append(self._prefetch // (capacity + 1))
        if self._order.num_steps is not None:  # The last steps are shared among all threads.
            limits.append((self._order.num_steps - step) // capacity)
        # A task stops short of any that is pending.
        ends = [self._order.next_size_change(step), *self._pending]
        limits += [end - step for end in ends if end is not None and end > step]
        return max(1, min(limits))

    def _submit(self, step: int, count: int) -> None:
        task = Task(step, count, self._rows, self._view.batch_dims, self._max_bytes(step, count))
        future = self._executor.submit(task)
        self._pending[step] = _Pending(future, count, self._reserved_bytes(step, count))


class Delivery:
    """A view's batches from one step on. It must not be used after an error.

    Only two batches wait on the devices, however many are ready in the host's memory.
    """

    def __init__(self, engine: Engine, view: View, step: int, checks: Checks) -> None:
        self._view = view
        self._checks = checks
        self._epoch_starts = engine.order.epoch_starts(step)
        self._next_epoch = next(self._epoch_starts, None)
        self._executor = Executor(engine, view, step)
        self.jax_settings = self._executor.jax_settings
        self._lookahead = Lookahead(engine, view, step, self._executor)
        prefetch = engine.options.prefetch
        depth = _PLACED_AHEAD if prefetch is None else min(prefetch, _PLACED_AHEAD)
        self._depth = depth if isinstance(view, MeshView) else 0
        self._placer = ThreadPool(min(self._depth, 1))
        self._placed: collections.deque[Future[Batch]] = collections.deque()

    def next(self) -> Any:
        """Returns what the iterator yields for the next step."""
        if self._placed:
            batch = result_of(self._placed.popleft())
        else:
            batch = self._deliver(self._lookahead.next())
        if batch.damage:
            self._checks.count_damage(batch, self._view)
        while self._next_epoch is not None and self._next_epoch.step <= batch.step:
            step, source, epoch = self._next_epoch
            logging.info("At step %d, the source %r begins epoch %d.", step, source, epoch)
            self._next_epoch = next(self._epoch_starts, None)
        while len(self._placed) < self._depth and self._lookahead.has_next():
            following = self._lookahead.next(held=len(self._placed) + 1)
            self._placed.append(self._placer.submit(functools.partial(self._place, following)))
        return batch.tree

    def _place(self, batch: Batch) -> Batch:
        with settings.applied(self.jax_settings):
            return self._deliver(batch)

    def _deliver(self, batch: Batch) -> Batch:
        self._checks.check_shapes(batch, self._view)
        tree = self._view.deliver(batch.tree, batch.shape.batch_size)
        return Batch(batch.step, batch.shape, tree, batch.damage)

    def close(self) -> None:
        self._placer.stop()
        self._executor.close()
        self._placer.join()
