"""Sources laid end to end."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.processors import Processor, examples_of
from dethost.batching.raw import Arrays, Stored
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats.block_cache import BlockStats
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.packing import PackRules
from dethost.sources.pack import warn_of_other_blanks
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import Reader
from dethost.sources.slicers import JoinedSlicer, Slicer
from dethost.sources.source import NativeSource, Source, reader_of
from dethost.sources.traits import digest
from dethost.util import arguments
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s, grouped, objects

# With more parts, a state holds a digest of their identities.
_MOST_NAMED = 16


def concatenate(sources: Iterable[Source]) -> Source:
    """Returns a source with all examples of the first, then all of the second, and so on.

    They may be of any kinds, and need the same features only after `preprocess_fn`.

    >>> import dethost
    >>> list(concatenate([dethost.SequenceSource([1, 2]), dethost.SequenceSource([3])]))
    [1, 2, 3]
    """
    if isinstance(sources, Source | Mapping | set | frozenset) or not isinstance(sources, Iterable):
        raise ArgumentTypeError(f"concatenate needs a list of sources, not {sources!r:.80}.")
    parts = list(sources)
    for number, part in enumerate(parts):
        if not isinstance(part, Source):
            raise ArgumentTypeError(
                f"concatenate needs sources, but item {number} is {part!r:.80}. Wrap it, as in "
                "FileSource(path) or SequenceSource(examples)."
            )
    if not parts:
        raise ArgumentError("concatenate needs at least one source.")
    return _Concatenation(list(map(reader_of, parts)))


def _rejoined(cells: Sequence[Arrays]) -> Arrays:
    return [np.concatenate(column) for column in zip(*cells, strict=True)]


class _Routed:
    """Hands each row to the processor of its part."""

    known = None

    def __init__(self, processors: Mapping[int, Processor]) -> None:
        self._processors = processors

    def run(self, arrays: Arrays, keys: UInt64s) -> list[Tree]:
        results = np.empty(len(keys), object)
        for part, rows in grouped(arrays[0]):
            try:
                made = self._processors[part].run(_rejoined(arrays[1][rows].tolist()), keys[rows])
            except RowError as error:
                raise error.among(rows) from error.__cause__
            results[rows] = objects(list(examples_of(made)))
        return list(results)


class _Concatenation(NativeSource):
    """A row is the number of its part, and a cell with that part's arrays for this row alone."""

    def __init__(self, parts: list[Reader]) -> None:
        self._parts = parts
        self._used = used = {number: part for number, part in enumerate(parts) if len(part)}
        arguments.integer("the sources' size", sum(map(len, parts)), most=arguments.MAX_SIZE)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.is_remote = any(part.is_remote for part in used.values())
        self.runs_python = any(part.runs_python for part in used.values())
        self.is_scattered = any(part.is_scattered for part in used.values())
        self.holds_gil = all(part.holds_gil for part in used.values())
        sizes = [part.example_bytes and part.example_bytes * len(part) for part in used.values()]
        if used and None not in sizes:
            self.example_bytes = sum(filter(None, sizes)) / len(self)
        if block_stats := [part.block_stats for part in used.values() if part.block_stats]:
            totals, blocks = zip(*block_stats, strict=True)
            self.block_stats = BlockStats(
                sum(totals), float(np.average(blocks, weights=np.add(totals, 1)))
            )
        self.files = [file for part in used.values() for file in part.files]
        part_boundaries = (
            int(self._starts[n]) + x for n, part in used.items() for x in (0, *part.part_boundaries)
        )
        self.part_boundaries = list(part_boundaries)[1:]
        warn_of_other_blanks(used.values())
        self.pad_values = next((part.pad_values for part in used.values() if part.pad_values), None)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "decoder"}

    def _locate(self, indices: Any) -> tuple[Any, Any]:
        parts = np.searchsorted(self._starts, indices, "right") - 1
        return parts, indices - self._starts[parts]

    def read(self, indices: Ints) -> Stored:
        stored = self._read(indices, None)
        assert stored is not None
        return stored

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._read(indices, most_bytes)

    def _read(self, indices: Ints, most_bytes: float | None) -> Stored | None:
        parts, own = self._locate(indices)
        cells, failures = np.empty(len(indices), object), {}
        for number, rows in grouped(parts):
            stored: Stored | None
            if most_bytes is None:
                stored = self._parts[number].read(own[rows])
            else:
                share = most_bytes * len(rows) / len(indices)
                stored = self._parts[number].read_within(own[rows], share)
            if stored is None:
                return None
            # Copies, so that a row does not take all that was read with it along to a worker.
            columns = ([x[n : n + 1].copy() for n in range(len(rows))] for x in stored.arrays)
            cells[rows] = objects(list(zip(*columns, strict=True)))
            failures.update({int(rows[row]): why for row, why in stored.failures.items()})
        return Stored([parts, cells], failures)

    @functools.cached_property
    def decoder(self) -> Processor:
        return _Routed({number: part.decoder for number, part in self._used.items()})

    def fused(self, settings: ProcessOptions) -> Processor:
        processors = {}
        for number, part in self._used.items():
            own = None if settings.excluded is None else settings.excluded - self._starts[number]
            processors[number] = part.processor(dataclasses.replace(settings, excluded=own))
        return _Routed(processors)

    def slicer(self, rules: PackRules) -> Slicer | None:
        parts = [slicer for part in self._used.values() if (slicer := part.slicer(rules))]
        if len(parts) < len(self._used):
            return None
        return JoinedSlicer.of(parts, self._starts[list(self._used)], rules)

    @property
    def identity(self) -> dict[str, Any]:
        parts = [{**part.identity, "size": len(part)} for part in self._parts]
        return {"dataset": {"joined": parts if len(parts) <= _MOST_NAMED else _digest_of(parts)}}

    @property
    def traits(self) -> dict[str, Any]:
        traits = {
            f"source {number}'s {name}": value
            for number, part in enumerate(self._parts)
            for name, value in part.traits.items()
        }
        return traits if len(self._parts) <= _MOST_NAMED else {"sources": _digest_of(traits)}

    def is_damaged(self, stored: Stored, row: int) -> bool:
        parts, cells = stored.arrays
        return bool(self._parts[parts[row]].is_damaged(Stored(list(cells[row]), {}), 0))

    def stored_bytes(self, indices: Ints) -> float:
        parts, own = self._locate(indices)
        return sum(self._parts[part].stored_bytes(own[rows]) for part, rows in grouped(parts))

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._used.values():
                stack.enter_context(part.kept_open())
            yield

    def block_start(self, index: int) -> int:
        part, own = self._locate(index)
        return int(self._starts[part] + self._parts[part].block_start(int(own)))

    def describe(self, index: int) -> str:
        part, own = self._locate(index)
        return f"index {index} (in source {part}, {self._parts[part].describe(int(own))})"

    def landmarks(self) -> list[int]:
        parts = self._used.items()
        return [int(self._starts[n]) + index for n, part in parts for index in part.landmarks()]

    def origins(self, index: int) -> list[Origin]:
        part, own = self._locate(index)
        return [_in_part(origin, part) for origin in self._parts[part].origins(int(own))]

    def holders(self, search: Search) -> list[Holder]:
        return [
            (int(self._starts[number]) + index, _in_part(origin, number))
            for number, part in self._used.items()
            for index, origin in part.holders(search)
        ]


def _in_part(origin: Origin, part: int) -> Origin:
    return origin if origin.file else origin._replace(unit=f"part {part}, {origin.unit}")


def _digest_of(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())
