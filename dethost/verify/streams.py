"""Checks that global batches survive another host count and a resume."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.errors import ArgumentError
from dethost.util import arguments
from dethost.verify.batches import (
    NOTHING,
    PAD_CURE,
    MakeBatches,
    features_of,
    finite,
    unequal_forms,
)
from dethost.verify.contents import Copy, copy_of, digest, form_of, row_digests
from dethost.verify.findings import Finding, listed, unequal_counts

# The batches that hosts 0, 1, ... have at one step.
Step: TypeAlias = Sequence[Copy]

_STEPS_AFTER_SECOND_RESUME = 2


def _lengths_differ(lists: Sequence[Copy]) -> bool:
    """A list of rows is shorter on more hosts, and a list of features is not."""
    return len({len(items) for items in lists if items is not None}) > 1


def _laid_end_to_end(hosts: Sequence[np.ndarray | None], has_rows: bool) -> np.ndarray | None:
    arrays = [array for array in hosts if array is not None]
    if not arrays:
        return None
    # Beside rows, a scalar that all hosts share describes the whole batch, as its step does.
    if has_rows and arrays[0].ndim == 0 and len(set(map(digest, arrays))) == 1:
        return arrays[0]
    if len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
        arrays = list(map(row_digests, arrays))
    return np.concatenate(list(map(np.atleast_1d, arrays)))


def _step_difference(expected: Step, actual: Step) -> str | None:
    if len(expected) == len(actual) and list(map(digest, expected)) == list(map(digest, actual)):
        return None
    features = list(features_of([*expected, *actual], _lengths_differ))
    has_rows = any(a is not None and a.ndim for _, arrays in features for a in arrays)
    for name, arrays in features:
        one = _laid_end_to_end(arrays[: len(expected)], has_rows)
        other = _laid_end_to_end(arrays[len(expected) :], has_rows)
        if one is None or other is None or form_of(one) != form_of(other):
            was, now = ("absent" if array is None else form_of(array) for array in (one, other))
            return f"{name!r} is {now} rather than {was}"
        if digest(one) != digest(other):
            rows = np.flatnonzero(row_digests(one) != row_digests(other))
            return f"{name!r} differs in rows {listed(rows)}" if one.ndim else f"{name!r} differs"
    return "the rows are on other hosts" if len(expected) == len(actual) else None


def _difference(
    expected: Sequence[Step], actual: Sequence[Step], first_step: int = 0
) -> str | None:
    for step, (one, other) in enumerate(zip(expected, actual, strict=False), first_step):
        if difference := _step_difference(one, other):
            return f"at step {step}, {difference}"
    if len(expected) != len(actual):
        end, due = first_step + len(actual), first_step + len(expected)
        return f"the batches end at step {end} rather than {due}"
    return None


def _is_empty(steps: Sequence[Step]) -> bool:
    features = (feature for step in steps for feature in features_of(step, _lengths_differ))
    return not any(a is not None and a.size for _, arrays in features for a in arrays)


def _iterator(batches: Iterable[Any], steps: int | None) -> Iterator[Any]:
    return iter(finite(batches, "Pass steps=, or set num_epochs.") if steps is None else batches)


def check_topology_independent(
    make_batches: MakeBatches, host_counts: Iterable[int], steps: int | None
) -> list[Finding]:
    counts = [arguments.integer("a host count", count, least=1) for count in host_counts]
    if len(set(counts)) < 2:
        raise ArgumentError(f"host_counts={counts} leaves nothing to compare. Give two or more.")
    reference: list[Step] | None = None
    for count in counts:
        iterators = (_iterator(make_batches(host, count), steps) for host in range(count))
        hosts = [list(map(copy_of, itertools.islice(own, steps))) for own in iterators]
        if findings := unequal_counts(map(len, hosts), PAD_CURE):
            return findings
        run: list[Step] = list(zip(*hosts, strict=True))
        reference = run if reference is None else reference
        if findings := _unequal_hosts(run, reference):
            return findings
        if difference := _difference(reference, run):
            message = (
                f"The global batches on {count} hosts are not those on {counts[0]}: {difference}."
            )
            hint = "Order and augment the whole stream by one seed, and only then cut each batch."
            return [Finding("depends on the topology", message, hint)]
    return [NOTHING] if _is_empty(reference or []) else []


def _unequal_hosts(run: Sequence[Step], reference: Sequence[Step]) -> list[Finding]:
    for number, (step, other) in enumerate(zip(run, reference, strict=False)):
        if len(step) == len(other):  # Only another host count shows which lists hold rows.
            continue
        for name, arrays in features_of([*step, *other], _lengths_differ):
            for hosts in (arrays[: len(step)], arrays[len(step) :]):
                if findings := unequal_forms(number, name, dict(enumerate(hosts))):
                    return findings
    return []


class _Run(NamedTuple):
    """A host's batches, and its states before the first of them, the second and so on."""

    batches: list[Copy]
    states: list[Any]


def _run(iterator: Any, steps: int | None, state_count: int | None) -> _Run:
    run = _Run([], [copy.deepcopy(iterator.get_state())])
    for batch in itertools.islice(iterator, steps):
        run.batches.append(copy_of(batch))
        if state_count is None or len(run.states) < state_count:
            run.states.append(copy.deepcopy(iterator.get_state()))
    return run


def _resumable(iterator: Any) -> Any:
    if not hasattr(iterator, "get_state") or not hasattr(iterator, "set_state"):
        raise ArgumentError(
            f"Resuming needs an iterator with get_state and set_state, not {iterator!r:.80}."
        )
    return iterator


@dataclasses.dataclass(frozen=True)
class _Resumer:
    """Resumes a pipeline, and compares with its uninterrupted run.

    Attributes:
        has_ended: Whether that run came to its end, rather than to the limit of `steps`.
    """

    make_batches: MakeBatches
    whole: Sequence[Step]
    has_ended: bool

    def resume(
        self, states: Sequence[Any], cut: int, most: int, how: str
    ) -> tuple[list[_Run], list[Finding]]:
        # One more than is due shows a resumed run that goes on for too long.
        steps = min(most, len(self.whole) - cut + self.has_ended)
        runs = []
        for host, state in enumerate(states):
            iterator = _resumable(iter(self.make_batches(host, len(states))))
            iterator.set_state(copy.deepcopy(state))
            runs.append(_run(iterator, steps, state_count=2))
        if findings := unequal_counts((len(run.batches) for run in runs), PAD_CURE):
            return runs, findings
        resumed = list(zip(*(run.batches for run in runs), strict=True))
        if difference := _difference(self.whole[cut : cut + steps], resumed, cut):
            message = f"{how} on {len(states)} hosts, {difference}."
            hint = (
                "Count only batches handed out, from the start of the run, and put all that "
                "decides the rest in the state."
            )
            findings = [Finding("not resumable", message, hint)]
        return runs, findings


def check_resumable(
    make_batches: MakeBatches, host_count: int, resume_host_count: int, steps: int | None
) -> list[Finding]:
    runs = [
        _run(_resumable(_iterator(make_batches(host, host_count), steps)), steps, None)
        for host in range(host_count)
    ]
    if findings := unequal_counts((len(run.batches) for run in runs), PAD_CURE):
        return findings
    whole = list(zip(*(run.batches for run in runs), strict=True))
    if _is_empty(whole):
        return [NOTHING]
    savers = runs if resume_host_count == host_count else runs[:1] * resume_host_count
    saved = list(zip(*(run.states for run in savers), strict=True))
    resumer = _Resumer(make_batches, whole, has_ended=len(whole) != steps)
    for cut, states in enumerate(saved):
        how = f"Resumed after {cut} steps"
        resumed, findings = resumer.resume(states, cut, len(whole) + 1, how)
        if findings:
            return findings
        for step, again in enumerate(zip(*(run.states for run in resumed), strict=True), cut):
            if digest(copy_of(again)) == digest(copy_of(saved[step])):
                continue  # The outer loop tries this very state.
            twice = f"{how}, and from that run's state again after {step} steps"
            if findings := resumer.resume(again, step, _STEPS_AFTER_SECOND_RESUME, twice)[1]:
                return findings
    return []
