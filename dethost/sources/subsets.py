"""`select`, `split` and `shuffle`: index maps onto one source."""

import abc
import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from dethost.formats.base import MAX_BOUNDARIES, Facts
from dethost.formats.shards import digest, digest_of_json
from dethost.planning import subsets
from dethost.planning.permutation import permute
from dethost.planning.seeds import Purpose, as_seed, epoch_keys
from dethost.planning.subsets import Cut
from dethost.sources.index_maps import IndexMap, IndexMapReader, Share
from dethost.sources.reader import Reader
from dethost.util import arguments
from dethost.util.vectors import Ints, as_ints


class _Subset(IndexMap):
    """Some examples of one part. The defaults suit indices that ascend or descend there."""

    @abc.abstractmethod
    def inner(self, indices: Ints) -> Ints:
        """Returns these examples' indices in the part."""

    def split(self, indices: Ints) -> list[Share]:
        return [Share(0, np.arange(len(indices)), self.inner(indices))]

    def _first_within(self, start: int, stop: int) -> list[int]:
        """Returns the first index that stands for one of these examples of the part, if any."""
        sign = 1 if self.keeps_order else -1

        def inner(index: int) -> int:
            return int(self.inner(np.array([index]))[0])

        bound = start if self.keeps_order else 1 - stop
        index = bisect.bisect_left(range(len(self)), bound, key=lambda x: sign * inner(x))
        return [index] if index < len(self) and start <= inner(index) < stop else []

    def indices_of(self, part: int, inner: int) -> list[int]:
        return self._first_within(inner, inner + 1)

    def samples_of(self, part: int, inner: list[int]) -> list[int]:
        # An example mostly comes from the same source as the sample before it.
        bounds = itertools.pairwise([0, *sorted(inner), arguments.MAX_SIZE])
        return [index for start, stop in bounds for index in self._first_within(start, stop)]

    def label(self, part: int) -> str:
        return "before selection"


class _Selection(_Subset):
    """The examples that `select` was given, as an array or as a range."""

    def __init__(self, indices: Ints | range) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def inner(self, indices: Ints) -> Ints:
        if isinstance(self.indices, range):
            return self.indices.start + self.indices.step * indices
        return self.indices[indices]

    def then(self, indices: Ints | range) -> "_Selection":
        """Returns the one selection that gives what selecting from this one does."""
        if not isinstance(indices, range):
            return _Selection(self.inner(indices))
        if not isinstance(self.indices, range) or len(indices) < 2:
            return _Selection(self.inner(as_ints(indices)))
        step = self.indices.step * indices.step
        first = self.indices[indices[0]]
        return _Selection(range(first, first + step * len(indices), step))

    @functools.cached_property
    def keeps_order(self) -> bool:
        if isinstance(self.indices, range):
            return self.indices.step > 0
        return bool((self.indices[1:] >= self.indices[:-1]).all())

    def indices_of(self, part: int, inner: int) -> list[int]:
        if isinstance(self.indices, range):
            return super().indices_of(part, inner)
        return list(np.flatnonzero(self.indices == inner).tolist())

    def samples_of(self, part: int, inner: list[int]) -> list[int]:
        if isinstance(self.indices, range):
            return super().samples_of(part, inner)
        sources = np.searchsorted(sorted(inner), self.indices, "right")
        return list(np.unique(sources, return_index=True)[1].tolist())

    def facts(self, parts: Sequence[Reader]) -> Facts:
        return dataclasses.replace(parts[0].facts, part_boundaries=())

    def identity(self, parts: Sequence[Reader]) -> dict[str, Any]:
        return {**parts[0].identity, "selection": f"{len(self)} of {len(parts[0])}, {self._name}"}

    @functools.cached_property
    def _name(self) -> str:
        if isinstance(self.indices, range):
            return subsets.name_range(self.indices)
        return digest(self.indices.astype("<i8", copy=False))


class _Seeded(_Subset):
    """A subset that follows from a seed. `settings` are all else that decides it."""

    def __init__(self, size: int, settings: dict[str, Any]) -> None:
        self._size = size
        self._settings = settings

    def __len__(self) -> int:
        return self._size

    def facts(self, parts: Sequence[Reader]) -> Facts:
        inner = parts[0].facts.part_boundaries[:MAX_BOUNDARIES]
        boundaries = self.samples_of(0, [0, *inner]) if inner else []
        return dataclasses.replace(parts[0].facts, part_boundaries=sorted({*boundaries} - {0}))

    def identity(self, parts: Sequence[Reader]) -> dict[str, Any]:
        whole = {**parts[0].identity, "size": len(parts[0])}
        return {"dataset": {"of": whole, "subsets": subsets.VERSION, **self._settings}}


class _SplitPart(_Seeded):
    def __init__(self, size: int, cuts: Sequence[Cut], seed: int) -> None:
        super().__init__(size, {"seed": seed, "part": digest_of_json(cuts)})
        self._cuts = cuts

    def inner(self, indices: Ints) -> Ints:
        for cut in reversed(self._cuts if len(indices) else ()):
            indices = cut.items(indices)
        return indices

    def label(self, part: int) -> str:
        return "before the split"


class _Shuffle(_Seeded):
    def __init__(self, size: int, seed: int) -> None:
        super().__init__(size, {"shuffled": seed})
        self._key = epoch_keys(seed, Purpose.SHUFFLE, 0)

    @property
    def keeps_order(self) -> bool:
        return False

    def inner(self, indices: Ints) -> Ints:
        return permute(indices, len(self), self._key)

    def indices_of(self, part: int, inner: int) -> list[int]:
        return list(permute(np.array([inner]), len(self), self._key, inverse=True).tolist())

    def samples_of(self, part: int, inner: list[int]) -> list[int]:
        return IndexMap.samples_of(self, part, inner)

    def label(self, part: int) -> str:
        return "before shuffling"


def select(reader: Reader, indices: Any) -> Reader:
    """Returns a reader of the examples at a user's indices."""
    checked = _checked_indices(indices, len(reader))
    if isinstance(reader, IndexMapReader) and isinstance(reader.index_map, _Selection):
        return IndexMapReader(reader.parts, reader.index_map.then(checked))
    return IndexMapReader([reader], _Selection(checked))


def _checked_indices(indices: Any, size: int) -> Ints | range:
    if isinstance(indices, range) and indices[1:]:
        _refuse_outside([x for x in (indices[0], indices[-1]) if not 0 <= x < size], size)
        return indices
    array = np.array(list(indices) if isinstance(indices, Iterator) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"select needs a flat sequence of integers, not {array.dtype} values of shape "
            f"{array.shape}. For a boolean mask, pass np.flatnonzero(mask)."
        )
    _refuse_outside(array[(array < 0) | (array >= size)], size)
    return array.astype(np.int64, copy=False)


def _refuse_outside(outside: Any, size: int) -> None:
    if len(outside):
        raise OutOfRangeError(
            f"select got the index {outside[0]}, but the source has {size} examples, numbered "
            "from 0."
        )


def split(reader: Reader, shares: Any, seed: Any) -> dict[str, Reader]:
    """Returns a reader of each part, by the user's shares."""
    if not isinstance(shares, Mapping) or not all(isinstance(name, str) for name in shares):
        raise ArgumentTypeError(
            f"shares must be a dict such as {{'train': 99, 'val': 1}}, not {shares!r:.80}."
        )
    exact = {
        name: arguments.fraction(f"The share of {name!r}", share) for name, share in shares.items()
    }
    if not any(exact.values()):
        raise ArgumentError(f"shares is {shares!r:.80}, but at least one must be above 0.")
    seed = _checked_seed(seed)
    parts = subsets.split(len(reader), exact, seed)
    empty = [name for name, (size, _) in parts.items() if exact[name] and not size]
    if empty:
        logging.warning("The shares of %s give none of the %d examples.", empty, len(reader))
    return {name: IndexMapReader([reader], _SplitPart(*part, seed)) for name, part in parts.items()}


def shuffle(reader: Reader, seed: Any) -> Reader:
    return IndexMapReader([reader], _Shuffle(len(reader), _checked_seed(seed)))


def _checked_seed(seed: Any) -> int:
    checked = as_seed(seed)
    if checked is None:
        raise ArgumentTypeError("seed must be the same on every host, so not None. Pass seed=0.")
    return checked
