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

# The numbers and layouts below are those of 64-bit Linux on x86.
_IS_SUPPORTED = (sys.platform, platform.machine(), sys.maxsize) == ("linux", "x86_64", 2**63 - 1)

# System calls.
_SETUP = 206
_DESTROY = 207
_GET_EVENTS = 208
_SUBMIT = 209
# Opcodes. The second reads into several buffers, each given by an address and a length.
_PREAD = 0
_PREADV = 7
_MAX_VECTORS = 1024
_VECTOR_BYTES = 16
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

_MIN_RANGES = 32
# Few, since the contexts of all processes share the limit fs.aio-max-nr.
_MAX_IN_FLIGHT = 1024

try:
    _libc = ctypes.CDLL(None, use_errno=True)
except (OSError, TypeError):  # As on Windows.
    _IS_SUPPORTED = False
# Ending a context takes tens of milliseconds, so they are reused. They hold no descriptor.
_idle_contexts: list[int] = []


def suits(ranges: Ranges) -> bool:
    """Whether this machine has the shortcut, and there are enough ranges to gain from it."""
    return _IS_SUPPORTED and len(ranges.starts) >= _MIN_RANGES


class Reads:
    """The requests that read each range to its offset in `target`.

    Ranges that touch in a file share a request. After a file's reads comes a probe, which asks for
    two bytes from its last byte on. Exactly one comes back if the file still has its size.

    Attributes:
        files: The files that have ranges, in order, as indices into `ranges.paths`.
    """

    def __init__(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> None:
        is_inside = offsets.min() >= 0 and (offsets + ranges.lengths).max() <= target.nbytes
        if not (target.flags.c_contiguous and is_inside and ranges.lengths.min() >= 0):
            raise ValueError("A read would write outside its buffer.")
        # The requests hold only the addresses of these arrays, so this object keeps them alive.
        self._target = target
        self._probe_buffer = np.empty(2, np.uint8)
        self._vectors = np.column_stack([target.ctypes.data + offsets, ranges.lengths])

        begins_file = np.append(True, ranges.files[1:] != ranges.files[:-1])
        begins_read = begins_file.copy()
        begins_read[1:] |= ranges.starts[1:] != (ranges.starts + ranges.lengths)[:-1]
        begins_read[::_MAX_VECTORS] = True
        first_ranges = np.flatnonzero(begins_read)
        files = ranges.files[begins_file]
        self.files: list[int] = files.tolist()

        # Where the reads and the probes stand among the requests.
        is_first_read = begins_file[first_ranges]
        is_last_read = np.append(is_first_read[1:], True)
        reads = np.arange(len(first_ranges)) + is_first_read.cumsum() - 1
        probes = reads[is_last_read] + 1
        self._file_bounds: list[int] = [0, *(probes + 1).tolist()]
        self._requests_per_file = np.diff(probes, prepend=-1)

        numbers = np.arange(len(reads) + len(probes))
        self._requests = np.zeros(len(numbers), _REQUEST)
        self._requests["number"] = numbers
        self._pointers = self._requests.ctypes.data + _REQUEST.itemsize * numbers
        self._events = np.zeros(len(numbers), _EVENT)
        self._expected_bytes = np.empty_like(numbers)
        self._fill_reads(reads, ranges, first_ranges)
        self._fill_probes(probes, ranges.sizes[files])

    def _fill_reads(self, reads: Ints, ranges: Ranges, first_ranges: Ints) -> None:
        range_counts = np.diff(first_ranges, append=len(ranges.starts))
        is_single = range_counts == 1
        addresses, lengths = self._vectors[first_ranges].T
        vector_addresses = self._vectors.ctypes.data + _VECTOR_BYTES * first_ranges
        self._requests["opcode"][reads] = np.where(is_single, _PREAD, _PREADV)
        self._requests["start"][reads] = ranges.starts[first_ranges]
        self._requests["address"][reads] = np.where(is_single, addresses, vector_addresses)
        self._requests["length"][reads] = np.where(is_single, lengths, range_counts)
        self._expected_bytes[reads] = np.add.reduceat(ranges.lengths, first_ranges)

    def _fill_probes(self, probes: Ints, file_sizes: Ints) -> None:
        self._requests["opcode"][probes] = _PREAD
        self._requests["start"][probes] = file_sizes - 1
        self._requests["address"][probes] = self._probe_buffer.ctypes.data
        self._requests["length"][probes] = len(self._probe_buffer)
        self._expected_bytes[probes] = 1

    def perform(self, first_file: int, descriptors: list[int]) -> bool:
        """Runs the requests of `files[first_file:]`, for as many files as there are descriptors.

        Returns False if the system refuses.
        """
        end_file = first_file + len(descriptors)
        start = self._file_bounds[first_file]
        stop = self._file_bounds[end_file]
        counts = self._requests_per_file[first_file:end_file]
        self._requests["descriptor"][start:stop] = np.array(descriptors, np.uint32).repeat(counts)
        context = _take_context()
        if context is None:
            return False
        is_done = False
        try:
            is_done = all(
                self._submit(context, first, min(_MAX_IN_FLIGHT, stop - first))
                for first in range(start, stop, _MAX_IN_FLIGHT)
            )
        finally:
            if is_done:
                _idle_contexts.append(context)
            else:  # This waits for reads in flight, which would otherwise write to freed memory.
                _syscall(_DESTROY, context)
        return is_done

    def _submit(self, context: int, first: int, count: int) -> bool:
        pointers = self._pointers[first:].ctypes.data
        events = self._events[first:].ctypes.data
        return (
            _syscall(_SUBMIT, context, count, pointers) == count
            and _syscall(_GET_EVENTS, context, count, count, events, 0) == count
        )

    def are_complete(self) -> bool:
        """Whether every request, once performed, got the expected number of bytes."""
        return np.array_equal(self._events["result"], self._expected_bytes[self._events["number"]])


def _take_context() -> int | None:
    """Returns an idle or a new context, or None if the system gives no more."""
    try:
        return _idle_contexts.pop()
    except IndexError:
        context = ctypes.c_ulong(0)
        has_failed = _syscall(_SETUP, _MAX_IN_FLIGHT, ctypes.addressof(context))
        return None if has_failed else context.value


def _syscall(*arguments: int) -> int:
    while True:
        result: int = _libc.syscall(*map(ctypes.c_long, arguments))
        if result >= 0 or ctypes.get_errno() != errno.EINTR:
            return result
