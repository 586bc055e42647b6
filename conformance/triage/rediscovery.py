"""Recognises a known bug in failures that are outside the conditions of the bug's entry.

Conditions are fitted to a sample, so they can be narrower than the bug. A regression that widens a bug is still
reported, by the entry's controls.
"""

from collections.abc import Mapping, Sequence

from conformance.core.case import Case
from conformance.core.conditions import parse_condition
from conformance.core.dtypes import FLOAT16
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.reports.known import KnownFailures
from conformance.reports.model import InputClass, KnownFailure
from conformance.reports.ranking import classify_inputs
from conformance.triage.causes import Cause
from conformance.triage.failing_case import TracedCase
from conformance.triage.failures import list_active_entries
from conformance.triage.features import CaseFeatures
from conformance.triage.rules import (
    DILUTED_FAILURE_RATE,
    EXACT_FAILURE_RATE,
    MAX_SAMPLE_SIZE,
    MERGE_EVIDENCE,
    Rule,
    compute_coverage_loss,
    fit_rule,
    get_failure_rate,
    has_shared_argument,
    is_merge_cheaper,
    needs_own_argument,
)

_MAX_KNOWN_SAMPLES = 40
_NOT_FLOAT16 = (".dtype != 'float16'", ".dtype == 'float32'")


def mark_rediscovery(
    cause: Cause, known: KnownFailures, covered: Mapping[int, Cause], other_rules: Sequence[Rule]
) -> None:
    """Marks `cause` as known if it is an entry's bug. `covered` has the failures that match each entry, by its id."""
    if any(failure.digest for failure in cause.failures):
        return
    is_overflow = is_float16_overflow(cause.reproducer.case, cause.reproducer.outcome)
    for entry, reproducer in list_active_entries(known, cause.signature):
        if is_overflow and entry in known.overflow_entries:
            note: str | None = "known because it overflows float16, as the reproducer of the entry does"
        else:
            note = explain_rediscovery(cause, entry, reproducer, covered.get(id(entry)), other_rules)
        if note:
            cause.known, cause.known_note = entry.reason, note
            return
    if len(cause.reproducer.case.nodes) > 1 and cause.signature.identifies_bug(known.target_name):
        for entry, reproducer in list_active_entries(known, cause.signature, lambda label: True):
            if len(reproducer.nodes) > 1 and not set(cause.conditions).isdisjoint(entry.conditions or ()):
                cause.known, cause.known_note = (
                    entry.reason,
                    "known because a graph raises the error of the entry",
                )
                return


def is_float16_overflow(case: Case, outcome: Outcome) -> bool:
    """Which inputs make an intermediate result overflow depends on all their values, so no rule states it."""
    if outcome.is_finite or not any(x.dtype == FLOAT16 for x in case.inputs.values()):
        return False
    return classify_inputs(case) in (InputClass.LARGE, InputClass.EXTREME)


def explain_rediscovery(
    cause: Cause,
    entry: KnownFailure,
    entry_reproducer: Case,
    covered: Cause | None,
    other_rules: Sequence[Rule],
) -> str | None:
    """Returns why `cause` is the bug of `entry`; None if it is not."""
    if classify_inputs(cause.reproducer.case) == InputClass.ORDINARY != classify_inputs(entry_reproducer):
        return None
    if cause.reproducer.case.size > MAX_SAMPLE_SIZE >= entry_reproducer.size:
        return None
    if cause.conditions and CaseFeatures(entry_reproducer, entry.operator).meets_all(cause.conditions):
        return "known because its conditions hold for the reproducer of the entry"
    if _meets_conditions_but_dtype(cause, entry):
        return "known because it meets the conditions of the entry, in float16"
    if _has_common_rule(cause, entry, entry_reproducer, covered, other_rules):
        return "known because one rule explains its failures and those of the entry"
    return None


def _meets_conditions_but_dtype(cause: Cause, entry: KnownFailure) -> bool:
    """Wrong values that float32 shows are rarer in float16, so the entry's sample may have had none."""
    others = [each for each in entry.conditions or () if not each.endswith(_NOT_FLOAT16)]
    features = CaseFeatures(cause.reproducer.case, cause.signature.operator)
    is_applicable = entry.verdict == Verdict.VALUE and 0 < len(others) < len(entry.conditions or ())
    return is_applicable and cause.reproducer.case.element_type == "float16" and features.meets_all(others)


def _has_common_rule(
    cause: Cause,
    entry: KnownFailure,
    entry_reproducer: Case,
    covered: Cause | None,
    other_rules: Sequence[Rule],
) -> bool:
    """Applies the test by which two causes of one run merge. Two unrelated exact rules need an exact common rule."""
    experiment, entry_rule = cause.experiment, tuple(map(parse_condition, entry.conditions or ()))
    if experiment is None:
        return False
    # The reproducer of an entry with siblings may be another operator's.
    cases = [TracedCase(entry_reproducer)] if experiment.signature.is_subject_in(entry_reproducer) else []
    cases += [each.load_case().traced for each in (covered.failures if covered else ())[:_MAX_KNOWN_SAMPLES]]
    known_samples = [
        sample
        for sample in (*map(experiment.make_failing_sample, cases), *experiment.known_samples)
        if sample.matches_rule(entry_rule)
    ]
    if not known_samples:
        return False
    evidence = [*experiment.select_samples(cause.samples[0], other_rules), *known_samples]
    rules = [entry_rule, cause.rule]
    rule = fit_rule([*cause.samples, known_samples[0]], evidence, compute_coverage_loss, MERGE_EVIDENCE)
    if all(get_failure_rate(each, evidence) >= EXACT_FAILURE_RATE for each in rules):
        is_related = has_shared_argument(cause.rule, cause.samples[0], entry_rule)
        min_rate = DILUTED_FAILURE_RATE if is_related else EXACT_FAILURE_RATE
    else:
        has_own_argument = needs_own_argument(cause.rule, cause.samples[0], known_samples[0], entry_rule)
        min_rate = DILUTED_FAILURE_RATE if has_own_argument else 0
    return (
        bool(rule)
        and get_failure_rate(rule, evidence) >= min_rate
        and is_merge_cheaper(rule, rules, evidence)
    )
