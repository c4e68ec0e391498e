"""The function from stored elements to preprocessed columns, as one TensorFlow graph."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.batching.padding import Padding, PadRule, rules_for
from dethost.batching.user_functions import Preprocess
from dethost.graphs import inspection
from dethost.graphs.decoders import Decoder, is_fixed
from dethost.graphs.runtime import with_autograph
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree

_ROWS_A_TURN = 4


def as_tensors(result: Any) -> Tree:
    """Converts what a user's function returned, as tf.data would."""
    tree = trees.tupled(tuple(result) if isinstance(result, list) else result)
    return trees.map_leaves(
        lambda leaf: leaf if _is_composite(leaf) else tf.convert_to_tensor(leaf), tree
    )


def _is_composite(leaf: Any) -> bool:
    kinds = (tf.RaggedTensor, tf.SparseTensor, tf.data.Dataset, tf.experimental.ExtensionType)
    return isinstance(leaf, kinds)


class ExampleGraph:
    """Decodes and preprocesses examples, one at a time or a batch in one call.

    A row of a batch has the bits that the example has alone, whatever else the batch holds.

    Attributes:
        structure: The structure of a preprocessed example.
        specs: The type of each of its leaves.
        rules: How each leaf is padded.
    """

    structure: Tree
    specs: list[Any]
    rules: list[PadRule]

    def __init__(self, decoder: Decoder, preprocess: Preprocess | None, padding: Padding) -> None:
        self.decoder = decoder
        self._preprocess = preprocess
        self._padding = padding
        traced = tf.function(self._trace, autograph=False)
        self.function = traced.get_concrete_function(decoder.specs, tf.TensorSpec([2], tf.int32))

    def _trace(self, fields: Sequence[Any], key: Any) -> list[Any]:
        self._key = key
        example = self.decoder.example(fields)
        if self._preprocess is not None:
            example = self._preprocess(example, lambda: key, with_autograph)
        example = as_tensors(example)
        self.structure = trees.structure_of(example)
        self.rules = rules_for(self._padding, self.structure)
        leaves = list(map(_densify, trees.leaves(example), self.rules))
        self.specs = list(map(tf.type_spec_from_value, leaves))
        return leaves

    @property
    def uses_key(self) -> bool:
        return bool(self._key.consumers())

    @property
    def is_identity(self) -> bool:
        """Whether examples come out as the decoder's fields went in."""
        return self._preprocess is None and inspection.only_passes_through(self.function)

    @property
    def is_dense(self) -> bool:
        return all(isinstance(spec, tf.TensorSpec) for spec in self.specs)

    def one(self, element: Any, key: Any) -> list[Any]:
        """Returns the leaves of one preprocessed example."""
        leaves = self.function(self.decoder.fields(element), key)
        for leaf, spec in zip(leaves, self.specs, strict=True):
            if isinstance(spec, tf.TensorSpec):
                leaf.set_shape(spec.shape)
        return list(leaves)

    def many(self, columns: Sequence[Column], keys: Any) -> list[Column]:
        """Returns the columns of preprocessed examples, from `decoder.columns` and their keys."""
        sources = inspection.passed_through(self.function, len(columns))
        wanted = [number for number, source in enumerate(sources) if source is None]
        computed: Sequence[Column] = []
        if not inspection.only_passes_through(self.function) or wanted:
            computed = self._vectorized(columns, keys, wanted) or self._loop(columns, keys, wanted)
        remaining = iter(computed)
        return [next(remaining) if source is None else columns[source] for source in sources]

    def _vectorized(self, columns: Sequence[Column], keys: Any, wanted: list[int]) -> list[Column]:
        if not inspection.is_exact_on_batches(self.function):
            return []
        if not all(map(is_fixed, [*self.decoder.specs, *self.specs])):
            return []

        def row(inputs: tuple[list[Any], Any]) -> list[Any]:
            leaves = self.function(*inputs)
            return [leaves[number] for number in wanted]

        try:
            stacked = tf.vectorized_map(row, (list(columns), keys), fallback_to_while_loop=False)
        except ValueError:  # TensorFlow has no batched form of one of the ops.
            return []
        return [_with_shape(x, self.specs[n]) for x, n in zip(stacked, wanted, strict=True)]

    def _loop(self, columns: Sequence[Column], keys: Any, wanted: list[int]) -> list[Column]:
        count = tf.shape(keys)[0]
        readers = list(map(_row_reader, columns, self.decoder.specs))
        specs = [self.specs[number] for number in wanted]
        # TensorFlow takes over an array from Python without a copy, and Python may fill it again.
        calls_python = inspection.calls_python(self.function)

        def loop(first: Any, arrays: list[Any], width: int) -> Any:
            def turn(start: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
                for row in [start, *(start + n for n in range(1, width))]:
                    leaves = self.function([read(row) for read in readers], tf.gather(keys, row))
                    own = (_copied(leaves[n]) if calls_python else leaves[n] for n in wanted)
                    arrays = list(map(_write, arrays, repeat(row), own))
                return start + width, arrays

            last = count - width
            return tf.while_loop(
                lambda start, _: start <= last,
                turn,
                (first, arrays),
                parallel_iterations=1 if calls_python else 16 // width,
            )

        done = 0, [_new_array(spec, count) for spec in specs]
        # A turn costs as much as a small image does, so it takes several rows where it can.
        if inspection.is_small_and_stateless(self.function) and not calls_python:
            done = loop(*done, _ROWS_A_TURN)
        return list(map(_stack, loop(*done, 1)[1], specs))


def _copied(leaf: Any) -> Any:
    return leaf if leaf.dtype == tf.string else tf.raw_ops.Snapshot(input=leaf)


def _densify(leaf: Any, rule: PadRule) -> Any:
    if rule.shape is None:
        return leaf
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.to_tensor(fill_value(rule, leaf.dtype))
    if leaf.shape.rank is None:
        return tf.ensure_shape(leaf, [None] * len(rule.shape))
    return leaf


def fill_value(rule: PadRule, dtype: Any) -> Any:
    return tf.constant(rule.fill(np.dtype(dtype.as_numpy_dtype)), dtype)


def _row_reader(column: Column, spec: Any) -> Callable[[Any], Any]:
    if not isinstance(column, Ragged):
        return lambda row: tf.gather(column, row)
    sizes = tf.reduce_prod(column.shapes, axis=1, keepdims=True)
    starts = tf.cumsum(sizes, exclusive=True)

    def read(row: Any) -> Any:
        values = tf.slice(column.values, tf.gather(starts, row), tf.gather(sizes, row))
        field = tf.reshape(values, tf.gather(column.shapes, row))
        field.set_shape(spec.shape)
        return field

    return read


def _new_array(spec: Any, count: Any) -> Any:
    if is_fixed(spec):
        return tf.TensorArray(spec.dtype, count, element_shape=spec.shape)
    values = tf.TensorArray(spec.dtype, count, element_shape=[None], infer_shape=False)
    return Ragged(values, tf.TensorArray(tf.int64, count, element_shape=[spec.shape.rank]))


def _write(array: Any, row: Any, leaf: Any) -> Any:
    if not isinstance(array, Ragged):
        return array.write(row, leaf)
    values = array.values.write(row, tf.reshape(leaf, [-1]))
    return Ragged(values, array.shapes.write(row, tf.shape(leaf, tf.int64)))


def _stack(array: Any, spec: Any) -> Column:
    if isinstance(array, Ragged):
        return Ragged(array.values.concat(), array.shapes.stack())
    return _with_shape(array.stack(), spec)


def _with_shape(column: Any, spec: Any) -> Any:
    column.set_shape([None, *spec.shape])
    return column
