"""How dethost runs TensorFlow: on the CPU, with AutoGraph only for users, and safely at exit."""

import atexit
import contextlib
import functools
import itertools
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

# At exit, the process is idle once it uses less CPU time than this in one interval.
_IDLE_CPU_SECONDS = 0.001
_INTERVAL_SECONDS = 0.1
_MAX_WAIT_SECONDS = 5.0


def on_cpu() -> Any:
    """Returns a context in which TensorFlow works on the CPU. All use of it begins here."""
    if _first_pid() != os.getpid():
        raise ForkError.of("TensorFlow was started")
    _keep_off_gpus()
    return tf.device("/device:CPU:0")


@functools.cache
def _first_pid() -> int:
    """Returns the id of the process in which this was first called. A fork inherits the answer."""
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


def without_autograph(function: Function) -> Function:
    """Keeps AutoGraph off one of dethost's functions, where it is slow, noisy and needless."""
    unconverted: Function = tf.autograph.experimental.do_not_convert(function)
    return unconverted


def with_autograph(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function as tf.data would, so that `if` and `for` work on tensors."""
    return _converted_invoke()(function, *args, **kwargs)


@functools.cache
def _converted_invoke() -> Any:
    return tf.autograph.to_graph(invoke)


def trace_function(function: Function, *specs: Any) -> Any:
    """Returns the concrete function for arguments of these types, traced without AutoGraph."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def parallel_map(dataset: Any, function: Function) -> Any:
    """Maps one of dethost's functions over a dataset, in several threads but in order."""
    return dataset.map(without_autograph(function), tf.data.AUTOTUNE, deterministic=True)


def assert_that(condition: Any, *message: Any) -> Any:
    """Returns a context whose ops run only if `condition` holds, and else fail with `message`."""
    data = [tf.convert_to_tensor(part) for part in message]
    return tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=data, summarize=8)])


class _ExitGate:
    """Ends the calls from TensorFlow's threads into Python before the interpreter shuts down.

    A dataset that is still prefetching would otherwise call into an interpreter that is gone. That
    ends the calling thread, and the destructor of the dataset's iterator waits for it for ever.
    """

    def __init__(self) -> None:
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._in_flight = 0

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

    def close(self) -> None:
        """Cancels the calls in flight, turns new ones away, and waits until the process is idle.

        A pause in the calls is not enough: a dataset may be working through its last chunk.
        """
        self._closed.set()
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while time.monotonic() < deadline:
            cpu_before = time.process_time()
            time.sleep(_INTERVAL_SECONDS)
            is_idle = time.process_time() - cpu_before < _IDLE_CPU_SECONDS
            if is_idle and not self._in_flight:
                return


@functools.cache
def _exit_gate() -> _ExitGate:
    gate = _ExitGate()
    atexit.register(gate.close)
    return gate


def guarded(function: Function) -> Function:
    """Wraps a callback for TensorFlow's threads, so that the program can exit while they run."""
    return functools.partial(_exit_gate().call, function)


def from_iterators(make_iterator: Callable[[], Iterator[Any]], signature: Any) -> Any:
    """Returns a dataset that reads a fresh Python iterator on each pass, through `guarded`."""
    guarded_next = guarded(next)

    def iterate() -> Iterator[Any]:
        # No generator, since that would end after an error, which would look like the data's end.
        return map(guarded_next, itertools.repeat(make_iterator()))

    return tf.data.Dataset.from_generator(iterate, output_signature=signature)
