"""What a file format must provide, and the dataset of shards that is built on that."""

import abc
import contextlib
import copy
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.processors import Processor
from dethost.batching.raw import RawBatch, RawRecords
from dethost.batching.slices import Slicer
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.formats.block_cache import BlockStats
from dethost.formats.index import IndexFormat
from dethost.formats.shards import (
    ChangeGuard,
    Shard,
    ShardMap,
    ShardRange,
    digest_of_json,
    digests_of_ends,
    file_set,
    with_sidecars,
)
from dethost.planning.packing import PackRules
from dethost.storage.files import store_for
from dethost.storage.store import Store, base_name
from dethost.util.vectors import Ints, UInt64s, objects

# At how many boundaries of joined sources the Loader looks at an example.
MAX_BOUNDARIES = 32
# An example that is one record's bytes.
BYTES = ExampleSpec(0, [ArraySpec((), np.dtype(object))])


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the Loader, `pack` and `prepare` go by to size their work, and to warn of slow orders.

    Attributes:
        is_remote: Whether a read costs a request.
        example_bytes: The average size of a row as it is read, where that is known.
        runs_python: Whether each row takes calls of Python code.
        holds_gil: Whether it is known that a second thread would only slow the reading down.
        is_scattered: Whether a row's data lies in many places, so that no order reads in runs.
        block_stats: The blocks that the examples lie in, if they cannot be decoded one by one.
        files: The files that are read, where identity and fingerprint could miss an edit of them.
        part_boundaries: The indices at which examples may begin to have other features.
        pad_values: For packed rows, what each feature holds in the padding, by name.
    """

    is_remote: bool = False
    example_bytes: float | None = None
    runs_python: bool = False
    holds_gil: bool = False
    is_scattered: bool = False
    block_stats: BlockStats | None = None
    files: Sequence[Shard] = ()
    part_boundaries: Sequence[int] = ()
    pad_values: Mapping[str, Any] | None = None

    @classmethod
    def merged(cls, parts: Sequence["Facts"], sizes: Sequence[int]) -> "Facts":
        """Returns the facts of parts with so many examples, end to end. Empty ones do not count."""
        parts = [part for part, size in zip(parts, sizes, strict=True) if size]
        sizes = [size for size in sizes if size]
        boundaries = []
        start = 0
        for part, size in zip(parts, sizes, strict=True):
            boundaries += [start + index for index in (0, *part.part_boundaries)]
            start += size
        return cls(
            is_remote=any(part.is_remote for part in parts),
            example_bytes=_mean_bytes([part.example_bytes for part in parts], sizes),
            runs_python=any(part.runs_python for part in parts),
            holds_gil=all(part.holds_gil for part in parts),
            is_scattered=any(part.is_scattered for part in parts),
            block_stats=_merge_blocks([part.block_stats for part in parts if part.block_stats]),
            files=[file for part in parts for file in part.files],
            part_boundaries=boundaries[1:],
            pad_values=next((part.pad_values for part in parts if part.pad_values), None),
        )


def _mean_bytes(means: Sequence[float | None], sizes: Sequence[int]) -> float | None:
    if not means or None in means:
        return None
    return sum((mean or 0) * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)


def _merge_blocks(parts: Sequence[BlockStats]) -> BlockStats | None:
    if not parts:
        return None
    totals, examples = zip(*parts, strict=True)
    return BlockStats(sum(totals), float(np.average(examples, weights=np.add(totals, 1))))


class ShardFiles:
    """A dataset's files in one process. Nothing is opened or fetched before it is read.

    Attributes:
        shards: Each file once. Readers know a shard by its place here.
        ranges: Reads byte ranges of many shards at once.
        guard: Notices that a shard has changed, for formats that have no checksums.
        index_dir: Where the user keeps indexes, if not beside the data.
        index_store: The store of `index_dir`, if there is one.
    """

    def __init__(
        self,
        store: Store,
        shards: Sequence[Shard],
        index_dir: str | None,
        index_store: Store | None = None,
    ) -> None:
        self.store = store
        self.shards = shards
        self.index_dir = index_dir
        self.index_store = index_store or (store_for(index_dir) if index_dir else None)
        self.ranges = file_set(store, shards)
        self.guard = ChangeGuard(store, shards)


class ShardReader(abc.ABC):
    """Reads records by number from the files of one format. Threads may share it.

    A record is named by two numbers: that of its shard in `files.shards`, and its own in that
    shard. Only `read_sorted` is required. The constructor must read nothing, since each worker
    process calls it again.
    """

    def __init__(self, files: ShardFiles) -> None:
        self.files = files
        self._first_records = np.cumsum([0, *(shard.length for shard in files.shards)])

    @abc.abstractmethod
    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawBatch:
        """Reads one or more records that come in stored order, none twice.

        A damaged record is one of the result's `failures`, and a fault of a whole file is a
        `DataError`. With `check_budget`, it gives up before it holds much more than `max_bytes`.
        """

    def read(self, shards: Ints, records: Ints, max_bytes: float = math.inf) -> RawBatch:
        """Reads one or more records in any order."""
        shards, records, places = self.sort(shards, records)
        return self.read_sorted(shards, records, max_bytes).take(places)

    def sort(self, shards: Ints, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the distinct records in stored order, and where each given one is among them."""
        numbers, places = np.unique(self._first_records[shards] + records, return_inverse=True)
        shards = np.searchsorted(self._first_records, numbers, "right") - 1
        return shards, numbers - self._first_records[shards], places

    def stored_bytes(self, shards: Ints, records: Ints) -> int | None:
        """Returns the size of sorted records, if it is known without reading them."""
        return None

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
        return self.files.ranges.kept_open()

    def record_numbers(self, shard: int, records: Ints) -> Ints:
        """Returns the numbers by which users know records, such as lines. They must ascend."""
        return records

    def record_number(self, shard: int, record: int) -> int:
        return int(self.record_numbers(shard, np.array([record]))[0])

    def block_start(self, shard: int, record: int) -> int:
        """Returns the record from which decoding has to begin, to reach this one."""
        return record


ReaderT = TypeVar("ReaderT", bound=ShardReader)


class Description(NamedTuple):
    """What a file's header or footer says, in the form that a catalog stores.

    Attributes:
        values: JSON values.
        common: A text that many files are likely to share, such as a schema. It is stored once.
    """

    values: list[Any]
    common: str = ""


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC, Generic[ReaderT]):
    """A file format, with the settings that hold for all files of one dataset.

    A format is a frozen dataclass that pickles. It needs a `name`, a `suffix`, `open`, a `decoder`
    if it has columns, and an `index_format`, or `describe` and `survey`, to count the records.

    Attributes:
        name: What `format=` and states call it.
        suffix: A regular expression for the end of its files' names, in lower case.
        unit: What messages call a record.
        has_columns: Whether it takes `columns=`. If not, its records are opaque bytes, which
            `features=` can parse as `tf.train.Example`s.
        may_be_empty: Whether a file of 0 bytes is valid.
        is_mergeable: Whether a mixture may read datasets of equal formats as one.
        columns: The top-level features that the user has chosen, or None for all.
    """

    name: ClassVar[str]
    suffix: ClassVar[str]
    unit: ClassVar[str] = "record"
    has_columns: ClassVar[bool] = True
    may_be_empty: ClassVar[bool] = False
    is_mergeable: ClassVar[bool] = False

    columns: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def for_tfds(cls) -> "Format[Any] | None":
        """Returns the variant that reads TFDS's shards as `RawRecords`, if TFDS has this format."""
        return None

    @property
    def index_format(self) -> IndexFormat | None:
        """How to scan a file for its records, if the file itself has no table of them.

        dethost then builds, finds and shares the indexes, and counts the records by them.
        """
        return None

    @property
    def catalog_key(self) -> str:
        """Goes into the name of a catalog. It must change with what `describe` returns."""
        return self.name + (self.index_format.key if self.index_format else "")

    @property
    def flags(self) -> tuple[str, ...]:
        """Those with which `dethost index` takes files for this format, whatever their names."""
        return "--format", self.name

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        """Reads the headers or footers of loose files, unless a catalog has stored the results.

        A result must not depend on the other files. With `is_stored`, it is for a catalog, and so
        is for all `columns`, and is worth more reading.
        """
        return [Description([])] * len(shards)

    def accepts(self, description: Description) -> bool:
        """Whether a stored description holds under this format's settings."""
        return True

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        """Learns from all files, each of which has its `Description` as metadata.

        It returns the format with the settings that it has learnt, which also belong in `identity`
        if they decide the examples. Without an `index_format`, it returns each shard `counted`.
        Whatever it reads costs every host requests for each file, also with a catalog.
        """
        return self, shards

    @abc.abstractmethod
    def open(self, files: ShardFiles) -> ReaderT:
        """Returns the reader of these files."""

    def decoder(self) -> Processor[Any]:
        """Returns what turns the reader's raw rows into examples. By default, they are bytes."""
        assert not self.has_columns, f"The format {self.name} has columns, so it needs a decoder."
        return _BytesDecoder()

    def check(self, dataset: "ShardSet[ReaderT]") -> None:
        """Looks for a user's mistakes in a dataset that was just opened."""
        return

    def slicer(self, dataset: "ShardSet[ReaderT]", rules: PackRules) -> Slicer | None:
        """Returns lengths and slices for `pack`, if they cost less than whole examples."""
        return None

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        files = list({shard.path: shard for shard in shards}.values())
        total = sum(file.size for file in files)
        count = sum(file.length for file in files)
        return Facts(is_remote=store.is_remote, example_bytes=total / max(count, 1), files=files)

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        """Returns JSON values that decide the examples. A state is refused where they differ."""
        files = with_sidecars(shards)
        names = digest_of_json((base_name(file.path), file.size) for file in files)
        total = sum(file.size for file in files)
        return {"format": self.name, "files": f"{len(files)} of {total} bytes, {names}"}

    def fingerprint(self, store: Store, shards: Sequence[Shard]) -> dict[str, Any]:
        """Returns JSON values that are cheap signs of the content. A state warns if they differ."""
        content = {"content": digest_of_json(self.content_digests(store, shards))}
        if not self.has_columns:
            return content
        return {"columns": self.columns and list(self.columns), **content}

    def content_digests(self, store: Store, shards: Sequence[Shard]) -> list[str]:
        """Returns a digest of each file: from its index, or else from its two ends."""
        if self.index_format:
            return [shard.index_summary.hex() for shard in shards]
        return digests_of_ends(store, with_sidecars(shards))


class _BytesDecoder(Processor[RawRecords]):
    @property
    def output_spec(self) -> ExampleSpec:
        return BYTES

    def run(self, raw: RawRecords, keys: UInt64s) -> Columns:
        return Columns(BYTES.structure, [raw.data])


class ShardSet(Generic[ReaderT]):
    """The records of some shards of one format, by index. `formats.registry` opens them.

    It pickles, and a copy in another process expects the files as they were.

    Attributes:
        listed: The shards as they were given, where one may stand twice.
        shard_map: Where each index is stored.
    """

    def __init__(
        self,
        format: Format[ReaderT],
        store: Store,
        shards: Sequence[Shard],
        index_dir: str | None = None,
        ranges: Sequence[ShardRange] | None = None,
    ) -> None:
        """Without `ranges`, the shards follow each other whole."""
        if ranges is None:
            ranges = [ShardRange(shard.path, shard.length, 0, shard.length) for shard in shards]
        self.format = format
        self.listed = shards
        self.shard_map = ShardMap(ranges)
        self._index_dir = index_dir
        self._open(store)

    def _open(self, store: Store, index_store: Store | None = None) -> None:
        distinct = list({shard.path: shard for shard in self.listed}.values())
        self.files = ShardFiles(store, distinct, self._index_dir, index_store)
        self.reader = self.format.open(self.files)

    def __getstate__(self) -> dict[str, Any]:
        stores = self.files.store, self.files.index_store
        return {**vars(self), "files": stores, "reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*state["files"])

    def __len__(self) -> int:
        return self.shard_map.size

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawBatch:
        """Reads records in any order, as `ShardReader.read` does."""
        if not len(indices):
            return RawRecords(objects([]))
        return self.reader.read(*self.shard_map.locate(indices), max_bytes)

    def read_records(self, indices: Ints) -> RawRecords:
        """Does the same for a format whose rows are serialized records."""
        raw = self.read(indices)
        assert isinstance(raw, RawRecords)
        return raw

    def stored_bytes(self, indices: Ints) -> int | None:
        """Returns the records' size, if it is known without reading them."""
        if not len(indices):
            return 0
        shards, records, _ = self.reader.sort(*self.shard_map.locate(indices))
        return self.reader.stored_bytes(shards, records)

    @property
    def merge_key(self) -> Hashable | None:
        """Equal for the datasets that `merged` takes. None if this one is never merged."""
        if not self.format.is_mergeable or not self.listed:
            return None
        scheme = self.listed[0].path.partition("://")[0] if self.files.store.is_remote else ""
        return self.format, scheme, self._index_dir

    @classmethod
    def merged(cls, parts: Sequence["ShardSet[ReaderT]"]) -> "ShardSet[ReaderT] | None":
        """Lays datasets end to end, unless two of them have seen a file in different states."""
        shards = [shard for part in parts for shard in part.files.shards]
        if len(set(shards)) > len({shard.path for shard in shards}):
            return None
        ranges = [each for part in parts for each in part.shard_map.ranges]
        first = parts[0]
        whole = cls(first.format, copy.copy(first.files.store), shards, first._index_dir, ranges)
        for part in parts:
            whole.files.guard.share_with(part.files.guard)
        return whole
