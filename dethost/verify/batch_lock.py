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

_CPUS = (
    " Floats may also differ between kinds of CPU: if that is all, pass --leave-out {} with "
    "--write-lock."
)


def lock_of(loader: Loader, seen: Mapping[int, Sightings], left_out: Collection[str]) -> Lock:
    batches: dict[str, dict[str, str] | None] = {}
    for step, features in seen.items():
        for name, (form, whole, _) in features.items():
            batches[name] = {**(batches.get(name) or {}), str(step): f"{form} {whole.hex()[:32]}"}
    batches.update(dict.fromkeys(left_out))
    order = {str(step): lock.digest(sightings.draws_at(loader, step)[:2]) for step in seen}
    settings = json.loads(json.dumps(sightings.settings_of(loader)))
    return {"settings": settings, "order": order, "batches": batches}


def read(path: str) -> Lock:
    locked = lock.read(path, of_loader=True)
    features = [own for own in locked["batches"].values() if own is not None]
    is_sound = all(type(own) is dict and own.keys() <= locked["order"].keys() for own in features)
    if not (is_sound and locked["order"] and all(map(str.isdecimal, locked["order"]))):
        raise FormatError(f"The lock file {path} is damaged. Write it again with --write-lock.")
    return locked


def left_out_of(locked: Lock | None) -> list[str]:
    return [name for name, own in (locked or {}).get("batches", {}).items() if own is None]


def check_left_out(names: Collection[str], seen: Mapping[int, Sightings]) -> None:
    known = sorted({name for features in seen.values() for name in features})
    if unknown := [name for name in names if name not in known]:
        raise ArgumentError(f"--leave-out {unknown[0]!r} is none of the features {known}.")
    if names and set(names) >= set(known):
        raise ArgumentError(f"--leave-out names all of {known}, so no batch would be locked.")


def compare(
    locked: Lock, loader: Loader, seen: Mapping[int, Sightings], left_out: Collection[str]
) -> Report:
    """Compares the lock's own steps, whichever have been checked."""
    steps = [step for step in map(int, locked["order"]) if sightings.has_step(loader, step)]
    own = {step: seen.get(step) or sightings.sightings_at(loader, step) for step in steps}
    current = lock_of(loader, own, left_out)
    report = Report(checked=[f"Compared the settings and the steps {folded(steps)} with the lock."])
    if left_out:
        report.notes.append(f"The lock leaves out {listed(map(repr, left_out))}.")
    settings = differences("", locked["settings"], current["settings"])
    if changes := [f"{name[1:]} was {was:.80} and is {now:.80}" for name, was, now in settings]:
        report.findings.append(Finding("settings changed", f"{listed(changes)}.", CURE))
    if moved := [x for x in steps if locked["order"].get(str(x)) != current["order"][str(x)]]:
        message = f"The steps {folded(moved)} hold other examples."
        report.findings.append(Finding("order changed", message, CURE))
    for name in sorted({*locked["batches"], *current["batches"]} - {*left_out}):
        if change := _change(name, locked["batches"].get(name), current["batches"].get(name)):
            report.findings.append(Finding("content changed", change, CURE))
    return report


def _change(name: str, before: dict[str, str] | None, now: dict[str, str] | None) -> str | None:
    if before is None or now is None:
        return f"The feature {name!r} is {'new' if before is None else 'gone'}."
    if not (steps := [step for step in now if before.get(step) != now[step]]):
        return None
    was, form = (str(own.get(steps[0], "absent ")).rpartition(" ")[0] for own in (before, now))
    if was != form:
        return f"At step {steps[0]}, the feature {name!r} was {was} and is {form}."
    return (
        f"The feature {name!r} has other values at the steps {folded(map(int, steps))}. The data, "
        "a function, or a library such as a tokenizer has changed."
    ) + _CPUS.format(repr(name)) * ("float" in form)
