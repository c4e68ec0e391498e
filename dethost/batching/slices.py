"""What `pack` needs of a source: the features that go into rows, their lengths, and slices."""

import abc
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.batching.columns import NUMBERS, as_array, cast_lossless, common_dtype, wider
from dethost.batching.failures import RowError
from dethost.batching.spec import ArraySpec, TypeInference, TypePolicy
from dethost.errors import ArgumentError
from dethost.planning.packing import PackRules
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints

# A sequence's shape begins with None. What is neither a sequence nor a scalar has no spec.
FeatureSpecs: TypeAlias = Mapping[Path, ArraySpec | None]


class PackTypes(TypePolicy[ArraySpec | None]):
    """Unlike in a batch, None, a list of dicts and a tuple of numbers are each one feature."""

    def children(self, path: Path, value: Any) -> list[tuple[Any, Any]] | None:
        if isinstance(value, list):
            return None
        if type(value) is tuple and all(isinstance(item, NUMBERS) for item in value):
            return None
        if isinstance(value, Mapping) and not all(type(key) is str for key in value):
            return None
        return trees.children(value) or None

    def is_untyped(self, value: Any, *, is_first: bool = False) -> bool:
        if isinstance(value, np.ndarray):
            return bool(value.shape[:1] == (0,))
        return isinstance(value, list | tuple) and not value

    def type_of(self, path: Path, value: Any) -> ArraySpec | None:
        if isinstance(value, str | bytes):
            return ArraySpec((), np.dtype(object), str if isinstance(value, str) else bytes)
        with contextlib.suppress(ValueError, TypeError):
            array = as_array(value)
            if array.dtype.kind != "O" and not array.dtype.fields:
                shape = (None, *array.shape[1:]) if array.ndim else ()
                return ArraySpec(shape, array.dtype.newbyteorder("="))
        return None


PACK_TYPES = PackTypes()


class PackedFeatures(NamedTuple):
    """The features that rows hold, in the examples' order, and the names of the others."""

    specs: dict[Path, ArraySpec]
    left_out: list[str]

    @classmethod
    def among(cls, specs: FeatureSpecs, rules: PackRules) -> "PackedFeatures":
        """Keeps the sequences that have a length in the rules, and scalars under `max_segments`."""
        kept = {}
        for path, spec in specs.items():
            has_length = rules.names is None or (len(path) == 1 and path[0] in rules.names)
            if spec and (has_length if spec.shape else rules.max_segments):
                kept[path] = spec
        return cls(kept, [trees.name_of(path) for path in specs if path not in kept])

    @property
    def sequences(self) -> list[Path]:
        return [path for path, spec in self.specs.items() if spec.shape]

    def lacking(self, rules: PackRules) -> str:
        """Says what keeps these features from being packed. It is empty if nothing does."""
        if rules.names is None:
            return "" if self.sequences else "no array or list of numbers"
        missing = [name for name in rules.names if (name,) not in self.sequences]
        return f"no array or list of numbers named {missing[0]!r}" if missing else ""

    def merged(self, other: "PackedFeatures") -> "PackedFeatures | None":
        """Returns the features of both in their wider dtypes, if they differ in nothing else."""
        if list(self.specs) != list(other.specs):
            return None
        specs = {}
        for path, spec in self.specs.items():
            dtype = wider(spec.dtype, other.specs[path].dtype)
            if dtype is None or spec.shape != other.specs[path].shape:
                return None
            specs[path] = dataclasses.replace(spec, dtype=dtype)
        return PackedFeatures(specs, list(dict.fromkeys(self.left_out + other.left_out)))

    def length_columns(self, rules: PackRules) -> list[int | None]:
        """Returns for each feature the column of lengths that cuts it, or None for a scalar."""
        return [
            (rules.names.index(path[0]) if rules.names else 0) if spec.shape else None
            for path, spec in self.specs.items()
        ]


def has_typed_sequences(inference: TypeInference[ArraySpec | None], rules: PackRules) -> bool:
    """Whether the features that have had a typed value can be packed."""
    typed = {path: inference.types.get(path) for path in inference.first}
    return not PackedFeatures.among(typed, rules).lacking(rules)


def specs_of(inference: TypeInference[ArraySpec | None], rules: PackRules) -> FeatureSpecs:
    """Lists that are always empty count only where there is nothing else."""
    if has_typed_sequences(inference, rules):
        return {path: inference.types.get(path) for path in inference.first}
    return inference.result()


def packed_features(specs: FeatureSpecs, rules: PackRules) -> PackedFeatures:
    """Returns those of the features that rows hold, and refuses examples that have too few."""
    features = PackedFeatures.among(specs, rules)
    lacking = features.lacking(rules)
    if lacking:
        raise ArgumentError(
            f"pack finds {lacking} among the features {list(map(trees.name_of, specs))} of the "
            "first example. Text must be turned into tokens first, with prepare or map. Filter "
            "out examples that have None."
        )
    return features


class FeatureExtractor:
    """Takes the packed features out of whole examples."""

    def __init__(self, features: PackedFeatures, rules: PackRules) -> None:
        self._specs = features.specs
        self._rules = rules
        # For each column of lengths, a feature that has that length.
        columns = features.length_columns(rules)
        self._measured = [columns.index(column) for column in range(len(rules.capacities))]

    def values(self, example: Tree, *, may_widen: bool = False) -> list[np.ndarray]:
        """Returns the packed features, or raises a ValueError.

        With `may_widen`, a value that its dtype would change widens that dtype, in `features`.
        """
        if trees.is_flat_dict(example):
            found = {(key,): value for key, value in example.items()}
        else:
            found = dict(PACK_TYPES.features(example))
        values = []
        lengths = {}
        for path, spec in self._specs.items():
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

    def lengths(self, values: Sequence[np.ndarray]) -> list[int]:
        """Returns an example's length in each column."""
        return [len(values[feature]) for feature in self._measured]

    def _conform(self, path: Path, value: Any, may_widen: bool) -> np.ndarray:
        spec = self._specs[path]
        try:
            return _conform(value, spec)
        except ValueError:
            # As when JSON has 1 in its first line, and 0.5 in a later one.
            widened = widened_spec(spec, PACK_TYPES.type_of(path, value))
            if not may_widen or widened == spec:
                raise
            conformed = _conform(value, widened)
            self._specs[path] = widened
            return conformed


def widened_spec(spec: ArraySpec, other: ArraySpec | None) -> ArraySpec:
    """Returns `spec` in a dtype for the numbers of both, or unchanged if there is none."""
    if other is None or not {other.dtype.kind, spec.dtype.kind} <= set("iuf"):
        return spec
    return dataclasses.replace(spec, dtype=common_dtype(spec.dtype, other.dtype))


def _conform(value: Any, spec: ArraySpec) -> np.ndarray:
    """Returns the value as the spec has it, and raises a ValueError if that would change it."""
    assert spec.shape is not None
    is_vector = type(value) is np.ndarray and value.ndim == 1 and spec.shape == (None,)
    if is_vector and value.dtype == spec.dtype:
        return np.asarray(value)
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


class Slices(NamedTuple):
    """Slices of some examples.

    Attributes:
        columns: For each packed feature, all slices end to end, maybe in a narrower dtype.
        failures: The slices that could not be read. They take up their room all the same.
    """

    columns: list[np.ndarray]
    failures: Sequence[RowError]


class Slicer(abc.ABC):
    """Gives the lengths of a source's examples, and slices of them. Threads may share it.

    Lengths are an `int64[examples, columns]`, with a column for each length in the `PackRules`.
    It pickles.
    """

    features: PackedFeatures

    @abc.abstractmethod
    def lengths(self, indices: Ints) -> Ints: ...

    @abc.abstractmethod
    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        """Cuts the sequences. A scalar comes whole, once for each slice."""


def describe_unequal(lengths: Mapping[Path, int]) -> str:
    """Says why an example whose sequences have these lengths cannot be packed to one length."""
    named = {trees.name_of(path): length for path, length in lengths.items()}
    return (
        f"its arrays have the lengths {named}, but with one integer length they must be equal, so "
        "that they stay aligned. Leave the others out with map, or give each its own, as in "
        f"pack({{{next(iter(named))!r}: 128}})"
    )
