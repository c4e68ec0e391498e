"""Calling a Loader's `batch_fn` on NumPy batches."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dethost import trees
from dethost.errors import ArgumentError
from dethost.lazy import tf
from dethost.transform.calling import (
    Function,
    code_of,
    is_numpy_fn,
    refuse_key_for_batches,
    takes,
    unpacked,
)
from dethost.transform.columns import as_array
from dethost.transform.decoders import is_fixed
from dethost.transform.forms import ArraySpec
from dethost.transform.graph import as_tensors
from dethost.transform.owning import owner_of
from dethost.transform.runtime import on_cpu, with_autograph
from dethost.transform.traced import Settings, tensor_spec, to_numpy
from dethost.trees import Tree

# Tracing raises these whatever the batch's leading axes are.
_OF_ANY_SHAPE = (AttributeError, KeyError, NameError, NotImplementedError, TypeError, ArgumentError)


class BatchFunction(Protocol):
    def check(self, row: Tree, batch_size: int) -> None:
        """Raises what every batch of such rows would, on any host count and `batch_dims`."""

    def outline(self, batch: Tree) -> Tree | None:
        """Returns a stand-in for the result, if its shapes are known without running."""

    def __call__(self, batch: Tree) -> Tree: ...


def batch_function(function: Function, *, allow_stateful: bool) -> BatchFunction:
    return _Python(function) if is_numpy_fn(function) else _Traced(function, allow_stateful)


def _check_parameters(function: Function, batch: Tree) -> None:
    count = len(unpacked(batch))
    refuse_key_for_batches(function, count)
    if not takes(function, count):
        raise ArgumentError(
            f"batch_fn cannot be called with {count} argument{'s' * (count > 1)}. It gets the "
            "batch, or, if that is a plain tuple, its items, the mask included."
        )


def _returned(result: Tree) -> Tree:
    if result is None:
        raise ArgumentError("batch_fn returned None. It must return the batch.")
    return trees.tupled(tuple(result) if isinstance(result, list) else result)


class _Python:
    def __init__(self, function: Function) -> None:
        self._function, self._owner = function, owner_of(code_of(function))

    def check(self, row: Tree, batch_size: int) -> None:
        _check_parameters(self._function, row)

    def outline(self, batch: Tree) -> None:
        return None

    def __call__(self, batch: Tree) -> Tree:
        result = self._owner.call(self._function, *unpacked(batch))
        return trees.map_leaves(as_array, _returned(result))


class _Traced:
    """Traces the function once for each shape."""

    def __init__(self, function: Function, allow_stateful: bool) -> None:
        self._function = function
        self._settings = Settings("batch_fn", allow_stateful=allow_stateful)
        self._lock = threading.Lock()
        self._traces: dict[tuple[ArraySpec, ...], tuple[Any, Tree]] = {}

    def _trace(self, structure: Tree, specs: Sequence[ArraySpec]) -> tuple[Any, Tree]:
        """Returns the function from leaves to leaves, and the structure of its result."""
        structures = []

        def call(*leaves: Any) -> list[Any]:
            batch = trees.unflatten(structure, leaves)
            result = as_tensors(_returned(with_autograph(self._function, *unpacked(batch))))
            structures.append(trees.structure_of(result))
            return trees.leaves(result)

        function = self._settings.trace(
            lambda: tf.function(call, autograph=False).get_concrete_function(
                *map(tensor_spec, specs)
            )
        )
        return function, structures[-1]

    def check(self, row: Tree, batch_size: int) -> None:
        _check_parameters(self._function, row)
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
