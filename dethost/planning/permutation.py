"""Keyed, invertible permutations that need no table of their size.

These functions define a stored format: a change to any of them changes every seed's order.
"""

import math
from typing import Any

import numpy as np

from dethost.util.vectors import Ints, UInt64s, grouped

_ROUNDS = 8
# A Feistel network is measurably biased on few items, so those are sorted by a hash instead.
_MAX_SORTED_SIZE = 256

_ONE, _SHIFT_A, _SHIFT_B, _SHIFT_C = np.array([1, 30, 27, 31], np.uint64)
_GOLDEN, _MIX_A, _MIX_B = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
)


def derive(key: Any, number: Any) -> UInt64s:
    """Returns output `number` of the SplitMix64 generator that starts from `key`.

    >>> hex(derive(0, 0)[0])
    '0xe220a8397b1dcdaf'
    """
    # NumPy warns of overflow on scalars, and wraps silently on arrays.
    counter = np.array(number, np.uint64, ndmin=1)
    counter += _ONE
    counter *= _GOLDEN
    word: UInt64s = counter + np.asarray(key, np.uint64)
    word ^= word >> _SHIFT_A
    word *= _MIX_A
    word ^= word >> _SHIFT_B
    word *= _MIX_B
    word ^= word >> _SHIFT_C
    return word


def permute(values: Ints, size: int, keys: UInt64s, *, inverse: bool = False) -> Ints:
    """Maps each value through its key's permutation of `range(size)`. One key may serve all.

    >>> order = permute(np.arange(5), 5, derive(0, 7))
    >>> permute(order, 5, derive(0, 7), inverse=True)
    array([0, 1, 2, 3, 4])
    """
    if size <= _MAX_SORTED_SIZE:
        distinct, which = np.unique(keys, return_inverse=True)
        orders = derive(distinct[:, np.newaxis], np.arange(size)).argsort(axis=1)
        if inverse:
            orders = orders.argsort(axis=1)
        return orders[which, values].astype(np.int64)
    return _cycle_walk(values, _shapes([size]), keys, inverse)


def permute_each(values: Ints, sizes: Ints, keys: UInt64s) -> Ints:
    """Gives what `permute` does, where each value has its size and its key."""
    result = np.empty_like(values)
    small = np.flatnonzero(sizes <= _MAX_SORTED_SIZE)
    large = np.flatnonzero(sizes > _MAX_SORTED_SIZE)
    for size, places in grouped(sizes[small]):
        rows = small[places]
        result[rows] = permute(values[rows], size, keys[rows])
    if len(large):
        distinct, which = np.unique(sizes[large], return_inverse=True)
        shapes = _shapes(distinct.tolist())[:, which]
        result[large] = _cycle_walk(values[large], shapes, keys[large], inverse=False)
    return result


def _shapes(sizes: list[int]) -> UInt64s:
    """Returns a column for each size: the size, and the sides of a near square that holds it."""
    columns = []
    for size in sizes:
        height = math.isqrt(size - 1) + 1
        columns.append((size, height, -(-size // height)))
    return np.array(columns, np.uint64).T


def _cycle_walk(values: Ints, shapes: UInt64s, keys: UInt64s, inverse: bool) -> Ints:
    """`shapes` and `keys` have a column for each value, or one for all."""
    result = _feistel(values.astype(np.uint64), shapes[1:], keys, inverse)
    # The network permutes a slightly larger range. Walking on from outside returns into this one.
    while len(outside := np.flatnonzero(result >= shapes[0])):
        sides = _columns(shapes[1:], outside)
        result[outside] = _feistel(result[outside], sides, _columns(keys, outside), inverse)
    return result.astype(np.int64)


def _columns(table: UInt64s, places: Ints) -> UInt64s:
    return table if table.shape[-1] == 1 else table[..., places]


def _feistel(values: UInt64s, moduli: UInt64s, keys: UInt64s, inverse: bool) -> UInt64s:
    halves = list(np.divmod(values, moduli[1]))
    round_keys = derive(keys, np.arange(_ROUNDS)[:, np.newaxis])
    for number in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
        side = number % 2
        shift = derive(round_keys[number], halves[1 - side]) >> _ONE
        if inverse:
            shift = moduli[side] - shift % moduli[side]
        halves[side] = (halves[side] + shift) % moduli[side]
    result: UInt64s = halves[0] * moduli[1] + halves[1]
    return result
