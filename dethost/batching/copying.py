"""Copies, so that users' code and dethost never hold the same mutable data."""

import copy
import dataclasses
import os
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import objects

_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))
_COMMON_SCALARS = frozenset([int, float, bool, str, bytes, np.int32, np.int64, np.float32])
# A result is compared with the two before it, so a reused buffer shows within this many calls.
CALLS_TO_NOTICE = 3
# How many calls run one at a time after that. Not all later ones, since a source also returns the
# same object again when an index repeats.
_SERIAL_CALLS = 64


def copy_example(tree: Tree, originals: list[Any] | None = None) -> Tree:
    """Returns a copy of an example or a batch, and adds each object that it copied to `originals`.

    Immutable values and handles, such as open files, are not copied.
    """
    if originals is None:
        originals = []
    if type(tree) is dict:
        flat = _flat_copy(tree, originals)
        if flat is not None:
            return flat
    copier = _Copier(originals)
    if is_plain_record(tree):
        originals.append(tree)
        return copier.copy_fields(tree)
    return copier.copy(tree)


def _flat_copy(features: dict[Any, Any], originals: list[Any]) -> dict[Any, Any] | None:
    """Copies as `_Copier` would, if there are only arrays of numbers and scalars."""
    result = features.copy()
    for name, value in features.items():
        if type(value) is np.ndarray and not value.dtype.hasobject:
            result[name] = value.copy("K")
            originals.append(value)
        elif type(value) not in _COMMON_SCALARS:
            return None
    originals.append(features)
    return result


def is_plain_record(example: Any) -> bool:
    """Whether a whole example is an instance of a plain class. Only there is it taken for data."""
    takes_fields = hasattr(example, "__dict__") or hasattr(example, "__slots__")
    if not takes_fields or not _is_shared(type(example)) or hasattr(example, "__del__"):
        return False
    return trees.children(example) is None


def _is_shared(kind: Any) -> bool:
    """Whether a type's values need no copy: they are immutable, or their identity matters."""
    if issubclass(kind, _IMMUTABLE) or kind.__module__.startswith("pyarrow"):
        return True
    is_data = kind.__eq__ is not object.__eq__ or hasattr(kind, "__array__")
    return not is_data or hasattr(kind, "__del__")


class _Copier:
    """Makes a deep copy of one example, and adds each mutable object in it to `originals`."""

    def __init__(self, originals: list[Any]) -> None:
        self._originals = originals
        # Copies by the id of their original. Records may point at each other, and at their list.
        self._memo: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        kind = type(value)
        result: Any
        if kind in _COMMON_SCALARS:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            result = value.copy("K")
        elif kind is dict:
            result = dict(zip(value, map(self.copy, value.values()), strict=True))
        elif id(value) in self._memo:
            return self._memo[id(value)]
        else:
            result = self._copy_uncommon(value)
            if result is value or isinstance(value, tuple):
                return result
        self._originals.append(value)
        return result

    def _copy_uncommon(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return objects(self._copy_list(value.ravel().tolist())).reshape(value.shape)
        if type(value) is list:
            return self._copy_list(value)
        branches = trees.children(value)
        if branches is not None:
            return trees.rebuild(value, [self.copy(child) for _, child in branches])
        if _is_shared(type(value)):
            return value
        if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            return self.copy_fields(value)
        return _copy_opaque(value)

    def _copy_list(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds <= _COMMON_SCALARS:
            return items.copy()
        if all(map(_is_shared, kinds)) and trees.children(items[0]) is None:
            return items.copy()
        result: list[Any] = []
        if self._memo:  # Only a list inside a record is watched for cycles.
            self._memo[id(items)] = result
            self._originals.append(items)  # Keeps its id taken.
        result.extend(self.copy(item) for item in items)
        return result

    def copy_fields(self, record: Any) -> Any:
        try:
            result = copy.copy(record)
        except Exception:  # A handle, rather than data.
            return record
        if result is record:
            return record
        self._memo[id(record)] = result
        for name, value in _fields_of(record).items():
            object.__setattr__(result, name, self.copy(value))
        return result


def _fields_of(record: Any) -> dict[str, Any]:
    """Returns what an object holds in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(record)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    return {**(in_dict or {}), **in_slots}


def _copy_opaque(value: Any) -> Any:
    """Copies a value whose parts dethost does not know."""
    if isinstance(value, memoryview):
        return np.array(value).data
    # A deep copy of a PyTorch row would copy the whole table that it is a view of.
    if hasattr(type(value), "untyped_storage"):
        return value.clone()
    try:
        return copy.copy(value) if isinstance(value, set | frozenset) else copy.deepcopy(value)
    except Exception:  # A handle, such as an open HDF5 dataset.
        return value


class CopyingCaller:
    """Calls a user's function or sequence, and copies each result before that code runs again.

    Threads call it concurrently, until it returns an object that it has just returned. Then they
    take turns for a while, since one would refill the buffer that another is copying. Get one from
    `copying_caller`, so that all who call the same code take part.
    """

    def __init__(self, code: Any) -> None:
        self._code = code
        self._serial_calls_left = 0
        # By process id, since a fork may catch a lock held.
        self._locks: dict[int, threading.RLock] = {}
        # The objects in the last two results, by buffer id. Holding them keeps those ids taken.
        self._recent: tuple[dict[int, Any], dict[int, Any]] = {}, {}

    def call(self, function: Callable[..., Any], *args: Any) -> Tree:
        """Returns a copy of `function(*args)`, which is a call that runs the user's code."""
        if self._serial_calls_left <= 0:
            return self._call(function, *args)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            return self._call(function, *args)

    def _call(self, function: Callable[..., Any], *args: Any) -> Tree:
        originals: list[Any] = []
        result = copy_example(function(*args), originals)
        buffers = {_buffer_id(original): original for original in originals}
        last, before_last = self._recent
        self._recent = buffers, last
        if not (buffers.keys().isdisjoint(last) and buffers.keys().isdisjoint(before_last)):
            self._serial_calls_left = _SERIAL_CALLS
        elif self._serial_calls_left > 0:
            self._serial_calls_left -= 1
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return copying_caller, (self._code,)


_callers: weakref.WeakValueDictionary[int, CopyingCaller] = weakref.WeakValueDictionary()


def copying_caller(code: Any) -> CopyingCaller:
    """Returns the one caller of a function or a sequence, however many loaders use it."""
    return _callers.setdefault(id(code), CopyingCaller(code))


def _buffer_id(value: Any) -> int:
    """Returns a number that two objects share if they are one buffer."""
    if type(value) is dict:
        return id(value)
    if isinstance(value, np.ndarray):
        return id(value) if value.base is None else int(value.__array_interface__["data"][0])
    if isinstance(value, memoryview):
        return _buffer_id(np.asarray(value))
    if isinstance(value, np.void) and value.base is not None:
        return id(value.base)
    return id(value)
