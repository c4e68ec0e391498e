"""The features of prepared examples: learning them, and turning examples to bytes and back."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgpack
import numpy as np

from dethost.batching.columns import Column, Columns, Ragged, as_array, cast_lossless, rows_of
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import RawRecords
from dethost.batching.spec import TypeInference, TypePolicy
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, UInt64s, objects

# The dims of a feature that is None.
NONE = -1
# JSON can hold half a surrogate pair, and Python then does too.
TEXT_ERRORS = "surrogatepass"

# The codes of MessagePack's extension types.
_ARRAY, _SCALAR, _OBJECTS, _TUPLE, _INTEGER = range(5)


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
        self.dtypes = [_dtype_named(x.kind if x.is_array else "uint8") for x in features]
        self._first_dims = np.cumsum([0, *(feature.width for feature in features)]).tolist()
        self.width: int = self._first_dims[-1]

    def dims_of(self, feature: int) -> slice:
        """Returns where a feature's dims stand among those of a record."""
        return slice(self._first_dims[feature], self._first_dims[feature + 1])

    def sizes(self, dims: Ints) -> Ints:
        """Returns the bytes of each feature of each record."""
        counts = np.multiply.reduceat(np.maximum(dims, 0), self._first_dims[:-1], axis=1)
        sizes: Ints = counts * [dtype.itemsize for dtype in self.dtypes]
        return sizes

    def values(self, example: Tree) -> list[Any]:
        """Returns each feature's value, or raises a ValueError if the features are others."""
        found: list[Any] = []
        _collect(self.structure, example, (), found)
        return found

    def encode(self, example: Tree) -> tuple[list[int], bytes]:
        """Returns the dims and the record, or raises a ValueError if they would change a value."""
        dims: list[int] = []
        parts = []
        values = self.values(example)
        for feature, dtype, value in zip(self.features, self.dtypes, values, strict=True):
            try:
                feature_dims, content = _encode(feature, dtype, value)
            except (TypeError, ValueError, OverflowError) as error:
                name = trees.name_of(feature.path)
                raise ValueError(f"the feature {name!r} cannot be stored: {error}") from None
            dims += feature_dims
            parts.append(content)
        return dims, b"".join(parts)


def _collect(structure: Tree, value: Any, path: Path, found: list[Any]) -> None:
    if structure == 0:
        found.append(value)
    elif type(structure) is dict and isinstance(value, trees.MAPPINGS):
        if value.keys() != structure.keys():
            raise _other_features(path, list(value), list(structure))
        for key, branch in structure.items():
            if branch == 0:
                found.append(value[key])
            else:
                _collect(branch, value[key], (*path, key), found)
    elif type(structure) is type(value) is tuple and len(value) == len(structure):
        for key, branch in enumerate(structure):
            _collect(branch, value[key], (*path, key), found)
    else:
        raise _other_features(path, value, structure)


def _other_features(path: Path, found: Any, first: Any) -> ValueError:
    name = repr(trees.name_of(path)) if path else "the result"
    return ValueError(
        f"{name} has {found!r:.200}, where the first has {first!r:.200}. All examples need the "
        "same features, so give None for one that is absent"
    )


def _encode(feature: Feature, dtype: np.dtype[Any], value: Any) -> tuple[Sequence[int], bytes]:
    if value is None:
        return [NONE] * feature.width, b""
    if feature.is_array:
        array = _as_feature(value, dtype, feature.rank)
        if array is None:
            raise _other_type(value, f"{feature.kind} of rank {feature.rank}")
        return array.shape or [1], array.tobytes()
    if feature.kind == "value":
        content = pack_value(value)
    elif feature.kind == "text" and isinstance(value, str):
        content = value.encode(errors=TEXT_ERRORS)
    elif feature.kind == "bytes" and isinstance(value, bytes):
        content = value
    else:
        raise _other_type(value, feature.kind)
    return [len(content)], content


def _other_type(value: Any, expected: str) -> ValueError:
    return ValueError(
        f"it holds {value!r:.80}, but the first examples have {expected}. Give it one type in all "
        "of them, as np.asarray(value, dtype) does"
    )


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


class _PreparedTypes(TypePolicy[Feature]):
    """Numbers widen to a common dtype, and whatever else differs is stored as MessagePack."""

    def children(self, path: Path, value: Any) -> list[tuple[Any, Any]] | None:
        # Inner dicts without arrays stay whole, since the keys of such metadata often vary.
        if path and not _has_array(value):
            return None
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return [(str(key), child) for key, child in value.items()] or None
        return (list(enumerate(value)) or None) if type(value) is tuple else None

    def is_untyped(self, value: Any, *, is_first: bool = False) -> bool:
        return value is None or (isinstance(value, list) and not value)

    def type_of(self, path: Path, value: Any) -> Feature:
        if isinstance(value, str | bytes):
            return Feature(path, "text" if isinstance(value, str) else "bytes")
        if not self.is_untyped(value) and not isinstance(value, Mapping | tuple | bytearray):
            with contextlib.suppress(ValueError, TypeError):
                array = as_array(value)
                if _is_storable(array.dtype):
                    return Feature(path, array.dtype.name, array.ndim)
        return Feature(path, "value")

    def widen(self, known: Feature, path: Path, value: Any) -> Feature:
        other = self.type_of(path, value)
        if known == other:
            return known
        if known.is_array and other.is_array and known.rank == other.rank:
            dtypes = _dtype_named(known.kind), _dtype_named(other.kind)
            if all(dtype.kind in "iuf" for dtype in dtypes):
                return known._replace(kind=np.result_type(*dtypes).name)
        return Feature(path, "value")


def _has_array(value: Any) -> bool:
    if isinstance(value, Mapping | tuple):
        return any(map(_has_array, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, np.ndarray)


class SchemaLearner:
    """Learns a schema from examples. The first one says which features there are.

    Attributes:
        record_sizes: The bytes of each example that has only arrays, and 0 for any other.
    """

    def __init__(self) -> None:
        self.record_sizes: set[int] = set()
        self._inference: TypeInference[Feature] | None = None
        self._outline = Schema([])

    def add(self, example: Tree) -> None:
        """Raises a ValueError if the example has other features than the first."""
        if self._inference is None:
            self._inference = TypeInference(_PreparedTypes(), example)
            self._outline = Schema([Feature(path, "value") for path in self._inference.first])
        values = self._outline.values(example)
        are_arrays = all(
            isinstance(value, np.ndarray | np.generic) and value.dtype != object for value in values
        )
        self.record_sizes.add(sum(value.nbytes for value in values) if are_arrays else 0)
        self._inference.add(example)

    @property
    def is_complete(self) -> bool:
        """Whether there was an example, and every feature has had a typed value."""
        return self._inference is not None and self._inference.is_complete

    def features(self) -> list[Feature]:
        if self._inference is None:
            return [Feature((), "value")]
        return list(self._inference.result().values())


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


def _with_nulls(column: Column, nulls: np.ndarray) -> list[Any]:
    rows = iter([] if nulls.all() else rows_of(column))
    return [None if is_null else next(rows) for is_null in nulls.tolist()]


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "biufcmM" and dtype.char not in "gG") or dtype.name == "bfloat16"


def _dtype_named(name: str) -> np.dtype[Any]:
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
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        shape = list(array.shape)
        if array.dtype.kind in "OSUT":
            return msgpack.ExtType(_OBJECTS, pack_value([shape, array.ravel().tolist()]))
        if _is_storable(array.dtype):
            content = array.astype(_dtype_named(array.dtype.name)).tobytes()
            code = _SCALAR if isinstance(value, np.generic) else _ARRAY
            return msgpack.ExtType(code, pack_value([array.dtype.name, shape, content]))
    raise TypeError(
        f"it holds the {type(value).__name__} {value!r:.60}, but only arrays, numbers, strings, "
        "bytes, None, and lists, tuples and dicts of them can be stored"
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
    if code == _OBJECTS:
        shape, items = parts
        return objects(items).reshape(shape)
    dtype, shape, data = parts
    array = np.frombuffer(data, _dtype_named(dtype)).reshape(shape).copy()
    return array[()] if code == _SCALAR else array
