"""What the Loader really gives each host, seen by running it on examples that are their indices."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.batching.raw import Stored
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import Error
from dethost.loader.loader import Loader
from dethost.loader.options import LoaderOptions
from dethost.planning.order import FILLER
from dethost.sources.source import NativeSource
from dethost.util.vectors import Ints
from dethost.verify.findings import Finding, Report, listed, named_hosts
from dethost.verify.job import HostLoad, Job
from dethost.verify.plan_checks import DEFECT

MOST_HOSTS = 256
_MOST_BATCHES = 64
_MOST_ROWS = 2**18


class _Indices(NativeSource):
    decoder = ExampleSpec({"index": 0}, [ArraySpec((), np.dtype(np.int64))])

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Ints) -> Stored:
        return Stored([indices.copy()], {})

    def read_within(self, indices: Ints, most_bytes: float) -> Stored:
        return self.read(indices)

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": "indices"}


def check_given(job: Job, loads: Sequence[HostLoad]) -> Report:
    """Runs the hosts until their iterators end: from step 0, or in a long job from near its end."""
    # In stored order, since shuffling a few rows costs more than all the rest of a host's step.
    job = dataclasses.replace(job, seed=None, block_shuffle=None)
    plan = job.plan
    loader = Loader(_Indices(job.size), options=LoaderOptions(prefetch=0), **job.loader_settings)
    hosts = _chosen_hosts(loads)
    steps = plan.num_steps or 0
    first = max(0, steps - max(1, min(_MOST_BATCHES // len(hosts), _MOST_ROWS // job.batch_size)))
    whole = [plan.indices(step) for step in range(first, steps)]
    counts, wrong = {}, []
    for host in hosts:
        try:
            with loader.iterate(start_step=first, host_id=host, host_count=len(loads)) as iterator:
                given = list(map(_indices, itertools.islice(iterator, len(whole) + 1)))
        except Error as error:
            return Report([Finding("pipeline error", f"Host {host} fails: {error}", DEFECT)])
        counts[host] = first + len(given)
        rows = slice(loads[host].rows.start, loads[host].rows.stop)
        if not all(np.array_equal(own, due[rows]) for own, due in zip(given, whole, strict=False)):
            wrong.append(host)
    report = Report(_miscounts(counts, steps))
    if wrong:
        message = f"From step {first} on, {named_hosts(wrong)} got other examples than planned."
        report.findings.append(Finding("depends on the topology", message, DEFECT))
    return report


def _miscounts(counts: dict[int, int], steps: int) -> list[Finding]:
    hosts = collections.defaultdict(list)
    for host, count in counts.items():
        hosts[count].append(host)
    if list(hosts) == [steps]:
        return []
    found = listed(f"{count} on {named_hosts(own)}" for count, own in hosts.items())
    kind = "unequal batch counts" if len(hosts) > 1 else "wrong batch count"
    return [Finding(kind, f"Of {steps} planned batches, the Loader yields {found}.", DEFECT)]


def _chosen_hosts(loads: Sequence[HostLoad]) -> list[int]:
    """Returns all hosts or an even sample, with those on either side of where the filler begins."""
    count = len(loads)
    hosts = {*range(0, count, -(-count // MOST_HOSTS)), count - 1}
    for host in range(1, count):
        if loads[host].examples != loads[host - 1].examples:
            hosts.update([host - 1, host])
    return sorted(hosts)


def _indices(batch: dict[str, np.ndarray]) -> Ints:
    return np.where(batch.get("mask", True), batch["index"], FILLER)
