"""Reruns the reproducers and controls of known failures."""

import threading
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.casefile import compute_case_digest, parse_inline_case, read_cases
from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, RACE_MESSAGE, Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.reruns import rerun_reproducer
from conformance.pipeline.settings import PipelineSettings
from conformance.pipeline.source import CaseSource, FindingWithCase, TaskRunner
from conformance.reports.formatting import format_cause
from conformance.reports.known import KnownFailures, was_operator_run
from conformance.reports.model import Finding, KnownFailure, KnownFailureCheck
from conformance.triage.causes import summarize_nodes
from conformance.triage.failures import FailureSignature, match_known_failure
from conformance.triage.features import normalize_message
from conformance.triage.rediscovery import is_float16_overflow


@dataclass(frozen=True)
class _EntryCases:
    index: int
    reproducer: Case | None
    controls: list[Case]


class Gate:
    """Disables the entries of `known` whose reproducer passes, and reports the controls that fail."""

    def __init__(self, known: KnownFailures, settings: PipelineSettings) -> None:
        self._known = known
        self._failing_verdicts = DIVERGENCES.union(settings.fail_on)
        # Parsed now, so that a damaged file is reported before any work is done.
        self._pending = {
            index: _parse_entry_cases(index, entry, f"{settings.known}: failure {index + 1}")
            for index, entry in enumerate(known.entries)
            if entry.reproducer is not None or entry.controls
        }
        self._findings: dict[int, list[FindingWithCase]] = {}
        self._lock = threading.Lock()
        self.checks: list[KnownFailureCheck] = []

    def check_entries(self, pipeline: TaskRunner, source: CaseSource) -> None:
        """Checks each entry once, when `source` has run one of its operators. Call it before triage."""
        results = source.results
        operators = {
            *results.get_operator_results(),
            *(failure.signature.operator for failure in results.list_pending_failures()),
        }
        indices = [index for index in self._pending if _is_exercised(self._known.entries[index], operators)]
        pipeline.run_tasks(
            [self._pending.pop(i) for i in indices], self._rerun_cases, lambda: "known failures"
        )

    def check_entry(self, pipeline: TaskRunner, index: int) -> list[Finding]:
        if index in self._pending:
            pipeline.run_tasks([self._pending.pop(index)], self._rerun_cases)
        return [finding for finding, _ in self._findings.get(index, ())]

    def covers_reproducer(self, finding: Finding, path: Path) -> bool:
        """Matches by conditions: replayed as a file, the reproducer would be matched by its digest alone."""
        cases = read_cases(path) if self._known.entries else []
        signature = FailureSignature(finding.operator, finding.verdict, finding.signature)
        return any(
            isinstance(case, Case) and match_known_failure(self._known, signature, case) for case in cases
        )

    def list_findings(self) -> list[FindingWithCase]:
        return [item for index in sorted(self._findings) for item in self._findings[index]]

    def _rerun_cases(self, worker: Worker, cases: _EntryCases) -> None:
        entry, passed_count = self._known.entries[cases.index], 0
        failures: defaultdict[Verdict, list[tuple[Case, Outcome]]] = defaultdict(list)
        for case in cases.controls:
            outcome = worker.evaluate(case)
            if outcome.verdict in self._failing_verdicts and not self._is_accepted(entry, case, outcome):
                if outcome.verdict not in failures:
                    worker.reset_context()  # a known bug may have corrupted the context
                    outcome = worker.evaluate(case)
                if outcome.verdict in self._failing_verdicts:
                    failures[outcome.verdict].append((case, outcome))
            passed_count += outcome.verdict == Verdict.PASS
        verdict, is_overflow = entry.verdict if cases.reproducer else None, False
        if cases.reproducer and entry.signature != RACE_MESSAGE:  # no number of passes rules out a race
            outcome = rerun_reproducer(worker, cases.reproducer, entry.verdict)
            verdict, is_overflow = outcome.verdict, is_float16_overflow(cases.reproducer, outcome)
        target_name = worker.info.name
        with self._lock:
            if verdict == Verdict.PASS:
                self._known.fixed_indices.add(cases.index)
            failed_count = sum(map(len, failures.values()))
            if cases.reproducer and verdict == entry.verdict and not failed_count:
                self._known.active_reproducers[cases.index] = cases.reproducer
                self._known.target_name = target_name
                self._known.overflow_entries += [entry] * is_overflow
            self.checks.append(KnownFailureCheck(cases.index, verdict, passed_count, failed_count))
            self._findings[cases.index] = [
                _make_finding(cases.index, entry, each) for each in failures.values()
            ]

    def _is_accepted(self, entry: KnownFailure, case: Case, outcome: Outcome) -> bool:
        """A control may well meet an entry's conditions, so only its identity counts, or the race of its `entry`."""
        if normalize_message(outcome.verdict, outcome.message) == entry.signature == RACE_MESSAGE:
            return True
        digest = compute_case_digest(case)
        return any(e.verdict == outcome.verdict and digest in (e.cases or ()) for e in self._known.entries)


def _parse_entry_cases(index: int, entry: KnownFailure, location: str) -> _EntryCases:
    reproducer = entry.reproducer and parse_inline_case(entry.reproducer, f"{location}, reproducer")
    controls = [
        parse_inline_case(text, f"{location}, control {i}") for i, text in enumerate(entry.controls, 1)
    ]
    return _EntryCases(index, reproducer or None, controls)


def _is_exercised(entry: KnownFailure, operators: Container[str]) -> bool:
    return any(was_operator_run(label, operators) for label in (entry.operator, *entry.sibling_operators))


def _make_finding(index: int, entry: KnownFailure, failures: list[tuple[Case, Outcome]]) -> FindingWithCase:
    case, outcome = failures[0]
    finding = Finding(
        outcome.operator or case.operator,
        outcome.verdict,
        len(failures),
        signature=normalize_message(outcome.verdict, outcome.message),
        message=outcome.message,
        nodes=summarize_nodes(case),
        mismatch=outcome.mismatch,
        origin=f"a control of known failure {index + 1}",
        size=case.size,
        confirmed=True,
        notes=[f"a regression: this case passed when the known failure was accepted ({format_cause(entry)})"],
        controls=[],
        file_cases=sorted(compute_case_digest(case) for case, _ in failures),
    )
    return finding, replace(case, origin=finding.origin)
