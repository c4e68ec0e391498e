"""Processors that run a TensorFlow graph."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from absl import logging

from dethost import trees
from dethost.arrays import Words, objects
from dethost.errors import ArgumentError, Error
from dethost.lazy import tf
from dethost.transform import pieces, purity
from dethost.transform.calling import Preprocess
from dethost.transform.columns import (
    STRINGS,
    Column,
    RowError,
    Stacked,
    Uneven,
    as_uneven,
    holds_only,
    in_dtype,
    rows_of,
)
from dethost.transform.decoders import RecordDecoder, TreeDecoder, is_fixed, static_shape
from dethost.transform.diagnosis import Diagnosis
from dethost.transform.forms import ArrayForm, ArraySpec, Firsts, Form, Raw, RecordForm
from dethost.transform.graph import ExampleGraph
from dethost.transform.layout import NOTHING_RETURNED, Layout, layout_like
from dethost.transform.padding import Padding
from dethost.transform.runtime import on_cpu
from dethost.trees import Tree


@dataclasses.dataclass(frozen=True)
class Settings:
    role: str
    preprocess: Preprocess | None = None
    padding: Padding = dataclasses.field(default_factory=Padding)
    allow_stateful: bool = False
    doubts: set[str] = dataclasses.field(default_factory=set)

    def trace(self, make: Callable[[], Any]) -> Any:
        """Returns what `make` traces, and names the way out if a user's function cannot be."""
        try:
            with on_cpu():
                return make()
        except Error:
            raise
        except Exception as error:
            cure = "If it is plain Python, wrap it in dethost.numpy_fn."
            # AutoGraph's words for a function that returns a value in only one branch.
            if self.role == "preprocess_fn" and re.search("return statement|'retval_", str(error)):
                cure = NOTHING_RETURNED
            raise ArgumentError(
                f"TensorFlow cannot trace {self.role}: {_gist(error)}\n{cure}"
            ) from error

    def refuse_stateful(self, function: Any) -> None:
        if self.allow_stateful:
            return
        problem, doubt = purity.judge(function.graph, self.role)
        if problem:
            raise ArgumentError(
                f"{problem} To accept batches that cannot be repeated, set "
                "LoaderOptions(allow_stateful=True)."
            )
        if doubt and doubt not in self.doubts:
            self.doubts.add(doubt)
            logging.warning("%s LoaderOptions(allow_stateful=True) turns this off.", doubt)


def _failures() -> tuple[type[Exception], ...]:
    # TensorFlow fails to decode its own message when that quotes a binary record.
    return tf.errors.OpError, UnicodeDecodeError


def _gist(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return ascii(error.object[:200].decode(errors="replace"))
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, tf.errors.OpError):
        # The cause stands last, after the stack of the graph's construction.
        lines = [line for line in lines if not line.startswith(("[[", "[Op:"))]
    return lines[-1] if lines else type(error).__name__


def tensor_spec(spec: ArraySpec) -> Any:
    return tf.TensorSpec(spec.shape, tf.string if spec.dtype == object else spec.dtype)


def to_numpy(value: Any) -> Any:
    if isinstance(value, Uneven):
        return Uneven(*map(to_numpy, value))
    if isinstance(value, tf.data.Dataset):
        return list(value.as_numpy_iterator())
    if isinstance(value, tf.RaggedTensor):
        return list(map(to_numpy, value))
    return np.asarray(value.numpy(), value.dtype.as_numpy_dtype)


def _key_words(keys: Words) -> np.ndarray:
    """Returns each key as `int32[2]`, with its low word first."""
    return keys.astype("<u8").view("<i4").reshape(-1, 2)


class GraphProcessor:
    """Parses, decodes and preprocesses a whole batch in one call."""

    def __init__(self, form: Form, settings: Settings) -> None:
        self._form, self._settings = form, settings
        self._graph: ExampleGraph = settings.trace(self._trace_example)
        settings.refuse_stateful(self._graph.function)
        if self._graph.is_dense:
            self._batch = settings.trace(self._trace_batch)

    def _trace_example(self) -> ExampleGraph:
        form = self._form
        decoder: RecordDecoder | TreeDecoder
        if isinstance(form, RecordForm):
            decoder = RecordDecoder(form.info, form.decoders, form.as_supervised)
        else:
            assert isinstance(form, ArrayForm)
            if any(issubclass(spec.holds, Mapping) for spec in form.specs):
                raise ArgumentError(
                    "An array holds dicts, which TensorFlow cannot take. If they are whole "
                    "examples, as in a Hugging Face dataset, use SequenceSource."
                )
            decoder = TreeDecoder(trees.unflatten(form.structure, map(tensor_spec, form.specs)))
        return ExampleGraph(decoder, self._settings.preprocess, self._settings.padding)

    def _trace_batch(self) -> Any:
        graph, is_records = self._graph, isinstance(self._form, RecordForm)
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

    def run(self, raw: Raw, keys: Words) -> Stacked | list[Tree]:
        try:
            return self._call(raw, keys)
        except _failures() as error:
            for row in range(len(keys)):
                self._blame(row, [array[row : row + 1] for array in raw], keys[row : row + 1])
            raise RowError(-1, f"{self._settings.role} failed: {_gist(error)}") from error

    def _call(self, raw: Raw, keys: Words) -> Stacked | list[Tree]:
        words = _key_words(keys)
        if not self._graph.is_dense:
            with on_cpu():
                return [self._one(*pair) for pair in zip(raw[0], words, strict=True)]

        def process(rows: slice) -> list[Column]:
            try:
                return self._many([array[rows] for array in raw], words[rows])
            except RowError as error:
                error.row += rows.start
                raise

        stored = pieces.parsed_bytes(raw[0]) if isinstance(self._form, RecordForm) else 0
        columns = pieces.in_pieces(process, len(keys), max(stored, self._fixed_bytes))
        return Stacked(self._graph.structure, columns)

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        """The bytes of a row going in or coming out, as far as its shapes are fixed."""
        return max(
            sum(spec.shape.num_elements() * spec.dtype.size for spec in filter(is_fixed, specs))
            for specs in (self._graph.decoder.specs, self._graph.specs)
        )

    def _many(self, raw: Raw, words: np.ndarray) -> list[Column]:
        inputs = raw if isinstance(self._form, RecordForm) else self._array_inputs(raw)
        dtypes = (spec.dtype for spec in self._batch.structured_input_signature[0])
        with on_cpu():
            columns = self._batch(*map(tf.constant, [*inputs, words], dtypes))
        return list(map(to_numpy, columns))

    def _array_inputs(self, raw: Raw) -> list[np.ndarray]:
        assert isinstance(self._form, ArrayForm)
        inputs: list[np.ndarray] = []
        columns = self._form.stacked(raw).columns
        for column, spec, name in zip(columns, self._form.specs, self._form.names, strict=True):
            if spec.dtype == object:
                _refuse_other_objects(column, name)
            elif isinstance(column, np.ndarray):
                column = in_dtype(column, spec.dtype, name)
            if isinstance(column, np.ndarray) and None in (spec.shape or ()):
                column = as_uneven(column)
            inputs += column if isinstance(column, Uneven) else [column]
        return inputs

    def _one(self, record: bytes, key: np.ndarray) -> Tree:
        leaves = self._graph.one(tf.constant(record), tf.constant(key))
        return trees.unflatten(self._graph.structure, map(to_numpy, leaves))

    def _blame(self, row: int, raw: Raw, key: Words) -> None:
        """Raises a `RowError` if this example fails on its own."""
        try:
            self._call(raw, key)
        except _failures() as error:
            if isinstance(self._form, RecordForm):
                self._diagnosis.blame(row, raw[0][0], error, _gist(error))
            raise RowError(row, f"{self._settings.role} failed: {_gist(error)}") from error

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        assert isinstance(self._form, RecordForm)
        return Diagnosis(self._form)


def _refuse_other_objects(column: Column, name: str) -> None:
    if holds_only(column.values if isinstance(column, Uneven) else column, STRINGS):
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
    return Uneven(
        tf.TensorSpec([None], spec.dtype), tf.TensorSpec([None, spec.shape.rank], tf.int64)
    )


class ObjectProcessor:
    """Runs a TensorFlow function on Python examples, whose shapes are not known beforehand.

    An example shaped like the first goes through a graph with those static shapes, and any other
    through one with open shapes. Its result so never depends on what else the batch holds.
    """

    known = None

    def __init__(
        self, examples: Callable[[Raw], list[Tree]], firsts: Firsts, settings: Settings
    ) -> None:
        self._examples, self._firsts, self._settings = examples, firsts, settings
        self._lock = threading.Lock()
        self._graphs: dict[bool, GraphProcessor] = {}

    @functools.cached_property
    def _layout(self) -> Layout:
        try:
            return layout_like((self._examples(raw)[0] for raw in self._firsts()), Padding())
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
                form = ArrayForm(self._layout.structure, specs)
                self._graphs[is_like_first] = GraphProcessor(form, self._settings)
                _ = self._graphs[is_like_first].known
            return self._graphs[is_like_first]

    def run(self, raw: Raw, keys: Words) -> list[Tree]:
        rows = self._layout.arrays(self._examples(raw))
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
                error.row = int(chosen[error.row]) if error.row >= 0 else error.row
                raise
            assert isinstance(stacked, Stacked)
            results.update(zip(chosen.tolist(), stacked.examples(), strict=True))
        return [results[row] for row in range(len(rows))]
