"""Processors: from what a source has read to examples, in NumPy and Python values."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

from dethost.batching.columns import Columns, RowError
from dethost.batching.copying import copying_caller
from dethost.batching.generators import seeds_of
from dethost.batching.layout import NOTHING_RETURNED
from dethost.batching.raw import Arrays, size_of
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import Preprocess, code_of
from dethost.errors import ArgumentError
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s

# The examples in a list belong to whoever gets it.
Processed: TypeAlias = Columns | list[Tree]

_DECODED_BYTES = 2 << 20
_FEWEST_DECODED = 16
# Where the next examples may be far larger than the last.
_MOST_DECODED = 256


class Processor(Protocol):
    @property
    def known(self) -> tuple[Tree, list[ArraySpec]] | None:
        """The structure and leaves of a result, if they are known without running."""

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        """Processes at least one example. A failure in one of them is a `RowError`."""


def examples_of(processed: Processed) -> Iterable[Tree]:
    """Returns examples that the caller may change."""
    return processed.examples() if isinstance(processed, Columns) else processed


class PythonProcessor:
    """Calls a `numpy_fn` on each example that another processor decodes."""

    known = None

    def __init__(self, decoder: Processor, preprocess: Preprocess, role: str) -> None:
        self._decoder, self._preprocess, self._role = decoder, preprocess, role
        self._owner = copying_caller(code_of(preprocess.function))
        self._decoded_at_once = _FEWEST_DECODED

    def _decoded(self, arrays: Arrays, keys: UInt64s) -> Iterator[Tree]:
        """Decodes a few at a time, since the function may keep little of large examples."""
        start = 0
        while start < len(keys):
            rows = slice(start, min(start + self._decoded_at_once, len(keys)))
            try:
                decoded = self._decoder.run([array[rows] for array in arrays], keys[rows])
            except RowError as error:
                raise error.among(range(start, rows.stop)) from error.__cause__
            fitting = _DECODED_BYTES * (rows.stop - start) // max(size_of(decoded), 1)
            if not (isinstance(decoded, Columns) and decoded.has_one_size):
                fitting = min(fitting, _MOST_DECODED)
            self._decoded_at_once = max(fitting, _FEWEST_DECODED)
            yield from examples_of(decoded)
            start = rows.stop

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        results: list[Tree] = []
        for example, seed in zip(self._decoded(arrays, keys), seeds_of(keys), strict=True):
            stop_if_cancelled()
            try:
                result = self._owner.call(self._preprocess, example, seed.generator)
            except ArgumentError:
                raise
            except Exception as error:
                raise RowError(len(results), f"{self._role} raised {error!r}") from error
            if result is None and self._role == "preprocess_fn":
                raise RowError(len(results), f"the result is None. {NOTHING_RETURNED}")
            results.append(result)
        return results
