"""A batch decoded in one call equals TFDS's own decoding, example by example."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import as_numpy, assert_identical, one_epoch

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
