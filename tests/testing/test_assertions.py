"""Each public check, against a pipeline with just the fault that it looks for."""

import itertools

import grain
import hypothesis
import numpy as np
import pytest
from clu import deterministic_data as clu
from helpers import numbers, one_epoch, share

import dethost
from dethost.testing import (
    FakeBuilder,
    assert_resumable,
    assert_sharded,
    assert_topology_independent,
    strategies,
)


def valid(host_id, host_count):
    return [
        {"id": ids, "x": np.ones(2, np.float32)}
        for ids in np.arange(12).reshape(-1, host_count, 2)[:, host_id]
    ]


def on_host_1(change):
    def make(host_id, host_count):
        batches = valid(host_id, host_count)
        return change(batches) if host_id == 1 else batches

    return make


def last_with(**features):
    return on_host_1(lambda batches: [*batches[:-1], {**batches[-1], **features}])


calls = itertools.count()


@pytest.mark.parametrize(
    ("make_batches", "message"),
    [
        (
            on_host_1(lambda b: [*b, {**b[0], "mask": [False] * 2}]),
            "unequal.*3 on host 0, 4 on host 1",
        ),
        (
            last_with(x=np.ones(3, np.float32)),
            r"shapes.*step 2.*'x' is float32\[2\] on host 0, float32\[3\]",
        ),
        (last_with(x=np.ones(2)), "shapes or dtypes.*float64"),
        (last_with(id=np.array([10, 0])), r"overlap.* 0 \(hosts 0-1\)"),
        (
            on_host_1(lambda b: [{**b[0], "x": b[0]["x"] * next(calls)}, *b[1:]]),
            "second run.*host 1 at step 0",
        ),
    ],
)
def test_each_fault_gives_its_one_finding(make_batches, message):
    with pytest.raises(AssertionError, match=message) as caught:
        assert_sharded(make_batches, host_count=2, key="id")
    assert len(str(caught.value).splitlines()) == 1


def test_expected_ids_must_appear_as_often_as_listed():
    assert_sharded(valid, host_count=3, key=lambda batch: batch["id"], expected=np.arange(12))
    assert_sharded(
        lambda *host: valid(*host) * 2, host_count=2, key="id", expected=[*range(12)] * 2
    )
    with pytest.raises(AssertionError, match="^missing: .* 1 of the expected ids: 12"):
        assert_sharded(valid, host_count=2, key="id", expected=range(13))
    with pytest.raises(dethost.Error, match=r"features \['id', 'x'\]"):
        assert_sharded(valid, host_count=2, key="name")


def test_it_catches_the_auto_fault_of_clu_which_dethost_lacks(small):
    def make(library, policy):
        def batches(host_id, host_count):
            host = {"host_id": host_id, "host_count": host_count, "remainder_options": policy}
            split = library.get_read_instruction_for_host(
                "validation", dataset_info=small.info, **host
            )
            options = {"shuffle": False, "num_epochs": 1, "pad_up_to_batches": "auto"}
            return library.create_dataset(small, split=split, batch_dims=[1], **options)

        return batches

    check = {"host_count": 2, "key": "id", "expected": range(3)}
    assert_sharded(make(dethost, "balance"), **check)
    with pytest.raises(AssertionError, match="2 on host 0, 1 on host 1"):
        assert_sharded(make(clu, clu.RemainderOptions.BALANCE_ON_PROCESSES), **check)


def test_it_catches_the_unequal_steps_of_grain():
    def make(host_id, host_count):
        dataset = grain.MapDataset.range(7).shuffle(0)[host_id::host_count]
        return dataset.map(lambda n: {"id": n}).batch(2, drop_remainder=True)

    with pytest.raises(AssertionError, match="2 on host 0, 1 on host 1"):
        assert_sharded(make, host_count=2, key="id")


def test_a_fake_builder_with_batch_dims_pairs_and_string_ids():
    builder = FakeBuilder({"train": [3, 4], "test": 2})

    def make(host_id, host_count):
        import tensorflow as tf

        def pair(example):
            return example["split"] + tf.strings.as_string(example["id"]), 0

        split = share(builder, "train[5:]+test", host_id, host_count, "pad")
        return one_epoch(builder, split, batch_dims=[1, 2], preprocess_fn=pair)

    assert_sharded(make, host_count=5, key=0, expected=["train5", "train6", "test0", "test1"])


def test_topology_independence():
    loader = dethost.Loader(numbers(9), global_batch_size=4, seed=0)
    assert_topology_independent(lambda h, n: loader.iterate(host_id=h, host_count=n), steps=5)
    with pytest.raises(
        AssertionError, match="on 2 hosts are not those on 1: at step 0, 'id' differs in rows 1, 2"
    ):
        assert_topology_independent(lambda h, n: [{"id": np.arange(4)[h::n]}])
    with pytest.raises(AssertionError, match="end at step 2 rather than 1"):
        assert_topology_independent(lambda h, n: [np.zeros(4 // n)] * n)


class Counter:
    def __init__(self, ahead):
        self.step = 0
        self.ahead = ahead

    def __iter__(self):
        return self

    def __next__(self):
        if self.step >= 4:
            raise StopIteration
        self.step += 1
        return np.array([self.step])

    def get_state(self):
        return self.step + self.ahead * (self.step > 1)

    def set_state(self, state):
        self.step = state


def test_resumability():
    assert_resumable(lambda *host: Counter(0))
    assert_resumable(lambda *host: grain.MapDataset.range(6).batch(2).to_iter_dataset())
    for ahead in (1, -1):
        with pytest.raises(AssertionError, match="Resumed after 2 steps"):
            assert_resumable(lambda *host, ahead=ahead: Counter(ahead))


def even(size, hosts):
    return [range(host * (size // hosts), (host + 1) * (size // hosts)) for host in range(hosts)]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (even, "missing: With size=1 and host_count=2"),
        (lambda size, hosts: [range(size)] * hosts, "overlap: With size=1 and host_count=2"),
        (lambda size, hosts: [range(size)] + [[]] * (hosts - 1), "unequal shares: With size=2 and"),
        (
            lambda size, hosts: [range(h, size + 1, hosts) for h in range(hosts)],
            "outside the split",
        ),
        (lambda size, hosts: [range(size)], "wrong number of shares"),
    ],
)
def test_a_policy_that_breaks_a_law_is_shrunk_to_its_smallest_case(policy, message):
    with pytest.raises(AssertionError, match=message):
        strategies.assert_policy_laws(policy)


def test_a_policy_may_state_what_it_drops():
    strategies.assert_policy_laws(even, max_dropped=lambda size, hosts: hosts - 1, max_spread=0)


def test_split_sizes_favour_the_edges():
    drawn = []
    hypothesis.given(strategies.split_sizes(around=50))(lambda size: drawn.append(size))()
    edges = [size for size in drawn if size <= 50 or size % 50 in (0, 1, 49)]
    assert 0 in drawn and len(edges) > 0.4 * len(drawn)
