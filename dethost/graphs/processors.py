"""The processors that run a TensorFlow graph: on records, on arrays, and on Python examples."""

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
    as_ragged,
    holds_only,
    in_dtype,
    rows_of,
)
from dethost.batching.failures import RowError
from dethost.batching.layout import NOTHING_RETURNED, Layout, layout_like
from dethost.batching.padding import Padding
from dethost.batching.processors import ArrayDecoder, Processed, Processor, examples_of, no_keys
from dethost.batching.raw import RawArrays, RawBatch, RawRecords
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
from dethost.graphs.runtime import on_cpu, trace_function
from dethost.graphs.tracing import (
    ProcessOptions,
    check_traced,
    error_summary,
    graph_error_types,
    tensor_spec,
    to_numpy,
)
from dethost.util import trees
from dethost.util.lazy import tf
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s, objects


class GraphProcessor(Processor[RawRecords | RawArrays]):
    """Parses, decodes and preprocesses many rows in one call.

    `spec` says what the rows are: TFDS's records, records with a user's features, or arrays.
    """

    def __init__(self, spec: TfdsSpec | FeatureSpec | ExampleSpec, options: ProcessOptions) -> None:
        self._spec = spec
        self._options = options
        self._parses = not isinstance(spec, ExampleSpec)
        self._graph: ExampleGraph = options.trace(
            lambda: ExampleGraph(_decoder_for(spec), options.preprocess, options.padding)
        )
        options.refuse_stateful(self._graph.function)
        if options.preprocess is not None:
            check_traced(self._graph.function.graph, options.preprocess.function, options.role)
        if self._graph.is_dense:
            self._batch_function = options.trace(self._trace_batch)

    def _trace_batch(self) -> Any:
        graph = self._graph
        parses = self._parses
        row_specs = [tf.TensorSpec([], tf.string)] if parses else graph.decoder.specs
        column_specs = list(map(_column_spec, row_specs))

        def process(*tensors: Any) -> list[Column]:
            *inputs, keys = tensors
            columns = tf.nest.pack_sequence_as(column_specs, inputs)
            return graph.many(graph.decoder.columns(columns[0]) if parses else columns, keys)

        keys_spec = tf.TensorSpec([None, 2], tf.int32)
        return trace_function(process, *tf.nest.flatten(column_specs), keys_spec)

    @property
    def output_spec(self) -> ExampleSpec:
        """It refuses results that no batch can hold."""
        graph = self._graph
        if not graph.specs and self._options.role == "preprocess_fn":
            raise ArgumentError(f"The result is {graph.structure!r}. {NOTHING_RETURNED}")
        for spec, rule in zip(graph.specs, graph.rules, strict=True):
            if not isinstance(spec, tf.TensorSpec):
                raise ArgumentError(
                    f"The feature {rule.name!r} is a {spec.value_type.__name__}, but all hosts "
                    "need arrays of one shape. Give a ragged feature a fixed shape in "
                    "Padding.shapes, and make any other a dense tensor in preprocess_fn."
                )
        specs = [ArraySpec(static_shape(x), np.dtype(x.dtype.as_numpy_dtype)) for x in graph.specs]
        return ExampleSpec(graph.structure, specs)

    def run(self, raw: RawRecords | RawArrays, keys: UInt64s) -> Processed:
        arrays = [raw.data] if isinstance(raw, RawRecords) else raw.values
        # Each key as an `int32[2]`, with its low word first.
        key_words = keys.astype("<u8").view("<i4").reshape(-1, 2)
        try:
            if self._graph.is_dense:
                return self._run_columns(arrays, key_words)
            return self._run_singly(arrays[0], key_words)
        except graph_error_types() as error:
            # TensorFlow does not say which row has failed. The caller then tries each alone.
            row = 0 if len(keys) == 1 else None
            if row is not None and isinstance(self._spec, FeatureSpec):
                self._spec.blame(row, arrays[0][row])
            if row is not None and isinstance(self._spec, TfdsSpec):
                self._diagnosis.blame(row, arrays[0][row], error)
            problem = f"{self._options.role} failed: {error_summary(error)}"
            # Of an error in `tf.numpy_function` or `tf.py_function`, only the text is left.
            raise RowError(row, problem, "dethost.errors.DataError: " in problem) from error

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        assert isinstance(self._spec, TfdsSpec)
        return Diagnosis(self._spec)

    def _run_singly(self, records: np.ndarray, key_words: np.ndarray) -> list[Tree]:
        examples = []
        with on_cpu():
            for record, key in zip(records, key_words, strict=True):
                leaves = self._graph.one(tf.constant(record), tf.constant(key))
                examples.append(trees.unflatten(self._graph.structure, map(to_numpy, leaves)))
        return examples

    def _run_columns(self, arrays: list[np.ndarray], key_words: np.ndarray) -> Columns:
        count = len(key_words)
        dtypes = [spec.dtype for spec in self._batch_function.structured_input_signature[0]]

        def process(rows: slice) -> list[Column]:
            inputs = [array[rows] for array in arrays]
            if isinstance(self._spec, ExampleSpec):
                try:
                    inputs = _array_inputs(self._spec, inputs)
                except RowError as error:
                    raise error.among(range(count)[rows]) from error.__cause__
            with on_cpu():
                tensors = map(tf.constant, [*inputs, key_words[rows]], dtypes)
                return list(self._batch_function(*tensors))

        record_bytes = portions.parsed_bytes(arrays[0]) if self._parses else 0
        columns = portions.in_portions(process, count, max(record_bytes, self._fixed_bytes))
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


def _decoder_for(spec: TfdsSpec | FeatureSpec | ExampleSpec) -> Decoder:
    if isinstance(spec, TfdsSpec):
        return RecordDecoder(spec.info, spec.decoders, spec.as_supervised)
    if isinstance(spec, FeatureSpec):
        return FeatureDecoder(spec)
    if any(issubclass(leaf.holds, Mapping) for leaf in spec.specs):
        raise ArgumentError(
            "An array holds dicts, which TensorFlow cannot take. If they are whole examples, as in "
            "a Hugging Face dataset, use SequenceSource."
        )
    return TreeDecoder(trees.unflatten(spec.structure, map(tensor_spec, spec.specs)))


def _column_spec(spec: Any) -> Column:
    if spec.shape.is_fully_defined():
        return tf.TensorSpec([None, *spec.shape], spec.dtype)
    shapes = tf.TensorSpec([None, spec.shape.rank], tf.int64)
    return Ragged(tf.TensorSpec([None], spec.dtype), shapes)


def _array_inputs(example: ExampleSpec, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Returns the arrays as `_column_spec` describes them, flattened."""
    columns = ArrayDecoder(example).run(RawArrays(arrays), no_keys(0)).columns
    inputs: list[np.ndarray] = []
    for column, spec, name in zip(columns, example.specs, example.names, strict=True):
        if spec.dtype == object:
            _refuse_other_objects(column, name)
        elif isinstance(column, np.ndarray):
            column = in_dtype(column, spec.dtype, name)
        if isinstance(column, np.ndarray) and None in (spec.shape or ()):
            column = as_ragged(column)
        inputs += column if isinstance(column, Ragged) else [column]
    return inputs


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


class ObjectProcessor(Processor[RawBatch]):
    """Runs a TensorFlow function on Python examples, whose shapes are not known beforehand.

    An example shaped like the first goes through a graph with those static shapes, and any other
    through one with open shapes. So its result never depends on what else the batch holds.
    """

    def __init__(
        self,
        decoder: Processor[Any],
        leading: Callable[[], Iterator[Tree]],
        options: ProcessOptions,
    ) -> None:
        """`leading` yields the source's first examples, which tell the types."""
        self._decoder = decoder
        self._leading = leading
        self._options = options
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
                graph = GraphProcessor(ExampleSpec(self._layout.structure, specs), self._options)
                _ = graph.output_spec  # For its refusals.
                self._graphs[is_like_first] = graph
            return self._graphs[is_like_first]

    def run(self, raw: RawBatch, keys: UInt64s) -> list[Tree]:
        rows = self._layout.arrays(examples_of(self._decoder.run(raw, keys)))
        shapes = [leaf.shape for leaf in self._layout.leaves]
        are_like_first = np.array([[array.shape for array in row] == shapes for row in rows])
        results: dict[int, Tree] = {}
        for is_like_first in np.unique(are_like_first).tolist():
            chosen = np.flatnonzero(are_like_first == is_like_first)
            columns = zip(*(rows[row] for row in chosen), strict=True)
            arrays = [
                np.stack(column) if is_like_first or not shape else objects(column)
                for column, shape in zip(columns, shapes, strict=True)
            ]
            try:
                processed = self._graph(is_like_first).run(RawArrays(arrays), keys[chosen])
            except RowError as error:
                raise error.among(chosen) from error.__cause__
            results.update(zip(chosen.tolist(), examples_of(processed), strict=True))
        return [results[row] for row in range(len(rows))]


class TfdsDecoder(Processor[RawRecords]):
    """Decodes TFDS's records to NumPy values, with None for the optional features that one lacks.

    Looking for absent features costs time, so it begins only once a record has failed.
    """

    def __init__(self, spec: TfdsSpec) -> None:
        self._spec = spec
        self._options = ProcessOptions("decoding")
        self._strict = GraphProcessor(spec, self._options)
        self._diagnosis = Diagnosis(spec)
        self._has_failed = False

    @functools.cached_property
    def _lenient(self) -> GraphProcessor:
        spec = dataclasses.replace(self._spec, decoders=WithAbsent(self._spec.decoders))
        return GraphProcessor(spec, self._options)

    def run(self, raw: RawRecords, keys: UInt64s) -> Processed:
        if not self._has_failed:
            try:
                return self._strict.run(raw, keys)
            except RowError:
                if not self._diagnosis.optional:
                    raise
                self._has_failed = True
        examples = examples_of(self._lenient.run(raw, keys))
        return [
            map_maybes(functools.partial(self._value_or_none, row, record), example)
            for row, (record, example) in enumerate(zip(raw.data, examples, strict=True))
        ]

    def _value_or_none(self, row: int, record: bytes, feature: Maybe) -> Any:
        if feature.is_present:
            return feature.value
        problem = self._diagnosis.foreign(record)
        if problem:
            raise RowError(row, problem, is_damage=True)
        return None
