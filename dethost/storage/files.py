"""The store for a path, and three ways to read through one: ranges, tables and a file object."""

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
from dethost.storage.store import RangeReader, Ranges, Store, is_url, redact_url
from dethost.util import threads
from dethost.util.vectors import Ints, starts_of

# Ranges share a request only if they start within the same aligned stretch of this size.
_REQUEST_BYTES = 8 << 20
# A remote request also fetches a gap of up to this many average ranges, and this many bytes.
_MAX_GAP_RANGES = 3
_MAX_GAP_BYTES = 512 << 10
# Views may keep this many times their own bytes in memory, with the gaps between them.
_MAX_VIEWED_RATIO = 1.1
# A table's entries are tiny, so a wider gap between them is worth fetching.
_TABLE_GAP_BYTES = 16 << 10
_MAX_TABLE_BYTES_IN_MEMORY = 64 << 20
# Entries that are on average at most this many entries apart are read as one range.
_MAX_DENSE_STRIDE = 2


def store_for(path: str) -> Store:
    """Returns a new store that can read this path or URL, and others of its kind."""
    if not is_url(path):
        return LocalStore()
    refuse_chain(path)
    from dethost.storage.remote import RemoteStore

    return RemoteStore(path)


def refuse_chain(path: str) -> None:
    """Refuses fsspec's chained URLs, such as `simplecache::s3://bucket`."""
    chain = re.search(r".*::([A-Za-z][\w+.-]+://.*)", path) if is_url(path) else None
    if chain:
        raise ArgumentError(
            f"{redact_url(path)} chains file systems with '::', which dethost does not support. "
            f"Give a plain URL such as {redact_url(chain[1])}, or copy the files to a local folder."
        )


class FileSet:
    """Reads many ranges of some files in few requests.

    A range is a row of the arrays `files` (an index into `paths`), `starts` and `lengths`. Unless
    a method says otherwise, the ranges of one file must be adjacent. `sizes` are the files' sizes
    when they were first seen, by which a store notices a change.
    """

    def __init__(self, store: Store, paths: Sequence[str], sizes: Sequence[int]) -> None:
        self.store = store
        self.paths = paths
        self.sizes = np.array(sizes, np.int64)

    def kept_open(self) -> AbstractContextManager[None]:
        """Returns a context within which local files may stay open between reads."""
        if isinstance(self.store, LocalStore):
            return self.store.kept_open()
        return nullcontext()

    def gather(
        self, files: Ints, starts: Ints, lengths: Ints, gap_bytes: int = 0
    ) -> tuple[bytes, Ints]:
        """Reads ranges that are not empty. Returns the bytes, and where each range ends in them.

        From a remote store, the bytes include small gaps between ranges, and any up to `gap_bytes`.
        """
        requests, stops = self._coalesce(files, starts, lengths, gap_bytes)
        return self.store.read(requests), stops

    def gather_array(
        self, files: Ints, starts: Ints, lengths: Ints, gap_bytes: int = 0
    ) -> tuple[np.ndarray, Ints]:
        """Like `gather`, but returns an array of bytes that the caller may change."""
        requests, stops = self._coalesce(files, starts, lengths, gap_bytes)
        # Unlike bytes, this is not cleared first, and gets huge pages.
        content = np.empty(stops[-1], np.uint8)
        if not self._read_into(requests, content, starts_of(requests.lengths)):
            content.data[:] = self.store.read(requests)
        return content, stops

    def scatter(
        self, files: Ints, starts: Ints, lengths: Ints, target: np.ndarray, offsets: Ints
    ) -> None:
        """Reads ranges that come in any order, each to its offset in an array of bytes."""
        order = np.lexsort([starts, files])
        order = order[lengths[order] > 0]
        if not len(order):
            return
        ranges = Ranges(self.paths, self.sizes, files[order], starts[order], lengths[order])
        offsets = offsets[order]
        if self._read_into(ranges, target, offsets):
            return
        content, stops = self.gather(ranges.files, ranges.starts, ranges.lengths)
        source = memoryview(content)
        destination = target.data
        for offset, stop, length in np.column_stack([offsets, stops, ranges.lengths]).tolist():
            destination[offset : offset + length] = source[stop - length : stop]

    def joined(self, files: Ints, starts: Ints, lengths: Ints) -> np.ndarray:
        """Reads ranges that come in any order, and returns their bytes end to end."""
        content = np.empty(lengths.sum(), np.uint8)
        self.scatter(files, starts, lengths, content, starts_of(lengths))
        return content

    def cut(self, files: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        """Returns the bytes of each range. Ranges may be empty."""
        wanted = lengths > 0
        if not wanted.any():
            return [b""] * len(files)
        stops = np.zeros(len(files), np.int64)
        content, stops[wanted] = self.gather(files[wanted], starts[wanted], lengths[wanted])
        bounds = map(slice, (stops - lengths).tolist(), stops.tolist())
        return list(map(content.__getitem__, bounds))

    def views(self, files: Ints, starts: Ints, lengths: Ints) -> list[np.ndarray]:
        """Like `cut`, but returns arrays of bytes, which spares large ranges two copies.

        Each array keeps its neighbours in memory, so this suits ranges that are dropped together.
        """
        views = [np.zeros(0, np.uint8)] * len(files)
        rows = np.flatnonzero(lengths)
        if not len(rows):
            return views
        requests, stops = self._coalesce(files[rows], starts[rows], lengths[rows], 0)
        pieces = [np.frombuffer(piece, np.uint8) for piece in self.store.read_pieces(requests)]
        piece_starts = starts_of(np.array(list(map(len, pieces))))
        numbers = np.searchsorted(piece_starts, stops) - 1
        places = np.column_stack([rows, numbers, stops - piece_starts[numbers], lengths[rows]])
        for row, number, stop, length in places.tolist():
            views[row] = pieces[number][stop - length : stop]
        if stops[-1] > _MAX_VIEWED_RATIO * lengths.sum():
            return [view.copy() for view in views]
        return views

    def heads(self, max_bytes: int) -> list[bytes]:
        """Returns the first bytes of each file."""
        files = np.arange(len(self.paths))
        return self.cut(files, np.zeros_like(files), np.minimum(self.sizes, max_bytes))

    def tails(self, max_bytes: int) -> list[bytes]:
        """Returns the last bytes of each file."""
        lengths = np.minimum(self.sizes, max_bytes)
        return self.cut(np.arange(len(self.paths)), self.sizes - lengths, lengths)

    def _read_into(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> bool:
        return isinstance(self.store, LocalStore) and self.store.read_into(ranges, target, offsets)

    def _coalesce(
        self, files: Ints, starts: Ints, lengths: Ints, gap_bytes: int
    ) -> tuple[Ranges, Ints]:
        """Joins nearby ranges. Returns the requests, and where each range ends in their bytes."""
        max_gap = 0
        if self.store.is_remote:
            max_gap = min(_MAX_GAP_RANGES * int(lengths.mean() + 1), _MAX_GAP_BYTES)
            max_gap = max(max_gap, gap_bytes)
        gaps = starts[1:] - starts[:-1] - lengths[:-1]
        is_first = np.ones(len(starts), bool)
        is_first[1:] = (gaps < 0) | (gaps > max_gap) | (files[1:] != files[:-1])
        is_first[1:] |= starts[1:] // _REQUEST_BYTES != starts[:-1] // _REQUEST_BYTES
        with_gaps = lengths.copy()
        with_gaps[1:] += np.where(is_first[1:], 0, gaps)
        firsts = np.flatnonzero(is_first)
        request_lengths = np.add.reduceat(with_gaps, firsts)
        requests = Ranges(self.paths, self.sizes, files[firsts], starts[firsts], request_lengths)
        return requests, with_gaps.cumsum()


class Tables:
    """Random access to a table of numbers in each file.

    The table of file `n` takes `lengths[n]` bytes from `origins[n]` on. If all tables together are
    small, each is read whole on first use and stays in memory.
    """

    def __init__(self, files: FileSet, origins: Sequence[int], lengths: Sequence[int]) -> None:
        self._files = files
        self._origins = np.array(origins, np.int64)
        # Where each table would begin if all were laid end to end, as they are in memory.
        self._bases = np.cumsum([0, *lengths])
        total = self._bases[-1]
        self._memory = np.empty(total, np.uint8) if total <= _MAX_TABLE_BYTES_IN_MEMORY else None
        self._is_loaded = np.zeros(len(lengths), bool)
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def take(self, files: Ints, starts: Ints, dtype: str, count: int = 1) -> np.ndarray:
        """Returns a row of `count` numbers from each start, which is a byte of its file's table.

        The starts may come in any order.
        """
        if not len(starts):
            return np.zeros((0, count), dtype)
        width = np.dtype(dtype).itemsize * count
        if self._memory is None:
            content, offsets = self._read(files, starts, width)
        else:
            self._load(files, self._memory)
            content = self._memory
            offsets = self._bases[files] + starts
        windows = np.ndarray((len(content) - width + 1, width), np.uint8, content, strides=(1, 1))
        rows: np.ndarray = np.ascontiguousarray(windows[offsets]).view(dtype)
        return rows

    def _read(self, files: Ints, starts: Ints, width: int) -> tuple[np.ndarray, Ints]:
        """Returns bytes that hold all the entries, and the offset of each entry in them."""
        span = np.ptp(starts)
        if np.ptp(files) == 0 and span <= _MAX_DENSE_STRIDE * width * len(starts):
            lowest = self._origins[files[:1]] + starts.min()
            content, _ = self._files.gather(files[:1], lowest, np.array([span + width]))
            return np.frombuffer(content, np.uint8), starts - starts.min()
        positions = self._bases[files] + starts
        _, distinct, inverse = np.unique(positions, return_index=True, return_inverse=True)
        files = files[distinct]
        starts = self._origins[files] + starts[distinct]
        widths = np.full(len(distinct), width)
        content, stops = self._files.gather(files, starts, widths, _TABLE_GAP_BYTES)
        return np.frombuffer(content, np.uint8), (stops - width)[inverse]

    def _load(self, files: Ints, memory: np.ndarray) -> None:
        if self._is_loaded[files].all():
            return
        with self._lock:
            missing = np.unique(files[~self._is_loaded[files]])
            lengths = self._bases[missing + 1] - self._bases[missing]
            tables = self._files.cut(missing, self._origins[missing], lengths)
            for file, table in zip(missing, tables, strict=True):
                memory[self._bases[file] : self._bases[file + 1]] = np.frombuffer(table, np.uint8)
            self._is_loaded[missing] = True


class StoreFile(io.RawIOBase):
    """A read-only file object for libraries that need one. It holds no descriptor.

    Each read happens within a new `guard()`, which can check that the file has not changed.
    """

    def __init__(
        self,
        store: RangeReader,
        path: str,
        size: int,
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._guard = guard
        self._position = 0

    @property
    def read_size(self) -> int:
        """The number of bytes to ask for at a time."""
        return _REQUEST_BYTES if self._store.is_remote else 1 << 20

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        remaining = self._size - self._position
        length = remaining if size < 0 else min(size, remaining)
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
