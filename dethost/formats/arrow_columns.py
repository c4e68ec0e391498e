"""Arrow columns: the type that several files have in common, and their values in NumPy.

A *plain* type is the one that `plain_type` gives for all ways to store the same values.
"""

from typing import Any

import numpy as np

from dethost.errors import DataError
from dethost.formats.shards import Shard
from dethost.util.lazy import pa
from dethost.util.vectors import objects

READ_APART = (
    "Leave it out with columns=, or make a source of each kind of file, make them alike with map, "
    "and join them with dethost.concatenate."
)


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


def common_type(kinds: dict[Any, Shard], path: tuple[str, ...], lacking: dict[str, Shard]) -> Any:
    """Returns the type that holds all values of some plain types, each of which a file has.

    It notes in `lacking` each field that only some of them have, with a file that lacks it.
    """
    # A writer that saw only nulls has no type for them.
    kinds = {kind: shard for kind, shard in kinds.items() if not pa.types.is_null(kind)}
    first, *others = kinds or [pa.null()]
    if not others:
        return first
    for other in others:
        if _family_of(other) != _family_of(first):
            raise DataError(
                f"The column {'.'.join(path)!r} is {type_name(other)} in {kinds[other]}, but "
                f"{type_name(first)} in {kinds[first]}. {READ_APART}"
            )
    if _is_list(first):
        inner = {kind.value_type: shard for kind, shard in kinds.items()}
        return pa.large_list(common_type(inner, path, lacking))
    if not pa.types.is_struct(first):
        # Among three types of numbers, pyarrow's result depends on their order.
        schemas = [pa.schema([("", kind)]) for kind in sorted(kinds, key=str)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    structs = [({field.name: field.type for field in kind}, x) for kind, x in kinds.items()]
    common = []
    for name in dict.fromkeys(name for fields, _ in structs for name in fields):
        inner = {}
        for fields, shard in structs:
            if name in fields:
                inner.setdefault(fields[name], shard)
            else:
                lacking.setdefault(".".join((*path, name)), shard)
        common.append((name, common_type(inner, (*path, name), lacking)))
    return pa.struct(common)


def _family_of(kind: Any) -> Any:
    """Returns what is equal for types whose values mean the same, at another width."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_timestamp(kind):
        return f"timestamp in {kind.tz}"
    types = pa.types
    tests = _is_list, types.is_struct, types.is_decimal, types.is_duration, types.is_time
    return next((test for test in tests if test(kind)), str(kind))


def type_name(kind: Any) -> str:
    return str(kind).replace("large_", "")


def in_type(array: Any, kind: Any) -> Any:
    """Converts an array to the common type of its column. If a value would change, it raises."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    nulls = array.is_null() if array.null_count else None
    if pa.types.is_struct(array.type):
        stored = {field.name: array.field(number) for number, field in enumerate(array.type)}
        absent = pa.nulls(len(array))
        children = [in_type(stored.get(field.name, absent), field.type) for field in kind]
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


def is_text(kind: Any) -> bool:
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
