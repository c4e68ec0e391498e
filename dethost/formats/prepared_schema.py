"""The features of prepared examples: learning them, and turning examples to bytes and back."""

import contextlib
import datetime
import decimal
import functools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgpack
import numpy as np

from dethost.batching.columns import (
    Column,
    Columns,
    Ragged,
    as_array,
    cast_lossless,
    common_dtype,
    rows_of,
)
from dethost.batching.processors import Processed, Processor, examples_of
from dethost.batching.raw import RawRecords, size_of
from dethost.batching.spec import TypeInference, TypePolicy
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, UInt64s, objects

# The dims of a feature that is None.
NONE = -1
# An *outlier* is an example that does not fit the schema. It is stored whole as MessagePack, and
# its first dim is this less its bytes.
OUTLIER = -2
# The kind of a feature that has had no typed value.
UNTYPED = "none"
# JSON can hold half a surrogate pair, and Python then does too.
TEXT_ERRORS = "surrogatepass"

# The codes of MessagePack's extension types.
_ARRAY, _SCALAR, _OBJECTS, _TUPLE, _INTEGER, _TEXTUAL = range(6)
# Values that are stored as their `str`, by the name of their class.
_PARSERS: dict[type, Any] = {
    decimal.Decimal: decimal.Decimal,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    uuid.UUID: uuid.UUID,
}


class Feature(NamedTuple):
    """`kind` is "text", "bytes", "value" for MessagePack, or the dtype of an array of this rank."""

    path: Path
    kind: str
    rank: int = 0

    @property
    def is_array(self) -> bool:
        return self.kind not in ("text", "bytes", "value", UNTYPED)

    @classmethod
    def from_json(cls, listed: Sequence[Any]) -> "Feature":
        path, kind, rank = listed
        return cls(tuple(path), kind, rank)

    def as_json(self) -> list[Any]:
        return [list(self.path), self.kind, self.rank]

    def widened(self, other: "Feature") -> "Feature":
        """Numbers get a common dtype, and whatever else differs is MessagePack."""
        if self == other or UNTYPED in (self.kind, other.kind):
            return other if self.kind == UNTYPED else self
        if self.is_array and other.is_array and self.rank == other.rank:
            dtypes = dtype_named(self.kind), dtype_named(other.kind)
            if all(dtype.kind in "iuf" for dtype in dtypes):
                return self._replace(kind=common_dtype(*dtypes).name)
        return Feature(self.path, "value")

    @property
    def width(self) -> int:
        """How many dims it has: an array's shape, a 1 for a scalar, and else its bytes."""
        return max(self.rank, 1)


class Schema:
    """A record is its features' bytes, end to end. Their sizes are kept apart, as *dims*.

    Attributes:
        width: The number of a record's dims.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = list(features)
        self.structure = trees.from_paths([feature.path for feature in features])
        self.dtypes = [dtype_named(x.kind if x.is_array else "uint8") for x in features]
        self._first_dims = np.cumsum([0, *(feature.width for feature in features)]).tolist()
        self.width: int = self._first_dims[-1]

    def dims_of(self, feature: int) -> slice:
        """Returns where a feature's dims stand among those of a record."""
        return slice(self._first_dims[feature], self._first_dims[feature + 1])

    def sizes(self, dims: Ints) -> Ints:
        """Returns the bytes of each feature of each record."""
        counts = np.multiply.reduceat(np.maximum(dims, 0), self._first_dims[:-1], axis=1)
        sizes: Ints = counts * [dtype.itemsize for dtype in self.dtypes]
        sizes[:, 0] += np.maximum(OUTLIER - dims[:, 0], 0)
        return sizes

    def encode(self, example: Tree) -> tuple[list[int], bytes]:
        """Returns the dims and the record. What cannot be stored is a TypeError or a ValueError."""
        values: list[Any] = []
        dims: list[int] = []
        parts = []
        try:
            _collect(self.structure, example, values, is_root=True)
            for feature, dtype, value in zip(self.features, self.dtypes, values, strict=True):
                feature_dims, content = _encode(feature, dtype, value)
                dims += feature_dims
                parts.append(content)
        except _Misfit:
            # The order of the example's keys may come from a set, and differ between processes.
            is_dict = _has_named_features(example)
            content = pack_value(dict(sorted(example.items())) if is_dict else example)
            return [OUTLIER - len(content), *[NONE] * (self.width - 1)], content
        return dims, b"".join(parts)


class _Misfit(Exception):
    """The schema would change an example."""


def _collect(structure: Tree, value: Any, found: list[Any], *, is_root: bool = False) -> None:
    """Appends each feature's value. A key of the example itself that is absent gets None."""
    if structure == 0:
        found.append(value)
    elif type(structure) is dict and isinstance(value, trees.MAPPINGS):
        if value.keys() != structure.keys() and not (is_root and value.keys() < structure.keys()):
            raise _Misfit
        for key, branch in structure.items():
            if branch == 0:
                found.append(value.get(key))
            else:
                _collect(branch, value.get(key), found)
    elif type(structure) is type(value) is tuple and len(value) == len(structure):
        for branch, item in zip(structure, value, strict=True):
            _collect(branch, item, found)
    else:
        raise _Misfit


def _encode(feature: Feature, dtype: np.dtype[Any], value: Any) -> tuple[Sequence[int], bytes]:
    if value is None:
        return [NONE] * feature.width, b""
    if feature.is_array:
        array = _as_feature(value, dtype, feature.rank)
        if array is None:
            raise _Misfit
        return array.shape or [1], array.tobytes()
    if feature.kind == "value":
        content = pack_value(value)
    elif feature.kind == "text" and isinstance(value, str):
        content = value.encode(errors=TEXT_ERRORS)
    elif feature.kind == "bytes" and isinstance(value, bytes):
        content = value
    else:
        raise _Misfit
    return [len(content)], content


def _refuse_masked(value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("a mask would be lost. Store array.filled(value), and the mask apart")


def _as_feature(value: Any, dtype: np.dtype[Any], rank: int) -> np.ndarray | None:
    if type(value) is np.ndarray and value.dtype == dtype and value.ndim == rank:
        return value
    _refuse_masked(value)
    try:
        array = as_array(value)
    except (TypeError, ValueError):
        return None
    if array.shape == (0,) and rank:
        return np.zeros((0,) * rank, dtype)
    is_time = array.dtype.kind in "mM" or dtype.kind in "mM"
    if array.ndim != rank or (is_time and array.dtype.kind != dtype.kind):
        return None
    return cast_lossless(array, dtype)


class _PreparedTypes(TypePolicy[Feature]):
    def children(self, path: Path, value: Any) -> list[tuple[Any, Any]] | None:
        # Inner dicts without arrays stay whole, since the keys of such metadata often vary.
        if path and not _has_array(value):
            return None
        if _has_named_features(value):
            return [(str(key), child) for key, child in value.items()] or None
        return (list(enumerate(value)) or None) if type(value) is tuple else None

    def is_untyped(self, value: Any, *, is_first: bool = False) -> bool:
        # `np.array([])` is float64, whatever the other examples hold.
        is_empty = isinstance(value, np.ndarray) and value.shape == (0,) and value.dtype == float
        return value is None or is_empty or (isinstance(value, list) and not value)

    def type_of(self, path: Path, value: Any) -> Feature:
        if isinstance(value, str | bytes):
            return Feature(path, "text" if isinstance(value, str) else "bytes")
        is_typed = isinstance(value, np.ndarray) or not self.is_untyped(value)
        if is_typed and not isinstance(value, Mapping | tuple | bytearray):
            with contextlib.suppress(ValueError, TypeError):
                array = as_array(value)
                if _is_storable(array.dtype):
                    return Feature(path, array.dtype.name, array.ndim)
        return Feature(path, "value")

    def widen(self, known: Feature, path: Path, value: Any) -> Feature:
        return known.widened(self.type_of(path, value))


def _has_named_features(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _has_array(value: Any) -> bool:
    if isinstance(value, Mapping | tuple):
        return any(map(_has_array, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, np.ndarray)


class SchemaLearner:
    """Learns a schema from examples. Of dicts, it takes every key that any of them has.

    Attributes:
        record_sizes: The bytes of each example that has only arrays, and 0 for any other.
        total_bytes: About how many bytes all the examples take.
    """

    def __init__(self) -> None:
        self.record_sizes: set[int] = set()
        self.total_bytes = 0
        self._policy = _PreparedTypes()
        self._settled: Schema | None = None
        # For each key of the examples, or under None if the first is no dict.
        self._inferences: dict[str | None, TypeInference[Feature]] = {}

    def settle(self) -> None:
        """From here on, only an example that would be an outlier changes the schema."""
        self._settled = Schema(self.features())

    def add(self, example: Tree) -> None:
        values = [value for _, value in self._policy.features(example)]
        self.total_bytes += sum(map(size_of, values))
        if self._settled is not None and self._settled.encode(example)[0][0] > OUTLIER:
            return
        are_arrays = all(
            isinstance(value, np.ndarray | np.generic) and value.dtype != object for value in values
        )
        self.record_sizes.add(sum(value.nbytes for value in values) if are_arrays else 0)
        parts: dict[str | None, Tree] = {}
        if _has_named_features(example) and None not in self._inferences:
            parts = {key: {key: value} for key, value in example.items()}
        elif self._inferences.keys() <= {None}:
            parts = {None: example}
        for key, part in parts.items():
            if key in self._inferences:
                self._inferences[key].add(part)
            else:
                self._inferences[key] = TypeInference(self._policy, part)
        if self._settled is not None:
            self.settle()

    @property
    def is_complete(self) -> bool:
        """Whether there is a feature, and each has had a typed value."""
        return bool(self._inferences) and all(x.is_complete for x in self._inferences.values())

    def features(self, *, marks_untyped: bool = False) -> list[Feature]:
        """Returns the features. One without a typed value may get the kind `UNTYPED`."""
        found = []
        for inference in self._inferences.values():
            for path, feature in inference.result().items():
                is_marked = marks_untyped and path not in inference.types
                found.append(Feature(path, UNTYPED) if is_marked else feature)
        return found or [Feature((), UNTYPED if marks_untyped else "value")]


def merge_features(features: Iterable[Feature]) -> tuple[Feature, ...]:
    """Returns one feature for each path, which holds the values of all that have this path."""
    merged: dict[Path, Feature] = {}
    for feature in features:
        merged[feature.path] = merged.get(feature.path, feature).widened(feature)
    return tuple(merged.values())


def columns_of(features: Iterable[Feature]) -> list[Any]:
    """Returns the top-level keys of these features."""
    return list(dict.fromkeys(key for feature in features for key in feature.path[:1]))


class RecordDecoder(Processor[RawRecords]):
    """Turns records and their dims into examples with the chosen top-level features.

    Attributes:
        chosen: The numbers of those features in the schema.
        is_flat: Whether none of them is MessagePack.
    """

    def __init__(self, schema: Schema, columns: Sequence[str] | None) -> None:
        self._schema = schema
        paths = [feature.path for feature in schema.features]
        self.chosen = list(range(len(paths)))
        if columns is not None:
            self.chosen = [n for name in columns for n in self.chosen if paths[n][:1] == (name,)]
        self.structure = trees.from_paths([paths[number] for number in self.chosen])
        self.is_flat = all(schema.features[number].kind != "value" for number in self.chosen)

    def run(self, raw: RawRecords, keys: UInt64s) -> Processed:
        assert raw.dims is not None
        sizes = self._schema.sizes(raw.dims)
        stops = sizes.cumsum(axis=1)
        columns = []
        nulls = []
        for number in self.chosen:
            parts = raw.data.tolist()
            if len(self._schema.features) > 1:
                starts = stops[:, number] - sizes[:, number]
                bounds = map(slice, starts.tolist(), stops[:, number].tolist())
                parts = list(map(bytes.__getitem__, parts, bounds))
            dims = raw.dims[:, self._schema.dims_of(number)]
            is_null = dims[:, 0] == NONE
            if is_null.any():
                parts = [parts[row] for row in np.flatnonzero(~is_null)]
                dims = dims[~is_null]
            columns.append(self._column(number, parts, dims))
            nulls.append(is_null)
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
        return objects(parts if feature.kind == "bytes" else list(map(unpack_value, parts)))


class OutlierDecoder(Processor[RawRecords]):
    """Decodes a folder with outliers as if its schema had been learnt from all examples.

    So it does not matter whether the sample has met them. Each dict gets all keys, and each number
    the dtype of its feature in `features`, unless that would change it.
    """

    def __init__(
        self, schema: Schema, features: Sequence[Feature], columns: Sequence[str] | None
    ) -> None:
        self._decoder = RecordDecoder(schema, None)
        self._arrays = {feature.path: feature for feature in features if feature.is_array}
        self._branches = {path[:depth] for path in self._arrays for depth in range(len(path))}
        self._columns = columns
        self._absent = {key: None for key in columns_of(features) if isinstance(key, str)}

    def run(self, raw: RawRecords, keys: UInt64s) -> Processed:
        assert raw.dims is not None
        is_outlier = raw.dims[:, 0] <= OUTLIER
        rows = np.flatnonzero(~is_outlier)
        usual = iter(
            examples_of(self._decoder.run(raw.take(rows), keys[rows])) if len(rows) else ()
        )
        examples = (
            unpack_value(record) if is_whole else next(usual)
            for record, is_whole in zip(raw.data, is_outlier, strict=True)
        )
        return [self._with_keys(self._cast(example, ())) for example in examples]

    def _cast(self, value: Any, path: Path) -> Any:
        if path in self._branches and isinstance(value, dict):
            return {key: self._cast(item, (*path, key)) for key, item in value.items()}
        if path in self._branches and isinstance(value, tuple):
            return tuple(self._cast(item, (*path, key)) for key, item in enumerate(value))
        if path not in self._arrays or value is None:
            return value
        feature = self._arrays[path]
        array = _as_feature(value, dtype_named(feature.kind), feature.rank)
        return value if array is None else array[()]

    def _with_keys(self, example: Tree) -> Tree:
        if not _has_named_features(example):
            return example
        if self._columns is None:
            return {**self._absent, **example}
        return {key: example.get(key) for key in self._columns}


def _with_nulls(column: Column, nulls: np.ndarray) -> list[Any]:
    rows = iter([] if nulls.all() else rows_of(column))
    return [None if is_null else next(rows) for is_null in nulls.tolist()]


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "biufcmM" and dtype.char not in "gG") or dtype.name == "bfloat16"


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


def pack_value(value: Any) -> bytes:
    """Returns nested Python and NumPy values as MessagePack. Anything else is a TypeError."""
    return bytes(
        msgpack.packb(value, default=_to_msgpack, strict_types=True, unicode_errors=TEXT_ERRORS)
    )


def _to_msgpack(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)[:]
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Mapping | list):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, pack_value(list(value)))
    if isinstance(value, int):
        return msgpack.ExtType(_INTEGER, hex(value).encode())
    if type(value) in _PARSERS:
        return msgpack.ExtType(_TEXTUAL, pack_value([type(value).__name__, str(value)]))
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        _refuse_masked(value)
        array = np.asarray(value)
        shape = list(array.shape)
        if array.dtype.kind in "OSUT":
            return msgpack.ExtType(_OBJECTS, pack_value([shape, array.ravel().tolist()]))
        if _is_storable(array.dtype):
            content = array.astype(dtype_named(array.dtype.name)).tobytes()
            code = _SCALAR if isinstance(value, np.generic) else _ARRAY
            return msgpack.ExtType(code, pack_value([array.dtype.name, shape, content]))
    raise TypeError(
        f"it holds the {type(value).__name__} {value!r:.60}, but only arrays, numbers, strings, "
        "bytes, dates, None, and lists, tuples and dicts of them can be stored"
    )


def unpack_value(content: bytes) -> Any:
    return msgpack.unpackb(
        content, ext_hook=_from_extension, strict_map_key=False, unicode_errors=TEXT_ERRORS
    )


def _from_extension(code: int, content: bytes) -> Any:
    if code == _INTEGER:
        return int(content, 16)
    parts = unpack_value(content)
    if code == _TUPLE:
        return tuple(parts)
    if code == _TEXTUAL:
        name, text = parts
        return next(parse(text) for kind, parse in _PARSERS.items() if kind.__name__ == name)
    if code == _OBJECTS:
        shape, items = parts
        return objects(items).reshape(shape)
    dtype, shape, data = parts
    array = np.frombuffer(data, dtype_named(dtype)).reshape(shape).copy()
    return array[()] if code == _SCALAR else array
