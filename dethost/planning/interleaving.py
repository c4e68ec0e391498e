"""Which source each position of a stage draws from. It defines a stored format."""

import heapq
from collections.abc import Mapping

import numpy as np

from dethost.util.vectors import Ints, UInt64s

_WHOLE, _HALF = 2**64, 2**63
_LOW_BITS, _WORD, _TOP_BIT, _HALF_WORD = np.array([2**32 - 1, 32, 63, _HALF], np.uint64)


class Interleaving:
    """A Huffman tree over the weights, in which each node rounds its lighter child's share.

    A leaf's rounding errors shrink like Fibonacci's numbers towards the root, so that they add up
    to less than 1.7 draws, however small its weight.

    >>> Interleaving({"a": 1, "b": 3}, {"a": 0, "b": 1}).draws(np.arange(6))
    (array([1, 0, 1, 1, 1, 0]), array([0, 0, 1, 2, 3, 1]))
    """

    def __init__(self, weights: Mapping[str, int], numbers: Mapping[str, int]) -> None:
        # A node is its place in these lists, and a leaf the complement of its source's number.
        light: list[int] = []
        heavy: list[int] = []
        shares: list[int] = []
        heap = sorted((weight, name, ~numbers[name]) for name, weight in weights.items())
        while len(heap) > 1:
            first, second = heapq.heappop(heap), heapq.heappop(heap)
            total = first[0] + second[0]
            heapq.heappush(heap, (total, min(first[1], second[1]), len(shares)))
            light.append(first[2])
            heavy.append(second[2])
            shares.append((2 * _WHOLE * first[0] + total) // (2 * total))
        self._root, self._source_count = heap[0][2], len(numbers)
        self._light, self._heavy = np.array(light, np.int64), np.array(heavy, np.int64)
        self._shares = np.array(shares, np.uint64)

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's source, and how often that was drawn before it."""
        nodes, counts = np.full(len(positions), self._root), positions.astype(np.uint64)
        rows = np.flatnonzero(nodes >= 0)
        while len(rows):
            node, count = nodes[rows], counts[rows]
            share = self._shares[node]
            whole, fraction = _product(count, share)
            lighter, rounded = whole + (fraction >> _TOP_BIT), fraction + _HALF_WORD
            # One more share carries into the whole part just when the light child draws.
            is_light = rounded + share < rounded
            counts[rows] = np.where(is_light, lighter, count - lighter)
            nodes[rows] = node = np.where(is_light, self._light[node], self._heavy[node])
            rows = rows[node >= 0]
        return ~nodes, counts.astype(np.int64)

    def counts(self, length: int) -> Ints:
        """Returns how many of the first positions each source has."""
        counts, waiting = np.zeros(self._source_count, np.int64), [(self._root, length)]
        light, heavy, shares = self._light.tolist(), self._heavy.tolist(), self._shares.tolist()
        while waiting:
            node, count = waiting.pop()
            if node < 0:
                counts[~node] = count
            else:
                lighter = (count * shares[node] + _HALF) // _WHOLE
                waiting += [(light[node], lighter), (heavy[node], count - lighter)]
        return counts

    def position(self, source: int, count: int) -> int:
        """Returns where a source draws after `count` earlier draws. It must come to that."""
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


def _product(one: UInt64s, other: UInt64s) -> tuple[UInt64s, UInt64s]:
    """Returns the high and the low word of each product."""
    a_high, a_low, b_high, b_low = one >> _WORD, one & _LOW_BITS, other >> _WORD, other & _LOW_BITS
    middle = a_high * b_low + (a_low * b_low >> _WORD)
    carried = a_low * b_high + (middle & _LOW_BITS)
    return a_high * b_high + (middle >> _WORD) + (carried >> _WORD), one * other
