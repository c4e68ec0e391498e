"""Packing any source: one scan finds the lengths, and a slice costs its whole example."""

import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.batching.failures import RowError
from dethost.batching.processors import Processed, examples_of, no_keys
from dethost.batching.raw import RawBatch
from dethost.batching.slices import (
    PACK_TYPES,
    FeatureExtractor,
    FeatureSpecs,
    Slicer,
    Slices,
    has_typed_sequences,
    packed_features,
    specs_of,
)
from dethost.batching.spec import TypeInference
from dethost.errors import ArgumentError, ExampleError
from dethost.planning.packing import PackRules
from dethost.sources import scanning
from dethost.sources.reader import PROBED_ROWS, Reader, is_damage, process_rows
from dethost.util.progress import progress
from dethost.util.trees import Tree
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
        self.features = packed_features(_infer_specs(reader, rules), rules)
        self._extractor = FeatureExtractor(self.features, rules)
        self._length_columns = self.features.length_columns(rules)
        self._lengths = self._scan()

    def _scan(self) -> np.ndarray:
        reader = self._reader
        lengths = array.array("q")
        with progress("Measuring", len(reader), " examples") as bar:
            for index, example in enumerate(scanning.examples(reader, range(len(reader)))):
                try:
                    values = self._extractor.values(example, may_widen=True)
                except ValueError as error:
                    raise ExampleError(
                        f"At {reader.provenance.describe(index)}: {error}."
                    ) from None
                lengths.extend(self._extractor.lengths(values))
                bar.update()
        table = np.reshape(lengths, (len(reader), -1))
        return table.astype(np.min_scalar_type(table.max()))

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
            values = self._extractor.values(example)
        except ValueError as error:
            return RowError(None, f"{error}.")
        lengths = self._extractor.lengths(values)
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
    for number, example in enumerate(() if inference.is_complete else examples):
        inference.add(example)
        if inference.is_complete or (
            number >= PROBED_ROWS and has_typed_sequences(inference, rules)
        ):
            break
    return specs_of(inference, rules)
