"""Readers that only renumber others, as for `concatenate` and a mixture's merged reads."""

import abc
import bisect
import contextlib
import dataclasses
import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.failures import RowError, in_row_order
from dethost.batching.processors import Processed, Processor, examples_of
from dethost.batching.raw import RawBatch, RawParts
from dethost.batching.slices import PackedFeatures, Slicer, Slices
from dethost.formats.base import Facts
from dethost.formats.shards import digest
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.packing import PackRules
from dethost.planning.subsets import names_a_range
from dethost.sources.provenance import Depth, FileRecords, Holder, Origin, Provenance, Search
from dethost.sources.reader import Fusing, Merging, Reader, processor_for, slicer_for
from dethost.util import arguments, trees
from dethost.util.vectors import Ints, UInt64s, concatenated_ranges, grouped, objects, starts_of

# With more parts, a state holds a digest of their identities.
_MAX_NAMED_PARTS = 16


class Share(NamedTuple):
    """Those of some indices that lie in one part: their places, and their indices in the part."""

    part: int
    rows: Ints
    indices: Ints


class IndexMap(abc.ABC):
    """Maps each index to a part and an index there, through an array or by arithmetic.

    `IndexMapReader` does all else. The defaults suit a map onto one part.

    Attributes:
        joins_parts: Whether it may have several parts, whose rows are decoded in different ways.
        keeps_runs: Whether neighbouring indices in a part stay neighbours.
    """

    joins_parts = False
    keeps_runs = False

    @property
    def keeps_order(self) -> bool:
        """Whether ascending indices go through the parts in their order, and never back."""
        return True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def split(self, indices: Ints) -> list[Share]:
        """Returns the share of each part that has any of these indices."""

    @abc.abstractmethod
    def indices_of(self, part: int, inner: int) -> list[int]:
        """Returns the indices that stand for a part's example."""

    def samples_of(self, part: int, inner: list[int]) -> list[int]:
        """Turns a part's `part_samples` into those of this map."""
        return [index for sample in inner for index in self.indices_of(part, sample)]

    def label(self, part: int) -> str | None:
        """Introduces a part's name for an example, as "before selection" does."""
        return None

    def facts(self, parts: Sequence[Reader]) -> Facts:
        return parts[0].facts

    def identity(self, parts: Sequence[Reader]) -> dict[str, Any]:
        return parts[0].identity

    def fingerprint(self, parts: Sequence[Reader]) -> dict[str, Any]:
        return parts[0].fingerprint


class Concatenation(IndexMap):
    """Parts of these sizes, end to end."""

    joins_parts = True
    keeps_runs = True

    def __init__(self, sizes: Sequence[int]) -> None:
        arguments.integer("the sources' size", sum(sizes), most=arguments.MAX_SIZE)
        self.starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def split(self, indices: Ints) -> list[Share]:
        parts = np.searchsorted(self.starts, indices, "right") - 1
        return [Share(x, rows, indices[rows] - self.starts[x]) for x, rows in grouped(parts)]

    def indices_of(self, part: int, inner: int) -> list[int]:
        return [int(self.starts[part]) + inner]

    def label(self, part: int) -> str:
        return f"in source {part}"

    def facts(self, parts: Sequence[Reader]) -> Facts:
        return Facts.merged([part.facts for part in parts], list(map(len, parts)))

    def identity(self, parts: Sequence[Reader]) -> dict[str, Any]:
        joined = [{**part.identity, "size": len(part)} for part in parts]
        is_short = len(parts) <= _MAX_NAMED_PARTS or names_a_range(joined)
        return {"dataset": {"joined": joined if is_short else _digest_of(joined)}}

    def fingerprint(self, parts: Sequence[Reader]) -> dict[str, Any]:
        joined = {
            f"source {number}'s {name}": value
            for number, part in enumerate(parts)
            for name, value in part.fingerprint.items()
        }
        return joined if len(parts) <= _MAX_NAMED_PARTS else {"sources": _digest_of(joined)}


def _digest_of(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())


class Prefix(IndexMap):
    """The first examples of one part, under other facts and another identity."""

    keeps_runs = True

    def __init__(self, size: int, facts: Facts, identity: dict[str, Any]) -> None:
        self._size = size
        self._facts = facts
        self._identity = identity

    def __len__(self) -> int:
        return self._size

    def split(self, indices: Ints) -> list[Share]:
        return [Share(0, np.arange(len(indices)), indices)]

    def indices_of(self, part: int, inner: int) -> list[int]:
        return [inner] if inner < self._size else []

    def facts(self, parts: Sequence[Reader]) -> Facts:
        return self._facts

    def identity(self, parts: Sequence[Reader]) -> dict[str, Any]:
        return self._identity


class _OntoMerged(IndexMap):
    """Readers end to end, onto one reader that has the `distinct` innermost ones end to end."""

    def __init__(self, readers: Sequence[Reader], distinct: Sequence[Reader]) -> None:
        self._readers = readers
        self._outer = Concatenation(list(map(len, readers)))
        starts = Concatenation(list(map(len, distinct))).starts
        by_id = dict(zip(map(id, distinct), starts, strict=False))
        self._inner_starts = [by_id[id(_innermost(reader))] for reader in readers]

    def __len__(self) -> int:
        return len(self._outer)

    def split(self, indices: Ints) -> list[Share]:
        mapped = np.empty_like(indices)
        for part, rows, inner in self._outer.split(indices):
            reader = self._readers[part]
            while isinstance(reader, IndexMapReader):
                ((_, _, inner),) = reader.index_map.split(inner)
                (reader,) = reader.parts
            mapped[rows] = inner + self._inner_starts[part]
        return [Share(0, np.arange(len(indices)), mapped)]

    def indices_of(self, part: int, inner: int) -> list[int]:
        raise NotImplementedError("A merged reader only reads.")


class IndexMapReader(Reader):
    """The examples of some parts, as an `IndexMap` numbers them."""

    def __init__(self, parts: Sequence[Reader], index_map: IndexMap) -> None:
        self.parts = parts
        self.index_map = index_map
        self.facts = index_map.facts(parts)

    def __len__(self) -> int:
        return len(self.index_map)

    @property
    def used_parts(self) -> dict[int, Reader]:
        """The parts that are not empty, by number."""
        return {number: part for number, part in enumerate(self.parts) if len(part)}

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawBatch:
        shares = self.index_map.split(indices)
        if not self.index_map.joins_parts:
            return self.parts[0].read(shares[0].indices, max_bytes)
        parts = np.empty(len(indices), np.int64)
        batches = {}
        failures = []
        for part, rows, inner in shares:
            parts[rows] = part
            batches[part] = self.parts[part].read(inner, max_bytes * len(rows) / len(indices))
            failures += [failure.among(rows) for failure in batches[part].failures]
        return RawParts(parts, batches, failures=in_row_order(failures))

    def make_decoder(self) -> Processor[Any]:
        if not self.index_map.joins_parts:
            return self.parts[0].decoder
        return _Router({number: part.decoder for number, part in self.used_parts.items()})

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        if not self.index_map.joins_parts:
            # `excluded` goes on unmapped. It decides which example gives a part its types, so
            # mapping it would change the dtypes of existing runs.
            (only,) = self.parts
            return only.fuse(options) if isinstance(only, Fusing) else None
        shares = [] if options.excluded is None else self.index_map.split(options.excluded)
        excluded = {share.part: share.indices for share in shares}
        processors = {
            number: processor_for(part, dataclasses.replace(options, excluded=excluded.get(number)))
            for number, part in self.used_parts.items()
        }
        return _Router(processors)

    def slicer(self, rules: PackRules) -> Slicer | None:
        parts = self.used_parts if self.index_map.joins_parts else {0: self.parts[0]}
        slicers = {}
        features = None
        for number, part in parts.items():
            slicer = slicer_for(part, rules)
            if slicer is None:
                return None
            slicers[number] = slicer
            features = slicer.features if features is None else features.merged(slicer.features)
            if features is None:
                return None
        return (
            None if features is None else _IndexMapSlicer(slicers, self.index_map, features, rules)
        )

    @property
    def identity(self) -> dict[str, Any]:
        return self.index_map.identity(self.parts)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self.index_map.fingerprint(self.parts)

    @property
    def provenance(self) -> Provenance:
        return _IndexMapProvenance(self)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self.used_parts.values():
                stack.enter_context(part.kept_open())
            yield

    def stored_bytes(self, indices: Ints) -> float:
        shares = self.index_map.split(indices)
        return sum(self.parts[share.part].stored_bytes(share.indices) for share in shares)

    def is_damaged(self, raw: RawBatch, row: int) -> bool:
        if not self.index_map.joins_parts:
            return self.parts[0].is_damaged(raw, row)
        assert isinstance(raw, RawParts)
        part = int(raw.parts[row])
        return self.parts[part].is_damaged(raw.batches[part], int(raw.places[row]))


def merge_key(reader: Reader) -> Hashable | None:
    """Equal for the readers that `merge` takes together. None for one that it does not take."""
    innermost = _innermost(reader)
    return innermost.merge_key if len(reader) and isinstance(innermost, Merging) else None


def merge(readers: Sequence[Reader]) -> Reader | None:
    """Returns a reader of these end to end, whose rows any of them can decode.

    It is only a shortcut, and only reads and slices. Where that fails, the readers themselves must
    tell why.
    """
    # Buckets are often selections of one source.
    distinct: list[Any] = list({id(x): x for x in map(_innermost, readers)}.values())
    whole: Reader | None = distinct[0].merged(distinct)
    if whole is None or distinct == list(readers):
        return whole
    return IndexMapReader([whole], _OntoMerged(readers, distinct))


def _innermost(reader: Reader) -> Reader:
    while isinstance(reader, IndexMapReader) and not reader.index_map.joins_parts:
        (reader,) = reader.parts
    return reader


class _Router(Processor[RawParts]):
    """Hands each row to the processor of its part."""

    def __init__(self, processors: Mapping[int, Processor[Any]]) -> None:
        self._processors = processors

    def run(self, raw: RawParts, keys: UInt64s) -> Processed:
        results = []
        for part, rows in grouped(raw.parts):
            try:
                results.append((rows, self._processors[part].run(raw.batches[part], keys[rows])))
            except RowError as error:
                raise error.among(rows) from error.__cause__
        return _interleave_columns(results, len(keys)) or _interleave_examples(results, len(keys))


def _interleave_examples(results: list[tuple[Ints, Processed]], count: int) -> Processed:
    examples = np.empty(count, object)
    for rows, result in results:
        examples[rows] = objects(list(examples_of(result)))
    return list(examples)


def _interleave_columns(results: list[tuple[Ints, Processed]], count: int) -> Columns | None:
    """Gives the same examples without taking them apart, if all parts have like plain arrays."""
    parts = [result for _, result in results if isinstance(result, Columns)]
    if len(parts) < len(results):
        return None
    outline = _outline(parts[0])
    if outline is None or any(_outline(part) != outline for part in parts[1:]):
        return None
    columns = [np.empty((count, *x.shape[1:]), x.dtype) for x in parts[0].columns]
    for (rows, _), part in zip(results, parts, strict=True):
        for target, column in zip(columns, part.columns, strict=True):
            target[rows] = column
    return Columns(parts[0].structure, columns)


def _outline(part: Columns) -> Any:
    """Describes plain arrays in a plain structure, and is None for anything else."""
    is_plain = all(isinstance(x, np.ndarray) and x.dtype != object for x in part.columns)
    if not is_plain or not part.columns or trees.registered_nodes(part.structure):
        return None
    return repr(part.structure), [(column.shape[1:], column.dtype) for column in part.columns]


class _IndexMapSlicer(Slicer):
    def __init__(
        self,
        parts: Mapping[int, Slicer],
        index_map: IndexMap,
        features: PackedFeatures,
        rules: PackRules,
    ) -> None:
        self._parts = parts
        self._index_map = index_map
        self.features = features
        self._length_columns = features.length_columns(rules)

    def lengths(self, indices: Ints) -> Ints:
        shares = self._index_map.split(indices)
        found = np.concatenate([self._parts[x.part].lengths(x.indices) for x in shares])
        lengths = np.empty_like(found)
        lengths[np.concatenate([share.rows for share in shares])] = found
        return lengths

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        shares = self._index_map.split(indices)
        found = [
            self._parts[x].slices(inner, starts[rows], lengths[rows]) for x, rows, inner in shares
        ]
        if len(found) == 1:
            return found[0]
        order = np.concatenate([share.rows for share in shares])
        columns = []
        for feature, column in enumerate(self._length_columns):
            sizes = np.ones_like(indices) if column is None else lengths[:, column]
            heads = starts_of(sizes)
            by_part = np.concatenate([slices.columns[feature] for slices in found])
            by_row = np.empty_like(by_part)
            by_row[heads[order].repeat(sizes[order]) + concatenated_ranges(sizes[order])] = by_part
            columns.append(by_row)
        failures = [
            failure.among(share.rows)
            for share, slices in zip(shares, found, strict=True)
            for failure in slices.failures
        ]
        return Slices(columns, failures)


class _IndexMapProvenance(Provenance):
    def __init__(self, reader: IndexMapReader) -> None:
        super().__init__(len(reader))
        self._reader = reader
        self._map = reader.index_map

    def _locate(self, index: int) -> tuple[int, Provenance, int]:
        part, inner = self._place(index)
        return part, self._reader.parts[part].provenance, inner

    def _in_part(self, origin: Origin, part: int) -> Origin:
        """Tells the indices of several parts apart, where no file does."""
        if origin.file or not self._map.joins_parts:
            return origin
        return origin._replace(unit=f"part {part}, {origin.unit}")

    def describe(self, index: int) -> str:
        part, provenance, inner = self._locate(index)
        label = self._map.label(part)
        name = provenance.describe(inner)
        return f"index {index} ({label}, {name})" if label else name

    def origins(self, index: int) -> list[Origin]:
        part, provenance, inner = self._locate(index)
        return [self._in_part(origin, part) for origin in provenance.origins(inner)]

    def holders(self, search: Search) -> list[Holder]:
        return [
            (index, self._in_part(origin, number))
            for number, part in self._reader.used_parts.items()
            for inner, origin in part.provenance.holders(search)
            for index in self._map.indices_of(number, inner)
        ]

    def part_samples(self) -> list[int]:
        return [
            index
            for number, part in self._reader.used_parts.items()
            for index in self._map.samples_of(number, part.provenance.part_samples())
        ]

    def records(self, indices: Ints) -> list[FileRecords]:
        return [
            records._replace(rows=rows[records.rows])
            for part, rows, inner in self._map.split(indices)
            for records in self._reader.parts[part].provenance.records(inner)
        ]

    def block_start(self, index: int) -> int:
        if not self._map.keeps_runs:
            return 0 if self._reader.facts.block_stats else index
        _, provenance, inner = self._locate(index)
        return index - inner + provenance.block_start(inner)

    def depth(self, index: int) -> Depth:
        part, provenance, inner = self._locate(index)
        first, nbytes = provenance.depth(inner)
        if first is None or not self._map.keeps_order:
            return Depth(None, nbytes)
        return Depth(bisect.bisect_left(range(index), (part, first), key=self._place), nbytes)

    def _place(self, index: int) -> tuple[int, int]:
        (share,) = self._map.split(np.array([index]))
        return share.part, int(share.indices[0])
