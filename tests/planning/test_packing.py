"""The laws of packing, on lengths alone."""

import collections
import math
import pathlib
import pickle
from unittest import mock

import numpy as np
import pytest
from definitions import plain
from helpers import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import DataError, Error, Loader, SequenceSource
from dethost.planning import packing
from dethost.planning.packing import PackPlan, PackRules

LENGTHS = st.lists(st.integers(0, 12) | st.integers(0, 70), max_size=80)
OVERFLOWS = st.sampled_from(["split", "truncate", "drop"])
MOST = st.none() | st.integers(1, 5)
GROUPS = st.sampled_from([3, 16, 2**20])
MANY = settings(max_examples=examples(300))


def pack(lengths, length, method="best_fit", overflow="split", most=None):
    rules = PackRules.of(length, method, overflow, most)
    table = np.array(lengths, np.int64).reshape(-1, len(rules.capacities))
    return PackPlan(len(table), table.__getitem__, rules)


def rows_in(packed, rows=None):
    rows = np.arange(len(packed)) if rows is None else np.array(rows, np.int64)
    found = [[] for _ in rows]
    for owner, index, start, sizes in zip(*packed.segments(rows), strict=True) if found else ():
        found[owner].append((index, start, start + sizes.max()))
    return found


def in_groups_of(size):
    return mock.patch.object(packing, "GROUP", size)


@MANY
@given(LENGTHS, st.integers(1, 24), OVERFLOWS, MOST, GROUPS)
def test_best_fit_is_its_plain_definition(lengths, length, overflow, most, group):
    with in_groups_of(group):
        rows = rows_in(pack(lengths, length, "best_fit", overflow, most))
    assert rows == plain.best_fit(lengths, length, overflow, most or math.inf, group)


@MANY
@given(LENGTHS, st.integers(1, 24), GROUPS)
def test_concat_is_its_plain_definition_and_pads_only_the_last_row(lengths, length, group):
    with in_groups_of(group):
        rows = rows_in(pack(lengths, length, "concat"))
    assert rows == plain.concat(lengths, length)
    tokens = [(index, n) for row in rows for index, start, stop in row for n in range(start, stop)]
    assert tokens == [(index, n) for index, size in enumerate(lengths) for n in range(size)]
    assert len(rows) == math.ceil(sum(lengths) / length)


@MANY
@given(LENGTHS, st.integers(1, 24), OVERFLOWS, MOST, GROUPS)
def test_every_token_is_there_once_except_as_overflow_says(lengths, length, overflow, most, group):
    with in_groups_of(group):
        packed = pack(lengths, length, "best_fit", overflow, most)
        rows = rows_in(packed)
    pieces = collections.defaultdict(list)
    for row in rows:
        assert 0 < sum(stop - start for _, start, stop in row) <= length
        assert len(row) <= (most or length)
        for index, start, stop in row:
            pieces[index].append(range(start, stop))
    for index, size in enumerate(lengths):
        kept = size if size <= length else {"split": size, "truncate": length, "drop": 0}[overflow]
        assert sorted(n for piece in pieces[index] for n in piece) == list(range(kept))
        assert size > length or len(pieces[index]) == bool(size)
    assert packed.tokens == sum(len(piece) for own in pieces.values() for piece in own)
    assert packed.lost_tokens == sum(lengths) - packed.tokens


@MANY
@given(LENGTHS, st.integers(1, 24), st.sampled_from(packing.METHODS), OVERFLOWS, GROUPS, st.data())
def test_rows_in_any_order_and_rows_of_agree(lengths, length, method, overflow, group, data):
    with in_groups_of(group):
        packed = pack(lengths, length, method, overflow)
        rows = rows_in(packed)
        for index in range(len(lengths)):
            held = [(x[1], row) for row, own in enumerate(rows) for x in own if x[0] == index]
            assert packed.rows_of(index) == [row for _, row in sorted(held)]
        chosen = data.draw(st.lists(st.sampled_from(range(len(rows))))) if rows else []
        assert rows_in(packed, chosen) == [rows[row] for row in chosen]


@MANY
@given(st.integers(2, 3), st.sampled_from(["truncate", "drop"]), MOST, st.data())
def test_several_lengths_follow_their_plain_definition(width, overflow, most, data):
    capacities = data.draw(st.lists(st.integers(1, 12), min_size=width, max_size=width))
    sizes = data.draw(st.lists(st.tuples(*[st.integers(0, 8)] * width), max_size=60))
    check_several(np.reshape(sizes, (-1, width)), capacities, overflow, most)


@pytest.mark.parametrize("most", [None, 2])
def test_several_lengths_in_several_hands(most):
    sizes = np.random.default_rng(0).integers(0, 9, (1500, 2))
    assert len(check_several(sizes, [12, 9], "drop", most)) > 512


def check_several(sizes, capacities, overflow, most):
    packed = pack(sizes, dict(zip("abc", capacities, strict=False)), "best_fit", overflow, most)
    fits = (sizes <= capacities).all(axis=1, keepdims=True)
    kept = np.minimum(sizes, capacities) if overflow == "truncate" else sizes * fits
    rows = [[index for index, _, _ in row] for row in rows_in(packed)]
    assert rows == plain.several_lengths(kept.tolist(), capacities, most or math.inf)
    assert sorted(n for row in rows for n in row) == np.flatnonzero(kept.any(axis=1)).tolist()
    assert all((kept[row].sum(axis=0) <= capacities).all() for row in rows)
    assert all(len(row) <= (most or math.inf) for row in rows)
    return rows


def fill_of(lengths, length, overflow="split"):
    packed = pack(lengths, length, overflow=overflow)
    return packed.tokens / (len(packed) * length)


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("count", [6000, 20_000])
def test_log_normal_lengths_fill_the_rows(count, overflow):
    for seed in range(examples(10)):
        lengths = np.random.default_rng(seed).lognormal(6, 0.9, count).astype(int)
        assert fill_of(lengths, 2048, overflow) >= 0.998


def test_wordnets_glosses_fill_the_rows():
    if not (paths := sorted(pathlib.Path("/usr/share/wordnet").glob("data.*"))):
        pytest.skip("Debian's wordnet-base is not installed")
    lines = (line for path in paths for line in path.read_bytes().splitlines())
    lengths = [len(line.partition(b"| ")[2].strip()) for line in lines if b"| " in line]
    assert len(lengths) > 100_000
    assert fill_of(lengths, 512) >= 0.998


def test_neighbouring_rows_are_not_alike():
    rows = rows_in(pack(np.random.default_rng(0).lognormal(6, 0.9, 6000).astype(int), 2048))
    longest = [row[0][2] - row[0][1] for row in rows]
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.1


class Measured:
    def __init__(self):
        self.lengths, self.calls = np.random.default_rng(0).integers(1, 9, (1000, 1)), 0

    def __call__(self, indices):
        self.calls += 1
        return self.lengths[indices]


@pytest.mark.parametrize("method", packing.METHODS)
def test_a_pass_in_order_holds_one_group_and_a_shuffle_plans_each_a_few_times(method):
    with in_groups_of(100):
        packed = PackPlan(1000, Measured(), PackRules.of(16, method, "error", None))
        packed, held = pickle.loads(pickle.dumps(packed)), []
        for row in range(len(packed)):
            packed.segments(np.array([row]))
            held.append(len(packed._held))
        # A row of "concat" may reach across two.
        assert (max(held), packed._measure.calls) == (1 + (method == "concat"), 20)
        for row in np.random.default_rng(0).integers(len(packed), size=2000):
            packed.segments(np.array([row]))
        assert packed._measure.calls <= 30


def test_lengths_that_have_changed_are_refused():
    packed = PackPlan(1000, measure := Measured(), PackRules.of(16, "best_fit", "error", None))
    measure.lengths[5] += 1
    with pytest.raises(DataError, match="other lengths than when they were packed"):
        pickle.loads(pickle.dumps(packed)).segments(np.array([0]))


def test_splitting_huge_examples_points_to_concat(monkeypatch, warnings_logged):
    def plan(method):
        lengths = np.full((1000, 1), 10**9)
        return PackPlan(1000, lengths.__getitem__, PackRules.of(2048, method, "split", None))

    monkeypatch.setattr(packing._FittedGroup, "__init__", mock.Mock(side_effect=MemoryError))
    with pytest.raises(Error, match=r"488281250 pieces.*method='concat'"):
        plan("best_fit")
    assert len(plan("concat")) == 488281250
    assert ["method='concat'" in text for text in warnings_logged()] == [True]


@pytest.mark.parametrize("groups", [32, 33, 320])
def test_rows_are_planned_once_or_a_warning_points_to_stored_rows(
    groups, monkeypatch, tmp_path, warnings_logged
):
    monkeypatch.setattr(packing, "GROUP", 2)
    monkeypatch.setattr(packing, "best_fit", mock.Mock(wraps=packing.best_fit))
    rows = SequenceSource([[1, 2]] * 2 * groups).pack(4)
    Loader(rows, global_batch_size=groups, seed=0).batch(0, host_id=0, host_count=1)
    assert (packing.best_fit.call_count == groups) == (groups == 32)
    Loader(rows.prepare(tmp_path), global_batch_size=4, seed=0)
    assert ["pack=Packing" in text for text in warnings_logged()] == [True] * (groups > 32)
