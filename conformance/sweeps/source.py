"""Case files and generators as a case source."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from conformance.casefile import Problem, compute_case_digest, read_cases
from conformance.core.case import Case
from conformance.core.conditions import Features
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.results import CaseResult
from conformance.pipeline.source import CaseSource, FindingWithCase, TaskRunner
from conformance.processes.supervisor import ProcessTerminated
from conformance.reports.known import KnownFailures
from conformance.reports.merge import coalesce_findings
from conformance.reports.model import FileResult, Finding, Report
from conformance.sweeps.batches import HYPOTHESIS, SAMPLER, Batch, Record
from conformance.sweeps.campaign import Campaign
from conformance.sweeps.history import History, WorkerHistories, list_earlier_cases, rebuild_case
from conformance.sweeps.plan import make_plan
from conformance.sweeps.settings import RunSettings
from conformance.triage.causes import Cause
from conformance.triage.failing_case import FailingCase
from conformance.triage.features import extract_features, normalize_message
from conformance.triage.rules import MAX_SAMPLE_SIZE

_MAX_CASES_PER_PROCESS = 6000  # bounds a target's compiled shaders and leaks, and a failure's history
_PASS_SAMPLE_SIZE = 400  # conditions are checked against the passes among an operator's first cases


class SweepSource(CaseSource):
    """`previous_failures` are the last report's divergences, each with the path of its reproducer."""

    isolates_nodes = True

    def __init__(
        self, settings: RunSettings, known: KnownFailures, previous_failures: Sequence[tuple[Finding, Path]]
    ) -> None:
        super().__init__(settings.fail_on)
        self._settings, self._known, self._previous_failures = settings, known, previous_failures
        self._plan = make_plan(settings, [finding.operator for finding, _ in previous_failures])
        self.generated_operators = self._plan.generated
        self._histories = WorkerHistories()
        self._campaign: Campaign | None = None
        self._hung_operators: set[str] = set()
        self._files: list[FileResult] = []
        self._problem_findings: list[Finding] = []
        self._engine_counts = {HYPOTHESIS: 0, SAMPLER: 0}
        self._lock = threading.Lock()
        for problem in self._plan.problems:
            self._add_problem(problem)

    def execute_cases(self, pipeline: TaskRunner) -> None:
        plan, settings = self._plan, self._settings
        batches: Iterable[Batch]
        if settings.seconds is None or not plan.generated:
            batches = chain(plan.file_batches, plan.iter_generated_batches(settings.seed))
        else:
            self._campaign = Campaign(
                plan.generated,
                settings.seed,
                pipeline.get_search_deadline,
                settings.examples,
                plan.hypothesis_share,
                plan.constraints,
            )
            batches = chain(
                self._iter_previous_reproducers(), plan.file_batches, self._campaign.generate_batches()
            )
        pipeline.run_tasks(batches, self._execute_batch)

    def get_progress(self) -> tuple[int, int | None]:
        return sum(dict(self.results.counts).values()), None if self._campaign else self._plan.case_count

    def list_findings(self, causes: Sequence[Cause]) -> Iterable[FindingWithCase]:
        for cause in causes:
            for index in self.results.list_members(cause):
                self._files[index] = replace(self._files[index], known=cause.known)
        return [*super().list_findings(causes), *((finding, None) for finding in self._problem_findings)]

    def complete_report(self, report: Report) -> Report:
        findings = report.findings if report.shard else coalesce_findings(report.findings)
        return replace(
            report,
            findings=findings,
            files=self._files,
            selection=self._plan.selection,
            engines=dict(sorted(self._engine_counts.items())),
        )

    def _iter_previous_reproducers(self) -> Iterator[Batch]:
        for finding, path in self._previous_failures:
            if finding.operator in self._plan.generated and (
                cases := [case for case in read_cases(path) if isinstance(case, Case)]
            ):
                yield Batch("", range(len(cases)), file_cases=cases)

    def _execute_batch(self, worker: Worker, batch: Batch) -> None:
        if len(self._histories.get_history(worker)) > _MAX_CASES_PER_PROCESS:
            worker.close()
        worker.start()
        start_time, records, stored_batch = time.monotonic(), [], replace(batch, coverage=None)
        for record, history in self._stream_records(worker, batch):
            self._add_record(stored_batch, record, history)
            history.append((stored_batch, record.case_index))
            records.append(record)
        if self._campaign is not None and batch.coverage is not None:
            self._campaign.add_results(batch, records, time.monotonic() - start_time)

    def _stream_records(self, worker: Worker, batch: Batch) -> Iterator[tuple[Record, History]]:
        """Each record with its worker's history. A crash or hang costs one case; a new process runs the rest."""
        while batch.indices:
            worker.start()
            history, index = self._histories.get_history(worker), batch.indices.start
            with worker.reduce_timeout(batch.operator in self._hung_operators):
                try:
                    for item in batch.execute(worker):
                        index += 1
                        if item is not None:
                            yield item, history
                    return
                except ProcessTerminated as termination:
                    if index not in batch.indices:
                        return
                    case = batch.get_case(index).case
                    outcome = worker.classify_termination(termination, case)
            if outcome.verdict == Verdict.HANG and batch.file_cases is None:
                self._hung_operators.add(batch.operator)
            yield batch.make_record(index, case, outcome), history
            batch = batch.resume_after(index)

    def _add_record(self, batch: Batch, record: Record, history: History) -> None:
        case = None if batch.file_cases is None else batch.file_cases[record.case_index]
        operator = batch.operator if case is None else case.operator
        outcome = record.outcome or Outcome(Verdict.PASS, tolerance_ratio=record.tolerance_ratio)
        file_index, digest = None, None if case is None else compute_case_digest(case)
        if case is not None:
            with self._lock:
                file_index = len(self._files)
                self._files.append(
                    FileResult(
                        case.origin, case.name, operator, record.verdict, outcome.message, digest=digest or ""
                    )
                )
        if record.engine is not None:
            with self._lock:
                self._engine_counts[record.engine] += 1
        is_sampled = record.outcome is not None or (
            record.case_index < _PASS_SAMPLE_SIZE and record.size <= MAX_SAMPLE_SIZE
        )
        self.results.add_result(
            CaseResult(
                operator,
                outcome,
                record.element_type,
                record.fingerprint,
                get_features=partial(_get_features, batch, record, operator) if is_sampled else None,
                load_case=partial(
                    _load_failing_case, batch, record.case_index, outcome, history, len(history)
                ),
                rank=(case is not None, record.size, record.case_index, "" if case is None else case.origin),
                key=file_index,
                digest=digest,
                fault_kinds=record.kinds,
            )
        )

    def _add_problem(self, problem: Problem) -> None:
        operator, verdict, message = problem.operator, Verdict.INVALID, problem.message
        signature = normalize_message(verdict, message)
        entry = self._known.match(operator, verdict, signature, ())
        reason = entry.reason if entry else None
        self.results.counts[verdict] += 1
        self._files.append(FileResult(problem.origin, problem.name, operator, verdict, message, reason))
        self._problem_findings.append(
            Finding(
                operator,
                verdict,
                1,
                signature=signature,
                message=message,
                origin=problem.origin,
                known=reason,
            )
        )


def _get_features(batch: Batch, record: Record, operator: str) -> Features:
    """The worker sends the features of failures only."""
    return record.features or extract_features(batch.get_case(record.case_index).case, operator)


def _load_failing_case(
    batch: Batch, index: int, outcome: Outcome, history: History, history_length: int
) -> FailingCase:
    traced = rebuild_case(batch, index)
    load_history = partial(list_earlier_cases, traced.case, history, history_length)
    return FailingCase(traced.case, outcome, traced.entry, traced.choices, load_history)
