"""`split`, `shuffle` and `select` of a range."""

import json
import pathlib
import tracemalloc
from fractions import Fraction

import hypothesis
import numpy as np
import pytest
from definitions import plain
from helpers import alone, examples, numbers
from hypothesis import strategies as st

import dethost
from dethost import Loader, SequenceSource, concatenate
from dethost.errors import ArgumentError
from dethost.planning import subsets
from dethost.sources.provenance import Search
from dethost.sources.source import reader_of


class Counting(dethost.Source):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


def iterator(source, **options):
    return alone(Loader(source, global_batch_size=4, seed=0), **options)


def assert_leads_back(source, size):
    """Each example of `Counting(size)` is found where the source has it, and nowhere else."""
    held = list(source)
    provenance = reader_of(source).provenance
    for inner in range(0, size, size // 9 + 1):
        found = [index for index, _ in provenance.holders(Search(None, inner))]
        assert found == [index for index, x in enumerate(held) if x == inner]


_SHARES = st.dictionaries(
    st.text("abc", max_size=2), st.sampled_from([0, 1, 2, 3, 99, 0.1]), min_size=1, max_size=6
).filter(lambda shares: any(shares.values()))


@hypothesis.settings(max_examples=examples(100))
@hypothesis.given(st.integers(0, 400), _SHARES, st.integers(0, 9))
def test_the_parts_of_a_split_are_disjoint_exact_spread_and_in_order(size, shares, seed):
    sources = Counting(size).split(shares, seed=seed)
    parts = {name: list(source) for name, source in sources.items()}
    assert list(parts) == list(shares) and parts == plain.split(size, shares, seed)
    assert sorted(x for part in parts.values() for x in part) == list(range(size))
    for name, part in parts.items():
        share = shares[name] / sum(shares.values())
        assert part == sorted(part) and abs(len(part) - size * share) < 1
        # Each of the up to three halvings is out by less than two.
        assert all(abs(place - x * len(part) / size) < 6 for place, x in enumerate(part))
    assert_leads_back(sources[max(shares)], size)
    again = Counting(size).split(dict(reversed(shares.items())), seed=seed)
    assert all(again[name].identity == sources[name].identity for name in shares)


def test_a_split_does_not_fall_in_with_a_period_of_the_data():
    held_out = np.array(list(Counting(100_000).split({"train": 9, "val": 1})["val"]))
    assert (abs(np.bincount(held_out % 10) - 1000) < 120).all()


@pytest.mark.parametrize("size", [10**12, 2**62 - 1])
def test_a_split_of_any_size_is_exact(size):
    parts = subsets.split(size, {"a": Fraction(3), "b": Fraction(4)}, seed=0)
    for start in (0, size // 3, size - 1000):
        found = []
        for count, (cut,) in parts.values():
            near = start * count // size + np.arange(-5, 1005)
            found += cut.items(near[(near >= 0) & (near < count)]).tolist()
        assert sorted(x for x in found if 0 <= x - start < 1000) == [*range(start, start + 1000)]


@pytest.mark.parametrize(
    "subset",
    [
        lambda source: source.split({"train": 999, "val": 1})["train"],
        lambda source: source.shuffle(3),
        lambda source: source.select(range(len(source) - 1000)).select(range(10**11, 0, -3)),
    ],
)
def test_a_trillion_examples_take_no_memory(subset):
    next(iterator(subset(Counting(10**12))))
    tracemalloc.start()
    try:
        batches = iterator(subset(Counting(10**12)), start_step=10**9)
        batches.set_state(json.loads(json.dumps(batches.get_state())))
        assert next(batches).max() > 10**9
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize("size", [0, 1, 200, 1000])
def test_a_shuffle_is_one_fixed_permutation(size):
    key = plain.epoch_key(5, 17, 0)
    shuffled = Counting(size).shuffle(5)
    assert list(shuffled) == [plain.permute(n, size, key) for n in range(size)]
    assert sorted(shuffled) == list(range(size))
    assert_leads_back(shuffled, size)


_SLICES = st.builds(slice, *[st.none() | st.integers(-40, 40)] * 2, st.sampled_from([1, 2, -1, -3]))


@hypothesis.settings(max_examples=examples(100))
@hypothesis.given(st.lists(st.tuples(_SLICES, st.booleans()), min_size=1, max_size=3))
def test_a_range_selects_what_its_list_does(steps):
    ranged = listed = concatenate([Counting(10), Counting(0), Counting(25), Counting(5)])
    for part, is_range in steps:
        indices = range(len(ranged))[part]
        ranged = ranged.select(indices if is_range else list(indices))
        listed = listed.select(list(indices))
    assert list(ranged) == list(listed) and ranged.identity == listed.identity
    one, other = (reader_of(x).provenance for x in (ranged, listed))
    assert one.part_samples() == other.part_samples()
    assert one.holders(Search(None, 3)) == other.holders(Search(None, 3))


def test_states_with_the_digest_of_a_long_range_restore():
    saved = json.loads(
        (pathlib.Path(__file__).parents[1] / "formats/range-states-1.json").read_text()
    )

    def sources(indices):
        long = Counting(2**21).select(indices)
        return {
            "plain": long,
            "nested": long.select(range(2**21 - 6, 0, -1)),
            "many": concatenate([long, *[Counting(3)] * 16]),
            "mixed": dethost.Mixture({"a": long, "b": Counting(3)}, {"a": 1, "b": 1}),
        }

    listed, shifted = sources(np.arange(5, 2**21)), sources(range(4, 2**21 - 1))
    for name, source in sources(range(5, 2**21)).items():
        (batches := iterator(source)).set_state(saved[name])
        state = batches.get_state()
        assert batches.step == 9 and "range(" in json.dumps(state)
        iterator(listed[name]).set_state(state)
        for other in (saved[name], state):
            with pytest.raises(ArgumentError, match="its batches are others"):
                iterator(shifted[name]).set_state(other)


def test_a_state_is_refused_on_another_subset():
    halves, source = {"a": 1, "b": 1}, numbers(100)
    alike = [
        *source.split(halves).values(),
        source.split(halves, seed=1)["a"],
        source.split({"a": 2, "b": 1, "c": 1})["a"],
        source.select(range(99, -1, -1)).split(halves)["a"],
        source.shuffle(0).split(halves)["a"],
        *(source.select(range(50)).shuffle(seed) for seed in (0, 1)),
        source.select(range(1, 51)).shuffle(0),
    ]
    state = iterator(alike[0]).get_state()
    assert len({json.dumps(each.identity) for each in alike}) == len(alike)
    with pytest.raises(ArgumentError, match="part="):
        iterator(alike[1]).set_state(state)


def test_subsets_of_joined_sources_widen_and_pack(tmp_path):
    joined = concatenate([SequenceSource([x] * 50) for x in (np.int8(1), np.int64(1000))])
    for source in (joined.split({"a": 1, "b": 1})["a"], joined.shuffle(1), joined.shuffle(2)):
        assert Loader(source, global_batch_size=50, seed=0).batch(0).dtype == np.int64
    np.save(tmp_path / "a.npy", np.arange(2, 402, dtype=np.int32).reshape(100, 4))
    part = dethost.TokenSource(tmp_path / "a.npy").shuffle(0).split({"a": 1, "b": 3})["b"]
    rows = [row["tokens"].tolist() for row in part.pack(4, method="concat")]
    assert rows == [example["tokens"].tolist() for example in part]


def test_bad_arguments(warnings_logged):
    for call, message in [
        (lambda s: s.split([0.9, 0.1]), "must be a dict"),
        (lambda s: s.split({"a": -1}), "The share of 'a' is -1"),
        (lambda s: s.split({"a": "1%"}), "must be a number"),
        (lambda s: s.split({"a": 0}), "at least one must be above 0"),
        (lambda s: s.split({"a": 1}, seed=None), "Pass seed=0"),
        (lambda s: s.shuffle(None), "Pass seed=0"),
        (lambda s: s.select(range(10**30)), "the source has 10 examples"),
        (lambda s: s.select(range(-1, 5)), "the index -1"),
    ]:
        with pytest.raises(dethost.Error, match=message):
            call(numbers(10))
    assert len(numbers(10).split({"train": 99, "val": 1, "none": 0})["val"]) == 0
    assert warnings_logged() == ["The shares of ['val'] give none of the 10 examples."]
