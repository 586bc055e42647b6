"""Extracts from a diagnosis what a workaround has to repair."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from conformance.core.case import Case
from conformance.core.verdicts import Verdict
from conformance.models.diagnosis import Diagnosis
from conformance.models.placement import is_shape_only
from conformance.models.steps import Step, make_case

_LAYOUT_OPERATORS = ("Conv", "Pool", "Norm", "Resize", "DepthToSpace", "GridSample")  # parts of their names
_MAX_GUESSED_NODES = 16


@dataclass(frozen=True)
class FailingRegion:
    """One node, or several that fail only together."""

    steps: Sequence[Step]
    case: Case  # its nodes correspond to `steps`


def load_node_regions(diagnosis: Diagnosis, indices: Collection[int]) -> list[FailingRegion]:
    """One region for each node, with the inputs of its worst execution."""
    baseline, nodes = diagnosis.baseline, diagnosis.nodes
    executions = {index: (nodes.get_outcome(index) or (nodes.steps[index],))[0] for index in indices}
    missing = {step.identity for step in executions.values() if not step.skip_reason}
    steps_by_identity: dict[bytes, Step] = {}
    for run_index, run in enumerate(baseline.runs):
        if missing and (run.has_node_sample or run_index == diagnosis.failing_run_index):
            skipped = ({*nodes.outcomes} | {step.identity for step in nodes.steps.values()}) - missing
            steps = baseline.stream_steps(run_index, skipped)
            steps_by_identity |= {step.identity: step for step in steps if step.identity in missing}
            missing -= steps_by_identity.keys()
    return [
        FailingRegion([step], make_case([steps_by_identity[step.identity]]))
        for step in executions.values()
        if step.identity in steps_by_identity
    ]


def _is_declined(diagnosis: Diagnosis) -> bool:
    failure = diagnosis.session and diagnosis.session.failure
    return bool(failure and failure.verdict == Verdict.UNSUPPORTED)


def has_overflow(diagnosis: Diagnosis) -> bool:
    return any(each.verdict == Verdict.OVERFLOW for each in diagnosis.explanations)


def list_failing_regions(
    diagnosis: Diagnosis, fail_on: Collection[Verdict], known_names: Collection[str]
) -> list[FailingRegion]:
    model, indices = diagnosis.baseline.model, diagnosis.find_failing_indices()
    if _is_declined(diagnosis):
        indices += diagnosis.nodes.find_indices([Verdict.UNSUPPORTED])
    if Verdict.FALLBACK in fail_on:
        steps = diagnosis.nodes.steps
        indices += [
            i for i in diagnosis.get_placement().cpu_indices if i in steps and not is_shape_only(steps[i])
        ]
    indices = [
        index
        for index in indices
        if model.nodes[index].name not in known_names
        and not any(inner.index in indices for inner in model.nodes[index].iter_nested_nodes())
    ]
    windows = [FailingRegion(window.steps, window.make_case()) for window, _ in diagnosis.subgraph_failures]
    return [*load_node_regions(diagnosis, indices), *windows]


def is_layout_dependent(step: Step) -> bool:
    return any(part in step.node.op for part in _LAYOUT_OPERATORS)


def guess_failing_regions(diagnosis: Diagnosis) -> list[FailingRegion]:
    """For a failure that no node or subgraph shows: the nodes whose layout the optimiser changes, if they are few."""
    indices = [index for index, step in diagnosis.nodes.steps.items() if is_layout_dependent(step)]
    return load_node_regions(diagnosis, indices) if len(indices) <= _MAX_GUESSED_NODES else []
