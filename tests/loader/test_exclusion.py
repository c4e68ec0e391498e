"""`index_key` and `exclude`."""

import json
from itertools import islice

import numpy as np
import pytest
import writers
from helpers import alone, assert_identical, examples, in_order, numbers, on_hosts
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, Mixture, Padding, SequenceSource, numpy_fn
from dethost.errors import ArgumentError
from dethost.planning import exclusion

SHUFFLES = st.sampled_from([False, True, BlockShuffle(2, 2, 2), BlockShuffle(1, 1, 4)])


class Poisoned(dethost.Source):
    example_bytes = 8

    def __init__(self, size, bad=(), base=100):
        self.size, self.bad, self.base = size, set(bad), base

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert index not in self.bad
        return {"id": self.base + index}


@numpy_fn
def noisy(example, rng):
    return {**example, "noise": rng.random()}


def check_only_these_rows_are_filler(batches, whole, is_excluded, first_kept=None):
    for step, (batch, before) in enumerate(zip(batches, whole, strict=True)):
        kept = before.get("mask", True) & ~is_excluded(step, before)
        assert batch["mask"].tolist() == kept.tolist()
        assert batch["index"].tolist() == np.where(kept, before["index"], -1).tolist()
        assert batch["noise"][kept].tolist() == before["noise"][kept].tolist()
        assert batch["id"].tolist() == np.where(kept, before["id"], first_kept or 0).tolist()


@settings(max_examples=examples(60))
@given(
    st.integers(2, 40),
    st.sets(st.integers(0, 39)),
    SHUFFLES,
    st.sampled_from(["carry", "drop", "pad"]),
    st.sampled_from(["zeros", "repeat"]),
)
def test_excluded_examples_are_not_read_and_no_other_row_moves(size, bad, shuffle, last, filler):
    bad = {index for index in bad if index < size - 1}
    options = {"global_batch_size": 4, "seed": 0, "shuffle": shuffle, "last_batch": last}
    options |= {"num_epochs": 2, "preprocess_fn": noisy, "index_key": "index"}
    plain = Loader(Poisoned(size), **options)
    whole = on_hosts(plain, 1)
    assert [x["index"].tolist() for x in whole] == [
        plain.plan.indices(step).tolist() for step in range(len(plain))
    ]
    loader = Loader(Poisoned(size, bad), exclude=bad, padding=Padding(filler=filler), **options)
    first_kept = 100 + min(set(range(size)) - bad) if filler == "repeat" else None
    check_only_these_rows_are_filler(
        on_hosts(loader, 2), whole, lambda _, batch: np.isin(batch["index"], list(bad)), first_kept
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_mixture(workers):
    def loader_of(exclude):
        bad = exclude or {}
        sizes = {"a": 1, "b": 9, "c": 9}
        given = {x: Poisoned(n, bad.get(x, ()), 100 * ord(x)) for x, n in sizes.items()}
        options = {"exclude": exclude, "options": LoaderOptions(num_workers=workers)}
        mixture = Mixture({**given, "unused": Poisoned(5)}, sizes)
        return Loader(
            mixture, global_batch_size=6, seed=0, preprocess_fn=noisy, index_key="index", **options
        )

    exclude = {"a": [0], "b": np.array([0, 4]), "unused": range(2)}
    loader = loader_of(exclude)

    def is_excluded(step, _):
        rows = zip(loader.plan.sources(step), loader.plan.indices(step), strict=True)
        return np.array([index in exclude.get(name, ()) for name, index in rows])

    batches = list(islice(alone(loader), 12))
    check_only_these_rows_are_filler(batches, list(islice(alone(loader_of(None)), 12)), is_excluded)
    spec = {name: (x.shape, x.dtype) for name, x in loader.element_spec.items()}
    assert spec == {name: (x.shape, x.dtype) for name, x in batches[0].items()}


def test_a_traced_function_learns_its_types_from_the_others():
    joined = dethost.concatenate([Poisoned(2, [0]), Poisoned(2, [0])])
    loader = in_order(joined, 4, exclude=[0, 2], preprocess_fn=lambda x: x["id"] + 1)
    assert loader.batch(0)["example"].tolist() == [0, 102, 0, 102]


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(4, 2, 2)])
@pytest.mark.parametrize("kind", ["jsonl", "megatron", "prepared", "parquet"])
def test_files_also_when_whole_windows_are_excluded(kind, shuffle, tmp_path):
    source = writers.write(kind, tmp_path, documents := writers.corpus(60))[1](tmp_path)
    options = {"global_batch_size": 4, "seed": 0, "num_epochs": 1, "padding": writers.PADDING}
    loader = Loader(source, shuffle=shuffle, exclude=range(57), **options)
    assert sorted(writers.documents_in(on_hosts(loader, 2))) == documents[57:]


def test_an_excluded_packed_row_has_no_segment():
    packed = SequenceSource([{"tokens": [1, 2]}, {"tokens": [3, 4]}]).pack(2, method="concat")
    batch = in_order(packed, 2, exclude=[0], padding=Padding(filler="repeat")).batch(0)
    assert (batch["tokens"].tolist(), batch["segment_ids"].tolist()) == (
        [[3, 4]] * 2,
        [[0, 0], [1, 1]],
    )


def test_where_the_index_stands_and_who_sees_it():
    pairs = dethost.ArraySource((np.arange(3) + 10, np.arange(3) + 20))
    _, _, mask, index = in_order(pairs, 4, index_key="i").batch(0)
    assert (mask.tolist(), index.tolist(), index.dtype) == ([1, 1, 1, 0], [0, 1, 2, -1], np.int64)
    bare = Loader(SequenceSource([5, 6]), global_batch_size=2, shuffle=False, index_key="i")
    assert list(bare.batch(0)) == ["example", "i"]
    doubled = in_order(numbers(3), 4, index_key="i", batch_fn=lambda batch: 2 * batch["i"])
    assert next(alone(doubled, batch_dims=[2, 2])).tolist() == [[0, 2], [4, -2]]
    assert "mask" in Loader(numbers(3), global_batch_size=2, seed=0, exclude=[]).batch(0)
    assert not in_order(numbers(3), exclude=range(3)).batch(0)["mask"].any()


MIXTURE = Mixture({"a": numbers(5), "b": numbers(9)}, source_key="from")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (numbers(5), {"index_key": "id"}, "already have a feature 'id'.*another index_key"),
        (numbers(5), {"index_key": "mask", "exclude": []}, "already have a feature 'mask'"),
        (MIXTURE, {"index_key": "from"}, "already have a feature 'from'"),
        (numbers(5), {"index_key": 0}, "index_key must be a string"),
        (numbers(5), {"exclude": [5]}, "the index 5, but the source has 5 examples"),
        (numbers(5), {"exclude": [2, -1]}, "-1 stands for filler"),
        (numbers(5), {"exclude": 3}, "flat sequence of indices"),
        (numbers(5), {"exclude": [True] * 5}, "np.flatnonzero"),
        (numbers(5), {"exclude": [[1], [2, 3]]}, "flat sequence of indices"),
        (numbers(5), {"exclude": {"a": [1]}}, "is for a Mixture"),
        (MIXTURE, {"exclude": [1]}, "must be a dict such as {'a'"),
        (MIXTURE, {"exclude": {"c": [1]}}, r"'c', which is none of the sources \['a', 'b'\]"),
        (MIXTURE, {"exclude": {"a": [7]}}, r"exclude\['a'\] has the index 7"),
        (Poisoned(1), {"exclude": [0]}, "names every example"),
        (numbers(1), {"exclude": [0], "padding": Padding(filler="repeat")}, "names every example"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(source, options, message):
    with pytest.raises(ArgumentError, match=message):
        Loader(source, global_batch_size=2, seed=0, **options)


MANY = list(range(0, 9000, 3))


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        (None, [7], None),
        ([7], [7, 8], None),
        (MANY, [*MANY, 1], None),
        ([7, 8], [8, 9, 10], "some of 2, such as [7]"),
        ([7], None, "such as [7]"),
        (MANY, [0, *MANY[2:]], "some of 3000"),
        (MANY, [0, 1, *MANY[2:]], "some of 3000"),
    ],
)
def test_states_restore_and_warn_when_examples_are_back(before, after, warning, warnings_logged):
    def iterator(exclude, step):
        loader = Loader(numbers(9000), global_batch_size=4, seed=0, exclude=exclude)
        return alone(loader, start_step=step)

    state, resumed = json.dumps(iterator(before, 50).get_state()), iterator(after, 0)
    assert len(state) < 1000
    resumed.set_state(state)
    assert_identical([next(resumed)], [next(iterator(after, 50))])
    assert [warning in each for each in warnings_logged()] == [True] * bool(warning)


@given(st.sets(st.integers(0, 30)), st.integers(0, 35), st.integers(1, 9))
def test_the_first_indices_outside_an_exclusion(excluded, start, count):
    found = exclusion.first_outside(np.array(sorted(excluded), np.int64), start, count)
    assert found.tolist() == [n for n in range(start, 99) if n not in excluded][:count]


def test_an_exclusion_is_digested_once(monkeypatch):
    digested = []
    monkeypatch.setattr(exclusion, "_digest", lambda indices: digested.append(indices.tolist()))
    iterator = alone(in_order(numbers(9), exclude=[7, 0, 7, 3]))
    assert iterator.get_state() == iterator.get_state()
    assert digested == [[0, 3, 7]]
