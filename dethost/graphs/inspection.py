"""What can be told about a traced function from its graph."""

from collections.abc import Iterator
from typing import Any

from dethost.util.lazy import tf

# These only move data, so a batch gives the bits that its rows give one by one.
_MOVES = frozenset("Const Identity NoOp Pack Placeholder ZerosLike OnesLike".split())
# So do these, if the inputs that say where to move it are the same for every row.
_PLACES = {
    **dict.fromkeys("ExpandDims Pad PadV2 Reshape ReverseV2 Transpose".split(), slice(1, None)),
    **dict.fromkeys("Slice StridedSlice".split(), slice(1, None)),
    "ConcatV2": slice(-1, None),
    "Fill": slice(None),
}
_COMPARISONS = frozenset(
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot "
    "SelectV2".split()
)
# Exact on integers. On floats, TensorFlow's optimizer may regroup them.
_ARITHMETIC = frozenset("AddV2 Sub Mul Neg Minimum Maximum".split())
_FEW_OPS = 150


def op_types(function: Any) -> set[str]:
    """Returns the types of the ops in a concrete function, nested functions included."""
    return {node.op for node in _nodes(function.graph.as_graph_def())}


def _nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def calls_python(function: Any) -> bool:
    return any("PyFunc" in op for op in op_types(function))


def is_small_and_stateless(function: Any) -> bool:
    """Whether copies of the function are cheap, and act as one. A seeded op's would draw alike."""
    ops = function.graph.get_operations()
    return len(ops) <= _FEW_OPS and not any(
        op.op_def.is_stateful and op.type != "Assert" for op in ops
    )


def passed_through(function: Any, count: int) -> list[int | None]:
    """For each output, which of the first `count` inputs it is, or None if it is computed."""
    inputs = {tensor.name: number for number, tensor in enumerate(function.inputs[:count])}
    sources = []
    for tensor in function.outputs:
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        sources.append(inputs.get(tensor.name))
    return sources


def only_passes_through(function: Any) -> bool:
    return op_types(function) <= {"Placeholder", "Identity", "NoOp"}


def is_exact_on_batches(function: Any) -> bool:
    """Whether vectorizing the function provably changes no bit of its result."""
    return not function.captured_inputs and all(map(_is_exact, function.graph.get_operations()))


def _is_exact(op: Any) -> bool:
    if not all(tensor.shape.is_fully_defined() for tensor in op.outputs):
        return False
    if op.type == "Squeeze":  # With no axes named, it would also squeeze a batch of one row.
        return bool(op.get_attr("squeeze_dims"))
    if op.type in _PLACES:
        return all(tf.get_static_value(x) is not None for x in list(op.inputs)[_PLACES[op.type]])
    if op.type == "Cast":
        # Out of range, vector and scalar instructions turn a float into different integers.
        return not op.inputs[0].dtype.is_floating
    if op.type in _ARITHMETIC:
        return op.outputs[0].dtype in (tf.int32, tf.int64)
    return op.type in _MOVES or op.type in _COMPARISONS
