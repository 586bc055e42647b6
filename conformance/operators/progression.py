"""Range."""

import math
from fractions import Fraction

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, INT16, INT64, is_float
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding import functions as f
from conformance.sampling.draw import Call, Draw


def _draw_range(draw: Draw) -> Call:
    """`limit` is exactly on a step or halfway between two, so that rounding cannot change the count."""
    count, sign = draw.dimensions(1, label="count")[0], draw.choice(1, -1, label="sign")
    start: float = draw.integer(-20, 20, label="start")
    if is_float(draw.dtype):
        count = min(count, 200 if draw.dtype == FLOAT16 else 2**20)
        delta = draw.choice(1, 2, 0.25, 1.5, *(0.3, 7.7) * (count <= 200), label="delta")
        shortfall = 0 if delta % 0.25 == 0 and not draw.boolean(label="is_between_steps") else delta / 2
    else:
        count = min(count, 4000) if draw.dtype == INT16 else count
        delta = draw.choice(1, 2, 3, 7, *[2**32 + 1] * (draw.dtype == INT64), label="integer_delta")
        start += (
            0
            if draw.dtype == INT16
            else draw.choice(0, 2**24 + 1, -(2**30), *[2**40] * (draw.dtype == INT64), label="start_offset")
        )
        shortfall = draw.integer(0, min(int(delta), 7) - 1, label="shortfall")
    span = -3 * delta if draw.boolean(0.05, label="is_empty") else count * delta - shortfall
    return Call([np.array(value, draw.dtype) for value in (start, start + sign * span, sign * delta)])


@operator(_draw_range)
def Range(start: Approx, limit: Approx, delta: Approx, *, stash_type: int = 1) -> Approx:
    first, last, step = (x.value.item() for x in (start, limit, delta))
    count = math.ceil((last - first) / step if is_float(start.dtype) else Fraction(last - first, step))
    index = np.arange(max(count, 0))
    if not is_float(start.dtype):
        return start.reshape() + delta.reshape() * index
    values = start.reshape().with_dtype(FLOAT32) + delta.reshape().with_dtype(FLOAT32) * index
    if (values.value.astype(FLOAT32) != values.value).any():  # the ONNX function body accumulates `delta`
        values = values.add_rounding_error(0, values.epsilon / 2 * np.cumsum(np.abs(values.value)))
    return f.cast(values, start.dtype)
