"""`repeats`, with every order."""

import collections
import json
from itertools import islice

import numpy as np
import pytest
from definitions import plain
from helpers import Recorded, alone, assert_identical, examples, numbers, on_hosts
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import BlockShuffle, Buckets, Loader, LoaderOptions, Mixture, SequenceSource, numpy_fn
from dethost.errors import ArgumentError
from dethost.formats.prepared import PageReader

BLOCKS = BlockShuffle(4, 2, 2)
# From two sources to what the Loader gets, and its settings.
ORDERS = {
    "plain": lambda a, b: (a, {}),
    "padded": lambda a, b: (a, {"num_epochs": 2, "last_batch": "pad"}),
    "blocks": lambda a, b: (a, {"shuffle": BLOCKS, "num_epochs": 2}),
    "mixture": lambda a, b: (Mixture({"a": a, "b": b}), {"exclude": {"a": [1, 2]}}),
    "rounds": lambda a, b: (Mixture({"a": a, "b": b}), {"shuffle": BLOCKS}),
    "blend": lambda a, b: (Mixture({"a": a, "b": b}, epochs=1), {"shuffle": BLOCKS}),
    "buckets": lambda a, b: (Buckets({"a": a, "b": b}), {"num_epochs": 1}),
}


class Sized(SequenceSource):
    """Python examples that a BlockShuffle reads in windows."""

    example_bytes = 100


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    lists = [[{"id": n} for n in range(size)] for size in (41, 14)]
    return {
        "arrays": [numbers(41), numbers(14)],
        "python": list(map(SequenceSource, lists)),
        "sized": list(map(Sized, lists)),
        "stored": [SequenceSource(x).prepare(tmp_path_factory.mktemp("x") / "a") for x in lists],
    }


@numpy_fn
def in_place(example, rng):
    example["id"] += 100
    example["noise"] = rng.random()
    return example


def loader_of(sources, order, examples_in_a_step=4, repeats=1, **options):
    source, settings = ORDERS[order](*sources)
    settings = {"seed": 3, "preprocess_fn": in_place, **settings, **options}
    size = examples_in_a_step * repeats
    return Loader(source, global_batch_size=size, repeats=repeats, **settings)


@settings(max_examples=examples(60))
@given(
    order=st.sampled_from(list(ORDERS)),
    kind=st.sampled_from(["arrays", "python", "sized", "stored"]),
    repeats=st.sampled_from([2, 3, 6]),
    host_count=st.sampled_from([1, 2, 4]),
)
def test_each_row_of_the_order_comes_several_times_with_keys_of_their_own(
    kinds, order, kind, repeats, host_count
):
    once = loader_of(kinds[kind], order)
    loader = loader_of(kinds[kind], order, repeats=repeats)
    assert loader.plan.num_steps == once.plan.num_steps
    pairs = zip(on_hosts(loader, host_count, 24), islice(alone(once), 24), strict=True)
    for step, (batch, single) in enumerate(pairs):
        assert_identical([{name: leaf[::repeats] for name, leaf in batch.items()}], [single])
        assert batch["id"].tolist() == single["id"].repeat(repeats).tolist()
        noise = batch["noise"][batch.get("mask", ...)]
        assert len(set(noise)) == len(noise)
        assert (
            loader.plan.indices(step).tolist() == once.plan.indices(step).repeat(repeats).tolist()
        )
        assert loader.plan.drawn(step) == once.plan.drawn(step)
    name = once.plan.names[0]
    step, row = once.plan.locate(3, source=name)
    assert loader.plan.locate(3, source=name) == (step, row * repeats)


@pytest.mark.parametrize("order", ORDERS)
def test_microbatches_may_cut_through_an_examples_rows(kinds, order):
    loader = loader_of(kinds["stored"], order, repeats=3)
    hosts = [islice(loader.iterate(host_id=n, host_count=3, microbatches=2), 9) for n in range(3)]
    joined = [np.hstack([x["noise"] for x in step]).ravel() for step in zip(*hosts, strict=True)]
    assert_identical(joined, [batch["noise"] for batch in islice(alone(loader), 9)])


def test_the_keys_are_their_definition():
    settings = {"seed": 7, "shuffle": False, "preprocess_fn": lambda example, rng: rng}
    batch = Loader(numbers(2), global_batch_size=6, repeats=3, **settings).batch(4)
    key = plain.derive(plain.epoch_key(7, plain.EXAMPLES, 4), 1)
    assert batch.view("<u8")[3:, 0].tolist() == [key, plain.derive(key, 1), plain.derive(key, 2)]


@pytest.mark.parametrize("order", ORDERS)
def test_one_repeat_changes_nothing_and_a_state_needs_the_same_repeats(kinds, order):
    source, settings = ORDERS[order](*kinds["arrays"])
    usual = alone(Loader(source, global_batch_size=4, seed=3, **settings), start_step=4)
    assert usual.get_state() == alone(loader_of(kinds["arrays"], order), start_step=4).get_state()
    twice = loader_of(kinds["arrays"], order, repeats=2)
    state = json.dumps(alone(twice, start_step=4).get_state())
    with pytest.raises(ArgumentError, match="repeats=2, but this loader has repeats=1"):
        alone(loader_of(kinds["arrays"], order, 8)).set_state(state)
    with pytest.raises(ArgumentError, match="repeats=1, but this loader has repeats=2"):
        alone(twice).set_state(usual.get_state())
    iterator = alone(twice)
    iterator.set_state(state)
    assert_identical([next(iterator)], [twice.batch(4)])


@pytest.mark.parametrize("repeats", [3, 4, 100])
def test_a_host_asks_python_for_an_example_once(repeats):
    sequence = Recorded(200)
    settings = {"seed": 0, "num_epochs": 1, "preprocess_fn": in_place, "repeats": repeats}
    iterator = alone(Loader(SequenceSource(sequence), global_batch_size=50 * repeats, **settings))
    sequence.asked.clear()
    list(iterator)
    assert collections.Counter(sequence.asked) == dict.fromkeys(range(200), 1)


@pytest.mark.parametrize("order", ["padded", "blocks", "blend", "buckets"])
def test_files_are_read_no_more_than_without_repeats(kinds, order, monkeypatch):
    def records_read(repeats):
        loader = loader_of(kinds["stored"], order, 4, repeats, options=LoaderOptions(prefetch=0))
        iterator = alone(loader)
        counts.clear()
        list(iterator)
        return sum(counts)

    counts = []
    check = PageReader.failures
    monkeypatch.setattr(PageReader, "failures", lambda *x: counts.append(len(x[1])) or check(*x))
    assert records_read(4) == records_read(1) >= 55


def test_a_schedule_counts_rows():
    def loader(schedule):
        return Loader(numbers(50), global_batch_size=schedule, shuffle=False, repeats=2)

    assert loader({0: 2, 2: 4}).batch(3)["id"].tolist() == [4, 4, 5, 5]
    with pytest.raises(ArgumentError, match=r"use global_batch_size=\{0: 2, 2: 4\}"):
        alone(loader(4)).set_state(alone(loader(2), start_step=2).get_state())
    with pytest.raises(ArgumentError, match="global_batch_size=5 .* of repeats=2. Use 4 or 6"):
        loader({0: 2, 2: 5})
    with pytest.raises(ArgumentError, match="lanes=4 must divide global_batch_size=4 / repeats=2"):
        Loader(numbers(9), global_batch_size=4, seed=0, shuffle=BlockShuffle(lanes=4), repeats=2)
