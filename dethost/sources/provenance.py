"""Where an example came from, before it was selected, prepared or packed."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dethost.formats.records import ShardMap
from dethost.storage.store import is_url, redact_url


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
        return f"{self.unit} {self.record}" + f" of {self.file}" * bool(self.file)


@dataclasses.dataclass
class Search:
    """For a record of a file, or without a file for an index of a source that is made of no other.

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

    def in_shards(
        self, shard_map: ShardMap, record_of: Callable[[int, int], int | None]
    ) -> Iterator[int]:
        """Yields the indices. `record_of` turns a shard and `number` into its record, if any."""
        for shard, path in enumerate(shard_map.paths):
            if self.names(path) and (record := record_of(shard, self.number)) is not None:
                yield from shard_map.indices_of(shard, record)


# The index of an example, and the origin that it holds.
Holder = tuple[int, Origin]
