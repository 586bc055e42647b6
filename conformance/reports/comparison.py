"""Classifies the findings of two reports as new, unchanged, fixed or not rerun."""

from collections.abc import Callable
from dataclasses import dataclass, field

from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports.merge import coalesce_findings
from conformance.reports.model import Finding, Report


@dataclass
class Comparison:
    new: list[Finding] = field(default_factory=list)  # of the new report
    unchanged: list[Finding] = field(default_factory=list)  # of the new report
    still_failing: list[Finding] = field(default_factory=list)  # of the old report; only its reproducer fails
    fixed: list[Finding] = field(default_factory=list)  # of the old report
    not_run: list[Finding] = field(default_factory=list)  # of the old report


def compare_reports(
    old: Report,
    new: Report,
    meets_conditions: Callable[[Finding, list[str]], bool],
    rerun_reproducer: Callable[[Finding], Verdict | None],
) -> Comparison:
    """Compares divergences, and the verdicts that either run named in `--fail-on`.

    `meets_conditions` tests a new finding's reproducer. `rerun_reproducer` runs an old finding's reproducer on
    the new report's target, and returns None if it cannot.
    """
    verdicts = {*DIVERGENCES, *old.fail_on, *new.fail_on}
    old_findings, new_findings = (
        coalesce_findings(f for f in report.findings if f.verdict in verdicts) for report in (old, new)
    )
    passed_digests = {result.digest for result in old.files if result.verdict == Verdict.PASS}
    comparison, matched_indices = Comparison(), set()
    for finding in new_findings:
        indices = {
            index
            for index, old_finding in enumerate(old_findings)
            if _is_same_bug(old_finding, finding, meets_conditions)
        }
        matched_indices |= indices
        is_unchanged = indices and passed_digests.isdisjoint(finding.file_cases)
        (comparison.unchanged if is_unchanged else comparison.new).append(finding)
    for index, finding in enumerate(old_findings):
        if index not in matched_indices:
            verdict = rerun_reproducer(finding)
            if verdict in verdicts:
                comparison.still_failing.append(finding)
            else:  # an unconfirmed reproducer passed on the old target too
                is_fixed = verdict == Verdict.PASS and finding.confirmed is not False
                (comparison.fixed if is_fixed else comparison.not_run).append(finding)
    return comparison


def _is_same_bug(old: Finding, new: Finding, meets_conditions: Callable[[Finding, list[str]], bool]) -> bool:
    if (old.verdict, old.signature) != (new.verdict, new.signature):
        return False
    if not set(old.file_cases).isdisjoint(new.file_cases):
        return True
    if {old.operator, *old.sibling_operators}.isdisjoint([new.operator, *new.sibling_operators]):
        return False
    return old.has_conditions and (
        set(old.conditions) <= set(new.conditions) or meets_conditions(new, old.conditions)
    )
