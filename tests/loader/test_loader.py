"""The Loader's batches."""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import alone, as_numpy, assert_identical, examples, in_order, numbers, on_hosts, real
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import (
    ArraySource,
    Loader,
    LoaderOptions,
    Padding,
    SequenceSource,
    TfdsSource,
    numpy_fn,
)
from dethost.testing import strategies, write_dataset


def tf_augment(example):
    noise = tf.random.stateless_normal([3], example["rng"])
    tokens = tf.range(example["id"] % 4)
    return {"id": example["id"], "x": tf.exp(example["x"] / 255.0) + noise, "tokens": tokens}


@numpy_fn
def numpy_augment(example, rng):
    tokens = list(range(example["id"] % 4))
    return {"id": example["id"], "x": example["x"] + rng.normal(size=3), "tokens": tokens}


def loader_of(plan, source, **options):
    return Loader(
        source.select(range(plan.size)),
        global_batch_size=plan.schedule.value,
        seed=plan.seed,
        shuffle=plan.shuffle,
        num_epochs=plan.num_epochs,
        last_batch=plan.last_batch,
        **options,
    )


@pytest.fixture(scope="module")
def sources(small):
    ids = np.arange(1003)
    x = np.float32([ids, ids / 3, -ids]).T
    examples = [{"id": index, "x": row} for index, row in enumerate(x)]
    return [TfdsSource(small, "train"), ArraySource({"id": ids, "x": x}), SequenceSource(examples)]


@settings(max_examples=examples(20))
@given(
    plan=strategies.plans(max_size=60, max_batch_size=12).filter(lambda p: p.size > 1),
    data=st.data(),
)
def test_global_batches_depend_on_no_host_count_thread_count_or_look_ahead(sources, plan, data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    make = functools.partial(
        loader_of,
        plan,
        draw(*sources),
        preprocess_fn=draw(tf_augment, numpy_augment),
        padding=Padding({"tokens": [3]}, -1, filler=draw("zeros", "repeat")),
    )
    reference = make()
    expected = [reference.batch(step, host_id=0, host_count=1) for step in range(len(reference))]
    for step, batch in enumerate(expected):
        indices = plan.indices(step)
        assert real([batch]) == indices[indices >= 0].tolist()
        assert ("mask" in batch) == (plan.last_batch != "drop")
    loader = make(
        options=LoaderOptions(num_threads=draw(None, 1, 5), prefetch=draw(None, 0, 1, 30))
    )
    for host_count in range(1, 13):
        if all(size % host_count == 0 for size in plan.schedule.sizes):
            assert_identical(on_hosts(loader, host_count), expected)


def test_vectorized_functions_give_the_bits_of_each_example_alone(sources):
    def shift(example):
        return {"head": example["x"][:-1], "twice": tf.cast(example["id"] * 2, tf.float32)}

    (batch,) = alone(in_order(sources[0].select(range(9)), 9, preprocess_fn=shift))
    assert batch["twice"].tolist() == [2.0 * n for n in range(9)]
    assert batch["head"].tolist() == np.float32([[n, n / 3] for n in range(9)]).tolist()


def test_large_results_made_in_pieces_are_those_of_each_example_alone(small):
    def enlarge(example, rng):
        x = tf.exp(tf.random.stateless_normal([140_001], rng))
        return {"id": example["id"], "x": x, "uneven": x[: example["id"] % 5]}

    own = Loader(
        TfdsSource(small, "train"),
        global_batch_size=39,
        seed=0,
        preprocess_fn=enlarge,
        padding=Padding(shapes={"uneven": [4]}),
    )
    assert_identical(on_hosts(own, 1, steps=1), on_hosts(own, 39, steps=1))


def test_long_records_reach_tensorflow_a_few_at_a_time(tmp_path):
    texts = [b"%060000d" % n for n in range(100)]
    examples = [{"id": n, "text": text} for n, text in enumerate(texts)]
    builder = write_dataset(
        tmp_path, {"train": examples}, features={"id": np.int64, "text": np.str_}
    )
    own = in_order(TfdsSource(builder, "train"), 100)
    with mock.patch("tensorflow.constant", wraps=tf.constant) as converted:
        batch = own.batch(0)
    assert (batch["id"].tolist(), batch["text"].tolist()) == (list(range(100)), texts)
    assert 1 < max(len(call.args[0]) for call in converted.call_args_list) < 50


def test_a_stateful_op_with_a_seed_draws_anew_for_each_row():
    own = in_order(
        numbers(8),
        preprocess_fn=lambda example: {"x": tf.random.uniform([], seed=1)},
        options=LoaderOptions(allow_stateful=True),
    )
    assert len(set(real(alone(own), "x"))) == 8


def test_hosts_take_equal_steps_and_see_every_label():
    assert len(on_hosts(Loader(numbers(7), global_batch_size=4, seed=0, num_epochs=1), 2)) == 2
    loader = Loader(ArraySource(np.arange(1000) // 250), global_batch_size=64, seed=0)
    assert all(set(loader.batch(0, host_id=h, host_count=4)) == {0, 1, 2, 3} for h in range(4))


@pytest.mark.parametrize(
    "key_of",
    [
        lambda e, rng: (e["id"], rng),
        numpy_fn(lambda e: (e["id"], e["rng"].integers(2**31, size=2))),
    ],
)
def test_a_key_depends_on_seed_epoch_and_index_alone(key_of):
    def keys(**options):
        loader = Loader(numbers(8), num_epochs=3, preprocess_fn=key_of, **{"seed": 0, **options})
        ids, keys, _ = map(np.concatenate, zip(*loader, strict=True))
        return {(n // 8, ids[n]): tuple(keys[n]) for n in range(24)}

    expected = keys(global_batch_size=4)
    assert len(set(expected.values())) == 24
    assert keys(global_batch_size=3, shuffle=False) == expected
    assert set(keys(global_batch_size=4, seed=1).values()).isdisjoint(expected.values())


def test_the_mask_is_there_whenever_the_settings_allow_filler():
    def has_mask(**options):
        return "mask" in Loader(numbers(8), global_batch_size=4, seed=0, **options).batch(0)

    assert has_mask(num_epochs=1) and has_mask(last_batch="pad")
    assert has_mask(options=LoaderOptions(max_bad_records=1))
    assert not has_mask() and not has_mask(num_epochs=1, last_batch="drop")


@pytest.mark.parametrize("function", [None, numpy_fn(lambda e: e), lambda e: e])
def test_filler_holds_the_values_or_repeats_index_zero(function):
    source = SequenceSource([{"n": 5, "s": "a\0"}, {"n": 6, "s": "b"}])

    def last_host(**padding):
        loader = in_order(source, 4, preprocess_fn=function, padding=Padding(**padding))
        batch = loader.batch(0, host_id=3, host_count=4)
        text = batch["s"][0]
        return batch["n"][0], text if isinstance(text, str) else text.decode(), batch["mask"][0]

    assert last_host() == (0, "", False)
    assert last_host(values={"n": -1, "s": "?"}) == (-1, "?", False)
    assert last_host(filler="repeat") == (5, "a\0", False)


def test_batch_dims_spec_length_and_iteration(sources):
    loader = in_order(
        sources[0].select(range(20)), 8, batch_fn=lambda b: {"x": b["x"] * 2, "m": b["mask"]}
    )
    assert {name: (s.shape, s.dtype) for name, s in loader.element_spec.items()} == {
        "x": ((8, 3), np.float32),
        "m": ((8,), bool),
    }
    assert len(loader) == len(list(loader)) == 3
    folded = list(loader.iterate(host_id=1, host_count=2, batch_dims=[2, 2]))
    assert folded[0]["x"][..., 0].tolist() == [[8, 10], [12, 14]]
    with pytest.raises(dethost.Error, match="product is 4"):
        loader.iterate(host_id=1, host_count=2, batch_dims=[3])
    with pytest.raises(TypeError, match="no length"):
        len(Loader(numbers(3), global_batch_size=2, seed=0))


def test_as_dataset_gives_the_batches_with_their_count():
    loader = Loader(numbers(20), global_batch_size={0: 4, 2: 6}, seed=0, num_epochs=1)
    dataset = loader.as_dataset(start_step=1, host_id=1, host_count=2)
    assert len(dataset) == 3
    for _ in range(2):
        assert_identical(
            as_numpy(dataset), list(loader.iterate(start_step=1, host_id=1, host_count=2))
        )
    endless = Loader(numbers(20), global_batch_size=4, seed=0).as_dataset(batch_dims=[2, 2])
    assert (endless.cardinality(), endless.element_spec["id"].shape) == (-1, [2, 2])


def test_as_dataset_never_skips_a_failed_step():
    loader = in_order(numbers(4), 1, preprocess_fn=numpy_fn(lambda e: 6 // (int(e["id"]) - 1)))
    iterator = iter(loader.as_dataset())
    next(iterator)
    for _ in range(2):
        with pytest.raises(tf.errors.OpError, match="step 1"):
            next(iterator)


def test_keras_fits_and_evaluates(small):
    import keras

    loader = in_order(TfdsSource(small, "test", as_supervised=True), 8)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, weighted_metrics=["accuracy"])
    model.fit(loader.as_dataset(), epochs=2, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations.numpy()) == 6
    x, label, _ = in_order(loader.source, 17).batch(0)
    accuracy = np.mean(model(x).numpy().argmax(1) == label)
    assert model.evaluate(loader.as_dataset(), verbose=0)[1] == pytest.approx(accuracy)


@pytest.mark.parametrize("role", ["preprocess_fn", "batch_fn"])
def test_stateful_random_ops_are_refused_unless_allowed(role):
    function = {role: lambda x: tf.random.uniform(tf.shape(x["id"]))}
    with pytest.raises(dethost.Error, match=r"RandomUniform.*stateless_uniform.*allow_stateful"):
        in_order(numbers(8), **function)
    loader = Loader(
        numbers(8),
        global_batch_size=8,
        seed=0,
        options=LoaderOptions(allow_stateful=True),
        **function,
    )
    assert len(set(loader.batch(0))) == 8


def test_py_function_and_lookup_tables_are_not_random():
    pairs = tf.lookup.KeyValueTensorInitializer(np.int64([1]), np.int64([9]))
    table = tf.lookup.StaticHashTable(pairs, 0)

    def function(example):
        return table.lookup(example["id"]), tf.py_function(
            lambda n: n + 1, [example["id"]], tf.int64
        )

    looked_up, added, _ = in_order(numbers(2), 3, preprocess_fn=function).batch(0)
    assert (looked_up.tolist(), added.tolist()) == ([0, 9, 0], [1, 2, 0])


def tf_fails(example):
    tf.debugging.assert_none_equal(example["id"], np.int64(37), message="no such id")
    return example["id"]


@numpy_fn
def numpy_fails(example):
    if example["id"] == 37:
        raise KeyError("no such id")
    return example["id"]


@pytest.mark.parametrize("source", range(3))
@pytest.mark.parametrize(
    ("function", "cause"), [(tf_fails, tf.errors.OpError), (numpy_fails, KeyError)]
)
def test_a_failure_names_step_and_index_and_the_iterator_stays(sources, source, function, cause):
    iterator = alone(in_order(sources[source], 2, preprocess_fn=function))
    assert [next(iterator)["example"][0] for _ in range(18)] == list(range(0, 36, 2))
    for _ in range(2):
        with pytest.raises(dethost.Error, match=r"step 18, index 37.*no such id") as caught:
            next(iterator)
        assert isinstance(caught.value.__cause__, cause)
        assert iterator.step == iterator.get_state()["step"] == 18


def test_a_passing_failure_can_be_retried():
    failures = [OSError("try again")]

    @numpy_fn
    def flaky(example):
        if example["id"] == 2 and failures:
            raise failures.pop()
        return example

    iterator = alone(in_order(numbers(6), 2, preprocess_fn=flaky))
    first = next(iterator)
    with pytest.raises(dethost.Error, match="try again"):
        next(iterator)
    assert real([first, *iterator]) == list(range(6))


def test_a_variable_length_needs_a_fixed_shape(sources):
    options = {"seed": 0, "preprocess_fn": tf_augment}
    for padding in (None, Padding({"tokens": [None]})):
        with pytest.raises(
            dethost.Error, match=r"'tokens' has the variable shape.*Padding\(shapes"
        ):
            in_order(sources[0], padding=padding, **options)
    # A host with one row cannot see the lengths vary, and must still not yield another shape.
    loader = in_order(sources[2], seed=0, preprocess_fn=numpy_augment)
    with pytest.raises(dethost.Error, match=r"index 1.*'tokens'.*Padding\(shapes"):
        loader.batch(0, host_id=1, host_count=8)


@pytest.mark.parametrize("function", [tf_augment, numpy_augment])
def test_an_example_that_is_too_long_is_named_with_its_length(sources, function):
    loader = in_order(sources[0], seed=0, preprocess_fn=function, padding=Padding({"tokens": 2}))
    with pytest.raises(ValueError, match=r"index 3 .*'tokens' has the shape \[3\]"):
        loader.batch(0)


def test_ragged_features(tmp_path):
    features = {"r": tfds.features.Sequence(tfds.features.Sequence(np.int32))}
    builder = write_dataset(
        tmp_path, {"train": [{"r": [[1], [2, 3]]}, {"r": [[4]]}]}, features=features
    )
    source = TfdsSource(builder, "train")
    with pytest.raises(dethost.Error, match="'r' is a RaggedTensor"):
        in_order(source)
    padded = in_order(source, 2, padding=Padding({"r": [2, 2]}, 9)).batch(0)
    assert padded["r"].tolist() == [[[1, 9], [2, 3]], [[4, 9], [9, 9]]]
    summed = in_order(source, 2, preprocess_fn=numpy_fn(lambda e: sum(map(sum, e["r"])))).batch(0)
    assert summed["example"].tolist() == [6, 4]


def test_a_function_that_changes_its_argument_changes_no_later_epoch():
    @numpy_fn
    def bump(example):
        example["x"] += 1
        return example

    loader = Loader(
        SequenceSource([{"x": np.zeros(1)}]), global_batch_size=3, seed=0, preprocess_fn=bump
    )
    assert loader.batch(0)["x"].tolist() == [[1]] * 3


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"a": 1}, {"a": 1.5}], "dtype float64"),
        ([{"a": 1}, {"a": "1"}], "dtype object"),
        ([{"a": 1}, {"b": 1}], "has the features"),
        ([{"a": 1}, {"a": [1]}], "has the shape"),
    ],
)
def test_examples_that_differ_in_kind_are_refused(examples, message):
    with pytest.raises(dethost.Error, match=f"index 1.*{message}"):
        in_order(SequenceSource(examples), 2).batch(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": [1, 2]}, "must be a TfdsSource"),
        ({"options": {"prefetch": 2}}, "LoaderOptions"),
        ({"preprocess_fn": "flip"}, "must be a function"),
        ({"preprocess_fn": lambda e: int(e["id"].numpy())}, "numpy_fn"),
        ({"padding": Padding({"typo": [3]})}, "has the features"),
        ({"source": ArraySource(np.ones((3, 2))), "padding": Padding([2.0])}, "must be an integer"),
        ({"source": ArraySource(np.ones((3, 2))), "padding": Padding([2**40])}, "at most"),
        ({"source": ArraySource({"mask": np.ones(3)})}, "mask_key"),
        (
            {"source": ArraySource({"rng": np.ones(3)}), "preprocess_fn": numpy_fn(dict)},
            "named `rng`",
        ),
    ],
)
def test_bad_settings_are_refused_at_construction(options, message):
    with pytest.raises(dethost.Error, match=message):
        Loader(
            **{"source": numbers(4), "global_batch_size": 2, "seed": 0, "num_epochs": 1, **options}
        )


@pytest.mark.parametrize(
    "options",
    [
        {"num_threads": 0},
        {"prefetch": -1},
        {"prefetch": 1.5},
        {"max_bad_records": True},
        {"agreement_timeout": 0},
        {"max_buffer_bytes": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(dethost.Error, match=next(iter(options))):
        LoaderOptions(**options)
