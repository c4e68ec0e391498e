"""Lock files: digests of a run's order and content, to compare later runs with.

A lock is JSON with a `"version"` and some sections, each a dict. Every lock has `"settings"` and
`"order"`. The lock of a job may add `"content"` and `"played"`, which take `--read`. The lock of a
user's Loader adds `"batches"`, and `"data"`, which a lock may lack. Locks are stored, so no name
and no digest may change.
"""

import hashlib
import itertools
import json
import pathlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dethost.errors import ArgumentError, FormatError
from dethost.loader.loader import Loader, engine_of
from dethost.planning.plan import settings_of
from dethost.planning.shares import describe, slice_parts
from dethost.planning.state import check_version
from dethost.sources.tfds import canonical
from dethost.storage.local import LocalStore
from dethost.util.arguments import format_list
from dethost.util.vectors import UInt64s
from dethost.verify import batch_digests, plan_checks
from dethost.verify.batch_digests import BatchDigest
from dethost.verify.findings import Finding, Report, format_changes, format_ranges
from dethost.verify.job import Job

Lock: TypeAlias = dict[str, dict[str, Any]]

VERSION = 1
_SECTIONS = ("settings", "order", "content", "played", "batches", "data")
_CONTENT_PIECES = 16
_DIGEST_CHARS = 32
_MAX_FILE_BYTES = 16 << 20
# Stands in place of the digest of a feature whose values are not locked.
_ANY_VALUES = "*"
_HINT = "If that is intended, write the lock again with --write-lock."


def read(path: str, *, of_loader: bool = False) -> Lock:
    """Reads a lock, and refuses a job's if a Loader's is asked for, or the other way round."""
    try:
        with pathlib.Path(path).open("rb") as file:
            lock = parse(file.read(_MAX_FILE_BYTES), path)
    except OSError as error:
        raise ArgumentError(
            f"The lock file {path} cannot be read: {error.strerror}. Write it with --write-lock."
        ) from error
    if ("batches" in lock) != of_loader:
        way = "without" if of_loader else "with"
        raise ArgumentError(
            f"The lock file {path} was written {way} --loader. Check it {way} that, or write "
            "another with --write-lock."
        )
    if of_loader and not _is_valid_loader_lock(lock):
        raise FormatError(f"The lock file {path} is damaged. Write it again with --write-lock.")
    return lock


def parse(content: bytes, path: str) -> Lock:
    """Returns the sections of a lock file. `path` is for messages."""
    try:
        # From bytes, `json` detects UTF-8, UTF-16 and a byte-order mark.
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = "it has merge-conflict markers" if b"<<<<<<<" in content else error
        raise FormatError(f"The lock file {path} is not valid JSON: {cause}.") from error
    if isinstance(stored, dict) and "version" in stored:
        check_version(f"lock file {path}", stored["version"], VERSION)
        lock = {name: stored[name] for name in _SECTIONS if name in stored}
        are_dicts = all(type(section) is dict for section in lock.values())
        if are_dicts and "settings" in lock and "order" in lock:
            return lock
    raise FormatError(f"{path} is no lock file of dethost's. Write one with --write-lock.")


def write_unless_failed(lock: Lock, report: Report, path: str, shown_path: str) -> None:
    """Writes the lock if the report has no findings, and adds a note that says which it was."""
    if report.findings:
        report.notes.append(f"{shown_path} was not written, since a check failed.")
        return
    text = json.dumps({"version": VERSION, **lock}, indent=2)
    LocalStore().write(path, [text.encode(), b"\n"])
    report.notes.append(f"Wrote {shown_path}.")


def _digest(chunks: Iterable[Any]) -> str:
    """Digests strings and arrays of integers."""
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk.encode() if isinstance(chunk, str) else chunk.astype("<u8").tobytes())
    return hashed.hexdigest()[:_DIGEST_CHARS]


# The lock of a job.


def job_lock(job: Job, host_counts: Sequence[int]) -> Lock:
    """Returns the sections that follow from the metadata alone."""
    identity = {
        "dataset": job.catalog and job.catalog.info.full_name,
        "split": canonical(job.parts),
    }
    settings = {**settings_of(job.plan, identity), "remainder": job.policy and job.policy.value}
    return {"settings": settings, "order": _order_digests(job, host_counts)}


def _order_digests(job: Job, host_counts: Sequence[int]) -> dict[str, str]:
    if job.policy is None:
        plan = job.plan
        if plan_checks.is_enumerable(plan):
            return {"all steps": _digest(plan_checks.all_indices(plan))}
        return {"sampled steps": _digest(map(plan.indices, plan_checks.sample_steps(plan)))}
    order = {}
    for count in host_counts:
        lines = (f"{describe(load.share)} {load.batches}\n" for load in job.loads(count))
        order[f"the shares of {count} hosts"] = _digest(lines)
    if job.catalog:  # TFDS interleaves shards, so their lengths are part of the order.
        shards = job.catalog.shard_ranges(job.parts)
        order["the shards' lengths"] = _digest(f"{shard.skip} {shard.take}\n" for shard in shards)
    return order


def add_content(lock: Lock, job: Job, fingerprints: UInt64s) -> None:
    """Adds digests of the decoded examples, in a few pieces so that a change can be placed."""
    bounds = sorted({job.size * piece // _CONTENT_PIECES for piece in range(_CONTENT_PIECES + 1)})
    lock["content"] = {}
    for start, stop in itertools.pairwise(bounds):
        name = describe(list(slice_parts(job.parts, start, stop)))
        lock["content"][name] = _digest([fingerprints[start:stop]])


def add_played(lock: Lock, host_count: int, played: Sequence[UInt64s]) -> None:
    """Adds a digest of the fingerprints that each host has yielded."""
    lock.setdefault("played", {})[f"the batches of {host_count} hosts"] = _digest(played)


def compare_job(locked: Lock, current: Lock) -> Report:
    """Compares the settings and, if those are equal, the sections that both locks have."""
    shared = [name for name in _SECTIONS[1:] if name in locked and name in current]
    compared = " and ".join(name for name in ("order", "content") if name in shared)
    report = Report(checked=[f"Compared the {compared} with the lock."])
    before = locked["settings"]
    now = current["settings"]
    changes = [
        f"{field} was {before.get(field)!r} and is {now.get(field)!r}"
        for field in _changed_keys(before, now)
    ]
    if changes:
        report.findings.append(Finding("settings changed", f"{format_list(changes)}.", _HINT))
        return report
    for name in shared:
        report.findings += _compare_section(name, locked[name], current[name])
    if "content" in locked and "content" not in current:
        report.notes.append("The lock also has the content's digest, which needs --read.")
    if "content" in current and "content" not in locked:
        report.notes.append("The lock has no digest of the content. Write it with --read for one.")
    return report


def _changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key)]


def _compare_section(name: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Finding]:
    changed = _changed_keys(before, now)
    if not changed:
        return []
    unmatched = [key for key in changed if key not in before or key not in now]
    if unmatched:
        message = f"The lock and this run cover other things: {format_list(unmatched)}."
        return [Finding("settings changed", message, f"Use the lock's --hosts. {_HINT}")]
    if name == "content":
        return [Finding("content changed", f"Examples differ in {format_list(changed)}.", _HINT)]
    message = f"With the same settings, {format_list(changed)} differ."
    return [Finding("order changed", message, _HINT)]


# The lock of a user's Loader.


def loader_lock(
    loader: Loader, digests: Mapping[int, BatchDigest], left_out: Collection[str]
) -> Lock:
    """Locks these steps. Of the features in `left_out`, only the dtype and shape are locked.

    `"order"` has a digest for each step, and `"batches"` has "SPEC DIGEST" by feature and step.
    """
    order = {}
    batches: dict[str, dict[str, str]] = {}
    for step, batch in digests.items():
        draws = batch_digests.draws_at(loader, step)
        order[str(step)] = _digest([draws.sources, draws.indices])
        for name, feature in batch.items():
            is_left_out = any(_is_within(name, outer) for outer in left_out)
            values = _ANY_VALUES if is_left_out else feature.digest.hex()[:_DIGEST_CHARS]
            batches.setdefault(name, {})[str(step)] = f"{feature.spec} {values}"
    # Through JSON, so that they compare equal to those that are read back.
    settings = json.loads(json.dumps(batch_digests.settings_of(loader)))
    data = engine_of(loader).exact_digests()
    return {"settings": settings, "order": order, "batches": batches, "data": data}


def _is_valid_loader_lock(lock: Lock) -> bool:
    steps = lock["order"]
    if not steps or not all(step.isdecimal() for step in steps):
        return False
    for entries in lock["batches"].values():
        if type(entries) is not dict:
            return False
        if not all(step in steps and type(entry) is str for step, entry in entries.items()):
            return False
    return all(type(digests) is list for digests in lock.get("data", {}).values())


def _is_within(feature: str, outer: str) -> bool:
    """Whether a feature is `outer`, or nested in it."""
    return f"{feature}/".startswith(f"{outer}/")


def left_out_features(lock: Lock) -> list[str]:
    """Returns the features whose values a Loader's lock does not hold."""
    return [
        name
        for name, entries in lock["batches"].items()
        if any(entry.endswith(_ANY_VALUES) for entry in entries.values())
    ]


def refuse_unknown_features(left_out: Collection[str], digests: Mapping[int, BatchDigest]) -> None:
    known = sorted({feature for batch in digests.values() for feature in batch})
    for name in left_out:
        if not any(_is_within(feature, name) for feature in known):
            raise ArgumentError(f"--leave-out {name!r} is none of the features {known}.")


def compare_loader(
    locked: Lock, loader: Loader, digests: Mapping[int, BatchDigest], left_out: Collection[str]
) -> Report:
    """Compares the steps that the lock has. Those that `digests` lacks are made now."""
    steps = [step for step in map(int, locked["order"]) if batch_digests.has_step(loader, step)]
    needed = {step: digests.get(step) or batch_digests.digest_step(loader, step) for step in steps}
    current = loader_lock(loader, needed, left_out)
    checked = f"Compared the settings and the steps {format_ranges(steps)} with the lock."
    report = Report(checked=[checked])
    if left_out:
        names = format_list(map(repr, left_out))
        report.notes.append(f"The lock leaves out the values of {names}.")

    if changes := format_changes(locked["settings"], current["settings"]):
        report.findings.append(Finding("settings changed", f"{changes}.", _HINT))

    moved = [step for step, now in current["order"].items() if locked["order"].get(step) != now]
    if moved:
        message = f"The steps {format_ranges(map(int, moved))} hold other examples."
        report.findings.append(Finding("order changed", message, _HINT))

    for name in sorted({*locked["batches"], *current["batches"]}):
        change = _feature_change(name, locked["batches"].get(name), current["batches"].get(name))
        if change:
            report.findings.append(Finding("content changed", change, _HINT))

    if "data" not in locked:
        report.notes.append("The lock has no fingerprint of the data. Write it again for one.")
    for name, digests_before in locked.get("data", {}).items():
        pairs = zip(digests_before, current["data"].get(name, []), strict=False)
        if any(before and now and before != now for before, now in pairs):
            source = f"The source {name!r}" if name else "The source"
            message = f"{source} has another fingerprint, so its data has changed."
            report.findings.append(Finding("content changed", message, _HINT))
    return report


def _feature_change(
    name: str, before: Mapping[str, str] | None, now: Mapping[str, str] | None
) -> str | None:
    """Says how a feature's entries differ from the locked ones, if they do."""
    if before is None or now is None:
        return f"The feature {name!r} is {'new' if before is None else 'gone'}."
    steps = [step for step in now if before.get(step) != now[step]]
    if not steps:
        return None
    first = steps[0]
    old_spec = before[first].rpartition(" ")[0] if first in before else "absent"
    new_spec, _, new_values = now[first].rpartition(" ")
    if old_spec != new_spec:
        return f"At step {first}, the feature {name!r} was {old_spec} and is {new_spec}."
    if new_values == _ANY_VALUES:
        return None
    message = (
        f"The feature {name!r} has other values at the steps {format_ranges(map(int, steps))}. "
        "The data, a function, or a library such as a tokenizer has changed."
    )
    if "float" in new_spec:
        message += (
            f" Floats may also differ between kinds of CPU: if that is all, pass --leave-out "
            f"{name!r} with --write-lock."
        )
    return message
