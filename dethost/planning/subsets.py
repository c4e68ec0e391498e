"""Subsets as arithmetic: which indices a part of a `split` holds, and what states call a range.

Which examples `split` and `shuffle` give is a stored format, of version `VERSION`.
"""

import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dethost.planning.permutation import derive
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.util.vectors import Ints, as_ints

VERSION = 1

# A state names a longer range by its bounds, and a shorter one by a digest of its indices.
_MAX_DIGESTED = 2**20
# No array could hold the indices of a longer one, so no state has their digest.
_MAX_LISTED = 2**35
_DIGESTED_AT_ONCE = 2**16
_NAMED_RANGE = re.compile(r"(?<=\d, )range\((\d+), (-?\d+), (-?\d+)\)")


class Cut(NamedTuple):
    """One side of a division of `size` items in two.

    The items are cut into `picks` stretches of one length, to within one. A keyed hash picks one
    item of each, and the other side has the rest.
    """

    size: int
    picks: int
    key: int
    is_picked: bool

    def items(self, places: Ints) -> Ints:
        """Returns the items at these places of this side. They ascend with the places."""
        if self.is_picked:
            return self._picked(places)
        if not self.picks:
            return places
        # The last stretch before which the rest has at most `places` items.
        stretches = _scaled(places + 1, self.picks, self.size - self.picks, less=1)
        items: Ints = places + stretches
        return items + (items >= self._picked(stretches))

    def _picked(self, stretches: Ints) -> Ints:
        starts = _scaled(stretches, self.size, self.picks)
        lengths = _scaled(stretches + 1, self.size, self.picks) - starts
        return starts + (derive(self.key, stretches) % lengths.astype(np.uint64)).astype(np.int64)


def _scaled(values: Ints, factor: int, divisor: int, less: int = 0) -> Ints:
    """Returns `(values * factor - less) // divisor`, also where the product passes 64 bits."""
    fits = int(values.max(initial=1)) * factor < 2**63
    exact = values if fits else values.astype(object)
    return ((exact * factor - less) // divisor).astype(np.int64)


def split(size: int, shares: Mapping[str, Fraction], seed: int) -> dict[str, tuple[int, list[Cut]]]:
    """Returns each part's size, and the cuts that lead to it from the whole.

    >>> parts = split(10, {"a": Fraction(4), "b": Fraction(1)}, seed=0)
    >>> [cut.items(np.arange(count)).tolist() for count, (cut,) in parts.values()]
    [[0, 1, 3, 4, 5, 7, 8, 9], [2, 6]]
    """
    names = sorted(shares, key=lambda name: (shares[name], name))
    total = sum(shares.values())
    running = itertools.accumulate(map(shares.__getitem__, names), initial=Fraction(0))
    bounds = [math.floor(size * share / total + Fraction(1, 2)) for share in running]
    parts = {}

    def divide(first: int, stop: int, cuts: list[Cut]) -> None:
        count = bounds[stop] - bounds[first]
        if stop - first == 1:
            parts[names[first]] = count, cuts
            return
        middle = (first + stop) // 2
        key = int(epoch_keys(seed, Purpose.SPLIT, middle)[0])
        cut = Cut(count, bounds[middle] - bounds[first], key, is_picked=True)
        divide(first, middle, [*cuts, cut])
        divide(middle, stop, [*cuts, cut._replace(is_picked=False)])

    divide(0, len(names), [])
    return {name: parts[name] for name in shares}


def name_range(indices: range) -> str:
    """Returns what a state calls a selection of these indices."""
    if len(indices) <= _MAX_DIGESTED:
        return _digest_of(indices)
    return f"range({indices[0]}, {indices[-1] + indices.step}, {indices.step})"


def names_a_range(identity: Any) -> bool:
    return _NAMED_RANGE.search(json.dumps(identity, default=str)) is not None


def is_digest_of(digested: Any, identity: Any) -> bool:
    """Whether one part of an identity is the other, with its ranges named by digests.

    That is so where the same indices were once given as an array, and in the states of version 0.2.
    It takes a pass over the indices.
    """
    if not isinstance(digested, str) or names_a_range(digested) or not names_a_range(identity):
        return False
    if isinstance(identity, str) and identity.partition(",")[0] != digested.partition(",")[0]:
        return False

    def digest(match: re.Match[str]) -> str:
        indices = range(*map(int, match.groups()))
        return _digest_of(indices) if len(indices) <= _MAX_LISTED else match[0]

    text = _NAMED_RANGE.sub(digest, json.dumps(identity, sort_keys=True))
    # Many joined sources are named by one digest of their list.
    return digested in (json.loads(text), hashlib.sha256(text.encode()).hexdigest()[:16])


@functools.lru_cache(1024)
def _digest_of(indices: range) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(indices), _DIGESTED_AT_ONCE):
        digest.update(as_ints(indices[start : start + _DIGESTED_AT_ONCE]).astype("<i8").data)
    return digest.hexdigest()[:16]
