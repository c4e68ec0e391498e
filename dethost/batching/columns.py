"""Examples held feature by feature, before they are padded."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.batching.copying import copy_example
from dethost.batching.failures import RowError
from dethost.util import trees
from dethost.util.trees import Tree

STRINGS = (str, bytes)
NUMBERS = (int, float, complex, np.number, np.bool_)


class Ragged(NamedTuple):
    """Arrays whose shapes may differ, as TensorFlow tensors or NumPy arrays.

    Attributes:
        values: The elements of all the arrays, flattened and laid end to end.
        shapes: An `int64[examples, rank]` with the shape of each.
    """

    values: Any
    shapes: Any


# A `Ragged`, or one array with the examples on its first axis.
Column: TypeAlias = Any


class Columns(NamedTuple):
    """Examples held feature by feature.

    Attributes:
        structure: A tree like one example. Only the order of its leaves counts, not their values.
        columns: A NumPy column for each of those leaves.
        has_one_size: Whether it is known that the source's other examples are no larger.
    """

    structure: Tree
    columns: list[Column]
    has_one_size: bool = False

    def examples(self) -> Iterator[Tree]:
        """Yields a copy of each example."""
        rows = zip(*map(_copied_rows, self.columns), strict=True)
        if trees.is_flat_dict(self.structure):
            return (dict(zip(self.structure, row, strict=True)) for row in rows)
        return (trees.unflatten(self.structure, row) for row in rows)


def _copied_rows(column: Column) -> Iterable[Any]:
    """Copies each row. Numbers and strings take a quicker way than `copy_example`."""
    if isinstance(column, Ragged):
        if column.values.dtype.kind in "biuf" and column.shapes.shape[1] == 1:
            stops = column.shapes.cumsum().tolist()
            return (column.values[row].copy() for row in map(slice, [0, *stops], stops))
    elif column.ndim > 1 and column.dtype != object:
        return map(np.array, column)
    elif column.ndim == 1 and (column.dtype.kind in "biuf" or holds_only(column, STRINGS)):
        return list(column)
    return map(copy_example, rows_of(column))


def rows_of(column: Column) -> list[Any]:
    """Returns each example's value. Arrays are views of the column."""
    if not isinstance(column, Ragged):
        return list(column)
    flat = np.split(column.values, column.shapes.prod(axis=1).cumsum()[:-1])
    return [row.reshape(shape)[()] for row, shape in zip(flat, column.shapes, strict=True)]


def column_of(rows: Sequence[np.ndarray]) -> Column:
    """Joins arrays of one dtype and rank."""
    shapes = [row.shape for row in rows]
    if len(set(shapes)) == 1:
        # `np.array` is quicker, but would nest arrays of objects.
        return np.stack(rows) if rows[0].dtype.kind == "O" else np.array(rows)
    return Ragged(np.concatenate(rows, axis=None), np.array(shapes, np.int64))


def as_ragged(array: np.ndarray) -> Ragged:
    shape = np.array(array.shape[1:], np.int64)
    return Ragged(array.ravel(), np.tile(shape, (len(array), 1)))


def as_array(leaf: Any) -> np.ndarray:
    """Converts a Python value. Strings get the dtype `object`, which keeps them whole."""
    try:
        array = np.asarray(leaf)
    except UnicodeDecodeError:  # Bytes beside text, which NumPy would decode.
        return np.asarray(leaf, object)
    if array.dtype.kind in "SUT":
        return np.asarray(leaf, object)
    if isinstance(leaf, list) and array.dtype == np.float64 and (abs(array) >= 2**53).any():
        # NumPy rounds large integers, such as hashes, that stand beside floats or each other.
        exact = np.asarray(leaf, object)
        if holds_only(exact, (int, np.integer)) and array.min() >= 0:
            return exact.astype(np.uint64)
        if ((exact != array) & ~np.isnan(array)).any():
            return exact
    return array


def cast_lossless(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
    """Returns the array in another dtype, or None if that would change a value."""
    if array.dtype == dtype:
        return array
    if not array.size:
        return array.astype(dtype)
    if dtype.kind == "O" or (array.dtype == object and not holds_only(array, NUMBERS)):
        return None
    try:
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            # Both ways, since a comparison of an integer with a float rounds the integer.
            same = (cast == array) & (cast.astype(array.dtype) == array)
    except (OverflowError, TypeError, ValueError):
        return None
    both_nan = (cast != cast) & (array != array)
    return cast if (same | both_nan).all() else None


def wider(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any] | None:
    """Returns a dtype that holds all values of both, if both are integers or both are floats."""
    if one == other:
        return one
    for kinds in ("iu", "f"):
        if one.kind in kinds and other.kind in kinds:
            dtype = np.result_type(one, other)
            return dtype if dtype.kind in kinds else None
    return None


def common_dtype(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the dtype for the numbers of both. Unlike `wider`, it may not hold them all."""
    dtype = np.result_type(one, other)
    # Integers beside uint64 ones are mostly hashes too, which a float would round.
    are_integers = one.kind in "iu" and other.kind in "iu"
    return np.dtype(np.uint64) if are_integers and dtype.kind == "f" else dtype


def narrowest(dtype: np.dtype[Any], arrays: Iterable[np.ndarray]) -> np.dtype[Any]:
    """Returns a smaller dtype of integers that holds these values of `dtype`, or else `dtype`."""
    if dtype.kind not in "iu":
        return dtype
    bounds = [int(bound) for x in arrays for bound in (x.min(initial=0), x.max(initial=0))]
    least = min(bounds, default=0)
    most = max(bounds, default=0)
    narrow = np.min_scalar_type(min(least, -most - 1) if least < 0 else most)
    return narrow if narrow.itemsize < dtype.itemsize and narrow.kind != "O" else dtype


def holds_only(array: np.ndarray, kinds: tuple[type, ...]) -> bool:
    """Looks at every element of an array of objects."""
    return all(issubclass(kind, kinds) for kind in set(map(type, array.flat)))


def in_dtype(column: np.ndarray, dtype: np.dtype[Any], name: str) -> np.ndarray:
    """Converts a column, or raises a `RowError` for the first row that this would change."""
    converted = cast_lossless(column, dtype)
    if converted is not None:
        return converted
    row = next(n for n in range(len(column)) if cast_lossless(column[n : n + 1], dtype) is None)
    problem = f"the feature {name!r} holds {column[row]!r:.80}, which is no {dtype} like index 0."
    raise RowError(row, f"{problem} Give all rows one type, or convert them in a numpy_fn.")
