"""The iterator that `Loader.iterate` returns."""

import collections
import time
import weakref
from typing import Any, Self

from dethost import trees
from dethost.devices import agreement
from dethost.errors import ArgumentError, Error
from dethost.loader.engine import Engine, Made
from dethost.loader.lookahead import Lookahead, window_buffer
from dethost.loader.views import View
from dethost.planning.state import State, restored_step, settings_of, state_at


class LoaderIterator:
    """A host's batches from some step on. It is also a context manager.

    Its threads start with the first batch, and end when it is closed, exhausted or dropped. After
    an error it stays at the step that failed, so nothing is ever skipped.

    Attributes:
        wait_seconds: How long the consumer has waited for batches, in all.
    """

    def __init__(self, engine: Engine, view: View, step: Any, *, agree: bool) -> None:
        self._engine, self._view = engine, view
        self._agrees = agree and engine.options.check_agreement and agreement.has_peers()
        self.wait_seconds = 0.0
        self._is_closed = False
        self._lookahead: Lookahead | None = None
        self._finalizer: weakref.finalize[[], Any] | None = None
        self._ready: collections.deque[Any] = collections.deque()
        self._made = Made([])
        self._step = self._agreed(lambda: self._checked(step))

    def _checked(self, step: Any) -> int:
        plan = self._engine.plan
        checked = plan.checked_step(step, "start_step", may_be_end=True)
        for size in {
            plan.schedule.size(at) for at in (checked, *plan.schedule.steps) if at >= checked
        }:
            self._view.rows(size)
        window_buffer(self._engine, self._view)  # Refuses windows that are too large.
        return checked

    def _agreed(self, find_step: Any) -> int:
        if not self._agrees:
            return int(find_step())
        step, refusal = None, None
        try:
            step = find_step()
        except Error as error:
            refusal = error  # Raising now would leave the other hosts waiting.
        engine = self._engine
        fields = {
            **settings_of(engine.plan, engine.source.identity),
            "mask": engine.has_mask and engine.padding.mask_key,
            "filler": engine.padding.filler,
            "padding": [_plain(engine.padding.shapes), _plain(engine.padding.values)],
            "start_step": step if refusal is None else f"an error: {refusal}",
        }
        try:
            agreement.compare(fields, engine.options.agreement_timeout)
        except Error as error:
            raise error from refusal
        if refusal is not None:
            raise refusal
        return int(step or 0)

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if not self._ready:
                self._refill()
            if self._step in self._made.damage:
                self._engine.tolerate(self._made.damage[self._step], self._step, self._view)
        except BaseException:
            self._stop()
            raise
        self._step += 1
        return self._ready.popleft()

    def _refill(self) -> None:
        if self._is_closed:
            raise ArgumentError(
                f"The iterator is closed. To go on, use loader.iterate(start_step={self._step})."
            )
        if self._step == self._engine.plan.num_steps:
            raise StopIteration
        started = time.perf_counter()
        if self._lookahead is None:
            self._lookahead = Lookahead(self._engine, self._view, self._step)
            # This also runs at exit, before the interpreter pulls the ground from under threads.
            self._finalizer = weakref.finalize(self, self._lookahead.close)
        try:
            while not self._ready:
                if self._made.error is not None:
                    raise self._made.error
                self._made = self._lookahead.take()
                self._ready.extend(self._made.batches)
                self._made.batches.clear()
        finally:
            self.wait_seconds += time.perf_counter() - started

    def get_state(self) -> State:
        """Returns a small JSON object, the same on every host. It counts batches handed out."""
        return state_at(self._step, self._engine.plan, self._engine.source.identity)

    def set_state(self, state: State) -> None:
        """Moves to the state's step at once, or refuses a state that belongs to another order.

        The host count and the data's path may differ from when it was saved. So may `num_epochs`
        and the batch-size schedule, if the steps before the state's are as they were.
        """
        plan, identity = self._engine.plan, self._engine.source.identity
        self._stop()
        self._step = self._agreed(lambda: self._checked(restored_step(state, plan, identity)))

    def _stop(self) -> None:
        self._ready.clear()
        self._made, self._lookahead = Made([]), None
        if self._finalizer is not None:
            self._finalizer()

    def close(self) -> None:
        """Ends the threads and frees the look-ahead. `get_state` goes on working."""
        self._is_closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _plain(tree: Any) -> list[str]:
    return sorted(f"{trees.name_of(path)}={leaf}" for path, leaf in trees.flatten(tree))
