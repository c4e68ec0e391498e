"""`max_bad_records` treats a record that TFDS cannot decode like one with a failing checksum."""

import io

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import alone, assert_identical, in_order, on_hosts, real, shard_paths
from PIL import Image

from dethost import (
    ArraySource,
    Loader,
    LoaderOptions,
    Padding,
    SequenceSource,
    TfdsSource,
    numpy_fn,
)
from dethost.errors import DataError, ExampleError
from dethost.testing import write_dataset

F = tfds.features
JPEG = F.Image(shape=(16, 16, 3), encoding_format="jpeg")
SKIP = {"image": tfds.decode.SkipDecoding()}


def jpeg(seed, is_cut):
    pixels = np.random.default_rng(seed).integers(0, 255, JPEG.shape, np.uint8)
    whole = JPEG.encode_example(pixels)
    return whole[: len(whole) - 100] if is_cut else whole


def images(folder, cut):
    examples = [{"id": n, "image": jpeg(n, n in cut)} for n in range(8)]
    return write_dataset(folder, {"train": examples}, features={"id": np.int64, "image": JPEG})


def allowing(count):
    return {"options": LoaderOptions(max_bad_records=count)}


@numpy_fn
def with_pillow(example):
    return {**example, "image": np.asarray(Image.open(io.BytesIO(example["image"])))}


WAYS = {
    "no function": (None, None),
    "numpy_fn": (None, numpy_fn(lambda example: example)),
    "decoded by the function": (SKIP, lambda e: {**e, "image": JPEG.decode_example(e["image"])}),
    "decoded by a numpy_fn": (SKIP, with_pillow),
}


@pytest.mark.parametrize(("decoders", "function"), WAYS.values(), ids=WAYS)
def test_cut_images_become_logged_filler_on_any_host_count(
    tmp_path, warnings_logged, decoders, function
):
    def loader(cut, allowed):
        source = TfdsSource(images(tmp_path / str(len(cut)), cut), "train", decoders=decoders)
        settings = {"global_batch_size": 6, "seed": 0, "num_epochs": 2, **allowing(allowed)}
        return Loader(source, preprocess_fn=function, **settings)

    expected = on_hosts(loader([], 2), 1)
    for batch in expected:
        hit = np.isin(batch["id"], [0, 5])
        for leaf in batch.values():
            leaf[hit] = 0
    damaged = loader([0, 5], 2)
    for host_count in (1, 2, 6):
        assert_identical(on_hosts(damaged, host_count), expected)
    assert any("record 5 of" in text and "is filler" in text for text in warnings_logged())
    iterator = alone(strict := loader([0, 5], 1))
    with pytest.raises(DataError, match="more than max_bad_records=1"):
        list(iterator)
    assert iterator.step == max(strict.plan.locate(index)[0] for index in (0, 5))


def test_without_an_allowance_the_error_names_the_record(tmp_path):
    with pytest.raises(DataError, match=r"^At step 0, index 3 .*cannot be decoded"):
        in_order(TfdsSource(images(tmp_path, [3]), "train")).batch(0)


def test_repeated_filler_is_the_first_sound_example(tmp_path):
    source = TfdsSource(images(tmp_path, [0]), "train")
    batch = in_order(source, 2, padding=Padding(filler="repeat"), **allowing(1)).batch(0)
    assert (batch["id"].tolist(), batch["mask"].tolist()) == ([1, 1], [False, True])


@pytest.mark.parametrize("mark", [lambda function: function, numpy_fn], ids=["graph", "numpy_fn"])
def test_a_function_that_fails_on_a_decodable_record_stays_an_error(tmp_path, mark):
    fail = mark(lambda example: tf.range(6, dtype=tf.int64)[example["id"]])
    builder = images(tmp_path, [1, 6])
    # The cut image of index 6 is no part of what this source reads.
    source = TfdsSource(builder, "train", decoders=tfds.decode.PartialDecoding({"id"}))
    with pytest.raises(ExampleError, match=r"index 6 .*preprocess_fn"):
        in_order(source, preprocess_fn=fail, **allowing(8)).batch(0)


def test_a_cut_image_that_nothing_decodes_stays_beside_a_record_that_fails(tmp_path):
    builder = images(tmp_path, [2])
    path = str(shard_paths(builder)[0])
    records = list(tf.data.TFRecordDataset(path).as_numpy_iterator())
    with tf.io.TFRecordWriter(path) as writer:
        for record in [*records[:7], b"\xff\xff"]:
            writer.write(record)
    loader = in_order(TfdsSource(builder, "train", decoders=SKIP), **allowing(2))
    assert real(on_hosts(loader, 1)) == real(on_hosts(loader, 2)) == list(range(7))


def test_a_cut_image_in_an_episode(tmp_path, command):
    examples = [
        {"id": n, "steps": [{"image": jpeg(step, (n, step) == (1, 2))} for step in range(3)]}
        for n in range(3)
    ]
    features = {"id": np.int64, "steps": F.Dataset({"image": JPEG})}
    builder = write_dataset(tmp_path, {"train": examples}, features=features)
    ids = numpy_fn(lambda example: {"id": example["id"]})
    loader = in_order(TfdsSource(builder, "train"), preprocess_fn=ids, **allowing(1))
    assert real(alone(loader)) == [0, 2]
    status, out, _ = command("verify", builder.data_dir, "--read")
    assert status == 1 and "index 1 " in out and "cannot be decoded" in out


def test_a_record_counts_once_however_it_fails(tmp_path):
    attempts = iter(range(100))

    @numpy_fn
    def fail_anew(example):
        if example["id"] == 3:
            raise OSError(next(attempts))
        return {"id": example["id"]}

    source = TfdsSource(images(tmp_path, [3]), "train", decoders=SKIP)
    loader = in_order(source, preprocess_fn=fail_anew, **allowing(1))
    assert real([loader.batch(0), loader.batch(0)]) == [0, 1, 2, 4, 5, 6, 7] * 2


def refusing(*numbers):
    def function(number):  # A worker gets it without importing this module.
        if number in numbers:
            raise DataError("it is cut")
        return np.int64(number)

    return function


refuse_some = refusing(0, 5)


def in_graph(number):
    return tf.ensure_shape(tf.numpy_function(refuse_some, [number], tf.int64), [])


RAISING = {
    "preprocess_fn": (None, numpy_fn(refuse_some), 0),
    "map": (numpy_fn(refuse_some), None, 0),
    "map in a worker": (numpy_fn(refuse_some), None, 1),
    "map before TensorFlow": (numpy_fn(refuse_some), lambda number: number + 0, 0),
    "within TensorFlow": (None, in_graph, 0),
}


@pytest.mark.parametrize(("mapped", "function", "workers"), RAISING.values(), ids=RAISING)
def test_a_data_error_of_a_function_gives_filler(mapped, function, workers):
    source = SequenceSource(range(8)).map(mapped) if mapped else ArraySource(np.arange(8))

    def batches(allowed):
        options = LoaderOptions(max_bad_records=allowed, num_workers=workers)
        return list(alone(in_order(source, 4, preprocess_fn=function, options=options)))

    assert real(batches(2), "example") == [1, 2, 3, 4, 6, 7]
    with pytest.raises(DataError, match=r"index 5 .*it is cut.*max_bad_records=1"):
        batches(1)
