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
# A result is compared with the two before it.
CALLS_TO_NOTICE = 3
# Not for ever, since a stored example also comes again when its index does.
_CALLS_IN_TURNS = 64


def copy_example(tree: Tree, originals: list[Any] | None = None) -> Tree:
    """Returns a copy of an example or a batch, and adds what it copied to `originals`."""
    originals = [] if originals is None else originals
    if type(tree) is dict and (flat := _flat_copy(tree, originals)) is not None:
        return flat
    copier = _Copier(originals)
    is_record = getattr(tree, "__dict__", None) and _is_shared(type(tree))
    if is_record and not hasattr(tree, "__del__") and trees.children(tree) is None:
        copier.originals.append(tree)
        return copier.of_fields(tree)
    return copier.of(tree)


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


def _is_shared(kind: Any) -> bool:
    """Whether values are immutable, or are things with an identity, which a copy would not have."""
    if issubclass(kind, _IMMUTABLE) or kind.__module__.startswith("pyarrow"):
        return True
    is_data = kind.__eq__ is not object.__eq__ or hasattr(kind, "__array__")
    return not is_data or hasattr(kind, "__del__")


class _Copier:
    def __init__(self, originals: list[Any]) -> None:
        self.originals = originals
        # Records may point at each other, and at the list that holds them.
        self._done: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        kind = type(value)
        result: Any
        if kind in _COMMON_SCALARS:
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            result = value.copy("K")
        elif kind is dict:
            result = dict(zip(value, map(self.of, value.values()), strict=True))
        elif id(value) in self._done:
            return self._done[id(value)]
        elif (result := self._copy(value)) is value or isinstance(value, tuple):
            return result
        self.originals.append(value)
        return result

    def _copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return objects(self._of_list(value.ravel().tolist())).reshape(value.shape)
        if type(value) is list:
            return self._of_list(value)
        if (branches := trees.children(value)) is not None:
            return trees.rebuild(value, [self.of(child) for _, child in branches])
        if _is_shared(type(value)):
            return value
        if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            return self.of_fields(value)
        return _of_value(value)

    def _of_list(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if kinds <= _COMMON_SCALARS or (
            all(map(_is_shared, kinds)) and trees.children(items[0]) is None
        ):
            return items.copy()
        result: list[Any] = []
        if self._done:
            self._done[id(items)] = result
            self.originals.append(items)  # Keeps its id taken.
        result.extend(self.of(item) for item in items)
        return result

    def of_fields(self, record: Any) -> Any:
        try:
            twin = copy.copy(record)
        except Exception:  # It is a handle, and no data.
            return record
        if twin is not record:
            self._done[id(record)] = twin
            names = getattr(record, "__dict__", None) or getattr(record, "__dataclass_fields__", ())
            for name in [name for name in names if hasattr(record, name)]:
                object.__setattr__(twin, name, self.of(getattr(record, name)))
        return twin


def _of_value(value: Any) -> Any:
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
    """Calls some code of a user's, and copies each result before that code runs again.

    Threads call it at once, except while it returns objects that it has just returned. Then they
    take turns, since one would refill the buffer that another is copying.
    """

    def __init__(self, code: Any) -> None:
        self._code = code
        self._turns_left = 0
        self._locks: dict[int, threading.RLock] = {}
        # Each with the objects themselves, so that no new one can come to lie at their address.
        self._recent: tuple[dict[int, Any], dict[int, Any]] = {}, {}

    def call(self, function: Callable[..., Any], *args: Any) -> Tree:
        if self._turns_left <= 0:
            return self._call(function, *args)
        # One for each process, since a fork may catch it held.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            return self._call(function, *args)

    def _call(self, function: Callable[..., Any], *args: Any) -> Tree:
        originals: list[Any] = []
        result = copy_example(function(*args), originals)
        places = {_place(original): original for original in originals}
        last, earlier = self._recent
        self._recent = places, last
        if not (places.keys().isdisjoint(last) and places.keys().isdisjoint(earlier)):
            self._turns_left = _CALLS_IN_TURNS
        elif self._turns_left > 0:
            self._turns_left -= 1
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return copying_caller, (self._code,)


_owners: weakref.WeakValueDictionary[int, CopyingCaller] = weakref.WeakValueDictionary()


def copying_caller(code: Any) -> CopyingCaller:
    """Returns the one owner of a function or a sequence, however many loaders use it."""
    return _owners.setdefault(id(code), CopyingCaller(code))


def _place(value: Any) -> int:
    """Returns a number that two objects share if they are one buffer."""
    if type(value) is dict:
        return id(value)
    if isinstance(value, np.ndarray):
        return id(value) if value.base is None else int(value.__array_interface__["data"][0])
    if isinstance(value, memoryview):
        return _place(np.asarray(value))
    return id(value.base if isinstance(value, np.void) and value.base is not None else value)
