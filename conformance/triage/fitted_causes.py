"""Fits, tests and merges the rules of one signature's causes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

from conformance.execution.worker import Worker
from conformance.reports.model import ConditionSupport, InputClass
from conformance.reports.ranking import classify_inputs
from conformance.triage.causes import Cause
from conformance.triage.experiments import Experiment
from conformance.triage.failing_case import Reproducer
from conformance.triage.failures import Failure
from conformance.triage.other_causes import is_rule_necessary
from conformance.triage.rules import (
    DILUTED_FAILURE_RATE,
    EXACT_FAILURE_RATE,
    FIT_EVIDENCE,
    MAX_CONDITIONS,
    MERGE_EVIDENCE,
    Rule,
    Sample,
    compute_coverage_loss,
    compute_precision_loss,
    fit_rule,
    get_failure_rate,
    is_generalization,
    is_merge_cheaper,
    needs_own_argument,
)

_MIN_RELIABLE_COUNT, _RELIABLE_FAILURE_RATE = 12, 0.85
_MAX_ROUNDS = 3
_MAX_CAPTURED_FAILURES = 8


@dataclass
class FittedCauses:
    """The causes whose reproducer fails alone, so that experiments can find their conditions."""

    worker: Worker
    experiment: Experiment
    is_single_bug: bool
    causes: list[Cause] = field(default_factory=list)
    members: dict[Failure, Sample] = field(default_factory=dict)  # the failures that rules must match
    _is_searching: bool = True  # some failures have not been investigated yet
    _reliable: set[Cause] = field(default_factory=set)  # on ordinary inputs, by some test of their rule

    def finish_rules(self) -> None:
        """Widens the rules to cover `members`, and tests the result."""
        self._is_searching = False
        self._generalize_rules()
        if self._merge_causes():
            self._generalize_rules()
        for cause in self.causes:
            self._test_rule(cause)
        for cause in self.causes.copy():
            if other := self._find_explanation(cause):
                self._merge_into(other, cause)
                if self._refit_rule(other):
                    self._test_rule(other)

    def _merge_into(self, cause: Cause, other: Cause) -> None:
        cause.absorb(other)
        self.causes.remove(other)

    def _find_explanation(self, cause: Cause) -> Cause | None:
        """Returns a cause whose rule matches the reproducer of `cause`, if no fresh case confirmed its own rule.

        Those cases avoid the other rules. If none was executed or the other rule is inexact, the reproducer must
        also pass once it is edited to miss that rule.
        """
        anchor, support = cause.samples[0], cause.support
        if anchor.is_large or support is None or support.matching_failed:
            return None
        for other in self.causes:
            if other is cause or not anchor.matches_rule(other.rule):
                continue
            if support.matching and not self._is_diluted(other, other.rule):
                return other
            if is_rule_necessary(self.worker, self.experiment.signature, cause.reproducer.case, other.rule):
                return other
        return None

    def add_cause(self, reproducer: Reproducer) -> Cause:
        """Returns an earlier cause if its rule was inexact and widens to cover `reproducer`."""
        anchor = self.experiment.add_reproducer(self.worker, reproducer)
        cause = Cause(self.experiment.signature, reproducer, [], experiment=self.experiment, samples=[anchor])
        earlier = self.causes.copy()
        self.causes.append(cause)
        if inexact := [other for other in earlier if not self._is_exact(other)]:
            self._fit_precise_rule(cause)
        # Its rule is not tested yet, and may prove reliable.
        is_protected = _has_ordinary_inputs(cause)
        if other := next((each for each in inexact if self._try_merge([each, cause], is_protected)), None):
            return other
        self._find_rule(cause)
        return next((other for other in earlier if self._try_merge([other, cause])), cause)

    def list_rules(self, *excluded: Cause) -> list[Rule]:
        return [cause.rule for cause in self.causes if cause not in excluded]

    def find_match(self, sample: Sample) -> Cause | None:
        matches = (cause for cause in self.causes if sample.matches_rule(cause.rule))
        return min(matches, key=lambda cause: cause.samples[0].is_large != sample.is_large, default=None)

    def is_explained(self, sample: Sample) -> bool:
        return any(sample.matches_rule(c.rule) and self._is_sufficient(c) for c in self.causes)

    def _get_failure_rate(self, cause: Cause, rule: Rule) -> float:
        return get_failure_rate(rule, self.experiment.select_samples(cause.samples[0], []))

    def _is_sufficient(self, cause: Cause) -> bool:
        """Returns whether nearly every case that the rule matches fails."""
        support = cause.support
        rate = support.matching_failed / support.matching if support and support.matching else 1
        return min(rate, self._get_failure_rate(cause, cause.rule)) >= EXACT_FAILURE_RATE

    def _is_exact(self, cause: Cause) -> bool:
        is_short = len(cause.rule) < MAX_CONDITIONS
        return is_short and self._get_failure_rate(cause, cause.rule) >= EXACT_FAILURE_RATE

    def _is_diluted(self, cause: Cause, rule: Rule) -> bool:
        """Returns whether `rule` is so inexact that it would hide the bug of `cause`."""
        is_unrefuted = cause.support is not None and not _has_counterexample(cause.support)
        min_rate = _RELIABLE_FAILURE_RATE if is_unrefuted else DILUTED_FAILURE_RATE
        return self._get_failure_rate(cause, rule) < min_rate

    def _is_protected(self, cause: Cause, others: Sequence[Cause]) -> bool:
        """Returns whether `cause` is so evidently a bug of its own that only a precise rule joins it to `others`."""
        return cause in self._reliable or _has_own_argument(cause, others)

    def _list_required(self, *causes: Cause) -> list[Sample]:
        """Returns the samples that a rule for `causes` must match: their anchors, and the failing variants
        and members that no other rule matches.

        A member that no rule matches, because the budget ran out, goes to the cause that it violates least,
        among those whose optional arguments it has.
        """
        if self.is_single_bug:  # every failure belongs to it, so a simple rule may miss a few
            return causes[0].samples

        def is_required(sample: Sample) -> bool:
            def get_rank(cause: Cause) -> tuple[bool, int, bool]:
                violation_count = sum(not each.holds_for(sample.quantities) for each in cause.rule)
                lacks_argument = violation_count > 0 and needs_own_argument(
                    cause.rule, cause.samples[0], sample
                )
                return lacks_argument, violation_count, cause in causes

            return min(self.causes, key=get_rank) in causes

        other_rules = self.list_rules(*causes)
        variants = (each for cause in causes for each in cause.failing_variants)
        return [
            *(each for cause in causes for each in cause.samples),
            *(each for each in variants if not any(map(each.matches_rule, other_rules))),
            *filter(is_required, self.members.values()),
        ]

    def _refit_rule(self, cause: Cause, allowed_names: Collection[str] | None = None) -> bool:
        """Returns whether the rule changed."""
        previous = cause.rule
        evidence = self.experiment.select_samples(cause.samples[0], self.list_rules(cause))
        if _has_own_argument(cause, self.causes):  # the failures without it are another cause's
            lacks_argument = partial(needs_own_argument, previous, cause.samples[0])
            evidence = [each for each in evidence if not (each.is_failing and lacks_argument(each))]
        required = self._list_required(cause)
        cause.set_rule(
            self.worker.compute(
                fit_rule, required, evidence, compute_coverage_loss, allowed_names=allowed_names
            )
        )
        return cause.rule != previous

    def _fit_precise_rule(self, cause: Cause) -> bool:
        """Requires only the cause's own samples, since other failures may be other bugs. True if it changed."""
        previous = cause.rule
        evidence = self.experiment.select_samples(cause.samples[0], self.list_rules(cause))
        cause.set_rule(self.worker.compute(fit_rule, cause.samples, evidence, compute_precision_loss))
        return cause.rule != previous

    def _measure_support(self, cause: Cause) -> bool:
        """Returns whether the fresh cases include a counterexample."""
        other_rules = self.list_rules(cause)
        cause.support = support = self.experiment.measure_support(
            self.worker, cause.rule, cause.samples[0], other_rules
        )
        if support and _has_ordinary_inputs(cause) and _is_reliable(support):
            self._reliable.add(cause)
        return _has_counterexample(cause.support)

    def _find_rule(self, cause: Cause) -> None:
        """Varies the reproducer, then tests the rule until it stops changing."""
        refit = self._refit_rule if self.is_single_bug else self._fit_precise_rule
        cause.failing_variants = self.experiment.vary_reproducer(
            self.worker, cause.reproducer, cause.samples[0]
        )
        refit(cause)
        for _ in range(1 if self.is_single_bug else _MAX_ROUNDS - 1):
            if not (self._measure_support(cause) and refit(cause)):
                return

    def _generalize_rules(self) -> None:
        """Refits each rule, now that the other bugs' failures are explained."""
        for _ in range(_MAX_ROUNDS if len(self.causes) > 1 else 1):
            is_changed = False
            for cause in self.causes.copy():
                if cause in self.causes:
                    is_changed |= self._refit_rule(cause)
                    self._absorb_subsumed(cause)
            if not is_changed:
                return

    def _absorb_subsumed(self, cause: Cause) -> None:
        for other in self.causes.copy():
            is_matched = other is not cause and all(each.matches_rule(cause.rule) for each in other.samples)
            is_subsumed = is_matched and is_generalization(cause.rule, other.rule, self.experiment.samples)
            is_protected = self._is_protected(other, [cause]) or other.samples[0].is_large
            if is_subsumed and not (is_protected and self._is_diluted(other, cause.rule)):
                self._merge_into(cause, other)

    def _test_rule(self, cause: Cause) -> None:
        """A counterexample may change the rule, which is then tested on other fresh cases.

        The last change may only relax or remove conditions, so that each has survived a test before the final one.
        """
        # With several causes, an earlier counterexample may have been another cause's failure.
        if cause.support is not None and not (_has_counterexample(cause.support) and self.list_rules(cause)):
            return
        for remaining in reversed(range(_MAX_ROUNDS)):
            names = {name for condition in cause.rule for name in condition.names} if remaining == 1 else None
            if not (self._measure_support(cause) and remaining and self._refit_rule(cause, names)):
                return

    def _merge_causes(self) -> bool:
        """Tries all causes with inexact rules together, since each hides the failures of the others, then pairs."""
        cause_count = len(self.causes)
        inexact = [cause for cause in self.causes if not self._is_exact(cause)]
        if len(inexact) > 2:
            self._try_merge(inexact)
        for pair in combinations(self.causes, 2):
            if all(cause in self.causes for cause in pair):
                self._try_merge(pair)
        return len(self.causes) < cause_count

    def _is_premature(self, rule: Rule) -> bool:
        """Returns whether `rule` would cover many failures that are still to be investigated."""
        pending = (each for each in self.experiment.run_failures if not self.find_match(each))
        return (
            self._is_searching and sum(each.matches_rule(rule) for each in pending) > _MAX_CAPTURED_FAILURES
        )

    def _try_merge(self, causes: Sequence[Cause], is_last_protected: bool = False) -> bool:
        """Merges `causes` if one rule explains their samples about as well, also after testing that rule.

        The rule must not dilute a protected cause.
        """
        if not self.is_single_bug and len({cause.samples[0].is_large for cause in causes}) > 1:
            return False
        protected = {cause for cause in causes if self._is_protected(cause, causes)}
        protected.update(causes[-1:] if is_last_protected else ())
        required, other_rules = self._list_required(*causes), self.list_rules(*causes)
        rules = [cause.rule for cause in causes]
        max_evidence = FIT_EVIDENCE if protected else MERGE_EVIDENCE
        for is_tested in (False, True):
            evidence = self.experiment.select_samples(required[0], other_rules)
            rule = self.worker.compute(fit_rule, required, evidence, compute_coverage_loss, max_evidence)
            if not is_merge_cheaper(rule, rules, evidence) or any(
                self._is_diluted(each, rule) for each in protected
            ):
                return False
            if self._is_premature(rule) and self._get_failure_rate(causes[0], rule) < EXACT_FAILURE_RATE:
                return False
            if is_tested or rule in rules:
                break
            self.experiment.measure_support(self.worker, rule, required[0], other_rules)
        smallest = min(
            causes, key=lambda cause: len(cause.reproducer.case.serialized) + cause.samples[0].size
        )
        anchor, causes[0].reproducer = smallest.samples[0], smallest.reproducer
        for other in causes[1:]:
            self._merge_into(causes[0], other)
        causes[0].samples.sort(key=lambda sample: sample is not anchor)
        causes[0].set_rule(rule)
        return True


def _has_ordinary_inputs(cause: Cause) -> bool:
    return classify_inputs(cause.reproducer.case) == InputClass.ORDINARY


def _has_own_argument(cause: Cause, others: Sequence[Cause]) -> bool:
    """Where a failure needs unusual values, shrinking keeps an argument that merely contributes to them."""
    is_needed = any(
        needs_own_argument(cause.rule, cause.samples[0], other.samples[0], other.rule) for other in others
    )
    return is_needed and _has_ordinary_inputs(cause)


def _is_reliable(support: ConditionSupport) -> bool:
    return support.matching_failed >= max(_MIN_RELIABLE_COUNT, _RELIABLE_FAILURE_RATE * support.matching)


def _has_counterexample(support: ConditionSupport | None) -> bool:
    return support is not None and (
        support.matching_failed < support.matching or support.neighbours_passed < support.neighbours
    )
