"""Arrays as a source of them describes and decodes them."""

import dataclasses
from typing import Any

import numpy as np

from dethost.batching.columns import Columns, RowError, as_array, cast_lossless, column_of
from dethost.batching.padding import Shape
from dethost.batching.raw import Arrays
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array. None marks what is not known before the array is made."""

    shape: Shape | None
    dtype: np.dtype[Any]
    # The type of the first element, which says what an array of objects holds.
    holds: type = dataclasses.field(default=bytes, compare=False, repr=False)

    @classmethod
    def of(cls, array: np.ndarray) -> "ArraySpec":
        return cls(array.shape, array.dtype, type(next(array.flat, None)))


@dataclasses.dataclass(frozen=True)
class ExampleSpec:
    """One array for each leaf. Where a spec leaves the shape open, each row is an array itself.

    It is also the processor that decodes them.
    """

    structure: Tree
    specs: list[ArraySpec]

    @property
    def names(self) -> list[str]:
        return [trees.name_of(path) for path, _ in trees.flatten(self.structure)]

    @property
    def known(self) -> tuple[Tree, list[ArraySpec]]:
        return self.structure, self.specs

    def run(self, arrays: Arrays, keys: UInt64s | None = None) -> Columns:
        columns = [
            _joined(array, spec, name) if spec.shape and None in spec.shape else array
            for array, spec, name in zip(arrays, self.specs, self.names, strict=True)
        ]
        return Columns(self.structure, columns)


def _joined(rows: np.ndarray, spec: ArraySpec, name: str) -> Any:
    typed = []
    for row, value in enumerate(rows):
        try:
            typed.append(_typed(as_array(value), spec))
        except ValueError as error:
            problem = f"the feature {name!r} does not fit the other rows: {error}"
            raise RowError(row, problem) from error
    return column_of(typed)


def _typed(array: np.ndarray, spec: ArraySpec) -> np.ndarray:
    rank = len(spec.shape or ())
    if array.shape == (0,):  # An empty list has neither a dtype nor a rank.
        return np.zeros((0,) * rank, spec.dtype)
    is_safe = not array.size or np.can_cast(array.dtype, spec.dtype)
    if not is_safe or array.ndim != rank or (typed := cast_lossless(array, spec.dtype)) is None:
        raise ValueError(
            f"it has the dtype {array.dtype} and {array.ndim} axes, and the first has {spec.dtype} "
            f"and {rank}. Give all rows one dtype and rank."
        )
    return typed
