"""Causes of a wrong output that are no kernel's bug: float16 overflow, and a scatter with repeated indices.

A node is named only if simulating its hazard on the CPU makes the same output wrong, or if an overflow reaches
an output that is too noisy to tell.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import batched

from conformance.core.text import format_count
from conformance.core.verdicts import Verdict
from conformance.models.baseline import Baseline
from conformance.models.comparison import Comparison, classify_distance
from conformance.models.graph import Model
from conformance.models.hazards import Float16Overflow, ReversedScatter
from conformance.models.node_checks import NodeChecker
from conformance.models.reference import ReferenceRun
from conformance.models.reference_runner import compute_perturbed_tensors
from conformance.models.tensors import delete_when_unreferenced
from conformance.models.values import FLOAT16_MAX, Perturbation

_SIMULATIONS_PER_PASS, _MAX_SIMULATED_NODES = 8, 64


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    node_indices: Sequence[int]  # in execution order
    tensor_names: Sequence[str]  # the wrong tensors that it accounts for
    message: str
    notes: Sequence[str] = ()


def explain_overflow(
    baseline: Baseline, nodes: NodeChecker, wrong: Sequence[Comparison]
) -> Explanation | None:
    """`wrong` belong to one run, all of whose nodes have been checked."""
    reference = baseline.references[wrong[0].run_index]
    candidates = _list_overflowing_nodes(reference, nodes)
    indices, names = _find_harmful_nodes(baseline, candidates, Float16Overflow, wrong)
    return _describe_overflow(baseline.model, reference, indices, names, len(candidates)) if indices else None


def find_unverifiable_overflow(
    baseline: Baseline, nodes: NodeChecker, comparisons: Sequence[Comparison]
) -> Explanation | None:
    """An overflow, other than a mask's, that reaches an output which is too noisy to show its effect."""
    model = baseline.model
    for run_index, reference in enumerate(baseline.references):
        noisy_names = {each.name for each in comparisons if each.run_index == run_index and each.is_noisy}
        indices = [
            index
            for index in (_list_overflowing_nodes(reference, nodes) if noisy_names else ())
            if not reference.peak_keys.isdisjoint(model.nodes[index].writes)
            and not noisy_names.isdisjoint(model.find_dependent_outputs([index]))
        ]
        if indices:
            names = [name for name in model.find_dependent_outputs(indices) if name in noisy_names]
            return _describe_overflow(model, reference, indices, names, len(indices))
    return None


def _list_overflowing_nodes(reference: ReferenceRun, nodes: NodeChecker) -> list[int]:
    """Those that exceed float16's range both in the reference and on the target."""
    return [
        index
        for index in reference.overflow_indices
        if not all(each.stays_in_range for each in nodes.list_outcomes(index))
    ]


def _describe_overflow(
    model: Model, reference: ReferenceRun, indices: Sequence[int], names: Sequence[str], total_count: int
) -> Explanation:
    key = max(model.nodes[indices[0]].writes, key=lambda key: reference.magnitudes.get(key, 0))
    magnitude = reference.magnitudes[key]
    message = (
        f"the tensor {model.tensor_names[key]!r} "
        f"reaches {magnitude:{',.0f' if magnitude < 1e9 else '.3g'}} in float32, "
        f"{magnitude / FLOAT16_MAX:.3g} times the float16 maximum of {FLOAT16_MAX:,.0f}"
    )
    notes = ["`conformance fix` searches for the smallest region to keep in float32"]
    if other_count := total_count - len(indices):
        notes.insert(0, f"{format_count(other_count, 'other node')} also overflowed on the target")
    return Explanation(Verdict.OVERFLOW, indices, names, message, notes)


def explain_repeated_indices(baseline: Baseline, wrong: Sequence[Comparison]) -> Explanation | None:
    candidates = baseline.references[wrong[0].run_index].repeated_scatter_indices
    indices, names = _find_harmful_nodes(baseline, candidates, ReversedScatter, wrong)
    message = "its indices repeat, so ONNX does not define which update is kept, and another order changes the output"
    return Explanation(Verdict.VALUE, indices, names, message) if indices else None


def _find_harmful_nodes(
    baseline: Baseline,
    candidates: Sequence[int],
    make_hazard: Callable[[Collection[int]], Perturbation],
    wrong: Sequence[Comparison],
) -> tuple[list[int], list[str]]:
    """The first candidates whose hazard alone makes one of `wrong` wrong, or else all if they do so together."""
    singles = batched(([index] for index in candidates[:_MAX_SIMULATED_NODES]), _SIMULATIONS_PER_PASS)
    for groups in (*singles, *[(list(candidates),)] * (len(candidates) > 1)):
        keys, hazards = {each.key for each in wrong}, list(map(make_hazard, groups))
        indices: list[int] = []
        names: dict[str, None] = {}
        for group, tensors in zip(
            groups, baseline.call_reference(compute_perturbed_tensors, wrong[0].run_index, keys, hazards)
        ):
            tensors = {key: delete_when_unreferenced(tensor) for key, tensor in tensors.items()}
            reached = [
                each.name
                for each in wrong
                if (tensor := tensors.get(each.key)) is None
                or classify_distance(each.expected.measure_distance(tensor), tensor, each.expected)
                != Verdict.PASS
            ]
            indices += group * bool(reached)
            names |= dict.fromkeys(reached)
        if indices:
            return indices, list(names)
    return [], []
