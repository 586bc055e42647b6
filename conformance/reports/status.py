"""Derives the exit code from a report."""

from collections import Counter

from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports.model import FileResult, Finding, Report


def is_failure(report: Report, result: Finding | FileResult) -> bool:
    """Whether `result` makes the run exit 1."""
    return result.known is None and (result.verdict in DIVERGENCES or result.verdict in report.fail_on)


def is_blocking(report: Report, result: Finding | FileResult) -> bool:
    """Whether `result` keeps the run from exiting 0."""
    return is_failure(report, result) or (result.known is None and result.verdict == Verdict.INVALID)


def count_passed_controls(report: Report) -> int:
    """Counts the passing control cases of known failures, which `report.counts` excludes."""
    collected_count = sum(len(finding.controls or ()) for finding in report.findings if finding.known)
    return collected_count + sum(check.passed_controls for check in report.known_checks)


def is_unchecked(report: Report) -> bool:
    """Whether nothing passed. A shard without cases is exempt: the other shards have them."""
    if report.model and any(each.outputs for each in (report.model, *report.model.variants)):
        return False  # its end-to-end runs were compared, whatever its nodes did alone
    is_empty_shard = report.shard is not None and not any(report.counts.values())
    return not (is_empty_shard or report.counts.get(Verdict.PASS) or count_passed_controls(report))


def exit_code(report: Report) -> int:
    if not report.complete:
        return 130
    if report.profile_errors is not None:
        return 2 if report.profile_errors else 0
    if report.fix and report.workarounds and not report.fix.unresolved:
        return 2 if report.fix.unchecked else 0
    unexpected_counts = Counter(report.counts)
    for finding in report.findings:
        if finding.known is not None:
            unexpected_counts[finding.verdict] -= finding.count
    verdicts = {*(+unexpected_counts), *(f.verdict for f in report.findings if f.known is None)}
    if verdicts & {*DIVERGENCES, *report.fail_on}:
        return 1
    is_model_unchecked = report.model is not None and report.model.unchecked
    return 2 if Verdict.INVALID in verdicts or is_model_unchecked or is_unchecked(report) else 0
