"""The specification as a reference: evaluates the operators' definitions in float64, with error bounds."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from conformance.core.case import Case, Node, trim_omitted
from conformance.core.dtypes import FLOAT64, Array, is_float
from conformance.operators.registry import get_operators
from conformance.rounding import Approx
from conformance.rounding.formats import EPSILON


def evaluate_case(case: Case, *, may_flush: bool = True) -> list[Approx]:
    """Raises if `case` is invalid. Without `may_flush`, subnormal inputs are exact.

    In a graph, each node's error bound propagates through the later nodes.
    """
    with np.errstate(all="ignore"):
        values = {name: Approx.from_array(x, may_flush=may_flush) for name, x in case.inputs.items()}
        near_overflow = _evaluate_nodes(case.nodes, values, case.opsets)
    return [near_overflow.get(name, values[name]) for name in case.outputs]


def compute_all_tensors(case: Case) -> dict[str, Array]:
    """Returns the inputs and every node's outputs, in their element types."""
    produced = tuple(name for node in case.nodes for name in node.outputs if name)
    results = evaluate_case(replace(case, outputs=produced))
    return {**case.inputs, **{name: result.to_array() for name, result in zip(produced, results)}}


def _evaluate_nodes(
    nodes: Iterable[Node], values: MutableMapping[str, Approx], opsets: Mapping[str, int]
) -> dict[str, Approx]:
    """Adds the nodes' outputs to `values`, where an element that may overflow is undefined.

    Returns the outputs that have such elements, with the bounds that hold if those do not overflow.
    """
    near_overflow: dict[str, Approx] = {}

    def run_graph(graph: onnx.GraphProto, *inputs: Approx) -> list[Approx]:
        initializers = {
            tensor.name: Approx.from_array(numpy_helper.to_array(tensor)) for tensor in graph.initializer
        }
        scope = ChainMap(initializers | dict(zip((value.name for value in graph.input), inputs)), values)
        _evaluate_nodes(map(Node.from_proto, graph.node), scope, opsets)
        return [scope[value.name] for value in graph.output]

    for node in nodes:
        # Softmax gives the same weight to a masked logit whether or not it overflowed to minus infinity.
        visible = ChainMap(near_overflow, values) if node.op == "Softmax" else values
        inputs = [visible[name] if name else None for name in trim_omitted(node.inputs)]
        outputs, entry = trim_omitted(node.outputs), get_operators().get(node.label)
        if entry is None or entry.domain != node.domain:
            results: Sequence[Approx] = _evaluate_with_onnx_reference(node, values, opsets)
        else:
            opset = opsets.get(node.domain, 1)
            results = entry.evaluate(node, inputs, opset=opset, outputs=len(outputs), run_graph=run_graph)
        if len(results) < len(outputs):
            raise ValueError(f"{node.label} does not define output {len(results)}")
        for name, result in zip(outputs, results):
            if name:
                values[name] = result.mask_overflow()
                if values[name] is not result:
                    near_overflow[name] = result.mask_certain_overflow()
    return near_overflow


def _evaluate_with_onnx_reference(
    node: Node, values: Mapping[str, Approx], opsets: Mapping[str, int]
) -> list[Approx]:
    """Evaluates an operator that has no registered definition."""
    from onnx.reference import ReferenceEvaluator

    feeds = {name: values[name].to_array() for name in node.inputs if name}
    results = ReferenceEvaluator(node.to_proto(), opsets=dict(opsets)).run(None, feeds)
    return [apply_default_tolerance(np.asarray(result)) for result in results]


def apply_default_tolerance(output: Array) -> Approx:
    """For an output without a rounding rule, the tolerance is half of the digits of its largest element."""
    if not is_float(output.dtype):
        return Approx.exact(output, output.dtype)
    values = output.astype(FLOAT64)
    finite = np.isfinite(values)
    largest = float(np.abs(values[finite]).max(initial=0))
    return Approx(output, EPSILON[output.dtype] ** 0.5 * largest, output.dtype).mask_undefined(~finite)
