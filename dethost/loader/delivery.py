"""The last stage: from NumPy batches to what the consumer gets."""

import collections
import functools
from concurrent.futures import Future
from typing import Any

from dethost.devices import settings
from dethost.loader.checks import Checks
from dethost.loader.engine import Batch, Engine
from dethost.loader.executor import Executor
from dethost.loader.lookahead import Lookahead
from dethost.loader.views import MeshView, View
from dethost.util.threads import Threads, result_of

_PLACED_AHEAD = 2


class Delivery:
    """A view's batches from one step on. It must not be used after an error.

    Only two batches wait on the devices, however many are ready in the host's memory.
    """

    def __init__(self, engine: Engine, view: View, step: int, checks: Checks) -> None:
        self._schedule, self._view, self._checks = engine.order.schedule, view, checks
        self._executor = Executor(engine, view)
        self.jax_settings = self._executor.jax_settings
        self._lookahead = Lookahead(engine, view, step, self._executor)
        prefetch = engine.options.prefetch
        depth = _PLACED_AHEAD if prefetch is None else min(prefetch, _PLACED_AHEAD)
        self._depth = depth if isinstance(view, MeshView) else 0
        self._placer = Threads(min(self._depth, 1))
        self._placed: collections.deque[Future[Batch]] = collections.deque()

    def next(self) -> Any:
        if self._placed:
            batch = result_of(self._placed.popleft())
        else:
            batch = self._delivered(self._lookahead.next())
        if batch.damage:
            self._checks.count_damage(batch, self._view)
        while len(self._placed) < self._depth and self._lookahead.has_next():
            following = self._lookahead.next(held=len(self._placed) + 1)
            self._placed.append(self._placer.submit(functools.partial(self._place, following)))
        return batch.tree

    def _place(self, batch: Batch) -> Batch:
        with settings.applied(self.jax_settings):
            return self._delivered(batch)

    def _delivered(self, batch: Batch) -> Batch:
        self._checks.check_shapes(batch, self._view)
        step, tree, damage = batch
        return Batch(step, self._view.delivered(tree, self._schedule.size(step)), damage)

    def close(self) -> None:
        self._placer.stop()
        self._executor.close()
        self._placer.join()
