"""Values, types and structures reach a batch unchanged, or give an error that names them."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
import tensorflow as tf
from clu import deterministic_data as clu
from helpers import alone, as_numpy, assert_identical, in_order, numbers, on_hosts, one_epoch

import dethost
from dethost import ArraySource, Loader, Padding, SequenceSource, numpy_fn

ROWS = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ["data"]), jax.P("data"))
FUNCTIONS = [None, lambda x: x, numpy_fn(np.float64)]


def objects(*items):
    return np.fromiter(items, object, len(items))


def whole(source, size, **options):
    return Loader(source, global_batch_size=size, shuffle=False, **options)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_numbers_held_as_objects_keep_their_values(function, shape):
    source = ArraySource(objects(1, 2.5, 3.9, True).reshape(shape))
    loader = in_order(source, 6, preprocess_fn=function)
    (batch,) = on_hosts(loader, 1)
    assert batch["example"].ravel().tolist() == [1, 2.5, 3.9, 1, 0, 0]
    assert_identical(on_hosts(loader, 6), [batch])


@pytest.mark.parametrize(
    ("items", "named"),
    [(("a", "b", None), "NoneType None"), (("a", "b", 2.5), "float 2.5"), (("a", "b", {}), "dict")],
)
@pytest.mark.parametrize("source_of", [ArraySource, lambda rows: SequenceSource(rows[:, None])])
def test_tensorflow_gets_no_object_for_a_string(items, named, source_of):
    loader = whole(source_of(objects(*items)), 1, preprocess_fn=lambda x: x)
    loader.batch(1)
    with pytest.raises(dethost.Error, match=f"step 2, index 2.*holds the {named}.*numpy_fn"):
        loader.batch(2)


def test_a_bad_row_in_a_later_piece_of_a_large_batch_is_named():
    source = ArraySource({"x": np.zeros((40, 1 << 20), np.uint8), "s": objects(*["a"] * 39, None)})
    with pytest.raises(dethost.Error, match="index 39"):
        whole(source, 40, preprocess_fn=lambda e: e["s"]).batch(0)


def test_objects_that_no_dtype_holds_stay_as_they_are():
    for items in [(2**60 + 1, 0.5), (2**70, 1), (1, "a")]:
        assert whole(ArraySource(objects(*items)), 2).batch(0).tolist() == list(items)


class Lazy:
    def __init__(self, array, change=lambda rows: rows):
        self.array, self.shape, self.dtype, self.change = array, array.shape, array.dtype, change

    def __len__(self):
        return len(self.array)

    def __getitem__(self, rows):
        return self.change(self.array[rows])


@pytest.mark.parametrize("function", FUNCTIONS[:2])
def test_a_lazy_array_of_objects_is_looked_at_row_by_row(function):
    loader = whole(ArraySource(Lazy(objects(1, 2, 2.5))), 1, preprocess_fn=function)
    assert loader.batch(1).tolist() == [2]
    with pytest.raises(dethost.Error, match="step 2, index 2.*holds 2.5, which is no int64"):
        loader.batch(2)


def test_large_integers_are_never_rounded():
    for hashes in ([2**63 + 5, 3], [2**63 + 5, -3], [2**60 + 1, 0.5]):
        assert whole(SequenceSource([hashes]), 1).batch(0).tolist() == [hashes]
    assert whole(SequenceSource([[1e300, 1]]), 1).batch(0).dtype == np.float64
    with pytest.raises(dethost.Error, match="index 1.*dtype int64"):
        whole(SequenceSource([0.5, 2**53 + 1]), 2).batch(0)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "odd", [np.float32([1.5]), np.float32([2]), np.int32([[1]]), ["a"], [[1], [2, 3]]]
)
def test_a_ragged_row_of_another_kind_is_named_at_its_own_step(function, odd):
    rows = objects(*(np.int32([n] * (n % 3)) for n in range(200)))
    rows[150] = odd
    batches = alone(whole(ArraySource(rows), 1, preprocess_fn=function, padding=Padding([2])))
    for _ in range(150):
        next(batches)
    with pytest.raises(dethost.Error, match="step 150, index 150.*does not fit the other rows"):
        next(batches)


def stop(rows):
    raise StopIteration


@pytest.mark.parametrize(
    ("change", "message"),
    [(stop, "StopIteration"), (lambda rows: np.tile(rows, 2), "2 rows were asked for, and 4")],
)
def test_an_array_that_misbehaves_is_an_error_and_not_the_end(change, message):
    with pytest.raises(dethost.DataError, match=message):
        list(alone(in_order(ArraySource(Lazy(np.arange(4), change)), 2)))


def test_stop_iteration_from_anywhere_in_a_source_is_not_the_end():
    class Ending(list):
        def __len__(self):
            return stop(None) if self.has_ended else 4

    sequence = Ending(range(4))
    sequence.has_ended = False
    loader = in_order(SequenceSource(sequence), 2)
    sequence.has_ended = True
    with pytest.raises(dethost.Error, match="step 0.*StopIteration"):
        list(alone(loader))


def test_a_series_is_read_by_place_and_not_by_label():
    class Series(Lazy):
        iloc = None

        def __array__(self, dtype=None, copy=None):
            return self.array

    assert whole(ArraySource(Series(np.arange(4), np.flip)), 4).batch(0).tolist() == [0, 1, 2, 3]


def test_a_table_of_examples_in_an_array_source_points_to_sequence_source(warnings_logged):
    class Table:
        shape = (2, 1)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return [{"a": 1}, {"a": 2}][index]

    source = ArraySource(Table())
    (message,) = warnings_logged()
    assert re.search("Table.*Use SequenceSource", message)
    with pytest.raises(dethost.Error, match="SequenceSource"):
        whole(source, 2, preprocess_fn=lambda e: e["a"])
    assert whole(SequenceSource(Table()), 2, preprocess_fn=lambda e: e["a"]).batch(0).tolist() == [
        1,
        2,
    ]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["x", "name"], meta_fields=["kind"]
)
@dataclasses.dataclass
class Example:
    x: object
    name: object
    kind: str = "train"


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def test_a_registered_pytree_keeps_its_form():
    make = numpy_fn(lambda e: Example(Pair([1] * e["id"], e["id"]), str(e["id"])))
    padding = Padding({"x": {0: [3]}})
    loader = Loader(
        numbers(4), global_batch_size=4, shuffle=False, preprocess_fn=make, padding=padding
    )
    batch, data = next(loader.iterate(sharding=ROWS, with_host_data=True))
    assert (type(batch), batch.kind, batch.name) == (Example, "train", None)
    assert [leaf.sum().item() for leaf in jax.tree.leaves(batch)] == [6, 6]
    assert batch.x.items[0].sharding == ROWS
    assert data["example"].name.tolist() == ["0", "1", "2", "3"]
    assert loader.element_spec.x.items[0].shape == (4, 3)
    for wrap in (numpy_fn, lambda function: function):
        loader = whole(numbers(4), 2, batch_fn=wrap(lambda batch: Example(batch["id"], None)))
        assert next(loader.iterate(sharding=ROWS)).x.tolist() == [0, 1]


def test_static_fields_that_differ_are_not_overwritten():
    make = numpy_fn(lambda e: Example(e["id"], None, "test" if e["id"] == 3 else "train"))
    with pytest.raises(dethost.Error, match="index 3.*static fields.*test.*train"):
        whole(numbers(4), 4, preprocess_fn=make).batch(0)


@dataclasses.dataclass
class Unregistered:
    x: object


def test_other_objects_are_named_by_type_and_an_empty_batch_is_an_error(warnings_logged):
    beside = numpy_fn(lambda e: {**e, "other": Unregistered(1)})
    assert list(next(whole(numbers(4), 2, preprocess_fn=beside).iterate(sharding=ROWS))) == ["id"]
    (message,) = warnings_logged()
    assert "'other' (Unregistered)" in message and "strings" not in message
    for make in (whole, in_order):
        loader = make(numbers(4), 2, preprocess_fn=numpy_fn(Unregistered))
        for _ in range(2):
            with pytest.raises(dethost.Error, match=r"\(Unregistered\), and no feature is left"):
                next(loader.iterate(sharding=ROWS))
        _, data = next(loader.iterate(sharding=ROWS, with_host_data=True))
        assert data["example"][1] == Unregistered({"id": 1})


@pytest.mark.parametrize("wrap", [numpy_fn, lambda function: function])
def test_a_list_of_dicts_is_a_list_in_a_function_and_a_tuple_in_a_batch(wrap):
    messages = [{"n": 1}, {"n": 2}]
    expected = tuple({"n": np.array([n])} for n in (1, 2, 1))
    for example, function in [
        ({"messages": messages}, lambda e: e["messages"] + e["messages"][:1]),
        (messages, lambda e: e + e[:1]),
        (messages, lambda first, second: [first, second, first]),
    ]:
        batch = whole(SequenceSource([example]), 1, preprocess_fn=wrap(function)).batch(0)
        assert_identical([batch], [expected])
    assert type(whole(SequenceSource([{"m": messages}]), 1).batch(0)["m"]) is tuple


@pytest.mark.parametrize("wrap", [numpy_fn, lambda function: function])
def test_the_key_stays_out_of_the_batch_unless_it_is_put_there(wrap):
    def batch(function):
        return whole(numbers(4), 2, seed=0, preprocess_fn=wrap(function)).batch(0)

    assert list(batch(lambda e: (e, 1))[0]) == ["id"]
    assert list(batch(lambda e: {"inner": {**e}})["inner"]) == ["id"]
    assert list(batch(lambda e: {"key": {"rng": e["rng"]}})["key"]) == ["rng"]
    assert list(batch(lambda e, rng=None: {**e, "rng": rng})) == ["id", "rng"]


def noisy(example, rng=None):
    return {**example, "noise": tf.random.stateless_uniform([], rng), "key": example["rng"]}


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(noisy, rng=tf.constant([1, 2])),
        lambda e, rng=None: {**e, "key": e["rng"]},
        lambda e: (e, 1),
    ],
)
def test_the_factory_hands_over_the_key_as_clu_does(small, function):
    options = dict(split="test", batch_dims=[4], num_epochs=1, shuffle=False)
    batches = [
        as_numpy(
            library.create_dataset(
                small, rng=jax.random.PRNGKey(0), preprocess_fn=function, **options
            )
        )
        for library in (dethost, clu)
    ]
    assert_identical(*batches)


def test_an_optional_rng_gets_the_key_both_ways_and_a_bound_one_is_kept(small):
    def both(example, rng=None):
        return {"feature": example["rng"], "rng": rng}

    for example in as_numpy(one_epoch(small, "validation", rng=0, preprocess_fn=both)):
        assert example["feature"].tolist() == example["rng"].tolist()
    bound = functools.partial(lambda e, rng: rng, rng=7)
    for function in (bound, numpy_fn(bound), functools.partial(numpy_fn(bound.func), rng=7)):
        assert whole(numbers(4), 2, seed=0, preprocess_fn=function).batch(0).tolist() == [7, 7]


def only_even(example):
    if example["id"] % 2 == 0:
        return example
    return None


@pytest.mark.parametrize(
    "function", [lambda e: None, only_even, numpy_fn(lambda e: None), numpy_fn(only_even)]
)
@pytest.mark.parametrize("source", [numbers(4), SequenceSource([{"id": n} for n in range(4)])])
def test_a_function_that_returns_none_is_pointed_to_filter(source, function):
    with pytest.raises(dethost.Error, match=r"source\.filter"):
        in_order(source, 4, preprocess_fn=function).batch(0)


@pytest.mark.parametrize("function", FUNCTIONS[:2])
def test_padding_that_no_example_fits_is_refused_at_construction(function):
    with pytest.raises(
        dethost.Error, match=r"shape \[5\], which does not fit Padding.shapes=\[3\]"
    ):
        whole(ArraySource(np.ones((4, 5))), 2, preprocess_fn=function, padding=Padding([3]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["id"].numpy(), "cannot trace batch_fn.*\n.*numpy_fn"),
        (lambda batch: np.asarray(batch["id"]), "cannot trace batch_fn"),
        (lambda batch: batch["typo"], "cannot trace batch_fn.*typo"),
        (lambda batch: None, "returned None"),
        (lambda batch, rng: batch, "batches have no key.*mixup.*jitted step"),
        (numpy_fn(lambda batch, *, rng: batch), "batches have no key.*mixup.*jitted step"),
        (numpy_fn(lambda x, y: x), "cannot be called with 1 argument"),
    ],
)
def test_a_batch_fn_that_can_never_work_is_refused_at_construction(function, message):
    with pytest.raises(dethost.Error, match=message):
        whole(numbers(8), 8, batch_fn=function)


def test_a_batch_fn_for_one_shape_works_there_and_is_refused_by_iterate_elsewhere():
    loader = whole(numbers(8), 8, batch_fn=lambda b: tf.ensure_shape(b["id"], [2, 2])[1])
    batches = loader.iterate(host_id=0, host_count=2, batch_dims=[2, 2])
    assert next(batches).tolist() == [2, 3]
    with pytest.raises(dethost.Error, match="cannot trace batch_fn"):
        loader.iterate(host_id=0, host_count=2)
    pairs = ArraySource((np.arange(4), np.arange(4)))
    assert whole(pairs, 2, batch_fn=lambda x, rng: x + rng).batch(0).tolist() == [0, 2]


def test_the_spec_of_a_batch_fn_that_fails_on_blank_rows():
    source = ArraySource(np.array(["12", "34"]))
    for function in (tf.strings.to_number, numpy_fn(lambda batch: batch.astype(np.float32))):
        spec = whole(source, 2, batch_fn=function).element_spec
        assert (spec.shape, spec.dtype) == ((2,), np.float32)
    distinct = numpy_fn(lambda batch: batch if len(set(batch)) == 2 else 1 / 0)
    loader = whole(source, 2, batch_fn=distinct)
    with pytest.raises(dethost.Error, match="On a blank batch: batch_fn raised ZeroDivision"):
        _ = loader.element_spec
    assert loader.batch(0).tolist() == ["12", "34"]


def test_shapes_that_vary_on_several_hosts_get_one_warning(warnings_logged):
    loader = whole(numbers(8), 2, batch_fn=numpy_fn(lambda b: np.ones((1, b["id"].max()))))
    assert [loader.batch(step, host_id=0, host_count=1).shape[1] for step in (0, 1)] == [1, 3]
    assert not warnings_logged()
    assert [loader.batch(n, host_id=0, host_count=2).shape[1] for n in range(3)] == [0, 2, 4]
    (message,) = warnings_logged()
    assert "hosts may differ" in message


@pytest.mark.parametrize(
    "trim", [numpy_fn(lambda x: x[:, : x.sum(1).max()]), lambda x: x[:, : tf.reduce_sum(x[-1])]]
)
def test_the_spec_leaves_open_what_depends_on_the_data(trim):
    loader = whole(ArraySource(np.tri(4, dtype=np.int32)), 2, batch_fn=trim)
    assert loader.element_spec.shape == (2, None)
    assert [batch.shape for batch in loader.as_dataset().take(2)] == [(2, 2), (2, 4)]


def test_the_spec_of_a_tokenizing_batch_fn_fits_its_batches():
    split = numpy_fn(lambda texts: np.array([[len(w) for w in text.split()] for text in texts]))
    loader = whole(ArraySource(np.array(["a bb", "ccc d"])), 2, batch_fn=split)
    assert (loader.element_spec.shape, loader.element_spec.dtype) == ((2, None), np.int64)


def test_masked_values_get_a_warning(warnings_logged):
    ArraySource(np.ma.array([1, 2]))
    assert not warnings_logged()
    ArraySource(np.ma.array([1, -999], mask=[0, 1]))
    assert "array.filled" in warnings_logged()[0]


@pytest.mark.parametrize("function", [None, lambda example: example])
def test_left_padding_comes_before_the_values_on_every_axis(function):
    rows = [{"line": np.ones(n, int), "grid": np.ones((n, 3 - n), int)} for n in (1, 2)]
    padding = dethost.Padding({"line": [3], "grid": [2, 3]}, values=-1, side="left")
    batch = in_order(
        dethost.SequenceSource(rows), 2, padding=padding, preprocess_fn=function
    ).batch(0)
    assert batch["line"].tolist() == [[-1, -1, 1], [-1, 1, 1]]
    assert batch["grid"].tolist() == [[[-1, -1, -1], [-1, 1, 1]], [[-1, -1, 1], [-1, -1, 1]]]


def test_left_padding_of_a_ragged_tensor():
    padding = dethost.Padding([3, 3], side="left")
    ragged = lambda example: tf.ragged.constant([[1, 2], [3]])  # noqa: E731
    batch = in_order(dethost.ArraySource(np.arange(1)), 1, padding=padding, preprocess_fn=ragged)
    assert batch.batch(0)["example"].tolist() == [[[0, 0, 0], [0, 1, 2], [0, 0, 3]]]
    with pytest.raises(dethost.Error, match="'right' or 'left'"):
        dethost.Padding(side="start")
