"""Accumulates the results of one case source, from several threads."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.core.conditions import Features
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, GPU_VERDICTS, Verdict
from conformance.reports.model import OperatorResults
from conformance.triage.causes import Cause
from conformance.triage.failing_case import FailingCase
from conformance.triage.failures import Failure, FailureSignature
from conformance.triage.features import normalize_message


@dataclass(frozen=True, slots=True)
class CaseResult:
    """Holds no tensors: the callables rebuild the case if triage needs it."""

    operator: str
    outcome: Outcome
    element_type: str
    fingerprint: bytes  # 8 bytes, equal for cases that do not count as distinct
    get_features: Callable[[], Features] | None  # None excludes a pass from the evidence for conditions
    load_case: Callable[[], FailingCase]
    rank: tuple[Any, ...] = ()  # the failure with the lowest rank is shrunk first
    key: Hashable | None = None  # the source's identifier, returned by `list_members`
    fault_kinds: Sequence[str] = ()
    digest: str | None = None  # of a case from a file, which a known failure accepts by identity


class ResultStore:
    def __init__(self, fail_on: Sequence[Verdict] = ()) -> None:
        self.failing_verdicts = DIVERGENCES.union(fail_on)
        self.counts: Counter[str] = Counter()
        self.causes: list[Cause] = []  # of the failures that have been triaged
        self._pending: dict[Hashable, Failure] = {}
        self._pending_signatures: set[FailureSignature] = set()  # those that fail the run
        self._operators: defaultdict[str, OperatorResults] = defaultdict(OperatorResults)
        self._passes: defaultdict[str, list[CaseResult]] = defaultdict(list)
        self._fingerprints: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._members: defaultdict[Failure, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()

    def add_result(self, result: CaseResult) -> None:
        verdict = result.outcome.verdict
        with self._lock:
            self.counts[verdict] += 1
            self._fingerprints[result.operator] += result.fingerprint
            totals = self._operators[result.operator]
            verdict_counts = totals.types.setdefault(result.element_type, {})
            verdict_counts[verdict] = verdict_counts.get(verdict, 0) + 1
            totals.allowance_used = max(totals.allowance_used, round(result.outcome.tolerance_ratio, 3))
            for kind in result.fault_kinds if verdict in GPU_VERDICTS else ():
                totals.kinds[kind] = totals.kinds.get(kind, 0) + 1
            if verdict != Verdict.PASS:
                self._add_failure(result)
            elif result.get_features is not None:
                self._passes[result.operator].append(result)

    def _add_failure(self, result: CaseResult) -> None:
        assert result.get_features is not None
        outcome, features = result.outcome, result.get_features()
        message = normalize_message(outcome.verdict, outcome.message)
        signature = FailureSignature(outcome.operator or result.operator, outcome.verdict, message)
        failure = Failure(
            result.operator, signature, features, result.rank, result.load_case, result.digest, 0
        )
        if outcome.verdict in self.failing_verdicts:
            self._pending_signatures.add(signature)
            self._pending[failure] = failure
        else:
            failure.features = frozenset(each for each in features if each.startswith(("type ", "opset ")))
            failure = self._pending.setdefault(
                (result.operator, signature, failure.features, result.digest), failure
            )
            if result.rank < failure.rank:
                failure.rank, failure.load_case = result.rank, result.load_case
        failure.count += 1
        if result.key is not None:
            self._members[failure].append(result.key)

    def add_causes(self, causes: Sequence[Cause]) -> None:
        assigned = {failure for cause in causes for failure in cause.failures}
        with self._lock:
            self.causes += causes
            self._pending = {key: each for key, each in self._pending.items() if each not in assigned}
            signatures = (failure.signature for failure in self._pending.values())
            self._pending_signatures = {each for each in signatures if each.verdict in self.failing_verdicts}

    def list_members(self, cause: Cause) -> list[Any]:
        """The `key` of each result that belongs to `cause`."""
        return [key for failure in cause.failures for key in self._members[failure]]

    def list_pending_failures(self) -> list[Failure]:
        """The failures that have no cause yet."""
        with self._lock:
            return list(self._pending.values())

    def count_pending_failures(self) -> int:
        """The number of failure signatures that fail the run and still need shrinking."""
        return len(self._pending_signatures)

    def list_passes(self, operator: str) -> list[Callable[[], FailingCase]]:
        """The `load_case` of the operator's sampled passes, by rank."""
        return [
            result.load_case for result in sorted(self._passes.get(operator, ()), key=lambda each: each.rank)
        ]

    def get_operator_results(self) -> dict[str, OperatorResults]:
        for operator, fingerprints in self._fingerprints.items():
            self._operators[operator].distinct = len(set(memoryview(bytes(fingerprints)).cast("Q")))
        return dict(self._operators)
