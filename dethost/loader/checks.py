"""Checks of finished batches that remember earlier ones, and so are no part of the engine."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from absl import logging

from dethost.errors import DataError, ExampleError
from dethost.loader.engine import Batch, Engine
from dethost.loader.views import HostView, View
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

Shapes: TypeAlias = frozenset[str]

_HINT = "Give batch_fn's result a fixed shape, and trim it inside the step if need be."


class Checks:
    """The checks that the iterators of one Loader share. A copy in another process starts afresh.

    They keep `batch_fn` from giving the hosts different shapes, and count damaged records.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By the bucket, and the numbers of rows that the hosts have.
        self._expected_shapes: dict[tuple[int, frozenset[int]], Shapes | None] = {}
        # By all that may rightly change a batch's shape.
        self._first_shapes: dict[Hashable, Shapes] = {}
        self._has_warned = False
        # By host, the names of the damaged records that it has met.
        self._tolerated: dict[Hashable, set[str | None]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checks, (self._engine,)

    def shapes_to_agree_on(self, view: View, step: int) -> list[str] | None:
        """Returns the shapes of each bucket's rows, if the hosts' batches are joined."""
        engine = self._engine
        found = []
        for bucket, size in dict(reversed(engine.order.shapes(step))).items():
            hosts = view.joined_rows(size)
            if not hosts or not engine.has_examples:
                return None
            shapes = self._expected(bucket, hosts)
            found += sorted(shapes or _row_shapes(engine.finishers[bucket].blank_batch(1)))
        return found

    def check_shapes(self, batch: Batch, view: View) -> None:
        """Notices a `batch_fn` whose result's shape depends on the data."""
        if self._engine.batch_fn is None:
            return
        hosts = view.joined_rows(batch.shape.batch_size)
        if len(hosts) > 1:
            self._compare_with_hosts(batch, hosts)
        if isinstance(view, HostView) and view.host_count > 1:
            # Shapes that vary do no harm until the hosts join their rows.
            layout = (batch.shape, view.host_count, view.batch_dims, view.microbatches)
            shapes = _row_shapes(batch.tree)
            if self._first_shapes.setdefault(layout, shapes) != shapes:
                self._warn_of_varying_shapes()

    def _expected(self, bucket: int, hosts: Mapping[int, Ints]) -> Shapes | None:
        """Returns the shapes that made-up rows give on every host, or None if those vary."""
        counts = frozenset(map(len, hosts.values()))
        if (bucket, counts) not in self._expected_shapes:
            try:
                found = {
                    _row_shapes(batch)
                    for count in counts
                    for batch in self._engine.finishers[bucket].outlines(count)
                }
            except ExampleError:  # This batch_fn takes only real batches.
                found = set()
            self._expected_shapes[bucket, counts] = found.pop() if len(found) == 1 else None
        return self._expected_shapes[bucket, counts]

    def _compare_with_hosts(self, batch: Batch, hosts: Mapping[int, Ints]) -> None:
        """Raises if another host gives other shapes to the same global arrays."""
        shapes_here = _row_shapes(batch.tree)
        bucket, size = batch.shape
        if shapes_here == self._expected(bucket, hosts):
            return
        by_host = {
            f"host {number}": _row_shapes(self._engine.batch(batch.step, {size: rows}).tree)
            for number, rows in hosts.items()
        }
        by_host["this host"] = shapes_here
        first_host, first = next(iter(by_host.items()))
        for host, shapes in by_host.items():
            if shapes != first:
                raise ExampleError(
                    f"At step {batch.step}, batch_fn gives a row the shape "
                    f"{sorted(first - shapes)} on {first_host} and {sorted(shapes - first)} on "
                    f"{host}, but a global array has one shape. {_HINT}"
                )
        self._warn_of_varying_shapes()

    def _warn_of_varying_shapes(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.warning(
                "The shape of batch_fn's result depends on the data, so hosts may differ in it. A "
                "collective over their batches then hangs or gives wrong results. With sharding=, "
                "each host makes every host's rows to compare them, which is slow. %s",
                _HINT,
            )

    def count_damage(self, batch: Batch, view: View) -> None:
        """Counts a step's damaged records against the host's allowance, each record once."""
        allowed = self._engine.options.max_bad_records
        for failure in batch.damage:
            with self._lock:
                seen = self._tolerated.setdefault(view.host, set())
                if failure.record not in seen and len(seen) >= allowed:
                    raise DataError(
                        f"At step {batch.step}: {failure} That is more than max_bad_records="
                        f"{allowed}. Restore the file, or raise LoaderOptions.max_bad_records to "
                        "mask it."
                    )
                seen.add(failure.record)
            logging.warning("At step %d: %s Its row is filler.", batch.step, failure)


def _row_shapes(batch: Tree) -> Shapes:
    """Describes a row of each leaf that goes to the devices."""
    return frozenset(
        f"{trees.name_of(path)}: {leaf.dtype}{list(leaf.shape[1:])}"
        for path, leaf in trees.flatten(batch)
        if leaf.dtype != object
    )
