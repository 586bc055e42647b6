"""Element type conversions."""

from collections.abc import Callable
from functools import cache

import ml_dtypes
import numpy as np
from onnx import helper

from conformance.core.dtypes import (
    BFLOAT16,
    BOOL,
    EMULATED_FLOATS,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    GENERATED_DTYPES,
    INT4,
    INT32,
    INT64,
    UINT4,
    Array,
    DType,
    get_integer_range,
    is_float,
)
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.rounding.formats import MAX_FINITE, MIN_NORMAL
from conformance.sampling.draw import Call, Draw
from conformance.sampling.elements import inject_extremes, inject_values
from conformance.sampling.values import FULL_RANGES, Range, ValueRanges, make_bounded_ranges

# From the base-2 logarithm to the exponent. "nearest" rounds the value, whose midpoints are at 1.5 · 2ⁿ.
_EXPONENT_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "up": np.ceil,
    "down": np.floor,
    "nearest": lambda exponent: np.floor(exponent + np.log2(4 / 3) + 1e-12),
}
_COMMON_DTYPES = (FLOAT32, FLOAT16, INT32, INT64, BOOL)
_INPUT_RANGES = ValueRanges(
    (*FULL_RANGES.floats, Range("signed-magnitudes", 1e-8, 7e4, 3)),
    (*FULL_RANGES.integers, Range("signed-magnitudes", 1, 2**62, 3)),
)


@cache
def _get_castable_ranges(dtype: DType) -> ValueRanges:
    """Returns float ranges within the range of the integer `dtype`. A cast outside it is undefined."""
    low, high = get_integer_range(dtype)
    large = Range("signed-magnitudes" if low else "magnitudes", 0.1, 0.99 * high, 2)
    return ValueRanges((Range("ramp", 1, 97), Range("uniform", max(low, -9), 9, 3), large), ())


def _draw_source(draw: Draw) -> tuple[Array, DType]:
    target_dtype = draw.choice(
        *GENERATED_DTYPES,
        weights=[3 if dtype in _COMMON_DTYPES else 1 for dtype in GENERATED_DTYPES],
        label="to",
    )
    if draw.opset >= 21 and draw.boolean(0.12, label="is_four_bit"):
        four_bit_dtype = draw.choice(INT4, UINT4, label="four_bit_dtype")
        if draw.dtype.kind in "iu" and draw.boolean(label="is_to_four_bit"):
            return draw.tensor(
                draw.shape(label="integer_input.shape"), values=_INPUT_RANGES, label="integer_input"
            ), four_bit_dtype
        return draw.tensor(
            draw.shape(label="four_bit_input.shape"),
            four_bit_dtype,
            make_bounded_ranges(-8, 15),
            label="four_bit_input",
        ), target_dtype
    if is_float(draw.dtype) and target_dtype.kind in "iu":
        return draw.tensor(
            draw.shape(label="bounded_input.shape"),
            values=_get_castable_ranges(target_dtype),
            label="bounded_input",
        ), target_dtype
    x = inject_extremes(
        draw, draw.tensor(draw.shape(label="input.shape"), values=_INPUT_RANGES, label="input")
    )
    return inject_values(draw, x, (0,), 0.5) if target_dtype == BOOL else x, target_dtype


def _draw_cast(draw: Draw) -> Call:
    x, target_dtype = _draw_source(draw)
    return Call(
        [x],
        {
            "to": helper.np_dtype_to_tensor_dtype(target_dtype),
            "saturate": draw.optional(1, 0.1, label="saturate") if draw.opset >= 19 else None,
        },
    )


@operator(_draw_cast)
def Cast(x: Approx, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int = 24) -> Approx:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype == x.dtype or dtype not in EMULATED_FLOATS or dtype == BFLOAT16:
        return f.cast(x, dtype)
    x, min_value = x.with_dtype(FLOAT64), -MAX_FINITE[dtype]
    if dtype == FLOAT8_E8M0:  # unsigned powers of two
        round_exponent, min_value = _EXPONENT_ROUNDING[round_mode], MIN_NORMAL[dtype]
        x = x.map_monotonic(lambda value: np.exp2(round_exponent(np.log2(value))), 0)
    if dtype.name.endswith("uz") and opset < 24:  # the specification gives NaN, and ONNX's own code saturates
        x = x.mask_undefined(np.isinf(x.value))
    if saturate or ml_dtypes.finfo(dtype).bits == 4:
        x = x.map_monotonic(lambda value: np.clip(value, min_value, MAX_FINITE[dtype]))
    return f.cast(x, dtype).mask_undefined(~((x.value >= min_value) & (x.value <= MAX_FINITE[dtype])))


def _draw_cast_like(draw: Draw) -> Call:
    x, target_dtype = _draw_source(draw)
    return Call(
        [
            x,
            draw.tensor(
                draw.shape(0, 1, grow=False, label="target_type.shape"), target_dtype, label="target_type"
            ),
        ]
    )


@operator(_draw_cast_like)
def CastLike(x: Approx, like: Approx, *, saturate: int = 1, round_mode: str = "up", opset: int) -> Approx:
    to = helper.np_dtype_to_tensor_dtype(like.dtype)
    return Cast(x, to=to, saturate=saturate, round_mode=round_mode, opset=opset)


def _draw_bit_cast(draw: Draw) -> Call:
    target_dtype = draw.choice(
        *(dtype for dtype in GENERATED_DTYPES if dtype.itemsize == draw.dtype.itemsize and dtype != BOOL),
        label="to",
    )
    has_float_bits = is_float(target_dtype) and draw.boolean(0.8, label="has_float_bits")
    x = draw.tensor(
        draw.shape(label="input.shape"),
        target_dtype if has_float_bits else draw.dtype,
        _INPUT_RANGES,
        label="input",
    )
    return Call(
        [x if x.dtype == draw.dtype else x.view(draw.dtype)],
        {"to": helper.np_dtype_to_tensor_dtype(target_dtype)},
    )


@operator(_draw_bit_cast)
def BitCast(x: Approx, *, to: int) -> Approx:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    return Approx.from_array(np.asarray(x.value, x.dtype).view(dtype)).mask_undefined(x.error != 0)
