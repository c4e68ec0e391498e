"""Each workload as each tool runs it best: an endless, shuffled iterator of NumPy batches."""

import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dethost
from benchmarks.data import TEXT_LENGTH, fashion_arrays, prepared
from dethost.util.lazy import jax, tf, tfds

BATCH = 256
BUFFER = 10_000
Example = dict[str, Any]
Batches = Iterator[Example]


def shift(example: Example) -> Example:
    return {"inputs": example["tokens"][:-1], "targets": example["tokens"][1:]}


@dethost.numpy_fn
def unchanged(example: Example) -> Example:
    return example


def flip_and_cast(example: Example) -> Example:
    image = tf.image.stateless_random_flip_left_right(example["image"], example["rng"])
    return {"image": tf.cast(image, tf.float32) / 255, "label": example["label"]}


def flip_and_cast_in_numpy(example: Example, rng: np.random.Generator) -> Example:
    image = example["image"][:, ::-1] if rng.random() < 0.5 else example["image"]
    return {"image": image.astype(np.float32) / 255, "label": example["label"]}


def crop(example: Example) -> Example:
    return {
        "image": tf.image.stateless_random_crop(example["image"], (224, 224, 3), example["rng"])
    }


@dataclasses.dataclass(frozen=True)
class Workload:
    dataset: str
    preprocess_fn: Callable[[Example], Example] | None = None
    padding: dethost.Padding | None = None
    shards: int = 16
    file_format: str = "tfrecord"

    @property
    def directory(self) -> pathlib.Path:
        return prepared(self.dataset, self.file_format, self.shards)

    def builder(self) -> Any:
        return tfds.builder_from_directory(self.directory)

    def loader(self, **options: Any) -> dethost.Loader:
        return dethost.Loader(
            dethost.TfdsSource(self.directory, "train"),
            **{"global_batch_size": BATCH, "seed": 0, **options},
            preprocess_fn=self.preprocess_fn,
            padding=self.padding,
        )


TOKENS = Workload("tokens")
SHARDED = Workload("tokens", shards=1024)
ARRAY_RECORD = Workload("tokens", file_format="array_record")
UNCHANGED = Workload("tokens", unchanged)
SHIFTED = Workload("tokens", shift)
FASHION = Workload("fashion_mnist", flip_and_cast)
TEXT = Workload("wordnet", padding=dethost.Padding(shapes={"tokens": [TEXT_LENGTH]}))
JPEGS = Workload("jpegs", crop)


def loader(work: Workload, **options: Any) -> Batches:
    return work.loader(options=dethost.LoaderOptions(**options)).iterate(host_id=0, host_count=1)


def batches_of(source: dethost.Source, options: dict[str, Any], **settings: Any) -> Batches:
    settings = {"global_batch_size": BATCH, "seed": 0, **settings}
    made = dethost.Loader(source, options=dethost.LoaderOptions(**options), **settings)
    return made.iterate(host_id=0, host_count=1)


def _host_shares(module: Any, work: Workload, **more: Any) -> Any:
    return module.create_dataset(
        work.builder(),
        split="train",
        batch_dims=[BATCH],
        rng=jax.random.PRNGKey(0),
        preprocess_fn=work.preprocess_fn,
        **more,
    )


def create_dataset(work: Workload) -> Batches:
    return _host_shares(dethost, work, padding=work.padding).as_numpy_iterator()


def clu_dataset(work: Workload) -> Any:
    from clu import deterministic_data

    return _host_shares(deterministic_data, work)


def clu(work: Workload) -> Batches:
    return clu_dataset(work).as_numpy_iterator()


def grain_shuffled(source: Any) -> Any:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    return grain.MapDataset.source(source).seed(0).shuffle().repeat()


def grain_batches(work: Workload, threads: int, workers: int) -> Any:
    builder = dataclasses.replace(work, file_format="array_record").builder()
    examples = grain_shuffled(builder.as_data_source("train"))
    if work == FASHION:
        examples = examples.random_map(flip_and_cast_in_numpy)
    return grain_batched(examples, threads, workers)


def grain_batched(examples: Any, threads: int, workers: int) -> Any:
    import grain

    ahead = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    batches = examples.batch(BATCH).to_iter_dataset(ahead)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, 2))
    return iter(batches)


def _records(work: Workload) -> Any:
    paths = sorted(map(str, work.directory.glob("*-train.tfrecord-*")))
    return tf.data.TFRecordDataset(paths, buffer_size=8 << 20)


def by_hand(work: Workload) -> Batches:
    """Shuffles records, batches them, and parses the batch."""
    spec = work.builder().info.features.tf_example_spec

    def tokens(records: Any) -> Example:
        return {"tokens": tf.cast(tf.io.parse_example(records, spec)["tokens"], tf.int32)}

    def decode(png: Any) -> Any:
        return tf.ensure_shape(tf.io.decode_png(png, 1), (28, 28, 1))

    def images(step: Any, records: Any) -> Example:
        parsed = tf.io.parse_example(records, spec)
        pixels = tf.map_fn(decode, parsed["image"], fn_output_signature=tf.uint8)
        flipped = tf.image.stateless_random_flip_left_right(pixels, [step, 0])
        return {"image": tf.cast(flipped, tf.float32) / 255, "label": parsed["label"]}

    batches = _records(work).shuffle(BUFFER, seed=0).repeat().batch(BATCH, drop_remainder=True)
    if work == FASHION:
        batches = batches.enumerate().map(images, tf.data.AUTOTUNE)
    else:
        batches = batches.map(tokens, tf.data.AUTOTUNE)
    return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def padded_batch(work: Workload) -> Batches:
    examples = work.builder().as_dataset("train", shuffle_files=True).shuffle(BUFFER, 0).repeat()
    batches = examples.padded_batch(BATCH, {"tokens": [TEXT_LENGTH]}, drop_remainder=True)
    return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def decoding_alone(work: Workload) -> Batches:
    """Decodes JPEGs that are in memory on all cores, and keeps only their shapes."""
    spec = work.builder().info.features.tf_example_spec
    jpegs = tf.io.parse_example(list(_records(work).as_numpy_iterator()), spec)["image"]

    def decode(jpeg: Any) -> Example:
        return {"shape": tf.shape(tf.io.decode_jpeg(jpeg, 3))}

    shapes = tf.data.Dataset.from_tensor_slices(jpegs).repeat().map(decode, tf.data.AUTOTUNE)
    return shapes.batch(BATCH).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def array_loader(**options: Any) -> Batches:
    return batches_of(dethost.ArraySource({"image": fashion_arrays()["image"][..., 0]}), options)


def bare_numpy() -> Batches:
    images = fashion_arrays()["image"][..., 0]
    permutation = functools.partial(np.random.default_rng(0).permutation, len(images))
    order = np.concatenate([permutation() for _ in range(8)]).reshape(-1, BATCH)
    return ({"image": images[indices]} for indices in itertools.cycle(order))
