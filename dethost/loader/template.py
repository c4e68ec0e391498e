"""What the sources' first examples settle: the layout of each bucket's rows, and the filler."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import as_array, cast_lossless
from dethost.batching.failures import RowError
from dethost.batching.host_features import HostFeatureProcessor, boxed
from dethost.batching.layout import Layout, Leaf, layout_like, layout_of, merge_layouts
from dethost.batching.padding import Padding, rules_for, with_shapes
from dethost.batching.processors import Processor, no_keys
from dethost.batching.rows import MARKERS
from dethost.batching.slices import PACK_TYPES
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.formats.base import MAX_BOUNDARIES
from dethost.planning.order import Order
from dethost.sources.mixture import Member
from dethost.sources.reader import is_damage, leading_indices, process_one
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints

# So many examples of each bucket show which features are as long as those that were measured.
_PROBED_FOR_LENGTHS = 8
# As when a start and an end token are added.
_MAX_LENGTH_OFFSET = 2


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
        host_keys: Sequence[str],
    ) -> None:
        self._members = members
        self._processors = processors
        self._order = order
        self._padding = padding
        self._excluded = excluded
        self._masks_damage = masks_damage
        self._host_paths = {(key,) for key in host_keys}
        self._fillers: dict[int, list[np.ndarray]] = {}
        # The numbers of the sources that have an example to give.
        self._live = [
            source
            for source, indices in enumerate(excluded)
            if len(members[source].reader) > (0 if indices is None else len(indices))
        ]
        self.has_examples = bool(self._live)
        # Where sources differ, the first one's value counts.
        self._pad_values = {k: x for each in members[::-1] for k, x in each.pad_values.items()}

    def bucket_of(self, source: int) -> int:
        return source if self._order.has_buckets else 0

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        """By bucket, the layout that fits the first example of each source and of each joined part.

        They differ only in their shapes.
        """
        has_buckets = self._order.has_buckets
        by_name = {}
        for source in range(len(self._members)) if has_buckets else self._live or [0]:
            name = self._members[source].name
            try:
                by_name[name or ""] = self._layout_of(source)
            except ArgumentError as error:
                if name is None:
                    raise
                raise ArgumentError(f"In the source {name!r}: {error}") from error.__cause__
        common = merge_layouts(by_name, any_shapes=has_buckets)
        for _, _, example in self._boundary_examples():
            common = common.widened(example)
        layouts = list(map(common.with_shapes_of, by_name.values())) if has_buckets else [common]
        return [Layout(x.structure, list(map(self._with_pad_value, x.leaves))) for x in layouts]

    def filler(self, bucket: int) -> list[np.ndarray]:
        """Returns one row, as an array for each leaf. Where rows are packed, it has no segment."""
        if bucket not in self._fillers:
            leaves = self.layouts[bucket].leaves
            row = [leaf.filled(1) for leaf in leaves]
            if self._padding.filler == "repeat":
                columns = zip(leaves, row, self.first_row(bucket), strict=True)
                row = [blank if self._stays_blank(leaf) else real for leaf, blank, real in columns]
            self._fillers[bucket] = row
        return self._fillers[bucket]

    def first_row(self, bucket: int = 0) -> list[np.ndarray]:
        """Returns the first example that is neither excluded nor masked, as a row."""
        layout = self.layouts[bucket]
        source = next((x for x in self._live if self.bucket_of(x) == bucket), None)
        if source is None and self._live:  # All of this bucket is excluded.
            return layout.made_up_row(None)
        with self._naming_first(source or 0):
            return layout.fit([next(self._leading_examples(source or 0))])

    def check_host_keys(self) -> None:
        """Refuses a name that none of the first examples has, since it would always give None."""
        missing = {key for (key,) in self._host_paths}
        for source in self._live if missing else ():
            processor = self._processors[source]
            assert isinstance(processor, HostFeatureProcessor)
            with contextlib.suppress(RowError):
                for _ in self._leading_examples(source):
                    missing -= processor.met
                    if not missing:
                        return
        if missing and self._live:
            others = [x.rule.name for x in self.layouts[0].leaves if x.path not in self._host_paths]
            raise ArgumentError(
                f"host_keys names {sorted(missing)}, but after preprocess_fn, the first examples "
                f"have only {others}. Correct the name, or add the feature in a numpy_fn."
            )

    def check_boundaries(self) -> None:
        """Raises if the first example of a joined part does not fit those of the first part."""
        for source, index, example in self._boundary_examples():
            try:
                self.layouts[self.bucket_of(source)].arrays([example])
            except (DataError, ExampleError):
                return
            except RowError as error:
                name = self._members[source].describe(index)
                raise ArgumentError(
                    f"The joined sources differ, as at {name}: {str(error).rstrip('.')}. Make them "
                    "alike with map or preprocess_fn."
                ) from None

    def padding_share(self, source: int, indices: Sequence[int]) -> float | None:
        """Returns how much of these examples' padded features is padding, if any can be read."""
        layout = self.layouts[self.bucket_of(source)]
        padded = [n for n, leaf in enumerate(layout.leaves) if leaf.rule.shape is not None]
        excluded = self._excluded[source]
        real = []
        for index in indices if excluded is None else np.setdiff1d(indices, excluded).tolist():
            with contextlib.suppress(RowError, DataError, ExampleError):  # It fails at its step.
                (arrays,) = layout.arrays([self._example(source, index)])
                real.append(sum(arrays[n].size for n in padded))
        room = sum(math.prod(layout.leaves[n].shape) for n in padded)
        if not real:
            return None
        return 1 - sum(real) / (room * len(real)) if room else 0.0

    def warn_of_lost_pad_values(self) -> None:
        """Warns if a function has renamed a feature that `pack` pads with something else than 0."""
        if not self._pad_values:
            return
        kept = {*self.layouts[0].names, self._members[0].source_key}
        lost = {name: x for name, x in self._pad_values.items() if x and name not in kept}
        if lost and self._padding.values is None and self._padding.filler == "zeros":
            logging.warning(
                "pack pads with %s, but batches have no such feature, so filler rows hold zeros "
                "in its place. Name the value anew in Padding(values=...), or rename in batch_fn.",
                lost,
            )

    def _layout_of(self, source: int) -> Layout:
        member = self._members[source]
        layout = self._padded_layout(source, with_shapes(self._padding, member.shapes))
        leaves = []
        for leaf in layout.leaves:
            length = member.lengths.get(leaf.path)
            if length is None and member.lengths and leaf.shape and leaf.rule.shape is None:
                length = max(map(member.lengths.__getitem__, self._leaders[leaf.path]), default=0)
            leaves.append(leaf.with_length(length) if length and leaf.shape else leaf)
        return Layout(layout.structure, leaves)

    def _padded_layout(self, source: int, padding: Padding) -> Layout:
        spec = self._processors[source].output_spec
        if spec is not None:
            pairs = list(zip(rules_for(padding, spec.structure), spec.specs, strict=True))
            for rule, leaf in pairs:
                rule.refuse_too_long(leaf.shape)
            # The examples of a bucket may well have one shape that their spec leaves open.
            is_open = any(None in (rule.target(leaf.shape) or ()) for rule, leaf in pairs)
            layout = None if is_open and self._order.has_buckets else layout_of(spec, padding)
            if layout is not None:
                return layout
        if not len(self._members[source].reader):
            raise ArgumentError("The source is empty, so the shapes of its examples are unknown.")
        if self._live and source not in self._live:  # A bucket that has only filler.
            source = self._live[0]
        # All of a bucket's lists may be empty, and other buckets then tell their dtype.
        others = [x for x in self._live if x != source] if self._order.has_buckets else []
        examples = itertools.chain.from_iterable(map(self._leading_examples, [source, *others]))
        with self._naming_first(source):
            return layout_like(examples, padding)

    @functools.cached_property
    def _leaders(self) -> dict[Path, list[Path]]:
        """For each feature, the measured ones whose length it follows, as a mask does."""
        offsets = collections.defaultdict(set)
        for source in self._live:
            member = self._members[source]
            reader = member.reader
            for index in leading_indices(reader, self._excluded[source])[:_PROBED_FOR_LENGTHS]:
                try:
                    stored = process_one(reader, reader.decoder, index, no_keys(1))
                    processed = self._example(source, index)
                except (RowError, DataError, ExampleError):
                    continue  # It fails at its step.
                measured = dict(PACK_TYPES.features(stored))
                for (path, value), leader in itertools.product(
                    trees.flatten(processed), member.lengths
                ):
                    if isinstance(value, list) or np.ndim(value):
                        offsets[path, leader].add(len(value) - len(measured[leader]))
        leaders = collections.defaultdict(list)
        for (path, leader), (offset, *others) in offsets.items():
            if not others and abs(offset) <= _MAX_LENGTH_OFFSET:
                leaders[path].append(leader)
        return leaders

    def _stays_blank(self, leaf: Leaf) -> bool:
        """Whether filler has no copy of a feature, even where it repeats an example."""
        return self._is_marker(leaf) or leaf.path in self._host_paths

    def _is_marker(self, leaf: Leaf) -> bool:
        return leaf.rule.name in self._pad_values and leaf.rule.name.endswith(MARKERS)

    def _with_pad_value(self, leaf: Leaf) -> Leaf:
        """Packed rows are padded further, and filled, as `pack` has padded them."""
        if leaf.path in self._host_paths:
            return leaf._replace(fill=boxed(None))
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

    def _boundary_examples(self) -> Iterator[tuple[int, int, Tree]]:
        """Yields the source, index and example at which each later part of a source begins."""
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
            yield source, index, example
