"""`dethost verify --loader`."""

import argparse
import os

from dethost.cli import flags, output, user_code
from dethost.errors import ArgumentError, Error
from dethost.util import arguments
from dethost.verify import batch_lock, host_counts, lock
from dethost.verify.findings import Finding, Report
from dethost.verify.reproducing import Reproduction

STEPS = 5


def check(options: argparse.Namespace) -> tuple[str, Report, list[int], list[int]]:
    """Returns a title, the report, and the host counts that were used and skipped."""
    user_code.refuse_flags_of_a_job(options)
    flags.refuse_epochs(options)
    if options.leave_out and not (options.lock or options.write_lock):
        raise ArgumentError("--leave-out keeps a feature out of a lock. Add --write-lock FILE.")
    steps = arguments.optional_integer("--steps", options.steps, least=1, most=2**20) or STEPS
    named = flags.host_counts(options.hosts)
    locked = batch_lock.read(options.lock) if options.lock else None
    target = options.write_lock and os.path.abspath(options.write_lock)
    with user_code.running():
        make_loader = user_code.NamedLoader(options.loader)
        loader = make_loader()
        counts, skipped = host_counts.usable_counts(loader.plan.schedule.sizes, named)
        reproduction = Reproduction(loader, make_loader, counts, steps)
        report = reproduction.check()
        if not report.findings:
            batch_lock.check_left_out(options.leave_out or [], reproduction.seen)
        left_out = sorted({*(options.leave_out or []), *batch_lock.left_out_of(locked)})
        if locked and report.findings:
            report.notes.append("The lock was not compared, since a check failed.")
        elif locked:
            try:
                report.add(batch_lock.compare(locked, loader, reproduction.seen, left_out))
            except Error as error:
                report.findings.append(Finding("pipeline error", str(error), "Mend that first."))
    if target:
        current = batch_lock.lock_of(loader, reproduction.seen, left_out)
        lock.write_unless_failed(report, target, current, options.write_lock)
    return output.loader_headline(options.loader, loader), report, counts, skipped
