"""Owns the workers, timeouts, interrupts, progress and report assembly of every command."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.core.case import Case
from conformance.execution.pool import WorkerPool
from conformance.execution.worker import Worker
from conformance.pipeline.controls import add_controls
from conformance.pipeline.gate import Gate
from conformance.pipeline.grouping import Grouper
from conformance.pipeline.reruns import rerun_stored_reproducers
from conformance.pipeline.settings import PipelineSettings
from conformance.pipeline.source import CaseSource, FindingWithCase
from conformance.processes.launching import get_core_count
from conformance.processes.supervisor import Cancelled
from conformance.reports.directory import ReportDirectory
from conformance.reports.known import KnownFailures, update_stale_entries
from conformance.reports.merge import join_operator_results
from conformance.reports.model import Finding, KnownFailure, Report
from conformance.reports.ranking import classify_inputs, rank_findings
from conformance.reports.terminal import Progress
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetInfo, format_target_arguments

_MAX_TRIAGE_SHARE = 0.4  # of a campaign's time
_ESTIMATED_TRIALS_PER_SIGNATURE = 150


class Pipeline:
    """`input_paths` are the run's case files. Reproducers among them are never removed from the report."""

    def __init__(
        self, settings: PipelineSettings, progress: Progress | None = None, input_paths: Iterable[Path] = ()
    ) -> None:
        self._start_time = time.monotonic()
        self.settings = settings
        self.job_count = settings.jobs or get_core_count()
        self.known = KnownFailures.load(settings.known) if settings.known else KnownFailures()
        self.directory = None if settings.out is None else ReportDirectory(settings.out, keep=input_paths)
        self._progress = progress
        self._grouper = Grouper(
            self.known, settings.shrink, self._start_time + (settings.seconds or math.inf)
        )
        self._gate = Gate(self.known, settings)
        self._sources: list[CaseSource] = []
        self._findings: dict[CaseSource, list[FindingWithCase]] = {}  # of the sources that have finished
        self._pool: WorkerPool | None = None
        self._target_info = TargetInfo(settings.target.name, "", "")

    @property
    def pool(self) -> WorkerPool:
        assert self._pool is not None, "the pool exists only inside open_workers()"
        return self._pool

    def run_sources(self, sources: Iterable[CaseSource]) -> Report:
        """Executes and triages each source in turn, then saves the report. `sources` may be lazy.

        After Ctrl-C it returns the partial report. After an error it saves that report and raises.
        """
        try:
            with self.open_workers():
                for source in sources:
                    self._sources.append(source)
                    source.execute_cases(self)
                    self.triage_failures(source)
                    self._findings[source] = self._list_findings(source)
                    if self.directory is not None:
                        add_controls(
                            self, self._findings[source], self.known, source.results.failing_verdicts
                        )
                self._target_info = self.pool.info
                if self.directory is not None:
                    rerun_stored_reproducers(self, self.directory, lambda: self.build_report()[0])
        except (KeyboardInterrupt, Cancelled):
            return self._save_report(complete=False)
        except Exception:
            if any(source.results.get_operator_results() for source in self._sources):
                self._save_report(complete=False)
            raise
        return self._save_report(complete=True)

    @contextmanager
    def open_workers(self) -> Iterator[WorkerPool]:
        """For commands that write no report. `run_sources` calls it itself."""
        try:
            spec = prepare_target(self.settings.target)
            with WorkerPool(spec, self.job_count, self.settings.timeout) as self._pool:
                yield self._pool
        finally:
            if self._progress is not None:
                self._progress.close()

    def run_tasks[Task](
        self, tasks: Iterable[Task], run_task: Callable[[Worker, Task], None], note: Callable[[], str] = str
    ) -> None:
        """`note` supplies text for the progress line."""

        def run_on_worker(worker: Worker, task: Task) -> None:
            self._target_info = worker.info
            run_task(worker, task)

        self.pool.run_tasks(tasks, run_on_worker, partial(self._show_progress, note))

    def triage_failures(self, source: CaseSource) -> None:
        """Shrinks and groups the failures that have no cause yet. A source may call it between its stages."""
        self._gate.check_entries(self, source)
        self._grouper.triage_failures(source, self)

    def list_previous_failures(self) -> list[tuple[Finding, Path]]:
        """The last report's divergences that are not known, each with the path of its reproducer."""
        failures = self.directory.list_previous_failures() if self.directory else []
        return [
            (finding, path) for finding, path in failures if not self._gate.covers_reproducer(finding, path)
        ]

    def check_known_failure(self, entry: KnownFailure) -> list[Finding]:
        """Reruns the controls of one entry, and returns a finding for each way in which they fail."""
        return self._gate.check_entry(self, self.known.entries.index(entry))

    def get_search_deadline(self) -> float:
        """When a campaign must stop generating cases. Each failure signature reserves time for shrinking."""
        results, seconds = self._sources[-1].results, self.settings.seconds or math.inf
        seconds_per_case = (time.monotonic() - self._start_time) / max(results.counts.total(), 1)
        trial_count = (
            results.count_pending_failures() * _ESTIMATED_TRIALS_PER_SIGNATURE * self.settings.shrink
        )
        return self._grouper.deadline - min(trial_count * seconds_per_case, _MAX_TRIAGE_SHARE * seconds)

    def build_report(self, *, complete: bool = True) -> tuple[Report, dict[str, Case]]:
        """The report so far, and its reproducers. A finding's `reproducer` is a key of those until it is saved."""
        settings = self.settings
        reproducers: dict[str, Case] = {}

        def register_reproducer(item: FindingWithCase) -> Finding:
            finding, case = item
            if case is None:
                return replace(finding, reproducer=None)
            reproducers[key := str(len(reproducers))] = case
            return replace(finding, reproducer=key, input_class=classify_inputs(case))

        findings = [register_reproducer(item) for each in self._sources for item in self._list_findings(each)]
        operators = join_operator_results([source.results.get_operator_results() for source in self._sources])
        report = Report(
            target=self._target_info,
            seed=settings.seed,
            counts=self._count_verdicts(),
            distinct=sum(totals.distinct for totals in operators.values()),
            findings=findings,
            operators=operators,
            known_failures=self.known.entries,
            known_checks=self._gate.checks,
            target_arguments=format_target_arguments(settings.target),
            fail_on=list(settings.fail_on),
            shard=settings.shard,
            complete=complete,
            seconds=round(time.monotonic() - self._start_time, 3),
        )
        for source in self._sources:
            report = source.complete_report(report)
        findings = [*report.findings, *map(register_reproducer, self._gate.list_findings())]
        # A model's findings are already in order of their effect on its outputs.
        report = replace(report, findings=findings if report.model else rank_findings(findings))
        return update_stale_entries(report), reproducers

    def _list_findings(self, source: CaseSource) -> list[FindingWithCase]:
        if source in self._findings:
            return self._findings[source]
        return list(source.list_findings(self._grouper.list_causes(source.results)))

    def _save_report(self, *, complete: bool) -> Report:
        report, reproducers = self.build_report(complete=complete)
        return report if self.directory is None else self.directory.save(report, reproducers)

    def _count_verdicts(self) -> dict[str, int]:
        return dict(sum((Counter(dict(source.results.counts)) for source in self._sources), Counter()))

    def _show_progress(self, note: Callable[[], str]) -> None:
        if self._progress is not None and self._sources:
            self._progress.update(*self._sources[-1].get_progress(), self._count_verdicts(), note())
