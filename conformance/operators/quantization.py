"""Linear quantisation."""

from typing import Any

import numpy as np
from onnx import helper

from conformance.core.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT4,
    INT8,
    INT16,
    INT32,
    UINT4,
    UINT8,
    UINT16,
    DType,
    get_integer_range,
    is_float,
)
from conformance.operators.casting import Cast
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw
from conformance.sampling.elements import make_float_ranges
from conformance.sampling.values import STRESS_RANGES, Range, ValueRanges, make_bounded_ranges

_SCALE_RANGES = make_float_ranges(
    Range("ramp", 1, 5), Range("uniform", 0.01, 2, 4), Range("magnitudes", 1e-3, 50, 2)
)
_CODE_RANGES = ValueRanges(
    (), (Range("ramp", 1, 97), Range("integers", -(2**31), 2**31 - 1, 6), Range("integers", -9, 9))
)


def _draw_code_type(draw: Draw, *extra_dtypes: DType) -> DType:
    dtypes = (UINT8, INT8, *extra_dtypes, *((INT4, UINT4, INT16, UINT16) if draw.opset >= 21 else ()))
    return draw.choice(
        *dtypes,
        weights=[3 if code_dtype in (UINT8, INT8) else 1 for code_dtype in dtypes],
        label="code_dtype",
    )


def _draw_granularity(draw: Draw) -> tuple[list[int], list[int], dict[str, Any]]:
    """The shapes of the input and of its scale, and the attributes that relate them."""
    granularity = draw.choice(
        *("tensor", "axis", "blocks")[: 1 + (draw.opset >= 13) + (draw.opset >= 21)], label="granularity"
    )
    shape = draw.shape(granularity != "tensor", label="shape")
    if granularity == "tensor":
        return shape, draw.choice([], [1], weights=(4, 1), label="scale.shape"), {}
    axis = draw.axis(len(shape), label="axis")
    attributes = {"axis": draw.optional(axis, label="has_axis") if axis == 1 else axis}
    if granularity == "axis":
        return shape, [shape[axis]], attributes
    block_size, blocks = draw.choice(2, 1, 3, 4, 16, 32, label="block_size"), list(shape)
    blocks[axis] = -(-shape[axis] // block_size)
    return shape, blocks, attributes | {"block_size": block_size if blocks != [1] else None}


def _broadcast_parameter(parameter: Approx, x: Approx, axis: int, block_size: int) -> Approx:
    """Reshapes or repeats a scale or zero point so that it broadcasts to `x`."""
    if parameter.size == 1 and parameter.ndim <= 1:
        return parameter.reshape()
    dimension = x.shape[axis]
    if not block_size:
        return parameter.reshape(dimension, *[1] * (x.ndim - 1 - axis % x.ndim))
    if parameter.shape[axis] != -(-dimension // block_size):
        raise ValueError(
            f"{parameter.shape[axis]} blocks of {block_size} do not cover a dimension of {dimension}"
        )
    return parameter.rearrange(
        lambda values: values.take(np.arange(dimension) // block_size, axis)
    ).broadcast_to(x.shape)


def _draw_quantize(draw: Draw) -> Call:
    shape, scale_shape, attributes = _draw_granularity(draw)
    code_dtype = _draw_code_type(draw)
    scale_type = (
        draw.choice(draw.dtype, *FLOATS, weights=(4, 1, 1), label="scale_type")
        if draw.opset >= 23
        else draw.dtype
        if draw.opset >= 19
        else FLOAT32
    )
    if draw.boolean(0.3, label="has_ties"):  # integers divided by powers of two give exact ties
        x = draw.tensor(shape, values=make_float_ranges(Range("integers", -40, 40)), label="input")
        scale = np.asarray(
            2.0 ** draw.tensor(scale_shape, INT32, make_bounded_ranges(1, 2), label="scale_exponent"),
            scale_type,
        )
    else:
        x, scale = (
            draw.tensor(shape, label="float_input"),
            draw.tensor(scale_shape, scale_type, _SCALE_RANGES, label="scale"),
        )
    if not 19 <= draw.opset < 23 and draw.boolean(0.06, label="is_input_int32"):
        x = draw.tensor(shape, INT32, make_bounded_ranges(-1000, 1000), label="int32_input")
    zero_point = None
    if draw.boolean(0.75, label="has_zero_point") or (code_dtype != UINT8 and draw.opset < 21):
        zero_point = draw.tensor(scale_shape, code_dtype, _CODE_RANGES, label="zero_point")
    if draw.opset >= 21 and (
        draw.boolean(0.2, label="has_output_dtype") or (zero_point is None and code_dtype != UINT8)
    ):
        attributes["output_dtype"] = helper.np_dtype_to_tensor_dtype(code_dtype)
    if draw.opset >= 23:
        attributes["precision"] = draw.optional(
            helper.np_dtype_to_tensor_dtype(FLOAT32), 0.2, label="has_precision"
        )
    return Call([x, scale, zero_point], attributes)


def _quantize(x: Approx, scale: Approx, zero_point: Approx, dtype: DType) -> Approx:
    """Dividing by a power of two is exact on any adapter, so a tie must then round to even."""
    exact = (np.frexp(scale.value)[0] == 0.5) & (x.error == 0) & (scale.error == 0)
    quotient = x / scale
    steps = f.where(exact, Approx.exact(quotient.value, x.dtype), quotient).map_monotonic(np.rint)
    code = Approx(steps.value + zero_point.value.astype(FLOAT64), steps.error + zero_point.error, FLOAT64)
    saturated = code.map_monotonic(lambda value: np.clip(value, *get_integer_range(dtype)))
    return Approx(np.nan_to_num(saturated.value).astype(dtype), saturated.error + 0 * code.error, dtype)


@operator(_draw_quantize, types=FLOATS)
def QuantizeLinear(
    x: Approx,
    scale: Approx,
    zero_point: Approx | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Approx:
    if zero_point is None:
        zero_point = Approx.exact(0, helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else UINT8)
    compute_dtype = helper.tensor_dtype_to_np_dtype(precision) if precision else scale.dtype
    compute_dtype = compute_dtype if is_float(compute_dtype) else FLOAT32
    scale, zero_point = (
        _broadcast_parameter(parameter, x, axis, block_size) for parameter in (scale, zero_point)
    )
    x, scale = f.cast(x, compute_dtype), f.cast(scale, compute_dtype)
    if is_float(zero_point.dtype):
        code = x / scale + f.cast(zero_point, compute_dtype)
        return Cast(code, to=helper.np_dtype_to_tensor_dtype(zero_point.dtype), saturate=saturate)
    return _quantize(x, scale, zero_point, zero_point.dtype)


def _draw_dequantize(draw: Draw) -> Call:
    shape, scale_shape, attributes = _draw_granularity(draw)
    code_dtype = _draw_code_type(draw, INT32)
    scale_type = draw.dtype if draw.opset >= 19 else FLOAT32
    if draw.opset >= 23:
        attributes["output_dtype"] = draw.optional(
            helper.np_dtype_to_tensor_dtype(draw.choice(scale_type, *FLOATS, label="output_dtype")),
            0.3,
            label="has_output_dtype",
        )
    may_overflow = code_dtype == INT32 and scale_type == FLOAT16
    x, scale = (
        draw.tensor(
            shape,
            code_dtype,
            make_bounded_ranges(-9999, 9999) if may_overflow else _CODE_RANGES,
            label="input",
        ),
        draw.tensor(scale_shape, scale_type, _SCALE_RANGES, label="scale"),
    )
    return Call(
        [
            x,
            scale,
            None
            if code_dtype == INT32
            else draw.optional(
                draw.tensor(scale_shape, code_dtype, _CODE_RANGES, label="zero_point"),
                0.7,
                label="has_zero_point",
            ),
        ],
        attributes,
    )


@operator(_draw_dequantize, types=FLOATS)
def DequantizeLinear(
    x: Approx,
    scale: Approx,
    zero_point: Approx | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Approx:
    """A kernel may convert the code and the zero point before it subtracts them."""
    dtype = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else scale.dtype
    steps = f.cast(x, dtype)
    if zero_point is not None:
        steps = steps - f.cast(_broadcast_parameter(zero_point, x, axis, block_size), dtype)
    return steps * f.cast(_broadcast_parameter(scale, x, axis, block_size), dtype)


_ACTIVATION_RANGES = make_float_ranges(*STRESS_RANGES.floats, Range("integers", 0, 0, 0.7))


@operator(
    lambda draw: Call(
        [draw.tensor(draw.shape(label="shape"), values=_ACTIVATION_RANGES, label="input")], outputs=3
    )
)
def DynamicQuantizeLinear(x: Approx) -> tuple[Approx, Approx, Approx]:
    with_zero = f.concatenate([x.reshape(-1), x.make_constant(np.zeros(1))], 0)
    negative_range, positive_range = (-with_zero).max(), with_zero.max()
    scale = f.where(
        f.compare(np.equal, negative_range, -positive_range),
        x.make_constant(1),
        (negative_range + positive_range) / 255,
    )
    zero_point = _quantize(negative_range, scale, Approx.exact(0, UINT8), UINT8)
    return _quantize(x, scale, zero_point, UINT8), scale, zero_point
