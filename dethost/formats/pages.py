"""A prepared shard: a safetensors file with records in checksummed pages, and a table of them."""

import array
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np

from dethost.batching.stored import Failure, Stored
from dethost.errors import DataError
from dethost.formats.manifest import Header, Summary, sealed, unsealed
from dethost.formats.shards import Shard, files_of
from dethost.planning.permutation import derive
from dethost.storage.filesets import FileSet, Tables
from dethost.storage.stores import Store, shown
from dethost.util.vectors import Ints, Words, objects

PAGE = 1024
_PAYLOAD = PAGE - 4
_PAGES_AT_ONCE, _SPOOLED_AT_ONCE = 1024, 64 << 10
# Beside the dims, a row of the table has the record's start, its input, and a check.
_OTHER_COLUMNS = 3
_MOST_SKIPPED_BYTES = 512 << 10


def _head_size(width: int) -> int:
    return -(-(1024 + 44 * width) // PAGE) * PAGE


def _page_count(summary: Summary) -> int:
    return -(-summary.size // _PAYLOAD)


def _table_size(summary: Summary) -> int:
    return 8 * summary.examples * (len(summary.least) + _OTHER_COLUMNS)


def file_size(summary: Summary) -> int:
    return _head_size(len(summary.least)) + PAGE * _page_count(summary) + _table_size(summary)


def _salt(summary: Summary) -> int:
    return int(summary.digest[:16], 16)


def _page_checks(payloads: np.ndarray, salts: Any, numbers: Ints) -> np.ndarray:
    """Salted, so that a page of another place or shard fails."""
    each = payloads.view(f"V{_PAYLOAD}")[:, 0]
    # A few at a time, which stay in the processor's cache.
    groups = (each[at : at + 64].tolist() for at in range(0, len(each), 64))
    found = map(google_crc32c.value, itertools.chain.from_iterable(groups))
    checksums = np.fromiter(found, np.uint32, len(each))
    checks: np.ndarray = checksums ^ derive(salts, numbers).astype(np.uint32)
    return checks


def _row_checks(rows: Ints, salts: Any, numbers: Ints) -> Ints:
    check: Words = derive(salts, numbers)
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
        return np.frombuffer(self._rows, np.int64).reshape(-1, self._width + _OTHER_COLUMNS - 1)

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
        for first in range(0, _page_count(summary), _PAGES_AT_ONCE):
            content = self._spool.read(_PAYLOAD * _PAGES_AT_ONCE)
            content += bytes(-len(content) % _PAYLOAD)
            words = np.frombuffer(content, "<u4").reshape(-1, _PAYLOAD // 4)
            checks = _page_checks(words, _salt(summary), first + np.arange(len(words)))
            yield np.column_stack([words, checks]).tobytes()
        table = self._table()
        checks = _row_checks(table, _salt(summary), np.arange(len(table)))
        yield np.column_stack([table, checks]).tobytes()


def _head(header: Header, number: int, summary: Summary) -> bytes:
    middle = PAGE * _page_count(summary)
    own = sealed({"header": header.seal, "number": number, "summary": summary._asdict()})
    tensors = {
        "__metadata__": {"dethost": json.dumps(own)},
        "pages": {"dtype": "U8", "shape": [middle // PAGE, PAGE], "data_offsets": [0, middle]},
        "table": {
            "dtype": "I64",
            "shape": [summary.examples, len(summary.least) + _OTHER_COLUMNS],
            "data_offsets": [middle, middle + _table_size(summary)],
        },
    }
    size = _head_size(len(summary.least)) - 8
    return size.to_bytes(8, "little") + json.dumps(tensors).encode().ljust(size)


def summaries(store: Store, header: Header, paths: dict[int, str]) -> list[Summary]:
    """Reads what finished shards, given by number, say of themselves."""
    sizes = [stamp.size for stamp in store.stamps(list(paths.values()))]
    heads = FileSet(store, list(paths.values()), sizes).heads(_head_size(header.schema().width))
    found, seal = [], header.seal
    for (number, path), size, head in zip(paths.items(), sizes, heads, strict=True):
        try:
            fields = unsealed(json.loads(head[8:])["__metadata__"]["dethost"], path)
        except (ValueError, TypeError, KeyError, DataError):
            raise unfit(path, "its head is damaged") from None
        if (fields["header"], fields["number"]) != (seal, number):
            raise unfit(path, "it was written for another folder or under another name")
        found.append(Summary(**fields["summary"]))
        check_size(path, size, found[-1])
    return found


def check_size(path: str, size: int, summary: Summary) -> None:
    if size != file_size(summary):
        raise unfit(path, f"it has {size} bytes, and should have {file_size(summary)}")


def unfit(path: str, cause: str) -> DataError:
    return DataError(
        f"{shown(path)} cannot be used: {cause}. Restore it, or delete it and call prepare again, "
        "which makes only what is missing."
    )


class PageReader:
    """Gives each record's bytes, and its dims."""

    def __init__(
        self, store: Store, shards: Sequence[Shard], header: Header, summaries: list[Summary]
    ) -> None:
        self._store, self._shards, self._files = store, shards, files_of(store, shards)
        self._schema = header.schema()
        self._origin = _head_size(self._schema.width)
        self._salts = np.array(list(map(_salt, summaries)), np.uint64)
        self._first_pages = np.cumsum([0, *map(_page_count, summaries)])
        origins = (self._origin + PAGE * np.diff(self._first_pages)).tolist()
        self._tables = Tables(self._files, origins, list(map(_table_size, summaries)))
        self._is_even = np.array([each.least == each.most for each in summaries], bool)
        self._least = np.array([each.least for each in summaries], np.int64)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._files.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> None:
        return None

    def rows(self, shards: Ints, records: Ints) -> tuple[Ints, np.ndarray]:
        """Returns rows of the table without their checks, and which of them are sound."""
        width = self._schema.width + _OTHER_COLUMNS
        rows = self._tables.take(shards, 8 * width * records, "<i8", width)
        is_sound = _row_checks(rows[:, :-1], self._salts[shards], records) == rows[:, -1]
        return rows[:, :-1] * is_sound[:, None], is_sound

    def places(self, shards: Ints, records: Ints) -> tuple[Ints, Ints, np.ndarray]:
        """Returns each record's start and dims, and whether those are sound."""
        dims, is_sound = self._least[shards], np.ones(len(shards), bool)
        starts = records * self._schema.sizes(dims).sum(axis=1)
        if (listed := ~self._is_even[shards]).any():
            rows, is_sound[listed] = self.rows(shards[listed], records[listed])
            starts[listed], dims[listed] = rows[:, 0], rows[:, 2:]
        return starts, dims, is_sound

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        starts, dims, is_sound = self.places(shards, records)
        lengths = self._schema.sizes(dims).sum(axis=1)
        if lengths.sum() > most_bytes:
            return None
        data, is_whole = self.cut(shards, starts, lengths)
        return Stored([objects(data), dims], self.damage(shards, records, is_sound & is_whole))

    def damage(self, shards: Ints, records: Ints, is_sound: np.ndarray) -> dict[int, Failure]:
        bad = np.flatnonzero(~is_sound)
        for shard in set(shards[bad].tolist()):
            self._shards[shard].check_unchanged(self._store)
        return {
            row: self._shards[shards[row]].damage(records[row], "its checksum fails")
            for row in bad.tolist()
        }

    def cut(self, shards: Ints, starts: Ints, lengths: Ints) -> tuple[list[bytes], np.ndarray]:
        """Returns stretches of the shards' records, and whether all pages of each are sound."""
        first, offsets = np.divmod(starts, _PAYLOAD)
        first += self._first_pages[shards]
        counts = np.where(lengths > 0, (offsets + lengths - 1) // _PAYLOAD + 1, 0)
        wanted = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
        if not len(wanted):
            return [b""] * len(shards), np.ones(len(shards), bool)
        wanted.sort()
        pages = wanted[np.append(True, wanted[1:] != wanted[:-1])]
        payloads, is_bad = self._payloads(pages, 3 * int(lengths.mean()))
        places = np.searchsorted(pages, first)
        begins, flat = places * _PAYLOAD + offsets, payloads.reshape(-1).data
        bounds = map(slice, begins.tolist(), (begins + lengths).tolist())
        bad_before = np.concatenate([[0], is_bad.cumsum()])
        is_whole = bad_before[places + counts] == bad_before[places]
        return list(map(bytes, map(flat.__getitem__, bounds))), is_whole

    def _payloads(self, pages: Ints, skipped: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns what these pages hold, and which fail their check."""
        shards = np.searchsorted(self._first_pages, pages, "right") - 1
        numbers = pages - self._first_pages[shards]
        starts, sizes = self._origin + PAGE * numbers, np.full(len(pages), PAGE)
        skipped = min(skipped, _MOST_SKIPPED_BYTES)
        content, stops = self._files.gather(shards, starts, sizes, skipped)
        words, own = np.frombuffer(content, "<u4").reshape(-1, PAGE // 4), stops // PAGE - 1
        payloads = words[own, :-1].view(np.uint8)
        return payloads, _page_checks(payloads, self._salts[shards], numbers) != words[own, -1]
