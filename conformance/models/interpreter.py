"""Runs a model on the CPU one node at a time, keeping only the tensors that later nodes read."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, is_float
from conformance.models.cpu_kernels import CpuKernel, get_dtype, promote_array
from conformance.models.graph import Graph, Model, ModelNode
from conformance.models.tensors import OBJECT, Origin
from conformance.models.values import Perturbation, Value, make_value
from conformance.oracle.cpu import NoOutput

SHAPE_OPERATORS = frozenset({"Shape", "Size"})
_MAX_ITERATIONS = 100_000

type Results[T] = Generator["NodeResult", None, T]


class RejectedInputs(Exception):
    """Neither the CPU nor the operator's definition accepts the values that reach `node`."""

    def __init__(self, node: ModelNode, reason: str) -> None:
        super().__init__(reason)
        self.node = node


@dataclass(slots=True)
class NodeResult:
    node: ModelNode
    kernel: CpuKernel
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]  # empty if the node could not be computed
    iterations: tuple[int, ...]  # of the enclosing loops
    error: str = ""  # why the CPU cannot run it; empty if an input is missing
    branch_keys: Mapping[str, str] = field(default_factory=dict)  # If: each output's key in the taken branch


class Interpreter:
    """Create one for each model, and call `run_model` for each run."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.values: dict[str, Value] = {}  # the live tensors; after a run, its inputs and outputs
        self._kernels: dict[int, CpuKernel] = {}
        self._perturbations: Sequence[Perturbation] = ()
        self._iterations: tuple[int, ...] = ()

    def run_model(
        self, inputs: Mapping[str, Value], perturbations: Sequence[Perturbation]
    ) -> Iterator[NodeResult]:
        """`inputs` are by key, with one array for the reference and one for each perturbation."""
        self.values, self._perturbations, self._iterations = dict(inputs), perturbations, ()
        return self._run_graph(self.model.graph)

    def get_value(self, key: str) -> Value | None:
        if key in self.values or (weight := self.model.weights.get(key)) is None:
            return self.values.get(key)
        return self._make_value(weight.read(), Origin.WEIGHT, weight)

    def _make_value(self, array: Any, origin: Origin, weight: Any = None) -> Value:
        return make_value(array, origin, 1 + len(self._perturbations), weight)

    def _run_graph(self, graph: Graph) -> Iterator[NodeResult]:
        for node in graph.nodes:
            result = yield from self._run_node(node)
            self.values.update(result.outputs)
            yield result
            for key in graph.released_keys.get(node.index, ()):
                self.values.pop(key, None)

    def _run_body(self, body: Graph, inputs: Sequence[Value]) -> Results[list[Value] | None]:
        """None if an output has no value."""
        self.values.update(zip(body.inputs, inputs))
        yield from self._run_graph(body)
        outputs = list(filter(None, map(self.get_value, body.outputs)))
        for key in (*body.inputs, *(key for node in body.nodes for key in node.writes)):
            self.values.pop(key, None)
        return outputs if len(outputs) == len(body.outputs) else None

    def _run_node(self, node: ModelNode) -> Results[NodeResult]:
        if (kernel := self._kernels.get(node.index)) is None:
            kernel = self._kernels[node.index] = CpuKernel(self.model, node)
        inputs = {key: value for key in node.reads if (value := self._get_input(node, key))}
        result = NodeResult(node, kernel, inputs, {}, self._iterations)
        if len(inputs) < len(node.reads):
            return result
        outputs: Sequence[Value] | None = None
        op, keys = node.node.op, node.node.outputs
        if op == "If" and node.bodies.keys() == {"then_branch", "else_branch"}:
            condition = inputs[node.node.inputs[0]]
            body = node.bodies["then_branch" if condition.arrays[0].any() else "else_branch"]
            result.branch_keys = {outer: inner for outer, inner in zip(keys, body.outputs) if outer}
            if (outputs := (yield from self._run_body(body, ()))) is None:
                return result
            outputs = [_drop_diverged(output, [condition]) for output in outputs]
        elif "body" in node.bodies and (op == "Loop" or (op == "Scan" and self.model.opsets[""] >= 9)):
            outer_iterations = self._iterations
            outputs = yield from (self._run_loop if op == "Loop" else self._run_scan)(node, inputs)
            self._iterations = outer_iterations
        if outputs is None:
            self._compute_node(result)
            kernel.release_weights()
        else:
            result.outputs = {key: output for key, output in zip(keys, outputs) if key}
        return result

    def _get_input(self, node: ModelNode, key: str) -> Value | None:
        weight = None if key in self.values else self.model.weights.get(key)
        if weight is None or not (node.bodies or (node.node.op == "Gather" and weight.dtype == FLOAT16)):
            return self.get_value(key)
        # An embedding table is promoted after the lookup, and a body promotes its weights as it reads them.
        return Value([weight.read()] * (1 + len(self._perturbations)), weight.dtype, Origin.WEIGHT, weight)

    def _compute_node(self, result: NodeResult) -> None:
        node, kernel = result.node, result.kernel
        values = [result.inputs[key] for key in kernel.input_keys]
        get_array = (lambda value, index: value.arrays[index]) if kernel.is_promoted else Value.to_model_array
        inputs = [
            [get_array(value, index) for value in values] for index in range(1 + len(self._perturbations))
        ]
        reference = kernel.compute_outputs(inputs[0])
        if isinstance(reference, NoOutput):
            if reference.rejects_case:
                raise RejectedInputs(node, reference.reason)
            result.error = reference.reason
            return
        origin = max((Origin.FOLDED, *(value.origin for value in values)))
        origin = Origin.SHAPE if node.node.op in SHAPE_OPERATORS else origin
        are_float16 = kernel.infer_float16_outputs(tuple(value.dtype for value in values))
        outputs = [
            Value(
                [promote_array(x)],
                FLOAT16 if is_float16 and get_dtype(x) == FLOAT32 else get_dtype(x),
                origin,
            )
            for x, is_float16 in zip(reference, are_float16)
        ]
        for perturbation, arrays in zip(self._perturbations, inputs[1:]):
            perturbed: Sequence[Any] | NoOutput = reference
            if any(array is None and other is not None for array, other in zip(arrays, inputs[0])):
                perturbed = NoOutput("an input has no value")
            else:
                arrays = perturbation.perturb_inputs(node, arrays, values)
                if any(array is not other for array, other in zip(arrays, inputs[0])):
                    perturbed = kernel.compute_outputs(arrays)
            for position, output in enumerate(outputs):
                array = None if isinstance(perturbed, NoOutput) else promote_array(perturbed[position])
                if array is not None and is_float(output.dtype):
                    array = perturbation.perturb_output(node, arrays, array, output)
                output.arrays.append(array)
        result.outputs = dict(zip(node.writes, outputs))

    def _run_loop(self, node: ModelNode, inputs: Mapping[str, Value]) -> Results[list[Value] | None]:
        """None if the loop has no iteration, or its body has no result: ONNX Runtime then runs the node."""
        trip_count, condition = (inputs.get(key) for key in (*node.node.inputs, "", "")[:2])
        state = [self._promote(inputs[key]) for key in node.node.inputs[2:]]
        has_condition, controls, scans = condition is not None, list(filter(None, [trip_count])), []
        condition = condition or self._make_value(np.array(True), Origin.DATA)
        outer_iterations = self._iterations
        for iteration in count():
            controls += [condition] * has_condition
            if (trip_count and iteration >= trip_count.arrays[0].item()) or not (
                condition.arrays[0].all() or not has_condition
            ):
                break
            if iteration == _MAX_ITERATIONS:
                raise RejectedInputs(node, f"the loop does not end within {_MAX_ITERATIONS:,} iterations")
            self._iterations = (*outer_iterations, iteration)
            counter = self._make_value(np.array(iteration, np.int64), Origin.DATA)
            if (
                outputs := (yield from self._run_body(node.bodies["body"], [counter, condition, *state]))
            ) is None:
                return None
            condition, state = outputs[0], outputs[1 : 1 + len(state)]
            scans.append(outputs[1 + len(state) :])
        outputs = [*state, *(_stack_values(column) for column in zip(*scans))]
        return [_drop_diverged(output, controls) for output in outputs] if scans else None

    def _run_scan(self, node: ModelNode, inputs: Mapping[str, Value]) -> Results[list[Value] | None]:
        attributes, values = node.node.attributes, [self._promote(inputs[key]) for key in node.node.inputs]
        state, sequences = values[: -attributes["num_scan_inputs"]], values[-attributes["num_scan_inputs"] :]

        def get_layouts(kind: str) -> Iterator[tuple[int, int]]:
            """The axis and step of each scanned input or output."""
            axes, directions = (attributes.get(f"scan_{kind}_{key}", ()) for key in ("axes", "directions"))
            return ((axes[i] if axes else 0, -1 if directions and directions[i] else 1) for i in count())

        rows: list[list[Any]] = [
            [array if array is None else np.moveaxis(array, axis, 0)[::step] for array in value.arrays]
            for value, (axis, step) in zip(sequences, get_layouts("input"))
        ]
        outer_iterations, scans = self._iterations, []
        for iteration in range(min(len(arrays[0]) for arrays in rows)):
            self._iterations = (*outer_iterations, iteration)
            elements = [
                Value(
                    [None if x is None or len(x) <= iteration else x[iteration, ...] for x in arrays],
                    value.dtype,
                    Origin.DATA,
                )
                for arrays, value in zip(rows, sequences)
            ]
            if (outputs := (yield from self._run_body(node.bodies["body"], [*state, *elements]))) is None:
                return None
            state = outputs[: len(state)]
            scans.append(outputs[len(state) :])
        columns = zip(zip(*scans), get_layouts("output"))
        return (
            [*state, *(_stack_values(each[::step], axis) for each, (axis, step) in columns)]
            if scans
            else None
        )

    def _promote(self, value: Value) -> Value:
        return self._make_value(value.weight.read(), Origin.DATA) if value.weight else value


def _stack_values(values: Sequence[Value], axis: int = 0) -> Value:
    def stack_arrays(arrays: Sequence[Any]) -> Any:
        is_complete = all(array is not None and array.shape == arrays[0].shape for array in arrays)
        return np.stack(arrays, axis) if is_complete else None

    return Value(
        list(map(stack_arrays, zip(*(each.arrays for each in values)))), values[0].dtype, Origin.DATA
    )


def _drop_diverged(value: Value, controls: Sequence[Value]) -> Value:
    """Drops the results of the perturbations under which the control flow would have been different."""
    arrays = [
        array
        if all(np.array_equal(control.arrays[index], control.arrays[0]) for control in controls)
        else None
        for index, array in enumerate(value.arrays)
    ]
    origin = max(Origin.FOLDED, value.origin, *(control.origin for control in controls))
    return Value(arrays, value.dtype, Origin.DATA if value.dtype == OBJECT else origin)
