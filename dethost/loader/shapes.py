"""Noticing a `batch_fn` that gives the hosts different shapes, with no communication.

A host can make any other host's rows. It does so only when it has a reason to doubt.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeAlias

from absl import logging

from dethost.errors import ExampleError
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

Shapes: TypeAlias = frozenset[str]

_CURE = "Give batch_fn's result a fixed shape, and trim it inside the step if need be."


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
                    f"shape. {_CURE}"
                )
        self._warn(
            "The shape of batch_fn's result depends on the data, so each host makes every host's "
            f"rows to compare them, which is slow. {_CURE}"
        )

    def watch(self, batch: Tree, kind: Hashable) -> None:
        """Warns if batches of one kind vary. That does no harm until hosts join their rows."""
        own = row_shapes(batch)
        if self._seen.setdefault(kind, own) != own:
            self._warn(
                "The shape of batch_fn's result depends on the data, so hosts may differ in it, "
                f"and a collective over their batches then hangs or gives wrong results. {_CURE}"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logging.warning("%s", message)
