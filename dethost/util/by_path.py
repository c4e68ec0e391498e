"""Pickling memory maps and HDF5 datasets by path."""

import contextlib
import copy
import importlib
import mmap
import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.errors import DataError

_SAMPLES, _SAMPLED_BYTES = 16, 4096


def root_of(array: Any) -> Any:
    """Returns the array that this one is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_mapped(root: np.ndarray) -> bool:
    return isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)


def refuse_shrunk(array: np.ndarray) -> None:
    """Reading a map whose file has shrunk would kill the process with SIGBUS."""
    whole = root_of(array)
    if is_mapped(whole) and whole.base.size() < whole.offset + whole.nbytes:
        raise OSError(f"{whole.filename} has shrunk since it was mapped")


def _sampled(whole: np.ndarray) -> int:
    content = whole.ravel("K").view(np.uint8)
    starts = np.linspace(0, max(len(content) - _SAMPLED_BYTES, 0), _SAMPLES).astype(np.int64)
    return zlib.crc32(b"".join(content[at : at + _SAMPLED_BYTES].tobytes() for at in starts))


def _replaced(path: str, reason: object) -> DataError:
    return DataError(
        f"{path} is not as it was when it was opened ({reason}). Restore it, or open it anew."
    )


def _refuse_unlinked(address: int, path: str) -> None:
    """A map goes on giving the old content, where another process would open the new file."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.endswith(b" (deleted)\n"):
                start, stop = (int(end, 16) for end in line.split()[0].split(b"-"))
                if start <= address < stop:
                    raise _replaced(path, "it was deleted or replaced")


def _map_again(path: str, offset: int, size: int, sample: int, view: dict[str, Any]) -> np.ndarray:
    try:
        whole = np.memmap(path, np.uint8, "r", offset, (size,))
    except (OSError, ValueError) as error:
        raise _replaced(path, error) from error
    if _sampled(whole) != sample:
        raise _replaced(path, "its content differs")
    return np.ndarray(buffer=whole, **view)


def _outline(dataset: Any) -> str:
    ends = [dataset[:1], dataset[-1:]] if dataset.shape else [dataset[()]]
    content = (repr(end.tolist()).encode() if end.dtype.hasobject else end for end in ends)
    return f"{dataset.shape} {dataset.dtype} {zlib.crc32(b''.join(map(bytes, content))):x}"


def _open_again(path: str, name: str, process: int, outline: str) -> Any:
    try:
        # The first process may hold the file's lock, and it has flushed what it wrote.
        locking = None if process == os.getpid() else False
        dataset = importlib.import_module("h5py").File(path, "r", locking=locking)[name]
    except (OSError, KeyError) as error:
        raise _replaced(path, error) from error
    if _outline(dataset) != outline:
        raise _replaced(path, f"{name} differs")
    return dataset


def _hdf5_path(file: Any) -> str:
    with contextlib.suppress(OSError):  # Its own name may be relative to an earlier folder.
        if file.driver == "sec2":
            path = os.readlink(f"/proc/self/fd/{file.id.get_vfd_handle()}")
            if path.endswith(" (deleted)"):
                raise _replaced(path.removesuffix(" (deleted)"), "it was deleted or replaced")
            return path
    return str(os.path.abspath(file.filename))


def _check_arrow_file(table: Any) -> None:
    """Hugging Face's tables pickle themselves by path."""
    for column in table.table.columns:
        for buffer in filter(None, column.chunk(0).buffers() if column.num_chunks else ()):
            _refuse_unlinked(buffer.address, table.path)
            return


def way_to_open(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Returns how another process can open the value, if it lies in a file."""
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("datasets.table", "MemoryMappedTable"):
        _check_arrow_file(value)
    if (kind.__module__.partition(".")[0], kind.__name__) == ("h5py", "Dataset"):
        if value.file.driver in ("core", "fileobj") or not value.name:
            return None
        value.file.flush()
        return _open_again, (_hdf5_path(value.file), value.name, os.getpid(), _outline(value))
    if kind not in (np.ndarray, np.memmap) or not is_mapped(whole := root_of(value)):
        return None
    # What was written to a private map is in no file.
    if whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return None
    refuse_shrunk(whole)
    _refuse_unlinked(whole.ctypes.data, whole.filename)
    view = place_in(whole, value)
    return _map_again, (str(whole.filename), whole.offset, whole.nbytes, _sampled(whole), view)


def place_in(whole: np.ndarray, view: np.ndarray) -> dict[str, Any]:
    """Returns the arguments with which `np.ndarray` makes the view of the whole's buffer."""
    start = view.ctypes.data - whole.ctypes.data
    return dict(shape=view.shape, dtype=view.dtype, offset=start, strides=view.strides)


class ByPath:
    """Holds a value, and has any pickler store it by path if it lies in a file."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        way = way_to_open(self.value)
        return (_held, way) if way else (ByPath, (self.value,))

    def __deepcopy__(self, memo: Any) -> "ByPath":
        return self if way_to_open(self.value) else ByPath(copy.deepcopy(self.value, memo))


def _held(opener: Callable[..., Any], arguments: tuple[Any, ...]) -> ByPath:
    return ByPath(opener(*arguments))
