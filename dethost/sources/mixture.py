"""Several named sources in one Loader: the `SourceGroup`, and `Mixture`, which is one.

This is also where the Loader's `source` becomes an order and its `Member`s.
"""

import abc
import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.padding import with_feature
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import RawBatch
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.batching.user_functions import Function, Preprocess, invoke, is_numpy_fn
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.mixture import MixturePlan, Stages, counts_of_epochs
from dethost.planning.order import ONLY, Order, OrderSettings
from dethost.planning.plan import Plan
from dethost.planning.rounds import RoundPlan
from dethost.sources.pack import warn_of_other_pad_values
from dethost.sources.reader import Reader, processor_for
from dethost.sources.source import Source, reader_of
from dethost.util.lazy import tf
from dethost.util.trees import Path, Tree
from dethost.util.vectors import UInt64s

_SOURCE_METHODS = ("select", "find", "filter", "group_by", "map", "prepare", "pack")


class SourceGroup(abc.ABC):
    """Named sources and a rule for drawing from them, which a `Loader` takes in place of a source.

    A subclass writes `make_order`. It is no source itself, since it has no numbered examples.

    Attributes:
        sizes: The number of examples of each source, by name.
    """

    def __init__(self, sources: Mapping[str, Source], *, source_key: str | None = None) -> None:
        _check_sources(type(self).__name__, sources)
        if not isinstance(source_key, str | None):
            raise ArgumentTypeError(f"source_key must be a string or None, not {source_key!r:.80}.")
        self._sources = dict(sources)
        self._places = {name: place for place, name in enumerate(sources)}
        self._source_key = source_key
        self._readers = {name: reader_of(source) for name, source in sources.items()}
        self.sizes = {name: len(reader) for name, reader in self._readers.items()}
        if not any(self.sizes.values()):
            raise ArgumentError(f"All sources are empty: {list(sources)!r:.200}. Add examples.")

    @abc.abstractmethod
    def make_order(self, settings: OrderSettings) -> Order:
        """Returns the order of one Loader, as in `MyOrder(self.sizes, **settings)`."""

    def _check_drawn(self, names: Sequence[str]) -> None:
        """Checks the sources that have weight."""
        for name in names:
            if not self.sizes[name]:
                raise ArgumentError(
                    f"The source {name!r} has weight, but is empty. Give it examples, or weight 0."
                )
        warn_of_other_pad_values(self._readers[name] for name in names)

    def member(self, name: str) -> "Member":
        """Returns a source as the Loader's engine takes it."""
        return Member(self._readers[name], name, self._source_key, self._places[name])

    @property
    def sources(self) -> Mapping[str, Source]:
        """The sources by name."""
        return types.MappingProxyType(self._sources)

    @property
    def source_key(self) -> str | None:
        """The name of the feature that holds each row's place in `sources`, if there is one."""
        return self._source_key

    def __getattr__(self, name: str) -> Any:
        message = f"A {type(self).__name__} has no attribute {name!r}."
        if name in _SOURCE_METHODS:
            message += f" It is an order and not a source, so call {name} on each of its sources."
        raise AttributeError(message)


class Mixture(SourceGroup):
    """Sources that a `Loader` draws from by weight without end, or for some epochs of each.

    Each source passes through its own epochs, in an order that depends only on the seed and its
    name. Within a stage, every source's count stays within 2 of its exact share. Under a
    `BlockShuffle` that holds at the end of each round, and a stage must begin with a round.

    >>> import dethost, numpy as np
    >>> sources = {"low": dethost.ArraySource(np.arange(9)), "high": dethost.SequenceSource([99])}
    >>> mixture = Mixture(sources, {0: {"low": 3, "high": 1}, 100: {"high": 1}})
    >>> loader = dethost.Loader(mixture, global_batch_size=4, shuffle=False)
    >>> loader.batch(0), loader.batch(100)
    (array([ 0, 99,  1,  2]), array([99, 99, 99, 99]))
    >>> blend = Mixture(sources, epochs={"low": 1, "high": 3})
    >>> len(dethost.Loader(blend, global_batch_size=4, seed=0))
    3

    Args:
        sources: Sources by name. They need the same features and shapes only after
            `preprocess_fn`.
        weights: Numbers by name, of which only the ratios count, or a schedule of such dicts by
            step. A name that is left out draws nothing. By default, the sources' sizes.
        epochs: In place of `weights`, numbers by name, or one for all. Each source then gives
            exactly `round(epochs * size)` examples, spread evenly over a run that ends.
        source_key: Adds a feature of this name, with each row's place in `sources` as int32,
            and -1 in filler. `preprocess_fn` sees it.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        *,
        epochs: float | Mapping[str, float] | None = None,
        source_key: str | None = None,
    ) -> None:
        super().__init__(sources, source_key=source_key)
        self._length = None
        if epochs is not None:
            if weights is not None:
                raise ArgumentError(
                    "A Mixture takes weights or epochs, since each decides the sources' shares. "
                    "Keep epochs for a run that ends, and weights for one that does not."
                )
            weights = counts_of_epochs(epochs, self.sizes)
            self._length = sum(weights.values())
        self._stages = Stages(self.sizes if weights is None else weights, self.sizes)
        self._check_drawn(self._stages.names())

    @property
    def weights(self) -> dict[str, int] | dict[int, dict[str, int]]:
        """The weights or their schedule, as the smallest integers with those ratios."""
        return copy.deepcopy(self._stages.value)

    def make_order(self, settings: OrderSettings) -> Order:
        is_labelled = self.source_key is not None
        plan = RoundPlan if isinstance(settings.get("shuffle"), BlockShuffle) else MixturePlan
        return plan(
            self.sizes, self._stages, is_labelled=is_labelled, length=self._length, **settings
        )

    def __repr__(self) -> str:
        return f"Mixture({list(self._sources)!r:.200}, weights={self._stages.value!r:.300})"


@dataclasses.dataclass(frozen=True)
class Member:
    """One of a Loader's sources.

    Attributes:
        name: None for a source that the Loader was given alone.
        source_key: The name of a feature to add to each example, which holds `place`.
        shapes: For a bucket, what overrides `Padding.shapes`.
        lengths: For a bucket of `by_length`, the length to which each measured feature is padded.
    """

    reader: Reader
    name: str | None = None
    source_key: str | None = None
    place: int = 0
    shapes: Any = None
    lengths: Mapping[Path, int] = dataclasses.field(default_factory=dict)

    @property
    def pad_values(self) -> dict[str, Any]:
        """What features hold in padding and filler, by name, unless the user says otherwise."""
        label = {} if self.source_key is None else {self.source_key: -1}
        return {**(self.reader.facts.pad_values or {}), **label}

    def describe(self, index: int) -> str:
        """Names an example in a message."""
        example = self.reader.provenance.describe(index)
        return example if self.name is None else f"source {self.name!r}, {example}"

    def processor(self, options: ProcessOptions) -> Processor[Any]:
        """Returns what decodes, adds the feature, and applies the user's function."""
        if self.source_key is None:
            return processor_for(self.reader, options)
        label = _Label(self.source_key, np.int32(self.place))
        if options.preprocess is None:
            return _LabellingProcessor(processor_for(self.reader, options), label)
        preprocess = _LabellingPreprocess(options.preprocess, label)
        return processor_for(self.reader, dataclasses.replace(options, preprocess=preprocess))


def order_and_members(
    source: Source | SourceGroup, settings: OrderSettings
) -> tuple[Order, list[Member]]:
    """Returns a Loader's order, and a member for each of the order's `names`."""
    if not isinstance(source, SourceGroup):
        reader = reader_of(source)
        return Plan(len(reader), **settings), [Member(reader)]
    order = source.make_order(settings)
    return order, list(map(source.member, order.names))


def sources_by_name(source: Source | SourceGroup) -> Mapping[str, Source]:
    """Returns all of a Loader's sources, under the names that `Order.sizes` has for them."""
    return source.sources if isinstance(source, SourceGroup) else {ONLY: source}


def _check_sources(kind: str, sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise ArgumentTypeError(
            f"A {kind} needs sources by name, as in {{'web': web, 'code': code}}, not "
            f"{sources!r:.80}. The names keep each source's order the same when others change."
        )
    for name, source in sources.items():
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"A source's name must be a string, not {name!r:.80}. Use str(name)."
            )
        if isinstance(source, SourceGroup):
            raise ArgumentTypeError(
                f"{name!r} is a {type(source).__name__}, and mixtures do not nest. Name its "
                "sources here, with their weights multiplied by its own."
            )
        if not isinstance(source, Source):
            raise ArgumentTypeError(
                f"{name!r} must be a source, not {source!r:.80}. Wrap it, as in FileSource(path) "
                "or SequenceSource(examples)."
            )


@dataclasses.dataclass(frozen=True)
class _Label:
    key: str
    value: np.int32

    def add_to(self, example: Tree, value: Any) -> Tree:
        return with_feature(example, "source_key", self.key, value)


class _LabellingPreprocess(Preprocess):
    """Adds the feature on the way into the function, so that decoding stays fused with that."""

    def __init__(self, preprocess: Preprocess, label: _Label) -> None:
        self.function = preprocess.function
        self._preprocess = preprocess
        self._label = label
        self._is_traced = not is_numpy_fn(self.function)

    def __call__(self, example: Tree, make_key: Callable[[], Any], call: Function = invoke) -> Tree:
        value = tf.constant(self._label.value) if self._is_traced else self._label.value
        return self._preprocess(self._label.add_to(example, value), make_key, call)


class _LabellingProcessor(Processor[RawBatch]):
    def __init__(self, processor: Processor[Any], label: _Label) -> None:
        self._processor = processor
        self._label = label

    @property
    def output_spec(self) -> ExampleSpec | None:
        inner = self._processor.output_spec
        if inner is None:
            return None
        specs = [*inner.specs, ArraySpec((), self._label.value.dtype)]
        return ExampleSpec(self._label.add_to(inner.structure, 0), specs)

    def run(self, raw: RawBatch, keys: UInt64s) -> Processed:
        results = self._processor.run(raw, keys)
        if not isinstance(results, Columns):
            return [self._label.add_to(example, self._label.value) for example in results]
        columns = [*results.columns, np.full(len(keys), self._label.value)]
        return Columns(self._label.add_to(results.structure, 0), columns)
