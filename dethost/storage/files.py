"""Choosing the store for a path."""

import contextlib
import io
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from dethost.errors import ArgumentError
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, is_url, redact_url
from dethost.util import threads
from dethost.util.vectors import Ints


def refuse_chain(path: str) -> None:
    if is_url(path) and (inner := re.search(r".*::([A-Za-z][\w+.-]+://.*)", path)):
        raise ArgumentError(
            f"{redact_url(path)} chains file systems with '::', which dethost does not support. Give "
            f"a plain URL such as {redact_url(inner[1])}, or copy the files to a local folder."
        )


def store_for(path: str) -> Store:
    if not is_url(path):
        return LocalStore()
    refuse_chain(path)
    from dethost.storage.remote import RemoteStore

    return RemoteStore(path)


_LONGEST_REQUEST = 8 << 20
# A remote request also fetches a gap of up to this many average ranges, and this many bytes.
_MOST_SKIPPED_RANGES = 3
_MOST_SKIPPED_BYTES = 512 << 10
_SKIPPED_IN_TABLES = 16 << 10
_MOST_TABLE_BYTES_IN_MEMORY = 64 << 20
# Places that are this close on average, as in a pass over all lengths, are read as one range.
_DENSE = 2


class FileSet:
    """Files with the sizes that they had at first. Ranges are asked for file by file."""

    def __init__(self, store: Store, paths: Sequence[str], sizes: Sequence[int]) -> None:
        self.store, self.paths, self.sizes = store, paths, np.array(sizes, np.int64)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        if isinstance(self.store, LocalStore):
            return self.store.kept_open()
        return contextlib.nullcontext()

    def gather(
        self, files: Ints, starts: Ints, lengths: Ints, skipped: int = 0
    ) -> tuple[bytes, Ints]:
        """Reads ranges that are not empty. Returns the bytes, and where each range ends in them."""
        ranges, stops = self._merged(files, starts, lengths, skipped)
        return self.store.read(ranges), stops

    def gather_array(
        self, files: Ints, starts: Ints, lengths: Ints, skipped: int = 0
    ) -> tuple[np.ndarray, Ints]:
        """Does the same, into an array of bytes that the caller may change."""
        ranges, stops = self._merged(files, starts, lengths, skipped)
        # Unlike bytes, this is not cleared first, and gets huge pages.
        content = np.empty(stops[-1], np.uint8)
        if not self._read_into(ranges, content, ranges.lengths.cumsum() - ranges.lengths):
            content.data[:] = self.store.read(ranges)
        return content, stops

    def scatter(
        self, files: Ints, starts: Ints, lengths: Ints, target: np.ndarray, offsets: Ints
    ) -> None:
        """Reads ranges that come in any order, each to its offset in an array of bytes."""
        order = np.lexsort([starts, files])
        if not len(order := order[lengths[order] > 0]):
            return
        files, starts, lengths, offsets = (x[order] for x in (files, starts, lengths, offsets))
        if self._read_into(Ranges(self.paths, self.sizes, files, starts, lengths), target, offsets):
            return
        content, stops = self.gather(files, starts, lengths)
        source, places = memoryview(content), target.data
        for offset, stop, length in np.column_stack([offsets, stops, lengths]).tolist():
            places[offset : offset + length] = source[stop - length : stop]

    def joined(self, files: Ints, starts: Ints, lengths: Ints) -> np.ndarray:
        """Returns the bytes of ranges that come in any order, end to end."""
        content = np.empty(lengths.sum(), np.uint8)
        self.scatter(files, starts, lengths, content, lengths.cumsum() - lengths)
        return content

    def _read_into(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> bool:
        return isinstance(self.store, LocalStore) and self.store.read_into(ranges, target, offsets)

    def _merged(
        self, files: Ints, starts: Ints, lengths: Ints, skipped: int
    ) -> tuple[Ranges, Ints]:
        gaps = starts[1:] - starts[:-1] - lengths[:-1]
        widest = 0
        if self.store.is_remote:
            widest = min(_MOST_SKIPPED_RANGES * int(lengths.mean() + 1), _MOST_SKIPPED_BYTES)
            widest = max(widest, skipped)
        begins = np.ones(len(starts), bool)
        begins[1:] = (gaps < 0) | (gaps > widest) | (files[1:] != files[:-1])
        begins[1:] |= starts[1:] // _LONGEST_REQUEST != starts[:-1] // _LONGEST_REQUEST
        spans = lengths.copy()
        spans[1:] += np.where(begins[1:], 0, gaps)
        heads = np.flatnonzero(begins)
        sizes = np.add.reduceat(spans, heads)
        ranges = Ranges(self.paths, self.sizes, files[heads], starts[heads], sizes)
        return ranges, spans.cumsum()

    def cut(self, files: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        """Returns the bytes of each range."""
        stops, content = np.zeros(len(files), np.int64), b""
        if (real := lengths > 0).any():
            content, stops[real] = self.gather(files[real], starts[real], lengths[real])
        bounds = map(slice, (stops - lengths).tolist(), stops.tolist())
        return list(map(content.__getitem__, bounds))

    def heads(self, most: int) -> list[bytes]:
        files = np.arange(len(self.paths))
        return self.cut(files, np.zeros_like(files), np.minimum(self.sizes, most))

    def tails(self, most: int) -> list[bytes]:
        lengths = np.minimum(self.sizes, most)
        return self.cut(np.arange(len(self.paths)), self.sizes - lengths, lengths)


class Tables:
    """A stretch of each file, in which places are counted. Small ones are held in memory."""

    def __init__(self, files: FileSet, origins: Sequence[int], lengths: Sequence[int]) -> None:
        self._files, self._bases = files, np.cumsum([0, *lengths])
        self._origins = np.array(origins, np.int64)
        self._is_held = np.zeros(len(lengths), bool)
        small = self._bases[-1] <= _MOST_TABLE_BYTES_IN_MEMORY
        self._memory = np.empty(self._bases[-1], np.uint8) if small else None
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def take(self, files: Ints, starts: Ints, dtype: str, count: int = 1) -> np.ndarray:
        """Returns `count` numbers from each place, in any order, as the rows of an array."""
        width, places = np.dtype(dtype).itemsize * count, self._bases[files] + starts
        if not len(places):
            return np.zeros((0, count), dtype)
        if self._memory is not None:
            self._hold(files, self._memory)
            content = self._memory
        elif np.ptp(files) == 0 and (span := np.ptp(starts)) <= _DENSE * width * len(starts):
            lowest = self._origins[files[:1]] + starts.min()
            read, _ = self._files.gather(files[:1], lowest, np.array([span + width]))
            content, places = np.frombuffer(read, np.uint8), starts - starts.min()
        else:
            distinct, first, back = np.unique(places, return_index=True, return_inverse=True)
            widths = np.full(len(distinct), width)
            files, starts = files[first], self._origins[files[first]] + starts[first]
            read, stops = self._files.gather(files, starts, widths, _SKIPPED_IN_TABLES)
            content, places = np.frombuffer(read, np.uint8), (stops - width)[back]
        windows = np.ndarray((len(content) - width + 1, width), np.uint8, content, strides=(1, 1))
        rows: np.ndarray = np.ascontiguousarray(windows[places]).view(dtype)
        return rows

    def _hold(self, files: Ints, memory: np.ndarray) -> None:
        if self._is_held[files].all():
            return
        with self._lock:
            new = np.unique(files[~self._is_held[files]])
            lengths = self._bases[new + 1] - self._bases[new]
            tables = self._files.cut(new, self._origins[new], lengths)
            for file, table in zip(new, tables, strict=True):
                memory[self._bases[file] : self._bases[file + 1]] = np.frombuffer(table, np.uint8)
            self._is_held[new] = True


class StoreFile(io.RawIOBase):
    """It holds no descriptor. Each read happens within a `guard()`."""

    def __init__(
        self,
        store: Store,
        path: str,
        size: int,
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._store, self._path, self._size, self._guard = store, path, size, guard
        self._position = 0

    @property
    def best_read(self) -> int:
        return 8 << 20 if self._store.is_remote else 1 << 20

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        length = left if size < 0 else min(size, left)
        if length <= 0:
            return b""
        with self._guard():
            ranges = Ranges.of(self._path, self._size, [self._position], [length])
            content = self._store.read(ranges)
        self._position += length
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
