"""One feature of many examples, before it is padded."""

from typing import Any, NamedTuple, TypeAlias


class Uneven(NamedTuple):
    """Arrays whose shapes may differ, as TensorFlow tensors or NumPy arrays.

    Attributes:
        values: The elements of all the arrays, flattened and laid end to end.
        shapes: An `int64[examples, rank]` with the shape of each.
    """

    values: Any
    shapes: Any


# An `Uneven`, or one array with the examples on its first axis.
Column: TypeAlias = Any
