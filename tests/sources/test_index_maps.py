"""Sources that renumber others, and built-in sources that users subclass."""

import json
from unittest import mock

import numpy as np
import pytest
from helpers import alone, assert_identical, examples
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import ArraySource, Loader, LoaderOptions, SequenceSource, concatenate, numpy_fn
from dethost.sources import index_maps

DTYPES = st.sampled_from(["int32", "int32", "int64", "uint8"])


@settings(max_examples=examples(60))
@given(st.lists(st.tuples(st.integers(0, 9), DTYPES), min_size=1, max_size=4), st.booleans())
def test_joined_columns_equal_joined_examples(parts, as_tuples):
    def source(number, size, dtype):
        x = (10 * number + np.arange(size)).astype(dtype)
        features = x, np.stack([x, x], axis=1) / 2
        return ArraySource(features if as_tuples else dict(zip("xy", features, strict=True)))

    joined = concatenate(source(n, *part) for n, part in enumerate([(3, "int32"), *parts]))

    def batches():
        loader = Loader(joined, global_batch_size=4, seed=0, num_epochs=1)
        return tuple(alone(loader)), tuple(joined)

    with mock.patch.object(index_maps, "_interleave_columns", return_value=None):
        plain = batches()
    assert_identical(batches(), plain)


def test_like_arrays_are_joined_without_making_examples_of_them():
    joined = concatenate([ArraySource(np.arange(50)), ArraySource(np.arange(50, 100))])
    loader = Loader(joined, global_batch_size=10, seed=0)
    with mock.patch.object(index_maps, "_interleave_examples", side_effect=AssertionError):
        assert loader.batch(3).tolist() == loader.plan.indices(3).tolist()


def test_a_function_changes_an_example_once_though_a_later_one_is_damaged(tmp_path):
    def add_one(example):
        example["x"] += 1
        return {"x": example["x"]}

    # Examples are long, so that the function has begun before the damaged line is decoded.
    lines = [json.dumps({"x": x, "text": "a" * 200_000}) for x in range(40)]
    lines[30] = '{"x": oops}'
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    parts = [
        SequenceSource([{"x": x, "text": "a" * 200_000} for x in range(20)]),
        dethost.FileSource(tmp_path),
    ]
    loader = Loader(
        concatenate(parts),
        global_batch_size=60,
        shuffle=False,
        preprocess_fn=numpy_fn(add_one),
        options=LoaderOptions(max_bad_records=1),
    )
    expected = [*range(1, 21), *range(1, 31), 0, *range(32, 41)]
    assert loader.batch(0)["x"].tolist() == expected


def test_a_source_shows_only_what_the_reference_lists():
    shown = {name for name in dir(ArraySource(np.arange(3))) if not name.startswith("_")}
    assert shown == {name for name in dir(dethost.Source) if not name.startswith("_")}


def test_the_attributes_of_a_subclass_are_its_own(tmp_path):
    class Images(ArraySource):
        def __init__(self):
            super().__init__(np.arange(4))
            self.files = self.read = self.decoder = self._reader = ["a.png"]

    assert list(Images().prepare(tmp_path)) == [0, 1, 2, 3]


def test_a_subclass_may_shorten_a_source_and_name_it():
    class Head(ArraySource):
        identity = property(lambda self: {"dataset": "head"})

        def __len__(self):
            return 3

    loader = Loader(Head(np.arange(9)), global_batch_size=3, shuffle=False)
    assert [loader.batch(step).tolist() for step in (0, 1)] == [[0, 1, 2]] * 2
    state = alone(loader).get_state()
    assert (state["dataset"], state["size"]) == ("head", 3)
    assert list(loader.source) == [0, 1, 2]


def test_a_subclass_may_give_the_size_of_its_examples():
    class Large(SequenceSource):
        example_bytes = 2**40

    loader = Loader(Large([1, 2]), global_batch_size=2, seed=0, shuffle=dethost.BlockShuffle())
    with pytest.raises(dethost.Error, match="max_buffer_bytes"):
        alone(loader)


def test_excluding_one_copy_of_a_selected_example_leaves_the_other():
    twice = concatenate([SequenceSource([{"x": 5}])]).select([0, 0])
    loader = Loader(
        twice, global_batch_size=2, shuffle=False, preprocess_fn=lambda x: x, exclude=[1]
    )
    assert loader.batch(0)["x"].tolist() == [5, 0]
