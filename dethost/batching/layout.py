"""The one shape that every example takes in a batch, and how examples are fitted into it."""

import array
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import (
    Column,
    Columns,
    Ragged,
    as_array,
    as_ragged,
    cast_lossless,
    column_of,
    in_dtype,
    rows_of,
    wider,
)
from dethost.batching.failures import RowError
from dethost.batching.padding import Padding, PadRule, rules_for
from dethost.batching.spec import ArraySpec, ExampleSpec, TypeInference, TypePolicy
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.trees import Path, Tree

NOTHING_RETURNED = (
    "preprocess_fn must return the example. To leave examples out, use source.filter(predicate)."
)
_TYPED = (np.ndarray, np.generic)
_MAKE_ALIKE = "Make them alike with map, pack, preprocess_fn or Padding.shapes."


class Leaf(NamedTuple):
    """One feature of a batch: the shape and dtype of a row, and what its padding holds."""

    path: Path
    rule: PadRule
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: np.ndarray

    def filled(self, rows: int) -> np.ndarray:
        """Returns rows that are all padding."""
        return np.full((rows, *self.shape), self.fill, self.dtype)

    def with_dtype(self, dtype: np.dtype[Any]) -> "Leaf":
        if dtype == self.dtype:
            return self
        return self._replace(dtype=dtype, fill=self.rule.fill(dtype))

    def with_length(self, length: int) -> "Leaf":
        """Returns the leaf with its first axis padded to this length."""
        shape = (length, *self.shape[1:])
        return self._replace(shape=shape, rule=self.rule._replace(shape=shape))

    def convert(self, value: Any) -> np.ndarray:
        """Returns the value in this leaf's dtype, and raises a ValueError if that changes it."""
        given = as_array(value)
        cast = cast_lossless(given, self.dtype)
        if cast is None:
            raise ValueError(
                f"it has the dtype {given.dtype}, and that of index 0 {self.dtype}. Give all "
                "examples one type, as a dethost.numpy_fn can"
            )
        if cast.ndim != len(self.shape):
            raise ValueError(f"it has the shape {cast.shape}, where {self.shape} is expected")
        return cast

    def plain_column(self, values: list[Any]) -> Column | None:
        """Joins values that all have this leaf's dtype and rank, or else returns None."""
        kinds = set(map(type, values))
        rank = len(self.shape)
        if kinds == {np.ndarray} and self.dtype != object:
            is_alike = {(value.dtype, value.ndim) for value in values} == {(self.dtype, rank)}
            return column_of(values) if is_alike else None
        if kinds == {list} and rank == 1:
            elements = self._join_lists(values)
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            return None if elements is None else Ragged(elements, lengths[:, None])
        return None if rank else self._join_scalars(values)

    def _join_lists(self, lists: list[list[Any]]) -> np.ndarray | None:
        if self.dtype != np.int64:
            return self._join_scalars(list(itertools.chain.from_iterable(lists)))
        # Token ids. Unlike NumPy, this refuses floats and strings without a further pass.
        integers = array.array("q")
        try:
            for elements in lists:
                integers.fromlist(elements)
        except (TypeError, OverflowError):
            return None
        return np.array(integers, self.dtype)

    def _join_scalars(self, values: list[Any]) -> np.ndarray | None:
        if not set(map(type, values)) <= _scalar_types(self.dtype):
            return None
        try:
            return np.fromiter(values, self.dtype, len(values))
        except OverflowError:
            return None

    def pad(self, column: Column) -> np.ndarray:
        """Returns the column in this leaf's shape and dtype. A misfit is a `RowError`."""
        if not isinstance(column, Ragged):
            column = in_dtype(column, self.dtype, self.rule.name)
            if column.shape[1:] == self.shape:
                return np.asarray(column)
            column = as_ragged(column)
        self._check_shapes(column.shapes)
        if column.values.dtype != self.dtype:
            column = column._replace(values=self._cast_values(column))
        count = len(column.shapes)
        if column.values.size == count * np.prod(self.shape):
            return np.reshape(column.values, (count, *self.shape))
        batch = self.filled(count)
        is_left = self.rule.is_left
        if len(self.shape) == 1:
            # Narrow integers compare several times as fast.
            places = np.arange(self.shape[0], dtype=np.min_scalar_type(self.shape[0]))
            distances = places[::-1].copy() if is_left else places
            batch[distances < column.shapes.astype(places.dtype)] = column.values
        else:
            for target, row in zip(batch, rows_of(column), strict=True):
                starts = np.subtract(self.shape, row.shape) if is_left else [0] * row.ndim
                target[tuple(map(slice, starts, np.add(starts, row.shape)))] = row
        return batch

    def _cast_values(self, column: Ragged) -> np.ndarray:
        values = cast_lossless(column.values, self.dtype)
        if values is not None:
            return values
        fits = [cast_lossless(row, self.dtype) is not None for row in rows_of(column)]
        raise RowError(
            fits.index(False),
            f"the feature {self.rule.name!r} has the dtype {column.values.dtype}, and that of "
            f"index 0 {self.dtype}. Give all examples one type.",
        )

    def _check_shapes(self, shapes: np.ndarray) -> None:
        name = self.rule.name
        is_padded = self.rule.shape is not None
        is_unfit: Any = np.ones(len(shapes), bool)
        if shapes.shape[1] == len(self.shape):
            is_unfit = (shapes > self.shape if is_padded else shapes != self.shape).any(axis=1)
        if not is_unfit.any():
            return
        row = int(is_unfit.argmax())
        problem = f"the feature {name!r} has the shape {shapes[row].tolist()}"
        if is_padded:
            raise RowError(
                row,
                f"{problem}, which does not fit Padding.shapes={list(self.shape)}. Raise that, or "
                "cut or filter long examples. For a bucket, Buckets(shapes=...) overrides it.",
            )
        problem += f", and that of index 0 {list(self.shape)}."
        raise RowError(row, f"{problem} {_advise_padding(name)}")

    def __str__(self) -> str:
        return f"{'text' if self.dtype == object else self.dtype}{list(self.shape)}"


class Layout(NamedTuple):
    """The structure of an example in a batch, and each of its leaves. It is the same on all hosts.

    Its methods raise a `RowError` for an example that does not fit.
    """

    structure: Tree
    leaves: list[Leaf]

    def fit(self, processed: Columns | list[Tree]) -> list[np.ndarray]:
        """Returns one padded array for each leaf."""
        if isinstance(processed, Columns) and self._has_order_of(processed.structure):
            columns = processed.columns
        else:
            examples = list(processed.examples()) if isinstance(processed, Columns) else processed
            columns = self._flat_columns(examples) or self._columns(examples)
        return [leaf.pad(column) for leaf, column in zip(self.leaves, columns, strict=True)]

    def _has_order_of(self, structure: Tree) -> bool:
        return [path for path, _ in trees.flatten(structure)] == [leaf.path for leaf in self.leaves]

    def _columns(self, examples: list[Tree]) -> list[Column]:
        return list(map(column_of, zip(*self.arrays(examples), strict=True)))

    def _flat_columns(self, examples: list[Tree]) -> list[Column] | None:
        """Returns what `_columns` would, if the examples are flat dicts that need no conversion."""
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

    def arrays(self, examples: Iterable[Tree]) -> list[list[np.ndarray]]:
        """Returns the leaves of each Python example, in this layout's order and dtypes."""
        nodes = trees.registered_nodes(self.structure)
        paths = {leaf.path for leaf in self.leaves}
        rows = []
        for row, example in enumerate(examples):
            rows.append(self._arrays_of(row, example, paths))
            if nodes and trees.registered_nodes(example) != nodes:
                raise RowError(
                    row,
                    f"its classes and static fields are {trees.registered_nodes(example)}, but "
                    f"index 0 has {nodes}. A batch can hold only one value of a static field.",
                )
        return rows

    def _arrays_of(self, row: int, example: Tree, paths: set[Path]) -> list[np.ndarray]:
        values = dict(trees.flatten(example))
        if values.keys() != paths:
            names = list(map(trees.name_of, values))
            problem = f"it has the features {names}, but index 0 has {self.names}."
            hints = _advise_on_none("It", example) + _advise_on_none("Index 0", self.structure)
            raise RowError(row, problem + hints)
        arrays = []
        for leaf in self.leaves:
            try:
                arrays.append(leaf.convert(values[leaf.path]))
            except (ValueError, TypeError) as error:
                problem = f"the feature {leaf.rule.name!r} does not fit a batch: {error}"
                raise RowError(row, problem) from error
        return arrays

    @property
    def names(self) -> list[str]:
        return [leaf.rule.name for leaf in self.leaves]

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    def with_shapes_of(self, other: "Layout") -> "Layout":
        """Returns this layout's structure and dtypes, with the shapes of one that it has merged."""
        by_path = {leaf.path: leaf for leaf in other.leaves}
        return Layout(self.structure, [by_path[x.path].with_dtype(x.dtype) for x in self.leaves])

    def made_up_row(self, value: int | None) -> list[np.ndarray]:
        """Returns one row with `value` for every number. Strings, and all with None, are filler."""
        return [
            leaf.filled(1)
            if value is None or leaf.dtype.kind not in "biufc"
            else np.full((1, *leaf.shape), value, leaf.dtype)
            for leaf in self.leaves
        ]

    def widened(self, example: Tree) -> "Layout":
        """Makes room for the dtypes of an example's arrays, where they are of the same kind."""
        dtypes = {path: x.dtype for path, x in trees.flatten(example) if isinstance(x, _TYPED)}
        leaves = []
        for leaf in self.leaves:
            dtype = wider(leaf.dtype, dtypes.get(leaf.path, leaf.dtype))
            leaves.append(leaf if dtype is None else leaf.with_dtype(dtype))
        return Layout(self.structure, leaves)


def layout_of(example: ExampleSpec, padding: Padding) -> Layout | None:
    """Returns the layout for examples of this spec, or None if only an example can tell a shape."""
    paths = [path for path, _ in trees.flatten(example.structure)]
    rules = rules_for(padding, example.structure)
    leaves = []
    for path, rule, spec in zip(paths, rules, example.specs, strict=True):
        shape = rule.target(spec.shape)
        if shape is None:
            continue
        if None in shape:
            raise ArgumentError(
                f"The feature {rule.name!r} has the variable shape {list(shape)}. "
                f"{_advise_padding(rule.name)}"
            )
        fixed = tuple(dim or 0 for dim in shape)
        leaves.append(Leaf(path, rule, fixed, spec.dtype, fill_for(rule, spec)))
    return Layout(example.structure, leaves) if len(leaves) == len(paths) else None


def fill_for(rule: PadRule, spec: ArraySpec) -> np.ndarray:
    """Returns the rule's fill value. By default, text is filled with text, and bytes with bytes."""
    fill = rule.fill(spec.dtype)
    return np.array("", object) if issubclass(spec.holds, str) and fill == b"" else fill


class _BatchTypes(TypePolicy[ArraySpec]):
    """Every leaf of a tree is an array."""

    def is_untyped(self, value: Any, *, is_first: bool) -> bool:
        # An empty list has no dtype, and NumPy's guess of float64 would spread to every batch.
        if isinstance(value, list) and not value:
            return True
        if is_first:
            return False
        return trees.children(value) is not None or getattr(value, "size", None) == 0

    def type_of(self, path: Path, value: Any) -> ArraySpec:
        try:
            return ArraySpec.of(as_array(value))
        except ValueError as error:
            problem = f"the feature {trees.name_of(path)!r} is no rectangular array: {error}"
            raise RowError(0, problem) from error


def layout_like(examples: Iterable[Tree], padding: Padding) -> Layout:
    """Returns the layout of the first example. The others are read only to learn a dtype."""
    remaining = iter(examples)
    first = next(remaining)
    inference = TypeInference(_BatchTypes(), first)
    if not inference.first:
        hint = _advise_on_none("It", first) if first else f" {NOTHING_RETURNED}"
        raise RowError(0, f"it is {first!r}.{hint}")
    empty = inference.first.keys() - inference.types.keys()
    inference.complete(remaining)
    specs = inference.result()
    for path in empty:
        shape = specs[path].shape or ()
        specs[path] = dataclasses.replace(specs[path], shape=(0, *shape[1:]))
    for rule in rules_for(padding, first):
        if None in (rule.shape or ()):
            hint = _advise_padding(rule.name)
            raise ArgumentError(f"Padding.shapes leaves {rule.name!r} open. {hint}")
    layout = layout_of(ExampleSpec(trees.structure_of(first), list(specs.values())), padding)
    assert layout is not None
    return layout


def merge_layouts(layouts: Mapping[str, Layout], *, any_shapes: bool = False) -> Layout:
    """Returns one layout for sources by name: the first one's, with the widest of each dtype."""
    (first, layout), *others = layouts.items()
    # Each leaf with the source that gave it its dtype.
    leaves = {leaf.path: (first, leaf) for leaf in layout.leaves}
    for name, other in others:
        if leaves.keys() != {leaf.path for leaf in other.leaves}:
            raise ArgumentError(
                f"The source {first!r} has the features {layout.names}, but {name!r} has "
                f"{other.names}. {_MAKE_ALIKE}"
            )
        for leaf in other.leaves:
            holder, known = leaves[leaf.path]
            dtype = wider(known.dtype, leaf.dtype)
            if dtype is None or not (any_shapes or leaf.shape == known.shape):
                raise ArgumentError(
                    f"The feature {leaf.rule.name!r} is {known} in the source {holder!r}, but "
                    f"{leaf} in {name!r}. {_MAKE_ALIKE}"
                )
            if dtype != known.dtype:
                leaves[leaf.path] = name, known.with_dtype(dtype)
    return Layout(layout.structure, [leaf for _, leaf in leaves.values()])


def _scalar_types(dtype: np.dtype[Any]) -> set[type]:
    """Returns the types whose values become elements of this dtype as they are."""
    if dtype.kind == "O":
        return {str, bytes}
    if dtype.kind not in "biuf":
        return set()
    return {dtype.type, *(kind for kind in (bool, int, float) if np.dtype(kind) == dtype)}


def _advise_padding(name: str) -> str:
    return (
        "All hosts need one shape, so give it a fixed one, as in "
        f"padding=Padding(shapes={{{name!r}: [128]}}), or for each bucket in Buckets(shapes=...)."
    )


def _advise_on_none(subject: str, tree: Tree) -> str:
    names = _names_of_nones(tree)
    if not names:
        return ""
    return (
        f" {subject} has None (null) in {names}, which no array can hold. Replace that or filter "
        "it out, with a dethost.numpy_fn."
    )


def _names_of_nones(tree: Tree, path: Path = ()) -> list[str]:
    if tree is None:
        return [trees.name_of(path)]
    children = trees.children(tree) or ()
    return [name for key, child in children for name in _names_of_nones(child, (*path, key))]
