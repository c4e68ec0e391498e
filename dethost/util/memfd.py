"""Handing values to other processes in files that have no name, and so cannot be left behind.

A file holds a value's large arrays, then a pickle of the rest, then the offset of that pickle.
"""

import mmap
import os
import pickle
import struct
import tempfile
from typing import IO, Any

import numpy as np

from dethost.util import pickling

_FOOTER = struct.Struct("<Q")
_ALIGNMENT = 64
# Smaller arrays stay inside the pickle.
_MIN_OUT_OF_BAND_BYTES = 4096


def new_file() -> int:
    """Returns the descriptor of an empty file, which is in memory where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dethost")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write(descriptor: int, value: Any) -> None:
    """Replaces the file's content. Only one process may use the file meanwhile."""
    spans = []
    with _open(descriptor) as file:

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if content.nbytes < _MIN_OUT_OF_BAND_BYTES:
                return True
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append(slice(file.tell(), file.tell() + content.nbytes))
            file.write(content)
            return False

        pickled = pickling.dumps(value, keep_in_band)
        start = file.tell()
        file.write(pickle.dumps((pickled, spans)) + _FOOTER.pack(start))
        file.truncate()


def read(descriptor: int) -> Any:
    """Returns a copy of the value, so that the file can be used again."""
    content = np.empty(os.fstat(descriptor).st_size, np.uint8).data
    with _open(descriptor) as file:
        file.readinto(content)  # type: ignore[attr-defined]
    return _unpickle(content)


def share(descriptor: int) -> Any:
    """Returns the value with its large arrays mapped copy-on-write, so processes share them."""
    return _unpickle(memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)))


def _open(descriptor: int) -> IO[bytes]:
    file = open(descriptor, "r+b", closefd=False)  # noqa: SIM115
    file.seek(0)
    return file


def _unpickle(content: memoryview) -> Any:
    (start,) = _FOOTER.unpack(content[-_FOOTER.size :])
    pickled, spans = pickle.loads(content[start : -_FOOTER.size])
    return pickle.loads(pickled, buffers=[content[span] for span in spans])
