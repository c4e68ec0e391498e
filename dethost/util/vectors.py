"""Array types and helpers that several layers share."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Words: TypeAlias = NDArray[np.uint64]


def runs(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yields each run of equal values, with the slice that it takes up.

    >>> list(runs(np.array([4, 4, 7])))
    [(4, slice(0, 2, None)), (7, slice(2, 3, None))]
    """
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    if len(values):
        yield from zip(values[bounds[:-1]].tolist(), map(slice, bounds, bounds[1:]), strict=True)


def objects(items: Sequence[Any]) -> np.ndarray:
    """Returns an array of the items themselves. NumPy's `S` dtype would strip trailing NULs."""
    return np.fromiter(items, object, len(items))
