"""Running a TensorFlow graph on records or arrays."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dethost.batching.columns import (
    STRINGS,
    Column,
    Columns,
    Ragged,
    RowError,
    as_ragged,
    holds_only,
    in_dtype,
    rows_of,
)
from dethost.batching.layout import NOTHING_RETURNED, Layout, layout_like
from dethost.batching.padding import Padding
from dethost.batching.processors import Processor, examples_of
from dethost.batching.raw import Arrays
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import ArgumentError
from dethost.graphs import portions
from dethost.graphs.decoders import (
    Decoder,
    FeatureDecoder,
    FeatureSpec,
    Maybe,
    RecordDecoder,
    TfdsSpec,
    TreeDecoder,
    WithAbsent,
    is_fixed,
    map_maybes,
    static_shape,
)
from dethost.graphs.diagnosis import Diagnosis
from dethost.graphs.example_graph import ExampleGraph
from dethost.graphs.runtime import on_cpu
from dethost.graphs.tracing import (
    ProcessOptions,
    check_traced,
    failures,
    gist,
    tensor_spec,
    to_numpy,
)
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s, objects


def _key_words(keys: UInt64s) -> np.ndarray:
    """Returns each key as `int32[2]`, with its low word first."""
    return keys.astype("<u8").view("<i4").reshape(-1, 2)


class GraphProcessor:
    """Parses, decodes and preprocesses a whole batch in one call."""

    def __init__(
        self, form: TfdsSpec | FeatureSpec | ExampleSpec, settings: ProcessOptions
    ) -> None:
        self._is_records = not isinstance(form, ExampleSpec)
        self._form, self._settings = form, settings
        self._graph: ExampleGraph = settings.trace(self._trace_example)
        settings.refuse_stateful(self._graph.function)
        if settings.preprocess is not None:
            check_traced(self._graph.function.graph, settings.preprocess.function, settings.role)
        if self._graph.is_dense:
            self._batch = settings.trace(self._trace_batch)

    def _trace_example(self) -> ExampleGraph:
        form = self._form
        decoder: Decoder
        if isinstance(form, TfdsSpec):
            decoder = RecordDecoder(form.info, form.decoders, form.as_supervised)
        elif isinstance(form, FeatureSpec):
            decoder = FeatureDecoder(form)
        else:
            if any(issubclass(spec.holds, Mapping) for spec in form.specs):
                raise ArgumentError(
                    "An array holds dicts, which TensorFlow cannot take. If they are whole "
                    "examples, as in a Hugging Face dataset, use SequenceSource."
                )
            decoder = TreeDecoder(trees.unflatten(form.structure, map(tensor_spec, form.specs)))
        return ExampleGraph(decoder, self._settings.preprocess, self._settings.padding)

    def _trace_batch(self) -> Any:
        graph, is_records = self._graph, self._is_records
        specs = [tf.TensorSpec([], tf.string)] if is_records else graph.decoder.specs
        stacked = list(map(_column_spec, specs))

        def process(*tensors: Any) -> list[Column]:
            *inputs, keys = tensors
            columns = tf.nest.pack_sequence_as(stacked, inputs)
            return graph.many(graph.decoder.columns(columns[0]) if is_records else columns, keys)

        signature = [*tf.nest.flatten(stacked), tf.TensorSpec([None, 2], tf.int32)]
        return tf.function(process, autograph=False).get_concrete_function(*signature)

    @property
    def known(self) -> tuple[Tree, list[ArraySpec]]:
        graph = self._graph
        if not graph.specs and self._settings.role == "preprocess_fn":
            raise ArgumentError(f"The result is {graph.structure!r}. {NOTHING_RETURNED}")
        for spec, rule in zip(graph.specs, graph.rules, strict=True):
            if not isinstance(spec, tf.TensorSpec):
                raise ArgumentError(
                    f"The feature {rule.name!r} is a {spec.value_type.__name__}, but all hosts "
                    "need arrays of one shape. Give a ragged feature a fixed shape in "
                    "Padding.shapes, and make any other a dense tensor in preprocess_fn."
                )
        specs = [ArraySpec(static_shape(s), np.dtype(s.dtype.as_numpy_dtype)) for s in graph.specs]
        return graph.structure, specs

    def run(self, arrays: Arrays, keys: UInt64s) -> Columns | list[Tree]:
        try:
            return self._call(arrays, keys)
        except failures() as error:
            for row in range(len(keys)):
                self._blame(row, [array[row : row + 1] for array in arrays], keys[row : row + 1])
            raise RowError(-1, f"{self._settings.role} failed: {gist(error)}") from error

    def _call(self, arrays: Arrays, keys: UInt64s) -> Columns | list[Tree]:
        words = _key_words(keys)
        if not self._graph.is_dense:
            with on_cpu():
                return [self._one(*pair) for pair in zip(arrays[0], words, strict=True)]

        def process(rows: slice) -> list[Column]:
            try:
                return self._many([array[rows] for array in arrays], words[rows])
            except RowError as error:
                raise error.among(range(len(keys))[rows]) from error.__cause__

        stored = portions.parsed_bytes(arrays[0]) if self._is_records else 0
        columns = portions.in_portions(process, len(keys), max(stored, self._fixed_bytes))
        return Columns(self._graph.structure, columns, self._has_one_size)

    @functools.cached_property
    def _has_one_size(self) -> bool:
        return all(is_fixed(spec) and spec.dtype != tf.string for spec in self._graph.specs)

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        """The bytes of a row going in or coming out, as far as its shapes are fixed."""
        return max(
            sum(spec.shape.num_elements() * spec.dtype.size for spec in filter(is_fixed, specs))
            for specs in (self._graph.decoder.specs, self._graph.specs)
        )

    def _many(self, arrays: Arrays, words: np.ndarray) -> list[Column]:
        inputs = arrays if self._is_records else self._array_inputs(arrays)
        dtypes = (spec.dtype for spec in self._batch.structured_input_signature[0])
        with on_cpu():
            return list(self._batch(*map(tf.constant, [*inputs, words], dtypes)))

    def _array_inputs(self, arrays: Arrays) -> list[np.ndarray]:
        assert isinstance(self._form, ExampleSpec)
        inputs: list[np.ndarray] = []
        columns = self._form.run(arrays).columns
        for column, spec, name in zip(columns, self._form.specs, self._form.names, strict=True):
            if spec.dtype == object:
                _refuse_other_objects(column, name)
            elif isinstance(column, np.ndarray):
                column = in_dtype(column, spec.dtype, name)
            if isinstance(column, np.ndarray) and None in (spec.shape or ()):
                column = as_ragged(column)
            inputs += column if isinstance(column, Ragged) else [column]
        return inputs

    def _one(self, record: bytes, key: np.ndarray) -> Tree:
        leaves = self._graph.one(tf.constant(record), tf.constant(key))
        return trees.unflatten(self._graph.structure, map(to_numpy, leaves))

    def _blame(self, row: int, arrays: Arrays, key: UInt64s) -> None:
        """Raises a `RowError` if this example fails on its own."""
        try:
            self._call(arrays, key)
        except failures() as error:
            if isinstance(self._form, TfdsSpec):
                self._diagnosis.blame(row, arrays[0][0], error, gist(error))
            elif isinstance(self._form, FeatureSpec):
                self._form.blame(row, arrays[0][0])
            raise RowError(row, f"{self._settings.role} failed: {gist(error)}") from error

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        assert isinstance(self._form, TfdsSpec)
        return Diagnosis(self._form)


def _refuse_other_objects(column: Column, name: str) -> None:
    if holds_only(column.values if isinstance(column, Ragged) else column, STRINGS):
        return
    for row, value in enumerate(rows_of(column)):
        for item in value.flat if isinstance(value, np.ndarray) else [value]:
            if not isinstance(item, STRINGS):
                raise RowError(
                    row,
                    f"the feature {name!r} holds the {type(item).__name__} {item!r:.80}, where "
                    "TensorFlow needs only strings or only numbers. Convert it in a numpy_fn.",
                )


def _column_spec(spec: Any) -> Column:
    if spec.shape.is_fully_defined():
        return tf.TensorSpec([None, *spec.shape], spec.dtype)
    return Ragged(
        tf.TensorSpec([None], spec.dtype), tf.TensorSpec([None, spec.shape.rank], tf.int64)
    )


class ObjectProcessor:
    """Runs a TensorFlow function on Python examples, whose shapes are not known beforehand.

    An example shaped like the first goes through a graph with those static shapes, and any other
    through one with open shapes. Its result so never depends on what else the batch holds.
    """

    known = None

    def __init__(
        self, decoder: Processor, leading: Callable[[], Iterator[Tree]], settings: ProcessOptions
    ) -> None:
        """`leading` yields the source's first examples, which tell the types."""
        self._decoder, self._leading, self._settings = decoder, leading, settings
        self._lock = threading.Lock()
        self._graphs: dict[bool, GraphProcessor] = {}

    @functools.cached_property
    def _layout(self) -> Layout:
        try:
            return layout_like(self._leading(), Padding())
        except RowError as error:
            raise error.named("Index 0, which gives all examples their types") from error.__cause__

    def _graph(self, is_like_first: bool) -> GraphProcessor:
        with self._lock:
            if is_like_first not in self._graphs:
                specs = [
                    ArraySpec(
                        leaf.shape if is_like_first else (None,) * len(leaf.shape), leaf.dtype
                    )
                    for leaf in self._layout.leaves
                ]
                form = ExampleSpec(self._layout.structure, specs)
                self._graphs[is_like_first] = GraphProcessor(form, self._settings)
                _ = self._graphs[is_like_first].known
            return self._graphs[is_like_first]

    def run(self, arrays: Arrays, keys: UInt64s) -> list[Tree]:
        rows = self._layout.arrays(examples_of(self._decoder.run(arrays, keys)))
        shapes = [leaf.shape for leaf in self._layout.leaves]
        alike = np.array([[array.shape for array in row] == shapes for row in rows])
        results: dict[int, Tree] = {}
        for is_like_first in np.unique(alike).tolist():
            chosen = np.flatnonzero(alike == is_like_first)
            columns = [
                np.stack(column) if is_like_first or not shape else objects(column)
                for *column, shape in zip(*(rows[row] for row in chosen), shapes, strict=True)
            ]
            try:
                stacked = self._graph(is_like_first).run(columns, keys[chosen])
            except RowError as error:
                raise error.among(chosen) from error.__cause__
            assert isinstance(stacked, Columns)
            results.update(zip(chosen.tolist(), stacked.examples(), strict=True))
        return [results[row] for row in range(len(rows))]


class AbsentAsNone:
    """Decodes records. It looks for absent features, which costs time, once one has failed."""

    known = None

    def __init__(self, form: TfdsSpec) -> None:
        self._form, self._settings = form, ProcessOptions("decoding")
        self._strict = GraphProcessor(form, self._settings)
        self._diagnosis = Diagnosis(form)
        self._has_failed = False

    @functools.cached_property
    def _lenient(self) -> GraphProcessor:
        form = dataclasses.replace(self._form, decoders=WithAbsent(self._form.decoders))
        return GraphProcessor(form, self._settings)

    def run(self, arrays: Arrays, keys: UInt64s) -> Columns | list[Tree]:
        if not self._has_failed:
            try:
                return self._strict.run(arrays, keys)
            except RowError:
                if not self._diagnosis.optional:
                    raise
                self._has_failed = True
        decoded = self._lenient.run(arrays, keys)
        examples = decoded.examples() if isinstance(decoded, Columns) else decoded
        return [
            map_maybes(functools.partial(self._value, row, record), example)
            for row, (record, example) in enumerate(zip(arrays[0], examples, strict=True))
        ]

    def _value(self, row: int, record: bytes, feature: Maybe) -> Any:
        if feature.is_present:
            return feature.value
        if problem := self._diagnosis.foreign(record):
            raise RowError(row, problem, is_damage=True)
        return None
