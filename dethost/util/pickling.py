"""Pickling memory maps and HDF5 datasets by path, and naming what cannot be pickled."""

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
from typing import Any

import cloudpickle
import numpy as np

from dethost.errors import DataError

_SAMPLES, _SAMPLED_BYTES = 16, 4096
_DEEPEST_NAMED = 8


def _mapping_of(array: Any) -> Any:
    """Returns the whole memory map that an array is a view of, or None."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def refuse_shrunk(array: np.ndarray) -> None:
    """Reading a map whose file has shrunk would kill the process with SIGBUS."""
    whole = _mapping_of(array)
    if whole is not None and whole.base.size() < whole.offset + whole.nbytes:
        raise OSError(f"{whole.filename} has shrunk since it was mapped")


def _sampled(whole: np.ndarray) -> int:
    content = whole.ravel("K").view(np.uint8)
    starts = np.linspace(0, max(len(content) - _SAMPLED_BYTES, 0), _SAMPLES).astype(np.int64)
    return zlib.crc32(b"".join(content[at : at + _SAMPLED_BYTES].tobytes() for at in starts))


def _replaced(path: str, reason: object) -> DataError:
    return DataError(
        f"{path} is not as it was when it was opened ({reason}). Restore it, or open it anew."
    )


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


def _by_path(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Returns how another process can open the value, if it lies in a file."""
    if type(value).__module__.startswith("h5py.") and type(value).__name__ == "Dataset":
        if value.file.driver in ("core", "fileobj") or not value.name:
            return None
        value.file.flush()
        path = os.path.abspath(value.file.filename)
        return _open_again, (path, value.name, os.getpid(), _outline(value))
    whole = _mapping_of(value) if type(value) in (np.ndarray, np.memmap) else None
    # What was written to a private map is in no file.
    if whole is None or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return None
    refuse_shrunk(whole)
    start = value.ctypes.data - whole.ctypes.data
    view = dict(shape=value.shape, dtype=value.dtype, offset=start, strides=value.strides)
    return _map_again, (str(whole.filename), whole.offset, whole.nbytes, _sampled(whole), view)


class ByPath:
    """Holds a value, and has any pickler store it by path if it lies in a file."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        way = _by_path(self.value)
        return (_held, way) if way else (ByPath, (self.value,))

    def __deepcopy__(self, memo: Any) -> "ByPath":
        return self if _by_path(self.value) else ByPath(copy.deepcopy(self.value, memo))


def _held(opener: Callable[..., Any], arguments: tuple[Any, ...]) -> ByPath:
    return ByPath(opener(*arguments))


@functools.cache
def _can_be_imported(package: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if inspect.iscode(value):  # cloudpickle may drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if inspect.isfunction(value) or inspect.isclass(value):
            # Such as a configuration file that was loaded by its path.
            module = sys.modules.get(value.__module__ or "")
            if module and not _can_be_imported(module.__name__.partition(".")[0]):
                with contextlib.suppress(ValueError):
                    cloudpickle.register_pickle_by_value(module)
        return _by_path(value) or super().reducer_override(value)


def dumps(value: Any, keep_in_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Pickles lambdas and closures by value, and whatever lies in a file by path."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=keep_in_band).dump(value)
    return file.getvalue()


def unpicklable(parts: Mapping[str, Any], depth: int = 0) -> str | None:
    """Names the innermost of these values, or of what they hold, that cannot be pickled."""
    for name, value in parts.items():
        try:
            dumps(value, lambda _: False)
        except Exception as error:
            inner = unpicklable(_parts_of(value), depth + 1) if depth < _DEEPEST_NAMED else None
            return f"{name} > {inner}" if inner else f"{name} ({type(value).__name__}: {error})"
    return None


def _parts_of(value: Any) -> dict[str, Any]:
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
        return {f"item {place}": item for place, item in enumerate(value)}
    return {k: v for k, v in getattr(value, "__dict__", {}).items() if k != "__wrapped__"}
