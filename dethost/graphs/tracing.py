"""Tracing users' functions, and values and errors on their way out of TensorFlow."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import Ragged
from dethost.batching.layout import NOTHING_RETURNED
from dethost.batching.padding import Padding
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Function, Preprocess, code_of, is_numpy_fn
from dethost.errors import ArgumentError, Error
from dethost.graphs import purity
from dethost.graphs.runtime import on_cpu
from dethost.util.lazy import require, tf

_NUMPY_FN_HINT = "If it is plain Python, wrap it in dethost.numpy_fn."
# AutoGraph's messages for a function that returns a value in only one branch.
_MISSING_RETURN = re.compile("return statement|'retval_")
# What `str` and `repr` make of a symbolic tensor.
_FORMATTED_TENSOR = re.compile(rb"""Tensor\("[\w/.-]+:\d+", |<tf\.Tensor '[\w/.-]+:\d+' """)


@dataclasses.dataclass(frozen=True)
class ProcessOptions:
    """A user's function with all that decides how it is run.

    Attributes:
        role: Names the function in messages.
        preprocess: The function. With None, examples are only decoded.
        padding: The shapes that the results will be padded to.
        allow_stateful: Whether to accept a function whose results cannot be repeated.
        doubts: The warnings about state that have been logged, so that each is logged once.
        excluded: The indices that must not be read, not even to learn the examples' types.
    """

    role: str
    preprocess: Preprocess | None = None
    padding: Padding = dataclasses.field(default_factory=Padding)
    allow_stateful: bool = False
    doubts: set[str] = dataclasses.field(default_factory=set)
    excluded: np.ndarray | None = None

    def __post_init__(self) -> None:
        # A `batch_fn` has options only if it is traced.
        is_unmarked = self.preprocess and not is_numpy_fn(self.preprocess.function)
        if is_unmarked or self.role == "batch_fn":
            require("tensorflow", f"Tracing {self.role}", _NUMPY_FN_HINT)

    def trace(self, make: Callable[[], Any]) -> Any:
        """Returns `make()`, which traces. If that fails, it raises an error with a hint."""
        try:
            with on_cpu():
                return make()
        except Error:
            raise
        except Exception as error:
            hint = _NUMPY_FN_HINT
            if self.role == "preprocess_fn" and _MISSING_RETURN.search(str(error)):
                hint = NOTHING_RETURNED
            raise ArgumentError(
                f"TensorFlow cannot trace {self.role}: {error_summary(error)}\n{hint}"
            ) from error

    def refuse_stateful(self, function: Any) -> None:
        """Raises if a traced function holds state, and warns if that cannot be ruled out."""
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


def graph_error_types() -> tuple[type[Exception], ...]:
    """Returns the types of the errors that running a graph raises."""
    # TensorFlow fails to decode its own message when that quotes a binary record.
    return tf.errors.OpError, UnicodeDecodeError


def error_summary(error: Exception) -> str:
    """Returns the one line of a TensorFlow error that gives its cause."""
    if isinstance(error, UnicodeDecodeError):
        return ascii(error.object[:200].decode(errors="replace"))
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, tf.errors.OpError):
        # The cause stands last, after the stack of the graph's construction.
        lines = [line for line in lines if not line.startswith(("[[", "[Op:"))]
    return lines[-1] if lines else type(error).__name__


def tensor_spec(spec: ArraySpec) -> Any:
    """Returns the `tf.TensorSpec` for an array. Objects are taken for strings."""
    return tf.TensorSpec(spec.shape, tf.string if spec.dtype == object else spec.dtype)


def to_numpy(value: Any) -> Any:
    """Converts an eager tensor or column. A ragged tensor or a dataset becomes a list."""
    if isinstance(value, Ragged):
        return Ragged(*map(to_numpy, value))
    if isinstance(value, tf.data.Dataset):
        return list(value.as_numpy_iterator())
    if isinstance(value, tf.RaggedTensor):
        return list(map(to_numpy, value))
    return np.asarray(value.numpy(), value.dtype.as_numpy_dtype)


def check_traced(graph: Any, function: Function, role: str) -> None:
    """Catches plain Python that was traced without an error, but saw tensors for values."""
    all_nodes = graph.as_graph_def().node
    live = purity.ancestors(all_nodes, [tensor.name for tensor in graph.outputs])
    nodes = [node for node in all_nodes if node.name in live]
    constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    for text in (text for constant in constants for text in constant.string_val):
        if _FORMATTED_TENSOR.search(text):
            raise ArgumentError(
                f"{role} has formatted a tensor that stands for all examples, so each would get "
                f"the text {text!r:.120}. {_NUMPY_FN_HINT} In TensorFlow, use tf.strings.join."
            )
    code = getattr(code_of(function), "__code__", None)
    names = set(getattr(code, "co_names", ()))
    inspects_values = names & {"isinstance", "str", "type", "repr"}
    ignores_input = nodes and all(node.op != "Placeholder" for node in nodes)
    if inspects_values and ignores_input:
        logging.warning(
            "%s gives the same result for every example. TensorFlow has traced it, so isinstance "
            "and str saw a tensor, and no value. %s",
            role,
            _NUMPY_FN_HINT,
        )
