"""Nested Python and NumPy values as MessagePack."""

from collections.abc import Mapping
from typing import Any, cast

import msgpack
import numpy as np

from dethost.util.vectors import objects

_ARRAY, _SCALAR, _OBJECTS, _TUPLE, _INTEGER = range(5)
# JSON can hold half a surrogate pair, and Python then does too.
TEXT_ERRORS = "surrogatepass"


def is_storable(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "biufcmM" and dtype.char not in "gG") or dtype.name == "bfloat16"


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(name)


def packed(value: Any) -> bytes:
    """Raises a TypeError for what cannot be stored."""
    return bytes(
        msgpack.packb(value, default=_plain, strict_types=True, unicode_errors=TEXT_ERRORS)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)[:]
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Mapping | list):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, packed(list(value)))
    if isinstance(value, int):
        return msgpack.ExtType(_INTEGER, hex(value).encode())
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "OSUT":
            return msgpack.ExtType(_OBJECTS, packed([list(array.shape), array.ravel().tolist()]))
        if is_storable(array.dtype):
            content = array.astype(dtype_named(array.dtype.name)).tobytes()
            code = _SCALAR if isinstance(value, np.generic) else _ARRAY
            return msgpack.ExtType(code, packed([array.dtype.name, list(array.shape), content]))
    raise TypeError(
        f"it holds the {type(value).__name__} {value!r:.60}, but only arrays, numbers, strings, "
        "bytes, None, and lists, tuples and dicts of them can be stored"
    )


def unpacked(content: bytes) -> Any:
    return msgpack.unpackb(
        content, ext_hook=_rich, strict_map_key=False, unicode_errors=TEXT_ERRORS
    )


def _rich(code: int, content: bytes) -> Any:
    if code == _INTEGER:
        return int(content, 16)
    parts = unpacked(content)
    if code == _TUPLE:
        return tuple(parts)
    if code == _OBJECTS:
        return objects(parts[1]).reshape(parts[0])
    array = np.frombuffer(parts[2], dtype_named(parts[0])).reshape(parts[1]).copy()
    return array[()] if code == _SCALAR else array
