"""The iterator that `Loader.iterate` returns."""

import collections
import os
import threading
import time
import weakref
from concurrent.futures import CancelledError
from typing import Any, Self

from absl import logging

from dethost import trees, workers
from dethost.devices import agreement, settings
from dethost.errors import ArgumentError, Error, ExampleError
from dethost.loader.engine import Engine, Made
from dethost.loader.lookahead import Lookahead, window_buffer
from dethost.loader.views import View
from dethost.planning.state import State, changed_traits, restored_step, settings_of, state_at


class LoaderIterator:
    """A host's batches from some step on. It is also a context manager.

    Its threads start with the first batch, and end when it is closed, exhausted or dropped. After
    an error it stays at the step that failed, so nothing is ever skipped.

    Threads may share it: each step goes to one of them, and `close` ends a wait in another. A copy,
    or the iterator in a forked process, goes on from the same step on its own. A batch follows the
    JAX settings, such as `jax.enable_x64`, of the thread that asks for it.

    Attributes:
        wait_seconds: How long the consumer has waited for batches, in all.
    """

    def __init__(self, engine: Engine, view: View, step: Any, *, agree: bool) -> None:
        self._engine, self._view = engine, view
        self._agrees = agree and engine.options.check_agreement and agreement.has_peers()
        self.wait_seconds = 0.0
        self._start_afresh(is_closed=False)
        self._step = self._agreed(lambda: self._checked(step))

    def _start_afresh(self, *, is_closed: bool) -> None:
        self._process = os.getpid()
        # Reentrant, since a signal handler may close the iterator during `next`.
        self._lock = threading.RLock()
        self._closed = threading.Event()
        if is_closed:
            self._closed.set()
        self._lookahead: Lookahead | None = None
        self._finalizer: weakref.finalize[[], Any] | None = None
        self._ready: collections.deque[Any] = collections.deque()
        self._made = Made([])

    def _locked(self) -> threading.RLock:
        if self._process != os.getpid():  # The threads, and whoever held the lock, are not here.
            if self._finalizer is not None:
                self._finalizer.detach()
            self._start_afresh(is_closed=self._closed.is_set())
        return self._lock

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        with self._locked():
            vars(twin).update(vars(self))
        twin._start_afresh(is_closed=self._closed.is_set())
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def _checked(self, step: Any) -> int:
        plan = self._engine.plan
        checked = plan.checked_step(step, "start_step", may_be_end=True)
        for size in {
            plan.schedule.size(at) for at in (checked, *plan.schedule.steps) if at >= checked
        }:
            self._engine.check_view(self._view, size)
        window_buffer(self._engine, self._view)  # Refuses windows that are too large.
        return checked

    def _agreed(self, find_step: Any) -> int:
        if not self._agrees:
            return int(find_step())
        step = shapes = refusal = None
        try:
            step = find_step()
            shapes = self._engine.shapes_to_agree_on(self._view, step)
        except Error as error:
            refusal = error  # Raising now would leave the other hosts waiting.
        engine = self._engine
        fields = {
            **settings_of(engine.plan, engine.source.identity),
            "mask": engine.mask_key,
            "filler": engine.padding.filler,
            "padding": [_plain(engine.padding.shapes), _plain(engine.padding.values)],
            "start_step": step if refusal is None else f"an error: {refusal}",
            "the shape of a row": shapes,
            "jax_enable_x64": shapes and settings.current()[0],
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
        with self._locked():
            try:
                if self._lookahead and self._lookahead.jax_settings != settings.current():
                    self._stop()
                if not self._ready:
                    self._refill()
                if self._step in self._made.damage:
                    self._engine.tolerate(self._made.damage[self._step], self._step, self._view)
                batch = self._ready.popleft()
            except BaseException:
                self._stop()
                raise
            self._step += 1
            return batch

    def _refill(self) -> None:
        self._refuse_if_closed()
        if self._step == self._engine.plan.num_steps:
            raise StopIteration
        started = time.perf_counter()
        try:
            with workers.cancelled_by(self._closed):
                self._take()
        except CancelledError:
            self._refuse_if_closed()
            raise
        except StopIteration as error:  # It would pass for the end of the data.
            raise ExampleError(f"At step {self._step}, the source raised {error!r}.") from error
        finally:
            self.wait_seconds += time.perf_counter() - started

    def _take(self) -> None:
        if self._lookahead is None:
            self._lookahead = Lookahead(self._engine, self._view, self._step)
            # This also runs at exit, before the interpreter pulls the ground from under threads.
            self._finalizer = weakref.finalize(self, self._lookahead.close)
        while not self._ready:
            if self._made.error is not None:
                raise self._made.error
            self._made = self._lookahead.take()
            self._ready.extend(self._made.batches)
            self._made.batches.clear()

    def _refuse_if_closed(self) -> None:
        if self._closed.is_set():
            raise ArgumentError(
                f"The iterator is closed. To go on, use loader.iterate(start_step={self._step})."
            ) from None

    def get_state(self) -> State:
        """Returns a small JSON object, the same on every host. It counts batches handed out."""
        source = self._engine.source
        return state_at(self._step, self._engine.plan, source.identity, source.traits)

    def set_state(self, state: State) -> None:
        """Moves to the state's step at once, or refuses a state that belongs to another order.

        The host count and the data's path may differ from when it was saved. So may `num_epochs`
        and the batch-size schedule, if the steps before the state's are as they were.
        """
        plan, source = self._engine.plan, self._engine.source
        with self._locked():
            self._stop()
            self._step = self._agreed(
                lambda: self._checked(restored_step(state, plan, source.identity))
            )
        if changes := changed_traits(state, source.traits):
            logging.warning(
                "The state was saved on data of this name and size that differs in its %s. Unless "
                "that is intended, the run repeats and skips examples: give it the data as it was.",
                " and ".join(changes),
            )

    def _stop(self) -> None:
        self._ready.clear()
        self._made, self._lookahead = Made([]), None
        if self._finalizer is not None:
            self._finalizer()

    def close(self) -> None:
        """Ends the threads and frees the look-ahead. `get_state` goes on working."""
        lock = self._locked()
        self._closed.set()
        with lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _plain(tree: Any) -> list[str]:
    return sorted(f"{trees.name_of(path)}={leaf}" for path, leaf in trees.flatten(tree))
