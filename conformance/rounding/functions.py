"""Functions of `Approx` values, with the accuracy that the WGSL specification requires of each builtin."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import (
    BOOL,
    EMULATED_FLOATS,
    FLOAT16,
    FLOAT64,
    Array,
    DType,
    get_integer_range,
    is_float,
)
from conformance.rounding.approx import Approx, Axes, Operand
from conformance.rounding.formats import (
    MAX_FINITE,
    MIN_NORMAL,
    compute_gap,
    get_finite_magnitude,
    is_all_finite,
)

_TANH_ABSOLUTE_ERROR = 1e-5


def _get_exp_ulps(x: Approx) -> Array:
    """WGSL's bound for `exp` and `exp2`."""
    return (1 if x.dtype == FLOAT16 else 3) + 2 * get_finite_magnitude(x.value)


def exp(x: Approx) -> Approx:
    value = np.exp(x.value)
    error = np.exp(x.value + x.error) - value  # by convexity, larger than the downward error
    if not is_all_finite(error):
        error = np.where(x.value == math.inf, 0 * x.error, error)
    return Approx(value, error, x.dtype).add_rounding_error(_get_exp_ulps(x))


def _apply_logarithm(function: Callable[[Array], Array], x: Approx) -> Approx:
    is_near_one = (x.value + x.error >= 0.5) & (x.value - x.error <= 2)
    absolute = 2.0**-7 if x.dtype == FLOAT16 else 2.0**-21
    return x.map_monotonic(function, 0).add_rounding_error(3, is_near_one * absolute)


def log(x: Approx) -> Approx:
    return _apply_logarithm(np.log, x)


def power(base: Approx, exponent: Operand) -> Approx:
    """Inherited from exp2(exponent * log2(base)), for a positive `base`."""
    product = _apply_logarithm(np.log2, base) * exponent
    return product.map_monotonic(np.exp2).add_rounding_error(_get_exp_ulps(product))


def sqrt(x: Approx) -> Approx:
    """Inherited from 1 / inverseSqrt(x)."""
    return x.map_monotonic(np.sqrt, 0).add_rounding_error(4.5)


def inverse_sqrt(x: Approx) -> Approx:
    """Kernels commonly divide by `sqrt`, so this has the error of both."""
    return x.map_monotonic(lambda v: 1 / np.sqrt(v), 0).add_rounding_error(7)


def _apply_periodic(function: Callable[[Array], Array], x: Approx) -> Approx:
    """WGSL's bound for [-π, π] applies to every argument, since ONNX defines the result."""
    return Approx(function(x.value), x.error + (2.0**-7 if x.dtype == FLOAT16 else 2.0**-11), x.dtype)


def sin(x: Approx) -> Approx:
    return _apply_periodic(np.sin, x)


def cos(x: Approx) -> Approx:
    return _apply_periodic(np.cos, x)


def tanh(x: Approx) -> Approx:
    """The worse of an absolute 1e-5 and sinh / cosh, in which the error of `exp` cancels as the result nears ±1."""
    result = x.map_monotonic(np.tanh)
    inherited = x.epsilon * (5 * np.abs(result.value) + 2 * _get_exp_ulps(x) * (1 - result.value**2))
    return result.add_rounding_error(0, np.maximum(inherited, _TANH_ABSOLUTE_ERROR))


def sigmoid(x: Approx) -> Approx:
    """The tolerance admits 1 / (1 + exp(-x)), and 1 - sigmoid(-x), which kernels use for negative `x`."""
    return x.map_monotonic(lambda v: 1 / (1 + np.exp(-v))).add_rounding_error(2, 5 * x.epsilon)


def erf(x: Approx) -> Approx:
    """WGSL has no `erf`. The tolerance admits 1 - polynomial * exp(-x²), which kernels use."""
    value = np.fromiter(map(math.erf, x.value.ravel().tolist()), FLOAT64, x.size).reshape(x.shape)
    max_slope = 2 / math.sqrt(math.pi) * np.exp(-np.square(np.maximum(np.abs(x.value) - x.error, 0)))
    result = Approx(value, max_slope * x.error, x.dtype)
    return result.add_rounding_error(2, x.epsilon * (2 + 14 * (1 - np.abs(value))))


def maximum(a: Approx, b: Operand) -> Approx:
    b = a.make_constant(b)
    return _select_extreme(np.maximum(a.value, b.value), a, b)


def minimum(a: Approx, b: Operand) -> Approx:
    b = a.make_constant(b)
    return _select_extreme(np.minimum(a.value, b.value), a, b)


def _select_extreme(value: Array, a: Approx, b: Approx) -> Approx:
    """An operand's error counts only to the extent that it could make that operand the result."""
    error: Any = np.zeros(np.shape(value))
    inexact = [x for x in (a, b) if x.error.any()]
    for x in inexact:
        error = np.maximum(error, np.where(x.error == 0, 0, x.error - compute_gap(value, x.value)))
    if len(inexact) == 2 and is_float(a.dtype):  # of two subnormals, WGSL may return either
        are_subnormal = np.maximum(np.abs(a.value), np.abs(b.value)) < MIN_NORMAL[a.dtype]
        error = np.maximum(error, np.where(are_subnormal, compute_gap(a.value, b.value), 0))
    return Approx(value, error, a.dtype)


def compare(predicate: Callable[[Array, Array], Array], a: Approx, b: Operand) -> Approx:
    """Returns booleans whose error is 1 where the operands' errors could invert them."""
    b = a.make_constant(b)
    error = a.error + b.error
    if error.any():
        error = ((error > 0) & (np.abs(np.subtract(a.value, b.value, dtype=FLOAT64)) <= error)) + 0 * error
    return Approx(predicate(a.value, b.value), error, BOOL)


def where(condition: Approx | Array, a: Approx, b: Operand) -> Approx:
    b = a.make_constant(b)
    mask = condition.value if isinstance(condition, Approx) else condition
    error = np.where(mask, a.error, b.error)
    if isinstance(condition, Approx) and condition.error.any():
        spanning_error = compute_gap(a.value, b.value) + np.maximum(a.error, b.error)
        error = np.where(condition.error == 0, error, spanning_error + 0 * condition.error)
    return Approx(np.where(mask, a.value, b.value), error, a.dtype)


def combine(join: Callable[[list[Array]], Array], parts: Sequence[Approx]) -> Approx:
    """`Approx.rearrange` for several tensors, as with `np.concatenate` or `np.stack`."""
    return Approx(join([x.value for x in parts]), join([x.error for x in parts]), parts[0].dtype)


def concatenate(parts: Sequence[Approx], axis: int) -> Approx:
    return combine(lambda arrays: np.concatenate(arrays, axis), parts)


def cast(x: Approx, dtype: DType) -> Approx:
    """A float is truncated toward zero to make an integer, and the result is undefined out of range."""
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return compare(np.not_equal, x, 0)
    if dtype in EMULATED_FLOATS:  # ONNX defines the rounding: to nearest, ties to even
        limit = MAX_FINITE[dtype]
        rounded = x.with_dtype(FLOAT64).map_monotonic(
            lambda v: np.where(np.abs(v) > limit, v, v.astype(dtype).astype(FLOAT64))
        )
        return rounded.with_dtype(dtype)
    if is_float(dtype):
        result = x.with_dtype(dtype)
        magnitude = np.abs(result.value)
        is_exact = (result.value.astype(dtype) == result.value) & (x.error == 0)
        if is_float(x.dtype):
            is_exact &= (magnitude >= MIN_NORMAL[dtype]) | (magnitude == 0)
        else:
            is_exact &= magnitude < 2.0**53
        return result if is_exact.all() else where(is_exact, result, result.add_rounding_error())
    if not is_float(x.dtype):
        return Approx(x.value.astype(np.int64).astype(dtype), x.error, dtype)
    truncated, (low, high) = x.map_monotonic(np.trunc), get_integer_range(dtype)
    is_in_range = (np.trunc(x.value - x.error) >= low) & (x.value + x.error < high + 1)
    value = np.where(is_in_range, truncated.value, 0).astype(dtype)
    return Approx(value, truncated.error, dtype).mask_undefined(~is_in_range)


def limit_probability_error(probabilities: Approx, is_defined: Array) -> Approx:
    """However large the error of defined logits is, their softmax is in [0, 1]."""
    limit = np.maximum(probabilities.value, 1 - probabilities.value) + 8 * probabilities.epsilon
    error = np.where(is_defined, np.fmin(probabilities.error, limit), np.nan)
    return Approx(probabilities.value, error, probabilities.dtype)


def softmax(x: Approx, axis: Axes) -> Approx:
    """The result is invariant to a shift, so subtracting the maximum adds no error.

    An element of `x` may overflow to minus infinity, as a masked logit does, unless it is its row's maximum.
    """
    if x.size == 0:
        return x
    row_max = x.max(axis, keepdims=True).mask_overflow()
    exponentials = exp(x - Approx.exact(row_max.value, x.dtype))
    result = (exponentials / exponentials.sum(axis, keepdims=True)).add_rounding_error()
    is_defined = np.isfinite(row_max.value + row_max.error)
    return (
        result if is_defined.all() and result.error.max() < 1 else limit_probability_error(result, is_defined)
    )
