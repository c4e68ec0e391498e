"""Fingerprints of decoded examples. Lock files hold digests of them, so they must not change."""

from typing import Any

import numpy as np

from dethost.graphs.decoders import Maybe, map_maybes
from dethost.graphs.runtime import as_written
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.vectors import UInt64s


def fingerprint(example: Any) -> Any:
    """Returns 8 bytes that stand for all of a decoded example."""
    example, is_present = _without_maybes(example)
    parts = []
    for _, leaf in sorted(trees.flatten(example), key=lambda pair: pair[0]):
        if isinstance(leaf, tf.data.Dataset):
            chain = as_written(lambda before, one: _hash(tf.concat([before, fingerprint(one)], 0)))
            leaf = leaf.reduce(tf.zeros([8], tf.uint8), chain)
        for tensor in tf.nest.flatten(leaf, expand_composites=True):
            parts += [_hash(tensor), _hash(tf.shape(tensor, tf.int64))]
    whole = _hash(tf.concat(parts, 0))
    if not is_present:
        return whole
    partial = _hash(tf.concat([whole, _hash(tf.stack(is_present))], 0))
    return tf.where(tf.reduce_all(is_present), whole, partial)


def _without_maybes(example: Any) -> tuple[Any, list[Any]]:
    """Returns the example with its stand-ins, and whether each optional feature is present."""
    is_present = []

    def unwrap(maybe: Maybe) -> Any:
        is_present.append(maybe.is_present)
        return maybe.value

    return map_maybes(unwrap, example), is_present


def _hash(tensor: Any) -> Any:
    flat = tf.reshape(tensor, [-1])
    if flat.dtype == tf.string and not flat.shape[0]:
        # Of no strings at all, `tf.fingerprint` returns whatever its memory held.
        flat = tf.pad(flat, [[0, tf.maximum(1 - tf.size(flat), 0)]], constant_values="")
    return tf.reshape(tf.fingerprint(flat[tf.newaxis]), [8])


def _summary(example: Any) -> dict[str, Any]:
    is_present = _without_maybes(example)[1]
    return {"fingerprint": fingerprint(example), "is_whole": tf.reduce_all([True, *is_present])}


def preprocess_fn(seed: int | None) -> Any:
    # With a seed, only a required parameter keeps the key out of the example.
    return as_written(_summary if seed is None else lambda example, rng: _summary(example))


def real_rows(batch: Any) -> UInt64s:
    words: UInt64s = np.ascontiguousarray(batch["fingerprint"]).view("<u8")[:, 0]
    return words[batch["mask"]] if "mask" in batch else words
