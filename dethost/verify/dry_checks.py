"""All that can be checked of a job without reading a record."""

from collections.abc import Sequence

from dethost.planning.shares import overlaps
from dethost.verify import given, plan_checks, share_checks
from dethost.verify.findings import Finding, Report, folded, listed
from dethost.verify.job import Job


def on_hosts(report: Report, host_count: int) -> Report:
    prefix = f"On {host_count} host{'s' * (host_count > 1)}: "
    findings = [finding._replace(message=prefix + finding.message) for finding in report.findings]
    return Report(findings, report.checked, [prefix + note for note in report.notes])


def check_metadata(job: Job, host_counts: Sequence[int]) -> Report:
    report, plan = Report(), job.plan
    if job.policy is None:
        report.add(plan_checks.check_order(plan))
    for count in host_counts:
        loads = job.loads(count)
        own = (
            share_checks.check_shares(job, loads)
            if job.policy
            else plan_checks.check_rows(plan, loads)
        )
        if job.policy is None and not own.findings:
            own.add(given.check_given(job, loads))
        report.add(on_hosts(own, count))
    counts = f"for --hosts {folded(host_counts)}"
    if job.policy:
        report.checked.append(f"Enumerated every host's ranges and batch count, {counts}.")
    else:
        report.checked.append(
            f"Enumerated every host's rows, {counts}. Sampled three hosts of each at the first and "
            "the last step, against the global batch."
        )
        hosts = "every host"
        if max(host_counts) > given.MOST_HOSTS:
            hosts = f"a sample of about {given.MOST_HOSTS} hosts"
        report.checked.append(
            f"Ran the Loader on {hosts} through the last steps, and counted the batches."
        )
    has_overlap = any(finding.kind == "overlap" for finding in report.findings)
    if (repeated := overlaps(job.parts)) and not has_overlap:
        message = f"The split names these examples more than once: {listed(repeated)}."
        report.findings.append(Finding("overlap", message, "Choose ranges that do not overlap."))
    return report
