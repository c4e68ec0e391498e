"""The batches of anyone's pipeline, lined up feature by feature."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dethost.errors import ArgumentError
from dethost.loader.iterator import LoaderIterator
from dethost.loader.loader import Loader
from dethost.verify.contents import Copy, fields_of, form_of, row_digests
from dethost.verify.findings import Finding, listed, named_hosts

MakeBatches: TypeAlias = Callable[[int, int], Iterable[Any]]
# One feature of several batches, with None where a batch lacks it.
Feature: TypeAlias = tuple[str, list[np.ndarray | None]]

PAD_CURE = (
    "Fill every host up to one count and mask the filler, as remainder_options='pad' and the "
    "Loader do."
)
NOTHING = Finding(
    "no examples",
    "No host yields an example, so nothing was checked.",
    "Look at the split, the filter and the batch size, and make a new iterator in each call.",
)


def features_of(
    batches: Sequence[Copy], holds_rows: Callable[[Sequence[Copy]], bool], path: str = ""
) -> Iterator[Feature]:
    """Walks several batches at once.

    A list may hold features, as `[x, y]` does, or the rows of one feature. One batch does not
    tell which, so `holds_rows` is asked, with the list or tuple that each batch has there.
    """
    present = [batch for batch in batches if batch is not None]
    are_sequences = all(isinstance(batch, list | tuple) for batch in present)
    if not present:
        return
    if all(isinstance(batch, np.ndarray) for batch in present):
        yield path or "example", list(batches)
    elif all(isinstance(b, dict) for b in present) or (are_sequences and not holds_rows(batches)):
        fields = [{} if batch is None else fields_of(batch) for batch in batches]
        for name in sorted({name for own in fields for name in own}):
            below = f"{path}/{name}" if path else name
            yield from features_of([own.get(name) for own in fields], holds_rows, below)
    else:
        yield path or "example", [None if b is None else row_digests(b) for b in batches]


def unequal_forms(step: int, name: str, hosts: Mapping[int, np.ndarray | None]) -> list[Finding]:
    """Checks that a feature has one shape and dtype on all hosts."""
    holders = collections.defaultdict(list)
    for host, array in hosts.items():
        holders["absent" if array is None else form_of(array)].append(host)
    if len(holders) <= 1:
        return []
    found = listed(f"{form} on {named_hosts(own)}" for form, own in holders.items())
    message = f"At step {step}, the feature {name!r} is {found}."
    hint = "Pad partial batches and variable lengths to fixed shapes, of one dtype."
    return [Finding("differing shapes or dtypes", message, hint)]


def finite(batches: Any, hint: str = "Set num_epochs.") -> Any:
    if _is_endless(batches):
        raise ArgumentError(f"make_batches returned an endless pipeline. {hint}")
    return batches


def _is_endless(batches: Any) -> bool:
    if isinstance(batches, Loader):
        return batches.plan.num_steps is None
    if isinstance(batches, LoaderIterator):
        return batches.get_state().get("num_epochs") is None
    if callable(getattr(batches, "cardinality", None)):
        return bool(batches.cardinality() == -1)
    try:
        # Grain gives a dataset that repeats without end this length.
        return isinstance(batches, itertools.cycle) or len(batches) == sys.maxsize
    except (TypeError, NotImplementedError):
        return False


def unless_it_exits(check: Callable[..., list[Finding]], *arguments: Any) -> list[Finding]:
    """Runs a check. A pipeline's `sys.exit(0)` would otherwise end the program as a success."""
    try:
        return check(*arguments)
    except SystemExit as exit_:
        message = f"It called sys.exit({exit_.code!r}) before the check was done."
        return [Finding("pipeline error", message, "Return its batches, and do not exit.")]
