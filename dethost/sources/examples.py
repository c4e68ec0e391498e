"""Reading from Python objects that give examples by index: sequences, and users' own sources."""

import abc
import dataclasses
import json
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dethost.batching.copying import copy_example, copying_caller, is_plain_record
from dethost.batching.failures import RowError
from dethost.batching.processors import Processor
from dethost.batching.raw import RawExamples, check_budget
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats.base import Facts
from dethost.formats.shards import digest
from dethost.sources.reader import Reader
from dethost.util import arguments, trees
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s, objects

_SAMPLED_ROWS = 16
_SAMPLED_ELEMENTS = 64
# An example may point back at its dataset.
_SAMPLED_DEPTH = 5


class ExampleReader(Reader):
    """Asks a sequence for examples, and copies them. `kind` and `name` are for messages."""

    facts = Facts(runs_python=True)

    def __init__(self, sequence: Any, kind: str, name: str) -> None:
        self._sequence = sequence
        self._kind = kind
        self._name = name
        self._size = arguments.integer(f"len({kind})", len(sequence), most=arguments.MAX_SIZE)
        self._caller = copying_caller(sequence)

    def __len__(self) -> int:
        return self._size

    @property
    @abc.abstractmethod
    def reads_many(self) -> bool:
        """Whether to ask the sequence's `__getitems__` for many examples at once."""

    def make_decoder(self) -> Processor[RawExamples]:
        return _Unchanged()

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawExamples:
        check_budget(math.inf, max_bytes)  # An example's size is known only afterwards.
        try:
            size = len(self._sequence)
        except StopIteration as error:  # It would pass for the end of the data.
            failure = RowError(0, f"the {self._kind} raised {error!r}").caused_by(error)
            return RawExamples(np.full(len(indices), None), failures=[failure])
        if size != self._size:
            raise DataError(
                f"The {self._kind} {self._name!r} had {self._size} examples, and now has {size}. "
                "Leave it unchanged while it is being read."
            )
        if len(indices) < 2 or not self.reads_many:
            return self._read_singly(indices)
        try:
            return self._read_together(indices)
        except Exception as error:
            raw = self._read_singly(indices)
            if raw.failures:
                return raw
            raise DataError(
                f"__getitems__ of the {self._kind} {self._name!r} failed with {error!r}, where "
                "__getitem__ gives each of the examples. It must return a list of just those."
            ) from error

    def _read_singly(self, indices: Ints) -> RawExamples:
        examples: list[Tree] = []
        failures = []
        for index in indices.tolist():
            stop_if_cancelled()
            try:
                examples.append(self._caller.call(operator.getitem, self._sequence, index))
            except Exception as error:
                failures.append(self._failure(len(examples), index, error).caused_by(error))
                examples.append(None)
        return RawExamples(objects(examples), failures=failures)

    def _failure(self, row: int, index: int, error: Exception) -> RowError:
        return RowError(row, f"the {self._kind} raised {error!r}")

    def _read_together(self, indices: Ints) -> RawExamples:
        # Ascending and distinct, so that a store which sorts or merges them changes nothing.
        distinct, places = np.unique(indices, return_inverse=True)
        found = self._get_many(distinct.tolist())
        if len(found) != len(distinct):
            raise ValueError(f"{len(distinct)} examples were asked for, and {len(found)} came")
        return RawExamples(objects(found)).take(places)

    def _get_many(self, indices: list[int]) -> list[Tree]:
        """Returns examples that nobody else holds."""
        return list(self._sequence.__getitems__(indices))


class _Unchanged(Processor[RawExamples]):
    def run(self, raw: RawExamples, keys: UInt64s) -> list[Tree]:
        return list(raw.examples)


class CustomReader(ExampleReader):
    """Reads a `Source` that a user has written."""

    def __init__(self, source: Any) -> None:
        super().__init__(source, "source", type(source).__name__)
        self.facts = declared_facts(source, self.facts)
        self._identity = declared_identity(source)
        # An inherited `__getitems__` knows nothing of a subclass's `__getitem__`.
        namespaces = (vars(kind) for kind in type(source).__mro__)
        nearest = next(x for x in namespaces if "__getitem__" in x or "__getitems__" in x)
        self._has_getitems = "__getitems__" in nearest
        self._has_compared = False
        if self.facts.is_remote and not self._has_getitems:
            # With a size, one thread would read whole windows, in a request for each example.
            self.facts = dataclasses.replace(self.facts, example_bytes=None)

    @property
    def reads_many(self) -> bool:
        return self._has_getitems

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._identity}

    def _failure(self, row: int, index: int, error: Exception) -> RowError:
        if not isinstance(error, DataError):
            return super()._failure(row, index, error)
        cause = str(error).rstrip(".")
        return RowError.damaged(row, f"Index {index} of {self._name} is damaged: {cause}.")

    def _get_many(self, indices: list[int]) -> list[Tree]:
        """The first time, it checks that both methods give the same examples."""
        examples: list[Tree] = self._caller.call(super()._get_many, indices)
        # Within their list, these were taken for handles.
        examples = [copy_example(x) if is_plain_record(x) else x for x in examples]
        if not self._has_compared and len(indices) > 1:
            for place in (0, -1):
                alone = self._caller.call(self._sequence.__getitem__, indices[place])
                if sample_digest(alone) != sample_digest(examples[place]):
                    raise ValueError(f"it gave another example for index {indices[place]}")
            self._has_compared = True
        return examples


def declared_facts(source: Any, defaults: Facts) -> Facts:
    """Returns the facts with what a source's attributes say."""
    size = source.example_bytes
    is_number = not isinstance(size, str) and hasattr(size, "__float__")
    if size is not None and not (is_number and 0 <= size < 2**62):
        raise ArgumentError(
            f"{type(source).__name__}.example_bytes is {size!r:.80}. It must be an example's "
            "average size in bytes, or None."
        )
    return dataclasses.replace(defaults, is_remote=bool(source.is_remote), example_bytes=size)


def declared_identity(source: Any) -> Any:
    """Returns a source's `identity` as plain JSON values. By default, it is the class's name."""
    name = type(source).__name__
    if source.identity is None:
        return name
    try:
        return json.loads(json.dumps(source.identity, allow_nan=False, default=_as_json))
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{name}.identity is {source.identity!r:.80}, which a state cannot hold ({error}). "
            "Make it an attribute or property of strings, numbers, lists and dicts."
        ) from None


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()


def sampled_indices(size: int) -> list[int]:
    """Returns the few indices, evenly spread, whose examples go into a fingerprint."""
    if not size:
        return []
    return sorted({n * (size - 1) // (_SAMPLED_ROWS - 1) for n in range(_SAMPLED_ROWS)})


def sample_digest(sample: Any) -> str:
    """Returns a digest of some values of examples. States hold it, so it must not change."""
    return digest(b" ".join(_sampled_values(sample, int | float | str | bytes)))


def integer_digest(examples: Iterable[Tree]) -> str | None:
    """Returns a digest of some integers of each example, if there are any. Locks hold it.

    Equal data may have other paths in its text, other rounding in its floats, and lists that are
    in the order of a set.
    """
    rows = [b" ".join(sorted(_sampled_values(example, int))) for example in examples]
    return digest(b"\n".join(rows)) if any(rows) else None


def _sampled_values(value: Any, kinds: Any, depth: int = 0) -> Iterator[bytes]:
    """Describes the values of these kinds alike in every process, and whichever type holds them."""
    if depth > _SAMPLED_DEPTH:
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    elif isinstance(value, np.ndarray):
        value = value.flat[:: max(1, value.size // _SAMPLED_ELEMENTS)].tolist()
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list):
        for item in value[:: max(1, len(value) // _SAMPLED_ELEMENTS)]:
            yield from _sampled_values(item, kinds, depth + 1)
    elif isinstance(value, kinds):
        yield value if isinstance(value, bytes) else str(value).encode(errors="replace")
    else:
        for _, child in sorted(trees.children(value) or [], key=lambda pair: str(pair[0])):
            yield from _sampled_values(child, kinds, depth + 1)
