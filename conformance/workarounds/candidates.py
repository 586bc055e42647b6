"""Verifies and measures candidate workarounds."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from conformance.core.errors import ContextLost, UserError
from conformance.execution.worker import Worker
from conformance.models.check import ModelCheck
from conformance.models.end_to_end import SessionResult, run_session
from conformance.models.findings import remove_directories
from conformance.models.graph import Model
from conformance.models.reference import ReferenceRun
from conformance.models.verification import Verification, verify_candidate
from conformance.pipeline.pipeline import Pipeline
from conformance.reports.fix_results import Workaround
from conformance.targets import prepare_target, split_name
from conformance.targets.ort_options import parse_options
from conformance.targets.protocol import TargetSpec
from conformance.workarounds.editing import get_total_size, list_external_files, publish_model, save_model
from conformance.workarounds.graphs import load_model

_MAX_TIMED_RUNS, _TIMING_SECONDS = 9, 0.5


@dataclass(frozen=True)
class Candidate:
    changes: Sequence[str]
    path: Path | None = None  # the patched model, alone in a temporary directory
    options: Mapping[str, str] = field(default_factory=dict)  # in addition to the user's
    target: str | None = None
    stays_on_gpu: bool = True


def run_stage[Result](pipeline: Pipeline, note: str, function: Callable[[Worker], Result]) -> Result:
    """Calls `function` with a worker of the pipeline, and shows `note` as progress meanwhile."""
    results: list[Result] = []
    pipeline.run_tasks([note], lambda worker, _: results.append(function(worker)), lambda: note)
    return results[0]


def repeat_runs(
    runs: Sequence[ReferenceRun], min_count: int, max_count: int, seconds: float
) -> Iterator[ReferenceRun]:
    """Yields `runs` `min_count` times, then until `seconds` have passed or `max_count` is reached."""
    deadline = time.monotonic() + seconds
    for count in range(max_count):
        if count >= min_count and time.monotonic() > deadline:
            return
        yield from runs


def is_ort_target(spec: TargetSpec) -> bool:
    return spec.name.startswith("ort-web")


class Evaluator:
    """Holds every candidate to the baseline of `check`."""

    def __init__(self, pipeline: Pipeline, check: ModelCheck) -> None:
        assert check.diagnosis is not None and check.diagnosis.target_spec is not None
        self.pipeline, self.check, self.diagnosis = pipeline, check, check.diagnosis
        self.spec = check.diagnosis.target_spec
        self.rejections: list[str] = []
        self.original_median_ms: float | None = None

    @cached_property
    def external_files(self) -> list[str]:
        return list_external_files(load_model(self.check.path))

    def save_model(self, model: ModelProto) -> Path:
        return save_model(model, self.check.path, Path(tempfile.mkdtemp(dir=self.check.directory)) / "model")

    def accepts_options(self, options: Mapping[str, str]) -> bool:
        if split_name(self.spec.name)[0] == "ort-webgpu" or not is_ort_target(self.spec):
            return is_ort_target(self.spec)
        from conformance.targets.web.builds import find_build

        try:
            find_build(self.spec.name).check_options(parse_options(options))
        except UserError:
            return False
        return True

    def make_cpu_option(self, node_names: Sequence[str]) -> dict[str, str]:
        """It keeps the nodes that the user forces to the CPU."""
        user_names = parse_options(self.spec.options).provider_options.get("forceCpuNodeNames", "")
        names = [*filter(None, user_names.split("\n")), *node_names]
        return {"forceCpuNodeNames": ("\n" if "," in user_names else ",").join(names)}

    def add_build_worker(self, target: str) -> Worker:
        spec = prepare_target(replace(self.check.settings.target, name=target, options=self.spec.options))
        return self.pipeline.pool.add_worker(spec, self.check.settings.timeout)

    def measure_latency(self, worker: Worker, model: Model, session: SessionResult) -> float | None:
        """The median milliseconds of the first run's inputs, after a warm-up. `session` ran `model` before."""
        references = self.diagnosis.baseline.references
        if session.failure:
            return None
        seconds = session.run_seconds[-1:]  # the last run repeats the first
        if seconds[0] + session.load_seconds < _TIMING_SECONDS:

            def iter_runs() -> Iterator[ReferenceRun]:
                yield references[0]
                yield from repeat_runs(references[:1], 2, _MAX_TIMED_RUNS, _TIMING_SECONDS)

            seconds += run_session(worker, model, iter_runs(), self.check.directory).run_seconds[1:]
        return round(1000 * statistics.median(seconds), 3)

    def measure_original(self, worker: Worker) -> None:
        session = self.diagnosis.session
        assert session is not None
        self.original_median_ms = self.measure_latency(worker, self.diagnosis.baseline.model, session)

    def verify(self, worker: Worker, candidate: Candidate) -> tuple[Workaround | None, Verification | None]:
        """Runs the full check. `worker` must have the candidate's options and build."""
        try:
            worker.reset_context()
            verification = verify_candidate(self.check, worker, candidate.path)
            problem = verification.problem
        except ContextLost:
            raise
        except UserError as error:  # the CPU rejects the candidate, or its build does not start
            verification, problem = None, str(error)
        if problem or verification is None:
            self.reject(candidate, problem)
            return None, verification
        path, output_directory = candidate.path, self.check.settings.out
        assert output_directory is not None
        workaround = Workaround(
            options={**self.check.settings.target.options, **candidate.options},
            target=candidate.target,
            changes=list(candidate.changes),
            stays_on_gpu=candidate.stays_on_gpu,
            median_ms=self.measure_latency(worker, verification.model, verification.session),
            original_median_ms=self.original_median_ms,
            size_bytes=get_total_size(path or self.check.path, self.external_files),
            original_size_bytes=get_total_size(self.check.path, self.external_files),
            original_model=self.check.variant or self.check.path.name,
            external_data=self.external_files,
        )
        if path is not None:
            workaround = replace(workaround, model=publish_model(path, self.external_files, output_directory))
        return workaround, verification

    def verify_with_options(
        self, worker: Worker, candidate: Candidate
    ) -> tuple[Workaround | None, Verification | None]:
        with worker.override_options(candidate.options) if candidate.options else nullcontext():
            return self.verify(worker, candidate)

    def reject(self, candidate: Candidate, problem: str) -> None:
        reason = remove_directories(" ".join(problem.split()), self.check.path)[:300]
        prefix = f"{self.check.variant}: " * bool(self.check.variant)
        self.rejections.append(f"{prefix}{'; '.join(candidate.changes)}. Failed: {reason}")
