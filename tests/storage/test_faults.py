"""Servers that fail, are slow or report little. The batches are right, or there is an error."""

import itertools
import json
import os
import pathlib
import shutil
import time
import uuid
from unittest import mock

import fsspec
import numpy as np
import pytest
import s3_server
import tensorflow_datasets as tfds
from fsspec.implementations.memory import MemoryFileSystem
from helpers import (
    alone,
    assert_identical,
    examples,
    in_order,
    read_records,
    run_python,
    shard_paths,
)

import dethost
from dethost import LoaderOptions, TfdsSource, cli
from dethost.storage import obstore_client, remote
from dethost.testing import write_dataset

pytestmark = pytest.mark.usefixtures("cache_dir")

TRANSIENT = [503, "reset", "cut", 429, "short", 500]
# Faults that no retry mends, and whether they hit one request or all from then on.
PERMANENT = [
    ("lasting", 503),
    ("once", 404),
    ("lasting", 403),
    ("once", 403),
    ("lasting", 404),
    ("lasting", "reset"),
    ("lasting", "cut"),
]


@pytest.fixture(scope="module")
def s3():
    with s3_server.serve() as proxy:
        yield proxy


@pytest.fixture(params=["s3", "http"])
def publish(request, s3, tmp_path, monkeypatch):
    """Returns a function that serves `tmp_path / "data"`, and returns the proxy and the URL."""
    s3.reset()
    if request.param == "s3fs":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": False})
    if request.param != "http":
        yield lambda: (s3, s3.upload_tree(tmp_path / "data", uuid.uuid4().hex))
    else:
        with s3_server.serve_files(tmp_path / "data") as proxy:
            yield lambda: (proxy, proxy.url)


def write_version(root, version, file_format="tfrecord", size=8):
    """Writes `root/small/version`, whose ids start at 100 times the major version."""
    first = 100 * int(version.split(".")[0])
    features = {"id": np.int64, "label": tfds.features.ClassLabel(names=["cat", "dog"])}
    splits = {"train": [{"id": first + n, "label": n % 2} for n in range(size)]}
    builder = write_dataset(
        root.parent / "new", splits, features=features, shards=2, file_format=file_format
    )
    info = pathlib.Path(builder.data_dir, "dataset_info.json")
    info.write_text(json.dumps({**json.loads(info.read_text()), "version": version}))
    return pathlib.Path(shutil.move(builder.data_dir, root / "small" / version))


def records(place, **options):
    source = TfdsSource(place, "train", **options)
    return read_records(source, np.arange(len(source)))


@tfds.decode.make_decoder()
def name_length(label, feature):
    return label * 0 + len(feature.names[1])


def whole_run(place):
    source = TfdsSource(place, "train", decoders={"label": name_length()})
    return list(alone(in_order(source, 4, options=LoaderOptions(prefetch=0))))


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"][: examples(1)])
@pytest.mark.parametrize("publish", ["s3", "s3fs", "http"], indirect=True)
def test_any_one_request_of_a_run_may_fail(
    request, tmp_path, publish, monkeypatch, warnings_logged, caplog, file_format
):
    """Each request meets one transient and one permanent fault, or all at a larger test scale."""
    for version in ("1.0.0", "2.0.0"):
        latest = write_version(tmp_path / "data", version, file_format)
    assert cli.main(["index", str(latest), "--split", "train[0shard]"]) == 0
    expected = whole_run(latest)
    server, url = publish()
    answers = {}
    client = request.node.callspec.params["publish"]

    def run(faults, deadline):
        monkeypatch.setenv("DETHOST_CACHE_DIR", str(tmp_path / uuid.uuid4().hex))
        # The variable allows no deadline of 0, and each lasting fault would take a second.
        monkeypatch.setattr(remote, "arguments", mock.Mock(from_environment=lambda *_: deadline))
        caplog.clear()
        obstore_client._clients.clear()  # So that each run looks for the bucket's region.
        server.reset()
        if client != "s3fs":  # Only its ranged reads are not those of "s3".
            server.is_hit = lambda _: True
        server.faults = faults
        server.answers = answers
        return whole_run(f"{url}/small")

    assert_identical(run(iter(()), 60), expected)
    ranged = [entry for entry in server.log if "Range" in entry["headers"]]
    assert {entry["by_obstore"] for entry in ranged} == {client == "s3"}
    count = len(ranged if client == "s3fs" else server.log)
    outcomes = []
    for n, turn in itertools.product(range(count), range(min(examples(1), len(PERMANENT)))):
        if turn < len(TRANSIENT):
            fault = TRANSIENT[(n + turn) % len(TRANSIENT)]
            assert_identical(run(iter([None] * n + [fault]), 60), expected)
            assert [entry["fault"] for entry in server.log if entry["fault"]] == [fault]
            outcomes.append("retried")
        span, fault = PERMANENT[(n + turn) % len(PERMANENT)]
        faults = itertools.repeat(fault) if span == "lasting" else [fault]
        try:
            batches = run(itertools.chain([None] * n, faults), 0)
        except dethost.DataError as error:
            outcomes.append("missing" if "is missing" in str(error) and fault != 404 else "error")
            continue
        if any(entry["fault"] and "labels.txt" in entry["path"] for entry in server.log):
            # A dataset need not have this file, so a 404 has to be believed.
            assert fault == 404 or any("labels.txt" in each for each in warnings_logged())
            batches = [
                {**batch, "label": right["label"]}
                for batch, right in zip(batches, expected, strict=True)
            ]
        assert_identical(batches, expected)
        outcomes.append("right")
    print(f"{count} requests:", *(f"{outcomes.count(each)} {each}" for each in set(outcomes)))
    assert count > (2 if client == "s3fs" else 12)
    assert "error" in outcomes and "missing" not in outcomes


def test_a_throttled_lookup_is_retried_and_is_no_missing_file(tmp_path, publish, monkeypatch):
    latest = write_version(tmp_path / "data", "1.0.0")
    server, url = publish()
    server.is_hit = lambda request: request.path.endswith("00000-of-00002")
    server.faults = iter([503] * 2)
    assert records(f"{url}/small/1.0.0") == records(latest)
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "1")
    server.faults = itertools.repeat(503)
    with pytest.raises(dethost.DataError, match="00002 cannot be read.*still failing"):
        records(f"{url}/small/1.0.0")
    server.faults = itertools.repeat(404)
    with pytest.raises(dethost.DataError, match="00002 is missing"):
        records(f"{url}/small/1.0.0")


def test_one_answer_does_not_hide_the_latest_version(tmp_path, publish):
    for version in ("1.0.0", "2.0.0"):
        latest = write_version(tmp_path / "data", version)
    server, url = publish()
    server.is_hit = lambda request: request.path.endswith("2.0.0/dataset_info.json")
    server.faults = iter([404])
    assert records(f"{url}/small") == records(latest)
    server.faults = itertools.repeat(404)
    with pytest.raises(dethost.DataError, match="2.0.0/dataset_info.json is listed, but"):
        records(f"{url}/small")


def test_thirty_versions_cost_no_more_requests_than_one(tmp_path, publish):
    latest = write_version(tmp_path / "data", "30.0.0")
    counts = []
    for older in (0, 29):
        for major in range(older):
            (latest.parent / f"{major}.0.0").mkdir()
            shutil.copy(latest / "dataset_info.json", latest.parent / f"{major}.0.0")
        server, url = publish()
        server.reset()
        assert TfdsSource(f"{url}/small", "train").identity["dataset"] == "small/30.0.0"
        counts.append(len(server.log))
    assert counts[0] == counts[1]


def test_steady_progress_is_no_stall_and_silence_is(tmp_path, publish, monkeypatch):
    (tmp_path / "data").mkdir()
    content = bytes(2600)
    (tmp_path / "data" / "file").write_bytes(content)
    server, url = publish()
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "1")
    store = remote.RemoteStore(url)
    server.bytes_per_second = 1000
    assert store.read_optional([f"{url}/file"]) == [content]
    assert sum(entry["method"] == "GET" for entry in server.log) == 1
    server.is_hit = lambda request: request.command == "GET"
    server.faults = iter(["stall"])
    with pytest.raises(dethost.DataError, match="still failing after 1 s"):
        store.read_optional([f"{url}/file"])


def test_a_forbidden_file_of_features_is_named(tmp_path, publish):
    latest = write_version(tmp_path / "data", "1.0.0")
    info = json.loads((latest / "dataset_info.json").read_text())
    info.pop("features", None)
    (latest / "dataset_info.json").write_text(json.dumps(info))
    server, url = publish()
    server.is_hit = lambda request: request.path.endswith("features.json")
    server.faults = itertools.repeat(403)
    with pytest.raises(dethost.DataError, match="features.json cannot be read"):
        records(f"{url}/small/1.0.0")
    server.is_hit = lambda request: request.path.endswith(".index")
    assert records(f"{url}/small/1.0.0") == records(latest)


def test_a_fault_late_in_a_long_transfer_is_retried(tmp_path, monkeypatch):
    content = bytes(7000)
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "3")

    def faults():
        yield "cut"
        server.bytes_per_second = 0

    with s3_server.serve_files(tmp_path) as server:
        server.is_hit = lambda _: True
        server.faults = faults()
        server.bytes_per_second = 1000
        assert remote.RemoteStore(server.url).read_optional([f"{server.url}/file"]) == [content]


def test_an_upload_that_hangs_is_given_up(monkeypatch):
    class Deaf(MemoryFileSystem):
        protocol = "deaf"

        def pipe_file(self, path, value):
            time.sleep(3)

    fsspec.register_implementation("deaf", Deaf, clobber=True)
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "1")
    store = remote.RemoteStore("deaf://")
    store._client.sees_stalls = True
    store._client.stall_seconds = 0.1
    with pytest.raises(dethost.DataError, match="still failing"):
        store.write("deaf://folder/file", [b"content"])


def test_a_client_that_shows_no_progress_gets_time_for_the_bytes(tmp_path, monkeypatch):
    """Indexes and shards take longer here than a stall may, at 20 times the slowest pace."""

    class Slow(MemoryFileSystem):
        protocol = "slow"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("slow://"))

        def cat_file(self, path, start=None, end=None):
            content = super().cat_file(path, start, end)
            if "tfrecord" in path:
                time.sleep(len(content) / 200)
            return content

    def make_client(*arguments, make=remote.FsspecClient):
        client = make(*arguments)
        client.stall_seconds = 0.3
        return client

    latest = write_version(tmp_path / "data", "1.0.0")
    cli.main(["index", str(latest)])
    fsspec.register_implementation("slow", Slow, clobber=True)
    fsspec.filesystem("memory").put(str(latest), "/slow/1.0.0", recursive=True)
    monkeypatch.setattr(remote, "FsspecClient", make_client)
    monkeypatch.setattr(remote, "_MIN_BYTES_PER_SECOND", 10)
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "3")
    assert records("slow://slow/1.0.0") == records(latest)


@pytest.mark.parametrize("reported", ["an old time", "a time in this second", "nothing"])
def test_a_shard_regenerated_at_the_same_size_is_not_taken_from_the_cache(tmp_path, reported):
    def write(first, age):
        splits = {"train": [{"id": first + n} for n in range(4)]}
        (path,) = shard_paths(write_dataset(tmp_path, splits, file_format="array_record"))
        modified = now - age if is_old else now
        os.utime(path, (modified, modified))
        return path

    is_old = reported == "an old time"
    now = time.time() + (0 if is_old else 600)  # However slow this test is, that time stays recent.
    with s3_server.serve_files(tmp_path, tells_time=reported != "nothing") as server:
        url = f"{server.url}/small/1.0.0"
        path = write(10, age=100)
        size = path.stat().st_size
        before = records(url)
        assert write(20, age=50).stat().st_size == size
        assert records(url) == records(path.parent) != before
        # Older versions of fsspec do not pass the time on.
        is_cached = is_old and "Last-Modified" in fsspec.filesystem("http").info(
            f"{url}/{path.name}"
        )
        server.reset()
        source = TfdsSource(url, "train")
        for row in range(3):
            read_records(source, np.array([row]))
        assert sum(entry["bytes"] == size for entry in server.log) == (0 if is_cached else 1)


def test_a_shard_replaced_during_a_run_on_a_server_that_reports_no_version(tmp_path):
    def write(first):
        write_dataset(tmp_path, {"train": [{"id": first + n} for n in range(4)]})

    with s3_server.serve_files(tmp_path, tells_time=False) as server:
        write(10)
        source = TfdsSource(f"{server.url}/small/1.0.0", "train")
        read_records(source, np.array([0]))
        write(20)
        with pytest.raises(dethost.DataError, match="changed while"):
            read_records(source, np.array([1]))


def test_a_server_that_reports_no_size(tmp_path, monkeypatch):
    def send_header(self, name, value, send=s3_server.Files.send_header):
        if name != "Content-Length" or "tfrecord" not in self.path:
            send(self, name, value)

    write_version(tmp_path / "data", "1.0.0")
    monkeypatch.setattr(s3_server.Files, "send_header", send_header)
    with (
        s3_server.serve_files(tmp_path / "data") as server,
        pytest.raises(dethost.DataError, match="does not tell its size"),
    ):
        records(f"{server.url}/small/1.0.0")


def test_a_name_with_dots_leaves_no_copy_of_the_metadata(tmp_path, monkeypatch, command):
    write_version(tmp_path / "data", "1.0.0")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    with s3_server.serve_files(tmp_path / "data") as server:
        assert command("plan", "a/../../small:1.0.0", "--data-dir", f"{server.url}/b")[0] == 0
    assert not list((tmp_path / "temporary").iterdir())


FORK = """
    import os, signal, sys, threading, warnings
    import fsspec.asyn, numpy as np, dethost
    warnings.simplefilter("ignore")

    def in_child(work):
        child = os.fork()
        if not child:
            signal.alarm(20)
            try:
                print(work(), flush=True)
            except dethost.Error as error:
                print(error, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def dataset_of(source):
        return dethost.sources.source.reader_of(source).dataset

    def read(source, row):
        return dataset_of(source).read(np.array([row])).data.tolist()

    for url, folder in zip(sys.argv[1::2], sys.argv[2::2]):
        source, local = (dethost.TfdsSource(place, "train") for place in (url, folder))
        read(source, 0)
        reader = dataset_of(source).reader
        # As a thread of the parent does, while it downloads.
        locks = [reader.entries._lock] if hasattr(reader, "entries") else [*reader._copies._locks]
        locks += [reader._lock, *reader._shard_locks] if hasattr(reader, "_lock") else []
        holder = threading.Thread(target=lambda: [lock.acquire() for lock in locks])
        holder.start()
        holder.join()
        in_child(lambda: read(source, 7) == read(local, 7))
        in_child(lambda: read(dethost.TfdsSource(url, "train"), 7) == read(local, 7))
        print(read(dethost.TfdsSource(url, "train"), 6) == read(local, 6), flush=True)

    def with_the_parents_loop(loop=fsspec.asyn.loop[0], thread=fsspec.asyn.iothread[0]):
        fsspec.asyn.loop[0] = loop
        fsspec.asyn.iothread[0] = thread
        return dethost.TfdsSource(url, "train")

    in_child(with_the_parents_loop)
"""


def test_a_source_after_a_fork_works_or_says_to_spawn(tmp_path, s3):
    s3.reset()
    tfrecord = write_version(tmp_path / "data", "1.0.0")
    parquet = write_version(tmp_path / "data", "2.0.0", "parquet")
    bucket = s3.upload_tree(tmp_path / "data", uuid.uuid4().hex)
    with s3_server.serve_files(tmp_path / "data") as server:
        places = [f"{bucket}/small/1.0.0", tfrecord, f"{server.url}/small/2.0.0", parquet]
        *lines, last = run_python(FORK, *places).stdout.splitlines()
    assert "Spawn it instead" in last
    if lines[0] == last:  # This fsspec keeps its loop across a fork.
        assert lines == [last, last, "True"] * 2
    else:
        assert lines == ["True"] * 6
