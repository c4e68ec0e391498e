"""Pickling a pipeline for another process, and naming what cannot be pickled."""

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


_DEEPEST_NAMED = 8
# A larger array is no scratch buffer, and may be far more than its view needs.
_LARGEST_BUFFER = 16 << 20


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
        # cloudpickle would make it a string, in which offsets count characters and not bytes.
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise pickle.PicklingError("it is an open file")
        return _as_view(value) or way_to_open(value) or super().reducer_override(value)


def _as_view(value: Any) -> tuple[Any, ...] | None:
    """Keeps a view tied to its buffer, where pickle would make two arrays of them."""
    if type(value) not in (np.ndarray, np.memmap) or (root := root_of(value)) is value:
        return None
    is_in_file = is_mapped(root) and root.mode != "c"
    is_buffer = type(root) is np.ndarray and root.nbytes <= _LARGEST_BUFFER
    if not (is_in_file or is_buffer) or not root.flags.c_contiguous:
        return None
    if root.dtype.hasobject or not value.size:
        return None
    return _view, (root, place_in(root, value))


def _view(root: np.ndarray, place: dict[str, Any]) -> np.ndarray:
    return np.ndarray(buffer=root.reshape(-1).view(np.uint8), **place)


def dumps(value: Any, keep_in_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Pickles lambdas and closures by value, and whatever lies in a file by path."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=keep_in_band).dump(value)
    return file.getvalue()


class Snapshot:
    """Unpickles as the value was when this was made."""

    def __init__(self, value: Any) -> None:
        self._pickled = dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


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
    parts = {k: v for k, v in getattr(value, "__dict__", {}).items() if k != "__wrapped__"}
    if type(value).__module__ == "__main__":  # Its methods go by value, with the globals they use.
        parts.update((k, v) for k, v in vars(type(value)).items() if inspect.isfunction(v))
    return parts
