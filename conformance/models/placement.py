"""Which nodes the target runs on its CPU, and the transfers that this causes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from conformance.models.graph import Model
from conformance.models.interpreter import SHAPE_OPERATORS
from conformance.models.random_nodes import is_noise_node
from conformance.models.steps import Step
from conformance.models.tensors import Origin
from conformance.reports.model_results import CpuNode
from conformance.targets.protocol import PlacedNode


@dataclass(frozen=True)
class Placement:
    cpu_indices: Collection[int] = ()
    optimizer_nodes: Sequence[PlacedNode] = ()  # on the CPU, and created by the optimiser


def is_shape_only(step: Step) -> bool:
    """Shape arithmetic belongs on the CPU, and what depends only on weights is computed once."""
    return step.is_shape_arithmetic or all(tensor.origin <= Origin.FOLDED for tensor in step.outputs.values())


def match_placement(
    model: Model,
    steps: Mapping[int, Step],
    placed: Sequence[PlacedNode] | None,
    fallback_indices: Collection[int],
) -> Placement:
    """`placed` is the end-to-end session's list, or None if the model did not load.

    `fallback_indices` are the nodes that fall back when they run alone.
    """
    if placed is None:
        return Placement(set(fallback_indices))
    indices_by_name = {node.runtime_name: index for index, node in model.nodes.items() if node.runtime_name}
    cpu_indices = {indices_by_name[node.name] for node in placed if node.name in indices_by_name}
    unmatched = [node for node in placed if node.name not in indices_by_name]
    operators = {node.op for node in unmatched}
    # An unnamed or renamed node is identified by its operator and by where it runs alone.
    inferred_indices = {
        index
        for index, step in steps.items()
        if step.node.op in operators
        and index not in cpu_indices
        and (index in fallback_indices or (step.is_shape_arithmetic and not model.nodes[index].runtime_name))
    }
    inferred_operators = {steps[index].node.op for index in inferred_indices}
    return Placement(
        cpu_indices | inferred_indices, [node for node in unmatched if node.op not in inferred_operators]
    )


def list_cpu_nodes(model: Model, steps: Mapping[int, Step], placement: Placement) -> list[CpuNode]:
    """Each transfer is counted once, for the first node that causes it."""
    gpu_steps = [
        step
        for index, step in steps.items()
        if index not in placement.cpu_indices and not is_shape_only(step)
    ]
    gpu_outputs = {key for step in gpu_steps for key in step.outputs}
    gpu_inputs = {key for step in gpu_steps for key in step.inputs}
    nodes = []
    for index, step in steps.items():
        if index in placement.cpu_indices and not is_noise_node(model.nodes[index]):
            downloaded_keys = (
                set() if step.node.op in SHAPE_OPERATORS else gpu_outputs.intersection(step.inputs)
            )
            gpu_outputs -= downloaded_keys
            uploaded_keys = set() if is_shape_only(step) else gpu_inputs.intersection(step.outputs)
            bytes_in = sum(step.inputs[key].nbytes for key in downloaded_keys)
            bytes_out = sum(step.outputs[key].nbytes for key in uploaded_keys)
            nodes.append(
                CpuNode(model.nodes[index].name, step.node.label, is_shape_only(step), bytes_in, bytes_out)
            )
    # If one of these operators had no GPU kernel, `match_placement` would have matched it to a node of the model.
    shape_operators = {step.node.op for step in steps.values() if step.is_shape_arithmetic}
    return nodes + [
        CpuNode(node.name, node.op, node.op in shape_operators, None, None)
        for node in placement.optimizer_nodes
    ]
