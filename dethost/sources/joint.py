"""Several sources of one kind, read as one, so that a read's fixed costs are paid once."""

from collections.abc import Hashable, Sequence

import numpy as np

from dethost.sources.reader import Reader
from dethost.util.vectors import Ints

_NO_INDICES = np.zeros(0, np.int64)


def kin_of(reader: Reader) -> Hashable | None:
    return reader.underlying(_NO_INDICES)[0].kin if len(reader) else None


class Joint:
    """It is only a shortcut: where a read fails, the sources themselves must tell why."""

    def __init__(self, reader: Reader, members: Sequence[Reader], firsts: Ints) -> None:
        self.reader, self._members, self._firsts = reader, members, firsts

    @classmethod
    def of(cls, members: Sequence[Reader]) -> "Joint | None":
        """Takes readers of one kin."""
        parts = [member.underlying(_NO_INDICES)[0] for member in members]
        if (whole := parts[0].joined(parts)) is None:
            return None
        return cls(whole, members, np.cumsum([0, *map(len, parts)]))

    def indices(self, member: int, indices: Ints) -> Ints:
        """Turns a member's indices into those of `reader`."""
        own: Ints = self._members[member].underlying(indices)[1] + self._firsts[member]
        return own
