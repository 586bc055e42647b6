"""The operators that ONNX Runtime's quantiser and optimiser write around quantised tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched

import numpy as np

from conformance.core.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType, get_integer_range
from conformance.operators.activations import LeakyRelu
from conformance.operators.matrices import FACTOR_RANGES, draw_product_dimensions
from conformance.operators.quantization import DequantizeLinear, DynamicQuantizeLinear
from conformance.operators.quantized_products import BYTE_DTYPES, MatMulInteger, draw_codes
from conformance.operators.registry import MICROSOFT, operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.values import SMALL_RANGES, make_bounded_ranges

_SCALES = make_bounded_ranges(0.02, 0.08)
_MAX_CODE_DISTANCE = 255


def _draw_parameters(draw: Draw, dtype: DType, shape: Sequence[int] = ()) -> list[Array]:
    """Draws a scale and a zero point."""
    return [draw.tensor(shape, FLOAT32, _SCALES, label="scale"), draw_codes(draw, shape, dtype)]


def _draw_operands(draw: Draw, *shapes: Sequence[int]) -> list[Array]:
    """Draws the codes, scale and zero point of each operand."""
    return [
        x
        for shape in shapes
        for x in (draw_codes(draw, shape, draw.dtype), *_draw_parameters(draw, draw.dtype))
    ]


def _draw_output_parameters(draw: Draw, typical_scale: float) -> list[Array]:
    scale = draw.tensor(
        [], FLOAT32, make_bounded_ranges(typical_scale / 2, typical_scale * 2), label="Y_scale"
    )
    return [scale, draw_codes(draw, [], draw.dtype)]


def _quantize(real: Approx, scale: Approx, zero_point: Approx | None, dtype: DType) -> Approx:
    """Near a tie both adjacent codes are accepted, since kernels order these operations differently."""
    code = real / scale.reshape() + (0 if zero_point is None else zero_point.reshape().with_dtype(FLOAT32))
    code = code.add_rounding_error(2).map_monotonic(lambda y: np.rint(y).clip(*get_integer_range(dtype)))
    return Approx(np.nan_to_num(code.value), code.error, dtype)


def _map_codes(
    function: Callable[..., Approx], scale: Approx, zero: Approx | None, *operands: Approx
) -> Approx:
    """`operands` are the codes, scale and zero point of each argument of `function`.

    A kernel may scale the codes and the zero point separately, so each value is rounded at their magnitude.
    """
    arguments = (
        DequantizeLinear(x, x_scale, x_zero).add_rounding_error(
            0, 4 * x_scale.epsilon * _MAX_CODE_DISTANCE * abs(x_scale.value.item())
        )
        for x, x_scale, x_zero in batched(operands, 3)
    )
    return _quantize(function(*arguments), scale, zero, operands[0].dtype)


def _draw_map(draw: Draw, operand_count: int, typical_scale: float) -> Call:
    shape = draw.shape(empty=False, label="shape")
    shapes = [shape, draw.broadcastable_shape(shape, label="B")][:operand_count]
    return Call([*_draw_operands(draw, *shapes), *_draw_output_parameters(draw, typical_scale)])


def _register_map(
    name: str, function: Callable[..., Approx], operand_count: int, typical_scale: float
) -> None:
    generate = partial(_draw_map, operand_count=operand_count, typical_scale=typical_scale)

    @operator(generate, name, domain=MICROSOFT, types=BYTE_DTYPES)
    def define(*inputs: Approx) -> Approx:
        operands, (scale, *zero_point) = inputs[: 3 * operand_count], inputs[3 * operand_count :]
        return _map_codes(function, scale, next(iter(zero_point), None), *operands)


_register_map("QLinearAdd", Approx.__add__, 2, 0.1)
_register_map("QLinearMul", Approx.__mul__, 2, 0.4)
_register_map("QLinearSigmoid", f.sigmoid, 1, 1 / 128)


def _draw_leaky_relu(draw: Draw) -> Call:
    return Call(_draw_map(draw, 1, 0.05).inputs, {"alpha": draw.choice(None, 0.1, 0.5, label="alpha")})


@operator(_draw_leaky_relu, domain=MICROSOFT, types=BYTE_DTYPES)
def QLinearLeakyRelu(
    x: Approx,
    x_scale: Approx,
    x_zero: Approx,
    scale: Approx,
    zero: Approx | None = None,
    *,
    alpha: float = 0.01,
) -> Approx:
    return _map_codes(partial(LeakyRelu, alpha=alpha), scale, zero, x, x_scale, x_zero)


def _draw_global_pool(draw: Draw) -> Call:
    operands = _draw_operands(draw, draw.shape(3, 5, empty=False, label="shape"))
    return Call(
        [*operands, *_draw_output_parameters(draw, 0.05)], {"channels_last": draw.flag(label="layout") or 0}
    )


@operator(_draw_global_pool, domain=MICROSOFT, types=BYTE_DTYPES)
def QLinearGlobalAveragePool(
    x: Approx, x_scale: Approx, x_zero: Approx, scale: Approx, zero: Approx, *, channels_last: int = 0
) -> Approx:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return _map_codes(lambda values: values.mean(axes, True), scale, zero, x, x_scale, x_zero)


def _draw_concat(draw: Draw) -> Call:
    shape = draw.shape(1, empty=False, label="shape")
    axis, shapes = draw.axis(len(shape), label="axis"), [shape]
    for _ in range(draw.integer(1, 3, label="operands")):
        shapes.append(list(shape))
        shapes[-1][axis] = draw.integer(1, min(shape[axis], 4), label="length")
    return Call([*_draw_output_parameters(draw, 0.05), *_draw_operands(draw, *shapes)], {"axis": axis})


@operator(_draw_concat, domain=MICROSOFT, types=BYTE_DTYPES)
def QLinearConcat(scale: Approx, zero_point: Approx, *operands: Approx, axis: int) -> Approx:
    return _map_codes(lambda *parts: f.concatenate(parts, axis), scale, zero_point, *operands)


def _draw_linear(draw: Draw, max_batch_rank: int = 2) -> tuple[list[int], list[Array]]:
    """Returns the shape of the input, and the weights with their scale and zero point."""
    batch: list[int]
    if draw.scale == Scale.HUGE:
        inner_size = columns = draw.dimension(max_size=4, label="inner_size")
        batch, rows = [], draw.dimensions(1, label="rows")[0]
    else:
        batch, rows, inner_size, columns = draw_product_dimensions(draw, max_batch_rank)
    inner_size, columns = max(inner_size, 1), max(columns, 1)
    dtype = INT8 if draw.dtype == INT8 else draw.choice(INT8, UINT8, label="weight_dtype")
    parameters = _draw_parameters(draw, dtype, draw.choice([], [columns], label="parameter_shape"))
    return [*batch, rows, inner_size], [draw_codes(draw, [inner_size, columns], dtype), *parameters]


def _draw_bias(draw: Draw, weights: Array) -> Array | None:
    return draw.optional(
        draw.tensor(weights.shape[1:], FLOAT32, FACTOR_RANGES, label="bias"), label="has_bias"
    )


def _draw_integer_to_float(draw: Draw) -> Call:
    shape, (b, b_scale, b_zero) = _draw_linear(draw)
    a, a_scale, a_zero = _draw_operands(draw, shape)
    zero_points = (draw.optional(x, 0.8, label="has_zero_point") for x in (a_zero, b_zero))
    return Call([a, b, a_scale, b_scale, *zero_points, _draw_bias(draw, b)])


def _scale_sums(sums: Approx, a_scale: Approx, b_scale: Approx) -> Approx:
    factor = a_scale.reshape() * (b_scale.reshape() if b_scale.size == 1 else b_scale)
    return sums.with_dtype(factor.dtype).add_rounding_error() * factor


@operator(_draw_integer_to_float, domain=MICROSOFT, types=BYTE_DTYPES)
def MatMulIntegerToFloat(
    a: Approx,
    b: Approx,
    a_scale: Approx,
    b_scale: Approx,
    a_zero: Approx | None = None,
    b_zero: Approx | None = None,
    bias: Approx | None = None,
) -> Approx:
    product = _scale_sums(MatMulInteger(a, b, a_zero, b_zero), a_scale, b_scale)
    return product if bias is None else product + bias


def _draw_dynamic_product(draw: Draw) -> Call:
    shape, (b, b_scale, b_zero) = _draw_linear(draw)
    a = draw.tensor(shape, values=SMALL_RANGES, label="A")
    return Call([a, b, b_scale, draw.optional(b_zero, 0.8, label="has_zero_point"), _draw_bias(draw, b)])


@operator(_draw_dynamic_product, domain=MICROSOFT, types=[FLOAT32])
def DynamicQuantizeMatMul(
    a: Approx, b: Approx, b_scale: Approx, b_zero: Approx | None = None, bias: Approx | None = None
) -> Approx:
    codes, a_scale, a_zero = DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


def _draw_quantized_gemm(draw: Draw) -> Call:
    shape, (b, *b_parameters) = _draw_linear(draw, 0)
    attributes = {name: draw.flag(label=name) for name in ("transA", "transB")}
    c = draw.tensor(b.shape[1:], INT32, make_bounded_ranges(-20_000, 20_000), label="C")
    inputs = [
        *_draw_operands(draw, shape[::-1] if attributes["transA"] else shape),
        np.ascontiguousarray(b.T) if attributes["transB"] else b,
        *b_parameters,
        draw.optional(c, label="has_C"),
    ]
    if draw.boolean(0.7, label="is_output_quantized"):
        inputs += _draw_output_parameters(draw, math.sqrt(shape[-1]) / 2)
    return Call(inputs, {**attributes, "alpha": draw.choice(None, 0.5, label="alpha")})


@operator(_draw_quantized_gemm, domain=MICROSOFT, types=BYTE_DTYPES)
def QGemm(
    a: Approx,
    a_scale: Approx,
    a_zero: Approx,
    b: Approx,
    b_scale: Approx,
    b_zero: Approx,
    c: Approx | None = None,
    scale: Approx | None = None,
    zero: Approx | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Approx:
    sums = MatMulInteger(a.transpose() if transA else a, b.transpose() if transB else b, a_zero, b_zero)
    result = _scale_sums(sums if c is None else sums + c, a_scale, b_scale) * alpha
    return result if scale is None else _quantize(result, scale, zero, UINT8 if zero is None else zero.dtype)
