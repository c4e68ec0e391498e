"""Generated TFDS features come back as they were written, and as TFDS reads them where it can."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import examples, in_order, on_hosts, one_epoch, real
from hypothesis import strategies as st

import dethost
from dethost import cli
from dethost.testing import write_dataset
from dethost.util import trees

F = tfds.features
NUMBERS = "bool int8 int32 int64 uint8 uint16 uint64 float16 float32 float64".split()


class Kind(NamedTuple):
    """A feature, and a function from a generator to a value to write and the value to read."""

    feature: Any
    draw: Callable

    def __repr__(self):
        return repr(self.feature)


def twice(make):
    return lambda random: (make(random),) * 2


def numbers(random, shape, dtype):
    lengths = [random.integers(4) if dim is None else dim for dim in shape]
    return np.asarray(random.integers(0, 2 if dtype == "bool" else 100, lengths), dtype)


def tensor(shape, dtype, encoding="none"):
    feature = F.Tensor(shape=shape, dtype=np.dtype(dtype).type, encoding=encoding)
    return Kind(feature, twice(lambda random: numbers(random, shape, dtype)))


def word(random):
    return "é\0".encode() * random.integers(3)


def strings(length):
    def make(random):
        count = random.integers(3) if length is None else length
        return np.array([word(random) for _ in range(count)], object)

    return Kind(F.Tensor(shape=(length,), dtype=np.str_), twice(make))


def optional(feature, make, read_as):
    return Kind(
        feature, lambda random: twice(make)(random) if random.integers(2) else (None, read_as)
    )


def sequence(inner, length):
    def draw(random):
        count = random.integers(4) if length is None else length
        pairs = [inner.draw(random) for _ in range(count)]
        return columns(inner.feature, pairs, 0), columns(inner.feature, pairs, 1)

    return Kind(F.Sequence(inner.feature, length=length), draw)


def columns(feature, pairs, side):
    """A sequence of dicts is a dict of sequences."""
    while isinstance(feature, F.Sequence):
        feature = feature.feature
    if not isinstance(feature, F.FeaturesDict):
        return [pair[side] for pair in pairs]
    return {
        name: columns(child, [(pair[side][name],) for pair in pairs], 0)
        for name, child in feature.items()
    }


def dictionary(kinds):
    def draw(random):
        pairs = {f"f{n}": kind.draw(random) for n, kind in enumerate(kinds)}
        return tuple({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))

    return Kind(F.FeaturesDict({f"f{n}": kind.feature for n, kind in enumerate(kinds)}), draw)


def dataset(step):
    def draw(random):
        pairs = [step.draw(random) for _ in range(random.integers(3))]
        return [written for written, _ in pairs], [read for _, read in pairs]

    return Kind(F.Dataset(step.feature), draw)


dtypes = st.sampled_from(NUMBERS)
fixed_shapes = st.sampled_from([(), (2,), (1, 3)])
elements = st.one_of(
    st.builds(tensor, fixed_shapes, dtypes),
    st.just(Kind(F.Text(), twice(word))),
    st.builds(strings, st.just(2)),
    st.builds(tensor, fixed_shapes, dtypes, st.sampled_from(["bytes", "zlib"])),
    st.just(Kind(F.ClassLabel(num_classes=5), twice(lambda random: int(random.integers(5))))),
    st.just(Kind(F.Image(shape=(2, 3, 1)), tensor((2, 3, 1), "uint8").draw)),
)
lengths = st.sampled_from([None, None, 1, 2])


def nested(levels):
    if not levels:
        return elements
    inner = nested(levels - 1)
    return st.builds(
        sequence, inner | st.lists(inner, min_size=1, max_size=2).map(dictionary), lengths
    )


open_shapes = st.sampled_from([(None,), (None, 2), (2, None)])
steps = st.lists(st.one_of(*map(nested, range(3))), min_size=1, max_size=3).map(dictionary)
outermost = st.one_of(
    *map(nested, [2, 1, 3, 0]),
    steps.map(dataset),
    st.builds(tensor, open_shapes | st.sampled_from([(0,), (2, 0)]), dtypes),
    st.builds(tensor, open_shapes | st.just((None, None)), dtypes, st.just("zlib")),
    st.builds(strings, st.none()),
    st.just(optional(F.Text(optional=True), word, None)),
    # For these, TFDS has a default.
    st.just(optional(F.Scalar(np.int8, optional=True), lambda random: 5, -128)),
    st.just(
        optional(F.Tensor(shape=(2,), dtype=np.uint8, optional=True), lambda _: [1, 2], [0, 0])
    ),
)
kinds = outermost | st.lists(outermost, min_size=1, max_size=2).map(dictionary)


def tfds_reads(kind):
    """Whether `as_dataset` can read the feature. TFDS can write more."""
    features = F.FeaturesDict({"x": kind.feature})
    return not any(
        0 in stored.shape
        or (stored.sequence_rank > 1 and stored.shape.count(None) < 2)
        or (stored.optional and stored.tf_dtype == tf.string)
        for stored in trees.leaves(features.get_serialized_info())
    )


def plain(value):
    """Gives any decoded value as dicts and lists."""
    if isinstance(value, dict):
        return {name: plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple | tf.data.Dataset):
        return list(map(plain, value))
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    value = value.numpy() if isinstance(value, tf.Tensor) else value
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@tf.autograph.experimental.do_not_convert
def serialized(example):
    """Gives all of an example as one string, with its dtypes and shapes."""
    parts = [""]
    for leaf in tf.nest.flatten(example):
        if isinstance(leaf, tf.data.Dataset):
            parts.append(leaf.reduce("", appended))
        else:
            parts += map(tf.io.serialize_tensor, tf.nest.flatten(leaf, expand_composites=True))
    return tf.strings.join(parts)


@tf.autograph.experimental.do_not_convert
def appended(before, step):
    return before + serialized(step)


def assert_read_alike(folder, kinds, seed, by_tfds):
    whole = dictionary(kinds)
    random = np.random.default_rng(seed)
    written, expected = zip(*(whole.draw(random) for _ in range(5)), strict=True)
    builder = write_dataset(folder, {"train": written}, features=whole.feature)
    expected = plain(expected)

    as_text = dethost.numpy_fn(lambda example: {"text": repr(sorted_keys(plain(example)))})
    loader = in_order(dethost.TfdsSource(builder, "train"), 4, preprocess_fn=as_text)
    assert real(on_hosts(loader, 2), "text") == list(map(repr, sorted_keys(expected)))

    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main(["verify", builder.data_dir, "--read", "--hosts=2", "--batch-size=4"])
    assert status == 0, out.getvalue()

    if "None" in repr(expected):  # Only a numpy_fn can take it.
        return
    decoded = one_epoch(builder, "train")
    assert plain(decoded) == expected
    if by_tfds:
        assert decoded.element_spec == builder.as_dataset("train").element_spec
        decoded = builder.as_dataset("train")
        assert plain(decoded) == expected
    due = list(decoded.map(serialized).as_numpy_iterator())
    options = {"preprocess_fn": lambda example: {"text": serialized(example)}}
    loader = in_order(dethost.TfdsSource(builder, "train"), 4, **options)
    assert real(on_hosts(loader, 2), "text") == due
    batches = one_epoch(builder, "train", batch_dims=[3], drop_remainder=False, **options)
    assert real(batches.as_numpy_iterator(), "text") == due


def sorted_keys(value):
    if isinstance(value, dict):
        return {name: sorted_keys(value[name]) for name in sorted(value)}
    return list(map(sorted_keys, value)) if isinstance(value, list) else value


seeds = st.integers(0, 2**32)


@hypothesis.settings(max_examples=examples(3), phases=[hypothesis.Phase.generate])
@hypothesis.given(st.lists(kinds.filter(tfds_reads), min_size=2, max_size=3), seeds)
def test_features_are_read_as_tfds_reads_them(kinds, seed):
    with tempfile.TemporaryDirectory() as folder:
        assert_read_alike(folder, kinds, seed, by_tfds=True)


@hypothesis.settings(max_examples=examples(3), phases=[hypothesis.Phase.generate])
@hypothesis.given(
    st.lists(kinds.filter(lambda kind: not tfds_reads(kind)), min_size=1, max_size=2), seeds
)
def test_features_that_tfds_only_writes_are_read_as_written(kinds, seed):
    with tempfile.TemporaryDirectory() as folder:
        assert_read_alike(folder, kinds, seed, by_tfds=False)
