"""From draws to padded rows: reading, preprocessing and filler."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.layout import Layout
from dethost.batching.padding import add_mask, with_feature
from dethost.batching.processors import PythonProcessor
from dethost.batching.raw import Stored, size_of
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import BatchFunction
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.graphs.tracing import ProcessOptions
from dethost.loader.example_spec import Specimens
from dethost.loader.views import View, shaped
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import FILLER, Draws, Order
from dethost.sources.reader import Reader
from dethost.util import trees
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, grouped

# How many rows are handled at a time where their size is known only afterwards.
ROWS_UNSEEN = 64


class Reading(NamedTuple):
    """The rows that one source fills, and their data if it was read all at once.

    With data, it may also have the rows of other sources that are processed alike.
    """

    source: int
    rows: Ints
    stored: Stored | None = None


class Damage(NamedTuple):
    """A damaged record. It has the same `name` each time, though it may fail in other ways."""

    name: str
    message: str


class Rows:
    """A run of padded rows, from `start` on.

    Attributes:
        leaves: An array for each leaf.
        mask: Which rows hold an example.
        damage: By row, the damaged records in whose place filler stands.
        read_bytes: The most that was held at once of rows that were read bit by bit.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._start = start
        self.leaves: list[np.ndarray] = []
        self.mask = np.zeros(stop - start, bool)
        self.damage: dict[int, Damage] = {}
        self.read_bytes = 0

    def put(self, rows: Ints, leaves: list[np.ndarray]) -> None:
        if len(rows) == len(self.mask):
            self.leaves, self.mask[:] = leaves, True
        else:
            self._write(rows - self._start, leaves)
            self.mask[rows - self._start] = True

    def fill(self, filler: list[np.ndarray]) -> None:
        self._write(np.flatnonzero(~self.mask), filler)

    def _write(self, places: Ints, leaves: list[np.ndarray]) -> None:
        if not self.leaves:
            self.leaves = [np.empty((len(self.mask), *x.shape[1:]), x.dtype) for x in leaves]
        for target, leaf in zip(self.leaves, leaves, strict=True):
            target[places] = leaf


def readings_of(draws: Draws, source_count: int) -> list[Reading]:
    real = draws.indices != FILLER
    if source_count == 1:
        return [Reading(0, np.flatnonzero(real))]
    rows = np.flatnonzero(real)
    return [Reading(source, rows[places]) for source, places in grouped(draws.sources[rows])]


class RowMaker:
    """Gives each row a value that depends on its draw alone.

    Attributes:
        calls_python: Whether `preprocess_fn` is a `numpy_fn`.
    """

    def __init__(
        self,
        readers: Sequence[Reader],
        order: Order,
        settings: ProcessOptions,
        exclusion: Exclusion | None,
        *,
        tolerant: bool,
    ) -> None:
        """`tolerant` makes filler of a record that cannot be decoded."""
        self._readers, self._tolerant = readers, tolerant
        # Without a function, the rows take as much memory as what is read for them.
        self._keeps_all = settings.preprocess is None
        excluded = [exclusion.indices(n) if exclusion else None for n in range(len(readers))]
        self._processors = [
            reader.processor(dataclasses.replace(settings, excluded=own))
            for reader, own in zip(readers, excluded, strict=True)
        ]
        self.specimens = Specimens(
            readers, self._processors, order, settings.padding, excluded, tolerant
        )
        self.calls_python = isinstance(self._processors[0], PythonProcessor)

    def is_sized(self, readings: Sequence[Reading]) -> bool:
        """Whether it is known how much memory these rows take, before they are made."""
        if any(reading.stored is None for reading in readings):
            return False
        with contextlib.suppress(Exception):  # It is raised again, once the rows have had a turn.
            leaves = self.specimens.layout.leaves if self.calls_python else []
            return all(leaf.dtype != object for leaf in leaves)
        return False

    def make(self, draws: Draws, readings: Sequence[Reading], start: int, stop: int) -> Rows:
        """Makes the rows from `start` to `stop`. A `RowError` has the row's place in `draws`."""
        made = Rows(start, stop)
        for reading in readings:
            low, high = np.searchsorted(reading.rows, (start, stop)).tolist()
            at_once = (
                max(high - low, 1) if self._keeps_all or self.is_sized([reading]) else ROWS_UNSEEN
            )
            for first in range(low, high, at_once):
                stop_if_cancelled()
                own = slice(first, min(first + at_once, high))
                rows = reading.rows[own]
                if reading.stored is None:
                    stored = self._readers[reading.source].read(draws.indices[rows])
                    made.read_bytes = max(made.read_bytes, size_of(stored.arrays))
                else:
                    stored = reading.stored.take(own)
                self._add(made, draws, Reading(reading.source, rows, stored))
        if not made.mask.all():
            made.fill(self.specimens.filler)
        return made

    def _add(self, made: Rows, draws: Draws, reading: Reading) -> None:
        source, rows, stored = reading
        assert stored is not None
        for place, failure in sorted(stored.failures.items()):
            if not failure.is_damage:
                raise RowError(int(rows[place]), failure.problem) from failure.cause
            made.damage[int(rows[place])] = Damage(failure.problem, failure.problem)
        if stored.failures:
            sound = np.delete(np.arange(len(rows)), list(stored.failures))
            rows, stored = rows[sound], stored.take(sound)
        if not len(rows):
            return
        try:
            examples = self._processors[source].run(stored.arrays, draws.keys[rows])
        except RowError as error:
            is_damaged = self._readers[source].is_damaged
            if not (self._tolerant and error.row >= 0 and is_damaged(stored, error.row)):
                raise error.among(rows) from error.__cause__
            self._add_around(made, draws, Reading(source, rows, stored), error)
            return
        try:
            made.put(rows, self.specimens.layout.fit(examples))
        except RowError as error:
            raise error.among(rows) from error.__cause__

    def _add_around(self, made: Rows, draws: Draws, reading: Reading, error: RowError) -> None:
        """Adds the rows on either side of one that cannot be decoded."""
        source, rows, stored = reading
        assert stored is not None
        row = rows[error.row]
        name = self._readers[draws.sources[row]].describe(draws.indices[row])
        message = f"The example at {name} is damaged: {str(error).rstrip('.')}."
        made.damage[int(row)] = Damage(name, message)
        # In halves, so that many damaged records cost no pass over all rows each.
        middle = (error.row + 1 + len(rows)) // 2
        for part in (slice(error.row), slice(error.row + 1, middle), slice(middle, None)):
            self._add(made, draws, Reading(source, rows[part], stored.take(part)))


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
