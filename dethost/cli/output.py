"""What the commands print. It is all plain text, so users' names and specs stay as typed."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dethost.planning.order import Order
from dethost.planning.shares import describe
from dethost.util.lazy import tf
from dethost.verify.findings import Report, plural
from dethost.verify.job import Job

_MAX_LINES_OF_A_KIND = 12


class Number(str):
    """A number that is formatted already, which `table` aligns like an `int`."""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Lays out columns, with numbers to the right.

    >>> print(table(["host", "examples"], [["0-3", 1200]]))
    host  examples
    0-3      1,200
    """
    columns = [_align(column) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _align(column: Sequence[Any]) -> list[str]:
    texts = [f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in column]
    width = max(map(len, texts))
    if any(isinstance(cell, int | Number) for cell in column):
        return [text.rjust(width) for text in texts]
    return [text.ljust(width) for text in texts]


def job_headline(job: Job) -> str:
    """Describes a job in two lines."""
    dataset = f"{job.catalog.info.full_name} " if job.catalog else ""
    way = f"host shares ({job.policy.value})" if job.policy else f"Loader ({job.last_batch})"
    epochs = plural(job.epochs, "epoch")
    return (
        f"{dataset}{describe(job.parts)}: {job.size:,} examples\n"
        f"{way}, global batch {job.batch_size:,}, {epochs}, {_describe_shuffle(job.plan)}"
    )


def loader_headline(name: str, order: Order) -> str:
    """Describes a user's Loader in two lines."""
    end = "no end" if order.num_steps is None else f"{order.num_steps:,} steps"
    return (
        f"{name}: {order.describe_sources()}\n"
        f"Loader ({order.last_batch}), global batch {order.describe_batch_size()}, {end}, "
        f"{_describe_shuffle(order)}"
    )


def _describe_shuffle(order: Order) -> str:
    if not order.shuffle:
        return "stored order"
    if order.shuffle is True:
        return f"seed {order.seed}"
    return f"seed {order.seed}, {order.shuffle}"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def report_as_json(report: Report) -> dict[str, Any]:
    """Returns a report under the keys that `--json` has been released with."""
    findings = [
        {"kind": finding.kind, "message": finding.message, "cure": finding.hint}
        for finding in report.findings
    ]
    return {
        "ok": not findings,
        "findings": findings,
        "checked": report.checked,
        "notes": report.notes,
    }


def print_report(report: Report) -> None:
    _print_lines("checked", report.checked)
    _print_lines("note", report.notes)
    _print_lines("FAILED", report.findings)
    if report.findings:
        print(f"Verdict: {plural(len(report.findings), 'check')} failed.")
    else:
        print("Verdict: all holds.")


def _print_lines(label: str, lines: Sequence[object]) -> None:
    for line in lines[:_MAX_LINES_OF_A_KIND]:
        print(f"{label}: {line}")
    rest = len(lines) - _MAX_LINES_OF_A_KIND
    if rest > 0:
        print(f"{label}: ... and {rest} more, which --json lists.")


# Keeping TensorFlow's logs out of the output.


def silence_tensorflow() -> None:
    """Turns off the logs of TensorFlow's C++ code, if it has not been imported yet."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def keep_jax_on_cpu() -> None:
    """The commands compute nothing, and must leave the accelerators to a job that is running."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")


def start_tensorflow() -> None:
    """Imports TensorFlow without its start-up logs, some of which no setting turns off."""
    if "tensorflow" in sys.modules:
        return
    silence_tensorflow()
    keep_jax_on_cpu()
    sys.stderr.flush()
    with open(os.devnull, "wb") as devnull, redirected(2, to=devnull.fileno()):
        tf.config.set_visible_devices([], "GPU")


@contextlib.contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """Redirects a file descriptor, which also affects C code and new processes."""
    saved = os.dup(descriptor)
    try:
        os.dup2(to, descriptor)
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)
