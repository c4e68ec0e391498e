"""Padding and filler rows, as TensorFlow ops."""

from collections.abc import Sequence
from typing import Any

from dethost.batching.columns import Column, Ragged
from dethost.batching.padding import PadRule, Shape
from dethost.graphs.decoders import static_shape
from dethost.graphs.example_graph import fill_value
from dethost.util.lazy import tf


def check(condition: Any, *message: Any) -> Any:
    """Returns a context whose ops run only if `condition` holds."""
    data = [tf.convert_to_tensor(part) for part in message]
    return tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=data, summarize=8)])


def stack_equal(column: Column, spec: Any, rule: PadRule) -> Any:
    """Stacks a column that is not to be padded."""
    if not isinstance(column, Ragged):
        return column
    shortest, longest = tf.reduce_min(column.shapes, 0), tf.reduce_max(column.shapes, 0)
    with check(
        tf.reduce_all(shortest == longest),
        f"Cannot batch the feature `{rule.name}` without Padding.shapes. Its shape varies between",
        shortest,
        longest,
    ):
        rows = tf.shape(column.shapes, tf.int64)[:1]
        stacked = tf.reshape(column.values, tf.concat([rows, longest], 0))
    stacked.set_shape(tf.TensorShape([None]).concatenate(spec.shape))
    return stacked


def pad(column: Column, spec: Any, rule: PadRule) -> Any:
    """Pads each row to the rule's shape, and open axes to the longest row."""
    if isinstance(column, tf.RaggedTensor):
        return column
    before = static_shape(spec)
    after = rule.target(before)
    if not isinstance(column, Ragged):
        return column if after == before else _pad_dense(column, before or (), after or (), rule)
    target = longest = tf.reduce_max(column.shapes, 0)
    if after:
        given = tf.constant([-1 if dim is None else dim for dim in after], tf.int64)
        target = tf.where(given < 0, longest, given)
    with check(
        tf.reduce_all(longest <= target),
        f"The feature `{rule.name}` does not fit Padding.shapes={list(rule.shape or ())}. Raise "
        "that, or cut or filter long examples. The longest has the shape",
        longest,
    ):
        padded = _pad_uneven(column, tf.identity(target), fill_value(rule, spec.dtype))
    padded.set_shape(None if after is None else [None, *after])
    return padded


def _pad_dense(column: Any, before: Shape, after: Sequence[Any], rule: PadRule) -> Any:
    rule.refuse_too_long(before)
    paddings = [[0, 0], *([0, to - has] for has, to in zip(before, after, strict=True))]
    return tf.pad(column, paddings, constant_values=fill_value(rule, column.dtype))


def _pad_uneven(column: Ragged, target: Any, value: Any) -> Any:
    sizes = tf.reduce_prod(column.shapes, axis=1)
    rows = tf.RaggedTensor.from_row_lengths(column.values, sizes, validate=False)
    if column.shapes.shape[1] == 1:
        return rows.to_tensor(value, shape=tf.concat([[rows.nrows()], target], 0))

    def pad_row(row: Any) -> Any:
        shape = column.shapes[row]
        paddings = tf.stack([tf.zeros_like(shape), target - shape], axis=1)
        return tf.reshape(
            tf.pad(tf.reshape(rows[row], shape), paddings, constant_values=value), [-1]
        )

    flat = tf.map_fn(pad_row, tf.range(rows.nrows()), fn_output_signature=value.dtype)
    return tf.reshape(flat, tf.concat([[rows.nrows()], target], 0))


def blank_row(spec: Any, rule: PadRule, template: Any) -> Any:
    """Returns a filler row, shaped like `template` on the axes that `spec` leaves open."""
    shape = [dim or 0 for dim in static_shape(spec) or ()]
    value = fill_value(rule, spec.dtype)
    if isinstance(spec, tf.TensorSpec):
        return tf.fill(shape if template is None else tf.shape(template), value)
    if not spec.ragged_rank:
        return tf.fill(shape, value)
    return tf.RaggedTensor.from_tensor(
        tf.fill(shape, value), ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
    )


def copies(row: Any, count: Any, spec: Any) -> Column:
    """Returns a column of `count` times `row`."""
    if isinstance(spec, tf.RaggedTensorSpec):
        rows = tf.gather(tf.ragged.stack([row]), tf.zeros([count], tf.int32))
        return rows.with_row_splits_dtype(spec.row_splits_dtype)
    rows = tf.gather(row[tf.newaxis], tf.zeros([count], tf.int32))
    if spec.shape.is_fully_defined():
        return rows
    return Ragged(tf.reshape(rows, [-1]), tf.tile(tf.shape(row, tf.int64)[tf.newaxis], [count, 1]))


def append(column: Column, more: Column) -> Column:
    if isinstance(column, Ragged):
        return Ragged(*(tf.concat(pair, 0) for pair in zip(column, more, strict=True)))
    return tf.concat([column, more], 0)
