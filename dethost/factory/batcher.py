"""The last stages of `create_dataset`: give each example its key, preprocess, pad and batch.

Examples take one of three routes, which give the same batches:

- If elements can be stacked as they are and the result is dense, a whole batch is decoded and
  preprocessed in one call.
- Otherwise, if there is padding, examples are preprocessed one by one and batched as ragged.
- Otherwise they are preprocessed one by one, and go through tf.data's `batch`.
"""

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
from dethost.graphs.example_graph import ExampleGraph, fill_value, flatten_row
from dethost.graphs.runtime import assert_that, parallel_map, without_autograph
from dethost.planning.seeds import Seed, seed_words
from dethost.util import trees
from dethost.util.lazy import jax, tf


class Keys:
    """What one `rng` decides: the order of files, the shuffle buffer and each example's key.

    Attributes:
        file_seed: The seed for the order of files.
        buffer_seed: The seed of the shuffle buffer.
    """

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

        def before_wrapping() -> Any:
            return tf.fill([count], self._first_word(None))

        def after_wrapping() -> Any:
            first = highs[0]
            last = highs[-1]
            return tf.where(highs == first, self._first_word(first), self._first_word(last))

        first_words = tf.cond(highs[-1] == 0, before_wrapping, after_wrapping)
        return tf.stack([first_words, tf.cast(positions, tf.int32)], axis=1)

    def _first_word(self, high: Any) -> Any:
        """Returns the word that keys begin with, given the high 32 bits of their positions."""
        stateless_fold_in = tf.random.experimental.stateless_fold_in
        base = tf.constant(self._base)
        if high is not None:
            # An int32 position wraps at 2**32, and the keys would repeat from there on.
            base = tf.where(high == 0, base, stateless_fold_in(base, high))
        return stateless_fold_in(base, tf.constant(0))[0]


def fold_in(rng: Seed, number: int) -> Any:
    """Returns TensorFlow's stateless fold-in of `number`, for a seed in any form."""
    if not _is_tf_seed(rng):
        rng = tf.constant(seed_words("rng", rng), tf.int64)
    return tf.random.experimental.stateless_fold_in(rng, number)


def _is_tf_seed(rng: Seed) -> bool:
    return isinstance(rng, tf.Tensor | tf.Variable) and rng.shape == [2]


def _split_in_three(rng: Seed) -> np.ndarray:
    if _is_tf_seed(rng) and rng.dtype.is_integer:
        return np.asarray(tf.random.experimental.stateless_split(rng, 3))
    with jax.transfer_guard("allow"):
        words: Any = np.array(seed_words("rng", rng), np.uint32)
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return np.asarray(jax.random.key_data(jax.random.split(key, 3)))


@dataclasses.dataclass(frozen=True)
class Fill:
    """A request for a mask, and for filler rows.

    Attributes:
        read_all: Returns a dataset that begins with the first element of the whole source.
        batches: The batch count to fill up to. An endless dataset has None, and gets no filler.
        may_overflow: Whether only reading shows if the examples fit into that count.
    """

    read_all: Callable[[], Any]
    batches: int | None = None
    may_overflow: bool = False


class Batcher:
    """Turns a stream of elements into batches of preprocessed examples.

    Without `padding`, a feature must have one shape throughout a batch.
    """

    def __init__(self, graph: ExampleGraph, keys: Keys | None, padding: Padding | None) -> None:
        self._graph = graph
        self._keys = keys if graph.uses_key else None
        self._padding = padding
        self._stacks_first = graph.decoder.batchable and graph.is_dense
        self._is_identity = isinstance(graph.decoder, TreeDecoder) and graph.is_identity
        self._specs = list(graph.specs)
        if self._is_identity:
            # tf.data gives functions a ragged tensor's row as a dense tensor. Only the dataset's
            # spec says that the rows are to be batched as ragged again.
            for number, rule in enumerate(graph.rules):
                if rule.shape is None:
                    self._specs[number] = graph.decoder.specs[number]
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
        if self._padding is None and not (dims and self._stacks_first):
            return self._plain_batches(elements, dims, drop_remainder)
        size = math.prod(dims)
        all_full = drop_remainder or fill is not None
        if fill is None or fill.batches is None:
            flat = self._flat_batches(elements, size, all_full, filler=None)
        else:
            flat = self._filled_batches(elements, size, fill)

        def finish(leaves: tuple[Any, ...], mask: Any) -> Any:
            axes = list(dims or [1])
            if not all_full:
                axes = _partial_batch_axes(tf.size(mask), axes)
            leaves = tuple(_split_first_axis(leaf, axes) for leaf in leaves)
            batch = trees.unflatten(self._graph.structure, leaves)
            if fill is None or self._padding is None:
                return batch
            return add_mask(batch, _split_first_axis(mask, axes), self._padding.mask_key)

        batches = flat.map(without_autograph(finish))
        return batches if dims else batches.unbatch()

    def _keys_at(self, start: Any, count: Any) -> Any:
        return self._keys.at(start, count) if self._keys else tf.zeros([count, 2], tf.int32)

    def _preprocess_each(self, elements: Any, assemble: Function) -> Any:
        """Returns a dataset with `assemble(leaves)` for each preprocessed example."""

        def preprocess(position: Any, element: Any) -> Any:
            key = tf.reshape(self._keys_at(position, 1), [2])
            return assemble(self._graph.one(element, key))

        return parallel_map(elements.enumerate(), preprocess)

    def _plain_batches(self, elements: Any, dims: Sequence[int], drop_remainder: bool) -> Any:
        if not self._is_identity:
            structure = self._graph.structure
            elements = self._preprocess_each(elements, lambda x: trees.unflatten(structure, x))
        for dim in reversed(dims):
            elements = elements.batch(dim, drop_remainder)
        return elements

    def _flat_batches(
        self, elements: Any, size: int, all_full: bool, filler: list[Any] | None
    ) -> Any:
        """Returns batches with one leading axis, each as a tuple of leaves and a mask.

        If `all_full`, a partial last batch is filled with the row `filler`, or dropped without one.
        """

        def stack(columns: Sequence[Column], count: Any) -> Any:
            if filler is not None:
                columns = list(map(_concatenate, columns, self._repeat(filler, size - count)))
            leaves = self._stack(columns)
            mask = tf.range(size if all_full else count) < count
            return leaves, mask

        def preprocess_and_stack(number: Any, batch: Any) -> Any:
            count = tf.shape(trees.leaves(batch)[0])[0]
            keys = self._keys_at(number * size, count)
            columns = self._graph.many(self._graph.decoder.columns(batch), keys)
            return stack(columns, count)

        def for_ragged_batch(leaves: Sequence[Any]) -> Any:
            # The constant becomes a vector, whose length is the batch's number of examples.
            return True, tuple(map(_flatten_if_open, leaves, self._specs))

        def stack_ragged(constants: Any, leaves: Sequence[Any]) -> Any:
            return stack(list(map(_as_column, leaves)), tf.size(constants))

        drop_remainder = all_full and filler is None
        if self._stacks_first:
            batches = elements.batch(size, drop_remainder)
            return parallel_map(batches.enumerate(), preprocess_and_stack)
        examples = self._preprocess_each(elements, for_ragged_batch)
        return parallel_map(examples.ragged_batch(size, drop_remainder), stack_ragged)

    def _stack(self, columns: Sequence[Column]) -> tuple[Any, ...]:
        stack = _stack_unpadded if self._padding is None else _pad
        return tuple(map(stack, columns, self._specs, self._graph.rules))

    def _repeat(self, row: Sequence[Any], count: Any) -> list[Column]:
        pairs = zip(row, self._specs, strict=True)
        return [_repeat_leaf(leaf, count, spec) for leaf, spec in pairs]

    def _filled_batches(self, elements: Any, size: int, fill: Fill) -> Any:
        """As `_flat_batches`, with batches of filler after them, up to the count of `fill`."""
        assert fill.batches is not None
        row_beside_real, row_alone = self._filler_rows(fill)

        def filler_batch(_: Any) -> Any:
            return self._stack(self._repeat(row_alone, size)), tf.zeros([size], tf.bool)

        filler = tf.data.Dataset.range(1).map(without_autograph(filler_batch))
        real = self._flat_batches(elements, size, all_full=True, filler=row_beside_real)
        endless = real.concatenate(filler.repeat())
        if fill.may_overflow:
            return _take_without_overflow(endless, filler_batch(None), fill.batches, size)
        return endless.take(fill.batches)

    def _filler_rows(self, fill: Fill) -> tuple[list[Any], list[Any]]:
        """Returns the filler row for a batch with real rows, and that for a batch without."""
        rules = self._graph.rules
        repeats_first = self._padding is not None and self._padding.filler == "repeat"
        first = None
        if repeats_first or any(map(_needs_template, self._specs, rules)):
            for leaves in self._preprocess_each(fill.read_all().take(1), tuple):
                first = list(leaves)
        if repeats_first and first is not None:
            return first, first
        templates = first or [None] * len(rules)
        row_alone = list(map(_blank_leaf, self._specs, rules, templates))
        # Beside real rows, filler must not lengthen an axis that is padded to the longest.
        return list(map(_empty_open_axes, row_alone, self._specs)), row_alone


def _take_without_overflow(batches: Any, any_batch: Any, count: int, size: int) -> Any:
    """Returns the first `count` batches, and fails before the last if real rows come after it.

    An error after the last batch would never reach a loop that counts its steps. So each batch is
    held back until the next has been seen. `any_batch` is held at the start, and then skipped.
    """

    def hold_back(held: Any, numbered: Any) -> Any:
        held_leaves, held_mask = held
        number, (leaves, mask) = numbered
        with assert_that(
            (number < count) | ~mask[0],
            f"There are more examples than {count} batches of {size} hold. Raise cardinality or "
            "pad_up_to_batches.",
        ):
            return (leaves, mask), (held_leaves, tf.identity(held_mask))

    numbered = counts.enumerate_elements(batches.take(count + 1))
    return numbered.scan(any_batch, without_autograph(hold_back)).skip(1)


def _partial_batch_axes(count: Any, dims: Sequence[int]) -> list[Any]:
    """Returns the leading axes of a batch of `count` examples, which may be too few for `dims`."""
    axes: list[Any] = []
    rows = count
    for dim in reversed(dims):
        axes.insert(0, tf.minimum(rows, dim))
        rows = (rows + dim - 1) // dim
    with assert_that(
        tf.reduce_prod(axes) == count,
        f"The last batch cannot be stacked into batch_dims={list(dims)}. Plan the split with "
        "remainder_options='pad'. Its number of examples is",
        count,
    ):
        return list(map(tf.identity, axes))


def _split_first_axis(rows: Any, axes: Sequence[Any]) -> Any:
    if isinstance(rows, tf.RaggedTensor):
        for dim in reversed(axes[1:]):
            length = tf.cast(dim, rows.row_splits.dtype)
            rows = tf.RaggedTensor.from_uniform_row_length(rows, length)
        return rows
    result = tf.reshape(rows, tf.concat([axes, tf.shape(rows)[1:]], 0))
    static_axes = [dim if isinstance(dim, int) else None for dim in axes]
    result.set_shape(tf.TensorShape(static_axes).concatenate(rows.shape[1:]))
    return result


# Stacking and padding one feature. In this file, `spec` is always the type of a single row.


def _has_open_axes(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and not is_fixed(spec)


def _flatten_if_open(leaf: Any, spec: Any) -> Any:
    return flatten_row(leaf) if _has_open_axes(spec) else leaf


def _as_column(batch: Any) -> Column:
    """Makes a column of what `ragged_batch` has made of `_flatten_if_open`'s results."""
    if not isinstance(batch, Ragged):
        return batch
    shapes = batch.shapes
    if isinstance(shapes, tf.RaggedTensor):
        shapes = shapes.to_tensor()
    return Ragged(batch.values.flat_values, shapes)


def _stack_unpadded(column: Column, spec: Any, rule: PadRule) -> Any:
    if not isinstance(column, Ragged):
        return column
    shortest = tf.reduce_min(column.shapes, 0)
    longest = tf.reduce_max(column.shapes, 0)
    with assert_that(
        tf.reduce_all(shortest == longest),
        f"Cannot batch the feature `{rule.name}` without Padding.shapes. Its shape varies between",
        shortest,
        longest,
    ):
        rows = tf.shape(column.shapes, tf.int64)[:1]
        stacked = tf.reshape(column.values, tf.concat([rows, longest], 0))
    stacked.set_shape(tf.TensorShape([None]).concatenate(spec.shape))
    return stacked


def _pad(column: Column, spec: Any, rule: PadRule) -> Any:
    """Pads each row to the rule's shape, and open axes to the longest row."""
    if isinstance(column, tf.RaggedTensor):
        return column
    before = static_shape(spec)
    after = rule.target(before)
    if not isinstance(column, Ragged):
        return column if after == before else _pad_dense(column, before or (), after or (), rule)
    longest = tf.reduce_max(column.shapes, 0)
    target = longest
    if after:
        given = tf.constant([-1 if dim is None else dim for dim in after], tf.int64)
        target = tf.where(given < 0, longest, given)
    with assert_that(
        tf.reduce_all(longest <= target),
        f"The feature `{rule.name}` does not fit Padding.shapes={list(rule.shape or ())}. Raise "
        "that, or cut or filter long examples. The longest has the shape",
        longest,
    ):
        padded = _pad_ragged(column, tf.identity(target), rule, spec.dtype)
    padded.set_shape(None if after is None else [None, *after])
    return padded


def _pad_dense(column: Any, before: Shape, after: Sequence[Any], rule: PadRule) -> Any:
    rule.refuse_too_long(before)
    paddings = [_sides(0, new - old, rule) for old, new in zip(before, after, strict=True)]
    return tf.pad(column, [[0, 0], *paddings], constant_values=fill_value(rule, column.dtype))


def _sides(nothing: Any, missing: Any, rule: PadRule) -> list[Any]:
    """Returns how much padding comes before the values, and how much after them."""
    return [missing, nothing] if rule.is_left else [nothing, missing]


def _pad_ragged(column: Ragged, target: Any, rule: PadRule, dtype: Any) -> Any:
    value = fill_value(rule, dtype)
    sizes = tf.reduce_prod(column.shapes, axis=1)
    rows = tf.RaggedTensor.from_row_lengths(column.values, sizes, validate=False)
    if column.shapes.shape[1] == 1:
        shape = tf.concat([[rows.nrows()], target], 0)
        if rule.is_left:
            return tf.reverse(tf.reverse(rows, [1]).to_tensor(value, shape=shape), [1])
        return rows.to_tensor(value, shape=shape)

    def pad_row(row: Any) -> Any:
        shape = column.shapes[row]
        paddings = tf.stack(_sides(tf.zeros_like(shape), target - shape, rule), axis=1)
        padded = tf.pad(tf.reshape(rows[row], shape), paddings, constant_values=value)
        return tf.reshape(padded, [-1])

    flat = tf.map_fn(pad_row, tf.range(rows.nrows()), fn_output_signature=value.dtype)
    return tf.reshape(flat, tf.concat([[rows.nrows()], target], 0))


# Filler for one feature.


def _needs_template(spec: Any, rule: PadRule) -> bool:
    """Whether neither the spec nor the rule gives a filler row its whole shape."""
    return _has_open_axes(spec) and (not rule.shape or None in rule.shape)


def _blank_leaf(spec: Any, rule: PadRule, template: Any) -> Any:
    """Returns a filler row's leaf. Its open axes are as long as in `template`, or else empty."""
    shape = [dim or 0 for dim in static_shape(spec) or ()]
    value = fill_value(rule, spec.dtype)
    if isinstance(spec, tf.TensorSpec):
        return tf.fill(shape if template is None else tf.shape(template), value)
    if not spec.ragged_rank:
        return tf.fill(shape, value)
    return tf.RaggedTensor.from_tensor(
        tf.fill(shape, value), ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
    )


def _empty_open_axes(leaf: Any, spec: Any) -> Any:
    if not _has_open_axes(spec):
        return leaf
    shape = static_shape(spec) or [None] * leaf.shape.rank
    return leaf[tuple(slice(dim or 0) for dim in shape)]


def _repeat_leaf(leaf: Any, count: Any, spec: Any) -> Column:
    if isinstance(spec, tf.RaggedTensorSpec):
        rows = tf.gather(tf.ragged.stack([leaf]), tf.zeros([count], tf.int32))
        return rows.with_row_splits_dtype(spec.row_splits_dtype)
    rows = tf.gather(leaf[tf.newaxis], tf.zeros([count], tf.int32))
    if spec.shape.is_fully_defined():
        return rows
    values = tf.reshape(rows, [-1])
    shapes = tf.tile(tf.shape(leaf, tf.int64)[tf.newaxis], [count, 1])
    return Ragged(values, shapes)


def _concatenate(column: Column, more: Column) -> Column:
    if not isinstance(column, Ragged):
        return tf.concat([column, more], 0)
    values = tf.concat([column.values, more.values], 0)
    shapes = tf.concat([column.shapes, more.shapes], 0)
    return Ragged(values, shapes)
