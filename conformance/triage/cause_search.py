"""Divides the failures of one signature into causes. Each cause's conditions cover its failures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from conformance.core.case import Case
from conformance.core.verdicts import RACE_MESSAGE
from conformance.execution.worker import Worker
from conformance.operators.registry import get_operators
from conformance.reports.known import KnownFailures
from conformance.reports.model import KnownFailure
from conformance.triage.causes import Cause
from conformance.triage.experiments import Experiment
from conformance.triage.failing_case import FailingCase, Reproducer
from conformance.triage.failures import Failure, FailureSignature, match_known_failure
from conformance.triage.features import CaseFeatures
from conformance.triage.fitted_causes import FittedCauses
from conformance.triage.minimization import is_stateful
from conformance.triage.other_causes import find_failure_outside
from conformance.triage.quantities import AFTER_OTHER_CASES
from conformance.triage.rediscovery import mark_rediscovery
from conformance.triage.rules import Sample
from conformance.triage.trials import ShrinkBudget

type Minimizer = Callable[[FailingCase, Callable[[Case], bool]], Reproducer]

_MAX_FAILING_SAMPLES = 400
_MAX_PASSING_SAMPLES = 120
_MAX_DISCOVERIES = 3  # investigations of failures that only experiments met
_MAX_CHECKED_MEMBERS = 30
_MAX_ATTEMPTS = 2  # investigations of one failure


@dataclass
class CauseSearch:
    """Without `has_generated_cases`, as for a model's nodes, each cause must have one of the failures."""

    worker: Worker
    signature: FailureSignature
    known: KnownFailures
    budget: ShrinkBudget
    minimize: Minimizer
    is_single_bug: bool = False  # whether the error message alone identifies the bug
    has_generated_cases: bool = False
    _unfitted: list[Cause] = field(default_factory=list)  # the new causes that have no rule
    _known_causes: dict[int, Cause] = field(default_factory=dict)  # by the id of the entry
    # By whether the result is finite. They take the failures that pass in a fresh context.
    _history_causes: dict[bool, Cause] = field(default_factory=dict)
    _investigation_count: int = 0

    def find_causes(
        self, failures: Sequence[Failure], passes: Sequence[Callable[[], FailingCase]]
    ) -> list[Cause]:
        """Minimizes the first failure that no rule matches and finds its rule, until none is left."""
        new_failures = [failure for failure in failures if not self._add_if_known(failure)]
        if not new_failures:
            return list(self._known_causes.values())
        first_entry = new_failures[0].load_case().entry
        entry = first_entry or get_operators().get(self.signature.operator)
        experiment = Experiment(self.signature, entry, self.budget, self._is_known)
        self._fitted = fitted = FittedCauses(self.worker, experiment, self.is_single_bug)
        counts = Counter(feature for failure in new_failures for feature in failure.features)
        experiment.masked_features = frozenset(feature for feature, count in counts.items() if count > 1)
        experiment.add_run_results(
            self.worker, passes[:: len(passes) // _MAX_PASSING_SAMPLES + 1], is_failing=False
        )
        samples = dict(zip(new_failures, self._add_failures(new_failures[:_MAX_FAILING_SAMPLES])))
        for failure in new_failures:
            if not self._assign_without_rule(failure, samples.get(failure)):
                fitted.members[failure] = samples.get(failure) or self._add_failures([failure])[0]
        if self.has_generated_cases and not self.is_single_bug:
            self._remove_stateful_members()
            self._check_small_members()
            self._check_large_members()
        if first_entry is not None:
            self._investigate_discoveries()
        fitted.finish_rules()
        causes = [*fitted.causes, *self._unfitted]
        for failure, sample in fitted.members.items():
            cause = fitted.find_match(sample) or causes[0]
            cause.failures.append(failure)
            cause.samples.append(sample)
        for cause in causes:
            mark_rediscovery(cause, self.known, self._known_causes, fitted.list_rules(cause))
        return [*causes, *self._known_causes.values()]

    def _add_failures(self, failures: Sequence[Failure]) -> list[Sample]:
        return self._fitted.experiment.add_run_results(
            self.worker, [each.load_case for each in failures], is_failing=True
        )

    def _count_causes(self) -> int:
        return len(self._fitted.causes) + len(self._unfitted)

    def _can_investigate(self) -> bool:
        is_race = self.signature.message == RACE_MESSAGE
        if self.is_single_bug and (self._fitted.causes or (is_race and self._unfitted)):
            return False
        return not self._count_causes() or self._investigation_count < self.budget.investigations

    def _is_known(self, case: Case) -> bool:
        return match_known_failure(self.known, self.signature, case) is not None

    def _matches_any_rule(self, case: Case) -> bool:
        return any(map(CaseFeatures(case, self.signature.operator).meets_all, self._fitted.list_rules()))

    def _add_if_known(self, failure: Failure) -> bool:
        if not self.known.entries:
            return False
        failing = failure.load_case()
        entry = match_known_failure(self.known, self.signature, failing.case, failure.digest)
        if entry is not None:
            reproducer = Reproducer(failing.case, failing.outcome, None)
            self._get_known_cause(entry, reproducer).failures.append(failure)
        return entry is not None

    def _get_known_cause(self, entry: KnownFailure, reproducer: Reproducer) -> Cause:
        cause = Cause(self.signature, reproducer, entry.conditions or [], entry.reason)
        return self._known_causes.setdefault(id(entry), cause)

    def _assign_without_rule(self, failure: Failure, sample: Sample | None) -> bool:
        """Investigates `failure` until a rule matches it. Returns True if it joined a cause that has no rule.

        A case that triggers two bugs may shrink to one whose rule does not match it, and is then shrunk again.
        """
        for _ in range(_MAX_ATTEMPTS):
            if (
                self._fitted.find_match(sample)
                if sample
                else self._matches_any_rule(failure.load_case().case)
            ):
                break
            failing = failure.load_case()
            cause = self._history_causes.get(failing.outcome.is_finite)
            if cause is not None and cause.known is not None and failure.digest is not None:
                cause = None  # a case from a file is accepted only by its digest
            if cause is None or (self._can_investigate() and not is_stateful(self.worker, failing)):
                if not self._can_investigate():
                    return False
                cause = self._investigate(failing, failure.digest)
                if cause.reproducer.case.history and cause.conditions == [AFTER_OTHER_CASES]:
                    self._history_causes.setdefault(cause.reproducer.outcome.is_finite, cause)
            if cause.experiment is None:
                cause.failures.append(failure)
                return True
        return False

    def _select_small_members(self) -> list[Failure]:
        """Returns a sample of the generated members, and all that have a history of their own."""
        members = [each for each, x in self._fitted.members.items() if not (each.digest or x.is_large)]
        step = len(members) // _MAX_CHECKED_MEMBERS + 1
        return [each for i, each in enumerate(members) if i % step == 0 or AFTER_OTHER_CASES in each.features]

    def _remove_stateful_members(self) -> None:
        """A failure that passes in a fresh context matches a rule only by chance, and would widen it."""
        causes = {c.reproducer.outcome.is_finite: c for c in self._unfitted if c.signature == self.signature}
        for failure in self._select_small_members():
            failing = failure.load_case()
            if (causes or failing.case.history) and is_stateful(self.worker, failing):
                self._fitted.experiment.samples.remove(self._fitted.members.pop(failure))
                if (is_finite := failing.outcome.is_finite) not in causes:
                    causes[is_finite] = self._investigate(failing, None, avoids_rules=False)
                causes[is_finite].failures.append(failure)

    def _check_small_members(self) -> None:
        """A failure that an inexact rule matches may have another cause, which would go unreported."""
        fitted = self._fitted
        for failure in self._select_small_members():
            if self._investigation_count >= self.budget.investigations * 3 // 2:
                return
            if fitted.find_match(sample := fitted.members[failure]) and not fitted.is_explained(sample):
                other = find_failure_outside(
                    self.worker, self.signature, failure.load_case(), fitted.list_rules()
                )
                if other is not None and not self._is_known(other.case):
                    self._investigate(other, None)

    def _check_large_members(self) -> None:
        """Edits of a large failure are too costly, so the smallest one that no exact rule explains is shrunk."""
        fitted = self._fitted
        if any(cause.samples[0].is_large for cause in fitted.causes):
            return
        for failure, sample in fitted.members.items():
            if sample.is_large and not (failure.digest or fitted.is_explained(sample)):
                self._investigate(failure.load_case(), None, avoids_rules=False)
                return

    def _investigate_discoveries(self) -> None:
        """A failure that only an experiment met would be reported as new by a run with another seed."""
        max_count = self._investigation_count + _MAX_DISCOVERIES
        for sample, failing in self._fitted.experiment.generated_failures:
            is_new = len(failing.case.nodes) == 1 and not self._fitted.find_match(sample)
            if is_new and self._investigation_count < max_count and self._can_investigate():
                cause_count = self._count_causes()
                if self._investigate(failing, None).experiment and self._count_causes() == cause_count:
                    return  # an inexact rule widened, and would probably widen to the others too

    def _investigate(self, failing: FailingCase, digest: str | None, *, avoids_rules: bool = True) -> Cause:
        self._investigation_count += 1
        reproducer = self.minimize(failing, partial(self._has_other_bug, digest is None, avoids_rules))
        case = reproducer.case
        signature = self.signature
        if not signature.is_subject_in(case):
            signature = replace(signature, operator=case.operator)
        # A case from a file is accepted as it is written, never through its shrunk form.
        if digest is None and (entry := match_known_failure(self.known, signature, case)):
            return self._get_known_cause(entry, reproducer)
        if reproducer.is_standalone and signature == self.signature:
            return self._fitted.add_cause(reproducer)
        cause = Cause(signature, reproducer, [AFTER_OTHER_CASES] if case.history else [])
        for other in self._unfitted:
            if _get_unfitted_key(other) == _get_unfitted_key(cause):
                return other
        self._unfitted.append(cause)
        return cause

    def _has_other_bug(self, avoids_known: bool, avoids_rules: bool, case: Case) -> bool:
        """An entry of format 1, which has no reproducer, describes shrunk cases. A failure may shrink into it."""
        entry = match_known_failure(self.known, self.signature, case) if avoids_known else None
        if entry is not None and entry.reproducer is not None:
            return True
        return avoids_rules and self._matches_any_rule(case)


def _get_unfitted_key(cause: Cause) -> object:
    """After other cases, a stale shader gives finite values, and a read of stale memory may give NaN."""
    return cause.signature, cause.conditions, cause.reproducer.outcome.is_finite
