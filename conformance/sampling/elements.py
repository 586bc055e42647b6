"""Values and shapes for elementwise operators."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from conformance.core.dtypes import Array, DType, get_integer_range, is_float
from conformance.sampling.draw import Call, Draw
from conformance.sampling.values import Range, ValueRanges

NON_FINITE_VALUES = (math.nan, math.inf, -math.inf)


def make_float_ranges(*ranges: Range) -> ValueRanges:
    return ValueRanges(ranges, (Range("integers", -9, 9),))


def inject_values(
    draw: Draw, x: Array, values: Sequence[float], probability: float, *, label: str = "special_values"
) -> Array:
    """With `probability`, replaces about a third of the elements of `x` by members of `values`."""
    if not draw.boolean(probability, label=f"{label}.is_injected"):
        return x
    random = draw.random_generator(label=f"{label}.seed")
    return np.where(random.random(x.shape) < 0.35, random.choice(np.array(values, x.dtype), x.shape), x)


def inject_extremes(draw: Draw, x: Array, probability: float = 0.04) -> Array:
    """With `probability`, injects zeros, and NaN and infinities or an integer dtype's limits."""
    extremes = (*NON_FINITE_VALUES, 0.0, -0.0) if is_float(x.dtype) else (*get_integer_range(x.dtype), 0)
    return inject_values(draw, x, extremes, probability, label="extremes")


def draw_operand(draw: Draw, shape: Sequence[int], values: ValueRanges, dtype: DType | None = None) -> Array:
    operand_shape = draw.broadcastable_shape(shape, label="operand.shape")
    return inject_extremes(draw, draw.tensor(operand_shape, dtype, values, label="operand"), 0.03)


def make_unary_generator(
    values: ValueRanges, *breakpoints: float, **attributes: Sequence[float | str]
) -> Callable[[Draw], Call]:
    """`breakpoints` separate the function's pieces. Each attribute is omitted or takes one of its options."""

    def draw_call(draw: Draw) -> Call:
        x = draw.tensor(draw.shape(label="shape"), values=values, label="x")
        if is_float(draw.dtype):
            x = inject_extremes(draw, inject_values(draw, x, (0.0, *breakpoints), 0.15))
        return Call(
            [x], {name: draw.choice(None, *options, label=name) for name, options in attributes.items()}
        )

    return draw_call


def make_binary_generator(values: ValueRanges) -> Callable[[Draw], Call]:
    def draw_call(draw: Draw) -> Call:
        shape = draw.shape(label="shape")
        return Call([draw_operand(draw, shape, values) for _ in range(2)])

    return draw_call
