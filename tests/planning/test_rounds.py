"""The laws of a mixture's order under a `BlockShuffle`, with no data."""

import collections
import re
from fractions import Fraction

import numpy as np
import pytest
from definitions import plain
from helpers import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import BlockShuffle
from dethost.errors import ArgumentError
from dethost.planning import mixture
from dethost.planning.mixture import MixturePlan, Stages
from dethost.planning.rounds import RoundPlan

NAMES = ["a", "b", "c", "dé"]
WEIGHT = st.integers(0, 5) | st.integers(1, 1000) | st.floats(1e-3, 1)
STAGE = st.dictionaries(st.sampled_from(NAMES), WEIGHT).filter(lambda x: any(x.values()))
SMALL = [1, 2, 7, 33, 50, 101]
MANY = settings(max_examples=examples(40))


def plan_of(sizes, weights, batch_size=256, shuffle=BlockShuffle(), seed=7):  # noqa: B008
    stages = Stages(weights, sizes)
    return RoundPlan(sizes, stages, global_batch_size=batch_size, seed=seed, shuffle=shuffle)


@st.composite
def plans(draw, sizes=(*SMALL, 1000, 4200, 10**12), blocks=(1, 3, 7)):
    """Gives a plan with up to three stages, and its weights as they were given."""
    batch_size = draw(st.sampled_from([1, 4, 6]))
    lanes = draw(st.sampled_from([n for n in (1, 2, 3, 4) if batch_size % n == 0]))
    shuffle = BlockShuffle(draw(st.sampled_from(blocks)), draw(st.integers(1, 3)), lanes)
    sizes = draw(st.fixed_dictionaries(dict.fromkeys(NAMES, st.sampled_from(sizes))))
    length = plan_of(sizes, sizes, batch_size, shuffle).steps_per_round
    later = draw(st.dictionaries(st.integers(1, 5).map(length.__mul__), STAGE, max_size=2))
    weights = {0: draw(STAGE), **later}
    return plan_of(sizes, weights, batch_size, shuffle), weights


def played(plan, steps):
    """Lists the name, epoch and index in each row of each step."""
    cells = plan.cells(0, steps, np.arange(plan.batch_size(0)))
    names = [plan.names[source] for source in cells.sources]
    rows = list(zip(names, cells.epochs.tolist(), cells.indices.tolist(), strict=True))
    return [rows[at : at + plan.batch_size(0)] for at in range(0, len(rows), plan.batch_size(0))]


def order_of_source(plan, name, count):
    size = plan.sizes[name]
    seed = plain.seed_of_source(plan.seed, name)
    for epoch, offset in (divmod(n, size) for n in range(count)):
        key = plain.epoch_key(seed, plain.BLOCKS, epoch)
        yield epoch, plain.index_in_blocks(offset, size, plan.shuffle.block_size, key)


@MANY
@given(plans(blocks=(1, 3, 7, 128)), st.integers(0, 60) | st.sampled_from([10**9 + 1, 10**17]))
def test_the_order_is_its_plain_definition(case, step):
    plan, weights = case
    size = plan.batch_size(0)
    trees = {at * size: plain.tree_of(weights[at]) for at in plan.stage_steps}
    shuffle = plan.shuffle.block_size, plan.shuffle.window, plan.shuffle.lanes
    sources, indices, keys, _ = plan.draws(step, 1, {size: np.arange(size)})
    found = zip([plan.names[n] for n in sources], indices.tolist(), keys.tolist(), strict=True)
    assert list(found) == [
        plain.draw_in_round(step, row, size, trees, plan.sizes, 7, *shuffle) for row in range(size)
    ]


@MANY
@given(plans())
def test_after_a_round_each_source_has_given_the_start_of_its_order_and_its_share(case):
    plan, weights = case
    length = plan.steps_per_round
    given_by = collections.defaultdict(list)
    for step, rows in enumerate(played(plan, 7 * length)):
        if step in plan.stage_steps:
            exact = {name: Fraction(str(weight)) for name, weight in weights[step].items()}
            due = {name: len(given_by[name]) for name in NAMES}
        for name, epoch, index in rows:
            given_by[name].append((epoch, index))
        for name, weight in exact.items():
            due[name] += len(rows) * weight / sum(exact.values())
        if (step + 1) % length == 0:
            assert all(abs(len(given_by[name]) - due[name]) < 2 for name in NAMES)
            for name, drawn in given_by.items():
                assert sorted(drawn) == sorted(order_of_source(plan, name, len(drawn)))


@MANY
@given(plans(sizes=SMALL))
def test_each_epoch_of_a_source_has_each_example_once(case):
    plan, _ = case
    steps = plan.steps_per_round * (1 + 300 // plan.steps_per_round)
    epochs = collections.defaultdict(list)
    for rows in played(plan, steps):
        for name, epoch, index in rows:
            epochs[name, epoch].append(index)
    for (name, epoch), indices in epochs.items():
        if (name, epoch + 1) in epochs:
            assert sorted(indices) == list(range(plan.sizes[name]))
        assert len(set(indices)) == len(indices)


@MANY
@given(plans(), st.integers(0, 60))
def test_drawn_counts_and_locate_inverts_also_within_a_round(case, step):
    plan, _ = case
    *before, rows = played(plan, step + 1)
    counted = collections.Counter(name for earlier in before for name, _, _ in earlier)
    assert plan.drawn(step) == {name: counted[name] for name in NAMES}
    for row, (name, epoch, index) in enumerate(rows):
        assert plan.locate(index, epoch, name) == (step, row)


@MANY
@given(plans())
def test_the_steps_before_a_stage_know_nothing_of_it_or_of_its_sources(case):
    plan, _ = case
    last = plan.stage_steps[-1] or 1
    past = Stages(plan.stages.changes(before=last))
    sizes = {name: plan.sizes[name] for name in past.names()}
    shorter = plan_of(sizes, past.value, plan.batch_size(0), plan.shuffle)
    assert played(shorter, last) == played(plan, last)


def test_an_example_has_the_key_that_it_has_in_any_mixture():
    sizes = {"a": 40, "b": 9}

    def keys_of(plan):
        cells = plan.cells(0, 64, np.arange(4))
        return dict(zip(zip(*cells, strict=True), plan.keys(cells), strict=True))

    in_blocks = keys_of(plan_of(sizes, sizes, 4, BlockShuffle(2, 2, 2)))
    shuffled = keys_of(MixturePlan(sizes, Stages(sizes), global_batch_size=4, seed=7))
    common = in_blocks.keys() & shuffled.keys()
    assert len(common) > 200 and all(in_blocks[cell] == shuffled[cell] for cell in common)


def test_a_late_step_costs_what_an_early_one_does(monkeypatch):
    plan = plan_of(dict.fromkeys(NAMES, 10**12), dict.fromkeys(NAMES, 1))
    work = []
    product = mixture._product
    monkeypatch.setattr(mixture, "_product", lambda *x: work.append(len(x[0])) or product(*x))
    for step in (5, 128 * 10**12 + 5):
        work.clear()
        plan.indices(step)
        assert sum(plan.drawn(step).values()) == 256 * step
        assert work == [256, 256, 5 * 256, 5 * 256]


@pytest.mark.parametrize("size", [10, 100, 1000, 10**5])
def test_a_small_source_mixes(size):
    """If it is stored sorted, a batch still has all of it, and each epoch another order."""
    plan = plan_of({"small": size, "large": 10**9}, {"small": 1, "large": 1})
    for step in range(0, 400, 40):
        indices = plan.indices(step)[plan.sources(step) == "small"]
        assert 90 < len(indices) < 166
        assert np.bincount(indices * 5 // size, minlength=5).min() >= 8
    orders = {tuple(plan._indices_at(*np.array([[1] * 9, [n] * 9, range(9)]))) for n in range(5)}
    assert plan.names[1] == "small" and len(orders) == 5


def test_a_stage_must_begin_with_a_round():
    sizes = {"a": 10**6, "b": 10**6}
    with pytest.raises(ArgumentError, match="step 1000.*rounds of 128 steps") as caught:
        plan_of(sizes, {0: {"a": 1}, 1000: {"b": 1}})
    steps = list(map(int, re.search(r"Use step (\d+) or (\d+)", str(caught.value)).groups()))
    assert steps == [896, 1024]
    for step in steps:
        plan = plan_of(sizes, {0: {"a": 1}, step: {"b": 1}})
        assert (set(plan.sources(step - 1)), set(plan.sources(step))) == ({"a"}, {"b"})
        assert plan.locate(0, epoch=1, source="a") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": {0: 8, 128: 16}}, "under BlockShuffle.*Use one batch size"),
        ({"batch_size": 8, "shuffle": BlockShuffle(lanes=3)}, "Use 1, 2, 4 or 8"),
        ({"shuffle": BlockShuffle(2**24, 2**24)}, r"block_size \* window \* lanes"),
        ({"seed": None}, "needs a seed"),
    ],
)
def test_settings_that_rounds_cannot_have(options, message):
    with pytest.raises(ArgumentError, match=message):
        plan_of({"a": 5}, {"a": 1}, **options)
