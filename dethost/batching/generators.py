"""A NumPy generator for each example's key."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from dethost.util.vectors import UInt64s

# The constants of NumPy's `SeedSequence`, whose output NumPy promises to keep.
_POOL_SIZE, _STATE_SIZE = 4, 8
_INTO_POOL = 0x43B0D7E5, 0x931E8875
_OUT_OF_POOL = 0x8B51F9DD, 0x58F38DED
_MIX_LEFT, _MIX_RIGHT, _HALF = np.array([0xCA01F9DD, 0x4973F715, 16], np.uint32)


def _multipliers(first: int, factor: int, count: int) -> np.ndarray:
    return np.array([[first * factor**n % 2**32] for n in range(count + 1)], np.uint32)


_IN = _multipliers(*_INTO_POOL, _POOL_SIZE**2)
_OUT = _multipliers(*_OUT_OF_POOL, _STATE_SIZE)


def _hashed(words: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    hashed: np.ndarray = (words ^ multipliers[:-1]) * multipliers[1:]
    hashed ^= hashed >> _HALF
    return hashed


def _states(keys: UInt64s) -> UInt64s:
    """Returns `SeedSequence(key).generate_state(4, np.uint64)` for all keys at once."""
    pool = np.zeros((_POOL_SIZE, len(keys)), np.uint32)
    pool[:2] = keys.astype("<u8").view("<u4").reshape(-1, 2).T
    pool = _hashed(pool, _IN[: _POOL_SIZE + 1])
    for source in range(_POOL_SIZE):
        others = [target for target in range(_POOL_SIZE) if target != source]
        used = _POOL_SIZE + source * len(others)
        hashed = _hashed(pool[source], _IN[used : used + len(others) + 1])
        mixed = _MIX_LEFT * pool[others] - _MIX_RIGHT * hashed
        pool[others] = mixed ^ (mixed >> _HALF)
    words = _hashed(np.concatenate([pool, pool]), _OUT)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64)


class KeySeed(ISpawnableSeedSequence):
    """Acts as `SeedSequence(key)`, which takes longer to make than all else about an example."""

    def __init__(self, key: int, state: UInt64s) -> None:
        self._key, self._state = key, state
        self._sequence: SeedSequence | None = None

    def generator(self) -> Generator:
        # Not `default_rng`, whose bit generator NumPy is free to change.
        return Generator(PCG64(self))

    def _real(self) -> SeedSequence:
        self._sequence = self._sequence or SeedSequence(self._key)
        return self._sequence

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == len(self._state) and dtype is np.uint64:
            return self._state
        return self._real().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._real().spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)


def seeds_of(keys: UInt64s) -> Iterator[KeySeed]:
    """Yields each key's seed.

    >>> (seed,) = seeds_of(np.array([7], np.uint64))
    >>> seed.generator().random() == Generator(PCG64(7)).random()
    True
    """
    return map(KeySeed, keys.tolist(), _states(keys))
