"""What the readers of loose files have in common."""

import bisect
import contextlib
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from absl import logging

from dethost.batching.raw import Stored
from dethost.errors import DataError
from dethost.formats.discovery import File, abbreviate, as_place, is_in_series
from dethost.formats.records import Records
from dethost.formats.shards import UNCOUNTED, Shard
from dethost.sources.provenance import Origin, Search
from dethost.sources.reader import Reader
from dethost.sources.traits import digest
from dethost.storage.store import base_name, redact_url
from dethost.util.vectors import Ints


def as_index_dir(index_dir: Any) -> str | None:
    return None if index_dir is None else as_place("index_dir", index_dir)


def uncounted(files: Sequence[File], *, may_be_empty: bool) -> list[Shard]:
    """Leaves out empty files, unless the format has none and one seems to be a lost shard."""
    empty = [file for file in files if file.version and not file.version.size]
    for file in [] if may_be_empty else empty:
        if is_in_series(file) or len(empty) == len(files):
            raise DataError(f"{redact_url(file.path)} has 0 bytes, so it is cut. Restore it.")
    if empty:
        logging.warning("These files are empty: %s.", abbreviate(file.path for file in empty))
    return [Shard(x.path, UNCOUNTED, x.version) for x in files if x.version and x.version.size]


def digest_of(values: Iterable[Any]) -> str:
    return digest(json.dumps(list(values)).encode())


def names_and_sizes(shards: Sequence[Shard]) -> str:
    known = digest_of((base_name(shard.path), shard.version.size) for shard in shards)
    return f"{len(shards)} of {sum(shard.version.size for shard in shards)} bytes, {known}"


def indexed_content(shards: Sequence[Shard]) -> str:
    return digest_of(shard.summary.hex() for shard in shards)


class ShardedReader(Reader):
    """`what` and `signs` are the identity and the traits."""

    noun = "record"

    def __init__(self, records: Records, what: dict[str, Any], signs: dict[str, Any]) -> None:
        self._records, self._what, self._signs = records, what, signs
        self.is_remote, self.files = records.is_remote, records.shards
        self.example_bytes = sum(s.version.size for s in records.shards) / max(self._total(), 1)

    def _total(self) -> int:
        return sum(shard.length for shard in self._records.shards)

    def __len__(self) -> int:
        return self._records.shard_map.size

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "decoder"}

    def read(self, indices: Ints) -> Stored:
        return self._records.read(indices)

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._records.read_within(indices, most_bytes)

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._what}

    @property
    def traits(self) -> dict[str, Any]:
        return self._signs

    def stored_bytes(self, indices: Ints) -> float:
        exact = self._records.stored_bytes(indices)
        return super().stored_bytes(indices) if exact is None else exact

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._records.kept_open()

    def _number_of(self, shard: int, record: int) -> int:
        return record

    def _record_of(self, shard: int, number: int) -> int | None:
        records, key = (
            range(self._records.shards[shard].length),
            functools.partial(self._number_of, shard),
        )
        record = bisect.bisect_left(records, number, key=key)
        return record if record in records and key(record) == number else None

    def _stored_at(self, index: int) -> Origin:
        shard, record = self._records.shard_map.place_of(index)
        path = redact_url(self._records.shards[shard].path)
        return Origin(path, self.noun, self._number_of(shard, record))

    def describe(self, index: int) -> str:
        return f"index {index} ({self._stored_at(index)})"

    def origins(self, index: int) -> list[Origin]:
        return [self._stored_at(index)]

    def _indices_for(self, search: Search) -> list[int]:
        in_files = search.in_shards(self._records.shard_map, self._record_of)
        return [*super()._indices_for(search), *in_files]
