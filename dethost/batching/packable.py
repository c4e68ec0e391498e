"""Which features of an example go into packed rows, and how their pieces become a row."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dethost.batching.columns import NUMBERS, as_array, cast_lossless, wider
from dethost.batching.padding import Padding, rules_for
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import ArgumentError
from dethost.planning.packing import PackRules, Segments
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, ranges_up_to

MARKERS = ("segment_ids", "positions")
# With this many tokens for each place of padding, listing those is quicker than a mask.
_SPARSE = 32

# A sequence's shape begins with None. What is neither that nor a scalar has no spec.
Specs = Mapping[Path, ArraySpec | None]


def leaves_of(example: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Unlike in a batch, None, a list of dicts and a tuple of numbers are leaves."""
    is_numbers = type(example) is tuple and all(isinstance(x, NUMBERS) for x in example)
    branches = None if is_numbers or isinstance(example, list) else trees.children(example)
    if not branches or (isinstance(example, Mapping) and not all(type(x) is str for x in example)):
        yield path, example
        return
    for key, child in branches:
        yield from leaves_of(child, (*path, key))


def spec_of(value: Any) -> ArraySpec | None:
    if isinstance(value, str | bytes):
        return ArraySpec((), np.dtype(object), str if isinstance(value, str) else bytes)
    with contextlib.suppress(ValueError, TypeError):
        array = as_array(value)
        if array.dtype.kind != "O" and not array.dtype.fields:
            shape = (None, *array.shape[1:]) if array.ndim else ()
            return ArraySpec(shape, array.dtype.newbyteorder("="))
    return None


def conformed(value: Any, spec: ArraySpec) -> np.ndarray:
    """Returns the value as the spec has it, and raises a ValueError if that would change it."""
    assert spec.shape is not None
    array = as_array(value)
    if spec.shape and array.shape[:1] == (0,):
        return np.zeros((0, *(dim or 0 for dim in spec.shape[1:])), spec.dtype)
    is_shaped = array.ndim == len(spec.shape) and array.shape[1:] == spec.shape[1:]
    exact = cast_lossless(array, spec.dtype) if is_shaped else None
    if exact is None or (spec.dtype == object and not isinstance(value, str | bytes)):
        kind = spec.holds.__name__ if spec.dtype == object else f"{spec.dtype}{list(spec.shape)}"
        axis = ", of which only the first axis may vary" * (len(spec.shape) > 1)
        raise ValueError(f"it holds {value!r:.80}, where the first examples have {kind}{axis}")
    return exact


class PackedFeatures(NamedTuple):
    """The features that rows hold, in the examples' order, and the names of the others."""

    specs: dict[Path, ArraySpec]
    left_out: list[str]

    @classmethod
    def among(cls, specs: Specs, rules: PackRules) -> "PackedFeatures":
        kept = {}
        for path, spec in specs.items():
            is_named = rules.names is None or (len(path) == 1 and path[0] in rules.names)
            if spec and (is_named if spec.shape else rules.max_segments):
                kept[path] = spec
        return cls(kept, [trees.name_of(path) for path in specs if path not in kept])

    @property
    def sequences(self) -> list[Path]:
        return [path for path, spec in self.specs.items() if spec.shape]

    def lacking(self, rules: PackRules) -> str:
        """Words what keeps these features from being packed, if anything does."""
        if rules.names is None:
            return "" if self.sequences else "no array or list of numbers"
        missing = [name for name in rules.names if (name,) not in self.sequences]
        return f"no array or list of numbers named {missing[0]!r}" if missing else ""

    def joined(self, other: "PackedFeatures") -> "PackedFeatures | None":
        """Returns the features of both in their wider dtypes, if they differ in nothing else."""
        if list(self.specs) != list(other.specs):
            return None
        specs = {}
        for (path, own), theirs in zip(self.specs.items(), other.specs.values(), strict=True):
            if (dtype := wider(own.dtype, theirs.dtype)) is None or own.shape != theirs.shape:
                return None
            specs[path] = dataclasses.replace(own, dtype=dtype)
        return PackedFeatures(specs, list(dict.fromkeys(self.left_out + other.left_out)))

    def columns(self, rules: PackRules) -> list[int | None]:
        """Returns for each feature the place of its length in the rules, or None for a scalar."""
        return [
            (rules.names.index(path[0]) if rules.names else 0) if spec.shape else None
            for path, spec in self.specs.items()
        ]


class RowForm:
    """Lays pieces into rows.

    Attributes:
        blanks: By name, what each feature holds in the padding.
    """

    def __init__(self, chosen: PackedFeatures, rules: PackRules, values: Any) -> None:
        self._rules, self._columns = rules, chosen.columns(rules)
        structure = trees.from_paths(list(chosen.specs))
        self._fills = _fills(structure, list(chosen.specs.values()), values)
        widths = [rules.max_segments if n is None else rules.capacities[n] for n in self._columns]
        specs = [
            ArraySpec((width, *(spec.shape or ())[1:]), spec.dtype, spec.holds)
            for width, spec in zip(widths, chosen.specs.values(), strict=True)
        ]
        features = structure if isinstance(structure, dict) else {"example": structure}
        prefixes = [f"{name}_" for name in rules.names] if rules.names else [""]
        for prefix, capacity in zip(prefixes, rules.capacities, strict=True):
            for name in (prefix + marker for marker in MARKERS):
                if name in features:
                    raise ArgumentError(
                        f"The examples already have a feature {name!r}, which pack would replace. "
                        "Rename it first, with map."
                    )
                features[name] = 0
                specs.append(ArraySpec((capacity,), np.dtype(np.int32)))
        self.form = ExampleSpec(features, specs)
        self.row_bytes = sum(
            math.prod(filter(None, x.shape or ())) * x.dtype.itemsize for x in specs
        )
        pad_values = [fill.item() for fill in self._fills] + [0] * (len(specs) - len(self._fills))
        self.pad_values = dict(zip(self.form.names, pad_values, strict=True))

    def rows(self, count: int, segments: Segments, pieces: Sequence[np.ndarray]) -> list[Any]:
        """`pieces` has each feature's part of all segments, end to end."""
        held = np.bincount(segments.owners, minlength=count)
        markers, places = [], dict[int | None, _Places]()
        if None in self._columns:
            places[None] = _Places(held, self._rules.max_segments or 0)
        for column, capacity in enumerate(self._rules.capacities):
            lengths = segments.lengths[:, column]
            used = np.bincount(segments.owners, lengths, count).astype(np.int64)
            places[column] = _Places(used, capacity)
            markers += _markers(segments.owners, lengths, held, places[column])
        features = zip(pieces, self._columns, self._fills, strict=True)
        return [places[own].laid(flat, fill) for flat, own, fill in features] + markers


class _Places:
    """Rows of which the first `used` places each are taken.

    Attributes:
        padding: Indexes the other places.
    """

    def __init__(self, used: Ints, capacity: int) -> None:
        self.used, self.capacity, free = used, capacity, capacity - used
        self.padding: Any
        if free.sum() * _SPARSE < used.sum():
            self.padding = np.arange(len(used)).repeat(free), used.repeat(free) + ranges_up_to(free)
        else:
            self.padding = np.arange(capacity, dtype=np.int32) >= used.astype(np.int32)[:, None]

    def laid(self, flat: np.ndarray, fill: np.ndarray) -> np.ndarray:
        """Copies each row as one stretch, which runs on into the next, and then pads it."""
        heads, last = self.used.cumsum() - self.used, len(flat) - self.capacity
        shape = self.capacity, *flat.shape[1:]
        if last < 0:
            rows = np.empty((len(heads), *shape), fill.dtype)
        else:
            stretches = as_strided(flat, (last + 1, *shape), (flat.strides[0], *flat.strides))
            rows = stretches[np.minimum(heads, last)].astype(fill.dtype, copy=False)
        if len(late := np.flatnonzero(heads > last)):
            taken = np.arange(self.capacity) < self.used[late, None]
            rows[late[0] :][taken] = flat[heads[late[0]] :]
        rows[self.padding] = fill
        return rows


def _markers(owners: Ints, lengths: Ints, held: Ints, rows: _Places) -> list[np.ndarray]:
    """Treats each row's padding as one more segment."""
    places, capacity = np.arange(len(owners)) + owners, rows.capacity
    runs, ids = np.zeros(len(owners) + len(held), np.int64), ranges_up_to(held + 1) + 1
    runs[places] = lengths
    paddings = (held + 1).cumsum() - 1
    runs[paddings] = capacity - rows.used
    ids[paddings] = 0
    # `repeat` holds the GIL, so it gets few bytes to write.
    narrow = np.min_scalar_type(capacity + 1)
    segment_ids = ids.astype(np.min_scalar_type(ids.max())).repeat(runs).reshape(-1, capacity)
    heads = ((runs.cumsum() - runs) % capacity).astype(narrow)
    positions = heads.repeat(runs).reshape(-1, capacity)
    np.subtract(np.arange(capacity, dtype=narrow), positions, out=positions)
    positions[rows.padding] = 0
    # As one block, whose size makes glibc keep a task's other buffers rather than unmap them.
    return list(np.stack([segment_ids, positions], dtype=np.int32))


def _fills(structure: Tree, specs: Sequence[ArraySpec], values: Any) -> list[np.ndarray]:
    try:
        rules = rules_for(Padding(values=values), structure)
        fills = [rule.fill(spec.dtype) for rule, spec in zip(rules, specs, strict=True)]
    except ArgumentError as error:
        words = str(error).replace("Padding.values", "pack's values")
        raise ArgumentError(words.replace("an example after preprocess_fn", "a row")) from None
    return [
        np.array("", object) if issubclass(spec.holds, str) and fill == b"" else fill
        for fill, spec in zip(fills, specs, strict=True)
    ]
