"""Arrays in memory, memory maps and HDF5 datasets."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.columns import NUMBERS, as_array, cast_lossless, holds_only
from dethost.batching.copying import CopyingCaller, copy_example, copying_caller
from dethost.batching.processors import ArrayDecoder, Processor
from dethost.batching.raw import RawArrays, check_budget
from dethost.batching.spec import ArraySpec, ExampleSpec, TypeInference, TypePolicy
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats.base import Facts
from dethost.graphs.processors import GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.examples import integer_digest, sample_digest, sampled_indices
from dethost.sources.reader import Reader
from dethost.sources.source import BuiltInSource, as_name
from dethost.util import trees
from dethost.util.pickling import ByPath, refuse_shrunk
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints, objects, runs

# h5py selects scattered rows in time that grows with the square of their number.
_SCATTERED_ROWS = 256
_MIN_SLICE_ROWS = 8


class ArraySource(BuiltInSource):
    """Examples that are the rows of arrays. Only the rows of a batch are ever loaded.

    >>> ArraySource({"x": np.eye(3), "label": np.arange(3)})[1]
    {'x': array([0., 1., 0.]), 'label': np.int64(1)}

    Args:
        tree: An array, or dicts and tuples of them, all of one length. Each is a NumPy array, a
            memory map, an h5py dataset, or anything else with `shape`, `dtype` and indexing.
        name: What a state calls this dataset, so that it is not restored onto another.
    """

    def __init__(self, tree: Tree, *, name: str | None = None) -> None:
        super().__init__(_ArrayReader(tree, as_name(name, "arrays")))


class _ArrayReader(Reader):
    def __init__(self, tree: Tree, name: str) -> None:
        self._name = name
        leaves = {trees.name_of(path): leaf for path, leaf in trees.flatten(tree)}
        self._arrays = [_as_rows(key, leaf) for key, leaf in leaves.items()]
        lengths = {key: len(array) for key, array in zip(leaves, self._arrays, strict=True)}
        if len(set(lengths.values())) != 1:
            raise ArgumentError(
                "ArraySource needs arrays of one length, a row for each example, but got "
                f"{lengths}."
            )
        self._callers = list(map(copying_caller, self._arrays))
        self._spec = ExampleSpec(trees.structure_of(tree), list(map(_spec_of, self._arrays)))
        self.facts = Facts(
            example_bytes=sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self._arrays),
            runs_python=any(array.dtype == object for array in self._arrays),
        )

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getstate__(self) -> dict[str, Any]:
        arrays = list(map(ByPath, self._arrays))
        return {**super().__getstate__(), "_arrays": arrays, "_callers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _arrays=[held.value for held in state["_arrays"]])
        self._callers = list(map(copying_caller, self._arrays))

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawArrays:
        # The size of objects is known only afterwards.
        check_budget(math.inf if self.facts.runs_python else self.stored_bytes(indices), max_bytes)
        pairs = zip(self._arrays, self._callers, strict=True)
        try:
            taken = [_take(array, caller, indices) for array, caller in pairs]
        except Exception as error:  # Also StopIteration, which would pass for the data's end.
            raise DataError(f"The arrays of {self._name!r} cannot be read: {error!r}") from error
        values = [
            rows if rows.dtype == object else rows.astype(spec.dtype, copy=False)
            for rows, spec in zip(taken, self._spec.specs, strict=True)
        ]
        return RawArrays(values)

    def make_decoder(self) -> Processor[RawArrays]:
        return ArrayDecoder(self._spec)

    def fuse(self, options: ProcessOptions) -> Processor[Any] | None:
        return GraphProcessor(self._spec, options) if options.preprocess else None

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name}

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        arrays = zip(self._spec.names, self._arrays, strict=True)
        shapes = [str((name, list(array.shape[1:]))) for name, array in arrays]
        fingerprint = {"features": sample_digest(sorted(shapes))}
        if sample := self._sample():
            fingerprint["sampled rows"] = sample_digest(sample)
        return fingerprint

    @functools.cached_property
    def exact_digest(self) -> str | None:
        return integer_digest(zip(*self._sample().values(), strict=True))

    def _sample(self) -> dict[str, list[Any]]:
        # Any other array may be slow to ask, or count what it is asked for.
        if all(isinstance(array, np.ndarray) for array in self._arrays):
            with contextlib.suppress(OSError):  # A state is still wanted after the data is lost.
                return dict(zip(self._spec.names, map(_sampled_rows, self._arrays), strict=True))
        return {}


def _as_rows(name: str, leaf: Any) -> Any:
    """Returns a leaf itself if its rows can be read by index, and else as a NumPy array."""
    if hasattr(leaf, "filled") and np.ma.is_masked(leaf):
        logging.warning(
            "The array %r has masked values, and batches hold what lies under the mask. Pass "
            "array.filled(value), or np.ma.getmaskarray(array) as a feature beside array.data.",
            name,
        )
    has_rows = isinstance(getattr(leaf, "dtype", None), np.dtype) and getattr(leaf, "shape", None)
    # JAX's arrays lie on devices, and a pandas Series looks up labels rather than places.
    if has_rows and not hasattr(leaf, "addressable_shards") and not hasattr(leaf, "iloc"):
        return leaf
    try:
        array = as_array(leaf)
    except ValueError:
        array = np.array(None)
    if not array.ndim:
        raise ArgumentTypeError(
            f"ArraySource needs an array with a row for each example, but {name!r} is "
            f"{leaf!r:.80}. For a sequence of examples, use SequenceSource."
        )
    if array.dtype == object and isinstance(next(array.flat, None), Mapping):
        logging.warning(
            "The %s given to ArraySource holds examples rather than a feature, so it is loaded "
            "whole and batched as objects. Use SequenceSource for it.",
            type(leaf).__name__,
        )
    return array


class _RowTypes(TypePolicy[ArraySpec]):
    """Each element of a vector of objects is one array, of any shape."""

    def children(self, path: Path, value: Any) -> None:
        return None

    def is_untyped(self, value: Any, *, is_first: bool) -> bool:
        return not as_array(value).size

    def type_of(self, path: Path, value: Any) -> ArraySpec:
        array = as_array(value)
        if not array.size:
            array = np.array(None)
        return dataclasses.replace(ArraySpec.of(array), shape=(None,) * array.ndim)


def _spec_of(array: Any) -> ArraySpec:
    """Describes one row of an array."""
    is_objects = isinstance(array, np.ndarray) and array.dtype == object
    if is_objects and isinstance(next(array.flat, None), NUMBERS):
        return ArraySpec(array.shape[1:], _common_dtype(array))
    if array.dtype == object and len(array.shape) == 1:
        rows = (array[index] for index in range(len(array)))
        inference = TypeInference(_RowTypes(), next(rows, None))
        inference.complete(rows)
        return inference.result()[()]
    if array.dtype.kind in "OSUT":
        return dataclasses.replace(ArraySpec.of(as_array(array[:1])), shape=array.shape[1:])
    return ArraySpec(array.shape[1:], array.dtype.newbyteorder("="))


def _common_dtype(array: np.ndarray) -> np.dtype[Any]:
    """Returns the dtype that holds all of an array's objects exactly, which may be `object`."""
    if holds_only(array, NUMBERS):
        dtype = as_array(array.tolist()).dtype
        if cast_lossless(array, dtype) is not None:
            return dtype
    return np.dtype(object)


def _sampled_rows(array: np.ndarray) -> list[Any]:
    refuse_shrunk(array)
    return [array[index] for index in sampled_indices(len(array))]


def _take(array: Any, caller: CopyingCaller, indices: Ints) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        return _take_ascending(array, caller, indices)
    refuse_shrunk(array)
    plain = np.asarray(array)
    # `take` is faster, but first copies an array that is not contiguous.
    can_take = plain.flags.c_contiguous and plain.flags.aligned
    rows: np.ndarray = plain.take(indices, 0) if can_take else plain[indices]
    if rows.dtype != object:
        return rows
    return objects([copy_example(item) for item in rows.flat]).reshape(rows.shape)


def _take_ascending(array: Any, caller: CopyingCaller, indices: Ints) -> np.ndarray:
    """HDF5 wants indices that rise, and reads a slice in one go."""
    distinct, places = np.unique(indices, return_inverse=True)
    stretches = [run for _, run in runs(distinct - np.arange(len(distinct)))]
    wanted: list[Any]
    if len(stretches) * _MIN_SLICE_ROWS <= len(distinct):
        wanted = [slice(distinct[run.start], distinct[run.stop - 1] + 1) for run in stretches]
    else:
        starts = range(0, len(distinct), _SCATTERED_ROWS)
        wanted = [distinct[start : start + _SCATTERED_ROWS] for start in starts]
    parts = [caller.call(operator.getitem, array, each) for each in wanted or [slice(0, 0)]]
    rows: np.ndarray = np.concatenate(parts)
    if len(rows) != len(distinct):
        raise ValueError(f"{len(distinct)} rows were asked for, and {len(rows)} came")
    return rows[places]
