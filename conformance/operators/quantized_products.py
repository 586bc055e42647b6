"""Matrix products and convolutions of quantised tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, Array, DType, get_integer_range
from conformance.operators.convolution import Conv, draw_conv_spec
from conformance.operators.matrices import FACTOR_RANGES, draw_product_shapes, draw_tile_dimension
from conformance.operators.registry import MICROSOFT, NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.products import add_bias
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import SMALL_RANGES, Range, ValueRanges, make_bounded_ranges

BYTE_DTYPES = (UINT8, INT8)
_CODE_RANGES = ValueRanges(
    (), (Range("ramp", 1, 97), Range("integers", -128, 255, 8), Range("integers", 120, 255))
)
# The error that each `accuracy_level` allows in MatMulNBits's input, relative to a row's maximum.
_INPUT_PRECISION = {2: 2.0**-10, 3: 2.0**-7, 4: 1 / 127}


def draw_codes(draw: Draw, shape: Sequence[int], dtype: DType) -> Array:
    return draw.tensor(shape, dtype, _CODE_RANGES, label="codes")


def _draw_weight_type(draw: Draw) -> DType:
    return draw.choice(draw.dtype, INT8, UINT8, weights=(6, 4, 1), label="weight_dtype")


def _draw_parameter_shapes(draw: Draw, left: list[int], right: list[int]) -> tuple[list[int], list[int]]:
    """Draws the shapes of both operands' zero points or scales: per tensor, per row or per column."""
    shapes = [draw.choice([], [1], weights=(3, 1), label="shapes") for _ in range(2)]
    if len(left) > 1 < len(right) and 0 not in left + right:
        if draw.boolean(0.06, label="is_per_row"):
            shapes[0] = left[:1] if len(left) == 2 else [*left[:-1], 1]
        if draw.boolean(0.35, label="is_per_column"):
            shapes[1] = right[1:] if len(right) == 2 else [*right[:-2], 1, right[-1]]
    return shapes[0], shapes[1]


def _draw_scales(draw: Draw, shapes: Sequence[Sequence[int]], term_count: int, dtype: DType) -> list[Array]:
    """Draws the scales of both operands, then an output scale that rarely saturates."""
    output_scale = math.sqrt(max(term_count, 1)) * draw.choice(
        0.25, 1.0, 0.02, weights=(4, 3, 1), label="output_scale"
    )
    return [
        *(draw.tensor(shape, dtype, make_bounded_ranges(0.02, 0.08), label="scale") for shape in shapes),
        np.array(output_scale, dtype),
    ]


def _append_unit_axes(parameter: Approx, axis_count: int) -> Approx:
    if parameter.size == 1:
        return parameter.reshape()
    return parameter[(..., *[None] * axis_count)] if parameter.ndim == 1 else parameter


def _subtract_zero_point(x: Approx, zero_point: Approx | None, axis_count: int = 0) -> Approx:
    wide = x.with_dtype(INT32)
    return (
        wide
        if zero_point is None
        else wide - _append_unit_axes(zero_point, axis_count).with_dtype(INT32).broadcast_to(x.shape)
    )


def _requantize(sums: Approx, left: Approx, right: Approx, scale: Approx, zero_point: Approx) -> Approx:
    """Near a tie both adjacent codes are accepted, since kernels order these operations differently."""
    factor = (
        left.with_dtype(FLOAT32) * right.with_dtype(FLOAT32) / _append_unit_axes(scale, 1).with_dtype(FLOAT32)
    )
    real = sums.with_dtype(FLOAT32).add_rounding_error(3 * scale.epsilon / factor.epsilon) * factor
    code = (real + _append_unit_axes(zero_point, 1).with_dtype(FLOAT32)).map_monotonic(
        lambda y: np.rint(y).clip(*get_integer_range(zero_point.dtype))
    )
    return Approx(np.nan_to_num(code.value), code.error, zero_point.dtype)


def _find_empty_sum_fault(invocation: NodeInvocation) -> str | None:
    if invocation.inputs[0] is not None and not invocation.inputs[0].size:
        return "ONNX Runtime CPU leaves the output unwritten where integer sums have no terms"
    return None


def _find_matmul_fault(invocation: NodeInvocation) -> str | None:
    parameter = invocation.inputs[2] if len(invocation.inputs) > 2 else None
    if parameter is not None and parameter.shape not in ((), (1,)):
        return "ONNX Runtime CPU rejects per-row zero points"
    return _find_empty_sum_fault(invocation)


def draw_matmul_integer(draw: Draw) -> Call:
    shapes, types = draw_product_shapes(draw), (draw.dtype, _draw_weight_type(draw))
    zero_points = [
        draw_codes(draw, shape, dtype) if draw.boolean(0.75, label="has_zero_points") else None
        for shape, dtype in zip(_draw_parameter_shapes(draw, *shapes), types)
    ]
    return Call([*(draw_codes(draw, shape, dtype) for shape, dtype in zip(shapes, types)), *zero_points])


@operator(draw_matmul_integer, types=BYTE_DTYPES, cpu_fault=_find_matmul_fault)
def MatMulInteger(a: Approx, b: Approx, a_zero: Approx | None = None, b_zero: Approx | None = None) -> Approx:
    def multiply(left: Array, right: Array) -> Array:
        return np.asarray(left.astype(float) @ right.astype(float))  # exact, and much faster than in integers

    return _subtract_zero_point(a, a_zero, 1).sum_products(
        _subtract_zero_point(b, b_zero), multiply, a.shape[-1]
    )


def _draw_quantized_inputs(
    draw: Draw,
    shapes: Sequence[list[int]],
    parameter_shapes: Sequence[list[int]],
    term_count: int,
    scale_type: DType,
) -> list[Array]:
    scales, inputs = _draw_scales(draw, parameter_shapes, term_count, scale_type), []
    for shape, parameter_shape, scale, dtype in zip(
        shapes, parameter_shapes, scales, (draw.dtype, _draw_weight_type(draw))
    ):
        inputs += [draw_codes(draw, shape, dtype), scale, draw_codes(draw, parameter_shape, dtype)]
    return [
        *inputs,
        scales[2],
        draw_codes(draw, [], draw.choice(draw.dtype, *BYTE_DTYPES, weights=(12, 1, 1), label="output_dtype")),
    ]


def draw_qlinear_matmul(draw: Draw) -> Call:
    shapes = draw_product_shapes(draw)
    scale_type = FLOAT16 if draw.opset >= 21 and draw.boolean(0.3, label="is_scale_float16") else FLOAT32
    return Call(
        _draw_quantized_inputs(draw, shapes, _draw_parameter_shapes(draw, *shapes), shapes[0][-1], scale_type)
    )


@operator(draw_qlinear_matmul, types=BYTE_DTYPES, cpu_fault=_find_matmul_fault)
def QLinearMatMul(
    a: Approx,
    a_scale: Approx,
    a_zero: Approx,
    b: Approx,
    b_scale: Approx,
    b_zero: Approx,
    scale: Approx,
    zero: Approx,
) -> Approx:
    return _requantize(
        MatMulInteger(a, b, a_zero, b_zero),
        _append_unit_axes(a_scale, 1),
        _append_unit_axes(b_scale, 0),
        scale,
        zero,
    )


def draw_conv_integer(draw: Draw) -> Call:
    spec, weight_type = draw_conv_spec(draw), _draw_weight_type(draw)
    x_zero = draw_codes(draw, [], draw.dtype) if draw.boolean(0.75, label="has_x_zero") else None
    w_zero = (
        draw_codes(
            draw,
            [spec.output_channels] if draw.boolean(0.2, label="is_w_zero_per_channel") else [],
            weight_type,
        )
        if draw.boolean(0.7, label="has_w_zero")
        else None
    )
    x, w = draw_codes(draw, spec.input_shape, draw.dtype), draw_codes(draw, spec.weight_shape, weight_type)
    return Call([x, w, x_zero, w_zero], spec.attributes)


@operator(draw_conv_integer, types=BYTE_DTYPES, cpu_fault=_find_empty_sum_fault)
def ConvInteger(
    x: Approx, w: Approx, x_zero: Approx | None = None, w_zero: Approx | None = None, **attributes: Any
) -> Approx:
    return Conv(_subtract_zero_point(x, x_zero), _subtract_zero_point(w, w_zero, w.ndim - 1), **attributes)


def draw_qlinear_conv(draw: Draw) -> Call:
    spec = draw_conv_spec(draw)
    channel_shape = (
        [spec.output_channels] if spec.output_channels and draw.boolean(0.4, label="is_per_channel") else []
    )
    inputs = _draw_quantized_inputs(
        draw,
        (spec.input_shape, spec.weight_shape),
        ([], channel_shape),
        math.prod(spec.weight_shape[1:]),
        FLOAT32,
    )
    if channel_shape and not draw.boolean(
        0.2, label="has_distinct_zero_points"
    ):  # as in models, and as most runtimes require
        inputs[5] = np.full(channel_shape, inputs[5][0])
    bias = (
        draw.tensor([spec.output_channels], INT32, make_bounded_ranges(-20_000, 20_000), label="bias")
        if draw.boolean(label="has_bias")
        else None
    )
    return Call([*inputs, bias], spec.attributes)


@operator(draw_qlinear_conv, types=BYTE_DTYPES, cpu_fault=_find_empty_sum_fault)
def QLinearConv(
    x: Approx,
    x_scale: Approx,
    x_zero: Approx,
    w: Approx,
    w_scale: Approx,
    w_zero: Approx,
    scale: Approx,
    zero: Approx,
    bias: Approx | None = None,
    **attributes: Any,
) -> Approx:
    sums = ConvInteger(x, w, x_zero, w_zero, **attributes)
    if bias is not None:
        sums += _append_unit_axes(bias, x.ndim - 2)
    return _requantize(sums, x_scale.reshape(), _append_unit_axes(w_scale, x.ndim - 2), scale, zero)


def draw_matmul_nbits(draw: Draw) -> Call:
    bits, block_size = (
        draw.choice(4, 8, 2, weights=(6, 2, 1), label="bits"),
        draw.choice(16, 32, 64, 128, weights=(4, 6, 1, 1), label="block_size"),
    )
    blocks = draw.integer(1, 5, label="blocks")
    inner_size = blocks * block_size - (
        draw.integer(1, block_size - 1, label="inner_size")
        if draw.boolean(0.25, label="has_inner_size")
        else 0
    )
    rows = [
        draw.dimension(max_size=6, label="rows")
        for _ in range(draw.choice(1, 2, 3, weights=(4, 4, 1), label="batch_rank"))
    ]
    columns = draw.dimension(empty=False, label="columns")
    if draw.scale > Scale.SMALL:
        rows, columns = (
            [draw.choice(1, draw_tile_dimension(draw, 64), weights=(1, 3), label="tiled_rows")],
            draw_tile_dimension(draw, 64),
        )
    packed = draw.tensor(
        [columns, blocks, block_size * bits // 8], UINT8, make_bounded_ranges(0, 255), label="packed"
    )
    zero_points = None
    if draw.boolean(0.45, label="has_packed_zero_points"):
        zero_points = draw.tensor(
            [columns, -(-blocks * bits // 8)], UINT8, make_bounded_ranges(0, 255), label="zero_points"
        )
    elif bits == 4 and draw.boolean(0.2, label="has_float_zero_points"):
        zero_points = draw.tensor(
            [columns, blocks], values=make_bounded_ranges(0, 2**bits - 1), label="float_zero_points"
        )
    has_g_idx = bits == 4 and inner_size % block_size == 0 and draw.boolean(0.08, label="has_g_idx")
    inputs = [
        draw.tensor([*rows, inner_size], values=SMALL_RANGES, label="A"),
        packed,
        draw.tensor(
            [columns, blocks],
            values=draw.choice(
                make_bounded_ranges(0.01, 0.1), make_bounded_ranges(-0.2, 0.2), label="scales.range"
            ),
            label="scales",
        ),
        zero_points,
        draw.tensor([inner_size], INT32, make_bounded_ranges(0, blocks - 1), label="g_idx")
        if has_g_idx
        else None,
        draw.tensor([columns], values=FACTOR_RANGES, label="bias")
        if draw.boolean(0.2, label="has_bias")
        else None,
    ]
    attributes = {"K": inner_size, "N": columns, "bits": bits, "block_size": block_size}
    return Call(
        inputs,
        attributes
        | {"accuracy_level": draw.choice(None, 0, 1, 4, weights=(10, 2, 1, 2), label="accuracy_level")},
    )


def _unpack_rows(packed: Approx, rows: int, bits: int, count: int, dtype: DType) -> Approx:
    """Returns the first `count` codes of each row. A byte holds its first code in the lowest bits."""
    numbers = (packed.value.reshape(rows, -1, 1) >> np.arange(0, 8, bits)) % 2**bits
    return Approx(numbers.reshape(rows, -1)[:, :count], np.nan if packed.error.any() else 0, dtype)


def _find_nbits_fault(invocation: NodeInvocation) -> str | None:
    if len(invocation.inputs) > 4 and invocation.inputs[3] is not None and invocation.inputs[4] is not None:
        return "ONNX Runtime CPU takes the wrong zero points under g_idx"
    return None


@operator(draw_matmul_nbits, domain=MICROSOFT, cpu_fault=_find_nbits_fault)
def MatMulNBits(
    a: Approx,
    packed: Approx,
    scales: Approx,
    zero_points: Approx | None = None,
    g_idx: Approx | None = None,
    bias: Approx | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Approx:
    if not packed.size:
        return add_bias(Approx.exact(np.zeros((*a.shape[:-1], N)), a.dtype), bias, 0)
    blocks = math.ceil(K / block_size)
    if zero_points is None:
        zero_points = Approx.exact(np.full((N, blocks), 2 ** (bits - 1)), a.dtype)
    elif zero_points.dtype == UINT8:
        zero_points = _unpack_rows(zero_points, N, bits, blocks, a.dtype)
    block = np.arange(K) // block_size if g_idx is None else g_idx.value[:K]
    scale, zero = (x.reshape(N, blocks)[:, block] for x in (scales, zero_points))
    weights = _unpack_rows(packed, N, bits, K, a.dtype) * scale - zero * scale
    if accuracy_level in _INPUT_PRECISION:
        a = a.add_rounding_error(0, _INPUT_PRECISION[accuracy_level] * np.abs(a.value).max(-1, keepdims=True))
    return add_bias(a @ weights.transpose(), bias, K)
