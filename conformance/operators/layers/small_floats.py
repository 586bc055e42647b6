"""bfloat16 and the 8-bit and 4-bit floats. Case files and runtime bindings cannot hold them, so graphs cast to them."""

import math

import ml_dtypes
from onnx import TensorProto, helper

from conformance.core.dtypes import FLOAT32, UINT16
from conformance.operators.registry import pattern
from conformance.sampling.elements import inject_values
from conformance.sampling.layers import GAIN_RANGES, NORMAL_RANGES, LayerBuilder
from conformance.sampling.values import Range, ValueRanges, make_bounded_ranges

_FLOAT8_TYPES = (
    TensorProto.FLOAT8E4M3FN,
    TensorProto.FLOAT8E5M2,
    TensorProto.FLOAT8E4M3FNUZ,
    TensorProto.FLOAT8E5M2FNUZ,
)
# From the subnormals of each format to past its maximum.
_SIGNED_RANGES = ValueRanges((Range("uniform", -8, 8), Range("signed-magnitudes", 1e-3, 1e5)), ())
_POSITIVE_RANGES = ValueRanges((Range("magnitudes", 1e-20, 1e20),), ())
_SMALL_INTEGER_RANGES = ValueRanges((Range("integers", -256, 256),), ())  # bfloat16 holds these exactly


def _draw_boundary_input(graph: LayerBuilder, to: int, values: ValueRanges) -> str:
    """Some elements are where rounding to the type `to` is decided: exact values, ties and the range's ends."""
    limits = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(to))
    ulp, tiny, largest = float(limits.eps), float(limits.smallest_subnormal), min(float(limits.max), 1e37)
    boundaries = [1, 2, 1 + ulp / 2, 1 + 1.5 * ulp, largest, 1.01 * largest, 1.3 * largest]
    boundaries += [tiny, tiny / 2, 1.5 * tiny] * (tiny > 1e-30)
    if values is _SIGNED_RANGES:
        boundaries += [0.0, math.inf, *(-each for each in (0.0, math.inf, *boundaries))]
    x = graph.draw.tensor(graph.draw.shape(label="shape"), values=values, label="input")
    return graph.add_input(inject_values(graph.draw, x, boundaries, 0.6))


def _add_round_trip(graph: LayerBuilder, to: int, values: ValueRanges, **attributes: object) -> None:
    x = _draw_boundary_input(graph, to, values)
    graph.add_node("Cast", graph.add_node("Cast", x, to=to, **attributes), to=TensorProto.FLOAT)


@pattern("Cast", min_opset=19, dtypes=[FLOAT32])
def build_float8_round_trip(graph: LayerBuilder) -> None:
    to = graph.draw.choice(*_FLOAT8_TYPES, TensorProto.BFLOAT16, label="to")
    _add_round_trip(
        graph, to, _SIGNED_RANGES, saturate=graph.draw.flag(label="saturate") if to in _FLOAT8_TYPES else None
    )


@pattern("Cast", min_opset=24, dtypes=[FLOAT32])
def build_microscaling_round_trip(graph: LayerBuilder) -> None:
    if graph.draw.boolean(label="is_scale"):
        round_mode = graph.draw.choice(None, "down", "nearest", label="round_mode")
        _add_round_trip(graph, TensorProto.FLOAT8E8M0, _POSITIVE_RANGES, round_mode=round_mode)
    else:
        _add_round_trip(graph, TensorProto.FLOAT4E2M1, _SIGNED_RANGES)


@pattern("QuantizeLinear", min_opset=21, dtypes=[FLOAT32])
def build_float8_quantization(graph: LayerBuilder) -> None:
    draw = graph.draw
    code_type = draw.choice(
        *_FLOAT8_TYPES, *[TensorProto.FLOAT4E2M1] * (graph.opset >= 23), label="code_type"
    )
    x = graph.draw_input(draw.shape(label="shape"), _SIGNED_RANGES)
    scale = graph.draw_weight([], GAIN_RANGES, label="scale")
    graph.add_node("DequantizeLinear", graph.add_operator(x, scale, output_dtype=code_type), scale)


@pattern("Add", "Mul", "MatMul", "Softmax", "Tanh", min_opset=14, dtypes=[FLOAT32])
def build_bfloat16_operator(graph: LayerBuilder) -> None:
    shape = [graph.draw.dimension(empty=False, label="dimension")] * 2
    inputs = [
        graph.add_node("Cast", graph.draw_input(shape, NORMAL_RANGES), to=TensorProto.BFLOAT16)
        for _ in range(1 if graph.op in ("Softmax", "Tanh") else 2)
    ]
    graph.add_node("Cast", graph.add_operator(*inputs), to=TensorProto.FLOAT)


@pattern("BitCast", min_opset=26, dtypes=[UINT16])
def build_bfloat16_bits(graph: LayerBuilder) -> None:
    shape = graph.draw.shape(label="shape")
    if graph.draw.boolean(label="is_decoding"):
        bits = graph.draw_input(shape, make_bounded_ranges(0x0080, 0x7F00))
        graph.add_node("Cast", graph.add_operator(bits, to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    else:
        x = graph.draw_input(shape, _SMALL_INTEGER_RANGES, FLOAT32)
        graph.add_operator(graph.add_node("Cast", x, to=TensorProto.BFLOAT16), to=TensorProto.UINT16)
