"""Many reads of one file in a few system calls, through Linux's `io_submit`.

With `os.pread`, threads spend a third of their time on handing each other the GIL between small
records. This is only a shortcut: wherever it fails, the caller reads in the plain way.
"""

import ctypes
import errno
import platform
import sys
from collections.abc import Sequence

import numpy as np

_IS_KNOWN = (sys.platform, platform.machine(), sys.maxsize) == ("linux", "x86_64", 2**63 - 1)
_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT = 206, 207, 208, 209
# `struct iocb` and `struct io_event` of <linux/aio_abi.h>. The opcode 0 is a read.
_REQUEST = np.dtype(
    {
        "names": ["descriptor", "address", "length", "start"],
        "formats": ["u4", "u8", "u8", "i8"],
        "offsets": [20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["result"], "formats": ["i8"], "offsets": [16], "itemsize": 32})
_FEWEST_READS = 32
# Few, since the contexts of all processes share the limit fs.aio-max-nr.
_READS_AT_ONCE = 256

try:
    _libc = ctypes.CDLL(None, use_errno=True)
except (OSError, TypeError):  # As on Windows.
    _IS_KNOWN = False
# Ending a context takes tens of milliseconds, so they are kept. They hold no descriptor.
_idle_contexts: list[int] = []


def _call(*arguments: int) -> int:
    while True:
        result: int = _libc.syscall(*map(ctypes.c_long, arguments))
        if result >= 0 or ctypes.get_errno() != errno.EINTR:
            return result


def _context() -> int | None:
    try:
        return _idle_contexts.pop()
    except IndexError:
        new = ctypes.c_ulong(0)
        return None if _call(_SETUP, _READS_AT_ONCE, ctypes.addressof(new)) else new.value


def read(descriptor: int, starts: Sequence[int], lengths: Sequence[int]) -> memoryview | None:
    """Returns the ranges laid end to end, or None if they were not all read whole."""
    if not _IS_KNOWN or len(starts) < _FEWEST_READS:
        return None
    sizes = np.array(lengths, np.int64)
    content = np.empty(sizes.sum(), np.uint8)
    requests = np.zeros(len(sizes), _REQUEST)
    requests["descriptor"], requests["start"], requests["length"] = descriptor, starts, sizes
    requests["address"] = content.ctypes.data + sizes.cumsum() - sizes
    events = np.zeros(len(sizes), _EVENT)
    if (context := _context()) is None:
        return None
    is_done = False
    try:
        is_done = _perform(context, requests, events)
    finally:
        if is_done:
            _idle_contexts.append(context)
        else:  # This waits for reads in flight, which would otherwise write to freed memory.
            _call(_DESTROY, context)
    # No read gives more than its length, so the sum vouches for each.
    return content.data if is_done and events["result"].sum() == len(content) else None


def _perform(context: int, requests: np.ndarray, events: np.ndarray) -> bool:
    pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(requests), dtype=np.int64)
    for first in range(0, len(requests), _READS_AT_ONCE):
        count = min(_READS_AT_ONCE, len(requests) - first)
        if _call(_SUBMIT, context, count, pointers[first:].ctypes.data) != count:
            return False
        if _call(_GET_EVENTS, context, count, count, events[first:].ctypes.data, 0) != count:
            return False
    return True
