"""Running the engine's tasks: in the calling thread, on threads, or in worker processes."""

import collections
import contextlib
import functools
import math
from concurrent.futures import Future
from typing import Any, NamedTuple

from dethost.batching.copying import CALLS_TO_NOTICE
from dethost.devices import settings
from dethost.loader.block_buffer import window_buffer
from dethost.loader.checks import Checks
from dethost.loader.engine import Batch, Engine, Input, Outcome, Task
from dethost.loader.views import MeshView, View
from dethost.util.threads import Threads, result_of


class Executor:
    """Gives the same outcome for a task, wherever it runs. Nothing of it outlasts `close`.

    Attributes:
        capacity: How many tasks it takes to keep it busy.
        has_slow_rows: Whether each row costs calls of Python code, or a request.
    """

    def __init__(self, engine: Engine, view: View, step: int) -> None:
        options = engine.options
        self.jax_settings = settings.current()
        self._windows = window_buffer(engine, view, step)
        self._windows_step = 0
        is_remote = any(reader.is_remote for reader in engine.readers)
        self.has_slow_rows = engine.runs_python or (is_remote and not self._windows)
        self.capacity, count = _tasks_at_once(engine) + 1, thread_count(engine)
        with contextlib.ExitStack() as stack:
            stack.enter_context(engine.kept_open())
            self._make = engine.make
            self._makers = Threads(count)
            for_windows = 1 if count and self._windows else 0
            self._reader, self._fetcher = Threads(for_windows), Threads(for_windows)
            for threads in (self._makers, self._reader, self._fetcher):
                stack.callback(threads.join)
            if options.num_workers:
                from dethost.loader.workers import WorkerPool

                pool = WorkerPool(engine, max(count, 1))
                stack.callback(pool.close)
                self._make = pool.make
            for threads in (self._makers, self._reader, self._fetcher):
                stack.callback(threads.stop)
            self._resources = stack.pop_all()

    def submit(self, task: Task) -> Future[Outcome]:
        given = None
        # The windows have moved on from steps that an earlier task has left over.
        if self._windows and task.step >= self._windows_step:
            given = self._reader.submit(functools.partial(self._windows.read, task, self._fetcher))
            self._windows_step = task.step + task.count
        return self._makers.submit(functools.partial(self._run, task, given))

    def _run(self, task: Task, given: Future[Input] | None) -> Outcome:
        with settings.applied(self.jax_settings):
            return self._make(task, None if given is None else result_of(given))

    def close(self) -> None:
        self._resources.close()
        self._windows = None


def thread_count(engine: Engine) -> int:
    count, prefetch = _tasks_at_once(engine), engine.options.prefetch
    return count if prefetch is None else min(count, prefetch)


def _tasks_at_once(engine: Engine) -> int:
    options = engine.options
    if options.num_workers:
        # A worker gets a second task, to begin while the outcome of its first is being fetched.
        return 2 * options.num_workers
    only_reads = engine.preprocess_fn is None and engine.batch_fn is None
    if only_reads and all(reader.holds_gil for reader in engine.readers):
        return options.num_threads or 1
    return options.threads


# A task has a fixed cost, so small steps are made together, up to these limits.
_TASK_BYTES = 16 << 20
_TASK_ROWS = 16_384
_SLOW_TASK_ROWS = 1024
# Mixing in up to so many sources adds as much to that cost again.
_SOURCES_OF_A_TASK = 32
# A task may hold this many times what it was expected to, and ends early beyond that.
_LEEWAY = 2


class _Pending(NamedTuple):
    future: Future[Outcome]
    planned_steps: int
    reserved_bytes: float

    def _outcome(self) -> Outcome | None:
        is_there = self.future.done() and not self.future.cancelled()
        return self.future.result() if is_there and not self.future.exception() else None

    @property
    def steps(self) -> int:
        outcome = self._outcome()
        return len(outcome.batches) if outcome and not outcome.error else self.planned_steps

    @property
    def nbytes(self) -> float:
        outcome = self._outcome()
        return outcome.nbytes if outcome else self.reserved_bytes


class Lookahead:
    """The batches from one step on, in order. It must not be used after an error.

    It sizes tasks by the bytes of the latest one, and never by the clock.
    """

    def __init__(self, engine: Engine, view: View, step: int, executor: Executor) -> None:
        self._order, self._view, self._executor = engine.order, view, executor
        self._prefetch, self._budget = engine.options.prefetch, engine.options.prefetch_bytes
        worth = _TASK_BYTES * (1 + math.ceil((len(engine.readers) - 1) / _SOURCES_OF_A_TASK))
        self._task_bytes = min(worth, self._budget / (_LEEWAY * (executor.capacity + 1)))
        self._first_step = step
        # The step after those of the current outcome.
        self._end = step
        self._current = Outcome()
        self._ready: collections.deque[Batch] = collections.deque()
        self._pending: dict[int, _Pending] = {}
        self._row_bytes = 0.0
        self._taken = 0

    def has_next(self) -> bool:
        """Whether `next` would give a batch without waiting."""
        if self._ready or self._current.error or self._end not in self._pending:
            return bool(self._ready)
        future = self._pending[self._end].future
        return future.done() and not future.exception() and bool(future.result().batches)

    def next(self, held: int = 0) -> Batch:
        """`held` counts the batches that the caller keeps ahead too."""
        while not self._ready:
            if self._current.error is not None:
                raise self._current.error
            self._take()
            if self._current.error is None:
                self._look_ahead(held)
        return self._ready.popleft()

    def _take(self) -> None:
        if self._end not in self._pending:
            self._submit(self._end, self._steps_for(self._end))
        self._current = outcome = result_of(self._pending.pop(self._end).future)
        if steps := len(outcome.batches):
            self._row_bytes = outcome.nbytes / (steps * self._width(self._end))
        self._ready.extend(outcome.batches)
        outcome.batches.clear()  # A batch must not live longer than its consumer keeps it.
        self._end += steps
        self._taken += 1

    def _look_ahead(self, held: int) -> None:
        # The first tasks run one at a time, so that a function that reuses a buffer is noticed.
        tasks = self._executor.capacity if self._taken >= CALLS_TO_NOTICE else 1
        last = self._order.num_steps
        if self._prefetch is not None:
            furthest = self._end - len(self._ready) + 1 + self._prefetch - held
            last = furthest if last is None else min(last, furthest)
            tasks = max(tasks, self._prefetch) if tasks > 1 else 1
        room = self._budget - self._current.nbytes - sum(p.nbytes for p in self._pending.values())
        step = self._end
        for _ in range(tasks):
            if last is not None and step >= last:
                return
            if step not in self._pending:
                count = self._steps_for(step)
                room -= self._reserved(step, count)
                if (room < 0 and step > self._end) or (last is not None and step + count > last):
                    return
                self._submit(step, count)
            step += self._pending[step].steps

    def _width(self, step: int) -> int:
        return len(self._view.rows(self._order.batch_size(step)))

    def _bytes_of(self, step: int, count: int) -> float:
        return count * self._width(step) * self._row_bytes

    def _most_bytes(self, step: int, count: int) -> float:
        return _LEEWAY * max(self._bytes_of(step, count), self._task_bytes)

    def _reserved(self, step: int, count: int) -> float:
        """Until a task is done, it counts as all that it may hold. One step cannot end early."""
        return self._most_bytes(step, count) if count > 1 else self._bytes_of(step, 1)

    def _steps_for(self, step: int) -> int:
        capacity, taken = self._executor.capacity, self._end - self._first_step
        # Growing only as batches are taken keeps a short loop from reading far ahead.
        if self._executor.has_slow_rows:
            limits = [_SLOW_TASK_ROWS // self._width(step), 1 + taken // (2 * capacity)]
        else:
            limits = [_TASK_ROWS // self._width(step), 1 + 2 * taken]
        limits.append(int(self._task_bytes / max(self._bytes_of(step, 1), 1)))
        if self._prefetch is not None:
            limits.append(self._prefetch // (capacity + 1))
        if self._order.num_steps is not None:  # The last steps are shared among all threads.
            limits.append((self._order.num_steps - step) // capacity)
        ends = [self._order.next_shape_change(step), *self._pending]
        limits += [end - step for end in ends if end is not None and end > step]
        return max(1, min(limits))

    def _submit(self, step: int, count: int) -> None:
        rows = self._view.rows(self._order.batch_size(step))
        task = Task(step, count, rows, self._view.batch_dims, self._most_bytes(step, count))
        self._pending[step] = _Pending(
            self._executor.submit(task), count, self._reserved(step, count)
        )


_PLACED_AHEAD = 2


class Delivery:
    """A view's batches from one step on. It must not be used after an error.

    Only two batches wait on the devices, however many are ready in the host's memory.
    """

    def __init__(self, engine: Engine, view: View, step: int, checks: Checks) -> None:
        self._order, self._view, self._checks = engine.order, view, checks
        self._executor = Executor(engine, view, step)
        self.jax_settings = self._executor.jax_settings
        self._lookahead = Lookahead(engine, view, step, self._executor)
        prefetch = engine.options.prefetch
        depth = _PLACED_AHEAD if prefetch is None else min(prefetch, _PLACED_AHEAD)
        self._depth = depth if isinstance(view, MeshView) else 0
        self._placer = Threads(min(self._depth, 1))
        self._placed: collections.deque[Future[Batch]] = collections.deque()

    def next(self) -> Any:
        if self._placed:
            batch = result_of(self._placed.popleft())
        else:
            batch = self._delivered(self._lookahead.next())
        if batch.damage:
            self._checks.count_damage(batch, self._view)
        while len(self._placed) < self._depth and self._lookahead.has_next():
            following = self._lookahead.next(held=len(self._placed) + 1)
            self._placed.append(self._placer.submit(functools.partial(self._place, following)))
        return batch.tree

    def _place(self, batch: Batch) -> Batch:
        with settings.applied(self.jax_settings):
            return self._delivered(batch)

    def _delivered(self, batch: Batch) -> Batch:
        self._checks.check_shapes(batch, self._view)
        step, tree, damage = batch
        return Batch(step, self._view.delivered(tree, self._order.batch_size(step)), damage)

    def close(self) -> None:
        self._placer.stop()
        self._executor.close()
        self._placer.join()
