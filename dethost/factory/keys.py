"""The seeds and example keys of `create_dataset`."""

from typing import Any

import numpy as np

from dethost.planning.seeds import Seed, seed_words
from dethost.util.lazy import jax, tf


class Keys:
    """What one `rng` decides: the order of files, the shuffle buffer and each example's key."""

    def __init__(self, rng: Seed, *, shuffle: bool) -> None:
        first, second, third = _split_in_three(rng)
        self.file_seed = int(third[0])
        self.buffer_seed = int(second[0])
        self._base = (first if shuffle else second).astype(np.int64)

    def at(self, start: Any, count: Any) -> Any:
        """Returns the `int32[count, 2]` keys of the positions from `start` on.

        A key is TensorFlow's stateless fold-in of the position. That is a word which depends
        on the base alone, followed by the position, so a batch of keys needs only one fold-in.
        """
        positions = start + tf.range(tf.cast(count, tf.int64))
        highs = positions // 2**32

        def far() -> Any:
            first, last = highs[0], highs[-1]
            return tf.where(highs == first, self._word(first), self._word(last))

        words = tf.cond(highs[-1] == 0, lambda: tf.fill([count], self._word(None)), far)
        return tf.stack([words, tf.cast(positions, tf.int32)], axis=1)

    def _word(self, high: Any) -> Any:
        fold_in = tf.random.experimental.stateless_fold_in
        base = tf.constant(self._base)
        if high is not None:
            # An int32 position wraps at 2**32, and the keys would repeat from there on.
            base = tf.where(high == 0, base, fold_in(base, high))
        return fold_in(base, tf.constant(0))[0]


def is_tensor(rng: Seed) -> bool:
    return isinstance(rng, tf.Tensor | tf.Variable) and rng.shape == [2]


def _jax_key(rng: Seed) -> Any:
    words: Any = np.array(seed_words("rng", rng), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _split_in_three(rng: Seed) -> np.ndarray:
    if is_tensor(rng) and rng.dtype.is_integer:
        return np.asarray(tf.random.experimental.stateless_split(rng, 3))
    with jax.transfer_guard("allow"):
        return np.asarray(jax.random.key_data(jax.random.split(_jax_key(rng), 3)))


def fold_in(rng: Seed, number: int) -> Any:
    """Returns TensorFlow's stateless fold-in of `number`, for a seed in any form."""
    if not is_tensor(rng):
        rng = tf.constant(seed_words("rng", rng), tf.int64)
    return tf.random.experimental.stateless_fold_in(rng, number)
