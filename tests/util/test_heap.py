"""Handing freed memory back to the system."""

import platform
import types
from unittest import mock

import numpy as np
import pytest
from helpers import alone, run_python

import dethost
from dethost.util import heap

MIB = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(heap, "time", clock)
    return clock


@pytest.mark.parametrize("prefetch", [0, None])
def test_a_loader_trims_once_in_256_mib(clock, monkeypatch, prefetch):
    trim = mock.Mock()
    monkeypatch.setattr(heap, "trimmer", heap.Trimmer(trim))
    loader = dethost.Loader(
        dethost.ArraySource(np.zeros((8, MIB // 2), np.uint8)),  # As much is read as is made.
        global_batch_size=4,
        seed=0,
        num_epochs=112,
        options=dethost.LoaderOptions(prefetch=prefetch),
    )
    assert sum(1 for _ in alone(loader)) * 4 == 3.5 * 256
    assert trim.call_count == 3


def test_slow_trims_get_half_a_percent_of_the_time(clock):
    def trim(_):
        starts.append(clock.now)
        clock.now += 1

    starts, trimmer = [], heap.Trimmer(trim)
    while clock.now < 500:
        trimmer.count(256 * MIB)
        clock.now += 1
    assert starts == [0, 200, 400]


def test_a_loader_works_where_the_c_library_cannot_trim(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda _: types.SimpleNamespace())
    monkeypatch.setattr(heap, "trimmer", heap.Trimmer(heap._malloc_trim()))
    monkeypatch.setattr(heap, "_BYTES_BETWEEN_TRIMS", 1)
    loader = dethost.Loader(dethost.ArraySource(np.arange(8)), global_batch_size=4, shuffle=False)
    assert loader.batch(1).tolist() == [4, 5, 6, 7]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc can trim.")
def test_holes_in_the_heap_go_back_to_the_system():
    result = run_python("""
        import pathlib
        from dethost.util import heap

        def pages():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

        empty = pages()
        blocks = [b"x" * 100_000 for _ in range(1000)]
        del blocks[:-1]  # The last one keeps the heap from shrinking by itself.
        before = pages()
        heap.trimmer.count(256 << 20)
        print((pages() - empty) / (before - empty))
    """)
    assert float(result.stdout) < 0.1
