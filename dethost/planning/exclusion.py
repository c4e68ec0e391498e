"""Examples whose rows become filler, while the order stays as it is."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from dethost.planning.buckets import bucket_name
from dethost.planning.order import FILLER, ONLY, Draws, Order
from dethost.planning.state import State
from dethost.util.vectors import Ints, grouped

_MAX_INDICES_IN_STATE = 64
_MAX_INDICES_SHOWN = 8
_NONE = np.zeros(0, np.int64)


class Exclusion:
    """The Loader's `exclude`, as ascending indices for each of an order's sources."""

    def __init__(self, exclude: Any, order: Order) -> None:
        by_name = _indices_by_name(exclude, order)
        self._by_name = {name: by_name[name] for name in sorted(by_name) if len(by_name[name])}
        self._by_number = [by_name.get(name, _NONE) for name in order.names]

    def indices(self, source: int) -> Ints:
        """Returns the excluded indices of the source with this number."""
        return self._by_number[source]

    def holds(self, source: int, indices: Ints) -> np.ndarray:
        """Returns whether each of a source's indices is excluded."""
        return _is_among(indices, self._by_number[source])

    def applied(self, draws: Draws) -> Draws:
        """Returns the draws with `FILLER` in place of each excluded index."""
        indices = draws.indices.copy()
        for source, rows in grouped(draws.sources):
            if len(self._by_number[source]):
                indices[rows[self.holds(source, indices[rows])]] = FILLER
        return draws._replace(indices=indices)

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return {name: _digest(indices) for name, indices in self._by_name.items()}

    def describe(self) -> str | None:
        """Returns a text that differs for any other exclusion, for hosts and locks to compare."""
        parts = [
            f"{len(indices)} of the examples{_where(name)} ({self._digests[name]})"
            for name, indices in self._by_name.items()
        ]
        return ", ".join(parts) or None

    def summary(self) -> dict[str, Any]:
        """Returns what a state keeps, which stays small however many are excluded."""
        summary = {}
        for name, indices in self._by_name.items():
            stride = -(-len(indices) // _MAX_INDICES_IN_STATE)
            whole = f"{len(indices)}, {self._digests[name]}"
            summary[name] = {"all": whole, "some": indices[::stride].tolist()}
        return summary


def first_outside(excluded: Ints, start: int, count: int) -> Ints:
    """Returns the first indices from `start` on that are not among the ascending `excluded`.

    >>> first_outside(np.array([0, 1, 2, 4]), 1, 3)
    array([3, 5, 6])
    """
    later = excluded[np.searchsorted(excluded, start) :]
    # Each of these is the wanted index if no exclusion comes before it.
    unshifted = start + np.arange(count)
    return unshifted + np.searchsorted(later - np.arange(len(later)), unshifted, "right")


def no_longer_excluded(state: State, exclusion: Exclusion | None) -> list[str]:
    """Describes the examples that the state's run has excluded, and this run does not.

    The state keeps only 64 of a source's excluded indices. So if this run excludes more examples
    than that one did, the result can miss the others.
    """
    by_name = exclusion._by_name if exclusion else {}
    found = []
    try:
        for name, saved in (state.get("excluded") or {}).items():
            indices = by_name.get(name, _NONE)
            sample = np.array(saved["some"], np.int64)
            returned = sample[~_is_among(sample, indices)].tolist()
            count = int(saved["all"].split(",")[0])
            if returned or (len(indices) <= count and _count_and_digest(indices) != saved["all"]):
                such_as = f", such as {returned[:_MAX_INDICES_SHOWN]}" if returned else ""
                found.append(f"some of {count}{_where(name)}{such_as}")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return ["its list of them is damaged"]
    return found


def _digest(indices: Ints) -> str:
    return hashlib.sha256(indices.astype("<i8").data).hexdigest()[:16]


def _count_and_digest(indices: Ints) -> str:
    return f"{len(indices)}, {_digest(indices)}"


def _where(name: str) -> str:
    return "" if name == ONLY else f" in {name!r}"


def _is_among(indices: Ints, ascending: Ints) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(indices), bool)
    nearest = ascending.take(np.searchsorted(ascending, indices), mode="clip")
    is_found: np.ndarray = nearest == indices
    return is_found


def _indices_by_name(exclude: Any, order: Order) -> dict[str, Ints]:
    sizes = order.sizes
    if not order.has_names:
        if isinstance(exclude, Mapping):
            raise ArgumentTypeError(
                "exclude is a dict, which is for a Mixture. For one source, pass its indices."
            )
        return {ONLY: _as_indices("exclude", exclude, sizes[ONLY])}
    if not isinstance(exclude, Mapping):
        raise ArgumentTypeError(
            f"A {order.kind}'s indices count within each source, so exclude must be a dict such as "
            f"{{{order.names[0]!r}: [17, 42]}}, not {exclude!r:.80}."
        )
    if order.has_buckets:  # As `Buckets` names the keys that `group_by` gives.
        exclude = {bucket_name(key): indices for key, indices in exclude.items()}
    for name in exclude:
        if name not in sizes:
            raise ArgumentError(
                f"exclude names {name!r}, which is none of the sources {list(sizes)!r:.200}."
            )
    return {
        str(name): _as_indices(f"exclude[{name!r}]", given, sizes[name])
        for name, given in exclude.items()
    }


def _as_indices(name: str, given: Any, size: int) -> Ints:
    """Returns a user's indices, ascending and distinct, or refuses them."""
    is_plain_iterable = isinstance(given, Iterable) and not hasattr(given, "__array__")
    try:
        array = np.asarray(
            list(given) if is_plain_iterable and not isinstance(given, bytes) else given
        )
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"{name} must be a flat sequence of indices, such as [17, 42], not {given!r:.80}. For "
            "a boolean mask, pass np.flatnonzero(mask)."
        )
    outside = array[(array < 0) | (array >= size)]
    if len(outside):
        hint = " -1 stands for filler, so leave it out." if outside[0] == FILLER else ""
        raise OutOfRangeError(
            f"{name} has the index {outside[0]}, but the source has {size} examples, numbered "
            f"from 0.{hint}"
        )
    # `np.unique` hashes, which takes many times as long.
    ascending = np.sort(array.astype(np.int64))
    return ascending[np.diff(ascending, prepend=-1) > 0]
