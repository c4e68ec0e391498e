"""Checks of host shares, by sweeping over their ranges rather than by the planner's formulas."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from dethost.planning.shares import Part, RemainderOptions
from dethost.verify.findings import Finding, Report, listed, named_hosts, unequal_counts
from dethost.verify.job import HostLoad, Job

_PAD = "Use --remainder pad (remainder_options='pad')."


def _readers(
    whole: Sequence[Part], shares: Sequence[Sequence[Part]]
) -> Iterator[tuple[Part, bool, list[int]]]:
    """Cuts the splits wherever a range begins or ends.

    Yields each piece, whether the spec names it, and the hosts that read it.
    """
    changes = collections.defaultdict(list)
    for host, parts in [(-1, whole), *enumerate(shares)]:
        for part in parts:
            changes[part.split, part.start].append((host, 1))
            changes[part.split, part.stop].append((host, -1))
    active: collections.Counter[int] = collections.Counter()
    for (split, start), (next_split, stop) in itertools.pairwise(sorted(changes)):
        for host, change in changes[split, start]:
            active[host] += change
        active = +active
        if split == next_split:
            yield Part(split, start, stop), -1 in active, [h for h in active.elements() if h >= 0]


def check_coverage(
    whole: Sequence[Part], shares: Sequence[Sequence[Part]], may_drop: int, hint: str = _PAD
) -> tuple[list[Finding], list[Part]]:
    """Returns the findings, and the examples that no host reads."""
    pieces = list(_readers(whole, shares))
    findings = []
    if twice := [f"{part} ({named_hosts(hosts)})" for part, _, hosts in pieces if len(hosts) > 1]:
        message = f"These examples are read more than once: {listed(twice)}."
        findings.append(Finding("overlap", message, "Choose ranges that do not overlap."))
    if stray := [
        f"{part} ({named_hosts(hosts)})" for part, named, hosts in pieces if hosts and not named
    ]:
        message = f"These examples are read, but are not in the split: {listed(stray)}."
        findings.append(Finding("outside the split", message, "Keep every share within it."))
    unread = [part for part, named, hosts in pieces if named and not hosts]
    if (count := sum(part.size for part in unread)) > may_drop:
        message = (
            f"No host reads {listed(unread)}: {count} of the examples, where {may_drop} may be "
            "dropped."
        )
        findings.append(Finding("missing", message, hint))
    return findings, unread


def check_shares(job: Job, loads: Sequence[HostLoad]) -> Report:
    count, width = len(loads), job.batch_size // len(loads)
    may_drop = sum(part.size % count for part in job.parts) * (job.policy is RemainderOptions.DROP)
    findings, unread = check_coverage(job.parts, [load.share for load in loads], may_drop)
    report = Report(findings + unequal_counts((load.batches for load in loads), _PAD))
    left_out = {
        host: left
        for host, load in enumerate(loads)
        if (left := sum(part.size for part in load.share) * job.epochs - load.batches * width) > 0
    }
    allowed = 0 if job.policy is RemainderOptions.PAD else width - 1
    if short := [host for host, left in left_out.items() if left > allowed]:
        message = f"The batches of {named_hosts(short)} are too few for their shares."
        report.findings.append(Finding("missing", message, "Use pad_up_to_batches='auto'."))
    elif left_out:
        report.notes.append(
            f"A partial last batch is left out on {named_hosts(left_out)}: "
            f"{sum(left_out.values())} of the examples in all."
        )
    if unread and may_drop:
        dropped = sum(part.size for part in unread)
        report.notes.append(f"The policy drops {dropped} examples: {listed(unread)}.")
    return report
