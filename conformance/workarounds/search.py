"""Searches for the workarounds of one failing model: a patched file, session options, and another build."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from conformance.execution.worker import Worker
from conformance.models.check import ModelCheck
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.source import CaseSource, TaskRunner
from conformance.reports.fix_results import FixResults, Workaround
from conformance.reports.model import Report
from conformance.reports.status import is_failure
from conformance.workarounds.candidates import Candidate, Evaluator, is_ort_target, run_stage
from conformance.workarounds.failures import guess_failing_regions, has_overflow, list_failing_regions
from conformance.workarounds.patch_search import search_patches
from conformance.workarounds.runtime_search import search_builds, search_options

# Latencies are equal, for ranking, within this factor or this many milliseconds.
_LATENCY_FACTOR, _LATENCY_MARGIN_MS = 1.25, 20
_SIZE_MARGIN_BYTES = 1 << 20
# With one workaround in hand, the search ends once it has taken this long and this multiple of the check's time.
_MIN_SEARCH_SECONDS, _MAX_SEARCH_FACTOR = 300, 2


def sort_by_cost(workarounds: Sequence[Workaround]) -> list[Workaround]:
    """By latency, then staying on the GPU, then file size. Differences within measurement noise are ignored."""
    fastest = min((each.median_ms or 0 for each in workarounds), default=0) + _LATENCY_MARGIN_MS

    def get_cost(each: Workaround) -> tuple[int, bool, int]:
        slowdown = math.log(((each.median_ms or 0) + _LATENCY_MARGIN_MS) / fastest, _LATENCY_FACTOR)
        return int(slowdown), not each.stays_on_gpu, each.size_bytes // _SIZE_MARGIN_BYTES

    return sorted(workarounds, key=get_cost)


class WorkaroundSearch(CaseSource):
    """Runs after `check`. It adds no cases to the report, only workarounds."""

    def __init__(self, pipeline: Pipeline, check: ModelCheck, *, stops_at_first: bool = False) -> None:
        super().__init__()
        self._stops_at_first = stops_at_first
        self._pipeline, self._check = pipeline, check
        self._evaluator: Evaluator | None = None  # set if the model needs a workaround
        self._workarounds: list[Workaround] = []
        self._is_unchecked = False

    def execute_cases(self, pipeline: TaskRunner) -> None:
        check, (report, _) = self._check, self._pipeline.build_report()
        findings = [each for each in report.findings if each.variant == check.variant]
        diagnosis = check.diagnosis
        self._is_unchecked = diagnosis is None or bool(diagnosis.unchecked_reasons)
        if diagnosis is None or diagnosis.session is None:
            return
        # A model that the target declines, or whose declarations the runtime rejects, has no finding.
        is_refused = diagnosis.session.failure is not None and diagnosis.failure is None
        if not (is_refused or any(is_failure(report, each) for each in findings)):
            return
        self._evaluator = evaluator = Evaluator(self._pipeline, check)
        if reason := next(
            (each for run in diagnosis.baseline.references for each in run.unchecked_reasons), ""
        ):
            evaluator.reject(Candidate(["Every workaround"]), reason)  # none could pass the check
            return
        deadline = time.monotonic() + max(_MIN_SEARCH_SECONDS, _MAX_SEARCH_FACTOR * report.seconds)
        known_names = {name for each in findings if each.known for name in each.model_nodes}
        regions = list_failing_regions(diagnosis, check.settings.fail_on, known_names)
        run_stage(self._pipeline, "timing the original", evaluator.measure_original)
        self._workarounds += filter(None, [search_patches(evaluator, regions, known_names)])
        if not (self._workarounds or regions or has_overflow(diagnosis)) and (
            guessed := guess_failing_regions(diagnosis)
        ):
            self._workarounds += filter(None, [search_patches(evaluator, guessed, known_names)])
        if not is_ort_target(evaluator.spec) or has_overflow(diagnosis):  # an overflow is not the runtime's
            return
        for kind, search in (("session options", search_options), ("other builds", search_builds)):
            if self._workarounds and self._stops_at_first:
                return
            if self._workarounds and time.monotonic() > deadline:
                evaluator.rejections.append(
                    f"{kind.capitalize()}. Skipped: verifying this model takes too long"
                )
            else:
                collect = partial(self._collect_workarounds, partial(search, evaluator, regions))
                run_stage(self._pipeline, f"trying {kind}", collect)

    def _collect_workarounds(self, search: Callable[[Worker], Iterator[Workaround]], worker: Worker) -> None:
        self._workarounds.extend(search(worker))

    def get_progress(self) -> tuple[int, int | None]:
        return self._check.get_progress()

    def complete_report(self, report: Report) -> Report:
        results, name = report.fix or FixResults(), self._check.variant or self._check.path.name
        results = FixResults(
            results.unresolved + [name] * (self._evaluator is not None and not self._workarounds),
            results.unchecked + [name] * (self._is_unchecked and self._evaluator is None),
            results.rejected + (self._evaluator.rejections if self._evaluator else []),
        )
        return replace(report, fix=results, workarounds=report.workarounds + sort_by_cost(self._workarounds))
