"""Learns from a batch's first results which features the target refuses, so that later cases avoid them."""

from collections import Counter

from conformance.core.case import Case
from conformance.core.verdicts import GPU_VERDICTS, Verdict
from conformance.generation.constraints import extract_support_features
from conformance.generation.stream import MUTATION_PERIOD

LEARNING_PERIOD = 4 * MUTATION_PERIOD  # the refused features are updated after every so many cases
_EXPLORATION_PERIOD = 3 * MUTATION_PERIOD  # one case in so many ignores them, which can disprove one
_MIN_REFUSALS = 3
# An error is a finding, but more cases with the same error add nothing to it.
_REFUSAL_VERDICTS = (Verdict.FALLBACK, Verdict.UNSUPPORTED, Verdict.ERROR)


def is_exploring(index: int) -> bool:
    return index % _EXPLORATION_PERIOD == 2 * MUTATION_PERIOD


class RefusalLearner:
    def __init__(self, operator: str) -> None:
        self._operator = operator
        self._supported: set[str] = set()  # the features of cases that ran on the GPU
        self._refused_cases: list[frozenset[str]] = []

    def add_result(self, case: Case, verdict: Verdict) -> None:
        features = extract_support_features(case, self._operator)
        if verdict in _REFUSAL_VERDICTS:
            self._refused_cases.append(frozenset(features))
        elif verdict in GPU_VERDICTS:
            self._supported.update(features)

    def update_features(self, previous: frozenset[str]) -> frozenset[str]:
        """Returns few features that explain the refusals and that no case on the GPU has had.

        It is a greedy set cover, after those of `previous` that still hold.
        """
        refused = set(previous - self._supported)
        unexplained = [features - self._supported for features in self._refused_cases]
        while self._supported:
            unexplained = [features for features in unexplained if refused.isdisjoint(features)]
            counts = Counter(feature for features in unexplained for feature in features)
            # A tie goes to the narrower feature, such as `mode=cubic` against `mode is set`.
            best = max(counts, key=lambda feature: (counts[feature], "=" in feature, feature), default="")
            if counts[best] < _MIN_REFUSALS:
                break
            refused.add(best)
        return frozenset(refused)
