"""Tracing users' functions, and values and errors on their way out of TensorFlow."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import Ragged
from dethost.batching.layout import NOTHING_RETURNED
from dethost.batching.padding import Padding
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Function, Preprocess, code_of
from dethost.errors import ArgumentError, Error
from dethost.graphs import purity
from dethost.graphs.runtime import on_cpu
from dethost.util.lazy import tf


@dataclasses.dataclass(frozen=True)
class ProcessOptions:
    """A user's function with all that decides how it is run.

    Attributes:
        role: Names the function in messages.
        excluded: The indices that must not be read, not even to learn the examples' types.
    """

    role: str
    preprocess: Preprocess | None = None
    padding: Padding = dataclasses.field(default_factory=Padding)
    allow_stateful: bool = False
    doubts: set[str] = dataclasses.field(default_factory=set)
    excluded: np.ndarray | None = None

    def trace(self, make: Callable[[], Any]) -> Any:
        """Returns what `make` traces, and names the way out if a user's function cannot be."""
        try:
            with on_cpu():
                return make()
        except Error:
            raise
        except Exception as error:
            hint = "If it is plain Python, wrap it in dethost.numpy_fn."
            # AutoGraph's words for a function that returns a value in only one branch.
            if self.role == "preprocess_fn" and re.search("return statement|'retval_", str(error)):
                hint = NOTHING_RETURNED
            raise ArgumentError(
                f"TensorFlow cannot trace {self.role}: {gist(error)}\n{hint}"
            ) from error

    def refuse_stateful(self, function: Any) -> None:
        if self.allow_stateful:
            return
        problem, doubt = purity.judge(function.graph, self.role)
        if problem:
            raise ArgumentError(
                f"{problem} To accept batches that cannot be repeated, set "
                "LoaderOptions(allow_stateful=True)."
            )
        if doubt and doubt not in self.doubts:
            self.doubts.add(doubt)
            logging.warning("%s LoaderOptions(allow_stateful=True) turns this off.", doubt)


def failures() -> tuple[type[Exception], ...]:
    # TensorFlow fails to decode its own message when that quotes a binary record.
    return tf.errors.OpError, UnicodeDecodeError


def gist(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return ascii(error.object[:200].decode(errors="replace"))
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, tf.errors.OpError):
        # The cause stands last, after the stack of the graph's construction.
        lines = [line for line in lines if not line.startswith(("[[", "[Op:"))]
    return lines[-1] if lines else type(error).__name__


def tensor_spec(spec: ArraySpec) -> Any:
    return tf.TensorSpec(spec.shape, tf.string if spec.dtype == object else spec.dtype)


def to_numpy(value: Any) -> Any:
    if isinstance(value, Ragged):
        return Ragged(*map(to_numpy, value))
    if isinstance(value, tf.data.Dataset):
        return list(value.as_numpy_iterator())
    if isinstance(value, tf.RaggedTensor):
        return list(map(to_numpy, value))
    return np.asarray(value.numpy(), value.dtype.as_numpy_dtype)


_FORMATTED = re.compile(rb"""Tensor\("[\w/.-]+:\d+", |<tf\.Tensor '[\w/.-]+:\d+' """)
_HINT = "If it is plain Python, wrap it in dethost.numpy_fn."


def _behind_outputs(graph: Any) -> Iterator[Any]:
    seen, waiting = set(), [tensor.op for tensor in graph.outputs]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
            yield op


def check_traced(graph: Any, function: Function, role: str) -> None:
    ops = list(_behind_outputs(graph))
    for op in ops:
        texts = op.get_attr("value").string_val if op.type == "Const" else ()
        if text := next(filter(_FORMATTED.search, texts), None):
            raise ArgumentError(
                f"{role} has formatted a tensor that stands for all examples, so each would get "
                f"the text {text!r:.120}. {_HINT} In TensorFlow, use tf.strings.join."
            )
    names = getattr(getattr(code_of(function), "__code__", None), "co_names", ())
    asks_python = not {"isinstance", "str", "type", "repr"}.isdisjoint(names)
    if asks_python and ops and all(op.type != "Placeholder" for op in ops):
        logging.warning(
            "%s gives the same result for every example. TensorFlow has traced it, so isinstance "
            "and str saw a tensor, and no value. %s",
            *(role, _HINT),
        )
