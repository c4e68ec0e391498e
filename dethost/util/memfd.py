"""Handing values to other processes in files that have no name, and so cannot be left behind."""

import mmap
import os
import pickle
import struct
import tempfile
from typing import IO, Any

import numpy as np

from dethost.util import pickling

# Where the pickle begins, which follows the arrays.
_FOOTER = struct.Struct("<Q")
_ALIGNMENT = 64
_SMALLEST_APART = 4096


def new_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dethost")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _opened(descriptor: int) -> IO[bytes]:
    file = open(descriptor, "r+b", closefd=False)  # noqa: SIM115
    file.seek(0)
    return file


def write(descriptor: int, value: Any) -> None:
    """Replaces the file's content. Only one process may use the file meanwhile."""
    spans = []
    with _opened(descriptor) as file:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (content := buffer.raw()).nbytes < _SMALLEST_APART:
                return True
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append(slice(file.tell(), file.tell() + content.nbytes))
            file.write(content)
            return False

        pickled = pickling.dumps(value, stays_inside)
        start = file.tell()
        file.write(pickle.dumps((pickled, spans)) + _FOOTER.pack(start))
        file.truncate()


def _value(content: memoryview) -> Any:
    (start,) = _FOOTER.unpack(content[-_FOOTER.size :])
    pickled, spans = pickle.loads(content[start : -_FOOTER.size])
    return pickle.loads(pickled, buffers=[content[span] for span in spans])


def read(descriptor: int) -> Any:
    """Returns a copy of the value, so that the file can be used again."""
    content = np.empty(os.fstat(descriptor).st_size, np.uint8).data
    with _opened(descriptor) as file:
        file.readinto(content)  # type: ignore[attr-defined]
    return _value(content)


def share(descriptor: int) -> Any:
    """Returns the value with arrays that all processes share, until one of them writes to them."""
    return _value(memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)))
