"""What the readers of all file formats have in common."""

import contextlib
from typing import Any, NamedTuple, Protocol

from dethost.arrays import Ints
from dethost.errors import DataError
from dethost.storage.stores import Stamp, Store, changed, shown


class Shard(NamedTuple):
    """A file that the dataset's metadata lists with `length` records."""

    path: str
    length: int
    stamp: Stamp

    def miscounted(self, found: int, detail: str = "") -> DataError:
        return DataError(
            f"{shown(self.path)} should hold {self.length} records, as the dataset's metadata "
            f"says, but {found} were found{detail}. Restore it, or prepare the dataset again."
        )

    def check_unchanged(self, store: Store) -> Stamp:
        (now,) = store.stamps([self.path])
        if (now.size, now.version) != (self.stamp.size, self.stamp.version):
            raise changed(self.path)
        return now

    def damaged(self, record: int, detail: str) -> "Damaged":
        return Damaged(f"Record {record} of {shown(self.path)} is damaged: {detail}.")


class Damaged(NamedTuple):
    """Stands in for a record whose checksum fails, so that the others can still be used."""

    message: str


class Reader(Protocol):
    def read(self, shards: Ints, records: Ints) -> list[Any]:
        """Returns `bytes` or `Damaged` for each record. They come sorted, and none twice."""

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        """Returns the records' size, if it is known without reading them."""

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
