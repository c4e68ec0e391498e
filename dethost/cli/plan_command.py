"""Show what each host of a job would read, drop and pad."""

import argparse
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dethost.cli import flags, output, plan_loader
from dethost.formats.records import ShardMap
from dethost.planning.shares import Part, describe
from dethost.verify.dry_checks import check_metadata
from dethost.verify.findings import folded
from dethost.verify.job import HostLoad, Job

_COUNTS = ("examples", "batches", "dropped", "filler")
_MOST_UNFOLDED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_job(parser)
    parser.add_argument(
        "--step", "--steps", type=flags.number, metavar="N", help="for --loader: count up to here"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    if options.loader is not None:
        return plan_loader.run(options)
    flags.refuse_without_loader(options, "step")
    job, host_count = flags.job_on_hosts(options)
    loads = job.loads(host_count)
    files = list(_files(job, loads))
    report = check_metadata(job, [host_count])
    totals = {name: sum(getattr(load, name) for load in loads) for name in _COUNTS}
    totals["dropped"] = job.size * job.epochs - totals["examples"]
    if options.plot:
        from dethost.cli.plot import draw

        draw(job, loads, options.plot)
    if options.json:
        hosts = list(map(_as_json, itertools.count(), loads, files))
        output.print_json(
            {"size": job.size, "hosts": hosts, "totals": totals, **output.report_as_json(report)}
        )
    else:
        rows = [*_rows(loads, files), ["total", "", "", *totals.values()]]
        header = ["host", "ranges" if job.policy else "rows", "files", *_COUNTS]
        print(output.headline(job), output.table(header, rows), "", sep="\n\n", end="")
        output.print_report(report)
    return 1 if report.findings else 0


def _files(job: Job, loads: Sequence[HostLoad]) -> Iterator[list[str] | None]:
    """Yields the shards that each host may read."""
    if job.catalog is None:
        yield from [None] * len(loads)
        return
    if job.policy is None:
        yield from [ShardMap(job.catalog.shard_ranges(job.parts)).paths] * len(loads)
        return
    layouts = {
        name: ShardMap(
            job.catalog.shard_ranges([Part(name, 0, job.catalog.info.splits[name].num_examples)])
        )
        for name in {part.split for part in job.parts}
    }
    for load in loads:
        paths = []
        for part in filter(lambda part: part.size, load.share):
            (first, last), _ = layouts[part.split].locate(np.array([part.start, part.stop - 1]))
            paths += layouts[part.split].paths[first : last + 1]
        yield list(dict.fromkeys(paths))


def _as_json(host: int, load: HostLoad, files: list[str] | None) -> dict[str, Any]:
    where: dict[str, Any] = {
        "rows": [load.rows.start, load.rows.stop],
        "file_count": files and len(files),
    }
    if not load.rows:
        names = files and list(map(os.path.basename, files))
        where = {"ranges": list(map(str, load.share)), "files": names}
    return {"host": host, **where, **{name: getattr(load, name) for name in _COUNTS}}


def _rows(loads: Sequence[HostLoad], files: Sequence[list[str] | None]) -> Iterator[list[Any]]:
    def counts(host: int) -> list[int]:
        return [getattr(loads[host], name) for name in _COUNTS]

    few = len(loads) <= _MOST_UNFOLDED
    for _, alike in itertools.groupby(
        range(len(loads)), lambda host: host if few else counts(host)
    ):
        hosts = list(alike)
        first, last = (_where(loads[hosts[end]]) for end in (0, -1))
        numbers = sorted({len(own) for host in hosts if (own := files[host]) is not None})
        yield [
            folded(hosts) + " each" * (len(hosts) > 1),
            first if len(hosts) == 1 else f"{first} ... {last}",
            "-".join(map(str, dict.fromkeys(numbers[:1] + numbers[-1:]))),
            *counts(hosts[0]),
        ]


def _where(load: HostLoad) -> str:
    return f"{load.rows.start}:{load.rows.stop}" if load.rows else describe(load.share)
