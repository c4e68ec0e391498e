"""`ignore_errors` after `create_dataset` and `pad_dataset`: valid examples come, and it ends."""

import io
import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from clu import deterministic_data as clu
from helpers import one_epoch, shard_paths, share
from PIL import Image

import dethost
from dethost.testing import write_dataset

SOUND = [0, 1, 2, 4, 5, 6, 7]


def past_errors(dataset):
    """Returns what `ignore_errors` would give, and the errors. It fails where that would hang."""
    iterator = iter(dataset)
    batches = []
    errors = []
    while len(errors) < 20:
        try:
            batches.append(next(iterator))
        except tf.errors.OpError as error:
            errors.append(error.message)
        except StopIteration:
            return batches, errors
    raise AssertionError(f"The errors do not end: {errors[-1]}")


def ids_of(batches):
    rows = [(np.ravel(b["id"]), np.ravel(b.get("mask", b["id"] >= 0))) for b in batches]
    return [number for ids, mask in rows for number in ids[mask].tolist()]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Eight images, of which number 3 is cut short."""
    file = io.BytesIO()
    Image.new("L", (4, 4)).save(file, "png")
    examples = [
        {"id": n, "image": io.BytesIO(file.getvalue()[: 40 if n == 3 else None])} for n in range(8)
    ]
    features = {"id": np.int64, "image": tfds.features.Image(shape=(4, 4, 1))}
    folder = tmp_path_factory.mktemp("images")
    return write_dataset(folder, {"train": examples}, features=features, shards=1)


def failing(*bad):
    def check(number):
        tf.debugging.Assert(tf.reduce_all(number != tf.constant(bad, tf.int64)), ["bad"])
        return {"id": number}

    return tf.data.Dataset.range(8).map(check)


def test_an_undecodable_image_is_left_out_as_in_clu(images):
    options = {"split": "train", "shuffle": False, "num_epochs": 1}
    ours = dethost.create_dataset(images, **options)
    assert len(ours) == 8 and ids_of(past_errors(ours)[0]) == SOUND
    theirs = clu.create_dataset(images, **options)
    assert ids_of(ours.ignore_errors()) == ids_of(theirs.ignore_errors()) == SOUND


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_epochs": 3, "prefetch_size": 0}, SOUND * 3),
        ({"num_epochs": 2, "cache": True}, SOUND * 2),
        ({"num_epochs": 2, "shuffle": True, "rng": 0}, SOUND * 2),
        ({"batch_dims": [2]}, [0, 1, 4, 5, 6, 7]),
        ({"batch_dims": [2, 2], "drop_remainder": False}, [4, 5, 6, 7]),
        ({"padding": dethost.Padding()}, SOUND),
        ({"pad_up_to_batches": 9}, SOUND),
        ({"pad_up_to_batches": "auto", "batch_dims": [3]}, [0, 1, 2, 6, 7]),
        ({"filter_fn": lambda example: tf.reduce_max(example["image"]) == 0}, SOUND),
    ],
)
def test_a_bad_example_costs_at_most_its_batch(images, options, expected):
    dataset = one_epoch(images, "train", **options)
    assert sorted(ids_of(past_errors(dataset)[0])) == sorted(expected)
    assert sorted(ids_of(dataset.ignore_errors())) == sorted(expected)


def test_padded_hosts_stay_in_step(images):
    datasets = [one_epoch(images, share(images, "train", h, 2, "pad")) for h in range(2)]
    assert [len(past_errors(dataset)[0]) for dataset in datasets] == [4, 4]


@pytest.mark.parametrize("epochs", [3, None])
@pytest.mark.parametrize("options", [{}, {"preprocess_fn": dict}, {"batch_dims": [1]}])
def test_a_share_of_a_plain_dataset_goes_on_to_the_next_epoch(epochs, options):
    split = dethost.get_read_instruction_for_host("train", 8, host_id=0, host_count=1)
    dataset = one_epoch(failing(3), split, num_epochs=epochs, **options)
    assert ids_of(past_errors(dataset.take(21))[0]) == SOUND * 3


def test_a_share_of_a_plain_dataset_is_still_filled_up():
    split = dethost.get_read_instruction_for_host("train", 8, host_id=0, host_count=1)
    batches, _ = past_errors(one_epoch(failing(3), split, pad_up_to_batches=9))
    assert (len(batches), ids_of(batches)) == (9, SOUND)
    assert past_errors(one_epoch(failing(3), split, num_epochs=0)) == ([], [])


def test_an_endless_dataset_without_examples_fails_once(images):
    dataset = one_epoch(images, "train[:3]", num_epochs=None, filter_fn=lambda e: e["id"] < 0)
    batches, errors = past_errors(dataset)
    assert (batches, len(errors)) == ([], 1)


def test_pad_dataset_ends():
    batches, _ = past_errors(dethost.pad_dataset(failing(3), batch_dims=[4]))
    assert (len(batches), ids_of(batches)) == (8, SOUND)
    unknown = failing(0, 1, 2).filter(lambda _: True)
    batches, errors = past_errors(dethost.pad_dataset(unknown, batch_dims=[1], cardinality=5))
    assert (ids_of(batches), len(errors)) == ([3, 4, 5, 6, 7], 3)
    _, errors = past_errors(dethost.pad_dataset(unknown, batch_dims=[1], cardinality=4))
    assert "more examples" in errors[3]


@pytest.mark.parametrize(
    ("fault", "kept", "message"),
    [
        ("cut", [0, 1, 2, 4, 5, 6, 7], "truncated record"),
        ("short", list(range(8)), "expected to contain 6 elements but contained only 4"),
        ("long", [0, 1, 4, 5, 6, 7], "expected to contain 2 elements but contained at least 3"),
    ],
)
def test_the_other_shards_and_epochs_come_after_a_bad_shard(tmp_path, fault, kept, message):
    builder = write_dataset(tmp_path, {"train": 8}, shards=2)
    if fault == "cut":
        path = shard_paths(builder)[0]
        path.write_bytes(path.read_bytes()[:-5])
    else:
        path = pathlib.Path(builder.data_dir, "dataset_info.json")
        info = json.loads(path.read_text())
        info["splits"][0]["shardLengths"][0] = {"short": "6", "long": "2"}[fault]
        path.write_text(json.dumps(info))
    builder = tfds.builder_from_directory(builder.data_dir)
    batches, errors = past_errors(one_epoch(builder, "train", num_epochs=2))
    assert ids_of(batches) == kept * 2
    assert message in errors[0]


def test_a_damaged_array_record_shard_is_passed_over(tmp_path):
    builder = write_dataset(tmp_path, {"train": 8}, shards=2, file_format="array_record")
    path = shard_paths(builder)[0]
    content = bytearray(path.read_bytes())
    content[110] ^= 0x10
    path.write_bytes(content)
    batches, errors = past_errors(one_epoch(builder, "train"))
    assert ids_of(batches) == [4, 5, 6, 7]
    assert path.name in errors[0]
