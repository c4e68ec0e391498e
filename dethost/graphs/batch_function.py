"""Running a Loader's `batch_fn` as a TensorFlow graph."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Function, as_batch, check_parameters, unpacked
from dethost.errors import ArgumentError
from dethost.graphs.decoders import is_fixed
from dethost.graphs.example_graph import as_tensors
from dethost.graphs.runtime import on_cpu, with_autograph
from dethost.graphs.tracing import ProcessOptions, tensor_spec, to_numpy
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree

# Tracing raises these whatever the batch's leading axes are.
_OF_ANY_SHAPE = (AttributeError, KeyError, NameError, NotImplementedError, TypeError, ArgumentError)


class TracedBatchFunction:
    """Traces the function once for each shape."""

    def __init__(self, function: Function, allow_stateful: bool) -> None:
        self._function = function
        self._settings = ProcessOptions("batch_fn", allow_stateful=allow_stateful)
        self._lock = threading.Lock()
        self._traces: dict[tuple[ArraySpec, ...], tuple[Any, Tree]] = {}

    def _trace(self, structure: Tree, specs: Sequence[ArraySpec]) -> tuple[Any, Tree]:
        """Returns the function from leaves to leaves, and the structure of its result."""
        structures = []

        def call(*leaves: Any) -> list[Any]:
            batch = trees.unflatten(structure, leaves)
            result = as_tensors(as_batch(with_autograph(self._function, *unpacked(batch))))
            structures.append(trees.structure_of(result))
            return trees.leaves(result)

        function = self._settings.trace(
            lambda: tf.function(call, autograph=False).get_concrete_function(
                *map(tensor_spec, specs)
            )
        )
        return function, structures[-1]

    def check(self, row: Tree, batch_size: int) -> None:
        check_parameters(self._function, row)
        refusals = []
        for axes in [(None,), (batch_size,), (1, batch_size)]:
            specs = [ArraySpec((*axes, *leaf.shape[1:]), leaf.dtype) for leaf in trees.leaves(row)]
            try:
                function, _ = self._trace(trees.structure_of(row), specs)
            except ArgumentError as error:
                refusals.append(error)
            else:
                self._settings.refuse_stateful(function)
                return
        # Otherwise it may fit a host's own axes, on which `iterate` tries it.
        if all(isinstance(error.__cause__ or error, _OF_ANY_SHAPE) for error in refusals):
            raise refusals[1]

    def _traced(self, batch: Tree) -> tuple[Any, Tree]:
        specs = tuple(ArraySpec(leaf.shape, leaf.dtype) for leaf in trees.leaves(batch))
        with self._lock:
            if specs not in self._traces:
                function, structure = self._trace(trees.structure_of(batch), specs)
                self._settings.refuse_stateful(function)
                self._traces[specs] = function, structure
            return self._traces[specs]

    def outline(self, batch: Tree) -> Tree | None:
        with on_cpu():
            function, structure = self._traced(batch)
        specs = list(map(tf.type_spec_from_value, function.structured_outputs))
        if not all(map(is_fixed, specs)):
            return None
        zeros = (np.zeros((), spec.dtype.as_numpy_dtype) for spec in specs)
        return trees.unflatten(structure, map(np.broadcast_to, zeros, (s.shape for s in specs)))

    def __call__(self, batch: Tree) -> Tree:
        with on_cpu():
            function, structure = self._traced(batch)
            dtypes = (spec.dtype for spec in function.structured_input_signature[0])
            results = function(*map(tf.constant, trees.leaves(batch), dtypes))
            return trees.unflatten(structure, map(to_numpy, results))
