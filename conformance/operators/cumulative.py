"""Cumulative sums and products."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, is_float
from conformance.operators.reduction import RangeSelector, get_factor_ranges, get_summand_ranges
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.formats import EPSILON
from conformance.rounding.functions import concatenate
from conformance.rounding.statistics import compute_product, mask_overflow
from conformance.rounding.summation import compute_summation_error
from conformance.sampling.draw import Call, Draw
from conformance.sampling.rows import STATISTICS_RANGES, draw_rows

_MAX_ROW_LENGTH = 5000  # simple kernels take quadratic time


def draw_cumulative(draw: Draw, get_ranges: RangeSelector) -> Call:
    rank = draw.rank(1, label="rank")
    axis = draw.axis(rank, label="axis")
    shape = draw_rows(draw, rank, [axis], max_row_length=_MAX_ROW_LENGTH)
    x = draw.tensor(shape, values=get_ranges(draw, shape[axis]), label="input")
    return Call(
        [x, np.array(axis, draw.choice(INT64, INT32, label="axis.dtype"))],
        {"exclusive": draw.flag(label="exclusive"), "reverse": draw.flag(label="reverse")},
    )


def _accumulate(
    scan: Callable[[Approx], Approx], identity: int, x: Approx, axis: Approx, exclusive: int, reverse: int
) -> Approx:
    """`scan` accumulates along axis 0, and `identity` is its result for no elements."""
    axis_index, step = axis.value.item(), -1 if reverse else 1
    rows = x.rearrange(lambda array: array.swapaxes(axis_index, 0))[::step]
    if exclusive:
        rows = concatenate([Approx.exact(np.full(rows[:1].shape, identity), x.dtype), rows[:-1]], 0)
    return scan(rows)[::step].rearrange(lambda array: array.swapaxes(axis_index, 0))


def _compute_cumulative_sum(x: Approx) -> Approx:
    value, error = x.value.cumsum(0, x.value.dtype), x.error.cumsum(0)
    magnitude = np.abs(x.value, dtype=FLOAT64).cumsum(0)
    if is_float(x.dtype):
        error = error + compute_summation_error(value, magnitude, x.shape[0], x.dtype)
    return mask_overflow(Approx(value, error, x.dtype), magnitude)


def _compute_cumulative_product(x: Approx) -> Approx:
    return compute_product(x, lambda function, array: function.accumulate(array, 0, array.dtype), x.shape[0])


@operator(partial(draw_cumulative, get_ranges=get_summand_ranges))
def CumSum(x: Approx, axis: Approx, *, exclusive: int = 0, reverse: int = 0) -> Approx:
    return _accumulate(_compute_cumulative_sum, 0, x, axis, exclusive, reverse)


@operator(partial(draw_cumulative, get_ranges=get_factor_ranges))
def CumProd(x: Approx, axis: Approx, *, exclusive: int = 0, reverse: int = 0) -> Approx:
    return _accumulate(_compute_cumulative_product, 1, x, axis, exclusive, reverse)


def draw_log_cum_sum_exp(draw: Draw) -> Call:
    rank = draw.rank(1, label="rank")
    axis = draw.axis(rank, label="axis") if draw.boolean(0.8, label="has_axis") else None
    return Call(
        [
            draw.tensor(
                draw_rows(draw, rank, [axis or 0], max_row_length=_MAX_ROW_LENGTH),
                values=STATISTICS_RANGES,
                label="input",
            )
        ],
        {"axis": axis},
    )


@operator(draw_log_cum_sum_exp)
def LogCumSumExp(x: Approx, *, axis: int = 0) -> Approx:
    """ONNX requires float32 accumulation. Each step may round the logarithm, and call `exp` and `log`."""
    value = np.logaddexp.accumulate(x.value, axis)
    propagated_error = np.logaddexp.accumulate(x.value + x.error, axis) - value if x.error.any() else 0
    length = x.shape[axis]
    rounding_steps = min(length, 2 * math.sqrt(length) + length / 8)
    return Approx(
        value, propagated_error + EPSILON[FLOAT32] * rounding_steps * (np.abs(value) + 8), x.dtype
    ).add_rounding_error()
