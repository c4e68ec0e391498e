"""Array types and helpers that several layers share."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
UInt64s: TypeAlias = NDArray[np.uint64]

_BLOCKS = (256, 16, 1)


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


def ranges_up_to(counts: Ints) -> Ints:
    """Counts from 0 to each of these.

    >>> ranges_up_to(np.array([2, 0, 3]))
    array([0, 1, 0, 1, 2])
    """
    numbers: Ints = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return numbers


def grouped(values: np.ndarray) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct value with its places, both ascending.

    >>> list(grouped(np.array([7, 4, 7])))
    [(4, array([1])), (7, array([0, 2]))]
    """
    order = values.argsort(kind="stable")
    return ((value, order[run]) for value, run in runs(values[order]))


def end_to_end(content: np.ndarray, starts: Ints, lengths: Ints) -> np.ndarray:
    """Joins stretches of bytes, in blocks, of which each stretch's last overlaps the one before.

    >>> end_to_end(np.arange(9, dtype=np.uint8), np.array([6, 1]), np.array([2, 3]))
    array([6, 7, 1, 2, 3], dtype=uint8)
    """
    joined, heads = np.empty(lengths.sum(), np.uint8), lengths.cumsum() - lengths
    is_left = lengths > 0
    for size in _BLOCKS:
        if len(own := np.flatnonzero(is_left & (lengths >= size))):
            is_left[own], counts = False, -(-lengths[own] // size)
            owners = own.repeat(counts)
            within = np.minimum(ranges_up_to(counts) * size, lengths[owners] - size)
            source, target = (
                np.ndarray(len(x) - size + 1, f"V{size}", x, strides=[1]) for x in (content, joined)
            )
            target[heads[owners] + within] = source[starts[owners] + within]
    return joined


def cut(content: np.ndarray, starts: Ints, lengths: Ints) -> list[bytes]:
    bounds = map(slice, starts.tolist(), (starts + lengths).tolist())
    return list(map(bytes, map(content.data.__getitem__, bounds)))
