"""From draws to batches: processing and padding the rows, and then the mask and `batch_fn`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from dethost.batching.failures import RowError
from dethost.batching.host_features import HostFeatureProcessor
from dethost.batching.layout import Layout
from dethost.batching.padding import add_mask, with_feature, with_shapes
from dethost.batching.processors import PythonProcessor
from dethost.batching.raw import RawBatch
from dethost.batching.spec import ArraySpec
from dethost.batching.user_functions import BatchFunction
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.graphs.tracing import ProcessOptions
from dethost.loader.reading import Reading, read_rows
from dethost.loader.template import RowTemplate
from dethost.loader.views import with_batch_dims
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import FILLER, Draws, Order
from dethost.sources.mixture import Member
from dethost.sources.reader import is_damage, process_rows
from dethost.util import trees
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, grouped

# An array for each leaf of the layout, with the rows on axis 0.
Leaves: TypeAlias = list[np.ndarray]
Dims: TypeAlias = tuple[int, ...]

# How many rows are handled at a time where their size is known only afterwards.
UNSIZED_ROWS = 64


class Rows:
    """The padded rows of a task from `start` to `stop`. A row's number is its place in the task.

    Attributes:
        stop: It comes down to the first row that fails.
        failure: That row's failure, if there is one.
        is_real: Which rows from `start` on hold an example, and no filler.
        damage: The damaged records in whose place filler stands.
        bytes_read: The most that was held at once of rows that were read a few at a time.
    """

    def __init__(self, start: int, stop: int, buckets: Ints | None) -> None:
        """`buckets` has the bucket of each row from `start` on, unless all have the bucket 0."""
        self.start = start
        self.stop = stop
        self.failure: RowError | None = None
        self.is_real = np.zeros(stop - start, bool)
        self.damage: list[RowError] = []
        self.bytes_read = 0
        # Each bucket's rows stand together in its leaves, and `_places` says where.
        self._leaves: dict[int, Leaves] = {}
        self._places = np.arange(stop - start)
        self._rows = {0: self._places} if buckets is None else dict(grouped(buckets))
        for rows in () if buckets is None else self._rows.values():
            self._places[rows] = np.arange(len(rows))

    @property
    def leaves(self) -> Leaves:
        """The arrays of all buckets."""
        return [leaf for leaves in self._leaves.values() for leaf in leaves]

    def put(self, bucket: int, rows: Ints, leaves: Leaves) -> None:
        self.is_real[rows - self.start] = True
        if len(rows) == len(self._rows[bucket]):
            self._leaves[bucket] = leaves
        else:
            self._write(bucket, self._places[rows - self.start], leaves)

    def take(self, bucket: int, start: int, stop: int) -> Leaves:
        """Returns views of a step's rows."""
        first = self._places[start - self.start]
        return [leaf[first : first + stop - start] for leaf in self._leaves[bucket]]

    def fail(self, failure: RowError) -> None:
        self.failure = failure
        self.stop = self.start if failure.row is None else failure.row

    def fill(self, filler_of: Callable[[int], Leaves]) -> None:
        """Puts its bucket's filler in each row before `stop` that holds no example."""
        for bucket, rows in self._rows.items():
            empty = rows[~self.is_real[rows] & (rows < self.stop - self.start)]
            if len(empty):
                self._write(bucket, self._places[empty], filler_of(bucket))

    def _write(self, bucket: int, places: Ints, leaves: Leaves) -> None:
        if bucket not in self._leaves:
            count = len(self._rows[bucket])
            self._leaves[bucket] = [np.empty((count, *x.shape[1:]), x.dtype) for x in leaves]
        for target, leaf in zip(self._leaves[bucket], leaves, strict=True):
            target[places] = leaf


class Collator:
    """Decodes, preprocesses and pads rows. Each gets a value that depends on its draw alone."""

    def __init__(
        self,
        members: Sequence[Member],
        order: Order,
        options: ProcessOptions,
        exclusion: Exclusion | None,
        *,
        masks_damage: bool,
        host_keys: Sequence[str],
    ) -> None:
        """`masks_damage` makes filler of a record that cannot be decoded."""
        self._members = members
        self._masks_damage = masks_damage
        self._has_function = options.preprocess is not None
        excluded = [exclusion.indices(n) if exclusion else None for n in range(len(members))]
        self._processors = []
        for member, indices in zip(members, excluded, strict=True):
            padding = with_shapes(options.padding, member.shapes)
            of_member = dataclasses.replace(options, padding=padding, excluded=indices)
            self._processors.append(member.processor(of_member))
        self._runs_numpy_fn = isinstance(self._processors[0], PythonProcessor)
        if host_keys:
            self._processors = [HostFeatureProcessor(x, host_keys) for x in self._processors]
        self._has_buckets = order.has_buckets
        self.template = RowTemplate(
            members, self._processors, order, options.padding, excluded, masks_damage, host_keys
        )

    def is_sized(self, readings: Sequence[Reading]) -> bool:
        """Whether it is known how much memory these rows take, before they are made."""
        if any(reading.raw is None for reading in readings):
            return False
        if not self._runs_numpy_fn:
            return True
        with contextlib.suppress(Exception):  # It is raised again, once the rows have had a turn.
            return all(leaf.dtype != object for leaf in self.template.layouts[0].leaves)
        return False

    def collate(self, draws: Draws, readings: Sequence[Reading], start: int, stop: int) -> Rows:
        """Makes the rows from `start` to `stop`, or up to the first that fails."""
        made = Rows(start, stop, draws.sources[start:stop] if self._has_buckets else None)
        for reading in readings:
            self._add_reading(made, draws, reading)
        made.fill(self.template.filler)
        return made

    def _add_reading(self, made: Rows, draws: Draws, reading: Reading) -> None:
        low, high = np.searchsorted(reading.rows, (made.start, made.stop)).tolist()
        # Without a function, the rows take as much memory as what is read for them.
        is_sized = not self._has_function or self.is_sized([reading])
        at_once = max(high - low, 1) if is_sized else UNSIZED_ROWS
        for part in _parts(draws, reading.rows, low, high, at_once):
            stop_if_cancelled()
            rows = reading.rows[part]
            if reading.raw is None:
                raw = read_rows(self._members[reading.source].reader, draws.indices[rows], draws)
                made.bytes_read = max(made.bytes_read, raw.nbytes)
            else:
                raw = reading.raw.take(part)
            failure = self._add_rows(made, draws, reading.source, rows, raw)
            if failure is not None:
                made.fail(failure)
                return

    def _add_rows(
        self, made: Rows, draws: Draws, source: int, rows: Ints, raw: RawBatch
    ) -> RowError | None:
        """Adds rows of one source. It stops at, and returns, a failure that cannot be masked."""
        reader = self._members[source].reader
        keys = draws.keys_of(rows)
        bucket = self.template.bucket_of(source)

        def process(part: RawBatch, places: Ints) -> Leaves:
            examples = self._processors[source].run(part, keys[places])
            leaves = self.template.layouts[bucket].fit(examples)
            count = len(leaves[0])
            assert count == len(places), (
                f"A processor gave {count} examples for {len(places)} rows."
            )
            return leaves

        for outcome in process_rows(reader, draws.indices[rows], raw, process):
            if not isinstance(outcome, RowError):
                places, leaves = outcome
                made.put(bucket, rows[places], leaves)
            elif outcome.record:
                # Also where no damage is allowed, since the consumer counts it and raises in turn.
                # The cause stays behind: a user's error may not survive the way from a worker.
                made.damage.append(outcome.among(rows).caused_by(None))
            elif self._masks_damage and is_damage(reader, outcome, raw):
                made.damage.append(self._as_damage(outcome.among(rows), draws))
            else:
                return outcome.among(rows)
        return None

    def _as_damage(self, failure: RowError, draws: Draws) -> RowError:
        assert failure.row is not None
        name = self._members[draws.sources[failure.row]].describe(draws.indices[failure.row])
        sentence = f"The example at {name} is damaged: {str(failure).rstrip('.')}."
        return RowError(failure.row, sentence, is_damage=True, record=name)


def _parts(draws: Draws, rows: Ints, start: int, stop: int, size: int) -> Iterator[slice]:
    """Cuts some of a reading's rows into parts of about this size, but never between copies."""
    while start < stop:
        end = min(start + size, stop)
        while draws.copies is not None and end < stop and draws.copies[rows[end]]:
            end += 1
        yield slice(start, end)
        start = end


class Finisher:
    """Turns a bucket's padded rows into a step's batch: the structure, the mask and `batch_fn`.

    It also finishes made-up batches, to learn what real ones will be like.
    """

    def __init__(
        self,
        template: RowTemplate,
        bucket: int,
        mask_key: str | None,
        index_key: str | None,
        batch_fn: BatchFunction | None,
    ) -> None:
        self._template = template
        self._layout: Layout = template.layouts[bucket]
        self._first_row = functools.partial(template.first_row, bucket)
        self._structure = trees.tupled(self._layout.structure)
        self._mask_key = mask_key
        self._index_key = index_key
        self._batch_fn = batch_fn

    def finish(self, leaves: Leaves, indices: Ints, batch_dims: Dims, step: int | None) -> Tree:
        """Returns a step's batch. `indices` has `FILLER` in the rows that hold no example."""
        batch = self._assemble(leaves, indices, batch_dims)
        if self._batch_fn is None:
            return batch
        try:
            return self._batch_fn(batch)
        except ArgumentError:
            raise
        except Exception as error:
            where = "On a blank batch" if step is None else f"At step {step}"
            raise ExampleError(f"{where}: batch_fn raised {error!r}") from error

    def _assemble(self, leaves: Leaves, indices: Ints, batch_dims: Dims) -> Tree:
        if batch_dims:
            leaves = [with_batch_dims(leaf, batch_dims) for leaf in leaves]
            indices = with_batch_dims(indices, batch_dims)
        batch = trees.unflatten(self._structure, leaves)
        if self._mask_key is not None:
            batch = add_mask(batch, indices != FILLER, self._mask_key)
        if self._index_key is not None:
            batch = with_feature(batch, "index_key", self._index_key, indices)
        return batch

    def blank_batch(self, rows: int, batch_dims: Dims = ()) -> Tree:
        """Returns a batch as `batch_fn` gets it, without reading one."""
        leaves = [leaf.filled(rows) for leaf in self._layout.leaves]
        return self._assemble(leaves, np.zeros(rows, np.int64), batch_dims)

    def outlines(self, rows: int, batch_dims: Dims = ()) -> list[Tree]:
        """Returns what `batch_fn` makes of made-up batches, which are the same on every host."""
        blank = self.blank_batch(rows, batch_dims)
        outline = blank if self._batch_fn is None else self._batch_fn.outline(blank)
        if outline is not None:
            return [outline]
        found = []
        errors = []

        def attempt(make_row: Callable[[], Leaves]) -> None:
            try:
                leaves = [leaf.repeat(rows, axis=0) for leaf in make_row()]
                with np.errstate(all="ignore"):
                    found.append(self.finish(leaves, np.zeros(rows, np.int64), batch_dims, None))
            except (ExampleError, DataError) as error:
                errors.append(error)

        # No string can be made up that is like the real ones.
        has_objects = any(leaf.dtype == object for leaf in self._layout.leaves)
        if has_objects and self._template.has_examples:
            attempt(self._first_row)
        for value in (None, 0, 1):
            attempt(functools.partial(self._layout.made_up_row, value))
        if not found and not has_objects and self._template.has_examples:
            attempt(self._first_row)
        if not found:
            raise ExampleError(
                f"{errors[0]}. It was called only to learn the shapes of its result, on blank "
                "rows and on copies of index 0. Let it take those, or look at loader.batch(0)."
            ) from errors[0].__cause__
        return found


def spec_of(outlines: Sequence[Tree]) -> Tree:
    """Returns the shapes and dtypes of such batches. None marks an axis that changes."""
    batches = [each for each in outlines if _ranks(each) == _ranks(outlines[0])]
    specs = []
    for arrays in zip(*map(trees.leaves, batches), strict=True):
        axes = zip(*(array.shape for array in arrays), strict=True)
        shape = tuple(dims[0] if len(set(dims)) == 1 else None for dims in axes)
        specs.append(ArraySpec(shape, arrays[0].dtype))
    return trees.unflatten(batches[0], specs)


def _ranks(batch: Tree) -> list[tuple[trees.Path, int]]:
    return [(path, leaf.ndim) for path, leaf in trees.flatten(batch)]
