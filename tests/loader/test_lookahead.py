import hashlib
import itertools
import tracemalloc
from concurrent.futures import Future, wait

import numpy as np
import pytest
from helpers import alone, numbers

from dethost import ArraySource, Loader, LoaderOptions, Source, numpy_fn
from dethost.devices.placement import Placement
from dethost.loader.prefetch import Executor
from dethost.sources.source import reader_of
from dethost.util.threads import ThreadPool

BOUND = 32 << 20


class Blobs(Source):
    def __init__(self, small_until=0, size=50_000):
        self.small_until, self.size = small_until, size

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return {"blob": bytes(100 if index < self.small_until else self.size)}


IMAGES = ArraySource(np.broadcast_to(np.uint8(0), (10**6, 224, 224)))
CASES = {
    "bytes": (Blobs(), {}),
    "small, then large": (Blobs(12_000), {}),
    "cropped": (IMAGES, {"preprocess_fn": numpy_fn(lambda image: image[:2, :2])}),
    "grown by preprocess_fn": (
        numbers(10**6),
        {"preprocess_fn": numpy_fn(lambda _: np.zeros(6000))},
    ),
    "grown by batch_fn": (numbers(10**6), {"batch_fn": numpy_fn(lambda _: np.zeros((8, 6000)))}),
}


@pytest.fixture
def finish_work(monkeypatch):
    """A function that waits for all tasks given to threads, which only `next` gives them."""
    unfinished = set()
    submit = ThreadPool.submit

    def recording_submit(threads, task):
        future = submit(threads, task)
        unfinished.add(future)
        future.add_done_callback(unfinished.discard)  # A kept future would keep its batches.
        return future

    def finish():
        assert not wait(unfinished.copy(), timeout=120).not_done

    monkeypatch.setattr(ThreadPool, "submit", recording_submit)
    return finish


@pytest.mark.parametrize("threads", [3, 16])
@pytest.mark.parametrize("case", CASES)
def test_the_look_ahead_is_bounded_in_bytes(case, threads, finish_work):
    source, functions = CASES[case]
    options = LoaderOptions(num_threads=threads, max_prefetch_bytes=BOUND)
    loader = Loader(source, global_batch_size=8, shuffle=False, options=options, **functions)
    tracemalloc.start()
    try:
        with alone(loader) as batches:
            for step, _ in zip(range(2000), batches, strict=False):
                if step % 500 == 499:
                    finish_work()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Each thread may also hold 64 examples whose size it could not know.
    assert BOUND / 16 < peak < BOUND + threads * 64 * 50_200


class Unfinished(Future):
    """Looks unfinished until it is waited for, as a task does that ends just after each look."""

    def done(self):
        return False


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("size", [400, 1200, 3000, 30_000])
def test_the_bound_holds_with_the_worst_timing(size, threads, monkeypatch):
    bound, held, totals = 2 << 20, {}, []

    def submit(executor, task):
        outcome, future = executor._make(task), Unfinished()
        held.update({step: sum(map(len, tree["blob"])) for step, _, tree, _ in outcome.batches})
        totals.append(sum(held.values()))
        future.set_result(outcome)
        return future

    monkeypatch.setattr(Executor, "submit", submit)
    options = LoaderOptions(num_threads=threads, max_prefetch_bytes=bound)
    for small_until in (3000, 3333):
        source = Blobs(small_until, size)
        with alone(Loader(source, global_batch_size=8, shuffle=False, options=options)) as batches:
            for step, _ in zip(range(500), batches, strict=False):
                del held[step]
        held.clear()
    # Only the first 64 large examples of each task come unforeseen.
    assert bound / 4 < max(totals) <= max(bound, (threads + 2) * 64 * (size + 100))


def test_a_batch_larger_than_the_bound_is_still_made():
    options = LoaderOptions(max_prefetch_bytes=1)
    loader = Loader(numbers(80), global_batch_size=8, shuffle=False, num_epochs=1, options=options)
    assert [batch["id"][0] for batch in alone(loader)] == list(range(0, 80, 8))


def test_only_two_batches_wait_on_the_devices(monkeypatch, finish_work):
    import jax

    placed, place = [], Placement.place
    monkeypatch.setattr(Placement, "place", lambda *args: placed.append(1) or place(*args))
    mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    loader = Loader(numbers(99), global_batch_size=8, seed=0, options=LoaderOptions(num_threads=16))
    with loader.iterate(sharding=rows) as batches:
        for _ in range(3):
            list(itertools.islice(batches, 50))
            finish_work()
            assert len(placed) <= batches.step + 2
        next(batches)
        finish_work()
        assert len(placed) == batches.step + 2


def test_a_loader_is_not_shaped_by_the_one_before():
    def sizes_of_reads():
        source, sizes = numbers(10**6), []
        reader = reader_of(source)
        read = reader.read
        reader.read = lambda indices, *budget: sizes.append(len(indices)) or read(indices, *budget)
        options = LoaderOptions(num_threads=1)
        with alone(Loader(source, global_batch_size=8, seed=0, options=options)) as batches:
            list(itertools.islice(batches, 5000))
        return sizes[:10]

    expected = sizes_of_reads()

    @numpy_fn
    def slow(example):
        hashlib.sha256(bytes(1 << 20))
        return example

    with alone(Loader(numbers(99), global_batch_size=8, seed=0, preprocess_fn=slow)) as batches:
        list(itertools.islice(batches, 20))
    assert sizes_of_reads() == expected
    assert expected[-1] > 1000
