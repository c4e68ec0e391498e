"""Where an example came from, before it was selected, prepared or packed."""

import abc
import dataclasses
import os
from typing import NamedTuple, TypeAlias

from dethost.storage.store import is_url, redact_url
from dethost.util.vectors import Ints

_MAX_NAMED_DOCUMENTS = 4


class Origin(NamedTuple):
    """A stored example, or a piece of one.

    Attributes:
        unit: What `record` counts: lines, from 1, or anything else, from 0.
        document: For a piece of a packed row, its example's index in the source that was packed.
        start: The piece's first token in that example.
    """

    file: str | None
    unit: str
    record: int
    document: int | None = None
    start: int | None = None
    stop: int | None = None

    def as_piece(self, document: int, start: int, stop: int) -> "Origin":
        """A piece of rows that are packed again stays what it was in those."""
        is_piece = self.document is not None
        return self if is_piece else self._replace(document=document, start=start, stop=stop)

    def __str__(self) -> str:
        place = f"{self.unit} {self.record}"
        return f"{place} of {self.file}" if self.file else place


@dataclasses.dataclass
class Search:
    """Asks for a record of a file. Without a file, it asks for an index of the innermost source.

    Attributes:
        met: The stored examples that were found, whether or not they reach a row.
    """

    file: str | None
    number: int
    met: list[Origin] = dataclasses.field(default_factory=list)

    def names(self, path: str) -> bool:
        """Whether `file` is this path, or its last parts."""
        if self.file is None:
            return False
        if not is_url(path) and os.path.abspath(self.file) == os.path.abspath(path):
            return True
        return f"/{redact_url(path)}".endswith(f"/{self.file.rstrip('/')}")


class FileRecords(NamedTuple):
    """Those of some examples that lie in one file.

    Attributes:
        name: The end of the path, which tells the source's files apart and stays when they move.
        rows: The examples' places among those that were asked for.
        numbers: Their records, counted in the `unit`.
    """

    path: str
    name: str
    unit: str
    rows: Ints
    numbers: Ints


class Depth(NamedTuple):
    """An example's place in a block that can only be decoded from its start.

    Attributes:
        first: The first index in that block. It is None if the indices have another order than
            the stored examples.
        nbytes: About how much has to be decoded to reach the example.
    """

    first: int | None
    nbytes: float


# The index of an example, and the origin that it holds.
Holder: TypeAlias = tuple[int, Origin]


class Provenance:
    """Leads from a reader's indices to the stored examples and back, for messages and `locate`.

    This class suits examples that are known by their index alone. A reader of files, or of other
    readers, has a subclass.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def describe(self, index: int) -> str:
        """Names an example in a message."""
        return f"index {index}"

    def origins(self, index: int) -> list[Origin]:
        """Returns the stored examples of which this one is made."""
        return [Origin(None, "index", index)]

    def holders(self, search: Search) -> list[Holder]:
        """Returns the examples that are made of the stored one."""
        found = [(x, origin) for x in self.indices_for(search) for origin in self.origins(x)]
        search.met += [origin for _, origin in found]
        return found

    def indices_for(self, search: Search) -> list[int]:
        """Returns the indices of the examples that are the stored one itself."""
        return [search.number] if search.file is None and search.number < self.size else []

    def part_samples(self) -> list[int]:
        """Returns an index from each of the sources that were joined into this one, if it can."""
        return [0] if self.size else []

    def records(self, indices: Ints) -> list[FileRecords]:
        """Says for many examples at once where they are stored, if each is a record of a file."""
        return []

    def block_start(self, index: int) -> int:
        """Returns an index at or before this one that is cheap to reach. `prepare` types by it."""
        return index

    def depth(self, index: int) -> Depth:
        """Says how far into a compressed file or row group an example lies."""
        return Depth(index, 0)


class RowProvenance(Provenance, abc.ABC):
    """Leads from packed rows to the examples that they hold, their *documents*, and back.

    Attributes:
        tokens: The real tokens in all rows.
        capacity: The tokens that fit one row.
    """

    def __init__(self, size: int, documents: Provenance, tokens: int, capacity: int) -> None:
        super().__init__(size)
        self.documents = documents
        self.tokens = tokens
        self.capacity = capacity

    @abc.abstractmethod
    def pieces(self, row: int) -> list[tuple[int, int, int]]:
        """Returns the document, the start and the stop of each piece in a row."""

    @abc.abstractmethod
    def rows_of(self, document: int) -> list[int]:
        """Returns the row of each of a document's pieces."""

    @property
    def efficiency(self) -> float:
        return self.tokens / (self.size * self.capacity) if self.size else 1.0

    def describe(self, index: int) -> str:
        documents = [document for document, _, _ in self.pieces(index)]
        named = documents[:_MAX_NAMED_DOCUMENTS]
        more = f" and {len(documents) - len(named)} more" if named != documents else ""
        return f"index {index} (a packed row of the examples {named}{more})"

    def origins(self, index: int) -> list[Origin]:
        return [
            origin.as_piece(document, start, stop)
            for document, start, stop in self.pieces(index)
            for origin in self.documents.origins(document)
        ]

    def holders(self, search: Search) -> list[Holder]:
        return [
            (row, origin.as_piece(document, start, stop))
            for document, origin in self.documents.holders(search)
            for row in dict.fromkeys(self.rows_of(document))
            for held, start, stop in self.pieces(row)
            if held == document
        ]
