"""dethost beside clu, which runs as a black box."""

import inspect
import typing

import jax
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from clu import deterministic_data as clu
from helpers import as_numpy, assert_identical, examples, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost.testing import write_dataset

CLU_POLICIES = list(clu.RemainderOptions)


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    """Datasets with more shards than TFDS reads at once, with one shard, and in stored order."""
    random = np.random.default_rng(0)
    examples = [
        {"id": i, "image": random.integers(0, 256, (5, 7, 1), np.uint8), "text": f"n{i}"}
        for i in range(400)
    ]
    features = {
        "id": np.int64,
        "image": tfds.features.Image(shape=(5, 7, 1)),
        "text": tfds.features.Text(),
    }
    splits = {"train": examples, "test": examples[:41]}
    uneven = {"train": [16, 32, 3, 0, 17, 40] * 3 + [60, 16], "test": [20, 21]}
    layouts = [{"shards": uneven}, {"shards": 1}, {"shards": 3, "ordered": True}]
    return [
        write_dataset(tmp_path_factory.mktemp("clu"), splits, features=features, **layout)
        for layout in layouts
    ]


def augment(example):
    first, second = tf.unstack(tf.random.experimental.stateless_split(example["rng"], 2))
    image = tf.cast(example["image"], tf.float32) / 255.0
    image = tf.image.stateless_random_flip_left_right(image, first)
    noise = tf.random.stateless_normal([5, 7, 1], second)
    if example["id"] % 2 == 0:
        noise = noise * 0.1 * 3.0
    image = (tf.exp(image) - 0.45) / 0.22 + noise
    return {**example, "image": image, "sum": tf.reduce_mean(image), "key": example["rng"]}


def shift(example):
    pixels = tf.cast(tf.reshape(example["image"], [-1]), tf.int32)
    return {"inputs": pixels[:-1], "targets": pixels[1:] + 1}


def assert_same(builder, ours, theirs, *, iterations=1, **options):
    mine = dethost.create_dataset(builder, split=ours, **options)
    other = clu.create_dataset(builder, split=theirs, **options)
    assert mine.element_spec == other.element_spec
    for _ in range(iterations):
        assert_identical(as_numpy(mine.take(150)), as_numpy(other.take(150)))


@settings(max_examples=examples(12))
@given(data=st.data())
def test_batches_are_those_of_clu(builders, data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    builder = draw(builders[0], *builders)
    host_count = data.draw(st.integers(1, 4))
    host = {"host_id": data.draw(st.integers(0, host_count - 1)), "host_count": host_count}
    spec = draw("train", "train[7:-9]+test", "test", "train[30%:]")
    plan = {"dataset_info": builder.info, "remainder_options": draw(*CLU_POLICIES), **host}
    seed = data.draw(st.integers(0, 2**31 - 1))
    assert_same(
        builder,
        dethost.get_read_instruction_for_host(spec, **plan),
        clu.get_read_instruction_for_host(spec, **plan),
        iterations=draw(1, 2),
        rng=draw(jax.random.PRNGKey(seed), tf.constant([seed, 1]), tf.constant([1, seed], "int64")),
        batch_dims=draw([8], [2, 3], [2, 1, 4], []),
        shuffle=not builder.info.disable_shuffling and draw(True, False),
        shuffle_buffer_size=draw(10_000, 1, 30),
        num_epochs=draw(3, 1, None),
        cache=draw(False, True),
        filter_fn=draw(None, lambda example: example["id"] % 3 > 0),
        preprocess_fn=draw(augment, None, shift),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch_dims": [2, 4], "pad_up_to_batches": "auto", "num_epochs": 2},
        {"batch_dims": [8], "pad_up_to_batches": 9},
        {"batch_dims": [], "pad_up_to_batches": 44},
        {"batch_dims": [8], "pad_up_to_batches": 0, "num_epochs": None},
        {"batch_dims": [2, 4], "drop_remainder": False},
        {"batch_dims": [6], "drop_remainder": False},
        {"batch_dims": [4], "num_epochs": 0, "shuffle": False},
        {
            "batch_dims": [4],
            "preprocess_fn": None,
            "decoders": {"image": tfds.decode.SkipDecoding()},
        },
    ],
)
def test_filler_and_last_batches_are_those_of_clu(builders, options):
    defaults = {"rng": jax.random.PRNGKey(3), "num_epochs": 1, "preprocess_fn": augment}
    assert_same(builders[0], "test", "test", **{**defaults, **options})


def test_a_custom_builder_gives_the_batches_of_clu(builders):
    class Wrapper:
        def as_dataset(self, **options):
            return builders[0].as_dataset(**options)

    options = {"rng": jax.random.PRNGKey(3), "num_epochs": 2, "preprocess_fn": augment}
    assert_same(Wrapper(), "train", "train", batch_dims=[16], **options)


def test_pad_dataset_is_that_of_clu():
    dataset = tf.data.Dataset.range(11).map(lambda i: {"i": i, "x": tf.fill([2], 0.5), "s": "a"})
    for options in ({}, {"pad_up_to_batches": 4}):
        ours = dethost.pad_dataset(dataset, batch_dims=[2, 2], **options)
        theirs = clu.pad_dataset(dataset, batch_dims=[2, 2], **options)
        assert (ours.element_spec, len(ours)) == (theirs.element_spec, len(theirs))
        assert_identical(as_numpy(ours), as_numpy(theirs))


def test_distributed_batches_are_those_of_clu(builders):
    options = {
        "split": lambda pipeline, count: f"test[{pipeline}:{-count}]",
        "global_batch_size": 4,
        "strategy": tf.distribute.OneDeviceStrategy("CPU"),
        "rng": tf.constant([5, 6]),
        "num_epochs": 2,
        "preprocess_fn": augment,
    }
    ours = dethost.create_distributed_dataset(builders[0], **options)
    assert_identical(
        as_numpy(ours), as_numpy(clu.create_distributed_dataset(builders[0], **options))
    )


def test_the_names_that_projects_annotate_and_subclass_with(builders):
    class Builder(dethost.DatasetBuilder):
        def as_dataset(self, split: dethost.StrOrReadInstruction, **options):
            return builders[0].as_dataset(split=split, **options)

    options = {"rng": jax.random.PRNGKey(3), "prefetch_size": dethost.AUTOTUNE}
    assert_same(Builder(), "test", "test", num_epochs=1, **options)
    assert dethost.AUTOTUNE == clu.AUTOTUNE
    for name in ("Tensor", "Features", "StrOrReadInstruction"):
        assert typing.get_args(getattr(dethost, name)) == typing.get_args(getattr(clu, name))
    ours, theirs = (inspect.signature(m.DatasetBuilder.as_dataset) for m in (dethost, clu))
    assert list(ours.parameters) == list(theirs.parameters)


def test_policies_by_the_numbers_of_clu():
    for policy in CLU_POLICIES:
        assert dethost.RemainderOptions(policy.value).name == policy.name
    for value in (3, -1, "1", None):
        with pytest.raises(ValueError, match="not a valid RemainderOptions"):
            dethost.RemainderOptions(value)


def test_only_the_use_of_those_names_imports_tensorflow():
    run_python("""
        import sys
        from dethost import *
        assert RemainderOptions(1).value == "balance"
        assert not {"tensorflow", "jax"} & set(sys.modules)
    """)
