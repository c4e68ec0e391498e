"""How TFDS lays features out in a `tf.train.Example`, and parsing a batch of those.

`serialized_info` is what TFDS's `features.get_serialized_info()` returns: a tree that has a
`TensorInfo`, called `stored` here, for each feature.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.errors import ArgumentError
from dethost.graphs.runtime import assert_that
from dethost.util import trees
from dethost.util.lazy import tf, tfds
from dethost.util.trees import Path, Tree


class Field(NamedTuple):
    """One list of values in a record. At most one axis of its shape is open."""

    shape: tuple[int | None, ...]
    dtype: Any
    default: Any = None


def key_of(path: Path) -> str:
    """Returns the key in a record of the feature at this path."""
    return "/".join(map(str, path))


def _nested_keys(key: str, stored: Any) -> list[str]:
    """Returns the keys of a nested sequence's values, and of its lengths from the outside in."""
    levels = range(stored.sequence_rank - 1)
    return [f"{key}/ragged_flat_values", *(f"{key}/ragged_row_lengths_{n}" for n in levels)]


def keys_of(serialized_info: Tree) -> set[str]:
    """Returns every key that a record of these features can have."""
    keys = set()
    for path, stored in trees.flatten(serialized_info):
        key = key_of(path)
        keys.update([key, *_nested_keys(key, stored)])
    return keys


def fields_of(serialized_info: Tree) -> dict[str, Field]:
    """Returns, by their keys, the fields to parse for these features."""
    fields = {}
    for path, stored in trees.flatten(serialized_info):
        key = key_of(path)
        shape = tuple(stored.shape)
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
    """Returns what `as_dataset` gives for a feature that is None, or None if it fails."""
    if stored.default_value is None or None in stored.shape:
        return None
    # A container inherits the default of its elements, which need not fit it.
    default = np.asarray(stored.default_value)
    type_fits = (default.dtype.kind in "OSU") == (stored.tf_dtype == tf.string)
    size_fits = default.size == math.prod(stored.shape)
    return stored.default_value if type_fits and size_fits else None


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
    """Returns a column for each field, from a vector of serialized records."""
    if not fields:
        return []
    specs = {key: _parse_spec(field) for key, field in fields.items()}
    parsed = tf.io.parse_example(records, specs)
    return [_as_column(key, parsed[key], field) for key, field in fields.items()]


def presence(records: Any, keys: Collection[str]) -> list[Column]:
    """Returns, for each of these string fields, which records have it."""
    if not keys:
        return []
    parsed = tf.io.parse_example(records, dict.fromkeys(keys, tf.io.RaggedFeature(tf.string)))
    return [parsed[key].row_lengths() > 0 for key in keys]


def _parse_spec(field: Field) -> Any:
    # A record holds only these three types.
    if field.dtype == tf.string:
        dtype = tf.string
    elif field.dtype.is_floating:
        dtype = tf.float32
    else:
        dtype = tf.int64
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
    item_size = math.prod(dim for dim in field.shape if dim is not None)
    lengths = parsed.row_lengths() // item_size
    if item_size > 1:
        # Values left over in one record would shift those of the later ones.
        fits = tf.reduce_sum(lengths) * item_size == tf.size(values, tf.int64)
        with assert_that(fits, f"The values of {key} do not fill the shape {list(field.shape)}."):
            lengths = tf.identity(lengths)
    dims = [lengths if dim is None else tf.zeros_like(lengths) + dim for dim in field.shape]
    return Ragged(values, tf.stack(dims, axis=1))


def assemble(serialized_info: Tree, fields: Mapping[str, Any]) -> Tree:
    """Returns one record's fields in the tree that TFDS's `decode_example` takes."""
    leaves = []
    for path, stored in trees.flatten(serialized_info):
        if stored.sequence_rank > 1:
            values, *lengths = (fields[key] for key in _nested_keys(key_of(path), stored))
            leaves.append(_nested_sequence(stored, values, lengths))
        else:
            leaves.append(fields[key_of(path)])
    return trees.unflatten(serialized_info, leaves)


def is_rectangular_nest(stored: Any) -> bool:
    """Whether a feature is a sequence of sequences, of which all inner ones have fixed lengths."""
    return stored.sequence_rank > 1 and None not in stored.shape[1 : stored.sequence_rank]


def _nested_sequence(stored: Any, values: Any, lengths: list[Any]) -> Any:
    rank = stored.sequence_rank
    inner = [-1 if dim is None else dim for dim in stored.shape[rank:]]
    result = tf.reshape(values, [tf.reduce_sum(lengths[-1]), *inner])
    if not is_rectangular_nest(stored):
        return tf.RaggedTensor.from_nested_row_lengths(result, lengths)
    outermost = tf.size(lengths[0], tf.int64) if stored.shape[0] is None else stored.shape[0]
    for level in reversed(range(1, rank)):
        rows = outermost * math.prod(stored.shape[1:level])
        result = tf.RaggedTensor.from_uniform_row_length(result, stored.shape[level], nrows=rows)
    return result


def dense_if_uniform(leaf: Any) -> Any:
    """Makes a ragged tensor dense if its inner lengths are fixed.

    TFDS decodes nested sequences only as ragged tensors, also where no row can differ.
    """
    if not isinstance(leaf, tf.RaggedTensor):
        return leaf
    outer = leaf.shape.as_list()[: leaf.ragged_rank + 1]
    if None in outer[1:]:
        return leaf
    # Not `to_tensor`, which forgets the fixed lengths if there are no rows.
    inner = tf.shape(leaf.flat_values, tf.int64)[1:]
    dense = tf.reshape(leaf.flat_values, tf.concat([[leaf.nrows(), *outer[1:]], inner], 0))
    return tf.ensure_shape(dense, leaf.shape)
