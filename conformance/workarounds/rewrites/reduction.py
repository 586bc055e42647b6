"""Rewrites of reductions and Softmax."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from conformance.core.dtypes import is_float
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite

_MAX_POOL_TAPS = 12


def _get_axes(
    x: Value, axes_input: Value | None, axes: Sequence[int], noop_with_empty_axes: int
) -> list[int]:
    if axes_input is not None and not axes_input.is_empty:
        axes = axes_input.constant.tolist()
    return [axis % x.rank for axis in axes] or ([] if noop_with_empty_axes else list(range(x.rank)))


@rewrite("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def expand_composite_reduction(
    b: Builder,
    x: Value,
    axes_input: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """ReduceSum between elementwise nodes."""
    op, wide = b.source.op, x.widen()
    require(is_float(x.dtype))

    def reduce_over_axes(reduction: str, values: Value, keep: int = keepdims) -> Value:
        if axes_input is not None and axes_input.info.constant is None and not axes_input.is_empty:
            attributes = {"keepdims": keep, "noop_with_empty_axes": noop_with_empty_axes}
            return b.add_single_output_node(reduction, values, axes_input, **attributes)
        reduced_axes = _get_axes(x, axes_input, axes, noop_with_empty_axes)
        return b.apply_with_axes(reduction, values, reduced_axes, keepdims=keep)

    if op == "ReduceLogSumExp":
        # Clamping the shift keeps an infinite maximum from giving NaN.
        limit = np.finfo(wide.dtype).max
        shift = b.minimum(b.maximum(reduce_over_axes("ReduceMax", wide, 1), -limit), limit)
        result = b.Log(reduce_over_axes("ReduceSum", b.Exp(wide - shift)))
        return (result + reduce_over_axes("ReduceSum", shift)).cast(x.dtype)
    terms = {"ReduceL1": b.Abs(wide), "ReduceLogSum": wide}.get(op) or wide * wide
    total = reduce_over_axes("ReduceSum", terms)
    return ({"ReduceL2": b.Sqrt(total), "ReduceLogSum": b.Log(total)}.get(op) or total).cast(x.dtype)


@rewrite("GlobalMaxPool", "GlobalAveragePool")
def replace_global_pool_with_reduction(b: Builder, x: Value) -> Value:
    """A reduction over the spatial axes."""
    op = "ReduceMax" if b.source.op == "GlobalMaxPool" else "ReduceMean"
    return b.apply_with_axes(op, x.widen(), range(2, x.rank)).cast(x.dtype)


@rewrite("MaxPool")
def replace_max_pool_with_comparisons(
    b: Builder, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any
) -> Value:
    """Maxima of shifted Gathers, along one axis at a time."""
    rank = len(kernel_shape)
    require(not ceil_mode and attributes.get("auto_pad", "NOTSET") == "NOTSET" and is_float(x.dtype))
    require(set(attributes.get("dilations", [1])) == {1} and sum(kernel_shape) <= _MAX_POOL_TAPS)
    pads, strides, y = attributes.get("pads", [0] * 2 * rank), attributes.get("strides", [1] * rank), x
    for index, (size, stride) in enumerate(zip(kernel_shape, strides)):
        length = x.get_dimension(2 + index)
        starts = b.Range(-pads[index], length + (pads[rank + index] - size + 1), stride)
        # A tap in the padding reads the nearest element, which is in the same window.
        taps = (b.minimum(b.maximum(starts + offset, 0), length - 1) for offset in range(size))
        y = reduce(b.maximum, [b.Gather(y, each, axis=2 + index) for each in taps])
    return y


@rewrite("ArgMax", "ArgMin")
def add_leading_axis(b: Builder, x: Value, *, axis: int = 0, **attributes: int) -> Value:
    """The same operator with a leading axis of size 1."""
    return b.squeeze(b.repeat_source(b.unsqueeze(x, 0), axis=axis % x.rank + 1, **attributes)[0], 0)


@rewrite("Softmax", "LogSoftmax")
def expand_softmax(b: Builder, x: Value, *, axis: int | None = None) -> Value:
    """ReduceMax, Exp and ReduceSum."""
    if b.opset >= 13:
        axes = [(-1 if axis is None else axis) % x.rank]
    else:  # the input is coerced to two dimensions
        axes = list(range((1 if axis is None else axis) % x.rank, x.rank))
    wide = x.widen()
    shifted = wide - b.apply_with_axes("ReduceMax", wide, axes)
    total = b.apply_with_axes("ReduceSum", exponentials := b.Exp(shifted), axes)
    return (exponentials / total if b.source.op == "Softmax" else shifted - b.Log(total)).cast(x.dtype)
