"""What the readers of all file formats have in common."""

import contextlib
from typing import NamedTuple, Protocol

from dethost.errors import DataError
from dethost.storage.stores import Stamp, Store, changed, shown
from dethost.util.vectors import Ints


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

    def damage(self, record: int, detail: str) -> str:
        return f"Record {record} of {shown(self.path)} is damaged: {detail}."


class ShardReader(Protocol):
    def read(
        self, shards: Ints, records: Ints, most_bytes: float
    ) -> tuple[list[bytes], dict[int, str]] | None:
        """Returns the records, and by row a message for each whose checksum fails.

        They come sorted, and none twice. It gives up with None on more than `most_bytes`.
        """

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        """Returns the records' size, if it is known without reading them."""

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
