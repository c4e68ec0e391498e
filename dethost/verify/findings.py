"""What checks return, and the phrases that their messages share."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dethost.planning.state import differences
from dethost.util.arguments import format_list


class Finding(NamedTuple):
    """One fault.

    Attributes:
        kind: A short fixed name, such as "overlap", which scripts may match.
        message: What is wrong, with the hosts and examples concerned.
        hint: How to mend it.
    """

    kind: str
    message: str
    hint: str

    def with_prefix(self, prefix: str) -> "Finding":
        return self._replace(message=prefix + self.message)

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} {self.hint}"


@dataclasses.dataclass
class Report:
    """The outcome of some checks, which have passed if there are no findings.

    Attributes:
        findings: The faults.
        checked: A sentence for each thing that was looked at.
        notes: Things worth knowing that are no fault.
    """

    findings: list[Finding] = dataclasses.field(default_factory=list)
    checked: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def add(self, other: "Report") -> None:
        self.findings += other.findings
        self.checked += other.checked
        self.notes += other.notes

    def on_hosts(self, host_count: int) -> "Report":
        """Returns a copy whose findings and notes name the host count at which they arose."""
        prefix = f"On {plural(host_count, 'host')}: "
        findings = [finding.with_prefix(prefix) for finding in self.findings]
        return Report(findings, self.checked, [prefix + note for note in self.notes])


def pipeline_error(message: str, hint: str = "Mend that first.") -> Finding:
    """Returns the finding for a pipeline that failed before it could be checked."""
    return Finding("pipeline error", message, hint)


def check_batch_counts(counts: Iterable[int], hint: str) -> list[Finding]:
    """Checks that hosts 0, 1, ... have the same number of batches."""
    by_host = dict(enumerate(counts))
    if len(set(by_host.values())) <= 1:
        return []
    found = format_by_host(by_host)
    message = f"The hosts yield unequal numbers of batches ({found}), so a job would hang."
    return [Finding("unequal batch counts", message, hint)]


def plural(count: int, noun: str) -> str:
    """Counts a noun.

    >>> plural(1, "host"), plural(2, "host")
    ('1 host', '2 hosts')
    """
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def format_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Lists the places at which two dicts of JSON values differ. It is empty if there are none."""
    return format_list(
        f"{path.removeprefix('/')} was {old:.80} and is {new:.80}"
        for path, old, new in differences("", before, now)
    )


def format_ranges(numbers: Iterable[int]) -> str:
    """Lists numbers, with consecutive ones as ranges.

    >>> format_ranges([0, 1, 2, 5])
    '0-2, 5'
    """
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return format_list(first if first == last else f"{first}-{last}" for first, last in runs)


def format_hosts(hosts: Iterable[int]) -> str:
    distinct = set(hosts)
    noun = "hosts" if len(distinct) > 1 else "host"
    return f"{noun} {format_ranges(distinct)}"


def format_by_host(values: Mapping[int, object]) -> str:
    """Lists each value with the hosts that have it.

    >>> format_by_host({0: 6, 1: 5, 2: 5})
    '6 on host 0, 5 on hosts 1-2'
    """
    hosts_with = collections.defaultdict(list)
    for host, value in values.items():
        hosts_with[value].append(host)
    return format_list(f"{value} on {format_hosts(hosts)}" for value, hosts in hosts_with.items())
