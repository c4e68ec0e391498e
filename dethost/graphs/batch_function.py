"""Running a Loader's `batch_fn` as a TensorFlow graph."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Function, as_batch, check_parameters, unpacked
from dethost.errors import ArgumentError
from dethost.graphs.decoders import is_fixed
from dethost.graphs.example_graph import as_tensors
from dethost.graphs.runtime import on_cpu, trace_function, with_autograph
from dethost.graphs.tracing import ProcessOptions, tensor_spec, to_numpy
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree

# Tracing raises these whatever the batch's leading axes are.
_ERRORS_OF_ANY_SHAPE = (
    AttributeError,
    KeyError,
    NameError,
    NotImplementedError,
    TypeError,
    ArgumentError,
)


class _Trace(NamedTuple):
    """A concrete function from leaves to leaves, and the structure of its result."""

    function: Any
    structure: Tree


class TracedBatchFunction:
    """The `BatchFunction` for TensorFlow code. It is traced once for each shape of batch."""

    def __init__(self, function: Function, allow_stateful: bool) -> None:
        self._function = function
        self._options = ProcessOptions("batch_fn", allow_stateful=allow_stateful)
        self._lock = threading.Lock()
        self._traces: dict[tuple[ArraySpec, ...], _Trace] = {}

    def check(self, row: Tree, batch_size: int) -> None:
        """Raises what every batch of such rows would, on any host count and `batch_dims`."""
        check_parameters(self._function, row)
        errors = {}
        for axes in [(None,), (batch_size,), (1, batch_size)]:
            specs = [ArraySpec((*axes, *leaf.shape[1:]), leaf.dtype) for leaf in trees.leaves(row)]
            try:
                trace = self._trace(trees.structure_of(row), specs)
            except ArgumentError as error:
                errors[axes] = error
            else:
                self._options.refuse_stateful(trace.function)
                return
        # After any other error it may still fit a host's axes, on which `iterate` tries it.
        causes = [error.__cause__ or error for error in errors.values()]
        if all(isinstance(cause, _ERRORS_OF_ANY_SHAPE) for cause in causes):
            raise errors[(batch_size,)]

    def outline(self, batch: Tree) -> Tree | None:
        """Returns zeros in the form of the result, if its shapes are known without running."""
        with on_cpu():
            trace = self._trace_for(batch)
        specs = list(map(tf.type_spec_from_value, trace.function.structured_outputs))
        if not all(map(is_fixed, specs)):
            return None
        zeros = [
            np.broadcast_to(np.zeros((), spec.dtype.as_numpy_dtype), spec.shape) for spec in specs
        ]
        return trees.unflatten(trace.structure, zeros)

    def __call__(self, batch: Tree) -> Tree:
        with on_cpu():
            function, structure = self._trace_for(batch)
            dtypes = (spec.dtype for spec in function.structured_input_signature[0])
            results = function(*map(tf.constant, trees.leaves(batch), dtypes))
            return trees.unflatten(structure, map(to_numpy, results))

    def _trace_for(self, batch: Tree) -> _Trace:
        specs = tuple(ArraySpec(leaf.shape, leaf.dtype) for leaf in trees.leaves(batch))
        with self._lock:
            if specs not in self._traces:
                trace = self._trace(trees.structure_of(batch), specs)
                self._options.refuse_stateful(trace.function)
                self._traces[specs] = trace
            return self._traces[specs]

    def _trace(self, structure: Tree, specs: Sequence[ArraySpec]) -> _Trace:
        result_structures = []

        def call(*leaves: Any) -> list[Any]:
            batch = trees.unflatten(structure, leaves)
            result = with_autograph(self._function, *unpacked(batch))
            result = as_tensors(as_batch(result))
            result_structures.append(trees.structure_of(result))
            return trees.leaves(result)

        function = self._options.trace(lambda: trace_function(call, *map(tensor_spec, specs)))
        return _Trace(function, result_structures[-1])
