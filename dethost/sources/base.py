"""What every source can do."""

import abc
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.arrays import Ints
from dethost.errors import ArgumentTypeError, DataError, OutOfRangeError
from dethost.progress import progress
from dethost.storage.shards import Damaged
from dethost.transform.calling import Function
from dethost.transform.columns import RowError, Stacked
from dethost.transform.forms import Form, Raw, RecordForm
from dethost.transform.processors import Processed, examples_of, processor_for

_SCAN_ROWS = 256
_PROBED_ROWS = 1000


class Source(abc.ABC):
    """Examples by index: the base of `TfdsSource`, `ArraySource` and `SequenceSource`."""

    form: Form
    is_remote = False
    # The average size of what `read` returns for one example, where it is known.
    example_bytes: float | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Ints) -> Raw: ...

    @property
    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a state remembers of this source: `dataset`, `split` and `selection`."""

    @property
    def traits(self) -> dict[str, Any]:
        """Signs of the content that are cheap to get. A state warns when they have changed."""
        return {}

    def stored_bytes(self, indices: Ints) -> float:
        return len(indices) * (self.example_bytes or 0)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def describe(self, index: int) -> str:
        return f"index {index}"

    def firsts(self) -> Iterator[Raw]:
        for index in range(min(len(self), _PROBED_ROWS)):
            yield self.read(np.array([index]))

    def damaged(self, raw: Raw) -> dict[int, Damaged]:
        """Returns the rows of a read whose checksum failed."""
        if not isinstance(self.form, RecordForm) or Damaged not in set(map(type, raw[0])):
            return {}
        return {row: record for row, record in enumerate(raw[0]) if isinstance(record, Damaged)}

    def refuse_damaged(self, raw: Raw) -> None:
        for record in self.damaged(raw).values():
            raise DataError(record.message)

    def select(self, indices: Any) -> "Source":
        """Returns a source of these examples, in this order, numbered from 0 again.

        >>> import dethost
        >>> len(dethost.ArraySource(np.arange(10)).select([7, 2, 2]))
        3
        """
        return _Selection(self, _as_indices(indices, len(self)))

    def find(self, predicate: Function) -> Ints:
        """Returns the indices of the examples for which `predicate` is true.

        It scans the whole source, on whichever host calls it. For a large one, save the result
        once and hand it to `select`.

        >>> import dethost
        >>> dethost.ArraySource(np.arange(10)).find(dethost.numpy_fn(lambda n: n % 4 == 0))
        array([0, 4, 8])

        Args:
            predicate: A TensorFlow function or a `numpy_fn`, from one example to one boolean.
        """
        if not callable(predicate):
            raise ArgumentTypeError(f"predicate must be a function, not {predicate!r:.80}.")
        processor = processor_for(self.form, predicate, self.firsts, role="the predicate")
        found = [np.zeros(0, np.int64)]
        with self.kept_open(), progress("Finding", len(self), " examples") as bar:
            for start in range(0, len(self), _SCAN_ROWS):
                indices = np.arange(start, min(start + _SCAN_ROWS, len(self)))
                self.refuse_damaged(raw := self.read(indices))
                try:
                    processed = processor.run(raw, np.zeros(len(indices), np.uint64))
                    found.append(indices[_verdicts(processed)])
                except RowError as error:
                    where = (
                        self.describe(indices[error.row]) if error.row >= 0 else f"index {start} on"
                    )
                    raise error.named(f"At {where}") from error.__cause__
                bar.update(len(indices))
        return np.concatenate(found)

    def filter(self, predicate: Function) -> "Source":
        """Returns `select(find(predicate))`: a source with a length like any other."""
        return self.select(self.find(predicate))


def _verdicts(processed: Processed) -> np.ndarray:
    if isinstance(processed, Stacked) and len(processed.columns) == 1:
        (column,) = processed.columns
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == bool:
            return column
    verdicts = examples_of(processed)
    for row, verdict in enumerate(verdicts):
        if (
            isinstance(verdict, tuple | list)
            or np.ndim(verdict)
            or np.asarray(verdict).dtype.kind not in "biu"
        ):
            raise RowError(row, f"the predicate must return one boolean, not {verdict!r:.80}.")
    return np.array(verdicts, bool)


def _as_indices(indices: Any, size: int) -> Ints:
    array = np.array(list(indices) if isinstance(indices, Iterator) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"select needs a flat sequence of integers, not {array.dtype} values of shape "
            f"{array.shape}. For a boolean mask, pass np.flatnonzero(mask)."
        )
    for index in itertools.islice(array[(array < 0) | (array >= size)], 1):
        raise OutOfRangeError(
            f"select got the index {index}, but the source has {size} examples, numbered from 0."
        )
    return array.astype(np.int64)


def as_name(name: Any, default: str) -> str:
    if not isinstance(name, str | None):
        raise ArgumentTypeError(f"name must be a string or None, not {name!r:.80}.")
    return default if name is None else name


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class _Selection(Source):
    def __init__(self, source: Source, indices: Ints) -> None:
        self._source, self._indices = source, indices
        self.form, self.is_remote = source.form, source.is_remote
        self.example_bytes = source.example_bytes

    def __len__(self) -> int:
        return len(self._indices)

    def select(self, indices: Any) -> Source:
        return _Selection(self._source, self._indices[_as_indices(indices, len(self))])

    def read(self, indices: Ints) -> Raw:
        return self._source.read(self._indices[indices])

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        own = digest(self._indices.astype("<i8", copy=False))
        return {**self._source.identity, "selection": f"{len(self)} of {len(self._source)}, {own}"}

    @property
    def traits(self) -> dict[str, Any]:
        return self._source.traits

    def stored_bytes(self, indices: Ints) -> float:
        return self._source.stored_bytes(self._indices[indices])

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._source.kept_open()

    def describe(self, index: int) -> str:
        return f"index {index} (before selection, {self._source.describe(self._indices[index])})"
