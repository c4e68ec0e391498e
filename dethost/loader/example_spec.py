"""What the sources' first examples settle: the layout of all rows, and the filler."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import RowError, as_array, cast_lossless
from dethost.batching.layout import Layout, Leaf, layout_like, layout_of, merged, widened
from dethost.batching.packable import MARKERS
from dethost.batching.padding import Padding, rules_for
from dethost.batching.processors import Processor, examples_of
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.planning.order import ONLY, Order
from dethost.sources.reader import Reader, processed
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

_MOST_SEAMS = 32


class Specimens:
    """Gives the same results on every host, since no step or row plays a part in them."""

    def __init__(
        self,
        readers: Sequence[Reader],
        processors: Sequence[Processor],
        order: Order,
        padding: Padding,
        excluded: Sequence[Ints | None],
        tolerant: bool,
    ) -> None:
        self._readers, self._processors, self._order = readers, processors, order
        self._padding, self._excluded, self._tolerant = padding, excluded, tolerant
        counts = (0 if own is None else len(own) for own in excluded)
        # The sources that have an example to give.
        self._live = [n for n, count in enumerate(counts) if count < len(readers[n])]
        self.has_any = bool(self._live)

    @functools.cached_property
    def _pad_values(self) -> dict[str, Any]:
        return {k: x for each in self._readers[::-1] for k, x in (each.pad_values or {}).items()}

    @functools.cached_property
    def layout(self) -> Layout:
        layout = self._layout_of(0) if self._order.names == [ONLY] else self._merged()
        for _, _, example in self._seams():
            layout = widened(layout, example)
        return Layout(layout.structure, list(map(self._with_blank, layout.leaves)))

    def _merged(self) -> Layout:
        layouts = {}
        for source in self._live or [0]:
            name = self._order.names[source]
            try:
                layouts[name] = self._layout_of(source)
            except ArgumentError as error:
                raise ArgumentError(f"In the source {name!r}: {error}") from error.__cause__
        return merged(layouts)

    def _is_marker(self, leaf: Leaf) -> bool:
        return leaf.rule.name in self._pad_values and leaf.rule.name.endswith(MARKERS)

    def _with_blank(self, leaf: Leaf) -> Leaf:
        """Packed rows are padded further, and filled, as `pack` has padded them."""
        if leaf.rule.name in self._pad_values and (
            leaf.rule.value is None or self._is_marker(leaf)
        ):
            blank = cast_lossless(as_array(self._pad_values[leaf.rule.name]), leaf.dtype)
            return leaf if blank is None else leaf._replace(fill=blank)
        return leaf

    def warn_of_lost_blanks(self) -> None:
        names = {leaf.rule.name for leaf in self.layout.leaves}
        lost = {k: x for k, x in self._pad_values.items() if x and k not in names}
        lost.pop(self._readers[0].label or "", None)
        if lost and self._padding.values is None and self._padding.filler == "zeros":
            logging.warning(
                "pack pads with %s, but batches have no such feature, so filler rows hold zeros "
                "in its place. Name the value anew in Padding(values=...), or rename in batch_fn.",
                lost,
            )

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
        with self._about_first(source):
            return layout_like(self._leading_examples(source), self._padding)

    def first_row(self) -> list[np.ndarray]:
        source = self._live[0] if self._live else 0
        with self._about_first(source):
            return self.layout.fit([next(self._leading_examples(source))])

    @functools.cached_property
    def filler(self) -> list[np.ndarray]:
        """One row. Where rows are packed, it has no segment."""
        blank = [leaf.filled(1) for leaf in self.layout.leaves]
        if self._padding.filler == "zeros":
            return blank
        columns = zip(self.layout.leaves, blank, self.first_row(), strict=True)
        return [empty if self._is_marker(leaf) else real for leaf, empty, real in columns]

    @contextlib.contextmanager
    def _about_first(self, source: int) -> Iterator[None]:
        if source not in self._live and self._excluded[source] is not None:
            raise ArgumentError(
                "exclude names every example, so none is left to give batches their shapes and "
                "filler. Keep at least one."
            )
        try:
            yield
        except RowError as error:
            reader = self._readers[source]
            first = reader.describe(reader.leading_indices(self._excluded[source])[0])
            raise error.named(
                f"At {first}, which gives batches their shapes and filler"
            ) from error.__cause__

    def _leading_examples(self, source: int) -> Iterator[Tree]:
        """Yields the first examples, less those that would become filler."""
        reader, has_any = self._readers[source], False
        for index in reader.leading_indices(self._excluded[source]):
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

    def _seams(self) -> Iterator[tuple[Reader, int, Tree]]:
        """Yields the first example of each later part of a joined source."""
        part_boundaries = [
            (n, index) for n, reader in enumerate(self._readers) for index in reader.part_boundaries
        ]
        for source, index in part_boundaries[:_MOST_SEAMS]:
            reader, excluded = self._readers[source], self._excluded[source]
            if excluded is not None and index in excluded:
                continue
            try:
                stored, key = reader.read(np.array([index])), self._order.first_key(index, source)
                (example,) = examples_of(processed(self._processors[source], stored, key))
            except (RowError, DataError, ExampleError):
                continue
            yield reader, index, example

    def check_seams(self) -> None:
        """Raises if the first example of a joined source does not fit those of the first source."""
        for reader, index, example in self._seams():
            try:
                self.layout.arrays([example])
            except (DataError, ExampleError):
                return
            except RowError as error:
                raise ArgumentError(
                    f"The joined sources differ, as at {reader.describe(index)}: "
                    f"{str(error).rstrip('.')}. Make them alike with map or preprocess_fn."
                ) from None
