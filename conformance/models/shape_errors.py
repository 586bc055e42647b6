"""Follows a failing node's wrong shape to the node that throws because of it, which is not at fault."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile, islice

import numpy as np

from conformance.core.dtypes import get_dtype_name
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.models.graph import Model
from conformance.models.node_checks import NodeChecker
from conformance.models.steps import Step, make_case
from conformance.models.tensors import MAX_INLINE_ELEMENTS, Origin, Tensor
from conformance.oracle.cpu import NoOutput
from conformance.processes.supervisor import ProcessTerminated

_MAX_STEP_COUNT = 300


def describe_shape_errors(
    model: Model, nodes: NodeChecker, index: int, reference_worker: Worker
) -> Iterator[str]:
    """Propagates the wrong shape, type or dimensions of node `index` on the CPU, until a node rejects them."""
    failing_step, node_outcome = nodes.get_outcome(index) or (None, None)
    assert failing_step is not None and node_outcome is not None
    pairs = zip(failing_step.outputs.items(), node_outcome.actual_outputs)
    changed = {key: actual for (key, expected), actual in pairs if _differs(actual, expected)}
    if not changed:
        return
    key = next(iter(changed))
    difference = _describe_difference(changed[key], failing_step.outputs[key])
    cause = f"{failing_step.node.label} {model.nodes[index].name} {difference}"
    later_steps = islice(dropwhile(lambda step: step.index != index, nodes.steps.values()), 1, None)
    reached = (
        step for step in later_steps if not step.skip_reason and not changed.keys().isdisjoint(step.inputs)
    )
    for step in islice(reached, _MAX_STEP_COUNT):
        outputs: Mapping[str, Tensor] | None = None
        with suppress(ProcessTerminated):
            inputs = {key: changed.get(key, tensor) for key, tensor in step.inputs.items()}
            outputs = reference_worker.call(_compute_outputs, replace(step, inputs=inputs))
        if outputs is None:
            yield f"{step.node.label} {model.nodes[step.index].name} fails because {cause}"
            return
        changed |= {key: tensor for key, tensor in outputs.items() if _differs(tensor, step.outputs[key])}
    for name, key in model.output_keys.items():
        if key in changed:
            yield f"the output {name} is {changed[key]} because {cause}"


def _compute_outputs(executor: CaseExecutor, step: Step) -> dict[str, Tensor] | None:
    references = executor.compute_references(make_case([step]))
    arrays: Sequence[np.ndarray] | NoOutput = references.cpu
    if isinstance(arrays, NoOutput):
        if arrays.rejects_case or isinstance(references.specification_outputs, NoOutput):
            return None
        arrays = [output.to_array() for output in references.specification_outputs]
    return {
        key: Tensor(x.shape, x.dtype, expected.origin, x if x.size <= MAX_INLINE_ELEMENTS else None)
        for (key, expected), x in zip(step.outputs.items(), arrays)
    }


def _differs(actual: Tensor, expected: Tensor) -> bool:
    """Values count only if they are dimensions."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return True
    return (
        expected.origin == Origin.SHAPE
        and expected.is_small
        and not np.array_equal(actual.read(), expected.read())
    )


def _describe_difference(actual: Tensor, expected: Tensor) -> str:
    if actual.dtype != expected.dtype:
        return f"gives {get_dtype_name(actual.dtype)}, not {get_dtype_name(expected.dtype)}"
    if actual.shape == expected.shape:
        return f"gives {actual.read().tolist()}, not {expected.read().tolist()}"
    differences = [(axis, a - e) for axis, (a, e) in enumerate(zip(actual.shape, expected.shape)) if a != e]
    if len(actual.shape) != len(expected.shape) or len(differences) != 1:
        return f"gives the shape {list(actual.shape)}, not {list(expected.shape)}"
    ((axis, difference),) = differences
    amount = "one" if abs(difference) == 1 else abs(difference)
    return f"is {amount} {'short' if difference < 0 else 'too long'} on axis {axis}"
