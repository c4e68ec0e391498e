"""Parquet: what the footers say, and the rows of each group, decoded in pieces.

pyarrow takes a while to import, so it is loaded on first use.
"""

import base64
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from absl import logging

from dethost.batching.columns import Columns, column_of, holds_only
from dethost.batching.copying import copy_example
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import RawArrays, RawBatch, RawRecords, check_budget
from dethost.errors import ArgumentError, DataError
from dethost.formats import arrow_columns
from dethost.formats.base import Description, Facts, Format, ShardFiles, ShardReader
from dethost.formats.block_cache import Blocks, BlockStats, Piece
from dethost.formats.discovery import NUMBERED, SIGNATURE_BYTES, refuse_other_content
from dethost.formats.index import map_in_task
from dethost.formats.shards import LocalCopies, Shard, digest, file_set
from dethost.storage.files import StoreFile
from dethost.storage.store import Store, changed, unreadable
from dethost.util.arguments import format_list
from dethost.util.lazy import pa, pq
from dethost.util.threads import map_on_threads
from dethost.util.vectors import Ints, UInt64s, runs

MAX_GROUP_BYTES = 16 << 30

_MAGIC = b"PAR1"
_FOOTERS_AT_ONCE = 64
_GROUPS_AT_ONCE = 16
_PIECE_BYTES = 2 << 20
_PIECE_ROWS = 4096
# A parsed footer takes about this many times its bytes.
_PARSED_FOOTER_FACTOR = 8
_TFDS_COLUMN = "data"
_UNSUPPORTED = re.compile("not (yet )?(implemented|supported)|crypt", re.IGNORECASE)

# A shard's number, and some of its rows as a record batch.
_Part: TypeAlias = tuple[int, Any]


class Footer(NamedTuple):
    """What is kept of a footer, as a shard's metadata. The whole of it can take megabytes.

    Attributes:
        length: Its bytes.
        groups: The number of row groups.
        decoded: The bytes of the chosen columns, decompressed.
    """

    length: int
    digest: str
    groups: int
    decoded: int


@dataclasses.dataclass(frozen=True)
class Parquet(Format["ParquetReader"]):
    """`types` has the Arrow type in which each chosen column comes, from whichever file."""

    name = "parquet"
    suffix = rf"\.(parquet|parq|pq){NUMBERED}(\.gzip|\.snappy)?"
    unit = "row"

    types: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def for_tfds(cls) -> "Parquet":
        return _TfdsParquet(types={_TFDS_COLUMN: pa.large_binary()})

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        footers = zip(shards, _read_footers(store, shards), strict=True)
        return [_describe_file(shard, raw, self.columns) for shard, raw in footers]

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        columns = _CommonColumns(self.columns)
        # By stored schema, the places of the chosen columns.
        chosen: dict[str, list[int]] = {}
        counted = []
        for shard in shards:
            (rows, length, digest, groups, largest, sizes), text = shard.metadata
            if rows and text not in chosen:
                schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
                chosen[text] = columns.add(shard, schema)
            if largest > MAX_GROUP_BYTES:  # It may be that of all columns.
                _refuse_large_groups(shard, *self.describe(store, [shard], is_stored=False))
            decoded = sum(map(sizes.__getitem__, chosen[text])) if rows else 0
            counted.append(shard.counted(rows, Footer(length, digest, groups, decoded)))
        return dataclasses.replace(self, types=columns.types()), counted

    def open(self, files: ShardFiles) -> "ParquetReader":
        return ParquetReader(files, self.types)

    def decoder(self) -> Processor[Any]:
        return _Decoder(self.types)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        decoded = sum(shard.metadata.decoded for shard in shards)
        groups = sum(shard.metadata.groups for shard in shards)
        rows = sum(shard.length for shard in shards)
        return dataclasses.replace(
            super().facts(store, shards),
            example_bytes=decoded / max(rows, 1),
            runs_python=not _Decoder(self.types).is_flat,
            block_stats=BlockStats(decoded, rows / max(groups, 1)),
        )

    def content_digests(self, store: Store, shards: Sequence[Shard]) -> list[str]:
        return [shard.metadata.digest for shard in shards]


class _RowGroups:
    """Where a file's row groups begin, and in pieces of how many rows each is decoded.

    Attributes:
        rows: The rows of each group.
        stored: The bytes of each group's chosen columns.
        decoded: By group and column, the bytes once decompressed, or 0 if it is not chosen.
    """

    def __init__(self, metadata: Any, schema: Any, columns: Any) -> None:
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self.rows = np.array([group.num_rows for group in groups], np.int64)
        self.stored = np.zeros(len(groups), np.int64)
        self.decoded = np.zeros((len(groups), len(schema)), np.int64)
        for leaf, field in _leaves_of(schema, columns):
            for number, group in enumerate(groups):
                chunk = group.column(leaf)
                self.stored[number] += chunk.total_compressed_size
                self.decoded[number, field] += chunk.total_uncompressed_size
        self.starts = np.concatenate([[0], self.rows.cumsum()])
        self.row_bytes = np.maximum(self.decoded.sum(axis=1), 1) / np.maximum(self.rows, 1)
        self.piece_rows = np.clip(_PIECE_BYTES // self.row_bytes, 1, _PIECE_ROWS).astype(np.int64)

    def group_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.starts, rows, "right") - 1


class ParquetReader(ShardReader):
    """Gives an array for each column. Row groups are decoded in pieces, into the block cache."""

    def __init__(self, files: ShardFiles, types: Mapping[str, Any]) -> None:
        super().__init__(files)
        self._types = types
        self._blocks = Blocks()
        self._groups: dict[int, _RowGroups] = {}

    def _row_groups(self, shard: int) -> _RowGroups:
        if shard not in self._groups:
            self._groups[shard] = self._load_row_groups(shard)
        return self._groups[shard]

    def _load_row_groups(self, shard: int) -> _RowGroups:
        with self.files.guard.over_local([shard]), _translate_errors(self.files.shards[shard]):
            metadata = self._cached_metadata(shard)
            return _RowGroups(metadata, _schema_of(metadata), self._types)

    def _cached_metadata(self, shard: int) -> Any:
        return self._blocks.piece((shard, "footer"), 0, lambda: self._metadata(shard))

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        new = [shard for shard, _ in runs(shards) if shard not in self._groups]
        map_in_task(self._row_groups, new, self.files.store)
        total = 0.0
        for shard, rows in runs(shards):
            groups = self._row_groups(shard)
            total += groups.row_bytes[groups.group_of(records[rows])].sum()
        return int(total)

    def block_start(self, shard: int, record: int) -> int:
        groups = self._row_groups(shard)
        return int(groups.starts[groups.group_of(np.array([record]))[0]])

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawBatch:
        check_budget(self.stored_bytes(shards, records) or 0, max_bytes)
        # Also what is cached, so that a changed file is an error however small it is.
        with self.files.guard.over_local(shards):
            parts = []
            bytes_read = 0
            for shard, part in self._all_parts(shards, records, max_bytes):
                # A footer tells nothing of how far a dictionary's values expand.
                bytes_read += part.nbytes if len(part) > 1 else 0
                check_budget(bytes_read, max_bytes)
                parts.append((shard, part))
            try:
                return self._convert([part for _, part in parts])
            except (pa.ArrowException, ValueError, OverflowError):
                for shard, part in parts:  # To name the file.
                    with _translate_errors(self.files.shards[shard]):
                        self._convert([part])
                raise

    def _all_parts(self, shards: Ints, records: Ints, max_bytes: float) -> Iterator[_Part]:
        groups = [
            self._parts(shard, group, records[rows][in_group])
            for shard, rows in runs(shards)
            for group, in_group in runs(self._row_groups(shard).group_of(records[rows]))
        ]
        # pyarrow waits for each request. Reads with a budget are tasks, which overlap anyway.
        if self.files.store.is_remote and max_bytes == math.inf and len(groups) > 1:
            groups = list(map(iter, map_on_threads(list[_Part], groups, _GROUPS_AT_ONCE)))
        return itertools.chain.from_iterable(groups)

    def _parts(self, shard: int, group: int, records: Ints) -> Iterator[_Part]:
        """Yields these rows of one group, as a record batch for each piece that they lie in."""
        layout = self._row_groups(shard)
        pieces, places = np.divmod(records - layout.starts[group], layout.piece_rows[group])
        decode = functools.partial(self._pieces, shard, group)
        for number, rows in runs(pieces):
            piece = self._blocks.piece((shard, group), number, decode)
            wanted = places[rows]
            is_run = wanted[-1] - wanted[0] < len(wanted)
            yield shard, piece.slice(wanted[0], len(wanted)) if is_run else piece.take(wanted)

    def _convert(self, parts: list[Any]) -> RawBatch:
        columns = []
        for column in pa.Table.from_batches(parts).columns:
            # Text needs no copy to be joined, since each string is made apart anyway.
            joined = (
                column if arrow_columns.is_text(column.type) else pa.concat_arrays(column.chunks)
            )
            columns.append(arrow_columns.values_of(joined))
        values, nulls = zip(*columns, strict=True)
        return RawArrays(list(values), np.stack(nulls, axis=1))

    def _pieces(self, shard: int, group: int) -> Iterator[Piece]:
        """The result holds nothing of this reader, so that the cache goes when the reader does."""
        metadata = self._cached_metadata(shard)
        layout = self._row_groups(shard)
        file, read_bytes = self._open_file(shard)
        plan = _GroupPlan(group, layout.piece_rows[group], layout.stored[group], read_bytes)
        return _decode_group(self.files.shards[shard], file, metadata, self._types, plan)

    def _metadata(self, shard: int) -> Iterator[Piece]:
        """Reads a footer, and yields it parsed."""
        file = self.files.shards[shard]
        (raw,) = file_set(self.files.store, [file]).tails(file.metadata.length)
        if digest(raw) != file.metadata.digest:
            raise changed(file.path)
        yield Piece(_parse_footer(raw), _PARSED_FOOTER_FACTOR * len(raw))

    def _open_file(self, shard: int) -> tuple[Any, int]:
        """Returns a shard as pyarrow can read it, and how many bytes to read at a time."""
        guard = functools.partial(self.files.guard.over, [shard])
        stored = self.files.shards[shard]
        file = StoreFile(self.files.store, stored.path, stored.size, guard)
        return file, file.read_size


@dataclasses.dataclass(frozen=True)
class _TfdsParquet(Parquet):
    """TFDS's shards, with a serialized example in each row of one column."""

    has_columns = False
    unit = "record"

    def open(self, files: ShardFiles) -> ParquetReader:
        return _TfdsReader(files, self.types)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        return Format.facts(self, store, shards)


class _TfdsReader(ParquetReader):
    """There is no survey, so a footer is read on first use. A remote shard is copied whole."""

    def __init__(self, files: ShardFiles, types: Mapping[str, Any]) -> None:
        super().__init__(files, types)
        self._copies = LocalCopies(files.store, files.shards)

    def stored_bytes(self, shards: Ints, records: Ints) -> None:
        return None

    def block_start(self, shard: int, record: int) -> int:
        return record

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawBatch:
        # Local shards are all checked at once, so a cut one fails every host at its first step.
        if not self.files.store.is_remote and len(self._groups) < len(self.files.shards):
            for shard in range(len(self.files.shards)):
                self._row_groups(shard)
        return super().read_sorted(shards, records, max_bytes)

    def _load_row_groups(self, shard: int) -> _RowGroups:
        file = self.files.shards[shard]
        with self.files.guard.over_local([shard]):
            (piece,) = self._metadata(shard)
        groups = _RowGroups(piece.value, schema=[], columns=None)
        if groups.starts[-1] != file.length:
            raise file.miscounted(groups.starts[-1])
        # Each group is one piece, since one that is half read would keep its file open.
        groups.piece_rows = np.maximum(groups.rows, 1)
        return groups

    def _metadata(self, shard: int) -> Iterator[Piece]:
        stored = self.files.shards[shard]
        file, _ = self._open_file(shard)
        with file, _translate_errors(stored, f" (it should hold {stored.length} records)"):
            metadata = pq.read_metadata(file)
        yield Piece(metadata, _PARSED_FOOTER_FACTOR * metadata.serialized_size)

    def _open_file(self, shard: int) -> tuple[Any, int]:
        with _translate_errors(self.files.shards[shard]):
            return self._copies.open(shard, pa.OSFile), _PIECE_BYTES

    def _convert(self, parts: list[Any]) -> RawBatch:
        data, nulls = arrow_columns.values_of(pa.Table.from_batches(parts)[_TFDS_COLUMN])
        if nulls.any():
            raise ValueError("a row group lacks records")
        return RawRecords(data)


class _GroupPlan(NamedTuple):
    """How to decode one row group."""

    number: int
    piece_rows: int
    stored_bytes: int
    read_bytes: int


def _decode_group(
    shard: Shard, file: Any, metadata: Any, types: Mapping[str, Any], plan: _GroupPlan
) -> Iterator[Piece]:
    with _translate_errors(shard):
        reader = _open(
            file,
            metadata,
            buffer_size=min(plan.read_bytes, max(int(plan.stored_bytes), 1024)),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        leaves = _leaves_of(reader.schema_arrow, types)
        buffer_bytes = min(int(plan.stored_bytes), plan.read_bytes * len(leaves))
        left = metadata.row_group(plan.number).num_rows
        held: list[Any] = []
        stored = set(reader.schema_arrow.names)
        names = [name for name in types if name in stored]
        for batch in reader.iter_batches(plan.piece_rows, [plan.number], names, use_threads=False):
            columns = [_column_of(shard, batch, name, kind) for name, kind in types.items()]
            held.append(pa.RecordBatch.from_arrays(columns, list(types)))
            # pyarrow may end a batch early, as where a dictionary changes.
            while left and sum(map(len, held)) >= min(plan.piece_rows, left):
                count = min(plan.piece_rows, left)
                if len(held) > 1:
                    held = pa.Table.from_batches(held).combine_chunks().to_batches()
                piece = held[0].slice(0, count)
                held = [held[0].slice(count)] if len(held[0]) > count else []
                left -= count
                size = piece.get_total_buffer_size() + 1024
                yield Piece(piece, size, buffer_bytes + 2 * size if left else 0)
        raise ValueError(f"row group {plan.number} lacks {left} rows")


def _column_of(shard: Shard, batch: Any, name: str, kind: Any) -> Any:
    if batch.schema.get_field_index(name) < 0:
        return pa.nulls(len(batch), kind)
    column = batch.column(name)
    # Text is checked when it becomes `str`.
    column.validate(full=not pa.types.is_string(column.type))
    try:
        return arrow_columns.in_type(column, kind)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"The column {name!r} of {shard} has a value that would change in "
            f"{arrow_columns.type_name(kind)}, the type that it shares with the other files "
            f"({error}). {arrow_columns.READ_APART}"
        ) from None


class _Decoder(Processor[RawArrays]):
    def __init__(self, types: Mapping[str, Any]) -> None:
        self._names = list(types)
        self._are_vectors = [arrow_columns.is_vector(kind) for kind in types.values()]
        self.is_flat = all(
            arrow_columns.is_number(kind)
            or arrow_columns.is_text(kind)
            or arrow_columns.is_vector(kind)
            for kind in types.values()
        )

    def run(self, raw: RawArrays, keys: UInt64s) -> Processed:
        assert raw.nulls is not None
        pairs = list(zip(raw.values, self._are_vectors, strict=True))
        vectors = (values for values, is_vector in pairs if is_vector)
        # A vector that holds a None is a list, and no array.
        if (
            self.is_flat
            and not raw.nulls.any()
            and all(holds_only(x, (np.ndarray,)) for x in vectors)
        ):
            columns = [column_of(list(x)) if is_vector else x for x, is_vector in pairs]
            return Columns(dict.fromkeys(self._names, 0), columns)
        rows = zip(*map(arrow_columns.to_list, raw.values, raw.nulls.T), strict=True)
        return [copy_example(dict(zip(self._names, row, strict=True))) for row in rows]


class _CommonColumns:
    """Finds the type that each chosen column has in common, in the files so far."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self._columns = columns
        self._labels: dict[str, Any] = {}
        # Each file's chosen columns as one struct, with the first file that has just those.
        self._rows: dict[Any, Shard] = {}
        self._all_names: dict[str, None] = {}

    def add(self, shard: Shard, schema: Any) -> list[int]:
        """Takes a schema of plain types, and returns the places of the chosen columns in it."""
        self._all_names.update(dict.fromkeys(schema.names))
        names = self._columns or schema.names
        places = [place for place, name in enumerate(schema.names) if name in names]
        chosen = [(schema[place].name, schema[place].type) for place in places]
        types = dict(chosen)
        if len(types) < len(chosen):
            repeated = max(types, key=schema.names.count)
            raise DataError(
                f"{shard} has several columns named {repeated!r}. Leave them out with columns=."
            )
        self._rows.setdefault(pa.struct(chosen), shard)
        for name, classes in json.loads(schema.metadata[b"labels"]).items():
            if name in types and self._labels.setdefault(name, classes) != classes:
                raise DataError(
                    f"The labels in {name!r} stand for {classes!r:.100} in {shard}, but for "
                    f"{self._labels[name]!r:.100} in the files before it. Make a source of each "
                    "kind, map their labels, and concatenate them."
                )
        return places

    def types(self) -> dict[str, Any]:
        if not self._rows:
            return {}
        for name in self._columns or ():
            if name not in self._all_names:
                self._refuse_unknown(name)
        lacking: dict[str, Shard] = {}
        types = {
            field.name: field.type for field in arrow_columns.common_type(self._rows, (), lacking)
        }
        if lacking:
            logging.warning(
                "What only some of the files have is None in the others: %s. If a column was "
                "renamed, choose both names, and join them with map.",
                format_list(
                    (f"{shard} lacks {name!r}" for name, shard in lacking.items()), limit=3
                ),
            )
        return {name: types[name] for name in self._columns or types}

    def _refuse_unknown(self, name: str) -> None:
        first = next(iter(self._rows.values()))
        message = f"{first} has no column {name!r}. The files have only {list(self._all_names)}."
        if f"/{name}=" in first.path:
            message += (
                " A partition's folder is no column: make a source of each, and add it with map."
            )
        raise ArgumentError(message)


def _class_labels(schema: Any, columns: Sequence[str]) -> dict[str, Any]:
    """Returns the names of the classes in each column, as Hugging Face lists them."""
    with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {x: features[x]["names"] for x in columns if "names" in features.get(x, ())}
    return {}


def _describe_file(shard: Shard, raw: bytes, columns: Sequence[str] | None) -> Description:
    with _translate_errors(shard):
        metadata = _parse_footer(raw)
        schema = _schema_of(metadata)
        groups = _RowGroups(metadata, schema, columns)
        labels = json.dumps(_class_labels(schema, columns or schema.names))
        plain = pa.schema(
            [(x.name, arrow_columns.plain_type(x.type)) for x in schema], {"labels": labels}
        )
    rows = sum(groups.rows.tolist())
    # Some writers leave the file's own count at 0.
    if (groups.rows < 0).any() or metadata.num_rows not in (0, rows) or rows > 2**48:
        raise DataError(
            f"The footer of {shard} claims {metadata.num_rows} rows, and its row groups {rows}. "
            "Restore it, or if its writer has miscounted, write it again with pyarrow."
        )
    largest = int(groups.decoded.sum(axis=1).max(initial=0))
    sizes = groups.decoded.sum(axis=0).tolist()
    values = [rows, len(raw), digest(raw), len(groups.rows), largest, sizes]
    return Description(values, sys.intern(base64.b64encode(plain.serialize()).decode()))


def _read_footers(store: Store, shards: Sequence[Shard]) -> Iterator[bytes]:
    for start in range(0, len(shards), _FOOTERS_AT_ONCE):
        some = shards[start : start + _FOOTERS_AT_ONCE]
        files = file_set(store, some)
        tails = zip(some, files.tails(8), strict=True)
        lengths = np.array([_footer_length(store, shard, tail) for shard, tail in tails])
        yield from files.cut(np.arange(len(some)), files.sizes - lengths, lengths)


def _footer_length(store: Store, shard: Shard, tail: bytes) -> int:
    length = int.from_bytes(tail[:4], "little") + len(tail)
    if tail[4:] == _MAGIC and length + len(_MAGIC) <= shard.size:
        return length
    (head,) = file_set(store, [shard]).heads(SIGNATURE_BYTES)
    refuse_other_content(shard.path, head, "Parquet", "Decompress or convert it.")
    if tail[4:] == b"PARE":
        raise DataError(f"{shard} is encrypted, and dethost has no keys. Write a plain copy.")
    raise DataError(
        f"{shard} has no footer: it is cut, still being written, or no Parquet. Restore it."
    )


def _parse_footer(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


def _schema_of(metadata: Any) -> Any:
    return _open(pa.BufferReader(b""), metadata).schema_arrow


def _refuse_large_groups(shard: Shard, description: Description) -> None:
    *_, largest, _ = description.values
    if largest > MAX_GROUP_BYTES:
        raise DataError(
            f"A row group of {shard} decodes to {largest} bytes, and the limit is "
            f"{MAX_GROUP_BYTES >> 30} GiB. Write smaller row groups, or choose fewer columns."
        )


def _open(file: Any, metadata: Any, **options: Any) -> Any:
    # In nanoseconds, Spark's times before 1677 or after 2262 would wrap around.
    return pq.ParquetFile(file, metadata=metadata, coerce_int96_timestamp_unit="us", **options)


def _leaves_of(schema: Any, columns: Any) -> list[tuple[int, int]]:
    """Numbers the stored columns of these fields, or all with None, and the field of each."""
    fields = list(schema)
    owners = [n for n, field in enumerate(fields) for _ in range(_leaf_count(field.type))]
    return [x for x in enumerate(owners) if columns is None or fields[x[1]].name in columns]


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


@contextlib.contextmanager
def _translate_errors(shard: Shard, note: str = "") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        hint = "If it is damaged, restore it."
        if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(str(error)):
            hint = "It uses what this pyarrow cannot read. Upgrade that, or write it another way."
        detail = f"{str(error).strip().rstrip('.')}{note}. {hint}"
        raise unreadable(shard.path, OSError(detail)) from error
