"""Threads that never hold up the end of a program."""

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
_current = threading.local()


def stop_if_cancelled() -> None:
    """Ends a long task early, if it runs on a worker that was told to stop."""
    for event in getattr(_current, "stopping", ()):
        if event.is_set():
            raise CancelledError


class CancelledBy:
    """A context within which an event stops this thread's waits and long tasks."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping

    def __enter__(self) -> None:
        _current.stopping = (*getattr(_current, "stopping", ()), self._stopping)

    def __exit__(self, *exception: object) -> None:
        _current.stopping = _current.stopping[:-1]


def result_of(future: Future[T]) -> T:
    """Waits for a result, unless this thread is told to stop meanwhile."""
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(timeout=0.1)
            break
        stop_if_cancelled()
    return future.result()


class Threads:
    """Runs tasks in the order of submission. With no thread, each runs when it is submitted.

    At exit, `ThreadPoolExecutor` would first finish all that was submitted, however long it takes.
    """

    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._work, name="dethost", daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._threads)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._stopping.is_set():
            future.cancel()
        elif not self._threads:
            future.set_result(task())
        else:
            self._tasks.put((future, task))
        return future

    def _work(self) -> None:
        _current.stopping = (self._stopping,)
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
        self._stopping.set()
        for _ in self._threads:
            self._tasks.put(None)

    def join(self) -> None:
        """Waits for the threads, but not for one that is stuck in a user's function."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


class Locking(Protocol):
    def make_locks(self) -> None: ...


_owners: weakref.WeakSet[Locking] = weakref.WeakSet()


def give_locks(owner: Locking) -> None:
    """Calls `owner.make_locks` now, and in each process that is forked from this one."""
    owner.make_locks()
    _owners.add(owner)


def _renew() -> None:
    for owner in _owners:
        owner.make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
