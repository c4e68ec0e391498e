"""A job as the commands' flags describe it, and what each of its hosts would do."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from dethost.errors import ArgumentError
from dethost.factory import counts
from dethost.formats.tfds import Catalog
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.plan import Plan, host_rows
from dethost.planning.shares import Cut, Part, RemainderOptions, batch_count, share_sizes
from dethost.util import arguments


class HostLoad(NamedTuple):
    """One host's planned work over all epochs.

    Attributes:
        share: Its examples, under host shares.
        rows: Its rows of each global batch, under the Loader.
        examples: The real rows of its batches.
        batches: The number of its batches.
        dropped: The examples of its share that a partial last batch leaves out.
        filler: The rows of its batches that hold no example.
    """

    share: Sequence[Part]
    rows: range
    examples: int
    batches: int
    dropped: int
    filler: int


@dataclasses.dataclass(frozen=True)
class Job:
    """A finite run over some ranges of a TFDS dataset, on any number of hosts.

    Attributes:
        catalog: The dataset, or None if only its size is known.
        parts: The ranges that the split spec names.
        batch_size: The global batch size.
        seed: None means stored order.
        policy: With one, the job uses host shares and `create_dataset`. Without, the Loader.
        last_batch: For the Loader alone, as is `block_shuffle`.
    """

    catalog: Catalog | None
    parts: tuple[Part, ...]
    batch_size: int
    seed: int | None = None
    epochs: int = 1
    policy: RemainderOptions | None = None
    last_batch: str = "carry"
    block_shuffle: BlockShuffle | None = None
    index_dir: str | None = None

    @property
    def size(self) -> int:
        """The number of examples in one epoch."""
        return sum(part.size for part in self.parts)

    @property
    def loader_settings(self) -> dict[str, Any]:
        """The arguments that give a `Loader` or a `Plan` this job's order."""
        return {
            "global_batch_size": self.batch_size,
            "seed": self.seed,
            "shuffle": self.block_shuffle or self.seed is not None,
            "num_epochs": self.epochs,
            "last_batch": self.last_batch,
        }

    @property
    def plan(self) -> Plan:
        return Plan(self.size, **self.loader_settings)

    def index_of(self, part: Part) -> int:
        """Returns the index of the first example of a range that lies within one of `parts`."""
        start = 0
        for outer in self.parts:
            if part.split == outer.split and outer.start <= part.start <= part.stop <= outer.stop:
                break
            start += outer.size
        return start + part.start - outer.start

    def cut(self, host_count: int) -> Cut:
        """Divides the examples into host shares."""
        assert self.policy is not None
        return Cut(self.parts, host_count, self.policy)

    def loads(self, host_count: int) -> list[HostLoad]:
        """Returns the work of hosts 0, 1, ..."""
        if self.batch_size % host_count:
            raise ArgumentError(arguments.indivisible_message(self.batch_size, host_count, "hosts"))
        return self._share_loads(host_count) if self.policy else self._row_loads(host_count)

    def _share_loads(self, host_count: int) -> list[HostLoad]:
        cut = self.cut(host_count)
        host_batch_size = self.batch_size // host_count
        planned = [(hosts, size * self.epochs) for hosts, size in share_sizes([cut])]
        loads = []
        for host in range(host_count):
            share = cut.share(host)
            supplied = sum(part.size for part in share) * self.epochs
            if self.policy is RemainderOptions.PAD:
                supply = counts.Supply(supplied, planned)
                batches = counts.padded_count(supply, host_batch_size, "auto")
            else:
                batches = batch_count(supplied, host_batch_size, whole_only=True)
            capacity = batches * host_batch_size
            real = min(supplied, capacity)
            loads.append(HostLoad(share, range(0), real, batches, supplied - real, capacity - real))
        return loads

    def _row_loads(self, host_count: int) -> list[HostLoad]:
        steps = self.plan.num_steps or 0
        # A pass ends with a partial batch. Under "carry", all epochs together are one pass.
        passes = 1 if self.last_batch == "carry" else self.epochs
        full_batches, partial_rows = divmod(self.size * self.epochs // passes, self.batch_size)
        if self.last_batch == "drop":
            partial_rows = 0
        loads = []
        for host in range(host_count):
            rows = host_rows(self.batch_size, host, host_count)
            in_partial_batch = len(range(rows.start, min(rows.stop, partial_rows)))
            real = passes * (full_batches * len(rows) + in_partial_batch)
            loads.append(HostLoad((), rows, real, steps, 0, steps * len(rows) - real))
        return loads
