"""`create_dataset` and its two relatives, which chain the stages of a host's tf.data pipeline.

A `tf.train.Checkpoint` of an iterator names every stage, so the chain is a stored format: no stage
may be added, removed or moved. See "The stages of create_dataset" in docs/formats.md.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import logging

from dethost.batching.padding import Padding, as_padding
from dethost.batching.user_functions import (
    Function,
    Preprocess,
    is_numpy_fn,
    refuse_key_for_batches,
    unpacked,
)
from dethost.errors import ArgumentError
from dethost.factory import counts, reading
from dethost.factory.batcher import Batcher, Fill, Keys, fold_in
from dethost.graphs import purity
from dethost.graphs.decoders import RecordDecoder, TreeDecoder
from dethost.graphs.example_graph import ExampleGraph
from dethost.graphs.runtime import on_cpu, parallel_map, with_autograph, without_autograph
from dethost.planning.seeds import Seed
from dethost.util import arguments
from dethost.util.lazy import tf

if TYPE_CHECKING:
    from dethost.factory.instruction import SplitPlan


def create_dataset(
    dataset_builder: Any,
    *,
    split: Any,
    batch_dims: Sequence[int] = (),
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
) -> "tf.data.Dataset":
    """Returns one host's batches, the same for one seed and one host count.

    The stages are: read, filter, cache, shuffle, repeat, preprocess, pad, batch, `batch_fn`
    and prefetch.

    >>> import dethost
    >>> split = dethost.get_read_instruction_for_host(
    ...     "test", 5, host_id=1, host_count=2, remainder_options="pad")
    >>> dataset = create_dataset(
    ...     tf.data.Dataset.range(5), split=split, batch_dims=[2], shuffle=False, num_epochs=1)
    >>> for batch in dataset.as_numpy_iterator():
    ...     print(batch["example"], batch["mask"])
    [3 4] [ True  True]
    [0 0] [False False]

    Args:
        dataset_builder: A TFDS builder, an object with
            `as_dataset(split, shuffle_files, read_config, decoders)`, or a `tf.data.Dataset`,
            from which the split's range is taken.
        split: What to read, usually from `get_read_instruction_for_host`.
        batch_dims: The leading axes of a batch, such as `[devices, per_device]`. With none,
            the dataset yields single examples.
        rng: An integer, a JAX key or a TensorFlow seed. Fold the host id into it.
        filter_fn: Says which decoded examples to keep.
        preprocess_fn: Transforms one example. With `rng`, it gets the example's `int32[2]` key
            as its parameter `rng` if it has one, and otherwise as the feature `"rng"`.
        decoders: TFDS's decoders.
        cache: Whether to keep the filtered examples in memory after the first epoch.
        num_epochs: How often to read the share. None means without end.
        shuffle: Whether to shuffle files and examples. It needs `rng`.
        shuffle_buffer_size: The number of examples in the shuffle buffer.
        prefetch_size: The number of batches to prepare ahead, or `tf.data.AUTOTUNE`.
        pad_up_to_batches: The batch count to fill up to, with a mask. `"auto"`, which the pad
            policy implies, is the count that the largest unfiltered share needs.
        cardinality: An upper bound on the examples over all epochs. It decides `"auto"` on one
            host, or where the split does not come from the planner.
        drop_remainder: Whether to leave out a partial last batch, when there is no filler.
        as_supervised: Whether examples are TFDS's `(input, target)` pairs.
        batch_fn: Transforms a whole batch, mask included, after it has its `batch_dims`.
        padding: Shapes for variable-length features, and the form of filler and mask.
    """
    dims = arguments.batch_dims(batch_dims)
    epochs = arguments.optional_integer("num_epochs", num_epochs, least=-1)
    if epochs == -1:  # tf.data's spelling of "without end".
        epochs = None
    prefetch = arguments.optional_integer(
        "prefetch_size", prefetch_size, least=-1, most=arguments.MAX_SIZE
    )
    target = counts.as_batch_target(pad_up_to_batches)
    bound = counts.as_cardinality(cardinality)
    _check_functions(filter_fn=filter_fn, preprocess_fn=preprocess_fn, batch_fn=batch_fn)
    shuffle = bool(shuffle)
    if shuffle:
        shuffle_buffer_size = arguments.integer(
            "shuffle_buffer_size", shuffle_buffer_size, least=1, most=arguments.MAX_BUFFER_SIZE
        )
        if rng is None:
            raise ArgumentError("Shuffling needs a seed. Pass rng=, or shuffle=False.")
    plan = _plan_of(split)
    if plan.pads and not plan.cuts and not isinstance(target, int):
        raise ArgumentError(
            f"The split {split!r} adds a padded share to something else, so the other hosts' "
            "sizes are unknown. Give the whole sum to get_read_instruction_for_host."
        )
    has_mask = plan.pads or target is not None
    if has_mask:
        padding = as_padding(padding)

    with on_cpu():
        keys = None if rng is None else Keys(rng, shuffle=shuffle)
        file_seed = keys.file_seed if keys else None
        request = reading.Request(split, plan, decoders, as_supervised, shuffle, file_seed)
        stream = reading.read(dataset_builder, request)
        _check_epochs(stream, plan, epochs)
        stream = _filter_and_cache(stream, filter_fn, cache)

        elements = stream.dataset
        if shuffle and keys and epochs != 0:  # tf.data cannot fuse a shuffle with `repeat(0)`.
            slots = _usable_slots(shuffle_buffer_size, stream.size)
            elements = elements.shuffle(slots, seed=keys.buffer_seed)
        elements = elements.repeat(epochs)

        preprocess = None
        if preprocess_fn is not None:
            preprocess = Preprocess(preprocess_fn, seeded=keys is not None, like_clu=True)
        graph = ExampleGraph(stream.decoder, preprocess, as_padding(padding))
        _warn_of_state(graph.function.graph, "preprocess_fn")

        unfiltered = counts.cardinality_after_repeat(stream.size, epochs)
        supply = counts.Supply(
            unfiltered if unfiltered >= 0 else None,
            planned=[(hosts, size * (epochs or 0)) for hosts, size in plan.sizes],
            follows_plan=stream.follows_plan,
            filtered=filter_fn is not None,
            cardinality=bound,
        )
        count: int | None
        if unfiltered == tf.data.INFINITE_CARDINALITY:
            count = unfiltered
            fill = Fill(stream.read_all) if has_mask else None
        elif has_mask:
            count = counts.padded_count(supply, math.prod(dims), target)
            fill = Fill(stream.read_all, count, may_overflow=supply.exact is None)
        else:
            count = counts.unpadded_count(supply, dims, drop_remainder)
            fill = None

        dataset = Batcher(graph, keys, padding).batches(elements, dims, drop_remainder, fill)
        if count is not None:
            dataset = counts.assert_count(dataset, count)
        if batch_fn is not None:
            dataset = _map_batches(dataset, batch_fn)
        if prefetch:
            dataset = dataset.prefetch(prefetch)
        return dataset.with_options(_options_for(graph))


def pad_dataset(
    dataset: "tf.data.Dataset",
    *,
    batch_dims: Sequence[int],
    pad_up_to_batches: int | str | None = None,
    cardinality: int | None = None,
    padding: Padding | None = None,
) -> "tf.data.Dataset":
    """Adds a mask to each example, and filler up to whole batches. The result stays unbatched.

    TensorFlow 2.20 crashes where a feature is padded to no elements at all, and 2.22 does not.

    >>> padded = pad_dataset(tf.data.Dataset.range(1, 4), batch_dims=[2])
    >>> [(int(example["example"]), bool(example["mask"])) for example in padded]
    [(1, True), (2, True), (3, True), (0, False)]

    Args:
        dataset: Single examples. An endless dataset gets the mask and no filler.
        batch_dims: The leading axes of the batches that will be made of the result.
        pad_up_to_batches: The batch count to fill up to. By default, the smallest that fits.
        cardinality: An upper bound on the number of examples, where tf.data does not know it.
        padding: Shapes for variable-length features, and the form of filler and mask.
    """
    batch_size = math.prod(arguments.batch_dims(batch_dims))
    target = counts.as_batch_target(pad_up_to_batches)
    bound = counts.as_cardinality(cardinality)
    padding = as_padding(padding)
    with on_cpu():
        size = int(dataset.cardinality())
        if size == tf.data.INFINITE_CARDINALITY:
            count = size
            fill = Fill(lambda: dataset)
        else:
            supply = counts.Supply(size if size >= 0 else None, cardinality=bound)
            # The result is unbatched, so each of its examples counts as a batch.
            count = counts.padded_count(supply, batch_size, target) * batch_size
            fill = Fill(lambda: dataset, count, may_overflow=supply.exact is None)
        graph = ExampleGraph(TreeDecoder(dataset.element_spec), None, padding)
        batcher = Batcher(graph, None, padding)
        examples = batcher.batches(dataset, dims=(), drop_remainder=True, fill=fill)
        return counts.assert_count(examples, count)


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
    size = arguments.integer("global_batch_size", global_batch_size, least=1)
    replicas = strategy.num_replicas_in_sync
    if size % replicas:
        raise ArgumentError(arguments.indivisible_message(size, replicas, "replicas"))

    def create_pipeline(context: Any) -> Any:
        pipeline_id = context.input_pipeline_id
        pipeline_count = context.num_input_pipelines
        share = split(pipeline_id, pipeline_count) if callable(split) else split

        def create(batches: int | str | None) -> Any:
            return create_dataset(
                dataset_builder,
                split=share,
                batch_dims=[size // replicas],
                rng=None if rng is None else fold_in(rng, pipeline_id),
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
        is_padded = pad_up_to_batches is not None or _plan_of(share).pads
        count = int(dataset.cardinality())
        local_replicas = math.ceil(replicas / pipeline_count)
        # tf.distribute leaves out a last step in which only some replicas have a batch.
        missing = -count % local_replicas
        if is_padded and count > 0 and missing:
            return create(count + missing)
        return dataset

    return strategy.distribute_datasets_from_function(create_pipeline)


def _plan_of(split: Any) -> "SplitPlan":
    from dethost.factory.instruction import SplitPlan  # It imports TFDS.

    return SplitPlan.of(split)


def _check_functions(**functions: Function | None) -> None:
    for name, function in functions.items():
        arguments.function(name, function)
        if is_numpy_fn(function):
            raise ArgumentError(
                f"{name} is a numpy_fn, which only the Loader takes. In create_dataset, call it "
                "through tf.numpy_function."
            )


def _check_epochs(stream: reading.Stream, plan: "SplitPlan", epochs: int | None) -> None:
    sizes = plan.sizes or [(range(1), stream.size)]
    if epochs is not None:
        counts.check_countable(sizes, epochs)
    elif stream.follows_plan:
        counts.check_endless(sizes)


def _filter_and_cache(
    stream: reading.Stream, filter_fn: Function | None, cache: bool
) -> reading.Stream:
    decoder = stream.decoder
    is_tuple = type(stream.dataset.element_spec) is tuple
    filter_graphs = []

    def decode(*args: Any) -> Any:
        element = args if is_tuple else args[0]  # tf.data unpacks a plain tuple into arguments.
        return decoder.example(decoder.fields(element))

    def keep(*args: Any) -> Any:
        assert filter_fn is not None
        filter_graphs.append(tf.compat.v1.get_default_graph())
        return with_autograph(filter_fn, *unpacked(decode(*args)))

    # A cache is there to spare the decoding, so it holds records only if they need no decoding.
    caches_decoded = (
        cache
        and isinstance(decoder, RecordDecoder)
        and not ExampleGraph(decoder, None, Padding()).is_identity
    )

    def filter_and_decode(dataset: Any) -> Any:
        if filter_fn is not None:
            dataset = dataset.filter(without_autograph(keep))
        if caches_decoded:
            dataset = parallel_map(dataset, decode)
        return dataset

    dataset = filter_and_decode(stream.dataset)
    if filter_graphs:
        _warn_of_state(filter_graphs[-1], "filter_fn")
    return dataclasses.replace(
        stream,
        dataset=dataset.cache() if cache else dataset,
        decoder=TreeDecoder(dataset.element_spec) if caches_decoded else decoder,
        read_all=lambda: filter_and_decode(stream.read_all()),
    )


def _usable_slots(buffer_size: int, per_epoch: int) -> int:
    """tf.data allocates every slot at once, but never holds more than 3 epochs and 1 element."""
    return min(buffer_size, 4 * per_epoch) if per_epoch > 0 else buffer_size


def _map_batches(dataset: Any, batch_fn: Function) -> Any:
    refuse_key_for_batches(batch_fn, len(unpacked(dataset.element_spec)))
    graphs = []

    def call(*batch: Any) -> Any:
        graphs.append(tf.compat.v1.get_default_graph())
        return with_autograph(batch_fn, *batch)

    mapped = parallel_map(dataset, call)
    _warn_of_state(graphs[-1], "batch_fn")
    return mapped


def _warn_of_state(graph: Any, role: str) -> None:
    verdict = purity.judge(graph, role)
    message = verdict.problem or verdict.doubt
    if message:
        logging.warning("%s", message)


def _options_for(graph: ExampleGraph) -> Any:
    options = tf.data.Options()
    # A sum that is split among threads depends on their number in its last bits.
    options.threading.max_intra_op_parallelism = 1
    if purity.state_is_only_assertions(graph.function.graph):
        # tf.data takes an assertion in a nested function for state, and refuses to checkpoint.
        options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return options
