"""Reading a prepared folder: whole records, and slices of them for about their own bytes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging
from numpy.lib.stride_tricks import sliding_window_view

from dethost.batching.failures import RowError
from dethost.batching.processors import ArrayDecoder, Processor, examples_of, no_keys
from dethost.batching.raw import RawArrays, RawBatch, RawRecords, check_budget
from dethost.batching.slices import (
    PACK_TYPES,
    FeatureSpecs,
    PackedFeatures,
    Slicer,
    Slices,
    describe_unequal,
)
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import DataError, ExampleError
from dethost.formats import prepared_folder as stored
from dethost.formats.base import Facts, Format, ShardFiles, ShardReader, ShardSet
from dethost.formats.prepared_folder import CHECK_BYTES, Folder, Header, Summary
from dethost.formats.prepared_schema import (
    NONE,
    TEXT_ERRORS,
    Feature,
    OutlierDecoder,
    RecordDecoder,
    Schema,
    columns_of,
    merge_features,
)
from dethost.formats.shards import Shard, collector_paused, unmeasurable
from dethost.planning.packing import PackRules
from dethost.storage.files import Tables
from dethost.storage.store import Store
from dethost.util.arguments import format_list
from dethost.util.trees import Path
from dethost.util.vectors import Ints, cut, end_to_end, objects, starts_of

_ALIGNMENT = 64
# A remote request also fetches a gap of up to this many average reads, and this many bytes.
_MAX_SKIPPED_READS = 3
_MAX_SKIPPED_BYTES = 512 << 10


@collector_paused()
def list_shards(folder: Folder) -> tuple[Header, list[Shard]]:
    """Returns a finished folder's header, and its shards as the manifest has counted them."""
    header = folder.header()
    summaries = folder.manifest(header) if header else None
    if header is None or summaries is None:
        raise DataError(
            f"{folder} is not finished, since it has no manifest. Call prepare again, which goes "
            "on where it was."
        )
    paths = [folder.shard_path(header, number) for number in range(len(summaries))]
    shards = []
    for path, version, summary in zip(paths, folder.store.stat(paths), summaries, strict=True):
        summary.check_size(path, version.size, header.payload)
        shards.append(Shard(path, summary.examples, version, metadata=summary))
    skipped = describe_skipped(summaries)
    if skipped:
        logging.warning("%s was prepared without %s.", folder, skipped)
    return header, shards


def describe_skipped(summaries: Sequence[Summary]) -> str:
    """Counts and names the damaged inputs that were left out. It is empty if there are none."""
    skipped = [each for summary in summaries for each in summary.skipped or ()]
    if not skipped:
        return ""
    names = format_list((f"index {index} ({name})" for index, name in skipped), limit=10)
    return f"{len(skipped)} damaged {'input' if len(skipped) == 1 else 'inputs'}: {names}"


def _dim_bounds(shards: Sequence[Shard]) -> list[list[int]]:
    """Returns the least and the greatest dims of each shard that has records."""
    summaries: list[Summary] = [shard.metadata for shard in shards if shard.length]
    return [dims for summary in summaries for dims in (summary.least, summary.most)]


@dataclasses.dataclass(frozen=True)
class Prepared(Format["PageReader"]):
    """What `prepare` writes. A shard's metadata is its `Summary`.

    Attributes:
        widened: The features of all examples, if some are outliers.
        uniform_dims: The dims of every record, if all have the same.
        place: The folder.
    """

    name = "prepared"
    is_mergeable = True

    features: tuple[Feature, ...]
    widened: tuple[Feature, ...] | None
    payload: int
    uniform_dims: tuple[int, ...] | None
    place: str = dataclasses.field(compare=False)
    header: Header = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls, place: str, header: Header, shards: Sequence[Shard], columns: tuple[str, ...] | None
    ) -> "Prepared":
        features = tuple(header.schema().features)
        unusual = [Feature.from_json(x) for shard in shards for x in shard.metadata.outliers or ()]
        widened = merge_features([*features, *unusual]) if unusual else None
        bounds = set(map(tuple, _dim_bounds(shards)))
        uniform_dims = bounds.pop() if len(bounds) == 1 else None
        return cls(features, widened, header.payload, uniform_dims, place, header, columns=columns)

    @property
    def all_columns(self) -> list[Any]:
        """The examples' top-level keys."""
        return columns_of(self.widened or self.features)

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema(self.features)

    @functools.cached_property
    def record_decoder(self) -> RecordDecoder:
        return RecordDecoder(self.schema, self.columns)

    def _array_spec(self) -> ExampleSpec | None:
        """Describes examples that are arrays of one shape each, as packed rows are."""
        if self.uniform_dims is None or min(self.uniform_dims) <= 0:
            return None
        specs = []
        for number in self.record_decoder.chosen:
            feature = self.features[number]
            if not feature.is_array:
                return None
            shape = self.uniform_dims[self.schema.dims_of(number)][: feature.rank]
            specs.append(ArraySpec(shape, self.schema.dtypes[number]))
        return ExampleSpec(self.record_decoder.structure, specs)

    def open(self, files: ShardFiles) -> "PageReader":
        spec = self._array_spec()
        return PageReader(files, self) if spec is None else _ArrayReader(files, self, spec)

    def decoder(self) -> Processor[Any]:
        if self.widened:
            return OutlierDecoder(self.schema, self.widened, self.columns)
        spec = self._array_spec()
        return self.record_decoder if spec is None else ArrayDecoder(spec)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        total = sum(shard.metadata.size for shard in shards)
        # No files are named, since the identity covers all of the content.
        return Facts(
            is_remote=store.is_remote,
            example_bytes=total / max(sum(shard.length for shard in shards), 1),
            runs_python=bool(self.widened) or not self.record_decoder.is_flat,
            pad_values=self.header.all_pad_values(),
        )

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        digests = [shard.metadata.digest for shard in shards]
        return {"format": self.name, "content": stored.seal_of([self.header.features, digests])}

    def fingerprint(self, store: Store, shards: Sequence[Shard]) -> dict[str, Any]:
        return {"columns": self.columns and list(self.columns)}

    def slicer(self, dataset: ShardSet["PageReader"], rules: PackRules) -> Slicer | None:
        """Returns None where only a scan of the examples can tell what goes into rows."""
        if self.widened:
            return None
        specs = self._packable_specs(dataset.listed, rules)
        values = [n for n in self.record_decoder.chosen if self.features[n].kind == "value"]
        if rules.names is None and any(self._hides_sequence(dataset, n) for n in values):
            return None
        if specs is None:
            return None
        features = PackedFeatures.among(specs, rules)
        if features.lacking(rules):
            return None
        return _PreparedSlicer(dataset, self.schema, features, rules)

    def _packable_specs(self, shards: Sequence[Shard], rules: PackRules) -> FeatureSpecs | None:
        """Translates the schema for `pack`, with each array's shape from the bounds of its dims."""
        bounds = np.array(_dim_bounds(shards) or [[0] * self.schema.width])
        specs: dict[Path, ArraySpec | None] = {}
        for number in self.record_decoder.chosen:
            feature = self.features[number]
            least = bounds[:, self.schema.dims_of(number)].min(axis=0)
            most = bounds[:, self.schema.dims_of(number)].max(axis=0)
            is_regular = least[0] != NONE and (least[1:] == most[1:]).all()
            if feature.kind == "value" or not is_regular:
                if feature.rank or rules.max_segments:
                    return None
                specs[feature.path] = None
            elif feature.is_array:
                shape = (None, *least[1:].tolist()) if feature.rank else ()
                specs[feature.path] = ArraySpec(shape, self.schema.dtypes[number])
            else:
                holds = str if feature.kind == "text" else bytes
                specs[feature.path] = ArraySpec((), np.dtype(object), holds)
        return specs

    def _hides_sequence(self, dataset: ShardSet["PageReader"], feature: int) -> bool:
        """Whether the largest value of a MessagePack feature holds a sequence of numbers."""
        if not len(dataset):
            return False
        dim = self.schema.dims_of(feature).start
        shards = dataset.files.shards
        shard = int(np.argmax([x.metadata.most[dim] if x.length else NONE - 1 for x in shards]))
        records = np.arange(shards[shard].length)
        numbers = np.full_like(records, shard)
        largest = dataset.reader.locate(numbers, records).dims[:, dim].argmax()
        raw = dataset.reader.read_sorted(numbers[:1], records[[largest]], math.inf)
        if raw.failures:
            raise DataError(raw.failures[0].problem)
        (example,) = examples_of(self.record_decoder.run(raw, no_keys(1)))
        prefix = self.features[feature].path
        for path, value in PACK_TYPES.features(example):
            spec = PACK_TYPES.type_of(path, value) if path[: len(prefix)] == prefix else None
            if spec and spec.shape and np.size(value):
                return True
        return False


class _Places(NamedTuple):
    """Where records begin among their shard's payloads, their dims, and whether those are valid."""

    starts: Ints
    dims: Ints
    is_valid: np.ndarray


class _Stretches(NamedTuple):
    """Bytes that hold some stretches, where each begins there, and whether its pages are valid."""

    content: np.ndarray
    starts: Ints
    is_valid: np.ndarray


class PageReader(ShardReader):
    """Gives each record's bytes and its dims. Every page and row that it reads is verified."""

    def __init__(self, files: ShardFiles, format: Prepared) -> None:
        super().__init__(files)
        summaries: list[Summary] = [shard.metadata for shard in files.shards]
        self._schema = format.schema
        self._payload = format.payload
        self._page_bytes = format.payload + CHECK_BYTES
        self._pages_at = np.array([summary.head_size for summary in summaries], np.int64)
        self._salts = np.array([summary.salt for summary in summaries], np.uint64)
        # Pages are numbered through all shards.
        self._first_pages = np.cumsum([0, *(x.page_count(format.payload) for x in summaries)])
        tables_at = self._pages_at + self._page_bytes * np.diff(self._first_pages)
        self._tables = Tables(files.ranges, tables_at.tolist(), [x.table_bytes for x in summaries])
        self._is_uniform = np.array([x.least == x.most for x in summaries], bool)
        self._least_dims = np.array([summary.least for summary in summaries], np.int64)

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        places = self.locate(shards, records)
        sizes = self._schema.sizes(places.dims).sum(axis=1)
        check_budget(sizes.sum(), max_bytes)
        found = self.stretches(shards, places.starts, sizes)
        failures = self.failures(shards, records, places.is_valid & found.is_valid)
        data = objects(cut(found.content, found.starts, sizes))
        return RawRecords(data, places.dims, failures=failures)

    def input_of(self, shard: int, record: int) -> int:
        """Returns the index of the input that a record was made from."""
        rows, is_valid = self._table_rows(np.array([shard]), np.array([record]))
        if not is_valid[0]:
            raise stored.unusable(self.files.shards[shard].path, "its table is damaged")
        return int(rows[0, stored.INPUT])

    def locate(self, shards: Ints, records: Ints) -> _Places:
        """Looks records up. Where all of a shard's have one size, its table is not needed."""
        is_listed = ~self._is_uniform[shards]
        if len(shards) and is_listed.all():
            rows, is_valid = self._table_rows(shards, records)
            return _Places(rows[:, stored.START], rows[:, stored.FIRST_DIM :], is_valid)
        dims = self._least_dims[shards]
        starts = records * self._schema.sizes(dims).sum(axis=1)
        is_valid = np.ones(len(shards), bool)
        if is_listed.any():
            listed = self.locate(shards[is_listed], records[is_listed])
            starts[is_listed], dims[is_listed], is_valid[is_listed] = listed
        return _Places(starts, dims, is_valid)

    def _table_rows(self, shards: Ints, records: Ints) -> tuple[Ints, np.ndarray]:
        """Returns rows without their checks, and which are valid. The others are zeros."""
        width = self._schema.width + stored.OTHER_COLUMNS
        rows = self._tables.take(shards, 8 * width * records, "<i8", width)
        is_valid = stored.row_checks(rows[:, :-1], self._salts[shards], records) == rows[:, -1]
        rows[~is_valid] = 0
        return rows[:, :-1], is_valid

    def stretches(self, shards: Ints, starts: Ints, lengths: Ints) -> _Stretches:
        """Reads stretches of the shards' payloads, in any order, and each page once."""
        first_pages, offsets = np.divmod(starts, self._payload)
        first_pages += self._first_pages[shards]
        counts = np.where(lengths > 0, (offsets + lengths - 1) // self._payload + 1, 0)
        heads = starts_of(counts)
        wanted = np.arange(counts.sum()) + (first_pages - heads).repeat(counts)
        if not len(wanted):
            nothing = np.zeros(0, np.uint8)
            return _Stretches(nothing, np.zeros_like(starts), np.ones(len(shards), bool))
        wanted.sort()
        pages = wanted[np.append(True, wanted[1:] != wanted[:-1])]
        max_gap = min(_MAX_SKIPPED_READS * int(lengths.mean()), _MAX_SKIPPED_BYTES)
        payloads, is_bad = self._read_pages(pages, max_gap)
        places = np.searchsorted(pages, first_pages)
        bad_before = np.concatenate([[0], is_bad.cumsum()])
        is_valid = bad_before[places + counts] == bad_before[places]
        return _Stretches(payloads.reshape(-1), places * self._payload + offsets, is_valid)

    def _read_pages(self, pages: Ints, max_gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the payloads of ascending pages, and which fail their check."""
        shards = np.searchsorted(self._first_pages, pages, "right") - 1
        numbers = pages - self._first_pages[shards]
        starts = self._pages_at[shards] + self._page_bytes * numbers
        sizes = np.full(len(pages), self._page_bytes)
        content, stops = self.files.ranges.gather_array(shards, starts, sizes, max_gap)
        found = content.view("<u4").reshape(-1, self._page_bytes // 4)
        if len(found) > len(pages):  # Gaps were fetched too.
            found = found[stops // self._page_bytes - 1]
        is_bad = stored.find_bad_pages(found, self._salts[shards], numbers)
        return np.ascontiguousarray(found[:, :-1]).view(np.uint8), is_bad

    def failures(self, shards: Ints, records: Ints, is_valid: np.ndarray) -> list[RowError]:
        """Calls the records that are not valid damaged, unless their file has changed."""
        rows = np.flatnonzero(~is_valid)
        for shard in set(shards[rows].tolist()):
            self.files.shards[shard].check_unchanged(self.files.store)
        return [
            self.files.shards[shards[row]].damage(row, records[row], "its checksum fails")
            for row in rows.tolist()
        ]


class _ArrayReader(PageReader):
    """Reads records of one size straight into an array for each feature, in any order."""

    def __init__(self, files: ShardFiles, format: Prepared, spec: ExampleSpec) -> None:
        super().__init__(files, format)
        self._specs = spec.specs
        self._chosen = format.record_decoder.chosen
        (self._sizes,) = format.schema.sizes(np.array([format.uniform_dims]))
        self._record_bytes = int(self._sizes.sum())

    def read(self, shards: Ints, records: Ints, max_bytes: float = math.inf) -> RawBatch:
        check_budget(len(records) * self._record_bytes, max_bytes)
        if self._record_bytes == self._payload:
            matrices, is_valid = self._read_whole_pages(shards, records)
        else:
            matrices, is_valid = self._read_across_pages(shards, records)
        arrays = [
            matrix.view(spec.dtype).reshape(len(records), *spec.shape or ())
            for matrix, spec in zip(matrices, self._specs, strict=True)
        ]
        return RawArrays(arrays, failures=self.failures(shards, records, is_valid))

    def _read_across_pages(
        self, shards: Ints, records: Ints
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns a matrix of bytes for each chosen feature, and which records are valid."""
        lengths = np.full_like(records, self._record_bytes)
        found = self.stretches(shards, records * self._record_bytes, lengths)
        offsets = starts_of(self._sizes)
        matrices = [
            sliding_window_view(found.content, self._sizes[feature])[
                found.starts + offsets[feature]
            ]
            for feature in self._chosen
        ]
        return matrices, found.is_valid

    def _read_whole_pages(self, shards: Ints, pages: Ints) -> tuple[list[np.ndarray], np.ndarray]:
        """Does the same where a record is a page, and reads each feature into its place."""
        sizes = np.append(self._sizes, CHECK_BYTES)
        matrix_bytes = -(-sizes * len(pages) // _ALIGNMENT) * _ALIGNMENT
        matrices_at = starts_of(matrix_bytes)
        content = np.empty(matrix_bytes.sum(), np.uint8)
        starts = (self._pages_at[shards] + self._page_bytes * pages)[:, None] + starts_of(sizes)
        offsets = matrices_at + np.arange(len(pages))[:, None] * sizes
        lengths = np.tile(sizes, len(pages))
        files = shards.repeat(len(sizes))
        self.files.ranges.scatter(files, starts.ravel(), lengths, content, offsets.ravel())
        *matrices, checks = (
            content[start : start + size * len(pages)].reshape(-1, size)
            for start, size in zip(matrices_at, sizes, strict=True)
        )
        expected = stored.page_checks(matrices, self._salts[shards], pages)
        return [matrices[feature] for feature in self._chosen], expected == checks.view("<u4")[:, 0]


class _PreparedSlicer(Slicer):
    """Takes lengths from the tables, and reads only the pages that a slice lies in."""

    def __init__(
        self,
        dataset: ShardSet[PageReader],
        schema: Schema,
        features: PackedFeatures,
        rules: PackRules,
    ) -> None:
        self._dataset = dataset
        self._schema = schema
        self._rules = rules
        self.features = features
        numbers = {feature.path: number for number, feature in enumerate(schema.features)}
        self._numbers = [numbers[path] for path in features.specs]
        self._length_columns = features.length_columns(rules)
        # For each sequence, the dim that is its length.
        self._length_dims = {x: schema.dims_of(numbers[x]).start for x in features.sequences}

    def lengths(self, indices: Ints) -> Ints:
        reader = self._dataset.reader
        shards, records = self._dataset.shard_map.locate(indices)
        places = reader.locate(shards, records)
        if not places.is_valid.all():
            raise unmeasurable(reader.failures(shards, records, places.is_valid)[0])
        if self._rules.names is not None:
            return places.dims[:, [self._length_dims[name,] for name in self._rules.names]]
        lengths: Ints = places.dims[:, list(self._length_dims.values())]
        is_unequal = (lengths != lengths[:, :1]).any(axis=1)
        if is_unequal.any():
            row = is_unequal.argmax()
            by_path = dict(zip(self._length_dims, lengths[row].tolist(), strict=True))
            place = self._dataset.shard_map.describe(indices[row])
            raise ExampleError(f"At index {indices[row]} ({place}): {describe_unequal(by_path)}.")
        return lengths[:, :1]

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        reader = self._dataset.reader
        shards, records = self._dataset.shard_map.locate(indices)
        places = reader.locate(shards, records)
        begins, sizes = self._byte_ranges(places, starts, lengths)
        wanted = np.where(places.is_valid, sizes, 0)
        found = reader.stretches(np.tile(shards, len(sizes)), begins.ravel(), wanted.ravel())
        is_valid = places.is_valid & found.is_valid.reshape(sizes.shape).all(axis=0)
        content = found.content
        offsets = found.starts.reshape(sizes.shape)
        if not is_valid.all():  # Those slices are taken from zeros.
            offsets[:, ~is_valid] = len(content)
            content = np.append(content, np.zeros(sizes.max(), np.uint8))
        columns = []
        for feature, spec in enumerate(self.features.specs.values()):
            column = self._length_columns[feature]
            count = len(indices) if column is None else int(lengths[:, column].sum())
            columns.append(_decode_slices(content, offsets[feature], sizes[feature], count, spec))
        return Slices(columns, reader.failures(shards, records, is_valid))

    def _byte_ranges(self, places: _Places, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Returns where each slice begins and its bytes, with a row for each packed feature."""
        whole = self._schema.sizes(places.dims)
        begins = (places.starts[:, None] + whole.cumsum(axis=1) - whole)[:, self._numbers].T
        sizes = whole[:, self._numbers].T
        for feature, spec in enumerate(self.features.specs.values()):
            column = self._length_columns[feature]
            if column is not None:
                item_bytes = math.prod(spec.item_shape) * spec.dtype.itemsize
                begins[feature] += starts * item_bytes
                sizes[feature] = lengths[:, column] * item_bytes
            elif spec.dtype != object:
                sizes[feature] = spec.dtype.itemsize
        return begins, sizes


def _decode_slices(
    content: np.ndarray, starts: Ints, sizes: Ints, count: int, spec: ArraySpec
) -> np.ndarray:
    if spec.dtype != object:
        return end_to_end(content, starts, sizes).view(spec.dtype).reshape(count, *spec.item_shape)
    parts = cut(content, starts, sizes)
    if issubclass(spec.holds, str):
        return objects([part.decode(errors=TEXT_ERRORS) for part in parts])
    return objects(parts)
