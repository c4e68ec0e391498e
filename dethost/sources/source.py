"""The class that all sources have in common."""

import abc
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from dethost.batching.user_functions import Function
from dethost.errors import ArgumentTypeError, OutOfRangeError
from dethost.planning.packing import PackRules
from dethost.sources import finding, scanning
from dethost.sources.custom import CustomReader
from dethost.sources.examples import ExampleReader
from dethost.sources.mapping import Mapped
from dethost.sources.pack import PackedReader
from dethost.sources.prepared import PreparedReader
from dethost.sources.preparing import prepare
from dethost.sources.reader import Reader
from dethost.sources.selection import Selection
from dethost.util import arguments
from dethost.util.trees import Tree
from dethost.util.vectors import Ints


class Source(abc.ABC):
    """A finite, numbered list of examples. To write your own, give a subclass these two methods.

    >>> class Squares(Source):
    ...     def __len__(self):
    ...         return 100
    ...     def __getitem__(self, index):
    ...         return {"square": index**2}
    >>> list(Squares().select([7, 2]))
    [{'square': 49}, {'square': 4}]

    A subclass may also have `__getitems__(indices)`, which returns a list of the examples at
    ascending, distinct indices, and may set these attributes.

    Attributes:
        identity: Strings, numbers, lists and dicts that say which data this is, so that a state is
            not restored onto other data. By default, the name of the class.
        example_bytes: An example's average size. With it, a `BlockShuffle` reads whole windows.
        is_remote: Whether a read costs a request, so that a full shuffle gets a warning.
    """

    identity: Any = None
    example_bytes: float | None = None
    is_remote: bool = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Tree:
        """Returns one example in NumPy and Python values: the same each time, on any thread."""

    def __iter__(self) -> Iterator[Tree]:
        # Not `map`, which would take a StopIteration from `__getitem__` for the end.
        return (self[index] for index in range(len(self)))

    def select(self, indices: Any) -> "Source":
        """Returns a source of these examples, in this order, numbered from 0 again.

        >>> import dethost
        >>> len(dethost.ArraySource(np.arange(10)).select([7, 2, 2]))
        3
        """
        return _Selected(reader_of(self), indices)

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
        return finding.find(reader_of(self), predicate)

    def filter(self, predicate: Function) -> "Source":
        """Returns `select(find(predicate))`: a source with a length like any other."""
        return self.select(self.find(predicate))

    def map(self, function: Function) -> "Source":
        """Returns a source that applies `function` to an example each time that it is read.

        >>> import dethost
        >>> dethost.SequenceSource(["a", "b"]).map(dethost.numpy_fn(str.upper))[1]
        'B'

        Args:
            function: A TensorFlow function or a `numpy_fn`, from one example to one. It gets no
                key, so an example is the same in every epoch.
        """
        return _Mapped(reader_of(self), function)

    def prepare(
        self,
        directory: str | os.PathLike[str],
        function: Function | None = None,
        *,
        version: str | None = None,
        executor: Executor | None = None,
    ) -> "PreparedSource":
        """Stores what `function` makes of each example, once, and returns that as a source.

        A second call returns quickly, an interrupted one goes on where it was, and several may run
        at once. A folder made from another source, `version` or function is refused.

        >>> import dethost, tempfile
        >>> def words(text):
        ...     yield from text.split()
        >>> list(dethost.SequenceSource(["a b", "", "c"]).prepare(tempfile.mkdtemp(), words))
        ['a', 'b', 'c']

        Args:
            directory: A folder of its own: a path, or an `s3://` or `gs://` URL.
            function: Plain Python. It returns an example, or None to drop it, or yields any number.
            version: Any string. Change it with the function, which is compared only on a sample.
            executor: Runs the work, as Dask's `client.get_executor()` does. By default, a large job
                runs on local worker processes.
        """
        reader = reader_of(self)
        return PreparedSource(prepare(reader, directory, function, version, executor), None, reader)

    def pack(
        self,
        length: int | Mapping[str, int],
        *,
        method: str = "best_fit",
        overflow: str = "error",
        max_segments: int | None = None,
        values: Any = None,
    ) -> "PackedSource":
        """Returns a source of rows of one length, each of which holds several examples.

        A row has the examples' arrays of numbers end to end, `segment_ids` (from 1, and 0 in the
        padding) and `positions` (from 0 in each segment). Token files and prepared folders know
        their lengths, and any other source is scanned once.

        >>> import dethost
        >>> documents = dethost.SequenceSource([{"tokens": [7, 8]}, {"tokens": [9]}])
        >>> {name: values.tolist() for name, values in documents.pack(4)[0].items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}

        Args:
            length: An integer, if all arrays of an example are equally long. With a dict, each
                feature `k` in it has its own length, `k_segment_ids` and `k_positions`.
            method: `"best_fit"` cuts no example that fits a row. `"concat"` lays all examples end
                to end, and cuts wherever a row ends.
            overflow: What `"best_fit"` does with an example that is longer than a row: `"error"`,
                `"split"`, `"truncate"` or `"drop"`.
            max_segments: The most examples in a row. With it, rows also keep scalars such as an
                id, one for each segment.
            values: What the padding holds: one value, or a dict by feature. By default, zeros.
        """
        rules = PackRules.of(length, method, overflow, max_segments)
        return PackedSource(reader_of(self), rules, values)


class NativeSource(Reader, Source):
    """A source that is its own reader, as dethost's are."""

    def __getitem__(self, index: int) -> Tree:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Tree]:
        checked = np.array([self._checked(index) for index in indices], np.int64)
        return scanning.examples_at(self, checked) if len(checked) else []

    def __iter__(self) -> Iterator[Tree]:
        is_own = reader_of(self) is self and not isinstance(self, ExampleReader)
        return scanning.examples(self, range(len(self))) if is_own else super().__iter__()

    def _checked(self, index: Any) -> int:
        if isinstance(index, slice | list):
            raise ArgumentTypeError(
                f"A source takes one index, not {index!r:.80}. For several, use select, as in "
                "source.select(range(3, 8))."
            )
        return _checked_index(index, len(self))


class _Selected(Selection, NativeSource):
    pass


class _Mapped(Mapped, NativeSource):
    pass


class PreparedSource(PreparedReader, NativeSource):
    """What `prepare` returns."""

    def input_of(self, index: int) -> int:
        """Returns the index, in the source that was prepared, of the example that gave this one."""
        return self.input_at(self._checked(index))


class PackedSource(PackedReader, NativeSource):
    """What `pack` returns: a source whose examples are rows."""

    @property
    def efficiency(self) -> float:
        """The real tokens as a share of all tokens in the rows."""
        tokens, room = self.tokens_and_room
        return tokens / room if room else 1.0

    def segments(self, row: int) -> list[tuple[int, int, int]]:
        """Returns `(index, start, stop)` for each piece of an example in a row, in the row's order.

        With a dict of lengths, `stop` is that of the feature of which the row holds most.
        """
        return self.pieces(self._checked(row))

    def rows_of(self, index: int) -> list[int]:
        """Returns the rows that hold an example's pieces, in their order. An empty one has none."""
        return self._packing.rows_of(_checked_index(index, len(self._reader)))


def _checked_index(index: Any, size: int) -> int:
    number = arguments.integer("A source's index", index, least=-(2**63))
    if not -size <= number < size:
        raise OutOfRangeError(
            f"There is no index {number}: the source has {size} examples, numbered from 0."
        )
    return number % size


def reader_of(source: Source) -> Reader:
    """Returns what reads the examples that `source[i]` gives, also where a subclass changes it."""
    if isinstance(source, NativeSource) and type(source).__getitem__ is NativeSource.__getitem__:
        return source
    return CustomReader(source)


def as_name(name: Any, default: str) -> str:
    if not isinstance(name, str | None):
        raise ArgumentTypeError(f"name must be a string or None, not {name!r:.80}.")
    return default if name is None else name
