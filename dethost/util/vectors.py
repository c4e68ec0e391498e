"""Array types and helpers that several layers share."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
UInt64s: TypeAlias = NDArray[np.uint64]

# `end_to_end` copies in blocks of these sizes, since indexing single bytes is slow.
_BLOCK_SIZES = (256, 16, 1)


def runs(values: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Yields each run of equal values, with the slice that it takes up.

    >>> list(runs(np.array([4, 4, 7])))
    [(4, slice(0, 2, None)), (7, slice(2, 3, None))]
    """
    if not len(values):
        return
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    stops = [*starts[1:], len(values)]
    yield from zip(values[starts].tolist(), map(slice, starts, stops), strict=True)


def objects(items: Sequence[Any]) -> np.ndarray:
    """Returns an array of the items themselves. NumPy's `S` dtype would strip trailing NULs."""
    return np.fromiter(items, object, len(items))


def as_ints(values: range | Sequence[int]) -> Ints:
    """NumPy would walk through a range item by item."""
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    return np.array(values, np.int64)


def starts_of(lengths: Ints) -> Ints:
    """Returns where each of these lengths begins, if they are laid end to end.

    >>> starts_of(np.array([2, 0, 3]))
    array([0, 2, 2])
    """
    starts: Ints = lengths.cumsum() - lengths
    return starts


def concatenated_ranges(counts: Ints) -> Ints:
    """Concatenates `range(count)` for each count.

    >>> concatenated_ranges(np.array([2, 0, 3]))
    array([0, 1, 0, 1, 2])
    """
    numbers: Ints = np.arange(counts.sum()) - starts_of(counts).repeat(counts)
    return numbers


def grouped(values: np.ndarray) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct value with the indices at which it stands, both ascending.

    >>> list(grouped(np.array([7, 4, 7])))
    [(4, array([1])), (7, array([0, 2]))]
    """
    if len(values) and values.min() == values.max():
        return iter([(values[0].item(), np.arange(len(values)))])
    order = values.argsort(kind="stable")
    return ((value, order[run]) for value, run in runs(values[order]))


def end_to_end(content: np.ndarray, starts: Ints, lengths: Ints) -> np.ndarray:
    """Concatenates ranges of an array of bytes.

    >>> end_to_end(np.arange(9, dtype=np.uint8), np.array([6, 1]), np.array([2, 3]))
    array([6, 7, 1, 2, 3], dtype=uint8)
    """
    joined = np.empty(lengths.sum(), np.uint8)
    offsets = starts_of(lengths)
    is_pending = lengths > 0
    for size in _BLOCK_SIZES:
        chosen = np.flatnonzero(is_pending & (lengths >= size))
        if not len(chosen):
            continue
        is_pending[chosen] = False
        block_counts = -(-lengths[chosen] // size)
        ranges = chosen.repeat(block_counts)
        # A range's last block ends where the range does, and so overlaps the block before it.
        within = np.minimum(concatenated_ranges(block_counts) * size, lengths[ranges] - size)
        blocks = _windows(content, size)[starts[ranges] + within]
        _windows(joined, size)[offsets[ranges] + within] = blocks
    return joined


def _windows(content: np.ndarray, size: int) -> np.ndarray:
    """Returns a view whose item `n` is the `size` bytes from byte `n` on."""
    return np.ndarray(len(content) - size + 1, f"V{size}", content, strides=[1])


def cut(content: np.ndarray, starts: Ints, lengths: Ints) -> list[bytes]:
    """Returns a copy of each range of an array of bytes."""
    bounds = map(slice, starts.tolist(), (starts + lengths).tolist())
    return list(map(bytes, map(content.data.__getitem__, bounds)))
