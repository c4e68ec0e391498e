"""Snapshots: copies of any library's batches, made of NumPy arrays so that bits can be compared.

The locks of `verify --loader` hold digests of snapshots, so those must not change.
"""

import copyreg
import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from absl import logging

from dethost.util.lazy import jax

# An array, None, or a dict, tuple or list of snapshots. An array of objects holds only digests.
Snapshot: TypeAlias = Any
# A feature's name, and its array in each of several batches, or None where a batch lacks it.
Feature: TypeAlias = tuple[str, list[np.ndarray | None]]

_NUMBERS = (int, float, complex, np.number, np.bool_)


def snapshot_of(value: Any, parents: tuple[int, ...] = ()) -> Snapshot:
    """Copies a batch, since a pipeline may use its buffers again.

    >>> import types
    >>> snapshot_of(types.SimpleNamespace(ids=[1, 2], pair=[np.ones(1), None]))
    {'ids': array([1, 2]), 'pair': [array([1.]), None]}

    Args:
        value: A batch, or a part of one.
        parents: The ids of the containers around `value`, so that a cycle ends.
    """
    if value is None:
        return None
    if isinstance(value, str | bytes):
        return np.array(_text_digest(value), object)
    if id(value) in parents:
        return np.array(parents.index(id(value)))
    parents = (*parents, id(value))
    if _has(value, "nested_row_splits"):
        return _ragged_snapshot(value)
    if _has(value, "indices", "values", "dense_shape"):
        return _sparse_snapshot(value)
    if isinstance(value, Sequence) and not isinstance(value, tuple):
        return _list_snapshot(value, parents)
    if isinstance(value, _NUMBERS) or _is_array(value):
        return _array_snapshot(value, parents)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(snapshot_of(item, parents) for item in value)
    fields = fields_of(value)
    if fields:
        return {name: snapshot_of(field, parents) for name, field in fields.items()}
    return np.array(digest(snapshot_of(_describe_opaque(value), parents)), object)


def digest(snapshot: Snapshot) -> bytes:
    """Returns bytes that two snapshots share only if they have the same structure and bits."""
    if snapshot is None:
        return _hash(b"")
    if isinstance(snapshot, np.ndarray):
        bits = b"".join(snapshot.flat) if snapshot.dtype == object else snapshot.tobytes()
        return _hash(spec_of(snapshot).encode() + bits)
    if isinstance(snapshot, dict):
        fields = (_text_digest(name) + digest(snapshot[name]) for name in sorted(snapshot))
        return _hash(b"{" + b"".join(fields))
    return _hash(b"(" + b"".join(map(digest, snapshot)))


def row_digests(snapshot: Snapshot) -> np.ndarray:
    """Returns a digest for each row, or a single one if there are no rows."""
    if isinstance(snapshot, list | tuple):
        return _object_array(map(digest, snapshot))
    if isinstance(snapshot, np.ndarray) and snapshot.ndim:
        return _object_array(digest(snapshot[row, ...]) for row in range(len(snapshot)))
    return np.array(digest(snapshot), object)


def spec_of(array: np.ndarray | None) -> str:
    """Returns the dtype and shape as text, or "absent".

    >>> spec_of(np.zeros((2, 3), np.int32))
    'int32[2, 3]'
    """
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def without_values(snapshot: Snapshot) -> Snapshot:
    """Returns a snapshot with the same shapes and dtypes, whose arrays take no memory."""
    if snapshot is None:
        return None
    if isinstance(snapshot, np.ndarray):
        zero = np.array(b"", object) if snapshot.dtype == object else np.zeros((), snapshot.dtype)
        return np.broadcast_to(zero, snapshot.shape)
    if isinstance(snapshot, dict):
        return {name: without_values(field) for name, field in snapshot.items()}
    return type(snapshot)(map(without_values, snapshot))


def features_of(
    batches: Sequence[Snapshot], holds_rows: Callable[[Sequence[Snapshot]], bool], path: str = ""
) -> Iterator[Feature]:
    """Lines up several batches feature by feature. A nested feature is named `outer/inner`.

    A list may hold features, as `[x, y]` does, or the rows of one feature. One batch does not
    tell which, so `holds_rows` is asked, with the list or tuple that each batch has there.
    """
    present = [batch for batch in batches if batch is not None]
    if not present:
        return
    if all(isinstance(batch, np.ndarray) for batch in present):
        yield path or "example", list(batches)
        return
    are_dicts = all(isinstance(batch, dict) for batch in present)
    are_sequences = all(isinstance(batch, list | tuple) for batch in present)
    if are_dicts or (are_sequences and not holds_rows(batches)):
        batch_fields = [{} if batch is None else fields_of(batch) for batch in batches]
        for name in sorted({name for fields in batch_fields for name in fields}):
            children = [fields.get(name) for fields in batch_fields]
            yield from features_of(children, holds_rows, f"{path}/{name}" if path else name)
    else:
        arrays = [None if batch is None else row_digests(batch) for batch in batches]
        yield path or "example", arrays


def fields_of(value: Any) -> dict[str, Any]:
    """Returns the parts of a mapping, a tuple, a list or a plain object, by name or position."""
    if isinstance(value, Mapping):
        fields = {str(key): field for key, field in value.items()}
        if len(fields) < len(value):  # As with the keys 1 and "1".
            return {repr(key): field for key, field in value.items()}
        return fields
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(len(value)))
        return dict(zip(map(str, names), value, strict=True))
    if _is_code(value) or _is_array(value):
        return {}
    if dataclasses.is_dataclass(value):
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: getattr(value, name) for name in compared}
    if _holds_more_than_attributes(value):
        return {}
    slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
    in_slots = {name: getattr(value, name, None) for name, _ in slots if not name.startswith("__")}
    return {**in_slots, **getattr(value, "__dict__", {})}


def to_numpy(value: Any) -> np.ndarray:
    """Converts a list, or any library's array. Strings get the dtype `object`, and stay whole."""
    if _has(value, "todense"):
        value = value.todense()
    if _has(value, "detach", "cpu"):  # PyTorch's tensors, which may be on a device or in a graph.
        value = value.detach().cpu()
    if str(getattr(value, "dtype", "")).startswith("key<"):
        value = jax.random.key_data(value)
    try:
        array = np.asarray(value)
    except TypeError:  # A dtype that the library cannot pass to NumPy, as PyTorch's bfloat16.
        array = np.asarray(value.tolist())
    return np.asarray(value, object) if array.dtype.kind in "SUT" else array


def _list_snapshot(items: Sequence[Any], parents: tuple[int, ...]) -> Snapshot:
    item_types = set(map(type, items))
    if len(item_types) == 1 and issubclass(item_types.pop(), (*_NUMBERS, str, bytes)):
        return _array_snapshot(items, parents)
    snapshots = [snapshot_of(item, parents) for item in items]
    return tuple(snapshots) if snapshots and isinstance(items[0], Mapping) else snapshots


def _array_snapshot(value: Any, parents: tuple[int, ...]) -> Snapshot:
    if isinstance(value, np.ma.MaskedArray):
        return snapshot_of({"data": value.filled(), "mask": np.ma.getmaskarray(value)}, parents)
    array = to_numpy(value)
    if array.dtype.names:
        return snapshot_of({name: array[name] for name in array.dtype.names}, parents)
    if array.dtype != object:
        return array.copy()
    return _object_array(_item_digest(item, parents) for item in array.flat).reshape(array.shape)


def _item_digest(item: Any, parents: tuple[int, ...]) -> bytes:
    if isinstance(item, str | bytes):
        return _text_digest(item)
    if isinstance(item, int):  # NumPy has no dtype for a large one.
        return _hash(hex(item).encode())
    return digest(snapshot_of(item, parents))


def _ragged_snapshot(tensor: Any) -> Snapshot:
    rows = (digest(snapshot_of(row)) for row in tensor.to_list())
    return {f"ragged {tensor.dtype.name}": _object_array(rows)}


def _sparse_snapshot(tensor: Any) -> Snapshot:
    indices = np.asarray(tensor.indices)
    values = to_numpy(tensor.values)
    row_count, *shape = np.asarray(tensor.dense_shape).tolist()
    rows = []
    for row in range(row_count):
        in_row = indices[:, 0] == row
        rows.append(digest(snapshot_of((shape, indices[in_row, 1:], values[in_row]))))
    return {f"sparse {values.dtype}": _object_array(rows)}


def _describe_opaque(value: Any) -> Any:
    """Describes a value that has no fields, such as a date, a set or a function."""
    if _is_code(value):
        return value.__name__
    type_name = type(value).__qualname__
    if isinstance(value, set | frozenset):
        return type_name, sorted(digest(snapshot_of(item)) for item in value)
    reduced = _reduce(value)
    if reduced is None:
        logging.log_first_n(logging.WARNING, "The content of a %s is not compared.", 1, type_name)
        return type_name
    arguments_and_state = reduced[1:3]
    list_and_dict_items = [list(items or ()) for items in reduced[3:5]]
    return type_name, arguments_and_state, list_and_dict_items


def _holds_more_than_attributes(value: Any) -> bool:
    reduced = _reduce(value)
    if not reduced:
        return False
    has_arguments = reduced[1] not in [(), (type(value),)]
    return has_arguments or any(reduced[3:])


def _reduce(value: Any) -> tuple[Any, ...] | None:
    """Returns the tuple of `__reduce__`, from which `pickle` would make the value, if it can."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Each class refuses in a different way.
        return None
    return (None, (reduced,)) if isinstance(reduced, str) else tuple(reduced)


def _has(value: Any, *names: str) -> bool:
    # Asks the class, since a dict whose keys are attributes may answer anything.
    return all(hasattr(type(value), name) for name in names)


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)


def _is_array(value: Any) -> bool:
    return any(_has(value, name) for name in ("__array__", "__array_interface__", "todense"))


def _object_array(digests: Iterable[bytes]) -> np.ndarray:
    return np.array(list(digests), object)


def _text_digest(text: str | bytes) -> bytes:
    if isinstance(text, str):
        return _hash(b"s" + text.encode(errors="surrogatepass"))
    return _hash(b"b" + text)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
