"""Which example stands in each row of each global batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning.block_shuffle import BlockEpoch, BlockShuffle
from dethost.planning.order import FILLER, Draws
from dethost.planning.permutation import permute
from dethost.planning.schedule import Schedule
from dethost.planning.seeds import Purpose, Seed, as_seed, epoch_keys, example_keys
from dethost.planning.shares import batch_count
from dethost.util import arguments
from dethost.util.arguments import check_range
from dethost.util.vectors import Ints, UInt64s, runs

LAST_BATCH_MODES = ("carry", "drop", "pad")


class Cells(NamedTuple):
    """Some rows of some steps, laid end to end. Filler has the index -1."""

    indices: Ints
    epochs: Ints
    offsets: Ints


class Plan:
    """The order of a run, as arithmetic: any step costs the same time and memory.

    >>> plan = Plan(10, global_batch_size=4, seed=0, num_epochs=1)
    >>> [plan.indices(step).tolist() for step in range(plan.num_steps)]
    [[1, 9, 0, 8], [4, 6, 7, 2], [3, 5, -1, -1]]
    >>> plan.locate(7)
    (1, 2)

    Args:
        size: The number of examples.
        global_batch_size: The rows of a step, or a schedule such as `{0: 256, 10_000: 512}`.
        seed: An integer below 2**32 or a JAX key, the same on every host.
        shuffle: True for a new permutation of all examples each epoch, False for stored order,
            or a `BlockShuffle`.
        num_epochs: None means without end.
        last_batch: What becomes of the examples left over at an epoch's end. `"carry"` runs on
            into the next epoch, and fills only the very last batch. `"drop"` leaves them out.
            `"pad"` fills each epoch's last batch.

    Attributes:
        num_steps: The number of steps, or None if there is no end.
    """

    def __init__(
        self,
        size: int,
        *,
        global_batch_size: int | Mapping[int, int],
        seed: Seed = None,
        shuffle: bool | BlockShuffle = True,
        num_epochs: int | None = None,
        last_batch: str = "carry",
    ) -> None:
        self.size = arguments.integer("size", size, most=arguments.MAX_SIZE)
        self.schedule = Schedule(global_batch_size)
        self.seed = as_seed(seed)
        self.shuffle = as_shuffle(shuffle, self.schedule.sizes[0])
        self.num_epochs = arguments.optional_integer(
            "num_epochs", num_epochs, least=1, most=arguments.MAX_SIZE
        )
        self.last_batch = arguments.choice("last_batch", last_batch, LAST_BATCH_MODES)
        # The positions from one epoch's start to the next.
        self._period = self.size
        if self.last_batch != "carry":
            rows = self.schedule.sizes[0]
            self._period = rows * batch_count(self.size, rows, whole_only=self.last_batch == "drop")
        self._check()
        self.num_steps: int | None = None
        if self.num_epochs is not None:
            step, row = self.schedule.place(self._period * self.num_epochs)
            self.num_steps = step + bool(row)

    def _check(self) -> None:
        refuse_unseeded(self.shuffle, self.seed)
        if not self.allows_schedule and len(self.schedule.sizes) > 1:
            raise ArgumentError(
                f"The schedule global_batch_size={self.schedule.value} works only with "
                "last_batch='carry', and not with BlockShuffle, whose lanes are fixed rows. Use "
                "one batch size."
            )
        if self.num_epochs is None and not self.size:
            raise ArgumentError("There are no examples to repeat without end. Set num_epochs.")
        if self.num_epochs is None and not self._period:
            raise ArgumentError(
                f"{self.size} examples never fill a batch of {self.schedule.value}, so "
                "last_batch='drop' would wait forever. Use 'carry' or 'pad', or a smaller batch."
            )

    @property
    def allows_schedule(self) -> bool:
        return self.last_batch == "carry" and not isinstance(self.shuffle, BlockShuffle)

    @property
    def allows_filler(self) -> bool:
        """Whether these settings need filler for some size of source."""
        return self.last_batch == "pad" or (self.last_batch == "carry" and bool(self.num_epochs))

    def indices(self, step: int) -> Ints:
        """Returns the index in each row of a step, with -1 for filler."""
        step = self.checked_step(step)
        return self.cells(step, 1, np.arange(self.schedule.size(step))).indices

    def locate(self, index: int, epoch: int = 0) -> tuple[int, int] | None:
        """Returns the step and row of an example in an epoch, or None if that epoch drops it."""
        index = check_range("index", index, self.size)
        epoch = check_range("epoch", epoch, self.num_epochs or arguments.MAX_SIZE)
        offset: int | None = index
        if isinstance(self.shuffle, BlockShuffle):
            offset = self.block_epoch(epoch).offset_of(index)
        elif self.shuffle:
            offset = int(self._permute(np.array([index]), np.array([epoch]), inverse=True)[0])
        if offset is None or offset >= self._period:
            return None
        return self.schedule.place(epoch * self._period + offset)

    def examples_before(self, step: int) -> int:
        """Returns how many rows before this step are no filler."""
        epochs, offset = divmod(self.schedule.position(step), self._period or 1)
        if self.num_epochs is not None and epochs >= self.num_epochs:
            epochs, offset = self.num_epochs, 0
        return epochs * min(self.size, self._period) + min(offset, self.size)

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int:
        limit = self.num_steps
        if limit is None:
            limit = self.schedule.place(self._period * arguments.MAX_SIZE)[0]
        return check_range(name, step, limit + may_be_end)

    def cells(self, step: int, count: int, rows: Ints) -> Cells:
        """Returns these rows of `count` steps from `step` on, which have one batch size."""
        epoch, offset = divmod(self.schedule.position(step), self._period)
        ahead = np.arange(count, dtype=np.int64)[:, np.newaxis] * self.schedule.size(step) + rows
        epochs, offsets = np.divmod(ahead.ravel() + offset, self._period)
        epochs += epoch
        real = offsets < self.size
        if self.num_epochs is not None:
            real &= epochs < self.num_epochs
        indices = np.full(len(real), FILLER, np.int64)
        indices[real] = self._order(offsets[real], epochs[real])
        return Cells(indices, epochs, offsets)

    def draws(self, step: int, count: int, rows: Ints) -> Draws:
        return self.draws_of(self.cells(step, count, rows))

    def draws_of(self, cells: Cells) -> Draws:
        indices, epochs, _ = cells
        keys = self.keys(epochs[:1] if epochs[0] == epochs[-1] else epochs, indices)
        return Draws(np.zeros(len(indices), np.int64), indices, keys)

    def keys(self, epochs: Ints, indices: Ints) -> UInt64s:
        return example_keys(self.seed or 0, epochs, indices)

    def first_key(self, index: int, source: int = 0) -> UInt64s:
        return self.keys(np.zeros(1, np.int64), np.array([index]))

    def _order(self, offsets: Ints, epochs: Ints) -> Ints:
        if not self.shuffle or not len(offsets):
            return offsets
        if self.shuffle is True:
            return self._permute(offsets, epochs[:1] if epochs[0] == epochs[-1] else epochs)
        parts = [self.block_epoch(epoch).indices(offsets[run]) for epoch, run in runs(epochs)]
        return np.concatenate(parts)

    def _permute(self, values: Ints, epochs: Ints, *, inverse: bool = False) -> Ints:
        keys = epoch_keys(self.seed or 0, Purpose.ORDER, epochs)
        return permute(values, self.size, keys, inverse=inverse)

    def block_epoch(self, epoch: int) -> BlockEpoch:
        assert isinstance(self.shuffle, BlockShuffle)
        rows = self.schedule.sizes[0]
        return BlockEpoch(
            self.shuffle,
            size=self.size,
            batch_size=rows,
            seed=self.seed or 0,
            epoch=epoch,
            first_row=epoch * self._period % rows,
            length=min(self.size, self._period),
        )

    def __repr__(self) -> str:
        return (
            f"Plan({self.size}, global_batch_size={self.schedule.value}, seed={self.seed}, "
            f"shuffle={self.shuffle}, num_epochs={self.num_epochs}, last_batch={self.last_batch!r})"
        )


def host_rows(batch_size: int, host_id: int, host_count: int) -> range:
    """Returns the rows of a host. Laid end to end, those of all hosts are the global batch."""
    if batch_size % host_count:
        fitting = arguments.either(arguments.divisors_near(batch_size, host_count))
        raise ArgumentError(
            f"{arguments.indivisible(batch_size, host_count, 'hosts')} To keep these batches, run "
            f"on {fitting} hosts."
        )
    each = batch_size // host_count
    return range(host_id * each, (host_id + 1) * each)


def refuse_unseeded(shuffle: bool | BlockShuffle, seed: int | None) -> None:
    if shuffle and seed is None:
        raise ArgumentError(
            "Shuffling needs a seed, the same on every host. Pass seed=0, or shuffle=False."
        )


def as_shuffle(shuffle: Any, batch_size: int) -> bool | BlockShuffle:
    if isinstance(shuffle, BlockShuffle):
        return shuffle.resolved(batch_size)
    if shuffle is None or (isinstance(shuffle, int | np.integer | np.bool_) and shuffle in (0, 1)):
        return bool(shuffle)
    raise ArgumentTypeError(f"shuffle must be True, False or a BlockShuffle(), not {shuffle!r}.")
