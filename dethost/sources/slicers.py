"""Reading parts of examples, and their lengths, for packing."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.packable import PackedFeatures
from dethost.batching.processors import Processed
from dethost.batching.raw import Failure, Stored
from dethost.planning.packing import PackRules
from dethost.util.vectors import Ints, grouped, ranges_up_to


class Slices(NamedTuple):
    """For each chosen feature, the slices end to end. One that failed has its size all the same.

    A column may have a narrower dtype than its feature.
    """

    columns: list[np.ndarray]
    failures: Mapping[int, Failure]


class Slicer(Protocol):
    """Threads may share it, and it pickles. Lengths have a column for each of a row's lengths."""

    @property
    def chosen(self) -> PackedFeatures: ...

    def lengths(self, indices: Ints) -> Ints: ...

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        """Cuts sequences. A scalar comes whole, once for each slice."""


class SelectedSlicer:
    def __init__(self, slicer: Slicer, indices: Ints) -> None:
        self._slicer, self._indices, self.chosen = slicer, indices, slicer.chosen

    def lengths(self, indices: Ints) -> Ints:
        return self._slicer.lengths(self._indices[indices])

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        return self._slicer.slices(self._indices[indices], starts, lengths)


class JoinedSlicer:
    """Slicers with the same features, of which each begins at its entry of `firsts`."""

    def __init__(
        self, parts: Sequence[Slicer], firsts: Ints, chosen: PackedFeatures, rules: PackRules
    ):
        self._parts, self._firsts, self.chosen = parts, firsts, chosen
        self._columns = chosen.columns(rules)

    @classmethod
    def of(cls, parts: Sequence[Slicer], firsts: Ints, rules: PackRules) -> "JoinedSlicer | None":
        chosen = parts[0].chosen if parts else None
        for part in parts[1:]:
            chosen = chosen and chosen.joined(part.chosen)
        return cls(parts, firsts, chosen, rules) if chosen else None

    def _by_part(self, indices: Ints) -> list[tuple[Slicer, Ints, Ints]]:
        parts = grouped(np.searchsorted(self._firsts, indices, "right") - 1)
        return [(self._parts[n], rows, indices[rows] - self._firsts[n]) for n, rows in parts]

    def lengths(self, indices: Ints) -> Ints:
        parts = self._by_part(indices)
        found = np.concatenate([part.lengths(own) for part, _, own in parts])
        return found[np.concatenate([rows for _, rows, _ in parts]).argsort()]

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        parts = self._by_part(indices)
        found = [part.slices(own, starts[rows], lengths[rows]) for part, rows, own in parts]
        order, columns, failures = np.concatenate([rows for _, rows, _ in parts]), [], {}
        for (_, rows, _), own in zip(parts, found, strict=True):
            failures.update({int(rows[row]): why for row, why in own.failures.items()})
        for number, column in enumerate(self._columns):
            sizes = np.ones_like(indices) if column is None else lengths[:, column]
            flat = np.concatenate([own.columns[number] for own in found])
            columns.append(np.empty_like(flat))
            heads = (sizes.cumsum() - sizes)[order]
            columns[-1][heads.repeat(sizes[order]) + ranges_up_to(sizes[order])] = flat
        return Slices(columns, failures)


def sound_part(
    decode: Callable[[Stored], Processed], stored: Stored, is_damaged: Callable[[Stored, int], bool]
) -> tuple[Processed, Ints, dict[int, Failure]]:
    """Returns what can be decoded, its places among the rows, and why the others cannot."""
    failures = dict(stored.failures)
    while len(sound := np.delete(np.arange(len(stored.arrays[0])), list(failures))):
        own = stored.take(sound) if failures else stored
        try:
            return decode(own), sound, failures
        except RowError as error:
            row, cause = max(error.row, 0), error.__cause__
            is_damage = error.is_damage or is_damaged(own, row)
            cause = cause if isinstance(cause, Exception) else None
            failures[int(sound[row])] = Failure(str(error), cause, is_damage)
    return [], sound, failures
