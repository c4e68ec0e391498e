"""All that can be checked of a job without reading a record.

The checks count the rows that a plan yields, and sweep over the ranges of host shares. They do not
use the planner's formulas.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.processors import ArrayDecoder
from dethost.batching.raw import RawArrays
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import Error
from dethost.loader.loader import Loader
from dethost.loader.options import LoaderOptions
from dethost.planning.order import FILLER
from dethost.planning.plan import Plan
from dethost.planning.shares import Part, RemainderOptions, overlaps
from dethost.sources.reader import Reader
from dethost.sources.source import BuiltInSource
from dethost.util.arguments import format_list
from dethost.util.vectors import Ints
from dethost.verify.findings import (
    Finding,
    Report,
    check_batch_counts,
    format_by_host,
    format_hosts,
    format_ranges,
    pipeline_error,
)
from dethost.verify.job import HostLoad, Job

# A larger plan is sampled. These three also decide what a lock file holds, so they must not change.
_MAX_ENUMERATED_ROWS = 2**25
_MAX_SAMPLED_STEPS = 64
_MAX_SAMPLED_ROWS = 2**20
_LOCATED_PER_STEP = 8
_CHUNK_ROWS = 2**15
# Bounds on the run of a real Loader, over all its hosts.
_MAX_RUN_HOSTS = 256
_MAX_RUN_BATCHES = 64
_MAX_RUN_ROWS = 2**18

PAD_HINT = "Use --remainder pad (remainder_options='pad')."
_OVERLAP_HINT = "Choose ranges that do not overlap."
_DEFECT_HINT = "This is a defect in dethost. Please report it, with this command."


def check_metadata(job: Job, host_counts: Sequence[int]) -> Report:
    """Checks that on each host count all hosts have as many batches, and each example once."""
    plan = job.plan  # Also under host shares, since it refuses sizes that are out of range.
    if job.policy:
        counts = format_ranges(host_counts)
        checked = f"Enumerated every host's ranges and batch count, for --hosts {counts}."
        report = Report(checked=[checked])
        for count in host_counts:
            report.add(_check_shares(job, job.loads(count)).on_hosts(count))
    else:
        report = _check_loader_job(job, plan, host_counts)
    repeated = overlaps(job.parts)
    if repeated and not any(finding.kind == "overlap" for finding in report.findings):
        message = f"The split names these examples more than once: {format_list(repeated)}."
        report.findings.append(Finding("overlap", message, _OVERLAP_HINT))
    return report


# The Loader's plan.


def is_enumerable(plan: Plan) -> bool:
    """Whether the plan is small enough to list all of its rows."""
    return (plan.num_steps or 0) * plan.batch_size(0) <= _MAX_ENUMERATED_ROWS


def all_indices(plan: Plan) -> Iterator[Ints]:
    """Yields the indices of all steps, many steps at a time."""
    rows = np.arange(plan.batch_size(0))
    steps = plan.num_steps or 0
    chunk = max(1, _CHUNK_ROWS // len(rows))
    for step in range(0, steps, chunk):
        yield plan.cells(step, min(chunk, steps - step), rows).indices


def sample_steps(plan: Plan, max_count: int = _MAX_SAMPLED_STEPS) -> list[int]:
    """Returns the first and the last step, and some spread evenly between them."""
    steps = plan.num_steps or 0
    affordable = max(2, _MAX_SAMPLED_ROWS // plan.batch_size(0))
    count = min(steps, max_count, affordable)
    return sorted({n * (steps - 1) // max(count - 1, 1) for n in range(count)})


def _check_loader_job(job: Job, plan: Plan, host_counts: Sequence[int]) -> Report:
    report = _check_all_steps(plan) if is_enumerable(plan) else _check_sampled_steps(plan)
    partial_rows = job.size % job.batch_size
    if job.last_batch == "drop" and partial_rows:
        note = f"Each epoch leaves out a partial last batch of {partial_rows} examples."
        report.notes.append(note)
    for count in host_counts:
        loads = job.loads(count)
        findings = _check_host_rows(plan, loads) or _check_running_loader(job, loads)
        report.add(Report(findings).on_hosts(count))
    hosts = "every host"
    if max(host_counts) > _MAX_RUN_HOSTS:
        hosts = f"a sample of about {_MAX_RUN_HOSTS} hosts"
    report.checked += [
        f"Enumerated every host's rows, for --hosts {format_ranges(host_counts)}. Sampled three "
        "hosts of each at the first and the last step, against the global batch.",
        f"Ran the Loader on {hosts} through the last steps, and counted the batches.",
    ]
    return report


def _check_all_steps(plan: Plan) -> Report:
    """Checks that each epoch holds each example once, less what `"drop"` leaves out."""
    indices = np.concatenate([np.zeros(0, np.int64), *all_indices(plan)])
    real = indices[indices != FILLER]
    per_epoch = plan.size
    if plan.last_batch == "drop":
        per_epoch -= plan.size % plan.batch_size(0)
    checked = [f"Enumerated all {len(indices)} rows of all {plan.num_steps} steps."]
    if len(real) != per_epoch * (plan.num_epochs or 0):
        message = (
            f"The steps hold {len(real)} examples, not {per_epoch} in each of {plan.num_epochs} "
            "epochs."
        )
        return Report([Finding("missing", message, _DEFECT_HINT)], checked)
    epochs = real.reshape(-1, per_epoch) if per_epoch else []
    for epoch, examples in enumerate(epochs):
        # The extra last bin counts the indices that are too large.
        times = np.bincount(examples.clip(0, plan.size), minlength=plan.size + 1)
        if times.max() > 1 or times[-1] or examples.min() < 0:
            twice = format_list(np.flatnonzero(times[:-1] > 1))
            never = format_list(np.flatnonzero(times[:-1] == 0))
            message = f"Epoch {epoch} repeats the indices [{twice}] and lacks [{never}]."
            return Report([Finding("overlap", message, _DEFECT_HINT)], checked)
    return Report(checked=checked)


def _check_sampled_steps(plan: Plan) -> Report:
    """Checks that `locate` finds some examples of some steps where they stand."""
    steps = sample_steps(plan)
    rows = np.arange(plan.batch_size(0))
    checked = [
        f"Sampled {len(steps)} of {plan.num_steps} steps, since they have more than "
        f"{_MAX_ENUMERATED_ROWS} rows. In each, up to {_LOCATED_PER_STEP} examples were located "
        "again from their index."
    ]
    for step in steps:
        cells = plan.cells(step, 1, rows)
        real_rows = np.flatnonzero(cells.indices != FILLER)
        stride = max(1, -(-len(real_rows) // _LOCATED_PER_STEP))
        for row in real_rows[::stride].tolist():
            index = int(cells.indices[row])
            epoch = int(cells.epochs[row])
            if not 0 <= index < plan.size or plan.locate(index, epoch) != (step, row):
                message = f"Index {index} is in row {row} of step {step}, but belongs elsewhere."
                return Report([Finding("overlap", message, _DEFECT_HINT)], checked)
    return Report(checked=checked)


def _check_host_rows(plan: Plan, loads: Sequence[HostLoad]) -> list[Finding]:
    """Checks that the hosts' rows, laid end to end, are the global batch."""
    taken = np.concatenate([np.arange(load.rows.start, load.rows.stop) for load in loads])
    if not np.array_equal(taken, np.arange(plan.batch_size(0))):
        message = (
            f"The rows of {len(loads)} hosts, [{format_list(taken)}], are not one whole batch."
        )
        return [Finding("overlap", message, _DEFECT_HINT)]
    findings = []
    for step in sample_steps(plan, 2):
        global_indices = plan.indices(step)
        for host in {0, len(loads) // 2, len(loads) - 1}:
            rows = np.array(loads[host].rows)
            if not np.array_equal(plan.cells(step, 1, rows).indices, global_indices[rows]):
                message = f"At step {step}, host {host} gets other examples than its rows hold."
                findings.append(Finding("depends on the topology", message, _DEFECT_HINT))
    return findings


# What a real Loader gives each host.


class _IndexReader(Reader):
    """Has any size, and its examples are `{"index": index}`."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawArrays:
        return RawArrays([indices.copy()])

    def make_decoder(self) -> ArrayDecoder:
        return ArrayDecoder(ExampleSpec({"index": 0}, [ArraySpec((), np.dtype(np.int64))]))

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": "indices"}


def _check_running_loader(job: Job, loads: Sequence[HostLoad]) -> list[Finding]:
    """Runs the hosts until their iterators end: from step 0, or in a long job from near its end."""
    # In stored order, since shuffling a few rows costs more than all the rest of a host's step.
    job = dataclasses.replace(job, seed=None, block_shuffle=None)
    plan = job.plan
    source = BuiltInSource(_IndexReader(job.size))
    loader = Loader(source, options=LoaderOptions(prefetch=0), **job.loader_settings)
    hosts = _sample_hosts(loads)
    steps = plan.num_steps or 0
    run_steps = max(1, min(_MAX_RUN_BATCHES // len(hosts), _MAX_RUN_ROWS // job.batch_size))
    first = max(0, steps - run_steps)
    planned = [plan.indices(step) for step in range(first, steps)]
    batch_counts = {}
    wrong_hosts = []
    for host in hosts:
        try:
            with loader.iterate(start_step=first, host_id=host, host_count=len(loads)) as iterator:
                batches = list(itertools.islice(iterator, len(planned) + 1))
        except Error as error:
            return [pipeline_error(f"Host {host} fails: {error}", _DEFECT_HINT)]
        batch_counts[host] = first + len(batches)
        rows = slice(loads[host].rows.start, loads[host].rows.stop)
        pairs = zip(batches, planned, strict=False)
        if not all(np.array_equal(_indices_in(batch), indices[rows]) for batch, indices in pairs):
            wrong_hosts.append(host)
    findings = []
    distinct_counts = set(batch_counts.values())
    if distinct_counts != {steps}:
        kind = "unequal batch counts" if len(distinct_counts) > 1 else "wrong batch count"
        message = f"Of {steps} planned batches, the Loader yields {format_by_host(batch_counts)}."
        findings.append(Finding(kind, message, _DEFECT_HINT))
    if wrong_hosts:
        message = (
            f"From step {first} on, {format_hosts(wrong_hosts)} got other examples than planned."
        )
        findings.append(Finding("depends on the topology", message, _DEFECT_HINT))
    return findings


def _sample_hosts(loads: Sequence[HostLoad]) -> list[int]:
    """Returns all hosts or an even sample, with those on either side of where the filler begins."""
    count = len(loads)
    stride = -(-count // _MAX_RUN_HOSTS)
    hosts = {*range(0, count, stride), count - 1}
    for host in range(1, count):
        if loads[host].examples != loads[host - 1].examples:
            hosts.update([host - 1, host])
    return sorted(hosts)


def _indices_in(batch: Mapping[str, np.ndarray]) -> Ints:
    return np.where(batch.get("mask", True), batch["index"], FILLER)


# Host shares.


class _Piece(NamedTuple):
    """A range within which no share and no part of the split begins or ends."""

    part: Part
    is_in_split: bool
    hosts: list[int]

    def __str__(self) -> str:
        return f"{self.part} ({format_hosts(self.hosts)})"


def check_coverage(
    split: Sequence[Part], shares: Sequence[Sequence[Part]], max_dropped: int, hint: str = PAD_HINT
) -> tuple[list[Finding], list[Part]]:
    """Checks that the shares hold each example of the split once, and no other.

    Args:
        split: The ranges to be read.
        shares: The ranges of each host.
        max_dropped: How many examples may be in no share.
        hint: The advice for when more are.

    Returns:
        The findings, and the ranges that no host reads.
    """
    pieces = list(_sweep(split, shares))
    repeated = [piece for piece in pieces if len(piece.hosts) > 1]
    stray = [piece for piece in pieces if piece.hosts and not piece.is_in_split]
    unread = [piece.part for piece in pieces if piece.is_in_split and not piece.hosts]
    unread_count = sum(part.size for part in unread)
    findings = []
    if repeated:
        message = f"These examples are read more than once: {format_list(repeated)}."
        findings.append(Finding("overlap", message, _OVERLAP_HINT))
    if stray:
        message = f"These examples are read, but are not in the split: {format_list(stray)}."
        findings.append(Finding("outside the split", message, "Keep every share within it."))
    if unread_count > max_dropped:
        message = (
            f"No host reads {format_list(unread)}: {unread_count} of the examples, where "
            f"{max_dropped} may be dropped."
        )
        findings.append(Finding("missing", message, hint))
    return findings, unread


def _sweep(split: Sequence[Part], shares: Sequence[Sequence[Part]]) -> Iterator[_Piece]:
    the_split = -1  # The split is swept as if it were one more host's share.
    changes = collections.defaultdict(list)
    for host, parts in [(the_split, split), *enumerate(shares)]:
        for part in parts:
            changes[part.split, part.start].append((host, 1))
            changes[part.split, part.stop].append((host, -1))
    active: collections.Counter[int] = collections.Counter()
    for (name, start), (next_name, stop) in itertools.pairwise(sorted(changes)):
        for host, change in changes[name, start]:
            active[host] += change
        active = +active  # Removes the hosts whose count is 0.
        if name == next_name:
            hosts = [host for host in active.elements() if host != the_split]
            yield _Piece(Part(name, start, stop), the_split in active, hosts)


def _check_shares(job: Job, loads: Sequence[HostLoad]) -> Report:
    host_batch_size = job.batch_size // len(loads)
    max_dropped = 0
    if job.policy is RemainderOptions.DROP:
        max_dropped = sum(part.size % len(loads) for part in job.parts)
    findings, unread = check_coverage(job.parts, [load.share for load in loads], max_dropped)
    report = Report(findings + check_batch_counts((load.batches for load in loads), PAD_HINT))

    unbatched = {}
    for host, load in enumerate(loads):
        supplied = sum(part.size for part in load.share) * job.epochs
        capacity = load.batches * host_batch_size
        if supplied > capacity:
            unbatched[host] = supplied - capacity
    max_unbatched = 0 if job.policy is RemainderOptions.PAD else host_batch_size - 1
    short_hosts = [host for host, count in unbatched.items() if count > max_unbatched]
    if short_hosts:
        message = f"The batches of {format_hosts(short_hosts)} are too few for their shares."
        report.findings.append(Finding("missing", message, "Use pad_up_to_batches='auto'."))
    elif unbatched:
        report.notes.append(
            f"A partial last batch is left out on {format_hosts(unbatched)}: "
            f"{sum(unbatched.values())} of the examples in all."
        )

    if unread and max_dropped:
        dropped = sum(part.size for part in unread)
        report.notes.append(f"The policy drops {dropped} examples: {format_list(unread)}.")
    return report
