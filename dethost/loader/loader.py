"""The Loader, which joins an order, its sources and the user's functions, and its warnings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.host_features import as_host_keys
from dethost.batching.padding import Padding, as_padding
from dethost.batching.user_functions import Function
from dethost.devices.hosts import resolve_host
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats import block_cache
from dethost.formats.base import Facts
from dethost.graphs import runtime
from dethost.graphs.tracing import tensor_spec
from dethost.loader.checks import Checks
from dethost.loader.collate import spec_of
from dethost.loader.engine import Engine
from dethost.loader.iterator import LoaderIterator
from dethost.loader.options import LoaderOptions
from dethost.loader.views import HostView, MeshView, View, rows_by_size
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import Order, OrderSettings, Shape
from dethost.planning.seeds import Seed
from dethost.sources.mixture import SourceGroup, order_and_members
from dethost.sources.pack import PackedReader
from dethost.sources.reader import Reader, walk
from dethost.sources.source import Source
from dethost.util import arguments, trees
from dethost.util.lazy import require, tf
from dethost.util.trees import Tree

# How many times the examples that it uses a read may decode, without a warning.
_MAX_WASTE = 16


class Loader:
    """Global batches that depend on the data, the seed and the settings, and on nothing else.

    On any number of hosts, the hosts' batches laid end to end are the same global batch, and any
    step can be had at once.

    >>> import dethost, numpy as np
    >>> loader = Loader(dethost.ArraySource(np.arange(10)), global_batch_size=4, seed=0)
    >>> whole = loader.batch(10**9, host_id=0, host_count=1)
    >>> halves = [loader.batch(10**9, host_id=host, host_count=2) for host in (0, 1)]
    >>> np.array_equal(whole, np.concatenate(halves))
    True

    Args:
        source: The examples: a `FileSource`, a `TfdsSource`, any other `Source`, a `Mixture`,
            or `Buckets`.
        global_batch_size: The rows of a step over all hosts, or a schedule of them by step. Only
            `Buckets` that all have a batch size need none.
        seed: An integer or a JAX key, the same on every host.
        shuffle: True, False or a `BlockShuffle`.
        num_epochs: None means without end.
        last_batch: `"carry"`, `"drop"` or `"pad"`, as for `Plan`.
        preprocess_fn: Transforms one example, as a TensorFlow function or a `numpy_fn`. With a
            seed, it gets the example's key as its parameter `rng` if it has one, and otherwise
            as the feature `"rng"`.
        batch_fn: Transforms a host's whole batch, mask included.
        padding: Shapes for variable-length features, and the form of filler and mask.
        options: Threads, workers, look-ahead and checks.
        index_key: Adds a feature of this name before `batch_fn`, with each row's index as int64,
            and -1 in filler. In a plain tuple, it comes last, after the mask if there is one.
        exclude: Indices, or for a mixture a dict of them by name. These examples are not read,
            and their rows become filler. No other row moves, and `plan` still names them.
        repeats: Puts each example in so many neighbouring rows, each with a key of its own. The
            first has the usual key. Batch sizes count rows, and a host reads an example once.
        host_keys: Top-level features that are never stacked or padded. Each comes as an array
            of objects, with None in filler and where an example lacks it.

    Attributes:
        plan: The `Plan`, `MixturePlan` or `BucketPlan` that says which example stands in each row.
    """

    def __init__(
        self,
        source: Source | SourceGroup,
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        seed: Seed = None,
        shuffle: bool | BlockShuffle = True,
        num_epochs: int | None = None,
        last_batch: str = "carry",
        preprocess_fn: Function | None = None,
        batch_fn: Function | None = None,
        padding: Padding | None = None,
        options: LoaderOptions | None = None,
        index_key: str | None = None,
        exclude: Iterable[int] | Mapping[str, Iterable[int]] | None = None,
        repeats: int = 1,
        host_keys: Sequence[str] = (),
    ) -> None:
        if not isinstance(source, Source | SourceGroup):
            raise ArgumentTypeError(
                "source must be a TfdsSource, a FileSource, a TokenSource, an ArraySource, a "
                "SequenceSource, a subclass of dethost.Source, a Mixture or Buckets, not "
                f"{source!r:.80}."
            )
        if not isinstance(options, LoaderOptions | None):
            raise ArgumentTypeError(f"options must be LoaderOptions or None, not {options!r:.80}.")
        arguments.function("preprocess_fn", preprocess_fn)
        arguments.function("batch_fn", batch_fn)
        if not isinstance(index_key, str | None):
            raise ArgumentTypeError(f"index_key must be a string or None, not {index_key!r:.80}.")
        self.source = source
        settings = OrderSettings(
            global_batch_size=global_batch_size,
            seed=seed,
            shuffle=shuffle,
            num_epochs=num_epochs,
            last_batch=last_batch,
            repeats=repeats,
        )
        order, members = order_and_members(source, settings)
        # Not typed as an Order, since users also reach the members of its subclasses.
        self.plan: Any = order
        self._engine = Engine(
            members,
            order,
            preprocess_fn,
            batch_fn,
            as_padding(padding),
            options or LoaderOptions(),
            index_key,
            None if exclude is None else Exclusion(exclude, order),
            as_host_keys(host_keys),
        )
        self._engine.check_settings()
        self._checks = Checks(self._engine)
        # The features that a mesh leaves out and that have been logged, once for all iterators.
        self._announced: set[str] = set()
        facts = [member.reader.facts for member in members]
        _warn_of_many_requests(facts, order)
        _warn_of_wasted_decoding(facts, order)
        _warn_of_planning_twice(self._engine.readers, order)
        self._engine.warn_of_filler()

    def __len__(self) -> int:
        if self.plan.num_steps is None:
            hint = "Set num_epochs." if self.plan.allows_end else "Count steps."
            raise ArgumentTypeError(f"An endless Loader has no length. {hint}")
        return int(self.plan.num_steps)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> LoaderIterator:
        return self.iterate()

    @property
    def element_spec(self) -> Tree:
        """The global batch's structure, with a `.shape` and a `.dtype` for each leaf.

        An axis that changes from step to step has the length None.
        """
        return self._spec(HostView((0, 1)), self.plan.shapes())

    @property
    def element_specs(self) -> dict[str, Tree]:
        """For `Buckets`, the `element_spec` of each bucket that has steps, by its name.

        With these, a jitted step can be compiled for every shape beforehand.
        """
        order: Order = self.plan
        if not order.has_buckets:
            return dict.fromkeys(order.names, self.element_spec)
        specs = {order.names[x.bucket]: self._spec(HostView((0, 1)), [x]) for x in order.shapes()}
        return {name: specs[name] for name in order.sizes if name in specs}

    def _spec(self, view: View, shapes: Sequence[Shape]) -> Tree:
        outlines = []
        for bucket, size in shapes:
            finisher = self._engine.finishers[bucket]
            outlines += finisher.outlines(len(view.rows(size)), view.batch_dims)
        return spec_of(outlines)

    def batch(
        self, step: int, *, host_id: int | None = None, host_count: int | None = None
    ) -> Tree:
        """Returns a host's rows of one step, as NumPy arrays. It needs no other host or process.

        The host id and count default to JAX's.
        """
        view = HostView(resolve_host(host_id, host_count))
        step = self.plan.checked_step(step)
        if self.plan.has_buckets:  # Any of them may come next, so all must fit the hosts.
            rows = rows_by_size(view, self.plan, step)
        else:
            size = self.plan.batch_size(step)
            rows = {size: view.rows(size)}
        batch = self._engine.batch(step, rows)
        self._checks.check_shapes(batch, view)
        self._checks.count_damage(batch, view)
        return batch.tree

    def iterate(
        self,
        *,
        start_step: int = 0,
        host_id: int | None = None,
        host_count: int | None = None,
        batch_dims: Sequence[int] | None = None,
        sharding: Any = None,
        with_host_data: bool = False,
        microbatches: int | None = None,
    ) -> LoaderIterator:
        """Returns an iterator over a host's batches.

        If the host comes from JAX and the job has several, they first check that they agree on
        the data, the seed and the settings, so all of them must call this.

        Args:
            start_step: The first step.
            host_id: This host. By default, `jax.process_index()`.
            host_count: The number of hosts. By default, `jax.process_count()`.
            batch_dims: Leading axes for the host's rows, such as `[devices, per_device]`.
            sharding: A `NamedSharding`, or a tree prefix of them. Batches are then global
                `jax.Array`s without their strings and other objects, and each host reads only
                the rows that its devices hold.
            with_host_data: Yields `(batch, host_data)`. The second is a dict with those
                leaves, and with their global row numbers as `"rows"`.
            microbatches: Reshapes the global batch of `G` rows to `[microbatches, G / microbatches,
                ...]`, after `batch_fn`. `sharding` and `batch_dims` describe one microbatch.
                Without `sharding`, the hosts' batches join on axis 1.
        """
        microbatches = arguments.optional_integer("microbatches", microbatches, least=1)
        host_is_from_jax = host_id is None and host_count is None
        view: View
        if sharding is None:
            host = resolve_host(host_id, host_count)
            dims = arguments.batch_dims(batch_dims)
            view = HostView(host, dims, bool(with_host_data), microbatches)
            agree = host_is_from_jax
        elif host_is_from_jax and batch_dims is None:
            has_mask = self._engine.mask_key is not None
            view = MeshView(sharding, bool(with_host_data), self._announced, has_mask, microbatches)
            agree = view.spans_all_hosts
        else:
            raise ArgumentError(
                "sharding= already says which rows this host reads and how they are laid out. "
                "Leave out host_id, host_count and batch_dims."
            )
        iterator = self._iterator(view, start_step, agree=agree)
        is_remote = any(reader.facts.is_remote for reader in self._engine.readers)
        _warn_of_shared_lanes(self.plan, view, is_remote=is_remote)
        return iterator

    def _iterator(self, view: View, step: int, *, agree: bool) -> LoaderIterator:
        return LoaderIterator(self._engine, view, step, agree=agree, checks=self._checks)

    def as_dataset(
        self,
        *,
        start_step: int = 0,
        host_id: int | None = None,
        host_count: int | None = None,
        batch_dims: Sequence[int] | None = None,
    ) -> "tf.data.Dataset":
        """Returns the batches of `iterate` as a `tf.data.Dataset` of known cardinality.

        Each pass over it begins at `start_step` and gives the same batches.
        """
        if self._engine.host_keys:
            raise ArgumentError(
                f"TensorFlow cannot hold the objects of host_keys={self._engine.host_keys}. Use "
                "iterate, or leave host_keys out."
            )
        require("tensorflow", "as_dataset", "iterate gives the same batches without it.")
        view = HostView(resolve_host(host_id, host_count), arguments.batch_dims(batch_dims))
        host_is_from_jax = host_id is None and host_count is None
        # tf.data starts passes from its own threads, where the hosts could not meet in order.
        step = self._iterator(view, start_step, agree=host_is_from_jax).step
        steps = self.plan.num_steps
        with runtime.on_cpu():
            dataset = runtime.from_iterators(
                lambda: self._iterator(view, step, agree=False),
                trees.map_leaves(tensor_spec, self._spec(view, self.plan.shapes())),
            )
            count = tf.data.INFINITE_CARDINALITY if steps is None else steps - step
            return dataset.apply(tf.data.experimental.assert_cardinality(count))


def engine_of(loader: Loader) -> Engine:
    """Returns a Loader's engine, for `verify` and the commands."""
    return loader._engine


def _warn_of_many_requests(sources: Sequence[Facts], order: Order) -> None:
    remote = [facts for facts in sources if facts.is_remote and facts.block_stats is None]
    if any(facts.is_scattered for facts in remote):
        logging.warning(
            "A packed row of remote data takes a request for each of its examples. Store the rows "
            "with source.prepare(directory, function, pack=Packing(...)). A row then takes one "
            "request, and under shuffle=BlockShuffle() many rows share one."
        )
    elif remote and order.shuffle is True and order.allows_blocks:
        logging.warning(
            "A full shuffle of remote data takes a request for each record. "
            "shuffle=BlockShuffle() is the faster choice. A source of your own gains by that if "
            "it has __getitems__ and example_bytes."
        )


def _warn_of_wasted_decoding(sources: Sequence[Facts], order: Order) -> None:
    """Warns where a shuffle uses little of each block that it decodes, and no cache helps."""
    all_stats = [facts.block_stats for facts in sources if facts.block_stats]
    decoded_bytes = sum(stats.decoded_bytes for stats in all_stats)
    if not order.shuffle or decoded_bytes <= block_cache.max_bytes():
        return
    in_block = max(stats.examples_in_block for stats in all_stats)
    run = (order.shuffle.block_size or 1) if isinstance(order.shuffle, BlockShuffle) else 1
    if in_block <= _MAX_WASTE * run:
        return
    longer_runs = f"shuffle in longer runs, as with BlockShuffle(block_size={int(in_block)}), or "
    logging.warning(
        "This shuffle decodes a row group or compressed file of about %d examples for %s, "
        "since the data's %d MB do not fit the cache of %d MB. source.prepare(directory) "
        "stores the examples once so that any shuffle is fast. Or %sraise "
        "DETHOST_DECODED_CACHE_BYTES.",
        in_block,
        f"each run of {run}" if run > 1 else "nearly every example",
        decoded_bytes / 1e6,
        block_cache.max_bytes() / 1e6,
        longer_runs if order.allows_blocks else "",
    )


def _warn_of_planning_twice(sources: Sequence[Reader], order: Order) -> None:
    packed = [x for source in sources for x in walk(source) if isinstance(x, PackedReader)]
    sizes = [len(reader.documents) for reader in packed if reader.plan.plans_twice]
    if sizes and order.shuffle:
        logging.warning(
            "To shuffle rows that are packed from %d examples, each host and worker plans them "
            "again in its first steps, and holds the whole plan. source.prepare(directory, "
            "function, pack=Packing(...)) stores rows once, and never holds a plan of them all.",
            sum(sizes),
        )


def _warn_of_shared_lanes(order: Order, view: View, *, is_remote: bool) -> None:
    if not (view.microbatches or is_remote) or not isinstance(order.shuffle, BlockShuffle):
        return
    batch_size = order.batch_size(0)
    lane_count = order.shuffle.lanes or 1
    lane_width = batch_size // lane_count
    rows = view.rows(batch_size)
    if len(np.unique(rows // lane_width)) * lane_width > len(rows):
        host_count = -(-batch_size // len(rows))
        logging.warning(
            "Hosts share the %d lanes of the BlockShuffle, so each fetches others' examples too, "
            "or makes more and shorter reads. For a new run, set lanes to a multiple of the host "
            "count times any microbatches, such as %d.",
            lane_count,
            (view.microbatches or 1) * host_count,
        )
