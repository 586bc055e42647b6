"""Tests whether a failure has another cause than the rule that matches it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.triage.failing_case import FailingCase
from conformance.triage.failures import FailureSignature
from conformance.triage.features import CaseFeatures
from conformance.triage.rules import Rule
from conformance.triage.variants import is_defined, iter_edited_cases

_MAX_EDIT_COUNT, _MAX_EXECUTIONS = 120, 3


def find_failure_outside(
    worker: Worker, signature: FailureSignature, failing: FailingCase, rules: Sequence[Rule]
) -> FailingCase | None:
    """Returns an edit of `failing` that matches none of `rules` and still fails."""
    for case, outcome in _execute_edits_outside(worker, signature, failing.case, rules):
        if signature.matches_outcome(outcome):
            return FailingCase(case, outcome)
    return None


def is_rule_necessary(worker: Worker, signature: FailureSignature, case: Case, rule: Rule) -> bool:
    """Returns whether some edit of the failing `case` misses `rule` and passes, and none fails."""
    outcomes = [outcome for _, outcome in _execute_edits_outside(worker, signature, case, [rule])]
    has_pass = any(outcome.verdict == Verdict.PASS for outcome in outcomes)
    return has_pass and not any(map(signature.matches_outcome, outcomes))


def _execute_edits_outside(
    worker: Worker, signature: FailureSignature, case: Case, rules: Sequence[Rule]
) -> Iterator[tuple[Case, Outcome]]:
    for edited in worker.compute(_list_edits_outside, replace(case, history=()), signature, rules):
        yield edited, worker.evaluate(edited, strict=True)


def _list_edits_outside(case: Case, signature: FailureSignature, rules: Sequence[Rule]) -> list[Case]:
    def is_outside(edited: Case) -> bool:
        is_matched = any(map(CaseFeatures(edited, signature.operator).meets_all, rules))
        return not is_matched and signature.is_subject_in(edited) and is_defined(edited)

    return list(islice(filter(is_outside, islice(iter_edited_cases(case), _MAX_EDIT_COUNT)), _MAX_EXECUTIONS))
