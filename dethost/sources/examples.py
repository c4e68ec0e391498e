"""Reading from anything that gives Python examples by index."""

import operator
from typing import Any

import numpy as np

from dethost.batching.copying import copy_example, copying_caller
from dethost.batching.raw import Arrays, Failure, Stored
from dethost.errors import DataError
from dethost.sources.reader import Reader
from dethost.util import arguments
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s, objects


class _AsTheyAre:
    known = None

    def run(self, arrays: Arrays, keys: UInt64s) -> list[Tree]:
        return list(arrays[0])


class ExampleReader(Reader):
    """Asks for examples one by one, unless a subclass knows how to ask for many."""

    decoder = _AsTheyAre()
    runs_python = True

    def __init__(self, sequence: Any, kind: str, name: str) -> None:
        self._sequence, self._kind, self._name = sequence, kind, name
        self._size = arguments.integer(f"len({kind})", len(sequence), most=arguments.MAX_SIZE)
        self._owner = copying_caller(sequence)

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Ints) -> Stored:
        if len(self._sequence) != self._size:
            raise DataError(
                f"The {self._kind} {self._name!r} had {self._size} examples, and now has "
                f"{len(self._sequence)}. Leave it unchanged while it is being read."
            )
        if len(indices) < 2 or not self._reads_many():
            return self._singly(indices)
        try:
            return Stored([self._together(indices)], {})
        except Exception as error:
            if (stored := self._singly(indices)).failures:
                return stored
            raise DataError(
                f"__getitems__ of the {self._kind} {self._name!r} failed with {error!r}, where "
                "__getitem__ gives each of the examples. It must return a list of just those."
            ) from error

    def _singly(self, indices: Ints) -> Stored:
        examples: list[Tree] = []
        failures = {}
        for index in indices.tolist():
            stop_if_cancelled()
            try:
                examples.append(self._owner.call(operator.getitem, self._sequence, index))
            except Exception as error:
                failures[len(examples)] = self._failure(index, error)
                examples.append(None)
        return Stored([objects(examples)], failures)

    def _failure(self, index: int, error: Exception) -> Failure:
        return Failure(f"the {self._kind} raised {error!r}", error)

    def _together(self, indices: Ints) -> np.ndarray:
        # Ascending and distinct, so that a store which sorts or merges them changes nothing.
        distinct, first_rows, places = np.unique(indices, return_index=True, return_inverse=True)
        found = self._many(distinct.tolist())
        if len(found) != len(distinct):
            raise ValueError(f"{len(distinct)} examples were asked for, and {len(found)} came")
        examples = objects(found)[places]
        for row in np.flatnonzero(first_rows[places] != np.arange(len(indices))):
            examples[row] = copy_example(examples[row])
        return examples

    def _reads_many(self) -> bool:
        return False

    def _many(self, indices: list[int]) -> list[Tree]:
        """Returns examples that nobody else holds."""
        return list(self._sequence.__getitems__(indices))
