"""`prepare` of packed rows: from a shard's documents, or from the rows that `pack` has planned.

Either way the tokens first go into a temporary file, so that no shard passes through memory whole,
and the narrowest dtypes are known before the first row is written.
"""

import array
import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from dethost.batching.columns import as_array, cast_lossless, narrowest
from dethost.batching.rows import MARKERS, RowLayout
from dethost.batching.slices import (
    PACK_TYPES,
    FeatureExtractor,
    PackTypes,
    packed_features,
    specs_of,
    widened_spec,
)
from dethost.batching.spec import ArraySpec, TypeInference
from dethost.errors import ArgumentError, ExampleError
from dethost.formats.prepared_folder import Header, ShardWriter
from dethost.formats.prepared_rows import (
    Pieces,
    RowSummary,
    encode_rows,
    encode_trailer,
    layout_of,
)
from dethost.planning.packing import PackPlan, PackRules, Segments
from dethost.sources.pack import PackedReader, overflow_hint, warn_of_features
from dethost.sources.provenance import Provenance
from dethost.storage.local import read_each
from dethost.util import trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, as_ints, concatenated_ranges, objects, starts_of

# About how much of the documents or of the rows is held at a time.
_BYTES_AT_ONCE = 2 << 20


@dataclasses.dataclass(frozen=True)
class Packing:
    """A value for `prepare(pack=...)`. Its arguments are those of `Source.pack`.

    Each shard packs the results of its own inputs. So the source is read once and in order, and
    nobody holds a plan of all rows.

    >>> import dethost, tempfile
    >>> texts = dethost.SequenceSource(["ab", "c", "de"])
    >>> rows = texts.prepare(tempfile.mkdtemp(), lambda x: list(x.encode()), pack=Packing(3))
    >>> rows[0]["example"], rows.segments(0)
    (array([97, 98, 99]), [(0, 0, 2), (1, 0, 1)])
    """

    length: int | Mapping[str, int]
    _: dataclasses.KW_ONLY
    method: str = "best_fit"
    overflow: str = "error"
    max_segments: int | None = None
    values: Any = None

    def __post_init__(self) -> None:
        _rules_of(self)


def _rules_of(packing: Packing) -> PackRules:
    return PackRules.of(packing.length, packing.method, packing.overflow, packing.max_segments)


def compared_packings(header: Header, packing: Packing | None) -> tuple[Any, Any]:
    """Returns JSON values for the packing that a folder was begun with, and for this one."""
    begun = None if header.rows is None or "documents" in header.rows else header.rows
    if begun is None or packing is None:
        return begun and f"Packing({begun['length']})", packing and f"Packing({packing.length})"
    layout = layout_of(begun)
    rules = _rules_of(packing)
    if rules == layout.rules:
        now = RowLayout.of(layout.features, rules, packing.values)
        return {"values": repr(layout.pad_values)}, {"values": repr(now.pad_values)}
    now_fields = {name: getattr(rules, name) for name in begun if hasattr(rules, name)}
    return {name: begun[name] for name in now_fields}, now_fields


class _WideningTypes(PackTypes):
    def widen(self, known: ArraySpec | None, path: Path, value: Any) -> ArraySpec | None:
        return known and widened_spec(known, self.type_of(path, value))


class RowLearner:
    """Learns from a sample of documents what their rows hold, and how many bytes those take.

    Given the layout of `pack` in place of a `Packing`, it takes the examples for rows.
    """

    def __init__(self, packing: Packing | RowLayout) -> None:
        self._packing = packing
        self._rules = packing.rules if isinstance(packing, RowLayout) else _rules_of(packing)
        self._inference: TypeInference[ArraySpec | None] | None = None
        self._count = 0
        # By the name of a sequence: its tokens, a stored token's bytes, and its longest with input.
        self._tokens: collections.Counter[str] = collections.Counter()
        self._token_bytes: collections.Counter[str] = collections.Counter()
        self._longest: dict[str, tuple[int, int]] = {}

    def add(self, index: int, example: Tree) -> None:
        if self._inference is None:
            self._inference = TypeInference(_WideningTypes(), example)
        self._inference.add(example)
        self._count += 1
        for path, value in PACK_TYPES.features(example):
            spec = PACK_TYPES.type_of(path, value)
            if spec and spec.shape and len(value):
                name = trees.name_of(path)
                itemsize = narrowest(spec.dtype, [as_array(value)]).itemsize
                token_bytes = itemsize * math.prod(spec.item_shape)
                self._tokens[name] += len(value)
                self._token_bytes[name] = max(self._token_bytes[name], token_bytes)
                self._longest[name] = max(self._longest.get(name, (0, 0)), (len(value), index))

    @property
    def is_complete(self) -> bool:
        if isinstance(self._packing, RowLayout):
            return True
        return self._inference is not None and self._inference.is_complete

    def _capacities(self) -> dict[str, int]:
        """Returns the row's length for each sequence that it holds."""
        if self._rules.names is not None:
            return dict(zip(self._rules.names, self._rules.capacities, strict=True))
        is_planned = isinstance(self._packing, RowLayout)
        names = [x for x in self._tokens if not (is_planned and x in MARKERS)]
        return dict.fromkeys(names, self._rules.capacities[0])

    @property
    def row_bytes(self) -> int:
        """About how many bytes a stored row takes."""
        return sum(length * self._token_bytes[x] for x, length in self._capacities().items())

    @property
    def total_bytes(self) -> float:
        """About how many bytes the rows of the examples so far take."""
        rows = [self._tokens[name] / length for name, length in self._capacities().items()]
        return max([*rows, self._count / (self._rules.max_segments or math.inf)]) * self.row_bytes

    def checked_layout(self, inputs: Provenance) -> RowLayout:
        """Returns the rows' layout, and raises or warns where `pack` would on the sample."""
        if isinstance(self._packing, RowLayout):
            return self._packing
        if self._inference is None:
            raise ArgumentError("There is no example, so the features to pack are unknown.")
        features = packed_features(specs_of(self._inference, self._rules), self._rules)
        layout = RowLayout.of(features, self._rules, self._packing.values)
        longest = {name: self._longest.get(name, (0, 0)) for name in self._capacities()}
        for name, capacity in self._capacities().items():
            length, index = longest[name]
            if length > capacity and self._rules.overflow == "error":
                raise _overlong(inputs.describe(index), length, self._rules)
        most = max((length for length, _ in longest.values()), default=0)
        warn_of_features(features, most, self._packing.values)
        return layout


def _overlong(example: str, length: int, rules: PackRules, more: str = "") -> ArgumentError:
    return ArgumentError(
        f"The example from {example} has {length} tokens, which is longer than "
        f"length={rules.length}. {overflow_hint(rules)}{more}."
    )


class _SliceSpool:
    """Keeps the packed features of many examples in a file, and gives slices of them back."""

    def __init__(self, file: IO[bytes], layout: RowLayout) -> None:
        self._file = file
        self._size = 0
        self._specs = list(layout.features.specs.values())
        self._length_columns = layout.length_columns
        # For each feature, a part for each call of `add`.
        self._offsets: list[list[Ints]] = [[] for _ in self._specs]
        self._dtypes: list[list[np.dtype[Any]]] = [[] for _ in self._specs]
        self._bounds: list[list[np.ndarray]] = [[] for _ in self._specs]
        # Strings are few, and stay in memory.
        self._strings: list[list[Any]] = [[] for _ in self._specs]

    def add(self, columns: Sequence[np.ndarray], lengths: Ints) -> None:
        """Takes each feature of some examples, end to end."""
        for feature, values in enumerate(columns):
            if values.dtype == object:
                self._strings[feature] += values.tolist()
                continue
            if values.dtype.kind in "iu":
                bounds = np.array([values.min(initial=0), values.max(initial=0)], values.dtype)
                self._bounds[feature].append(bounds)
                values = values.astype(narrowest(values.dtype, [bounds]), copy=False)
            sizes = self._counts(feature, lengths) * self._item_bytes(feature, values.dtype)
            self._offsets[feature].append(self._size + starts_of(sizes))
            self._dtypes[feature].append(values.dtype)
            self._size += self._file.write(values.tobytes())

    def _counts(self, feature: int, lengths: Ints) -> Ints:
        column = self._length_columns[feature]
        return np.ones(len(lengths), np.int64) if column is None else lengths[:, column]

    def _item_bytes(self, feature: int, dtype: np.dtype[Any]) -> int:
        return dtype.itemsize * math.prod(self._specs[feature].item_shape)

    def finish(self, layout: RowLayout) -> RowLayout:
        """Ends the adding, and returns the layout in the narrowest dtypes that hold all values."""
        self._file.flush()
        self._part_starts = starts_of(np.array([len(x) for x in max(self._offsets, key=len)]))
        self._all_offsets = [np.concatenate([np.zeros(0, np.int64), *x]) for x in self._offsets]
        pairs = zip(layout.fills, self._bounds, strict=True)
        return layout.with_dtypes(
            [narrowest(fill.dtype, [fill, *bounds]) for fill, bounds in pairs]
        )

    def slices(self, segments: Segments, dtypes: Sequence[np.dtype[Any]]) -> list[np.ndarray]:
        """Returns each feature's slices end to end, or raises a ValueError if `dtypes` is lossy."""
        return [self._slices(feature, segments, dtype) for feature, dtype in enumerate(dtypes)]

    def _slices(self, feature: int, segments: Segments, dtype: np.dtype[Any]) -> np.ndarray:
        if dtype.hasobject:
            return objects([self._strings[feature][index] for index in segments.indices.tolist()])
        counts = self._counts(feature, segments.lengths)
        skipped = segments.starts * (self._length_columns[feature] is not None)
        starts = self._all_offsets[feature][segments.indices]
        parts = np.searchsorted(self._part_starts, segments.indices, "right") - 1
        slices = np.empty((counts.sum(), *self._specs[feature].item_shape), dtype)
        for stored in set(self._dtypes[feature]):
            is_stored_so = np.array([each == stored for each in self._dtypes[feature]])[parts]
            item_bytes = self._item_bytes(feature, stored)
            begins = (starts + skipped * item_bytes)[is_stored_so]
            sizes = counts[is_stored_so] * item_bytes
            content = b"".join(read_each(self._file.fileno(), begins, sizes))
            shape = counts[is_stored_so].sum(), *slices.shape[1:]
            values = cast_lossless(np.frombuffer(content, stored).reshape(shape), dtype)
            if values is None:
                raise ValueError(f"some examples have {stored} values that {dtype} would change")
            if is_stored_so.all():
                return values
            slices[is_stored_so.repeat(counts)] = values
        return slices


class DocumentPacker:
    """Packs the documents of one shard among themselves."""

    def __init__(self, layout: RowLayout, file: IO[bytes], inputs: Provenance) -> None:
        self._layout = layout
        self._provenance = inputs
        self._extractor = FeatureExtractor(layout.features, layout.rules)
        self._spool = _SliceSpool(file, layout)
        self._inputs = array.array("q")
        self._lengths = array.array("q")
        # The documents that are not in the spool yet: their number, and each feature's bytes.
        self._held = 0
        self._held_bytes = 0
        self._buffers: list[list[Any]] = [[] for _ in layout.fills]
        self._specs = list(layout.features.specs.values())

    def add(self, index: int, document: Tree) -> None:
        rules = self._layout.rules
        try:
            values = self._extractor.values(document, may_widen=True)
        except ValueError as error:
            raise ExampleError(
                f"At {self._provenance.describe(index)}: {error}. With pack=, do that in prepare's "
                "function or in Packing, and if it changes other results too, in a new folder."
            ) from None
        lengths = self._extractor.lengths(values)
        if rules.overflow == "error" and any(map(int.__gt__, lengths, rules.capacities)):
            more = ", and prepare into a new folder"
            raise _overlong(self._provenance.describe(index), max(lengths), rules, more)
        specs = list(self._layout.features.specs.values())
        if specs != self._specs:  # A dtype was widened.
            self._flush()
            self._specs = specs
        for buffer, value in zip(self._buffers, values, strict=True):
            # As bytes, since the function may use its array again.
            buffer.append(value.item() if value.dtype.hasobject else value.tobytes())
            self._held_bytes += value.nbytes
        self._inputs.append(index)
        self._lengths.extend(lengths)
        self._held += 1
        if self._held_bytes > _BYTES_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._held:
            return
        columns = [
            objects(parts) if spec.dtype == object else np.frombuffer(b"".join(parts), spec.dtype)
            for parts, spec in zip(self._buffers, self._specs, strict=True)
        ]
        width = len(self._layout.rules.capacities)
        self._spool.add(columns, np.reshape(self._lengths[-self._held * width :], (-1, width)))
        self._buffers = [[] for _ in columns]
        self._held = 0
        self._held_bytes = 0

    def write(self, writer: ShardWriter) -> RowSummary:
        """Adds the rows of all documents to a shard."""
        self._flush()
        layout = self._layout.with_dtypes([spec.dtype for spec in self._specs])
        inputs = np.array(self._inputs, np.int64)
        lengths = np.array(self._lengths, np.int64).reshape(-1, len(layout.rules.capacities))
        plan = PackPlan(len(lengths), lengths.__getitem__, layout.rules)
        segments = plan.segments(np.arange(len(plan))) if len(plan) else _no_segments(layout)
        documents = inputs[segments.indices]
        # Each row's input is that of its first segment.
        firsts = np.searchsorted(segments.owners, np.arange(len(plan)))
        rows = _ShardRows(segments, segments.starts, documents, segments.indices, documents[firsts])
        return _write(writer, layout, self._spool, rows, self._provenance, plan.lost_tokens)


def _no_segments(layout: RowLayout) -> Segments:
    none = np.zeros(0, np.int64)
    return Segments(none, none, none, none.reshape(0, len(layout.rules.capacities)))


@dataclasses.dataclass
class _ShardRows:
    """What a shard's rows hold.

    Attributes:
        segments: The pieces of all rows, as slices of the examples in the spool.
        starts: For each piece, its first token in its document.
        documents: For each piece, the index by which users know that document.
        ranks: For each piece, a number that ascends with the documents, also within one input.
        inputs: For each row, the index of its input.
    """

    segments: Segments
    starts: Ints
    documents: Ints
    ranks: Ints
    inputs: Ints


def store_packed(
    writer: ShardWriter,
    reader: PackedReader,
    inputs: range,
    file: IO[bytes],
    skip: Callable[[int, Exception], None],
) -> RowSummary:
    """Adds these rows of a packed source to a shard. `skip` gets each damaged one."""
    spool = _SliceSpool(file, reader.layout)
    rows = as_ints(inputs)
    is_kept = np.ones(len(rows), bool)
    parts = []
    at_once = _rows_at_once(reader.layout)
    with reader.kept_open():
        for first in range(0, len(rows), at_once):
            segments, slices = reader.contents(rows[first : first + at_once])
            for failure in slices.failures:
                row = first + (failure.row or 0)
                error = failure.named(f"At {reader.provenance.describe(rows[row])}")
                if not failure.is_damage:
                    raise error
                skip(int(rows[row]), error)
                is_kept[row] = False
            spool.add(slices.columns, segments.lengths)
            parts.append(segments._replace(owners=segments.owners + first))
    planned = Segments.merged(parts)
    kept = np.flatnonzero(is_kept[planned.owners])
    owners = (is_kept.cumsum() - 1)[planned.owners[kept]]
    spooled = Segments(owners, kept, np.zeros_like(kept), planned.lengths[kept])
    documents = planned.indices[kept]
    shard_rows = _ShardRows(spooled, planned.starts[kept], documents, documents, rows[is_kept])
    return _write(writer, reader.layout, spool, shard_rows, reader.documents.provenance, 0)


def _rows_at_once(layout: RowLayout) -> int:
    return 4 * _BYTES_AT_ONCE // layout.row_bytes + 1


def _write(
    writer: ShardWriter,
    layout: RowLayout,
    spool: _SliceSpool,
    rows: _ShardRows,
    documents: Provenance,
    lost_tokens: int,
) -> RowSummary:
    """Writes the rows' records, and then the trailer."""
    stored = spool.finish(layout)
    dtypes = [fill.dtype for fill in stored.fills]
    at_once = _rows_at_once(layout)
    for first in range(0, len(rows.inputs), at_once):
        inputs = rows.inputs[first : first + at_once].tolist()
        chosen = slice(*np.searchsorted(rows.segments.owners, [first, first + at_once]))
        segments = Segments(*(column[chosen] for column in rows.segments))
        segments = segments._replace(owners=segments.owners - first)
        try:
            slices = spool.slices(segments, dtypes)
        except ValueError as error:
            raise ExampleError(
                f"Near {documents.describe(inputs[0])}: {error}. Give each feature one dtype, and "
                "prepare into a new folder."
            ) from None
        records = encode_rows(stored, len(inputs), segments, slices)
        for input, (dims, record) in zip(inputs, records, strict=True):
            writer.add(input, dims, record)
    pieces, names = encode_trailer(*_list_pieces(rows, documents))
    writer.append(pieces + names)
    pairs = zip(layout.fills, dtypes, strict=True)
    return RowSummary(
        dtypes=" ".join(f"{fill.dtype.name}:{dtype.name}" for fill, dtype in pairs),
        tokens=int(rows.segments.lengths.sum()),
        lost_tokens=lost_tokens,
        least_document=int(rows.documents.min()) if len(rows.documents) else 0,
        greatest_document=int(rows.documents.max(initial=-1)),
        pieces_bytes=len(pieces),
        names_bytes=len(names),
    )


def _list_pieces(rows: _ShardRows, documents: Provenance) -> tuple[Pieces, list[list[str]]]:
    """Returns the pieces in the order of their documents, and the files that those lie in."""
    segments = rows.segments
    files = np.zeros_like(rows.documents)
    records = np.zeros_like(rows.documents)
    names = []
    for found in documents.records(rows.documents) if len(files) else ():
        names.append([found.name, found.unit])
        files[found.rows] = len(names)
        records[found.rows] = found.numbers
    pieces = Pieces(
        rows=segments.owners,
        places=concatenated_ranges(np.bincount(segments.owners)),
        documents=rows.documents,
        starts=rows.starts,
        stops=rows.starts + segments.lengths.max(axis=1),
        files=files,
        records=records,
    )
    order = np.lexsort([rows.starts, rows.ranks])
    return Pieces(*(column[order] for column in pieces)), names
