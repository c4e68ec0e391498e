"""The seeds and example keys of `create_dataset`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.batching.padding import Padding, PadRule, Shape, add_mask
from dethost.batching.user_functions import Function
from dethost.errors import ArgumentError
from dethost.factory import counts
from dethost.graphs.decoders import TreeDecoder, is_fixed, static_shape
from dethost.graphs.example_graph import ExampleGraph, fill_value
from dethost.graphs.runtime import as_written
from dethost.planning.seeds import Seed, seed_words
from dethost.util import trees
from dethost.util.lazy import jax, tf


class Keys:
    """What one `rng` decides: the order of files, the shuffle buffer and each example's key."""

    def __init__(self, rng: Seed, *, shuffle: bool) -> None:
        first, second, third = _split_in_three(rng)
        self.file_seed = int(third[0])
        self.buffer_seed = int(second[0])
        self._base = (first if shuffle else second).astype(np.int64)

    def at(self, start: Any, count: Any) -> Any:
        """Returns the `int32[count, 2]` keys of the positions from `start` on.

        A key is TensorFlow's stateless fold-in of the position. That is a word which depends
        on the base alone, followed by the position, so a batch of keys needs only one fold-in.
        """
        positions = start + tf.range(tf.cast(count, tf.int64))
        highs = positions // 2**32

        def far() -> Any:
            first, last = highs[0], highs[-1]
            return tf.where(highs == first, self._word(first), self._word(last))

        words = tf.cond(highs[-1] == 0, lambda: tf.fill([count], self._word(None)), far)
        return tf.stack([words, tf.cast(positions, tf.int32)], axis=1)

    def _word(self, high: Any) -> Any:
        fold_in = tf.random.experimental.stateless_fold_in
        base = tf.constant(self._base)
        if high is not None:
            # An int32 position wraps at 2**32, and the keys would repeat from there on.
            base = tf.where(high == 0, base, fold_in(base, high))
        return fold_in(base, tf.constant(0))[0]


def is_tensor(rng: Seed) -> bool:
    return isinstance(rng, tf.Tensor | tf.Variable) and rng.shape == [2]


def _jax_key(rng: Seed) -> Any:
    words: Any = np.array(seed_words("rng", rng), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _split_in_three(rng: Seed) -> np.ndarray:
    if is_tensor(rng) and rng.dtype.is_integer:
        return np.asarray(tf.random.experimental.stateless_split(rng, 3))
    with jax.transfer_guard("allow"):
        return np.asarray(jax.random.key_data(jax.random.split(_jax_key(rng), 3)))


def fold_in(rng: Seed, number: int) -> Any:
    """Returns TensorFlow's stateless fold-in of `number`, for a seed in any form."""
    if not is_tensor(rng):
        rng = tf.constant(seed_words("rng", rng), tf.int64)
    return tf.random.experimental.stateless_fold_in(rng, number)


@dataclasses.dataclass(frozen=True)
class Fill:
    """A request for a mask, and for filler up to `batches` unless the dataset is endless.

    Attributes:
        may_overflow: Whether only reading tells if the examples fit.
        first: Returns a dataset that begins with the first element of the whole source.
    """

    batches: int | None
    may_overflow: bool
    first: Callable[[], Any]


def _map(dataset: Any, function: Function) -> Any:
    return dataset.map(as_written(function), tf.data.AUTOTUNE, deterministic=True)


def element_of(arguments: tuple[Any, ...], element_spec: Any) -> Any:
    """Undoes tf.data's unpacking of a plain tuple into arguments."""
    return arguments if type(element_spec) is tuple else arguments[0]


class Batcher:
    """Turns a stream of elements into batches of preprocessed examples."""

    def __init__(self, graph: ExampleGraph, keys: Keys | None, padding: Padding | None) -> None:
        self._graph = graph
        self._keys = keys if graph.uses_key else None
        self._padding = padding
        self._untouched = isinstance(graph.decoder, TreeDecoder) and graph.is_identity
        # tf.data hands a row of a ragged tensor to functions as a dense one. Its spec remembers.
        self._specs = [
            before if self._untouched and rule.shape is None else after
            for before, after, rule in zip(
                graph.decoder.specs if self._untouched else graph.specs,
                graph.specs,
                graph.rules,
                strict=True,
            )
        ]
        for spec, rule in zip(self._specs, graph.rules, strict=True):
            if padding and not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec):
                raise ArgumentError(
                    f"The feature {rule.name!r} is a {spec.value_type.__name__}, which cannot be "
                    "padded. Make a dense or ragged tensor of it in preprocess_fn."
                )

    def batches(
        self, elements: Any, dims: Sequence[int], drop_remainder: bool, fill: Fill | None = None
    ) -> Any:
        """Returns batches of shape `dims`, or single examples if there are no `dims`."""
        if self._padding is None and not (dims and self._is_fast):
            return self._plain_batches(elements, dims, drop_remainder)
        size = math.prod(dims)
        whole = drop_remainder or fill is not None
        if fill is None or fill.batches is None:
            rows = self._rows(elements, size, whole, None)
        else:
            rows = self._filled(elements, size, fill)

        def finish(leaves: tuple[Any, ...], mask: Any) -> Any:
            shape = list(dims or [1]) if whole else _last_batch_shape(tf.size(mask), dims or [1])
            batch = trees.unflatten(self._graph.structure, [_fold(x, shape) for x in leaves])
            if fill is None or self._padding is None:
                return batch
            return add_mask(batch, _fold(mask, shape), self._padding.mask_key)

        batches = rows.map(as_written(finish))
        return batches if dims else batches.unbatch()

    @property
    def _is_fast(self) -> bool:
        return self._graph.decoder.batchable and self._graph.is_dense

    def _keys_at(self, start: Any, count: Any) -> Any:
        return self._keys.at(start, count) if self._keys else tf.zeros([count, 2], tf.int32)

    def _examples(self, elements: Any, then: Function) -> Any:
        def preprocess(position: Any, element: Any) -> Any:
            return then(self._graph.one(element, tf.reshape(self._keys_at(position, 1), [2])))

        return _map(elements.enumerate(), preprocess)

    def _plain_batches(self, elements: Any, dims: Sequence[int], drop_remainder: bool) -> Any:
        if not self._untouched:
            elements = self._examples(elements, lambda x: trees.unflatten(self._graph.structure, x))
        for dim in reversed(dims):
            elements = elements.batch(dim, drop_remainder)
        return elements

    def _rows(self, elements: Any, size: int, whole: bool, filler: list[Any] | None) -> Any:
        """Returns batches as flat leaves and a mask. With `filler` rows, all of them are full."""

        def stack(columns: Sequence[Column], count: Any) -> Any:
            if filler is not None:
                more = [
                    copies(row, size - count, s) for row, s in zip(filler, self._specs, strict=True)
                ]
                columns = list(map(append, columns, more))
            return self._stack(columns), tf.range(size if whole else count) < count

        def decode(number: Any, batch: Any, count: Any) -> Any:
            keys = self._keys_at(number * size, count)
            return stack(self._graph.many(self._graph.decoder.columns(batch), keys), count)

        drop = whole and filler is None
        if self._is_fast:
            batches = elements.batch(size, drop).enumerate()
            return _map(batches, lambda n, x: decode(n, x, tf.shape(trees.leaves(x)[0])[0]))
        examples = self._examples(elements, lambda x: (True, tuple(map(_wrap, x, self._specs))))
        batches = examples.ragged_batch(size, drop)
        return _map(batches, lambda real, x: stack(list(map(_unwrap, x)), tf.size(real)))

    def _stack(self, columns: Sequence[Column]) -> tuple[Any, ...]:
        stack = stack_equal if self._padding is None else pad
        return tuple(map(stack, columns, self._specs, self._graph.rules))

    def _filled(self, elements: Any, size: int, fill: Fill) -> Any:
        beside_real, alone = self._filler_rows(fill)

        def all_filler(_: Any) -> Any:
            columns = [copies(row, size, s) for row, s in zip(alone, self._specs, strict=True)]
            return self._stack(columns), tf.zeros([size], tf.bool)

        filler = tf.data.Dataset.range(1).map(as_written(all_filler))
        rows = self._rows(elements, size, True, beside_real).concatenate(filler.repeat())
        if fill.may_overflow:
            return _checked_ahead(rows, all_filler(None), fill.batches or 0, size)
        return rows.take(fill.batches)

    def _filler_rows(self, fill: Fill) -> tuple[list[Any], list[Any]]:
        """Returns the filler row for a batch with real rows, and that for a batch without."""
        repeats = self._padding is not None and self._padding.filler == "repeat"
        pairs = list(zip(self._specs, self._graph.rules, strict=True))
        template: Sequence[Any] = [None] * len(pairs)
        if repeats or any(_needs_template(spec, rule.shape) for spec, rule in pairs):
            for first in self._examples(fill.first().take(1), tuple):
                template = first
                if repeats:
                    return list(first), list(first)
        alone = [blank_row(*pair, like) for pair, like in zip(pairs, template, strict=True)]
        # Beside real rows, filler must not lengthen an axis that is padded to the longest.
        return list(map(_shrink, alone, self._specs)), alone


def _needs_template(spec: Any, padded: Sequence[int | None] | None) -> bool:
    return isinstance(spec, tf.TensorSpec) and not is_fixed(spec) and None in (padded or [None])


def _shrink(row: Any, spec: Any) -> Any:
    if is_fixed(spec) or not isinstance(spec, tf.TensorSpec):
        return row
    shape = static_shape(spec) or [None] * row.shape.rank
    return row[tuple(slice(dim or 0) for dim in shape)]


def _wrap(leaf: Any, spec: Any) -> Any:
    if is_fixed(spec) or not isinstance(spec, tf.TensorSpec):
        return leaf
    return Ragged(tf.reshape(leaf, [-1]), tf.shape(leaf, tf.int64))


def _unwrap(batch: Any) -> Column:
    if not isinstance(batch, Ragged):
        return batch
    values, shapes = batch
    dense = shapes.to_tensor() if isinstance(shapes, tf.RaggedTensor) else shapes
    return Ragged(values.flat_values, dense)


def _checked_ahead(batches: Any, start: Any, count: int, size: int) -> Any:
    """Returns the first `count` batches, and fails before the last if real rows come after it.

    An error after the last batch would never reach a loop that counts its steps.
    """

    def hold_back(held: Any, numbered: Any) -> Any:
        number, (leaves, mask) = numbered
        with check(
            (number < count) | ~mask[0],
            f"There are more examples than {count} batches of {size} hold. Raise cardinality or "
            "pad_up_to_batches.",
        ):
            return (leaves, mask), (held[0], tf.identity(held[1]))

    return counts.numbered(batches.take(count + 1)).scan(start, as_written(hold_back)).skip(1)


def _last_batch_shape(count: Any, dims: Sequence[int]) -> list[Any]:
    shape: list[Any] = []
    rows = count
    for dim in reversed(dims):
        shape.insert(0, tf.minimum(rows, dim))
        rows = (rows + dim - 1) // dim
    with check(
        tf.reduce_prod(shape) == count,
        f"The last batch cannot be stacked into batch_dims={list(dims)}. Plan the split with "
        "remainder_options='pad'. Its number of examples is",
        count,
    ):
        return list(map(tf.identity, shape))


def _fold(rows: Any, shape: Sequence[Any]) -> Any:
    """Gives the first axis of `rows` the shape `shape`."""
    if isinstance(rows, tf.RaggedTensor):
        for dim in reversed(shape[1:]):
            rows = tf.RaggedTensor.from_uniform_row_length(
                rows, tf.cast(dim, rows.row_splits.dtype)
            )
        return rows
    folded = tf.reshape(rows, tf.concat([shape, tf.shape(rows)[1:]], 0))
    known = [dim if isinstance(dim, int) else None for dim in shape]
    folded.set_shape(tf.TensorShape(known).concatenate(rows.shape[1:]))
    return folded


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
