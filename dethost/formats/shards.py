"""What the readers of all file formats have in common."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dethost.batching.raw import Failure, Stored
from dethost.errors import DataError
from dethost.storage.files import FileSet
from dethost.storage.store import FileVersion, Store, changed, redact_url
from dethost.util.vectors import Ints

UNCOUNTED = -1


class Shard(NamedTuple):
    """A file of `length` records.

    Attributes:
        summary: What its index says of a loose file, which no metadata lists.
    """

    path: str
    length: int
    version: FileVersion
    summary: bytes = b""

    def miscounted(self, found: int, detail: str = "") -> DataError:
        if self.length == UNCOUNTED:
            return DataError(
                f"{redact_url(self.path)} is cut or damaged: {found} records were found{detail}. "
                "Restore it."
            )
        return DataError(
            f"{redact_url(self.path)} should hold {self.length} records, as the dataset's metadata "
            f"says, but {found} were found{detail}. Restore it, or prepare the dataset again."
        )

    def check_unchanged(self, store: Store) -> FileVersion:
        (now,) = store.stat([self.path])
        if (now.size, now.tag) != (self.version.size, self.version.tag):
            raise changed(self.path)
        return now

    def damage(self, record: int, detail: str, noun: str = "Record") -> Failure:
        problem = f"{noun} {record} of {redact_url(self.path)} is damaged: {detail}."
        return Failure(problem, is_damage=True)


def unmeasurable(damage: Failure) -> DataError:
    return DataError(
        f"{damage.problem} Packing needs its length. Restore the file, or select the other "
        "examples first."
    )


def files_of(store: Store, shards: Sequence[Shard]) -> FileSet:
    return FileSet(
        store, [shard.path for shard in shards], [shard.version.size for shard in shards]
    )


class ShardReader(Protocol):
    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        """Reads records that come sorted, none twice. It gives up on more than `most_bytes`."""

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        """Returns the records' size, if it is known without reading them."""

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
