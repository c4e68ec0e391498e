"""The arrays of packed rows: laying slices of examples into them, and marking the segments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dethost.batching.layout import fill_for
from dethost.batching.padding import Padding, rules_for
from dethost.batching.slices import PackedFeatures
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import ArgumentError
from dethost.planning.packing import PackRules, Segments
from dethost.util import trees
from dethost.util.vectors import Ints, concatenated_ranges, starts_of

# The features that `pack` adds, for each of a row's lengths.
MARKERS = ("segment_ids", "positions")
# With this many tokens for each place of padding, listing those is quicker than a mask.
_SPARSE = 32


class RowLayout:
    """The arrays of a packed row: the packed features, and then the markers.

    Attributes:
        fills: What each packed feature holds in the padding.
        length_columns: For each packed feature, the length that cuts it, or None for a scalar.
        spec: A row's structure, shapes and dtypes.
        row_bytes: A row's size.
        pad_values: By name, what each array holds in the padding.
    """

    def __init__(
        self, features: PackedFeatures, rules: PackRules, fills: Sequence[np.ndarray]
    ) -> None:
        self.features = features
        self.rules = rules
        self.fills = fills
        self.length_columns = features.length_columns(rules)
        specs = [
            ArraySpec((self._width(column), *spec.item_shape), spec.dtype, spec.holds)
            for column, spec in zip(self.length_columns, features.specs.values(), strict=True)
        ]
        structure = trees.from_paths(list(features.specs))
        row = structure if isinstance(structure, dict) else {"example": structure}
        prefixes = [f"{name}_" for name in rules.names] if rules.names else [""]
        for prefix, capacity in zip(prefixes, rules.capacities, strict=True):
            for name in (prefix + marker for marker in MARKERS):
                if name in row:
                    raise ArgumentError(
                        f"The examples already have a feature {name!r}, which pack would replace. "
                        "Rename it first, with map."
                    )
                row[name] = 0
                specs.append(ArraySpec((capacity,), np.dtype(np.int32)))
        self.spec = ExampleSpec(row, specs)
        self.row_bytes = sum(
            math.prod(filter(None, spec.shape or ())) * spec.dtype.itemsize for spec in specs
        )
        self.pad_values: dict[str, Any] = dict.fromkeys(self.spec.names, 0)
        self.pad_values.update(zip(self.spec.names, (x.item() for x in fills), strict=False))

    @classmethod
    def of(cls, features: PackedFeatures, rules: PackRules, values: Any) -> "RowLayout":
        """Returns the layout for the user's `values`, or refuses those."""
        structure = trees.from_paths(list(features.specs))
        try:
            pad_rules = rules_for(Padding(values=values), structure)
            fills = list(map(fill_for, pad_rules, features.specs.values()))
        except ArgumentError as error:
            message = str(error).replace("Padding.values", "pack's values")
            message = message.replace("an example after preprocess_fn", "a row")
            raise ArgumentError(message) from None
        return cls(features, rules, fills)

    def with_dtypes(self, dtypes: Sequence[np.dtype[Any]]) -> "RowLayout":
        """Returns the layout in which the packed features have these dtypes."""
        pairs = zip(self.features.specs.items(), dtypes, strict=True)
        specs = {path: ArraySpec(spec.shape, dtype, spec.holds) for (path, spec), dtype in pairs}
        fills = list(map(np.ndarray.astype, self.fills, dtypes))
        return RowLayout(self.features._replace(specs=specs), self.rules, fills)

    def _width(self, column: int | None) -> int:
        return (self.rules.max_segments or 0) if column is None else self.rules.capacities[column]

    def no_rows(self) -> list[np.ndarray]:
        shapes: list[Any] = [(0, *(spec.shape or ())) for spec in self.spec.specs]
        return [np.zeros(x, spec.dtype) for x, spec in zip(shapes, self.spec.specs, strict=True)]

    def rows(
        self, count: int, segments: Segments, slices: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Returns the arrays of `count` rows. `slices` has each feature's slices, end to end."""
        arrays = self.packed(count, segments, slices)
        for lengths, capacity in zip(segments.lengths.T, self.rules.capacities, strict=True):
            arrays += markers(count, segments.owners, lengths, capacity)
        return arrays

    def packed(
        self, count: int, segments: Segments, slices: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Returns what `rows` does, without the markers."""
        occupancy = {}
        for column in set(self.length_columns):
            lengths = None if column is None else segments.lengths[:, column]
            occupancy[column] = _Occupancy.of(count, segments.owners, lengths, self._width(column))
        features = zip(slices, self.length_columns, self.fills, strict=True)
        return [occupancy[column].lay(flat, fill) for flat, column, fill in features]


class _Occupancy:
    """Rows of one capacity, of which the first `used` places each are taken.

    Attributes:
        padding: Indexes the other places.
    """

    def __init__(self, used: Ints, capacity: int) -> None:
        self.used = used
        self.capacity = capacity
        free = capacity - used
        self.padding: Any
        if free.sum() * _SPARSE < used.sum():
            rows = np.arange(len(used)).repeat(free)
            self.padding = rows, used.repeat(free) + concatenated_ranges(free)
        else:
            self.padding = np.arange(capacity, dtype=np.int32) >= used.astype(np.int32)[:, None]

    @classmethod
    def of(cls, count: int, owners: Ints, lengths: Ints | None, capacity: int) -> "_Occupancy":
        """Counts the places that segments take. Without `lengths`, each takes one."""
        return cls(np.bincount(owners, lengths, count).astype(np.int64), capacity)

    def lay(self, flat: np.ndarray, fill: np.ndarray) -> np.ndarray:
        """Copies each row as one stretch of `flat`, which runs on into the next, and then pads."""
        starts = starts_of(self.used)
        last_start = len(flat) - self.capacity
        shape = self.capacity, *flat.shape[1:]
        if last_start < 0:
            rows = np.empty((len(starts), *shape), fill.dtype)
        else:
            stretches = as_strided(flat, (last_start + 1, *shape), (flat.strides[0], *flat.strides))
            rows = stretches[np.minimum(starts, last_start)].astype(fill.dtype, copy=False)
        # The last rows' stretches would run past the end.
        late = np.flatnonzero(starts > last_start)
        if len(late):
            is_taken = np.arange(self.capacity) < self.used[late, None]
            rows[late[0] :][is_taken] = flat[starts[late[0]] :]
        rows[self.padding] = fill
        return rows


def markers(count: int, owners: Ints, lengths: Ints, capacity: int) -> list[np.ndarray]:
    """Returns the segment ids and the positions of `count` rows, whose segments are given."""
    rows = _Occupancy.of(count, owners, lengths, capacity)
    # Each row's padding counts as one more segment.
    counts = np.bincount(owners, minlength=count)
    paddings = (counts + 1).cumsum() - 1
    runs = np.zeros(len(owners) + len(counts), np.int64)
    runs[np.arange(len(owners)) + owners] = lengths
    runs[paddings] = capacity - rows.used
    ids = concatenated_ranges(counts + 1) + 1
    ids[paddings] = 0
    # `repeat` holds the GIL, so it gets few bytes to write.
    narrow = np.min_scalar_type(capacity + 1)
    segment_ids = ids.astype(np.min_scalar_type(ids.max())).repeat(runs).reshape(-1, capacity)
    run_starts = (starts_of(runs) % capacity).astype(narrow)
    positions = run_starts.repeat(runs).reshape(-1, capacity)
    np.subtract(np.arange(capacity, dtype=narrow), positions, out=positions)
    positions[rows.padding] = 0
    # As one block, whose size makes glibc keep a task's other buffers rather than unmap them.
    return list(np.stack([segment_ids, positions], dtype=np.int32))
