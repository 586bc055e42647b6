"""Quantisation operators in float32, for runtimes that lack or miscompute their 8-bit kernels."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT32, INT32, INT64
from conformance.workarounds.builder import Builder, TensorInfo, Value, require
from conformance.workarounds.registry import rewrite

_ROUNDING_OFFSET = 1.5 * 2**23  # a float32 sum with it has no fraction, for any addend up to 2^22
_MAX_EXACT_DEPTH = 256  # 256 products of 8-bit differences sum to less than 2^24


def _round_small_values(x: Value) -> Value:
    return x + _ROUNDING_OFFSET - _ROUNDING_OFFSET


@rewrite("Round")
def round_by_addition(b: Builder, x: Value) -> Value:
    """Add and Sub of a large constant."""
    wide = x.widen()
    require(wide.dtype == FLOAT32)
    offset = b.Where(b.Less(wide, 0), b.add_constant(np.array(-(2.0**23), FLOAT32)), 2.0**23)
    return b.Where(b.Less(b.Abs(wide), 2.0**23), wide + offset - offset, wide).cast(x.dtype)


@rewrite("DynamicQuantizeLinear")
def quantize_in_float32(b: Builder, x: Value) -> list[Value]:
    """Reductions and elementwise nodes in float32."""
    require(not x.is_empty)
    minimum, maximum = b.minimum(b.ReduceMin(x, keepdims=0), 0), b.maximum(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Greater(maximum, minimum), (maximum - minimum) / 255, 1)
    zero_point = _round_small_values(b.Clip(b.Neg(minimum) / scale, 0, 255))
    y = b.Clip(_round_small_values(x / scale) + zero_point, 0, 255)
    return [b.cast_exactly(y, np.dtype(np.uint8)), scale, b.cast_exactly(zero_point, np.dtype(np.uint8))]


@rewrite("MatMulInteger")
def multiply_in_float32(b: Builder, left: Value, right: Value, *zero_points: Value | None) -> Value:
    """MatMul in float32, in parts that are short enough to be exact."""
    require(left.rank > 1 and right.rank == 2 and (depth := right.get_static_dimension(0)))
    operands = [left.cast(FLOAT32), right.cast(FLOAT32)]
    for index, zero_point in enumerate(zero_points):
        if zero_point is not None:
            require(zero_point.rank <= index)  # a vector for the left operand has one value for each row
            operands[index] = operands[index] - zero_point.cast(FLOAT32)

    def multiply_part(start: int) -> Value:
        bounds = [start], [start + _MAX_EXACT_DEPTH]
        parts = [b.Slice(x, *bounds, [axis]) for x, axis in zip(operands, (-1, 0))]
        return b.MatMul(*(parts if depth > _MAX_EXACT_DEPTH else operands)).cast(INT32)

    return reduce(b.Add, map(multiply_part, range(0, depth, _MAX_EXACT_DEPTH)))


@rewrite("DequantizeLinear")
def expand_dequantization(
    b: Builder, x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, **attributes: Any
) -> Value:
    """Cast, Sub and Mul."""
    require(not any(attributes.values()) and x.dtype.kind in "iu")
    axis_count = x.rank - axis % x.rank - 1 if scale.rank and x.rank else 0

    def align_with_axis(parameter: Value) -> Value:
        return b.Reshape(parameter.cast(FLOAT32), [-1, *[1] * axis_count] if scale.rank and x.rank else [])

    centered = x.cast(FLOAT32) - align_with_axis(zero_point) if zero_point else x.cast(FLOAT32)
    return (centered * align_with_axis(scale)).cast(scale.dtype)


@rewrite("GatherBlockQuantized")
def gather_dequantized_blocks(
    b: Builder,
    x: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    bits: int = 4,
) -> Value:
    """DequantizeLinear, then Gather. The table takes its float size in memory."""
    require(x.dtype.name in ("int4", "uint4"))
    table = b.DequantizeLinear(x, scales, zero_points, axis=quantize_axis, block_size=block_size)
    axis = gather_axis % x.rank
    length, positions = x.get_static_dimension(axis), indices.cast(INT64)
    is_valid = b.And(b.Less(positions, length), b.Greater(positions, -length - 1))  # others give zeros
    rows = b.Gather(replace(table, info=TensorInfo(scales.dtype)), b.Where(is_valid, positions, 0), axis=axis)
    return b.Where(b.unsqueeze(is_valid, *range(indices.rank, indices.rank + x.rank - 1 - axis)), rows, 0)
