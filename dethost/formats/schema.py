"""The features of prepared examples: finding them out, and turning examples to bytes and back."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import Column, Columns, Ragged, as_array, cast_lossless, rows_of
from dethost.batching.processors import Processed
from dethost.batching.raw import Arrays
from dethost.formats import values
from dethost.formats.values import TEXT_ERRORS
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, UInt64s, objects

NONE = -1


class Feature(NamedTuple):
    """`kind` is "text", "bytes", "value" for MessagePack, or the dtype of an array of this rank."""

    path: Path
    kind: str
    rank: int = 0

    @property
    def is_array(self) -> bool:
        return self.kind not in ("text", "bytes", "value")

    @property
    def width(self) -> int:
        """Its numbers in a table: an array's shape, 1 for a scalar, and else its bytes."""
        return max(self.rank, 1)


def _has_array(value: Any) -> bool:
    if isinstance(value, Mapping | tuple):
        return any(map(_has_array, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, np.ndarray)


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Inner dicts without arrays stay whole, since the keys of such metadata often vary."""
    is_dict = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    if (is_dict or type(value) is tuple) and len(value) and (not path or _has_array(value)):
        for key, child in value.items() if is_dict else enumerate(value):
            yield from _leaves(child, (*path, str(key) if is_dict else key))
    else:
        yield path, value


def _feature_like(path: Path, value: Any) -> Feature | None:
    if value is None or (isinstance(value, list) and not value):
        return None
    if isinstance(value, str | bytes):
        return Feature(path, "text" if isinstance(value, str) else "bytes")
    if not isinstance(value, Mapping | tuple | bytearray):
        with contextlib.suppress(ValueError, TypeError):
            if values.is_storable((array := as_array(value)).dtype):
                return Feature(path, array.dtype.name, array.ndim)
    return Feature(path, "value")


def _common(one: Feature | None, other: Feature | None) -> Feature | None:
    if one is None or other is None or one == other:
        return one or other
    if one.is_array and other.is_array and one.rank == other.rank:
        dtypes = values.dtype_named(one.kind), values.dtype_named(other.kind)
        if all(dtype.kind in "iuf" for dtype in dtypes):
            return one._replace(kind=np.result_type(*dtypes).name)
    return Feature(one.path, "value")


class Inference:
    """Learns a schema from examples. The first one says which features there are.

    Attributes:
        sizes: The bytes that the examples' arrays take.
    """

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self._features: dict[Path, Feature | None] = {}
        self._shape: Schema | None = None

    def add(self, example: Tree) -> None:
        """Raises a ValueError if it has other features than the first."""
        if self._shape is None:
            self._features = dict.fromkeys(path for path, _ in _leaves(example))
            self._shape = Schema([Feature(path, "value") for path in self._features])
        leaves = self._shape.leaves(example)
        are_arrays = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype != object for x in leaves
        )
        self.sizes.add(sum(x.nbytes for x in leaves) if are_arrays else 0)
        for path, value in zip(self._features, leaves, strict=True):
            self._features[path] = _common(self._features[path], _feature_like(path, value))

    @property
    def has_example(self) -> bool:
        return self._shape is not None

    @property
    def is_sure(self) -> bool:
        return self.has_example and None not in self._features.values()

    def features(self) -> list[Feature]:
        return [feature or Feature(path, "value") for path, feature in self._features.items()]


def _collect(structure: Tree, value: Any, path: Path, found: list[Any]) -> None:
    if structure == 0:
        found.append(value)
    elif type(structure) is dict and isinstance(value, trees.MAPPINGS):
        if value.keys() != structure.keys():
            raise ValueError(_other_features(path, list(value), list(structure)))
        for key, branch in structure.items():
            if branch == 0:
                found.append(value[key])
            else:
                _collect(branch, value[key], (*path, key), found)
    elif type(structure) is type(value) is tuple and len(value) == len(structure):
        for key, branch in enumerate(structure):
            _collect(branch, value[key], (*path, key), found)
    else:
        raise ValueError(_other_features(path, value, structure))


def _other_features(path: Path, own: Any, first: Any) -> str:
    return (
        f"{repr(trees.name_of(path)) if path else 'the result'} has {own!r:.200}, where the first "
        f"has {first!r:.200}. All examples need the same features, so give None for one that is "
        "absent"
    )


class Schema:
    """A record is its features' bytes, end to end. Their sizes are kept apart, as `dims`."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = list(features)
        self.structure = trees.from_paths([feature.path for feature in features])
        self.bounds = np.cumsum([0, *(feature.width for feature in features)]).tolist()
        self.dtypes = [values.dtype_named(x.kind if x.is_array else "uint8") for x in features]

    @property
    def width(self) -> int:
        return int(self.bounds[-1])

    def leaves(self, example: Tree) -> list[Any]:
        found: list[Any] = []
        _collect(self.structure, example, (), found)
        return found

    def encoded(self, example: Tree) -> tuple[list[int], bytes]:
        """Raises a ValueError if the example would not come back as it is."""
        dims: list[int] = []
        parts = []
        pairs = zip(self.features, self.dtypes, self.leaves(example), strict=True)
        for feature, dtype, value in pairs:
            try:
                own, content = _encoded(feature, dtype, value)
            except (TypeError, ValueError, OverflowError) as error:
                name = trees.name_of(feature.path)
                raise ValueError(f"the feature {name!r} cannot be stored: {error}") from None
            dims += own
            parts.append(content)
        return dims, b"".join(parts)

    def sizes(self, dims: Ints) -> Ints:
        """Returns the bytes of each feature of each record."""
        counts = np.multiply.reduceat(np.maximum(dims, 0), self.bounds[:-1], axis=1)
        sizes: Ints = counts * [dtype.itemsize for dtype in self.dtypes]
        return sizes


def _encoded(feature: Feature, dtype: np.dtype[Any], value: Any) -> tuple[Sequence[int], bytes]:
    if value is None:
        return [NONE] * feature.width, b""
    if feature.kind == "value":
        content = values.packed(value)
    elif feature.kind == "text" and isinstance(value, str):
        content = value.encode(errors=TEXT_ERRORS)
    elif feature.kind == "bytes" and isinstance(value, bytes):
        content = value
    elif feature.is_array and (array := _as_feature(value, dtype, feature.rank)) is not None:
        return array.shape or [1], array.tobytes()
    else:
        kind = feature.kind + f" of rank {feature.rank}" * feature.is_array
        raise ValueError(
            f"it holds {value!r:.80}, but the first examples have {kind}. Give it one type in all "
            "of them, as np.asarray(value, dtype) does"
        )
    return [len(content)], content


def _as_feature(value: Any, dtype: np.dtype[Any], rank: int) -> np.ndarray | None:
    if type(value) is np.ndarray and value.dtype == dtype and value.ndim == rank:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("its mask would be lost. Store array.filled(value), and the mask apart")
    try:
        array = as_array(value)
    except ValueError:
        return None
    if array.shape == (0,) and rank:
        return np.zeros((0,) * rank, dtype)
    is_time = array.dtype.kind in "mM" or dtype.kind in "mM"
    if array.ndim != rank or (is_time and array.dtype.kind != dtype.kind):
        return None
    return cast_lossless(array, dtype)


class RecordsDecoder:
    """Turns records and their dims into examples with the chosen top-level features."""

    known = None

    def __init__(self, schema: Schema, columns: Sequence[str] | None) -> None:
        self._schema = schema
        paths = [feature.path for feature in schema.features]
        self.chosen = list(range(len(paths)))
        if columns is not None:
            self.chosen = [n for name in columns for n in self.chosen if paths[n][:1] == (name,)]
        self.structure = trees.from_paths([paths[number] for number in self.chosen])
        self.is_flat = all(schema.features[number].kind != "value" for number in self.chosen)

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        records, dims = arrays
        sizes = self._schema.sizes(dims)
        stops, columns, nulls = sizes.cumsum(axis=1), [], []
        for number in self.chosen:
            parts = records.tolist()
            if len(self._schema.features) > 1:
                starts = stops[:, number] - sizes[:, number]
                bounds = map(slice, starts.tolist(), stops[:, number].tolist())
                parts = list(map(bytes.__getitem__, parts, bounds))
            own = dims[:, self._schema.bounds[number] : self._schema.bounds[number + 1]]
            nulls.append(is_null := own[:, 0] == NONE)
            if is_null.any():
                parts, own = [parts[row] for row in np.flatnonzero(~is_null)], own[~is_null]
            columns.append(self._column(number, parts, own))
        if self.is_flat and not np.any(nulls):
            return Columns(self.structure, columns)
        rows = zip(*map(_with_nulls, columns, nulls), strict=True)
        return list(map(functools.partial(trees.unflatten, self.structure), rows))

    def _column(self, number: int, parts: list[bytes], dims: Ints) -> Column:
        feature = self._schema.features[number]
        if feature.is_array:
            flat = np.frombuffer(bytearray().join(parts), self._schema.dtypes[number])
            return Ragged(flat, dims) if feature.rank else flat
        if feature.kind == "text":
            return objects([part.decode(errors=TEXT_ERRORS) for part in parts])
        return objects(parts if feature.kind == "bytes" else list(map(values.unpacked, parts)))


def _with_nulls(column: Column, nulls: np.ndarray) -> list[Any]:
    rows = iter([] if nulls.all() else rows_of(column))
    return [None if is_null else next(rows) for is_null in nulls.tolist()]
