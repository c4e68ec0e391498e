"""What differs between fsspec's clients: their settings, caches, listings and read-ahead."""

import collections
import copy
import hashlib
import itertools
import os
import pickle
import threading
import types
from typing import ClassVar
from unittest import mock

import fsspec
import loky
import numpy as np
import pytest
import s3_server
from helpers import alone, in_order
from writers import lines

import dethost
from dethost import DataError, FileSource, LoaderOptions, TokenSource
from dethost.storage import cache, remote
from dethost.storage.files import store_for
from dethost.storage.store import Ranges
from dethost.util import pickling, processes

pytestmark = pytest.mark.usefixtures("cache_dir")


@pytest.fixture(scope="module")
def s3():
    with s3_server.serve() as proxy:
        yield proxy


@pytest.fixture
def configured(s3, monkeypatch):
    """Only fsspec's settings name the server. The default endpoint is one that refuses all."""
    s3.reset()
    settings = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "secret": "hunter2", "key": "k"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    with s3_server.serve_files(os.devnull) as default:
        default.is_hit = lambda _: True
        default.faults = itertools.repeat(403)
        monkeypatch.setenv("AWS_ENDPOINT_URL", default.url)
        yield s3
        assert not default.log


def write_ids(folder):
    folder.mkdir()
    (folder / "a.jsonl").write_bytes(lines([{"id": n} for n in range(8)]))
    return folder


def test_the_loaders_workers_and_their_functions_have_the_settings(tmp_path, configured):
    url = configured.upload_tree(write_ids(tmp_path / "data"), "workers")

    def add_size(example):
        return {**example, "size": fsspec.filesystem("s3").size(f"{url}/a.jsonl")}

    options = LoaderOptions(num_workers=1)
    loader = in_order(FileSource(url), preprocess_fn=dethost.numpy_fn(add_size), options=options)
    (batch,) = alone(loader)
    assert batch["id"].tolist() == list(range(8))
    assert set(batch["size"]) == {(tmp_path / "data" / "a.jsonl").stat().st_size}


def test_an_executors_workers_have_the_settings_of_each_store(tmp_path, configured, command):
    folder = write_ids(tmp_path / "data")
    url = configured.upload_tree(folder, "executor")
    assert command("index", folder, "--index-dir", f"{url}/_indexes")[0] == 0
    source = dethost.concatenate(
        [FileSource(f"{url}/*.jsonl"), FileSource(folder, index_dir=f"{url}/_indexes")]
    )
    environment = {"DETHOST_CACHE_DIR": str(tmp_path / "another machine's cache")}
    with loky.ProcessPoolExecutor(1, env=environment) as executor:
        prepared = source.prepare(f"{url}/prepared", executor=executor)
    assert [example["id"] for example in prepared] == [*range(8)] * 2


def test_only_a_pickle_for_workers_holds_credentials(tmp_path, configured, monkeypatch):
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "600")
    source = FileSource(configured.upload_tree(write_ids(tmp_path / "data"), "pickles"))
    assert b"hunter2" not in pickle.dumps(source)
    assert list(pickle.loads(pickle.dumps(source))) == list(copy.deepcopy(source)) == list(source)
    for_workers = pickling.dumps((source, store_for("s3://pickles")))
    monkeypatch.delitem(fsspec.config.conf, "s3")
    monkeypatch.delenv("DETHOST_REMOTE_DEADLINE")
    there, store = pickle.loads(for_workers)
    assert list(there) == list(source) and store._deadline == 600


def test_a_setting_that_cannot_be_pickled_stops_no_worker(monkeypatch, warnings_logged):
    monkeypatch.setitem(fsspec.config.conf, "mine", {"session": threading.Lock()})
    with processes.new_pool(1, {}) as pool:
        assert pool.submit(abs, -1).result() == 1
    assert "mine > 'session'" in warnings_logged()[0]


def test_a_fault_in_a_listing_costs_one_page(s3, monkeypatch):
    s3.reset()
    s3.put("/pages", b"")
    for name in [*(f"{n:02}.jsonl" for n in range(22)), "", "sub/a", "sub/b"]:
        s3.put(f"/pages/data/{name}", b"")
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    store = store_for("s3://pages")
    expected = [*(f"{n:02}.jsonl" for n in range(22)), "sub"]
    expected = {name: store.stat([f"s3://pages/data/{name}"])[0] for name in expected}
    assert store.children("s3://pages/data") == expected
    s3.reset()
    assert store.children("s3://pages/data") == expected
    pages = len(s3.log)
    s3.reset()
    s3.is_hit = lambda _: True
    s3.faults = itertools.cycle([None, None, None, 503, None, None, None, "cut"])
    assert store.children("s3://pages/data/") == expected
    assert pages >= 12 and len(s3.log) == pages + sum(bool(entry["fault"]) for entry in s3.log)


class Cached(fsspec.AbstractFileSystem):
    """Like Azure's client, it keeps listings. Like Hugging Face's, it reads ahead."""

    protocol = "cached"
    files: ClassVar = {}
    version_field = "etag"
    counts: ClassVar = collections.Counter()

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        if not path:
            return [{"name": "b", "type": "directory"}]
        listing = self.dircache.get(path)
        if listing is None:
            self.counts["listings"] += 1
            listing = [self.describe(name) for name in self.files if self._parent(name) == path]
            self.dircache[path] = listing
        return listing

    def describe(self, name):
        version = hashlib.sha1(self.files[name]).hexdigest()
        size = len(self.files[name])
        return {"name": name, "type": "file", "size": size, self.version_field: version}

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None) if path else self.dircache.clear()

    def _open(self, path, mode, **options):
        return CachedFile(self, path)


class CachedFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        content = self.fs.files[self.path][start:end]
        self.fs.counts["bytes"] += len(content)
        return content


@pytest.fixture
def cached(monkeypatch):
    fsspec.register_implementation("cached", Cached, clobber=True)
    monkeypatch.setattr(Cached, "files", {})
    Cached.counts.clear()
    yield Cached
    Cached.clear_instance_cache()


def tokens(*ids):
    return np.array(ids, np.uint16).tobytes()


@pytest.mark.parametrize("field", ["etag", "blob_id"])
def test_no_cached_listing_answers_for_the_store(cached, monkeypatch, warnings_logged, field):
    monkeypatch.setattr(cached, "version_field", field)
    cached.files["b/a.bin"] = tokens(1, 2)
    source = TokenSource("cached://b", dtype="uint16")
    assert source[0]["tokens"].tolist() == [1, 2]
    cached.files.update({"b/a.bin": tokens(3, 4), "b/b.bin": tokens(5)})
    with pytest.raises(DataError, match="a.bin changed while"):
        source[0]
    cached.files["b/c.bin"] = tokens(6)
    assert store_for("cached://b").read_optional(["cached://b/c.bin"]) == [tokens(6)]
    cached.files["b/d.bin"] = tokens(7)
    assert len(TokenSource("cached://b", dtype="uint16")) == 4
    assert not warnings_logged()


def test_the_versions_of_many_files_take_few_listings(cached):
    cached.files.update({f"b/{n}": b"" for n in range(500)})
    store_for("cached://b").stat([f"cached://{name}" for name in cached.files])
    assert cached.counts["listings"] <= remote.REQUESTS_AT_ONCE


def test_a_store_without_versions_vouches_for_nothing(cached, monkeypatch, warnings_logged):
    def documents():
        source = TokenSource("cached://b/a.bin", dtype="uint16", eos_id=0)
        return [example["tokens"].tolist() for example in source]

    monkeypatch.setattr(cached, "version_field", "unknown")
    cached.files["b/a.bin"] = tokens(1, 0, 2, 0)
    assert documents() == documents() == [[1, 0], [2, 0]]
    assert sum("no indexes" in message for message in warnings_logged()) == 1
    cached.files["b/a.bin"] = tokens(1, 2, 3, 0)
    assert documents() == [[1, 2, 3, 0]]
    source = TokenSource("cached://b/a.bin", dtype="uint16")
    before = len(warnings_logged())
    assert len(source[0]["tokens"]) == len(source[0]["tokens"]) == 4
    (message,) = warnings_logged()[before:]
    assert "tells no version of cached://b/a.bin" in message


def test_a_ranged_read_fetches_nothing_ahead(cached):
    content = cached.files["b/a"] = os.urandom(100_000)
    ranges = Ranges.of("cached://b/a", len(content), [10, 50_000], [100, 200])
    assert store_for("cached://b").read(ranges) == content[10:110] + content[50_000:50_200]
    assert cached.counts["bytes"] == 300


@pytest.mark.parametrize("status", [503, 429, 400])
def test_any_clients_status_tells_whether_to_retry(cached, monkeypatch, status):
    error = OSError("injected")
    error.response = types.SimpleNamespace(status_code=status)
    monkeypatch.setattr(cached, "ls", mock.Mock(side_effect=[error, []]))
    if status == 400:
        with pytest.raises(DataError, match="injected"):
            store_for("cached://b").children("cached://b")
    else:
        assert store_for("cached://b").children("cached://b") == {}


def test_an_outage_of_gcs_may_outlast_the_retries_of_gcsfs(tmp_path, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "600")
    monkeypatch.setattr("gcsfs.retry.asyncio", mock.AsyncMock())  # Without its 31 s of pauses.
    path = tmp_path / "download/storage/v1/b/bucket/o/a"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"content")
    with s3_server.serve_files(tmp_path) as server:
        settings = {"endpoint_url": server.url, "token": "anon"}
        monkeypatch.setitem(fsspec.config.conf, "gcs", settings)
        ranges = Ranges.of("gs://bucket/a", 7, [1], [3])
        server.faults = iter([503] * 7 + [502] * 7)
        assert store_for("gs://bucket").read(ranges) == b"ont"
        assert sum("/o/a" in entry["path"] for entry in server.log) == 15
        server.faults = iter([403])
        with pytest.raises(DataError, match="Forbidden"):
            store_for("gs://bucket").read(ranges)


def test_a_folders_page_may_spell_its_links_in_any_way(tmp_path):
    folder = tmp_path / "my data"
    (folder / "sub").mkdir(parents=True)
    names = ["a", "b", "c", "d", "e&f", "g h", "http_logs", "i'j", "sub/k"]
    for name in names:
        (folder / f"{name}.jsonl").write_bytes(lines([{"name": name}]))
    with s3_server.serve_files(tmp_path) as server:
        links = [
            *("./a.jsonl", "a.jsonl?download", "../my%20data/b.jsonl", "/my%20data/c.jsonl#top"),
            *(f"{server.url}/my%20data/d.jsonl", "e&amp;f.jsonl", "g%20h.jsonl", "./g h.jsonl"),
            *("http_logs.jsonl", "i'j.jsonl", "./sub/", "./", "../", "?C=N;O=D", "/other.jsonl"),
        ]
        (folder / "index.html").write_text("".join(f'<A class=x HREF="{x}">.</A>' for x in links))
        source = FileSource(f"{server.url}/my data")
        assert [example["name"] for example in source] == names


@pytest.mark.parametrize("count", [100, 1000])
def test_a_download_does_not_look_through_all_copies(cache_dir, monkeypatch, count):
    monkeypatch.setenv("DETHOST_SHARD_CACHE_BYTES", str(count * 8))
    monkeypatch.setattr(cache, "_LOOKS_PER_LIMIT", 8)
    entries = mock.Mock(wraps=cache._entries)
    monkeypatch.setattr(cache, "_entries", entries)
    version = remote.FileVersion(10, 1)
    store = mock.Mock(read=lambda _: bytes(10), stat=lambda _: [version])
    for number in range(count):
        cache.local_copy(store, f"s3://bucket/{number}", version)
    assert entries.call_count <= 13
    assert count * 7 - 10 <= 10 * len(os.listdir(cache_dir / "shards")) <= count * 8
