"""Arrow's types as dethost tells them apart, and its arrays as NumPy and Python values.

pyarrow takes a while to import, so it is loaded on first use.
"""

from typing import Any

import numpy as np

from dethost.util.lazy import pa
from dethost.util.vectors import objects


def _is_list(kind: Any) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def plain_type(kind: Any) -> Any:
    """Returns one type for all ways to store the same values."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        return pa.large_binary()
    if _is_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def common_type(one: Any, other: Any) -> Any:
    """Returns the type that two plain types share, or None.

    A writer that saw only nulls has no type for them, so the null type goes with any other.
    """
    if pa.types.is_null(one) or pa.types.is_null(other):
        return other if pa.types.is_null(one) else one
    if _is_list(one) and _is_list(other):
        inner = common_type(one.value_type, other.value_type)
        return None if inner is None else pa.large_list(inner)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        if sorted(field.name for field in one) != sorted(field.name for field in other):
            return None
        fields = [(x.name, common_type(x.type, other.field(x.name).type)) for x in one]
        return None if any(kind is None for _, kind in fields) else pa.struct(fields)
    return one if one == other else None


def in_type(array: Any, kind: Any) -> Any:
    """Converts an array to the common type of its column."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_struct(array.type):
        children = [in_type(array.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=nulls)
    if _is_list(array.type):
        values = in_type(array.flatten(), kind.value_type)
        offsets = pa.array(_bounds(array))
        return pa.LargeListArray.from_arrays(offsets, values, type=kind, mask=nulls)
    return array.cast(kind)


def _bounds(lists: Any) -> np.ndarray:
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    return np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def is_number(kind: Any) -> bool:
    """Whether NumPy has a dtype for it, as it has for times."""
    is_time = pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)
    return bool(
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or pa.types.is_boolean(kind)
        or is_time
    )


def is_string(kind: Any) -> bool:
    return bool(pa.types.is_large_string(kind) or pa.types.is_large_binary(kind))


def is_vector(kind: Any) -> bool:
    return _is_list(kind) and is_number(kind.value_type)


def values_of(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values of an array of a plain type, and which of them stand for None."""
    nulls = np.zeros(len(array), bool)
    if array.null_count:
        nulls = array.is_null().to_numpy(zero_copy_only=False)
    if is_number(array.type) and array.null_count:
        # With nulls, pyarrow would make floats of integers.
        present = array.drop_null().to_numpy(zero_copy_only=False)
        values = np.zeros(len(array), present.dtype)
        values[~nulls] = present
    elif is_number(array.type):
        values = array.to_numpy(zero_copy_only=False)
    elif _is_list(array.type):
        values = objects(_lists(array))
    elif pa.types.is_struct(array.type):
        names = [field.name for field in array.type]
        rows = zip(*(to_list(*values_of(child)) for child in array.flatten()), strict=True)
        values = objects([dict(zip(names, row, strict=True)) for row in rows])
    else:
        values = objects(array.to_pylist())
    return values, nulls


def to_list(values: np.ndarray, nulls: np.ndarray) -> list[Any]:
    """Returns the values in a list, with None for the nulls."""
    items = list(values)
    for row in np.flatnonzero(nulls).tolist():
        items[row] = None
    return items


def _lists(array: Any) -> list[Any]:
    """A list of numbers is an array, unless it holds a None."""
    values, nulls = values_of(array.flatten())
    bounds = _bounds(array).tolist()
    rows = list(map(slice, bounds, bounds[1:]))
    if not is_number(array.type.value_type):
        return list(map(to_list(values, nulls).__getitem__, rows))
    if not nulls.any():
        return list(map(values.__getitem__, rows))
    return [to_list(values[row], nulls[row]) if nulls[row].any() else values[row] for row in rows]
