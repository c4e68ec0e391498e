"""Copies, so that users' code and dethost never hold the same mutable object."""

import collections
import copy
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dethost import trees
from dethost.arrays import objects
from dethost.trees import Tree

_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))
_PLAINLY_IMMUTABLE = frozenset([int, float, bool, str, bytes])
_RESULTS_REMEMBERED = 2
CALLS_TO_NOTICE = _RESULTS_REMEMBERED + 1
# Not for ever, since a stored example also comes again when its index does.
_CALLS_IN_TURNS = 64


def owned(tree: Tree, originals: list[Any] | None = None) -> Tree:
    """Returns a deep copy, and adds the mutable objects that it copied to `originals`."""
    # A bare `object()` is a marker, which is known by its identity.
    if isinstance(tree, _IMMUTABLE) or type(tree) is object:
        return tree
    result = _copied(tree, originals)
    if originals is not None and result is not tree and not isinstance(tree, tuple):
        originals.append(tree)
    return result


def _copied(tree: Tree, originals: list[Any] | None) -> Tree:
    if isinstance(tree, np.ndarray):
        if tree.dtype != object:
            return tree.copy("K")
        return objects(_each_owned(tree.ravel().tolist(), originals)).reshape(tree.shape)
    if type(tree) is list:
        return _each_owned(tree, originals)
    if (branches := trees.children(tree)) is not None:
        return trees.rebuild(tree, [owned(child, originals) for _, child in branches])
    if isinstance(tree, memoryview):
        return np.array(tree).data
    # A deep copy of a row of these would copy the whole table that it is a view of.
    if hasattr(type(tree), "untyped_storage"):  # PyTorch
        return tree.clone()
    if type(tree).__module__.startswith("pyarrow"):  # Immutable
        return tree
    try:
        return copy.deepcopy(tree)
    except Exception:  # A handle, such as an open file, is no data that could be overwritten.
        return tree


def _each_owned(items: list[Any], originals: list[Any] | None) -> list[Any]:
    if _PLAINLY_IMMUTABLE.issuperset(map(type, items)):
        return items.copy()
    return [owned(item, originals) for item in items]


class Owner:
    """Calls one function of a user's, and copies each result before that function runs again.

    Threads call it at once, except while it returns objects that it has just returned. Then they
    take turns, since one would refill the buffer that another is copying.
    """

    def __init__(self) -> None:
        self._turns_left = 0
        self._locks: dict[int, threading.RLock] = {}
        # Each with the objects themselves, so that no new one can come to lie at their address.
        self._recent: collections.deque[dict[int, Any]]
        self._recent = collections.deque([{}] * _RESULTS_REMEMBERED, _RESULTS_REMEMBERED)

    def call(self, function: Callable[..., Any], *args: Any) -> Tree:
        if self._turns_left <= 0:
            return self._call(function, *args)
        # One for each process, since a fork may catch it held.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            return self._call(function, *args)

    def _call(self, function: Callable[..., Any], *args: Any) -> Tree:
        originals: list[Any] = []
        result = owned(function(*args), originals)
        places = dict(_places(originals))
        if any(not places.keys().isdisjoint(before) for before in self._recent.copy()):
            self._turns_left = _CALLS_IN_TURNS
        elif self._turns_left > 0:
            self._turns_left -= 1
        self._recent.append(places)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, ()


def _places(originals: list[Any]) -> Iterator[tuple[int, Any]]:
    for value in originals:
        is_view = isinstance(value, np.ndarray) and value.base is not None
        yield value.__array_interface__["data"][0] if is_view else id(value), value
