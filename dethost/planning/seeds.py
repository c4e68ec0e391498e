"""Seeds, in every form that users hold them."""

import enum
import hashlib
from typing import Any, TypeAlias

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning.permutation import derive
from dethost.util import arguments
from dethost.util.vectors import Ints, UInt64s

Seed: TypeAlias = Any


def seed_words(name: str, seed: Seed) -> tuple[int, int]:
    """Returns the two 32-bit words of an integer seed or of one JAX key.

    >>> seed_words("seed", 7), seed_words("seed", np.array([0, 7], np.uint32))
    ((0, 7), (0, 7))
    """
    if str(getattr(seed, "dtype", "")).startswith("key<"):
        from dethost.util.lazy import jax

        seed = jax.device_get(jax.random.key_data(seed))
    if np.ndim(seed) == 0:
        # JAX folds larger integers together, so two different ones could be one seed there.
        return 0, arguments.integer(name, seed, most=2**32 - 1)
    words = np.asarray(seed)
    if words.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must be an integer or a JAX key, not {seed!r:.80}.")
    if words.shape not in ((2,), (4,)):
        raise ArgumentError(
            f"{name} must be one key of 2 or 4 words, but its data has shape {words.shape}. "
            "From a batch of keys, pick one."
        )
    signed_or_not = [
        arguments.integer(f"a word of {name}", word, least=-(2**31), most=2**32 - 1)
        for word in words
    ]
    high, low, *rest = (word % 2**32 for word in signed_or_not)
    # An rbg key made from an integer holds the threefry key's words twice.
    if rest and rest != [high, low]:
        return high ^ rest[1], low ^ rest[0]
    return high, low


def as_seed(seed: Seed) -> int | None:
    """Returns the Loader's 64-bit seed. For an integer seed, that is the integer."""
    if seed is None:
        return None
    high, low = seed_words("seed", seed)
    return high << 32 | low


class Purpose(enum.IntEnum):
    """The independent uses of one seed. The numbers are part of the order's format."""

    ORDER = 0
    EXAMPLES = 1
    BLOCKS = 2
    SOURCES = 3
    STEPS = 4
    SPLIT = 16
    SHUFFLE = 17


def epoch_keys(seed: Any, purpose: Purpose, epochs: Any) -> UInt64s:
    """Returns each epoch's key for one purpose. Seeds and epochs may be numbers or arrays."""
    return derive(derive(derive(0, seed), purpose), epochs)


def example_keys(seed: Any, epochs: Ints, indices: Ints) -> UInt64s:
    """Returns each example's key, which depends on nothing but these three."""
    return derive(epoch_keys(seed, Purpose.EXAMPLES, epochs), indices)


def copy_keys(keys: UInt64s, copies: Ints) -> UInt64s:
    """Returns the keys of rows that repeat an example. Copy 0 has the example's key itself."""
    return np.where(copies > 0, derive(keys, copies), keys)


def source_seed(seed: int, name: str) -> UInt64s:
    """Returns the seed of a named source, which does not depend on any other source."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return epoch_keys(seed, Purpose.SOURCES, int.from_bytes(digest[:8], "little"))
