"""What `pack` needs of a source: the features that go into rows, their lengths, and slices."""

import abc
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.batching.columns import NUMBERS, as_array, wider
from dethost.batching.failures import RowError
from dethost.batching.spec import ArraySpec, TypePolicy
from dethost.planning.packing import PackRules
from dethost.util import trees
from dethost.util.trees import Path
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
