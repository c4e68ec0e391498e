"""Packed rows in a prepared folder, stored without their segment ids and positions.

A row's record has its packed features, with integers in the narrowest dtype that holds those of the
shard, and for each length a *bitmap* of where the segments end. So a shard's rows have one size,
and reading one takes no table. After them stand the shard's `Pieces`, and the names of its files.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dethost.batching.columns import Columns, cast_lossless, wider
from dethost.batching.processors import Processor
from dethost.batching.raw import RawArrays, check_budget
from dethost.batching.rows import RowLayout, markers
from dethost.batching.slices import PackedFeatures
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import DataError
from dethost.formats.base import Facts, ShardFiles, ShardSet
from dethost.formats.block_cache import Blocks, Piece
from dethost.formats.prepared import PageReader, Prepared
from dethost.formats.prepared_folder import Header, seal_of, unusable
from dethost.formats.prepared_schema import Feature, dtype_named, pack_value, unpack_value
from dethost.formats.shards import Shard
from dethost.planning.packing import PackRules, Segments
from dethost.storage.store import Store
from dethost.util import trees
from dethost.util.vectors import Ints, UInt64s, cut, grouped, objects, starts_of

# What a record is to the pages and the table. Strings, which have no one size, stand apart.
_ARRAYS = Feature(("arrays",), "uint8", 1)
_STRINGS = Feature(("strings",), "value")
_OBJECT = np.dtype(object)


class RowSummary(NamedTuple):
    """What a shard's head and the manifest say of its rows.

    Attributes:
        dtypes: For each packed feature, the dtype of its values and the one that stores them, as
            in "int32:uint16 bool:bool".
        lost_tokens: The tokens that `overflow` has left out.
        least_document: The least index of a document that has a piece here.
        pieces_bytes: The size of its `Pieces`, which follow the rows.
        names_bytes: The size of the names of its files, which come last.
    """

    dtypes: str
    tokens: int
    lost_tokens: int
    least_document: int
    greatest_document: int
    pieces_bytes: int
    names_bytes: int


def _dtype_pairs(dtypes: str) -> list[list[str]]:
    return [pair.split(":") for pair in dtypes.split()]


class Pieces(NamedTuple):
    """The pieces of documents that a shard's rows hold, in the order of the documents.

    Attributes:
        rows: For each piece, its row in the shard.
        places: Its place among that row's pieces.
        documents: The index of the input that its document came from.
        starts: Its first token in the document.
        stops: Where it ends there.
        files: The input's file, counted from 1 among the shard's, or 0 if it has none.
        records: The input's line or row in that file.
    """

    rows: Ints
    places: Ints
    documents: Ints
    starts: Ints
    stops: Ints
    files: Ints
    records: Ints


def describe_layout(layout: RowLayout) -> dict[str, Any]:
    """Returns a layout as the header holds it."""
    rules = layout.rules
    features = [
        [list(path), _kind_of(spec), list(spec.item_shape) if spec.shape else None]
        for path, spec in layout.features.specs.items()
    ]
    return {
        "length": rules.length,
        "method": rules.method,
        "overflow": rules.overflow,
        "max_segments": rules.max_segments,
        "features": features,
        "values": pack_value(list(layout.fills)).hex(),
    }


def layout_of(described: dict[str, Any]) -> RowLayout:
    """Inverts `describe_layout`."""
    rules = PackRules.of(*map(described.get, ("length", "method", "overflow", "max_segments")))
    specs = {}
    for path, kind, item_shape in described["features"]:
        shape = () if item_shape is None else (None, *item_shape)
        dtype = _OBJECT if kind in ("text", "bytes") else dtype_named(kind)
        specs[tuple(path)] = ArraySpec(shape, dtype, str if kind == "text" else bytes)
    fills = unpack_value(bytes.fromhex(described["values"]))
    return RowLayout(PackedFeatures(specs, []), rules, fills)


def _kind_of(spec: ArraySpec) -> str:
    if spec.dtype != object:
        return spec.dtype.name
    return "text" if issubclass(spec.holds, str) else "bytes"


def record_features(layout: RowLayout) -> list[Feature]:
    """Returns the schema of the rows' records."""
    has_strings = any(spec.dtype == object for spec in layout.spec.specs)
    return [_ARRAYS, _STRINGS] if has_strings else [_ARRAYS]


def encode_rows(
    layout: RowLayout, count: int, segments: Segments, slices: Sequence[np.ndarray]
) -> Iterator[tuple[list[int], bytes]]:
    """Yields the dims and the record of each row. `layout` has the dtypes that store them."""
    packed = layout.packed(count, segments, slices)
    numbers = [x.reshape(count, -1).view(np.uint8) for x in packed if x.dtype != object]
    strings = [x for x in packed if x.dtype == object]
    columns = range(len(layout.rules.capacities))
    bitmaps = [_bitmaps(layout.rules, column, count, segments) for column in columns]
    for row, arrays in enumerate(np.hstack([*numbers, *bitmaps])):
        parts = [arrays.tobytes()]
        if strings:
            parts.append(pack_value([feature[row].tolist() for feature in strings]))
        yield list(map(len, parts)), b"".join(parts)


def _extra_bits(rules: PackRules) -> int:
    """A segment takes a bit for each token, and the last is set.

    With several lengths a segment may have no token of one, so it takes one bit more.
    """
    return int(len(rules.capacities) > 1)


def _bitmap_bytes(rules: PackRules, column: int) -> int:
    most_segments = rules.max_segments or sum(rules.capacities)
    return -(-(rules.capacities[column] + _extra_bits(rules) * most_segments) // 8)


def _bitmaps(rules: PackRules, column: int, count: int, segments: Segments) -> np.ndarray:
    widths = segments.lengths[:, column] + _extra_bits(rules)
    in_rows = np.bincount(segments.owners, widths, count).astype(np.int64)
    ends = widths.cumsum() - starts_of(in_rows)[segments.owners]
    bits = np.zeros((count, 8 * _bitmap_bytes(rules, column)), bool)
    bits[segments.owners, ends - 1] = True
    return np.packbits(bits, axis=1)


def _segments_in(bitmaps: np.ndarray, rules: PackRules) -> tuple[Ints, Ints]:
    """Returns each segment's row and length."""
    bits = np.unpackbits(bitmaps, axis=1).view(bool)
    ends = np.flatnonzero(bits) + 1
    owners = (ends - 1) // bits.shape[1]
    starts = np.maximum(np.append(0, ends[:-1]), owners * bits.shape[1])
    return owners, ends - starts - _extra_bits(rules)


def encode_trailer(pieces: Pieces, files: list[list[str]]) -> list[bytes]:
    """Returns what follows the rows. `files` has the name and the unit of each."""
    narrow = [column.astype(np.min_scalar_type(column.max(initial=0))) for column in pieces]
    return [pack_value(narrow), pack_value(files)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedRows(Prepared):
    """A prepared folder of packed rows.

    Attributes:
        layout: That of the rows, in dtypes that hold the values of all shards.
        layout_key: Stands for the layout where formats are compared.
        raw_dtypes: The dtypes in which the packed features are held until they are decoded.
    """

    layout: RowLayout = dataclasses.field(compare=False)
    layout_key: str
    raw_dtypes: tuple[np.dtype[Any], ...]

    @classmethod
    def of(
        cls, place: str, header: Header, shards: Sequence[Shard], columns: tuple[str, ...] | None
    ) -> "PreparedRows":
        assert header.rows is not None
        layout = layout_of(header.rows)
        variants = sorted({RowSummary(*shard.metadata.rows).dtypes for shard in shards})
        dtypes = []
        raw_dtypes = []
        for feature, spec in enumerate(layout.features.specs.values()):
            pairs = [_dtype_pairs(variant)[feature] for variant in variants]
            dtype, raw_dtype = _common_dtypes(spec.dtype, pairs)
            dtypes.append(dtype)
            raw_dtypes.append(raw_dtype)
        layout = layout.with_dtypes(dtypes)
        return cls(
            features=tuple(header.schema().features),
            widened=None,
            payload=header.payload,
            uniform_dims=None,
            place=place,
            header=header,
            columns=columns,
            layout=layout,
            layout_key=json.dumps(describe_layout(layout)),
            raw_dtypes=tuple(raw_dtypes),
        )

    @property
    def all_columns(self) -> list[Any]:
        return list(self.layout.spec.structure)

    @property
    def packs_inputs(self) -> bool:
        """Whether the inputs were documents. If not, they were rows that `pack` had made."""
        return "documents" not in (self.header.rows or ())

    @property
    def document_count(self) -> int:
        return int((self.header.rows or {}).get("documents", self.header.size))

    def open(self, files: ShardFiles) -> "RowReader":
        return RowReader(files, self)

    def decoder(self) -> Processor[Any]:
        return _Decoder(self.layout, self.columns)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        facts = super().facts(store, shards)
        has_strings = _STRINGS in self.features
        return dataclasses.replace(
            facts, runs_python=has_strings, pad_values=self.layout.pad_values
        )

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        digests = [shard.metadata.digest for shard in shards]
        return {"format": self.name, "content": seal_of([self.layout_key, digests])}

    def slicer(self, dataset: ShardSet[PageReader], rules: PackRules) -> None:
        return None


def _common_dtypes(
    sampled: np.dtype[Any], of_shards: Sequence[list[str]]
) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Returns the dtype of a feature's values, and a narrower one if that holds all stored ones."""
    features = [Feature((), name) for name, _ in of_shards]
    dtype = dtype_named(functools.reduce(Feature.widened, features, Feature((), sampled.name)).kind)
    stored = [dtype_named(name) for _, name in of_shards]
    if not stored or dtype.kind not in "iu":
        return dtype, dtype
    narrow = np.result_type(*stored)
    return dtype, narrow if _holds(dtype, narrow) else dtype


def _holds(dtype: np.dtype[Any], other: np.dtype[Any]) -> bool:
    """Whether a dtype holds every value of the other."""
    common = wider(dtype, other)
    return common is not None and common == dtype  # NumPy takes None for float64.


class RowReader(PageReader):
    """Gives an array for each packed feature, and then the bitmaps.

    Attributes:
        tokens: The real tokens in all rows.
    """

    def __init__(self, files: ShardFiles, format: PreparedRows) -> None:
        super().__init__(files, format)
        rules = format.layout.rules
        columns = range(len(rules.capacities))
        self._bitmap_dtypes = [np.dtype(np.uint8)] * len(columns)
        self._dtypes = [*format.raw_dtypes, *self._bitmap_dtypes]
        self._shapes: list[Any] = [x.shape for x in format.layout.spec.specs]
        self._shapes[len(format.raw_dtypes) :] = [(_bitmap_bytes(rules, x),) for x in columns]
        self._summaries = [RowSummary(*shard.metadata.rows) for shard in files.shards]
        self.tokens = sum(summary.tokens for summary in self._summaries)
        # Each shard's stored dtypes, as a place in a list of the distinct ones.
        stored = [summary.dtypes for summary in self._summaries]
        self._variants = list(dict.fromkeys(stored))
        self._variant_of = np.array(list(map(self._variants.index, stored)), np.int64)
        self._trailers = Blocks()

    def read(self, shards: Ints, records: Ints, max_bytes: float = math.inf) -> RawArrays:
        places = self.locate(shards, records)
        sizes = self._schema.sizes(places.dims)
        check_budget(sizes.sum(), max_bytes)
        found = self.stretches(shards, places.starts, sizes.sum(axis=1))
        is_valid = places.is_valid & found.is_valid
        valid = np.flatnonzero(is_valid)
        pairs = zip(self._shapes, self._dtypes, strict=True)
        arrays = [np.empty((len(records), *shape), dtype) for shape, dtype in pairs]
        for variant, among in grouped(self._variant_of[shards[valid]]):
            rows = valid[among]
            for number, values in self._numbers(found.content, found.starts[rows], variant):
                if len(rows) == len(records):
                    arrays[number] = values
                else:
                    arrays[number][rows] = values
        strings = [array for array in arrays if array.dtype == object]
        if strings:
            parts = cut(found.content, (found.starts + sizes[:, 0])[valid], sizes[valid, 1])
            for row, part in zip(valid, parts, strict=True):
                for array, values in zip(strings, unpack_value(part), strict=True):
                    array[row] = objects(values)
        return RawArrays(arrays, failures=self.failures(shards, records, is_valid))

    def _numbers(
        self, content: np.ndarray, starts: Ints, variant: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each array of numbers in the records that begin at `starts`, after its place."""
        dtypes = [dtype_named(name) for _, name in _dtype_pairs(self._variants[variant])]
        dtypes += self._bitmap_dtypes
        for number, (shape, dtype) in enumerate(zip(self._shapes, self._dtypes, strict=True)):
            if dtype.hasobject:
                continue
            size = math.prod(shape) * dtypes[number].itemsize
            stored = sliding_window_view(content, size)[starts].view(dtypes[number])
            starts = starts + size
            is_safe = _holds(dtype, stored.dtype)
            values = stored.astype(dtype, copy=False) if is_safe else cast_lossless(stored, dtype)
            if values is None:
                raise DataError(
                    f"A feature of the rows is {dtype} in some shards, and has {stored.dtype} "
                    "values in others that this would change. Give it one dtype, and prepare anew."
                )
            yield number, values.reshape(len(starts), *shape)

    def shards_around(self, document: int) -> list[int]:
        """Returns the shards that may hold a piece of a document."""
        least, most = self._document_bounds
        return list(np.flatnonzero((least <= document) & (document <= most)).tolist())

    @functools.cached_property
    def _document_bounds(self) -> Ints:
        bounds = [(x.least_document, x.greatest_document) for x in self._summaries]
        return np.reshape(bounds, (-1, 2)).T

    def pieces(self, shard: int) -> Pieces:
        return Pieces(*self._trailer(shard, 0))

    def file_names(self, shard: int) -> list[list[str]]:
        """Returns the name and the unit of each file that the shard's documents lie in."""
        return list(self._trailer(shard, 1))

    def _trailer(self, shard: int, part: int) -> Any:
        file = self.files.shards[shard]
        summary = self._summaries[shard]
        sizes = summary.pieces_bytes, summary.names_bytes

        def decode() -> Iterator[Piece]:
            start = file.metadata.size - sum(sizes[part:])
            found = self.stretches(np.array([shard]), np.array([start]), np.array([sizes[part]]))
            if not found.is_valid[0]:
                file.check_unchanged(self.files.store)
                raise unusable(file.path, "its list of segments is damaged")
            (content,) = cut(found.content, found.starts, np.array([sizes[part]]))
            yield Piece(unpack_value(content), len(content))

        return self._trailers.piece((shard, part), 0, decode)


class _Decoder(Processor[RawArrays]):
    """Widens the packed features, and rebuilds the markers from the bitmaps."""

    def __init__(self, layout: RowLayout, columns: Sequence[str] | None) -> None:
        self._layout = layout
        numbered = trees.unflatten(layout.spec.structure, range(len(layout.spec.specs)))
        chosen = {name: numbered[name] for name in columns or numbered}
        self._chosen = trees.leaves(chosen)
        specs = [layout.spec.specs[number] for number in self._chosen]
        self._spec = ExampleSpec(trees.structure_of(chosen), specs)

    @property
    def output_spec(self) -> ExampleSpec:
        return self._spec

    def run(self, raw: RawArrays, keys: UInt64s) -> Columns:
        rules = self._layout.rules
        fills = self._layout.fills
        arrays = [
            x.astype(fill.dtype, copy=False) for x, fill in zip(raw.values, fills, strict=False)
        ]
        for bitmaps, capacity in zip(raw.values[len(fills) :], rules.capacities, strict=True):
            arrays += markers(len(raw), *_segments_in(bitmaps, rules), capacity)
        return Columns(self._spec.structure, [arrays[number] for number in self._chosen])
