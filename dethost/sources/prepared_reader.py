"""The reader of a prepared folder, and the way back from its examples to their inputs."""

import bisect
import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.formats.base import ShardSet
from dethost.formats.prepared import PageReader, Prepared
from dethost.formats.prepared_rows import Pieces, PreparedRows, RowReader
from dethost.sources.file_reader import FileProvenance, FileReader
from dethost.sources.provenance import (
    FileRecords,
    Holder,
    Origin,
    Provenance,
    RowProvenance,
    Search,
)
from dethost.sources.reader import Reader
from dethost.storage.store import redact_url
from dethost.util.vectors import Ints

_keeps_inputs = contextvars.ContextVar("keeps_inputs", default=False)


@contextlib.contextmanager
def keeping_inputs() -> Iterator[None]:
    """Lets what `prepare` returns hold its input, to tell origins. A job frees that memory."""
    token = _keeps_inputs.set(True)
    try:
        yield
    finally:
        _keeps_inputs.reset(token)


class PreparedReader(FileReader):
    """A prepared folder. Its examples come from the inputs that were prepared."""

    def __init__(
        self, dataset: ShardSet[Any], name: str = "", inputs: Reader | None = None
    ) -> None:
        super().__init__(dataset, name)
        self._inputs = inputs if _keeps_inputs.get() else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inputs": None}

    def input_of(self, index: int) -> int:
        return _input_of(self.dataset, index)

    @property
    def provenance(self) -> Provenance:
        inputs = self._inputs.provenance if self._inputs is not None else None
        format = self.dataset.format
        assert isinstance(format, Prepared)
        if not isinstance(format, PreparedRows):
            numbered = _NumberedInputs(format.header.size, format.place)
            return _ExampleProvenance(self.dataset, inputs or numbered)
        if isinstance(inputs, RowProvenance) and not format.packs_inputs:
            inputs = inputs.documents
        return _StoredRowProvenance(self.dataset, format, inputs)


def _input_of(dataset: ShardSet[PageReader], index: int) -> int:
    return dataset.reader.input_of(*dataset.shard_map.place_of(index))


class _NumberedInputs(Provenance):
    """Stands in for the inputs' reader. An input's origin is its number."""

    def __init__(self, size: int, place: str) -> None:
        super().__init__(size)
        self._place = place

    def origins(self, index: int) -> list[Origin]:
        return [Origin(redact_url(self._place), "input", index)]

    def indices_for(self, search: Search) -> list[int]:
        is_meant = not search.file or search.names(self._place)
        return [search.number] if is_meant and search.number < self.size else []


class _ExampleProvenance(FileProvenance):
    def __init__(self, dataset: ShardSet[PageReader], inputs: Provenance) -> None:
        super().__init__(dataset)
        self._inputs = inputs

    def origins(self, index: int) -> list[Origin]:
        return self._inputs.origins(_input_of(self._dataset, index))

    def records(self, indices: Ints) -> list[FileRecords]:
        return []  # Users know no example by its place in a shard.

    def holders(self, search: Search) -> list[Holder]:
        # Inputs ascend with the examples.
        input_of = functools.partial(_input_of, self._dataset)
        first_of = functools.partial(bisect.bisect_left, range(self.size), key=input_of)
        return [
            (index, origin)
            for number, origin in self._inputs.holders(search)
            for index in range(first_of(number), first_of(number + 1))
        ]


class _StoredRowProvenance(RowProvenance):
    def __init__(
        self, dataset: ShardSet[RowReader], format: PreparedRows, documents: Provenance | None
    ) -> None:
        documents = documents or _StoredOrigins(dataset.reader, format)
        capacity = sum(format.layout.rules.capacities)
        super().__init__(len(dataset), documents, dataset.reader.tokens, capacity)
        self._dataset = dataset

    def describe(self, index: int) -> str:
        """It reads nothing, since a message may be about a damaged shard."""
        return FileProvenance(self._dataset).describe(index)

    def pieces(self, row: int) -> list[tuple[int, int, int]]:
        shard, record = self._dataset.shard_map.place_of(row)
        pieces = self._dataset.reader.pieces(shard)
        chosen = np.flatnonzero(pieces.rows == record)
        chosen = chosen[pieces.places[chosen].argsort()]
        columns = [
            column[chosen].tolist() for column in (pieces.documents, pieces.starts, pieces.stops)
        ]
        return list(zip(*columns, strict=True))

    def rows_of(self, document: int) -> list[int]:
        found = list(_pieces_of(self._dataset.reader, document))
        starts_and_rows = [
            (pieces.starts[piece], row)
            for shard, pieces, piece in found
            for row in self._dataset.shard_map.indices_of(shard, pieces.rows[piece])
        ]
        # A shard lists its pieces in their order. An input's several documents share a shard.
        if len({shard for shard, _, _ in found}) > 1:
            starts_and_rows.sort()
        return [row for _, row in starts_and_rows]


class _StoredOrigins(_NumberedInputs):
    """Tells the file and the record of each document that is in a row, as the shards list them."""

    def __init__(self, reader: RowReader, format: PreparedRows) -> None:
        super().__init__(format.document_count, format.place)
        self._reader = reader

    def origins(self, index: int) -> list[Origin]:
        for shard, pieces, piece in _pieces_of(self._reader, index):
            if pieces.files[piece]:
                name, unit = self._reader.file_names(shard)[pieces.files[piece] - 1]
                return [Origin(name, unit, int(pieces.records[piece]))]
        return super().origins(index)

    def indices_for(self, search: Search) -> list[int]:
        indices = super().indices_for(search)
        if indices or not search.file:
            return indices
        for shard in range(len(self._reader.files.shards)):
            for file, (name, _) in enumerate(self._reader.file_names(shard), 1):
                if f"/{name}".endswith(f"/{search.file}") or search.file.endswith(f"/{name}"):
                    pieces = self._reader.pieces(shard)
                    is_meant = (pieces.files == file) & (pieces.records == search.number)
                    indices += pieces.documents[is_meant].tolist()
        return sorted(set(indices))


def _pieces_of(reader: RowReader, document: int) -> Iterator[tuple[int, Pieces, int]]:
    """Yields for each piece of a document its shard, that shard's pieces, and its place in them."""
    for shard in reader.shards_around(document):
        pieces = reader.pieces(shard)
        for piece in np.flatnonzero(pieces.documents == document).tolist():
            yield shard, pieces, piece
