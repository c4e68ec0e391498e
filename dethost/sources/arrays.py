"""Arrays in memory, memory maps and HDF5 datasets."""

import dataclasses
import math
import mmap
from typing import Any

import numpy as np

from dethost import trees
from dethost.arrays import Ints, runs
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.sources.base import Source, as_name
from dethost.transform.columns import as_array
from dethost.transform.forms import ArrayForm, ArraySpec, Raw
from dethost.trees import Tree

# h5py selects scattered rows in time that grows with the square of their number.
_SCATTERED_ROWS = 256
_SHORTEST_SLICE = 8


class ArraySource(Source):
    """Examples that are the rows of arrays. Only the rows of a batch are ever loaded.

    >>> len(ArraySource({"image": np.zeros((60, 28, 28)), "label": np.zeros(60)}))
    60

    Args:
        tree: An array, or dicts and tuples of them, all of one length. Each is a NumPy array, a
            memory map, an h5py dataset, or anything else with `shape`, `dtype` and indexing.
        name: What a state calls this dataset, so that it is not restored onto another.
    """

    def __init__(self, tree: Tree, *, name: str | None = None) -> None:
        self._name = as_name(name, "arrays")
        named = {trees.name_of(path): leaf for path, leaf in trees.flatten(tree)}
        self._arrays = [_as_rows(*pair) for pair in named.items()]
        lengths = {key: len(array) for key, array in zip(named, self._arrays, strict=True)}
        if len(set(lengths.values())) != 1:
            raise ArgumentError(
                "ArraySource needs arrays of one length, a row for each example, but got "
                f"{lengths}."
            )
        self._specs = list(map(_spec_of, self._arrays))
        self.form = ArrayForm(trees.structure_of(tree), self._specs)
        self.example_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self._arrays)

    def __len__(self) -> int:
        return len(self._arrays[0])

    def read(self, indices: Ints) -> Raw:
        try:
            raw = [_take(array, indices) for array in self._arrays]
        except (OSError, RuntimeError) as error:
            raise DataError(f"The arrays of {self._name!r} cannot be read: {error}") from error
        return [
            rows if rows.dtype == object else rows.astype(spec.dtype, copy=False)
            for rows, spec in zip(raw, self._specs, strict=True)
        ]

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name, "split": None, "selection": None}


def _as_rows(name: str, leaf: Any) -> Any:
    has_rows = isinstance(getattr(leaf, "dtype", None), np.dtype) and getattr(leaf, "shape", None)
    if has_rows and not hasattr(leaf, "addressable_shards"):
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
    return array


def _spec_of(array: Any) -> ArraySpec:
    if array.dtype == object and array.ndim == 1:
        rows = (as_array(array[index]) for index in range(len(array)))
        first = next((row for row in rows if row.size), np.array(None))
        return dataclasses.replace(ArraySpec.of(first), shape=(None,) * first.ndim)
    if array.dtype.kind in "OSUT":
        return dataclasses.replace(ArraySpec.of(as_array(array[:1])), shape=array.shape[1:])
    return ArraySpec(array.shape[1:], array.dtype.newbyteorder("="))


def _take(array: Any, indices: Ints) -> np.ndarray:
    if isinstance(array, np.ndarray):
        if isinstance(array, np.memmap):
            _check_whole(array)
        # `take` is faster, but first copies an array that is not contiguous.
        plain = np.asarray(array)
        rows: np.ndarray = (
            plain.take(indices, 0)
            if plain.flags.c_contiguous and plain.flags.aligned
            else plain[indices]
        )
        return rows
    # HDF5 wants indices that rise, and reads a slice in one go.
    distinct, order = np.unique(indices, return_inverse=True)
    stretches = [run for _, run in runs(distinct - np.arange(len(distinct)))]
    if len(stretches) * _SHORTEST_SLICE <= len(distinct):
        pieces = [array[distinct[run.start] : distinct[run.stop - 1] + 1] for run in stretches]
    else:
        starts = range(0, len(distinct), _SCATTERED_ROWS)
        pieces = [array[distinct[start : start + _SCATTERED_ROWS]] for start in starts]
    return np.concatenate(pieces or [array[0:0]])[order]


def _check_whole(array: "np.memmap[Any, Any]") -> None:
    """Reading a map whose file has shrunk would kill the process with SIGBUS."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole.base, mmap.mmap) and whole.base.size() < whole.offset + whole.nbytes:
        raise OSError(f"{array.filename} has shrunk since it was mapped")
