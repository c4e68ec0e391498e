"""Several named sources in one Loader: the `SourceGroup`, and `Mixture`, which is one.

This is also where the Loader's `source` becomes an order and its members.
"""

import abc
import copy
import types
from collections.abc import Mapping
from typing import Any

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning.mixture import MixturePlan, Stages
from dethost.planning.order import ONLY, Order, OrderSettings
from dethost.planning.plan import Plan
from dethost.sources.members import Member
from dethost.sources.pack import warn_of_other_pad_values
from dethost.sources.source import Source, reader_of

_SOURCE_METHODS = ("select", "find", "filter", "map", "prepare", "pack")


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
        self._source_key = source_key
        self._readers = {name: reader_of(source) for name, source in sources.items()}
        self.sizes = {name: len(reader) for name, reader in self._readers.items()}
        if not any(self.sizes.values()):
            raise ArgumentError(f"All sources are empty: {list(sources)!r:.200}. Add examples.")

    @abc.abstractmethod
    def make_order(self, settings: OrderSettings) -> Order:
        """Returns the order of one Loader, as in `MyOrder(self.sizes, **settings)`."""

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
    """Sources that a `Loader` draws from by weight, without end.

    Each source passes through its own epochs, in an order that depends only on the seed and its
    name. Within a stage, every source's count stays within 2 of its exact share.

    >>> import dethost, numpy as np
    >>> sources = {"low": dethost.ArraySource(np.arange(9)), "high": dethost.SequenceSource([99])}
    >>> mixture = Mixture(sources, {0: {"low": 3, "high": 1}, 100: {"high": 1}})
    >>> loader = dethost.Loader(mixture, global_batch_size=4, shuffle=False)
    >>> loader.batch(0), loader.batch(100)
    (array([ 0, 99,  1,  2]), array([99, 99, 99, 99]))

    Args:
        sources: Sources by name. They need the same features and shapes only after
            `preprocess_fn`.
        weights: Numbers by name, of which only the ratios count, or a schedule of such dicts by
            step. A name that is left out draws nothing. By default, the sources' sizes.
        source_key: Adds a feature of this name, with each row's place in `sources` as int32,
            and -1 in filler. `preprocess_fn` sees it.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        *,
        source_key: str | None = None,
    ) -> None:
        super().__init__(sources, source_key=source_key)
        self._stages = Stages(self.sizes if weights is None else weights, self.sizes)
        drawn = self._stages.names()
        for name in drawn:
            if not self.sizes[name]:
                raise ArgumentError(
                    f"The source {name!r} has weight, but is empty. Give it examples, or weight 0."
                )
        warn_of_other_pad_values(self._readers[name] for name in drawn)

    @property
    def weights(self) -> dict[str, int] | dict[int, dict[str, int]]:
        """The weights or their schedule, as the smallest integers with those ratios."""
        return copy.deepcopy(self._stages.value)

    def make_order(self, settings: OrderSettings) -> Order:
        is_labelled = self.source_key is not None
        return MixturePlan(self.sizes, self._stages, is_labelled=is_labelled, **settings)

    def __repr__(self) -> str:
        return f"Mixture({list(self._sources)!r:.200}, weights={self._stages.value!r:.300})"


def order_and_members(
    source: Source | SourceGroup, settings: OrderSettings
) -> tuple[Order, list[Member]]:
    """Returns a Loader's order, and a member for each of the order's `names`."""
    if not isinstance(source, SourceGroup):
        reader = reader_of(source)
        return Plan(len(reader), **settings), [Member(reader)]
    order = source.make_order(settings)
    places = {name: place for place, name in enumerate(source.sources)}
    return order, [
        Member(source._readers[name], name, source.source_key, places[name]) for name in order.names
    ]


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
            raise ArgumentTypeError(f"A source's name must be a string, not {name!r:.80}.")
        if isinstance(source, Mixture):
            raise ArgumentTypeError(
                f"{name!r} is a Mixture, and mixtures do not nest. Name its sources here, with "
                "their weights multiplied by its own."
            )
        if not isinstance(source, Source):
            raise ArgumentTypeError(
                f"{name!r} must be a source, not {source!r:.80}. Wrap it, as in FileSource(path) "
                "or SequenceSource(examples)."
            )
