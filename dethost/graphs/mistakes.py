"""Plain Python that TensorFlow traces without an error, and with a result that nobody meant."""

import re
from collections.abc import Iterator
from typing import Any

from absl import logging

from dethost.batching.calling import Function, code_of
from dethost.errors import ArgumentError

_FORMATTED = re.compile(rb"""Tensor\("[\w/.-]+:\d+", |<tf\.Tensor '[\w/.-]+:\d+' """)
_CURE = "If it is plain Python, wrap it in dethost.numpy_fn."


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
                f"the text {text!r:.120}. {_CURE} In TensorFlow, use tf.strings.join."
            )
    names = getattr(getattr(code_of(function), "__code__", None), "co_names", ())
    asks_python = not {"isinstance", "str", "type", "repr"}.isdisjoint(names)
    if asks_python and ops and all(op.type != "Placeholder" for op in ops):
        logging.warning(
            "%s gives the same result for every example. TensorFlow has traced it, so isinstance "
            "and str saw a tensor, and no value. %s",
            *(role, _CURE),
        )
