"""Running the engine's tasks: in the calling thread, on threads, or in worker processes."""

import contextlib
import functools
from concurrent.futures import Future

from dethost.devices import settings
from dethost.loader.engine import Engine, Input, Outcome, Task
from dethost.loader.views import View
from dethost.loader.windows import window_buffer
from dethost.util.threads import Threads, result_of


class Executor:
    """Gives the same outcome for a task, wherever it runs. Nothing of it outlasts `close`.

    Attributes:
        capacity: How many tasks it takes to keep it busy.
        has_slow_rows: Whether each row costs calls of Python code, or a request.
    """

    def __init__(self, engine: Engine, view: View) -> None:
        options = engine.options
        self.jax_settings = settings.current()
        self._windows = window_buffer(engine, view)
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
                from dethost.loader.pool import WorkerPool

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
