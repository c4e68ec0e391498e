"""The rows of loose Parquet files, column by column."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow

from dethost.batching.columns import Columns, column_of, holds_only
from dethost.batching.copying import copy_example
from dethost.batching.processors import Processed
from dethost.batching.raw import Arrays, Stored
from dethost.formats import arrow
from dethost.formats.block_cache import Blocks, Piece
from dethost.formats.footers import Footer, digest_of, leaves_of, metadata_of, opened, translated
from dethost.formats.shards import Shard, files_of
from dethost.formats.watch import Guard
from dethost.storage.files import StoreFile
from dethost.storage.store import Store, changed
from dethost.util.vectors import Ints, UInt64s, runs

_PIECE_BYTES, _PIECE_ROWS = 2 << 20, 4096
_PARSED_FOOTER_FACTOR = 8


class ParquetReader:
    """Gives an array for each column, and then one that says which values are None."""

    def __init__(
        self, store: Store, shards: Sequence[Shard], footers: dict[str, Footer], kinds: Any
    ) -> None:
        self._store, self._shards, self._kinds = store, shards, kinds
        self._footers = [footers[shard.path] for shard in shards]
        self._blocks, self._guard = Blocks(), Guard(store, shards)
        self._bases = np.cumsum([0, *(shard.length for shard in shards)])
        # Row groups are numbered through all files.
        self._first_groups = np.cumsum([0, *(len(footer.rows) for footer in self._footers)])
        self._rows = np.concatenate([footer.rows for footer in self._footers])
        self._starts = np.concatenate([[0], self._rows.cumsum()])
        decoded = np.concatenate([footer.decoded for footer in self._footers])
        self._row_bytes = np.maximum(decoded, 1) / np.maximum(self._rows, 1)
        self._piece_rows = np.clip(_PIECE_BYTES // self._row_bytes, 1, _PIECE_ROWS).astype(np.int64)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self._row_bytes[self._locate(shards, records)[0]].sum())

    def group_start(self, shard: int, record: int) -> int:
        return record - int(self._locate(np.array([shard]), np.array([record]))[1][0])

    def _locate(self, shards: Ints, records: Ints) -> tuple[Ints, Ints]:
        numbers = self._bases[shards] + records
        groups = np.searchsorted(self._starts, numbers, "right") - 1
        return groups, numbers - self._starts[groups]

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        if self.stored_bytes(shards, records) > most_bytes:
            return None
        # Also what is cached, so that a changed file is an error however small it is.
        with self._guard.over([] if self._store.is_remote else np.unique(shards).tolist()):
            parts = []
            for shard, part in self._parts(shards, records):
                # A footer tells nothing of how far a dictionary's values expand.
                if len(part) > 1 and (most_bytes := most_bytes - part.nbytes) < 0:
                    return None
                parts.append((shard, part))
            try:
                return self._converted([part for _, part in parts])
            except (pyarrow.ArrowException, ValueError, OverflowError):
                for shard, part in parts:
                    with translated(self._shards[shard].path):
                        self._converted([part])
                raise

    def _parts(self, shards: Ints, records: Ints) -> Iterator[tuple[int, Any]]:
        groups, rows = self._locate(shards, records)
        numbers, places = np.divmod(rows, self._piece_rows[groups])
        for _, run in runs(self._starts[groups] + rows - places):
            shard, group, own = int(shards[run.start]), int(groups[run.start]), places[run]
            decode = functools.partial(self._pieces, shard, group)
            piece = self._blocks.piece(group, int(numbers[run.start]), decode)
            if own[-1] - own[0] < len(own):
                yield shard, piece.slice(own[0], len(own))
            else:
                yield shard, piece.take(own)

    def _converted(self, parts: list[Any]) -> Stored:
        columns = pyarrow.Table.from_batches(parts).columns
        # Text needs no copy to be joined, since each string is made apart anyway.
        joined = (
            x if arrow.is_string(x.type) else pyarrow.concat_arrays(x.chunks) for x in columns
        )
        pairs = list(map(arrow.values_of, joined))
        values, nulls = zip(*pairs, strict=True)
        return Stored([*values, np.stack(nulls, axis=1)], {})

    def _metadata(self, shard: int) -> Iterator[Piece]:
        footer, path = self._footers[shard], self._shards[shard].path
        (raw,) = files_of(self._store, [self._shards[shard]]).tails(footer.length)
        if digest_of(raw) != footer.digest:
            raise changed(path)
        yield Piece(metadata_of(raw), _PARSED_FOOTER_FACTOR * len(raw))

    def _pieces(self, shard: int, group: int) -> Iterator[Piece]:
        """It holds nothing of this reader, so that the cache goes when the reader does."""
        metadata = self._blocks.piece(("footer", shard), 0, lambda: self._metadata(shard))
        path, size = self._shards[shard].path, self._shards[shard].version.size
        file = StoreFile(self._store, path, size, functools.partial(self._guard.over, [shard]))
        own = int(group - self._first_groups[shard])
        stored = int(self._footers[shard].stored[own])
        return _decoded(file, path, metadata, own, self._kinds, self._piece_rows[group], stored)


def _decoded(
    file: StoreFile, path: str, metadata: Any, group: int, kinds: Any, rows: int, stored: int
) -> Iterator[Piece]:
    with translated(path):
        reader = opened(
            file,
            metadata,
            buffer_size=min(file.best_read, max(stored, 1024)),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        left = metadata.row_group(group).num_rows
        buffers = min(stored, file.best_read * len(leaves_of(reader.schema_arrow, kinds)))
        held: list[Any] = []
        for batch in reader.iter_batches(rows, [group], list(kinds), use_threads=False):
            columns = [_checked(batch.column(name), kind) for name, kind in kinds.items()]
            held.append(pyarrow.RecordBatch.from_arrays(columns, list(kinds)))
            # pyarrow may end a batch early, as where a dictionary changes.
            while left and sum(map(len, held)) >= (count := min(rows, left)):
                if len(held) > 1:
                    held = pyarrow.Table.from_batches(held).combine_chunks().to_batches()
                piece, left = held[0].slice(0, count), left - count
                held = [held[0].slice(count)] if len(held[0]) > count else []
                size = piece.get_total_buffer_size() + 1024
                yield Piece(piece, size, (buffers + 2 * size) * bool(left))
        raise ValueError(f"row group {group} lacks {left} rows")


def _checked(column: Any, kind: Any) -> Any:
    # Text is checked when it becomes `str`.
    column.validate(full=not pyarrow.types.is_string(column.type))
    return arrow.in_type(column, kind)


class ParquetDecoder:
    known = None

    def __init__(self, kinds: dict[str, Any]) -> None:
        self._names = list(kinds)
        self._is_vector = [arrow.is_vector(kind) for kind in kinds.values()]
        self.is_flat = all(
            arrow.is_number(kind) or arrow.is_string(kind) or arrow.is_vector(kind)
            for kind in kinds.values()
        )

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        *columns, nulls = arrays
        pairs = list(zip(columns, self._is_vector, strict=True))
        is_plain = self.is_flat and not nulls.any()
        if is_plain and all(holds_only(x, (np.ndarray,)) for x, is_vector in pairs if is_vector):
            stacked = [column_of(list(x)) if is_vector else x for x, is_vector in pairs]
            return Columns(dict.fromkeys(self._names, 0), stacked)
        rows = zip(*map(arrow.listed, columns, nulls.T), strict=True)
        return [copy_example(dict(zip(self._names, row, strict=True))) for row in rows]
