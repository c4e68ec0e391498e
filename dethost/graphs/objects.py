"""Running a TensorFlow function on Python examples."""

import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from dethost.batching.columns import (
    RowError,
    Stacked,
)
from dethost.batching.forms import ArrayForm, ArraySpec
from dethost.batching.layout import Layout, layout_like
from dethost.batching.padding import Padding
from dethost.batching.processors import Processor, examples_of
from dethost.batching.stored import Arrays
from dethost.graphs.traced import GraphProcessor
from dethost.graphs.tracing import Settings
from dethost.util.trees import Tree
from dethost.util.vectors import Words, objects


class ObjectProcessor:
    """Runs a TensorFlow function on Python examples, whose shapes are not known beforehand.

    An example shaped like the first goes through a graph with those static shapes, and any other
    through one with open shapes. Its result so never depends on what else the batch holds.
    """

    known = None

    def __init__(
        self, decoder: Processor, leading: Callable[[], Iterator[Tree]], settings: Settings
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
                form = ArrayForm(self._layout.structure, specs)
                self._graphs[is_like_first] = GraphProcessor(form, self._settings)
                _ = self._graphs[is_like_first].known
            return self._graphs[is_like_first]

    def run(self, arrays: Arrays, keys: Words) -> list[Tree]:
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
            assert isinstance(stacked, Stacked)
            results.update(zip(chosen.tolist(), stacked.examples(), strict=True))
        return [results[row] for row in range(len(rows))]
