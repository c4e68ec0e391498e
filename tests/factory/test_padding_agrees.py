"""The factory pads in TensorFlow and the Loader in NumPy. On the same examples, they agree."""

import collections

import hypothesis
import numpy as np
import tensorflow as tf
from helpers import alone, as_numpy, assert_identical, examples, in_order, one_epoch
from hypothesis import strategies as st

import dethost
from dethost.util import trees

Pair = collections.namedtuple("Pair", "x y")

# Fill values for each dtype.
VALUES = {
    np.int32: [-1, 7],
    np.int64: [2**40],
    np.uint8: [255],
    np.float32: [0.1, -np.inf, 2],
    np.float16: [-0.0, np.nan],
    np.bool_: [True],
    np.object_: [b"<pad>", "é"],
}
# With each goes its number of features.
STRUCTURES = [
    (lambda a, b: {"a": a, "b": b}, 2),
    (lambda a, b, c: {"z": a, "in": {"b": b, "pair": (c, None)}}, 3),
    (lambda a, b: (a, b), 2),
    (lambda a, b, c: (a, {"b": b}, c), 3),
    (Pair, 2),
    (lambda a: a, 1),
]
Feature = collections.namedtuple("Feature", "rows spec shape value")


@st.composite
def features(draw, size):
    dtype = draw(st.sampled_from(list(VALUES)))
    axes = draw(st.lists(st.none() | st.integers(1, 2), max_size=3))
    rows = []
    for number in range(size):
        shape = [draw(st.integers(0, 3)) if axis is None else axis for axis in axes]
        row = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 10 * number + 1
        rows.append(np.asarray(row, "S").astype(object) if dtype is np.object_ else dtype(row))
    longest = np.max([row.shape for row in rows], 0).tolist()
    shape = []
    for length, axis in zip(longest, axes, strict=True):
        choices = [length, length + 2]
        if axis is not None:
            choices.append(None)
        shape.append(draw(st.sampled_from(choices)))
    if None not in axes and draw(st.booleans()):
        shape = None
    spec = tf.TensorSpec(axes, tf.string if dtype is np.object_ else dtype)
    return Feature(rows, spec, shape, draw(st.sampled_from([None, *VALUES[dtype]])))


def as_bytes(leaf):
    """TensorFlow has no `str`."""
    if leaf.dtype != object:
        return leaf
    return np.array(list(map(tf.compat.as_bytes, leaf.flat)), object).reshape(leaf.shape)


@hypothesis.settings(max_examples=examples(10))
@hypothesis.given(st.data())
def test_the_factory_pads_as_the_loader_does(data):
    size = data.draw(st.integers(1, 5))
    batch_size = data.draw(st.integers(1, 4))
    structure, count = data.draw(st.sampled_from(STRUCTURES))
    drawn = [data.draw(features(size)) for _ in range(count)]
    rows, specs, shapes, values = zip(*drawn, strict=True)
    shared = [1, b"?"] if count > 1 else []  # For a lone feature, a value must be of its type.
    padding = dethost.Padding(
        shapes=structure(*shapes),
        values=data.draw(st.sampled_from([structure(*values), None, *shared])),
        mask_key=data.draw(st.sampled_from(["mask", "is_real", None])),
        filler=data.draw(st.sampled_from(["zeros", "repeat"])),
        side=data.draw(st.sampled_from(["left", "right"])),
    )

    def example_at(index):
        """Takes an example out of tables, in which each row lies flat."""
        leaves = []
        for arrays, spec in zip(rows, specs, strict=True):
            flat = tf.constant(np.concatenate(arrays, axis=None), spec.dtype)
            bounds = tf.constant(np.cumsum([0, *(row.size for row in arrays)]))
            shape = tf.constant([row.shape for row in arrays], tf.int64)[index]
            leaf = tf.reshape(flat[bounds[index] : bounds[index + 1]], shape)
            leaves.append(tf.ensure_shape(leaf, spec.shape))
        return structure(*leaves)

    indices = tf.data.Dataset.range(size)
    example_at = tf.autograph.experimental.do_not_convert(example_at)
    options = {"batch_dims": [batch_size], "padding": padding}
    way = data.draw(st.sampled_from(["examples", "preprocess_fn", "pad_dataset"]))
    if way == "examples":
        dataset = one_epoch(indices.map(example_at), "all", pad_up_to_batches="auto", **options)
    elif way == "preprocess_fn":
        options["preprocess_fn"] = example_at
        dataset = one_epoch(indices, "all", pad_up_to_batches="auto", **options)
    else:
        # TensorFlow 2.20 crashes in `unbatch` on a tensor without elements.
        hypothesis.assume(all(0 not in (shape or ()) for shape in shapes))
        dataset = dethost.pad_dataset(indices.map(example_at), **options).batch(batch_size)

    options = {"last_batch": "pad", "padding": padding}
    # Of Python examples, the Loader cannot know that an axis is fixed, so it refuses a `None`.
    if data.draw(st.booleans()) and not any(None in (shape or ()) for shape in shapes):
        source = dethost.SequenceSource([structure(*row) for row in zip(*rows, strict=True)])
    else:
        source = dethost.ArraySource(np.arange(size))
        options["preprocess_fn"] = example_at
    expected = alone(in_order(source, batch_size, **options))
    assert_identical(as_numpy(dataset), [trees.map_leaves(as_bytes, batch) for batch in expected])
