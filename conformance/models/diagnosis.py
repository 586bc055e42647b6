"""Runs one model end to end, and searches for the causes of whatever is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from conformance.core.dtypes import FLOAT16
from conformance.core.errors import ContextLost, UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.models.baseline import Baseline
from conformance.models.comparison import Comparison
from conformance.models.end_to_end import SessionResult, find_cpu_rejection, run_session
from conformance.models.error_trace import trace_error
from conformance.models.explanations import (
    Explanation,
    explain_overflow,
    explain_repeated_indices,
    find_unverifiable_overflow,
)
from conformance.models.graph import UncheckableModel
from conformance.models.node_checks import NodeChecker
from conformance.models.placement import Placement, is_shape_only, match_placement
from conformance.models.reference import ReferenceRun
from conformance.models.runs import RunPlanner
from conformance.models.shape_errors import describe_shape_errors
from conformance.models.steps import Step
from conformance.models.subgraphs import SubgraphSearch, Window, iter_passes
from conformance.pipeline.source import TaskRunner
from conformance.reports.model_results import ErrorPoint
from conformance.targets.protocol import TargetSpec

_MAX_SHAPE_ERROR_COUNT = 20
_FLOAT16_FEATURE = "shader-f16"


@dataclass
class Diagnosis:
    """Each stage fills in its fields, so that an interrupted check can report what it has."""

    baseline: Baseline
    target_spec: TargetSpec | None
    nodes: NodeChecker = field(default_factory=NodeChecker)
    session: SessionResult | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    unchecked_reasons: list[str] = field(default_factory=list)
    cpu_rejection: str = ""
    passes_in_new_session: bool = False  # whether the first failing run passes if no run precedes it
    explanations: list[Explanation] = field(default_factory=list)
    shape_errors: dict[int, list[str]] = field(default_factory=dict)  # by the index of the failing node
    error_points: list[ErrorPoint] = field(default_factory=list)
    subgraph_failures: list[tuple[Window, Outcome]] = field(default_factory=list)
    searched_window_count: int = 0

    @property
    def failure(self) -> Outcome | None:
        """The session's failure, unless the target only declined the model or the CPU rejects it too."""
        failure = self.session and self.session.failure
        return failure if failure and failure.verdict in DIVERGENCES and not self.cpu_rejection else None

    @property
    def wrong_comparisons(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.is_wrong]

    @property
    def failing_run_index(self) -> int | None:
        indices = [comparison.run_index for comparison in self.wrong_comparisons]
        return min(
            indices + ([len(self.session.outputs)] if self.session and self.failure else []), default=None
        )

    def get_placement(self) -> Placement:
        fallback_indices = set(self.nodes.find_indices([Verdict.FALLBACK]))
        placed = self.session.cpu_nodes if self.session else None
        return match_placement(self.baseline.model, self.nodes.steps, placed, fallback_indices)

    def find_failing_indices(self) -> list[int]:
        """The nodes that fail alone, and that the end-to-end session does not run on the CPU."""
        cpu_indices = self.get_placement().cpu_indices
        return [index for index in self.nodes.find_indices(DIVERGENCES) if index not in cpu_indices]

    def find_nested_failures(self) -> dict[int, list[int]]:
        """For each node that fails only through nodes in its bodies, the indices of those."""
        nodes, indices = self.baseline.model.nodes, self.find_failing_indices()
        nested = {index: {inner.index for inner in nodes[index].iter_nested_nodes()} for index in indices}
        return {
            index: sorted(inner.intersection(indices))
            for index, inner in nested.items()
            if not inner.isdisjoint(indices)
        }

    def list_reached_names(self, node_indices: Sequence[int]) -> list[str]:
        """The wrong tensors that depend on these nodes."""
        model = self.baseline.model
        reached_keys = model.find_dependents(
            key for index in node_indices for key in model.nodes[index].writes
        )
        return list(dict.fromkeys(each.name for each in self.wrong_comparisons if each.key in reached_keys))

    def list_unexplained(self) -> list[Comparison]:
        indices = self.find_failing_indices() + [
            step.index for window, _ in self.subgraph_failures for step in window.steps
        ]
        names = {
            *self.list_reached_names(indices),
            *(name for each in self.explanations for name in each.tensor_names),
        }
        return [each for each in self.wrong_comparisons if each.name not in names]

    def run_stages(self, pipeline: TaskRunner, planner: RunPlanner, has_known_failures: bool = False) -> None:
        """With `has_known_failures`, a failing node may be accepted, so the other nodes are searched as well."""
        self._run_end_to_end(pipeline, planner)
        pipeline.run_tasks([self.session], self._compare_session, lambda: "comparing the outputs")
        run_index = self.failing_run_index
        runs = self.baseline.runs
        has_failing_sample = bool(self.find_failing_indices())
        if run_index is not None or has_failing_sample:
            self.nodes.start_exhaustive_check()
        for index, run in enumerate(runs):
            if index == run_index or (has_failing_sample and run.has_node_sample):
                batches = self.nodes.iter_batches(self.baseline.stream_steps(index, set(self.nodes.outcomes)))
                pipeline.run_tasks(batches, self.nodes.check_batch, lambda: "checking every node")
        if run_index is None:
            self.explanations = list(
                filter(None, [find_unverifiable_overflow(self.baseline, self.nodes, self.comparisons)])
            )
        else:
            pipeline.run_tasks([run_index], self._explain_failure, lambda: "following the error")
            has_cause = self.find_failing_indices() or self.explanations
            if not self.passes_in_new_session and (
                has_known_failures or self.list_unexplained() or (self.failure and not has_cause)
            ):
                self._search_subgraphs(pipeline, run_index, exhaustive=has_known_failures or not has_cause)

    def _run_end_to_end(self, pipeline: TaskRunner, planner: RunPlanner) -> None:
        """The first worker runs the session. The others check each run's node sample as its reference arrives."""
        queue: SimpleQueue[ReferenceRun | None] = SimpleQueue()
        baseline = self.baseline
        errors: list[UserError] = []
        reference_stream = baseline.start_runs(planner)

        def iter_references() -> Iterator[ReferenceRun]:
            for reference in reference_stream:
                queue.put(reference)
                yield reference

        def iter_tasks() -> Iterator[list[Step]]:
            yield []
            while reference := queue.get():
                self.nodes.add_steps(reference.steps)
                steps, reference.sampled_steps = reference.sampled_steps, []
                yield from self.nodes.iter_batches(steps)

        def run_task(worker: Worker, steps: list[Step]) -> None:
            if steps:
                return self.nodes.check_batch(worker, steps)
            try:
                references = iter_references()
                self.session = run_session(worker, baseline.model, references, baseline.directory)
                for _ in references:  # those after a failure
                    pass
            except UserError as error:
                if isinstance(error, ContextLost):
                    raise
                errors.append(error)  # raising it here would cancel the workers, which other variants need
            finally:
                queue.put(None)

        def get_note() -> str:
            return (
                "checking a sample of the nodes"
                if self.session
                else f"end-to-end run {len(baseline.references) or 1}"
            )

        pipeline.run_tasks(iter_tasks(), run_task, get_note)
        if errors:
            raise UncheckableModel(str(errors[0]))

    def _compare_session(self, worker: Worker, session: SessionResult | None) -> None:
        baseline = self.baseline
        assert session is not None
        self.unchecked_reasons += dict.fromkeys(
            each for run in baseline.references for each in run.unchecked_reasons
        )
        if self.failure and not session.outputs:
            self.cpu_rejection = find_cpu_rejection(
                baseline.reference_worker, baseline.model.path, baseline.runs[0]
            )
        if self.cpu_rejection:
            self.unchecked_reasons.append(
                f"the CPU rejects the model too, so repair or export it again: {self.cpu_rejection}"
            )
        if any(each.quantizes_input for each in self.nodes.outcomes.values()):
            baseline.allow_int8_inputs()
        self.comparisons = baseline.compare_outputs(session.outputs)
        if not self.wrong_comparisons:
            intermediates, failure = baseline.compare_intermediates(
                worker, baseline.model, session.outputs, self.comparisons
            )
            self.comparisons += intermediates
            if failure:
                self.unchecked_reasons.append(
                    f"the tensors before a noisy output cannot be read: {failure.message}"
                )
        if session.outputs and not self.unchecked_reasons and all(each.is_noisy for each in self.comparisons):
            self.unchecked_reasons.append(
                "rounding alone changes every output too much for a comparison; "
                "supply real inputs with --inputs or --input"
            )
        self.unchecked_reasons[:0] = self._list_target_limits(worker)

    def _list_target_limits(self, worker: Worker) -> list[str]:
        assert self.session is not None
        steps, features, failure = self.nodes.steps, worker.info.features, self.session.failure
        work_steps = [step for step in steps.values() if not is_shape_only(step)]
        has_float16 = any(tensor.dtype == FLOAT16 for step in work_steps for tensor in step.outputs.values())
        is_declined = failure is not None and failure.verdict == Verdict.UNSUPPORTED
        if has_float16 and features and _FLOAT16_FEATURE not in features:
            return [
                f"the model computes in float16, and this adapter lacks {_FLOAT16_FEATURE}; "
                "choose another with --adapter or --browser (`conformance doctor` lists them), "
                "or check a float32 variant"
            ]
        if failure is not None and is_declined:
            return [
                f"the target declines the model ({failure.message}); choose another --target, --adapter or variant"
            ]
        cpu_indices = self.get_placement().cpu_indices
        if steps and not failure and all(step.index in cpu_indices for step in work_steps or steps.values()):
            return [
                "the target runs every node on its CPU; "
                "`conformance ops` lists the types and opsets that it runs on the GPU"
            ]
        return []

    def _explain_failure(self, worker: Worker, run_index: int) -> None:
        baseline, nodes, session = self.baseline, self.nodes, self.session
        assert session is not None
        failing_indices = self.find_failing_indices()
        for index in failing_indices:
            if len(self.shape_errors) < _MAX_SHAPE_ERROR_COUNT and (
                lines := list(describe_shape_errors(baseline.model, nodes, index, baseline.reference_worker))
            ):
                self.shape_errors[index] = lines
        wrong = [each for each in self.wrong_comparisons if each.run_index == run_index]
        if wrong:
            explanations = (
                explain_overflow(baseline, nodes, wrong),
                explain_repeated_indices(baseline, wrong),
            )
            self.explanations = list(filter(None, explanations))
        if self.explanations:
            return
        if run_index and not any(each.is_intermediate for each in wrong):
            worker.reset_context()
            references = [baseline.references[run_index]]
            rerun = run_session(
                worker, baseline.model, references, baseline.directory, feedback_outputs=session.outputs
            )
            comparisons = baseline.compare_outputs(rerun.outputs, run_index)
            self.passes_in_new_session = not (rerun.failure or any(each.is_wrong for each in comparisons))
        if wrong and not self.passes_in_new_session and not nodes.find_indices(DIVERGENCES - {Verdict.VALUE}):
            steps, declined_indices = (
                baseline.stream_steps(run_index),
                set(nodes.find_indices([Verdict.UNSUPPORTED])),
            )
            self.error_points = trace_error(
                worker, baseline.model, steps, declined_indices, baseline.directory
            )

    def _search_subgraphs(self, pipeline: TaskRunner, run_index: int, *, exhaustive: bool) -> None:
        search = SubgraphSearch(
            self.baseline.model, self.nodes.find_indices(DIVERGENCES | {Verdict.UNSUPPORTED})
        )
        for size, declared in iter_passes(len(self.nodes.steps)):
            windows = search.iter_windows(self.baseline.stream_steps(run_index), size, declared)
            pipeline.run_tasks(
                windows, search.examine_window, lambda: f"searching subgraph {search.window_count:,}"
            )
            if search.failures or not exhaustive:
                break
        self.subgraph_failures = sorted(search.failures, key=lambda failure: failure[0].steps[0].index)
        self.searched_window_count = search.window_count
