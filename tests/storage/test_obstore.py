"""obstore reads what s3fs would, with the same address and credentials, or leaves it to s3fs."""

import itertools
import json
import os
import sys
import threading
import urllib.parse
import uuid
import weakref
from concurrent.futures import CancelledError

import fsspec
import numpy as np
import psutil
import pytest
import s3_server
import s3fs
from helpers import run_python

from dethost import DataError, TokenSource
from dethost.storage import obstore_client
from dethost.storage.files import store_for
from dethost.storage.store import Ranges
from dethost.util.threads import CancelledBy

CONTENT = bytes(range(256))


@pytest.fixture(scope="module")
def server():
    with s3_server.serve() as proxy:
        yield proxy


@pytest.fixture
def s3(server):
    """Has a new bucket, whose file `url` holds `CONTENT`."""
    server.bucket = uuid.uuid4().hex
    server.url = f"s3://{server.bucket}/file.bin"
    server.put(f"/{server.bucket}", b"")
    server.put(f"/{server.bucket}/file.bin", CONTENT)
    server.reset()
    return server


@pytest.fixture
def new_session():
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


def read(url, store=None, count=1):
    return (store or store_for(url)).read(Ranges.of(url, len(CONTENT), range(count), [1] * count))


def by_obstore(server):
    return [entry["by_obstore"] for entry in server.log if "Range" in entry["headers"]]


@pytest.mark.parametrize(
    ("keys", "is_fast"),
    [
        (["a b", "a%20b", "a%", "a+b", "a*[b]", "ä/日本", "a&b=c", "a\\b", "~a:b"], True),
        (["a?b", "a#b", "a//b"], False),
    ],
)
def test_a_key_with_odd_characters_is_not_taken_for_another(s3, keys, is_fast):
    for number, key in enumerate([*keys, "a", "a/b"]):
        s3.put(f"/{s3.bucket}/{urllib.parse.quote(key)}", bytes([number]))
    assert [read(f"s3://{s3.bucket}/{key}")[0] for key in keys] == list(range(len(keys)))
    assert by_obstore(s3) == [is_fast] * len(keys)


@pytest.mark.parametrize("reason", ["configured", "registered", "not installed", "forked"])
def test_fsspec_keeps_what_is_not_for_obstore(s3, monkeypatch, reason):
    if reason == "configured":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    elif reason == "registered":
        mine = type("Mine", (s3fs.S3FileSystem,), {"__module__": "mine"})
        monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: mine)
    elif reason == "not installed":
        monkeypatch.setitem(sys.modules, "obstore", None)
    else:
        monkeypatch.setattr("dethost.util.threads._IMPORTING_PROCESS", 0)
    assert read(s3.url, count=2) == CONTENT[:2]
    assert by_obstore(s3) == [False, False] and len(s3.log) == 2


def test_a_store_that_refuses_obstore_is_seldom_tried_with_it(s3, monkeypatch):
    monkeypatch.setattr(obstore_client, "_FIRST_REST_SECONDS", 100)
    s3.is_hit = lambda request: "object_store" in request.headers["User-Agent"]
    s3.faults = itertools.repeat(403)
    store = store_for(s3.url)
    assert [read(s3.url, store) for _ in range(5)] == [CONTENT[:1]] * 5
    assert by_obstore(s3) == [True] + [False] * 5


@pytest.mark.usefixtures("new_session")
def test_a_profile_gives_the_endpoint_and_credentials_that_change(s3, tmp_path, monkeypatch):
    def issue(key):
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy"}
        expiry = (np.datetime64("now") + 300).astype(str)
        fields |= {"SessionToken": f"token-{key}", "Expiration": f"{expiry}Z"}
        (tmp_path / "issued").write_text(json.dumps(fields))

    (tmp_path / "config").write_text(
        f"[profile mine]\nendpoint_url = {os.environ['AWS_ENDPOINT_URL']}\n"
        f"credential_process = cat {tmp_path / 'issued'}\n"
    )
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.setattr(obstore_client, "_RENEWAL_SECONDS", 0)
    store = store_for(s3.url)
    for key in ("first", "second"):
        issue(key)
        assert read(s3.url, store) == CONTENT[:1]
        headers = s3.log[-1]["headers"]
        assert f"Credential={key}/" in headers["Authorization"]
        assert headers["X-Amz-Security-Token"] == f"token-{key}"
    assert by_obstore(s3) == [True, True]


@pytest.mark.usefixtures("new_session")
@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_BUCKET"])
def test_no_variable_leads_obstore_elsewhere(s3, monkeypatch, name):
    monkeypatch.setenv(name, os.environ["AWS_ENDPOINT_URL"])
    assert read(s3.url) == CONTENT[:1] and by_obstore(s3) == [True]
    assert s3.log[-1]["path"] == f"/{s3.bucket}/file.bin"


def test_the_region_is_found_without_the_right_to_list(s3, monkeypatch):
    def ask_upstream(self, sent, ask=s3_server.Handler.ask_upstream):
        headers = [("x-amz-bucket-region", "eu-west-3"), ("Content-Length", 0)]
        if "/eu-west-3/s3/" not in self.headers["Authorization"]:
            return 301, headers, b""
        return (403, headers, b"") if self.command == "HEAD" else ask(self, sent)

    monkeypatch.setattr(s3_server.Handler, "ask_upstream", ask_upstream)
    assert read(s3.url) == CONTENT[:1] and by_obstore(s3) == [True]


@pytest.mark.parametrize("settings", [{}, {"anon": False}])
def test_a_changed_file_is_noticed_without_a_further_request(s3, monkeypatch, settings):
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    source = TokenSource(s3.url, dtype="uint16")
    source[0]
    s3.reset()
    assert source[0]["tokens"].astype("u2").tobytes() == CONTENT
    assert by_obstore(s3) == [not settings] and len(s3.log) == 1
    for content in (CONTENT[::-1], CONTENT[:10], b""):
        s3.put(f"/{s3.bucket}/file.bin", content)
        with pytest.raises(DataError, match="file.bin changed while"):
            source[0]


@pytest.mark.parametrize(("large_bytes", "most"), [(1, 48), (0, 32)])
def test_all_stores_share_a_bound_on_requests(s3, monkeypatch, large_bytes, most):
    monkeypatch.setattr(obstore_client, "_LARGE_BYTES", large_bytes)
    together = threading.Barrier(most, timeout=30)
    inside = []
    counts = []

    def ask_upstream(self, sent, ask=s3_server.Handler.ask_upstream):
        if "Range" in self.headers:
            inside.append(None)
            counts.append(len(inside))
            together.wait()
            inside.pop()
        return ask(self, sent)

    monkeypatch.setattr(s3_server.Handler, "ask_upstream", ask_upstream)
    stores = [store_for(s3.url) for _ in range(most // 4 if large_bytes else most // 2)]
    readers = [threading.Thread(target=read, args=(s3.url, store, 4)) for store in stores]
    for step in (threading.Thread.start, threading.Thread.join):
        for reader in readers:
            step(reader)
    assert max(counts) == most and by_obstore(s3) == [True] * 4 * len(stores)
    assert sum(entry["method"] == "HEAD" for entry in s3.log) == 1


def test_many_buckets_keep_no_more_connections_than_one(s3, monkeypatch):
    def connections():
        ports = [x.raddr[1:] for x in psutil.net_connections() if x.pid == os.getpid()]
        return ports.count((s3.server_port,))

    monkeypatch.setattr(obstore_client, "_REQUESTS_AT_ONCE", 16)
    monkeypatch.setattr(obstore_client, "_clients", weakref.WeakValueDictionary())
    s3.delay = 0.05
    before = connections()
    stores = []
    for number in range(8):
        s3.put(f"/{s3.bucket}{number}", b"")
        s3.put(f"/{s3.bucket}{number}/a", CONTENT)
        stores.append(store_for(s3.url))
        assert read(f"s3://{s3.bucket}{number}/a", stores[-1], 16) == CONTENT[:16]
    assert connections() <= before + 32 and all(by_obstore(s3))


def test_a_cancelled_read_waits_for_no_answer_and_asks_no_more(s3, monkeypatch):
    cancelled = threading.Event()
    released = threading.Event()

    def ask_upstream(self, sent, ask=s3_server.Handler.ask_upstream):
        if "Range" in self.headers:
            cancelled.set()
            released.wait()
        return ask(self, sent)

    monkeypatch.setattr(s3_server.Handler, "ask_upstream", ask_upstream)
    monkeypatch.setattr(obstore_client, "_REQUESTS_AT_ONCE", 4)
    with CancelledBy(cancelled), pytest.raises(CancelledError):
        read(s3.url, count=100)
    released.set()
    assert read(s3.url) == CONTENT[:1] and len(by_obstore(s3)) <= 5


EXIT = """
    import sys, threading
    from dethost.storage.files import store_for
    from dethost.storage.store import Ranges

    def read():
        while True:
            store.read(Ranges.of(sys.argv[1], 256, range(20), [1] * 20))
            begun.set()

    store = store_for(sys.argv[1])
    begun = threading.Event()
    for _ in range(2):
        threading.Thread(target=read, daemon=True).start()
    begun.wait()
"""


def test_a_program_ends_quietly_with_requests_under_way(s3):
    s3.answers = {}
    s3.is_hit = lambda request: request.headers.get("Range") == "bytes=0-0"
    s3.faults = itertools.chain(["stall"], itertools.repeat(None))
    result = run_python(EXIT, s3.url, env={**os.environ, "DETHOST_REMOTE_DEADLINE": "6000"})
    assert not result.stderr and all(by_obstore(s3))


UPLOAD = """
    import sys, tracemalloc
    from dethost.storage.files import store_for

    store = store_for(sys.argv[1])
    store.write(sys.argv[1] + ".small", [b"a", b"b"])
    tracemalloc.start()
    for byte in (b"a", b"b"):
        print(store.create(sys.argv[1], (byte * 2**20 for _ in range(24))))
    print(tracemalloc.get_traced_memory()[1] >> 20)
"""


def test_an_upload_is_streamed_retried_and_replaces_nothing(s3):
    s3.is_hit = lambda request: request.path.endswith("/large")
    s3.faults = iter([503])
    url = f"s3://{s3.bucket}/large"
    first, second, megabytes = run_python(UPLOAD, url).stdout.split()
    assert (first, second) == ("True", "False") and int(megabytes) < 8
    assert store_for(url).read_optional([url, f"{url}.small"]) == [b"a" * 24 * 2**20, b"ab"]


def test_an_upload_whose_chunks_fail_leaves_nothing(s3):
    def chunks():
        yield b"a"
        raise OSError("No space left on device")

    with pytest.raises(DataError, match="cannot be written in .* TMPDIR sets: No space"):
        store_for(s3.url).create(f"{s3.url}.new", chunks())
    assert not s3.log
