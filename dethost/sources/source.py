"""`Source`, the base of dethost's own sources, and the way from any source to its reader."""

import abc
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from dethost.batching.user_functions import Function
from dethost.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from dethost.formats.registry import open_prepared
from dethost.planning.packing import PackRules
from dethost.planning.seeds import Seed
from dethost.sources import scanning, subsets
from dethost.sources.examples import CustomReader, ExampleReader, declared_facts, declared_identity
from dethost.sources.index_maps import Concatenation, IndexMapReader, Prefix
from dethost.sources.mapping import MappedReader
from dethost.sources.pack import pack, warn_of_other_pad_values
from dethost.sources.prepare import prepare
from dethost.sources.prepare_rows import Packing
from dethost.sources.prepared_reader import PreparedReader
from dethost.sources.provenance import RowProvenance
from dethost.sources.reader import Reader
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

        Args:
            indices: Integers. A `range` of any length takes no time or memory.
        """
        return BuiltInSource(subsets.select(reader_of(self), indices))

    def split(self, shares: Mapping[str, float], *, seed: Seed = 0) -> dict[str, "Source"]:
        """Divides the examples among sources that are disjoint, and together hold them all.

        Each part has its share to within one example, is spread over all of the data, and keeps
        its order. That takes no time or memory. Which examples a part holds depends on the seed,
        on all shares and on the source's length.

        >>> import dethost
        >>> parts = dethost.SequenceSource(range(10)).split({"train": 4, "val": 1})
        >>> list(parts["train"]), list(parts["val"])
        ([0, 1, 3, 4, 5, 7, 8, 9], [2, 6])

        Args:
            shares: A number for each part, by name. Only their ratios count.
            seed: An integer or a JAX key, the same on every host.
        """
        parts = subsets.split(reader_of(self), shares, seed)
        return {name: BuiltInSource(part) for name, part in parts.items()}

    def shuffle(self, seed: Seed) -> "Source":
        """Returns the same examples in one fixed other order, at no cost in time or memory.

        A Loader shuffles each epoch by itself. This is for a random sample, as in
        `source.shuffle(0).select(range(1000))`, or for mixing documents before `pack`.
        """
        return BuiltInSource(subsets.shuffle(reader_of(self), seed))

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
        return scanning.find(reader_of(self), predicate)

    def filter(self, predicate: Function) -> "Source":
        """Returns `select(find(predicate))`: a source with a length like any other."""
        return self.select(self.find(predicate))

    def group_by(self, function: Function) -> dict[Any, "Source"]:
        """Returns a source for each result of `function`, with the examples that give it.

        It scans the whole source once, as `find` does. The keys are sorted.

        >>> import dethost
        >>> groups = dethost.SequenceSource(["to", "be", "a"]).group_by(dethost.numpy_fn(len))
        >>> {length: list(words) for length, words in groups.items()}
        {1: ['a'], 2: ['to', 'be']}

        Args:
            function: A TensorFlow function or a `numpy_fn`, from one example to a string, a
                number, None, or a tuple of those. An array becomes a tuple.
        """
        groups = scanning.group(reader_of(self), function)
        return {key: self.select(indices) for key, indices in groups.items()}

    def map(self, function: Function) -> "Source":
        """Returns a source that applies `function` to an example each time that it is read.

        >>> import dethost
        >>> dethost.SequenceSource(["a", "b"]).map(dethost.numpy_fn(str.upper))[1]
        'B'

        Args:
            function: A TensorFlow function or a `numpy_fn`, from one example to one. It gets no
                key, so an example is the same in every epoch.
        """
        return BuiltInSource(MappedReader(reader_of(self), function))

    def prepare(
        self,
        directory: str | os.PathLike[str],
        function: Function | None = None,
        *,
        version: str | None = None,
        executor: Executor | None = None,
        pack: Packing | None = None,
        max_bad_records: int = 0,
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
            pack: Packs the results in the same pass. The source then holds rows, as from `pack`.
            max_bad_records: How many damaged inputs may be left out, in all. An input also counts
                as damaged if the function raises a `DataError`. Opening the folder names them.
        """
        inputs = reader_of(self)
        folder = prepare(
            inputs,
            directory,
            function,
            version=version,
            executor=executor,
            pack=pack,
            max_bad_records=max_bad_records,
        )
        reader = PreparedReader(open_prepared(folder), inputs=inputs)
        return PreparedSource(reader, f"FileSource({str(folder)!r})")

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
        reader = pack(reader_of(self), rules, values)
        return PackedSource(reader, f"<{len(reader)} packed rows of {rules.length}>")


class BuiltInSource(Source):
    """A source that holds a `Reader`, as all of dethost's do. `description` is its `repr`."""

    def __init__(self, reader: Reader, description: str | None = None) -> None:
        # Named so that no attribute of a user's subclass replaces them.
        self._dethost_reader = reader
        self._dethost_description = description

    # Unlike plain properties, these let a subclass assign other values.
    @functools.cached_property
    def identity(self) -> Any:
        return self._dethost_reader.identity

    @functools.cached_property
    def example_bytes(self) -> float | None:  # type: ignore[override]
        return self._dethost_reader.facts.example_bytes

    @functools.cached_property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self._dethost_reader.facts.is_remote

    def __len__(self) -> int:
        return len(self._dethost_reader)

    def __getitem__(self, index: int) -> Tree:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Tree]:
        checked = np.array([checked_index(index, len(self)) for index in indices], np.int64)
        return scanning.examples_at(self._dethost_reader, checked) if len(checked) else []

    def __iter__(self) -> Iterator[Tree]:
        reader = reader_of(self)
        if isinstance(reader, ExampleReader):  # Reading ahead would gain nothing.
            return super().__iter__()
        return scanning.examples(reader, range(len(reader)))

    def __repr__(self) -> str:
        return self._dethost_description or super().__repr__()


class PackedSource(BuiltInSource):
    """What `pack` returns: a source whose examples are rows.

    A prepared folder of packed rows has these members too. There, an example's index is that of
    the input which it was made from.
    """

    @property
    def _rows(self) -> RowProvenance:
        rows = self._dethost_reader.provenance
        assert isinstance(rows, RowProvenance)
        return rows

    @property
    def efficiency(self) -> float:
        """The real tokens as a share of all tokens in the rows."""
        return self._rows.efficiency

    def segments(self, row: int) -> list[tuple[int, int, int]]:
        """Returns `(index, start, stop)` for each piece of an example in a row, in the row's order.

        With a dict of lengths, `stop` is that of the feature of which the row holds most.
        """
        return self._rows.pieces(checked_index(row, len(self)))

    def rows_of(self, index: int) -> list[int]:
        """Returns the rows that hold an example's pieces, in their order. An empty one has none."""
        rows = self._rows
        return rows.rows_of(checked_index(index, rows.documents.size))


class PreparedSource(BuiltInSource):
    """What `prepare` returns. If it holds packed rows, it has the members of a `PackedSource`."""

    def input_of(self, index: int) -> int:
        """For a prepared folder, returns the index of the input that gave this example.

        For a row of `prepare(pack=...)`, that is the input of its first segment.
        """
        reader = self._dethost_reader
        if not isinstance(reader, PreparedReader):
            raise ArgumentError(f"Only a prepared folder has inputs, and {self!r} is none.")
        return reader.input_of(checked_index(index, len(self)))

    # As properties, these are absent where there are no rows, and a subclass can assign them.
    @functools.cached_property
    def efficiency(self) -> float:
        return self._as_packed().efficiency

    @functools.cached_property
    def segments(self) -> Callable[[int], list[tuple[int, int, int]]]:
        return self._as_packed().segments

    @functools.cached_property
    def rows_of(self) -> Callable[[int], list[int]]:
        return self._as_packed().rows_of

    def _as_packed(self) -> PackedSource:
        if not isinstance(self._dethost_reader.provenance, RowProvenance):
            raise AttributeError(f"{self!r} lists no segments, as prepare(pack=...) would.")
        return PackedSource(self._dethost_reader)


def concatenate(sources: Iterable[Source]) -> Source:
    """Returns a source with all examples of the first, then all of the second, and so on.

    They may be of any kinds, and need the same features only after `preprocess_fn`.

    >>> import dethost
    >>> list(concatenate([dethost.SequenceSource([1, 2]), dethost.SequenceSource([3])]))
    [1, 2, 3]
    """
    if isinstance(sources, Source | Mapping | set | frozenset) or not isinstance(sources, Iterable):
        raise ArgumentTypeError(f"concatenate needs a list of sources, not {sources!r:.80}.")
    given = list(sources)
    for number, source in enumerate(given):
        if not isinstance(source, Source):
            raise ArgumentTypeError(
                f"concatenate needs sources, but item {number} is {source!r:.80}. Wrap it, as in "
                "FileSource(path) or SequenceSource(examples)."
            )
    if not given:
        raise ArgumentError("concatenate needs at least one source.")
    parts = list(map(reader_of, given))
    reader = IndexMapReader(parts, Concatenation(list(map(len, parts))))
    warn_of_other_pad_values(reader.used_parts.values())
    return BuiltInSource(reader)


def reader_of(source: Source) -> Reader:
    """Returns what reads the examples that `source[i]` gives, also if a subclass changes them."""
    is_built_in = type(source).__getitem__ is BuiltInSource.__getitem__
    if not (is_built_in and isinstance(source, BuiltInSource)):
        return CustomReader(source)
    reader = source._dethost_reader
    facts = declared_facts(source, reader.facts)
    # Only a subclass is asked for its identity, which can take a while to work out.
    is_subclass = not type(source).__module__.startswith("dethost.")
    has_other_identity = is_subclass and source.identity != reader.identity
    if len(source) == len(reader) and facts == reader.facts and not has_other_identity:
        return reader
    identity = declared_identity(source)
    if not isinstance(identity, dict):
        identity = {"dataset": identity}
    return IndexMapReader([reader], Prefix(len(source), facts, identity))


def checked_index(index: Any, size: int) -> int:
    """Returns a user's index as a number from 0 on, or refuses it."""
    if isinstance(index, slice | list):
        raise ArgumentTypeError(
            f"A source takes one index, not {index!r:.80}. For several, use select, as in "
            "source.select(range(3, 8))."
        )
    number = arguments.integer("A source's index", index, least=-(2**63))
    if not -size <= number < size:
        raise OutOfRangeError(
            f"There is no index {number}: the source has {size} examples, numbered from 0."
        )
    return number % size


def as_name(name: Any, default: str) -> str:
    if not isinstance(name, str | None):
        raise ArgumentTypeError(f"name must be a string or None, not {name!r:.80}.")
    return default if name is None else name
