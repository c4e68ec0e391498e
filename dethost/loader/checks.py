"""Checks of finished batches that remember earlier ones, and so are no part of the engine."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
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


def row_shapes(batch: Tree) -> Shapes:
    """Describes a row of each leaf that goes to the devices."""
    return frozenset(
        f"{trees.name_of(path)}: {leaf.dtype}{list(leaf.shape[1:])}"
        for path, leaf in trees.flatten(batch)
        if leaf.dtype != object
    )


class ShapeGuard:
    def __init__(
        self, outlines: Callable[[int], Iterable[Tree]], play: Callable[[int, Ints], Tree]
    ) -> None:
        """`outlines` gives results for a number of made-up rows, and `play` for real ones."""
        self._outlines, self._play = outlines, play
        self._expected: dict[frozenset[int], Shapes | None] = {}
        self._seen: dict[Hashable, Shapes] = {}
        self._warned: set[str] = set()

    def expected(self, hosts: Mapping[int, Ints]) -> Shapes | None:
        """Returns the shapes that every host expects, or None if they depend on the data."""
        counts = frozenset(map(len, hosts.values()))
        if counts not in self._expected:
            try:
                found = {row_shapes(batch) for count in counts for batch in self._outlines(count)}
            except ExampleError:  # It takes only real batches.
                found = set()
            self._expected[counts] = found.pop() if len(found) == 1 else None
        return self._expected[counts]

    def check(self, batch: Tree, step: int, hosts: Mapping[int, Ints]) -> None:
        """Raises if another host gives other shapes to the same global arrays."""
        own = row_shapes(batch)
        if own == self.expected(hosts):
            return
        played = {f"host {n}": row_shapes(self._play(step, rows)) for n, rows in hosts.items()}
        (first, one), *others = {**played, "this host": own}.items()
        for host, other in others:
            if other != one:
                raise ExampleError(
                    f"At step {step}, batch_fn gives a row the shape {sorted(one - other)} on "
                    f"{first} and {sorted(other - one)} on {host}, but a global array has one "
                    f"shape. {_HINT}"
                )
        self._warn(
            "The shape of batch_fn's result depends on the data, so each host makes every host's "
            f"rows to compare them, which is slow. {_HINT}"
        )

    def watch(self, batch: Tree, kind: Hashable) -> None:
        """Warns if batches of one kind vary. That does no harm until hosts join their rows."""
        own = row_shapes(batch)
        if self._seen.setdefault(kind, own) != own:
            self._warn(
                "The shape of batch_fn's result depends on the data, so hosts may differ in it, "
                f"and a collective over their batches then hangs or gives wrong results. {_HINT}"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logging.warning("%s", message)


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
        hosts = view.joined_rows(engine.order.batch_size(step))
        if not hosts or not engine.has_examples:
            return None
        return sorted(self._shapes.expected(hosts) or row_shapes(engine.finisher.blank_batch(1)))

    def check_shapes(self, batch: Batch, view: View) -> None:
        if self._engine.batch_fn is None:
            return
        size = self._engine.order.batch_size(batch.step)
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
