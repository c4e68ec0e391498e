"""What the Loader needs of a source."""

import abc
import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.processors import Processed, Processor, PythonProcessor, examples_of
from dethost.batching.raw import Stored
from dethost.batching.user_functions import is_numpy_fn
from dethost.errors import DataError
from dethost.formats.block_cache import BlockStats
from dethost.formats.shards import Shard
from dethost.graphs.processors import ObjectProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.packing import PackRules
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.slicers import Slicer
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s

# How far to look for an example that is sound, and tells each feature's dtype.
PROBED_ROWS = 1000


class Reader(abc.ABC):
    """Reads many rows at once, and says how they are decoded. Threads may share it, and it pickles.

    Attributes:
        is_remote: Whether a read costs a request.
        example_bytes: The average size of a row as it is read, where that is known.
        runs_python: Whether each row takes calls of Python code.
        holds_gil: Whether it is known that a second thread would only slow its reading down.
        coarse: The blocks that its examples lie in, if they cannot be decoded one by one.
        files: The files that it reads, where its identity and traits could miss an edit of them.
        seams: Indices at which examples may begin to have other features.
        is_scattered: Whether a row's data lies in many places, so that no order reads in runs.
        blanks: For packed rows, what each feature holds in the padding, by name.
        label: The feature that a mixture adds to say which source this is.
    """

    is_remote = False
    example_bytes: float | None = None
    runs_python = False
    holds_gil = False
    block_stats: BlockStats | None = None
    files: Sequence[Shard] = ()
    part_boundaries: Sequence[int] = ()
    is_scattered = False
    pad_values: Mapping[str, Any] | None = None
    label: str | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Ints) -> Stored:
        """Returns rows that belong to the caller. Only a fault of the whole source is raised."""

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        """Reads, unless that may take more than `most_bytes`. The caller then reads bit by bit."""
        return None

    @property
    @abc.abstractmethod
    def decoder(self) -> Processor:
        """Turns what was read into examples."""

    def fused(self, settings: ProcessOptions) -> Processor | None:
        """Returns one TensorFlow graph that decodes and applies the function, if there is one."""
        return None

    def processor(self, settings: ProcessOptions) -> Processor:
        """Decodes, and applies the user's function if there is one."""
        preprocess = settings.preprocess
        if preprocess and is_numpy_fn(preprocess.function):
            return PythonProcessor(self.decoder, preprocess, settings.role)
        if fused := self.fused(settings):
            return fused
        if preprocess:
            return ObjectProcessor(self.decoder, lambda: self._leading_examples(settings), settings)
        return self.decoder

    def slicer(self, rules: PackRules) -> Slicer | None:
        """Returns what reads lengths and slices, if that takes less than reading whole examples."""
        return None

    def underlying(self, indices: Ints) -> tuple["Reader", Ints]:
        """Returns the innermost reader that gives just these examples, and their indices there."""
        return self, indices

    @property
    def kin(self) -> Hashable | None:
        """Equal for readers that decode alike, and that `joined` can read as one."""
        return None

    def joined(self, readers: Sequence[Any]) -> "Reader | None":
        """Returns one reader of all examples of this one's kin. It is only good for reading."""
        return None

    def leading_indices(self, excluded: Ints | None) -> list[int]:
        """Returns the indices of the examples that may be read to learn types and shapes."""
        if excluded is None:
            return list(range(min(len(self), PROBED_ROWS)))
        firsts = np.arange(min(len(self), PROBED_ROWS + len(excluded)))
        return list(np.setdiff1d(firsts, excluded, assume_unique=True)[:PROBED_ROWS].tolist())

    def _leading_examples(self, settings: ProcessOptions) -> Iterator[Tree]:
        for index in self.leading_indices(settings.excluded):
            yield from examples_of(processed(self.decoder, self.read(np.array([index]))))

    @property
    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that decide the examples. A state is refused where they differ."""

    @property
    def traits(self) -> dict[str, Any]:
        """Signs of the content that are cheap to get. A state warns when they have changed."""
        return {}

    def is_damaged(self, stored: Stored, row: int) -> bool:
        """Whether the stored data is to blame, for a row on which a processor has failed."""
        return False

    def stored_bytes(self, indices: Ints) -> float:
        return len(indices) * (self.example_bytes or 0)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def block_start(self, index: int) -> int:
        """Returns the index from which decoding has to begin, to reach this one."""
        return index

    def describe(self, index: int) -> str:
        return f"index {index}"

    def landmarks(self) -> list[int]:
        """Returns an index from each of the sources that were joined into this one, if it can."""
        return [0] if len(self) else []

    def origins(self, index: int) -> list[Origin]:
        """Returns the stored examples of which this one is made."""
        return [Origin(None, "index", index)]

    def holders(self, search: Search) -> list[Holder]:
        """Returns the examples that are made of the stored one."""
        found = [(x, origin) for x in self._indices_for(search) for origin in self.origins(x)]
        search.met += [origin for _, origin in found]
        return found

    def _indices_for(self, search: Search) -> list[int]:
        return [search.number] if search.file is None and search.number < len(self) else []


class Wrapper(Reader):
    """Leaves everything to another reader, for a subclass to change some of it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.is_remote, self.example_bytes = reader.is_remote, reader.example_bytes
        self.runs_python, self.holds_gil = reader.runs_python, reader.holds_gil
        self.block_stats, self.part_boundaries, self.files = (
            reader.block_stats,
            reader.part_boundaries,
            reader.files,
        )
        self.is_scattered, self.pad_values = reader.is_scattered, reader.pad_values

    def __len__(self) -> int:
        return len(self._reader)

    def read(self, indices: Ints) -> Stored:
        return self._reader.read(indices)

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._reader.read_within(indices, most_bytes)

    @property
    def decoder(self) -> Processor:
        return self._reader.decoder

    def fused(self, settings: ProcessOptions) -> Processor | None:
        return self._reader.fused(settings)

    @property
    def identity(self) -> dict[str, Any]:
        return self._reader.identity

    @property
    def traits(self) -> dict[str, Any]:
        return self._reader.traits

    def is_damaged(self, stored: Stored, row: int) -> bool:
        return self._reader.is_damaged(stored, row)

    def stored_bytes(self, indices: Ints) -> float:
        return self._reader.stored_bytes(indices)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._reader.kept_open()

    def block_start(self, index: int) -> int:
        return self._reader.block_start(index)

    def describe(self, index: int) -> str:
        return self._reader.describe(index)

    def landmarks(self) -> list[int]:
        return self._reader.landmarks()

    def origins(self, index: int) -> list[Origin]:
        return self._reader.origins(index)

    def holders(self, search: Search) -> list[Holder]:
        return self._reader.holders(search)


def processed(processor: Processor, stored: Stored, keys: UInt64s | None = None) -> Processed:
    """Processes rows of which none may have failed."""
    for row, failure in sorted(stored.failures.items()):
        if failure.is_damage:
            raise DataError(failure.problem) from failure.cause
        raise RowError(row, failure.problem) from failure.cause
    if keys is None:
        keys = np.zeros(len(stored.arrays[0]), np.uint64)
    return processor.run(stored.arrays, keys)


@contextlib.contextmanager
def naming_rows(reader: Reader, indices: Ints) -> Iterator[None]:
    """Turns a `RowError` among these indices into an error for the user."""
    try:
        yield
    except RowError as error:
        where = reader.describe(indices[error.row]) if error.row >= 0 else f"index {indices[0]} on"
        raise error.named(f"At {where}") from error.__cause__
