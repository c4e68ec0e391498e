"""Copies of anyone's batches, made of NumPy arrays alone, so that their bits can be compared."""

import copyreg
import dataclasses
import hashlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from absl import logging

from dethost.util.lazy import jax

# An array, None, or a dict, tuple or list of copies. An array of objects holds only digests.
Copy: TypeAlias = Any

_NUMBERS = (int, float, complex, np.number, np.bool_)


def copy_of(value: Any, parents: tuple[int, ...] = ()) -> Copy:
    """Copies a batch, since a pipeline may use its buffers again.

    >>> import types
    >>> copy_of(types.SimpleNamespace(ids=[1, 2], pair=[np.ones(1), None]))
    {'ids': array([1, 2]), 'pair': [array([1.]), None]}
    """
    if value is None:
        return None
    if isinstance(value, str | bytes):
        return np.array(_text_digest(value), object)
    if id(value) in parents:
        return np.array(parents.index(id(value)))
    parents = (*parents, id(value))
    if _has(value, "nested_row_splits"):
        rows = (digest(copy_of(row)) for row in value.to_list())
        return {f"ragged {value.dtype.name}": _digests(rows)}
    if _has(value, "indices", "values", "dense_shape"):
        return _sparse_rows(value)
    is_list = isinstance(value, Sequence) and not isinstance(value, tuple)
    if is_list and not _is_vector(value):
        items = [copy_of(item, parents) for item in value]
        return tuple(items) if items and isinstance(value[0], Mapping) else items
    if is_list or isinstance(value, _NUMBERS) or _is_array(value):
        return _array_copy(value, parents)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(copy_of(item, parents) for item in value)
    if fields := fields_of(value):
        return {name: copy_of(field, parents) for name, field in fields.items()}
    return np.array(digest(copy_of(_identity(value), parents)), object)


def digest(copy: Copy) -> bytes:
    """Returns bytes that two copies share only if they have the same form and bits."""
    if isinstance(copy, np.ndarray):
        bits = b"".join(copy.flat) if copy.dtype == object else copy.tobytes()
        return _hash(form_of(copy).encode() + bits)
    if isinstance(copy, dict):
        return _hash(b"{" + b"".join(_text_digest(n) + digest(copy[n]) for n in sorted(copy)))
    return _hash(b"" if copy is None else b"(" + b"".join(map(digest, copy)))


def outline_of(copy: Copy) -> Copy:
    """Returns a copy with the same shapes and dtypes, whose arrays take no memory."""
    if isinstance(copy, np.ndarray):
        blank = np.array(b"", object) if copy.dtype == object else np.zeros((), copy.dtype)
        return np.broadcast_to(blank, copy.shape)
    if isinstance(copy, dict):
        return {name: outline_of(field) for name, field in copy.items()}
    return None if copy is None else type(copy)(map(outline_of, copy))


def form_of(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def row_digests(copy: Copy) -> np.ndarray:
    """Returns a digest for each row, or a single one if there are no rows."""
    if isinstance(copy, list | tuple):
        return _digests(map(digest, copy))
    if isinstance(copy, np.ndarray) and copy.ndim:
        return _digests(digest(copy[row, ...]) for row in range(len(copy)))
    return np.array(digest(copy), object)


def fields_of(value: Any) -> dict[str, Any]:
    """Returns the parts of a mapping, a tuple, a list or a plain object, by name or position."""
    if isinstance(value, Mapping):
        fields = {str(key): field for key, field in value.items()}
        return fields if len(fields) == len(value) else {repr(k): f for k, f in value.items()}
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(len(value)))
        return dict(zip(map(str, names), value, strict=True))
    if _is_code(value) or _is_array(value):
        return {}
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    recipe = _recipe(value)
    if recipe and (recipe[1] not in [(), (type(value),)] or any(recipe[3:])):
        return {}  # Its attributes are not all that it holds.
    slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
    own = {name: getattr(value, name, None) for name, _ in slots if not name.startswith("__")}
    return {**own, **getattr(value, "__dict__", {})}


def plain_array(value: Any) -> np.ndarray:
    """Converts a list, or any library's array. Strings get the dtype `object`, and stay whole."""
    if _has(value, "todense"):
        value = value.todense()
    if _has(value, "detach", "cpu"):  # PyTorch's tensors, which may be on a device or in a graph.
        value = value.detach().cpu()
    if str(getattr(value, "dtype", "")).startswith("key<"):
        value = jax.random.key_data(value)
    try:
        array = np.asarray(value)
    except TypeError:  # A dtype that the library cannot hand to NumPy, as PyTorch's bfloat16.
        array = np.asarray(value.tolist())
    return np.asarray(value, object) if array.dtype.kind in "SUT" else array


def _has(value: Any, *names: str) -> bool:
    # Asks the class, since a dict whose keys are attributes may answer anything.
    return all(hasattr(type(value), name) for name in names)


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)


def _is_array(value: Any) -> bool:
    return any(_has(value, name) for name in ("__array__", "__array_interface__", "todense"))


def _is_vector(items: Any) -> bool:
    kinds = set(map(type, items))
    return len(kinds) == 1 and issubclass(kinds.pop(), (*_NUMBERS, str, bytes))


def _array_copy(value: Any, parents: tuple[int, ...]) -> Copy:
    if isinstance(value, np.ma.MaskedArray):
        return copy_of({"data": value.filled(), "mask": np.ma.getmaskarray(value)}, parents)
    array = plain_array(value)
    if array.dtype.names:
        return copy_of({name: array[name] for name in array.dtype.names}, parents)
    if array.dtype != object:
        return array.copy()
    return _digests(_item_digest(item, parents) for item in array.flat).reshape(array.shape)


def _item_digest(item: Any, parents: tuple[int, ...]) -> bytes:
    if isinstance(item, str | bytes):
        return _text_digest(item)
    if isinstance(item, int):  # NumPy has no dtype for a large one.
        return _hash(hex(item).encode())
    return digest(copy_of(item, parents))


def _sparse_rows(tensor: Any) -> Copy:
    indices, values = np.asarray(tensor.indices), plain_array(tensor.values)
    count, *shape = np.asarray(tensor.dense_shape).tolist()
    chosen = (indices[:, 0] == row for row in range(count))
    rows = (digest(copy_of((shape, indices[own, 1:], values[own]))) for own in chosen)
    return {f"sparse {values.dtype}": _digests(rows)}


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """Returns what `pickle` would make the value from, if it can."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # Each class refuses in its own way.
        return None
    return (None, (recipe,)) if isinstance(recipe, str) else tuple(recipe)


def _identity(value: Any) -> Any:
    """Describes a value that has no fields, such as a date, a set or a function."""
    if _is_code(value):
        return value.__name__
    kind = type(value).__qualname__
    if isinstance(value, set | frozenset):
        return kind, sorted(digest(copy_of(item)) for item in value)
    if (recipe := _recipe(value)) is None:
        logging.log_first_n(logging.WARNING, "The content of a %s is not compared.", 1, kind)
        return kind
    return kind, recipe[1:3], [list(items or ()) for items in recipe[3:5]]


def _digests(digests: Iterable[bytes]) -> np.ndarray:
    return np.array(list(digests), object)


def _text_digest(text: str | bytes) -> bytes:
    if isinstance(text, str):
        return _hash(b"s" + text.encode(errors="surrogatepass"))
    return _hash(b"b" + text)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
