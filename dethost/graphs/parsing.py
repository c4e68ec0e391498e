"""How TFDS lays features out in a `tf.train.Example`, and parsing a batch of those."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.lazy import tf, tfds
from dethost.util.trees import Path, Tree


class Field(NamedTuple):
    """One list of values in a record. At most one axis of its shape is open."""

    shape: tuple[int | None, ...]
    dtype: Any
    default: Any = None


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def _nested_keys(key: str, stored: Any) -> list[str]:
    """Returns the keys of a nested sequence's values, and of its lengths from the outside in."""
    levels = range(stored.sequence_rank - 1)
    return [f"{key}/ragged_flat_values", *(f"{key}/ragged_row_lengths_{n}" for n in levels)]


def keys_of(serialized_info: Tree) -> set[str]:
    """Returns every key that a record of these features can have."""
    keys = set()
    for path, stored in trees.flatten(serialized_info):
        keys.update([key_of(path), *_nested_keys(key_of(path), stored)])
    return keys


def fields_of(serialized_info: Tree) -> dict[str, Field]:
    fields = {}
    for path, stored in trees.flatten(serialized_info):
        key, shape = key_of(path), tuple(stored.shape)
        # TFDS writes these keys for all nested sequences, though it reads them only for some.
        if stored.sequence_rank > 1:
            _check_lengths_are_stored(key, shape[stored.sequence_rank :])
            values, *lengths = _nested_keys(key, stored)
            fields[values] = Field((None,), stored.tf_dtype)
            fields.update(dict.fromkeys(lengths, Field((None,), tf.int64)))
        else:
            _check_lengths_are_stored(key, shape)
            fields[key] = Field(shape, stored.tf_dtype, _default(stored))
    return fields


def _check_lengths_are_stored(key: str, shape: tuple[int | None, ...]) -> None:
    if shape.count(None) > 1 or (None in shape and 0 in shape):
        raise ArgumentError(
            f"The feature {key!r} has the shape {list(shape)}, whose open lengths TFDS does not "
            "store. Prepare it as nested Sequence features, or leave it out with "
            "decoders=tfds.decode.PartialDecoding({...})."
        )


def _default(stored: Any) -> Any:
    """Returns what `as_dataset` gives for None. An element's default is not its container's."""
    default = np.asarray(stored.default_value)
    if stored.default_value is None or None in stored.shape:
        return None
    is_of_its_type = (default.dtype.kind in "OSU") == (stored.tf_dtype == tf.string)
    fits = is_of_its_type and default.size == math.prod(stored.shape)
    return stored.default_value if fits else None


def stand_ins(features: Any) -> dict[str, bytes]:
    """Returns a decodable value for each feature that can be None and has no default.

    Any `Text` can, since TFDS's metadata does not say which are optional.
    """
    found = {}
    for path, stored in trees.flatten(features.get_serialized_info()):
        if stored.shape or stored.tf_dtype != tf.string or _default(stored) is not None:
            continue
        feature = functools.reduce(_child, path, features)
        if isinstance(feature, tfds.features.Text):
            found[key_of(path)] = b""
        elif isinstance(feature, tfds.features.Tensor) and stored.optional:
            found[key_of(path)] = feature.encode_example(np.zeros(feature.shape, feature.np_dtype))
    return found


def _child(feature: Any, name: str) -> Any:
    return feature[name] if isinstance(feature, tfds.features.FeaturesDict) else None


def parse(records: Any, fields: Mapping[str, Field]) -> list[Column]:
    if not fields:
        return []
    parsed = tf.io.parse_example(records, {key: _parse_spec(f) for key, f in fields.items()})
    return [_as_column(key, parsed[key], field) for key, field in fields.items()]


def presence(records: Any, keys: Collection[str]) -> list[Column]:
    """Returns, for each of these string fields, which records have it."""
    if not keys:
        return []
    parsed = tf.io.parse_example(records, dict.fromkeys(keys, tf.io.RaggedFeature(tf.string)))
    return [parsed[key].row_lengths() > 0 for key in keys]


def _parse_spec(field: Field) -> Any:
    dtype = tf.float32 if field.dtype.is_floating else tf.int64
    if field.dtype == tf.string:
        dtype = tf.string
    # Parsed as a batch, TFDS's own spec pads variable lengths to the longest, silently.
    if None in field.shape or 0 in field.shape:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(field.shape, dtype, field.default)


def _as_column(key: str, parsed: Any, field: Field) -> Column:
    if not isinstance(parsed, tf.RaggedTensor):
        return tf.cast(parsed, field.dtype)
    values = tf.cast(parsed.values, field.dtype)
    if None not in field.shape:
        return tf.reshape(values, [parsed.nrows(), *field.shape])
    each = math.prod(dim for dim in field.shape if dim is not None)
    lengths = parsed.row_lengths() // each
    if each > 1:
        # Values left over in one record would shift those of the later ones.
        fits = tf.reduce_sum(lengths) * each == tf.size(values, tf.int64)
        problem = tf.constant(f"The values of {key} do not fill the shape {list(field.shape)}.")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[problem])]):
            lengths = tf.identity(lengths)
    dims = [lengths if dim is None else tf.zeros_like(lengths) + dim for dim in field.shape]
    return Ragged(values, tf.stack(dims, axis=1))


def assemble(serialized_info: Tree, fields: Mapping[str, Any]) -> Tree:
    """Returns one record's fields as TFDS's features decode them."""
    leaves = []
    for path, stored in trees.flatten(serialized_info):
        if stored.sequence_rank > 1:
            values, *lengths = (fields[key] for key in _nested_keys(key_of(path), stored))
            leaves.append(_nested(stored, values, lengths))
        else:
            leaves.append(fields[key_of(path)])
    return trees.unflatten(serialized_info, leaves)


def is_rectangular_nest(stored: Any) -> bool:
    return stored.sequence_rank > 1 and None not in stored.shape[1 : stored.sequence_rank]


def _nested(stored: Any, values: Any, lengths: list[Any]) -> Any:
    rank = stored.sequence_rank
    inner = [-1 if dim is None else dim for dim in stored.shape[rank:]]
    nest = tf.reshape(values, [tf.reduce_sum(lengths[-1]), *inner])
    if not is_rectangular_nest(stored):
        return tf.RaggedTensor.from_nested_row_lengths(nest, lengths)
    outermost = tf.size(lengths[0], tf.int64) if stored.shape[0] is None else stored.shape[0]
    for level in reversed(range(1, rank)):
        rows = outermost * math.prod(stored.shape[1:level])
        nest = tf.RaggedTensor.from_uniform_row_length(nest, stored.shape[level], nrows=rows)
    return nest


def dense_if_uniform(leaf: Any) -> Any:
    """TFDS decodes nested sequences only as ragged tensors, also where no row differs."""
    if not isinstance(leaf, tf.RaggedTensor):
        return leaf
    outer = leaf.shape.as_list()[: leaf.ragged_rank + 1]
    if None in outer[1:]:
        return leaf
    # Not `to_tensor`, which forgets the fixed lengths if there are no rows.
    inner = tf.shape(leaf.flat_values, tf.int64)[1:]
    dense = tf.reshape(leaf.flat_values, tf.concat([[leaf.nrows(), *outer[1:]], inner], 0))
    return tf.ensure_shape(dense, leaf.shape)
