"""Lengths from a prepared folder's tables, and slices for about their own bytes."""

import math

import numpy as np

from dethost.batching.packable import PackedFeatures, Specs
from dethost.batching.spec import ArraySpec
from dethost.errors import ExampleError
from dethost.formats.manifest import Summary
from dethost.formats.records import Records
from dethost.formats.schema import Schema
from dethost.formats.shards import unmeasurable
from dethost.formats.values import TEXT_ERRORS
from dethost.planning.packing import PackRules
from dethost.sources.measuring import unequal
from dethost.sources.slicers import Slices
from dethost.util.trees import Path
from dethost.util.vectors import Ints, cut, end_to_end, objects


def specs_of(
    schema: Schema, numbers: list[int], summaries: list[Summary], rules: PackRules
) -> Specs | None:
    """Describes these features by the bounds of their dims, unless only a scan can tell."""
    specs: dict[Path, ArraySpec | None] = {}
    bounds = [x for each in summaries if each.examples for x in (each.least, each.most)]
    table = np.array(bounds or [[0] * schema.width])
    least, most = table.min(axis=0), table.max(axis=0)
    for number in numbers:
        feature, dims = schema.features[number], slice(*schema.bounds[number : number + 2])
        is_regular = least[dims][0] >= 0 and (least[dims][1:] == most[dims][1:]).all()
        if feature.kind == "value" or not is_regular:
            if feature.rank or rules.max_segments:
                return None
            specs[feature.path] = None
        elif feature.is_array:
            shape = (None, *least[dims][1:].tolist()) if feature.rank else ()
            specs[feature.path] = ArraySpec(shape, schema.dtypes[number])
        else:
            holds = str if feature.kind == "text" else bytes
            specs[feature.path] = ArraySpec((), np.dtype(object), holds)
    return specs


class PreparedSlicer:
    def __init__(
        self, records: Records, schema: Schema, chosen: PackedFeatures, rules: PackRules
    ) -> None:
        self._records, self._schema, self.chosen = records, schema, chosen
        numbers = {feature.path: number for number, feature in enumerate(schema.features)}
        self._numbers = [numbers[path] for path in chosen.specs]
        self._columns, self._rules = chosen.columns(rules), rules
        self._dims = {path: schema.bounds[numbers[path]] for path in chosen.sequences}

    def lengths(self, indices: Ints) -> Ints:
        reader, (shards, records) = self._records.reader, self._records.shard_map.locate(indices)
        _, dims, is_valid = reader.places(shards, records)
        for damage in reader.damage(shards, records, is_valid).values():
            raise unmeasurable(damage)
        if self._rules.names is not None:
            named: Ints = dims[:, [self._dims[name,] for name in self._rules.names]]
            return named
        lengths: Ints = dims[:, list(self._dims.values())]
        for row in np.flatnonzero((lengths != lengths[:, :1]).any(axis=1))[:1]:
            problem = unequal(dict(zip(self._dims, lengths[row].tolist(), strict=True)))
            place = self._records.shard_map.describe(indices[row])
            raise ExampleError(f"At index {indices[row]} ({place}): {problem}.")
        return lengths[:, :1]

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        reader, (shards, records) = self._records.reader, self._records.shard_map.locate(indices)
        heads, dims, is_valid = reader.places(shards, records)
        whole = self._schema.sizes(dims)
        begins = (heads[:, None] + whole.cumsum(axis=1) - whole)[:, self._numbers].T
        sizes, specs = whole[:, self._numbers].T, list(self.chosen.specs.values())
        for place, (column, spec) in enumerate(zip(self._columns, specs, strict=True)):
            if column is not None:
                begins[place] += starts * _stride(spec)
                sizes[place] = lengths[:, column] * _stride(spec)
            elif spec.dtype != object:
                sizes[place] = spec.dtype.itemsize
        wanted = np.tile(shards, len(specs)), begins.ravel(), (sizes * is_valid).ravel()
        content, places, is_whole = reader.stretches(*wanted)
        failures = reader.damage(shards, records, is_valid & is_whole.reshape(sizes.shape).all(0))
        places, columns = places.reshape(sizes.shape), []
        if failures:
            places[:, list(failures)] = len(content)
            content = np.append(content, np.zeros(sizes.max(), np.uint8))
        for place, (column, spec) in enumerate(zip(self._columns, specs, strict=True)):
            count = len(indices) if column is None else int(lengths[:, column].sum())
            columns.append(_decoded(content, places[place], sizes[place], count, spec))
        return Slices(columns, failures)


def _stride(spec: ArraySpec) -> int:
    return math.prod(dim or 0 for dim in (spec.shape or ())[1:]) * spec.dtype.itemsize


def _decoded(
    content: np.ndarray, starts: Ints, sizes: Ints, count: int, spec: ArraySpec
) -> np.ndarray:
    if spec.dtype != object:
        shape = count, *(dim or 0 for dim in (spec.shape or ())[1:])
        return end_to_end(content, starts, sizes).view(spec.dtype).reshape(shape)
    parts, is_text = cut(content, starts, sizes), issubclass(spec.holds, str)
    return objects([part.decode(errors=TEXT_ERRORS) for part in parts] if is_text else parts)
