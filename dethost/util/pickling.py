"""Pickling a pipeline for another process, and naming what cannot be pickled.

Memory maps and HDF5 datasets are pickled by path, with a sample of their content by which the
other process checks that it has opened the same data.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import io
import marshal
import mmap
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
from absl import logging

from dethost.errors import DataError

# A function and the arguments with which it makes a value again, as `__reduce__` returns them.
_Reduction: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

_SAMPLE_COUNT = 16
_SAMPLE_BYTES = 4096
_MAX_NAMED_DEPTH = 8
# A larger array is no scratch buffer, and may be far more than its view needs.
_MAX_BUFFER_BYTES = 16 << 20
# How /proc marks the path of a file that has been unlinked.
_DELETED = " (deleted)"


def dumps(value: Any, keep_in_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Pickles lambdas and closures by value, and whatever lies in a file by path.

    `keep_in_band` is pickle's `buffer_callback`.
    """
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=keep_in_band).dump(value)
    return file.getvalue()


class Snapshot:
    """Pickles a value now. Unpickling the snapshot later gives the value as it was."""

    def __init__(self, value: Any) -> None:
        self._pickled = dumps(value)

    def __reduce__(self) -> _Reduction:
        return pickle.loads, (self._pickled,)


class Settings(dict[str, Any]):
    """fsspec's settings, which may hold credentials. Only `dumps` passes them on, for workers.

    Any other pickle may end in a file, and gets none of them.
    """

    def __reduce__(self) -> _Reduction:
        return Settings, ()


def _reduce_settings(settings: Settings) -> _Reduction:
    kept = {}
    for name, value in settings.items():
        culprit = unpicklable({name: value})
        if culprit:
            logging.warning("Workers lack a setting of fsspec that cannot be pickled: %s.", culprit)
        else:
            kept[name] = value
    return Settings, (kept,)


class ByPath:
    """Holds a value, and has any pickler store it by path if it lies in a file."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> _Reduction:
        reduction = _reduce_to_path(self.value)
        if reduction is None:
            return ByPath, (self.value,)
        return _reopen_by_path, reduction

    def __deepcopy__(self, memo: Any) -> "ByPath":
        if _reduce_to_path(self.value):
            return self
        return ByPath(copy.deepcopy(self.value, memo))


def _reopen_by_path(reopen: Callable[..., Any], arguments: tuple[Any, ...]) -> ByPath:
    return ByPath(reopen(*arguments))


def unpicklable(parts: Mapping[str, Any], depth: int = 0) -> str | None:
    """Names the innermost of these values, or of what they hold, that cannot be pickled."""
    for name, value in parts.items():
        try:
            dumps(value, lambda _: False)
        except Exception as error:
            inner = unpicklable(_parts_of(value), depth + 1) if depth < _MAX_NAMED_DEPTH else None
            return f"{name} > {inner}" if inner else f"{name} ({type(value).__name__}: {error})"
    return None


def _parts_of(value: Any) -> dict[str, Any]:
    """Returns what is pickled along with a value, by the names that a user knows it by."""
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return {**used.nonlocals, **used.globals, "its defaults": value.__defaults__}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"its function": value.func, "its arguments": value.args, **value.keywords}
    if isinstance(value, Mapping):
        return {repr(key): item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"item {index}": item for index, item in enumerate(value)}
    parts = dict(getattr(value, "__dict__", {}))
    parts.pop("__wrapped__", None)
    if type(value).__module__ == "__main__":  # Its methods go by value, with the globals they use.
        members = vars(type(value)).items()
        parts.update((name, member) for name, member in members if inspect.isfunction(member))
    return parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Settings:
            return _reduce_settings(value)
        if inspect.iscode(value):  # cloudpickle may drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if inspect.isfunction(value) or inspect.isclass(value):
            # Such as a configuration file that was loaded by its path.
            module = sys.modules.get(value.__module__ or "")
            if module and not _is_importable(module.__name__.partition(".")[0]):
                with contextlib.suppress(ValueError):
                    cloudpickle.register_pickle_by_value(module)
        # cloudpickle would make it a string, in which offsets count characters and not bytes.
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise pickle.PicklingError("it is an open file")
        return _reduce_view(value) or _reduce_to_path(value) or super().reducer_override(value)


@functools.cache
def _is_importable(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def _reduce_view(value: Any) -> _Reduction | None:
    """Keeps a view tied to its buffer, where pickle would make two arrays of them."""
    if type(value) not in (np.ndarray, np.memmap):
        return None
    root = _root_of(value)
    if root is value or not root.flags.c_contiguous or root.dtype.hasobject or not value.size:
        return None
    is_in_file = _is_mapped(root) and root.mode != "c"
    is_buffer = type(root) is np.ndarray and root.nbytes <= _MAX_BUFFER_BYTES
    if is_in_file or is_buffer:
        return _make_view, (root, _layout_in(root, value))
    return None


def _make_view(root: np.ndarray, layout: dict[str, Any]) -> np.ndarray:
    return np.ndarray(buffer=root.reshape(-1).view(np.uint8), **layout)


def _root_of(array: Any) -> Any:
    """Returns the array that this one is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _layout_in(root: np.ndarray, view: np.ndarray) -> dict[str, Any]:
    """Returns the arguments with which `np.ndarray` makes the view from the root's buffer."""
    offset = view.ctypes.data - root.ctypes.data
    return dict(shape=view.shape, dtype=view.dtype, offset=offset, strides=view.strides)


def _reduce_to_path(value: Any) -> _Reduction | None:
    """Returns how another process can open the value, if it lies in a file."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap):
        return _reduce_memmap(value)
    if kind.__name__ == "Dataset" and kind.__module__.partition(".")[0] == "h5py":
        return _reduce_hdf5(value)
    if kind.__name__ == "MemoryMappedTable" and kind.__module__ == "datasets.table":
        _refuse_unlinked_table(value)  # Hugging Face's tables pickle themselves by path.
    return None


def _changed(path: str, reason: object = "it was deleted or replaced") -> DataError:
    return DataError(
        f"{path} is not as it was when it was opened ({reason}). Restore it, or open it anew."
    )


def _reduce_memmap(array: np.ndarray) -> _Reduction | None:
    root = _root_of(array)
    # What was written to a copy-on-write map is in no file.
    if not _is_mapped(root) or root.mode == "c" or not os.path.isfile(root.filename or ""):
        return None
    refuse_shrunk(root)
    _refuse_unlinked(root.ctypes.data, root.filename)
    layout = _layout_in(root, array)
    return _reopen_memmap, (str(root.filename), root.offset, root.nbytes, _sample_crc(root), layout)


def _reopen_memmap(
    path: str, offset: int, size: int, crc: int, layout: dict[str, Any]
) -> np.ndarray:
    try:
        root = np.memmap(path, np.uint8, "r", offset, (size,))
    except (OSError, ValueError) as error:
        raise _changed(path, error) from error
    if _sample_crc(root) != crc:
        raise _changed(path, "its content differs")
    return np.ndarray(buffer=root, **layout)


def _is_mapped(root: np.ndarray) -> bool:
    return isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)


def _sample_crc(root: np.ndarray) -> int:
    """Returns a checksum of a few evenly spaced samples of an array's bytes."""
    content = root.ravel("K").view(np.uint8)
    last_start = max(len(content) - _SAMPLE_BYTES, 0)
    starts = np.linspace(0, last_start, _SAMPLE_COUNT).astype(np.int64)
    samples = [content[start : start + _SAMPLE_BYTES].tobytes() for start in starts]
    return zlib.crc32(b"".join(samples))


def refuse_shrunk(array: np.ndarray) -> None:
    """Raises an `OSError` for a map whose file has shrunk, since reading it would be fatal."""
    root = _root_of(array)
    if _is_mapped(root) and root.base.size() < root.offset + root.nbytes:
        raise OSError(f"{root.filename} has shrunk since it was mapped")


def _refuse_unlinked(address: int, path: str) -> None:
    """Refuses a map of an unlinked file: another process would open whatever took its place."""
    ending = f"{_DELETED}\n".encode()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.endswith(ending):
                start, stop = line.split()[0].split(b"-")
                if int(start, 16) <= address < int(stop, 16):
                    raise _changed(path)


def _refuse_unlinked_table(table: Any) -> None:
    for column in table.table.columns:
        buffers = column.chunk(0).buffers() if column.num_chunks else ()
        buffer = next(filter(None, buffers), None)
        if buffer is not None:
            _refuse_unlinked(buffer.address, table.path)
            return


def _reduce_hdf5(dataset: Any) -> _Reduction | None:
    if dataset.file.driver in ("core", "fileobj") or not dataset.name:
        return None
    dataset.file.flush()
    path = _hdf5_path(dataset.file)
    return _reopen_hdf5, (path, dataset.name, os.getpid(), _hdf5_fingerprint(dataset))


def _reopen_hdf5(path: str, name: str, process: int, fingerprint: str) -> Any:
    # The pickling process may hold the file's lock, and it has flushed what it wrote.
    locking = None if process == os.getpid() else False
    try:
        dataset = importlib.import_module("h5py").File(path, "r", locking=locking)[name]
    except (OSError, KeyError) as error:
        raise _changed(path, error) from error
    if _hdf5_fingerprint(dataset) != fingerprint:
        raise _changed(path, f"{name} differs")
    return dataset


def _hdf5_path(file: Any) -> str:
    # `file.filename` may be relative to an earlier working directory, so /proc is asked first.
    with contextlib.suppress(OSError):
        if file.driver == "sec2":
            path = os.readlink(f"/proc/self/fd/{file.id.get_vfd_handle()}")
            if path.endswith(_DELETED):
                raise _changed(path.removesuffix(_DELETED))
            return path
    return str(os.path.abspath(file.filename))


def _hdf5_fingerprint(dataset: Any) -> str:
    """Returns a dataset's shape, its dtype, and a checksum of its first and last rows."""
    rows = [dataset[:1], dataset[-1:]] if dataset.shape else [dataset[()]]
    crc = 0
    for row in rows:
        content = repr(row.tolist()).encode() if row.dtype.hasobject else bytes(row)
        crc = zlib.crc32(content, crc)
    return f"{dataset.shape} {dataset.dtype} {crc:x}"
