"""Trains an image classifier with Flax and Optax, on any number of hosts and devices.

    python examples/classifier.py                     # on generated data
    python examples/classifier.py fashion_mnist --checkpoints /tmp/run

Run it again with the same --checkpoints and it goes on, on any topology. On a cluster, add
--distributed on every host.
"""

import argparse
import os
import tempfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tensorflow as tf
import tensorflow_datasets as tfds
import tqdm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dethost
from dethost.checkpoint import IteratorRestore, IteratorSave
from dethost.testing import write_dataset


class Model(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images / 255.0
        for width in (16, 32):
            x = nn.relu(nn.Conv(width, (4, 4), strides=2)(x))
        return nn.Dense(self.classes)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


def augment(image: tf.Tensor, label: tf.Tensor, rng: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.stateless_random_flip_left_right(image, rng), label


def open_builder(dataset: str | None, scratch: str) -> tfds.core.DatasetBuilder:
    if dataset and os.path.isdir(dataset):
        return tfds.builder_from_directory(dataset)
    if dataset:
        builder = tfds.builder(dataset)
        builder.download_and_prepare()
        return builder
    random = np.random.default_rng(0)
    stripes = []  # Noise, with a bright row whose place is the label.
    for label in random.integers(10, size=1203):
        image = random.integers(128, size=(12, 12, 1), dtype=np.uint8)
        image[label] += 100
        stripes.append({"image": image, "label": label})
    features = {
        "image": tfds.features.Image(shape=(12, 12, 1)),
        "label": tfds.features.ClassLabel(num_classes=10),
    }
    splits = {"train": stripes[:1000], "test": stripes[1000:]}
    return write_dataset(scratch, splits, features=features, supervised_keys=("image", "label"))


def main(options: argparse.Namespace, scratch: str) -> None:
    builder = open_builder(options.dataset, scratch)
    train = dethost.Loader(
        dethost.TfdsSource(builder, "train", as_supervised=True),
        global_batch_size=options.batch_size,
        seed=0,
        preprocess_fn=augment,
    )
    test = dethost.Loader(
        dethost.TfdsSource(builder, "test", as_supervised=True),
        global_batch_size=options.batch_size,
        shuffle=False,
        num_epochs=1,
    )
    mesh = Mesh(jax.devices(), ["data"])
    rows, everywhere = (
        NamedSharding(mesh, PartitionSpec("data")),
        NamedSharding(mesh, PartitionSpec()),
    )
    model = Model(builder.info.features[builder.info.supervised_keys[1]].num_classes)
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, options.steps))

    def initial_state() -> dict:
        weights = model.init(jax.random.key(0), jnp.zeros(train.element_spec[0].shape))
        return {"weights": weights, "optimizer": optimizer.init(weights)}

    @jax.jit
    def train_step(state: dict, images: jax.Array, labels: jax.Array) -> tuple[dict, jax.Array]:
        def loss_of(weights: dict) -> jax.Array:
            logits = model.apply(weights, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
        updates, moments = optimizer.update(gradients, state["optimizer"])
        return {
            "weights": optax.apply_updates(state["weights"], updates),
            "optimizer": moments,
        }, loss

    @jax.jit
    def count(weights: dict, images: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
        is_right = model.apply(weights, images).argmax(-1) == labels
        return jnp.stack([(is_right & mask).sum(), mask.sum()])

    state = jax.jit(initial_state, out_shardings=everywhere)()
    folder = os.path.abspath(options.checkpoints or f"{scratch}/checkpoints")
    saving = ocp.CheckpointManagerOptions(save_interval_steps=500, max_to_keep=2)
    with (
        ocp.CheckpointManager(folder, options=saving) as manager,
        train.iterate(sharding=rows) as batches,
    ):
        if (latest := manager.latest_step()) is not None:
            wanted = {"state": ocp.args.StandardRestore(state), "data": IteratorRestore(batches)}
            state = manager.restore(latest, args=ocp.args.Composite(**wanted))["state"]
            print(f"Resuming at step {batches.step}.")
        bar = tqdm.trange(batches.step, options.steps, disable=jax.process_index() > 0)
        for _ in bar:
            state, loss = train_step(state, *next(batches))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            items = {"state": ocp.args.StandardSave(state), "data": IteratorSave(batches)}
            manager.save(
                batches.step, args=ocp.args.Composite(**items), force=batches.step == options.steps
            )

    right, seen = sum(np.asarray(count(state["weights"], *b)) for b in test.iterate(sharding=rows))
    print(f"Accuracy: {right / seen:.4f} on {seen} test examples.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", help="a TFDS name or a prepared directory")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--checkpoints", help="a folder that all hosts share")
    parser.add_argument("--distributed", action="store_true", help="join a JAX cluster")
    options = parser.parse_args()
    if options.distributed:
        if not options.checkpoints:
            parser.error("--distributed needs --checkpoints, a folder that all hosts share")
        jax.distributed.initialize()
    with tempfile.TemporaryDirectory() as scratch:
        main(options, scratch)
