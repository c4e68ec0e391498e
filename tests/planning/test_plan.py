import collections
import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import examples
from hypothesis import given, settings
from scipy import stats

import dethost
from dethost import BlockShuffle, Plan
from dethost.testing import strategies


def order(size, seed=0, epochs=1, **options):
    """Returns each epoch's order, from one step that holds them all."""
    plan = Plan(size, global_batch_size=size * epochs, seed=seed, **options)
    return plan.indices(0).reshape(epochs, size)


def rows_of(plan):
    return [plan.indices(step).tolist() for step in range(plan.num_steps)]


def test_the_shuffle_is_a_permutation_of_every_size():
    edges = [2**power + off for power in range(9, 19) for off in (-1, 0, 1)]
    for size in [*range(1, 700), *edges]:
        assert np.array_equal(np.sort(order(size, seed=size)[0]), np.arange(size)), size


@pytest.mark.parametrize("size", [10**15, 2**61 + 1, 2**62 - 1, 2**62])
def test_huge_plans_are_invertible_and_take_no_memory(size):
    plan = Plan(size, global_batch_size=1024, seed=1)
    tracemalloc.start()
    for step in (0, 10**12, 10**17):
        indices = plan.indices(step)
        assert len(set(indices)) == 1024 and indices.min() >= 0 and size / 2 < indices.max() < size
        assert plan.locate(indices[5], epoch=(step * 1024 + 5) // size) == (step, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_all_orders_are_equally_likely(size):
    by_epoch = order(size, epochs=40 * math.factorial(size))
    by_seed = [order(size, seed)[0] for seed in range(8 * math.factorial(size))]
    for orders in (by_epoch, by_seed):
        counts = collections.Counter(map(tuple, orders))
        observed = [counts[each] for each in itertools.permutations(range(size))]
        assert stats.chisquare(observed).pvalue > 0.001


@pytest.mark.parametrize("size", [257, 289])
def test_the_smallest_feistel_networks_are_unbiased(size):
    orders = order(size, epochs=20_000)
    for values in (
        orders[:, 0],
        (orders[:, 1] - orders[:, 0]) % size - 1,
        (orders[:, 17] - orders[:, 0]) % size - 1,
    ):
        assert stats.chisquare(np.bincount(values)).pvalue > 0.001


def test_neighbours_epochs_and_nearby_seeds_are_unrelated():
    size = 65_537
    first, second = order(size, 0, epochs=2)
    other = order(size, 1)[0]
    pairs = [(first, np.arange(size)), (first, second), (first, other), (second, other)]
    for one, two in [*pairs, *((first, np.roll(first, lag)) for lag in (1, 2, 256, 257))]:
        assert abs(np.corrcoef(one, two)[0, 1]) < 4 / math.sqrt(size)
        assert np.count_nonzero(one == two) < 8


@settings(max_examples=examples(100))
@given(strategies.plans())
def test_each_epoch_holds_each_example_once_and_locate_finds_it(plan):
    steps = rows_of(plan)
    places = [(step, row, index) for step, own in enumerate(steps) for row, index in enumerate(own)]
    real = [place for place in places if place[2] >= 0]
    batch_size = plan.schedule.sizes[0]
    each = plan.size - plan.size % batch_size if plan.last_batch == "drop" else plan.size
    assert len(real) == each * plan.num_epochs
    assert all(max(own) >= 0 for own in steps)
    if plan.last_batch == "carry":
        assert real == places[: len(real)]
    for epoch in range(plan.num_epochs):
        own = {index: (step, row) for step, row, index in real[epoch * each : (epoch + 1) * each]}
        assert len(own) == each and own.keys() <= set(range(plan.size))
        for index in range(0, plan.size, max(1, plan.size // 12)):
            assert plan.locate(index, epoch) == own.get(index)


def test_the_last_batch_modes():
    def steps(mode):
        return rows_of(Plan(5, global_batch_size=3, shuffle=False, num_epochs=2, last_batch=mode))

    assert steps("carry") == [[0, 1, 2], [3, 4, 0], [1, 2, 3], [4, -1, -1]]
    assert steps("drop") == [[0, 1, 2], [0, 1, 2]]
    assert steps("pad") == [[0, 1, 2], [3, 4, -1]] * 2
    assert Plan(0, global_batch_size=3, seed=0, num_epochs=2).num_steps == 0


@pytest.mark.parametrize("shuffle", [True, BlockShuffle()])
def test_drop_leaves_out_other_examples_in_other_epochs(shuffle):
    plan = Plan(10, global_batch_size=3, seed=0, last_batch="drop", shuffle=shuffle)
    dropped = {i for epoch in range(20) for i in range(10) if plan.locate(i, epoch) is None}
    assert len(dropped) > 5


def test_a_batch_may_span_epochs():
    stream = np.concatenate([Plan(3, global_batch_size=8, seed=0).indices(s) for s in range(3)])
    assert np.sort(stream.reshape(8, 3)).tolist() == [[0, 1, 2]] * 8


def test_a_schedule_cuts_the_same_stream():
    plan = Plan(500, global_batch_size={0: 4, "2": 7, 5: 1}, seed=3)
    steps = [plan.indices(step) for step in range(7)]
    assert list(map(len, steps)) == [4, 4, 7, 7, 7, 1, 1]
    assert np.array_equal(np.concatenate(steps), order(500, 3)[0, :31])


def test_a_seed_is_one_in_every_form():
    keys = [jax.random.PRNGKey(7), jax.random.key(7), jax.random.key(7, impl="rbg"), np.uint8(7)]
    assert [Plan(9, global_batch_size=3, seed=key).seed for key in keys] == [7] * 4
    split = jax.random.split(jax.random.key(7, impl="rbg"), 3)
    assert len({Plan(9, global_batch_size=3, seed=key).seed for key in split}) == 3


def test_blocks_keep_each_host_on_long_runs_that_change_each_epoch():
    plan = Plan(40_000, global_batch_size=64, seed=0, shuffle=BlockShuffle(lanes=8))
    first, second = (
        np.sort(np.concatenate([plan.indices(step)[:8] for step in range(start, start + 625)]))
        for start in (0, 625)
    )
    assert np.count_nonzero(np.diff(first) > 1) <= 5000 / 128 + 2
    assert len(np.intersect1d(first, second)) < 1500


@pytest.mark.parametrize("batch_size", [1, 7, 96, 256, 1000, 7680])
def test_default_lanes_serve_every_host_count_up_to_64(batch_size):
    lanes = Plan(10**12, global_batch_size=batch_size, seed=0, shuffle=BlockShuffle()).shuffle.lanes
    assert batch_size % lanes == 0
    assert all(lanes % hosts == 0 for hosts in range(1, 65) if batch_size % hosts == 0)


def test_a_huge_block_plan_is_invertible():
    plan = Plan(2**62, global_batch_size=96, seed=0, shuffle=BlockShuffle())
    step = 10**17
    assert plan.locate(plan.indices(step)[70], step * 96 // 2**62) == (step, 70)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": None}, "needs a seed"),
        ({"seed": -1}, "at least 0"),
        ({"seed": 2**32}, "at most"),
        ({"seed": True}, "must be an integer"),
        ({"seed": "7"}, "must be an integer"),
        ({"seed": jax.random.split(jax.random.key(0))}, "pick one"),
        ({"size": -1}, "at least 0"),
        ({"size": 2**62 + 1}, "at most"),
        ({"size": 0}, "no examples"),
        ({"size": 3, "last_batch": "drop"}, "wait forever"),
        ({"global_batch_size": 0}, "at least 1"),
        ({"global_batch_size": 8.0}, "must be an integer"),
        ({"global_batch_size": 2**40}, "at most"),
        ({"global_batch_size": {5: 8}}, "begin at step 0"),
        ({"global_batch_size": {0: 8, 5: 4}, "last_batch": "pad"}, "only with last_batch='carry'"),
        ({"global_batch_size": {0: 8, 5: 4}, "shuffle": BlockShuffle()}, "not with BlockShuffle"),
        ({"shuffle": BlockShuffle(lanes=3)}, "Use 1, 2, 4 or 8"),
        ({"shuffle": "no"}, "True, False or"),
        ({"num_epochs": 0}, "at least 1"),
        ({"last_batch": "fill"}, "'carry', 'drop' or 'pad'"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(dethost.Error, match=message):
        Plan(**{"size": 20, "global_batch_size": 8, "seed": 0, **options})


def test_what_does_not_exist_is_refused():
    plan = Plan(np.int32(20), global_batch_size=np.int64(8), seed=0, num_epochs=np.int8(1))
    for call, argument in [(plan.indices, 3), (plan.indices, -1), (plan.locate, 20)]:
        with pytest.raises(IndexError, match="must be from 0 to"):
            call(argument)
    with pytest.raises(dethost.Error, match="epoch=1"):
        plan.locate(0, 1)
