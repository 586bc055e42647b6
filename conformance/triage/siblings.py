"""Merges the causes of related operators that show the same bug."""

from collections.abc import Iterable, Sequence

from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.operators.registry import NHWC, get_families
from conformance.reports.signatures import get_raising_op_type
from conformance.triage.causes import Cause
from conformance.triage.features import CaseFeatures
from conformance.triage.operator_variants import convert_to_operator, get_base_operator
from conformance.triage.rediscovery import is_float16_overflow
from conformance.triage.rules import (
    MERGE_BONUS,
    MERGE_EVIDENCE,
    Rule,
    Sample,
    compute_coverage_loss,
    compute_rule_cost,
    fit_rule,
    get_failure_rate,
    get_sample_weight,
    is_generalization,
    matches_rule,
)

_MIN_RATE_RATIO = 0.75  # of the failure rates under a common rule and under a cause's own


def merge_sibling_causes(worker: Worker, causes: Sequence[Cause]) -> list[Cause]:
    """Returns the remaining causes, with their support and passing cases. A base operator's cause leads its group."""
    evidence = {cause: _select_evidence(cause, causes) for cause in causes if cause.experiment is not None}
    merged: dict[Cause, list[Cause]] = {}  # each leader with its group
    for cause in sorted(causes, key=_get_precedence):
        for leader, group in merged.items():
            if any(_is_same_search(each, cause) for each in group):
                continue
            rule = _find_common_rule(worker, leader, cause, evidence)
            if rule and rule != leader.rule and leader.experiment is not None:  # it may be too wide
                sample_count, other_rules = len(leader.experiment.samples), _list_other_rules(leader, causes)
                leader.experiment.measure_support(worker, rule, leader.samples[0], other_rules)
                evidence[leader] = [*evidence[leader], *leader.experiment.samples[sample_count:]]
                rule = _find_common_rule(worker, leader, cause, evidence)
            if rule is not None:
                if leader in evidence and cause in evidence:
                    evidence[leader] = [*evidence[leader], *evidence[cause]]
                leader.absorb(cause)
                leader.set_rule(rule)
                group.append(cause)
                break
        else:
            merged[cause] = [cause]
    for cause, group in merged.items():
        if cause.experiment is not None:
            if cause.support is None and len(group) > 1:
                other_rules = _list_other_rules(cause, merged)
                cause.support = cause.experiment.measure_support(
                    worker, cause.rule, cause.samples[0], other_rules
                )
            cause.select_passing_cases()
    return list(merged)


def _is_same_search(first: Cause, second: Cause) -> bool:
    """One search has already tried to merge its causes. A sibling's probe starts another on the same operator."""
    if first.experiment is None or second.experiment is None:
        return first.signature.operator == second.signature.operator
    return first.experiment is second.experiment


def _get_delegate(cause: Cause) -> str | None:
    """Returns the other operator whose kernel raised the error for a single node, as in a function's body."""
    op_type, (node, *other_nodes) = get_raising_op_type(cause.signature.message), cause.reproducer.case.nodes
    return None if other_nodes or op_type == node.op else op_type


def _get_precedence(cause: Cause) -> tuple[object, ...]:
    operator = cause.signature.operator
    has_delegate = _get_delegate(cause) is not None
    return has_delegate, get_base_operator(operator) != operator, "+" in operator, cause.signature


def _list_other_rules(cause: Cause, causes: Iterable[Cause]) -> list[Rule]:
    return [other.rule for other in causes if other is not cause and other.experiment is cause.experiment]


def _select_evidence(cause: Cause, causes: Sequence[Cause]) -> list[Sample]:
    assert cause.experiment is not None
    return cause.experiment.select_samples(cause.samples[0], _list_other_rules(cause, causes))


def _find_common_rule(
    worker: Worker, leader: Cause, cause: Cause, evidence: dict[Cause, list[Sample]]
) -> Rule | None:
    """Returns the rule for both causes if they are one bug."""
    keys = [(c.signature.verdict, c.signature.message_key, c.known, c.component) for c in (leader, cause)]
    if keys[0] != keys[1] or cause.known is not None:
        return None
    operators = leader.signature.operator, *leader.sibling_operators
    is_variant = get_base_operator(cause.signature.operator) in map(get_base_operator, operators)
    is_graph = "+" in operators[0] + cause.signature.operator or len(cause.reproducer.case.nodes) > 1
    are_fitted = leader in evidence and cause in evidence
    if is_graph and are_fitted and _has_same_nodes(leader, cause):
        return leader.rule  # one fused pattern, reached from the generators of two of its nodes
    identifies_bug = leader.signature.identifies_bug(worker.info.name)
    if identifies_bug and (rule := _find_rule_of_same_error(leader, cause)) is not None:
        return rule
    if is_variant and (rule := _find_rule_of_same_kernel(leader, cause)):
        return rule
    first, second = leader.reproducer, cause.reproducer
    if not is_variant and (is_graph or not get_families(first.case) & get_families(second.case)):
        return None
    if not are_fitted:
        have_history = first.case.history and second.case.history
        return leader.rule if have_history and first.outcome.is_finite == second.outcome.is_finite else None
    if not identifies_bug and leader.samples[0].is_large != cause.samples[0].is_large:
        return None
    return _fit_common_rule(worker, leader, cause, evidence, is_variant)


def _get_shared_conditions(leader: Cause, cause: Cause) -> Rule:
    return tuple(condition for condition in leader.rule if condition in cause.rule)


def _find_rule_of_same_error(leader: Cause, cause: Cause) -> Rule | None:
    """For two causes with a message that identifies the failed check."""
    if _get_delegate(cause) in (leader.signature.operator, *leader.sibling_operators):
        return leader.rule
    # If no single kernel raises the error, a common condition or node shows that the operator is incidental.
    if all(len(each.reproducer.case.nodes) > 1 for each in (leader, cause)):
        if shared := _get_shared_conditions(leader, cause):
            return shared
        if leader.signature.is_subject_in(cause.reproducer.case):
            return leader.rule
    return None


def _find_rule_of_same_kernel(leader: Cause, cause: Cause) -> Rule:
    """For two variants of one operator. Returns no conditions unless the reproducers alone show one bug."""
    if all(is_float16_overflow(each.reproducer.case, each.reproducer.outcome) for each in (leader, cause)):
        return _get_shared_conditions(leader, cause)
    # Another layout has other axis numbers, so no rule describes the samples of both.
    has_nhwc = any(each.signature.operator.startswith(NHWC) for each in (leader, cause))
    is_mutual = has_nhwc and _explains_converted(leader, cause) and _explains_converted(cause, leader)
    return leader.rule if is_mutual else ()


def _explains_converted(cause: Cause, other: Cause) -> bool:
    """Returns whether the rule of `cause` holds for the reproducer of `other`, converted to its operator."""
    case = convert_to_operator(other.reproducer.case, other.signature.operator, cause.signature.operator)
    return case is not None and bool(cause.rule) and CaseFeatures(case).meets_all(cause.conditions)


def _fit_common_rule(
    worker: Worker, leader: Cause, cause: Cause, evidence: dict[Cause, list[Sample]], is_variant: bool
) -> Rule | None:
    """Returns a rule that explains both causes' samples about as well as their own rules do, if there is one."""
    required, samples = [*leader.samples, *cause.samples], [*evidence[leader], *evidence[cause]]
    rules = [
        rule for rule in (leader.rule, cause.rule) if all(matches_rule(rule, s.quantities) for s in required)
    ]
    if is_variant or leader.signature.verdict == Verdict.SHAPE:  # a family shares its shape inference
        rules.append(worker.compute(fit_rule, required, samples, compute_coverage_loss))
    if not leader.signature.message:
        # That both are always wrong does not suggest a common cause, unless they share a kernel.
        rules = [
            rule
            for rule in rules
            if (rule or is_variant) and _is_equally_precise(rule, (leader, cause), evidence)
        ]
        if not is_variant and leader.reproducer.outcome.is_finite != cause.reproducer.outcome.is_finite:
            return None
    rules = [
        rule for rule in rules if all(is_generalization(rule, c.rule, evidence[c]) for c in (leader, cause))
    ]
    weight = get_sample_weight(samples, MERGE_EVIDENCE)
    max_cost = MERGE_BONUS + sum(
        compute_rule_cost(each.rule, evidence[each], weight) for each in (leader, cause)
    )
    costs = {rule: compute_rule_cost(rule, samples, weight) for rule in rules}
    return min((rule for rule in rules if costs[rule] <= max_cost), key=costs.__getitem__, default=None)


def _is_equally_precise(rule: Rule, causes: Sequence[Cause], evidence: dict[Cause, list[Sample]]) -> bool:
    return all(
        get_failure_rate(rule, evidence[each])
        >= _MIN_RATE_RATIO * get_failure_rate(each.rule, evidence[each])
        for each in causes
    )


def _has_same_nodes(first: Cause, second: Cause) -> bool:
    first_labels, second_labels = (sorted(n.label for n in c.reproducer.case.nodes) for c in (first, second))
    return first_labels == second_labels
