"""Assertions about any input pipeline."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dethost.errors import ArgumentTypeError
from dethost.loader.loader import Loader
from dethost.util import arguments
from dethost.verify import pipeline_checks, reproducibility
from dethost.verify.findings import Finding
from dethost.verify.pipeline_checks import Key, MakeBatches


def fail_on(findings: Sequence[Finding]) -> None:
    """Raises an `AssertionError` that lists the findings, if there are any."""
    if findings:
        raise AssertionError("\n".join(map(str, findings)))


def assert_sharded(
    make_batches: MakeBatches,
    *,
    host_count: int,
    key: Key,
    expected: Iterable[Any] | None = None,
    mask_key: str | None = "mask",
) -> None:
    """Plays every host twice, and fails unless the hosts divide the examples correctly.

    It finds unequal batch counts, shapes or dtypes that differ between hosts, an example seen
    twice or never, and a second run that differs from the first. A pipeline without examples
    fails, unless `expected` is empty.

    >>> def make_batches(host_id, host_count):
    ...     return [{"id": [n]} for n in range(host_id, 3, host_count)]
    >>> assert_sharded(make_batches, host_count=2, key="id", expected=range(3))
    Traceback (most recent call last):
    AssertionError: unequal batch counts: ... (2 on host 0, 1 on host 1), so a job would hang. ...

    Args:
        make_batches: A function of `(host_id, host_count)` that returns a finite iterable of
            batches, from dethost or any other code.
        host_count: The number of hosts to play.
        key: The name or position of the feature that identifies examples, or a function from a
            batch to its ids.
        expected: The ids that must appear. For several epochs, list each as many times.
        mask_key: The key or attribute that is False in filler rows, if the batches have it. In a
            plain tuple or list of three, a boolean third element is the mask.
    """
    fail_on(pipeline_checks.check_sharded(make_batches, host_count, key, expected, mask_key))


def assert_topology_independent(
    make_batches: MakeBatches, *, host_counts: Iterable[int] = (1, 2, 4), steps: int | None = None
) -> None:
    """Fails unless the hosts' batches, laid end to end, are bit-identical for each host count.

    At each step, all hosts must also have the same features, shapes and dtypes.

    Args:
        make_batches: A function of `(host_id, host_count)` that returns batches with their rows
            on axis 0.
        host_counts: The host counts to compare.
        steps: How many steps to compare. An endless pipeline needs it.
    """
    steps = arguments.optional_integer("steps", steps, least=1)
    fail_on(pipeline_checks.check_topology_independent(make_batches, host_counts, steps))


def assert_resumable(
    make_batches: MakeBatches,
    *,
    host_count: int = 1,
    resume_host_count: int | None = None,
    steps: int | None = None,
) -> None:
    """Resumes after every step, and fails unless the rest is that of the uninterrupted run.

    It also takes each resumed run's state, at once and after one batch, and resumes from that.

    Args:
        make_batches: A function of `(host_id, host_count)` that returns an iterable, whose
            iterator has `get_state` and `set_state`.
        host_count: The number of hosts before the interruption.
        resume_host_count: The number after it. If it is another, all get host 0's state.
        steps: How many steps the run has. An endless pipeline needs it.
    """
    before = arguments.integer("host_count", host_count, least=1)
    after = arguments.optional_integer("resume_host_count", resume_host_count, least=1) or before
    steps = arguments.optional_integer("steps", steps, least=1)
    fail_on(pipeline_checks.check_resumable(make_batches, before, after, steps))


def assert_reproducible(
    make_loader: Callable[[], Loader], *, host_counts: Iterable[int] = (1,), steps: int = 5
) -> None:
    """Fails unless your Loader gives the same batches, however it is run.

    As `dethost verify --loader` does, it compares every feature when a step is made twice, on a
    second loader, across host counts, across two resumes, and in fresh processes with other hash
    seeds. The failure names the step, the feature, the example and the likely cause.

    Args:
        make_loader: A function without arguments that returns a `Loader`. Fresh processes import
            it anew if it stands at the top of a module other than the script. Any other takes along
            the values that it uses, so only what it computes itself can differ there.
        host_counts: The host counts to compare with one host. If there is no other than 1, the
            least that divides the batch size is taken.
        steps: How many of the first steps to compare, beside a few later ones.
    """
    if not callable(make_loader) or not isinstance(host_counts, Iterable):
        raise ArgumentTypeError(
            "assert_reproducible needs a function that makes the Loader anew, and a list of host "
            f"counts, not {make_loader!r:.80} and {host_counts!r:.80}."
        )
    may_skip = {arguments.integer("A host count", count, least=1): False for count in host_counts}
    steps = arguments.integer("steps", steps, least=1, most=reproducibility.MAX_FIRST_STEPS)
    loader = reproducibility.as_loader(make_loader(), "make_loader")
    counts, _ = reproducibility.usable_host_counts(loader.plan.batch_sizes(), may_skip)
    check = reproducibility.ReproducibilityCheck(loader, make_loader, counts, steps)
    fail_on(check.run().findings)
