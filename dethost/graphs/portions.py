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
_FEWEST_ROWS = 16
# Parsing makes 8 bytes of each integer, where a record stores a token in about 2.
_PARSED_GROWTH = 4
_RECORDS_SAMPLED = 64


def parsed_bytes(records: np.ndarray) -> float:
    """Estimates what one of these serialized examples takes once it is parsed."""
    sample = records[:_RECORDS_SAMPLED]
    return _PARSED_GROWTH * sum(map(len, sample)) / len(sample)


def in_portions(
    process: Callable[[slice], list[Column]], count: int, row_bytes: float
) -> list[Column]:
    """Returns the tensors of `process(slice(0, count))` as arrays. Rows must be independent."""
    rows = max(_FEWEST_ROWS, int(_PORTION_BYTES / max(row_bytes, 1)))
    if count <= 2 * rows:
        return list(map(to_numpy, process(slice(0, count))))
    wholes: list[Any] = []
    for start in range(0, count, rows):
        stop_if_cancelled()
        own = slice(start, start + rows)
        columns = process(own)
        wholes = wholes or [_room_for(column, count) for column in columns]
        for whole, column in zip(wholes, columns, strict=True):
            if isinstance(column, Ragged):
                whole.append(to_numpy(column))
            else:
                whole[own] = np.asarray(column)  # A view, where `.numpy()` would copy.
    return [
        Ragged(*map(np.concatenate, zip(*whole, strict=True))) if isinstance(whole, list) else whole
        for whole in wholes
    ]


def _room_for(column: Any, count: int) -> np.ndarray | list[Ragged]:
    if isinstance(column, Ragged):
        return []
    return np.empty((count, *column.shape[1:]), column.dtype.as_numpy_dtype)
