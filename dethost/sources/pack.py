"""`pack`: a reader of rows that each hold several examples of another, its *documents*."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.failures import RowError
from dethost.batching.processors import ArrayDecoder, Processor
from dethost.batching.raw import RawArrays, check_budget
from dethost.batching.rows import RowLayout
from dethost.batching.slices import PackedFeatures, Slicer, Slices
from dethost.errors import ArgumentError
from dethost.formats import block_cache
from dethost.formats.base import Facts
from dethost.formats.block_cache import BlockStats
from dethost.graphs.processors import GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning import packing
from dethost.planning.packing import PackPlan, PackRules, Segments
from dethost.sources import index_maps
from dethost.sources.index_maps import Concatenation
from dethost.sources.pack_scan import ScanningSlicer
from dethost.sources.provenance import RowProvenance
from dethost.sources.reader import PROBED_ROWS, Reader, slicer_for
from dethost.util import trees
from dethost.util.vectors import Ints


def pack(documents: Reader, rules: PackRules, values: Any) -> "PackedReader":
    """Plans the rows from the documents' lengths, and warns of what the user may not expect."""
    slicer = slicer_for(documents, rules) or ScanningSlicer(documents, rules)
    layout = RowLayout.of(slicer.features, rules, values)
    with documents.kept_open():
        plan = PackPlan(len(documents), slicer.lengths, rules)
    _check_overflow(documents, plan)
    warn_of_features(slicer.features, plan.longest, values)
    _warn_of_decoding(documents, rules)
    return PackedReader(documents, slicer, layout, plan)


class PackedReader(Reader):
    """Asks the plan which slices a row holds, the slicer for those, and the layout for the row.

    A row fails as a whole if one of its documents does.
    """

    def __init__(
        self, documents: Reader, slicer: Slicer, layout: RowLayout, plan: PackPlan
    ) -> None:
        self.documents = documents
        self.parts = [documents]
        self.plan = plan
        self._slicer = slicer
        self.layout = layout
        self.facts = self._derive_facts()

    def _derive_facts(self) -> Facts:
        inner = self.documents.facts
        is_scattered = self.plan.rules.method == "best_fit"
        block_stats = None
        if inner.block_stats and not is_scattered:
            rows = inner.block_stats.examples_in_block * len(self) / max(len(self.documents), 1)
            block_stats = BlockStats(inner.block_stats.decoded_bytes, rows)
        # A size lets one thread of the iterating process read windows, by which only runs gain.
        suits_windows = not is_scattered and not inner.runs_python
        return Facts(
            is_remote=inner.is_remote,
            example_bytes=self.layout.row_bytes if suits_windows else None,
            runs_python=isinstance(self._slicer, ScanningSlicer),
            holds_gil=inner.holds_gil,
            is_scattered=is_scattered,
            block_stats=block_stats,
            files=inner.files,
            pad_values=self.layout.pad_values,
        )

    def __len__(self) -> int:
        return len(self.plan)

    def _segments(self, rows: Ints) -> Segments:
        return self.plan.segments(rows)

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawArrays:
        is_sized = not self.documents.facts.runs_python
        check_budget(self.stored_bytes(indices) if is_sized else math.inf, max_bytes)
        if not len(indices):
            return RawArrays(self.layout.no_rows())
        segments, slices = self.contents(indices)
        rows = self.layout.rows(len(indices), segments, slices.columns)
        return RawArrays(rows, failures=slices.failures)

    def contents(self, rows: Ints) -> tuple[Segments, Slices]:
        """Returns what these rows hold. The failures are those of the rows."""
        segments = self._segments(rows)
        slices = self._slicer.slices(segments.indices, segments.starts, segments.lengths)
        return segments, Slices(slices.columns, self._row_failures(rows, segments, slices.failures))

    def _row_failures(
        self, indices: Ints, segments: Segments, of_slices: Sequence[RowError]
    ) -> list[RowError]:
        by_row: dict[int, RowError] = {}
        # An error comes before damage, which may be masked.
        for failure in sorted(of_slices, key=lambda x: (x.is_damage, x.row)):
            row = int(segments.owners[failure.row])
            if row in by_row:
                continue
            document = self.documents.provenance.describe(int(segments.indices[failure.row]))
            if failure.is_damage:
                sentence = f"Packed row {indices[row]} holds {document}: {failure}"
                by_row[row] = RowError.damaged(row, sentence)
            else:
                by_row[row] = RowError(row, f"it holds {document}: {failure}")
            by_row[row].caused_by(failure.__cause__)
        return [by_row[row] for row in sorted(by_row)]

    def make_decoder(self) -> Processor[RawArrays]:
        return ArrayDecoder(self.layout.spec)

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        return GraphProcessor(self.layout.spec, options) if options.preprocess else None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        rules = self.plan.rules
        values = {name: repr(value) for name, value in self.layout.pad_values.items() if value}
        settings = {
            "packing": packing.VERSION,
            "length": rules.length,
            "method": rules.method,
            "overflow": rules.overflow,
            "max_segments": rules.max_segments,
            "values": values or None,
            "lengths": self.plan.digest,
        }
        return {"dataset": {"packed": self.documents.identity, **settings}}

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self.documents.fingerprint

    @property
    def provenance(self) -> "_PackedProvenance":
        return _PackedProvenance(self.documents, self.plan)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self.documents.kept_open()

    def stored_bytes(self, indices: Ints) -> float:
        return len(indices) * self.layout.row_bytes

    @property
    def merge_key(self) -> Hashable | None:
        of_documents = index_maps.merge_key(self.documents)
        if of_documents is None or isinstance(self._slicer, ScanningSlicer):
            return None
        return of_documents, self.plan.rules, repr((self.layout.spec, self.layout.pad_values))

    def merged(self, readers: Sequence["PackedReader"]) -> Reader | None:
        documents = index_maps.merge([reader.documents for reader in readers])
        slicer = None if documents is None else slicer_for(documents, self.plan.rules)
        if documents is None or slicer is None:
            return None
        if slicer.features.specs != self._slicer.features.specs:
            return None
        return _MergedRows(readers, documents, slicer, self.layout)


class _MergedRows(PackedReader):
    """The rows of several packed readers end to end, cut from their merged documents."""

    def __init__(
        self, readers: Sequence[PackedReader], documents: Reader, slicer: Slicer, layout: RowLayout
    ) -> None:
        self._plans = [reader.plan for reader in readers]
        self._rows = Concatenation(list(map(len, readers)))
        self._first_documents = Concatenation([len(x.documents) for x in readers]).starts
        super().__init__(documents, slicer, layout, readers[0].plan)

    def __len__(self) -> int:
        return len(self._rows)

    def _segments(self, rows: Ints) -> Segments:
        parts = []
        for part, places, inner in self._rows.split(rows):
            owners, indices, starts, lengths = self._plans[part].segments(inner)
            indices = indices + self._first_documents[part]
            parts.append(Segments(places[owners], indices, starts, lengths))
        return Segments.merged(parts)


class _PackedProvenance(RowProvenance):
    def __init__(self, documents: Reader, plan: PackPlan) -> None:
        capacity = sum(plan.rules.capacities)
        super().__init__(len(plan), documents.provenance, plan.tokens, capacity)
        self._plan = plan

    def pieces(self, row: int) -> list[tuple[int, int, int]]:
        segments = self._plan.segments(np.array([row]))
        stops = segments.starts + segments.lengths.max(axis=1)
        columns = segments.indices.tolist(), segments.starts.tolist(), stops.tolist()
        return list(zip(*columns, strict=True))

    def rows_of(self, document: int) -> list[int]:
        return self._plan.rows_of(document)

    def part_samples(self) -> list[int]:
        """Returns for each part the last row of its first document that is in any."""
        samples = []
        for first in self.documents.part_samples():
            documents = range(first, min(first + PROBED_ROWS, self.documents.size))
            rows = next(filter(None, map(self._plan.rows_of, documents)), [])
            samples += rows[-1:]
        return samples


def overflow_hint(rules: PackRules) -> str:
    ways = "'truncate' or 'drop'" if rules.names else "'split', 'truncate' or 'drop'"
    return f"Raise the length, or pass overflow={ways}"


def _check_overflow(documents: Reader, plan: PackPlan) -> None:
    rules = plan.rules
    overlong = plan.overlong
    if not overlong.count or rules.overflow == "split":
        return
    verb = "is" if overlong.count == 1 else "are"
    found = (
        f"{overlong.count} of {len(documents)} examples {verb} longer than length={rules.length}"
    )
    if rules.overflow == "error":
        feature = f" in {rules.names[overlong.column]!r}" if rules.names else ""
        raise ArgumentError(
            f"{found}. The longest has {overlong.length} tokens{feature}, at "
            f"{documents.provenance.describe(overlong.index)}. {overflow_hint(rules)}."
        )
    logging.warning(
        "%s, so overflow=%r leaves out %d of %d tokens.",
        found,
        rules.overflow,
        plan.lost_tokens,
        plan.lost_tokens + plan.tokens,
    )


def warn_of_features(features: PackedFeatures, longest: int, values: Any) -> None:
    """Warns of features that rows hold otherwise than the user may expect, or not at all."""
    specs = {trees.name_of(path): spec for path, spec in features.specs.items()}
    if np.isscalar(values) and values and len(specs) > 1:
        logging.warning(
            "values=%r fills the padding of all of %s. If one is a mask, name the others, as in "
            "values={%r: %r}.",
            values,
            list(specs),
            next(iter(specs)),
            values,
        )
    has_matrices = any(spec.item_shape for spec in specs.values())
    if has_matrices and longest == 1:
        logging.warning(
            "Every example has the length 1, since pack joins arrays along their first axis. If "
            "that is a tokenizer's batch axis, take [0] of its result."
        )
    if features.left_out:
        logging.warning(
            "pack leaves out the features %s. Rows hold the arrays of numbers that have a length, "
            "and with max_segments also numbers and strings that every example has.",
            features.left_out,
        )


def _warn_of_decoding(documents: Reader, rules: PackRules) -> None:
    blocks = documents.facts.block_stats
    if rules.method == "best_fit" and blocks and blocks.decoded_bytes > block_cache.max_bytes():
        logging.warning(
            "A packed row takes its examples from anywhere, so each decodes a row group or "
            "compressed file: the data's %d MB do not fit the cache of %d MB. Call "
            "source.prepare(directory) before pack, or raise DETHOST_DECODED_CACHE_BYTES.",
            blocks.decoded_bytes / 1e6,
            block_cache.max_bytes() / 1e6,
        )


def warn_of_other_pad_values(readers: Iterable[Reader]) -> None:
    """Warns where packed sources that are joined or mixed pad a feature with different values."""
    by_name: dict[str, list[Any]] = {}
    for reader in readers:
        for name, value in (reader.facts.pad_values or {}).items():
            is_nan = value != value
            if not is_nan and value not in by_name.setdefault(name, []):
                by_name[name].append(value)
    differing = {name: values for name, values in by_name.items() if len(values) > 1}
    if differing:
        logging.warning(
            "The packed sources pad with different values, %s, and all filler gets the first. "
            "Give each pack the same values=.",
            differing,
        )
