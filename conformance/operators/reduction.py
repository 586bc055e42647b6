"""The Reduce operators, ArgMax, ArgMin and global pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from conformance.core.dtypes import FLOAT16, FLOAT32, FLOATS, INT64, Array, get_integer_range, is_float
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.candidates import AmbiguousApprox
from conformance.rounding.functions import cast, log, sqrt
from conformance.rounding.statistics import (
    compute_product,
    compute_shifted_log_sum,
    compute_squares,
    compute_sum,
    find_first_extreme,
    find_possible_extremes,
    mask_overflow,
)
from conformance.sampling.draw import Call, Draw, as_int64
from conformance.sampling.rows import STATISTICS_RANGES, TIE_RANGES, draw_rows
from conformance.sampling.values import FULL_RANGES, POSITIVE_RANGES, STRESS_RANGES, Range, ValueRanges

Axes = tuple[int, ...]
# Returns the value ranges for rows of a given length.
RangeSelector = Callable[[Draw, int], ValueRanges]

_RAMP, _SMALL_INTEGERS = Range("ramp", 1, 97), Range("integers", -9, 9, 3)
_SUMMANDS = ValueRanges(STRESS_RANGES.floats, (_RAMP, _SMALL_INTEGERS, Range("integers", -300, 300, 2)))
_WIDE_SUMMANDS = ValueRanges((), (*_SUMMANDS.integers, Range("integers", -(2**36), 2**36, 4)))
_WIDE_SQUARE_OPERANDS = ValueRanges((), (*_SUMMANDS.integers, Range("integers", -(2**19), 2**19, 4)))
_SHORT_ROW_FACTORS = ValueRanges(
    (
        Range("ramp", 1, 5),
        Range("normal", -3, 3, 5),
        Range("integers", -2, 2),
        Range("signed-magnitudes", 0.01, 100, 2),
    ),
    (Range("ramp", 1, 5), Range("integers", -5, 5, 2), Range("signed-magnitudes", 1, 5, 3)),
)
_WIDE_FACTORS = ValueRanges((), (*_SHORT_ROW_FACTORS.integers, Range("signed-magnitudes", 9, 2**15, 6)))
_MEDIUM_ROW_FACTORS = ValueRanges(
    (Range("uniform", 0.95, 1.05), Range("signed-magnitudes", 0.97, 1.03)),
    (Range("signed-magnitudes", 1, 1), Range("integers", -1, 1, 0.3)),
)
_LONG_ROW_FACTORS = ValueRanges((Range("signed-magnitudes", 0.997, 1.003),), _MEDIUM_ROW_FACTORS.integers)


def get_summand_ranges(draw: Draw, length: int) -> ValueRanges:
    """The ranges keep integer sums from overflowing, which ONNX leaves undefined."""
    return _WIDE_SUMMANDS if draw.dtype.itemsize == 8 else _SUMMANDS


def get_factor_ranges(draw: Draw, length: int) -> ValueRanges:
    if length > 12:
        return _MEDIUM_ROW_FACTORS if length <= 500 else _LONG_ROW_FACTORS
    return _WIDE_FACTORS if draw.dtype.itemsize == 8 and length <= 3 else _SHORT_ROW_FACTORS


def _get_square_operand_ranges(draw: Draw, length: int) -> ValueRanges:
    return _WIDE_SQUARE_OPERANDS if draw.dtype.itemsize == 8 else _SUMMANDS


def draw_reduce(draw: Draw, get_ranges: RangeSelector, axes_input_since: int) -> Call:
    rank, as_input = draw.rank(label="rank"), draw.opset >= axes_input_since
    axes = (
        draw.axes(rank, 1, negative=draw.opset >= 11, label="axes")
        if rank and not draw.boolean(0.25, label="omits_axes")
        else []
    )
    noop = (
        draw.choice(None, 1, 0, weights=(2, 1 if axes else 3, 0.5), label="noop_with_empty_axes")
        if as_input
        else None
    )
    reduced = axes if axes or noop else range(rank)
    shape = draw_rows(draw, rank, reduced)
    x = draw.tensor(shape, values=get_ranges(draw, math.prod(shape[axis] for axis in reduced)), label="data")
    attributes = {
        "keepdims": draw.choice(None, 0, 1, weights=(2, 3, 1), label="keepdims"),
        "noop_with_empty_axes": noop,
    }
    if as_input:
        return Call([x, as_int64(axes) if axes or draw.boolean(label="has_empty_axes") else None], attributes)
    return Call([x], {**attributes, "axes": axes or None})


def _register_reduction(
    get_ranges: RangeSelector, axes_input_since: int = 18, **options: Any
) -> Callable[[Callable[[Approx, Axes], Approx]], Any]:
    """Returns a decorator that registers a Reduce operator, given its definition for keepdims=1."""

    def register(reduce: Callable[[Approx, Axes], Approx]) -> Any:
        @operator(
            partial(draw_reduce, get_ranges=get_ranges, axes_input_since=axes_input_since),
            reduce.__name__,
            **options,
        )
        def define(
            x: Approx,
            axes_input: Approx | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Approx:
            axis_list = axes if axes_input is None else axes_input.value.reshape(-1).tolist()
            reduced_axes = normalize_axis_tuple(
                axis_list if axis_list or noop_with_empty_axes else range(x.ndim), x.ndim, None, True
            )
            reduced_axes = tuple(set(reduced_axes))
            result = reduce(x, reduced_axes)
            return result if keepdims else result.rearrange(lambda array: array.squeeze(reduced_axes))

        return reduce

    return register


def _get_row_length(x: Approx, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _apply_as_float(x: Approx, function: Callable[[Approx], Approx]) -> Approx:
    """Applies `function` to integers in float32, and truncates the result."""
    return function(x) if is_float(x.dtype) else cast(function(cast(x, FLOAT32)), x.dtype)


@_register_reduction(get_summand_ranges, 13)
def ReduceSum(x: Approx, axes: Axes) -> Approx:
    return compute_sum(x, axes)


@_register_reduction(get_summand_ranges)
def ReduceMean(x: Approx, axes: Axes) -> Approx:
    sums, length = compute_sum(x, axes), _get_row_length(x, axes)
    if is_float(x.dtype):
        return (sums / length).add_rounding_error()
    divisor = np.array(max(length, 1), x.dtype)
    quotient = (sums.value - np.fmod(sums.value, divisor)) // divisor
    return Approx(quotient, np.ceil(sums.error / length), x.dtype)


@_register_reduction(get_summand_ranges)
def ReduceL1(x: Approx, axes: Axes) -> Approx:
    return compute_sum(abs(x), axes)


@_register_reduction(_get_square_operand_ranges)
def ReduceSumSquare(x: Approx, axes: Axes) -> Approx:
    return compute_sum(compute_squares(x), axes)


def compute_norm(x: Approx, axes: Axes, p: float, *, uses_pow: bool = False) -> Approx:
    """Powers must not overflow float16, so the tolerance admits it only for the rounding of a tree sum."""
    magnitudes = abs(x).with_dtype(FLOAT32)
    if not uses_pow:
        result = (
            compute_sum(magnitudes, axes) if p == 1 else sqrt(compute_sum(compute_squares(magnitudes), axes))
        )
    else:
        powers = mask_overflow(compute_power(magnitudes, p), magnitudes.value**p)
        result = compute_power(compute_sum(powers, axes), 1 / p)
    return result.with_dtype(x.dtype).add_rounding_error(
        0 if x.dtype == FLOAT32 else 6 + math.log2(max(_get_row_length(x, axes), 1)) / p
    )


def compute_power(x: Approx, exponent: float) -> Approx:
    """As accurate as exp2(exponent * log2(x))."""
    logarithm = np.abs(np.log2(np.where(x.value > 0, x.value, 1)))
    return x.map_monotonic(lambda value: value**exponent, 0).add_rounding_error(
        3 + abs(exponent) * ((6 if x.dtype == FLOAT16 else 3) + 5 * logarithm)
    )


@_register_reduction(_get_square_operand_ranges)
def ReduceL2(x: Approx, axes: Axes) -> Approx:
    return _apply_as_float(x, lambda floats: compute_norm(floats, axes, 2))


# Runtimes differ on integer inputs, and opset 28 removes them.
@_register_reduction(lambda draw, length: POSITIVE_RANGES, types=FLOATS)
def ReduceLogSum(x: Approx, axes: Axes) -> Approx:
    return _apply_as_float(x, lambda floats: log(compute_sum(floats, axes)))


def _find_exp_overflow_fault(invocation: NodeInvocation) -> str | None:
    x, axes, *_ = (*invocation.inputs, None)
    reduces_nothing = invocation.attributes.get("noop_with_empty_axes") and (axes is None or axes.size == 0)
    by_function_body = invocation.opset >= (18 if x is None or x.dtype == FLOAT16 else 28)
    if (reduces_nothing or by_function_body) and (x is None or (np.abs(x) > 80).any()):
        return "it computes exp(x) without subtracting the maximum, which overflows"
    return None


@_register_reduction(lambda draw, length: STATISTICS_RANGES, types=FLOATS, cpu_fault=_find_exp_overflow_fault)
def ReduceLogSumExp(x: Approx, axes: Axes) -> Approx:
    return _apply_as_float(x, lambda floats: Approx.__add__(*compute_shifted_log_sum(floats, axes)))


@_register_reduction(get_factor_ranges)
def ReduceProd(x: Approx, axes: Axes) -> Approx:
    def fold(function: np.ufunc, array: Array) -> Array:
        return np.asarray(function.reduce(array, axes, array.dtype, keepdims=True))

    return compute_product(x, fold, _get_row_length(x, axes))


def _reverse_order(x: Approx) -> Approx:
    """Applies an order-reversing bijection of the element type."""
    return -x if is_float(x.dtype) else Approx(~x.value, x.error, x.dtype)


@_register_reduction(lambda draw, length: FULL_RANGES)
def ReduceMax(x: Approx, axes: Axes) -> Approx:
    if x.size:
        return x.max(axes, True)
    lowest = -math.inf if is_float(x.dtype) else get_integer_range(x.dtype)[0]
    return Approx.exact(x.value.max(axes, keepdims=True, initial=lowest), x.dtype)


@_register_reduction(lambda draw, length: FULL_RANGES)
def ReduceMin(x: Approx, axes: Axes) -> Approx:
    return _reverse_order(ReduceMax(_reverse_order(x), axes))


def draw_global_pool(draw: Draw, values: ValueRanges = STRESS_RANGES) -> Call:
    rank = draw.choice(4, 3, 5, 6, weights=(6, 2, 2, 0.3), label="rank")
    images, channels, *dimensions = draw_rows(draw, rank, range(2, rank), empty=False)
    return Call([draw.tensor([images, channels or 1, *dimensions], values=values, label="X")])


def _get_spatial_axes(x: Approx) -> Axes:
    return tuple(range(2, x.ndim))


@operator(draw_global_pool)
def GlobalAveragePool(x: Approx) -> Approx:
    return ReduceMean(x, _get_spatial_axes(x))


@operator(partial(draw_global_pool, values=FULL_RANGES))
def GlobalMaxPool(x: Approx) -> Approx:
    return ReduceMax(x, _get_spatial_axes(x))


@operator(lambda draw: Call(draw_global_pool(draw).inputs, {"p": draw.choice(None, 1, 2, 3, 4, label="p")}))
def GlobalLpPool(x: Approx, *, p: float = 2) -> Approx:
    return compute_norm(x, _get_spatial_axes(x), p, uses_pow=True)


def draw_arg(draw: Draw) -> Call:
    rank = draw.rank(1, label="rank")
    axis = (
        draw.axis(rank, negative=draw.opset >= 11, label="axis")
        if draw.boolean(0.85, label="has_axis")
        else None
    )
    x = draw.tensor(draw_rows(draw, rank, [axis or 0], empty=False), values=TIE_RANGES, label="data")
    last = draw.flag(label="select_last_index") if draw.opset >= 12 else None
    return Call(
        [x], {"axis": axis, "keepdims": draw.choice(None, 0, 1, label="keepdims"), "select_last_index": last}
    )


def _register_arg(name: str, largest: bool) -> None:
    @operator(draw_arg, name)
    def define(x: Approx, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Approx:
        rows = x.rearrange(lambda array: np.moveaxis(array, axis, -1))
        step = -1 if select_last_index else 1
        index, is_uncertain = find_first_extreme(rows[..., ::step], largest)
        result = Approx.exact(x.shape[axis] - 1 - index if select_last_index else index, INT64)
        result = result.rearrange(lambda array: np.expand_dims(array, axis)) if keepdims else result
        if not is_uncertain.any():
            return result
        is_possible = find_possible_extremes(rows[..., ::step], largest)[..., ::step].reshape(result.size, -1)
        row_indices, candidates = np.nonzero(is_possible)
        result = result.mask_undefined(~is_possible.any(-1).reshape(result.shape))
        return AmbiguousApprox(result, row_indices, Approx.exact(candidates, INT64))


_register_arg("ArgMax", True)
_register_arg("ArgMin", False)
