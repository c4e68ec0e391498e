"""A mixture that ends, and the epochs that an endless one logs."""

import collections
import json
import logging
from itertools import islice

import numpy as np
import pytest
from definitions import plain
from helpers import alone, assert_identical, examples, numbers, on_hosts
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dethost import ArraySource, BlockShuffle, Buckets, Loader, Mixture
from dethost.errors import ArgumentError, FormatError

SIZES = {"chat": 10, "math": 37, "web": 300}
SOURCES = {name: numbers(size) for name, size in SIZES.items()}
EPOCHS = st.dictionaries(
    st.sampled_from(list(SIZES)), st.sampled_from([0, 0.05, 0.25, 0.5, 1, 1.15, 3]), min_size=1
)
BLOCKS = BlockShuffle(3, 4, 2)


def blended(epochs, **options):
    mixture = Mixture(SOURCES, epochs=epochs, source_key="from")
    return Loader(mixture, **{"global_batch_size": 8, "seed": 3, **options})


def counts_of(epochs):
    counts = {name: round(epochs.get(name, 0) * size) for name, size in SIZES.items()}
    assume(any(counts.values()))
    return counts


def rows_of(batches):
    pairs = (zip(batch["from"].tolist(), batch["id"].tolist(), strict=True) for batch in batches)
    return [(list(SIZES)[place], n) for step in pairs for place, n in step if place >= 0]


@settings(max_examples=examples(30))
@given(EPOCHS, st.sampled_from([8, {0: 4, 3: 16}]), st.sampled_from(["carry", "pad"]))
def test_exactly_those_counts_evenly_spread_in_the_order_of_any_mixture(epochs, size, last_batch):
    counts = counts_of(epochs)
    loader = blended(epochs, global_batch_size=size, last_batch=last_batch)
    batches = on_hosts(loader, 2)
    rows = rows_of(batches)
    assert len(batches) == len(loader) and loader.plan.drawn(len(loader)) == counts
    assert all(batch["mask"].all() for batch in batches[:-1]) and batches[-1]["mask"][0]
    for name, count in counts.items():
        endless = Loader(Mixture(SOURCES, {name: 1}), global_batch_size=count or 1, seed=3)
        assert [n for x, n in rows if x == name] == endless.plan.indices(0)[:count].tolist()
        so_far = np.cumsum([x == name for x, _ in rows])
        assert abs(so_far - count * np.arange(1, len(rows) + 1) / len(rows)).max() < 2
        if count and count % SIZES[name]:
            later = endless.plan.indices(1)[0]
            assert loader.plan.locate(later, count // SIZES[name], name) is None


@settings(max_examples=examples(20))
@given(EPOCHS, st.sampled_from([True, BLOCKS]))
def test_drop_leaves_out_only_the_final_step(epochs, shuffle):
    total = sum(counts_of(epochs).values())
    dropping = blended(epochs, last_batch="drop", shuffle=shuffle)
    rows = rows_of(alone(dropping))
    assert rows == rows_of(alone(blended(epochs, shuffle=shuffle)))[: total - total % 8]
    drawn = dropping.plan.drawn(len(dropping))
    assert +collections.Counter(drawn) == collections.Counter(name for name, _ in rows)
    assert "mask" not in dropping.element_spec


@settings(max_examples=examples(20))
@given(EPOCHS)
def test_the_order_in_blocks_is_its_definition(epochs):
    counts = counts_of(epochs)
    total = sum(counts.values())
    trees = {0: plain.tree_of(counts)}
    expected = [
        plain.draw_in_round(*divmod(position, 8), 8, trees, SIZES, 3, 3, 4, 2, total)[:2]
        for position in range(total)
    ]
    assert rows_of(on_hosts(blended(epochs, shuffle=BLOCKS), 2)) == expected
    assert collections.Counter(name for name, _ in expected) == +collections.Counter(counts)


def test_the_last_round_is_read_in_blocks_too(tmp_path):
    stored = {name: source.prepare(tmp_path / name) for name, source in SOURCES.items()}
    mixture = Mixture(stored, epochs=1, source_key="from")
    loader = Loader(mixture, global_batch_size=8, seed=3, shuffle=BLOCKS)
    assert_identical(on_hosts(loader, 2), list(alone(blended(1, shuffle=BLOCKS))))


def test_one_epoch_of_each_is_an_exact_evaluation():
    expected = [(name, n) for name, size in SIZES.items() for n in range(size)]
    assert sorted(rows_of(on_hosts(blended(1, shuffle=False), 4))) == expected


def test_huge_counts_are_exact():
    sizes = {"a": 2**58 + 1, "b": 3, "c": 10**17 + 7}
    sources = {name: ArraySource(np.broadcast_to(np.int8(0), n)) for name, n in sizes.items()}
    plan = Loader(Mixture(sources, epochs=1), global_batch_size=8, seed=0).plan
    assert plan.drawn(plan.num_steps) == sizes


def restored(saved, step, loader):
    iterator = alone(loader)
    iterator.set_state(json.dumps(alone(saved, start_step=step).get_state()))
    return iterator


@pytest.mark.parametrize("shuffle", [True, BLOCKS])
def test_a_state_restores_on_more_epochs_until_the_end_shows(shuffle):
    short, long = blended(1, shuffle=shuffle), blended(2, shuffle=shuffle)
    assert list(restored(short, len(short), blended(1, shuffle=shuffle))) == []
    seen = rows_of(islice(alone(short), 40)) + rows_of(restored(short, 40, long))
    assert set(collections.Counter(seen).values()) == {2}
    for step in [len(short), *([43] if shuffle is BLOCKS else [])]:
        with pytest.raises(ArgumentError, match="'web': 300.*'web': 600.*the same epochs"):
            restored(short, step, long)


def test_a_state_of_other_counts_is_refused():
    with pytest.raises(ArgumentError, match="'chat': 10.*'chat': 20.*the same epochs"):
        restored(blended(1), 3, blended({"chat": 2, "math": 1, "web": 1}))
    endless = Loader(Mixture(SOURCES, {"web": 1}), global_batch_size=8, seed=3)
    with pytest.raises(ArgumentError, match="the weights {'web': 1}"):
        restored(endless, 3, blended(1))
    with pytest.raises(FormatError, match="length"):
        alone(blended(1)).set_state({**alone(blended(1)).get_state(), "length": -1})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture(SOURCES, {"web": 1}, epochs=1), "weights or epochs"),
        (lambda: blended({"wev": 1}), "epochs names 'wev'.*'web'"),
        (lambda: blended({"web": -1}), "0 or above"),
        (lambda: blended({0: {"web": 1}}), "epochs names 0"),
        (lambda: blended("1"), "must be a number"),
        (lambda: blended({"chat": 0.01}), "gives no example"),
        (lambda: blended(1, num_epochs=2), "Leave it out"),
        (lambda: Loader(Mixture(SOURCES), global_batch_size=8, num_epochs=1), "epochs=1"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_epochs_that_round_to_nothing_draw_a_warning(warnings_logged):
    blended({"chat": 0.01, "math": 0, "web": 1})
    assert warnings_logged() == ["0.01 epochs of 'chat', with 10 examples, are none."]


@pytest.mark.parametrize("group", [Mixture, Buckets])
def test_an_endless_run_logs_new_epochs_ever_more_rarely(group, caplog):
    def logged(source, start, stop):
        caplog.clear()
        loader = Loader(source, global_batch_size=5, seed=0)
        list(islice(alone(loader, start_step=start), stop - start))
        return loader.plan, [x.args for x in caplog.records if "begins epoch" in x.msg]

    caplog.set_level(logging.INFO, logger="absl")
    source = group(SOURCES, {"chat": 1, "web": 1})
    plan, whole = logged(source, 0, 140)
    assert [x[1:] for x in whole] == [*(("chat", 2**n) for n in range(5)), ("web", 1), ("chat", 32)]
    for step, name, epoch in whole:
        assert plan.drawn(step)[name] <= epoch * SIZES[name] < plan.drawn(step + 1)[name]
    assert logged(source, whole[2][0], 140)[1] == whole[2:]
    assert logged(Mixture(SOURCES, epochs=9), 0, 140)[1] == []
