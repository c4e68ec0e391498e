"""Check that a job's hosts get equal batch counts, no example twice and none missing."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dethost.cli import flags, output, user_code
from dethost.errors import ArgumentError, Error
from dethost.util import arguments
from dethost.verify import locks, playback
from dethost.verify.findings import Finding, Report, format_ranges, pipeline_error
from dethost.verify.job import Job
from dethost.verify.pipeline_checks import check_sharded
from dethost.verify.plan_checks import check_metadata
from dethost.verify.reproducibility import (
    MAX_FIRST_STEPS,
    ReproducibilityCheck,
    usable_host_counts,
)
from dethost.verify.shard_checks import check_shards

_DEFAULT_STEPS = 5
_MAX_DEFAULT_BATCH_SIZE = 2**16
_USED_BY_PIPELINE = "command pipeline key mask_key hosts batch_size size epochs json".split()


class _Outcome(NamedTuple):
    """The result of each of the command's three forms."""

    title: str
    report: Report
    host_counts: list[int]
    skipped_counts: list[int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_job(parser, "host counts and ranges of them, such as 1,2,8-64")
    add = parser.add_argument
    add("--read", action="store_true", help="read every shard, and play every host")
    add("--lock", metavar="FILE", help="compare the order, and with --read the content, with FILE")
    add("--lo", dest="lock", help=argparse.SUPPRESS)  # It would be ambiguous beside --loader.
    add("--write-lock", metavar="FILE", help="write a file for --lock, if all checks hold")
    add("--steps", type=flags.number, metavar="N", help="for --loader: how many (default: 5)")
    add("--leave-out", action="append", metavar="FEATURE", help="for --loader: do not lock it")
    add("--pipeline", metavar="MODULE:FUNCTION", help="check function(host_id, host_count) instead")
    add("--key", default="id", help="for --pipeline: the feature with ids (default: id)")
    add("--mask-key", default="mask", help="for --pipeline: the mask's key (default: mask)")


def run(options: argparse.Namespace) -> int:
    flags.refuse_misplaced(options, loader_only=["steps", "leave_out"])
    if options.loader is not None:
        title, report, counts, skipped = _verify_loader(options)
    elif options.pipeline:
        title, report, counts, skipped = _verify_pipeline(options)
    else:
        title, report, counts, skipped = _verify_job(options)
    if skipped:
        ranges = format_ranges(skipped)
        note = f"Skipped the host counts {ranges}, which do not divide the batch size."
        report.notes.insert(0, note)
    if not options.pipeline and (options.key != "id" or options.mask_key != "mask"):
        report.notes.append("--key and --mask-key were not used: they are for --pipeline.")
    if options.json:
        output.print_json({**output.report_as_json(report), "hosts": counts, "skipped": skipped})
    else:
        print(title, end="\n\n")
        output.print_report(report)
    return 1 if report.findings else 0


def _host_counts_of_flags(options: argparse.Namespace) -> tuple[list[int], list[int]]:
    """Returns the counts of `--hosts` that divide `--batch-size`, and those that are skipped."""
    may_skip = flags.host_counts(options.hosts)
    batch_size = arguments.optional_integer("--batch-size", options.batch_size, least=1)
    if batch_size is None:
        return list(may_skip), []
    return usable_host_counts([batch_size], may_skip)


# A job that the flags describe.


def _verify_job(options: argparse.Namespace) -> _Outcome:
    counts, skipped = _host_counts_of_flags(options)
    if options.batch_size is None and math.lcm(*counts) > _MAX_DEFAULT_BATCH_SIZE:
        raise ArgumentError(
            f"No one batch size suggests itself for --hosts {options.hosts}. Give --batch-size."
        )
    job = flags.job_of(options, options.batch_size or math.lcm(*counts))
    if options.read and job.catalog is None:
        raise ArgumentError("--read needs a DATASET, since --size has nothing to read.")
    locked = locks.read(options.lock) if options.lock else None
    report = check_metadata(job, counts)
    current = locks.job_lock(job, counts) if locked or options.write_lock else {}
    if options.read:
        report.add(_check_data(job, counts, current))
    if locked:
        report.add(locks.compare_job(locked, current))
    if options.write_lock:
        locks.write_unless_failed(current, report, options.write_lock, options.write_lock)
    report.findings = list(dict.fromkeys(report.findings))
    return _Outcome(output.job_headline(job), report, counts, skipped)


def _check_data(job: Job, counts: Sequence[int], lock: locks.Lock) -> Report:
    """Reads and plays the job, and adds what it saw to the lock."""
    assert job.catalog is not None
    report = check_shards(job.catalog, job.parts, job.index_dir)
    if report.findings:
        report.notes.append("The hosts were not played, since the shards are not sound.")
        return report
    output.start_tensorflow()
    try:
        stored = playback.stored_fingerprints(job)
    except ArgumentError:
        raise
    except Error as error:
        report.findings.append(Finding("damaged record", str(error), "Restore its shard."))
        return report
    locks.add_content(lock, job, stored)
    for count in counts:
        played_report, played = playback.check_played(job, count, stored)
        report.add(played_report.on_hosts(count))
        if job.policy:  # The order of host shares also rests on TensorFlow's shuffle.
            locks.add_played(lock, count, played)
    return report


# A user's Loader.


def _verify_loader(options: argparse.Namespace) -> _Outcome:
    flags.refuse_epochs(options)
    if options.leave_out and not (options.lock or options.write_lock):
        raise ArgumentError("--leave-out keeps a feature out of a lock. Add --write-lock FILE.")
    steps = arguments.optional_integer("--steps", options.steps, least=1, most=MAX_FIRST_STEPS)
    may_skip = flags.host_counts(options.hosts)
    locked = locks.read(options.lock, of_loader=True) if options.lock else None
    newly_left_out = options.leave_out or []
    already_left_out = locks.left_out_features(locked) if locked else []
    left_out = sorted({*newly_left_out, *already_left_out})
    # Before the user's code runs, which may change the working directory.
    lock_path = options.write_lock and os.path.abspath(options.write_lock)

    with user_code.running():
        make_loader = user_code.LoaderMaker(options.loader)
        loader = make_loader()
        counts, skipped = usable_host_counts(loader.plan.batch_sizes(), may_skip)
        check = ReproducibilityCheck(loader, make_loader, counts, steps or _DEFAULT_STEPS)
        report = check.run()
        if not report.findings:
            locks.refuse_unknown_features(newly_left_out, check.digests)
        if locked and report.findings:
            report.notes.append("The lock was not compared, since a check failed.")
        elif locked:
            try:
                report.add(locks.compare_loader(locked, loader, check.digests, left_out))
            except Error as error:
                report.findings.append(pipeline_error(str(error)))
    if lock_path:
        current = locks.loader_lock(loader, check.digests, left_out)
        locks.write_unless_failed(current, report, lock_path, options.write_lock)
    return _Outcome(output.loader_headline(options.loader, loader.plan), report, counts, skipped)


# A user's function from `(host_id, host_count)` to batches.


def _verify_pipeline(options: argparse.Namespace) -> _Outcome:
    counts, skipped = _host_counts_of_flags(options)
    if options.lock or options.write_lock:
        raise ArgumentError("A lock is for dethost's own plans, so it goes without --pipeline.")
    output.silence_tensorflow()
    size = arguments.optional_integer("--size", options.size, most=2**31)
    expected = None
    if size is not None:
        expected = list(range(size)) * arguments.integer("--epochs", options.epochs, least=1)
    checked = f"Played every host twice, for the host counts {format_ranges(counts)}."
    report = Report(checked=[checked], notes=_pipeline_notes(options))
    # What the user's code prints must not get into --json's output.
    with contextlib.redirect_stdout(sys.stderr):
        function = user_code.import_function("--pipeline", options.pipeline)
        for count in counts:
            try:
                findings = check_sharded(function, count, options.key, expected, options.mask_key)
            except ArgumentError:
                raise
            except Exception as error:
                findings = [pipeline_error(f"It raised {error!r}.")]
            report.add(Report(findings).on_hosts(count))
    return _Outcome(f"The pipeline {options.pipeline}", report, counts, skipped)


def _pipeline_notes(options: argparse.Namespace) -> list[str]:
    """Lists what --pipeline does not check, though a reader might believe that it has."""
    unused = flags.given_flags(options, [x for x in vars(options) if x not in _USED_BY_PIPELINE])
    if options.size is None and options.epochs != 1:
        unused.append("--epochs")
    notes = []
    if unused:
        verb = "were" if len(unused) > 1 else "was"
        notes.append(f"{', '.join(unused)} {verb} not used: --pipeline only calls your function.")
    if options.batch_size is not None:
        notes.append("--batch-size was not used, except to choose the host counts that divide it.")
    notes.append(
        "The host counts were not compared with each other. "
        "dethost.testing.assert_topology_independent does that."
    )
    if options.size is None:
        notes.append("Missing examples were not looked for. --size N expects ids 0 to N-1.")
    return notes
