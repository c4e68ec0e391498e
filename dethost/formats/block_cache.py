"""One bounded cache for all that can only be decoded from a block's start."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from dethost.util import arguments, threads
from dethost.util.threads import stop_if_cancelled

_AT_FIRST = 64 << 20
_CURSOR = -1


def most_bytes() -> int:
    return arguments.from_environment("DETHOST_DECODED_CACHE_BYTES", 512 << 20)


class BlockStats(NamedTuple):
    """Data in blocks, as far as the cost of reading it out of order goes."""

    decoded_bytes: int
    examples_in_block: float


class Piece(NamedTuple):
    """`cursor_size` is the memory that it takes to go on to the next piece, or 0 after the last."""

    value: Any
    size: int
    cursor_size: int = 0


class _Account:
    """The sizes of all that is held, the least recently used first.

    The limit rises only by what had to be decoded again, so one pass in order takes little.
    """

    def __init__(self) -> None:
        self._sizes: collections.OrderedDict[tuple[weakref.ref[Blocks], Hashable], int]
        self._sizes = collections.OrderedDict()
        self._held = self._repeated = 0
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._lock = threading.Lock()

    def touch(self, owner: "weakref.ref[Blocks]", key: Hashable) -> None:
        with self._lock, contextlib.suppress(KeyError):
            self._sizes.move_to_end((owner, key))

    def remove(self, owner: "weakref.ref[Blocks]", key: Hashable) -> None:
        with self._lock:
            self._held -= self._sizes.pop((owner, key), 0)

    def add(self, owner: "weakref.ref[Blocks]", key: Hashable, size: int, is_again: bool) -> None:
        evicted, most = [], most_bytes()
        with self._lock:
            self._held += size - self._sizes.pop((owner, key), 0)
            self._sizes[owner, key] = size
            self._repeated += size * is_again
            # The last piece and its block's cursor stay under any limit.
            while self._held > min(_AT_FIRST + self._repeated, most) and len(self._sizes) > 2:
                evicted.append(self._sizes.popitem(last=False))
                self._held -= evicted[-1][1]
        for (other, own), _ in evicted:
            if blocks := other():
                blocks.values.pop(own, None)


class Blocks:
    """One reader's share of the cache. A block decodes to a series of pieces.

    A block that is left half read goes on from there, so one of any size is decoded once in order.
    """

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}
        self._furthest: dict[Hashable, int] = {}
        self._name = weakref.ref(self)
        threads.give_locks(self)

    def make_locks(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}

    def piece(self, block: Hashable, number: int, decode: Callable[[], Iterator[Piece]]) -> Any:
        """Returns the value of a piece, or None if the block has no such piece."""
        if (value := self._held(block, number)) is not None:
            return value
        with self._locks.setdefault(block, threading.Lock()):
            if (value := self._held(block, number)) is not None:
                return value
            _account.remove(self._name, (block, _CURSOR))
            following, pieces = self.values.pop((block, _CURSOR), (0, None))
            if pieces is None or following > number:
                following, pieces = 0, decode()
            for each in range(following, number + 1):
                stop_if_cancelled()
                if (piece := next(pieces, None)) is None:
                    return None
                furthest = self._furthest.get(block, -1)
                self._keep((block, each), piece.value, piece.size, each <= furthest)
                self._furthest[block] = max(each, furthest)
            assert piece is not None
            if piece.cursor_size:
                self._keep((block, _CURSOR), (number + 1, pieces), piece.cursor_size, False)
            return piece.value

    def _held(self, block: Hashable, number: int) -> Any:
        if (piece := self.values.get((block, number))) is not None:
            _account.touch(self._name, (block, number))
        return piece

    def _keep(self, key: Hashable, value: Any, size: int, is_again: bool) -> None:
        self.values[key] = value
        _account.add(self._name, key, size, is_again)


_account = _Account()
