"""Megatron's pairs of files: bare tokens in a `.bin`, and their table in an `.idx`.

A document is a run of *sequences*. After its header, the table has each sequence's length, each
sequence's offset, and each document's first sequence.
"""

import dataclasses
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from absl import logging

from dethost.batching.failures import RowError
from dethost.batching.raw import RawRecords, check_budget
from dethost.errors import DataError
from dethost.formats.base import Description, Facts, ShardFiles
from dethost.formats.discovery import abbreviate, refuse_other_content
from dethost.formats.shards import (
    Shard,
    file_set,
    heads_and_digests,
    unmeasurable,
    with_sidecars,
)
from dethost.formats.tokens import (
    HEAD_BYTES,
    MEGATRON_MAGIC,
    DocumentReader,
    Head,
    TokenFormat,
    refuse_other_dtype,
)
from dethost.storage.files import StoreFile, Tables
from dethost.storage.store import Store
from dethost.util.vectors import Ints, objects, starts_of

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_MAX_SEQUENCES_IN_DOCUMENT = 1 << 24


class Table(NamedTuple):
    """The header of an `.idx`, as a shard's metadata, and where the table's parts begin.

    Attributes:
        is_one_to_one: Whether each document is known to be the sequence of its number.
        digests: Those of the ends of the `.bin` and of the `.idx`.
    """

    dtype: np.dtype[Any]
    sequences: int
    documents: int
    is_one_to_one: bool = False
    digests: Sequence[str] = ()

    @property
    def lacks_documents(self) -> bool:
        """Whether only sequences are listed, as GPT-NeoX's merge leaves it."""
        return self.sequences > 0 and not self.documents

    @property
    def offsets_at(self) -> int:
        return _HEADER.size + 4 * self.sequences

    @property
    def bounds_at(self) -> int:
        return _HEADER.size + 12 * self.sequences

    @property
    def end(self) -> int:
        return self.bounds_at + 8 * (self.documents + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Megatron(TokenFormat):
    """Each shard is a `.bin`, with its `.idx` as the sidecar."""

    name = "megatron"

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        indexes = _indexes_of(shards)
        tables = []
        index_digests = []
        for index, (head, digest) in zip(indexes, heads_and_digests(store, indexes), strict=True):
            tables.append(_parse_header(index, head[: _HEADER.size]))
            index_digests.append(digest)
        _check_ends(store, shards, tables)
        described = []
        files = zip(indexes, tables, index_digests, heads_and_digests(store, shards), strict=True)
        for index, table, index_digest, (head, digest) in files:
            refuse_other_dtype(index, table.dtype, self.given_dtype)
            _refuse_other_modes(store, index, table)
            first = list(Head.of(head[:HEAD_BYTES], table.dtype))
            is_one_to_one = table.lacks_documents or (is_stored and _counts_up(store, index, table))
            values = [
                first,
                table.sequences,
                table.documents,
                is_one_to_one,
                [digest, index_digest],
            ]
            described.append(Description(values))
        return described

    def accepts(self, description: Description) -> bool:
        return True

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        format = self.surveyed(shards)
        counted = []
        for shard in shards:
            table = Table(format.dtype, *shard.metadata.values[1:])
            length = table.sequences if table.lacks_documents else table.documents
            counted.append(shard.counted(length, table))
        lacking = [shard.path for shard in counted if shard.metadata.lacks_documents]
        if lacking:
            logging.warning(
                "The .idx of %s lists no documents, so each sequence is one.", abbreviate(lacking)
            )
        return format, counted

    def open(self, files: ShardFiles) -> DocumentReader:
        return _MegatronReader(files, self)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        return dataclasses.replace(super().facts(store, shards), files=with_sidecars(shards))

    def content_digests(self, store: Store, shards: Sequence[Shard]) -> list[str]:
        return [shard.metadata.digests[part] for part in (0, 1) for shard in shards]


class _Spans(NamedTuple):
    """Where documents lie in their `.bin`. One that is not valid has the size 0."""

    starts: Ints
    sizes: Ints
    is_valid: np.ndarray


class _MegatronReader(DocumentReader):
    """There are no checksums, so a document is valid if its lengths and offsets agree."""

    def __init__(self, files: ShardFiles, format: Megatron) -> None:
        super().__init__(files)
        self.format = format
        self._token_bytes = format.dtype.itemsize
        self._indexes = _indexes_of(files.shards)
        tables: list[Table] = [shard.metadata for shard in files.shards]
        ends = [table.end for table in tables]
        self._tables = Tables(file_set(files.store, self._indexes), [0] * len(tables), ends)
        self._sequences = np.array([table.sequences for table in tables], np.int64)
        self._offsets_at = np.array([table.offsets_at for table in tables], np.int64)
        self._bounds_at = np.array([table.bounds_at for table in tables], np.int64)
        self._is_one_to_one = np.array([table.is_one_to_one for table in tables], bool)

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        with self.files.guard.over(shards):
            spans = self._spans(shards, records)
            check_budget(spans.sizes.sum(), max_bytes)
            self.refuse_long(shards, records, spans.sizes)
            data = self.files.ranges.cut(shards, spans.starts, spans.sizes)
        return RawRecords(objects(data), failures=self._failures(shards, records, spans))

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        with self.files.guard.over(shards):
            return self._valid_spans(shards, records).sizes

    def slices(
        self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints
    ) -> tuple[np.ndarray, list[RowError]]:
        with self.files.guard.over(shards):
            starts = self._valid_spans(shards, records).starts + offsets
            return self.files.ranges.joined(shards, starts, lengths), []

    def _valid_spans(self, shards: Ints, records: Ints) -> _Spans:
        spans = self._spans(shards, records)
        if not spans.is_valid.all():
            raise unmeasurable(self._failures(shards, records, spans)[0])
        return spans

    def _failures(self, shards: Ints, records: Ints, spans: _Spans) -> list[RowError]:
        detail = "its bounds, lengths and offsets disagree"
        return [
            self._indexes[shards[row]].damage(row, records[row], detail, "document")
            for row in np.flatnonzero(~spans.is_valid).tolist()
        ]

    def _spans(self, shards: Ints, records: Ints) -> _Spans:
        first = records.copy()
        after = records + 1
        listed = ~self._is_one_to_one[shards]
        places = self._bounds_at[shards] + 8 * records
        first[listed], after[listed] = self._pairs_at(shards[listed], places[listed])
        is_valid = (first >= 0) & (first <= after) & (after <= self._sequences[shards])
        is_valid &= after - first <= _MAX_SEQUENCES_IN_DOCUMENT
        counts = np.where(is_valid, after - first, 0)
        # The sequences of all these documents, end to end.
        documents = np.arange(len(shards)).repeat(counts)
        heads = starts_of(counts)
        sequences = np.arange(len(documents)) + (first - heads)[documents]
        starts, stops, fits = self._sequence_spans(shards[documents], sequences)
        is_valid[documents[~fits]] = False
        has_tokens = is_valid & (counts > 0)
        begins = np.zeros_like(records)
        ends = np.zeros_like(records)
        begins[has_tokens] = starts[heads[has_tokens]]
        ends[has_tokens] = stops[(heads + counts - 1)[has_tokens]]
        return _Spans(begins, ends - begins, is_valid)

    def _sequence_spans(self, shards: Ints, sequences: Ints) -> tuple[Ints, Ints, np.ndarray]:
        """Returns where each sequence starts and stops, and whether that fits its length."""
        lengths = self._tables.take(shards, _HEADER.size + 4 * sequences, "<i4")[:, 0]
        starts, stops = self._pairs_at(shards, self._offsets_at[shards] + 8 * sequences)
        file_sizes = self.files.ranges.sizes[shards]
        stops = np.where(sequences + 1 == self._sequences[shards], file_sizes, stops)
        fits = (starts >= 0) & (starts <= stops) & (stops <= file_sizes)
        fits &= starts % self._token_bytes == 0
        fits &= stops - starts == lengths * np.int64(self._token_bytes)
        return starts, stops, fits

    def _pairs_at(self, shards: Ints, places: Ints) -> tuple[Ints, Ints]:
        """Returns the int64 at each place of the tables, and the next one."""
        both = self._tables.take(np.tile(shards, 2), np.concatenate([places, places + 8]), "<i8")
        return both[: len(shards), 0], both[len(shards) :, 0]


def _indexes_of(shards: Sequence[Shard]) -> list[Shard]:
    return [shard.sidecar for shard in shards if shard.sidecar]


def _parse_header(index: Shard, head: bytes) -> Table:
    refuse_other_content(index.path, head, "Megatron's index", "Convert it.")
    if len(head) < _HEADER.size or not head.startswith(MEGATRON_MAGIC):
        raise DataError(
            f"{index} is no Megatron index: it begins with {head[:9]!r}, and not "
            f"{MEGATRON_MAGIC!r}. Convert it, or move it away to read the .bin as bare tokens."
        )
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise DataError(
            f"{index} has the version {version} and the dtype code {code}, and dethost reads "
            "version 1 with the codes 1 to 8."
        )
    table = Table(np.dtype(_DTYPES[code]), sequences, bounds - 1)
    # Multimodal indexes end with a byte for each sequence.
    if index.size not in (table.end, table.end + sequences) or not bounds:
        raise DataError(
            f"{index} has {index.size} bytes, but its {sequences} sequences and {table.documents} "
            f"documents take {table.end}. Restore it."
        )
    return table


def _refuse_other_modes(store: Store, index: Shard, table: Table) -> None:
    modes = StoreFile(store, index.path, index.size)
    modes.seek(table.end)
    while chunk := modes.read(modes.read_size):
        if chunk.strip(b"\0"):
            raise DataError(
                f"{index} is multimodal: sequences of another mode than 0 hold images or the like, "
                "and no tokens. Write the text alone, or read the pair with a Source of your own."
            )


def _counts_up(store: Store, index: Shard, table: Table) -> bool:
    """Whether the documents' bounds are 0, 1, 2, ..., so that no host needs to read them."""
    bounds = StoreFile(store, index.path, index.size)
    bounds.seek(table.bounds_at)
    step = bounds.read_size // 8
    for start in range(0, table.documents + 1, step):
        expected = np.arange(start, min(start + step, table.documents + 1), dtype="<i8")
        if bounds.read(expected.nbytes) != expected.tobytes():
            return False
    return True


def _check_ends(store: Store, shards: Sequence[Shard], tables: Sequence[Table]) -> None:
    """Checks by its first and last entries that each table covers just its tokens."""
    starts = [
        [
            table.offsets_at - 4,
            table.offsets_at,
            table.bounds_at - 8,
            table.bounds_at,
            table.end - 8,
        ]
        for table in tables
    ]
    lengths = [[4, 8, 8, 8, 8] if table.sequences else [0, 0, 0, 8, 8] for table in tables]
    files = np.arange(len(tables)).repeat(5)
    fields = file_set(store, _indexes_of(shards)).cut(files, np.ravel(starts), np.ravel(lengths))
    numbers = np.reshape([int.from_bytes(x, "little", signed=True) for x in fields], (-1, 5))
    for shard, table, entries in zip(shards, tables, numbers.tolist(), strict=True):
        last_length, first_offset, last_offset, first_bound, last_bound = entries
        covered = 0 if table.lacks_documents else table.sequences
        if first_offset or (first_bound, last_bound) != (0, covered):
            raise DataError(
                f"The documents of {shard.sidecar} do not cover its tokens: they take the "
                f"sequences {first_bound} to {last_bound} of {table.sequences}, from byte "
                f"{first_offset} on. Restore it, or write it again."
            )
        end = last_offset + last_length * table.dtype.itemsize
        if end != shard.size:
            raise DataError(
                f"{shard} has {shard.size} bytes, but {shard.sidecar} lists {end}. One is cut or "
                "of another run: restore it."
            )
