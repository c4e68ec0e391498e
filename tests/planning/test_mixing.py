"""The laws of a mixture's order, with no data."""

import collections
import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from definitions import plain
from helpers import examples
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost.planning import mixture
from dethost.planning.mixture import MixturePlan, Stages
from dethost.planning.permutation import derive, permute, permute_each
from dethost.planning.schedule import Schedule

NAMES = ["a", "b", "c", "dé", "e", "F"]
WEIGHT = st.integers(0, 5) | st.integers(1, 10**6) | st.floats(1e-6, 1)
STAGE = st.dictionaries(st.sampled_from(NAMES), WEIGHT).filter(lambda x: any(x.values()))
STAGES = st.tuples(STAGE, st.dictionaries(st.integers(1, 30), STAGE, max_size=3)).map(
    lambda pair: {0: pair[0], **pair[1]}
)
SIZES = st.fixed_dictionaries(dict.fromkeys(NAMES, st.sampled_from([1, 2, 7, 256, 257, 10**12])))
BATCH_SIZES = st.sampled_from([1, 4, {0: 2, 7: 6, 20: 3}])
STEPS = st.integers(0, 40) | st.sampled_from([10**9, 10**17])
MANY = settings(max_examples=examples(100))


def plan_of(sizes, weights, batch_size=4, seed=7, **options):
    stages = Stages(weights, sizes)
    return MixturePlan(sizes, stages, global_batch_size=batch_size, seed=seed, **options)


def stream(plan, steps):
    """Lists the name, index and key of each position."""
    found = []
    for step in steps:
        size = plan.batch_size(step)
        sources, indices, keys, _ = plan.draws(step, 1, {size: np.arange(size)})
        names = [plan.names[source] for source in sources]
        assert (names, indices.tolist()) == (list(plan.sources(step)), list(plan.indices(step)))
        found += zip(names, indices.tolist(), keys.tolist(), strict=True)
    return found


@MANY
@given(SIZES, STAGES, BATCH_SIZES, STEPS)
def test_the_order_is_its_plain_definition(sizes, weights, batch_size, step):
    plan, schedule, trees = plan_of(sizes, weights, batch_size), Schedule(batch_size), {}
    shares = None
    for at, stage in sorted(weights.items()):
        exact = {name: Fraction(str(weight)) for name, weight in stage.items() if weight}
        before, shares = shares, {name: x / sum(exact.values()) for name, x in exact.items()}
        if shares != before:
            trees[schedule.position(at)] = plain.tree_of(stage)
    positions = range(schedule.position(step), schedule.position(step + 1))
    assert stream(plan, [step]) == [plain.draw_at(n, trees, sizes, 7) for n in positions]
    assert collections.Counter(plan.drawn(step)) == plain.drawn(positions[0], trees)


def fibonacci(count):
    numbers = [1, 1]
    while len(numbers) < count:
        numbers.append(numbers[-1] + numbers[-2])
    return np.array(numbers)


def uneven(count, seed):
    return np.rint(10 ** np.random.default_rng(seed).uniform(0, 6, count)).astype(int)


@pytest.mark.parametrize(
    "weights",
    [
        [5],
        [1, 10**6],
        [1] * 1000,
        [10**6] + [1] * 999,
        fibonacci(12),
        fibonacci(30),
        2 ** np.arange(20),
        *(uneven(count, seed) for count in (2, 3, 10, 100, 1000) for seed in range(examples(2))),
    ],
    ids=len,
)
@pytest.mark.parametrize("step", [0, 10**9, 10**14])
def test_every_count_is_within_two_of_its_share_at_every_position(weights, step):
    named = {f"s{number}": int(weight) for number, weight in enumerate(weights)}
    plan, total = plan_of(dict.fromkeys(named, 10), named, 10_000), sum(named.values())
    sources, drawn = plan.sources(step), plan.drawn(step)
    for name, weight in named.items():
        error = float(drawn[name] - Fraction(weight, total) * 10_000 * step)
        errors = error + np.cumsum((sources == name) - weight / total)
        assert max(abs(error), abs(errors).max()) < 2, name


@MANY
@given(SIZES, STAGES, BATCH_SIZES, st.booleans())
def test_a_source_gives_its_epochs_whatever_its_neighbours_and_weights(
    sizes, weights, batch_size, shuffle
):
    name = next(iter(Stages(weights).names()))
    mixed = stream(plan_of(sizes, weights, batch_size, shuffle=shuffle), range(40))
    own = [draw for draw in mixed if draw[0] == name]
    alone = plan_of({name: sizes[name]}, {name: 1}, 240, shuffle=shuffle)
    assert own == stream(alone, [0])[: len(own)]
    indices, size = [index for _, index, _ in own], sizes[name]
    for start in range(0, len(own), size):
        epoch = indices[start : start + size]
        assert len(set(epoch)) == len(epoch) and max(epoch) < size
        assert shuffle or epoch == list(range(len(epoch)))


def test_epochs_and_sources_are_shuffled_apart():
    plan = plan_of({"a": 300, "b": 300}, {"a": 1, "b": 1}, 600)
    epochs = [plan.indices(n)[plan.sources(n) == name].tolist() for n in (0, 1) for name in "ab"]
    assert all(sorted(epoch) == list(range(300)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    assert len({key for _, _, key in stream(plan, [0, 1])}) == 1200


@MANY
@given(SIZES, STAGES, BATCH_SIZES, STEPS)
def test_indices_sources_drawn_and_locate_agree(sizes, weights, batch_size, step):
    plan = plan_of(sizes, weights, batch_size)
    counts = plan.drawn(step)
    for row, (name, index, _) in enumerate(stream(plan, [step])):
        assert plan.locate(index, counts[name] // sizes[name], source=name) == (step, row)
        counts[name] += 1
    assert counts == plan.drawn(step + 1)


@MANY
@given(SIZES, STAGES, st.integers(0, 30), st.integers(1, 9), st.sets(st.integers(0, 5), min_size=1))
def test_any_rows_of_many_steps_are_those_of_each_step(sizes, weights, step, count, rows):
    plan, rows = plan_of(sizes, weights, 6), sorted(rows)
    together = plan.draws(step, count, {6: np.array(rows)})
    apart = [plan.draws(at, 1, {6: np.arange(6)}) for at in range(step, step + count)]
    for field, values in zip(together[:3], zip(*apart, strict=True), strict=False):
        assert field.tolist() == np.stack(values)[:, rows].ravel().tolist()


def test_locate_gives_none_where_the_weights_never_get_to_an_example():
    plan = plan_of(dict.fromkeys("abc", 100), {0: {"a": 1}, 1: {"b": 1}}, shuffle=False)
    found = [plan.locate(3, source="a"), plan.locate(4, source="a"), plan.locate(0, source="c")]
    assert found == [(0, 3), None, None]
    for source in (None, "d"):
        with pytest.raises(dethost.Error, match="is none of the sources.*'a', 'b' or 'c'"):
            plan.locate(0, source=source)
    with pytest.raises(IndexError, match="index=100 does not exist"):
        plan.locate(100, source="a")


def test_a_late_step_takes_no_more_work(monkeypatch):
    named = {f"s{number}": 1 for number in range(64)}
    plan, product, work = plan_of(dict.fromkeys(named, 10), named, 64), mixture._product, []
    monkeypatch.setattr(mixture, "_product", lambda *x: work.append(len(x[0])) or product(*x))
    plan.indices(0)
    plan.indices(10**9)
    assert work == [64] * 12


@MANY
@given(st.lists(st.tuples(st.sampled_from([1, 5, 256, 257, 1000, 2**62]), st.integers(0, 2**62))))
def test_permuting_many_sizes_at_once_is_permuting_each(pairs):
    sizes, numbers = np.array(pairs, np.int64).reshape(-1, 2).T
    values, keys = numbers % sizes, derive(3, numbers // 2**60)
    each = [permute(values[[n]], int(size), keys[[n]])[0] for n, size in enumerate(sizes)]
    assert permute_each(values, sizes, keys).tolist() == each


@pytest.mark.parametrize(
    "weights",
    [
        {"a": 0.7, "b": 0.3},
        {"b": 3, "a": 7, "c": 0},
        {"a": np.float32(0.7), "b": np.float32(0.3)},
        {"a": np.int8(70), "b": Decimal(30)},
        {"a": Fraction(1, 3), "b": Fraction(1, 7)},
        {"a": 7e-30, "b": 3e-30},
        {"0": {"a": 7, "b": 3}, 1: {"a": 14, "b": 6}},
    ],
)
def test_only_the_ratios_count(weights):
    sizes = {"b": 20, "c": 1, "a": 30}
    expected = stream(plan_of({"a": 30, "b": 20}, {"a": 7, "b": 3}), range(30))
    assert stream(plan_of(sizes, weights), range(30)) == expected


def test_a_stage_too_short_for_a_source_gets_a_warning(warnings_logged):
    plan_of({"a": 5, "b": 5}, {0: {"a": 1, "b": 1}, 2: {"a": 1000, "b": 1}})
    assert not warnings_logged()
    plan_of({"a": 5, "b": 5}, {0: {"a": 1000, "b": 1}, 2: {"a": 1}})
    assert "'b' in the stage from step 0" in warnings_logged()[0]


def test_rounding_that_adds_up_over_short_stages_gets_a_warning(warnings_logged):
    for every in (500, 1):
        assert not warnings_logged()
        weights = {n: {"a": 0.02 + n / 10**6, "b": 0.98} for n in range(0, 1001, every)}
        plan_of({"a": 5, "b": 5}, weights, 32)
    assert (
        "By step 1000, 'a' is drawn 1000 times where its weights ask for 656"
        in warnings_logged()[0]
    )


@pytest.mark.parametrize("is_normalized", [False, True])
def test_weights_whose_integers_are_too_long_to_print_give_a_small_state(is_normalized):
    weights = {str(n): Fraction(1, 10**9 + n) for n in range(1000)}
    total = sum(weights.values())
    weights = {
        name: weight / total if is_normalized else weight for name, weight in weights.items()
    }
    sources = dict.fromkeys(weights, dethost.ArraySource(np.arange(3)))

    def iterator(weights):
        loader = dethost.Loader(dethost.Mixture(sources, weights), global_batch_size=8, seed=0)
        assert set(loader.plan.drawn(1250).values()) <= {9, 10, 11}
        return loader.iterate(start_step=1250, host_id=0, host_count=1)

    text = json.dumps(iterator(weights).get_state())
    assert len(text) < 200 * len(weights)
    iterator(weights).set_state(text)
    with pytest.raises(dethost.Error, match="use weights=") as refusal:
        iterator(dict.fromkeys(weights, 1)).set_state(text)
    iterator(eval(str(refusal.value).split("weights=")[1][:-1])).set_state(text)


def test_a_ratio_that_is_too_long_to_print_is_refused():
    with pytest.raises(dethost.Error, match="Pass floats"):
        Stages({"a": 1, "b": 1 + Fraction(1, 10**5000)})
