"""The function from stored elements to preprocessed columns, as one TensorFlow graph.

The decoder and `preprocess_fn` are traced once, for a single example. A batch runs that trace in a
loop over its rows. It is vectorized instead only if every op is on a list of those that give the
same bits either way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.batching.padding import Padding, PadRule, rules_for
from dethost.batching.user_functions import Preprocess
from dethost.graphs.decoders import Decoder, is_fixed
from dethost.graphs.runtime import on_cpu, trace_function, with_autograph
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree

_PARALLEL_ROWS = 16
# An iteration of a loop costs as much as a small image does, so it takes several rows if it can.
_UNROLLED_ROWS = 4
_MAX_UNROLLED_OPS = 150

# These only move data, so a batch gives the bits that its rows give one by one.
_MOVING_OPS = frozenset("Const Identity NoOp Pack Placeholder ZerosLike OnesLike".split())
# So do these, if the inputs that say where to move it are constant. The slices select those inputs.
_INDEX_INPUTS = {
    **dict.fromkeys("ExpandDims Pad PadV2 Reshape ReverseV2 Transpose".split(), slice(1, None)),
    **dict.fromkeys("Slice StridedSlice".split(), slice(1, None)),
    "ConcatV2": slice(-1, None),
    "Fill": slice(None),
}
_LOGICAL_OPS = frozenset(
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot "
    "SelectV2".split()
)
# Exact on integers. On floats, TensorFlow's optimizer may regroup them.
_ARITHMETIC_OPS = frozenset("AddV2 Sub Mul Neg Minimum Maximum".split())


class ExampleGraph:
    """Decodes and preprocesses examples, one at a time or a batch in one call.

    A row of a batch has the bits that the example has alone, whatever else the batch holds.

    Attributes:
        decoder: What makes an example of an element.
        function: The trace, from one element's fields and its key to the leaves of the result.
        structure: The structure of a preprocessed example.
        specs: The type of each of its leaves.
        rules: How each leaf is padded.
        uses_key: Whether any op takes the example's key.
        is_identity: Whether examples come out as the decoder's fields went in.
        is_dense: Whether every leaf is a dense tensor, as `many` requires.
    """

    structure: Tree
    specs: list[Any]
    rules: list[PadRule]

    def __init__(self, decoder: Decoder, preprocess: Preprocess | None, padding: Padding) -> None:
        self.decoder = decoder
        self._preprocess = preprocess
        self._padding = padding
        self.function = trace_function(self._trace, decoder.specs, tf.TensorSpec([2], tf.int32))

        op_types = _op_types(self.function)
        self._only_passes_through = op_types <= {"Placeholder", "Identity", "NoOp"}
        self._calls_python = any("PyFunc" in op_type for op_type in op_types)
        self.uses_key = bool(self._key.consumers())
        self.is_identity = preprocess is None and self._only_passes_through
        self.is_dense = all(isinstance(spec, tf.TensorSpec) for spec in self.specs)

    def _trace(self, fields: Sequence[Any], key: Any) -> list[Any]:
        self._key = key
        example = self.decoder.example(fields)
        if self._preprocess is not None:
            example = self._preprocess(example, lambda: key, with_autograph)
        example = as_tensors(example)
        self.structure = trees.structure_of(example)
        self.rules = rules_for(self._padding, self.structure)
        leaves = list(map(_dense_if_padded, trees.leaves(example), self.rules))
        self.specs = list(map(tf.type_spec_from_value, leaves))
        return leaves

    def one(self, element: Any, key: Any) -> list[Any]:
        """Returns the leaves of one preprocessed example."""
        leaves = self.function(self.decoder.fields(element), key)
        for leaf, spec in zip(leaves, self.specs, strict=True):
            if isinstance(spec, tf.TensorSpec):
                leaf.set_shape(spec.shape)
        return list(leaves)

    def many(self, columns: Sequence[Column], keys: Any) -> list[Column]:
        """Returns the columns of preprocessed examples, from `decoder.columns` and their keys."""
        sources = _passed_through(self.function, len(columns))
        outputs = [number for number, source in enumerate(sources) if source is None]
        computed: list[Column] = []
        # The function runs even if no output needs it, since it may hold an assertion.
        if outputs or not self._only_passes_through:
            computed = self._vectorize(columns, keys, outputs) or self._loop(columns, keys, outputs)
        remaining = iter(computed)
        return [next(remaining) if source is None else columns[source] for source in sources]

    def _vectorize(self, columns: Sequence[Column], keys: Any, outputs: list[int]) -> list[Column]:
        """Computes these outputs for all rows at once. It returns none if that is not exact."""
        if not _is_exact_on_batches(self.function):
            return []
        if not all(map(is_fixed, [*self.decoder.specs, *self.specs])):
            return []

        def compute_row(inputs: Sequence[Any]) -> list[Any]:
            *fields, key = inputs
            leaves = self.function(fields, key)
            return [leaves[number] for number in outputs]

        def compute(*inputs: Any) -> list[Any]:
            stacked = tf.vectorized_map(compute_row, inputs, fallback_to_while_loop=False)
            return list(map(_with_row_shape, stacked, [self.specs[number] for number in outputs]))

        row_specs = [*self.decoder.specs, tf.TensorSpec([2], tf.int32)]
        if not _runs_on_zeros(compute, row_specs):
            return []
        return compute(*columns, keys)

    def _loop(self, columns: Sequence[Column], keys: Any, outputs: list[int]) -> list[Column]:
        """Computes these outputs row by row."""
        count = tf.shape(keys)[0]
        readers = list(map(_row_reader, columns, self.decoder.specs))
        specs = [self.specs[number] for number in outputs]

        def compute_row(row: Any, arrays: list[Any]) -> list[Any]:
            leaves = self.function([read(row) for read in readers], tf.gather(keys, row))
            written = []
            for array, number in zip(arrays, outputs, strict=True):
                # TensorFlow does not copy an array from Python, and Python may fill it again.
                leaf = _copy(leaves[number]) if self._calls_python else leaves[number]
                written.append(_write_row(array, row, leaf))
            return written

        def loop(first_row: Any, arrays: list[Any], step: int) -> Any:
            """Goes on while `step` more rows are left. Returns the next row and the arrays."""

            def body(start: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
                rows = [start, *(start + offset for offset in range(1, step))]
                for row in rows:
                    arrays = compute_row(row, arrays)
                return start + step, arrays

            last_start = count - step
            return tf.while_loop(
                lambda start, _: start <= last_start,
                body,
                (first_row, arrays),
                parallel_iterations=1 if self._calls_python else _PARALLEL_ROWS // step,
            )

        next_row = 0
        arrays = [_new_array(spec, count) for spec in specs]
        if _can_unroll(self.function) and not self._calls_python:
            next_row, arrays = loop(next_row, arrays, _UNROLLED_ROWS)
        _, arrays = loop(next_row, arrays, 1)
        return list(map(_stack_rows, arrays, specs))


def as_tensors(result: Any) -> Tree:
    """Converts what a user's function returned, as tf.data would."""
    composite = (tf.RaggedTensor, tf.SparseTensor, tf.data.Dataset, tf.experimental.ExtensionType)

    def convert(leaf: Any) -> Any:
        return leaf if isinstance(leaf, composite) else tf.convert_to_tensor(leaf)

    if isinstance(result, list):
        result = tuple(result)
    return trees.map_leaves(convert, trees.tupled(result))


def fill_value(rule: PadRule, dtype: Any) -> Any:
    """Returns the scalar tensor with which a feature is padded."""
    return tf.constant(rule.fill(np.dtype(dtype.as_numpy_dtype)), dtype)


def flatten_row(leaf: Any) -> Ragged:
    """Returns a tensor's values and its shape, as one row of a ragged column holds them."""
    return Ragged(tf.reshape(leaf, [-1]), tf.shape(leaf, tf.int64))


def _dense_if_padded(leaf: Any, rule: PadRule) -> Any:
    """Makes a dense tensor of known rank of a leaf to which `Padding.shapes` gives a shape."""
    if rule.shape is None:
        return leaf
    if isinstance(leaf, tf.RaggedTensor):
        fill = fill_value(rule, leaf.dtype)
        if not rule.is_left:
            return leaf.to_tensor(fill)
        axes = list(range(1, leaf.shape.rank))
        return tf.reverse(tf.reverse(leaf, axes).to_tensor(fill), axes)
    if leaf.shape.rank is None:
        return tf.ensure_shape(leaf, [None] * len(rule.shape))
    return leaf


# Reading and writing rows in a loop. A leaf with open axes is written to a pair of `TensorArray`s.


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


def _copy(leaf: Any) -> Any:
    return leaf if leaf.dtype == tf.string else tf.raw_ops.Snapshot(input=leaf)


def _new_array(spec: Any, count: Any) -> Any:
    if is_fixed(spec):
        return tf.TensorArray(spec.dtype, count, element_shape=spec.shape)
    values = tf.TensorArray(spec.dtype, count, element_shape=[None], infer_shape=False)
    shapes = tf.TensorArray(tf.int64, count, element_shape=[spec.shape.rank])
    return Ragged(values, shapes)


def _write_row(array: Any, row: Any, leaf: Any) -> Any:
    if not isinstance(array, Ragged):
        return array.write(row, leaf)
    values, shape = flatten_row(leaf)
    return Ragged(array.values.write(row, values), array.shapes.write(row, shape))


def _stack_rows(array: Any, spec: Any) -> Column:
    if isinstance(array, Ragged):
        return Ragged(array.values.concat(), array.shapes.stack())
    return _with_row_shape(array.stack(), spec)


def _with_row_shape(column: Any, spec: Any) -> Any:
    column.set_shape([None, *spec.shape])
    return column


# What the graph of a traced function shows.


def _op_types(function: Any) -> set[str]:
    """Returns the types of the function's ops, those of nested functions included."""
    graph = function.graph.as_graph_def()
    op_types = {node.op for node in graph.node}
    for nested in graph.library.function:
        op_types.update(node.op for node in nested.node_def)
    return op_types


def _can_unroll(function: Any) -> bool:
    """Whether copies of the function are cheap and hold no state.

    Copies of a random op with a seed would each draw the same numbers.
    """
    ops = function.graph.get_operations()
    has_state = any(op.op_def.is_stateful and op.type != "Assert" for op in ops)
    return len(ops) <= _MAX_UNROLLED_OPS and not has_state


def _passed_through(function: Any, count: int) -> list[int | None]:
    """For each output, which of the first `count` inputs it is, or None if it is computed."""
    inputs = {tensor.name: number for number, tensor in enumerate(function.inputs[:count])}
    sources = []
    for tensor in function.outputs:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        sources.append(inputs.get(tensor.name))
    return sources


def _is_exact_on_batches(function: Any) -> bool:
    """Whether vectorizing the function provably changes no bit of its result."""
    return not function.captured_inputs and all(map(_is_exact, function.graph.get_operations()))


def _runs_on_zeros(batched: Callable[..., Any], row_specs: Sequence[Any]) -> bool:
    """TensorFlow lacks the batched form of some ops, and has a wrong one of others.

    No exact op fails for the values that it gets, so one batch tells for all.
    """
    try:
        with tf.init_scope(), on_cpu():
            batched(*(tf.zeros([2, *spec.shape], spec.dtype) for spec in row_specs))
    except Exception:
        return False
    return True


def _is_exact(op: Any) -> bool:
    if not all(tensor.shape.is_fully_defined() for tensor in op.outputs):
        return False
    if op.type == "Squeeze":  # With no axes named, it would also squeeze a batch of one row.
        return bool(op.get_attr("squeeze_dims"))
    if op.type in _INDEX_INPUTS:
        indices = list(op.inputs)[_INDEX_INPUTS[op.type]]
        values = list(map(tf.get_static_value, indices))
        if any(value is None for value in values):
            return False
        # A batched transpose fails on axes that count from the end, and logs pages about it.
        return op.type != "Transpose" or bool(np.all(values[0] >= 0))
    if op.type == "Cast":
        # Out of range, vector and scalar instructions turn a float into different integers.
        return not op.inputs[0].dtype.is_floating
    if op.type in _ARITHMETIC_OPS:
        return op.outputs[0].dtype in (tf.int32, tf.int64)
    return op.type in _MOVING_OPS or op.type in _LOGICAL_OPS
