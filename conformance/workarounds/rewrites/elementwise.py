"""Rewrites of elementwise operators."""

import math
from functools import reduce

import numpy as np

from conformance.core.dtypes import FLOAT32, INT32, is_float
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite

# Above this, x² ± 1 rounds to x² in float32.
_LARGE_ARGUMENT = 4096.0
# 2π as a sum of terms. All but the last have 8 bits, so their products with a count below 2^16 are exact.
_TWO_PI_TERMS = (6.28125, 0.00193023681640625, 5.066394805908203e-06, 3.968374318722162e-09)
_MAX_MULTIPLIED_EXPONENT = 8


@rewrite("Asinh", "Acosh")
def avoid_square_overflow(b: Builder, x: Value) -> Value:
    """log(2|x|) for large arguments, whose square overflows."""
    wide = x.widen()
    magnitude = b.Abs(wide)
    is_large = b.Greater(magnitude, _LARGE_ARGUMENT)
    (small,) = b.repeat_source(b.Where(is_large, 1, wide))
    large = b.Log(b.Where(is_large, magnitude, 1)) + math.log(2)
    return b.Where(is_large, b.Where(b.Less(wide, 0), b.Neg(large), large), small).cast(x.dtype)


@rewrite("Sinh", "Cosh")
def avoid_exponential_overflow(b: Builder, x: Value) -> Value:
    """exp(|x| / 2)² / 2 for large arguments, whose exponential overflows."""
    wide = x.widen()
    is_large = b.Greater(b.Abs(wide), 20)
    (small,) = b.repeat_source(b.Where(is_large, 0, wide))
    root = b.Exp(b.Abs(wide) * 0.5)
    half = b.Where(b.Less(wide, 0), b.Neg(root), root) if b.source.op == "Sinh" else root
    return b.Where(is_large, half * 0.5 * root, small).cast(x.dtype)


@rewrite("Sin", "Cos", "Tan")
def reduce_angle(b: Builder, x: Value) -> Value:
    """The argument reduced to [-π, π], which is accurate up to |x| = 400,000."""
    angle = x.widen()
    require(angle.dtype == FLOAT32)
    period_count = b.Floor(angle * (0.5 / math.pi) + 0.5)
    for term in _TWO_PI_TERMS:
        angle = angle - period_count * term
    return b.repeat_source(angle)[0].cast(x.dtype)


@rewrite("Pow")
def multiply_out_power(b: Builder, x: Value, exponent: Value) -> Value:
    """Repeated Mul, for a constant integer exponent."""
    require(exponent.constant.size == 1 and exponent.rank <= x.rank)
    require((count := exponent.constant.item()) in range(1, _MAX_MULTIPLIED_EXPONENT + 1))
    return reduce(b.Mul, [x.widen()] * int(count)).cast(x.dtype)


@rewrite("Pow")
def compute_integer_power(b: Builder, x: Value, exponent: Value) -> Value:
    """Integer exponentiation by squaring."""
    require(x.dtype == exponent.dtype == INT32)
    # Only the bases -1, 0 and 1 do not overflow from exponent 32. For those, the exponent's parity decides.
    half = exponent / 2
    is_odd = b.Not(b.Equal(exponent, half * 2))
    result, square, remaining = b.Where(is_odd, x, 1), x, b.Where(b.Greater(half, 15), 15, half)
    for _ in range(4):
        square, half = square * square, remaining / 2
        result, remaining = b.Where(b.Equal(remaining, half * 2), result, result * square), half
    is_truncated = b.And(b.Less(exponent, 0), b.Not(b.Equal(x * x, 1)))
    return b.Where(is_truncated, 0, result)


@rewrite("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Where")
def broadcast_explicitly(b: Builder, *inputs: Value) -> list[Value]:
    """The operands expanded to their common shape, and given the same type."""
    shapes = {x.info.shape for x in inputs}
    require(len(shapes) > 1 or None in (inputs[0].info.shape or ()) or inputs[0].dtype != inputs[1].dtype)
    if b.source.op == "Pow" and is_float(inputs[0].dtype) and inputs[0].dtype != inputs[1].dtype:
        require(inputs[0].dtype == FLOAT32 and inputs[1].dtype.itemsize <= 4)
        inputs = (inputs[0], inputs[1].cast(FLOAT32))
    shape = b.Shape(reduce(lambda x, other: b.Expand(x, b.Shape(other)), inputs))
    return b.repeat_source(*(b.Expand(x, shape) for x in inputs))


@rewrite("Where")
def select_booleans_with_logic(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    """And, Or and Not."""
    require(x.dtype == np.dtype(bool))
    return b.Or(b.And(condition, x), b.And(b.Not(condition), y))


@rewrite("Sum", "Mean", "Max", "Min")
def split_into_binary_nodes(b: Builder, *inputs: Value) -> Value:
    """A chain of nodes with two inputs."""
    op = b.source.op
    if op in ("Max", "Min"):
        require(len(inputs) > 2)
        return reduce(getattr(b, op), inputs)
    total = reduce(b.Add, (x.widen() for x in inputs))
    return (total / len(inputs) if op == "Mean" else total).cast(inputs[0].dtype)
