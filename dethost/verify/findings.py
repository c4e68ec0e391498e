"""What checks return."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

_LISTED = 8


class Finding(NamedTuple):
    """A fault, with the hosts and examples concerned, and how to mend it."""

    kind: str
    message: str
    hint: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} {self.hint}"


@dataclasses.dataclass
class Report:
    """Findings, what was looked at to get them, and things worth knowing that are no fault."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    checked: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def add(self, other: "Report") -> None:
        self.findings += other.findings
        self.checked += other.checked
        self.notes += other.notes


def listed(items: Iterable[object]) -> str:
    """Lists the first few items.

    >>> listed(range(10))
    '0, 1, 2, 3, 4, 5, 6, 7 and 2 more'
    """
    texts = list(map(str, items))
    rest = len(texts) - _LISTED
    return ", ".join(texts[:_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def folded(numbers: Iterable[int]) -> str:
    """Lists numbers, with runs as ranges.

    >>> folded([0, 1, 2, 5])
    '0-2, 5'
    """
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return listed(first if first == last else f"{first}-{last}" for first, last in runs)


def named_hosts(hosts: Iterable[int]) -> str:
    distinct = set(hosts)
    return f"host{'s' * (len(distinct) > 1)} {folded(distinct)}"


def unequal_counts(counts: Iterable[int], hint: str) -> list[Finding]:
    """Checks that hosts 0, 1, ... have the same number of batches."""
    hosts: dict[int, list[int]] = {}
    for host, count in enumerate(counts):
        hosts.setdefault(count, []).append(host)
    if len(hosts) <= 1:
        return []
    found = listed(f"{count} on {named_hosts(own)}" for count, own in hosts.items())
    message = f"The hosts yield unequal numbers of batches ({found}), so a job would hang."
    return [Finding("unequal batch counts", message, hint)]
