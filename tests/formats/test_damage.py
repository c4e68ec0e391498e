"""Damaged data stops a run with a clear error. It never gives a wrong, short or shifted batch."""

import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import (
    alone,
    as_numpy,
    assert_identical,
    in_order,
    on_hosts,
    one_epoch,
    read_records,
    real,
    shard_paths,
)

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, TfdsSource
from dethost.formats import shards as shards_module
from dethost.testing import write_dataset

FORMATS = ["tfrecord", "array_record", "parquet"]


def frame_starts(path):
    content, starts = path.read_bytes(), [0]
    while starts[-1] < len(content):
        starts.append(starts[-1] + 16 + int.from_bytes(content[starts[-1] :][:8], "little"))
    return starts


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


def relist(builder, lengths):
    path = pathlib.Path(builder.data_dir, "dataset_info.json")
    info = json.loads(path.read_text())
    info["splits"][0]["shardLengths"] = lengths
    path.write_text(json.dumps(info))


@pytest.fixture
def assert_caught(command):
    """Checks that the Loader, `verify --read` and `create_dataset` all notice a fault."""

    def check(builder, message):
        with pytest.raises(dethost.DataError, match=message):
            list(alone(in_order(TfdsSource(builder.data_dir, "train"), 64)))
        status, out, _ = command("verify", builder.data_dir, "--read", "--json")
        assert status == 1
        with pytest.raises(AssertionError, match=message):
            raise AssertionError(json.loads(out)["findings"][0]["message"])
        with pytest.raises((dethost.DataError, tf.errors.OpError)):
            as_numpy(
                one_epoch(tfds.builder_from_directory(builder.data_dir), "train", batch_dims=[64])
            )

    return check


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize("offset", [0, 7, 9, 20, -2], ids="length huge header data footer".split())
def test_a_flipped_byte_names_file_and_record(copy_of, command, assert_caught, offset, is_indexed):
    builder = copy_of()
    if is_indexed:
        command("index", builder.data_dir)
    path = shard_paths(builder)[1]
    flip(path, frame_starts(path)[41 + (offset < 0)] + offset)
    assert_caught(builder, f"(?i)(?=.*{path.name})(?=.*record 41)")


@pytest.mark.parametrize("extra", [0, 5, 30])
def test_a_cut_tfrecord_gives_both_counts(copy_of, assert_caught, extra):
    builder = copy_of()
    path = shard_paths(builder)[2]
    os.truncate(path, frame_starts(path)[300] + extra)
    assert_caught(builder, f"{path.name} should hold 334 records.* 300 were found")


@pytest.mark.parametrize("file_format", FORMATS[1:])
def test_a_cut_container_is_named(copy_of, assert_caught, file_format):
    builder = copy_of(file_format)
    path = shard_paths(builder)[2]
    os.truncate(path, path.stat().st_size // 3)
    assert_caught(builder, f"{path.name}.*should hold 334")


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("lengths", [[336, 333, 334], [334, 335, 334], [340, 334, 334]])
def test_wrong_shard_lengths(copy_of, assert_caught, file_format, lengths):
    builder = copy_of(file_format)
    relist(builder, lengths)
    assert_caught(builder, f"00000-of-00003 should hold {lengths[0]} records.* 335 were found")


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_missing_shard_fails_at_construction(copy_of, assert_caught, file_format):
    builder = copy_of(file_format)
    (path := shard_paths(builder)[2]).unlink()
    first_share = dethost.get_read_instruction_for_host("train", 1003, host_id=0, host_count=4)
    for construct in (
        lambda: TfdsSource(builder, "train"),
        lambda: one_epoch(builder, first_share),
    ):
        with pytest.raises(dethost.DataError, match=f"{path.name} is missing"):
            construct()
    assert_caught(builder, "is missing")


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("spec", ["train", "train[2shard]"])
def test_a_shard_replaced_by_a_copy_of_another(copy_of, command, file_format, spec):
    builder = copy_of(file_format)
    _, original, replaced = shard_paths(builder)
    shutil.copy(original, replaced)
    status, out, _ = command("verify", builder.data_dir, "--read", "--split", spec)
    assert status == 1
    assert "duplicated shard" in out and original.name in out and replaced.name in out


def flip_record(builder, shard, record):
    """Damages one record of a TFRecord or ArrayRecord shard, and returns its index."""
    path = shard_paths(builder)[shard]
    if "tfrecord" in path.name:
        flip(path, frame_starts(path)[record] + 20)
    else:
        index = 335 + 334 * (shard - 1) + record if shard else record
        flip(path, path.read_bytes().index(np.float32([index, index / 3, -index]).tobytes()))
    return sum(builder.info.splits["train"].shard_lengths[:shard]) + record


@pytest.mark.parametrize("file_format", FORMATS[:2])
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(8, 2)])
def test_bad_records_become_logged_filler_and_no_row_moves(
    small, copy_of, warnings_logged, file_format, shuffle
):
    builder = copy_of(file_format)
    bad = [flip_record(builder, 0, 7), flip_record(builder, 2, 100)]

    def loader(builder, allowed):
        options = {"shuffle": shuffle, "options": LoaderOptions(max_bad_records=allowed)}
        return Loader(TfdsSource(builder, "train"), global_batch_size=32, seed=0, **options)

    expected = on_hosts(loader(small, 2), 1, 70)
    for batch in expected:
        hit = np.isin(batch["id"], bad)
        for leaf in batch.values():
            leaf[hit] = 0
    assert_identical(on_hosts(loader(builder, 2), 2, 70), expected)
    assert any("Record 100 of" in message for message in warnings_logged())
    iterator = alone(strict := loader(builder, 1))
    with pytest.raises(dethost.DataError, match="more than max_bad_records=1"):
        list(iterator)
    assert iterator.step == max(strict.plan.locate(index)[0] for index in bad)


def truncate(path, other):
    os.truncate(path, 100)


def delete(path, other):
    path.unlink()


def replace(path, other):
    os.replace(shutil.copy(other, path.with_name("new")), path)


def overwrite(path, other):
    path.write_bytes(other.read_bytes())


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("change", [truncate, delete, replace, overwrite])
def test_a_shard_that_changes_while_it_is_read(copy_of, file_format, change):
    builder = copy_of(file_format)
    _, other, path = shard_paths(builder)
    options = LoaderOptions(prefetch=0, max_bad_records=10_000)
    iterator = alone(in_order(TfdsSource(builder, "train[2shard]"), options=options))
    assert real([next(iterator)]) == list(range(669, 677))
    change(path, other)
    with pytest.raises(dethost.DataError, match=path.name):
        next(iterator)


def stealthily(change, path):
    before = path.stat()
    change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.fixture(params=["whole", "sampled"])
def is_sampled(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(shards_module, "_WATCHED_BYTES_IN_ALL", 0)
        monkeypatch.setattr(shards_module, "_MIN_WATCHED_BYTES", 4000)
    return request.param == "sampled"


def noise(folder, seed, file_format):
    rows = np.random.default_rng(seed).integers(0, 256, (64, 2000), np.uint8)
    features = {"x": tfds.features.Tensor(shape=(2000,), dtype=np.uint8, encoding="bytes")}
    splits = {"train": [{"x": row} for row in rows]}
    return write_dataset(folder, splits, features=features, shards=2, file_format=file_format)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("change", [overwrite, replace])
def test_a_replacement_with_the_same_size_and_time_is_noticed(
    tmp_path, file_format, change, is_sampled
):
    builder, other = (noise(tmp_path / str(seed), seed, file_format) for seed in range(2))
    source, path = TfdsSource(builder, "train"), shard_paths(builder)[1]
    read_records(source, np.arange(4))
    stealthily(lambda: change(path, shard_paths(other)[1]), path)
    for _ in range(2):
        with pytest.raises(dethost.DataError, match=f"{path.name} changed while"):
            read_records(source, np.arange(40, 44))


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_new_mode_or_link_is_no_change(tmp_path, file_format, is_sampled, warnings_logged):
    builder = noise(tmp_path, 0, file_format)
    source, path = TfdsSource(builder, "train"), shard_paths(builder)[1]
    expected = read_records(source, np.arange(64))
    for touch in (lambda: path.chmod(0o400), lambda: os.link(path, tmp_path / "link")):
        before = path.stat().st_ctime_ns
        while path.stat().st_ctime_ns == before:
            (tmp_path / "link").unlink(missing_ok=True)
            touch()
        for _ in range(2):
            assert read_records(source, np.arange(64)) == expected
    doubts = [message for message in warnings_logged() if f"{path.name} was touched" in message]
    assert len(doubts) == (2 if is_sampled and file_format != "tfrecord" else 0)


def test_a_record_that_is_no_example_is_damage(tmp_path):
    builder = write_dataset(tmp_path, {"train": 2})
    with tf.io.TFRecordWriter(str(shard_paths(builder)[0])) as writer:
        writer.write(builder.info.features.serialize_example({"id": 0}))
        writer.write(b"\xff\xff")
    with pytest.raises(dethost.DataError, match=r"index 1 \(record 1 of .*cannot be decoded"):
        in_order(TfdsSource(builder, "train")).batch(0)
