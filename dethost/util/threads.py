"""A thread pool that never delays the program's exit, cancellation, and fork-safe locks."""

import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 2.0
_POLL_SECONDS = 0.1
_IMPORTING_PROCESS = os.getpid()

# `_current.stop_events` are the events that cancel the work of the current thread.
_current = threading.local()


def stop_if_cancelled() -> None:
    """Raises `CancelledError` if this thread's work was cancelled. Long loops call this often."""
    for event in getattr(_current, "stop_events", ()):
        if event.is_set():
            raise CancelledError


class CancelledBy:
    """A context within which an event cancels this thread's waits and long tasks."""

    def __init__(self, event: threading.Event) -> None:
        self._event = event

    def __enter__(self) -> None:
        _current.stop_events = (*getattr(_current, "stop_events", ()), self._event)

    def __exit__(self, *exception: object) -> None:
        _current.stop_events = _current.stop_events[:-1]


def result_of(future: Future[T]) -> T:
    """Waits for a result, unless this thread's work is cancelled meanwhile."""
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(timeout=_POLL_SECONDS)
            break
        stop_if_cancelled()
    return future.result()


class ThreadPool:
    """A pool that starts tasks in the order of submission. With no thread, `submit` runs them.

    At exit, `ThreadPoolExecutor` would first finish all that was submitted, however long it takes.
    """

    def __init__(self, count: int, name: str = "dethost") -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._name = name
        self._threads: list[threading.Thread] = []
        self._growing = threading.Lock()
        self.grow(count)

    def grow(self, count: int) -> None:
        """Starts threads until there are so many."""
        with self._growing:
            while len(self._threads) < count:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def __len__(self) -> int:
        return len(self._threads)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Queues a task. After `stop`, the future comes back cancelled."""
        future: Future[T] = Future()
        if self._stopping.is_set():
            future.cancel()
        elif not self._threads:
            future.set_result(task())
        else:
            self._tasks.put((future, task))
        return future

    def _work(self) -> None:
        _current.stop_events = (self._stopping,)
        while (item := self._tasks.get()) is not None:
            self._run(*item)
            del item  # An idle thread must not keep a batch alive.

    @staticmethod
    def _run(future: Future[T], task: Callable[[], T]) -> None:
        try:
            stop_if_cancelled()
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    def stop(self) -> None:
        """Cancels the queued and running tasks, and has the threads end. It does not wait."""
        self._stopping.set()
        for _ in self._threads:
            self._tasks.put(None)

    def join(self) -> None:
        """Waits for the threads, but not for one that is stuck in a user's function."""
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


def is_forked() -> bool:
    """Whether this process was forked from one that had imported dethost."""
    return os.getpid() != _IMPORTING_PROCESS


def map_on_threads(function: Callable[[Any], T], items: Sequence[Any], count: int) -> list[T]:
    """Returns the results in order, from up to `count` threads. An error cancels the rest."""
    count = min(count, len(items))
    if count <= 1:
        return list(map(function, items))
    pool = ThreadPool(count)
    try:
        futures = [pool.submit(functools.partial(function, item)) for item in items]
        return list(map(result_of, futures))
    finally:
        pool.stop()
        pool.join()


class HasLocks(Protocol):
    """An object whose locks are made anew after a fork, which may have caught one held."""

    def make_locks(self) -> None:
        """Replaces all of the object's locks with new ones."""


_lock_holders: weakref.WeakSet[HasLocks] = weakref.WeakSet()


def make_fork_safe(holder: HasLocks) -> None:
    """Calls `holder.make_locks` now, and in each process that is forked from this one."""
    holder.make_locks()
    _lock_holders.add(holder)


def _renew_locks() -> None:
    for holder in _lock_holders:
        holder.make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
