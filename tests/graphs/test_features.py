"""A batch decoded in one call equals TFDS's own decoding, example by example."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import alone, as_numpy, assert_identical, in_order, one_epoch, shard_paths

import dethost
from dethost import Padding, TfdsSource
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.testing import write_dataset

F = tfds.features
random = np.random.default_rng(0)


def array(shape, dtype):
    return random.uniform(0, 100, shape).astype(dtype)


def tensor(shape, dtype, **options):
    feature = F.Tensor(shape=shape, dtype=dtype, **options)
    return feature, lambda n: array([n + 1 if dim is None else dim for dim in shape], dtype)


def image(shape, dtype=np.uint8, **options):
    return F.Image(shape=shape, dtype=dtype, **options), tensor(shape, dtype, encoding="bytes")[1]


NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
KINDS = {
    **{dtype: tensor((2,), np.dtype(dtype).type) for dtype in NUMBERS},
    "scalar": (F.Scalar(np.float32), lambda n: n / 3),
    "matrix": tensor((2, 3), np.float32),
    "open_first": tensor((None, 2), np.int32),
    "open_last": tensor((2, None), np.int32),
    "bytes": tensor((2, 3), np.float64, encoding="bytes"),
    "zlib_open": tensor((None, 2), np.int16, encoding="zlib"),
    "zlib_two_open": tensor((None, None), np.int32, encoding="zlib"),
    "text": (F.Text(), lambda n: "é\0" * n),
    "label": (F.ClassLabel(names=["a", "b"]), lambda n: n % 2),
    "png": image((4, 3, 3)),
    "png16": image((4, 3, 1), np.uint16),
    "jpeg": image((8, 8, 3), encoding_format="jpeg"),
    "float_image": image((4, 3, 1), np.float32),
    "open_image": image((None, None, 3)),
    "labeled": (F.LabeledImage(labels=None, shape=(2, 2, 1)), lambda n: array((2, 2, 1), np.uint8)),
    "audio": (F.Audio(), lambda n: np.arange(n + 1)),
    "video": (F.Video((None, 2, 2, 3)), lambda n: list(array((n + 1, 2, 2, 3), np.uint8))),
    "box": (F.BBoxFeature(), lambda n: F.BBox(0.0, 0.0, n / 9, 1.0)),
    "nested": (F.FeaturesDict({"a": {"b": np.int32}}), lambda n: {"a": {"b": n}}),
    "sequence": (F.Sequence(np.int32), lambda n: list(range(n))),
    "fixed_sequence": (F.Sequence(np.int32, length=2), lambda n: [n, 1]),
    "texts": (F.Sequence(F.Text()), lambda n: ["a", ""] * n),
    "images": (F.Sequence(F.Image(shape=(2, 2, 1))), lambda n: list(array((n, 2, 2, 1), np.uint8))),
    "objects": (
        F.Sequence({"label": F.ClassLabel(num_classes=9), "box": F.BBoxFeature()}),
        lambda n: [{"label": k, "box": F.BBox(0.0, 0.0, 1.0, 1.0)} for k in range(n)],
    ),
    "translation": (F.Translation(["de", "en"]), lambda n: {"de": "ja" * n, "en": "yes"}),
    "languages": (F.TranslationVariableLanguages(), lambda n: {"de": ["ja"] * (n + 1), "en": "y"}),
    "ragged": (F.Sequence(F.Sequence(np.int32)), lambda n: [[k] * k for k in range(n)]),
    "ragged_pairs": (
        F.Sequence(F.Sequence(F.Tensor(shape=(2,), dtype=np.int32))),
        lambda n: [[[k, n]] * (k + 1) for k in range(n + 1)],
    ),
    "dataset": (F.Dataset({"step": np.int32}), lambda n: [{"step": k} for k in range(n + 1)]),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    examples = [{name: make(n) for name, (_, make) in KINDS.items()} for n in (2, 0, 3, 1)]
    features = {name: feature for name, (feature, _) in KINDS.items()}
    return write_dataset(tmp_path_factory.mktemp("zoo"), {"train": examples}, features=features)


def summarize(example):
    """Gives each leaf as one string, so that examples of any shape can share a batch."""

    def serialize(leaf):
        if isinstance(leaf, tf.data.Dataset):
            leaf = leaf.reduce(0, lambda total, element: 10 * total + element["step"] + 1)
        parts = tf.nest.flatten(leaf, expand_composites=True)
        return tf.strings.join([tf.io.serialize_tensor(part) for part in parts])

    return tf.nest.map_structure(serialize, example)


@tfds.decode.make_decoder()
def mirrored(stored, feature):
    return feature.decode_example(stored)[:, ::-1]


@pytest.mark.parametrize(
    "decoders",
    [
        None,
        {"png": mirrored(), "images": mirrored(), "video": tfds.decode.SkipDecoding()},
        tfds.decode.PartialDecoding({"objects": {"box"}, "jpeg": True}, {"jpeg": mirrored()}),
    ],
    ids=["stock", "custom", "partial"],
)
def test_every_kind_of_feature_and_decoder(zoo, decoders):
    expected = zoo.as_dataset("train", decoders=decoders).map(summarize).batch(4)
    actual = one_epoch(zoo, "train", batch_dims=[4], decoders=decoders, preprocess_fn=summarize)
    assert_identical(as_numpy(actual), as_numpy(expected))


@pytest.mark.parametrize("left_out", [{"dataset"}, {"dataset", "ragged", "ragged_pairs"}])
def test_without_preprocessing_types_and_static_shapes_are_those_of_tfds(zoo, left_out):
    decoders = tfds.decode.PartialDecoding(set(KINDS) - left_out)
    expected = zoo.as_dataset("train", decoders=decoders).batch(1, drop_remainder=True)
    actual = one_epoch(zoo, "train", batch_dims=[1], decoders=decoders)
    assert actual.element_spec == expected.element_spec
    assert_identical(as_numpy(actual), as_numpy(expected))


def holding(tmp_path, feature, values, **options):
    examples = [{"id": n, "x": value} for n, value in enumerate(values)]
    features = {"id": np.int64, "x": feature}
    return write_dataset(tmp_path, {"train": examples}, features=features, **options)


def overwrite(builder, examples):
    """Replaces the records by these features, with valid checksums."""
    with tf.io.TFRecordWriter(str(shard_paths(builder)[0])) as writer:
        for example in examples:
            features = {
                name: tf.train.Feature(int64_list=tf.train.Int64List(value=values))
                for name, values in example.items()
            }
            record = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(record.SerializeToString())


def seen_by_numpy_fn(source):
    seen = {}

    @dethost.numpy_fn
    def note(example):
        seen[int(example["id"])] = example["x"]
        return example["id"]

    list(alone(in_order(source, 2, preprocess_fn=note)))
    return [seen[n] for n in range(len(source))]


def test_a_nested_sequence_of_fixed_length_is_a_dense_tensor(tmp_path):
    pairs = F.Sequence(F.Sequence(np.int32, length=2))
    builder = holding(tmp_path, pairs, [[[1, 2], [3, 4]], [], [[5, 6]]])
    padding = Padding(shapes={"x": [2, 2]})
    expected = [[[1, 2], [3, 4]], [[0, 0], [0, 0]], [[5, 6], [0, 0]]]
    loader = in_order(TfdsSource(builder, "train"), 3, padding=padding)
    assert loader.batch(0)["x"].tolist() == expected
    (batch,) = as_numpy(one_epoch(builder, "train", batch_dims=[3], padding=padding))
    assert batch["x"].tolist() == expected
    assert one_epoch(builder, "train").element_spec["x"] == tf.TensorSpec([None, 2], tf.int32)
    shapes = [x.shape for x in seen_by_numpy_fn(TfdsSource(builder, "train"))]
    assert shapes == [(2, 2), (0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        (F.Sequence(F.Sequence(F.Text(), length=1), length=2), [[b"a"], [b""]]),
        (F.Sequence(F.Video((2, 1, 1, 1)), length=1), np.uint8([3, 4]).reshape(1, 2, 1, 1, 1)),
        (F.Sequence(F.Scalar(np.int32, optional=True), length=2), [1, 2]),
        (F.Tensor(shape=(2, 0), dtype=np.int32), [[], []]),
    ],
    ids=["texts", "videos", "optional elements", "no elements"],
)
def test_fixed_shapes_that_tfds_only_writes_need_no_padding(tmp_path, feature, value):
    batch = in_order(TfdsSource(holding(tmp_path, feature, [value] * 2), "train"), 2).batch(0)
    assert batch["x"].tolist() == np.array([value] * 2, object).tolist()


@pytest.mark.parametrize(
    ("feature", "shape"),
    [
        (F.Sequence(F.Tensor(shape=(None,), dtype=np.int32)), (2, 2)),
        (F.Tensor(shape=(None, 0), dtype=np.int32), (2, 0)),
    ],
)
def test_lengths_that_are_not_stored_are_refused(tmp_path, feature, shape):
    builder = holding(tmp_path, feature, [np.ones(shape, np.int32)])
    with pytest.raises(ArgumentError, match=r"'x' has the shape \[None, .*PartialDecoding"):
        in_order(TfdsSource(builder, "train"))
    source = TfdsSource(builder, "train", decoders=tfds.decode.PartialDecoding({"id"}))
    assert in_order(source, 1).batch(0)["id"].tolist() == [0]


def test_values_left_over_in_one_record_do_not_shift_the_next(tmp_path, command):
    builder = holding(tmp_path, F.Tensor(shape=(None, 2), dtype=np.int64), [[[1, 2]]] * 2)
    overwrite(builder, [{"id": [0], "x": [1, 2, 3]}, {"id": [1], "x": [4, 5]}])
    loader = in_order(TfdsSource(builder, "train"), 2, preprocess_fn=lambda e: e["x"][0])
    with pytest.raises(DataError, match=r"index 0 .*cannot be decoded"):
        loader.batch(0)
    assert command("verify", builder.data_dir, "--read")[0] == 1


OPTIONAL = {
    "text": (F.Text(optional=True), b"a"),
    "encoded": (F.Tensor(shape=(), dtype=np.int32, encoding="zlib", optional=True), 7),
}


@pytest.mark.parametrize(("feature", "value"), OPTIONAL.values(), ids=OPTIONAL)
def test_none_reaches_a_numpy_fn_and_is_explained_elsewhere(tmp_path, feature, value):
    builder = holding(tmp_path, feature, [value, value, None, value, None])
    source = TfdsSource(builder, "train")
    options = dethost.LoaderOptions(max_bad_records=5)
    message = r"index 2 .*\['x'\] hold None.*numpy_fn.*PartialDecoding"
    with pytest.raises(ExampleError, match=message):
        in_order(source, options=options).batch(0)
    assert seen_by_numpy_fn(source) == [value, value, None, value, None]
    source = TfdsSource(builder, "train", decoders=tfds.decode.PartialDecoding({"id"}))
    assert in_order(source, 5).batch(0)["id"].tolist() == [0, 1, 2, 3, 4]


def test_none_is_not_the_empty_text_also_in_pairs_and_predicates(tmp_path):
    builder = holding(tmp_path, F.Text(optional=True), [None, "", "a"], supervised_keys=("x", "id"))
    source = TfdsSource(builder, "train", as_supervised=True)
    assert source.find(dethost.numpy_fn(lambda text, _: text is None)).tolist() == [0]


def test_a_failing_decoder_is_not_blamed_on_none(tmp_path):
    @tfds.decode.make_decoder()
    def refuse(stored, feature):
        return tf.range(stored)[9]

    builder = holding(tmp_path, F.Text(optional=True), [None])
    source = TfdsSource(builder, "train", decoders={"id": refuse()})
    with pytest.raises(ExampleError, match="decoding failed"):
        seen_by_numpy_fn(source)


def test_where_tfds_has_a_default_for_none_all_functions_get_it(tmp_path):
    builder = holding(tmp_path, F.Scalar(np.int8, optional=True), [1, None])
    expected = [example["x"] for example in tfds.as_numpy(builder.as_dataset("train"))]
    source = TfdsSource(builder, "train")
    assert seen_by_numpy_fn(source) == in_order(source, 2).batch(0)["x"].tolist() == expected


def test_a_record_of_another_dataset_is_not_taken_for_none(tmp_path, command):
    builder = holding(tmp_path, F.Text(), ["a"])
    overwrite(builder, [{"id": [0], "other": [1]}])
    source = TfdsSource(builder, "train")
    with pytest.raises(DataError, match=r"lacks the features \['x'\].*\['other'\]"):
        seen_by_numpy_fn(source)
    with pytest.raises(DataError, match="cannot be decoded"):
        in_order(source).batch(0)
    status, out, _ = command("verify", builder.data_dir, "--read")
    assert status == 1 and "unknown ones ['other']" in out


def test_a_garbled_name_is_not_taken_for_none(tmp_path):
    builder = holding(tmp_path, F.Text(), ["a"])
    record = builder.info.features.serialize_example({"id": 0, "x": "a"})
    with tf.io.TFRecordWriter(str(shard_paths(builder)[0])) as writer:
        writer.write(record.replace(b"x", b"\xff"))
    with pytest.raises(DataError, match=r"index 0 .*cannot be parsed"):
        seen_by_numpy_fn(TfdsSource(builder, "train"))
