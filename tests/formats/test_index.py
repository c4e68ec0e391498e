"""Where indexes are kept, and that no state of them gives a wrong record."""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import s3_server
import tensorflow_datasets as tfds
import writers
from helpers import read_records, run_python, shard_paths

from dethost import DataError, FileSource, TfdsSource, TokenSource
from dethost.formats import index, index_reader, tfrecord
from dethost.storage import cache
from dethost.testing import write_dataset

READ = """if True:
    import sys, numpy, dethost
    source = dethost.TfdsSource(sys.argv[1], "train")
    reader = dethost.sources.source.reader_of(source)
    assert len(set(reader.read(numpy.arange(len(source))).data)) == len(source)
"""


def records(dataset, **options):
    source = TfdsSource(dataset, "train", **options)
    return read_records(source, np.arange(len(source)))


@pytest.fixture(params=["in memory", "on disk"])
def scans(request, monkeypatch, cache_dir):
    """Lists the shards that get scanned, with entries held in memory or looked up in files."""
    if request.param == "on disk":
        monkeypatch.setattr(index_reader, "_MAX_ENTRIES_IN_MEMORY", 0)
    scanned, scan = [], tfrecord.scan
    monkeypatch.setattr(
        tfrecord, "scan", lambda store, shard: scanned.append(shard) or scan(store, shard)
    )
    return scanned


def test_an_index_is_built_once_and_the_data_folder_stays_untouched(copy_of, cache_dir, scans):
    builder = copy_of()
    listing = sorted(pathlib.Path(builder.data_dir).rglob("*"))
    assert records(builder) == records(builder)
    assert len(scans) == len(list(cache_dir.rglob("*.index"))) == 3
    assert sorted(pathlib.Path(builder.data_dir).rglob("*")) == listing


@pytest.mark.parametrize("is_beside", [True, False])
def test_shared_indexes_serve_a_copy_of_the_data(
    copy_of, command, tmp_path, cache_dir, scans, is_beside
):
    builder = copy_of()
    folder = None if is_beside else tmp_path / "indexes"
    assert command("index", builder.data_dir, *["--index-dir", folder] * (not is_beside))[0] == 0
    moved = shutil.copytree(builder.data_dir, tmp_path / "moved", copy_function=shutil.copy)
    scans.clear()
    assert len(records(moved, index_dir=folder)) == 1003
    assert not scans and not cache_dir.exists()


@pytest.mark.parametrize("is_beside", [True, False])
def test_a_stale_index_is_rebuilt_though_size_and_time_are_the_same(
    tmp_path, command, scans, is_beside
):
    def write(ids):
        return write_dataset(tmp_path, {"train": [{"id": n} for n in ids]})

    builder = write([0, 2**40, 1, 2])
    command("index", builder.data_dir) if is_beside else records(builder)
    (path,) = shard_paths(builder)
    before = path.stat()
    write([0, 1, 2**40, 2])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert records(builder) == [
        builder.info.features.serialize_example({"id": n}) for n in (0, 1, 2**40, 2)
    ]


def test_any_corruption_of_an_index_is_mended(small, cache_dir, scans):
    expected, random = records(small), np.random.default_rng(0)
    for attempt in range(120):
        path = sorted(cache_dir.rglob("*.index"))[attempt % 3]
        content = bytearray(path.read_bytes())
        start = random.integers(60 if attempt % 2 else len(content))
        filling = [random.bytes(1), b"\xff" * 24, bytes(24), content[100:124], b""][attempt % 5]
        content[start : start + (len(filling) or len(content))] = filling
        path.write_bytes(content)
        assert records(small) == expected


def test_two_corrupt_indexes_in_one_read_are_both_rebuilt(small, cache_dir, scans):
    expected = records(small)
    offset, checksum, _ = sorted(cache_dir.rglob("*.index"))
    for path, place in [(offset, 40 + 12 * 5 + 7), (checksum, 40 + 12 * 5 + 8)]:
        content = bytearray(path.read_bytes())
        content[place] ^= 0x40
        path.write_bytes(content)
    scans.clear()
    assert records(small) == expected
    assert len(scans) == 2


def test_an_index_that_keeps_vanishing_is_no_damaged_record(small, cache_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index.Index, "entries", lambda *_: None)
        with pytest.raises(DataError, match="does not fit the index.*DETHOST_CACHE_DIR"):
            records(small)
    assert len(set(records(small))) == 1003


@pytest.fixture(params=[20, 21], ids=["equal sizes", "other sizes"])
def namesakes(request, tmp_path):
    """Two folders whose shards have the same names."""
    splits = [
        {"train": [{"id": n} for n in ids]} for ids in (range(20), range(50, 50 + request.param))
    ]
    return [
        write_dataset(tmp_path / name, own, shards=2).data_dir
        for name, own in zip("ab", splits, strict=True)
    ]


@pytest.mark.parametrize("writer", ["one source", "two sources", "command", "command for one"])
def test_shards_of_one_name_share_an_index_dir(namesakes, command, tmp_path, scans, writer):
    folder, both = tmp_path / "indexes", tfds.builder_from_directories(namesakes)
    expected = records(namesakes[0]) + records(namesakes[1])
    shutil.rmtree(tmp_path / "cache")
    if writer == "two sources":
        first, second = (records(own, index_dir=folder) for own in namesakes)
        assert first + second == expected
    elif writer == "command":
        assert all(command("index", own, "-o", folder)[0] == 0 for own in namesakes * 2)
    else:
        if writer == "command for one":
            command("index", namesakes[1], "-o", folder)
        assert records(both, index_dir=folder) == expected
    assert len(list(folder.iterdir())) == 4
    assert len(list(folder.glob("*-of-00002.index"))) == 2
    moved = [shutil.copytree(own, tmp_path / f"moved {n}") for n, own in enumerate(namesakes)]
    scans.clear()
    assert records(tfds.builder_from_directories(moved), index_dir=folder) == expected
    assert not scans and not (tmp_path / "cache").exists()


def test_the_command_mends_an_index_under_its_second_name(namesakes, command, tmp_path, scans):
    folder = tmp_path / "indexes"
    for own in namesakes:
        command("index", own, "-o", folder)
    for path in list(folder.iterdir()):
        if path.name.endswith("00002.index"):
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[:40].ljust(path.stat().st_size))
    corrupt = {path: path.read_bytes() for path in folder.iterdir()}
    expected = records(namesakes[1], index_dir=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == corrupt
    shutil.rmtree(tmp_path / "cache")
    command("index", namesakes[1], "-o", folder)
    scans.clear()
    assert records(namesakes[1], index_dir=folder) == expected and not scans


def test_a_cache_that_is_deleted_during_a_run(small, cache_dir, scans):
    source = TfdsSource(small, "train")
    expected = read_records(source, np.arange(1003))
    shutil.rmtree(cache_dir)
    assert read_records(source, np.arange(1003)) == expected


def test_an_unwritable_cache_costs_one_warning(small, cache_dir, scans, warnings_logged):
    cache_dir.write_text("A file, which not even root can make a folder in.")
    assert len(set(records(small))) == 1003
    (message,) = warnings_logged()
    assert "DETHOST_CACHE_DIR" in message


def test_a_full_cache_costs_one_warning_and_leaves_nothing(small, cache_dir):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
    assert run_python(limit + READ, small.data_dir).stderr.count("DETHOST_CACHE_DIR") == 1
    assert not list(cache_dir.glob("*/*"))


def test_a_process_killed_while_writing_leaves_no_index(small, cache_dir):
    kill = "import os; os.replace = lambda *paths: os.kill(os.getpid(), 9)\n"
    assert run_python(kill + READ, small.data_dir, check=False).returncode == -9
    (partial,) = cache_dir.glob("*/*")
    os.utime(partial, (0, 0))
    assert len(set(records(small))) == 1003
    assert [path.suffix for path in cache_dir.glob("*/*")] == [".index"] * 3


def test_eight_processes_build_at_once(small, cache_dir, scans):
    command = [sys.executable, "-P", "-c", READ, small.data_dir]
    processes = [subprocess.Popen(command) for _ in range(8)]
    assert [process.wait(120) for process in processes] == [0] * 8
    assert len(set(records(small))) == 1003
    assert not scans and len(list(cache_dir.glob("*/*"))) == 3


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_more_shards_than_descriptors(tmp_path, cache_dir, file_format):
    builder = write_dataset(tmp_path, {"train": 300}, shards=150, file_format=file_format)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))\n"
    run_python(limit + READ, builder.data_dir)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory, small):
    """Yields the URL of a folder with an awkward name, and files of every indexed kind in it."""
    root = tmp_path_factory.mktemp("bucket")
    folder = root / "it's $HOME"
    for name in ("a/1.jsonl", "a/b/2.jsonl", "c/3.jsonl", "c/40.jsonl", "raw/5.bin"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writers.jsonl(folder / name, [[len(name)]])
    writers.tfrecord(folder / "raw/6.data", [[1]])
    (folder / "raw/7.tokens").write_bytes(np.array([1, 9, 2, 9], "<u2").tobytes())
    shutil.copytree(small.data_dir, folder / "small/1.0.0")
    with s3_server.serve() as server:
        server.put("/advice", b"")
        for path in filter(pathlib.Path.is_file, root.rglob("*")):
            key = str(path.relative_to(root)).replace(" ", "%20")
            server.put(f"/advice/{key}", path.read_bytes())
        yield f"s3://advice/{folder.name}"


@pytest.fixture
def follow_advice(command, warnings_logged, caplog, monkeypatch, tmp_path, cache_dir):
    """Runs the command that reading prints. Another host must then have nothing to build."""

    def follow(read, read_again=None):
        expected = read()
        (message,) = [each for each in warnings_logged() if "`dethost index" in each]
        program, *words = shlex.split(re.search("`(.*)`", message)[1])
        status, _, error = command(*words)
        assert (program, status) == ("dethost", 0), error
        monkeypatch.setenv("DETHOST_CACHE_DIR", str(tmp_path / "another host"))
        monkeypatch.setattr(index.Index, "build", None)
        np.testing.assert_equal((read_again or read)(), expected)
        return message

    return follow


@pytest.mark.parametrize(
    ("kind", "files", "options"),
    [
        (FileSource, ["a"], {}),
        (FileSource, ["c/?.jsonl"], {}),
        (FileSource, ["c/40.jsonl", "a/**/*.jsonl"], {"index_dir": "my indexes"}),
        (FileSource, ["raw/5.bin"], {"format": "jsonl"}),
        (FileSource, ["raw/*.data"], {"format": "tfrecord"}),
        (TokenSource, ["raw/*.tokens"], {"dtype": "uint16", "eos_id": 9}),
        (TokenSource, ["raw/7.tokens"], {"dtype": ">u2", "bos_id": 9 << 8}),
    ],
)
def test_the_printed_command_shares_the_indexes(bucket, follow_advice, kind, files, options):
    if "index_dir" in options:
        options = {"index_dir": f"{bucket}/{options['index_dir']}"}
    follow_advice(lambda: list(kind([f"{bucket}/{name}" for name in files], **options)))


def test_the_printed_command_for_tfds(bucket, follow_advice):
    follow_advice(lambda: records(f"{bucket}/small"))


def test_the_printed_command_for_a_long_list_on_a_web_server(tmp_path, monkeypatch, follow_advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(index, "_MAX_PRINTED_CHARACTERS", 100)
    for number in range(5):
        writers.jsonl(tmp_path / f"part {number}.jsonl", [[number]])
    with s3_server.serve_files(tmp_path) as server:
        urls = [f"{server.url}/part {number}.jsonl?signature=hunter2" for number in range(5)]
        message = follow_advice(
            lambda: list(FileSource(urls)), lambda: list(FileSource(urls, index_dir=index.FOLDER))
        )
    assert "as index_dir" in message and "part 4" not in message
    assert "hunter2" not in message + next(tmp_path.glob("cache/lists/*")).read_text()


def test_the_printed_command_where_the_cache_cannot_be_written(tmp_path, cache_dir, follow_advice):
    cache_dir.touch()
    writers.jsonl(tmp_path / "a b.jsonl", [[1]])
    follow_advice(lambda: len(FileSource(tmp_path / "*.jsonl")))


@pytest.mark.parametrize("count", [20, 200])
def test_each_new_index_does_not_look_through_the_cache(tmp_path, cache_dir, monkeypatch, count):
    monkeypatch.setattr(cache, "_entries", mock.Mock(wraps=cache._entries))
    for number in range(count):
        writers.jsonl(tmp_path / f"{number}.jsonl", [[number]])
        FileSource(tmp_path / f"{number}.jsonl")
    assert len(list(cache_dir.rglob("*.index"))) == count and cache._entries.call_count <= 2
