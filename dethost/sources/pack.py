"""Rows that hold several examples of another source, as a reader."""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from absl import logging

from dethost.batching.packable import RowForm
from dethost.batching.processors import Processor
from dethost.batching.raw import Failure, Stored
from dethost.errors import ArgumentError
from dethost.formats import block_cache
from dethost.graphs.processors import GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning import packing
from dethost.planning.packing import Packing, PackRules, Segments
from dethost.sources.joint import Joint, kin_of
from dethost.sources.measuring import ScannedSlicer
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import PROBED_ROWS, Reader
from dethost.util import trees
from dethost.util.vectors import Ints, grouped

_MOST_NAMED = 4


def warn_of_other_blanks(readers: Iterable[Reader]) -> None:
    values: dict[str, list[Any]] = {}
    for name, value in (pair for reader in readers for pair in (reader.pad_values or {}).items()):
        if value == value and value not in values.setdefault(name, []):
            values[name].append(value)
    if differing := {name: own for name, own in values.items() if len(own) > 1}:
        logging.warning(
            "The packed sources pad with different values, %s, and all filler gets the first. "
            "Give each pack the same values=.",
            differing,
        )


class PackedReader(Reader):
    """A row fails as a whole if one of its examples does."""

    def __init__(self, reader: Reader, rules: PackRules, values: Any) -> None:
        self._reader = reader
        self._slicer = reader.slicer(rules) or ScannedSlicer(reader, rules)
        self._rows = RowForm(self._slicer.chosen, rules, values)
        with reader.kept_open():
            self._packing = Packing(len(reader), self._slicer.lengths, rules)
        self.is_remote, self.files, self.pad_values = (
            reader.is_remote,
            reader.files,
            self._rows.pad_values,
        )
        self.runs_python = isinstance(self._slicer, ScannedSlicer)
        self.holds_gil = reader.holds_gil
        self.is_scattered = rules.method == "best_fit"
        # Windows are read by one thread of the process that iterates, and only runs gain by them.
        if not self.is_scattered and not reader.runs_python:
            self.example_bytes = self._rows.row_bytes
        if reader.block_stats and not self.is_scattered:
            rows_of_block = reader.block_stats.examples_in_block * len(self) / max(len(reader), 1)
            self.block_stats = block_cache.BlockStats(
                reader.block_stats.decoded_bytes, rows_of_block
            )
        self._check_overflow()
        self._warn(values)

    def _check_overflow(self) -> None:
        rules, overlong = self._packing.rules, self._packing.overlong
        if not overlong.count or rules.overflow == "split":
            return
        feature = f" in {rules.names[overlong.column]!r}" if rules.names else ""
        verb = "is" if overlong.count == 1 else "are"
        found = (
            f"{overlong.count} of {len(self._reader)} examples {verb} longer than "
            f"length={rules.length}"
        )
        if rules.overflow == "error":
            ways = "'truncate' or 'drop'" if rules.names else "'split', 'truncate' or 'drop'"
            raise ArgumentError(
                f"{found}. The longest has {overlong.length} tokens{feature}, at "
                f"{self._reader.describe(overlong.index)}. Raise the length, or pass "
                f"overflow={ways}."
            )
        lost = self._packing.lost_tokens
        logging.warning(
            "%s, so overflow=%r leaves out %d of %d tokens.",
            *(found, rules.overflow, lost, lost + self._packing.tokens),
        )

    def _warn(self, values: Any) -> None:
        specs = {trees.name_of(path): spec for path, spec in self._slicer.chosen.specs.items()}
        if np.isscalar(values) and values and len(specs) > 1:
            logging.warning(
                "values=%r fills the padding of all of %s. If one is a mask, name the others, as "
                "in values={%r: %r}.",
                *(values, list(specs), next(iter(specs)), values),
            )
        has_matrices = any(len(spec.shape or ()) > 1 for spec in specs.values())
        if has_matrices and self._packing.longest == 1:
            logging.warning(
                "Every example has the length 1, since pack joins arrays along their first axis. "
                "If that is a tokenizer's batch axis, take [0] of its result."
            )
        if left_out := self._slicer.chosen.left_out:
            logging.warning(
                "pack leaves out the features %s. Rows hold the arrays of numbers that have a "
                "length, and with max_segments also numbers and strings that every example has.",
                left_out,
            )
        block_stats = self._reader.block_stats
        if (
            self.is_scattered
            and block_stats
            and block_stats.decoded_bytes > block_cache.most_bytes()
        ):
            logging.warning(
                "A packed row takes its examples from anywhere, so each decodes a row group or "
                "compressed file: the data's %d MB do not fit the cache of %d MB. Call "
                "source.prepare(directory) before pack, or raise DETHOST_DECODED_CACHE_BYTES.",
                *(block_stats.decoded_bytes / 1e6, block_cache.most_bytes() / 1e6),
            )

    def __len__(self) -> int:
        return len(self._packing)

    def read(self, indices: Ints) -> Stored:
        if not len(indices):
            shapes: list[Any] = [(0, *(spec.shape or ())) for spec in self._rows.form.specs]
            return Stored(list(map(np.zeros, shapes, (x.dtype for x in self._rows.form.specs))), {})
        segments = self._packing.segments(indices)
        pieces, failures = self._slicer.slices(segments.indices, segments.starts, segments.lengths)
        failed: dict[int, Failure] = {}
        # An error comes before damage, which may be masked.
        for place, failure in sorted(failures.items(), key=lambda x: (x[1].is_damage, x[0])):
            row = int(segments.owners[place])
            if row not in failed:
                failed[row] = self._of_row(failure, int(segments.indices[place]), int(indices[row]))
        return Stored(self._rows.rows(len(indices), segments, pieces), failed)

    def _of_row(self, failure: Failure, index: int, row: int) -> Failure:
        example = self._reader.describe(index)
        start = f"Packed row {row} holds {example}" if failure.is_damage else f"it holds {example}"
        return failure._replace(problem=f"{start}: {failure.problem}")

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        fits = not self._reader.runs_python and self.stored_bytes(indices) <= most_bytes
        return self.read(indices) if fits else None

    def stored_bytes(self, indices: Ints) -> float:
        return len(indices) * self._rows.row_bytes

    @property
    def kin(self) -> Hashable | None:
        if isinstance(self._slicer, ScannedSlicer) or (kin := kin_of(self._reader)) is None:
            return None
        return kin, self._packing.rules, repr((self._rows.form, self._rows.pad_values))

    def joined(self, readers: Sequence[Any]) -> Reader | None:
        documents = Joint.of([reader._reader for reader in readers])
        slicer = documents and documents.reader.slicer(self._packing.rules)
        if not documents or not slicer or slicer.chosen.specs != self._slicer.chosen.specs:
            return None
        whole: Any = copy.copy(self)
        whole._reader, whole._slicer = documents.reader, slicer
        whole._packing = _JointPacking([reader._packing for reader in readers], documents)
        return cast(Reader, whole)

    @property
    def decoder(self) -> Processor:
        return self._rows.form

    def fused(self, settings: ProcessOptions) -> Processor | None:
        return GraphProcessor(self._rows.form, settings) if settings.preprocess else None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        rules = self._packing.rules
        settings = {
            "packing": packing.VERSION,
            "length": rules.length,
            "method": rules.method,
            "overflow": rules.overflow,
            "max_segments": rules.max_segments,
            "values": {name: repr(x) for name, x in self._rows.pad_values.items() if x} or None,
            "lengths": self._packing.digest,
        }
        return {"dataset": {"packed": self._reader.identity, **settings}}

    @property
    def traits(self) -> dict[str, Any]:
        return self._reader.traits

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._reader.kept_open()

    def describe(self, index: int) -> str:
        held = self._packing.segments(np.array([index])).indices.tolist()
        more = f" and {len(held) - _MOST_NAMED} more" * (len(held) > _MOST_NAMED)
        return f"index {index} (a packed row of the examples {held[:_MOST_NAMED]}{more})"

    def pieces(self, row: int) -> list[tuple[int, int, int]]:
        found = self._packing.segments(np.array([row]))
        columns = found.indices, found.starts, found.starts + found.lengths.max(axis=1)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def landmarks(self) -> list[int]:
        found = []
        for first in self._reader.landmarks():
            later = range(first, min(first + PROBED_ROWS, len(self._reader)))
            found += next(filter(None, map(self._packing.rows_of, later)), [])[-1:]
        return found

    def origins(self, index: int) -> list[Origin]:
        return [
            origin.as_piece(document, start, stop)
            for document, start, stop in self.pieces(index)
            for origin in self._reader.origins(document)
        ]

    def holders(self, search: Search) -> list[Holder]:
        return [
            (row, origin.as_piece(document, start, stop))
            for document, origin in self._reader.holders(search)
            for row in dict.fromkeys(self._packing.rows_of(document))
            for held, start, stop in self.pieces(row)
            if held == document
        ]

    @property
    def tokens_and_room(self) -> tuple[int, int]:
        return self._packing.tokens, len(self) * sum(self._packing.rules.capacities)

    def __repr__(self) -> str:
        return f"<{len(self)} packed rows of {self._packing.rules.length}>"


class _JointPacking:
    """The rows of several packings end to end, of the examples of a joint reader."""

    def __init__(self, packings: Sequence[Packing], documents: Joint) -> None:
        self._packings, self._documents = packings, documents
        self._firsts = np.cumsum([0, *map(len, packings)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def segments(self, rows: Ints) -> Segments:
        parts = []
        for number, places in grouped(np.searchsorted(self._firsts, rows, "right") - 1):
            owners, indices, *rest = self._packings[number].segments(
                rows[places] - self._firsts[number]
            )
            parts.append(Segments(places[owners], self._documents.indices(number, indices), *rest))
        return Segments.merged(parts)
