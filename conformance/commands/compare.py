"""`conformance compare`"""

import sys
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from conformance.core.errors import UserError
from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.reruns import rerun_reproducer
from conformance.pipeline.settings import PipelineSettings
from conformance.reports import formatting, terminal
from conformance.reports.comparison import compare_reports
from conformance.reports.model import Finding, Report
from conformance.reports.reproducers import parse_target_arguments, read_reproducer
from conformance.reports.status import is_failure
from conformance.reports.storage import load_report, resolve_report_path, resolve_reproducer_path
from conformance.triage.features import CaseFeatures


def compare_report_files(old_path: Path, new_path: Path, *, rerun: bool = True) -> int:
    old, new = load_report(old_path), load_report(new_path)
    old_directory, new_directory = (resolve_report_path(path).parent for path in (old_path, new_path))
    with _ReproducerRunner(old_directory, new) as runner:
        rerun_finding = runner.rerun_finding if rerun else lambda finding: None
        comparison = compare_reports(old, new, partial(_meets_conditions, new_directory), rerun_finding)
    groups = [
        ("new", comparison.new, terminal.RED),
        ("fixed", comparison.fixed, terminal.GREEN),
        ("not run", comparison.not_run, terminal.YELLOW),
        ("unchanged", comparison.unchanged + comparison.still_failing, terminal.YELLOW),
    ]
    paint = terminal.make_painter(sys.stdout)
    print(f"Old: {formatting.format_run_line(old)}\nNew: {formatting.format_run_line(new)}")
    for label, findings, color in reversed(groups):
        for finding in findings:
            extent = format_count(finding.count, "case") + (", known" if finding.known else "")
            if finding in comparison.still_failing:
                extent = "the old reproducer still fails"
            print(f"{paint(f'{label}:', color)} {formatting.format_cause(finding)} ({extent})")
            if label == "new" and (command := formatting.format_repeat_command(new, finding, new_directory)):
                print(*formatting.align_rows([("repeat", command)]))
    print(", ".join(f"{len(findings)} {label}" for label, findings, _ in groups))
    return int(any(is_failure(new, finding) for finding in comparison.new))


def _meets_conditions(directory: Path, finding: Finding, conditions: list[str]) -> bool:
    if (path := resolve_reproducer_path(directory, finding)) is None:
        return False
    features = CaseFeatures(read_reproducer(path), finding.operator)
    return all(condition in features for condition in conditions)


class _ReproducerRunner(ExitStack):
    """Runs the reproducers in `directory` on the target of `report`, which it opens on first use."""

    def __init__(self, directory: Path, report: Report) -> None:
        super().__init__()
        self._directory, self._report = directory, report

    def rerun_finding(self, finding: Finding) -> Verdict | None:
        path = resolve_reproducer_path(self._directory, finding)
        if path is None or self._worker is None:
            return None
        return rerun_reproducer(self._worker, read_reproducer(path), finding.verdict).verdict

    @cached_property
    def _worker(self) -> Worker | None:
        expected = self._report.target
        try:
            spec = parse_target_arguments(self._report.target_arguments)
            pipeline = Pipeline(PipelineSettings(target=spec, jobs=1, out=None))
            (worker,) = self.enter_context(pipeline.open_workers()).workers
            actual = worker.info
            if (actual.name, actual.version) != (expected.name, expected.version):
                raise UserError(f"the target here is {actual.name} {actual.version}")
            if actual.adapter not in expected.adapter:  # a merged report lists several adapters
                raise UserError(f"the adapter here is {actual.adapter}")
        except UserError as error:
            message = f"cannot rerun reproducers on {formatting.format_target(self._report)}: {error}"
            print(f"conformance: {escape_line(message)}", file=sys.stderr)
            return None
        return worker
