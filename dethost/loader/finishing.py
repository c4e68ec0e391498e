"""From a step's padded rows to its batch: the structure, the mask and `batch_fn`."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dethost.batching.batch_functions import BatchFunction
from dethost.batching.forms import ArraySpec
from dethost.batching.layout import Layout
from dethost.batching.padding import add_mask, with_feature
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.loader.views import View, shaped
from dethost.planning.order import FILLER
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

Leaves = list[np.ndarray]
Dims = tuple[int, ...]


class Finisher:
    """Finishes real batches, and made-up ones to learn what real ones will be like."""

    def __init__(
        self,
        layout: Layout,
        mask_key: str | None,
        index_key: str | None,
        batch_fn: BatchFunction | None,
        first_row: Callable[[], Leaves] | None,
    ) -> None:
        self._layout, self._structure = layout, trees.tupled(layout.structure)
        self._mask_key, self._index_key = mask_key, index_key
        self._batch_fn, self._first_row = batch_fn, first_row

    def _assembled(self, leaves: Leaves, indices: Ints, batch_dims: Dims) -> Tree:
        if batch_dims:
            *leaves, indices = (shaped(leaf, batch_dims) for leaf in (*leaves, indices))
        batch = trees.unflatten(self._structure, leaves)
        if self._mask_key is not None:
            batch = add_mask(batch, indices != FILLER, self._mask_key)
        if self._index_key is not None:
            batch = with_feature(batch, "index_key", self._index_key, indices)
        return batch

    def blank_batch(self, rows: int, batch_dims: Dims = ()) -> Tree:
        """Returns a batch as `batch_fn` gets it, without reading one."""
        leaves = [leaf.filled(rows) for leaf in self._layout.leaves]
        return self._assembled(leaves, np.zeros(rows, np.int64), batch_dims)

    def finished(self, leaves: Leaves, indices: Ints, batch_dims: Dims, step: int | None) -> Tree:
        batch = self._assembled(leaves, indices, batch_dims)
        if self._batch_fn is None:
            return batch
        try:
            return self._batch_fn(batch)
        except ArgumentError:
            raise
        except Exception as error:
            where = "On a blank batch" if step is None else f"At step {step}"
            raise ExampleError(f"{where}: batch_fn raised {error!r}") from error

    def outlines(self, rows: int, batch_dims: Dims = ()) -> list[Tree]:
        """Returns what `batch_fn` makes of made-up batches, which are the same on every host."""
        blank = self.blank_batch(rows, batch_dims)
        outline = blank if self._batch_fn is None else self._batch_fn.outline(blank)
        if outline is not None:
            return [outline]
        found, failures = [], []

        def attempt(row: Callable[[], Leaves]) -> None:
            try:
                leaves = [leaf.repeat(rows, axis=0) for leaf in row()]
                with np.errstate(all="ignore"):
                    found.append(self.finished(leaves, np.zeros(rows, np.int64), batch_dims, None))
            except (ExampleError, DataError) as error:
                failures.append(error)

        # No string can be made up that is like the real ones.
        has_objects = any(leaf.dtype == object for leaf in self._layout.leaves)
        if has_objects and self._first_row is not None:
            attempt(self._first_row)
        for value in (None, 0, 1):
            attempt(functools.partial(self._layout.made_up_row, value))
        if not found and not has_objects and self._first_row is not None:
            attempt(self._first_row)
        if not found:
            raise ExampleError(
                f"{failures[0]}. It was called only to learn the shapes of its result, on blank "
                "rows and on copies of index 0. Let it take those, or look at loader.batch(0)."
            ) from failures[0].__cause__
        return found

    def spec(self, view: View, batch_sizes: Sequence[int]) -> Tree:
        """Returns the shapes and dtypes of a view's batches. None marks an axis that changes."""
        counts = [len(view.rows(size)) for size in batch_sizes]
        outlines = [each for count in counts for each in self.outlines(count, view.batch_dims)]
        batches = [each for each in outlines if _ranks(each) == _ranks(outlines[0])]
        specs = []
        for arrays in zip(*map(trees.leaves, batches), strict=True):
            axes = zip(*(array.shape for array in arrays), strict=True)
            shape = tuple(dims[0] if len(set(dims)) == 1 else None for dims in axes)
            specs.append(ArraySpec(shape, arrays[0].dtype))
        return trees.unflatten(batches[0], specs)


def _ranks(batch: Tree) -> list[tuple[trees.Path, int]]:
    return [(path, leaf.ndim) for path, leaf in trees.flatten(batch)]
