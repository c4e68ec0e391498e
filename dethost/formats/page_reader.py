"""Reading the records of prepared shards, whole or in part."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dethost.batching.raw import Failure, Stored
from dethost.formats.manifest import Summary
from dethost.formats.pages import (
    CHECK,
    OTHER_COLUMNS,
    failing,
    head_size,
    page_checks,
    page_count,
    row_checks,
    salt,
    table_size,
)
from dethost.formats.schema import Feature, Schema
from dethost.formats.shards import Shard, files_of
from dethost.storage.files import Tables
from dethost.storage.store import Store
from dethost.util.vectors import Ints, cut, objects

_ALIGNMENT = 64
_MOST_SKIPPED_BYTES = 512 << 10


class PageReader:
    """Gives each record's bytes, and its dims."""

    def __init__(
        self,
        store: Store,
        shards: Sequence[Shard],
        features: Sequence[Feature],
        payload: int,
        by_path: Mapping[str, Summary],
    ) -> None:
        self._store, self._shards, self._files = store, shards, files_of(store, shards)
        self._schema, summaries = Schema(features), [by_path[shard.path] for shard in shards]
        self._origin = head_size(self._schema.width)
        self._salts = np.array(list(map(salt, summaries)), np.uint64)
        self._payload, self._page = payload, payload + CHECK
        self._first_pages = np.cumsum([0, *(page_count(each, payload) for each in summaries)])
        origins = (self._origin + self._page * np.diff(self._first_pages)).tolist()
        self._tables = Tables(self._files, origins, list(map(table_size, summaries)))
        self._is_even = np.array([each.least == each.most for each in summaries], bool)
        self._least = np.array([each.least for each in summaries], np.int64)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._files.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> None:
        return None

    def rows(self, shards: Ints, records: Ints) -> tuple[Ints, np.ndarray]:
        """Returns rows of the table without their checks, and which of them are sound."""
        width = self._schema.width + OTHER_COLUMNS
        rows = self._tables.take(shards, 8 * width * records, "<i8", width)
        is_valid = row_checks(rows[:, :-1], self._salts[shards], records) == rows[:, -1]
        return rows[:, :-1] * is_valid[:, None], is_valid

    def places(self, shards: Ints, records: Ints) -> tuple[Ints, Ints, np.ndarray]:
        """Returns each record's start and dims, and whether those are sound."""
        dims, is_valid = self._least[shards], np.ones(len(shards), bool)
        starts = records * self._schema.sizes(dims).sum(axis=1)
        if (listed := ~self._is_even[shards]).any():
            rows, is_valid[listed] = self.rows(shards[listed], records[listed])
            starts[listed], dims[listed] = rows[:, 0], rows[:, 2:]
        return starts, dims, is_valid

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        starts, dims, is_valid = self.places(shards, records)
        lengths = self._schema.sizes(dims).sum(axis=1)
        if lengths.sum() > most_bytes:
            return None
        flat, begins, is_whole = self.stretches(shards, starts, lengths)
        failures = self.damage(shards, records, is_valid & is_whole)
        return Stored([objects(cut(flat, begins, lengths)), dims], failures)

    def read_even(self, shards: Ints, records: Ints, features: Sequence[int]) -> Stored:
        """Reads records of one size in any order. Each feature comes as a matrix of bytes."""
        sizes = self._schema.sizes(self._least[shards[:1]])[0]
        size, offsets = int(sizes.sum()), sizes.cumsum() - sizes
        if size == self._payload:
            parts, is_whole = self._whole_pages(shards, records, np.append(sizes, CHECK))
            arrays = [parts[n] for n in features]
        else:
            flat, begins, is_whole = self.stretches(shards, records * size, 0 * records + size)
            arrays = [sliding_window_view(flat, sizes[n])[begins + offsets[n]] for n in features]
        return Stored(arrays, self.damage(shards, records, is_whole))

    def _whole_pages(
        self, shards: Ints, numbers: Ints, sizes: Ints
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Reads each part of the pages straight into its matrix. The last part is the check."""
        room = -(-sizes * len(numbers) // _ALIGNMENT) * _ALIGNMENT
        content, heads = np.empty(room.sum(), np.uint8), room.cumsum() - room
        starts = (self._origin + self._page * numbers)[:, None] + sizes.cumsum() - sizes
        offsets = heads + np.arange(len(numbers))[:, None] * sizes
        wanted = shards.repeat(len(sizes)), starts.ravel(), np.tile(sizes, len(numbers))
        self._files.scatter(*wanted, content, offsets.ravel())
        *parts, checks = (
            content[head : head + size * len(numbers)].reshape(-1, size)
            for head, size in zip(heads, sizes, strict=True)
        )
        return parts, page_checks(parts, self._salts[shards], numbers) == checks.view("<u4")[:, 0]

    def damage(self, shards: Ints, records: Ints, is_valid: np.ndarray) -> dict[int, Failure]:
        bad = np.flatnonzero(~is_valid)
        for shard in set(shards[bad].tolist()):
            self._shards[shard].check_unchanged(self._store)
        return {
            row: self._shards[shards[row]].damage(records[row], "its checksum fails")
            for row in bad.tolist()
        }

    def stretches(
        self, shards: Ints, starts: Ints, lengths: Ints
    ) -> tuple[np.ndarray, Ints, np.ndarray]:
        """Returns bytes that hold all of them, where each begins there, and which are sound."""
        first, offsets = np.divmod(starts, self._payload)
        first += self._first_pages[shards]
        counts = np.where(lengths > 0, (offsets + lengths - 1) // self._payload + 1, 0)
        wanted = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
        if not len(wanted):
            return np.zeros(0, np.uint8), 0 * starts, np.ones(len(shards), bool)
        wanted.sort()
        pages = wanted[np.append(True, wanted[1:] != wanted[:-1])]
        payloads, is_bad = self._payloads(pages, 3 * int(lengths.mean()))
        places = np.searchsorted(pages, first)
        bad_before = np.concatenate([[0], is_bad.cumsum()])
        is_whole = bad_before[places + counts] == bad_before[places]
        return payloads.reshape(-1), places * self._payload + offsets, is_whole

    def _payloads(self, pages: Ints, skipped: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns what these pages hold, and which fail their check."""
        shards = np.searchsorted(self._first_pages, pages, "right") - 1
        numbers = pages - self._first_pages[shards]
        starts, sizes = self._origin + self._page * numbers, np.full(len(pages), self._page)
        skipped = min(skipped, _MOST_SKIPPED_BYTES)
        content, stops = self._files.gather_array(shards, starts, sizes, skipped)
        words = content.view("<u4").reshape(-1, self._page // 4)
        if len(words) > len(pages):
            words = words[stops // self._page - 1]
        is_bad = failing(words, self._salts[shards], numbers)
        return np.ascontiguousarray(words[:, :-1]).view(np.uint8), is_bad
