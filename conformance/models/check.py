"""One model file as a case source: its end-to-end runs decide, and its nodes explain."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.models.baseline import Baseline
from conformance.models.diagnosis import Diagnosis
from conformance.models.findings import END_TO_END_OPERATOR, FindingBuilder, remove_directories
from conformance.models.graph import Model, UncheckableModel
from conformance.models.inputs import UserInputs, load_user_inputs
from conformance.models.loading import load_model
from conformance.models.placement import is_shape_only
from conformance.models.random_nodes import is_noise_node, list_random_nodes, replace_random_nodes
from conformance.models.reproducers import make_failing_case, shrink_steps
from conformance.models.runs import RunPlanner
from conformance.models.settings import ModelSettings
from conformance.models.steps import Step, make_case
from conformance.models.summary import summarize_model
from conformance.models.variants import resolve_source
from conformance.pipeline.results import CaseResult
from conformance.pipeline.source import CaseSource, FindingWithCase, TaskRunner
from conformance.reports.known import KnownFailures
from conformance.reports.model import Report
from conformance.reports.model_results import ModelResults
from conformance.triage.causes import Cause
from conformance.triage.failing_case import FailingCase, Reproducer
from conformance.triage.features import extract_features
from conformance.triage.trials import ShrinkBudget

_MAX_HISTORY_LENGTH = 40


def create_checks(settings: ModelSettings, directory: Path) -> list["ModelCheck"]:
    """One for each ONNX file of `settings.path`. `directory` takes the temporary files, and must outlive them."""
    source = resolve_source(settings.path)
    models: dict[str, Model | UserError] = {}
    for variant, path in source.files.items():
        try:
            models[variant] = load_model(path, directory)
        except UserError as error:
            models[variant] = error
    if not (valid_models := [model for model in models.values() if isinstance(model, Model)]):
        raise next(error for error in models.values() if isinstance(error, UserError))
    inputs = dict(zip(valid_models, load_user_inputs(settings, valid_models)))
    checks = []
    for variant, model in models.items():
        user_inputs = inputs[model] if isinstance(model, Model) else UserInputs()
        checks.append(
            ModelCheck(settings, source.name, variant, source.files[variant], model, user_inputs, directory)
        )
    return checks


class ModelCheck(CaseSource):
    """`variant` is the file's path inside the directory `source_name`, or "" if that names the file itself."""

    shrink_budget = ShrinkBudget(trials=300)

    def __init__(
        self,
        settings: ModelSettings,
        source_name: str,
        variant: str,
        path: Path,
        model: Model | UserError,
        user_inputs: UserInputs,
        directory: Path,
    ) -> None:
        super().__init__(settings.fail_on)
        self.settings, self.variant, self.path, self.directory = settings, variant, path, directory
        self.known = KnownFailures.load(settings.known) if settings.known else KnownFailures()
        self.original_model = model if isinstance(model, Model) else None
        self.diagnosis: Diagnosis | None = None  # its model has inputs instead of the random nodes
        self._source_name, self.user_inputs = source_name, user_inputs
        self._error = model if isinstance(model, UserError) else None
        self._is_complete = False
        self._steps_by_case: WeakKeyDictionary[Case, Sequence[Step]] = WeakKeyDictionary()
        self._skip_reasons: dict[int, str] = {}

    def create_diagnosis(self, pipeline: TaskRunner) -> tuple[Diagnosis, RunPlanner]:
        """Sets `diagnosis`, without running any of its stages."""
        if self.original_model is None:
            raise UserError(str(self._error))
        model, noise = replace_random_nodes(self.original_model, self.settings.seed, self.directory)
        inputs = replace(self.user_inputs, arrays=self.user_inputs.arrays | noise)
        baseline = Baseline(model, pipeline.pool.reference_worker, self.directory)
        self.diagnosis = Diagnosis(baseline, pipeline.pool.workers[0].spec)
        return self.diagnosis, RunPlanner(model, inputs, self.settings.seed, self.path)

    def execute_cases(self, pipeline: TaskRunner) -> None:
        """If one of several variants cannot be checked, the report says so and the others still run."""
        if self.original_model is None:
            return
        try:
            diagnosis, planner = self.create_diagnosis(pipeline)
            diagnosis.run_stages(pipeline, planner, has_known_failures=bool(self.known.entries))
            self._is_complete = True
        except UncheckableModel as error:
            if not self.variant:
                raise
            self._error = error
        finally:
            if self.diagnosis is not None:
                self._add_results(self.diagnosis)

    def get_progress(self) -> tuple[int, int | None]:
        return len(self.diagnosis.nodes.outcomes) if self.diagnosis else 0, None

    def _add_results(self, diagnosis: Diagnosis) -> None:
        model, nodes = diagnosis.baseline.model, diagnosis.nodes
        cpu_indices = diagnosis.get_placement().cpu_indices
        failing_indices, nested_failures = (
            set(diagnosis.find_failing_indices()),
            diagnosis.find_nested_failures(),
        )
        explained = {index: each.verdict for each in diagnosis.explanations for index in each.node_indices}
        for index, step in sorted(nodes.steps.items()):
            result = nodes.get_outcome(index)
            if index in nested_failures:
                self._skip_reasons[index] = "a node in its body fails"
            elif index in explained:
                self.results.counts[explained[index]] += 1
            elif index not in failing_indices and is_noise_node(model.nodes[index]):
                self._skip_reasons[index] = ""
            elif result is None:
                self._skip_reasons[index] = step.skip_reason or "the check was interrupted"
            elif (reason := _find_skip_reason(step, result[1].outcome, index in cpu_indices)) is not None:
                self._skip_reasons[index] = reason
            else:
                example, outcome = nodes.get_example(*result)
                if index in cpu_indices:
                    outcome = Outcome(Verdict.FALLBACK, f"{step.node.op} ran on the CPU")
                load_case, features = partial(make_case, [example]), result[1].features
                self._add_result([index], [example], load_case, outcome, features, result[1].element_type)
        for window, outcome in diagnosis.subgraph_failures:
            case, indices = window.make_case(), [step.index for step in window.steps]
            self._add_result(
                indices, window.steps, window.make_case, outcome, extract_features(case), case.element_type
            )

    def _add_result(
        self,
        indices: Sequence[int],
        steps: Sequence[Step],
        load_case: Callable[[], Case],
        outcome: Outcome,
        features: frozenset[str],
        element_type: str,
    ) -> None:
        def load_failing_case() -> FailingCase:
            self._steps_by_case[case := load_case()] = steps
            return make_failing_case(case, outcome)

        self.results.add_result(
            CaseResult(
                "+".join(dict.fromkeys(step.node.label for step in steps)),
                replace(outcome, message=remove_directories(outcome.message, self.path)),
                element_type,
                steps[0].layer_identity or bytes(8),
                get_features=lambda: features,
                load_case=load_failing_case,
                rank=(False, sum(step.nbytes for step in steps), steps[0].index, ""),
                key=tuple(indices),
            )
        )

    def shrink_case(
        self,
        worker: Worker,
        budget: ShrinkBudget,
        failing_case: FailingCase,
        is_excluded: Callable[[Case], bool],
    ) -> Reproducer:
        assert self.diagnosis is not None
        case, outcome = failing_case.case, failing_case.outcome
        if outcome.verdict not in DIVERGENCES:
            return Reproducer(case, outcome, None)
        steps = self._steps_by_case[case]
        # Other uses of the operator may have left a stale shader in the target's cache.
        others = {
            each.layer_identity: each
            for each in self.diagnosis.nodes.steps.values()
            if each.node.op == steps[0].node.op and each.index != steps[0].index and not each.skip_reason
        }
        history = sorted(others.values(), key=lambda each: each.nbytes)[:_MAX_HISTORY_LENGTH]
        return shrink_steps(worker, budget, steps, case, outcome, history)

    def list_findings(self, causes: Sequence[Cause]) -> Iterable[FindingWithCase]:
        if self.diagnosis is None:
            return []
        builder = FindingBuilder(self.diagnosis, self.known, self.path, self.settings.keep_real_data)
        # A cause has no node if the rule of an earlier one came to match its failure.
        members = [(cause, self.results.list_members(cause)) for cause in causes if cause.failures]
        items = builder.list_findings(members)
        return [(replace(finding, variant=self.variant), case) for finding, case in items]

    def complete_report(self, report: Report) -> Report:
        results = ModelResults(
            self.variant or self._source_name, len(self.original_model.nodes) if self.original_model else 0
        )
        if self.diagnosis is not None and self.original_model is not None:
            default_reason = (
                "these inputs do not reach it" if self._is_complete else "the check was interrupted"
            )
            random_names = [node.name for node in list_random_nodes(self.original_model)]
            results = summarize_model(
                results, self.diagnosis, self.user_inputs, self._skip_reasons, default_reason
            )
            results = replace(results, random_nodes=random_names)
        unchecked = [*map(str, filter(None, [self._error])), *results.unchecked]
        results = replace(
            results,
            unchecked=[remove_directories(" ".join(reason.split()), self.path) for reason in unchecked],
            whole_message=remove_directories(results.whole_message, self.path),
            cpu_objection=remove_directories(results.cpu_objection, self.path),
        )
        if self.variant:
            parent = report.model or ModelResults(self._source_name, 0)
            unchecked = [*parent.unchecked, *(f"{self.variant}: {reason}" for reason in results.unchecked)]
            results = replace(
                parent,
                nodes=parent.nodes + results.nodes,
                unchecked=unchecked,
                variants=[*parent.variants, results],
            )
        counts = dict(report.counts)
        for finding in report.findings:
            if finding.operator == END_TO_END_OPERATOR and finding.variant == self.variant:
                counts[finding.verdict] = counts.get(finding.verdict, 0) + 1
        return replace(report, model=results, counts=counts)


def _find_skip_reason(step: Step, outcome: Outcome, is_on_cpu: bool) -> str | None:
    """None if the node counts. An empty reason omits shape arithmetic on the CPU from the report."""
    if outcome.verdict == Verdict.INVALID:
        return f"the references failed on it: {outcome.message[:200]}"
    if is_shape_only(step) and (is_on_cpu or outcome.verdict == Verdict.FALLBACK):
        return ""
    if outcome.verdict == Verdict.FALLBACK and not is_on_cpu:
        return "it runs on the CPU when alone, but not in the optimised model"
    return None
