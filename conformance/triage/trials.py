"""Executes shrink candidates within a budget, and says whether each still fails in the same way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.reports.signatures import get_signature_key
from conformance.triage.features import normalize_message

_GROSS_ERROR_RATIO = 100  # in tolerances; a gross error must not shrink into one that resembles rounding
_RESTART_COST = 3  # of a new process or page
_VERDICT_COSTS = {Verdict.CRASH: _RESTART_COST, Verdict.HANG: 20}
_ELEMENTS_PER_COST, _BROWSER_ELEMENTS_PER_COST = 500_000, 30_000
_HISTORY_CASES_PER_COST = 4  # they are executed without references


@dataclass(frozen=True)
class ShrinkBudget:
    """Limits in units of `get_execution_cost`. None is a time, so triage does not depend on the host's speed."""

    trials: int = 200  # for shrinking one failure
    round_size: int = 36  # for one round of experiments
    investigations: int = 8  # failures that are shrunk, for one signature
    max_history_length: float = math.inf
    confirm: bool = True


def get_elements_per_cost(worker: Worker) -> int:
    return _BROWSER_ELEMENTS_PER_COST if worker.info.browser else _ELEMENTS_PER_COST


def get_execution_cost(worker: Worker, case: Case, outcome: Outcome) -> int:
    """Returns 1 for a small case that does not terminate the worker."""
    size_cost = case.size // get_elements_per_cost(worker) + len(case.history) // _HISTORY_CASES_PER_COST
    return _VERDICT_COSTS.get(outcome.verdict, 1) + size_cost


def has_same_signature(a: Outcome, b: Outcome) -> bool:
    first, second = (get_signature_key(normalize_message(each.verdict, each.message)) for each in (a, b))
    return a.verdict == b.verdict and first == second


def hash_case(case: Case) -> int:
    feeds = tuple((x.shape, x.tobytes()) for x in case.feeds.values())
    history = tuple(map(hash_case, case.history))
    return hash((case.serialized, feeds, case.optimize, case.repeats, bool(case.expected), history))


@dataclass
class ShrinkTrials:
    worker: Worker
    outcome: Outcome  # of the original case
    remaining: float  # in units of `get_execution_cost`
    resets_context: bool = False  # before each trial
    never_overspends: bool = False  # if False, the last candidate may cost more than `remaining`
    is_excluded: Callable[[Case], bool] = lambda case: False
    total_cost: int = 0
    failing: list[Case] = field(default_factory=list)  # the accepted candidates, in order
    results: list[tuple[Case, Outcome]] = field(default_factory=list)  # of all candidates
    _hashes: set[int] = field(default_factory=set)

    @property
    def is_exhausted(self) -> bool:
        return self.remaining <= 0

    def fails(self, case: Case, *, strict: bool = False) -> bool:
        """False for a repeated, excluded or too costly case. `strict` is for candidates that may not be valid."""
        min_cost = case.size // get_elements_per_cost(self.worker) if self.never_overspends else 0
        if min_cost >= self.remaining or (key := hash_case(case)) in self._hashes or self.is_excluded(case):
            return False
        self._hashes.add(key)
        if self.resets_context:
            self.worker.reset_context()
        outcome = self.worker.evaluate(case, strict=strict)
        cost = get_execution_cost(self.worker, case, outcome) + _RESTART_COST * self.resets_context
        self.remaining, self.total_cost = self.remaining - cost, self.total_cost + cost
        self.results.append((case, outcome))
        if is_failing := has_same_signature(outcome, self.outcome) and self._is_as_severe(outcome):
            self.failing.append(case)
        return is_failing

    def _is_as_severe(self, outcome: Outcome) -> bool:
        """A much smaller error, or a finite one in place of NaN, may come from another bug."""
        if not self.outcome.is_finite:
            return not outcome.is_finite
        return outcome.error_ratio >= min(self.outcome.error_ratio / 2, _GROSS_ERROR_RATIO)
