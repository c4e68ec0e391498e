"""The three forms in which sources hand over examples."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.transform.columns import Stacked, as_array, column_of
from dethost.transform.padding import Shape
from dethost.trees import Tree

# What a source read: arrays with one row for each example.
Raw: TypeAlias = list[np.ndarray]
# Reads a source's first few examples, one at a time.
Firsts: TypeAlias = Callable[[], Iterator[Raw]]


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array. None marks what is not known before the array is made."""

    shape: Shape | None
    dtype: np.dtype[Any]
    holds_str: bool = dataclasses.field(default=False, compare=False, repr=False)

    @classmethod
    def of(cls, array: np.ndarray) -> "ArraySpec":
        return cls(array.shape, array.dtype, isinstance(next(array.flat, None), str))


class Failure(NamedTuple):
    """Stands in for an example that a sequence failed to give."""

    error: Exception


@dataclasses.dataclass(frozen=True)
class RecordForm:
    """One array of TFDS's serialized records."""

    info: Any
    decoders: Any
    as_supervised: bool


@dataclasses.dataclass(frozen=True)
class ArrayForm:
    """One array for each leaf. Where a spec leaves the shape open, each row is an array itself."""

    structure: Tree
    specs: list[ArraySpec]

    def stacked(self, raw: Raw) -> Stacked:
        columns = [
            _joined(array, spec) if spec.shape and None in spec.shape else array
            for array, spec in zip(raw, self.specs, strict=True)
        ]
        return Stacked(self.structure, columns)


def _joined(rows: np.ndarray, spec: ArraySpec) -> Any:
    typed = [array if array.size else array.astype(spec.dtype) for array in map(as_array, rows)]
    return column_of([array.astype(spec.dtype, casting="safe") for array in typed])


@dataclasses.dataclass(frozen=True)
class ObjectForm:
    """One array of Python examples."""


Form: TypeAlias = RecordForm | ArrayForm | ObjectForm
