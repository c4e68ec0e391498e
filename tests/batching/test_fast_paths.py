"""Each shortcut gives what the plain way does."""

import pickle
from unittest import mock

import numpy as np
from helpers import examples
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dethost import Padding
from dethost.batching import copying
from dethost.batching.failures import RowError
from dethost.batching.generators import seeds_of
from dethost.batching.layout import Layout, layout_like

INTEGERS = st.integers(-5, 5) | st.sampled_from([2**53 + 1, 2**63 - 1, -(2**63)])
ODD = st.sampled_from([True, 1.5, 2.0, 2**63, "3", b"4", None, np.int32(7), np.float32(0.1), [1]])
SCALARS = [INTEGERS, st.floats(), st.booleans(), st.text(max_size=2), st.binary(max_size=2)]


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 2**32), min_size=1, max_size=5))
def test_an_examples_generator_is_numpys_own_for_its_key(keys):
    for key, seed in zip(keys, seeds_of(np.array(keys, np.uint64)), strict=True):
        own, plain = seed.generator(), np.random.Generator(np.random.PCG64(key))
        assert own.bit_generator.state == plain.bit_generator.state
        assert own.spawn(2)[1].random() == plain.spawn(2)[1].random()
        assert pickle.loads(pickle.dumps(own)).spawn(1)[0].random() == plain.spawn(1)[0].random()


@st.composite
def flat_examples(draw):
    """Returns examples, nearly all alike, and their padding."""
    scalar = draw(st.sampled_from(SCALARS))
    mostly = st.one_of(*[scalar.map(lambda x: x) for _ in range(8)], ODD)
    if draw(st.booleans()):
        values, padding = [draw(scalar), *draw(st.lists(mostly, max_size=4))], Padding()
    else:
        values = [[draw(scalar)], *draw(st.lists(st.lists(mostly, max_size=4), max_size=4))]
        padding = Padding(shapes={"x": [3]})
        if scalar is INTEGERS and draw(st.booleans()):
            values = [np.array(value, object if [1] in value else None) for value in values]
    return [{"x": value, "id": n} for n, value in enumerate(values)], padding


def fitted(layout, rows):
    try:
        return [(leaf.dtype, repr(leaf.tolist())) for leaf in layout.fit(rows)]
    except RowError as error:
        return error.row, str(error)


@settings(max_examples=examples(200))
@given(flat_examples())
@example(([{"x": [b""]}, {"x": [b"\x80", "3"]}], Padding(shapes={"x": [3]})))
def test_flat_dicts_are_joined_as_any_tree_is(case):
    rows, padding = case
    layout = layout_like(rows, padding)
    with mock.patch.object(Layout, "_flat_columns", return_value=None):
        expected = fitted(layout, rows)
    assert fitted(layout, rows) == expected


ARRAYS = st.sampled_from([np.arange(6).reshape(2, 3).T, np.array([[1], None], object)])


@given(st.dictionaries(st.text(max_size=1), st.one_of(*SCALARS, ODD, ARRAYS)))
def test_flat_dicts_are_copied_as_any_tree_is(features):
    def copied():
        originals = []
        result = copying.copy_example(features, originals)
        shared = [result[name] is value for name, value in features.items()]
        return repr(result), shared, set(map(id, originals))

    with mock.patch.object(copying, "_flat_copy", return_value=None):
        expected = copied()
    assert copied() == expected
