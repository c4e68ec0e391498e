"""A prepared folder as it is stored: its header, its shards and its manifest.

The header comes first and the manifest last. A shard is a safetensors file with a *head*, its
records in checksummed *pages*, and a *table* with a row for each record.
"""

import array
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from dethost.errors import DataError
from dethost.formats.prepared_schema import Feature, Schema, unpack_value
from dethost.planning.permutation import derive
from dethost.planning.state import check_version
from dethost.storage.files import FileSet, store_for
from dethost.storage.store import Ranges, redact_url, without_query
from dethost.util.vectors import Ints, UInt64s

# A file has the lowest version that has all of its fields.
VERSION = 2
HEADER = "dethost_header.json"
MANIFEST = "dethost_manifest.json"
# The bytes of the check that ends a page.
CHECK_BYTES = 4
# A row of the table has the record's start, its input, its dims, and a check.
START, INPUT, FIRST_DIM = range(3)
OTHER_COLUMNS = 3

_FIELDS_OF_VERSION_2 = frozenset(["pad_values", "outliers", "skipped", "rows"])
_HEAD_UNIT = 1024
# The most that the numbers of a `RowSummary` take there.
_ROW_SUMMARY_BYTES = 160
_USUAL_PAYLOAD = 1020
_MAX_PAYLOAD = 1 << 20
_BYTES_AT_ONCE = 1 << 20
_SPOOLED_AT_ONCE = 64 << 10


@dataclasses.dataclass(frozen=True)
class Header:
    """All that decides the shards.

    Attributes:
        version: The user's version of the function.
        source: The identity and the fingerprint of what is prepared.
        size: The number of inputs.
        files: A digest of the versions of the source's files, and one of all their bytes if those
            are few.
        run: How many inputs each shard is made from.
        samples: For some inputs, the index and a digest of what the function makes of it.
        payload: How many bytes of the records a page holds.
        pad_values: Those of packed rows that JSON cannot hold in `source`, as MessagePack in hex.
        rows: The layout of compact packed rows, if the records are such.
    """

    version: str | None
    source: dict[str, Any]
    size: int
    files: list[str | None]
    run: int
    features: list[Any]
    samples: list[list[Any]]
    payload: int
    pad_values: str | None = None
    rows: dict[str, Any] | None = None

    def fields(self) -> dict[str, Any]:
        return _without_unused(vars(self))

    @property
    def seal(self) -> str:
        return seal_of(self.fields())

    def all_pad_values(self) -> dict[str, Any] | None:
        if self.pad_values is None:
            return self.source.get("blanks")
        return {**self.source["blanks"], **unpack_value(bytes.fromhex(self.pad_values))}

    @property
    def shard_count(self) -> int:
        return -(-self.size // self.run)

    def inputs(self, shard: int) -> range:
        return range(shard * self.run, min((shard + 1) * self.run, self.size))

    def schema(self) -> Schema:
        return Schema(list(map(Feature.from_json, self.features)))


class Summary(NamedTuple):
    """What a shard's head and the manifest say of the shard.

    Attributes:
        size: The bytes of its records.
        least: The least value in each column of its dims.
        most: The greatest.
        outliers: The features of its outliers, if it has any.
        skipped: The index and the name of each damaged input that was left out, if any was.
        rows: For compact packed rows, a `RowSummary`.
    """

    examples: int
    size: int
    digest: str
    least: list[int]
    most: list[int]
    outliers: list[Any] | None = None
    skipped: list[Any] | None = None
    rows: list[Any] | None = None

    def fields(self) -> dict[str, Any]:
        return _without_unused(self._asdict())

    @property
    def head_size(self) -> int:
        """The bytes before the first page."""
        list_bytes = len(self.rows[0]) + _ROW_SUMMARY_BYTES if self.rows else 0
        if self.outliers or self.skipped:  # In the head, they are JSON within a JSON string.
            list_bytes += len(json.dumps(json.dumps([self.outliers, self.skipped])))
        return _head_size(len(self.least), list_bytes)

    @property
    def salt(self) -> int:
        """Goes into every check, so that a page or a row of another shard fails."""
        return int(self.digest[:16], 16)

    @property
    def table_bytes(self) -> int:
        return 8 * self.examples * (len(self.least) + OTHER_COLUMNS)

    def page_count(self, payload: int) -> int:
        return -(-self.size // payload)

    def check_size(self, path: str, size: int, payload: int) -> None:
        pages = (payload + CHECK_BYTES) * self.page_count(payload)
        expected = self.head_size + pages + self.table_bytes
        if size != expected:
            raise unusable(path, f"it has {size} bytes, and should have {expected}")


def is_prepared(place: str) -> bool:
    if without_query(place) != place:  # A signed address stands for one file.
        return False
    (version,) = store_for(place).stat_if_exists([os.path.join(place, HEADER)])
    return version is not None and not version.is_folder


class Folder:
    """Reads and creates a prepared folder's files. It never replaces one."""

    def __init__(self, place: str) -> None:
        self.place = place.rstrip("/") or "/"
        self.store = store_for(place)

    def __str__(self) -> str:
        return redact_url(self.place)

    def path(self, name: str) -> str:
        return os.path.join(self.place, name)

    def shard_path(self, header: Header, number: int) -> str:
        return f"{self.place}/shard-{number:05}-of-{header.shard_count:05}.safetensors"

    def header(self) -> Header | None:
        fields = self._read(HEADER)
        return None if fields is None else Header(**fields)

    def begin(self, header: Header) -> bool:
        """Writes the header. It returns False if there is one already."""
        return self._create(HEADER, header.fields())

    def manifest(self, header: Header) -> list[Summary] | None:
        fields = self._read(MANIFEST)
        if fields is None:
            return None
        if fields["header"] != header.seal:
            raise DataError(
                f"The manifest and the header in {self} are of two folders. Restore it."
            )
        return [Summary(**shard) for shard in fields["shards"]]

    def finish(self, header: Header, shards: list[Summary]) -> bool:
        """Writes the manifest. It returns False if there is one already."""
        fields = {"header": header.seal, "shards": [shard.fields() for shard in shards]}
        return self._create(MANIFEST, fields)

    def read_summaries(self, header: Header, numbers: Sequence[int]) -> list[Summary]:
        """Reads what finished shards say of themselves."""
        paths = [self.shard_path(header, number) for number in numbers]
        sizes = [version.size for version in self.store.stat(paths)]
        files = FileSet(self.store, paths, sizes)
        heads = files.heads(_head_size(header.schema().width))
        declared = [8 + int.from_bytes(head[:8], "little") for head in heads]
        for file, head in enumerate(heads):
            if len(head) < declared[file] <= sizes[file]:
                heads[file] = self.store.read(
                    Ranges.of(paths[file], sizes[file], [0], [declared[file]])
                )
        seal = header.seal
        summaries = []
        for number, path, size, head in zip(numbers, paths, sizes, heads, strict=True):
            try:
                fields = _unseal(json.loads(head[8:])["__metadata__"]["dethost"], path)
            except (ValueError, TypeError, KeyError, DataError):
                raise unusable(path, "its head is damaged") from None
            if (fields["header"], fields["number"]) != (seal, number):
                raise unusable(path, "it was written for another folder or under another name")
            summary = Summary(**fields["summary"])
            summary.check_size(path, size, header.payload)
            summaries.append(summary)
        return summaries

    def _read(self, name: str) -> dict[str, Any] | None:
        (content,) = self.store.read_optional([self.path(name)])
        return None if content is None else _unseal(content, self.path(name))

    def _create(self, name: str, fields: dict[str, Any]) -> bool:
        return self.store.create(self.path(name), [json.dumps(seal(fields)).encode() + b"\n"])


class ShardWriter:
    """Collects records in `spool`, since each page's check depends on the digest of them all."""

    def __init__(self, spool: IO[bytes], width: int) -> None:
        self._spool = spool
        self._width = width
        self._size = 0
        self._rows = array.array("q")
        self._digest = hashlib.sha256()
        self._unwritten = bytearray()

    def add(self, input: int, dims: list[int], record: bytes) -> None:
        self._rows.fromlist([self._size, input, *dims])
        self.append(record)

    def append(self, content: bytes) -> None:
        """Adds bytes to the pages. Those after the last record belong to none."""
        self._size += len(content)
        self._unwritten += content
        if len(self._unwritten) > _SPOOLED_AT_ONCE:
            self._flush()

    def summary(self) -> Summary:
        self._flush()
        digest = self._digest.copy()
        digest.update(self._rows)
        dims = self._table()[:, FIRST_DIM:]
        bounds = dims if len(dims) else np.zeros((1, self._width), np.int64)
        least = bounds.min(axis=0).tolist()
        most = bounds.max(axis=0).tolist()
        return Summary(len(dims), self._size, digest.hexdigest()[:32], least, most)

    def chunks(self, header: Header, number: int, summary: Summary) -> Iterator[bytes]:
        """Yields the shard's bytes."""
        yield _head(header, number, summary)
        self._spool.seek(0)
        payload = header.payload
        pages_at_once = _BYTES_AT_ONCE // payload
        for first in range(0, summary.page_count(payload), pages_at_once):
            content = self._spool.read(payload * pages_at_once)
            content += bytes(-len(content) % payload)
            pages = np.frombuffer(content, "<u4").reshape(-1, payload // 4)
            checks = page_checks([pages], summary.salt, first + np.arange(len(pages)))
            yield np.column_stack([pages, checks]).tobytes()
        table = self._table()
        checks = row_checks(table, summary.salt, np.arange(len(table)))
        yield np.column_stack([table, checks]).tobytes()

    def _flush(self) -> None:
        self._spool.write(self._unwritten)
        self._digest.update(self._unwritten)
        self._unwritten.clear()

    def _table(self) -> Ints:
        """Returns the table without its checks."""
        return np.frombuffer(self._rows, np.int64).reshape(-1, FIRST_DIM + self._width)


def _head(header: Header, number: int, summary: Summary) -> bytes:
    shape = [summary.page_count(header.payload), header.payload + CHECK_BYTES]
    table_at = shape[0] * shape[1]
    fields = seal({"header": header.seal, "number": number, "summary": summary.fields()})
    tensors = {
        "__metadata__": {"dethost": json.dumps(fields)},
        "pages": {"dtype": "U8", "shape": shape, "data_offsets": [0, table_at]},
        "table": {
            "dtype": "I64",
            "shape": [summary.examples, len(summary.least) + OTHER_COLUMNS],
            "data_offsets": [table_at, table_at + summary.table_bytes],
        },
    }
    size = summary.head_size - 8
    return size.to_bytes(8, "little") + json.dumps(tensors).encode().ljust(size)


def _head_size(width: int, list_bytes: int = 0) -> int:
    return -(-(1024 + 44 * width + list_bytes) // _HEAD_UNIT) * _HEAD_UNIT


def _without_unused(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in fields.items() if x is not None or k not in _FIELDS_OF_VERSION_2}


def payload_for(record_sizes: set[int]) -> int:
    """Packed rows of one size get a page each, since nobody reads a part of one."""
    size = max(record_sizes) if len(record_sizes) == 1 else 0
    return size if _USUAL_PAYLOAD < size <= _MAX_PAYLOAD and not size % 4 else _USUAL_PAYLOAD


def page_checks(parts: Sequence[np.ndarray], salts: Any, numbers: Ints) -> np.ndarray:
    """Returns the check of each page, whose payload is a row of each part, end to end."""
    checksums = [0] * len(numbers)
    for part in parts:
        checksums = list(map(google_crc32c.extend, checksums, part))
    checks: np.ndarray = np.array(checksums, np.uint32) ^ derive(salts, numbers).astype(np.uint32)
    return checks


def find_bad_pages(pages: np.ndarray, salts: UInt64s, numbers: Ints) -> np.ndarray:
    """Says which of these pages, given as rows of uint32, fail their check. It changes the checks.

    With its salt taken off, a valid page ends with its own CRC. All data that does so has the same
    CRC, so many pages are checked in one call.
    """
    pages[:, -1] ^= derive(salts, numbers).astype(np.uint32)
    expected = _checksums_of_valid_pages(pages[0, :-1].nbytes)
    at_once = len(expected) - 1
    is_bad = np.zeros(len(pages), bool)
    for first in range(0, len(pages), at_once):
        some = pages[first : first + at_once]
        if google_crc32c.value(some) != expected[len(some)]:
            is_bad[first : first + at_once] = [google_crc32c.value(x) != expected[1] for x in some]
    return is_bad


@functools.cache
def _checksums_of_valid_pages(payload: int) -> list[int]:
    """Returns the CRC of no page, of one, of two, and so on."""
    page = bytes(payload) + google_crc32c.value(bytes(payload)).to_bytes(CHECK_BYTES, "little")
    pages = [page] * (_BYTES_AT_ONCE // payload)
    return list(itertools.accumulate(pages, google_crc32c.extend, initial=0))


def row_checks(rows: Ints, salts: Any, numbers: Ints) -> Ints:
    """Returns the check of each of these rows of a table."""
    check: UInt64s = derive(salts, numbers)
    for column in rows.T:
        check = derive(check, column)
    return check.view(np.int64)


def unusable(path: str, cause: str) -> DataError:
    return DataError(
        f"{redact_url(path)} cannot be used: {cause}. Restore it, or delete it and call prepare "
        "again, which makes only what is missing."
    )


def seal_of(value: Any) -> str:
    """Returns a digest of a JSON value."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the format's version, and a digest by which an edit is noticed."""
    objects = [fields, fields.get("summary", {}), *fields.get("shards", [])]
    is_first = all(map(_FIELDS_OF_VERSION_2.isdisjoint, objects))
    versioned = {"format_version": 1 if is_first else VERSION, **fields}
    return {**versioned, "seal": seal_of(versioned)}


def _unseal(content: str | bytes, path: str) -> dict[str, Any]:
    damaged = DataError(f"{redact_url(path)} is damaged or was edited. Restore it.")
    try:
        fields = dict(json.loads(content))
        version = fields["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged from None
    if version != 1:
        check_version(f"prepared folder's file {redact_url(path)}", version, VERSION)
    if fields.pop("seal", None) != seal_of(fields):
        raise damaged
    del fields["format_version"]
    return fields
