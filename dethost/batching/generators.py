"""A NumPy generator for each example's key.

Making a `SeedSequence` takes longer than all else about a small example. So this module repeats its
arithmetic for many keys at once, and gives the same generators.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from dethost.util.vectors import UInt64s

# The constants of NumPy's `SeedSequence`, whose output NumPy promises to keep.
_POOL_SIZE = 4
_STATE_SIZE = 8
_INIT_A = 0x43B0D7E5
_MULT_A = 0x931E8875
_INIT_B = 0x8B51F9DD
_MULT_B = 0x58F38DED
_MIX_MULT_L = np.uint32(0xCA01F9DD)
_MIX_MULT_R = np.uint32(0x4973F715)
_XSHIFT = np.uint32(16)


def _hash_constants(first: int, factor: int, count: int) -> np.ndarray:
    """Returns, as a column, the values that NumPy's `hash_const` takes over `count` hashes."""
    return np.array([[first * factor**n % 2**32] for n in range(count + 1)], np.uint32)


_POOL_CONSTANTS = _hash_constants(_INIT_A, _MULT_A, _POOL_SIZE**2)
_STATE_CONSTANTS = _hash_constants(_INIT_B, _MULT_B, _STATE_SIZE)


def _hash(words: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """Row `n` of the result is hashed with the constants `n` and `n + 1`."""
    hashed: np.ndarray = (words ^ constants[:-1]) * constants[1:]
    hashed ^= hashed >> _XSHIFT
    return hashed


def _generate_states(keys: UInt64s) -> UInt64s:
    """Returns `SeedSequence(key).generate_state(4, np.uint64)` for all keys at once."""
    pool = np.zeros((_POOL_SIZE, len(keys)), np.uint32)
    pool[:2] = keys.astype("<u8").view("<u4").reshape(-1, 2).T
    pool = _hash(pool, _POOL_CONSTANTS[: _POOL_SIZE + 1])
    for source in range(_POOL_SIZE):
        others = [target for target in range(_POOL_SIZE) if target != source]
        used = _POOL_SIZE + source * len(others)
        hashed = _hash(pool[source], _POOL_CONSTANTS[used : used + len(others) + 1])
        mixed = _MIX_MULT_L * pool[others] - _MIX_MULT_R * hashed
        pool[others] = mixed ^ (mixed >> _XSHIFT)
    words = _hash(np.concatenate([pool, pool]), _STATE_CONSTANTS)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64)


class KeySeed(ISpawnableSeedSequence):
    """Acts as `SeedSequence(key)`. It makes the real one only if more than `state` is needed."""

    def __init__(self, key: int, state: UInt64s) -> None:
        self._key = key
        self._state = state
        self._sequence: SeedSequence | None = None

    def generator(self) -> Generator:
        """Returns a new generator, at the start of this key's stream."""
        # Not `default_rng`, whose bit generator NumPy is free to change.
        return Generator(PCG64(self))

    def _real(self) -> SeedSequence:
        if self._sequence is None:
            self._sequence = SeedSequence(self._key)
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
    return map(KeySeed, keys.tolist(), _generate_states(keys))
