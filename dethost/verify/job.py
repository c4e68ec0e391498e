"""A job as the commands describe it, and what each of its hosts would do."""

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
        dropped: The examples of its share that a partial last batch leaves out.
    """

    share: Sequence[Part]
    rows: range
    examples: int
    batches: int
    dropped: int
    filler: int


@dataclasses.dataclass(frozen=True)
class Job:
    """With a `policy`, host shares as `create_dataset` batches them. Without, the Loader."""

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
        return sum(part.size for part in self.parts)

    @property
    def plan(self) -> Plan:
        return Plan(
            self.size,
            global_batch_size=self.batch_size,
            seed=self.seed,
            shuffle=self.block_shuffle or self.seed is not None,
            num_epochs=self.epochs,
            last_batch=self.last_batch,
        )

    @property
    def loader_settings(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "global_batch_size": self.batch_size,
            "seed": plan.seed,
            "shuffle": plan.shuffle,
            "num_epochs": plan.num_epochs,
            "last_batch": plan.last_batch,
        }

    def index_of(self, part: Part) -> int:
        """Returns the index at which a run of the spec's examples begins."""
        start = 0
        for within in self.parts:
            if (
                part.split == within.split
                and within.start <= part.start <= part.stop <= within.stop
            ):
                break
            start += within.size
        return start + part.start - within.start

    def cut(self, host_count: int) -> Cut:
        assert self.policy is not None
        return Cut(self.parts, host_count, self.policy)

    def loads(self, host_count: int) -> list[HostLoad]:
        if self.batch_size % host_count:
            raise ArgumentError(arguments.indivisible(self.batch_size, host_count, "hosts"))
        return (self._share_loads if self.policy else self._row_loads)(host_count)

    def _share_loads(self, host_count: int) -> list[HostLoad]:
        cut, width = self.cut(host_count), self.batch_size // host_count
        planned = [(hosts, size * self.epochs) for hosts, size in share_sizes([cut])]
        loads = []
        for host in range(host_count):
            share = cut.share(host)
            own = sum(part.size for part in share) * self.epochs
            batches = batch_count(own, width, whole_only=True)
            if self.policy is RemainderOptions.PAD:
                batches = counts.padded_count(counts.Supply(own, planned), width, "auto")
            real = min(own, batches * width)
            loads.append(
                HostLoad(share, range(0), real, batches, own - real, batches * width - real)
            )
        return loads

    def _row_loads(self, host_count: int) -> list[HostLoad]:
        steps = self.plan.num_steps or 0
        passes = 1 if self.last_batch == "carry" else self.epochs
        whole, left = divmod(self.size * self.epochs // passes, self.batch_size)
        left *= self.last_batch != "drop"
        loads = []
        for host in range(host_count):
            rows = host_rows(self.batch_size, host, host_count)
            real = passes * (whole * len(rows) + len(range(rows.start, min(rows.stop, left))))
            loads.append(HostLoad((), rows, real, steps, 0, steps * len(rows) - real))
        return loads
