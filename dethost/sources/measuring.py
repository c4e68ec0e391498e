"""Slices of any source: one scan finds the lengths, and a slice costs its whole example."""

import array
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.batching.packable import PackedFeatures, conformed, leaves_of, spec_of
from dethost.batching.processors import examples_of
from dethost.batching.raw import Failure, Stored
from dethost.batching.spec import ArraySpec
from dethost.errors import ArgumentError, ExampleError
from dethost.planning.packing import PackRules
from dethost.sources import scanning
from dethost.sources.reader import PROBED_ROWS, Reader
from dethost.sources.slicers import Slices, sound_part
from dethost.util import trees
from dethost.util.progress import progress
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, runs

_BYTES_AT_ONCE, _GUESSED_BYTES, _BYTES_A_TOKEN = 16 << 20, 16 << 10, 8


def _specs_of(reader: Reader, rules: PackRules) -> dict[Path, ArraySpec | None]:
    """Goes by the first example. An empty list has no dtype, so later ones tell that."""
    examples = scanning.examples(reader, range(len(reader)))
    specs: dict[Path, ArraySpec | None] = {}
    untyped = {}
    for path, value in leaves_of(next(examples)):
        specs[path] = spec_of(value)
        if _is_empty(value):
            untyped[path], specs[path] = specs[path], None
    for number, example in enumerate(examples if untyped else ()):
        for path, value in leaves_of(example):
            if path in untyped and not _is_empty(value):
                specs[path] = spec_of(value)
                del untyped[path]
        if not untyped or (
            number >= PROBED_ROWS and not PackedFeatures.among(specs, rules).lacking(rules)
        ):
            break
    # Lists that are always empty count only where there is nothing else.
    return {**specs, **untyped} if PackedFeatures.among(specs, rules).lacking(rules) else specs


def _is_empty(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.shape[:1] == (0,))
    return isinstance(value, list | tuple) and not value


def unequal(lengths: dict[Path, int]) -> str:
    named = {trees.name_of(path): length for path, length in lengths.items()}
    return (
        f"its arrays have the lengths {named}, but with one integer length they must be equal, so "
        "that they stay aligned. Leave the others out with map, or give each its own, as in "
        f"pack({{{next(iter(named))!r}: 128}})"
    )


class ScannedSlicer:
    def __init__(self, reader: Reader, rules: PackRules) -> None:
        self._reader, self._rules = reader, rules
        if not len(reader):
            raise ArgumentError("The source is empty, so the features to pack are unknown.")
        self.chosen = chosen = PackedFeatures.among(specs := _specs_of(reader, rules), rules)
        if lacking := chosen.lacking(rules):
            raise ArgumentError(
                f"pack finds {lacking} among the features {list(map(trees.name_of, specs))}. Text "
                "must be turned into tokens first, with prepare or map."
            )
        self._columns = chosen.columns(rules)
        self._measured = [self._columns.index(n) for n in range(len(rules.capacities))]
        self._lengths = self._scan()

    def _scan(self) -> np.ndarray:
        reader, lengths = self._reader, array.array("q")
        with progress("Measuring", len(reader), " examples") as bar:
            for index, example in enumerate(scanning.examples(reader, range(len(reader)))):
                try:
                    values = self._values(example, may_widen=True)
                except ValueError as error:
                    raise ExampleError(f"At {reader.describe(index)}: {error}.") from None
                lengths.extend(len(values[place]) for place in self._measured)
                bar.update()
        table = np.reshape(lengths, (len(reader), -1))
        return table.astype(np.min_scalar_type(table.max()))

    def _values(self, example: Tree, *, may_widen: bool = False) -> list[np.ndarray]:
        """Returns the chosen features, or raises a ValueError."""
        found, values, lengths = dict(leaves_of(example)), [], {}
        for path, spec in self.chosen.specs.items():
            try:
                if path not in found:
                    raise ValueError("it is missing, but the first example has it")
                values.append(self._conformed(path, found.pop(path), may_widen))
            except (ValueError, TypeError) as error:
                raise ValueError(
                    f"the feature {trees.name_of(path)!r} cannot be packed: {error}. Give it one "
                    "type in all examples, leave it out with map, or filter this one out"
                ) from None
            if spec.shape:
                lengths[path] = len(values[-1])
        if self._rules.names is None and len(set(lengths.values())) > 1:
            raise ValueError(unequal(lengths))
        if found:
            _refuse_further(found, self._rules)
        return values

    def _conformed(self, path: Path, value: Any, may_widen: bool) -> np.ndarray:
        specs = self.chosen.specs
        try:
            return conformed(value, specs[path])
        except ValueError:
            # As when JSON has 1 in its first line, and 0.5 in a later one.
            own, dtype = spec_of(value), specs[path].dtype
            if not (may_widen and own and {own.dtype.kind, dtype.kind} <= set("iuf")):
                raise
            widened = dataclasses.replace(specs[path], dtype=np.result_type(own.dtype, dtype))
            array, specs[path] = conformed(value, widened), widened
            return array

    def lengths(self, indices: Ints) -> Ints:
        return self._lengths[indices].astype(np.int64)

    def _examples(self, indices: Ints) -> Iterator[list[np.ndarray] | Failure]:
        reader = self._reader

        def decode(stored: Stored) -> Any:
            return reader.decoder.run(stored.arrays, np.zeros(len(stored.arrays[0]), np.uint64))

        tokens = self.lengths(indices).sum(axis=1)
        sizes = _BYTES_A_TOKEN * tokens + (reader.example_bytes or _GUESSED_BYTES)
        for _, run in runs(sizes.cumsum() // _BYTES_AT_ONCE):
            decoded, _, failures = sound_part(decode, reader.read(indices[run]), reader.is_damaged)
            examples = iter(examples_of(decoded))
            for row, expected in enumerate(self._lengths[indices[run]].tolist()):
                yield failures.get(row) or self._as_measured(next(examples), expected)

    def _as_measured(self, example: Tree, expected: list[int]) -> list[np.ndarray] | Failure:
        try:
            values = self._values(example)
        except ValueError as error:
            return Failure(f"{error}.")
        if (now := [len(values[place]) for place in self._measured]) == expected:
            return values
        return Failure(
            f"it had the length {expected} when it was packed, and now has {now}. A source must "
            "give the same example each time. Draw random numbers in the Loader's preprocess_fn."
        )

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        order = indices.argsort(kind="stable")
        distinct, places = zip(*runs(indices[order]), strict=True)
        specs, failures = list(self.chosen.specs.values()), {}
        pieces: list[list[Any]] = [[None] * len(indices) for _ in specs]
        rows, bounds = order.tolist(), np.column_stack([starts[:, None] + lengths, starts]).tolist()
        for run, values in zip(places, self._examples(np.array(distinct)), strict=True):
            for row in rows[run]:
                *stops, start = bounds[row]
                if isinstance(values, Failure):
                    failures[row] = values
                for number, column in enumerate(self._columns):
                    if isinstance(values, Failure):
                        size = 1 if column is None else stops[column] - start
                        piece = _zeros(size, specs[number])
                    elif column is None:
                        piece = values[number][None]
                    else:
                        piece = _part(values[number], start, stops[column])
                    pieces[number][row] = piece
        return Slices(list(map(np.concatenate, pieces)), failures)


def _part(whole: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Copies, so that a piece does not keep a long example alive."""
    return whole if stop - start == len(whole) else whole[start:stop].copy()


def _zeros(length: int, spec: ArraySpec) -> np.ndarray:
    shape: Any = (length, *(spec.shape or ())[1:])
    return np.zeros(shape, spec.dtype)


def _refuse_further(others: dict[Path, Any], rules: PackRules) -> None:
    """Refuses what rows would hold if the first example had it."""
    kinds = object if rules.max_segments else list | tuple | np.ndarray
    specs = {k: spec_of(x) for k, x in others.items() if isinstance(x, kinds) and not _is_empty(x)}
    for path in PackedFeatures.among(specs, rules).specs if specs else ():
        raise ValueError(
            f"it has {others[path]!r:.80} in {trees.name_of(path)!r}, where the first example has "
            "None, nothing or something else. Give that feature one type in all examples, or leave "
            "it out with map"
        )
