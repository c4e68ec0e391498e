"""`host_keys`: features that come as objects, whatever they hold."""

import json

import jax
import numpy as np
import pytest
from helpers import alone, examples, in_order, numbers, on_hosts
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost import ArraySource, FileSource, Loader, Mixture, Padding, SequenceSource, numpy_fn
from dethost.errors import ArgumentError
from dethost.util.vectors import objects

VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)
TESTS = [[{"in": [1, 2], "out": "3"}], [], None, {"a": [[1], [2, 3]]}, [1, 2], [3, 4]]


def with_tests():
    return SequenceSource([{"id": n, "tests": tests} for n, tests in enumerate(TESTS)])


@settings(max_examples=examples(60))
@given(
    st.lists(VALUES, min_size=1, max_size=9),
    st.sampled_from([None, numpy_fn(lambda example: example)]),
    st.sampled_from([Padding(), Padding(filler="repeat"), Padding(values=7)]),
)
def test_any_values_come_as_they_are_and_filler_is_none(values, function, padding):
    source = SequenceSource([{"id": n, "meta": value} for n, value in enumerate(values)])
    loader = in_order(source, 4, host_keys=["meta"], preprocess_fn=function, padding=padding)
    batches = on_hosts(loader, 2)
    assert {(x["meta"].shape, x["meta"].dtype) for x in batches} == {((4,), np.dtype(object))}
    found = [value for batch in batches for value in batch["meta"]]
    assert found == values + [None] * (-len(values) % 4)
    assert loader.element_spec["meta"].shape == (4,)


def test_an_example_that_lacks_the_feature_has_none_wherever_it_stands(tmp_path):
    lines = [{"id": 0}, {"id": 1, "tests": TESTS[0]}, {"id": 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (batch,) = alone(in_order(FileSource(tmp_path / "a.jsonl"), 3, host_keys="tests"))
    assert batch["tests"].tolist() == [None, TESTS[0], None]
    mixture = Mixture({"a": numbers(2), "b": with_tests()}, epochs=1)
    (batch,) = alone(Loader(mixture, global_batch_size=8, shuffle=False, host_keys=["tests"]))
    assert [x for x in batch["tests"] if x is not None] == [x for x in TESTS if x is not None]


@pytest.mark.parametrize("function", [None, lambda example: example])
def test_columns_become_objects(function):
    ragged = objects([np.arange(n) for n in (1, 3)])
    source = ArraySource({"meta": {"id": np.array([5, 6]), "steps": ragged}, "x": np.ones((2, 3))})
    (batch,) = alone(in_order(source, 3, host_keys=["meta", "x"], preprocess_fn=function))
    assert [(x["id"], x["steps"].tolist()) for x in batch["meta"][:2]] == [(5, [0]), (6, [0, 1, 2])]
    assert batch["x"].shape == (3,) and batch["x"][1].tolist() == [1] * 3 and batch["x"][2] is None


def test_under_a_sharding_they_are_in_the_hosts_data():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
    loader = in_order(with_tests(), 16, host_keys=["tests"], repeats=2)
    ((batch, data),) = loader.iterate(sharding=sharding, with_host_data=True, microbatches=2)
    assert set(batch) == {"id", "mask"} and data["tests"].shape == data["rows"].shape == (2, 8)
    assert data["tests"].ravel().tolist() == [x for x in [*TESTS, None, None] for _ in "ab"]
    assert data["tests"][0, 0] is not data["tests"][0, 1]


def test_a_numpy_batch_fn_moves_them_with_their_rows_and_a_traced_one_is_refused():
    def reverse(batch):
        return {name: rows[::-1] for name, rows in batch.items()}

    with pytest.raises(ArgumentError, match="cannot hold the host_keys.*numpy_fn"):
        in_order(with_tests(), 6, host_keys=["tests"], batch_fn=reverse)
    batch = in_order(with_tests(), 6, host_keys=["tests"], batch_fn=numpy_fn(reverse)).batch(0)
    assert batch["tests"].tolist() == [TESTS[n] for n in batch["id"]] == TESTS[::-1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: in_order(with_tests(), host_keys=["tests", "idd"]), r"names \['idd'\].*\['id'\]"),
        (lambda: in_order(with_tests(), host_keys=[0]), "list of features' names"),
        (lambda: in_order(ArraySource(np.arange(3)), host_keys=["a"]), "Return a dict"),
        (lambda: in_order(with_tests(), host_keys=["tests"]).as_dataset(), "Use iterate"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
