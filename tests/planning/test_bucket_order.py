"""The order of buckets, against its plain definition and its laws."""

import collections
import itertools
import json

import numpy as np
import pytest
from definitions import plain
from helpers import examples
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dethost.errors import ArgumentError
from dethost.planning import buckets
from dethost.planning.buckets import BucketPlan
from dethost.planning.mixture import Stages

MANY = settings(max_examples=examples(60))
NAMES = st.sampled_from("abcd")
WEIGHTS = st.dictionaries(NAMES, st.integers(1, 5), min_size=1)
CASES = st.fixed_dictionaries(
    {
        "sizes": st.fixed_dictionaries(dict.fromkeys("abcd", st.sampled_from([0, 1, 5, 12, 300]))),
        "batch_sizes": st.fixed_dictionaries(dict.fromkeys("abcd", st.sampled_from([1, 4, 7, 64]))),
        "weights": st.none() | st.builds(lambda x, y: {0: x, 6: y}, WEIGHTS, WEIGHTS),
        "last_batch": st.sampled_from(["carry", "pad", "drop"]),
        "shuffle": st.booleans(),
    }
)


@pytest.fixture(autouse=True, scope="module")
def _short_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "WINDOW", 16)
        yield


def batch_counts(sizes, batch_sizes, last_batch, **_):
    rounded = np.floor if last_batch == "drop" else np.ceil
    counts = {name: int(rounded(size / batch_sizes[name])) for name, size in sizes.items()}
    return {name: count for name, count in counts.items() if count}


def plan_of(case, **options):
    case = dict(case)
    weights = case.pop("weights")
    counts = batch_counts(**case)
    assume(counts and all(name in counts for stage in (weights or {}).values() for name in stage))
    return BucketPlan(stages=weights and Stages(weights), seed=5, **case, **options)


def batches_of(plan, steps):
    return [(plan.sources(step)[0], plan.indices(step).tolist()) for step in steps]


@MANY
@given(CASES, st.sampled_from([0, 3, 10**15]))
def test_the_order_is_its_definition(case, start):
    plan = plan_of(case)
    trees = case["weights"] and {
        step: plain.tree_of(stage) for step, stage in Stages(case["weights"]).changes().items()
    }
    for step in range(start, start + 8):
        name, epoch, number = plain.batch_at(
            step, batch_counts(**case), trees, 5, case["shuffle"], window=16
        )
        size, batch_size = case["sizes"][name], case["batch_sizes"][name]
        indices = plain.indices_of_batch(name, epoch, number, size, batch_size, 5, case["shuffle"])
        assert plan.sources(step).tolist() == [name] * batch_size
        assert plan.indices(step).tolist() == indices
        key = plain.epoch_key(plain.seed_of_source(5, name), plain.EXAMPLES, epoch)
        draws = plan.draws(step, 1, {batch_size: np.zeros(1, int)})
        assert draws.keys.tolist() == [plain.derive(key, indices[0])]


@settings(max_examples=examples(25))
@given(CASES)
def test_an_epoch_has_each_example_once(case):
    plan = plan_of({**case, "weights": None}, num_epochs=2)
    counts = batch_counts(**case)
    assert plan.num_steps == 2 * sum(counts.values())
    for steps in np.split(np.arange(plan.num_steps), 2):
        seen = collections.defaultdict(list)
        for name, indices in batches_of(plan, steps):
            seen[name] += [index for index in indices if index >= 0]
        for name, size in case["sizes"].items():
            kept = size - size % case["batch_sizes"][name] if case["last_batch"] == "drop" else size
            assert len(set(seen[name])) == len(seen[name]) == kept


@settings(max_examples=examples(25))
@given(CASES)
def test_drawn_and_locate_agree_with_the_steps_and_no_batch_has_an_example_twice(case):
    plan = plan_of(case)
    drawn = dict.fromkeys(case["sizes"], 0)
    steps = collections.Counter()
    for step in range(40):
        assert plan.drawn(step) == drawn
        assert plan.steps_before(step) == [steps[name] for name in plan.names]
        cells = plan.cells_of_step(step)
        name = plan.names[cells.sources[0]]
        real = cells.indices[cells.indices >= 0].tolist()
        assert len(set(real)) == len(real) > 0
        assert plan.locate(real[-1], int(cells.epochs[0]), name) == (step, len(real) - 1)
        drawn[name] += len(real)
        steps[name] += 1


@MANY
@given(CASES, st.integers(0, 50), st.integers(1, 12))
def test_many_steps_of_several_sizes_are_each_of_those_steps(case, start, count):
    plan = plan_of(case)
    rows = {size: np.arange(size // 2, size) for size in plan.batch_sizes()}
    apart = [plan.draws(step, 1, rows) for step in range(start, start + count)]
    for field in range(3):
        expected = np.concatenate([draws[field] for draws in apart])
        assert plan.draws(start, count, rows)[field].tolist() == expected.tolist()


def test_weights_are_shares_of_steps():
    stages = Stages({"a": 3, "b": 1})
    plan = BucketPlan({"a": 1000, "b": 9}, {"a": 2, "b": 64}, stages, seed=0)
    assert plan.steps_before(4 * 10**9) == [3 * 10**9, 10**9]
    assert plan.drawn(4 * 10**9) == {"a": 6 * 10**9, "b": 9 * 10**9}


def test_the_seed_and_the_epoch_permute_the_steps():
    def names(seed, epoch):
        plan = BucketPlan(dict.fromkeys("abcd", 8), {}, global_batch_size=2, seed=seed)
        return "".join(name for name, _ in batches_of(plan, range(16 * epoch, 16 * epoch + 16)))

    assert len(set(itertools.starmap(names, itertools.product(range(3), range(3))))) == 9


def test_a_dropped_example_is_located_nowhere_and_comes_in_another_epoch():
    plan = BucketPlan({"a": 7}, {"a": 4}, seed=0, last_batch="drop")
    places = [[plan.locate(index, epoch) for index in range(7)] for epoch in range(12)]
    assert [row.count(None) for row in places] == [3] * 12
    assert all(any(column) for column in zip(*places, strict=True))


def test_a_late_step_of_a_huge_epoch_looks_at_one_window(monkeypatch):
    plan = BucketPlan({"a": 10**15, "b": 10**14}, {"a": 64, "b": 8}, seed=0)
    counts = []
    original = plan._batches
    monkeypatch.setattr(plan, "_batches", lambda x, n: counts.append(n) or original(x, n))
    step = 10**13 + 7
    before, after = plan.drawn(step), plan.drawn(step + 1)
    name = plan.sources(step)[0]
    assert after[name] - before[name] == len(plan.indices(step))
    assert plan.locate(int(plan.indices(step)[3]), 0, name) == (step, 3)
    assert max(counts) <= buckets.WINDOW
    assert json.dumps(before)


def test_a_bucket_that_is_dropped_whole(warnings_logged):
    options = {"global_batch_size": 4, "seed": 0, "last_batch": "drop"}
    assert BucketPlan({"a": 9, "b": 3}, {}, **options).names == ["a"]
    assert "'b' have 3 examples" in warnings_logged()[0]
    for sizes, stages in [({"b": 3}, None), ({"a": 9, "b": 3}, Stages({"a": 1, "b": 1}))]:
        with pytest.raises(ArgumentError, match="too few for one batch.*last_batch='pad'"):
            BucketPlan(sizes, {}, stages, **options)
        assert "b" in BucketPlan(sizes, {}, stages, **{**options, "last_batch": "pad"}).names
