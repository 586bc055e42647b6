"""Elementwise unary functions. Where WGSL inherits a function's accuracy from a formula, that formula is used."""

import math
from collections.abc import Callable

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, Array, is_float
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw
from conformance.sampling.elements import (
    NON_FINITE_VALUES,
    inject_values,
    make_float_ranges,
    make_unary_generator,
)
from conformance.sampling.values import FULL_RANGES, Range, ValueRanges

_UNIT = Range("uniform", -1, 1, 5)
_NORMAL = Range("normal", -6, 6, 6)
_SMALL = Range("signed-magnitudes", 1e-20, 0.5, 2)
_WIDE = Range("signed-magnitudes", 0.01, 1e5, 3)
_HUGE = Range("signed-magnitudes", 1, 1e38, 2)
_ABOVE_ONE = (Range("uniform", 1, 9, 4), Range("uniform", 1, 1.01), Range("magnitudes", 1, 1e5, 2))

_REAL_RANGES = make_float_ranges(
    Range("ramp", 1, 97), _NORMAL, _UNIT, _SMALL, _WIDE, _HUGE, Range("uniform", -120, 120, 2)
)
_EXPONENT_RANGES = make_float_ranges(
    Range("ramp", 1, 9),
    _NORMAL,
    _UNIT,
    _SMALL,
    Range("uniform", -12, 12, 2),
    Range("uniform", -110, 90, 2),
    Range("uniform", 87, 89.4),
)
_UNIT_RANGES = make_float_ranges(
    _UNIT, _SMALL, Range("uniform", 0.98, 1), Range("uniform", -1, -0.98), Range("uniform", -1.2, 1.2, 0.3)
)
_POSITIVE_RANGES = make_float_ranges(
    *_ABOVE_ONE,
    Range("uniform", 0.01, 2, 5),
    Range("magnitudes", 1e-37, 1e38, 3),
    Range("uniform", -1, 9, 0.5),
)
_ROUNDING_RANGES = make_float_ranges(_NORMAL, _UNIT, _SMALL, _HUGE, Range("signed-magnitudes", 100, 2**25, 3))
_TIES = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 0.49999997, 1022.5, 3.0, -3.0)
_SIGNED_RANGES = ValueRanges(_REAL_RANGES.floats, FULL_RANGES.integers)


operator(make_unary_generator(_SIGNED_RANGES), "Abs")(lambda x: abs(x))
operator(make_unary_generator(_SIGNED_RANGES), "Neg")(lambda x: -x)
operator(make_unary_generator(_SIGNED_RANGES), "Sign")(lambda x: x.map_monotonic(np.sign))
operator(make_unary_generator(_ROUNDING_RANGES, *_TIES), "Floor")(lambda x: x.map_monotonic(np.floor))
operator(make_unary_generator(_ROUNDING_RANGES, *_TIES), "Ceil")(lambda x: x.map_monotonic(np.ceil))
operator(make_unary_generator(_REAL_RANGES), "Reciprocal")(lambda x: 1 / x)
operator(make_unary_generator(_POSITIVE_RANGES, 1), "Sqrt")(f.sqrt)
operator(make_unary_generator(_EXPONENT_RANGES), "Exp")(f.exp)
operator(make_unary_generator(_POSITIVE_RANGES, 1), "Log")(f.log)
operator(make_unary_generator(_REAL_RANGES, math.pi, -math.pi / 2), "Sin")(f.sin)
operator(make_unary_generator(_REAL_RANGES, math.pi, -math.pi / 2), "Cos")(f.cos)
operator(make_unary_generator(_REAL_RANGES, math.pi), "Tan")(lambda x: f.sin(x) / f.cos(x))
operator(make_unary_generator(_REAL_RANGES), "Tanh")(f.tanh)
operator(make_unary_generator(_EXPONENT_RANGES), "Sinh")(lambda x: (f.exp(x) - f.exp(-x)) * 0.5)
operator(make_unary_generator(_EXPONENT_RANGES), "Cosh")(lambda x: (f.exp(x) + f.exp(-x)) * 0.5)
operator(make_unary_generator(_UNIT_RANGES, 1, -1), "Atanh")(lambda x: f.log((1 + x) / (1 - x)) * 0.5)


@operator(
    lambda draw: Call(
        [
            inject_values(
                draw, draw.tensor(draw.shape(label="X.shape"), values=_ROUNDING_RANGES, label="X"), _TIES, 0.6
            )
        ]
    )
)
def Round(x: Approx) -> Approx:
    return x.map_monotonic(np.rint)


@operator(make_unary_generator(_REAL_RANGES), types=FLOATS)
def Erf(x: Approx) -> Approx:
    """Opset 9 also allows integer inputs, which no runtime implements."""
    return f.cast(f.erf(x if is_float(x.dtype) else f.cast(x, FLOAT32)), x.dtype)


@operator(make_unary_generator(_EXPONENT_RANGES))
def Expm1(x: Approx) -> Approx:
    """The tolerance admits exp(x) - 1 where the result is not near zero."""
    return x.map_monotonic(np.expm1).add_rounding_error(16 + 2 * np.maximum(x.value, 0))


@operator(make_unary_generator(make_float_ranges(_UNIT, _SMALL, *_POSITIVE_RANGES.floats), -1))
def Log1p(x: Approx) -> Approx:
    """The tolerance admits log(1 + x) where the result is not near zero."""
    return x.map_monotonic(np.log1p, -1).add_rounding_error(24)


def _get_atan_ulps(x: Approx) -> int:
    return 5 if x.dtype == FLOAT16 else 4096


@operator(make_unary_generator(_REAL_RANGES, 1, -1))
def Atan(x: Approx) -> Approx:
    return x.map_monotonic(np.arctan).add_rounding_error(_get_atan_ulps(x))


def _compute_inverse_trigonometric(
    function: Callable[[Array], Array], x: Approx, float32_error: float
) -> Approx:
    """The worse of an absolute bound, and atan2 of x and sqrt(1 - x²), which adds 3 ULP to that of atan2."""
    result = x.add_rounding_error().map_monotonic(function, -1, 1)
    inherited = (_get_atan_ulps(x) + 3) * x.epsilon * np.abs(result.value)
    return result.add_rounding_error(
        0, np.maximum(inherited, 3.91e-3 if x.dtype == FLOAT16 else float32_error)
    )


@operator(make_unary_generator(_UNIT_RANGES, 1, -1))
def Asin(x: Approx) -> Approx:
    return _compute_inverse_trigonometric(np.arcsin, x, 6.81e-5)


@operator(make_unary_generator(_UNIT_RANGES, 1, -1))
def Acos(x: Approx) -> Approx:
    return _compute_inverse_trigonometric(np.arccos, x, 6.77e-5)


@operator(make_unary_generator(_REAL_RANGES))
def Asinh(x: Approx) -> Approx:
    """WGSL's formula cancels for negative `x`. The tolerance admits a loss of at most half of the digits."""
    root = f.sqrt(x * x + 1)
    cancellation_error = np.fmin(f.log(x + root).error, x.epsilon**0.5)
    return Approx(np.arcsinh(x.value), np.maximum(f.log(abs(x) + root).error, cancellation_error), x.dtype)


@operator(
    make_unary_generator(
        make_float_ranges(*_ABOVE_ONE, Range("magnitudes", 1, 1e38), Range("uniform", -3, 9, 0.3)), 1
    )
)
def Acosh(x: Approx) -> Approx:
    return f.log(x + f.sqrt(x * x - 1)).mask_undefined(x.value < 1)


def _draw_non_finite_input(draw: Draw) -> Array:
    return inject_values(
        draw,
        draw.tensor(draw.shape(label="X.shape"), values=_REAL_RANGES, label="X"),
        (*NON_FINITE_VALUES, -math.nan, 65504),
        0.8,
    )


@operator(lambda draw: Call([_draw_non_finite_input(draw)]))
def IsNaN(x: Approx) -> Approx:
    return Approx(np.isnan(x.value), 0 * x.error, BOOL)


@operator(
    lambda draw: Call(
        [_draw_non_finite_input(draw)],
        {
            "detect_negative": draw.flag(label="detect_negative"),
            "detect_positive": draw.flag(label="detect_positive"),
        },
    )
)
def IsInf(x: Approx, *, detect_negative: int = 1, detect_positive: int = 1) -> Approx:
    is_detected = np.where(x.value < 0, detect_negative, detect_positive) != 0
    return Approx(np.isinf(x.value.astype(x.dtype)) & is_detected, 0 * x.error, BOOL)
