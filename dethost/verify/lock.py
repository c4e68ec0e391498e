"""Lock files: digests of a job's order and content, to compare later runs with."""

import hashlib
import itertools
import json
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dethost.errors import ArgumentError, FormatError
from dethost.planning.plan import settings_of
from dethost.planning.shares import describe, slice_parts
from dethost.planning.state import check_version
from dethost.sources.tfds import canonical
from dethost.storage.local import LocalStore
from dethost.util.vectors import UInt64s
from dethost.verify import plan_checks
from dethost.verify.findings import Finding, Report, listed
from dethost.verify.job import Job

Lock: TypeAlias = dict[str, dict[str, Any]]

VERSION = 1
_SECTIONS = ("settings", "order", "content", "played", "batches")
_CONTENT_PIECES = 16
_SAMPLED_STEPS = 64
_LARGEST_FILE = 16 << 20
CURE = "If that is intended, write the lock again with --write-lock."


def digest(chunks: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk.encode() if isinstance(chunk, str) else chunk.astype("<u8").tobytes())
    return hashed.hexdigest()[:32]


def from_metadata(job: Job, host_counts: Sequence[int]) -> Lock:
    plan = job.plan
    identity = {
        "dataset": job.catalog and job.catalog.info.full_name,
        "split": canonical(job.parts),
    }
    settings = {**settings_of(plan, identity), "remainder": job.policy and job.policy.value}
    if job.policy:
        order = {
            f"the shares of {count} hosts": digest(
                f"{describe(load.share)} {load.batches}\n" for load in job.loads(count)
            )
            for count in host_counts
        }
        if job.catalog:  # TFDS interleaves shards, so their lengths are part of the order.
            ranges = job.catalog.shard_ranges(job.parts)
            order["the shards' lengths"] = digest(f"{s.skip} {s.take}\n" for s in ranges)
    elif plan_checks.is_enumerable(plan):
        order = {"all steps": digest(plan_checks.stream(plan))}
    else:
        order = {
            "sampled steps": digest(
                map(plan.indices, plan_checks.sampled_steps(plan, _SAMPLED_STEPS))
            )
        }
    return {"settings": settings, "order": order}


def content_of(job: Job, fingerprints: UInt64s) -> dict[str, str]:
    """Digests the decoded examples in a few pieces, so that a change can be placed."""
    bounds = sorted({job.size * piece // _CONTENT_PIECES for piece in range(_CONTENT_PIECES + 1)})
    return {
        describe(list(slice_parts(job.parts, start, stop))): digest([fingerprints[start:stop]])
        for start, stop in itertools.pairwise(bounds)
    }


def played_on(host_count: int, played: Sequence[UInt64s]) -> dict[str, str]:
    return {f"the batches of {host_count} hosts": digest([np.zeros(0), *played])}


def write(path: str, lock: Lock) -> None:
    LocalStore().write(path, [json.dumps({"version": VERSION, **lock}, indent=2).encode(), b"\n"])


def write_unless_failed(report: Report, path: str, lock: Lock, name: str) -> None:
    if report.findings:
        report.notes.append(f"{name} was not written, since a check failed.")
    else:
        write(path, lock)
        report.notes.append(f"Wrote {name}.")


def read(path: str, *, of_loader: bool = False) -> Lock:
    try:
        with pathlib.Path(path).open("rb") as file:
            lock = parse(file.read(_LARGEST_FILE), path)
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
    return lock


def parse(content: bytes, path: str) -> Lock:
    try:
        # From bytes, `json` detects UTF-8, UTF-16 and a byte-order mark.
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = "it has merge-conflict markers" if b"<<<<<<<" in content else error
        raise FormatError(f"The lock file {path} is not valid JSON: {cause}.") from error
    if isinstance(stored, dict) and "version" in stored:
        check_version(f"lock file {path}", stored["version"], VERSION)
        lock = {section: stored[section] for section in _SECTIONS if section in stored}
        if {"settings", "order"} <= lock.keys() and all(
            type(part) is dict for part in lock.values()
        ):
            return lock
    raise FormatError(f"{path} is no lock file of dethost's. Write one with --write-lock.")


def compare(locked: Lock, current: Lock) -> Report:
    report = Report(
        checked=[
            "Compared the "
            f"{' and '.join(s for s in _SECTIONS[1:3] if s in locked and s in current)} with the "
            "lock."
        ]
    )
    before, now = locked["settings"], current["settings"]
    if fields := _differing(before, now):
        changes = listed(
            f"{field} was {before.get(field)!r} and is {now.get(field)!r}" for field in fields
        )
        report.findings.append(Finding("settings changed", f"{changes}.", CURE))
        return report
    for section in _SECTIONS[1:]:
        if section in locked and section in current:
            report.findings += _changes(section, locked[section], current[section])
    if "content" in locked and "content" not in current:
        report.notes.append("The lock also has the content's digest, which needs --read.")
    if "content" in current and "content" not in locked:
        report.notes.append("The lock has no digest of the content. Write it with --read for one.")
    return report


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def _changes(section: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Finding]:
    names = _differing(before, now)
    if not names:
        return []
    if unmatched := [name for name in names if name not in before or name not in now]:
        message = f"The lock and this run cover other things: {listed(unmatched)}."
        return [Finding("settings changed", message, f"Use the lock's --hosts. {CURE}")]
    if section == "content":
        return [Finding("content changed", f"Examples differ in {listed(names)}.", CURE)]
    return [Finding("order changed", f"With the same settings, {listed(names)} differ.", CURE)]
