"""Fits a rule, a conjunction of at most three conditions, to passing and failing samples.

A rule's cost is a description length in nats: its complexity plus the negative log-likelihood of the samples.
So a condition is added only if it explains more than a few results.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from conformance.core.conditions import Condition, Quantities
from conformance.core.dtypes import Array
from conformance.triage.candidates import get_complexity, iter_candidates
from conformance.triage.failing_case import TracedCase
from conformance.triage.quantities import HAS_FLOAT16, IS_OUTPUT_VACUOUS

MAX_CONDITIONS = 3
MAX_SAMPLE_SIZE = 100_000  # input elements; the outputs of a larger case are not computed
EXACT_FAILURE_RATE = 0.9
DILUTED_FAILURE_RATE = 0.7  # under it, a rule can hide a bug that fails reliably
FIT_EVIDENCE = 250
# Lower, so that a bug which no rule describes exactly is not split into several causes with complex rules.
MERGE_EVIDENCE = 60
MERGE_BONUS = 4.0  # nats, by which one cause may fit the samples worse than two

type Rule = tuple[Condition, ...]
type Loss = Callable[[Any, Any], Any]  # from the numbers of failing and passing samples that a rule matches

_FLOAT16_TOLERANCE_RATIO = 2**13  # to that of float32
_MIN_RECALL = 0.9
_MIN_FAILURE_RATE = 0.15  # so that matching a pass always has a cost
_BEAM_WIDTH = 12
_MAX_RIVALS, _MAX_RIVAL_EXTRA_COST = 5, 2.0  # for each condition
_MISSED_FAILURE_COST = 4.5
_MAX_MATCHED_PASS_SHARE = 0.65
# Added for each condition of an inexact rule: among thousands of candidates, some exclude a few passes by chance.
_SELECTION_COST = 3.0


@dataclass(frozen=True, eq=False)
class Sample:
    """An executed case that either passed or failed with the signature under study."""

    quantities: Quantities
    is_failing: bool
    load_case: Callable[[], TracedCase]
    size: int
    error_ratio: float | None = None  # set for a reproducer with the verdict `value`
    _matches: dict[Rule, bool] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in a worker process serves to fit rules, and cannot load its case."""
        return Sample, (self.quantities, self.is_failing, None, self.size, self.error_ratio)

    @property
    def is_large(self) -> bool:
        """A reproducer that stayed large shows another bug than a small one, however few samples say so."""
        return self.size > MAX_SAMPLE_SIZE

    def is_visible_in(self, quantities: Quantities) -> bool:
        """Returns whether a case with `quantities` could show the failure of this reproducer.

        An output that is empty or all NaN has no wrong values, and the tolerance of float16 hides a small error.
        """
        if self.error_ratio is None:
            return True
        is_subtle = self.error_ratio < _FLOAT16_TOLERANCE_RATIO
        return not any(
            quantities.get(name) and not self.quantities.get(name)
            for name in (IS_OUTPUT_VACUOUS, *[HAS_FLOAT16] * is_subtle)
        )

    def matches_rule(self, rule: Rule) -> bool:
        if rule not in self._matches:
            self._matches[rule] = matches_rule(rule, self.quantities)
        return self._matches[rule]


def matches_rule(rule: Rule, quantities: Quantities) -> bool:
    return all(condition.holds_for(quantities) for condition in rule)


def get_failure_rate(rule: Rule, samples: Sequence[Sample]) -> float:
    results = [sample.is_failing for sample in samples if sample.matches_rule(rule)]
    return sum(results) / max(len(results), 1)


def is_generalization(general: Rule, rule: Rule, samples: Sequence[Sample]) -> bool:
    """Returns whether `general` matches nearly all the failures that `rule` matches."""
    failing = [each for each in samples if each.is_failing and matches_rule(rule, each.quantities)]
    return sum(matches_rule(general, each.quantities) for each in failing) >= _MIN_RECALL * len(failing)


def _list_named_arguments(rule: Rule) -> set[str]:
    return {word for each in rule for name in each.names for word in re.findall(r"\w+", name)}


def has_shared_argument(rule: Rule, anchor: Sample, other_rule: Rule) -> bool:
    """Returns whether both rules name an optional input or attribute that `anchor` has."""
    shared = _list_named_arguments(rule) & _list_named_arguments(other_rule)
    return any(f"{name} is given" in anchor.quantities for name in shared)


def needs_own_argument(rule: Rule, anchor: Sample, other: Sample, other_rule: Rule = ()) -> bool:
    """Returns whether `rule` names an optional input or attribute that `anchor` has and `other` omits.

    `anchor` is shrunk, so shrinking and the rule then agree that its bug needs that argument. It is incidental if
    the rules share another one, as when a bias merely pushes a sum past a `clip`.
    """
    own_names = anchor.quantities.keys() - other.quantities.keys()
    # Only its rank shows an input that the opset of `anchor` requires.
    return not has_shared_argument(rule, anchor, other_rule) and any(
        f"{name} is given" in own_names or f"{name}.rank" in own_names for name in _list_named_arguments(rule)
    )


def compute_precision_loss(failing_count: Any, passing_count: Any) -> Any:
    """For a rule that must be precise, since failures outside it may belong to bugs that have no rule yet.

    It assumes a failure rate of 90% inside the rule and 30% outside.
    """
    return passing_count * math.log(0.7 / 0.1) - failing_count * math.log(0.9 / 0.3)


def compute_coverage_loss(failing_count: Any, passing_count: Any) -> Any:
    """For a rule that should match every failure, at whatever failure rate it has."""
    rate = np.maximum((failing_count + 0.5) / (failing_count + passing_count + 1), _MIN_FAILURE_RATE)
    return -failing_count * (np.log(rate) + _MISSED_FAILURE_COST) - passing_count * np.log1p(-rate)


def get_sample_weight(samples: Sequence[Sample], max_evidence: float) -> float:
    """Experiments give correlated samples, in any number, so together they count as at most `max_evidence`."""
    return min(max_evidence / max(len(samples), 1), 1)


def compute_rule_cost(rule: Rule, samples: Sequence[Sample], sample_weight: float) -> float:
    results = [sample.is_failing for sample in samples if matches_rule(rule, sample.quantities)]
    loss = compute_coverage_loss(sum(results), len(results) - sum(results))
    return sample_weight * float(loss) + sum(map(get_complexity, rule))


def is_merge_cheaper(merged: Rule, rules: Sequence[Rule], samples: Sequence[Sample]) -> bool:
    """Returns whether `merged` explains `samples` about as well as `rules` do together."""
    if not all(is_generalization(merged, rule, samples) for rule in rules):
        return False
    # A rule that matches most passes is no evidence of a common cause, unless nearly everything fails.
    passes = [sample.matches_rule(merged) for sample in samples if not sample.is_failing]
    is_vague = sum(passes) > _MAX_MATCHED_PASS_SHARE * len(passes) and merged not in rules
    if is_vague and get_failure_rate(merged, samples) < EXACT_FAILURE_RATE:
        return False
    weight, remaining = get_sample_weight(samples, MERGE_EVIDENCE), samples
    separate_cost = MERGE_BONUS * (len(rules) - 1)
    for rule in rules:
        separate_cost += compute_rule_cost(rule, remaining, weight)
        remaining = [sample for sample in remaining if not sample.matches_rule(rule)]
    return compute_rule_cost(merged, samples, weight) <= separate_cost


def fit_rule(
    required: Sequence[Sample],
    samples: Sequence[Sample],
    get_loss: Loss,
    max_evidence: float = FIT_EVIDENCE,
    allowed_names: Collection[str] | None = None,
) -> Rule:
    """Returns the cheapest rule that a beam search finds among those that match all `required` samples.

    With `allowed_names`, its conditions refer only to those quantities.
    """
    weight, required_set = get_sample_weight(samples, max_evidence), set(required)
    samples = [*required, *(sample for sample in samples if sample not in required_set)]
    quantities = [sample.quantities for sample in samples]
    if allowed_names is not None:
        quantities[0] = {name: value for name, value in quantities[0].items() if name in allowed_names}
    cheapest: dict[bytes, tuple[Condition, float, Array]] = {}
    is_failing = np.array([sample.is_failing for sample in samples])
    for candidate in iter_candidates(quantities, is_failing, len(required)):
        key = candidate[2].tobytes()
        if key not in cheapest or candidate[1] < cheapest[key][1]:
            cheapest[key] = candidate
    if not cheapest:
        return ()
    conditions, complexities, mask_rows = zip(*cheapest.values())
    masks = np.array(mask_rows, np.float32)
    for extra_cost in (0, _SELECTION_COST):
        indices = _search_beam(
            masks, (np.array(complexities) + extra_cost) / weight, is_failing.astype(np.float32), get_loss
        )
        rule = tuple(sorted((conditions[index] for index in indices), key=str))
        if len(rule) < 2 or get_failure_rate(rule, samples) >= EXACT_FAILURE_RATE:
            break
    return rule


def list_rival_rules(rule: Rule, anchor: Sample, samples: Sequence[Sample]) -> list[Rule]:
    """Returns simple rules that differ from `rule` in one condition and match the same samples."""
    quantities = [sample.quantities for sample in (anchor, *samples)]
    masks = np.array([[condition.holds_for(each) for each in quantities] for condition in rule])
    is_failing = np.array([sample.is_failing for sample in (anchor, *samples)])
    candidates = (
        sorted(iter_candidates(quantities, is_failing, 1), key=lambda candidate: candidate[1]) if rule else []
    )
    candidate_masks = np.array([mask for _, _, mask in candidates]).reshape(-1, len(quantities))
    rivals = []
    for index, condition in enumerate(rule):
        is_relevant = np.delete(masks, index, axis=0).all(axis=0)
        is_equivalent = (candidate_masks == masks[index])[:, is_relevant].all(axis=1)
        for position in np.flatnonzero(is_equivalent)[:_MAX_RIVALS]:
            other, complexity, _ = candidates[position]
            if other != condition and complexity < get_complexity(condition) + _MAX_RIVAL_EXTRA_COST:
                rivals.append((*rule[:index], other, *rule[index + 1 :]))
    return rivals


def _search_beam(masks: Array, complexities: Array, is_failing: Array, get_loss: Loss) -> tuple[int, ...]:
    """`masks` is [condition, sample]. Returns the indices of the best rule's conditions."""
    failing_total = float(is_failing.sum())
    passing_total = len(is_failing) - failing_total
    complexities = complexities - 0.05 * masks.mean(axis=1)  # of equivalent conditions, the most general wins
    best: tuple[float, tuple[int, ...]] = float(get_loss(failing_total, passing_total)), ()

    def extend_rules(rules: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        nonlocal best
        matched = np.array([masks[list(rule)].prod(axis=0) for rule in rules])
        failing, passing = (
            ((matched * each) @ masks.T).astype(float) for each in (is_failing, 1 - is_failing)
        )
        complexity = np.array([[complexities[list(rule)].sum()] for rule in rules]) + complexities
        cost = get_loss(failing, passing) + complexity
        # An incomplete rule still matches many passes, so half of the beam is ranked by information gain.
        rate = (failing + 0.5) / (failing + passing + 1)
        gain = failing * np.log(rate * (len(is_failing) + 1) / (failing_total + 0.5)) - complexity
        extended: dict[tuple[int, ...], None] = {}
        for ranking in (cost, -gain):
            for position in _find_lowest(ranking.ravel(), _BEAM_WIDTH):
                row, index = divmod(int(position), len(masks))
                rule = tuple(sorted({*rules[row], index}))
                extended[rule] = None
                best = min(best, (float(cost[row, index]), rule))
        return list(extended)

    beam: list[tuple[int, ...]] = [()]
    for _ in range(MAX_CONDITIONS):
        beam = extend_rules(beam)
    previous = None
    while previous != best and best[1]:  # replace one condition at a time
        previous = best
        extend_rules(list(combinations(best[1], len(best[1]) - 1)))
    return best[1]


def _find_lowest(values: Array, count: int) -> Array:
    """Returns the indices of the `count` lowest values. Of equal values, the first ones."""
    count = min(count, len(values))
    indices = np.flatnonzero(values <= np.partition(values, count - 1)[count - 1])
    return indices[np.argsort(values[indices], kind="stable")[:count]]
