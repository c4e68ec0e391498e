"""Listings tell versions, and so answer for many files at once."""

import hashlib
import itertools
import os

import pytest
import s3_server

from dethost import DataError
from dethost.storage.files import store_for
from dethost.storage.store import FOLDER

NAMES = [f"{n:03}.bin" for n in range(120)]


@pytest.fixture(scope="module")
def server():
    with s3_server.serve() as proxy:
        proxy.put("/listed", b"")
        for name in [*NAMES, "050/a", "050/b/c", "050/b/", "050//d"]:
            proxy.put(f"/listed/data/{name}", name.encode())
        yield proxy


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "20")
    server.reset()
    return server


def urls(names):
    return [f"s3://listed/data/{name}" for name in names]


def one_by_one(paths):
    return [store_for(path).stat_if_exists([path])[0] for path in paths]


def test_a_listed_version_is_the_hash_of_the_quoted_etag(s3):
    """Indexes and prepared folders store it."""
    etag = f'"{hashlib.md5(b"007.bin").hexdigest()}"'
    tag = int.from_bytes(hashlib.sha256(etag.encode()).digest()[:8], "little")
    children = store_for("s3://listed").children("s3://listed/data")
    assert children["007.bin"] == (7, tag, 0, 0, False) == one_by_one(urls(["007.bin"]))[0]
    assert children["050"] == FOLDER and len(children) == 121


def test_all_files_below_a_folder_take_one_listing(s3, tmp_path):
    found = store_for("s3://listed").descendants("s3://listed/data/050/")
    assert sum("list-type" in entry["path"] for entry in s3.log) == 1
    assert found == dict(zip(["a", "b/c"], one_by_one(urls(["050/a", "050/b/c"])), strict=True))
    with pytest.raises(DataError, match="nothing is missing"):
        store_for("s3://listed").descendants("s3://listed/nothing")
    assert store_for(str(tmp_path)).descendants(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("names", "most"),
    [
        (NAMES, 8),
        (NAMES[95:][::-1], 3),
        ([*NAMES[40:60], "050", "045.absent", "059.bin.absent", NAMES[41]], 3),
        ([f"absent-{n}" for n in range(100)], 1),
        (NAMES[::7], 2 + len(NAMES[::7])),
    ],
)
def test_many_files_of_a_folder_are_looked_up_in_its_listing(s3, names, most):
    versions = store_for("s3://listed").stat_if_exists(urls(names))
    assert len(s3.log) <= most
    assert versions[-24:] == one_by_one(urls(names[-24:]))


def test_a_file_that_is_not_listed_is_named(s3):
    with pytest.raises(DataError, match="data/010.gone is missing"):
        store_for("s3://listed").stat(urls([*NAMES[:20], "010.gone"]))


def test_without_the_right_to_list_each_file_is_asked_for(s3):
    expected = one_by_one(urls(NAMES[:16]))
    s3.may_list = False
    assert store_for("s3://listed").stat(urls(NAMES[:16])) == expected


def test_a_listing_that_keeps_failing_ends_at_the_deadline(s3, monkeypatch):
    monkeypatch.setenv("DETHOST_REMOTE_DEADLINE", "1")
    s3.is_hit = lambda _: True
    s3.faults = itertools.repeat(503)
    with pytest.raises(DataError, match="still failing after 1 s"):
        store_for("s3://listed").stat(urls(NAMES))
    assert not any(entry["method"] == "HEAD" for entry in s3.log)


def test_a_listing_with_other_etags_tells_no_versions(s3, monkeypatch):
    def ask_upstream(self, sent, ask=s3_server.Handler.ask_upstream):
        status, headers, body = ask(self, sent)
        return status, headers, body.replace(b'<ETag>"', b"<ETag>x").replace(b"&quot;", b"xxxxxx")

    monkeypatch.setattr(s3_server.Handler, "ask_upstream", ask_upstream)
    store = store_for("s3://listed")
    assert store.children("s3://listed/data/050") == {"a": None, "b": FOLDER}
    assert store.stat(urls(NAMES[:16])) == one_by_one(urls(NAMES[:16]))


def test_a_local_listing_follows_links(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for name in ("folder", "file", "nowhere"):
        os.symlink(tmp_path / name, tmp_path / f"to {name}")
    children = store_for(str(tmp_path)).children(str(tmp_path))
    assert {x for x in children if children[x] == FOLDER} == {"folder", "to folder", "to nowhere"}
