"""The dataset factory under a `tf.distribute` strategy."""

import math
from typing import Any

from dethost.batching.padding import Padding
from dethost.batching.user_functions import Function
from dethost.errors import ArgumentError
from dethost.factory.dataset import create_dataset
from dethost.factory.keys import fold_in
from dethost.planning.seeds import Seed
from dethost.util import arguments
from dethost.util.lazy import tf


def create_distributed_dataset(
    dataset_builder: Any,
    *,
    split: Any,
    global_batch_size: int,
    strategy: "tf.distribute.Strategy",
    rng: Seed = None,
    filter_fn: Function | None = None,
    preprocess_fn: Function | None = None,
    decoders: Any = None,
    cache: bool = False,
    num_epochs: int | None = None,
    shuffle: bool = True,
    shuffle_buffer_size: int = 10_000,
    prefetch_size: int = 4,
    pad_up_to_batches: int | str | None = None,
    cardinality: int | None = None,
    drop_remainder: bool = True,
    as_supervised: bool = False,
    batch_fn: Function | None = None,
    padding: Padding | None = None,
) -> "tf.distribute.DistributedDataset":
    """Returns `create_dataset`'s batches, one for each replica of a `tf.distribute` strategy.

    Each input pipeline gets `rng` folded with its id. Batches are made and counted per replica,
    and a padded count is rounded up until every replica has a batch in the last step. The other
    arguments are those of `create_dataset`.

    Args:
        split: What to read, or a function of `(pipeline_id, pipeline_count)` that returns it.
        global_batch_size: The examples in one step, over all replicas.
        strategy: The strategy whose replicas are fed.
    """
    from dethost.factory.instruction import Planned  # It imports TFDS.

    size = arguments.integer("global_batch_size", global_batch_size, least=1)
    replicas = strategy.num_replicas_in_sync
    if size % replicas:
        raise ArgumentError(arguments.indivisible(size, replicas, "replicas"))

    def make(context: Any) -> Any:
        pipeline, pipelines = context.input_pipeline_id, context.num_input_pipelines
        own = split(pipeline, pipelines) if callable(split) else split

        def create(batches: int | str | None) -> Any:
            return create_dataset(
                dataset_builder,
                split=own,
                batch_dims=[size // replicas],
                rng=None if rng is None else fold_in(rng, pipeline),
                filter_fn=filter_fn,
                preprocess_fn=preprocess_fn,
                decoders=decoders,
                cache=cache,
                num_epochs=num_epochs,
                shuffle=shuffle,
                shuffle_buffer_size=shuffle_buffer_size,
                prefetch_size=prefetch_size,
                pad_up_to_batches=batches,
                cardinality=cardinality,
                drop_remainder=drop_remainder,
                as_supervised=as_supervised,
                batch_fn=batch_fn,
                padding=padding,
            )

        dataset = create(pad_up_to_batches)
        count, local = int(dataset.cardinality()), math.ceil(replicas / pipelines)
        # tf.distribute leaves out a last step in which only some replicas have a batch.
        if (pad_up_to_batches is not None or Planned.of(own).pads) and count > 0 and count % local:
            return create(count + -count % local)
        return dataset

    return strategy.distribute_datasets_from_function(make)
