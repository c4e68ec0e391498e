"""Find the examples of a step, or the steps of an example."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.cli import flags, locate_loader, output
from dethost.errors import ArgumentError
from dethost.formats.records import ShardMap
from dethost.planning.order import FILLER
from dethost.planning.plan import Plan, host_rows
from dethost.storage.store import redact_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_job(parser)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--step", type=flags.number, help="list this step's examples")
    wanted.add_argument("--index", type=flags.number, help="list this example's steps")
    wanted.add_argument("--at", metavar="FILE:N", help="for --loader: list this line's steps")
    parser.add_argument("--source", metavar="NAME", help="for --loader: one of a mixture's")


def run(options: argparse.Namespace) -> int:
    if options.loader is not None:
        return locate_loader.run(options)
    flags.refuse_without_loader(options, "at", "source")
    if options.remainder:
        raise ArgumentError(
            "Under host shares, a step's examples are known only by replaying the run. locate is "
            "for the Loader: leave out --remainder."
        )
    if options.batch_size is None:
        raise ArgumentError("Steps depend on the global batch size. Give --batch-size.")
    job, host_count = flags.job_on_hosts(options)
    width = len(host_rows(job.batch_size, 0, host_count))
    by_step = options.step is not None
    rows = list(_of_step(job.plan, options.step) if by_step else _of_index(job.plan, options.index))
    shard_map = job.catalog and ShardMap(job.catalog.shard_ranges(job.parts))
    for row in rows:
        row.update(host=None if row["row"] is None else row["row"] // width, file=None, record=None)
        if shard_map and row["index"] is not None:
            (shard,), (record,) = shard_map.locate(np.array([row["index"]]))
            row.update(file=redact_url(shard_map.paths[shard]), record=int(record))
    if options.json:
        output.print_json({"rows": rows})
        return 0
    columns = ["epoch", "step", "row", "host", "index", *["file", "record"] * bool(shard_map)]
    print(output.headline(job), end="\n\n")
    print(output.table(columns, ([_cell(row, column) for column in columns] for row in rows)))
    return 0


def _cell(row: dict[str, Any], column: str) -> str:
    if row[column] is None:
        return {"index": "filler", "step": "dropped"}.get(column, "")
    # Numbers are printed bare, so that they can be pasted back into a command.
    return str(row[column]).rsplit("/", 1)[-1]


def _of_step(plan: Plan, step: int) -> Iterator[dict[str, Any]]:
    if step >= (plan.num_steps or 0):
        raise ArgumentError(
            f"--step {step} lies past the {plan.num_steps} steps of --epochs {plan.num_epochs}. "
            "Raise --epochs."
        )
    cells = plan.cells(plan.checked_step(step), 1, np.arange(plan.schedule.size(step)))
    for row, (index, epoch) in enumerate(
        zip(cells.indices.tolist(), cells.epochs.tolist(), strict=True)
    ):
        real = index != FILLER
        yield {
            "epoch": epoch if real else None,
            "step": step,
            "row": row,
            "index": index if real else None,
        }


def _of_index(plan: Plan, index: int) -> Iterator[dict[str, Any]]:
    for epoch in locate_loader.listed_epochs(plan.num_epochs or 0):
        step, row = plan.locate(index, epoch) or (None, None)
        yield {"epoch": epoch, "step": step, "row": row, "index": index}
