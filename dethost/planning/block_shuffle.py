"""A shuffle of blocks, for storage where a seek is expensive."""

import dataclasses
import math

import numpy as np

from dethost.errors import ArgumentError
from dethost.planning.permutation import derive, permute
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.util import arguments
from dethost.util.vectors import Ints, concatenated_ranges

# The defaults, as the docstring of BlockShuffle describes them.
_MAX_HOST_COUNT = 64
_BLOCK_SIZE = 128
_BLOCKS_MIXED = 256
_MIN_WINDOW = 4


@dataclasses.dataclass(frozen=True)
class BlockShuffle:
    """A value for `shuffle=` under which a host reads long runs of consecutive examples.

    Each epoch permutes the blocks and cuts their sequence into lanes. A lane feeds a fixed run
    of rows in every batch, from a window of its blocks at a time. The batches are still the
    same on any number of hosts.

    In a `Mixture`, a lane's window of about `block_size * window` examples has its share of every
    source. The steps that take one window are a *round*, and weights change only between rounds.

    >>> BlockShuffle().resolved(256)
    BlockShuffle(block_size=128, window=4, lanes=64)

    Attributes:
        block_size: The consecutive examples in a block. By default, 128.
        window: The blocks that a lane mixes at a time. By default, enough for all lanes together
            to mix 256, and at least 4.
        lanes: The number of lanes, which must divide the global batch size. If the host count
            divides it, no two hosts fetch the same example. By default, the smallest number for
            which that holds on every possible host count up to 64.
    """

    block_size: int | None = None
    window: int | None = None
    lanes: int | None = None

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            checked = arguments.optional_integer(
                name, value, least=1, most=arguments.MAX_BATCH_SIZE
            )
            object.__setattr__(self, name, checked)

    def resolved(self, global_batch_size: int, repeats: int = 1) -> "BlockShuffle":
        """Returns this shuffle with its defaults filled in."""
        examples = global_batch_size // repeats
        host_counts = (n for n in range(1, _MAX_HOST_COUNT + 1) if examples % n == 0)
        lanes = self.lanes or math.lcm(*host_counts)
        if examples % lanes:
            divided = f" / {repeats=}" if repeats > 1 else ""
            raise ArgumentError(
                f"lanes={lanes} must divide global_batch_size={global_batch_size}{divided}. "
                f"Use {arguments.join_with_or(arguments.divisors_near(examples, lanes))}."
            )
        window = self.window or max(_MIN_WINDOW, -(-_BLOCKS_MIXED // lanes))
        return BlockShuffle(self.block_size or _BLOCK_SIZE, window, lanes)


class HostLanes:
    """What a host that makes some rows reads of a resolved shuffle's lanes.

    Attributes:
        numbers: The lanes in which it has rows.
        is_whole: Whether it reads all of those. Microbatches can give every host a part of every
            lane, and it then reads only that part.
        rows: The rows whose examples it reads.
        count: How many lanes those rows amount to.
    """

    def __init__(
        self, shuffle: BlockShuffle, batch_size: int, rows: Ints, microbatches: int | None
    ) -> None:
        assert shuffle.block_size and shuffle.lanes
        self._block_size = shuffle.block_size
        self._lane_count = shuffle.lanes
        width = batch_size // shuffle.lanes
        self.numbers = np.unique(rows // width)
        of_lanes = (self.numbers[:, np.newaxis] * width + np.arange(width)).ravel()
        self.rows = np.unique(rows) if microbatches else of_lanes
        self.is_whole = len(self.rows) == len(of_lanes)
        self.count = len(self.rows) / width

    def fitting_shuffle(self, max_size: float) -> BlockShuffle | None:
        """Suggests a shuffle under which these lanes' windows hold at most so many examples."""
        in_a_lane = int(max_size / self.count)
        if not in_a_lane:
            return None
        block_size = min(self._block_size, in_a_lane)
        return BlockShuffle(block_size, in_a_lane // block_size, self._lane_count)


class BlockEpoch:
    """The order of one epoch under a `BlockShuffle`.

    An *offset* counts the epoch's positions, a *turn* counts those of one lane, and a *slot* is
    a place in the sequence of permuted blocks, of which each lane has one run.
    """

    def __init__(
        self,
        shuffle: BlockShuffle,
        *,
        size: int,
        batch_size: int,
        seed: int,
        epoch: int,
        first_row: int,
        length: int,
    ) -> None:
        """`length` is the epoch's number of real positions, which begin in row `first_row`."""
        assert shuffle.block_size and shuffle.window and shuffle.lanes
        self._size = size
        self._batch_size = batch_size
        self._first_row = first_row
        self._block_size = shuffle.block_size
        self._window_size = shuffle.block_size * shuffle.window
        self._lane_width = batch_size // shuffle.lanes

        keys = derive(epoch_keys(seed, Purpose.BLOCKS, epoch), np.arange(3))
        self._block_key = keys[0:1]
        self._window_key = keys[1:2]
        # The blocks begin at another index in each epoch.
        self._rotation = int(keys[2]) % size

        self._block_count = -(-size // self._block_size)
        # The last block is short by so many examples, and the slots after it close that gap.
        self._missing = self._block_count * self._block_size - size
        short_block = self._place_of_block(self._block_count - 1)
        self._after_short_block = (short_block + 1) * self._block_size - self._missing

        # For each lane: its rows before the epoch, its rows within it, and its first slot.
        lanes = np.arange(shuffle.lanes)
        self._turns_before = self._turns(lanes, first_row)
        self._lengths = self._turns(lanes, first_row + length) - self._turns_before
        self._starts = np.concatenate([[0], self._lengths.cumsum()])

    def _place_of_block(self, block: int) -> int:
        return int(permute(np.array([block]), self._block_count, self._block_key, inverse=True)[0])

    def _turns(self, lanes: Ints, rows: Ints | int) -> Ints:
        """Counts each lane's rows among the first `rows` of a run of batches."""
        batches, rest = np.divmod(rows, self._batch_size)
        in_last_batch = np.clip(rest - lanes * self._lane_width, 0, self._lane_width)
        turns: Ints = batches * self._lane_width + in_last_batch
        return turns

    def _lanes_and_turns(self, offsets: Ints) -> tuple[Ints, Ints]:
        rows = offsets + self._first_row
        lanes = rows % self._batch_size // self._lane_width
        return lanes, self._turns(lanes, rows) - self._turns_before[lanes]

    def indices(self, offsets: Ints) -> Ints:
        """Returns the example at each of the epoch's positions."""
        lanes, turns = self._lanes_and_turns(offsets)
        return self._at_slots(self._starts[lanes] + self._mix(lanes, turns, inverse=False))

    def windows(self, offsets: Ints) -> Ints:
        """Returns which of its lane's windows each position draws from."""
        return self._lanes_and_turns(offsets)[1] // self._window_size

    @property
    def window_count(self) -> int:
        """The number of windows in the longest lane."""
        return -(-int(self._lengths.max()) // self._window_size)

    def window_indices(self, lanes: Ints, window: int) -> Ints:
        """Returns, in ascending order, all that this window holds in these lanes."""
        firsts = self._starts[lanes] + window * self._window_size
        stops = np.minimum(firsts + self._window_size, self._starts[lanes + 1])
        slots = np.concatenate([np.arange(*run) for run in zip(firsts, stops, strict=True)])
        return np.sort(self._at_slots(slots))

    def window_indices_of_rows(self, rows: Ints, window: int) -> Ints:
        """Returns, in ascending order, what this window gives to these rows alone."""
        lanes = np.unique(rows // self._lane_width)
        counts = np.clip(self._lengths[lanes] - window * self._window_size, 0, self._window_size)
        lanes = lanes.repeat(counts)
        turns = window * self._window_size + concatenated_ranges(counts)
        row_of_turn = (
            lanes * self._lane_width + (turns + self._turns_before[lanes]) % self._lane_width
        )
        is_wanted = np.isin(row_of_turn, rows)
        mixed = self._mix(lanes[is_wanted], turns[is_wanted], inverse=False)
        return np.sort(self._at_slots(self._starts[lanes[is_wanted]] + mixed))

    def offset_of(self, index: int) -> int | None:
        """Inverts `indices`. It is None for an example that the epoch leaves out."""
        block, in_block = divmod((index - self._rotation) % self._size, self._block_size)
        slot = self._place_of_block(block) * self._block_size + in_block
        if slot >= self._after_short_block:
            slot -= self._missing
        if slot >= self._starts[-1]:
            return None
        lane = int(np.searchsorted(self._starts, slot, "right")) - 1
        turn = self._mix(np.array([lane]), slot - self._starts[[lane]], inverse=True)[0]
        batches, in_lane = divmod(int(turn + self._turns_before[lane]), self._lane_width)
        return batches * self._batch_size + lane * self._lane_width + in_lane - self._first_row

    def _mix(self, lanes: Ints, turns: Ints, *, inverse: bool) -> Ints:
        """Permutes each lane's turns within their windows."""
        windows, within = np.divmod(turns, self._window_size)
        sizes = np.minimum(self._window_size, self._lengths[lanes] - windows * self._window_size)
        keys = derive(derive(self._window_key, lanes), windows)
        for size in np.unique(sizes):
            has_size = sizes == size
            within[has_size] = permute(within[has_size], int(size), keys[has_size], inverse=inverse)
        mixed: Ints = windows * self._window_size + within
        return mixed

    def _at_slots(self, slots: Ints) -> Ints:
        """Returns the index of the example in each slot."""
        padded = np.where(slots >= self._after_short_block, slots + self._missing, slots)
        places, within = np.divmod(padded, self._block_size)
        blocks = permute(places, self._block_count, self._block_key)
        indices: Ints = (blocks * self._block_size + within + self._rotation) % self._size
        return indices
