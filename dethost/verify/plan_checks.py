"""Checks of a Loader's plan, by counting what it yields rather than by its formulas."""

from collections.abc import Iterator, Sequence

import numpy as np

from dethost.planning.order import FILLER
from dethost.planning.plan import Plan
from dethost.util.vectors import Ints
from dethost.verify.findings import Finding, Report, listed
from dethost.verify.job import HostLoad

MOST_ENUMERATED = 2**25
_CHUNK_ROWS = 2**15
_SAMPLED_STEPS = 64
_SAMPLED_ROWS = 2**20
DEFECT = "This is a defect in dethost. Please report it, with this command."


def sampled_steps(plan: Plan, most: int) -> list[int]:
    """Returns the first and the last step, and some spread evenly between them."""
    steps = plan.num_steps or 0
    count = min(steps, most, max(2, _SAMPLED_ROWS // plan.schedule.sizes[0]))
    return sorted({n * (steps - 1) // max(count - 1, 1) for n in range(count)})


def is_enumerable(plan: Plan) -> bool:
    return (plan.num_steps or 0) * plan.schedule.sizes[0] <= MOST_ENUMERATED


def stream(plan: Plan) -> Iterator[Ints]:
    """Yields the indices of all steps, many at a time."""
    rows, steps = np.arange(plan.schedule.sizes[0]), plan.num_steps or 0
    at_once = max(1, _CHUNK_ROWS // len(rows))
    for step in range(0, steps, at_once):
        yield plan.cells(step, min(at_once, steps - step), rows).indices


def check_order(plan: Plan) -> Report:
    """Checks that each epoch holds each example once, less what `"drop"` leaves out."""
    report = _enumerate(plan) if is_enumerable(plan) else _sample(plan)
    if plan.last_batch == "drop" and (left := plan.size % plan.schedule.sizes[0]):
        report.notes.append(f"Each epoch leaves out a partial last batch of {left} examples.")
    return report


def _enumerate(plan: Plan) -> Report:
    indices = np.concatenate([np.zeros(0, np.int64), *stream(plan)])
    real, batch_size = indices[indices != FILLER], plan.schedule.sizes[0]
    each = plan.size - (plan.size % batch_size if plan.last_batch == "drop" else 0)
    report = Report(checked=[f"Enumerated all {len(indices)} rows of all {plan.num_steps} steps."])
    if len(real) != each * (plan.num_epochs or 0):
        message = (
            f"The steps hold {len(real)} examples, not {each} in each of {plan.num_epochs} epochs."
        )
        report.findings.append(Finding("missing", message, DEFECT))
        return report
    for epoch, own in enumerate(real.reshape(-1, each) if each else ()):
        seen = np.bincount(own.clip(0, plan.size), minlength=plan.size + 1)
        if seen.max() > 1 or seen[plan.size] or own.min() < 0:
            twice, never = np.flatnonzero(seen[:-1] > 1), np.flatnonzero(seen[:-1] == 0)
            message = (
                f"Epoch {epoch} repeats the indices [{listed(twice)}] and lacks [{listed(never)}]."
            )
            report.findings.append(Finding("overlap", message, DEFECT))
            break
    return report


def _sample(plan: Plan) -> Report:
    steps, rows = sampled_steps(plan, _SAMPLED_STEPS), np.arange(plan.schedule.sizes[0])
    report = Report(
        checked=[
            f"Sampled {len(steps)} of {plan.num_steps} steps, since they have more than "
            f"{MOST_ENUMERATED} rows. In each, up to 8 examples were located again from their "
            "index."
        ]
    )
    for step in steps:
        indices, epochs, _ = plan.cells(step, 1, rows)
        real = np.flatnonzero(indices != FILLER)
        for row in real[:: max(1, -(-len(real) // 8))].tolist():
            index = int(indices[row])
            if not 0 <= index < plan.size or plan.locate(index, int(epochs[row])) != (step, row):
                message = f"Index {index} is in row {row} of step {step}, but belongs elsewhere."
                report.findings.append(Finding("overlap", message, DEFECT))
                return report
    return report


def check_rows(plan: Plan, loads: Sequence[HostLoad]) -> Report:
    """Checks that the hosts' rows, laid end to end, are the global batch."""
    report = Report()
    taken = np.concatenate([np.arange(load.rows.start, load.rows.stop) for load in loads])
    if not np.array_equal(taken, np.arange(plan.schedule.sizes[0])):
        message = f"The rows of {len(loads)} hosts, [{listed(taken)}], are not one whole batch."
        report.findings.append(Finding("overlap", message, DEFECT))
        return report
    for step in sampled_steps(plan, 2):
        whole = plan.indices(step)
        for host in {0, len(loads) // 2, len(loads) - 1}:
            rows = np.array(loads[host].rows)
            if not np.array_equal(plan.cells(step, 1, rows).indices, whole[rows]):
                message = f"At step {step}, host {host} gets other examples than its rows hold."
                report.findings.append(Finding("depends on the topology", message, DEFECT))
    return report
