"""Checks an edited model, other options or another target against the baseline of a finished check."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.models.check import ModelCheck
from conformance.models.comparison import Comparison
from conformance.models.diagnosis import Diagnosis
from conformance.models.end_to_end import SessionResult, run_session
from conformance.models.findings import describe_comparison
from conformance.models.graph import Model, ModelNode
from conformance.models.loading import load_model
from conformance.models.node_checks import NodeChecker
from conformance.models.placement import is_shape_only, match_placement
from conformance.models.random_nodes import replace_random_nodes
from conformance.models.reference_runner import stream_sampled_runs
from conformance.models.steps import adopt_files
from conformance.triage.features import normalize_message


@dataclass
class Verification:
    model: Model
    session: SessionResult
    comparisons: list[Comparison] = field(default_factory=list)
    failing_nodes: list[tuple[ModelNode, Outcome]] = field(default_factory=list)
    problem: str = ""  # why the candidate does not pass

    @property
    def passed(self) -> bool:
        return not self.problem

    @property
    def max_error(self) -> float:
        """In relative L2, over the tensors whose noise floor is usable."""
        return max((each.distance.l2 for each in self.comparisons if not each.is_noisy), default=0.0)


def verify_candidate(
    check: ModelCheck, worker: Worker, path: Path | None = None, *, check_nodes: bool = True
) -> Verification:
    """Runs the file `path`, or else the checked model, on the target of `worker`.

    The candidate must keep the original's input and output names. Without `check_nodes` only its end-to-end
    runs are compared, which is faster but is not the full check.
    """
    diagnosis = check.diagnosis
    assert diagnosis is not None
    baseline, model = diagnosis.baseline, diagnosis.baseline.model
    if path is not None:
        model, _ = replace_random_nodes(
            load_model(path, check.directory), check.settings.seed, check.directory
        )
    session = run_session(worker, model, baseline.references, check.directory)
    result = Verification(model, session)
    if session.failure:
        return replace(result, problem=f"{session.failure.verdict}: {session.failure.message}")
    result.comparisons = baseline.compare_outputs(session.outputs)
    if not any(each.is_wrong for each in result.comparisons):
        intermediates, failure = baseline.compare_intermediates(
            worker, model, session.outputs, result.comparisons
        )
        result.comparisons += intermediates
        if failure:
            return replace(result, problem=f"{failure.verdict}: {failure.message}")
    if wrong := next((each for each in result.comparisons if each.is_wrong), None):
        return replace(result, problem=describe_comparison(wrong, baseline.runs[wrong.run_index].label))
    if reasons := [reason for reference in baseline.references for reason in reference.unchecked_reasons]:
        return replace(result, problem=reasons[0])
    if all(each.is_noisy for each in result.comparisons):
        return replace(result, problem="rounding alone changes every output too much for a comparison")
    return _verify_nodes(check, diagnosis, worker, result) if check_nodes else result


def _verify_nodes(
    check: ModelCheck, diagnosis: Diagnosis, worker: Worker, result: Verification
) -> Verification:
    """Checks every node of the operators that failed in the original, and a sample of the others."""
    baseline, model, nodes = diagnosis.baseline, result.model, NodeChecker()
    failing_operators = {
        baseline.model.nodes[index].node.op for index in diagnosis.nodes.find_indices(DIVERGENCES)
    }
    if worker.spec == diagnosis.target_spec:
        nodes.layer_outcomes |= diagnosis.nodes.layer_outcomes
    runs = [
        replace(run, has_node_sample=run.has_node_sample or index == diagnosis.failing_run_index)
        for index, run in enumerate(baseline.runs)
    ]
    for reference in baseline.reference_worker.stream(
        stream_sampled_runs, model, runs, failing_operators, check.directory
    ):
        adopt_files(reference.sampled_steps)
        nodes.add_steps(reference.steps)
        new_steps = [
            step
            for step in reference.sampled_steps
            if step.node.op in failing_operators or step.layer_identity not in nodes.layer_outcomes
        ]
        for batch in nodes.iter_batches(new_steps):
            nodes.check_batch(worker, batch)
    fallback_indices = set(nodes.find_indices([Verdict.FALLBACK]))
    cpu_indices = match_placement(model, nodes.steps, result.session.cpu_nodes, fallback_indices).cpu_indices
    for step, node_outcome in filter(None, map(nodes.get_outcome, nodes.find_indices(DIVERGENCES))):
        outcome = node_outcome.outcome
        signature = normalize_message(outcome.verdict, outcome.message)
        if step.index not in cpu_indices and not check.known.match(
            step.node.label, outcome.verdict, signature, node_outcome.features
        ):
            result.failing_nodes.append((model.nodes[step.index], outcome))
    for node, outcome in result.failing_nodes[:1]:
        return replace(result, problem=f"{outcome.verdict}: {node.node.label} {node.name} fails alone")
    work_indices = {index for index, step in nodes.steps.items() if not is_shape_only(step)}
    if work_indices and work_indices.issubset(cpu_indices):
        return replace(result, problem="the target runs every node on its CPU")
    if Verdict.FALLBACK in check.settings.fail_on and (indices := work_indices.intersection(cpu_indices)):
        return replace(result, problem=f"fallback: {model.nodes[min(indices)].name} runs on the CPU")
    return result
