"""How the examples of a split are divided among hosts."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dethost.util import arguments


class RemainderOptions(enum.Enum):
    """What becomes of the examples left over when a split is divided among hosts.

    Wherever one is expected, its value works too: `"drop"`, `"balance"`, `"first"` or `"pad"`.
    `RemainderOptions(n)` also takes clu's numbers 0, 1 and 2.

    Attributes:
        DROP: No host reads them, so all shares are equal.
        BALANCE_ON_PROCESSES: The first hosts read one more each.
        ON_FIRST_PROCESS: Host 0 reads them all.
        PAD: Shares differ by at most one, and `create_dataset` fills every host up to the
            same batch count, with a mask.
    """

    DROP = "drop"
    BALANCE_ON_PROCESSES = "balance"
    ON_FIRST_PROCESS = "first"
    PAD = "pad"

    @classmethod
    def _missing_(cls, value: object) -> "RemainderOptions | None":
        for number, option in enumerate([cls.DROP, cls.BALANCE_ON_PROCESSES, cls.ON_FIRST_PROCESS]):
            if number == value:
                return option
        return None


POLICIES = tuple(option.value for option in RemainderOptions)


def as_policy(value: Any) -> RemainderOptions:
    """Reads a policy from its value, its name, or another library's member of that name."""
    name = value.name if isinstance(value, enum.Enum) else value
    if isinstance(name, str) and name.upper() in RemainderOptions.__members__:
        return RemainderOptions[name.upper()]
    return RemainderOptions(arguments.choice("remainder_options", name, POLICIES))


class Part(NamedTuple):
    """A run of consecutive examples of one split."""

    split: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"{self.split}[{self.start}:{self.stop}]"


def describe(parts: Sequence[Part]) -> str:
    """Returns the parts as a TFDS split string."""
    return "+".join(map(str, parts))


def overlaps(parts: Sequence[Part]) -> list[Part]:
    """Returns the runs of examples that `parts` name more than once."""
    found = []
    reached: dict[str, int] = {}
    for part in sorted(parts):
        shared = part._replace(stop=min(part.stop, reached.get(part.split, 0)))
        if shared.size > 0:
            found.append(shared)
        reached[part.split] = max(part.stop, reached.get(part.split, 0))
    return found


def slice_parts(parts: Sequence[Part], start: int, stop: int) -> Iterator[Part]:
    """Yields examples `start` to `stop` of the parts laid end to end."""
    for part in parts:
        low = max(start, 0)
        high = min(stop, part.size)
        if low < high:
            yield Part(part.split, part.start + low, part.start + high)
        start -= part.size
        stop -= part.size


@dataclasses.dataclass(frozen=True)
class Cut:
    """The shares of all hosts. Any one of them is worked out without the others.

    >>> cut = Cut((Part("test", 0, 10),), 4, RemainderOptions.BALANCE_ON_PROCESSES)
    >>> [describe(cut.share(host_id)) for host_id in range(4)]
    ['test[0:3]', 'test[3:6]', 'test[6:8]', 'test[8:10]']
    """

    parts: tuple[Part, ...]
    host_count: int
    policy: RemainderOptions

    @property
    def total(self) -> int:
        return sum(part.size for part in self.parts)

    def share(self, host_id: int) -> list[Part]:
        """Returns a host's examples. `PAD` divides the parts' whole, and the others each part."""
        if self.policy is RemainderOptions.PAD:
            pieces = slice_parts(self.parts, *self._bounds(self.total, host_id))
            return list(pieces) or [Part(self.parts[0].split, 0, 0)]
        share = []
        for part in self.parts:
            start, stop = self._bounds(part.size, host_id)
            share.append(Part(part.split, part.start + start, part.start + stop))
        return share

    def size(self, host_id: int) -> int:
        """Returns the number of a host's examples."""
        return sum(part.size for part in self.share(host_id))

    def size_changes(self) -> set[int]:
        """Returns the hosts whose share may differ in size from that of the host before."""
        sizes = [self.total, *(part.size for part in self.parts)]
        return {1 % self.host_count, *(size % self.host_count for size in sizes)}

    def _bounds(self, size: int, host_id: int) -> tuple[int, int]:
        each, remainder = divmod(size, self.host_count)

        def start(host: int) -> int:
            if self.policy is RemainderOptions.DROP:
                return host * each
            if self.policy is RemainderOptions.ON_FIRST_PROCESS:
                return host * each + (remainder if host else 0)
            return host * each + min(host, remainder)

        return start(host_id), start(host_id + 1)


def share_sizes(cuts: Sequence[Cut]) -> list[tuple[range, int]]:
    """Returns runs of hosts, each with the size of its shares of all `cuts` together."""
    bounds = {0, cuts[0].host_count}
    for cut in cuts:
        bounds |= cut.size_changes()
    runs: list[tuple[range, int]] = []
    for start, stop in itertools.pairwise(sorted(bounds)):
        size = sum(cut.size(start) for cut in cuts)
        if runs and runs[-1][1] == size:
            earlier_hosts, _ = runs.pop()
            runs.append((range(earlier_hosts.start, stop), size))
        else:
            runs.append((range(start, stop), size))
    return runs


def batch_count(examples: int, batch_size: int, *, whole_only: bool = False) -> int:
    """Returns how many batches the examples make, with or without a partial last one."""
    return examples // batch_size if whole_only else -(-examples // batch_size)


def describe_hosts(hosts: range) -> str:
    """Names a run of hosts for a message, as in "hosts 0-3"."""
    return f"host {hosts.start}" if len(hosts) == 1 else f"hosts {hosts.start}-{hosts.stop - 1}"
