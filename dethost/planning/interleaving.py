"""Which source each position of a stage draws from. It defines a stored format."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dethost.util.vectors import Ints, UInt64s

# Shares are fixed-point fractions of 64 bits.
_WHOLE = 2**64
_HALF = 2**63
_LOW_BITS, _WORD, _TOP_BIT, _HALF_WORD = np.array([2**32 - 1, 32, 63, _HALF], np.uint64)


class _Subtree(NamedTuple):
    """Sorts by weight, and then by the first name among its sources."""

    weight: int
    name: str
    node: int


class Interleaving:
    """A Huffman tree over the weights, in which each node rounds its lighter child's share.

    A leaf's rounding errors shrink like Fibonacci's numbers towards the root, so that they add up
    to less than 1.7 draws, however small its weight.

    >>> Interleaving({"a": 1, "b": 3}, {"a": 0, "b": 1}).draws(np.arange(6))
    (array([1, 0, 1, 1, 1, 0]), array([0, 0, 1, 2, 3, 1]))
    """

    def __init__(self, weights: Mapping[str, int], numbers: Mapping[str, int]) -> None:
        """`numbers` has the number of every source, also of those that have no weight here."""
        # A node is its place in these lists, and a leaf the complement of its source's number.
        light: list[int] = []
        heavy: list[int] = []
        shares: list[int] = []
        heap = sorted(_Subtree(weight, name, ~numbers[name]) for name, weight in weights.items())
        while len(heap) > 1:
            lighter = heapq.heappop(heap)
            heavier = heapq.heappop(heap)
            total = lighter.weight + heavier.weight
            heapq.heappush(heap, _Subtree(total, min(lighter.name, heavier.name), len(shares)))
            light.append(lighter.node)
            heavy.append(heavier.node)
            # The lighter child's share, rounded to the nearest.
            shares.append((2 * _WHOLE * lighter.weight + total) // (2 * total))
        self._root = heap[0].node
        self._source_count = len(numbers)
        self._light = np.array(light, np.int64)
        self._heavy = np.array(heavy, np.int64)
        self._shares = np.array(shares, np.uint64)

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's source, and how often that was drawn before it."""
        nodes = np.full(len(positions), self._root)
        counts = positions.astype(np.uint64)
        # Those that have not reached a leaf yet.
        rows = np.flatnonzero(nodes >= 0)
        while len(rows):
            node = nodes[rows]
            count = counts[rows]
            share = self._shares[node]
            whole, fraction = _product(count, share)
            lighter = whole + (fraction >> _TOP_BIT)
            rounded = fraction + _HALF_WORD
            # One more share carries into the whole part just when the light child draws.
            is_light = rounded + share < rounded
            counts[rows] = np.where(is_light, lighter, count - lighter)
            children = np.where(is_light, self._light[node], self._heavy[node])
            nodes[rows] = children
            rows = rows[children >= 0]
        return ~nodes, counts.astype(np.int64)

    def counts(self, length: int) -> Ints:
        """Returns how many of the first positions each source has."""
        counts = np.zeros(self._source_count, np.int64)
        # Python's integers, since the products pass 64 bits.
        light = self._light.tolist()
        heavy = self._heavy.tolist()
        shares = self._shares.tolist()
        waiting = [(self._root, length)]
        while waiting:
            node, count = waiting.pop()
            if node < 0:
                counts[~node] = count
            else:
                lighter = (count * shares[node] + _HALF) // _WHOLE
                waiting += [(light[node], lighter), (heavy[node], count - lighter)]
        return counts

    def position(self, source: int, count: int) -> int:
        """Inverts `draws`. The source must be drawn more than `count` times in this stage."""
        node = ~source
        while node != self._root:
            parent = int(((self._light == node) | (self._heavy == node)).argmax())
            share = int(self._shares[parent])
            if self._light[parent] == node:
                count = (count * _WHOLE + _HALF - 1) // share
            else:
                count = (count * _WHOLE + _HALF) // (_WHOLE - share)
            node = parent
        return count


def _product(a: UInt64s, b: UInt64s) -> tuple[UInt64s, UInt64s]:
    """Returns the high and the low word of each product."""
    a_high = a >> _WORD
    a_low = a & _LOW_BITS
    b_high = b >> _WORD
    b_low = b & _LOW_BITS
    middle = a_high * b_low + (a_low * b_low >> _WORD)
    carried = a_low * b_high + (middle & _LOW_BITS)
    high = a_high * b_high + (middle >> _WORD) + (carried >> _WORD)
    return high, a * b
