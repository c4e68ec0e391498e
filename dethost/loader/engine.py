"""A batch as a pure function of step and rows."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from dethost import heap
from dethost.arrays import Ints, Words
from dethost.errors import ArgumentError, DataError, Error, ExampleError
from dethost.loader.finishing import Finisher
from dethost.loader.options import LoaderOptions
from dethost.loader.shapes import ShapeGuard, row_shapes
from dethost.loader.undecodable import Undecodable
from dethost.loader.views import HostView, View
from dethost.planning.plan import FILLER, Cells, Plan
from dethost.planning.seeds import example_keys
from dethost.sources.base import Source
from dethost.transform.batch_functions import batch_function
from dethost.transform.calling import Function
from dethost.transform.columns import RowError
from dethost.transform.forms import ObjectForm, Raw
from dethost.transform.layout import Layout, layout_like, layout_of, refuse_too_long
from dethost.transform.padding import Padding
from dethost.transform.processors import examples_of, processor_for
from dethost.trees import Tree
from dethost.workers import stop_if_cancelled

# The padded leaves, the mask, and the messages about each step's damaged records.
_Rows = tuple[list[np.ndarray], np.ndarray, dict[int, list[str]]]


@dataclasses.dataclass(frozen=True)
class Reading:
    """Consecutive steps of one batch size, with what was read for their real rows."""

    step: int
    width: int
    cells: Cells
    raw: Raw

    @property
    def count(self) -> int:
        return len(self.cells.indices) // self.width

    def head(self, count: int) -> "Reading":
        cells = Cells(*(array[: count * self.width] for array in self.cells))
        real = np.count_nonzero(cells.indices != FILLER)
        return Reading(self.step, self.width, cells, [array[:real] for array in self.raw])


class Made(NamedTuple):
    """Finished batches, and the error that stopped the step after them.

    Attributes:
        damage: For a step that has them, the messages about its damaged records.
        nbytes: About how much was read and made for them.
    """

    batches: list[Any]
    error: Exception | None = None
    damage: dict[int, list[str]] = {}  # noqa: RUF012
    nbytes: int = 0


class Engine:
    def __init__(
        self,
        source: Source,
        plan: Plan,
        preprocess_fn: Function | None,
        batch_fn: Function | None,
        padding: Padding,
        options: LoaderOptions,
    ) -> None:
        self.source, self.plan, self.padding, self.options = source, plan, padding, options
        has_mask = plan.allows_filler or options.max_bad_records > 0
        self.mask_key = padding.mask_key if has_mask else None
        self._needs_keys = plan.seed is not None and preprocess_fn is not None
        self._processor = processor_for(
            source.form,
            preprocess_fn,
            source.firsts,
            seeded=plan.seed is not None,
            padding=padding,
            allow_stateful=options.allow_stateful,
        )
        self._batch_fn = None
        if batch_fn is not None:
            self._batch_fn = batch_function(batch_fn, allow_stateful=options.allow_stateful)
        self._shapes = ShapeGuard(lambda rows: self._finisher.outlines(rows), self._played)
        self._undecodable = Undecodable(source, self._processor, options.max_bad_records)
        self._tolerated: dict[Hashable, set[str]] = {}
        self._lock = threading.Lock()

    def check_settings(self) -> None:
        """Raises now whatever would fail every batch. An example's own failure waits its step."""
        if not len(self.source):
            return
        with contextlib.suppress(ExampleError, DataError):
            blank = self._finisher.blank_batch(1)
            if self._batch_fn is not None:
                self._batch_fn.check(blank, self.plan.schedule.sizes[0])

    def check_view(self, view: View, batch_size: int) -> None:
        """Raises now whatever would fail every batch of this size and view."""
        rows = view.rows(batch_size)
        if self._batch_fn is not None and len(self.source):
            with contextlib.suppress(ExampleError, DataError):
                self._batch_fn.outline(self._finisher.blank_batch(len(rows), view))

    @functools.cached_property
    def layout(self) -> Layout:
        known = self._processor.known
        if known is not None:
            refuse_too_long(*known, self.padding)
            if layout := layout_of(*known, self.padding):
                return layout
        if not len(self.source):
            raise ArgumentError("The source is empty, so the shapes of its examples are unknown.")
        with self._about_index_zero():
            return layout_like(self._firsts(), self.padding)

    @functools.cached_property
    def _finisher(self) -> Finisher:
        first_row = self._first_row if len(self.source) else None
        return Finisher(self.layout, self.mask_key, self._batch_fn, first_row)

    @contextlib.contextmanager
    def _about_index_zero(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            where = f"At {self.source.describe(0)}, which gives batches their shapes and filler"
            raise error.named(where) from error.__cause__

    def _firsts(self) -> Iterator[Tree]:
        found = False
        for index, raw in enumerate(self.source.firsts()):
            # Shapes can be learnt from the next example, if the first one is damaged.
            if self.options.max_bad_records and self.source.damaged(raw):
                continue
            self.source.refuse_damaged(raw)
            keys = self._keys(np.zeros(1, np.int64), np.array([index]))
            try:
                processed = self._processor.run(raw, keys)
            except RowError:
                if self._undecodable.marked(raw, np.array([index]), keys):
                    continue
                raise
            yield examples_of(processed)[0]
            found = True
        if not found:
            raise DataError("The first records are all damaged. Restore their files.")

    @functools.cached_property
    def _filler(self) -> list[np.ndarray]:
        """One filler row, for each leaf."""
        if self.padding.filler == "zeros":
            return [leaf.filled(1) for leaf in self.layout.leaves]
        return self._first_row()

    def _first_row(self) -> list[np.ndarray]:
        with self._about_index_zero():
            return self.layout.fit([next(self._firsts())])

    def _keys(self, epochs: Ints, indices: Ints) -> Words:
        if not self._needs_keys:
            return np.zeros(len(indices), np.uint64)
        return example_keys(self.plan.seed or 0, epochs, indices)

    def read(
        self, step: int, count: int, view: View, through: Callable[[Cells], Raw] | None = None
    ) -> Reading:
        rows = view.rows(self.plan.schedule.size(step))
        cells = self.plan.cells(step, count, rows)
        raw = (
            through(cells) if through else self.source.read(cells.indices[cells.indices != FILLER])
        )
        return Reading(step, len(rows), cells, raw)

    def make(self, reading: Reading, view: View) -> Made:
        """Finishes as many of the steps as can be, so that an error comes at its own step."""
        try:
            leaves, mask, damage = self._rows(reading)
        except RowError as failure:
            steps, error = self._placed(failure, reading)
            before = self.make(self._head(reading, steps, view), view) if steps else Made([])
            return before._replace(error=before.error or error)
        stored = len(reading.cells.indices) * (self.source.example_bytes or 0)
        made = Made([], None, damage, int(stored) + sum(leaf.nbytes for leaf in leaves))
        heap.trimmer.count(made.nbytes)
        batch_size = self.plan.schedule.size(reading.step)
        for number, step in enumerate(range(reading.step, reading.step + reading.count)):
            stop_if_cancelled()
            own = slice(number * reading.width, (number + 1) * reading.width)
            try:
                batch = self._finisher.finished([x[own] for x in leaves], mask[own], view, step)
                self._check_shapes(batch, step, view)
                made.batches.append(view.delivered(batch, batch_size))
            except Exception as error:
                return made._replace(error=error)
        return made

    def _head(self, reading: Reading, steps: int, view: View) -> Reading:
        if isinstance(self.source.form, ObjectForm):  # A numpy_fn may have changed its examples.
            return self.read(reading.step, steps, view)
        return reading.head(steps)

    def _check_shapes(self, batch: Tree, step: int, view: View) -> None:
        if self._batch_fn is None:
            return
        size = self.plan.schedule.size(step)
        self._shapes.check(batch, step, view.joined_rows(size))
        if isinstance(view, HostView) and view.host[1] > 1:
            self._shapes.watch(batch, (size, view.host[1], view.batch_dims))

    def _played(self, step: int, rows: Ints) -> Tree:
        """Returns the batch of another host."""
        cells = self.plan.cells(step, 1, rows)
        raw = self.source.read(cells.indices[cells.indices != FILLER])
        reading = Reading(step, len(rows), cells, raw)
        try:
            leaves, mask, _ = self._rows(reading)
        except RowError as failure:
            raise self._placed(failure, reading)[1] from failure.__cause__
        return self._finisher.finished(leaves, mask, None, step)

    def _placed(self, failure: RowError, reading: Reading) -> tuple[int, Error]:
        """Returns how many steps precede a failure, and the error that names it."""
        if failure.row < 0:
            return 0, failure.named(f"At or soon after step {reading.step}")
        steps = failure.row // reading.width
        example = self.source.describe(reading.cells.indices[failure.row])
        return steps, failure.named(f"At step {reading.step + steps}, {example}")

    def _rows(self, reading: Reading) -> _Rows:
        try:
            return self._attempt(reading)
        except RowError:
            indices, epochs, _ = (array[reading.cells.indices != FILLER] for array in reading.cells)
            raw = self._undecodable.marked(reading.raw, indices, self._keys(epochs, indices))
            if raw is None:
                raise
        return self._rows(dataclasses.replace(reading, raw=raw))

    def _attempt(self, reading: Reading) -> _Rows:
        indices, epochs, _ = reading.cells
        mask, raw = indices != FILLER, reading.raw
        damage: dict[int, list[str]] = {}
        if damaged := self.source.damaged(raw):
            places = np.flatnonzero(mask)[list(damaged)]
            mask[places] = False
            raw = [np.delete(array, list(damaged)) for array in raw]
            for place, record in zip(places.tolist(), damaged.values(), strict=True):
                damage.setdefault(reading.step + place // reading.width, []).append(record.message)
        real = np.flatnonzero(mask)
        leaves = None
        if len(real):
            try:
                processed = self._processor.run(raw, self._keys(epochs[real], indices[real]))
                leaves = self.layout.fit(processed)
            except RowError as error:
                error.row = int(real[error.row]) if error.row >= 0 else error.row
                raise
        if leaves is not None and len(real) == len(mask):
            return leaves, mask, damage
        full = [row.repeat(len(mask), axis=0) for row in self._filler]
        for target, rows in zip(full, leaves or (), strict=False):
            target[real] = rows
        return full, mask, damage

    def shapes_to_agree_on(self, view: View, step: int) -> list[str] | None:
        """Returns the shapes of a row, if the hosts' batches are joined."""
        hosts = view.joined_rows(self.plan.schedule.size(step))
        if not hosts or not len(self.source):
            return None
        return sorted(self._shapes.expected(hosts) or row_shapes(self._finisher.blank_batch(1)))

    def spec(self, view: View) -> Tree:
        return self._finisher.spec(view, self.plan.schedule.sizes)

    def tolerate(self, messages: list[str], step: int, view: View) -> None:
        """Counts a step's damaged records against the host's allowance, each record once."""
        allowed = self.options.max_bad_records
        with self._lock:
            seen = self._tolerated.setdefault(view.host, set())
            for message in messages:
                if message not in seen and len(seen) >= allowed:
                    raise DataError(
                        f"At step {step}: {message} That is more than max_bad_records={allowed}. "
                        "Restore the file, or raise LoaderOptions.max_bad_records to mask it."
                    )
                seen.add(message)
                logging.warning("At step %d: %s Its row is filler.", step, message)
