"""A batch that is processed a few rows at a time is the batch that one call gives."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import assert_identical, examples, in_order
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import ArraySource, Padding, TfdsSource, numpy_fn
from dethost.graphs import portions
from dethost.graphs.processors import GraphProcessor
from dethost.testing import write_dataset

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
    spy = mock.Mock(wraps=portions._new_buffer)
    with mock.patch.multiple(portions, _PORTION_BYTES=0, _MIN_ROWS=rows, _new_buffer=spy):
        portioned = loader.batch(0)
    assert spy.called
    assert_identical([portioned], [whole])
    assert all(leaf.flags.writeable for leaf in portioned.values())


@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [((2,), np.int32, 600), ((1024,), np.int32, 512), ((None,), np.int32, 256), ((), np.str_, 256)],
)
def test_a_numpy_fn_gets_many_decoded_at_once_only_if_all_are_small(shape, dtype, limit, tmp_path):
    value = np.ones(shape[0] or 2, dtype) if shape else "text"
    features = {"id": np.int64, "x": tfds.features.Tensor(shape=shape, dtype=dtype)}
    rows = [{"id": n, "x": value} for n in range(600)]
    source = TfdsSource(write_dataset(tmp_path, {"train": rows}, features=features), "train")
    loader = in_order(source, 600, preprocess_fn=numpy_fn(lambda e: {"id": e["id"]}))
    with mock.patch.object(
        GraphProcessor, "run", autospec=True, side_effect=GraphProcessor.run
    ) as run:
        assert loader.batch(0)["id"].tolist() == list(range(600))
    assert 0.8 * limit < max(len(call.args[2]) for call in run.call_args_list) <= limit
