"""Keeping up beside a busy Python thread.

A call that releases the GIL gets it back from such a thread only after the switch interval,
which is 5 ms. With a system call for each record, that would leave 200 records a second.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

_PROBES = 4
_SECONDS_BETWEEN_PROBES = 0.25
_SECONDS_REMEMBERED = 5
_MOST_CREDIT_SECONDS = 0.1
_SECONDS_OF_PAUSE = 10


class Contention:
    """Notices when another thread takes the GIL for long each time that it is released."""

    def __init__(self) -> None:
        self._next_probe = self._high_until = 0.0

    def is_high(self) -> bool:
        started = time.perf_counter()
        if started >= self._next_probe:
            self._next_probe = started + _SECONDS_BETWEEN_PROBES
            if sum(map(_waits_for_gil, range(_PROBES))) >= _PROBES - 1:
                self._high_until = started + _SECONDS_REMEMBERED
        return started < self._high_until


def _waits_for_gil(_: int) -> bool:
    started = time.perf_counter()
    time.sleep(0)
    return time.perf_counter() - started >= sys.getswitchinterval()


class HoldingCalls:
    """Four calls of `os` that keep the GIL, as long as that is quicker than handing it over.

    On slow storage they pause, so as not to hold up other threads. A call that fails is made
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

    def open(self, path: str, flags: int) -> int:
        result = self._call(self._libc.open, os.fsencode(path), flags | os.O_CLOEXEC)
        return os.open(path, flags) if result is None or result < 0 else result

    def pread(self, descriptor: int, length: int, start: int) -> bytes:
        buffer = bytearray(length or 1)
        address = ctypes.byref(ctypes.c_char.from_buffer(buffer))
        count = self._call(self._libc.pread, descriptor, address, length, start)
        if count is None or count < 0:
            return os.pread(descriptor, length, start)
        return bytes(memoryview(buffer)[:count])

    def lseek(self, descriptor: int, position: int, whence: int) -> int:
        result = self._call(self._libc.lseek, descriptor, position, whence)
        return os.lseek(descriptor, position, whence) if result is None or result < 0 else result

    def close(self, descriptor: int) -> None:
        if self._call(self._libc.close, descriptor) is None:
            os.close(descriptor)


contention = Contention()
_holding = HoldingCalls()


def file_calls() -> Any:
    """Returns `os`, or its stand-in if the GIL is better kept."""
    return _holding if contention.is_high() else os
