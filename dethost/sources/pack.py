"""`pack`: a reader of rows that each hold several examples of another, its *documents*."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from absl import logging
from numpy.lib.stride_tricks import as_strided

from dethost.batching.failures import RowError
from dethost.batching.layout import fill_for
from dethost.batching.padding import Padding, rules_for
from dethost.batching.processors import ArrayDecoder, Processor
from dethost.batching.raw import RawArrays, check_budget
from dethost.batching.slices import PackedFeatures, Slicer
from dethost.batching.spec import ArraySpec, ExampleSpec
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
from dethost.sources.provenance import Holder, Origin, Provenance, Search
from dethost.sources.reader import PROBED_ROWS, Reader, slicer_for
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, concatenated_ranges, starts_of

_MAX_NAMED_DOCUMENTS = 4
# The features that `pack` adds, for each of a row's lengths.
MARKERS = ("segment_ids", "positions")
# With this many tokens for each place of padding, listing those is quicker than a mask.
_SPARSE = 32


def pack(documents: Reader, rules: PackRules, values: Any) -> "PackedReader":
    """Plans the rows from the documents' lengths, and warns of what the user may not expect."""
    slicer = slicer_for(documents, rules) or ScanningSlicer(documents, rules)
    layout = RowLayout(slicer.features, rules, values)
    with documents.kept_open():
        plan = PackPlan(len(documents), slicer.lengths, rules)
    _check_overflow(documents, plan)
    _warn_of_features(slicer, plan, values)
    _warn_of_decoding(documents, rules)
    return PackedReader(documents, slicer, layout, plan)


class RowLayout:
    """The arrays of a packed row: the packed features, and then the markers.

    Attributes:
        spec: A row's structure, shapes and dtypes.
        row_bytes: A row's size.
        pad_values: By name, what each feature holds in the padding.
    """

    def __init__(self, features: PackedFeatures, rules: PackRules, values: Any) -> None:
        """`values` is the user's argument to `pack`."""
        self._rules = rules
        self._length_columns = features.length_columns(rules)
        structure = trees.from_paths(list(features.specs))
        self._fills = _fills(structure, list(features.specs.values()), values)
        specs = []
        for column, spec in zip(self._length_columns, features.specs.values(), strict=True):
            width = rules.max_segments if column is None else rules.capacities[column]
            specs.append(ArraySpec((width, *spec.item_shape), spec.dtype, spec.holds))
        row = structure if isinstance(structure, dict) else {"example": structure}
        prefixes = [f"{name}_" for name in rules.names] if rules.names else [""]
        for prefix, capacity in zip(prefixes, rules.capacities, strict=True):
            for name in (prefix + marker for marker in MARKERS):
                if name in row:
                    raise ArgumentError(
                        f"The examples already have a feature {name!r}, which pack would replace. "
                        "Rename it first, with map."
                    )
                row[name] = 0
                specs.append(ArraySpec((capacity,), np.dtype(np.int32)))
        self.spec = ExampleSpec(row, specs)
        self.row_bytes = sum(
            math.prod(filter(None, spec.shape or ())) * spec.dtype.itemsize for spec in specs
        )
        self.pad_values: dict[str, Any] = dict.fromkeys(self.spec.names, 0)
        self.pad_values.update(zip(self.spec.names, (x.item() for x in self._fills), strict=False))

    def no_rows(self) -> list[np.ndarray]:
        shapes: list[Any] = [(0, *(spec.shape or ())) for spec in self.spec.specs]
        return [np.zeros(x, spec.dtype) for x, spec in zip(shapes, self.spec.specs, strict=True)]

    def rows(
        self, count: int, segments: Segments, slices: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Returns the arrays of `count` rows. `slices` has each feature's slices, end to end."""
        segment_counts = np.bincount(segments.owners, minlength=count)
        # By the column of lengths, and under None for scalars.
        occupancy: dict[int | None, _Occupancy] = {}
        if None in self._length_columns:
            occupancy[None] = _Occupancy(segment_counts, self._rules.max_segments or 0)
        markers = []
        for column, capacity in enumerate(self._rules.capacities):
            lengths = segments.lengths[:, column]
            used = np.bincount(segments.owners, lengths, count).astype(np.int64)
            occupancy[column] = _Occupancy(used, capacity)
            markers += _markers(segments.owners, lengths, segment_counts, occupancy[column])
        features = zip(slices, self._length_columns, self._fills, strict=True)
        return [occupancy[column].lay(flat, fill) for flat, column, fill in features] + markers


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
        self._layout = layout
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
            example_bytes=self._layout.row_bytes if suits_windows else None,
            runs_python=isinstance(self._slicer, ScanningSlicer),
            holds_gil=inner.holds_gil,
            is_scattered=is_scattered,
            block_stats=block_stats,
            files=inner.files,
            pad_values=self._layout.pad_values,
        )

    def __len__(self) -> int:
        return len(self.plan)

    def _segments(self, rows: Ints) -> Segments:
        return self.plan.segments(rows)

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawArrays:
        is_sized = not self.documents.facts.runs_python
        check_budget(self.stored_bytes(indices) if is_sized else math.inf, max_bytes)
        if not len(indices):
            return RawArrays(self._layout.no_rows())
        segments = self._segments(indices)
        slices = self._slicer.slices(segments.indices, segments.starts, segments.lengths)
        rows = self._layout.rows(len(indices), segments, slices.columns)
        return RawArrays(rows, failures=self._row_failures(indices, segments, slices.failures))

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
        return ArrayDecoder(self._layout.spec)

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        return GraphProcessor(self._layout.spec, options) if options.preprocess else None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        rules = self.plan.rules
        values = {name: repr(value) for name, value in self._layout.pad_values.items() if value}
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
        return len(indices) * self._layout.row_bytes

    @property
    def tokens_and_capacity(self) -> tuple[int, int]:
        """The real tokens in all rows, and how many would fit."""
        return self.plan.tokens, len(self) * sum(self.plan.rules.capacities)

    @property
    def merge_key(self) -> Hashable | None:
        of_documents = index_maps.merge_key(self.documents)
        if of_documents is None or isinstance(self._slicer, ScanningSlicer):
            return None
        return of_documents, self.plan.rules, repr((self._layout.spec, self._layout.pad_values))

    def merged(self, readers: Sequence["PackedReader"]) -> Reader | None:
        documents = index_maps.merge([reader.documents for reader in readers])
        slicer = None if documents is None else slicer_for(documents, self.plan.rules)
        if documents is None or slicer is None:
            return None
        if slicer.features.specs != self._slicer.features.specs:
            return None
        return _MergedRows(readers, documents, slicer, self._layout)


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


class _PackedProvenance(Provenance):
    def __init__(self, documents: Reader, plan: PackPlan) -> None:
        super().__init__(len(plan))
        self._documents = documents
        self._plan = plan

    def pieces(self, row: int) -> list[tuple[int, int, int]]:
        """Returns the document, the start and the stop of each piece in a row."""
        segments = self._plan.segments(np.array([row]))
        stops = segments.starts + segments.lengths.max(axis=1)
        columns = segments.indices.tolist(), segments.starts.tolist(), stops.tolist()
        return list(zip(*columns, strict=True))

    def describe(self, index: int) -> str:
        documents = [document for document, _, _ in self.pieces(index)]
        named = documents[:_MAX_NAMED_DOCUMENTS]
        more = f" and {len(documents) - len(named)} more" if named != documents else ""
        return f"index {index} (a packed row of the examples {named}{more})"

    def origins(self, index: int) -> list[Origin]:
        return [
            origin.as_piece(document, start, stop)
            for document, start, stop in self.pieces(index)
            for origin in self._documents.provenance.origins(document)
        ]

    def holders(self, search: Search) -> list[Holder]:
        return [
            (row, origin.as_piece(document, start, stop))
            for document, origin in self._documents.provenance.holders(search)
            for row in dict.fromkeys(self._plan.rows_of(document))
            for held, start, stop in self.pieces(row)
            if held == document
        ]

    def part_samples(self) -> list[int]:
        """Returns for each part the last row of its first document that is in any."""
        samples = []
        for first in self._documents.provenance.part_samples():
            documents = range(first, min(first + PROBED_ROWS, len(self._documents)))
            rows = next(filter(None, map(self._plan.rows_of, documents)), [])
            samples += rows[-1:]
        return samples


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
        ways = "'truncate' or 'drop'" if rules.names else "'split', 'truncate' or 'drop'"
        raise ArgumentError(
            f"{found}. The longest has {overlong.length} tokens{feature}, at "
            f"{documents.provenance.describe(overlong.index)}. Raise the length, or pass "
            f"overflow={ways}."
        )
    logging.warning(
        "%s, so overflow=%r leaves out %d of %d tokens.",
        found,
        rules.overflow,
        plan.lost_tokens,
        plan.lost_tokens + plan.tokens,
    )


def _warn_of_features(slicer: Slicer, plan: PackPlan, values: Any) -> None:
    specs = {trees.name_of(path): spec for path, spec in slicer.features.specs.items()}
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
    if has_matrices and plan.longest == 1:
        logging.warning(
            "Every example has the length 1, since pack joins arrays along their first axis. If "
            "that is a tokenizer's batch axis, take [0] of its result."
        )
    if slicer.features.left_out:
        logging.warning(
            "pack leaves out the features %s. Rows hold the arrays of numbers that have a length, "
            "and with max_segments also numbers and strings that every example has.",
            slicer.features.left_out,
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


class _Occupancy:
    """Rows of one capacity, of which the first `used` places each are taken.

    Attributes:
        padding: Indexes the other places.
    """

    def __init__(self, used: Ints, capacity: int) -> None:
        self.used = used
        self.capacity = capacity
        free = capacity - used
        self.padding: Any
        if free.sum() * _SPARSE < used.sum():
            rows = np.arange(len(used)).repeat(free)
            self.padding = rows, used.repeat(free) + concatenated_ranges(free)
        else:
            self.padding = np.arange(capacity, dtype=np.int32) >= used.astype(np.int32)[:, None]

    def lay(self, flat: np.ndarray, fill: np.ndarray) -> np.ndarray:
        """Copies each row as one stretch of `flat`, which runs on into the next, and then pads."""
        starts = starts_of(self.used)
        last_start = len(flat) - self.capacity
        shape = self.capacity, *flat.shape[1:]
        if last_start < 0:
            rows = np.empty((len(starts), *shape), fill.dtype)
        else:
            stretches = as_strided(flat, (last_start + 1, *shape), (flat.strides[0], *flat.strides))
            rows = stretches[np.minimum(starts, last_start)].astype(fill.dtype, copy=False)
        # The last rows' stretches would run past the end.
        late = np.flatnonzero(starts > last_start)
        if len(late):
            is_taken = np.arange(self.capacity) < self.used[late, None]
            rows[late[0] :][is_taken] = flat[starts[late[0]] :]
        rows[self.padding] = fill
        return rows


def _markers(owners: Ints, lengths: Ints, counts: Ints, rows: _Occupancy) -> list[np.ndarray]:
    """Returns the segment ids and the positions. Each row's padding counts as one more segment."""
    capacity = rows.capacity
    paddings = (counts + 1).cumsum() - 1
    runs = np.zeros(len(owners) + len(counts), np.int64)
    runs[np.arange(len(owners)) + owners] = lengths
    runs[paddings] = capacity - rows.used
    ids = concatenated_ranges(counts + 1) + 1
    ids[paddings] = 0
    # `repeat` holds the GIL, so it gets few bytes to write.
    narrow = np.min_scalar_type(capacity + 1)
    segment_ids = ids.astype(np.min_scalar_type(ids.max())).repeat(runs).reshape(-1, capacity)
    run_starts = (starts_of(runs) % capacity).astype(narrow)
    positions = run_starts.repeat(runs).reshape(-1, capacity)
    np.subtract(np.arange(capacity, dtype=narrow), positions, out=positions)
    positions[rows.padding] = 0
    # As one block, whose size makes glibc keep a task's other buffers rather than unmap them.
    return list(np.stack([segment_ids, positions], dtype=np.int32))


def _fills(structure: Tree, specs: Sequence[ArraySpec], values: Any) -> list[np.ndarray]:
    try:
        return list(map(fill_for, rules_for(Padding(values=values), structure), specs))
    except ArgumentError as error:
        message = str(error).replace("Padding.values", "pack's values")
        raise ArgumentError(message.replace("an example after preprocess_fn", "a row")) from None
