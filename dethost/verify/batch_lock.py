"""The lock of a user's own Loader: digests of its batches, feature by feature."""

import json
from collections.abc import Collection, Mapping

from dethost.errors import ArgumentError, FormatError
from dethost.loader.loader import Loader
from dethost.planning.state import differences
from dethost.verify import lock, sightings
from dethost.verify.findings import Finding, Report, folded, listed
from dethost.verify.lock import CURE, Lock
from dethost.verify.sightings import Sightings

_ANY = "*"
_CPUS = (
    " Floats may also differ between kinds of CPU: if that is all, pass --leave-out {} with "
    "--write-lock."
)


def lock_of(loader: Loader, seen: Mapping[int, Sightings], left_out: Collection[str]) -> Lock:
    batches: dict[str, dict[str, str]] = {}
    for step, features in seen.items():
        for name, (form, whole, _) in features.items():
            values = _ANY if _is_among(name, left_out) else whole.hex()[:32]
            batches.setdefault(name, {})[str(step)] = f"{form} {values}"
    order = {str(step): lock.digest(sightings.draws_at(loader, step)[:2]) for step in seen}
    settings = json.loads(json.dumps(sightings.settings_of(loader)))
    return {"settings": settings, "order": order, "batches": batches}


def read(path: str) -> Lock:
    locked = lock.read(path, of_loader=True)
    is_valid = all(
        type(own) is dict and all(x in locked["order"] and type(own[x]) is str for x in own)
        for own in locked["batches"].values()
    )
    if not (is_valid and locked["order"] and all(map(str.isdecimal, locked["order"]))):
        raise FormatError(f"The lock file {path} is damaged. Write it again with --write-lock.")
    return locked


def _is_among(name: str, names: Collection[str]) -> bool:
    return any(f"{name}/".startswith(f"{other}/") for other in names)


def left_out_of(locked: Lock | None) -> list[str]:
    features = (locked or {}).get("batches", {}).items()
    return [name for name, own in features if any(x.endswith(_ANY) for x in own.values())]


def check_left_out(names: Collection[str], seen: Mapping[int, Sightings]) -> None:
    known = sorted({name for features in seen.values() for name in features})
    if unknown := [name for name in names if not any(_is_among(x, [name]) for x in known)]:
        raise ArgumentError(f"--leave-out {unknown[0]!r} is none of the features {known}.")


def compare(
    locked: Lock, loader: Loader, seen: Mapping[int, Sightings], left_out: Collection[str]
) -> Report:
    """Compares the lock's own steps, whichever have been checked."""
    steps = [step for step in map(int, locked["order"]) if sightings.has_step(loader, step)]
    own = {step: seen.get(step) or sightings.sightings_at(loader, step) for step in steps}
    current = lock_of(loader, own, left_out)
    report = Report(checked=[f"Compared the settings and the steps {folded(steps)} with the lock."])
    if left_out:
        report.notes.append(f"The lock leaves out the values of {listed(map(repr, left_out))}.")
    settings = differences("", locked["settings"], current["settings"])
    if changes := [f"{name[1:]} was {was:.80} and is {now:.80}" for name, was, now in settings]:
        report.findings.append(Finding("settings changed", f"{listed(changes)}.", CURE))
    if moved := [x for x in steps if locked["order"].get(str(x)) != current["order"][str(x)]]:
        message = f"The steps {folded(moved)} hold other examples."
        report.findings.append(Finding("order changed", message, CURE))
    for name in sorted({*locked["batches"], *current["batches"]}):
        if change := _change(name, locked["batches"].get(name), current["batches"].get(name)):
            report.findings.append(Finding("content changed", change, CURE))
    return report


def _change(name: str, before: dict[str, str] | None, now: dict[str, str] | None) -> str | None:
    if before is None or now is None:
        return f"The feature {name!r} is {'new' if before is None else 'gone'}."
    if not (steps := [step for step in now if before.get(step) != now[step]]):
        return None
    was, form = (str(own.get(steps[0], "absent ")).rpartition(" ")[0] for own in (before, now))
    if was == form and now[steps[0]].endswith(_ANY):
        return None
    if was != form:
        return f"At step {steps[0]}, the feature {name!r} was {was} and is {form}."
    return (
        f"The feature {name!r} has other values at the steps {folded(map(int, steps))}. The data, "
        "a function, or a library such as a tokenizer has changed."
    ) + _CPUS.format(repr(name)) * ("float" in form)
