"""`create_dataset` and `pad_dataset` on examples of every structure."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from helpers import as_numpy, one_epoch, share

import dethost
from dethost import Padding

Point = collections.namedtuple("Point", "x y")


def tokens(example):
    return {"tokens": tf.range(1, example["id"] + 2), "id": example["id"]}


@pytest.fixture(params=["records", "examples"])
def read(request, small):
    """Reads the three validation examples, a batch at a time or one by one."""
    # A leaf of unknown shape keeps the examples from being stacked before preprocessing.
    loose = small.as_dataset("validation").map(lambda e: {**e, "x": e["x"][: e["id"]]})
    builder = small if request.param == "records" else loose

    def read(host=None, **options):
        split = share(small, "validation", *host, "pad") if host else "validation"
        return as_numpy(one_epoch(builder, split, **{"preprocess_fn": tokens, **options}))

    return read


def test_features_are_padded_to_fixed_shapes_with_their_values(read):
    padding = Padding(shapes={"tokens": 4}, values={"tokens": -1})
    (batch,) = read((0, 1), batch_dims=[2, 2], padding=padding)
    assert batch["tokens"].tolist() == [
        [[1, -1, -1, -1], [1, 2, -1, -1]],
        [[1, 2, 3, -1], [-1, -1, -1, -1]],
    ]
    assert batch["id"].tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize("padding", [Padding(shapes={"tokens": [None]}), Padding()])
def test_none_pads_to_the_longest_of_the_batch(read, padding):
    first, second = read(batch_dims=[2], padding=padding, drop_remainder=False)
    assert (first["tokens"].tolist(), second["tokens"].tolist()) == ([[1, 0], [1, 2]], [[1, 2, 3]])
    assert "mask" not in first


def test_filler_does_not_lengthen_a_batch_and_alone_takes_the_first_shape(read):
    def shrinking(example):
        return {"tokens": tf.ones([3 - example["id"]], tf.int32)}

    first, second = read((1, 2), batch_dims=[2], preprocess_fn=shrinking, pad_up_to_batches=2)
    assert first["tokens"].tolist() == [[1], [0]]
    assert second["tokens"].tolist() == [[0, 0, 0]] * 2


def test_nothing_is_cut_off(read):
    with pytest.raises(tf.errors.OpError, match=r"`tokens` does not fit Padding.shapes=\[2\].*3"):
        read(batch_dims=[3], padding=Padding(shapes={"tokens": [2]}))


def test_variable_lengths_are_not_padded_unasked(read):
    with pytest.raises(tf.errors.OpError, match="Cannot (add tensor to the )?batch"):
        read(batch_dims=[3])


def test_several_variable_axes(read):
    def square(example):
        return tf.ones([example["id"] + 1, 3 - example["id"]], tf.uint8), None

    batches = read(batch_dims=[1], preprocess_fn=square)
    assert [(x.shape, none) for x, none in batches] == [((1, n + 1, 3 - n), None) for n in range(3)]
    ((x, none, mask),) = read((0, 1), batch_dims=[4], preprocess_fn=square)
    assert (x.shape, x.sum((1, 2)).tolist(), none) == ((4, 3, 3), [3, 4, 3, 0], None)
    assert x[1].tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert mask.tolist() == [True, True, True, False]


def test_a_python_tokenizer(read):
    def tokenize(example):
        return {"t": tf.py_function(lambda i: [[7] * (int(i) + 1)], [example["id"]], [tf.int32])[0]}

    fixed = Padding(shapes={"t": [3]})
    (batch,) = read((0, 1), batch_dims=[4], preprocess_fn=tokenize, padding=fixed)
    assert batch["t"].tolist() == [[7, 0, 0], [7, 7, 0], [7, 7, 7], [0, 0, 0]]
    assert read((1, 2), batch_dims=[2], preprocess_fn=tokenize)[0]["t"].tolist() == [
        [7] * 3,
        [0] * 3,
    ]
    assert read((3, 4), batch_dims=[2], preprocess_fn=tokenize)[0]["t"].tolist() == [[0], [0]]


def test_a_lookup_table(read):
    def look_up(example):
        pairs = tf.lookup.KeyValueTensorInitializer(np.int64([0, 2]), np.int64([5, 6]))
        return tf.lookup.StaticHashTable(pairs, -1).lookup(example["id"])

    assert read(batch_dims=[3], preprocess_fn=look_up)[0].tolist() == [5, -1, 6]


def test_ragged_features(read):
    def ragged(example):
        return {"r": tf.ragged.range(tf.range(1, example["id"] + 2))}

    rows = [[[0]], [[0], [0, 1]], [[0], [0, 1], [0, 1, 2]]]
    assert read(batch_dims=[3], preprocess_fn=ragged)[0]["r"] == repr(rows)
    first, second = read((0, 1), batch_dims=[2, 2], preprocess_fn=ragged, pad_up_to_batches=2)
    assert (first["r"], second["r"]) == (repr([rows[:2], [rows[2], []]]), repr([[[], []]] * 2))
    padding = Padding(shapes={"r": [3, 3]}, values=9)
    (dense,) = read(batch_dims=[3], preprocess_fn=ragged, padding=padding)
    assert dense["r"][1].tolist() == [[0, 9, 9], [0, 1, 9], [9, 9, 9]]


def test_repeat_copies_the_first_example_of_the_whole_source(read):
    padding = Padding(shapes={"tokens": [3]}, filler="repeat")
    options = {"batch_dims": [2], "padding": padding, "filter_fn": lambda e: e["id"] > 0}
    (partial,) = read((2, 4), **options)
    (empty,) = read((3, 4), **options)
    assert partial["tokens"].tolist() == [[1, 2, 3], [1, 2, 0]]
    assert (empty["id"].tolist(), empty["mask"].tolist()) == ([1, 1], [False, False])


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (lambda i: (i, {"s": "a"}), (0, {"s": b""}, False)),
        (lambda i: (i, i, i), {"example": (0, 0, 0), "mask": False}),
        (lambda i: Point(i, 1.0), {"example": Point(0, 0.0), "mask": False}),
        (lambda i: {"a": {"b": (i, None)}}, {"a": {"b": (0, None)}, "mask": False}),
        (lambda i: i, {"example": 0, "mask": False}),
    ],
)
def test_the_mask_finds_its_place(example, expected):
    padded = dethost.pad_dataset(tf.data.Dataset.range(1, 4).map(example), batch_dims=[2, 2])
    assert len(padded) == 4
    assert as_numpy(padded)[-1] == expected


def test_rows_of_a_ragged_tensor_stay_ragged():
    dataset = tf.data.Dataset.from_tensor_slices({"r": tf.ragged.constant([[1], [2, 3], []])})
    expected = repr([[1], [2, 3], [], []])
    assert as_numpy(dethost.pad_dataset(dataset, batch_dims=[4]).batch(4))[0]["r"] == expected
    padded = one_epoch(dataset, "a", batch_dims=[4], pad_up_to_batches="auto")
    assert as_numpy(padded)[0]["r"] == expected


def test_a_feature_named_mask_needs_another_key():
    dataset = tf.data.Dataset.range(1, 2).map(lambda i: {"mask": i})
    with pytest.raises(dethost.Error, match="feature 'mask'.*another Padding.mask_key"):
        dethost.pad_dataset(dataset, batch_dims=[2])
    renamed = dethost.pad_dataset(dataset, batch_dims=[2], padding=Padding(mask_key="is_real"))
    assert as_numpy(renamed) == [{"mask": 1, "is_real": True}, {"mask": 0, "is_real": False}]
    bare = dethost.pad_dataset(dataset, batch_dims=[2], padding=Padding(mask_key=None))
    assert as_numpy(bare) == [{"mask": 1}, {"mask": 0}]


def test_pad_dataset_needs_a_bound_and_keeps_to_it():
    dataset = tf.data.Dataset.range(9).filter(lambda i: i < 5)
    with pytest.raises(ValueError, match=r"^Cannot determine dataset cardinality\."):
        dethost.pad_dataset(dataset, batch_dims=[2])
    padded = dethost.pad_dataset(dataset, batch_dims=[2], cardinality=9)
    assert [example["mask"] for example in as_numpy(padded)] == [True] * 5 + [False] * 5
    with pytest.raises(tf.errors.OpError, match="more examples"):
        as_numpy(dethost.pad_dataset(dataset, batch_dims=[2], cardinality=4))
    with pytest.raises(dethost.Error, match="fits is pad_up_to_batches=5"):
        dethost.pad_dataset(tf.data.Dataset.range(9), batch_dims=[2], pad_up_to_batches=4)


@pytest.mark.parametrize(
    ("padding", "message"),
    [
        (Padding(shapes={"y": [3]}), r"has the features \['"),
        (Padding(shapes={"x": [3, 3]}), "one length for each"),
        (Padding(shapes={"x": [2]}), "does not fit"),
        (Padding(values={"id": 0.5}), "cannot hold"),
        (Padding(values={"id": "a"}), "cannot hold"),
    ],
)
def test_padding_that_does_not_suit_the_examples_is_refused(small, padding, message):
    with pytest.raises(dethost.Error, match=message):
        one_epoch(small, "test", batch_dims=[2], padding=padding, pad_up_to_batches="auto")
