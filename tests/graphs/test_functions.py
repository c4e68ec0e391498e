"""Generated TensorFlow functions give, in any batch, what eager calls on single examples give."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import as_numpy, assert_identical, examples, in_order, on_hosts, one_epoch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import dethost
from dethost import ArraySource, SequenceSource

ROWS = 6
WEIGHTS = np.random.default_rng(0).normal(size=(5, 297)).astype(np.float32)
# In these, `a` is an axis, perhaps counted from the end, and `p` an order of the axes.
MOVES = [
    "tf.squeeze(x)",
    "tf.squeeze(x, a)",
    "tf.expand_dims(x, a)",
    "x[..., None]",
    "tf.reshape(x, [-1])",
    "tf.reshape(x, [1, -1])",
    "tf.reshape(x, x.shape[::-1])",
    "tf.transpose(x, p)",
    "tf.reverse(x, [a])",
    "tf.concat([x, x], a)",
    "tf.concat([x, tf.zeros_like(x)], a)",
    "tf.stack([x, x], a)",
    "x[::-1]",
    "x[..., -1]",
    "x[1:]",
    "x[None, :0]",
    "x[..., :-1]",
    "x[:, ::2]",
    "tf.slice(x, [0] * x.shape.rank, [-1] * x.shape.rank)",
    "tf.pad(x, [[1, 0]] * x.shape.rank)",
    "tf.pad(x, [[0, 1]] * x.shape.rank, constant_values=x[(0,) * x.shape.rank])",
    "tf.fill([2, 1], x[(0,) * x.shape.rank])",
    "tf.where(x == x[..., :1], x, tf.zeros_like(x))",
    "tf.where(n > 2, x, tf.zeros_like(x))",
    "x != tf.reverse(x, [a])",
    "x[n // 5]",
    "tf.slice(x, [n * 0] * x.shape.rank, [1] * x.shape.rank)",
]
SUMS = [
    "x + tf.cast(n, x.dtype)",
    "x * x",
    "x - x[..., :1]",
    "-x",
    "tf.maximum(x, tf.constant([[3], [1]], x.dtype))",
    "tf.cast(x, tf.int32)",
    "tf.cast(x, tf.int64)",
    "tf.cast(x, tf.float32)",
    "tf.cast(x, tf.bool)",
    "x > tf.reverse(x, [a])",
]
OTHERS = [
    "tf.strings.as_string(x)",
    "x + 'é'",
    "tf.strings.length(x)",
    "tf.strings.reduce_join(x, a)",
    "tf.cast(tf.exp(tf.cast(x, tf.float32) / 50), tf.float32)",
    "tf.reduce_sum(x, a)",
    "tf.sort(x, a)",
    "tf.roll(x, n, a)",
    "tf.tile(x, [2] * x.shape.rank)",
    "tf.cond(n % 2 == 0, lambda: x, lambda: tf.reverse(x, [a]))",
    "tf.switch_case(n % 2, [lambda: x, lambda: tf.zeros_like(x)])",
    "tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.reverse(y, [a])), (0, x))[1]",
    # On no elements, an eager `map_fn` loses their shape.
    "tf.map_fn(lambda y: y[None], x) if x.shape[0] else x",
]


def applied(steps, example):
    x = example["x"]
    for text, a, p in steps:
        x = eval(text, {"tf": tf, "x": x, "n": example["n"], "a": a, "p": p})
    return x


@st.composite
def cases(draw):
    """Returns examples, and steps that work on each of them and give all one shape."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 1, 2, 0]), max_size=3))
    x = np.arange(ROWS * np.prod(shape, dtype=int)).reshape(ROWS, *shape) * 7 % 11 - 3
    dtype = draw(st.sampled_from([np.int32, np.int64, np.float32, np.uint8, "S"]))
    x = x.astype(dtype).astype(object) if dtype == "S" else x.astype(dtype)
    rows = [
        {"x": tf.constant(row, tf.string if dtype == "S" else dtype), "n": tf.constant(n)}
        for n, row in enumerate(x)
    ]
    # Mostly functions that could be vectorized, since those take the riskier way.
    texts = st.sampled_from(draw(st.sampled_from([MOVES, MOVES + SUMS, MOVES + SUMS + OTHERS * 2])))
    steps = []
    results = [row["x"] for row in rows]
    for text in draw(st.lists(texts, min_size=2, max_size=6)):
        rank = results[0].shape.rank
        step = text, draw(st.integers(-rank, max(rank - 1, 0))), draw(st.permutations(range(rank)))
        try:
            after = [applied([step], {**row, "x": y}) for row, y in zip(rows, results, strict=True)]
            # Eager ops let a few things pass that no graph takes.
            tf.function(applied, autograph=False).get_concrete_function([*steps, step], rows[0])
        except (tf.errors.OpError, ValueError, TypeError, IndexError):
            continue
        if len({tuple(y.shape) for y in after}) == 1 and after[0].shape.rank <= 4:
            steps = [*steps, step]
            results = after
    return {"x": x, "n": np.arange(ROWS, dtype=np.int32)}, steps, as_numpy([tf.stack(results)])[0]


@settings(max_examples=examples(15))
@given(case=cases(), size=st.sampled_from([1, 2, 3, 6]), is_sequence=st.booleans())
def test_any_batch_holds_what_eager_calls_give(case, size, is_sequence):
    arrays, steps, eager = case
    note(steps)
    function = tf.autograph.experimental.do_not_convert(lambda e: {"y": applied(steps, e)})
    source = ArraySource(arrays)
    if is_sequence:
        source = SequenceSource([{"x": arrays["x"][n], "n": n} for n in arrays["n"]])
    loader = in_order(source, 6, preprocess_fn=function)
    results = [on_hosts(loader, hosts)[0]["y"] for hosts in (1, 2, 6)]
    dataset = tf.data.Dataset.from_tensor_slices(
        {
            **arrays,
            "x": tf.constant(arrays["x"], tf.string if arrays["x"].dtype == object else None),
        }
    )
    shares = one_epoch(dataset, None, batch_dims=[size], preprocess_fn=function)
    results.append(np.concatenate([batch["y"] for batch in as_numpy(shares)]))
    assert_identical(results[:3], results[:1] * 3)
    for result in results:
        if any("exp(" in text for text, _, _ in steps) and eager.dtype.kind == "f":
            np.testing.assert_allclose(result, eager, rtol=1e-5, atol=1e-5, strict=True)
        else:
            assert_identical([result], [eager])


@pytest.mark.parametrize(
    "function",
    [
        tf.squeeze,
        # Vector and scalar instructions give these other bits.
        lambda x: tf.exp(tf.cast(x, tf.float32) * 0.14),
        lambda x: tf.reduce_sum(tf.sin(tf.cast(tf.tile(x, [333, 1]), tf.float32))),
        lambda x: tf.linalg.matvec(WEIGHTS, tf.cast(tf.tile(x[:, 0], [99]), tf.float32)),
        lambda x: tf.cast(tf.cast(x * 2**25, tf.float32)[:, 0], tf.int16),
    ],
)
def test_a_row_does_not_depend_on_the_size_of_its_batch(function):
    rows = np.arange(64 * 3).reshape(64, 3, 1)
    loader = in_order(ArraySource(rows), 64, preprocess_fn=lambda x: {"y": function(x)})
    assert_identical(on_hosts(loader, 64), on_hosts(loader, 1))
    dataset = tf.data.Dataset.from_tensor_slices(rows)
    shares = as_numpy(one_epoch(dataset, None, batch_dims=[1], preprocess_fn=function))
    assert_identical([np.concatenate(shares)], [loader.batch(0)["y"]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.slice(x, [x[0]], [2]),
        lambda x: x[x[0] + 1],
    ],
)
def test_a_place_that_one_row_lacks_is_an_error_in_any_batch(function):
    rows = np.int32([[0, 5, 6], [2, 7, 8]])
    loader = in_order(
        ArraySource(rows), 2, preprocess_fn=lambda x: {"y": function(x)[..., None][:1]}
    )
    with pytest.raises(dethost.Error, match="index 1"):
        loader.batch(0)


@pytest.mark.parametrize("axes", [[-1, 0, 1], [-2, 0, 2], [2, 0, 1]])
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_batched_op_that_fails_gives_way_to_the_loop(axes, is_broken, monkeypatch, caplog):
    def broken(function, inputs, **options):
        return [tf.reshape(inputs[0], [7, -1])]

    if is_broken:
        monkeypatch.setattr(tf, "vectorized_map", broken)
    images = np.arange(4 * 2 * 3 * 5).reshape(4, 2, 3, 5)
    source = dethost.ArraySource(images)
    loader = dethost.Loader(
        source, global_batch_size=4, shuffle=False, preprocess_fn=lambda x: tf.transpose(x, axes)
    )
    assert np.array_equal(loader.batch(0), [image.transpose(axes) for image in images])
    assert "pfor" not in caplog.text
