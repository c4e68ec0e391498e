"""The datasets whose iterators `formats/stages-1` holds, each after one batch."""

import tensorflow as tf
import tensorflow_datasets as tfds

import dethost


def datasets(folder):
    def make(data=None, policy="drop", **options):
        split = dethost.get_read_instruction_for_host(
            "train", 20, host_id=0, host_count=1, remainder_options=policy
        )
        data = tfds.builder_from_directory(folder) if data is None else data
        return dethost.create_dataset(data, split=split, batch_dims=[3], rng=0, **options)

    return {
        "endless": lambda: make(batch_fn=lambda batch: batch["id"]),
        "padded": lambda: make(policy="pad", num_epochs=2, filter_fn=lambda e: e["id"] > 2),
        "plain": lambda: make(tf.data.Dataset.range(20), num_epochs=1),
    }
