"""The order of a single source: its epochs one after another, cut into batches."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.errors import ArgumentError
from dethost.planning import state
from dethost.planning.block_shuffle import BlockEpoch, BlockShuffle, HostLanes
from dethost.planning.order import (
    FILLER,
    ONLY,
    Cells,
    Described,
    Order,
    StateCodec,
    WindowKey,
    Windows,
    loader_settings,
)
from dethost.planning.permutation import permute
from dethost.planning.seeds import Purpose, Seed, epoch_keys, example_keys
from dethost.planning.shares import batch_count
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.arguments import check_range
from dethost.util.vectors import Ints, UInt64s, runs

# A state has an identity of these fields at its top, and any other identity whole under the first.
_IDENTITY_FIELDS = ("dataset", "split", "selection")
_FIXED_FIELDS = (*_IDENTITY_FIELDS, "size", "seed", "shuffle", "last_batch")


class Plan(Order):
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
        repeats: How many neighbouring rows each example has.

    Attributes:
        num_steps: The number of steps, or None if there is no end.
    """

    kind = state.SINGLE_SOURCE
    has_names = False
    allows_end = True
    allows_blocks = True
    allows_schedule = True

    def __init__(
        self,
        size: int,
        *,
        global_batch_size: int | Mapping[int, int] | None,
        seed: Seed = None,
        shuffle: bool | BlockShuffle = True,
        num_epochs: int | None = None,
        last_batch: str = "carry",
        repeats: int = 1,
    ) -> None:
        self.size = arguments.integer("size", size, most=arguments.MAX_SIZE)
        super().__init__(
            {ONLY: self.size},
            global_batch_size=global_batch_size,
            seed=seed,
            shuffle=shuffle,
            num_epochs=num_epochs,
            last_batch=last_batch,
            repeats=repeats,
        )
        carries = self.last_batch == "carry"
        self.allows_schedule = carries and not isinstance(self.shuffle, BlockShuffle)
        # Whatever the size is, so that the batches' structure follows from the settings alone.
        self.allows_filler = self.last_batch == "pad" or (carries and self.num_epochs is not None)
        # The positions from one epoch's start to the next.
        self._period = self.size
        if not carries:
            rows = self.schedule.sizes[0]
            self._period = rows * batch_count(self.size, rows, whole_only=self.last_batch == "drop")
        self._check()
        if self.num_epochs is not None:
            step, row = self.schedule.place(self._period * self.num_epochs)
            self.num_steps = step + 1 if row else step

    def _check(self) -> None:
        if not self.allows_schedule and len(self.schedule.sizes) > 1:
            raise ArgumentError(
                f"The schedule global_batch_size={self.schedule.value} works only with "
                "last_batch='carry', and not with BlockShuffle, whose lanes are fixed rows. Use "
                "one batch size."
            )
        if self.num_epochs is None and not self._period:
            raise ArgumentError(
                f"With size={self.size}, global_batch_size={self.schedule.value} and "
                f"last_batch={self.last_batch!r}, an epoch gives no examples, so a run without "
                "end would wait forever. Set num_epochs, or use more examples or a smaller batch."
            )

    def cells(self, step: int, count: int, slots: Ints) -> Cells:
        epochs, offsets = self.epochs_and_offsets(step, count, slots)
        is_real = offsets < self.size
        if self.num_epochs is not None:
            is_real &= epochs < self.num_epochs
        indices = np.full(len(is_real), FILLER, np.int64)
        indices[is_real] = self._indices_at(offsets[is_real], epochs[is_real])
        return Cells(indices, epochs, np.zeros(len(indices), np.int64))

    def epochs_and_offsets(self, step: int, count: int, slots: Ints) -> tuple[Ints, Ints]:
        """Returns each slot's epoch, and its position within that epoch."""
        # Not from `positions`, which would pass 64 bits in a late epoch of a large source.
        epoch, offset = divmod(self.schedule.position(step), self._period)
        ahead = np.arange(count, dtype=np.int64)[:, np.newaxis] * self.schedule.size(step) + slots
        offsets = ahead.ravel() + offset
        epochs_ahead = offsets // self._period  # Several times as fast as `divmod`.
        return epochs_ahead + epoch, offsets - epochs_ahead * self._period

    def _indices_at(self, offsets: Ints, epochs: Ints) -> Ints:
        if not self.shuffle or not len(offsets):
            return offsets
        if self.shuffle is True:
            return self._permute(offsets, _one_if_equal(epochs))
        parts = [self.block_epoch(epoch).indices(offsets[run]) for epoch, run in runs(epochs)]
        return np.concatenate(parts)

    def _permute(self, values: Ints, epochs: Ints, *, inverse: bool = False) -> Ints:
        keys = epoch_keys(self.seed or 0, Purpose.ORDER, epochs)
        return permute(values, self.size, keys, inverse=inverse)

    def block_epoch(self, epoch: int) -> BlockEpoch:
        """Returns one epoch's order under this plan's `BlockShuffle`."""
        assert isinstance(self.shuffle, BlockShuffle)
        batch_size = self.schedule.size(0)
        return BlockEpoch(
            self.shuffle,
            size=self.size,
            batch_size=batch_size,
            seed=self.seed or 0,
            epoch=epoch,
            first_row=epoch * self._period % batch_size,
            length=min(self.size, self._period),
        )

    def counts_before(self, step: int) -> list[int]:
        in_an_epoch = min(self.size, self._period)
        epochs, offset = divmod(self.schedule.position(step), self._period or 1)
        if self.num_epochs is not None and epochs >= self.num_epochs:
            return [self.num_epochs * in_an_epoch]
        return [epochs * in_an_epoch + min(offset, self.size)]

    def place_of(self, source: int, index: int, epoch: int) -> tuple[int, int] | None:
        offset: int | None = index
        if isinstance(self.shuffle, BlockShuffle):
            offset = self.block_epoch(epoch).offset_of(index)
        elif self.shuffle:
            offset = int(self._permute(np.array([index]), np.array([epoch]), inverse=True)[0])
        if offset is None or offset >= self._period:
            return None
        return self.schedule.place(epoch * self._period + offset)

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int:
        limit = self.num_steps
        if limit is None:
            limit = self.schedule.place(self._period * arguments.MAX_SIZE)[0]
        return check_range(name, step, limit + 1 if may_be_end else limit)

    def keys(self, cells: Cells) -> UInt64s:
        return example_keys(self.seed or 0, _one_if_equal(cells.epochs), cells.indices)

    def windows(self, slots: Ints, microbatches: int | None) -> Windows | None:
        if not isinstance(self.shuffle, BlockShuffle):
            return None
        return _LaneWindows(self, self.shuffle, slots, microbatches)

    def state_codec(self, sources: Sequence[Described]) -> StateCodec:
        return _PlanCodec(self, sources)

    def describe_sources(self) -> str:
        return f"{self.size:,} examples"

    def __repr__(self) -> str:
        repeats = f", repeats={self.repeats}" if self.repeats > 1 else ""
        return (
            f"Plan({self.size}, global_batch_size={self.schedule.value}, seed={self.seed}, "
            f"shuffle={self.shuffle}, num_epochs={self.num_epochs}, last_batch={self.last_batch!r}"
            f"{repeats})"
        )


def _one_if_equal(ascending: Ints) -> Ints:
    """Most tasks lie within one epoch, and one epoch's key is derived faster than many."""
    return ascending[:1] if len(ascending) and ascending[0] == ascending[-1] else ascending


class _LaneWindows:
    """The `Windows` of a host's lanes under a `BlockShuffle`. A key is `(epoch, number)`."""

    def __init__(
        self, plan: Plan, shuffle: BlockShuffle, rows: Ints, microbatches: int | None
    ) -> None:
        assert shuffle.block_size and shuffle.window and shuffle.lanes
        self._plan = plan
        self._rows = rows
        self._lanes = HostLanes(shuffle, plan.schedule.size(0), rows, microbatches)
        longest_lane = -(-plan.size // shuffle.lanes)
        self.size = self._lanes.count * min(shuffle.block_size * shuffle.window, longest_lane)

    def mean_bytes(self, example_bytes: Sequence[float]) -> float:
        return example_bytes[0]

    def group(self, step: int, count: int, places: Ints) -> Iterator[tuple[WindowKey, Ints]]:
        epochs, offsets = self._plan.epochs_and_offsets(step, count, self._rows)
        for epoch, run in runs(epochs[places]):
            in_epoch = places[run]
            numbers = self._plan.block_epoch(epoch).windows(offsets[in_epoch])
            for number in np.unique(numbers).tolist():
                yield (epoch, number), in_epoch[numbers == number]

    def contents(self, key: WindowKey) -> Cells:
        epoch, number = key
        block_epoch = self._plan.block_epoch(epoch)
        if self._lanes.is_whole:
            indices = block_epoch.window_indices(self._lanes.numbers, number)
        else:
            indices = block_epoch.window_indices_of_rows(self._rows, number)
        return Cells(indices, np.full_like(indices, epoch), np.zeros_like(indices))

    def after(self, key: WindowKey) -> WindowKey | None:
        epoch, number = key
        if number + 1 < self._plan.block_epoch(epoch).window_count:
            return epoch, number + 1
        return None if epoch + 1 == self._plan.num_epochs else (epoch + 1, 0)

    def fitting_shuffle(self, max_size: float) -> BlockShuffle | None:
        return self._lanes.fitting_shuffle(max_size)


class _PlanCodec(StateCodec):
    """A single source's states. Also `num_epochs` may change, where the past stays the same."""

    order: Plan

    def settings(self) -> State:
        return settings_of(self.order, self.sources[ONLY].identity)

    def fingerprint(self) -> dict[str, Any]:
        return dict(self.sources[ONLY].traits)

    def check(self, saved: State, step: int) -> None:
        current = self.settings()
        state.require(saved, current)
        if not self.order.allows_schedule:
            # First, since a BlockShuffle's defaults follow from the batch size.
            self.check_schedule(saved, step)
        for field in _FIXED_FIELDS:
            state.refuse_difference(field, saved[field], current[field])
        self.check_schedule(saved, step)
        self._check_epochs(saved, step)

    def _check_epochs(self, saved: State, step: int) -> None:
        plan = self.order
        epochs = arguments.optional_integer("The state's num_epochs", saved["num_epochs"], least=1)
        if epochs == plan.num_epochs:
            return
        fewer = min(count for count in (epochs, plan.num_epochs) if count is not None)
        # Under "carry", a run's last batch has filler where a longer run has the next epoch.
        had_filler = plan.last_batch == "carry" and fewer * plan.size < plan.schedule.position(step)
        is_past_end = plan.num_steps is not None and step > plan.num_steps
        if had_filler or is_past_end:
            raise ArgumentError(
                f"The state was saved at step {step} with num_epochs={epochs}, but this loader has "
                f"num_epochs={plan.num_epochs}, under which the steps before {step} are not the "
                f"same. Use num_epochs={epochs}, or a state from before the shorter run's last "
                "batch."
            )


def settings_of(plan: Plan, identity: Mapping[str, Any]) -> State:
    """Returns all that a plan's order depends on, as states and lock files record it."""
    if not identity.keys() <= set(_IDENTITY_FIELDS):
        identity = {_IDENTITY_FIELDS[0]: identity}
    return {
        **dict.fromkeys(_IDENTITY_FIELDS),
        **copy.deepcopy(identity),
        "size": plan.size,
        **loader_settings(plan),
    }


def host_rows(batch_size: int, host_id: int, host_count: int) -> range:
    """Returns the rows of a host. Laid end to end, those of all hosts are the global batch."""
    if batch_size % host_count:
        fitting = arguments.join_with_or(arguments.divisors_near(batch_size, host_count))
        raise ArgumentError(
            f"{arguments.indivisible_message(batch_size, host_count, 'hosts')} To keep these "
            f"batches, run on {fitting} hosts."
        )
    each = batch_size // host_count
    return range(host_id * each, (host_id + 1) * each)
