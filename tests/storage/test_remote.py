"""Datasets in a bucket: the same batches, few requests, and errors that keep secrets."""

import itertools
import json
import logging
import re
import uuid

import fsspec
import numpy as np
import pytest
import s3_server
import tensorflow_datasets as tfds
from helpers import alone, assert_identical, in_order, on_hosts, read_records, real, shard_paths

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, TfdsSource
from dethost.testing import write_dataset

pytestmark = pytest.mark.usefixtures("cache_dir")


@pytest.fixture(scope="module")
def server():
    with s3_server.serve() as proxy:
        yield proxy


@pytest.fixture
def upload(server, command):
    def upload(builder, *, indexed=True):
        server.reset()
        url = server.upload(builder.data_dir, uuid.uuid4().hex)
        if indexed:
            assert command("index", url)[0] == 0
        server.reset()
        return url

    return upload


def blocks(dataset, split="train", **options):
    options = {"global_batch_size": 64, "shuffle": BlockShuffle(32, 2, 4), **options}
    return Loader(TfdsSource(dataset, split), seed=0, num_epochs=1, **options)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_a_bucket_gives_the_batches_of_the_local_files(
    small_in, upload, warnings_logged, file_format
):
    builder = small_in[file_format]
    url = upload(builder)
    assert_identical(on_hosts(blocks(url), 2), on_hosts(blocks(builder), 1))
    assert not warnings_logged()
    options = {"shuffle": True, "global_batch_size": 4}
    remote = blocks(url.removesuffix("1.0.0"), "test", **options)
    assert_identical(on_hosts(remote, 2), on_hosts(blocks(builder, "test", **options), 1))
    (message,) = warnings_logged()
    assert "BlockShuffle" in message


def test_workers_read_a_bucket(small, upload):
    settings = {"shuffle": True, "global_batch_size": 4}
    remote = blocks(upload(small), "test", options=LoaderOptions(num_workers=1), **settings)
    assert_identical(on_hosts(remote, 1), on_hosts(blocks(small, "test", **settings), 1))


def test_hosts_together_fetch_each_byte_once_in_few_requests(tmp_path, server, upload, monkeypatch):
    rows = np.random.default_rng(0).integers(0, 32_000, (16_000, 128), np.int32)
    features = {"id": np.int64, "t": tfds.features.Tensor(shape=(128,), dtype=np.int32)}
    examples = ({"id": n, "t": row} for n, row in enumerate(rows))
    builder = write_dataset(tmp_path, {"train": examples}, features=features, shards=4)
    url = upload(builder)
    seen = []
    for host in range(2):
        monkeypatch.setenv("DETHOST_CACHE_DIR", str(tmp_path / f"cache of host {host}"))
        loader = blocks(url, global_batch_size=256, shuffle=BlockShuffle())
        seen += real(loader.iterate(host_id=host, host_count=2))
    assert sorted(seen) == list(range(16_000))
    stored = sum(path.stat().st_size for path in shard_paths(builder))
    assert stored <= sum(entry["bytes"] for entry in server.log) <= 1.1 * stored
    assert len(server.log) <= 16_000 / 50


def shard_requests(server):
    return [e for e in server.log if e["method"] == "GET" and e["path"].endswith("-of-00003")]


@pytest.mark.parametrize(("stride", "requests"), [(2, 3), (4, 3), (40, 26)])
def test_near_neighbours_share_a_request(small, server, upload, stride, requests):
    chosen = np.arange(0, 1003, stride)
    remote = TfdsSource(upload(small), "train").select(chosen)
    local = TfdsSource(small, "train").select(chosen)
    rows = np.arange(len(chosen))
    assert read_records(remote, rows) == read_records(local, rows)
    assert len(shard_requests(server)) == requests


def test_a_shuffle_fetches_little_that_it_does_not_need(small, server, upload):
    loader = blocks(upload(small), shuffle=True)
    assert_identical([loader.batch(0)], [blocks(small, shuffle=True).batch(0)])
    needed = sum(path.stat().st_size for path in shard_paths(small)) * 64 / 1003
    assert sum(entry["bytes"] for entry in shard_requests(server)) < 1.5 * needed


def test_a_large_record_is_not_fetched_to_save_a_request(tmp_path, server, upload):
    splits = {"train": [{"x": bytes(600_000)}] * 9}
    builder = write_dataset(tmp_path, splits, features={"x": tfds.features.Text()}, shards=3)
    read_records(TfdsSource(upload(builder), "train"), [0, 2])
    assert sum(entry["bytes"] for entry in shard_requests(server)) < 1_300_000


def test_a_bucket_that_may_not_be_listed(small, server, upload, command, warnings_logged):
    url = upload(small, indexed=False)
    server.may_list = False
    assert_identical(on_hosts(blocks(url, "test"), 1), on_hosts(blocks(small, "test"), 1))
    labels, indexes = warnings_logged()
    assert "label.labels.txt cannot be read" in labels and "no indexes" in indexes
    assert command("index", url, "--split", "validation", "-o", f"{url}/elsewhere")[0] == 0
    with pytest.raises(dethost.DataError, match="data/dataset_info.json cannot be read"):
        TfdsSource(url.removesuffix("/1.0.0"), "train")


@pytest.mark.parametrize("where", ["dataset", "index_dir", "command"])
def test_a_chain_of_file_systems_is_refused_as_such(small, upload, command, where):
    url = upload(small)
    chain = f"simplecache::{url}"
    advice = f"chains file systems.*plain URL such as {url},"
    if where == "command":
        status, _, error = command("plan", chain)
        assert status == 2 and re.search(advice, error)
        return
    dataset = chain if where == "dataset" else small
    index_dir = chain if where == "index_dir" else None
    with pytest.raises(dethost.Error, match=advice):
        TfdsSource(dataset, "train", index_dir=index_dir)
    assert len(read_records(TfdsSource(url, "train", index_dir=url), [0, 1])) == 2


def test_only_the_indexes_of_shards_in_use_are_fetched(small, server, upload):
    assert real([in_order(TfdsSource(upload(small), "train")).batch(0)]) == list(range(8))
    fetched = [
        entry["path"]
        for entry in server.log
        if entry["method"] == "GET" and "tfrecord" in entry["path"]
    ]
    assert len(fetched) == 2 and all("train.tfrecord-00000" in path for path in fetched)


def test_missing_indexes_are_announced_once_with_their_cost(small, upload, warnings_logged):
    assert len(real(alone(blocks(upload(small, indexed=False))))) == 1003
    (message,) = warnings_logged()
    assert "0.1 MB in 3 shards" in message and "dethost index s3://" in message


@pytest.mark.parametrize("fault", [500, 502, 503, 429, "reset", "cut", "short", "stall"])
def test_transient_faults_change_no_batch(small, server, upload, monkeypatch, fault):
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "12" if fault == "stall" else "60")
    loader = in_order(TfdsSource(upload(small), "train"))
    server.reset()
    server.faults = iter([fault] * 2)
    assert_identical([loader.batch(3)], [in_order(TfdsSource(small, "train")).batch(3)])
    # One request for each attempt: the client adds no retries.
    assert sum(e["method"] == "GET" and e["path"].endswith("00003") for e in server.log) == 3


def test_a_run_through_constant_faults(small, server, upload):
    loader = blocks(upload(small))
    server.faults = itertools.cycle([None, 503, None, "cut", None, None, "reset"])
    assert_identical(on_hosts(loader, 2), on_hosts(blocks(small), 1))


@pytest.mark.parametrize("fault", [403, 404, 503])
def test_a_permanent_fault_names_the_url_and_no_credential(
    small, server, upload, monkeypatch, caplog, fault
):
    caplog.set_level(logging.DEBUG, "absl")
    url = upload(small)
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "5" if fault == 503 else "60")
    iterator = alone(in_order(TfdsSource(url, "train"), options=LoaderOptions(prefetch=0)))
    next(iterator)
    server.reset()
    server.faults = itertools.repeat(fault)
    with pytest.raises(dethost.DataError, match=f"{url}/small-train.tfrecord-00000") as caught:
        next(iterator)
    attempts = sum(not entry["by_obstore"] for entry in server.log)
    assert (attempts > 1) == (fault == 503) == ("DEADLINE" in str(caught.value))
    assert s3_server.SECRET not in f"{caught.value}{caplog.text}{iterator.get_state()}"
    server.reset()
    assert real([next(iterator)]) == list(range(8, 16))


def test_a_password_in_a_url_stays_out_of_messages():
    with pytest.raises(dethost.Error, match="memory://host/data") as caught:
        TfdsSource("memory://me:hunter2@host/data?signature=hunter2", "train")
    assert "hunter2" not in str(caught.value)


def test_an_object_replaced_during_a_run(small, server, upload):
    url = upload(small)
    loader = in_order(TfdsSource(url, "train[2shard]"))
    loader.batch(0)
    _, other, path = shard_paths(small)
    server.put(f"{url[4:]}/{path.name}", other.read_bytes())
    with pytest.raises(dethost.DataError, match="changed while"):
        loader.batch(1)


def test_the_cache_of_whole_shards_is_bounded(small_in, upload, cache_dir, monkeypatch):
    builder = small_in["parquet"]
    limit = 2 * max(path.stat().st_size for path in shard_paths(builder))
    monkeypatch.setenv("DETHOST_SHARD_CACHE_BYTES", str(limit))
    loader = in_order(TfdsSource(upload(builder), "train"), 100, options=LoaderOptions(prefetch=0))
    assert real(alone(loader)) == list(range(1003))
    assert 0 < sum(path.stat().st_size for path in cache_dir.glob("shards/*")) <= limit


def test_the_commands_take_urls(small, upload, command):
    url = upload(small)
    job = [url, "--split", "test", "--hosts", 2, "--batch-size", 4, "--seed", 0, "--json"]
    assert command("verify", *job, "--read", "--block-shuffle")[0] == 0
    assert command("verify", *job, "--read", "--remainder", "pad")[0] == 0
    assert json.loads(command("plan", *job)[1])["totals"]["examples"] == 17
    assert json.loads(command("locate", *job, "--step", 0)[1])["rows"][0]["file"].startswith(url)


def test_any_fsspec_file_system(small):
    fsspec.filesystem("memory").put(small.data_dir, "/small/1.0.0", recursive=True)
    assert_identical(on_hosts(blocks("memory://small"), 1), on_hosts(blocks(small), 1))
