"""Examples whose rows become filler, while the order stays as it is."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from dethost.planning.order import FILLER, Draws
from dethost.util.vectors import Ints, grouped

# The name under which a loader's only source stands.
ONLY = ""
_MOST_LISTED = 64


class Exclusion:
    """Sorted indices for each source. `names` are the sources in the order of their numbers."""

    def __init__(self, indices: Mapping[str, Ints], names: Sequence[str]) -> None:
        self._by_name = {name: own for name, own in sorted(indices.items()) if len(own)}
        self._by_number = [indices.get(name, np.zeros(0, np.int64)) for name in names]

    @classmethod
    def of_source(cls, exclude: Any, size: int) -> "Exclusion":
        if isinstance(exclude, Mapping):
            raise ArgumentTypeError(
                "exclude is a dict, which is for a Mixture. For one source, pass its indices."
            )
        return cls({ONLY: _as_indices("exclude", exclude, size)}, [ONLY])

    @classmethod
    def of_mixture(cls, exclude: Any, sizes: Mapping[str, int], names: list[str]) -> "Exclusion":
        if not isinstance(exclude, Mapping):
            raise ArgumentTypeError(
                f"A Mixture's indices count within each source, so exclude must be a dict such as "
                f"{{{names[0]!r}: [17, 42]}}, not {exclude!r:.80}."
            )
        if unknown := [name for name in exclude if name not in sizes]:
            raise ArgumentError(
                f"exclude names {unknown[0]!r}, which is none of the sources {list(sizes)!r:.200}."
            )
        indices = {str(x): _as_indices(f"exclude[{x!r}]", exclude[x], sizes[x]) for x in exclude}
        return cls(indices, names)

    def indices(self, source: int) -> Ints:
        return self._by_number[source]

    def holds(self, source: int, indices: Ints) -> np.ndarray:
        return _among(indices, self._by_number[source])

    def applied(self, draws: Draws) -> Draws:
        indices = draws.indices.copy()
        for source, rows in grouped(draws.sources):
            if len(self._by_number[source]):
                indices[rows[self.holds(source, indices[rows])]] = FILLER
        return draws._replace(indices=indices)

    def digests(self) -> dict[str, str]:
        return {
            name: f"{len(own)}, {hashlib.sha256(own.astype('<i8').data).hexdigest()[:16]}"
            for name, own in self._by_name.items()
        }

    def words(self) -> str | None:
        """Describes it, so that others differ."""
        parts = []
        for name, digest in self.digests().items():
            where = f" in {name!r}" * (name != ONLY)
            parts.append(digest.replace(", ", f" of the examples{where} (") + ")")
        return ", ".join(parts) or None

    def summary(self) -> dict[str, Any]:
        """Returns what a state keeps, which stays small however many are excluded."""
        digests = self.digests()
        return {
            name: {"all": digests[name], "some": own[:: -(-len(own) // _MOST_LISTED)].tolist()}
            for name, own in self._by_name.items()
        }

    def returned(self, summary: Any) -> list[str]:
        """Describes what a state's run has excluded, and this does not."""
        found, digests = [], self.digests()
        for name, saved in (summary or {}).items():
            own = self._by_name.get(name, np.zeros(0, np.int64))
            some = np.array(saved["some"], np.int64)
            back, count = some[~_among(some, own)].tolist(), int(saved["all"].split(",")[0])
            if back or (len(own) <= count and digests.get(name) != saved["all"]):
                such = f", such as {back[:8]}" * bool(back)
                found.append(f"some of {count}{f' in {name!r}' * (name != ONLY)}{such}")
        return found


def _among(indices: Ints, ascending: Ints) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(indices), bool)
    is_found: np.ndarray = (
        ascending.take(np.searchsorted(ascending, indices), mode="clip") == indices
    )
    return is_found


def _as_indices(name: str, given: Any, size: int) -> Ints:
    is_plain = isinstance(given, Iterable) and not hasattr(given, "__array__")
    try:
        array = np.asarray(list(given) if is_plain and not isinstance(given, bytes) else given)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"{name} must be a flat sequence of indices, such as [17, 42], not {given!r:.80}. For "
            "a boolean mask, pass np.flatnonzero(mask)."
        )
    if len(outside := array[(array < 0) | (array >= size)]):
        hint = " -1 stands for filler, so leave it out." * bool(outside[0] == FILLER)
        raise OutOfRangeError(
            f"{name} has the index {outside[0]}, but the source has {size} examples, numbered "
            f"from 0.{hint}"
        )
    return np.unique(array.astype(np.int64))
