"""Making the next batches on threads, while the consumer works on this one."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from dethost import gil
from dethost.devices import settings
from dethost.loader.engine import Engine, Made, Reading
from dethost.loader.views import View
from dethost.loader.windows import WindowBuffer
from dethost.planning.blocks import BlockShuffle
from dethost.transform.owning import CALLS_TO_NOTICE
from dethost.workers import Workers, result_of

# A task has a fixed cost, so steps that are quick to make are made together, up to these limits.
_TASK_ROWS = 16_384
_TASK_BYTES = 8 << 20
_TASK_SECONDS = 0.1
# Beside a busy Python thread, that cost is a wait for the GIL after each NumPy call.
_CONTENDED_SIZE = 4
_CONTENDED_SECONDS = 4


class _Cost(NamedTuple):
    seconds: float
    thread_seconds: float
    is_contended: bool


def window_buffer(engine: Engine, view: View) -> WindowBuffer | None:
    plan, source = engine.plan, engine.source
    if not isinstance(plan.shuffle, BlockShuffle) or source.example_bytes is None:
        return None
    rows = view.rows(plan.schedule.sizes[0])
    return WindowBuffer(source, plan, rows, engine.options.buffer_bytes)


class Lookahead:
    """The batches from one step on. It must not be used after an error."""

    def __init__(self, engine: Engine, view: View, step: int) -> None:
        self._engine, self._view, self._next_step = engine, view, step
        self.jax_settings = settings.current()
        self._windows = window_buffer(engine, view)
        self._pending: collections.deque[Future[tuple[Made, _Cost]]] = collections.deque()
        self._steps_per_task = 1
        # The first tasks run one at a time, so that a function that reuses a buffer is noticed.
        self._taken = 0
        prefetch, threads = engine.options.prefetch, engine.options.threads
        self._depth = threads + 1 if prefetch is None else min(prefetch, threads + 1)
        # The consumer's own task counts too, since it holds batches not yet handed out.
        self._most_steps = _TASK_ROWS if prefetch is None else max(1, prefetch // (self._depth + 1))
        self._makers = self._reader = self._fetcher = None
        if self._depth:
            self._makers = Workers(min(threads, self._depth))
            if self._windows:
                self._reader, self._fetcher = Workers(1), Workers(1)
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(engine.source.kept_open())

    def take(self) -> Made:
        if self._makers is None:
            return self._engine.make(self._next_read()(), self._view)
        self._fill(self._makers, 1)
        made, cost = result_of(self._pending.popleft())
        if made.error is None:
            self._adapt(made, cost)
            self._taken += 1
            self._fill(self._makers, self._depth if self._taken >= CALLS_TO_NOTICE else 1)
        return made

    def _fill(self, makers: Workers, depth: int) -> None:
        while len(self._pending) < depth and self._next_step != self._engine.plan.num_steps:
            self._pending.append(makers.submit(functools.partial(self._task, self._next_read())))

    def _adapt(self, made: Made, cost: _Cost) -> None:
        steps = len(made.batches)
        rows = steps * len(self._view.rows(self._engine.plan.schedule.size(self._next_step)))
        room = min(_TASK_ROWS / rows, _TASK_BYTES / max(made.nbytes, 1))
        growth = min(room, _TASK_SECONDS / cost.seconds, 2)
        if cost.is_contended:
            time_left = min(_CONTENDED_SECONDS / cost.seconds, _TASK_SECONDS / cost.thread_seconds)
            if gil.contention.is_lasting():  # Not sooner, as the heaps never quite shrink again.
                room *= _CONTENDED_SIZE
            growth = min(room, time_left, 8)
        # Growing only as batches are consumed keeps a short loop from reading far ahead.
        self._steps_per_task = max(1, min(int(steps * growth), self._most_steps))

    def _next_read(self) -> Callable[[], Reading]:
        engine, view, step = self._engine, self._view, self._next_step
        ends = (engine.plan.num_steps, engine.plan.schedule.next_change(step))
        count = min([self._steps_per_task, *(end - step for end in ends if end is not None)])
        self._next_step += count
        windows = self._windows
        through = functools.partial(windows.read, fetcher=self._fetcher) if windows else None
        read = functools.partial(engine.read, step, count, view, through)
        return functools.partial(result_of, self._reader.submit(read)) if self._reader else read

    def _task(self, read: Callable[[], Reading]) -> tuple[Made, _Cost]:
        started, thread_started = time.perf_counter(), time.thread_time()
        with settings.applied(self.jax_settings):
            reading = read()
            if self._reader:  # Waiting for a window says nothing of the time that a step takes.
                started = time.perf_counter()
            made = self._engine.make(reading, self._view)
        return made, _Cost(
            seconds=max(time.perf_counter() - started, 1e-9),
            thread_seconds=max(time.thread_time() - thread_started, 1e-9),
            is_contended=gil.contention.is_high(),  # Here, since it may wait for the GIL.
        )

    def close(self) -> None:
        pools = [pool for pool in (self._fetcher, self._reader, self._makers) if pool]
        for pool in pools:
            pool.stop()
        for pool in pools:
            pool.join()
        self._pending.clear()
        self._windows = None
        self._resources.close()
