"""Find the examples of a step, or the steps of an example."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.cli import options as shared
from dethost.cli import output
from dethost.errors import ArgumentError
from dethost.planning.plan import FILLER, Plan, host_rows
from dethost.storage.records import Layout
from dethost.storage.stores import shown

_MOST_EPOCHS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_job(parser)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--step", type=shared.number, help="list this step's examples")
    wanted.add_argument("--index", type=shared.number, help="list this example's steps")


def run(options: argparse.Namespace) -> int:
    if options.remainder:
        raise ArgumentError(
            "Under host shares, a step's examples are known only by replaying the run. locate is "
            "for the Loader: leave out --remainder."
        )
    if options.batch_size is None:
        raise ArgumentError("Steps depend on the global batch size. Give --batch-size.")
    job, host_count = shared.job_on_hosts(options)
    width = len(host_rows(job.batch_size, 0, host_count))
    by_step = options.step is not None
    rows = list(_of_step(job.plan, options.step) if by_step else _of_index(job.plan, options.index))
    layout = job.catalog and Layout(job.catalog.shard_ranges(job.parts))
    for row in rows:
        row.update(host=None if row["row"] is None else row["row"] // width, file=None, record=None)
        if layout and row["index"] is not None:
            (shard,), (record,) = layout.locate(np.array([row["index"]]))
            row.update(file=shown(layout.paths[shard]), record=int(record))
    if options.json:
        output.print_json({"rows": rows})
        return 0
    columns = ["epoch", "step", "row", "host", "index", *["file", "record"] * bool(layout)]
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
    if (plan.num_epochs or 0) > _MOST_EPOCHS:
        raise ArgumentError(
            f"--index lists a line for each epoch. Give --epochs up to {_MOST_EPOCHS}."
        )
    for epoch in range(plan.num_epochs or 0):
        step, row = plan.locate(index, epoch) or (None, None)
        yield {"epoch": epoch, "step": step, "row": row, "index": index}
