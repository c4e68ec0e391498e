"""Running and tracing TensorFlow code."""

import functools
from typing import Any

from dethost.lazy import tf
from dethost.transform.calling import Function, invoke


def on_cpu() -> Any:
    """Returns a context in which TensorFlow works on the CPU."""
    return tf.device("/device:CPU:0")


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
