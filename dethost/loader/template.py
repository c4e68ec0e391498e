"""What the sources' first examples settle: the layout of all rows, and the filler."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import as_array, cast_lossless
from dethost.batching.failures import RowError
from dethost.batching.layout import Layout, Leaf, layout_like, layout_of, merge_layouts
from dethost.batching.padding import Padding, rules_for
from dethost.batching.processors import Processor
from dethost.batching.rows import MARKERS
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.formats.base import MAX_BOUNDARIES
from dethost.planning.order import Order
from dethost.sources.mixture import Member
from dethost.sources.reader import is_damage, leading_indices, process_one
from dethost.util.trees import Tree
from dethost.util.vectors import Ints


class RowTemplate:
    """Gives the same results on every host, since no step or row plays a part in them.

    Attributes:
        has_examples: Whether any example is left that is not excluded.
    """

    def __init__(
        self,
        members: Sequence[Member],
        processors: Sequence[Processor[Any]],
        order: Order,
        padding: Padding,
        excluded: Sequence[Ints | None],
        masks_damage: bool,
    ) -> None:
        self._members = members
        self._processors = processors
        self._order = order
        self._padding = padding
        self._excluded = excluded
        self._masks_damage = masks_damage
        # The numbers of the sources that have an example to give.
        self._live = [
            source
            for source, indices in enumerate(excluded)
            if len(members[source].reader) > (0 if indices is None else len(indices))
        ]
        self.has_examples = bool(self._live)
        # Where sources differ, the first one's value counts.
        self._pad_values = {k: x for each in members[::-1] for k, x in each.pad_values.items()}

    @functools.cached_property
    def layout(self) -> Layout:
        """The layout that fits the first example of each source, and of each joined part."""
        layouts = {}
        for source in self._live or [0]:
            name = self._members[source].name
            try:
                layouts[name or ""] = self._layout_of(source)
            except ArgumentError as error:
                if name is None:
                    raise
                raise ArgumentError(f"In the source {name!r}: {error}") from error.__cause__
        layout = merge_layouts(layouts)
        for _, example in self._boundary_examples():
            layout = layout.widened(example)
        return Layout(layout.structure, list(map(self._with_pad_value, layout.leaves)))

    @functools.cached_property
    def filler(self) -> list[np.ndarray]:
        """One row, with an array for each leaf. Where rows are packed, it has no segment."""
        blank = [leaf.filled(1) for leaf in self.layout.leaves]
        if self._padding.filler == "zeros":
            return blank
        columns = zip(self.layout.leaves, blank, self.first_row(), strict=True)
        return [empty if self._is_marker(leaf) else real for leaf, empty, real in columns]

    def first_row(self) -> list[np.ndarray]:
        """Returns the first example that is neither excluded nor masked, as a row."""
        source = self._live[0] if self._live else 0
        with self._naming_first(source):
            return self.layout.fit([next(self._leading_examples(source))])

    def check_boundaries(self) -> None:
        """Raises if the first example of a joined part does not fit those of the first part."""
        for name, example in self._boundary_examples():
            try:
                self.layout.arrays([example])
            except (DataError, ExampleError):
                return
            except RowError as error:
                raise ArgumentError(
                    f"The joined sources differ, as at {name}: {str(error).rstrip('.')}. Make them "
                    "alike with map or preprocess_fn."
                ) from None

    def warn_of_lost_pad_values(self) -> None:
        """Warns if a function has renamed a feature that `pack` pads with something else than 0."""
        if not self._pad_values:
            return
        kept = {*self.layout.names, self._members[0].source_key}
        lost = {name: x for name, x in self._pad_values.items() if x and name not in kept}
        if lost and self._padding.values is None and self._padding.filler == "zeros":
            logging.warning(
                "pack pads with %s, but batches have no such feature, so filler rows hold zeros "
                "in its place. Name the value anew in Padding(values=...), or rename in batch_fn.",
                lost,
            )

    def _layout_of(self, source: int) -> Layout:
        spec = self._processors[source].output_spec
        if spec is not None:
            for rule, leaf in zip(
                rules_for(self._padding, spec.structure), spec.specs, strict=True
            ):
                rule.refuse_too_long(leaf.shape)
            layout = layout_of(spec, self._padding)
            if layout is not None:
                return layout
        if not len(self._members[source].reader):
            raise ArgumentError("The source is empty, so the shapes of its examples are unknown.")
        with self._naming_first(source):
            return layout_like(self._leading_examples(source), self._padding)

    def _is_marker(self, leaf: Leaf) -> bool:
        return leaf.rule.name in self._pad_values and leaf.rule.name.endswith(MARKERS)

    def _with_pad_value(self, leaf: Leaf) -> Leaf:
        """Packed rows are padded further, and filled, as `pack` has padded them."""
        is_overridden = leaf.rule.value is not None and not self._is_marker(leaf)
        if leaf.rule.name not in self._pad_values or is_overridden:
            return leaf
        fill = cast_lossless(as_array(self._pad_values[leaf.rule.name]), leaf.dtype)
        return leaf if fill is None else leaf._replace(fill=fill)

    @contextlib.contextmanager
    def _naming_first(self, source: int) -> Iterator[None]:
        """Turns a failure of a source's first example into the user's error."""
        if source not in self._live and self._excluded[source] is not None:
            raise ArgumentError(
                "exclude names every example, so none is left to give batches their shapes and "
                "filler. Keep at least one."
            )
        try:
            yield
        except RowError as error:
            member = self._members[source]
            first = member.describe(leading_indices(member.reader, self._excluded[source])[0])
            place = f"At {first}, which gives batches their shapes and filler"
            raise error.named(place) from error.__cause__

    def _example(self, source: int, index: int) -> Tree:
        key = self._order.first_key(index, source)
        return process_one(self._members[source].reader, self._processors[source], index, key)

    def _leading_examples(self, source: int) -> Iterator[Tree]:
        """Yields the first examples, less those that would become filler."""
        reader = self._members[source].reader
        has_any = False
        for index in leading_indices(reader, self._excluded[source]):
            try:
                example = self._example(source, index)
            except RowError as error:
                if self._masks_damage and is_damage(
                    reader, error.at(0), reader.read(np.array([index]))
                ):
                    continue
                raise
            yield example
            has_any = True
        if not has_any:
            raise DataError("The first records are all damaged. Restore their files.")

    def _boundary_examples(self) -> Iterator[tuple[str, Tree]]:
        """Yields the first example of each later part of a joined source, after its name."""
        boundaries = (
            (source, index)
            for source, member in enumerate(self._members)
            for index in member.reader.facts.part_boundaries
        )
        for source, index in itertools.islice(boundaries, MAX_BOUNDARIES):
            excluded = self._excluded[source]
            if excluded is not None and index in excluded:
                continue
            try:
                example = self._example(source, index)
            except (RowError, DataError, ExampleError):
                continue  # It fails at its step.
            yield self._members[source].describe(index), example
