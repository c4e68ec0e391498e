"""Several sources, drawn from by weight."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dethost.batching.calling import Function, Preprocess, invoke, is_numpy_fn
from dethost.batching.columns import Stacked
from dethost.batching.forms import ArraySpec
from dethost.batching.padding import with_feature
from dethost.batching.processors import Processed, Processor
from dethost.batching.stored import Arrays
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.graphs.tracing import Settings
from dethost.planning.weights import Stages
from dethost.sources.base import Source, reader_of
from dethost.sources.packed import warn_of_other_blanks
from dethost.sources.reader import Reader, Wrapper
from dethost.util.lazy import tf
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, Words


class Mixture:
    """Sources that a `Loader` draws from by weight, without end.

    Each source passes through its own epochs, in an order that depends only on the seed and its
    name. Within a stage, every source's count stays within 2 of its exact share.

    >>> import dethost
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
        _check_sources(sources)
        if not isinstance(source_key, str | None):
            raise ArgumentTypeError(f"source_key must be a string or None, not {source_key!r:.80}.")
        self._sources, self._source_key = dict(sources), source_key
        self._readers = {name: reader_of(source) for name, source in sources.items()}
        self.sizes = {name: len(reader) for name, reader in self._readers.items()}
        if not any(self.sizes.values()):
            raise ArgumentError(f"All sources are empty: {list(sources)!r:.200}. Add examples.")
        self.stages = Stages(self.sizes if weights is None else weights, self.sizes)
        if empty := [name for name in self.stages.names() if not self.sizes[name]]:
            raise ArgumentError(
                f"The source {empty[0]!r} has weight, but is empty. Give it examples, or weight 0."
            )
        warn_of_other_blanks(self._readers[name] for name in self.stages.names())

    @property
    def sources(self) -> Mapping[str, Source]:
        """The sources by name."""
        return types.MappingProxyType(self._sources)

    @property
    def weights(self) -> dict[str, int] | dict[int, dict[str, int]]:
        """The weights or their schedule, as the smallest integers with those ratios."""
        return Stages(self.stages.changes()).value

    @property
    def source_key(self) -> str | None:
        return self._source_key

    def readers(self) -> list[Reader]:
        """Returns a reader for each source that is ever drawn from, as the plan numbers them."""
        places = {name: place for place, name in enumerate(self._sources)}
        return [
            _Member(self._readers[name], name, self._source_key, places[name])
            for name in self.stages.names()
        ]

    def __getattr__(self, name: str) -> Any:
        hint = ""
        if name in ("select", "find", "filter", "map", "prepare", "pack"):
            hint = f" It is an order and not a source, so call {name} on each of its sources."
        raise AttributeError(f"A Mixture has no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        return f"Mixture({list(self._sources)!r:.200}, weights={self.stages.value!r:.300})"


def _check_sources(sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise ArgumentTypeError(
            "A Mixture needs sources by name, as in {'web': web, 'code': code}, not "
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


class _Member(Wrapper):
    def __init__(self, reader: Reader, name: str, key: str | None, place: int) -> None:
        super().__init__(reader)
        self._name, self.label, self._place = name, key, np.int32(place)
        if key is not None:
            self.blanks = {**(self.blanks or {}), key: -1}

    def processor(self, settings: Settings) -> Processor:
        if self.label is None:
            return self._reader.processor(settings)
        if settings.preprocess is None:
            return _Labelled(self._reader.processor(settings), self.label, self._place)
        preprocess = _LabelledFirst(settings.preprocess, self.label, self._place)
        return self._reader.processor(dataclasses.replace(settings, preprocess=preprocess))

    def underlying(self, indices: Ints) -> tuple[Reader, Ints]:
        return self._reader.underlying(indices)

    def describe(self, index: int) -> str:
        return f"source {self._name!r}, {self._reader.describe(index)}"


class _LabelledFirst(Preprocess):
    """Adds the feature on the way into the function, so that decoding stays fused with that."""

    def __init__(self, preprocess: Preprocess, key: str, place: np.int32) -> None:
        self.function, self._preprocess, self._key, self._place = (
            preprocess.function,
            preprocess,
            key,
            place,
        )
        self._is_traced = not is_numpy_fn(self.function)

    def __call__(self, example: Tree, make_key: Callable[[], Any], call: Function = invoke) -> Tree:
        place = tf.constant(self._place) if self._is_traced else self._place
        return self._preprocess(
            with_feature(example, "source_key", self._key, place), make_key, call
        )


class _Labelled:
    def __init__(self, processor: Processor, key: str, place: np.int32) -> None:
        self._processor, self._key, self._place = processor, key, place

    def _added(self, example: Tree, value: Any) -> Tree:
        return with_feature(example, "source_key", self._key, value)

    @property
    def known(self) -> tuple[Tree, list[ArraySpec]] | None:
        if (known := self._processor.known) is None:
            return None
        return self._added(known[0], 0), [*known[1], ArraySpec((), self._place.dtype)]

    def run(self, arrays: Arrays, keys: Words) -> Processed:
        results = self._processor.run(arrays, keys)
        if not isinstance(results, Stacked):
            return [self._added(example, self._place) for example in results]
        columns = [*results.columns, np.full(len(keys), self._place)]
        return Stacked(self._added(results.structure, 0), columns)
