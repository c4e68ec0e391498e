"""Reading beside a busy Python thread."""

import itertools
import os
import threading
import types
from unittest import mock

import pytest
from helpers import alone, assert_identical, contention, shard_paths

import dethost
from dethost import gil
from dethost.storage import calls
from dethost.storage.stores import LocalStore, Ranges


@pytest.fixture
def contended(monkeypatch):
    monkeypatch.setattr(gil, "contention", contention(high=True, lasting=True))
    monkeypatch.setattr(calls, "_holding", calls.HoldingCalls())


def loader(builder):
    return dethost.Loader(
        dethost.TfdsSource(builder, "train"), global_batch_size=16, seed=0, num_epochs=2
    )


def test_only_a_streak_of_probes_makes_contention_lasting(monkeypatch):
    own, seen = gil.Contention(), []
    for now, mark in zip([0, 1, 2, 3, 4, 5, 6, 7, 20], "-xx-xxx--", strict=True):
        monkeypatch.setattr(gil, "time", mock.Mock(**{"perf_counter.return_value": now}))
        monkeypatch.setattr(gil, "_waits_for_gil", mock.Mock(return_value=mark == "x"))
        seen.append("lasting" if own.is_high() and own.is_lasting() else own.is_high())
    assert seen == [False, *[True] * 5, "lasting", "lasting", False]


def test_beside_a_busy_thread_no_record_hands_over_the_gil(small, monkeypatch):
    expected, done = list(alone(loader(small))), threading.Event()
    monkeypatch.setattr(gil, "contention", gil.Contention())
    monkeypatch.setattr(gil, "_SECONDS_REMEMBERED", 300)

    def spin():
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        while not gil.contention.is_high():
            pass
        with mock.patch("os.pread", wraps=os.pread) as releasing:
            batches = list(alone(loader(small)))
    finally:
        done.set()
        thread.join()
    assert_identical(batches, expected)
    assert releasing.call_count == 0


@pytest.mark.parametrize(
    ("harm", "message"),
    [(os.remove, "is missing"), (lambda path: os.truncate(path, 100), "changed while")],
)
def test_faults_are_the_same_errors(contended, copy_of, harm, message):
    builder = copy_of()
    own = loader(builder)
    own.batch(0, host_id=0, host_count=1)
    files = len(os.listdir("/dev/fd"))
    harm(shard_paths(builder)[1])
    with pytest.raises(dethost.DataError, match=f"00001-of-00003 {message}"):
        list(alone(own))
    assert len(os.listdir("/dev/fd")) <= files


def test_slow_storage_is_read_with_the_gil_released(contended, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(range(100)))
    clock = itertools.count(step=0.03)
    monkeypatch.setattr(calls, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    with mock.patch("os.pread", wraps=os.pread) as releasing:
        content = LocalStore().read([Ranges(str(tmp_path / "file"), 100, range(100), [1] * 100)])
    assert content == bytes(range(100))
    assert 90 < releasing.call_count < 100
