"""Pickling a pipeline for another process, and naming what cannot be pickled."""

import contextlib
import functools
import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from dethost.util import by_path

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
        return _as_view(value) or by_path.way_to_open(value) or super().reducer_override(value)


def _as_view(value: Any) -> tuple[Any, ...] | None:
    """Keeps a view tied to its buffer, where pickle would make two arrays of them."""
    if type(value) not in (np.ndarray, np.memmap) or (root := by_path.root_of(value)) is value:
        return None
    is_in_file = by_path.is_mapped(root) and root.mode != "c"
    is_buffer = type(root) is np.ndarray and root.nbytes <= _LARGEST_BUFFER
    if not (is_in_file or is_buffer) or not root.flags.c_contiguous:
        return None
    if root.dtype.hasobject or not value.size:
        return None
    return _view, (root, by_path.place_in(root, value))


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
