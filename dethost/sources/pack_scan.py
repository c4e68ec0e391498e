"""Packing any source: one scan finds the lengths, and a slice costs its whole example."""

import array
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.batching.columns import as_array, cast_lossless
from dethost.batching.failures import RowError
from dethost.batching.processors import Processed, examples_of, no_keys
from dethost.batching.raw import RawBatch
from dethost.batching.slices import (
    PACK_TYPES,
    FeatureSpecs,
    PackedFeatures,
    Slicer,
    Slices,
    describe_unequal,
)
from dethost.batching.spec import ArraySpec, TypeInference
from dethost.errors import ArgumentError, ExampleError
from dethost.planning.packing import PackRules
from dethost.sources import scanning
from dethost.sources.reader import PROBED_ROWS, Reader, is_damage, process_rows
from dethost.util import trees
from dethost.util.progress import progress
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, runs

_BYTES_AT_ONCE = 16 << 20
_GUESSED_EXAMPLE_BYTES = 16 << 10
_GUESSED_TOKEN_BYTES = 8


class ScanningSlicer(Slicer):
    """Reads every example once when it is made, and keeps only the lengths."""

    def __init__(self, reader: Reader, rules: PackRules) -> None:
        if not len(reader):
            raise ArgumentError("The source is empty, so the features to pack are unknown.")
        self._reader = reader
        self._rules = rules
        specs = _infer_specs(reader, rules)
        self.features = PackedFeatures.among(specs, rules)
        lacking = self.features.lacking(rules)
        if lacking:
            raise ArgumentError(
                f"pack finds {lacking} among the features {list(map(trees.name_of, specs))}. Text "
                "must be turned into tokens first, with prepare or map."
            )
        self._length_columns = self.features.length_columns(rules)
        # For each column of lengths, a feature that has that length.
        self._measured = [self._length_columns.index(n) for n in range(len(rules.capacities))]
        self._lengths = self._scan()

    def _scan(self) -> np.ndarray:
        reader = self._reader
        lengths = array.array("q")
        with progress("Measuring", len(reader), " examples") as bar:
            for index, example in enumerate(scanning.examples(reader, range(len(reader)))):
                try:
                    values = self._values(example, may_widen=True)
                except ValueError as error:
                    raise ExampleError(
                        f"At {reader.provenance.describe(index)}: {error}."
                    ) from None
                lengths.extend(len(values[feature]) for feature in self._measured)
                bar.update()
        table = np.reshape(lengths, (len(reader), -1))
        return table.astype(np.min_scalar_type(table.max()))

    def _values(self, example: Tree, *, may_widen: bool = False) -> list[np.ndarray]:
        """Returns the packed features, or raises a ValueError."""
        found = dict(PACK_TYPES.features(example))
        values = []
        lengths = {}
        for path, spec in self.features.specs.items():
            try:
                if path not in found:
                    raise ValueError("it is missing, but the first example has it")
                values.append(self._conform(path, found.pop(path), may_widen))
            except (ValueError, TypeError) as error:
                raise ValueError(
                    f"the feature {trees.name_of(path)!r} cannot be packed: {error}. Give it one "
                    "type in all examples, leave it out with map, or filter this one out"
                ) from None
            if spec.shape:
                lengths[path] = len(values[-1])
        if self._rules.names is None and len(set(lengths.values())) > 1:
            raise ValueError(describe_unequal(lengths))
        if found:
            _refuse_further(found, self._rules)
        return values

    def _conform(self, path: Path, value: Any, may_widen: bool) -> np.ndarray:
        specs = self.features.specs
        try:
            return _conform(value, specs[path])
        except ValueError:
            # As when JSON has 1 in its first line, and 0.5 in a later one.
            other = PACK_TYPES.type_of(path, value)
            dtype = specs[path].dtype
            if not (may_widen and other and {other.dtype.kind, dtype.kind} <= set("iuf")):
                raise
            widened = dataclasses.replace(specs[path], dtype=np.result_type(other.dtype, dtype))
            conformed = _conform(value, widened)
            specs[path] = widened
            return conformed

    def lengths(self, indices: Ints) -> Ints:
        return self._lengths[indices].astype(np.int64)

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        order = indices.argsort(kind="stable")
        distinct, places = zip(*runs(indices[order]), strict=True)
        rows = order.tolist()
        bounds = list(zip(starts.tolist(), (starts[:, None] + lengths).tolist(), strict=True))
        by_row: list[Any] = [None] * len(indices)
        failures = []
        for run, values in zip(places, self._read(np.array(distinct)), strict=True):
            for row in rows[run]:
                if isinstance(values, RowError):
                    failures.append(values.at(row))
                    by_row[row] = self._zeros(lengths[row])
                else:
                    by_row[row] = self._cut(values, *bounds[row])
        return Slices([np.concatenate(column) for column in zip(*by_row, strict=True)], failures)

    def _cut(self, values: list[np.ndarray], start: int, stops: list[int]) -> list[np.ndarray]:
        pieces = []
        for value, column in zip(values, self._length_columns, strict=True):
            if column is None:
                pieces.append(value[None])
            elif stops[column] - start == len(value):
                pieces.append(value)
            else:  # A copy, so that a piece does not keep a long example alive.
                pieces.append(value[start : stops[column]].copy())
        return pieces

    def _zeros(self, lengths: Ints) -> list[np.ndarray]:
        features = zip(self.features.specs.values(), self._length_columns, strict=True)
        return [
            np.zeros((1 if column is None else lengths[column], *spec.item_shape), spec.dtype)
            for spec, column in features
        ]

    def _read(self, indices: Ints) -> Iterator[list[np.ndarray] | RowError]:
        """Yields each example's packed features or its failure, a few megabytes at a time."""
        example_bytes = self._reader.facts.example_bytes or _GUESSED_EXAMPLE_BYTES
        sizes = _GUESSED_TOKEN_BYTES * self.lengths(indices).sum(axis=1) + example_bytes
        for _, run in runs(sizes.cumsum() // _BYTES_AT_ONCE):
            measured = self._lengths[indices[run]].tolist()
            for example, expected in zip(self._decode(indices[run]), measured, strict=True):
                yield example if isinstance(example, RowError) else self._check(example, expected)

    def _decode(self, indices: Ints) -> Iterator[Tree]:
        """Yields each example, or its failure."""
        reader = self._reader
        raw = reader.read(indices)

        def decode(part: RawBatch, rows: Ints) -> Processed:
            return reader.decoder.run(part, no_keys(len(rows)))

        for outcome in process_rows(reader, indices, raw, decode):
            if not isinstance(outcome, RowError):
                yield from examples_of(outcome[1])
            elif outcome.row is None:
                raise outcome.named(f"At or soon after {reader.provenance.describe(indices[0])}")
            else:
                outcome.is_damage = is_damage(reader, outcome, raw)
                yield outcome

    def _check(self, example: Tree, expected: list[int]) -> list[np.ndarray] | RowError:
        """Returns the packed features, if they are as the scan found them."""
        try:
            values = self._values(example)
        except ValueError as error:
            return RowError(None, f"{error}.")
        lengths = [len(values[feature]) for feature in self._measured]
        if lengths == expected:
            return values
        return RowError(
            None,
            f"it had the length {expected} when it was packed, and now has {lengths}. A source "
            "must give the same example each time. Draw random numbers in the Loader's "
            "preprocess_fn.",
        )


def _infer_specs(reader: Reader, rules: PackRules) -> FeatureSpecs:
    """Goes by the first example. An empty list has no dtype, so later ones tell that."""
    examples = scanning.examples(reader, range(len(reader)))
    inference = TypeInference(PACK_TYPES, next(examples))

    def typed() -> FeatureSpecs:
        return {path: inference.types.get(path) for path in inference.first}

    def suffices() -> bool:
        return not PackedFeatures.among(typed(), rules).lacking(rules)

    for number, example in enumerate(() if inference.is_complete else examples):
        inference.add(example)
        if inference.is_complete or (number >= PROBED_ROWS and suffices()):
            break
    # Lists that are always empty count only where there is nothing else.
    return typed() if suffices() else inference.result()


def _conform(value: Any, spec: ArraySpec) -> np.ndarray:
    """Returns the value as the spec has it, and raises a ValueError if that would change it."""
    assert spec.shape is not None
    given = as_array(value)
    if spec.shape and given.shape[:1] == (0,):
        return np.zeros((0, *spec.item_shape), spec.dtype)
    has_shape = given.ndim == len(spec.shape) and given.shape[1:] == spec.shape[1:]
    cast = cast_lossless(given, spec.dtype) if has_shape else None
    if cast is None or (spec.dtype == object and not isinstance(value, str | bytes)):
        kind = spec.holds.__name__ if spec.dtype == object else f"{spec.dtype}{list(spec.shape)}"
        axis = ", of which only the first axis may vary" if len(spec.shape) > 1 else ""
        raise ValueError(f"it holds {value!r:.80}, where the first examples have {kind}{axis}")
    return cast


def _refuse_further(others: dict[Path, Any], rules: PackRules) -> None:
    """Refuses a feature that rows would hold if the first example had it."""
    kinds = object if rules.max_segments else list | tuple | np.ndarray
    specs = {
        path: PACK_TYPES.type_of(path, value)
        for path, value in others.items()
        if isinstance(value, kinds) and not PACK_TYPES.is_untyped(value)
    }
    packable = PackedFeatures.among(specs, rules).specs if specs else {}
    if packable:
        path = next(iter(packable))
        raise ValueError(
            f"it has {others[path]!r:.80} in {trees.name_of(path)!r}, where the first example has "
            "None, nothing or something else. Give that feature one type in all examples, or leave "
            "it out with map"
        )
