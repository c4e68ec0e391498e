"""Running and tracing TensorFlow code."""

import contextlib
import functools
import os
import sys
from typing import Any

from absl import logging

from dethost.batching.calling import Function, invoke
from dethost.errors import ForkError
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
