"""Checks of finished batches that remember earlier ones, and so are no part of the engine."""

import threading
from collections.abc import Hashable
from typing import Any

from absl import logging

from dethost.errors import DataError
from dethost.loader.engine import Batch, Engine
from dethost.loader.shapes import ShapeGuard, row_shapes
from dethost.loader.views import HostView, View


class Checks:
    """What the iterators of one Loader share. A copy in another process starts afresh."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shapes = ShapeGuard(
            lambda rows: engine.finisher.outlines(rows),
            lambda step, rows: engine.batch(step, rows).tree,
        )
        self._tolerated: dict[Hashable, set[str]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checks, (self._engine,)

    def shapes_to_agree_on(self, view: View, step: int) -> list[str] | None:
        """Returns the shapes of a row, if the hosts' batches are joined."""
        engine = self._engine
        hosts = view.joined_rows(engine.order.schedule.size(step))
        if not hosts or not engine.has_examples:
            return None
        return sorted(self._shapes.expected(hosts) or row_shapes(engine.finisher.blank_batch(1)))

    def check_shapes(self, batch: Batch, view: View) -> None:
        if self._engine.batch_fn is None:
            return
        size = self._engine.order.schedule.size(batch.step)
        if len(hosts := view.joined_rows(size)) > 1:
            self._shapes.check(batch.tree, batch.step, hosts)
        if isinstance(view, HostView) and view.host[1] > 1:
            self._shapes.watch(batch.tree, (size, view.host[1], view.batch_dims, view.microbatches))

    def count_damage(self, batch: Batch, view: View) -> None:
        """Counts a step's damaged records against the host's allowance, each record once."""
        allowed = self._engine.options.max_bad_records
        for name, message in batch.damage:
            with self._lock:
                seen = self._tolerated.setdefault(view.host, set())
                if name not in seen and len(seen) >= allowed:
                    raise DataError(
                        f"At step {batch.step}: {message} That is more than max_bad_records="
                        f"{allowed}. Restore the file, or raise LoaderOptions.max_bad_records to "
                        "mask it."
                    )
                seen.add(name)
            logging.warning("At step %d: %s Its row is filler.", batch.step, message)
