"""The iterator that `Loader.iterate` returns."""

import os
import threading
import time
import weakref
from concurrent.futures import CancelledError
from typing import Any, Self

from absl import logging

from dethost.devices import hosts, settings
from dethost.errors import ArgumentError, Error, ExampleError
from dethost.loader.block_buffer import window_buffer
from dethost.loader.checks import Checks
from dethost.loader.engine import Engine
from dethost.loader.prefetch import Delivery
from dethost.loader.views import View
from dethost.planning.exclusion import no_longer_excluded
from dethost.planning.state import State, changed_traits, parse
from dethost.util import threads, trees


class LoaderIterator:
    """A host's batches from some step on. It is also a context manager.

    Its threads and workers start with the first batch, and end when it is closed, exhausted or
    dropped. After an error it stays at the step that failed, so nothing is ever skipped.

    Threads may share it: each step goes to one of them, and `close` ends a wait in another. A copy,
    or the iterator in a forked process, goes on from the same step on its own. A batch follows the
    JAX settings, such as `jax.enable_x64`, of the thread that asks for it.

    Attributes:
        wait_seconds: How long the consumer has waited for batches, in all.
    """

    def __init__(
        self, engine: Engine, view: View, step: Any, *, agree: bool, checks: Checks | None = None
    ) -> None:
        self._engine, self._view, self._checks = engine, view, checks or Checks(engine)
        self._plan = engine.order
        self._codec = engine.order.state_codec(engine.readers)
        self._agrees = agree and engine.options.check_agreement and hosts.has_peers()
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
        self._cancellation = threads.CancelledBy(self._closed)
        self._delivery: Delivery | None = None
        self._finalizer: weakref.finalize[[], Any] | None = None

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
        plan = self._plan
        checked = plan.checked_step(step, "start_step", may_be_end=True)
        for size in set(plan.batch_sizes(checked)):
            self._engine.check_shape(len(self._view.rows(size)), self._view.batch_dims)
        window_buffer(self._engine, self._view, checked)
        return checked

    def _agreed(self, find_step: Any) -> int:
        if not self._agrees:
            return int(find_step())
        step = shapes = refusal = None
        try:
            step = find_step()
            shapes = self._checks.shapes_to_agree_on(self._view, step)
        except Error as error:
            refusal = error  # Raising now would leave the other hosts waiting.
        engine = self._engine
        fields = {
            **self._codec.settings(),
            "mask": engine.mask_key,
            "filler": engine.padding.filler,
            "padding": [_plain(engine.padding.shapes), _plain(engine.padding.values)],
            "start_step": step if refusal is None else f"an error: {refusal}",
            "the shape of a row": shapes,
            "jax_enable_x64": shapes and settings.current()[0],
            "index_key": engine.index_key,
            "exclude": engine.exclusion and engine.exclusion.describe(),
            "microbatches": self._view.microbatches,
        }
        try:
            hosts.compare(fields, engine.options.agreement_timeout)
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
            started = time.perf_counter()
            try:
                batch = self._next()
            except BaseException:
                self._stop()
                raise
            finally:
                self.wait_seconds += time.perf_counter() - started
            self._step += 1
            return batch

    def _next(self) -> Any:
        self._refuse_if_closed()
        if self._step == self._plan.num_steps:
            raise StopIteration
        if self._delivery and self._delivery.jax_settings != settings.current():
            self._stop()
        try:
            with self._cancellation:
                return (self._delivery or self._start()).next()
        except CancelledError:
            self._refuse_if_closed()
            raise
        except StopIteration as error:  # It would pass for the end of the data.
            raise ExampleError(f"At step {self._step}, the source raised {error!r}.") from error

    def _start(self) -> Delivery:
        self._delivery = Delivery(self._engine, self._view, self._step, self._checks)
        # This also runs at exit, before the interpreter pulls the ground from under threads.
        self._finalizer = weakref.finalize(self, self._delivery.close)
        return self._delivery

    def _refuse_if_closed(self) -> None:
        if self._closed.is_set():
            raise ArgumentError(
                f"The iterator is closed. To go on, use loader.iterate(start_step={self._step})."
            ) from None

    def get_state(self) -> State:
        """Returns a small JSON object, the same on every host. It counts batches handed out."""
        state = self._codec.state_at(self._step)
        if self._engine.exclusion and (excluded := self._engine.exclusion.summary()):
            state["excluded"] = excluded
        return state

    def set_state(self, state: State) -> None:
        """Moves to the state's step at once, or refuses a state that belongs to another order.

        The host count and the data's path may differ from when it was saved. So may `num_epochs`,
        the batch-size schedule and a mixture's weights and sources, if the steps before the state's
        are as they were.
        """
        with self._locked():
            self._stop()
            self._step = self._agreed(lambda: self._checked(self._codec.restored_step(state)))
        if changes := changed_traits(parse(state), self._codec.traits()):
            logging.warning(
                "The state was saved on data of this name and size that differs in its %s. Unless "
                "that is intended, the run repeats and skips examples: give it the data as it was.",
                " and ".join(changes),
            )
        if back := no_longer_excluded(parse(state), self._engine.exclusion):
            logging.warning(
                "The state's run excluded examples that this loader reads again: %s. To keep them "
                "out, pass them as exclude= again.",
                "; ".join(back),
            )

    def _stop(self) -> None:
        self._delivery = None
        if self._finalizer is not None:
            self._finalizer()

    def close(self) -> None:
        """Ends the threads and workers, and frees the look-ahead. `get_state` goes on working."""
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
