"""A step is one execution of a node, with the reference values around it. Steps are turned into cases."""

from __future__ import annotations

import hashlib
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import GraphProto

from conformance.core.case import Case, Node
from conformance.core.dtypes import DTYPE_NAMES, Array, get_dtype_name
from conformance.execution.executor import CaseExecutor
from conformance.models.interpreter import SHAPE_OPERATORS, NodeResult
from conformance.models.tensors import (
    MAX_INLINE_ELEMENTS,
    OBJECT,
    Origin,
    Tensor,
    delete_when_unreferenced,
    store_tensor,
)
from conformance.models.values import Value
from conformance.processes.phases import Phase

MAX_CHECKED_ITERATIONS = 3
_MAX_BODY_NODES = 32  # the error bounds of more nodes together are too wide to be useful
_MAX_CONSTANT_BYTES = 1 << 30  # a serialized model must be under 2 GB; further weights are fed as inputs
_MAX_TABLE_CONSTANT_BYTES = 1 << 22  # no runtime repacks an embedding table, and feeding it saves copies
_MAGNITUDE_CLASSES = (8, 64, 4096)  # kernels that are right on small arguments often fail on large ones


@dataclass(frozen=True, eq=False)
class Step:
    index: int  # of the model's node
    node: Node
    opsets: Mapping[str, int]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    skip_reason: str = ""  # why it cannot be run as a case
    identity: bytes = b""  # equal for steps that compute the same values
    layer_identity: bytes = (
        b""  # equal for steps with the same operator, attributes, types, shapes and magnitudes
    )
    released_keys: Sequence[str] = ()  # the tensors that no later step reads

    @property
    def nbytes(self) -> int:
        weights = [tensor for tensor in self.inputs.values() if tensor.origin == Origin.WEIGHT]
        return sum(tensor.nbytes for tensor in (*weights, *self.outputs.values()))

    @property
    def is_shape_arithmetic(self) -> bool:
        return all(tensor.origin != Origin.DATA and tensor.is_small for tensor in self.outputs.values())

    def drop_content(self) -> Step:
        inputs = {key: tensor.drop_content() for key, tensor in self.inputs.items()}
        outputs = {key: tensor.drop_content() for key, tensor in self.outputs.items()}
        return replace(self, inputs=inputs, outputs=outputs)


def make_step(result: NodeResult, run_index: int) -> Step:
    """The step without the content of its large tensors. See `StepWriter`."""
    inputs = {key: _describe_value(value) for key, value in result.inputs.items()}
    outputs = {key: _describe_value(value) for key, value in result.outputs.items()}
    node, layer_parts, is_determined = result.node.node, [], True
    for key in result.kernel.input_keys if outputs else ():
        tensor, value = inputs[key], result.inputs[key]
        is_parameter = tensor.is_small and node.op not in SHAPE_OPERATORS
        is_determined &= node.op in SHAPE_OPERATORS or (is_parameter and tensor.origin != Origin.DATA)
        is_parameter &= tensor.origin != Origin.DATA and (
            tensor.dtype.kind != "f" or is_determined or tensor.size < 9
        )
        content = tensor.content.tobytes() if is_parameter else bisect(_MAGNITUDE_CLASSES, value.magnitude)
        is_determined &= is_parameter or node.op in SHAPE_OPERATORS
        layer_parts.append((tensor.shape, tensor.dtype.num, tensor.origin == Origin.WEIGHT, content))
    layer_identity = _hash_parts(result.kernel.identity, layer_parts)
    identity = (
        layer_identity
        if is_determined and outputs
        else _hash_parts(run_index, result.node.index, result.iterations)
    )
    skip_reason = _find_skip_reason(result)
    return Step(
        result.node.index, node, result.kernel.opsets, inputs, outputs, skip_reason, identity, layer_identity
    )


def _hash_parts(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()


def _describe_value(value: Value) -> Tensor:
    if value.weight is not None:
        return value.weight
    if value.dtype == OBJECT:
        return Tensor((), OBJECT, value.origin)
    array = value.arrays[0]
    content = value.to_model_array() if array.size <= MAX_INLINE_ELEMENTS else None
    return Tensor(array.shape, value.dtype, value.origin, content)


def _find_skip_reason(result: NodeResult) -> str:
    if not result.outputs:
        reason = " ".join(result.error.split())[:200]
        return (
            f"the CPU cannot run it: {reason}" if reason else "it depends on a node that the CPU cannot run"
        )
    for value in (*result.inputs.values(), *result.outputs.values()):
        if value.dtype not in DTYPE_NAMES:
            is_numeric = value.dtype.kind not in "OU"
            name = get_dtype_name(value.dtype) if is_numeric else "strings, sequences or optionals"
            return f"it operates on {name}, which a case cannot hold"
    if any(value.overflows for value in result.inputs.values()):
        return "an input exceeds float16's range"
    if result.node.bodies and sum(1 for _ in result.node.iter_nested_nodes()) > _MAX_BODY_NODES:
        return "its body is too large for one error bound, and is checked node by node"
    return ""


class StepWriter:
    """Gives steps their content, in files. The process that receives the steps must call `adopt_files`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tensors: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def add_content(self, step: Step, result: NodeResult) -> Step:
        def store_values(values: Mapping[str, Value], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            for key, value in values.items():
                if (key, result.iterations) not in self._tensors:
                    has_content = value.weight is not None or tensors[key].is_small
                    self._tensors[key, result.iterations] = (
                        tensors[key]
                        if has_content
                        else store_tensor(value.to_model_array(), value.origin, self._directory)
                    )
            return {key: self._tensors[key, result.iterations] for key in values}

        if step.skip_reason:
            return step
        inputs, outputs = store_values(result.inputs, step.inputs), store_values(result.outputs, step.outputs)
        return replace(step, inputs=inputs, outputs=outputs)


def adopt_files(steps: Iterable[Step]) -> None:
    for tensor in {tensor for step in steps for tensor in (*step.inputs.values(), *step.outputs.values())}:
        delete_when_unreferenced(tensor)


def collect_inputs(steps: Sequence[Step]) -> dict[str, Tensor]:
    outputs = collect_outputs(steps)
    return {key: tensor for step in steps for key, tensor in step.inputs.items() if key not in outputs}


def collect_outputs(steps: Sequence[Step]) -> dict[str, Tensor]:
    return {key: tensor for step in steps for key, tensor in step.outputs.items()}


def make_case(steps: Sequence[Step], output_keys: Sequence[str] | None = None, **options: Any) -> Case:
    """Its inputs are in the order of `collect_inputs`. By default, every tensor that a step writes is an output."""
    inputs = collect_inputs(steps)
    written_keys = [key for step in steps for key in step.node.outputs if key]
    output_keys = written_keys if output_keys is None else output_keys
    names = {key: f"value_{index}" for index, key in enumerate(written_keys)}
    names |= {key: f"input_{index}" for index, key in enumerate(inputs)}
    names |= {key: f"output_{index}" for index, key in enumerate(output_keys)}
    if any(isinstance(value, GraphProto) for step in steps for value in step.node.attributes.values()):
        names = {}  # a body reads outer tensors by their keys

    def get_names(keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(key, key) for key in keys)

    nodes = tuple(
        replace(step.node, inputs=get_names(step.node.inputs), outputs=get_names(step.node.outputs))
        for step in steps
    )
    arrays = dict(zip(get_names(inputs), (tensor.read() for tensor in inputs.values())))
    opsets = {domain: version for step in steps for domain, version in step.opsets.items()}
    options |= {"constants": frozenset(get_names(_iter_constant_keys(steps, inputs))), "real_data": True}
    return Case(nodes[0].op, nodes, arrays, get_names(output_keys), opsets, **options)


def _iter_constant_keys(steps: Sequence[Step], inputs: Mapping[str, Tensor]) -> Iterator[str]:
    is_lookup = len(steps) == 1 and steps[0].node.op == "Gather"
    capacity = _MAX_TABLE_CONSTANT_BYTES if is_lookup else _MAX_CONSTANT_BYTES
    for key, tensor in inputs.items():
        if tensor.origin == Origin.WEIGHT and tensor.nbytes <= capacity:
            capacity -= tensor.nbytes
            yield key


def batch_steps(
    steps: Iterable[Step], max_count: int, max_bytes: int, overlap: float = 0
) -> Iterator[list[Step]]:
    """Lists of consecutive steps. Each starts with the last `overlap` fraction of the previous one."""
    batch: list[Step] = []
    nbytes = overlap_count = 0
    for step in steps:
        batch.append(step)
        nbytes += step.nbytes
        if len(batch) >= max_count or nbytes >= max_bytes:
            yield batch
            overlap_count = int(len(batch) * overlap)
            batch = batch[len(batch) - overlap_count :]
            nbytes = sum(step.nbytes for step in batch)
    if len(batch) > overlap_count:
        yield batch


def run_steps(
    executor: CaseExecutor, steps: Sequence[Step], keys: Sequence[str], **options: Any
) -> dict[str, Array]:
    """The target's values of the tensors `keys`."""
    assert executor.target is not None
    case = make_case(steps, keys, **options)
    model, element_count = case.serialized, case.size + sum(x.size for x in collect_outputs(steps).values())
    executor.close_session()
    executor.on_phase(Phase.TARGET, element_count)
    try:
        with closing(executor.target.load(model, optimize=case.optimize)) as session:
            return dict(zip(keys, session.run(case.feeds), strict=True))
    finally:
        executor.on_phase(Phase.TESTER, element_count)
