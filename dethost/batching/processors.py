"""Processors: from raw rows to examples, in NumPy and Python values."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from dethost.batching.columns import Column, Columns, as_array, cast_lossless, column_of
from dethost.batching.copying import copying_caller
from dethost.batching.failures import RowError
from dethost.batching.generators import seeds_of
from dethost.batching.layout import NOTHING_RETURNED
from dethost.batching.raw import RawArrays, RawBatch, size_of
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.batching.user_functions import Preprocess, code_of
from dethost.errors import ArgumentError, DataError
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s

Raw = TypeVar("Raw", bound=RawBatch)
# Examples by feature or one by one. Those in a list belong to whoever gets it.
Processed: TypeAlias = Columns | list[Tree]

_DECODED_BYTES = 2 << 20
_MIN_DECODED_ROWS = 16
# Applies where the next examples may be far larger than the last.
_MAX_DECODED_ROWS = 256


class Processor(abc.ABC, Generic[Raw]):
    """Turns raw rows of one layout into examples. Threads may share it.

    A *decoder* is a processor that applies no user's function. An example's result never depends
    on the rows beside it.
    """

    @property
    def output_spec(self) -> ExampleSpec | None:
        """The structure, shapes and dtypes of a result, if they are known without running."""
        return None

    @abc.abstractmethod
    def run(self, raw: Raw, keys: UInt64s) -> Processed:
        """Returns exactly one example for each row. There is at least one, and none has failed.

        `keys` has each row's random key. For a row that it cannot process, it raises a `RowError`.
        """


def no_keys(count: int) -> UInt64s:
    """Returns keys for a processor that draws no random numbers."""
    return np.zeros(count, np.uint64)


def examples_of(processed: Processed) -> Iterable[Tree]:
    """Returns examples that the caller may change."""
    return processed.examples() if isinstance(processed, Columns) else processed


class ArrayDecoder(Processor[RawArrays]):
    """Gives arrays their structure. Where a spec leaves the shape open, each row is an array."""

    def __init__(self, spec: ExampleSpec) -> None:
        self._spec = spec
        self._names = spec.names

    @property
    def output_spec(self) -> ExampleSpec:
        return self._spec

    def run(self, raw: RawArrays, keys: UInt64s) -> Columns:
        columns = [
            _join_rows(array, spec, name) if None in (spec.shape or ()) else array
            for array, spec, name in zip(raw.values, self._spec.specs, self._names, strict=True)
        ]
        return Columns(self._spec.structure, columns)


def _join_rows(rows: np.ndarray, spec: ArraySpec, name: str) -> Column:
    arrays = []
    for row, value in enumerate(rows):
        try:
            arrays.append(_conform(as_array(value), spec))
        except ValueError as error:
            problem = f"the feature {name!r} does not fit the other rows: {error}"
            raise RowError(row, problem) from error
    return column_of(arrays)


def _conform(array: np.ndarray, spec: ArraySpec) -> np.ndarray:
    rank = len(spec.shape or ())
    if array.shape == (0,):  # An empty list has neither a dtype nor a rank.
        return np.zeros((0,) * rank, spec.dtype)
    is_safe = not array.size or np.can_cast(array.dtype, spec.dtype)
    cast = cast_lossless(array, spec.dtype) if is_safe and array.ndim == rank else None
    if cast is None:
        raise ValueError(
            f"it has the dtype {array.dtype} and {array.ndim} axes, and the first has {spec.dtype} "
            f"and {rank}. Give all rows one dtype and rank."
        )
    return cast


class PythonProcessor(Processor[RawBatch]):
    """Calls a `numpy_fn` on each example that a decoder gives. `role` names it in messages."""

    def __init__(self, decoder: Processor[Any], preprocess: Preprocess, role: str) -> None:
        self._decoder = decoder
        self._preprocess = preprocess
        self._role = role
        self._caller = copying_caller(code_of(preprocess.function))
        self._rows_at_once = _MIN_DECODED_ROWS

    def run(self, raw: RawBatch, keys: UInt64s) -> Processed:
        results: list[Tree] = []
        for example, seed in zip(self._decode(raw, keys), seeds_of(keys), strict=True):
            stop_if_cancelled()
            try:
                result = self._caller.call(self._preprocess, example, seed.generator)
            except ArgumentError:
                raise
            except Exception as error:
                problem = f"{self._role} raised {error!r}"
                raise RowError(len(results), problem, isinstance(error, DataError)) from error
            if result is None and self._role == "preprocess_fn":
                raise RowError(len(results), f"the result is None. {NOTHING_RETURNED}")
            results.append(result)
        return results

    def _decode(self, raw: RawBatch, keys: UInt64s) -> Iterator[Tree]:
        """Decodes a few rows at a time, since the function may keep little of large examples."""
        start = 0
        while start < len(keys):
            stop = min(start + self._rows_at_once, len(keys))
            try:
                decoded = self._decoder.run(raw.take(slice(start, stop)), keys[start:stop])
            except RowError as error:
                raise error.among(range(start, stop)) from error.__cause__
            fitting = _DECODED_BYTES * (stop - start) // max(size_of(decoded), 1)
            if not (isinstance(decoded, Columns) and decoded.has_one_size):
                fitting = min(fitting, _MAX_DECODED_ROWS)
            self._rows_at_once = max(fitting, _MIN_DECODED_ROWS)
            yield from examples_of(decoded)
            start = stop
