"""Indexing on all cores and on Dask, and going on where the last run has stopped."""

import multiprocessing
import os
import shutil
import signal
import socket
import sys

import pytest
import writers
from helpers import run_python
from writers import corpus, documents_of

from dethost import DataError, FileSource
from dethost.errors import WorkerError
from dethost.formats import index, indexing, jsonl
from dethost.util import processes

needs_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="takes two cores")


@pytest.fixture
def files(tmp_path, cache_dir):
    return writers.write("jsonl", tmp_path / "data", corpus(60), files=6)[0]


@pytest.fixture
def scans(monkeypatch):
    """Lists the files that this process scans."""
    scanned = []
    chunks = jsonl._chunks
    monkeypatch.setattr(
        jsonl, "_chunks", lambda *args: scanned.append(args[1].path) or chunks(*args)
    )
    return scanned


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_small_job_starts_no_process(files, command, monkeypatch):
    monkeypatch.delattr(processes, "new_pool")
    assert len(FileSource(files)) == 60 and command("index", *files)[0] == 0


@needs_cores
def test_workers_write_the_same_bytes(files, command, scans, tmp_path, monkeypatch):
    command("index", *files, "-o", tmp_path / "alone")
    scans.clear()
    monkeypatch.setattr(index, "TASK_BYTES", 1)
    command("index", *files, "-o", tmp_path / "together")
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")
    assert documents_of(FileSource(files)) == corpus(60)
    assert not scans and not multiprocessing.active_children()


@needs_cores
def test_workers_report_the_first_bad_file(files, monkeypatch):
    monkeypatch.setattr(index, "TASK_BYTES", 1)
    for path in files[2:]:
        path.write_text("[1]\n")
    with pytest.raises(DataError, match=f"{files[2].name} is not JSON Lines"):
        FileSource(files)


@needs_cores
def test_a_dead_worker_is_an_error_and_a_worker_starts_no_others():
    assert list(processes.map_on_workers(processes.worker_count, [2, 2], 2)) == [1, 1]
    with pytest.raises(WorkerError, match=r"SIGKILL.*LOKY_MAX_CPU_COUNT"):
        list(processes.map_on_workers(signal.raise_signal, [signal.SIGKILL] * 2, 2))


def test_a_second_run_does_only_what_is_not_current(files, command, scans):
    folder = files[0].parent
    command("index", folder)
    expected = contents(folder / "dethost_index")
    first, second, *_ = sorted(folder.glob("dethost_index/*.index"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-20] + bytes(20))
    scans.clear()
    assert "Wrote 2 indexes" in command("index", folder)[1]
    assert scans == list(map(str, files[:2])) and contents(folder / "dethost_index") == expected
    scans.clear()
    writers.jsonl(files[4], corpus(3))
    shutil.copy(files[5], folder / "z.jsonl")
    assert "5 others were up to date" in command("index", folder)[1]
    assert scans == [str(files[4]), str(folder / "z.jsonl")]


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_run_keeps_its_work(files, command, scans, monkeypatch, is_killed):
    monkeypatch.setattr(index, "TASK_BYTES", 1)
    monkeypatch.setattr(processes, "worker_count", lambda _: 1)
    chunks = jsonl._chunks
    with monkeypatch.context() as patch:

        def interrupt(store, shard):
            if len(scans) < 4:
                return chunks(store, shard)
            if is_killed:  # It gets no chance to write.
                patch.setattr(indexing.Catalogs, "write", lambda *_: [])
            raise KeyboardInterrupt

        patch.setattr(jsonl, "_chunks", interrupt)
        patch.setattr(indexing, "_SAVE_SECONDS", -1 if is_killed else 60)
        assert command("index", files[0].parent)[0] == 130
    assert "Wrote 2 indexes" in command("index", files[0].parent)[1]
    assert scans == list(map(str, files))


def test_a_dask_cluster_writes_the_same_bytes(files, command, tmp_path):
    writers.write("parquet", tmp_path / "tables", corpus(60))
    for name in ("data", "tables"):
        command("index", tmp_path / name, "-o", tmp_path / "alone")
    (tmp_path / "bad.jsonl").write_text("[1]\n")
    code = """
import os, sys, distributed
from dethost import cli
from dethost.formats import index, parquet
index.Index.build = parquet._read_footers = None
os.chdir(sys.argv[1])
with distributed.LocalCluster(
    n_workers=1, host="127.0.0.1", dashboard_address=None, worker_dashboard_address="127.0.0.1:0",
    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
) as cluster:
    for name in ("data", "tables", "bad.jsonl"):
        print(cli.main(["index", name, "-o", "dask", "--dask", cluster.scheduler_address]))
"""
    result = run_python(code, tmp_path)
    assert result.stdout.endswith("0\n2\n") and "bad.jsonl is not JSON Lines" in result.stderr
    assert contents(tmp_path / "dask") == contents(tmp_path / "alone")


def test_without_a_scheduler_or_dask_the_command_says_so(files, command, monkeypatch):
    import dask

    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{unused.getsockname()[1]}", ""):
            status, _, error = command("index", *files, "--dask", address)
            assert status == 2 and "No Dask scheduler answers" in error
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install" in command("index", *files, "--dask", "tcp://127.0.0.1:1")[2]
