"""Megatron's pairs of files: bare tokens in a `.bin`, and their table in an `.idx`."""

import contextlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.raw import Failure, Stored
from dethost.errors import DataError
from dethost.formats import signatures
from dethost.formats.shards import Shard, files_of, unmeasurable
from dethost.formats.tokens import Pieces, refuse_long
from dethost.formats.watch import Guard
from dethost.storage.files import Tables
from dethost.storage.store import Store, redact_url
from dethost.util.vectors import Ints, objects

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_MOST_SEQUENCES = 1 << 24


class Table(NamedTuple):
    """An `.idx`, whose `length` counts the documents. Each is a run of sequences."""

    file: Shard
    dtype: np.dtype[Any]
    sequences: int

    @property
    def offsets(self) -> int:
        return _HEADER.size + 4 * self.sequences

    @property
    def bounds(self) -> int:
        return _HEADER.size + 12 * self.sequences

    @property
    def end(self) -> int:
        return self.bounds + 8 * (self.file.length + 1)


def _table(file: Shard, head: bytes) -> Table:
    path, size = redact_url(file.path), file.version.size
    signatures.refuse_other(path, head, "Megatron's index", "Convert it.")
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise DataError(
            f"{path} is no Megatron index: it begins with {head[:9]!r}, and not {_MAGIC!r}. "
            "Restore it, or move it away to read the .bin as bare tokens."
        )
    _, version, code, sequences, bounds = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise DataError(
            f"{path} has the version {version} and the dtype code {code}, and dethost reads "
            "version 1 with the codes 1 to 8."
        )
    table = Table(file._replace(length=bounds - 1), np.dtype(_DTYPES[code]), sequences)
    # Multimodal indexes end with a byte for each sequence.
    if size not in (table.end, table.end + sequences) or not bounds:
        raise DataError(
            f"{path} has {size} bytes, but its {sequences} sequences and {bounds - 1} documents "
            f"take {table.end}. Restore it."
        )
    return table


def tables_of(store: Store, indexes: Sequence[Shard], bins: Sequence[Shard]) -> list[Table]:
    """Reads the headers, and checks that each table covers just its tokens."""
    files = files_of(store, indexes)
    tables = list(map(_table, indexes, files.heads(_HEADER.size)))
    starts = [[t.offsets - 4, t.offsets, t.bounds - 8, t.bounds, t.end - 8] for t in tables]
    lengths = [[4, 8, 8, 8, 8] if table.sequences else [0, 0, 0, 8, 8] for table in tables]
    cut = files.cut(np.arange(len(tables)).repeat(5), np.ravel(starts), np.ravel(lengths))
    numbers = np.reshape([int.from_bytes(each, "little", signed=True) for each in cut], (-1, 5))
    for table, tokens, own in zip(tables, bins, numbers.tolist(), strict=True):
        last_length, first_offset, last_offset, *bounds = own
        if first_offset or bounds != [0, table.sequences]:
            raise DataError(
                f"{redact_url(table.file.path)} is damaged: its documents take the sequences "
                f"{bounds[0]} to {bounds[1]} of {table.sequences}, from byte {first_offset} on. "
                "Restore it."
            )
        if (end := last_offset + last_length * table.dtype.itemsize) != tokens.version.size:
            raise DataError(
                f"{redact_url(tokens.path)} has {tokens.version.size} bytes, but "
                f"{redact_url(table.file.path)} lists {end}. One is cut or of another run: restore it."
            )
    return tables


class MegatronReader:
    """There are no checksums, so a document is sound if its lengths and offsets agree."""

    def __init__(self, store: Store, shards: Sequence[Shard], tables: dict[str, Table]) -> None:
        self._shards, self._files = shards, files_of(store, shards)
        self._own = own = [tables[shard.path] for shard in shards]
        indexes = [table.file for table in own]
        self._tables = Tables(files_of(store, indexes), [0] * len(own), [x.end for x in own])
        self.guard = Guard(store, [*shards, *indexes])
        self._width = own[0].dtype.itemsize
        columns = [(table.sequences, table.offsets, table.bounds) for table in own]
        self._sequences, self._offsets, self._bounds = np.array(columns, np.int64).T

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._files.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> None:
        return None

    def _pairs(self, shards: Ints, starts: Ints) -> tuple[Ints, Ints]:
        both = self._tables.take(np.tile(shards, 2), np.concatenate([starts, starts + 8]), "<i8")
        return both[: len(shards), 0], both[len(shards) :, 0]

    def _spans(self, shards: Ints, records: Ints) -> tuple[Ints, Ints, np.ndarray]:
        """Returns each document's first byte, its bytes, and whether it is sound."""
        first, after = self._pairs(shards, self._bounds[shards] + 8 * records)
        is_valid = (first >= 0) & (first <= after) & (after <= self._sequences[shards])
        is_valid &= after - first <= _MOST_SEQUENCES
        counts = (after - first) * is_valid
        owners, heads = np.arange(len(shards)).repeat(counts), counts.cumsum() - counts
        files, sequences = shards[owners], np.arange(len(owners)) + (first - heads)[owners]
        lengths = self._tables.take(files, _HEADER.size + 4 * sequences, "<i4")[:, 0]
        starts, stops = self._pairs(files, self._offsets[files] + 8 * sequences)
        sizes = self._files.sizes[files]
        stops = np.where(sequences + 1 == self._sequences[files], sizes, stops)
        fits = (starts >= 0) & (starts <= stops) & (stops <= sizes) & (starts % self._width == 0)
        is_valid[owners[~fits | (stops - starts != lengths * np.int64(self._width))]] = False
        begins, ends, real = 0 * records, 0 * records, is_valid & (counts > 0)
        begins[real], ends[real] = starts[heads[real]], stops[(heads + counts - 1)[real]]
        return begins, ends - begins, is_valid

    def _guarded(self, shards: Ints) -> contextlib.AbstractContextManager[None]:
        used = np.unique(shards)
        return self.guard.over([*used.tolist(), *(used + len(self._shards)).tolist()])

    def _damage(self, shard: int, record: int) -> Failure:
        detail = "its bounds, lengths and offsets disagree"
        return self._own[shard].file.damage(record, detail, "Document")

    def _sound_spans(self, shards: Ints, records: Ints) -> tuple[Ints, Ints]:
        starts, lengths, is_valid = self._spans(shards, records)
        for row in np.flatnonzero(~is_valid)[:1]:
            raise unmeasurable(self._damage(shards[row], records[row]))
        return starts, lengths

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        with self._guarded(shards):
            return self._sound_spans(shards, records)[1]

    def slices(self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints) -> Pieces:
        with self._guarded(shards):
            starts = self._sound_spans(shards, records)[0] + offsets
            return self._files.joined(shards, starts, lengths), {}

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        with self._guarded(shards):
            starts, lengths, is_valid = self._spans(shards, records)
            if lengths.sum() > most_bytes:
                return None
            refuse_long(self._shards, shards, records, lengths)
            data = self._files.cut(shards, starts, lengths)
        bad = np.flatnonzero(~is_valid).tolist()
        damage = {row: self._damage(shards[row], records[row]) for row in bad}
        return Stored([objects(data)], damage)
