"""Many reads in a few system calls, through Linux's `io_submit`.

With `os.pread`, threads hand each other the GIL after every small record. This is only a shortcut:
wherever it fails, the caller reads in the plain way.
"""

import ctypes
import errno
import platform
import sys

import numpy as np

from dethost.storage.store import Ranges
from dethost.util.vectors import Ints

_IS_KNOWN = (sys.platform, platform.machine(), sys.maxsize) == ("linux", "x86_64", 2**63 - 1)
_SETUP, _DESTROY, _GET_EVENTS, _SUBMIT = 206, 207, 208, 209
# The second takes pairs of an address and a length in place of one.
_READ, _READ_VECTORS, _MOST_VECTORS = 0, 7, 1024
# `struct iocb` and `struct io_event` of <linux/aio_abi.h>.
_REQUEST = np.dtype(
    {
        "names": ["number", "opcode", "descriptor", "address", "length", "start"],
        "formats": ["i8", "u2", "u4", "i8", "i8", "i8"],
        "offsets": [0, 16, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype(
    {"names": ["number", "result"], "formats": ["i8", "i8"], "offsets": [0, 16], "itemsize": 32}
)
_FEWEST_READS = 32
# Few, since the contexts of all processes share the limit fs.aio-max-nr.
_READS_AT_ONCE = 1024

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


def suits(ranges: Ranges) -> bool:
    return _IS_KNOWN and len(ranges.starts) >= _FEWEST_READS


class Reads:
    """The requests for some ranges, of which those that follow each other in a file share one.

    Each file gets one more, for two bytes from its last one on. Exactly one byte comes back if the
    file still has its size.
    """

    def __init__(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> None:
        """Each range goes to its offset in `target`."""
        is_inside = offsets.min() >= 0 and (offsets + ranges.lengths).max() <= target.nbytes
        if not (target.flags.c_contiguous and is_inside and ranges.lengths.min() >= 0):
            raise ValueError("A read would write outside its buffer.")
        is_new_file = np.append(True, ranges.files[1:] != ranges.files[:-1])
        is_head = is_new_file.copy()
        is_head[1:] |= ranges.starts[1:] != (ranges.starts + ranges.lengths)[:-1]
        is_head[::_MOST_VECTORS] = True
        heads = np.flatnonzero(is_head)
        files, is_first = ranges.files[is_new_file], is_new_file[heads]
        own = np.arange(len(heads)) + is_first.cumsum() - 1
        probes = own[np.append(is_first[1:], True)] + 1
        self.files: list[int] = files.tolist()
        self._bounds: list[int] = [0, *(probes + 1).tolist()]
        self._counts = np.diff(probes, prepend=-1)
        self._target, self._spare = target, np.empty(2, np.uint8)
        self._vectors = np.column_stack([target.ctypes.data + offsets, ranges.lengths])
        counts, vectors = (
            np.diff(heads, append=len(offsets)),
            self._vectors.ctypes.data + 16 * heads,
        )
        is_alone, (addresses, lengths) = counts == 1, self._vectors[heads].T
        self._requests = requests = np.zeros(len(own) + len(probes), _REQUEST)
        requests["number"] = numbers = np.arange(len(requests))
        self._due = np.empty_like(numbers)
        for column, values, of_probes in [
            (requests["opcode"], np.where(is_alone, _READ, _READ_VECTORS), _READ),
            (requests["start"], ranges.starts[heads], ranges.sizes[files] - 1),
            (requests["address"], np.where(is_alone, addresses, vectors), self._spare.ctypes.data),
            (requests["length"], np.where(is_alone, lengths, counts), 2),
            (self._due, np.add.reduceat(ranges.lengths, heads), 1),
        ]:
            column[own], column[probes] = values, of_probes
        self._pointers = requests.ctypes.data + _REQUEST.itemsize * numbers
        self._events = np.zeros(len(requests), _EVENT)

    def perform(self, first_file: int, descriptors: list[int]) -> bool:
        """Reads from the files that stand in `files` from `first_file` on."""
        end_file = first_file + len(descriptors)
        start, stop = self._bounds[first_file], self._bounds[end_file]
        counts = self._counts[first_file:end_file]
        self._requests["descriptor"][start:stop] = np.array(descriptors, np.uint32).repeat(counts)
        if (context := _context()) is None:
            return False
        is_done = False
        try:
            is_done = all(
                self._submit(context, first, min(_READS_AT_ONCE, stop - first))
                for first in range(start, stop, _READS_AT_ONCE)
            )
        finally:
            if is_done:
                _idle_contexts.append(context)
            else:  # This waits for reads in flight, which would otherwise write to freed memory.
                _call(_DESTROY, context)
        return is_done

    def _submit(self, context: int, first: int, count: int) -> bool:
        pointers, events = self._pointers[first:].ctypes.data, self._events[first:].ctypes.data
        return (
            _call(_SUBMIT, context, count, pointers) == count
            and _call(_GET_EVENTS, context, count, count, events, 0) == count
        )

    def are_whole(self) -> bool:
        """Whether each request got what was due."""
        return np.array_equal(self._events["result"], self._due[self._events["number"]])
