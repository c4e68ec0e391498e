"""`prepare` on workers, on clusters, with rivals, and when things fail."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import s3_server
from helpers import numbers, open_files, run_python

import dethost
from dethost import DataError, FileSource
from dethost.errors import ArgumentError, ExampleError, WorkerError
from dethost.sources import prepare
from dethost.sources.prepare_shard import Report
from dethost.util.threads import ThreadPool

FUNCTION = """
import numpy as np
def spread(example):
    for turn in range(example["id"] % 3):
        yield {"tokens": np.arange(example["id"] % 50 + turn, dtype="u2"), "text": str(turn)}
"""
PROGRAM = f"""
import os, resource, signal, sys, time
import dethost
{FUNCTION}
source = dethost.ArraySource({{"id": np.arange(200)}})
"""
exec(FUNCTION, _names := {"__name__": "__main__"})
spread = _names["spread"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    numbers(200).prepare(folder := tmp_path_factory.mktemp("expected"), spread)
    return contents(folder)


@pytest.fixture
def on_workers(monkeypatch):
    monkeypatch.setattr(prepare, "_worker_count", lambda *_: 2)


def test_threads_and_workers_write_the_same_bytes(tmp_path, expected, on_workers):
    children = psutil.Process().children()
    numbers(200).prepare(tmp_path / "workers", spread)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        numbers(200).prepare(tmp_path / "threads", spread, executor=threads)
    assert contents(tmp_path / "workers") == contents(tmp_path / "threads") == expected
    new = [x.cmdline() for x in psutil.Process().children() if x not in children]
    assert all("resource_tracker" in " ".join(words) for words in new)


def test_a_large_job_runs_on_workers_and_a_small_one_here(tmp_path, warnings_logged):
    assert set(numbers(500).prepare(tmp_path / "a", lambda _: os.getpid())) == {os.getpid()}
    assert not warnings_logged()
    if len(os.sched_getaffinity(0)) > 1:
        assert os.getpid() not in numbers(10_000).prepare(tmp_path / "b", lambda _: os.getpid())
        assert "two different results" in warnings_logged()[0]


def test_a_dask_cluster(tmp_path, expected):
    code = f"""{PROGRAM}
import distributed
with distributed.LocalCluster(
    n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
    worker_dashboard_address="127.0.0.1:0", scheduler_kwargs={{"dashboard_address": "127.0.0.1:0"}},
) as cluster, distributed.Client(cluster) as client:
    folder, executor = sys.argv[1], client.get_executor()
    source.prepare(folder, spread, executor=executor)
    pids = source.prepare(folder + "-pids", lambda _: os.getpid(), executor=executor)
    assert set(pids) <= set(client.run(os.getpid).values())
    try:
        source.prepare(folder + "-bad", lambda e: 1 // int(e["id"] - 198), executor=executor)
    except dethost.Error as error:
        print(error)
"""
    assert "At index 198: prepare's function raised" in run_python(code, tmp_path / "a").stdout
    assert contents(tmp_path / "a") == expected


def test_what_goes_wrong_in_workers(tmp_path, on_workers, warnings_logged):
    with pytest.raises(ExampleError, match="At index 198") as raised:
        numbers(200).prepare(tmp_path / "a", lambda e: 1 // int(e["id"] - 198))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(WorkerError, match=r"worker died.*SIGKILL.*call prepare again"):
        numbers(200).prepare(
            tmp_path / "b", lambda e: os.kill(os.getpid(), 9) if e["id"] == 198 else e
        )
    assert len(numbers(200).prepare(tmp_path / "b")) == 200
    lock = threading.Lock()
    assert len(numbers(200).prepare(tmp_path / "c", lambda e: lock and e)) == 200
    assert "function > lock" in warnings_logged()[0]
    with (
        concurrent.futures.ProcessPoolExecutor(1) as pool,
        pytest.raises(ArgumentError, match="lock"),
    ):
        numbers(200).prepare(tmp_path / "d", lambda e: lock and e, executor=pool)


def test_threads_that_share_a_buffer(tmp_path):
    buffer = np.zeros(50_000, np.int64)

    def refill(example):
        buffer[:] = example["id"]
        return {"x": buffer}

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        stored = numbers(200).prepare(tmp_path, refill, executor=threads)
    assert [set(np.unique(example["x"])) for example in stored] == [{n} for n in range(200)]


def test_killed_at_each_kind_of_step(tmp_path, expected):
    """A child dies at the n-th thing that it does to a file, and the next goes on from there."""
    code = f"""{PROGRAM}
import pathlib
def finished(folder):
    paths = pathlib.Path(folder).glob("*")
    return {{p.name: (p.stat().st_ino, p.read_bytes()) for p in paths if p.suffix != ".partial"}}

def killed(folder, count):
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    left = [count]
    def hook(event, args):
        if event in ("open", "os.link", "os.remove", "os.mkdir") and folder in str(args[0]):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    source.prepare(folder, spread)
    os._exit(0)

kills = 0
for first in range(1, 9):
    folder, count, before = f"{{sys.argv[1]}}/{{first}}", first, {{}}
    while killed(folder, count):
        kills, count, now = kills + 1, count + 3, finished(folder)
        assert before.items() <= now.items()
        before = now
        try:
            opened = dethost.FileSource(folder)
        except dethost.Error:
            continue
        assert len(list(opened)) == 199
    source.prepare(folder, spread)
print(kills)
"""
    assert int(run_python(code, tmp_path).stdout) > 60
    for folder in tmp_path.iterdir():
        assert contents(folder) == expected


def test_workers_end_with_a_killed_caller(tmp_path):
    code = f"""{PROGRAM}
dethost.sources.prepare._worker_count = lambda *_: 2
def slow(example, parent=os.getpid()):
    if os.getpid() != parent:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)
    return example
source.prepare(sys.argv[1], slow)
"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as caller:
        pids = [int(caller.stdout.readline()) for _ in range(2)]
        caller.send_signal(signal.SIGKILL)
        assert len(set(pids)) == 2 and caller.stdout.read() == b""
    assert len(numbers(200).prepare(tmp_path)) == 200


def three_at_once(place, function="spread"):
    code = f"""{PROGRAM}
calls = []
def slow(example):
    calls.append(time.sleep(0.005))
    return {function}(example)
print(flush=True), sys.stdin.read()
assert len(list(source.prepare(sys.argv[1], slow))) == 199
print(len(calls))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    callers = [subprocess.Popen([sys.executable, "-c", code, place], **pipes) for _ in range(3)]
    for caller in callers:
        caller.stdout.readline()
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = list(threads.map(subprocess.Popen.communicate, callers))
    assert [caller.returncode for caller in callers] == [0] * 3, results
    return [int(output) for output, _ in results]


def test_three_callers_share_the_work(tmp_path, expected):
    calls = three_at_once(tmp_path)
    assert contents(tmp_path) == expected
    assert sum(calls) < 2 * 200 + 6 * 36


def test_the_loser_of_a_race_compares_and_replaces_nothing(tmp_path):
    def rival(example):
        if example["id"] == 50 and not before:
            before.append(numbers(200).prepare(tmp_path))
            before.append(contents(tmp_path))
            return {"id": -1}
        return example

    before = []
    with pytest.raises(DataError, match=r"shard-00007.* came out in two ways.* 49 to 55"):
        numbers(200).prepare(tmp_path, rival)
    assert contents(tmp_path) == before[1]


def test_a_file_system_without_links(tmp_path, expected, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    numbers(200).prepare(tmp_path, spread)
    assert contents(tmp_path) == expected


def test_a_file_system_without_nameless_files(tmp_path):
    """A mounted bucket fails on a file that is open and has no name."""

    def look(example):
        assert not [x for x in open_files().values() if str(tmp_path) in x and "deleted" in x]
        seen.update(x for x in open_files().values() if str(tmp_path) in x)
        return np.zeros(5 << 20, "u1")

    seen = set()
    assert len(numbers(2).prepare(tmp_path, look)) == 2 and len(seen) == 2
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("shards", [100, 1000])
def test_scheduling_looks_at_each_future_a_few_times(shards):
    class Counted(concurrent.futures.Future):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    def slot(number):
        return futures.setdefault(number, Counted())

    futures, looks = {}, []
    slot(0).set_result(Report(True))
    for number, _ in prepare._schedule([slot] * shards, list(range(shards)), True, list):
        slot(number + 1).set_result(Report(True))
    assert len(futures) == shards + 1 and len(looks) < 30 * shards


def test_a_caller_lists_what_others_have_written_rather_than_ask_for_each():
    def slot(number):
        asked.append(number)
        return ThreadPool(0).submit(Report)

    asked = []
    reports = prepare._schedule([slot], list(range(50_000)), False, lambda _: [])
    assert sorted(number for number, _ in reports) == list(range(50_000)) and len(asked) <= 50


@pytest.mark.parametrize("limit", [100, 3000, 6000, 5 << 20])
def test_a_full_disk(tmp_path, limit):
    """A limit on a file's size fails a write halfway, as a full disk does, and needs no mount."""
    code = f"""{PROGRAM}
def grow(example):
    return np.zeros(6 << 20 if example["id"] == 199 else 8 * example["id"], "u1")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, resource.RLIM_INFINITY))
try:
    source.prepare(sys.argv[1], grow)
except dethost.DataError as error:
    print(error, len(os.listdir(sys.argv[1])))
assert not [name for name in os.listdir(sys.argv[1]) if "partial" in name]
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
assert list(map(len, source.prepare(sys.argv[1], grow))) == [*range(0, 8 * 199, 8), 6 << 20]
"""
    output = run_python(code, tmp_path).stdout
    assert str(tmp_path) in output and "cannot be written" in output
    assert (int(output.split()[-1]) > 1) == (limit > 4000)


def test_on_s3(tmp_path, expected):
    import fsspec

    with s3_server.serve() as s3:
        s3.put("/prepared", b"")
        s3.is_hit = lambda request: request.command == "PUT"
        s3.faults = iter([None, None, 503, "reset", None, "cut", None, 403])
        with pytest.raises(DataError, match=r"s3://prepared/a/shard.* cannot be written"):
            numbers(200).prepare("s3://prepared/a/", spread)
        s3.reset()
        source = numbers(200).prepare("s3://prepared/a", spread)
        assert len([entry for entry in s3.log if entry["method"] == "PUT"]) < 29
        three_at_once("s3://prepared/b")
        for name in "ab":
            stored = fsspec.filesystem("s3").cat(f"prepared/{name}/*")
            assert {os.path.basename(path): x for path, x in stored.items()} == expected
        assert (
            source.identity == FileSource("s3://prepared/b").identity and len(list(source)) == 199
        )
        folder = dethost.formats.prepared_folder.Folder("s3://prepared/a")
        assert not folder.store.create(folder.path("dethost_header.json"), [b"other"])
        assert folder.header().size == 200
        for name in ("why?", "all*", "a?b=c"):
            numbers(2).prepare(f"s3://prepared/{name}")
            assert list(FileSource(f"s3://prepared/{name}")) == [{"id": 0}, {"id": 1}]
        with pytest.raises(DataError, match="no such bucket"):
            numbers(3).prepare("s3://absent/a")
