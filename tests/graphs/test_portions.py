"""A batch that is processed a few rows at a time is the batch that one call gives."""

from unittest import mock

import numpy as np
import tensorflow as tf
from helpers import assert_identical, examples, in_order
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import ArraySource, Padding
from dethost.graphs import portions

DTYPES = [tf.bool, tf.uint8, tf.int64, tf.bfloat16, tf.float16, tf.float64, tf.complex64]


@tf.autograph.experimental.do_not_convert
def every_kind(x):
    leaves = {dtype.name: tf.cast(x, dtype) for dtype in DTYPES}
    return {**leaves, "same": x, "none": x[:0], "text": tf.as_string(x), "uneven": x[: x[0] % 4]}


@settings(max_examples=examples(4))
@given(count=st.integers(9, 40), rows=st.integers(1, 4), seed=st.integers(0, 99))
def test_portions_change_no_batch(count, rows, seed):
    values = np.random.default_rng(seed).integers(200, size=(count, 3))
    padding = Padding(shapes={"uneven": [3]})
    loader = in_order(ArraySource(values), count, preprocess_fn=every_kind, padding=padding)
    whole = loader.batch(0)
    spy = mock.Mock(wraps=portions._room_for)
    with mock.patch.multiple(portions, _PORTION_BYTES=0, _FEWEST_ROWS=rows, _room_for=spy):
        portioned = loader.batch(0)
    assert spy.called
    assert_identical([portioned], [whole])
    assert all(leaf.flags.writeable for leaf in portioned.values())
