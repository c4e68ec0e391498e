"""Calling a Loader's `batch_fn` on NumPy batches."""

from typing import Protocol

from dethost.batching.calling import Function, code_of, refuse_key_for_batches, takes, unpacked
from dethost.batching.columns import as_array
from dethost.batching.owning import owner_of
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.trees import Tree


class BatchFunction(Protocol):
    def check(self, row: Tree, batch_size: int) -> None:
        """Raises what every batch of such rows would, on any host count and `batch_dims`."""

    def outline(self, batch: Tree) -> Tree | None:
        """Returns a stand-in for the result, if its shapes are known without running."""

    def __call__(self, batch: Tree) -> Tree: ...


def check_parameters(function: Function, batch: Tree) -> None:
    count = len(unpacked(batch))
    refuse_key_for_batches(function, count)
    if not takes(function, count):
        raise ArgumentError(
            f"batch_fn cannot be called with {count} argument{'s' * (count > 1)}. It gets the "
            "batch, or, if that is a plain tuple, its items, the mask included."
        )


def as_batch(result: Tree) -> Tree:
    if result is None:
        raise ArgumentError("batch_fn returned None. It must return the batch.")
    return trees.tupled(tuple(result) if isinstance(result, list) else result)


class PythonBatchFunction:
    def __init__(self, function: Function) -> None:
        self._function, self._owner = function, owner_of(code_of(function))

    def check(self, row: Tree, batch_size: int) -> None:
        check_parameters(self._function, row)

    def outline(self, batch: Tree) -> None:
        return None

    def __call__(self, batch: Tree) -> Tree:
        result = self._owner.call(self._function, *unpacked(batch))
        return trees.map_leaves(as_array, as_batch(result))
