"""Opening from the catalog that `dethost index` writes."""

import contextlib
import gzip
import json
import os
import pathlib
import re
import shlex
import shutil
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import s3_server
import writers
from writers import corpus, documents_of

import dethost
from dethost import DataError, FileSource, Loader, TokenSource
from dethost.formats import catalog, parquet, registry
from dethost.formats.base import Description
from dethost.sources.source import reader_of
from dethost.storage import files as storage

SAMPLE = pathlib.Path(__file__).with_name("catalog-1")
EOS = "--eos-id", writers.EOS


def raw(documents):
    return [bytes(np.array(tokens, "<u2")) for tokens in documents]


def rows(path, documents):
    np.save(path, np.array([tokens[:2] for tokens in documents], np.uint16))


# The suffix, the writer, what opens the files, and the command's flags.
KINDS = {
    "jsonl": (".jsonl", writers.jsonl, FileSource, ()),
    "gzip": (".json.gz", writers.jsonl, FileSource, ()),
    "parquet": (".parquet", writers.parquet, FileSource, ()),
    "array_record": (
        ".arrayrecord",
        lambda p, x: writers.array_record(p, raw(x), bytes),
        FileSource,
        (),
    ),
    "megatron": (".bin", lambda p, x: writers.megatron(p, x, sentence=99), TokenSource, ()),
    "sentences": (".bin", writers.megatron, TokenSource, ()),
    "bare": (
        ".bin",
        writers.bare,
        lambda x, **k: TokenSource(x, dtype="u2", **k),
        ("--dtype", "u2"),
    ),
    "eos": (".bin", *writers.LAYOUTS["bare"][1:], (*EOS, "--dtype", "uint16")),
    "bos": (".npy", writers.npy, lambda x, **k: TokenSource(x, bos_id=20, **k), ("--bos-id", 20)),
    "npy": (".npy", rows, TokenSource, ()),
}


def write(kind, folder, names="abc", count=20):
    suffix, writer, opener, flags = KINDS[kind]
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writer(folder / f"{name}{suffix}", corpus(count, count * number))
    return opener, flags


def all_of(source):
    reader = reader_of(source)
    return list(source), reader.identity, reader.fingerprint, reader.facts.example_bytes


@pytest.fixture
def folder(tmp_path, cache_dir):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def touched(monkeypatch):
    """Lists the local files of which any byte is read."""
    paths = []
    read = storage.LocalStore.read
    monkeypatch.setattr(
        storage.LocalStore,
        "read",
        lambda self, ranges: (
            paths.extend(ranges.paths[n] for n in ranges.files) or read(self, ranges)
        ),
    )
    return paths


def follow(command, message):
    _, *words = shlex.split(re.search("`(.*)`", message)[1])
    status, _, error = command(*words)
    assert status == 0, error


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_beside", [True, False])
def test_a_catalog_gives_the_same_source_without_reading_a_file(
    kind, is_beside, folder, command, touched, cache_dir, warnings_logged
):
    opener, flags = write(kind, folder, ["a", "b", "deep/c"])
    expected = all_of(opener(folder))
    shutil.rmtree(cache_dir, ignore_errors=True)
    options = {} if is_beside else {"index_dir": folder.with_name("indexes")}
    assert (
        "the catalog" in command("index", folder, *flags, *(f"-o{x}" for x in options.values()))[1]
    )
    touched.clear()
    source = opener(folder, **options)
    assert not touched
    np.testing.assert_equal(all_of(source), expected)
    assert not warnings_logged() and not cache_dir.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_named_and_read_anew(kind, folder, command, warnings_logged):
    opener, flags = write(kind, folder)
    command("index", folder, *flags)
    write(kind, folder, "b", count=7)
    write(kind, folder.with_name("plain"), "abc")
    write(kind, folder.with_name("plain"), "b", count=7)
    expected = all_of(opener(folder.with_name("plain")))
    np.testing.assert_equal(all_of(opener(folder)), expected)
    (message,) = [x for x in warnings_logged() if "indexed" in x]
    assert re.search(r"changed or copied.*data/b\.", message)
    follow(command, message)
    np.testing.assert_equal(all_of(opener(folder)), expected)
    assert [x for x in warnings_logged() if "indexed" in x] == [message]


def test_an_edit_whose_size_and_time_were_put_back_is_noticed(folder, command):
    np.save(folder / "a.npy", np.arange(12).reshape(3, 4))
    command("index", folder)
    before = (folder / "a.npy").stat()
    while (folder / "a.npy").stat().st_ctime_ns == before.st_ctime_ns:
        np.save(folder / "a.npy", np.arange(12).reshape(4, 3))
        os.utime(folder / "a.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(TokenSource(folder)) == 4


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("jsonl", ""), ("parquet", "*/*.parquet"), ("megatron", "**/*.idx"), ("eos", "y")],
)
def test_a_missing_file_is_an_error_until_the_advice_is_followed(kind, pattern, folder, command):
    opener, flags = write(kind, folder, ["x/a", "y/b", "y/c"])
    command("index", folder, *flags)
    count = len(opener(folder / pattern))
    for path in folder.glob("y/c.*"):
        path.unlink()
    assert len(opener(folder / "x")) == len(opener(folder / "y/b.*")) == 20
    assert len(opener(sorted(folder.glob("*/?.*")))) == 40
    with pytest.raises(DataError, match=r"y/c\.\w+.* is missing") as error:
        opener(folder / pattern)
    follow(command, str(error.value))
    assert len(opener(folder / pattern)) == count - 20


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "eos"])
def test_a_file_that_was_emptied_counts_as_missing(kind, folder, command):
    opener, flags = write(kind, folder, ["a", "b", "c"])
    command("index", folder, *flags)
    next(folder.glob("b.*")).write_bytes(b"")
    with pytest.raises(DataError, match=r"b\.\w+.* is missing or empty") as error:
        opener(folder)
    follow(command, str(error.value))
    assert len(opener(folder)) == 40


def test_subsets_deliveries_and_separate_runs_find_their_entries(folder, command, touched):
    write("parquet", folder, [f"{n}/deep/{x}" for n in range(10) for x in "ab"], count=2)
    command("index", folder / "*/*/a.parquet")
    command("index", folder / "*/*/b.parquet")
    write("parquet", folder, ["new/a", "new/b"], count=3)
    touched.clear()
    assert len(FileSource(folder)) == 46
    assert {os.path.dirname(path) for path in touched} == {str(folder / "new")}
    command("index", folder / "new")
    touched.clear()
    assert len(FileSource(folder / "**/*.parquet")) == 46
    assert len(FileSource(folder / "3/deep")) == 4
    assert len(FileSource(sorted(folder.glob("*/deep/a.parquet")))) == 20
    assert len(FileSource([folder / "new/a.parquet"] * 2)) == 6
    command("index", folder)
    assert not touched


def test_a_folder_that_was_indexed_alone_is_not_emptied_in_silence(folder, command):
    write("parquet", folder, ["old/a", "new/b"])
    command("index", folder / "old", folder / "new")
    (folder / "new/b.parquet").unlink()
    with pytest.raises(DataError, match=r"new/b\.parquet is missing") as error:
        FileSource(folder / "*/*.parquet")
    follow(command, str(error.value))
    assert len(FileSource(folder)) == 20


def test_a_copy_opens_and_says_how_to_become_cheap(folder, command, touched, warnings_logged):
    write("jsonl", folder)
    command("index", folder)
    copy = shutil.copytree(folder, folder.with_name("a copy"))
    assert documents_of(FileSource(copy)) == corpus(60)
    follow(command, *warnings_logged())
    touched.clear()
    assert len(FileSource(copy)) == 60 and not touched


def outcome(opener, caplog):
    caplog.clear()
    try:
        return all_of(opener()), caplog.messages
    except dethost.Error as error:
        return repr(error)


def test_any_columns_give_the_same_types_warnings_and_refusals(
    folder, command, caplog, monkeypatch
):
    tables = [
        {"n": pyarrow.array([1], "int8"), "text": ["a" * 999], "odd": [1], "label": [0]},
        {"text": ["b"], "n": [2**40], "more": [[{"x": 1}]], "odd": ["1"], "label": [0]},
    ]
    for name, columns in zip("ab", tables, strict=True):
        labels = json.dumps({"info": {"features": {"label": {"names": [name]}}}})
        table = pyarrow.table(columns, metadata={"huggingface": labels})
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
    choices = None, ["n"], ["more", "n"], ["odd"], ["label"], ["absent"], ["text"]
    openers = [lambda x=x: FileSource(folder, columns=x) for x in choices]
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "MAX_GROUP_BYTES", 900)
        expected = [outcome(opener, caplog) for opener in openers]
    assert [type(x) for x in expected] == [str, tuple, tuple, str, str, str, str]
    command("index", folder)
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 900)
    np.testing.assert_equal([outcome(opener, caplog) for opener in openers], expected)


def test_any_dtype_gives_the_same_warnings_and_refusals(folder, command, caplog):
    tokens = np.random.default_rng(0).integers(50_000, size=3000).astype("<u4")
    tokens.tofile(folder / "whole.bin")
    tokens[:100].tofile(folder / "part.bin")
    openers = [lambda x=x: TokenSource(folder, dtype=x) for x in ("u2", "u4", None)]
    expected = [outcome(opener, caplog) for opener in openers]
    assert [len(messages) for _, messages in expected[:2]] == [2, 1]
    for dtype in ("u2", "u4"):
        command("index", folder, "--dtype", dtype)
        np.testing.assert_equal([outcome(opener, caplog) for opener in openers], expected)


def test_a_damaged_catalog_is_not_used_and_a_newer_one_is_refused(folder, command, caplog):
    write("parquet", folder)
    command("index", folder)
    (path,) = folder.glob("dethost_index/*")
    sound = path.read_bytes()
    flipped = [
        sound[:n] + bytes([sound[n] ^ 4]) + sound[n + 1 :] for n in range(10, len(sound), 29)
    ]
    for content in [b"", sound[:-1], *flipped]:
        with contextlib.suppress(OSError, EOFError, zlib.error):
            if gzip.decompress(content) == gzip.decompress(sound):
                continue  # The bit chose between two equal stretches of earlier text.
        path.write_bytes(content)
        caplog.clear()
        assert len(FileSource(folder)) == 60 and "is damaged" in caplog.text
    command("index", folder)
    assert path.read_bytes() == sound
    path.write_bytes(gzip.compress(b'{"version": 2}'))
    with pytest.raises(dethost.Error, match=r"catalog .* version 2.*upgrade"):
        FileSource(folder)


def test_where_no_catalog_can_be_written_the_command_warns(folder, command, warnings_logged):
    write("parquet", folder)
    (folder / "dethost_index").touch()
    assert command("index", folder / "*.parquet")[0] == 0
    assert "--index-dir" in warnings_logged()[0]


def test_a_server_without_versions_is_never_trusted(folder, command):
    np.save(folder / "a.npy", np.arange(12).reshape(3, 4))
    indexes = folder.with_name("indexes")
    with s3_server.serve_files(folder, tells_time=False) as server:
        assert "the catalog" in command("index", f"{server.url}/a.npy", "-o", indexes)[1]
        np.save(folder / "a.npy", np.arange(12).reshape(4, 3))
        assert len(TokenSource(f"{server.url}/a.npy", index_dir=indexes)) == 4


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "megatron", "eos", "npy"])
def test_the_stored_sample_is_read(kind, tmp_path, cache_dir, touched, monkeypatch):
    """Versions of files do not survive a checkout, so the sample's stamps hold only sizes."""
    folder = shutil.copytree(SAMPLE / kind, tmp_path / kind)
    opener = KINDS[kind][2]
    monkeypatch.setattr(catalog, "_stamp", lambda shard: f"{shard.size:x}")
    source = opener(folder)
    assert not touched
    shutil.rmtree(folder / "dethost_index")
    np.testing.assert_equal(all_of(source), all_of(opener(folder)))


@pytest.fixture(scope="module")
def server():
    with s3_server.serve() as proxy:
        yield proxy


def requests_of(server, function):
    server.reset()
    return function(), [entry["path"] for entry in server.log]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "megatron", "eos", "npy"])
def test_a_bucket_is_asked_for_no_file_before_its_rows(kind, folder, server, command, monkeypatch):
    monkeypatch.setattr(storage, "_MAX_TABLE_BYTES_IN_MEMORY", 0)
    opener, flags = write(kind, folder, [f"{n % 4}/part{n}" for n in range(12)])
    url = server.upload_tree(folder, kind + "-opened")
    assert command("index", url, *flags)[0] == 0
    source, paths = requests_of(server, lambda: opener(url))
    assert len(paths) <= 10 and sum("part" in path for path in paths) <= 1
    indices = np.arange(0, 240, 20)
    _, paths = requests_of(server, lambda: reader_of(source).read(indices))
    assert len(paths) <= 3 * len(indices)
    assert documents_of(source) == documents_of(opener(folder))


@pytest.mark.parametrize("kind", ["megatron", "eos"])
def test_packing_takes_one_request_for_each_file(kind, folder, server, command):
    opener, flags = write(kind, folder, "abcdef")
    url = server.upload_tree(folder, kind + "-packed")
    command("index", url, *flags)
    source = opener(url)
    packed, paths = requests_of(server, lambda: source.pack(64))
    assert len(paths) == 6
    np.testing.assert_equal(list(packed), list(opener(folder).pack(64)))


def test_thousands_of_files_in_many_folders_cost_a_listing(
    folder, server, command, warnings_logged
):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    write("parquet", folder, "a")
    command("index", folder)
    (entry,) = catalog.Catalogs(*registry.find_files([str(folder)], None), None).current.values()
    server.put("/thousands", b"")
    content = (folder / "a.parquet").read_bytes()
    for n in range(2000):
        backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        backend.put_object("thousands", f"web/{n % 200}/{n}.parquet", content)
    glob = "s3://thousands/web/**/*.parquet"
    listing = registry.find_files([glob], None)
    catalogs = catalog.Catalogs(*listing, None)
    catalogs.warn_of_cost()
    assert "2000 of the files in s3://thousands/web. So" in warnings_logged()[0]
    description = Description(entry.values, entry.common)
    catalogs.write({shard.path: catalog.Entry.of(shard, description) for shard in listing.shards})

    def loader():
        source = FileSource(glob)
        return Loader(source, global_batch_size=512, seed=0, padding=writers.PADDING)

    opened, paths = requests_of(server, loader)
    assert len(opened.source) == 40_000 and len(paths) <= 20 + 2000 / 500
    _, paths = requests_of(server, lambda: FileSource("s3://thousands/web/*/*.parquet"))
    assert len(paths) <= 20


def test_tfds_takes_the_names_in_an_index_dir_from_a_catalog(tmp_path, server, command, cache_dir):
    builder = dethost.testing.write_dataset(tmp_path / "data", {"train": 32}, shards=32)
    url = server.upload(builder.data_dir, "tfds-catalog")
    command("index", url, "-o", "s3://tfds-catalog/indexes")
    assert (
        "32 others were up to date" in command("index", url, "-o", "s3://tfds-catalog/indexes")[1]
    )
    source = dethost.TfdsSource(url, "train", index_dir="s3://tfds-catalog/indexes")
    _, paths = requests_of(server, lambda: reader_of(source).read(np.arange(32)))
    assert len(paths) < 3 * 32
