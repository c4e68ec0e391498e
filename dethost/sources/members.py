"""A source as one Loader has it: with its name, and with the feature that `source_key` adds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.padding import with_feature
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import RawBatch
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.batching.user_functions import Function, Preprocess, invoke, is_numpy_fn
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.reader import Reader, processor_for
from dethost.util.lazy import tf
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s


@dataclasses.dataclass(frozen=True)
class Member:
    """One of a Loader's sources.

    Attributes:
        name: None for a source that the Loader was given alone.
        source_key: The name of a feature to add to each example, which holds `place`.
    """

    reader: Reader
    name: str | None = None
    source_key: str | None = None
    place: int = 0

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
