"""What the readers of all file formats have in common."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dethost.batching.stored import Failure, Stored
from dethost.errors import DataError
from dethost.storage.filesets import FileSet
from dethost.storage.stores import Stamp, Store, changed, shown
from dethost.util.vectors import Ints

UNCOUNTED = -1


class Shard(NamedTuple):
    """A file of `length` records.

    Attributes:
        summary: What its index says of a loose file, which no metadata lists.
    """

    path: str
    length: int
    stamp: Stamp
    summary: bytes = b""

    def miscounted(self, found: int, detail: str = "") -> DataError:
        if self.length == UNCOUNTED:
            return DataError(
                f"{shown(self.path)} is cut or damaged: {found} records were found{detail}. "
                "Restore it."
            )
        return DataError(
            f"{shown(self.path)} should hold {self.length} records, as the dataset's metadata "
            f"says, but {found} were found{detail}. Restore it, or prepare the dataset again."
        )

    def check_unchanged(self, store: Store) -> Stamp:
        (now,) = store.stamps([self.path])
        if (now.size, now.version) != (self.stamp.size, self.stamp.version):
            raise changed(self.path)
        return now

    def damage(self, record: int, detail: str, noun: str = "Record") -> Failure:
        problem = f"{noun} {record} of {shown(self.path)} is damaged: {detail}."
        return Failure(problem, is_damage=True)


def unmeasurable(damage: Failure) -> DataError:
    return DataError(
        f"{damage.problem} Packing needs its length. Restore the file, or select the other "
        "examples first."
    )


def files_of(store: Store, shards: Sequence[Shard]) -> FileSet:
    return FileSet(store, [shard.path for shard in shards], [shard.stamp.size for shard in shards])


class ShardReader(Protocol):
    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        """Reads records that come sorted, none twice. It gives up on more than `most_bytes`."""

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        """Returns the records' size, if it is known without reading them."""

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
