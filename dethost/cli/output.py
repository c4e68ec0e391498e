"""What the commands print. It is all plain text, so users' names and specs stay as typed."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dethost.errors import ArgumentError
from dethost.loader.loader import Loader
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.mixture import MixturePlan
from dethost.planning.shares import describe
from dethost.verify.findings import Report
from dethost.verify.job import Job

_MOST_LINES = 12


class Figure(str):
    """A number that is formatted already."""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Lays out columns, with numbers to the right.

    >>> print(table(["host", "examples"], [["0-3", 1200]]))
    host  examples
    0-3      1,200
    """
    body = list(rows)
    texts = [header, *([f"{c:,}" if isinstance(c, int) else str(c) for c in row] for row in body)]
    columns = []
    for number, column in enumerate(zip(*texts, strict=True)):
        align = (
            str.rjust if any(isinstance(row[number], int | Figure) for row in body) else str.ljust
        )
        columns.append([align(text, max(map(len, column))) for text in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def headline(job: Job) -> str:
    data = f"{job.catalog.info.full_name} " if job.catalog else ""
    way = f"host shares ({job.policy.value})" if job.policy else f"Loader ({job.last_batch})"
    order = "stored order" if job.seed is None else f"seed {job.seed}"
    if job.block_shuffle:
        order += f", {job.plan.shuffle}"
    return (
        f"{data}{describe(job.parts)}: {job.size:,} examples\n"
        f"{way}, global batch {job.batch_size:,}, {job.epochs} epoch{'s' * (job.epochs > 1)}, "
        f"{order}"
    )


def loader_headline(name: str, loader: Loader) -> str:
    plan = loader.plan
    order = f"seed {plan.seed}" if plan.shuffle else "stored order"
    if isinstance(plan.shuffle, BlockShuffle):
        order += f", {plan.shuffle}"
    if isinstance(plan, MixturePlan):
        data = f"a mixture of {len(plan.sizes)} source{'s' * (len(plan.sizes) > 1)}"
    else:
        data = f"{plan.size:,} examples"
    end = "no end" if plan.num_steps is None else f"{plan.num_steps:,} steps"
    return (
        f"{name}: {data}\n"
        f"Loader ({plan.last_batch}), global batch {plan.schedule.value}, {end}, {order}"
    )


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "ok": not report.findings,
        "findings": [finding._asdict() for finding in report.findings],
        "checked": report.checked,
        "notes": report.notes,
    }


def print_report(report: Report) -> None:
    failed = list(map(str, report.findings))
    for label, lines in [("checked", report.checked), ("note", report.notes), ("FAILED", failed)]:
        for line in lines[:_MOST_LINES]:
            print(f"{label}: {line}")
        if len(lines) > _MOST_LINES:
            print(f"{label}: ... and {len(lines) - _MOST_LINES} more, which --json lists.")
    count = len(report.findings)
    print(f"Verdict: {count} check{'s' * (count > 1)} failed." if count else "Verdict: all holds.")


@contextlib.contextmanager
def two_panels(title: str, path: str) -> Iterator[Any]:
    try:
        import matplotlib.figure
    except ImportError:
        raise ArgumentError(
            "--plot needs matplotlib. Install dethost with its extra [plot]."
        ) from None
    figure = matplotlib.figure.Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    yield figure.subplots(1, 2)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"--plot {path} cannot be written: {error}") from error


def start_tensorflow() -> None:
    """Imports TensorFlow without its start-up chatter, some of which no setting turns off."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The commands compute nothing, and must leave the accelerators to a job that is running.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
