"""Running and tracing TensorFlow code."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from absl import logging

from dethost.batching.user_functions import Function, invoke
from dethost.errors import ForkError
from dethost.util import threads
from dethost.util.lazy import tf


def on_cpu() -> Any:
    """Returns a context in which TensorFlow works on the CPU. All use of it begins here."""
    if _first_process() != os.getpid():
        raise ForkError.of("TensorFlow was started")
    _keep_off_gpus()
    return tf.device("/device:CPU:0")


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.cache
def _keep_off_gpus() -> None:
    """Hides the GPUs from TensorFlow, unless the program may want to compute with it there."""
    # JAX imports its plugins when it starts its backends. Asking it would start them.
    jax_has_gpus = any(name.startswith("jax_plugins.xla_") for name in list(sys.modules))
    if "tensorflow" in sys.modules and not jax_has_gpus:
        return
    config = tf.config
    gpus = config.list_physical_devices("GPU")
    is_configured = config.get_visible_devices("GPU") != gpus or any(
        config.experimental.get_memory_growth(gpu) or config.get_logical_device_configuration(gpu)
        for gpu in gpus
    )
    if gpus and not is_configured:
        with contextlib.suppress(RuntimeError):  # TensorFlow is in use already.
            config.set_visible_devices([], "GPU")
            logging.info("Hid the GPUs from TensorFlow, which dethost uses only to load data.")


def as_written(function: Function) -> Function:
    """Spares dethost's own code from AutoGraph, which is slow and noisy, and needless there."""
    spared: Function = tf.autograph.experimental.do_not_convert(function)
    return spared


def with_autograph(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function as tf.data would, so that `if` and `for` work on tensors."""
    return _converted_invoke()(function, *args, **kwargs)


@functools.cache
def _converted_invoke() -> Any:
    return tf.autograph.to_graph(invoke)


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
