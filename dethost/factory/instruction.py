"""Read instructions that remember every host's share. Importing this module imports TFDS."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from dethost.formats import tfds_splits
from dethost.planning.shares import Cut, Part, RemainderOptions, share_sizes
from dethost.util import lazy

lazy.require("tensorflow_datasets", "Reading a TFDS split in host shares")
core_splits: Any = lazy.load("tensorflow_datasets.core.splits")


class HostShare(core_splits.AbstractSplit):  # type: ignore[misc]
    """One host's share, as an instruction that TFDS accepts.

    It acts and compares as the plain instruction does, and also carries the `cut` of the split
    into all hosts' shares.
    """

    cut: Cut
    host_id: int

    def __init__(self, cut: Cut, host_id: int) -> None:
        # TFDS's `ReadInstruction`, which a subclass mixes in, is frozen.
        self.__dict__.update(cut=cut, host_id=host_id)

    @property
    def plain(self) -> Any:
        """The same ranges as an ordinary TFDS instruction."""
        return plain_instruction(self.cut.share(self.host_id))

    def to_absolute(self, split_infos: Any) -> Any:
        return self.plain.to_absolute(split_infos)

    def __repr__(self) -> str:
        return repr(self.plain)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, HostShare):
            other = other.plain
        return bool(self.plain == other)

    def __hash__(self) -> int:
        return hash(self.plain)


class _SingleRange(HostShare, core_splits.ReadInstruction):  # type: ignore[misc]
    """A share of one range is also a `ReadInstruction`, with `from_` and `to`."""

    def __init__(self, cut: Cut, host_id: int) -> None:
        super().__init__(cut, host_id)
        self.__dict__.update(dataclasses.asdict(self.plain))


def host_share(cut: Cut, host_id: int) -> HostShare:
    """Returns the instruction for one host's share of a cut."""
    if len(cut.share(host_id)) == 1:
        return _SingleRange(cut, host_id)
    return HostShare(cut, host_id)


def plain_instruction(parts: Sequence[Part]) -> Any:
    """Returns the ordinary TFDS instruction that reads these parts in order."""
    return functools.reduce(operator.add, map(tfds_splits.instruction_for, parts))


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    """What a split says about the shares of all hosts.

    Attributes:
        cuts: The cuts behind the split. Empty unless the planner made every term of it, for
            one and the same host.
        host_id: The host that they were made for.
        pads: Whether any term was planned under the pad policy.
    """

    cuts: tuple[Cut, ...] = ()
    host_id: int = 0
    pads: bool = False

    @classmethod
    def of(cls, split: Any) -> "SplitPlan":
        """Reads the plan from any split, which may be a sum of several."""
        terms = list(_terms(split))
        shares = [term for term in terms if isinstance(term, HostShare)]
        pads = any(share.cut.policy is RemainderOptions.PAD for share in shares)
        hosts = {(share.host_id, share.cut.host_count) for share in shares}
        if len(shares) < len(terms) or len(hosts) > 1:
            return cls(pads=pads)
        return cls(tuple(share.cut for share in shares), shares[0].host_id, pads)

    @property
    def sizes(self) -> list[tuple[range, int]]:
        """Runs of hosts, with the number of examples that each host of the run has."""
        return share_sizes(self.cuts) if self.cuts else []

    @property
    def host_parts(self) -> list[Part]:
        """What this host reads."""
        return [part for cut in self.cuts for part in cut.share(self.host_id)]

    @property
    def all_parts(self) -> list[Part]:
        """What was divided among the hosts."""
        return [part for cut in self.cuts for part in cut.parts]

    @property
    def whole_split(self) -> Any:
        """`all_parts` as a TFDS instruction."""
        return plain_instruction(self.all_parts)


def _terms(split: Any) -> Iterator[Any]:
    """Yields the terms of a sum of splits."""
    if isinstance(split, core_splits.AbstractSplit) and hasattr(split, "left"):
        yield from _terms(split.left)
        yield from _terms(split.right)
    else:
        yield split
