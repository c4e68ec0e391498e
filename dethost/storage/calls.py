"""The system calls that read a local file, in the way that costs least of the GIL."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from dethost import gil
from dethost.storage import batched

_MOST_CREDIT_SECONDS = 0.1
_SECONDS_OF_PAUSE = 10

Pieces = Sequence[bytes | memoryview]


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, length)


class Calls:
    """Lets other threads run during each call, and joins reads where the system can."""

    def open(self, path: str) -> int:
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def read(self, descriptor: int, starts: Sequence[int], lengths: Sequence[int]) -> Pieces:
        if (whole := batched.read(descriptor, starts, lengths)) is not None:
            return [whole]
        return list(map(getattr(os, "pread", _seek_and_read), repeat(descriptor), lengths, starts))

    def size(self, descriptor: int) -> int:
        return os.lseek(descriptor, 0, os.SEEK_END)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)


class HoldingCalls(Calls):
    """Keeps the GIL, as long as that is quicker than getting it back from a busy thread.

    On slow storage it pauses, so as not to hold up other threads. A call that fails is made
    again through `os`, which raises the proper error.
    """

    def __init__(self) -> None:
        self._libc = libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.
        libc.pread.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64
        libc.lseek.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int
        libc.pread.restype, libc.lseek.restype = ctypes.c_ssize_t, ctypes.c_int64
        self._credit, self._paused_until = _MOST_CREDIT_SECONDS, 0.0

    def _call(self, function: Callable[..., int], *arguments: Any) -> int | None:
        started = time.perf_counter()
        if started < self._paused_until:
            return None
        result = function(*arguments)
        # One long call proves nothing, since the time may have gone to another thread.
        spent = min(time.perf_counter() - started, _MOST_CREDIT_SECONDS / 4)
        saved = sys.getswitchinterval() - spent
        self._credit = min(self._credit + saved, _MOST_CREDIT_SECONDS)
        if self._credit < 0:
            self._credit, self._paused_until = _MOST_CREDIT_SECONDS, started + _SECONDS_OF_PAUSE
        return result

    def open(self, path: str) -> int:
        result = self._call(self._libc.open, os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
        return super().open(path) if result is None or result < 0 else result

    def read(self, descriptor: int, starts: Sequence[int], lengths: Sequence[int]) -> Pieces:
        return list(map(self._range, repeat(descriptor), starts, lengths))

    def _range(self, descriptor: int, start: int, length: int) -> bytes:
        buffer = bytearray(length or 1)
        address = ctypes.byref(ctypes.c_char.from_buffer(buffer))
        count = self._call(self._libc.pread, descriptor, address, length, start)
        if count is None or count < 0:
            return os.pread(descriptor, length, start)
        return bytes(memoryview(buffer)[:count])

    def size(self, descriptor: int) -> int:
        result = self._call(self._libc.lseek, descriptor, 0, os.SEEK_END)
        return super().size(descriptor) if result is None or result < 0 else result

    def close(self, descriptor: int) -> None:
        if self._call(self._libc.close, descriptor) is None:
            super().close(descriptor)


_releasing = Calls()
try:
    _holding = HoldingCalls() if hasattr(os, "pread") else _releasing
except (OSError, TypeError):  # There is no C library to load, as on Windows.
    _holding = _releasing


def file_calls() -> Calls:
    return _holding if gil.contention.is_high() else _releasing
