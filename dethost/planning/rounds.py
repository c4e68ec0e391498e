"""The order of a mixture under a `BlockShuffle`, which is a stored format.

Each source's epoch is its blocks in a permuted order, and the mixture interleaves the sources as
it always does. A *round* is a fixed number of steps. Each lane gets one contiguous run of a round's
positions in that interleaving, and permutes it. So a lane holds one window, however many sources
there are, and reads a run of each source. In a mixture that ends, the last round has the
whole steps that are left, and a step with filler holds its positions in their order.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from dethost.errors import ArgumentError
from dethost.planning import state
from dethost.planning.block_shuffle import BlockShuffle, HostLanes
from dethost.planning.mixture import MixtureCodec, MixturePlan, Stages
from dethost.planning.order import (
    MAX_POSITIONS,
    Cells,
    Described,
    OrderSettings,
    StateCodec,
    WindowKey,
    Windows,
)
from dethost.planning.permutation import derive, permute, permute_each
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.vectors import Ints, UInt64s, runs

VERSION = 1
# A small source has shorter blocks, so that it has this many to permute.
_MIN_BLOCKS = 16
_MAX_ROUND_ROWS = 2**40
_ROWS_COUNTED_AT_ONCE = 2**16


class RoundPlan(MixturePlan):
    """The order of a `Loader` on a `Mixture` under a `BlockShuffle`.

    >>> sizes = {"web": 1000, "code": 1000}
    >>> shuffle = BlockShuffle(block_size=4, window=2, lanes=2)
    >>> plan = RoundPlan(sizes, Stages(sizes), global_batch_size=4, seed=0, shuffle=shuffle)
    >>> plan.steps_per_round, plan.drawn(4)
    (4, {'web': 8, 'code': 8})

    Attributes:
        steps_per_round: The weights may change at each multiple of this.
    """

    allows_schedule = False

    def __init__(
        self,
        sizes: Mapping[str, int],
        stages: Stages,
        *,
        is_labelled: bool = False,
        length: int | None = None,
        **settings: Unpack[OrderSettings],
    ) -> None:
        super().__init__(sizes, stages, is_labelled=is_labelled, length=length, **settings)
        shuffle = self.shuffle
        assert isinstance(shuffle, BlockShuffle)
        assert shuffle.block_size and shuffle.window and shuffle.lanes
        window_size = shuffle.block_size * shuffle.window
        arguments.integer(
            "block_size * window * lanes", window_size * shuffle.lanes, most=_MAX_ROUND_ROWS
        )
        self._lane_width = self.schedule.size(0) // shuffle.lanes
        self.steps_per_round = max(1, window_size // self._lane_width)
        self._round_slots = self.steps_per_round * self.schedule.size(0)
        self._whole_steps, _ = self.schedule.place(self._end)
        self._block_sizes = np.clip(self._sizes // _MIN_BLOCKS, 1, shuffle.block_size)
        self._check_stages()

    def _check_stages(self) -> None:
        length = self.steps_per_round
        for step in self.stages.steps:
            if step % length:
                before = step - step % length
                raise ArgumentError(
                    f"The weights change at step {step}, but {self.shuffle} with "
                    f"global_batch_size={self.batch_size(0)} mixes rounds of {length} steps, and a "
                    f"stage must begin with a round. Use step {before} or {before + length}."
                )

    def describe_sources(self) -> str:
        return f"{super().describe_sources()}, in rounds of {self.steps_per_round:,} steps"

    def next_stage_start(self, step: int) -> int:
        return -(-step // self.steps_per_round) * self.steps_per_round

    # Which position of the interleaving stands in which row.

    def _interleaved_positions(self, step: int, count: int, slots: Ints) -> Ints:
        whole = max(0, min(count, self._whole_steps - step))
        steps = step + np.arange(whole, dtype=np.int64)[:, np.newaxis]
        rounds, in_round = np.divmod(steps, self.steps_per_round)
        lanes, in_lane = np.divmod(slots, self._lane_width)
        turns = in_round * self._lane_width + in_lane
        keys = self._run_keys(rounds, lanes)
        positions = self.positions(step, count, slots).reshape(count, len(slots))
        for run_length, part in runs(self._run_length(rounds[:, 0])):
            mixed = permute(turns[part].ravel(), run_length, keys[part].ravel())
            run_starts = rounds[part] * self._round_slots + lanes * run_length
            positions[part] = run_starts + mixed.reshape(run_starts.shape)
        return positions.ravel()

    def _run_length(self, rounds: Ints | int) -> Any:
        """Returns how many positions each lane has in a round."""
        steps_left = self._whole_steps - rounds * self.steps_per_round
        return np.minimum(steps_left, self.steps_per_round) * self._lane_width

    def _place_of_position(self, position: int) -> tuple[int, int]:
        if position >= self.schedule.position(self._whole_steps):
            return self.schedule.place(position)
        number, in_round = divmod(position, self._round_slots)
        run_length = int(self._run_length(number))
        lane, mixed = divmod(in_round, run_length)
        key = self._run_keys(number, lane)
        (turn,) = permute(np.array([mixed]), run_length, key, inverse=True).tolist()
        steps, in_lane = divmod(turn, self._lane_width)
        return number * self.steps_per_round + steps, lane * self._lane_width + in_lane

    def _run_keys(self, rounds: Ints | int, lanes: Ints | int) -> UInt64s:
        return derive(epoch_keys(self.seed, Purpose.BLOCKS, rounds), lanes)

    def counts_before(self, step: int) -> list[int]:
        """Within a round, this looks at each row since the round began."""
        round_start = step if step >= self._whole_steps else step - step % self.steps_per_round
        counts = np.array(super().counts_before(round_start))
        slots = np.arange(self.schedule.size(0))
        at_once = max(1, _ROWS_COUNTED_AT_ONCE // len(slots))
        for first in range(round_start, step, at_once):
            positions = self._interleaved_positions(first, min(at_once, step - first), slots)
            sources, _ = self._interleave(first, positions.reshape(-1, len(slots)))
            counts += np.bincount(sources, minlength=len(counts))
        return list(counts.tolist())

    # A source's epoch: its whole blocks in a permuted order and then the rest, from some slot on.

    def _indices_at(self, sources: Ints, epochs: Ints, offsets: Ints) -> Ints:
        sizes = self._sizes[sources]
        block_sizes = self._block_sizes[sources]
        block_counts = sizes // block_sizes
        keys, first_indices, first_slots = self._epoch_draws(sources, epochs)
        blocks, within = np.divmod((offsets + first_slots) % sizes, block_sizes)
        is_whole = blocks < block_counts
        blocks[is_whole] = permute_each(blocks[is_whole], block_counts[is_whole], keys[is_whole])
        indices: Ints = (blocks * block_sizes + within + first_indices) % sizes
        return indices

    def _offset_of(self, source: int, epoch: int, index: int) -> int:
        size = int(self._sizes[source])
        block_size = int(self._block_sizes[source])
        key, first_index, first_slot = self._epoch_draws(np.array([source]), np.array([epoch]))
        block, within = divmod((index - int(first_index[0])) % size, block_size)
        if block < size // block_size:
            (block,) = permute(np.array([block]), size // block_size, key, inverse=True).tolist()
        return (block * block_size + within - int(first_slot[0])) % size

    def _epoch_draws(self, sources: Ints, epochs: Ints) -> tuple[UInt64s, Ints, Ints]:
        """Returns the key that permutes an epoch's blocks, their first index, and the first slot.

        From slot 0 on, sources of equal weight would all begin their blocks in the same lane, whose
        host would make twice the requests.
        """
        keys = epoch_keys(self.source_seeds[sources], Purpose.BLOCKS, epochs)
        sizes = self._sizes[sources].astype(np.uint64)
        first_indices = (derive(keys, 1) % sizes).astype(np.int64)
        first_slots = (derive(keys, 2) % sizes).astype(np.int64)
        return derive(keys, 0), first_indices, first_slots

    def windows(self, slots: Ints, microbatches: int | None) -> Windows:
        assert isinstance(self.shuffle, BlockShuffle)
        lanes = HostLanes(self.shuffle, self.schedule.size(0), slots, microbatches)
        return _RoundWindows(self, lanes, len(slots))

    def state_codec(self, sources: Sequence[Described]) -> StateCodec:
        return _RoundCodec(self, sources)


class _RoundWindows:
    """The `Windows` of a host: what its lanes hold in each round. A key is `(round,)`."""

    def __init__(self, plan: RoundPlan, lanes: HostLanes, width: int) -> None:
        self._plan = plan
        self._lanes = lanes
        self._width = width
        self._end = MAX_POSITIONS if plan.num_steps is None else plan.num_steps
        self.size = min(plan.steps_per_round, self._end) * len(lanes.rows)

    def mean_bytes(self, example_bytes: Sequence[float]) -> float:
        by_name = dict(zip(self._plan.names, example_bytes, strict=True))
        means = []
        for ratios in self._plan.stages.values:
            total = sum(ratios.values())
            means.append(sum(weight / total * by_name[name] for name, weight in ratios.items()))
        return float(max(means))

    def group(self, step: int, count: int, places: Ints) -> Iterator[tuple[WindowKey, Ints]]:
        rounds = (step + places // self._width) // self._plan.steps_per_round
        return (((number,), places[run]) for number, run in runs(rounds))

    def contents(self, key: WindowKey) -> Cells:
        first = key[0] * self._plan.steps_per_round
        count = min(self._plan.steps_per_round, self._end - first)
        return self._plan.cells(first, count, self._lanes.rows)

    def after(self, key: WindowKey) -> WindowKey | None:
        following = key[0] + 1
        return (following,) if following * self._plan.steps_per_round < self._end else None

    def fitting_shuffle(self, max_size: float) -> BlockShuffle | None:
        # No round is shorter than a step.
        return self._lanes.fitting_shuffle(max_size) if max_size >= len(self._lanes.rows) else None


class _RoundCodec(MixtureCodec):
    """No stage begins within a round, so the stages before a step decide all of its round."""

    def settings(self, before: int | None = None) -> State:
        return {**super().settings(before), "rounds": VERSION}

    def check(self, saved: State, step: int) -> None:
        state.require(saved, ["global_batch_size", "shuffle"])
        # First, since a BlockShuffle's defaults follow from the batch size.
        self.check_schedule(saved, step)
        state.refuse_difference("shuffle", saved["shuffle"], self.settings(before=0)["shuffle"])
        state.check_version("mixture's BlockShuffle", saved.get("rounds"), VERSION)
        super().check(saved, step)
