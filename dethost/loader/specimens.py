"""What the sources' first examples settle: the layout of all rows, and the filler."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from dethost.batching.columns import RowError, as_array, exactly
from dethost.batching.layout import Layout, Leaf, layout_like, layout_of
from dethost.batching.merging import merged
from dethost.batching.packable import MARKERS
from dethost.batching.padding import Padding, rules_for
from dethost.batching.processors import Processor, examples_of
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.planning.mixing import MixturePlan
from dethost.planning.order import Order
from dethost.sources.reader import PROBED_ROWS, Reader, processed
from dethost.util.trees import Tree

_MOST_SEAMS = 32


class Specimens:
    """Gives the same results on every host, since no step or row plays a part in them."""

    def __init__(
        self,
        readers: Sequence[Reader],
        processors: Sequence[Processor],
        order: Order,
        padding: Padding,
        tolerant: bool,
    ) -> None:
        self._readers, self._processors, self._order = readers, processors, order
        self._padding, self._tolerant = padding, tolerant

    @functools.cached_property
    def layout(self) -> Layout:
        if not isinstance(self._order, MixturePlan):
            return self._layout_of(0)
        layouts = {}
        for source, name in enumerate(self._order.names):
            try:
                layouts[name] = self._layout_of(source)
            except ArgumentError as error:
                raise ArgumentError(f"In the source {name!r}: {error}") from error.__cause__
        return merged(layouts)

    def _layout_of(self, source: int) -> Layout:
        known = self._processors[source].known
        if known is not None:
            structure, specs = known
            for rule, spec in zip(rules_for(self._padding, structure), specs, strict=True):
                rule.refuse_too_long(spec.shape)
            if layout := layout_of(structure, specs, self._padding):
                return layout
        if not len(self._readers[source]):
            raise ArgumentError("The source is empty, so the shapes of its examples are unknown.")
        with self._about_index_zero(source):
            return layout_like(self._leading_examples(source), self._padding)

    def first_row(self) -> list[np.ndarray]:
        with self._about_index_zero(0):
            return self.layout.fit([next(self._leading_examples(0))])

    @functools.cached_property
    def filler(self) -> list[np.ndarray]:
        """One row. Where rows are packed, it is all padding, or at least has no segment."""
        leaves, repeats = self.layout.leaves, self._padding.filler == "repeat"
        row = self.first_row() if repeats else [leaf.filled(1) for leaf in leaves]
        blanks = {k: x for each in self._readers[::-1] for k, x in (each.blanks or {}).items()}
        for place, leaf in enumerate(leaves):
            is_free = not repeats and leaf.rule.value is None
            if leaf.rule.name in blanks and (is_free or _is_marker(leaf)):
                blank = exactly(as_array(blanks[leaf.rule.name]), leaf.dtype)
                row[place] = row[place] if blank is None else leaf._replace(fill=blank).filled(1)
        return row

    @contextlib.contextmanager
    def _about_index_zero(self, source: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            first = self._readers[source].describe(0)
            raise error.named(
                f"At {first}, which gives batches their shapes and filler"
            ) from error.__cause__

    def _leading_examples(self, source: int) -> Iterator[Tree]:
        """Yields the first examples, less those that would become filler."""
        reader, has_any = self._readers[source], False
        for index in range(min(len(reader), PROBED_ROWS)):
            stored, key = reader.read(np.array([index])), self._order.first_key(index, source)
            if self._tolerant and any(failure.is_damage for failure in stored.failures.values()):
                continue
            try:
                examples = processed(self._processors[source], stored, key)
            except RowError:
                if self._tolerant and reader.is_damaged(stored, 0):
                    continue
                raise
            yield from examples_of(examples)
            has_any = True
        if not has_any:
            raise DataError("The first records are all damaged. Restore their files.")

    def check_seams(self) -> None:
        """Raises if the first example of a joined source does not fit those of the first source."""
        seams = [(n, index) for n, reader in enumerate(self._readers) for index in reader.seams]
        for source, index in seams[:_MOST_SEAMS]:
            reader, processor = self._readers[source], self._processors[source]
            try:
                stored, key = reader.read(np.array([index])), self._order.first_key(index, source)
                layout, examples = self.layout, processed(processor, stored, key)
            except (RowError, DataError, ExampleError):
                continue
            try:
                layout.arrays(examples_of(examples))
            except RowError as error:
                raise ArgumentError(
                    f"The joined sources differ, as at {reader.describe(index)}: "
                    f"{str(error).rstrip('.')}. Make them alike with map or preprocess_fn."
                ) from None


def _is_marker(leaf: Leaf) -> bool:
    return leaf.rule.name.endswith(MARKERS)
