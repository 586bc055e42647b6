"""Times one model on the target and on the same runtime's CPU provider."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.core.atomic import write_atomically
from conformance.core.errors import UserError
from conformance.execution.worker import Worker
from conformance.models.baseline import Baseline
from conformance.models.check import ModelCheck
from conformance.models.end_to_end import Outputs, SessionResult, run_session
from conformance.models.findings import describe_comparison, remove_directories
from conformance.models.graph import Model
from conformance.models.reference import ExpectedTensor, ReferenceRun
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.source import CaseSource, TaskRunner
from conformance.profiling.improvements import find_improvements
from conformance.profiling.schedule import Schedule
from conformance.profiling.trace import Breakdown, analyze_trace
from conformance.reports.fix_results import Profile
from conformance.reports.model import Report
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetSpec
from conformance.workarounds.candidates import Evaluator, is_ort_target, run_stage
from conformance.workarounds.editing import get_total_size

_MAX_TRACED_REPEATS = 9
_CPU_TARGET = TargetSpec("backend:onnxruntime.backend")  # for a target that has no CPU provider
_WAIT_NOTE = "the runtime gave no GPU timestamps, so GPU time appears in the read-back that waits for it"

type Signature = tuple[tuple[str, ...], tuple[str, ...]]  # a model's input and output names


def _get_predecessors(model: Model) -> dict[str, set[str]]:
    return {
        node.runtime_name: {model.producers[key].runtime_name for key in node.reads if key in model.producers}
        for node in model.nodes.values()
    }


class ModelProfiler(CaseSource):
    """`first_outputs` is shared by the models of a report: the first of each signature sets the reference."""

    def __init__(
        self, pipeline: Pipeline, check: ModelCheck, name: str, first_outputs: dict[Signature, ExpectedTensor]
    ) -> None:
        super().__init__()
        self._pipeline, self._check, self._name, self._first_outputs = pipeline, check, name, first_outputs
        self._profile: Profile | None = None
        self._error = ""
        self._warmup_outputs: Sequence[Outputs] = ()

    def execute_cases(self, pipeline: TaskRunner) -> None:
        """A model that does not run is reported, and the others are still profiled."""
        try:
            evaluator = run_stage(self._pipeline, f"preparing the inputs of {self._name}", self._prepare)
            run_stage(self._pipeline, f"timing {self._name}", lambda worker: self._measure(worker, evaluator))
            if self._profile and is_ort_target(evaluator.spec):
                run_stage(
                    self._pipeline, f"tracing {self._name}", lambda worker: self._trace(worker, evaluator)
                )
        except UserError as error:
            self._error = remove_directories(f"{self._name}: {error}", self._check.path)

    def complete_report(self, report: Report) -> Report:
        errors = [*(report.profile_errors or ()), *filter(None, [self._error])]
        return replace(
            report, profiles=[*report.profiles, *filter(None, [self._profile])], profile_errors=errors
        )

    def _prepare(self, worker: Worker) -> Evaluator:
        diagnosis, planner = self._check.create_diagnosis(self._pipeline)
        for reference in diagnosis.baseline.start_runs(planner):
            diagnosis.nodes.add_steps(reference.steps)
            reference.sampled_steps = []
        return Evaluator(self._pipeline, self._check)

    def _run_session(
        self, worker: Worker, baseline: Baseline, runs: Iterator[ReferenceRun], **options: Any
    ) -> SessionResult:
        session = run_session(worker, baseline.model, runs, baseline.directory, **options)
        if failure := session.failure:
            raise UserError(f"{failure.verdict}: {failure.message}; `conformance model` finds the cause")
        return session

    def _measure(self, worker: Worker, evaluator: Evaluator) -> None:
        baseline = evaluator.diagnosis.baseline
        schedule = Schedule.from_baseline(baseline)
        if worker.info.browser:
            # A browser's first session of a file logs its placement, and each dispatch too, which is slow.
            self._run_session(worker, baseline, iter(()))
        worker.reset_context()  # so that the first run includes shader compilation
        session = self._run_session(worker, baseline, schedule.iter_runs())
        load_ms, first_run_ms, median_ms, rate = schedule.summarize(session)
        if is_ort_target(evaluator.spec):
            with worker.override_options({"executionProvider": "cpu", "kvCacheLocation": "cpu"}):
                cpu_times = schedule.summarize(self._run_session(worker, baseline, schedule.iter_runs()))
        else:
            with closing(
                self._pipeline.pool.add_worker(prepare_target(_CPU_TARGET), worker.timeout)
            ) as other:
                cpu_times = schedule.summarize(self._run_session(other, baseline, schedule.iter_runs()))
        self._warmup_outputs = session.outputs[: len(schedule.warmup)]
        wrong = [each for each in baseline.compare_outputs(self._warmup_outputs) if each.is_wrong]
        notes = [
            f"{describe_comparison(each, baseline.runs[each.run_index].label)}; run `conformance model`"
            for each in wrong[:1]
        ]
        if not is_ort_target(evaluator.spec):
            notes.append("only the ONNX Runtime targets give times by node")
        self._profile = Profile(
            self._name,
            first_run_ms,
            median_ms,
            cpu_median_ms=cpu_times[2],
            load_ms=load_ms,
            cpu_load_ms=cpu_times[0],
            cpu_first_run_ms=cpu_times[1],
            size_bytes=get_total_size(self._check.path, evaluator.external_files),
            distance=self._measure_distance(baseline, session),
            prompt_token_count=schedule.cycle[0].run.sizes.sequence if rate else 0,
            tokens_per_second=rate,
            cpu_tokens_per_second=cpu_times[3],
            notes=notes,
        )

    def _measure_distance(self, baseline: Baseline, session: SessionResult) -> float | None:
        first = baseline.references[0]
        name, key = next(iter(baseline.model.output_keys.items()))
        if key not in first.outputs:
            return None
        signature = tuple(first.run.feeds), tuple(baseline.model.output_keys)
        expected = self._first_outputs.setdefault(signature, first.outputs[key])
        return expected.measure_distance(session.outputs[0][name]).l2

    def _trace(self, worker: Worker, evaluator: Evaluator) -> None:
        assert self._profile is not None
        baseline, output_directory = evaluator.diagnosis.baseline, self._check.settings.out
        step = Schedule.from_baseline(baseline).cycle[-1:]  # for a decoder, its last step
        schedule = Schedule(step, step)
        with worker.override_options({"enableProfiling": "1"}):
            runs = schedule.iter_runs(_MAX_TRACED_REPEATS)
            trace = self._run_session(
                worker, baseline, runs, feedback_outputs=self._warmup_outputs, collect_trace=True
            ).trace
        breakdown = analyze_trace(trace, len(schedule.warmup), _get_predecessors(baseline.model))
        if breakdown is None or output_directory is None:
            notes = [*self._profile.notes, "this build of the runtime writes no trace"]
            self._profile = replace(self._profile, notes=notes)
            return
        self._profile = _add_breakdown(self._profile, breakdown, _save_trace(trace, output_directory))
        evaluator.original_median_ms = None if self._profile.tokens_per_second else self._profile.median_ms
        improvements = find_improvements(worker, evaluator, breakdown.transfers)
        self._profile = replace(self._profile, improvements=improvements)


def _save_trace(trace: Sequence[object], output_directory: Path) -> str:
    """The name has the contents' hash, so that no other file is replaced."""
    contents = json.dumps(trace).encode()
    name = f"trace-{hashlib.sha256(contents).hexdigest()[:12]}.json"
    write_atomically(output_directory / name, contents)
    return name


def _add_breakdown(profile: Profile, breakdown: Breakdown, trace_name: str) -> Profile:
    has_timestamps = any(each.gpu_ms is not None for each in breakdown.nodes)
    return replace(
        profile,
        transfers=breakdown.transfers,
        parts=breakdown.parts,
        operators=breakdown.operators,
        nodes=breakdown.nodes,
        trace=trace_name,
        notes=[*profile.notes, *[_WAIT_NOTE] * (not has_timestamps)],
    )
