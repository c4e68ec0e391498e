"""Python code inside tf.data, which would otherwise hang the interpreter at exit.

A callback that is in flight when Python finalizes never gets the interpreter back, and the
iterator's destructor waits for it. So at exit, callbacks fail at once, and we wait for quiet.
"""

import atexit
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from dethost.batching.calling import Function
from dethost.util import threads
from dethost.util.lazy import tf

_QUIET_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0


class _Gate:
    def __init__(self) -> None:
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._in_flight = 0
        self._last_left = time.monotonic()

    def call(self, function: Function, *args: Any) -> Any:
        with self._lock:
            self._in_flight += 1
        try:
            if self._closed.is_set():
                raise StopIteration  # TensorFlow logs a traceback for any other exception.
            with threads.CancelledBy(self._closed):
                return function(*args)
        except CancelledError:
            raise StopIteration from None
        finally:
            with self._lock:
                self._in_flight -= 1
                self._last_left = time.monotonic()

    def close(self) -> None:
        self._closed.set()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if not self._in_flight and time.monotonic() - self._last_left > _QUIET_SECONDS:
                return
            time.sleep(0.02)


@functools.cache
def _gate() -> _Gate:
    gate = _Gate()
    atexit.register(gate.close)
    return gate


def guarded(function: Function) -> Function:
    return functools.partial(_gate().call, function)


class _Guarded:
    """Unlike a generator, it does not end after an error, which would look like the data's end."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._next = guarded(iterator.__next__)

    def __iter__(self) -> "_Guarded":
        return self

    def __next__(self) -> Any:
        return self._next()


def from_iterators(make_iterator: Callable[[], Iterator[Any]], signature: Any) -> Any:
    _gate()
    return tf.data.Dataset.from_generator(
        lambda: _Guarded(make_iterator()), output_signature=signature
    )
