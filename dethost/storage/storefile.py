"""A stored file as a Python file, for libraries that read from one."""

import io
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dethost.storage.stores import Ranges, Store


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
