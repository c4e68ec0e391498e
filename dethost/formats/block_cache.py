"""One bounded cache for data that can only be decoded from a block's start.

A block, such as a compressed file or a Parquet row group, decodes to a series of pieces. The cache
holds pieces, and for each block that is half read a cursor, which is its suspended decoder.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from dethost.util import arguments, threads
from dethost.util.threads import stop_if_cancelled

_INITIAL_LIMIT = 64 << 20
# The number under which a block's cursor is kept, as if it were a piece.
_CURSOR = -1

# A block, and the number of a piece.
_Key: TypeAlias = tuple[Hashable, int]
_BlocksRef: TypeAlias = "weakref.ref[Blocks]"


def max_bytes() -> int:
    """Returns the size to which the cache may grow."""
    return arguments.from_environment("DETHOST_DECODED_CACHE_BYTES", 512 << 20)


class BlockStats(NamedTuple):
    """What it costs to read data in blocks out of order.

    Attributes:
        decoded_bytes: The size of all blocks, once decoded.
        examples_in_block: The average number of examples in a block.
    """

    decoded_bytes: int
    examples_in_block: float


class Piece(NamedTuple):
    """A part of a decoded block.

    Attributes:
        value: The decoded data. It is never None.
        size: The bytes of memory that the value takes.
        cursor_size: The bytes that the decoder holds in order to go on, or 0 after the last piece.
    """

    value: Any
    size: int
    cursor_size: int = 0


class Blocks:
    """One reader's share of the cache. Its pieces are freed when the reader is.

    A block that is left half read goes on from there, so a pass in order decodes a block of any
    size only once. Any number of threads may use it at once.
    """

    def __init__(self) -> None:
        self._values: dict[_Key, Any] = {}
        # For each block, the highest number of a piece that was ever decoded.
        self._furthest: dict[Hashable, int] = {}
        self._ref = weakref.ref(self)
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}

    def piece(self, block: Hashable, number: int, decode: Callable[[], Iterator[Piece]]) -> Any:
        """Returns the value of a piece, or None if the block has no such piece.

        `decode()` yields the block's pieces from its start, and is called only if need be.
        """
        value = self._lookup((block, number))
        if value is not None:
            return value
        with self._locks.setdefault(block, threading.Lock()):
            value = self._lookup((block, number))  # Another thread may have decoded it meanwhile.
            if value is not None:
                return value
            return self._decode_up_to(block, number, decode)

    def evict(self, key: _Key) -> None:
        self._values.pop(key, None)

    def _decode_up_to(
        self, block: Hashable, number: int, decode: Callable[[], Iterator[Piece]]
    ) -> Any:
        _lru.remove(self._ref, (block, _CURSOR))
        first, pieces = self._values.pop((block, _CURSOR), (0, None))
        if pieces is None or first > number:
            first = 0
            pieces = decode()
        for current in range(first, number + 1):
            stop_if_cancelled()
            piece = next(pieces, None)
            if piece is None:
                return None
            furthest = self._furthest.get(block, -1)
            self._store((block, current), piece.value, piece.size, is_repeat=current <= furthest)
            self._furthest[block] = max(current, furthest)
        assert piece is not None
        if piece.cursor_size:
            self._store((block, _CURSOR), (number + 1, pieces), piece.cursor_size, is_repeat=False)
        return piece.value

    def _lookup(self, key: _Key) -> Any:
        value = self._values.get(key)
        if value is not None:
            _lru.touch(self._ref, key)
        return value

    def _store(self, key: _Key, value: Any, size: int, *, is_repeat: bool) -> None:
        self._values[key] = value
        _lru.add(self._ref, key, size, is_repeat=is_repeat)


class _Lru:
    """Counts the bytes that all `Blocks` hold, and evicts what was least recently used.

    The limit rises only by what had to be decoded again, so a pass in order takes little memory.
    """

    def __init__(self) -> None:
        self._sizes = collections.OrderedDict[tuple[_BlocksRef, _Key], int]()
        self._held_bytes = 0
        self._repeated_bytes = 0
        threads.make_fork_safe(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def touch(self, blocks: _BlocksRef, key: _Key) -> None:
        with self._lock, contextlib.suppress(KeyError):
            self._sizes.move_to_end((blocks, key))

    def remove(self, blocks: _BlocksRef, key: _Key) -> None:
        with self._lock:
            self._held_bytes -= self._sizes.pop((blocks, key), 0)

    def add(self, blocks: _BlocksRef, key: _Key, size: int, *, is_repeat: bool) -> None:
        ceiling = max_bytes()
        evicted = []
        with self._lock:
            self._held_bytes += size - self._sizes.pop((blocks, key), 0)
            self._sizes[blocks, key] = size
            if is_repeat:
                self._repeated_bytes += size
            limit = min(_INITIAL_LIMIT + self._repeated_bytes, ceiling)
            # The last piece and its block's cursor stay under any limit.
            while self._held_bytes > limit and len(self._sizes) > 2:
                oldest, oldest_size = self._sizes.popitem(last=False)
                self._held_bytes -= oldest_size
                evicted.append(oldest)
        for ref, old_key in evicted:
            holder = ref()
            if holder is not None:
                holder.evict(old_key)


_lru = _Lru()
