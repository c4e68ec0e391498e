"""The `Reader`: all that the Loader, `pack` and `prepare` know of a source.

A reader has four required members. What only some can do is a protocol: `Fusing`, `Slicing` and
`Merging`. Callers use those through the functions beside them, which fall back on the plain way.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from dethost.batching.failures import RowError, isolate_failures
from dethost.batching.processors import Processor, PythonProcessor, examples_of, no_keys
from dethost.batching.raw import RawBatch
from dethost.batching.slices import Slicer
from dethost.batching.user_functions import is_numpy_fn
from dethost.formats.base import Facts
from dethost.formats.shards import digest_of_json
from dethost.graphs.processors import ObjectProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.exclusion import first_outside
from dethost.planning.packing import PackRules
from dethost.sources.provenance import Provenance
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s

T = TypeVar("T")

# How far to look for an example that is undamaged, and tells each feature's dtype.
PROBED_ROWS = 1000


class Reader(abc.ABC):
    """Reads many examples at once by index, and says how to decode them.

    It gives the same example for an index every time. Threads may share it, and it pickles.
    """

    facts = Facts()
    # The readers from which this one takes its examples.
    parts: Sequence["Reader"] = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawBatch:
        """Returns a row for each index, in any order and with repeats. They belong to the caller.

        A bad example is one of the result's `failures`. Only a fault of the whole source is raised,
        as a `DataError`. If the rows may take more than `max_bytes`, it raises `OverBudget`.
        """

    @abc.abstractmethod
    def make_decoder(self) -> Processor[Any]:
        """Returns what turns the rows of `read` into examples."""

    @property
    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that decide the examples. A state is refused where they differ."""

    @property
    def fingerprint(self) -> dict[str, Any]:
        """JSON values that are cheap signs of the content. A state warns where they differ.

        A prepared folder is refused where they differ, so no reader may gain or change one.
        """
        return {}

    @property
    def undecoded_digest(self) -> str | None:
        """A digest of some examples as they are stored, for a reader without a fingerprint."""
        return None

    @property
    def traits(self) -> dict[str, Any]:
        """The fingerprint as a state holds it, with the `undecoded_digest` of all parts."""
        digests = list(filter(None, (reader.undecoded_digest for reader in walk(self))))
        sampled = {"sampled rows before decoding": digest_of_json(digests)} if digests else {}
        return {**self.fingerprint, **sampled}

    @property
    def exact_digest(self) -> str | None:
        """What of the content is the same in every copy of the data, if any of that is known.

        Hosts and locks are refused where it differs. Only a reader without `parts` is asked.
        """
        return self.fingerprint.get("content")

    @property
    def provenance(self) -> Provenance:
        """Says where the examples come from."""
        return Provenance(len(self))

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which files may stay open between reads."""
        return contextlib.nullcontext()

    def stored_bytes(self, indices: Ints) -> float:
        """Returns about how much memory these rows would take, without reading them."""
        return len(indices) * (self.facts.example_bytes or 0)

    def is_damaged(self, raw: RawBatch, row: int) -> bool:
        """Whether a row's data is to blame for a failure that its decoder did not notice."""
        return False

    @functools.cached_property
    def decoder(self) -> Processor[Any]:
        """The result of `make_decoder`, made once in each process."""
        return self.make_decoder()

    def __getstate__(self) -> dict[str, Any]:
        # A decoder may hold a TensorFlow graph.
        return {name: value for name, value in vars(self).items() if name != "decoder"}


def walk(reader: Reader) -> Iterator[Reader]:
    """Yields a reader, its parts, their parts, and so on."""
    yield reader
    for part in reader.parts:
        yield from walk(part)


@runtime_checkable
class Fusing(Protocol):
    """A reader whose rows can go straight into a TensorFlow graph."""

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        """Returns one graph that decodes and applies the function, or None if it gains nothing.

        The function is a TensorFlow function, if there is one at all.
        """


def processor_for(reader: Reader, options: ProcessOptions) -> Processor[Any]:
    """Returns what decodes a reader's rows, and applies the user's function if there is one."""
    preprocess = options.preprocess
    if preprocess and is_numpy_fn(preprocess.function):
        return PythonProcessor(reader.decoder, preprocess, options.role)
    fused = reader.fuse(options) if isinstance(reader, Fusing) else None
    if fused is not None:
        return fused
    if preprocess is None:
        return reader.decoder

    def leading_examples() -> Iterator[Tree]:
        indices = leading_indices(reader, options.excluded)
        damage = []
        for index in indices:
            try:
                yield process_one(reader, reader.decoder, index, no_keys(1))
            except RowError as error:
                if not error.is_damage:
                    raise
                damage.append(error)  # It is masked or raised at its own step.
        if damage and len(damage) == len(indices):
            raise damage[0]

    return ObjectProcessor(reader.decoder, leading_examples, options)


@runtime_checkable
class Slicing(Protocol):
    """A reader that knows its examples' lengths, and reads parts of them, for `pack`."""

    def slicer(self, rules: PackRules) -> Slicer | None:
        """Returns None where that would take as much as reading whole examples."""


def slicer_for(reader: Reader, rules: PackRules) -> Slicer | None:
    return reader.slicer(rules) if isinstance(reader, Slicing) else None


@runtime_checkable
class Merging(Protocol):
    """A reader that can be read as one with others, so that a read's fixed costs are paid once.

    Callers use `index_maps.merge`, which also sees through selections. Its rows must be
    `is_reusable`, since they are never read again after a failure.
    """

    @property
    def merge_key(self) -> Hashable | None:
        """Equal for readers that decode alike and can be merged. None if this one cannot be."""

    def merged(self, readers: Sequence[Self]) -> Reader | None:
        """Returns a reader of these end to end, which only has to `read` and to slice."""


def process_rows(
    reader: Reader, indices: Ints, raw: RawBatch, process: Callable[[RawBatch, Ints], T]
) -> Iterator[tuple[Ints, T] | RowError]:
    """Runs `process` around the rows that fail, in reading or in it, as `isolate_failures` does.

    `raw` is what was read for `indices`. `process` gets some of its rows, and their places in it.
    """
    was_processed = np.zeros(len(indices), bool)

    def attempt(rows: Ints) -> T:
        if not raw.is_reusable and was_processed[rows].any():
            part = reader.read(indices[rows])
        else:
            part = raw.take(slice(rows[0], rows[-1] + 1))
        if part.failures:
            raise part.failures[0]
        was_processed[rows] = True
        return process(part, rows)

    return isolate_failures(attempt, len(indices))


def process_one(reader: Reader, processor: Processor[Any], index: int, key: UInt64s) -> Tree:
    """Reads and processes one example. Its failure is a `RowError`."""
    raw = reader.read(np.array([index]))
    if raw.failures:
        raise raw.failures[0]
    (example,) = examples_of(processor.run(raw, key))
    return example


def is_damage(reader: Reader, failure: RowError, raw: RawBatch) -> bool:
    """Whether the stored data is to blame for the failure of one of these rows."""
    if failure.row is None:
        return False
    return failure.is_damage or reader.is_damaged(raw, failure.row)


def leading_indices(reader: Reader, excluded: Ints | None) -> list[int]:
    """Returns the indices of the examples that may be read to learn types and shapes."""
    if excluded is None:
        return list(range(min(len(reader), PROBED_ROWS)))
    firsts = first_outside(excluded, 0, PROBED_ROWS)
    return list(firsts[firsts < len(reader)].tolist())
