"""Checks that global batches survive another host count and a resume."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dethost import arguments
from dethost.errors import ArgumentError
from dethost.verify.batches import PAD_CURE, Leaves, MakeBatches, content, finite, leaves_of
from dethost.verify.findings import Finding, listed, unequal_counts


def _difference(
    expected: Sequence[Leaves], actual: Sequence[Leaves], first_step: int = 0
) -> str | None:
    for step, (one, other) in enumerate(zip(expected, actual, strict=False), first_step):
        if list(one) != list(other):
            return f"at step {step}, the features are {list(other)} rather than {list(one)}"
        for name, leaf in one.items():
            like = other[name]
            if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
                forms = f"{like.dtype}{list(like.shape)} rather than {leaf.dtype}{list(leaf.shape)}"
                return f"at step {step}, {name!r} is {forms}"
            if content(leaf) != content(like):
                pairs = zip(np.atleast_1d(leaf)[:, None], np.atleast_1d(like)[:, None], strict=True)
                rows = [row for row, (a, b) in enumerate(pairs) if content(a) != content(b)]
                return f"at step {step}, {name!r} differs in rows {listed(rows)}"
    if len(expected) != len(actual):
        end, due = first_step + len(actual), first_step + len(expected)
        return f"the batches end at step {end} rather than {due}"
    return None


def _take(batches: Iterable[Any], steps: int | None) -> list[Leaves]:
    return list(
        map(leaves_of, itertools.islice(finite(batches) if steps is None else batches, steps))
    )


def _laid_end_to_end(hosts: Sequence[Sequence[Leaves]]) -> list[Leaves]:
    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        if len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
            return np.array([f"{array.dtype}{list(array.shape)}" for array in arrays], object)
        return np.concatenate(list(map(np.atleast_1d, arrays)))

    return [
        {name: joined([own[name] for own in step if name in own]) for name in step[0]}
        for step in zip(*hosts, strict=False)
    ]


def check_topology_independent(
    make_batches: MakeBatches, host_counts: Iterable[int], steps: int | None
) -> list[Finding]:
    counts = [arguments.integer("a host count", count, least=1) for count in host_counts]
    if len(set(counts)) < 2:
        raise ArgumentError(f"host_counts={counts} leaves nothing to compare. Give two or more.")
    reference = None
    for count in counts:
        hosts = [_take(make_batches(host, count), steps) for host in range(count)]
        if findings := unequal_counts(map(len, hosts), PAD_CURE):
            return findings
        batches = _laid_end_to_end(hosts)
        reference = batches if reference is None else reference
        if difference := _difference(reference, batches):
            message = (
                f"The global batches on {count} hosts are not those on {counts[0]}: {difference}."
            )
            cure = "Order and augment the whole stream by one seed, and only then cut each batch."
            return [Finding("depends on the topology", message, cure)]
    return []


def check_resumable(
    make_batches: MakeBatches, host_count: int, resume_host_count: int, steps: int | None
) -> list[Finding]:
    runs, states = zip(
        *(_with_states(make_batches(h, host_count), steps) for h in range(host_count)), strict=True
    )
    if findings := unequal_counts(map(len, runs), PAD_CURE):
        return findings
    whole = _laid_end_to_end(runs)
    for cut in range(len(whole) + 1):
        hosts = []
        for host in range(resume_host_count):
            iterator: Any = iter(make_batches(host, resume_host_count))
            iterator.set_state(states[host if resume_host_count == host_count else 0][cut])
            # One more than is due shows a resumed run that goes on for too long.
            hosts.append(_take(iterator, len(whole) - cut + (steps is None)))
        if findings := unequal_counts(map(len, hosts), PAD_CURE):
            return findings
        if difference := _difference(whole[cut:], _laid_end_to_end(hosts), cut):
            message = f"Resumed after {cut} steps on {resume_host_count} hosts, {difference}."
            cure = "Count only batches handed out, and put all that decides the rest in the state."
            return [Finding("not resumable", message, cure)]
    return []


def _with_states(batches: Iterable[Any], steps: int | None) -> tuple[list[Leaves], list[Any]]:
    iterator: Any = iter(finite(batches) if steps is None else batches)
    if not hasattr(iterator, "get_state") or not hasattr(iterator, "set_state"):
        raise ArgumentError(
            f"Resuming needs an iterator with get_state and set_state, not {iterator!r:.80}."
        )
    run, states = [], [copy.deepcopy(iterator.get_state())]
    for batch in itertools.islice(iterator, steps):
        run.append(leaves_of(batch))
        states.append(copy.deepcopy(iterator.get_state()))
    return run, states
