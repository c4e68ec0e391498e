"""Check that a job's hosts get equal batch counts, no example twice and none missing."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Sequence

from dethost.cli import flags, output, user_code, verify_loader
from dethost.errors import ArgumentError, Error
from dethost.util import arguments
from dethost.verify import lock
from dethost.verify.batches import unless_it_exits
from dethost.verify.dry_checks import check_metadata, on_hosts
from dethost.verify.findings import Finding, Report, folded
from dethost.verify.host_counts import usable_counts
from dethost.verify.job import Job
from dethost.verify.shard_checks import check_shards
from dethost.verify.sharding import check_sharded

_USED_BY_PIPELINE = "command pipeline key mask_key hosts batch_size size epochs json".split()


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
    check = _check_flags if options.loader is None else verify_loader.check
    title, report, counts, skipped = check(options)
    if skipped:
        note = f"Skipped the host counts {folded(skipped)}, which do not divide the batch size."
        report.notes.insert(0, note)
    if not options.pipeline and (options.key, options.mask_key) != ("id", "mask"):
        report.notes.append("--key and --mask-key were not used: they are for --pipeline.")
    if options.json:
        output.print_json({**output.report_as_json(report), "hosts": counts, "skipped": skipped})
    else:
        print(title, end="\n\n")
        output.print_report(report)
    return 1 if report.findings else 0


def _check_flags(options: argparse.Namespace) -> tuple[str, Report, list[int], list[int]]:
    flags.refuse_without_loader(options, "steps", "leave_out")
    counts, skipped = _usable_counts(options)
    if options.pipeline:
        return f"The pipeline {options.pipeline}", _check_pipeline(options, counts), counts, skipped
    job = flags.job_of(options, _batch_size(options, counts))
    return output.headline(job), _check_job(job, counts, options), counts, skipped


def _batch_size(options: argparse.Namespace, counts: Sequence[int]) -> int:
    size: int = math.lcm(*counts) if options.batch_size is None else options.batch_size
    if options.batch_size is None and size > 2**16:
        raise ArgumentError(
            f"No one batch size suggests itself for --hosts {options.hosts}. Give --batch-size."
        )
    return size


def _usable_counts(options: argparse.Namespace) -> tuple[list[int], list[int]]:
    named = flags.host_counts(options.hosts)
    size = arguments.optional_integer("--batch-size", options.batch_size, least=1) or 0
    return usable_counts([size], named)


def _check_job(job: Job, counts: Sequence[int], options: argparse.Namespace) -> Report:
    if options.read and job.catalog is None:
        raise ArgumentError("--read needs a DATASET, since --size has nothing to read.")
    locked = lock.read(options.lock) if options.lock else None
    report = check_metadata(job, counts)
    current = lock.from_metadata(job, counts) if locked or options.write_lock else {}
    if options.read:
        report.add(_read(job, counts, current))
    if locked:
        report.add(lock.compare(locked, current))
    if options.write_lock:
        lock.write_unless_failed(report, options.write_lock, current, options.write_lock)
    report.findings = list(dict.fromkeys(report.findings))
    return report


def _read(job: Job, counts: Sequence[int], current: lock.Lock) -> Report:
    """Reads and plays the job, and adds what it saw to the lock."""
    assert job.catalog is not None
    report = check_shards(job.catalog, job.parts, job.index_dir)
    if report.findings:
        report.notes.append("The hosts were not played, since the shards are not sound.")
        return report
    output.start_tensorflow()
    from dethost.verify import playing

    try:
        stored = playing.stored_fingerprints(job)
    except ArgumentError:
        raise
    except Error as error:
        report.findings.append(Finding("damaged record", str(error), "Restore its shard."))
        return report
    current["content"] = lock.content_of(job, stored)
    for count in counts:
        own, played = playing.check_played(job, count, stored)
        report.add(on_hosts(own, count))
        if job.policy:  # The order of host shares also rests on TensorFlow's shuffle.
            current.setdefault("played", {}).update(lock.played_on(count, played))
    return report


def _check_pipeline(options: argparse.Namespace, counts: Sequence[int]) -> Report:
    if options.lock or options.write_lock:
        raise ArgumentError("A lock is for dethost's own plans, so it goes without --pipeline.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    size = arguments.optional_integer("--size", options.size, most=2**31)
    expected = None
    if size is not None:
        expected = [*range(size)] * arguments.integer("--epochs", options.epochs, least=1)
    report = Report(checked=[f"Played every host twice, for the host counts {folded(counts)}."])
    report.notes += _not_done(options)
    if expected is None:
        report.notes.append("Missing examples were not looked for. --size N expects ids 0 to N-1.")
    # The user's own prints must not get into --json's output.
    with contextlib.redirect_stdout(sys.stderr):
        function = user_code.imported("--pipeline", options.pipeline)
        for count in counts:
            try:
                findings = unless_it_exits(
                    check_sharded, function, count, options.key, expected, options.mask_key
                )
            except ArgumentError:
                raise
            except Exception as error:
                findings = [Finding("pipeline error", f"It raised {error!r}.", "Mend that first.")]
            report.add(on_hosts(Report(findings), count))
    return report


def _not_done(options: argparse.Namespace) -> list[str]:
    """Says what a reader might believe that --pipeline has checked."""
    unused = [
        "DATASET" if name == "dataset" else f"--{name.replace('_', '-')}"
        for name, value in vars(options).items()
        if name not in _USED_BY_PIPELINE and value is not None and value is not False
    ]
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
    return notes
