"""Arithmetic on broadcast operands."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, get_integer_range, is_float
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.rounding.formats import MIN_NORMAL
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.elements import draw_operand, inject_extremes, inject_values, make_binary_generator
from conformance.sampling.values import (
    FULL_RANGES,
    POSITIVE_RANGES,
    SMALL_RANGES,
    STRESS_RANGES,
    Range,
    ValueRanges,
    make_bounded_ranges,
)

_OPERAND_RANGES = ValueRanges(
    STRESS_RANGES.floats, (*FULL_RANGES.integers, Range("signed-magnitudes", 1, 2**62, 2))
)
_DIVISOR_RANGES = ValueRanges(
    (Range("ramp", 1, 97), Range("signed-magnitudes", 0.1, 10, 6), Range("signed-magnitudes", 1e-6, 1e6, 2)),
    (Range("ramp", 1, 97), Range("signed-magnitudes", 1, 12, 5), Range("signed-magnitudes", 1, 2**62, 3)),
)


def _keep_exact(result: Approx, a: Approx, b: Approx, is_unrounded: Callable[[], Array | bool]) -> Approx:
    """A correctly rounded operation is exact if its operands are, and its result is zero or a normal value.

    `is_unrounded` returns where float64 holds the true result.
    """
    if result.dtype not in FLOATS or a.error.all() or b.error.all():
        return result
    # These bits of a float64 are below the precision of the element type.
    low_bits = result.value.view(np.uint64) & np.uint64(result.epsilon * 2**52 - 1)
    if not (is_exact := low_bits == 0).any():
        return result
    is_exact &= (np.abs(result.value) >= MIN_NORMAL[result.dtype]) | (result.value == 0)
    is_exact &= (a.error == 0) & (b.error == 0) & is_unrounded()
    return Approx(result.value, np.where(is_exact, 0, result.error), result.dtype)


@operator(make_binary_generator(_OPERAND_RANGES))
def Add(a: Approx, b: Approx) -> Approx:
    total = a + b
    return _keep_exact(
        total, a, b, lambda: (total.value - a.value == b.value) & (total.value - b.value == a.value)
    )


@operator(make_binary_generator(_OPERAND_RANGES))
def Sub(a: Approx, b: Approx) -> Approx:
    return Add(a, -b) if is_float(a.dtype) else a - b


@operator(make_binary_generator(_OPERAND_RANGES))
def Mul(a: Approx, b: Approx) -> Approx:
    return _keep_exact(a * b, a, b, lambda: True)


def make_integer_result(value: Array, *operands: Approx) -> Approx:
    """Returns an integer result that is exact where `operands` are exact, and undefined elsewhere."""
    is_uncertain = reduce(np.logical_or, [x.error != 0 for x in operands])
    return Approx.exact(value, operands[0].dtype).mask_undefined(is_uncertain)


def _draw_division(draw: Draw) -> list[Array]:
    """Excludes integer division by zero and of the minimum by -1, both of which trap on a CPU."""
    shape = draw.shape(label="shape")
    a, b = (
        draw.tensor(draw.broadcastable_shape(shape, label="A.shape"), values=_OPERAND_RANGES, label="A"),
        draw.tensor(draw.broadcastable_shape(shape, label="B.shape"), values=_DIVISOR_RANGES, label="B"),
    )
    return [inject_extremes(draw, a), inject_extremes(draw, b)] if is_float(draw.dtype) else [a, b]


def _is_quotient_overflow(a: Array, b: Array) -> Array:
    return (a == get_integer_range(a.dtype)[0]) & (b == -1)


def _find_division_trap(invocation: NodeInvocation) -> str | None:
    a, b = invocation.inputs
    is_trap = a is not None and b is not None and a.dtype.kind == "i" and _is_quotient_overflow(a, b).any()
    return "it crashes on the minimum integer divided by -1" if is_trap else None


@operator(lambda draw: Call(_draw_division(draw)), cpu_fault=_find_division_trap)
def Div(a: Approx, b: Approx) -> Approx:
    if is_float(a.dtype):
        return a / b
    quotient = make_integer_result((a.value - np.fmod(a.value, b.value)) // b.value, a, b)
    return quotient.mask_undefined((b.value == 0) | _is_quotient_overflow(a.value, b.value))


def _draw_mod(draw: Draw) -> Call:
    requires_fmod = is_float(draw.dtype) and draw.opset < 28
    return Call(_draw_division(draw), {"fmod": 1 if requires_fmod else draw.flag(label="fmod")})


# The largest quotient for which the tolerance admits a - b * trunc(a / b), which cancels above it.
_MAX_DIRECT_QUOTIENT = 64


@operator(_draw_mod)
def Mod(a: Approx, b: Approx, *, fmod: int = 0) -> Approx:
    value = (np.fmod if fmod else np.mod)(a.value, b.value)
    if not is_float(a.dtype):
        return make_integer_result(value, a, b).mask_undefined(b.value == 0)
    dividend, divisor = np.abs(a.value), np.abs(b.value)
    inherited = a.error + b.error * (dividend / divisor + 1)
    error = inherited + 4 * a.epsilon * np.minimum(dividend, _MAX_DIRECT_QUOTIENT * divisor)
    remainder = np.fmod(dividend, divisor)
    may_wrap = (np.minimum(remainder, divisor - remainder) <= error) & ((remainder != 0) | (inherited != 0))
    return Approx(value, error + may_wrap * divisor, a.dtype).add_rounding_error()


def _draw_pow(draw: Draw) -> Call:
    """Negative bases get integer exponents. Integer results are exact in both their type and float64."""
    shape = draw.shape(label="shape")
    exponent_dtype = (
        draw.choice(*FLOATS, *INTEGERS, label="Y.dtype")
        if draw.opset >= 12 and draw.boolean(0.3, label="has_mixed_types")
        else draw.dtype
    )
    if is_float(exponent_dtype) and draw.boolean(
        0.45 if is_float(draw.dtype) else 0.2, label="has_fractional_exponent"
    ):
        base_ranges = POSITIVE_RANGES if is_float(draw.dtype) else make_bounded_ranges(0, 99)
        exponent_ranges = make_bounded_ranges(-3 if is_float(draw.dtype) else 0, 3)
    else:
        base_ranges = (
            draw.choice(SMALL_RANGES, STRESS_RANGES, weights=(3, 1), label="X.value_ranges")
            if is_float(draw.dtype)
            else SMALL_RANGES
        )
        max_exponent = draw.choice(
            3, 9, 16 if draw.dtype.itemsize == 8 or is_float(draw.dtype) else 5, label="Y.max"
        )
        integer_ranges = (
            Range(
                "integers",
                -max_exponent * (is_float(draw.dtype) and draw.boolean(label="has_negative_exponent")),
                max_exponent,
            ),
        )
        exponent_ranges = ValueRanges(integer_ranges, integer_ranges)
    base = draw.tensor(draw.broadcastable_shape(shape, label="X.shape"), values=base_ranges, label="X")
    exponent = draw.tensor(
        draw.broadcastable_shape(shape, label="Y.shape"), exponent_dtype, exponent_ranges, label="Y"
    )
    if draw.boolean(0.2, label="has_special_exponent"):  # kernels have fast paths for these exponents
        exponent = np.full(
            draw.choice((), (1,), label="special_exponent.shape"),
            draw.choice(2, 3, 1, 0, *[0.5] * (base_ranges is POSITIVE_RANGES), label="special_exponent"),
            exponent_dtype,
        )
    return Call(
        [
            inject_extremes(draw, inject_values(draw, base, (0, 1), 0.1)) if is_float(draw.dtype) else base,
            exponent,
        ]
    )


@operator(_draw_pow)
def Pow(base: Approx, exponent: Approx) -> Approx:
    if is_float(base.dtype):
        # Inherited from exp2(exponent * log2(|base|)). ONNX defines the sign and a base of zero.
        power = exponent.with_dtype(base.dtype) if is_float(exponent.dtype) else f.cast(exponent, base.dtype)
        value = np.float_power(base.value, power.value)
        zero_base_error = np.where(
            power.error < np.abs(power.value), base.error**power.value, power.error * np.inf
        )
        zero_base_error = np.where((base.error == 0) & (power.error == 0), 0, zero_base_error)
        # An adapter without infinities evaluates log2(0) as log2 of the minimum normal. Allow at most epsilon.
        zero_base_error = zero_base_error + np.minimum(MIN_NORMAL[base.dtype] ** power.value, base.epsilon)
        error = np.where(base.value == 0, zero_base_error, f.power(abs(base), power).error)
        # An infinite result is a pole or an overflow, and WGSL's formula has no value for an infinite operand.
        is_undefined = ~np.isfinite(value + base.value + power.value) | (
            (base.value < 0) & (exponent.error != 0)
        )
        return Approx(value, error, base.dtype).mask_undefined(is_undefined)
    count = exponent.value.astype(FLOAT64)
    is_natural = (count == np.floor(count)) & (count >= 0) & (count < 2**53)
    exact = make_integer_result(
        np.power(base.value, np.where(is_natural, count, 0).astype(base.dtype)), base, exponent
    )
    exact = exact.mask_undefined(
        np.abs(np.power(base.value.astype(FLOAT64), count)) > get_integer_range(base.dtype)[1]
    )
    return (
        exact
        if is_natural.all()
        else f.where(is_natural, exact, f.cast(Pow(f.cast(base, FLOAT32), exponent), base.dtype))
    )


def _draw_variadic(draw: Draw, values: ValueRanges) -> Call:
    """The input count can exceed a kernel's storage buffer limit. Inputs broadcast from opset 8."""
    shape = draw.shape(label="shape")
    max_count = (
        draw.choice(3, 9, 35, weights=(8, 2, 1), label="max_input_count") if draw.scale == Scale.SMALL else 3
    )
    count = draw.choice(
        2, 1, draw.integer(3, max_count, label="large_input_count"), weights=(4, 1, 4), label="input_count"
    )
    return Call(
        [
            draw_operand(draw, shape, values)
            if draw.opset >= 8
            else draw.tensor(shape, values=values, label="data")
            for _ in range(count)
        ]
    )


def _stack_operands(inputs: tuple[Approx, ...]) -> Approx:
    return f.combine(lambda arrays: np.stack(np.broadcast_arrays(*arrays)), inputs)


@operator(lambda draw: _draw_variadic(draw, STRESS_RANGES))
def Sum(*inputs: Approx) -> Approx:
    return _stack_operands(inputs).sum(0)


@operator(lambda draw: _draw_variadic(draw, STRESS_RANGES))
def Mean(*inputs: Approx) -> Approx:
    return _stack_operands(inputs).mean(0)


operator(lambda draw: _draw_variadic(draw, FULL_RANGES), "Max")(lambda *inputs: reduce(f.maximum, inputs))
operator(lambda draw: _draw_variadic(draw, FULL_RANGES), "Min")(lambda *inputs: reduce(f.minimum, inputs))


def _draw_clip(draw: Draw) -> Call:
    x = inject_extremes(draw, draw.tensor(draw.shape(label="input.shape"), values=FULL_RANGES, label="input"))
    bounds = np.sort(draw.tensor([2], values=FULL_RANGES, label="bounds"))
    if x.size and draw.boolean(label="has_bounds_from_input"):  # bounds within the range of x
        bounds = np.sort(np.nan_to_num(draw.random_generator(label="bound_indices").choice(x.ravel(), 2)))
    if draw.opset >= 13 and draw.boolean(
        0.1, label="has_inverted_bounds"
    ):  # ONNX defines the result for min > max
        bounds = bounds[::-1]
    low, high = (draw.optional(np.array(bound), 0.75, label="has_bound") for bound in bounds)
    if draw.opset >= 11:
        return Call([x, low, high])
    return Call(
        [x], {name: bound.item() for name, bound in (("min", low), ("max", high)) if bound is not None}
    )


@operator(_draw_clip)
def Clip(x: Approx, min: Approx | float | None = None, max: Approx | float | None = None) -> Approx:
    """`min` and `max` are attributes before opset 11. They default to the limits of the finite range."""
    if is_float(x.dtype):
        largest = float(np.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    if min is not None:
        x = f.maximum(x, x.make_constant(min).reshape())
    return x if max is None else f.minimum(x, x.make_constant(max).reshape())
