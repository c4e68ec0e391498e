"""The iterator that `Loader.iterate` returns."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Self

from absl import logging

from dethost.devices import hosts, settings
from dethost.errors import AgreementError, ArgumentError, Error, ExampleError
from dethost.loader.block_buffer import window_buffer
from dethost.loader.checks import Checks
from dethost.loader.engine import Engine
from dethost.loader.prefetch import Delivery
from dethost.loader.views import View, rows_by_size
from dethost.planning.exclusion import no_longer_excluded
from dethost.planning.order import ONLY, Order
from dethost.planning.state import State, changed_fingerprint, parse
from dethost.util import threads, trees


class LoaderIterator:
    """A host's batches from some step on. It is also a context manager.

    Its threads and workers start with the first batch, and end when it is closed, exhausted or
    dropped. After an error it stays at the step that failed, so nothing is ever skipped.

    Threads may share it: each step goes to one of them, and `close` ends a wait in another. A copy,
    or the iterator in a forked process, goes on from the same step by itself. A batch follows the
    JAX settings, such as `jax.enable_x64`, of the thread that asks for it.

    Attributes:
        wait_seconds: How long the consumer has waited for batches, in all.
    """

    def __init__(
        self, engine: Engine, view: View, step: Any, *, agree: bool, checks: Checks | None = None
    ) -> None:
        self._engine = engine
        self._view = view
        self._checks = checks or Checks(engine)
        self._order = engine.order
        self._codec = engine.order.state_codec(engine.readers)
        self._must_agree = agree and engine.options.check_agreement and hosts.has_peers()
        self.wait_seconds = 0.0
        self._reset_runtime(is_closed=False)
        self._step = self._agree_on_step(lambda: step)

    def _reset_runtime(self, *, is_closed: bool) -> None:
        """Sets all that belongs to one process and one iterator, and that no copy may share."""
        self._process = os.getpid()
        # Reentrant, since a signal handler may close the iterator during `next`.
        self._lock = threading.RLock()
        self._closed = threading.Event()
        if is_closed:
            self._closed.set()
        self._cancellation = threads.CancelledBy(self._closed)
        self._delivery: Delivery | None = None
        self._finalizer: weakref.finalize[[], Any] | None = None

    def _lock_of_this_process(self) -> threading.RLock:
        if self._process != os.getpid():  # The threads, and whoever held the lock, are not here.
            if self._finalizer is not None:
                self._finalizer.detach()
            self._reset_runtime(is_closed=self._closed.is_set())
        return self._lock

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        with self._lock_of_this_process():
            vars(duplicate).update(vars(self))
        duplicate._reset_runtime(is_closed=self._closed.is_set())
        return duplicate

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def _checked_start(self, step: Any) -> int:
        """Returns the step as an `int`. Raises now whatever would fail batches from there on."""
        start = self._order.checked_step(step, "start_step", may_be_end=True)
        rows = rows_by_size(self._view, self._order, start)
        for bucket, size in set(self._order.shapes(start)):
            self._engine.check_shape(bucket, len(rows[size]), self._view.batch_dims)
        window_buffer(self._engine, self._view, start)  # Refuses windows that are too large.
        return start

    def _agree_on_step(self, find_step: Callable[[], Any]) -> int:
        """Returns the checked step, once all hosts are known to have it and the same settings."""
        if not self._must_agree:
            return self._checked_start(find_step())
        try:
            step = self._checked_start(find_step())
            shapes = self._checks.shapes_to_agree_on(self._view, step)
        except Error as refusal:
            # This host still takes part, since the others would otherwise wait for it.
            try:
                self._compare_with_hosts(f"an error: {refusal}", None)
            except Error as disagreement:
                raise disagreement from refusal
            raise
        self._compare_with_hosts(step, shapes)
        return step

    def _compare_with_hosts(self, start_step: int | str, shapes: list[str] | None) -> None:
        engine = self._engine
        padding = engine.padding
        bucket_shapes = {x.name: x.shapes or x.lengths for x in engine.members}
        fields = {
            "repeats": self._order.repeats,
            **self._codec.settings(),
            "mask": engine.mask_key,
            "filler": padding.filler,
            "padding": [*map(_describe_leaves, (padding.shapes, padding.values)), padding.side],
            "the buckets' shapes": _describe_leaves(bucket_shapes),
            "host_keys": engine.host_keys,
            "start_step": start_step,
            "the shape of a row": shapes,
            # It matters only where the batches become global arrays.
            "jax_enable_x64": shapes and settings.current()[0],
            "index_key": engine.index_key,
            "exclude": engine.exclusion and engine.exclusion.describe(),
            "microbatches": self._view.microbatches,
        }
        data = self._describe_data()
        differing = hosts.compare(fields | data, engine.options.agreement_timeout, data.keys())
        if "the content" in differing and "sampled" not in differing:
            raise AgreementError(
                "The hosts disagree: they read other data of the same name and size, so an epoch "
                f"would repeat and skip examples. By its digest, {differing['the content']}. Give "
                "every host the same data, with its files in the same order."
            )
        if "the fingerprint" in differing:
            logging.warning(
                "The hosts may read other data: %s. Unless only paths or rounding differ, an epoch "
                "repeats and skips examples. Give every host the same data, in the same order.",
                differing["the fingerprint"],
            )

    def _describe_data(self) -> dict[str, Any]:
        """Digests prove a difference only if every host has sampled the same readers."""
        digests = {}
        fingerprint = {}
        with contextlib.suppress(Exception):  # The other hosts would wait for this one.
            digests = self._engine.exact_digests()
            fingerprint = self._codec.fingerprint()
        return {
            "sampled": [list(map(bool, of_source)) for of_source in digests.values()],
            "the content": digests if self._order.has_names else digests.get(ONLY),
            "the fingerprint": fingerprint,
        }

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._step

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock_of_this_process():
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
        if self._step == self._order.num_steps:
            raise StopIteration
        if self._delivery and self._delivery.jax_settings != settings.current():
            self._stop()
        try:
            with self._cancellation:
                delivery = self._delivery or self._start()
                return delivery.next()
        except CancelledError:
            self._refuse_if_closed()
            raise
        except StopIteration as error:  # It would pass for the end of the data.
            raise ExampleError(f"At step {self._step}, the source raised {error!r}.") from error

    def _start(self) -> Delivery:
        self._delivery = Delivery(self._engine, self._view, self._step, self._checks)
        # This also runs at exit, before the interpreter shuts down under running threads.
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
        excluded = self._engine.exclusion and self._engine.exclusion.summary()
        if excluded:
            state["excluded"] = excluded
        return state

    def set_state(self, state: State) -> None:
        """Moves to the state's step at once, or refuses a state that belongs to another order.

        The host count and the data's path may differ from when it was saved. So may `num_epochs`,
        the batch-size schedule and a mixture's weights and sources, if the steps before the state's
        are as they were.
        """
        with self._lock_of_this_process():
            self._stop()
            self._step = self._agree_on_step(lambda: self._codec.restored_step(state))
        self._warn_of_changes(parse(state))

    def _warn_of_changes(self, state: State) -> None:
        """Warns of what leaves the order as it was, and may still change what the run reads."""
        changes = changed_fingerprint(state, self._codec.fingerprint())
        if changes:
            logging.warning(
                "The state was saved on data of this name and size that differs in its %s. Unless "
                "that is intended, the run repeats and skips examples: give it the data as it was.",
                " and ".join(changes),
            )
        returned = no_longer_excluded(state, self._engine.exclusion)
        if returned:
            logging.warning(
                "The state's run excluded examples that this loader reads again: %s. To keep them "
                "out, pass them as exclude= again.",
                "; ".join(returned),
            )

    def _stop(self) -> None:
        self._delivery = None
        if self._finalizer is not None:
            self._finalizer()

    def close(self) -> None:
        """Ends the threads and workers, and frees the look-ahead. `get_state` goes on working."""
        lock = self._lock_of_this_process()
        self._closed.set()
        with lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def order_of(iterator: LoaderIterator) -> Order:
    """Returns an iterator's order, for `verify`."""
    return iterator._order


def _describe_leaves(tree: Any) -> list[str]:
    return sorted(f"{trees.name_of(path)}={leaf}" for path, leaf in trees.flatten(tree))
