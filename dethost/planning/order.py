"""What a Loader needs of an order."""

from typing import Any, NamedTuple, Protocol

from dethost.planning.schedule import Schedule
from dethost.util.vectors import Ints, UInt64s

FILLER = -1


class Draws(NamedTuple):
    """What stands in some rows of some steps, laid end to end.

    Attributes:
        sources: For each row, the number of its source.
        indices: The example's index in that source, or `FILLER`.
        keys: The key from which `preprocess_fn` draws.
    """

    sources: Ints
    indices: Ints
    keys: UInt64s


class Order(Protocol):
    """Says what stands in each row of each step, at a cost that does not depend on the step."""

    seed: int | None
    schedule: Schedule
    num_steps: int | None

    @property
    def allows_filler(self) -> bool: ...

    @property
    def allows_schedule(self) -> bool: ...

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int: ...

    def draws(self, step: int, count: int, rows: Ints) -> Draws:
        """Returns these rows of `count` steps from `step` on, which have one batch size."""

    def first_key(self, index: int, source: int = 0) -> UInt64s:
        """Returns the key that an example has when it first comes."""
