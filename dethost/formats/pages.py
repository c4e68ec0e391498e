"""A prepared shard: a safetensors file with records in checksummed pages, and a table of them."""

import array
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np

from dethost.errors import DataError
from dethost.formats.manifest import Header, Summary, sealed, unsealed
from dethost.planning.permutation import derive
from dethost.storage.files import FileSet
from dethost.storage.store import Store, redact_url
from dethost.util.vectors import Ints, UInt64s

CHECK, _HEAD_UNIT = 4, 1024
_USUAL_PAYLOAD, _LARGEST_PAYLOAD = 1020, 1 << 20
_BYTES_AT_ONCE, _SPOOLED_AT_ONCE = 1 << 20, 64 << 10
# Beside the dims, a row of the table has the record's start, its input, and a check.
OTHER_COLUMNS = 3


def head_size(width: int) -> int:
    return -(-(1024 + 44 * width) // _HEAD_UNIT) * _HEAD_UNIT


def payload_for(row_sizes: set[int]) -> int:
    """Packed rows of one size get a page each, since nobody reads a part of one."""
    size = max(row_sizes) if len(row_sizes) == 1 else 0
    return size if _USUAL_PAYLOAD < size <= _LARGEST_PAYLOAD and not size % 4 else _USUAL_PAYLOAD


def page_count(summary: Summary, payload: int) -> int:
    return -(-summary.size // payload)


def table_size(summary: Summary) -> int:
    return 8 * summary.examples * (len(summary.least) + OTHER_COLUMNS)


def salt(summary: Summary) -> int:
    return int(summary.digest[:16], 16)


def page_checks(parts: Sequence[np.ndarray], salts: Any, numbers: Ints) -> np.ndarray:
    """Each part has a row for each page. A salt makes a page of another place or shard fail."""
    checksums = [0] * len(numbers)
    for part in parts:
        checksums = list(map(google_crc32c.extend, checksums, part))
    checks: np.ndarray = np.array(checksums, np.uint32) ^ derive(salts, numbers).astype(np.uint32)
    return checks


@functools.cache
def _valid_checksums(payload: int) -> list[int]:
    """By the number of pages. A CRC is the same for all data that ends with its own CRC."""
    page = bytes(payload) + google_crc32c.value(bytes(payload)).to_bytes(CHECK, "little")
    pages = [page] * (_BYTES_AT_ONCE // payload)
    return list(itertools.accumulate(pages, google_crc32c.extend, initial=0))


def failing(words: np.ndarray, salts: UInt64s, numbers: Ints) -> np.ndarray:
    """Says which pages fail their check. It takes the salt off, and then checks many in one go."""
    words[:, -1] ^= derive(salts, numbers).astype(np.uint32)
    is_bad, sound = np.zeros(len(words), bool), _valid_checksums(words[0, :-1].nbytes)
    for first in range(0, len(words), len(sound) - 1):
        own = words[first : first + len(sound) - 1]
        if google_crc32c.value(own) != sound[len(own)]:
            is_bad[first : first + len(own)] = [google_crc32c.value(x) != sound[1] for x in own]
    return is_bad


def row_checks(rows: Ints, salts: Any, numbers: Ints) -> Ints:
    check: UInt64s = derive(salts, numbers)
    for column in rows.T:
        check = derive(check, column)
    return check.view(np.int64)


class ShardWriter:
    """Collects records in `spool`, since each page's check depends on the digest of them all."""

    def __init__(self, spool: IO[bytes], width: int) -> None:
        self._spool, self._width, self._size = spool, width, 0
        self._rows, self._digest = array.array("q"), hashlib.sha256()
        self._unwritten = bytearray()

    def add(self, input: int, dims: list[int], record: bytes) -> None:
        self._rows.fromlist([self._size, input, *dims])
        self._size += len(record)
        self._unwritten += record
        if len(self._unwritten) > _SPOOLED_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        self._spool.write(self._unwritten)
        self._digest.update(self._unwritten)
        self._unwritten.clear()

    def _table(self) -> Ints:
        return np.frombuffer(self._rows, np.int64).reshape(-1, self._width + OTHER_COLUMNS - 1)

    def summary(self) -> Summary:
        self._flush()
        digest, dims = self._digest.copy(), self._table()[:, 2:]
        digest.update(self._rows)
        bounds = dims if len(dims) else np.zeros((1, self._width), np.int64)
        least, most = bounds.min(axis=0).tolist(), bounds.max(axis=0).tolist()
        return Summary(len(dims), self._size, digest.hexdigest()[:32], least, most)

    def chunks(self, header: Header, number: int, summary: Summary) -> Iterator[bytes]:
        yield _head(header, number, summary)
        self._spool.seek(0)
        payload, at_once = header.payload, _BYTES_AT_ONCE // header.payload
        for first in range(0, page_count(summary, payload), at_once):
            content = self._spool.read(payload * at_once)
            content += bytes(-len(content) % payload)
            words = np.frombuffer(content, "<u4").reshape(-1, payload // 4)
            checks = page_checks([words], salt(summary), first + np.arange(len(words)))
            yield np.column_stack([words, checks]).tobytes()
        table = self._table()
        checks = row_checks(table, salt(summary), np.arange(len(table)))
        yield np.column_stack([table, checks]).tobytes()


def _head(header: Header, number: int, summary: Summary) -> bytes:
    shape = [page_count(summary, header.payload), header.payload + CHECK]
    middle = shape[0] * shape[1]
    own = sealed({"header": header.seal, "number": number, "summary": summary._asdict()})
    tensors = {
        "__metadata__": {"dethost": json.dumps(own)},
        "pages": {"dtype": "U8", "shape": shape, "data_offsets": [0, middle]},
        "table": {
            "dtype": "I64",
            "shape": [summary.examples, len(summary.least) + OTHER_COLUMNS],
            "data_offsets": [middle, middle + table_size(summary)],
        },
    }
    size = head_size(len(summary.least)) - 8
    return size.to_bytes(8, "little") + json.dumps(tensors).encode().ljust(size)


def summaries(store: Store, header: Header, paths: dict[int, str]) -> list[Summary]:
    """Reads what finished shards, given by number, say of themselves."""
    sizes = [stamp.size for stamp in store.stat(list(paths.values()))]
    heads = FileSet(store, list(paths.values()), sizes).heads(head_size(header.schema().width))
    found, seal = [], header.seal
    for (number, path), size, head in zip(paths.items(), sizes, heads, strict=True):
        try:
            fields = unsealed(json.loads(head[8:])["__metadata__"]["dethost"], path)
        except (ValueError, TypeError, KeyError, DataError):
            raise unfit(path, "its head is damaged") from None
        if (fields["header"], fields["number"]) != (seal, number):
            raise unfit(path, "it was written for another folder or under another name")
        found.append(Summary(**fields["summary"]))
        check_size(path, size, found[-1], header.payload)
    return found


def check_size(path: str, size: int, summary: Summary, payload: int) -> None:
    middle = (payload + CHECK) * page_count(summary, payload)
    if size != (due := head_size(len(summary.least)) + middle + table_size(summary)):
        raise unfit(path, f"it has {size} bytes, and should have {due}")


def unfit(path: str, cause: str) -> DataError:
    return DataError(
        f"{redact_url(path)} cannot be used: {cause}. Restore it, or delete it and call prepare again, "
        "which makes only what is missing."
    )
