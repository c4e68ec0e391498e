"""A source in a Loader, with its name and the feature that says so."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.padding import with_feature
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import Arrays
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Function, Preprocess, invoke, is_numpy_fn
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.reader import Reader, Wrapper
from dethost.util.lazy import tf
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s


class Member(Wrapper):
    def __init__(self, reader: Reader, name: str, key: str | None, place: int) -> None:
        super().__init__(reader)
        self._name, self.label, self._place = name, key, np.int32(place)
        if key is not None:
            self.pad_values = {**(self.pad_values or {}), key: -1}

    def processor(self, settings: ProcessOptions) -> Processor:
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

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        results = self._processor.run(arrays, keys)
        if not isinstance(results, Columns):
            return [self._added(example, self._place) for example in results]
        columns = [*results.columns, np.full(len(keys), self._place)]
        return Columns(self._added(results.structure, 0), columns)
