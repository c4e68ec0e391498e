"""A shuffle of blocks, for storage where a seek is dear."""

import dataclasses
import math

import numpy as np

from dethost.errors import ArgumentError
from dethost.planning.permutation import derive, permute
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.util import arguments
from dethost.util.vectors import Ints, ranges_up_to

_HOSTS_SERVED = 64
_BLOCK_SIZE = 128
_BLOCKS_IN_PLAY = 256
_SMALLEST_WINDOW = 4


@dataclasses.dataclass(frozen=True)
class BlockShuffle:
    """A value for `shuffle=` under which a host reads long runs of consecutive examples.

    Each epoch permutes the blocks and cuts their sequence into lanes. A lane feeds a fixed run
    of rows in every batch, from a window of its blocks at a time. The batches are still the
    same on any number of hosts.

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

    def resolved(self, global_batch_size: int) -> "BlockShuffle":
        """Returns this shuffle with its defaults filled in."""
        host_counts = (n for n in range(1, _HOSTS_SERVED + 1) if global_batch_size % n == 0)
        lanes = self.lanes or math.lcm(*host_counts)
        if global_batch_size % lanes:
            raise ArgumentError(
                f"lanes={lanes} must divide global_batch_size={global_batch_size}. "
                f"Use {arguments.either(arguments.divisors_near(global_batch_size, lanes))}."
            )
        window = self.window or max(_SMALLEST_WINDOW, -(-_BLOCKS_IN_PLAY // lanes))
        return BlockShuffle(self.block_size or _BLOCK_SIZE, window, lanes)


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
        self._size, self._batch_size, self._first_row = size, batch_size, first_row
        self._block = shuffle.block_size
        self._span = shuffle.block_size * shuffle.window
        self.width = batch_size // shuffle.lanes
        keys = derive(epoch_keys(seed, Purpose.BLOCKS, epoch), np.arange(3))
        self._block_key, self._window_key = keys[0:1], keys[1:2]
        self._rotation = int(keys[2]) % size
        self._blocks = -(-size // self._block)
        self._missing = self._blocks * self._block - size
        last = permute(np.array([self._blocks - 1]), self._blocks, self._block_key, inverse=True)
        self._after_short_block = (int(last[0]) + 1) * self._block - self._missing
        lanes = np.arange(shuffle.lanes)
        self._turns_before = self._turns(lanes, first_row)
        self._lengths = self._turns(lanes, first_row + length) - self._turns_before
        self._starts = np.concatenate([[0], self._lengths.cumsum()])

    def _turns(self, lanes: Ints, rows: Ints | int) -> Ints:
        """Counts each lane's rows among the first `rows` of a run of batches."""
        batches, rest = np.divmod(rows, self._batch_size)
        turns: Ints = batches * self.width + np.clip(rest - lanes * self.width, 0, self.width)
        return turns

    def _lanes_and_turns(self, offsets: Ints) -> tuple[Ints, Ints]:
        rows = offsets + self._first_row
        lanes = rows % self._batch_size // self.width
        return lanes, self._turns(lanes, rows) - self._turns_before[lanes]

    def indices(self, offsets: Ints) -> Ints:
        lanes, turns = self._lanes_and_turns(offsets)
        return self._at_slots(self._starts[lanes] + self._mix(lanes, turns, inverse=False))

    def windows(self, offsets: Ints) -> Ints:
        """Returns which of its lane's windows each position draws from."""
        return self._lanes_and_turns(offsets)[1] // self._span

    @property
    def window_count(self) -> int:
        return -(-int(self._lengths.max()) // self._span)

    def window_indices(self, lanes: Ints, window: int) -> Ints:
        """Returns, in ascending order, all that this window holds in these lanes."""
        firsts = self._starts[lanes] + window * self._span
        stops = np.minimum(firsts + self._span, self._starts[lanes + 1])
        slots = np.concatenate([np.arange(*run) for run in zip(firsts, stops, strict=True)])
        return np.sort(self._at_slots(slots))

    def window_indices_of_rows(self, rows: Ints, window: int) -> Ints:
        """Returns, in ascending order, what this window gives to these rows alone."""
        lanes = np.unique(rows // self.width)
        counts = np.clip(self._lengths[lanes] - window * self._span, 0, self._span)
        lanes, turns = lanes.repeat(counts), window * self._span + ranges_up_to(counts)
        own = np.isin(lanes * self.width + (turns + self._turns_before[lanes]) % self.width, rows)
        mixed = self._mix(lanes[own], turns[own], inverse=False)
        return np.sort(self._at_slots(self._starts[lanes[own]] + mixed))

    def offset_of(self, index: int) -> int | None:
        block, within = divmod((index - self._rotation) % self._size, self._block)
        place = permute(np.array([block]), self._blocks, self._block_key, inverse=True)
        slot = int(place[0]) * self._block + within
        slot -= self._missing if slot >= self._after_short_block else 0
        if slot >= self._starts[-1]:
            return None
        lane = int(np.searchsorted(self._starts, slot, "right")) - 1
        turn = self._mix(np.array([lane]), slot - self._starts[[lane]], inverse=True)[0]
        batches, within = divmod(int(turn + self._turns_before[lane]), self.width)
        return batches * self._batch_size + lane * self.width + within - self._first_row

    def _mix(self, lanes: Ints, turns: Ints, *, inverse: bool) -> Ints:
        windows, within = np.divmod(turns, self._span)
        sizes = np.minimum(self._span, self._lengths[lanes] - windows * self._span)
        keys = derive(derive(self._window_key, lanes), windows)
        for size in np.unique(sizes):
            alike = sizes == size
            within[alike] = permute(within[alike], int(size), keys[alike], inverse=inverse)
        mixed: Ints = windows * self._span + within
        return mixed

    def _at_slots(self, slots: Ints) -> Ints:
        padded = slots + self._missing * (slots >= self._after_short_block)
        places, within = np.divmod(padded, self._block)
        blocks = permute(places, self._blocks, self._block_key)
        indices: Ints = (blocks * self._block + within + self._rotation) % self._size
        return indices
