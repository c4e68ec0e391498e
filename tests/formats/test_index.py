"""Where TFRecord indexes are kept, and that no state of them gives a wrong record."""

import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import read_records, run_python, shard_paths

from dethost import DataError, TfdsSource
from dethost.formats import index, index_reader, tfrecord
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
