"""Processing many rows a few at a time, so that TensorFlow holds only small tensors.

glibc is slow to reuse the large aligned blocks that TensorFlow frees, and the largest are mapped
and faulted in anew each time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.batching.columns import Column, Ragged
from dethost.graphs.tracing import to_numpy
from dethost.util.threads import stop_if_cancelled

_PORTION_BYTES = 8 << 20
_MIN_ROWS = 16
# Parsing makes 8 bytes of each integer, where a record stores a token in about 2.
_PARSED_GROWTH = 4
_SAMPLE_SIZE = 64


def parsed_bytes(records: np.ndarray) -> float:
    """Estimates the bytes that one of these serialized examples takes once it is parsed."""
    sample = records[:_SAMPLE_SIZE]
    return _PARSED_GROWTH * sum(map(len, sample)) / len(sample)


def in_portions(
    process: Callable[[slice], list[Column]], count: int, row_bytes: float
) -> list[Column]:
    """Returns the tensors of `process(slice(0, count))` as arrays. Rows must be independent."""
    portion_size = max(_MIN_ROWS, int(_PORTION_BYTES / max(row_bytes, 1)))
    if count <= 2 * portion_size:
        return list(map(to_numpy, process(slice(0, count))))
    buffers: list[Any] = []
    for start in range(0, count, portion_size):
        stop_if_cancelled()
        rows = slice(start, start + portion_size)
        columns = process(rows)
        if not buffers:
            buffers = [_new_buffer(column, count) for column in columns]
        for buffer, column in zip(buffers, columns, strict=True):
            if isinstance(column, Ragged):
                buffer.append(to_numpy(column))
            else:
                buffer[rows] = np.asarray(column)  # A view, where `.numpy()` would copy.
    return list(map(_as_column, buffers))


def _new_buffer(column: Any, count: int) -> np.ndarray | list[Ragged]:
    """Returns an array for all rows, or a list for the portions of a ragged column."""
    if isinstance(column, Ragged):
        return []
    return np.empty((count, *column.shape[1:]), column.dtype.as_numpy_dtype)


def _as_column(buffer: np.ndarray | list[Ragged]) -> Column:
    if not isinstance(buffer, list):
        return buffer
    values = np.concatenate([portion.values for portion in buffer])
    shapes = np.concatenate([portion.shapes for portion in buffer])
    return Ragged(values, shapes)
