"""Handing freed memory back to the system.

TensorFlow's aligned blocks leave holes in glibc's heaps that are seldom reused and never returned,
so a process that leaks nothing would still grow for as long as it makes batches.
"""

import ctypes
import time
from collections.abc import Callable

_BYTES_BETWEEN_TRIMS = 256 << 20
# A trim walks all heaps of the process and locks each in turn, so it gets a share of the time.
_MOST_OF_THE_TIME = 0.005


class Trimmer:
    """Trims now and then. Threads share it without a lock, as a lost count only delays a trim."""

    def __init__(self, trim: Callable[[int], int] | None) -> None:
        self._trim, self._bytes, self._not_before = trim, 0, 0.0

    def count(self, made_bytes: int) -> None:
        self._bytes += made_bytes
        if self._trim is None or self._bytes < _BYTES_BETWEEN_TRIMS:
            return
        if (started := time.perf_counter()) >= self._not_before:
            self._bytes = 0
            self._trim(0)
            self._not_before = started + (time.perf_counter() - started) / _MOST_OF_THE_TIME


def _malloc_trim() -> Callable[[int], int] | None:
    try:
        function = ctypes.CDLL(None).malloc_trim
    except (AttributeError, OSError, TypeError):  # Only glibc has it, and Windows loads no `None`.
        return None
    function.argtypes = (ctypes.c_size_t,)
    return function


trimmer = Trimmer(_malloc_trim())
