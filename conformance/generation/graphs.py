"""Puts a generated node into a short graph, with constant inputs and the optimiser on."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from conformance.core.case import Case, ShapeDeclaration
from conformance.core.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    UINT8,
    UINT16,
    Array,
    DType,
)
from conformance.operators import interpreter
from conformance.operators.layers.elementwise import add_erf_gelu, add_silu
from conformance.rounding import Approx
from conformance.sampling.draw import Draw, Scale
from conformance.sampling.graph import GraphBuilder
from conformance.sampling.values import SMALL_RANGES, ValueRanges, make_bounded_ranges

_SHAPE_DECLARATIONS: tuple[ShapeDeclaration, ...] = ("static", "rankOnly", "none")
# Nodes follow only results of these dtypes, and only below these magnitudes, so that none overflows.
_MAX_CHAIN_MAGNITUDE = {FLOAT32: 1e30, FLOAT16: 2e3, INT32: 2**31}
_NARROW_DTYPES = (BOOL, INT8, UINT8, INT16, UINT16)


def vary_graph(case: Case, draw: Draw) -> Case:
    if Scale.SMALL < draw.scale < Scale.HUGE and draw.boolean(0.15, label="graph.checks_races"):
        case = replace(case, repeats=3)
    if not draw.boolean(0.2, label="graph.is_varied"):
        return case
    constants = {name for name in list(case.inputs)[1:] if draw.boolean(0.7, label="graph.is_constant")}
    case = replace(
        case,
        constants=case.constants | constants,
        declared=draw.choice(*_SHAPE_DECLARATIONS, weights=(3, 2, 1), label="graph.declared"),
        optimize=draw.boolean(0.75, label="graph.optimize"),
    )
    if len(case.nodes) == 1 and draw.scale < Scale.LARGE and draw.boolean(0.6, label="graph.has_neighbors"):
        case = _add_neighbors(case, draw)
    # A runtime may record a run, and fuse kernels only when it replays it. Each fused graph is a new shader.
    probability = 0.05 if len(case.nodes) > 1 else 0.7
    is_replayed = (
        case.optimize and draw.scale < Scale.HUGE and draw.boolean(probability, label="graph.is_repeated")
    )
    return replace(case, repeats=3) if is_replayed else case


def can_extend(result: Approx, dtypes: Collection[DType] = _MAX_CHAIN_MAGNITUDE) -> bool:
    """Returns whether further nodes can read `result` without overflow."""
    return result.dtype in dtypes and bool(
        np.abs(result.value, dtype=float).max(initial=0) < _MAX_CHAIN_MAGNITUDE[result.dtype]
    )


class _Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


def _add_neighbors(case: Case, draw: Draw) -> Case:
    """Adds nodes that optimisers fuse with the case's node or move across it, and branches that reuse buffers."""
    try:
        result, *_ = interpreter.evaluate_case(case)
    except Exception:
        return case  # the references will report why it is invalid
    graph, node, outputs = GraphBuilder(draw, case.opsets), case.nodes[0], list(case.outputs)
    graph.inputs, graph.constants = dict(case.inputs), set(case.constants)
    has_twin = "input_0" in case.tensor_specs and draw.boolean(0.2, label="graph.has_twin")
    sources = tuple(
        _add_producer(graph, case, name)
        if (index < 2 or name not in case.constants) and draw.boolean(0.4, label="graph.has_producer")
        else name
        for index, name in enumerate(node.inputs)
    )
    graph.nodes.append(replace(node, inputs=sources))
    if has_twin:
        outputs += _add_twin(graph, case)
    if draw.is_within_size_limit(*result.shape) and can_extend(result):
        graph.dtype = result.dtype
        chain = [_Value(outputs.pop(0), result.shape)]
        steps = _FLOAT_STEPS if result.dtype in FLOATS else _STEPS
        for _ in range(draw.integer(0, 3, label="graph.chain_length")):
            chain.append(draw.choice(*steps, label="graph.step")(graph, chain))
        intermediates = [value.name for value in chain[:-1] if draw.boolean(0.2, label="graph.is_output")]
        outputs = list(dict.fromkeys([chain[-1].name, *intermediates, *outputs]))
    elif result.dtype in _NARROW_DTYPES and draw.boolean(label="graph.has_cast"):
        # A download drops stray high bits of a widened element, but a consumer reads them.
        outputs.append(graph.add_node("Cast", outputs[0], to=TensorProto.INT32))
    return graph.build_case(
        case.name, outputs, declared=case.declared, optimize=case.optimize, repeats=case.repeats
    )


def _add_producer(graph: GraphBuilder, case: Case, name: str) -> str:
    """Computes the input `name` with a node. Its values stay within the range that the generator drew."""
    tensor, spec, draw = case.inputs.get(name), case.tensor_specs.get(name), graph.draw
    if tensor is None or spec is None or tensor.dtype not in FLOATS:
        return name

    def reshape_input(shape: Sequence[int]) -> str:
        graph.inputs[name] = draw.make_tensor(spec, shape, tensor.dtype)
        return name

    spans_zero = spec.low < 0 < spec.high
    is_paddable = spans_zero and tensor.ndim > 2 and tensor.shape[-1] > 1
    op = draw.choice(
        "Transpose", "Reshape", "Slice", *["Mul"] * spans_zero, *["Pad"] * is_paddable, label="graph.producer"
    )
    if op == "Slice" and tensor.ndim:  # a runtime may pass on a view that starts inside a buffer
        axis = draw.choice(tensor.ndim - 1, 0, label="graph.slice_axis")
        shape = [size + (index == axis) for index, size in enumerate(tensor.shape)]
        return graph.add_node(op, reshape_input(shape), starts=[1], ends=[shape[axis]], axes=[axis])
    if op == "Mul":
        return graph.add_node(op, name, np.array(0.5, tensor.dtype))
    if op == "Pad":
        pads = [0] * (2 * tensor.ndim)
        pads[draw.choice(tensor.ndim - 1, -1, label="graph.pad_index")] = 1
        return graph.add_node(op, reshape_input([*tensor.shape[:-1], tensor.shape[-1] - 1]), pads=pads)
    if op == "Reshape" and tensor.size:
        return graph.add_node(op, reshape_input([tensor.size]), list(tensor.shape))
    if tensor.ndim < 2:
        return graph.add_node("Identity", name)
    perm = _draw_perm(draw, tensor.ndim)
    shape = [tensor.shape[perm.index(axis)] for axis in range(tensor.ndim)]
    return graph.add_node("Transpose", reshape_input(shape), perm=perm)


def _draw_perm(draw: Draw, rank: int) -> list[int]:
    """Swaps the last two axes, moves the channels last or first, or draws any permutation."""
    if draw.boolean(0.25, label="graph.is_perm_random"):
        return draw.permutation(rank, label="graph.random_perm")
    axes = list(range(rank))
    usual = [*axes[:-2], rank - 1, rank - 2], [0, *axes[2:], 1], [0, rank - 1, *axes[1:-1]]
    return draw.choice(*usual, label="graph.perm")


def _add_twin(graph: GraphBuilder, case: Case) -> list[str]:
    """Repeats the last node on other values, so that one shader runs twice with its other inputs shared."""
    node, spec, tensor = graph.nodes[-1], case.tensor_specs["input_0"], case.inputs["input_0"]
    graph.inputs["twin"] = graph.draw.make_tensor(
        replace(spec, seed=spec.seed + 1), tensor.shape, tensor.dtype
    )
    outputs = tuple(name and f"twin_{name}" for name in node.outputs)
    graph.nodes.append(replace(node, inputs=("twin", *node.inputs[1:]), outputs=outputs))
    return list(filter(None, outputs))


def add_activation(graph: GraphBuilder, x: str) -> str:
    ops = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")
    op = graph.draw.choice(*ops, weights=(3, 1, 1, 1, 1, 1), label="graph.activation")
    if op == "Clip":
        return graph.add_node(op, x, min=-1.0, max=6.0)
    return graph.add_node(op, x, alpha=0.25 if op in ("LeakyRelu", "HardSigmoid") else None)


# A step adds nodes that read the last value of the chain, and returns their result.
type _Step = Callable[[GraphBuilder, Sequence[_Value]], _Value]


def _draw_weight(graph: GraphBuilder, shape: Sequence[int], values: ValueRanges = SMALL_RANGES) -> Array:
    return graph.draw.tensor(shape, graph.dtype, values, label="graph.weight")


def _extend_with_arithmetic(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    """The other operand is a scalar, a row, or one value for each channel."""
    x, shape = chain[-1]
    op = graph.draw.choice("Add", "Mul", "Sub", label="graph.arithmetic")
    other_shape = graph.draw.choice(
        (), shape[-1:], (*shape[1:2], *[1] * (len(shape) - 2)), label="graph.weight.shape"
    )
    return _Value(graph.add_node(op, x, _draw_weight(graph, other_shape)), shape)


def _extend_with_residual(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    x, shape = chain[-1]
    earlier = graph.draw.choice(
        *(value.name for value in chain if value.shape == shape), label="graph.residual"
    )
    return _Value(graph.add_node("Sub", graph.add_node("Neg", x), earlier), shape)


def _extend_with_transpose(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    x, shape = chain[-1]
    if len(shape) < 2:
        return _Value(graph.add_node("Identity", x), shape)
    perm = _draw_perm(graph.draw, len(shape))
    return _Value(graph.add_node("Transpose", x, perm=perm), tuple(shape[axis] for axis in perm))


def _extend_with_flatten(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    x, shape = chain[-1]
    return _Value(graph.add_node("Reshape", x, [-1]), (math.prod(shape),)) if all(shape) else chain[-1]


def _extend_with_activation(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    return _Value(add_activation(graph, chain[-1].name), chain[-1].shape)


def _extend_with_gate(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    is_gelu = graph.opset >= 9 and graph.draw.boolean(label="graph.is_gelu")
    return _Value((add_erf_gelu if is_gelu else add_silu)(graph, chain[-1].name), chain[-1].shape)


def _extend_with_batch_norm(graph: GraphBuilder, chain: Sequence[_Value]) -> _Value:
    x, shape = chain[-1]
    if len(shape) < 2 or not all(shape):
        return chain[-1]
    parameters = [_draw_weight(graph, shape[1:2]) for _ in range(3)]
    variance = _draw_weight(graph, shape[1:2], make_bounded_ranges(0.5, 2))
    return _Value(graph.add_node("BatchNormalization", x, *parameters, variance), shape)


_STEPS: tuple[_Step, ...] = (
    _extend_with_arithmetic,
    _extend_with_residual,
    _extend_with_transpose,
    _extend_with_flatten,
)
_FLOAT_STEPS = (
    *[_extend_with_activation] * 2,
    _extend_with_arithmetic,
    *_STEPS,
    _extend_with_gate,
    _extend_with_batch_norm,
)
