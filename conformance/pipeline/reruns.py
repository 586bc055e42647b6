"""Reruns reproducers, to establish whether a failure is fixed."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.pipeline.source import TaskRunner
from conformance.reports.directory import ReportDirectory, StoredReproducer
from conformance.reports.formatting import UNCONFIRMED_NOTE
from conformance.reports.known import was_operator_run
from conformance.reports.model import Report
from conformance.reports.reproducers import make_file_stem, read_reproducer

_MIN_REPEATS = 5  # a race need not fail on every run
_REPEAT_FACTOR = 20  # for a reproducer that needed repeats to fail


def rerun_reproducer(worker: Worker, case: Case, expected_verdict: Verdict) -> Outcome:
    """Returns `pass` only if `case` also passes repeatedly in a fresh context, where it was confirmed."""
    with worker.reduce_timeout(expected_verdict == Verdict.HANG):
        outcome = worker.evaluate(case)
    if outcome.verdict == expected_verdict:
        return outcome
    worker.reset_context()
    repeats = _REPEAT_FACTOR * case.repeats if case.repeats > _MIN_REPEATS else _MIN_REPEATS
    return worker.evaluate(replace(case, repeats=repeats))


def rerun_stored_reproducers(
    pipeline: TaskRunner, directory: ReportDirectory, build_report: Callable[[], Report]
) -> None:
    """Reruns the reproducers that earlier runs left for this target, if this run covers their operator."""
    if not directory.is_replay and (stored := directory.list_stored_reproducers()):
        reproducers = _select_reproducers(stored, report := build_report())
        pipeline.run_tasks(reproducers, partial(_rerun_stored_reproducer, directory, report.operators))


def _select_reproducers(stored: Iterable[StoredReproducer], report: Report) -> list[StoredReproducer]:
    """Skips the reproducers of causes that this run found again."""
    stems = tuple(make_file_stem(finding) for finding in report.findings)
    return [
        each
        for each in stored
        if each.header.target_arguments == report.target_arguments
        and each.header.rows.get("adapter", [report.target.adapter]) == [report.target.adapter]
        and UNCONFIRMED_NOTE not in each.header.rows.get("note", ())
        and not each.name.rpartition("/")[2].startswith(stems)
    ]


def _rerun_stored_reproducer(
    directory: ReportDirectory, operators: Container[str], worker: Worker, reproducer: StoredReproducer
) -> None:
    try:
        case = read_reproducer(directory.path / reproducer.name)
    except UserError:  # a concurrent run removed it
        return
    if was_operator_run(case.operator, operators):
        verdicts = [Verdict(word) for word in reproducer.name.split("-")[1:] if word in Verdict]
        outcome = rerun_reproducer(worker, case, [*verdicts, Verdict.VALUE][0])
        directory.record_rerun(reproducer, outcome.verdict)
