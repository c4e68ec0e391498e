"""State in a TensorFlow function is found wherever it is, and nothing else is taken for state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_identical, in_order, on_hosts, one_epoch

import dethost
from dethost import ArraySource, LoaderOptions, SequenceSource

Data = tf.data.Dataset
IMAGES = np.arange(4 * 12, dtype=np.float32).reshape(4, 2, 2, 3)


def first_of(dataset):
    return tf.cast(dataset.take(1).get_single_element(), tf.float32)


def counting():
    count = tf.Variable(0.0)
    return lambda x: x + count.assign_add(1.0)


def read_before_written():
    total = tf.Variable(0.0)

    def function(x):
        result = x - total
        total.assign(tf.reduce_sum(x))
        return result

    return function


def in_a_branch(inner):
    return lambda x: tf.cond(x[0, 0, 0] > 3, lambda: inner(x), lambda: x)


def in_a_loop(inner):
    return lambda x: tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, inner(y)), (0, x))[1]


def in_a_dataset(inner):
    return lambda x: next(iter(Data.from_tensors(x).map(inner)))


def with_iterator():
    iterator = iter(Data.range(1000))
    return lambda x: x + tf.cast(next(iterator), tf.float32)


def with_dataset(dataset):
    return lambda x: x + first_of(dataset)


def with_generator():
    generator = tf.random.Generator.from_seed(1)
    return lambda x: x + generator.normal([])


def with_mutable_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def function(x):
        before = table.lookup(tf.constant(0, tf.int64))
        table.insert(tf.constant(0, tf.int64), x[0, 0, 0])
        return x + before

    return function


def with_layer(layer, **options):
    layer.build(IMAGES.shape[1:])
    return lambda x: layer(x, **options)


def pooling(**options):
    return lambda x: tf.nn.fractional_max_pool(x[None], [1, 1.5, 1.5, 1], **options)[0]


STATEFUL = {
    "a Keras layer": lambda: with_layer(keras.layers.RandomFlip(seed=1)),
    "a counter": counting,
    "read, then written": read_before_written,
    "in a tf.function": lambda: tf.function(counting()),
    "in a branch": lambda: in_a_branch(counting()),
    "in a loop": lambda: in_a_loop(tf.function(counting())),
    "in an inner dataset": lambda: in_a_dataset(counting()),
    "random in an inner dataset": lambda: in_a_dataset(lambda x: x + tf.random.normal([])),
    "an inner shuffle": lambda: lambda x: x + first_of(Data.range(99).shuffle(99)),
    "an iterator": with_iterator,
    "a reshuffled dataset": lambda: with_dataset(Data.range(99).shuffle(99, seed=1)),
    "an unseeded dataset": lambda: with_dataset(
        Data.range(99).shuffle(99, reshuffle_each_iteration=False)
    ),
    "a dataset's random map": lambda: with_dataset(
        Data.range(9).map(lambda _: tf.random.normal([]))
    ),
    "a dataset's counter": lambda: with_dataset(Data.from_tensors(0.0).map(counting())),
    "a generator": with_generator,
    "a mutable table": with_mutable_table,
    "the clock": lambda: lambda x: tf.cast(x, tf.float64) + tf.timestamp(),
    "unseeded pooling": pooling,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_refused_by_the_loader_and_announced_by_the_factory(name, warnings_logged):
    function = STATEFUL[name]()
    with pytest.raises(dethost.Error, match="stateful.*differs from run to run.*allow_stateful"):
        in_order(ArraySource(IMAGES), 2, preprocess_fn=function)
    options = LoaderOptions(allow_stateful=True)
    in_order(ArraySource(IMAGES), 2, preprocess_fn=function, options=options).batch(0)
    assert not warnings_logged()
    one_epoch(Data.from_tensor_slices(IMAGES), None, preprocess_fn=function)
    (message,) = warnings_logged()
    assert "differs from run to run" in message


def test_state_is_refused_in_every_role_and_for_every_source():
    function = counting()
    whole = dict(global_batch_size=2, shuffle=False)
    for attempt in (
        lambda: dethost.Loader(SequenceSource(list(IMAGES)), preprocess_fn=function, **whole),
        lambda: dethost.Loader(ArraySource(IMAGES), batch_fn=function, **whole),
        lambda: dethost.Loader(
            ArraySource(IMAGES), batch_fn=lambda x: function(x[len(x) - 1]), **whole
        ),
        lambda: ArraySource(IMAGES).find(lambda x: function(x)[0, 0, 0] > 0),
    ):
        with pytest.raises(dethost.Error, match="AssignAddVariableOp"):
            attempt()


def test_the_factory_announces_state_in_its_other_functions(warnings_logged):
    function = counting()
    dataset = Data.from_tensor_slices(IMAGES)
    one_epoch(dataset, None, batch_dims=[2], batch_fn=function)
    one_epoch(dataset, None, filter_fn=lambda x: function(x)[0, 0, 0] > 0)
    assert [message.split()[0] for message in warnings_logged()] == ["batch_fn", "filter_fn"]
    with pytest.raises(dethost.Error, match="batches have no key"):
        one_epoch(dataset, None, batch_dims=[2], batch_fn=lambda batch, rng: batch)


def statistics_beside_a_constant():
    seen = tf.Variable(0)
    scale = tf.Variable(2.0)

    def function(x):
        seen.assign_add(1)
        tf.debugging.assert_positive(seen)
        return x * scale

    return function


def with_table():
    pairs = tf.lookup.KeyValueTensorInitializer(np.int64([0]), np.float32([9]))
    table = tf.lookup.StaticHashTable(pairs, 1.0)
    return lambda x: x + table.lookup(tf.cast(x, tf.int64))


def seed_of(x):
    return tf.cast(x[0, 0, :2], tf.int64)


PURE = {
    "index_shuffle": lambda: lambda x: tf.random.experimental.index_shuffle(3, seed_of(x), 9),
    "a stateless draw": lambda: lambda x: tf.image.stateless_random_flip_up_down(x, seed_of(x)),
    "a layer that is not training": lambda: with_layer(keras.layers.RandomFlip(), training=False),
    "a layer's weights": lambda: with_layer(keras.layers.Dense(2)),
    "statistics": statistics_beside_a_constant,
    "nested statistics": lambda: in_a_loop(tf.function(statistics_beside_a_constant())),
    "a table": with_table,
    "a table made inside": lambda: lambda x: with_table()(x),
    "an inner dataset": lambda: in_a_dataset(lambda x: -x),
    "a seeded inner shuffle": lambda: (
        lambda x: first_of(Data.range(99).shuffle(99, seed=seed_of(x)[1]))
    ),
    "a dataset shuffled once": lambda: with_dataset(
        Data.range(99).shuffle(99, seed=1, reshuffle_each_iteration=False)
    ),
    "a dataset's table": lambda: with_dataset(Data.from_tensors(0.0).map(with_table())),
    "seeded pooling": lambda: pooling(seed=3),
    "checks": lambda: lambda x: tf.debugging.check_numerics(x, "x"),
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_function_is_taken_in_silence_and_repeats(name, warnings_logged):
    loader = in_order(ArraySource(IMAGES), 4, preprocess_fn=PURE[name]())
    assert_identical(on_hosts(loader, 2), on_hosts(loader, 1))
    assert not warnings_logged()


def test_doubtful_datasets_get_a_warning(warnings_logged):
    count = tf.Variable(0.0)
    reading = Data.range(2).map(lambda _: count + 0)

    def changing(x):
        count.assign_add(1.0)
        return x + first_of(reading)

    def racing(x):
        return x + first_of(Data.range(9).map(tf.negative, 8, deterministic=False))

    for function in (changing, racing):
        in_order(ArraySource(IMAGES), 2, preprocess_fn=function)
    first, second = warnings_logged()
    assert "reads a variable" in first and "deterministic=False" in second


def test_what_cannot_be_judged_gets_one_warning(tmp_path, warnings_logged):
    (tmp_path / "lines").write_text("1\n")
    opaque = tf.experimental.Optional.from_value(1.0)

    def function(x):
        line = tf.data.TextLineDataset(str(tmp_path / "lines")).get_single_element()
        return x + tf.strings.to_number(line) + opaque.get_value()

    source = SequenceSource([np.zeros(1, np.float32), np.zeros(2, np.float32)])
    loader = in_order(source, 2, preprocess_fn=function, padding=dethost.Padding([2]))
    assert loader.batch(0)["example"].tolist() == [[2, 0], [2, 2]]
    (message,) = warnings_logged()
    assert (
        "TextLineDataset, a captured value that cannot be looked into, which may hold state"
        in message
    )
