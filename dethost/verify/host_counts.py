"""Whether the hosts' batches of a Loader, put together, are the batch of one host."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dethost.errors import ArgumentError
from dethost.loader.loader import Loader, engine_of
from dethost.util import arguments
from dethost.verify.causes import located
from dethost.verify.contents import digest, form_of, row_digests
from dethost.verify.findings import Finding, listed
from dethost.verify.sightings import Difference, arrays_of

_MOST_ADDED_HOSTS = 64


def usable_counts(sizes: Sequence[int], named: Mapping[int, bool]) -> tuple[list[int], list[int]]:
    """Returns the counts that divide all sizes, and the rest. `named` says which may be skipped."""
    unfit = [count for count in named if math.gcd(*sizes) % count]
    for count in unfit:
        if not named[count] or len(unfit) == len(named):
            size = next(size for size in sizes if size % count)
            raise ArgumentError(arguments.indivisible(size, count, "hosts"))
    return [count for count in named if not math.gcd(*sizes) % count], unfit


def several_hosts(loader: Loader, counts: Sequence[int]) -> list[int]:
    """Returns the counts above 1, or else the least that fits, so that there is a comparison."""
    common = math.gcd(*loader.plan.schedule.sizes)
    fitting = [count for count in range(2, _MOST_ADDED_HOSTS + 1) if not common % count]
    return [count for count in counts if count > 1] or fitting[:1]


def check_step(loader: Loader, step: int, counts: Sequence[int]) -> Finding | None:
    whole = arrays_of(loader.batch(step, host_id=0, host_count=1))
    for count in counts:
        hosts = [
            arrays_of(loader.batch(step, host_id=host, host_count=count)) for host in range(count)
        ]
        for name in sorted({*whole, *(name for own in hosts for name in own)}):
            if name not in whole or not all(name in own for own in hosts):
                return _finding(loader, Difference(step, name, None, "is absent on some"), count)
            parts = [own[name] for own in hosts]
            if finding := _compared(loader, Difference(step, name, None), whole[name], parts):
                return finding
    return None


def _compared(
    loader: Loader, found: Difference, whole: np.ndarray, parts: list[np.ndarray]
) -> Finding | None:
    forms, first, count = list(dict.fromkeys(map(form_of, parts))), parts[0], len(parts)
    size = loader.plan.schedule.size(found.step)
    if forms == [form_of(whole)]:  # It has no rows, as a constant has none.
        is_same = all(digest(part) == digest(whole) for part in parts)
        return None if is_same else _finding(loader, found._replace(row=0), count)
    is_part = len(forms) == 1 and (first.ndim, first.dtype) == (whole.ndim, whole.dtype)
    axes = [n for n in range(whole.ndim) if is_part and first.shape[n] != whole.shape[n]]
    if len(axes) != 1 or first.shape[axes[0]] * count != whole.shape[axes[0]]:
        how = f"is {form_of(whole)} on one host, and {listed(forms)} on several"
        return _finding(loader, found._replace(how=how), count)
    joined = np.concatenate(parts, axes[0])
    # The second is for rows that are cut into a fixed number of groups, one for each device.
    if digest(whole) in (digest(joined), digest(np.stack(parts).reshape(whole.shape))):
        return None
    if not whole.shape[axes[0]] % size:
        rows = (np.moveaxis(x, axes[0], 0).reshape(size, -1) for x in (whole, joined))
        found = found._replace(row=int(np.not_equal(*map(row_digests, rows)).argmax()))
    is_rounding = whole.dtype.kind == "f" and np.allclose(whole, joined, 1e-5, 0, equal_nan=True)
    return _finding(loader, found, count, is_rounding=is_rounding)


def _finding(
    loader: Loader, found: Difference, count: int, *, is_rounding: bool = False
) -> Finding:
    cause = "batch_fn mixes rows, as a mean, a sort or a cut to the longest row does"
    hint = (
        "It sees only one host's rows, so treat each alone, and do the rest in the jitted step, "
        "on the global batch."
    )
    if engine_of(loader).batch_fn is None:
        cause = "an example depends on those that were read before it or with it"
        hint = "Compute it from its index and preprocess_fn's `rng` alone."
    elif is_rounding:
        cause += ", or it rounds otherwise for another number of rows: the values are close"
        hint += " Move inexact arithmetic to preprocess_fn."
    message = (
        f"{count} hosts gave other batches than one. {located(loader, found)} Most likely, {cause}."
    )
    return Finding("depends on the host count", message, hint)
