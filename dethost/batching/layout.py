"""The one shape that every example takes in a batch, and how examples are fitted into it."""

import array
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import (
    Column,
    Columns,
    Ragged,
    RowError,
    as_array,
    as_ragged,
    cast_lossless,
    column_of,
    in_dtype,
    rows_of,
    wider,
)
from dethost.batching.padding import Padding, PadRule, rules_for
from dethost.batching.spec import ArraySpec
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.trees import Path, Tree

NOTHING_RETURNED = (
    "preprocess_fn must return the example. To leave examples out, use source.filter(predicate)."
)


class Leaf(NamedTuple):
    path: Path
    rule: PadRule
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: np.ndarray

    def filled(self, rows: int) -> np.ndarray:
        return np.full((rows, *self.shape), self.fill, self.dtype)

    def converted(self, value: Any) -> np.ndarray:
        """Returns the value in this leaf's dtype, and raises a ValueError if that changes it."""
        given = as_array(value)
        if (exact := cast_lossless(given, self.dtype)) is None:
            raise ValueError(f"it has the dtype {given.dtype}, and that of index 0 {self.dtype}")
        if exact.ndim != len(self.shape):
            raise ValueError(f"it has the shape {exact.shape}, where {self.shape} is expected")
        return exact

    def plain_column(self, values: list[Any]) -> Column | None:
        """Joins values that all have this leaf's dtype and rank, or else returns None."""
        kinds, rank = set(map(type, values)), len(self.shape)
        if kinds == {np.ndarray} and self.dtype != object:
            is_alike = {(value.dtype, value.ndim) for value in values} == {(self.dtype, rank)}
            return column_of(values) if is_alike else None
        if kinds == {list} and rank == 1:
            column = self._elements(values)
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            return None if column is None else Ragged(column, lengths[:, None])
        return None if rank else self._scalars(values)

    def _elements(self, lists: list[list[Any]]) -> np.ndarray | None:
        if self.dtype != np.int64:
            return self._scalars(list(itertools.chain.from_iterable(lists)))
        # Token ids. Unlike NumPy, this refuses floats and strings without a pass of its own.
        integers = array.array("q")
        try:
            for elements in lists:
                integers.fromlist(elements)
        except (TypeError, OverflowError):
            return None
        return np.array(integers, self.dtype)

    def _scalars(self, values: list[Any]) -> np.ndarray | None:
        if not set(map(type, values)) <= _scalar_types(self.dtype):
            return None
        try:
            return np.fromiter(values, self.dtype, len(values))
        except OverflowError:
            return None

    def padded(self, column: Column) -> np.ndarray:
        if not isinstance(column, Ragged):
            column = in_dtype(column, self.dtype, self.rule.name)
            if column.shape[1:] == self.shape:
                return np.asarray(column)
            column = as_ragged(column)
        self._check(column.shapes)
        if column.values.dtype != self.dtype:
            column = column._replace(values=self._converted_values(column))
        count = len(column.shapes)
        if column.values.size == count * np.prod(self.shape):
            return np.reshape(column.values, (count, *self.shape))
        batch = self.filled(count)
        if len(self.shape) == 1:
            batch[np.arange(self.shape[0]) < column.shapes] = column.values
        else:
            for target, row in zip(batch, rows_of(column), strict=True):
                target[tuple(map(slice, row.shape))] = row
        return batch

    def _converted_values(self, column: Ragged) -> np.ndarray:
        if (values := cast_lossless(column.values, self.dtype)) is not None:
            return values
        row = next(n for n, x in enumerate(rows_of(column)) if cast_lossless(x, self.dtype) is None)
        raise RowError(
            row,
            f"the feature {self.rule.name!r} has the dtype {column.values.dtype}, and that of "
            f"index 0 {self.dtype}. Give all examples one type.",
        )

    def _check(self, shapes: np.ndarray) -> None:
        name, is_padded = self.rule.name, self.rule.shape is not None
        unfit: Any = np.ones(len(shapes), bool)
        if shapes.shape[1] == len(self.shape):
            unfit = (shapes > self.shape if is_padded else shapes != self.shape).any(axis=1)
        if not unfit.any():
            return
        row = int(unfit.argmax())
        problem = f"the feature {name!r} has the shape {shapes[row].tolist()}"
        if is_padded:
            raise RowError(
                row,
                f"{problem}, which does not fit Padding.shapes={list(self.shape)}. Raise that, or "
                "cut or filter long examples.",
            )
        raise RowError(row, f"{problem}, and that of index 0 {list(self.shape)}. {_hint(name)}")


def _scalar_types(dtype: np.dtype[Any]) -> set[type]:
    """Returns the types whose values become elements of this dtype as they are."""
    if dtype.kind == "O":
        return {str, bytes}
    if dtype.kind not in "biuf":
        return set()
    return {dtype.type, *(kind for kind in (bool, int, float) if np.dtype(kind) == dtype)}


def _hint(name: str) -> str:
    return (
        "All hosts need one shape, so give it a fixed one, as in "
        f"padding=Padding(shapes={{{name!r}: [128]}})."
    )


def _nones(tree: Tree, path: Path = ()) -> list[str]:
    if tree is None:
        return [trees.name_of(path)]
    return [name for key, x in trees.children(tree) or () for name in _nones(x, (*path, key))]


def _about_none(tree: Tree, index: int | None = None) -> str:
    if not (names := _nones(tree)):
        return ""
    return (
        f" {'It' if index is None else f'Index {index}'} has None (null) in {names}, which no "
        "array can hold. Replace that or filter it out, with a dethost.numpy_fn."
    )


class Layout(NamedTuple):
    structure: Tree
    leaves: list[Leaf]

    def arrays(self, examples: Iterable[Tree]) -> list[list[np.ndarray]]:
        """Returns the leaves of each Python example, in this layout's order and dtypes."""
        nodes, rows = trees.registered_nodes(self.structure), []
        paths = {leaf.path for leaf in self.leaves}
        for row, example in enumerate(examples):
            rows.append(self._arrays(row, example, paths))
            if nodes and (own := trees.registered_nodes(example)) != nodes:
                problem = f"its classes and static fields are {own}, but index 0 has {nodes}."
                raise RowError(row, f"{problem} A batch can hold only one value of a static field.")
        return rows

    def _arrays(self, row: int, example: Tree, paths: set[Path]) -> list[np.ndarray]:
        values = dict(trees.flatten(example))
        if values.keys() != paths:
            own, first = list(map(trees.name_of, values)), [leaf.rule.name for leaf in self.leaves]
            problem = f"it has the features {own}, but index 0 has {first}."
            raise RowError(row, problem + _about_none(example) + _about_none(self.structure, 0))
        arrays = []
        for leaf in self.leaves:
            try:
                arrays.append(leaf.converted(values[leaf.path]))
            except (ValueError, TypeError) as error:
                problem = f"the feature {leaf.rule.name!r} does not fit a batch: {error}"
                raise RowError(row, problem) from error
        return arrays

    def made_up_row(self, value: int | None) -> list[np.ndarray]:
        """Returns one row with `value` for every number. Strings, and all with None, are filler."""
        return [
            leaf.filled(1)
            if value is None or leaf.dtype.kind not in "biufc"
            else np.full((1, *leaf.shape), value, leaf.dtype)
            for leaf in self.leaves
        ]

    def fit(self, processed: Columns | list[Tree]) -> list[np.ndarray]:
        """Returns one padded array for each leaf."""
        if isinstance(processed, Columns) and self._has_order_of(processed.structure):
            columns = processed.columns
        else:
            examples = list(processed.examples()) if isinstance(processed, Columns) else processed
            columns = self._flat_columns(examples) or self.columns(examples)
        return [leaf.padded(column) for leaf, column in zip(self.leaves, columns, strict=True)]

    def _has_order_of(self, structure: Tree) -> bool:
        return [path for path, _ in trees.flatten(structure)] == [leaf.path for leaf in self.leaves]

    def columns(self, examples: list[Tree]) -> list[Column]:
        return list(map(column_of, zip(*self.arrays(examples), strict=True)))

    def _flat_columns(self, examples: list[Tree]) -> list[Column] | None:
        """Returns what `columns` would, if the examples are flat dicts that need no conversion."""
        if not trees.is_flat_dict(self.structure) or set(map(type, examples)) != {dict}:
            return None
        if set(map(len, examples)) != {len(self.leaves)}:
            return None
        columns = []
        for leaf in self.leaves:
            column = leaf.plain_column([example.get(leaf.path[0]) for example in examples])
            if column is None:
                return None
            columns.append(column)
        return columns


def layout_of(structure: Tree, specs: Sequence[ArraySpec], padding: Padding) -> Layout | None:
    """Returns the layout for these leaves, or None if only an example can tell a shape."""
    leaves = []
    paths = (path for path, _ in trees.flatten(structure))
    for path, rule, spec in zip(paths, rules_for(padding, structure), specs, strict=True):
        shape = rule.target(spec.shape)
        if shape is not None and None in shape:
            raise ArgumentError(
                f"The feature {rule.name!r} has the variable shape {list(shape)}. "
                f"{_hint(rule.name)}"
            )
        if shape is not None:
            fixed = tuple(dim or 0 for dim in shape)
            fill = rule.fill(spec.dtype)
            if issubclass(spec.holds, str) and fill == b"":
                fill = np.array("", object)
            leaves.append(Leaf(path, rule, fixed, spec.dtype, fill))
    return Layout(structure, leaves) if len(leaves) == len(specs) else None


def layout_like(examples: Iterable[Tree], padding: Padding) -> Layout:
    """Returns the layout of the first example. The others are read only to learn a dtype."""
    remaining = iter(examples)
    first = next(remaining)
    values = dict(trees.flatten(first))
    if not values:
        hint = _about_none(first) if first else f" {NOTHING_RETURNED}"
        raise RowError(0, f"it is {first!r}.{hint}")
    specs = {path: _spec_of(path, value) for path, value in values.items()}
    # An empty list has no dtype, and NumPy's guess of float64 would spread to every batch.
    untyped = {path for path, value in values.items() if isinstance(value, list) and not value}
    while untyped and (example := next(remaining, None)) is not None:
        for path, value in trees.flatten(example):
            if path in untyped and np.size(value):
                shape = (0, *np.shape(value)[1:])
                specs[path] = dataclasses.replace(_spec_of(path, value), shape=shape)
                untyped.remove(path)
    for rule in rules_for(padding, first):
        if None in (rule.shape or ()):
            raise ArgumentError(f"Padding.shapes leaves {rule.name!r} open. {_hint(rule.name)}")
    layout = layout_of(trees.structure_of(first), list(specs.values()), padding)
    assert layout is not None
    return layout


def _spec_of(path: Path, value: Any) -> ArraySpec:
    try:
        return ArraySpec.of(as_array(value))
    except ValueError as error:
        problem = f"the feature {trees.name_of(path)!r} is no rectangular array: {error}"
        raise RowError(0, problem) from error


_TYPED = (np.ndarray, np.generic)
_HINT = "Make them alike with map, pack, preprocess_fn or Padding.shapes."


def merged(layouts: Mapping[str, Layout]) -> Layout:
    """Follows the first source, with the widest of each feature's dtypes. It names any misfit."""
    (first, layout), *others = layouts.items()
    leaves = {leaf.path: (first, leaf) for leaf in layout.leaves}
    for name, other in others:
        if leaves.keys() != {leaf.path for leaf in other.leaves}:
            own, theirs = ([leaf.rule.name for leaf in each.leaves] for each in (layout, other))
            raise ArgumentError(
                f"The source {first!r} has the features {own}, but {name!r} has {theirs}. {_HINT}"
            )
        for leaf in other.leaves:
            holder, known = leaves[leaf.path]
            if leaf.shape != known.shape or (dtype := wider(known.dtype, leaf.dtype)) is None:
                raise ArgumentError(
                    f"The feature {leaf.rule.name!r} is {_words(known)} in the source {holder!r}, "
                    f"but {_words(leaf)} in {name!r}. {_HINT}"
                )
            if dtype != known.dtype:
                leaves[leaf.path] = name, _as(known, dtype)
    return Layout(layout.structure, [leaf for _, leaf in leaves.values()])


def widened(layout: Layout, example: Tree) -> Layout:
    """Makes room for the dtypes of an example's arrays, where they are of the same kind."""
    dtypes = {path: x.dtype for path, x in trees.flatten(example) if isinstance(x, _TYPED)}
    leaves = []
    for leaf in layout.leaves:
        dtype = wider(leaf.dtype, dtypes.get(leaf.path, leaf.dtype))
        leaves.append(leaf if dtype is None else _as(leaf, dtype))
    return Layout(layout.structure, leaves)


def _as(leaf: Leaf, dtype: np.dtype[Any]) -> Leaf:
    return leaf if dtype == leaf.dtype else leaf._replace(dtype=dtype, fill=leaf.rule.fill(dtype))


def _words(leaf: Leaf) -> str:
    return f"{'text' if leaf.dtype == object else leaf.dtype}{list(leaf.shape)}"
