"""Slicing, splitting and padding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from conformance.core.dtypes import BOOL, INT64, Array, DType, get_integer_range
from conformance.operators.registry import operator
from conformance.operators.shaping import to_integers
from conformance.rounding import Approx
from conformance.rounding.functions import where
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.indices import draw_index_dtype, draw_optional_axes
from conformance.sampling.values import FULL_RANGES


def _normalize_axes(axes: Approx | Sequence[int] | None, rank: int) -> Sequence[int]:
    return range(rank) if axes is None else normalize_axis_tuple(to_integers(axes), rank)


def _draw_bounds(draw: Draw, dimension: int, step: int, dtype: DType) -> tuple[int, int]:
    """Draws `start` and `end` of a usually non-empty slice, in any of their equivalent encodings."""
    min_index, max_index = get_integer_range(dtype)
    first = (
        draw.integer(0, max(dimension - 1, 0), label="first") if draw.boolean(0.6, label="has_first") else 0
    )
    stop = dimension - (
        draw.integer(0, max(dimension - first - 1, 0), label="stop")
        if draw.boolean(0.6, label="has_stop")
        else 0
    )
    if draw.boolean(0.08, label="is_empty"):
        first, stop = draw.choice((first, first), (stop, first), label="empty_bounds")
    bounds = []
    for bound in (first, stop) if step > 0 else (stop - 1, first - 1):
        if bound < 0:
            bound = draw.choice(-dimension - 1, -dimension - 5, min_index, label="bound")
        elif bound >= dimension:  # runtimes read the maximum integer as "to the end" for either sign of step
            bound = draw.choice(
                dimension, dimension + 5, max_index if step > 0 else dimension + 1, label="upper_bound"
            )
        elif draw.boolean(0.35, label="is_bound_negative"):
            bound -= dimension
        bounds.append(bound)
    if draw.boolean(0.1, label="is_start_clamped"):  # a start that has to be clamped
        bounds[0] = (
            draw.choice(-dimension - 2, min_index, label="start_below")
            if step > 0
            else draw.choice(dimension, dimension + 2, max_index, label="start_above")
        )
    return bounds[0], bounds[1]


def draw_slice(draw: Draw) -> Call:
    x = draw.tensor(draw.shape(1, label="shape"), values=FULL_RANGES, label="input")
    axes = (
        draw.axes(x.ndim, 1, negative=draw.opset >= 11, label="axes")
        if draw.boolean(0.7, label="has_axes")
        else None
    )
    selected_axes = range(x.ndim) if axes is None else axes
    dtype, has_steps = (
        draw_index_dtype(draw) if draw.opset >= 10 else INT64,
        draw.opset >= 10 and draw.boolean(0.75, label="has_steps"),
    )
    steps = [
        draw.choice(1, -1, 2, -2, 3, -3, 7, weights=(5, 5, 3, 3, 1, 1, 0.5), label="steps")
        if has_steps
        else 1
        for _ in selected_axes
    ]
    starts, ends = zip(
        *(_draw_bounds(draw, x.shape[axis], step, dtype) for axis, step in zip(selected_axes, steps))
    )
    if draw.opset < 10:
        return Call([x], {"starts": list(starts), "ends": list(ends), "axes": axes})
    parameters = starts, ends, axes, steps if has_steps else None
    return Call([x, *(None if values is None else np.array(values, dtype) for values in parameters)])


@operator(draw_slice)
def Slice(
    x: Approx,
    starts: Approx | Sequence[int],
    ends: Approx | Sequence[int],
    axes: Approx | Sequence[int] | None = None,
    steps: Approx | None = None,
) -> Approx:
    count = len(to_integers(starts))
    selected_axes = _normalize_axes(range(count) if axes is None else axes, x.ndim)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        selected_axes, to_integers(starts), to_integers(ends), to_integers(steps or [1] * count), strict=True
    ):
        dimension = x.shape[axis]
        last = dimension if step > 0 else dimension - 1
        start = max(min(start + dimension * (start < 0), last), 0)
        end = max(min(end + dimension * (end < 0), last), 0 if step > 0 else -1)
        key[axis] = slice(start, None if end < 0 else end, step)
    return x[tuple(key)]


def draw_split(draw: Draw) -> Call:
    shape = draw.shape(1, label="shape")
    axis = draw.optional(
        draw.axis(len(shape), negative=draw.opset >= 11, label="axis"), 0.8, label="has_axis"
    )
    has_many_outputs = draw.scale == Scale.SMALL and draw.boolean(
        0.15, label="has_many_outputs"
    )  # more than a shader has binding slots
    count, dimension = (
        draw.integer(1, 20, label="count")
        if has_many_outputs
        else draw.choice(1, 2, 3, 4, weights=(1, 5, 3, 2), label="small_count"),
        shape[axis or 0],
    )
    if draw.scale == Scale.SMALL and dimension:
        dimension += count - 1
    sizes = None
    if draw.boolean(0.6, label="has_split"):
        cuts = sorted(draw.integers(count - 1, 0, dimension, label="cuts"))
        sizes = [end - start for start, end in pairwise([0, *cuts, dimension])]
    else:
        part_size = max(-(-dimension // count), 1)
        dimension = part_size * count - (
            draw.integer(0, min(part_size, count) - 1, label="dimension") if draw.opset >= 18 else 0
        )
    shape[axis or 0] = dimension
    x = draw.tensor(shape, values=FULL_RANGES, label="input")
    if draw.opset < 13:
        return Call([x], {"axis": axis, "split": sizes}, count)
    attributes = {"axis": axis, "num_outputs": count if sizes is None and draw.opset >= 18 else None}
    return Call([x, None if sizes is None else as_int64(sizes)], attributes, count)


@operator(draw_split)
def Split(
    x: Approx,
    split: Approx | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Approx]:
    dimension = x.shape[axis]
    if split is not None:
        sizes = to_integers(split)
    elif num_outputs is None:
        sizes = [dimension // outputs] * outputs
    else:
        sizes = np.diff(
            np.minimum(np.arange(num_outputs + 1) * -(-dimension // num_outputs), dimension)
        ).tolist()
    if sum(sizes) != dimension or min(sizes) < 0:
        raise ValueError(f"split sizes {sizes} do not sum to dimension {dimension}")
    leading = [slice(None)] * (axis % x.ndim)
    return [x[(*leading, slice(start, end))] for start, end in pairwise(np.cumsum([0, *sizes]))]


def _draw_axis_pads(draw: Draw, dimension: int, mode: str | None, max_padding: int) -> list[int]:
    """Draws the begin and end pads of an axis. Modes that repeat data are never cropped to nothing."""
    repeats = mode not in (None, "constant")
    if repeats and not dimension:
        return [0, 0]
    crops = []
    for _ in range(2):
        crops.append(
            draw.integer(0, min(dimension - repeats, 3), label="crop")
            if draw.boolean(0.12, label="has_crop")
            else 0
        )
        dimension -= crops[-1]
    max_padding = (
        min(max_padding, dimension - 1) if mode == "reflect" else max_padding
    )  # runtimes reject a second reflection
    return [-crop or draw.integer(0, max_padding, label="pad") for crop in crops]


def draw_pad(draw: Draw) -> Call:
    shape = draw.shape(1, label="shape")
    x = draw.tensor(shape, values=FULL_RANGES, label="input")
    mode = draw.choice(
        None, "constant", "reflect", "edge", *["wrap"] * (draw.opset >= 19 and x.size > 0), label="mode"
    )
    axes = draw_optional_axes(draw, x.ndim, 1) if draw.opset >= 18 else None
    axis_pads = []
    for axis in range(x.ndim) if axes is None else axes:
        dimension, max_padding = shape[axis], draw.choice(2, 0, 7, weights=(5, 2, 2), label="max_padding")
        shape[axis] += 2 * max_padding
        axis_pads.append(
            _draw_axis_pads(
                draw,
                dimension,
                mode,
                max_padding if draw.is_within_size_limit(*(max(s, 1) for s in shape)) else 0,
            )
        )
        shape[axis] = dimension + sum(axis_pads[-1])
    pads = [pair[end] for end in (0, 1) for pair in axis_pads]
    if draw.opset < 11:
        return Call([x], {"mode": mode, "pads": pads, "value": draw.choice(None, 1.5, -7.0, label="value")})
    constant_value = draw.optional(
        draw.tensor([], values=FULL_RANGES, label="constant_value"), 0.6, label="has_constant_value"
    )
    return Call([x, as_int64(pads), constant_value, None if axes is None else as_int64(axes)], {"mode": mode})


def _crop_and_pad(x: Approx, axis_pads: Sequence[Sequence[int]], mode: Any = "constant") -> Approx:
    """Negative pads crop, before any padding is added."""
    shape = [dimension + before + after for dimension, (before, after) in zip(x.shape, axis_pads)]
    kept = x[
        tuple(
            slice(max(-a, 0), max(dimension + min(b, 0), 0)) for dimension, (a, b) in zip(x.shape, axis_pads)
        )
    ]
    if 0 in shape or (mode == "constant" and not kept.size):
        return Approx.exact(np.zeros(shape), x.dtype)
    return kept.rearrange(lambda array: np.pad(array, np.maximum(axis_pads, 0), mode)) if x.ndim else x


@operator(draw_pad)
def Pad(
    x: Approx,
    pads: Approx | Sequence[int],
    constant_value: Approx | None = None,
    axes: Approx | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Approx:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"unknown mode {mode!r}")
    axis_pads: Array = np.zeros((x.ndim, 2), INT64)
    selected_axes = list(_normalize_axes(axes, x.ndim))
    axis_pads[selected_axes] = np.reshape(to_integers(pads), (2, len(selected_axes))).T
    padded = _crop_and_pad(x, axis_pads.tolist(), mode)
    if mode != "constant":
        return padded
    is_input = _crop_and_pad(Approx.exact(np.ones(x.shape, BOOL), BOOL), axis_pads.tolist()).value
    return where(is_input, padded, value if constant_value is None else constant_value.reshape())


def draw_center_crop_pad(draw: Draw) -> Call:
    shape = draw.shape(1, label="shape")
    x, axes = draw.tensor(shape, values=FULL_RANGES, label="input"), draw_optional_axes(draw, len(shape), 1)
    selected_axes = range(x.ndim) if axes is None else axes
    for axis in selected_axes:
        dimension = shape[axis]
        shape[axis] += 5
        shape[axis] = dimension + draw.integer(
            max(-5, min(1 - dimension, 0)),
            5 if draw.is_within_size_limit(*(max(s, 1) for s in shape)) else 0,
            label="size_change",
        )
    return Call([x, as_int64([shape[axis] for axis in selected_axes])], {"axes": axes})


@operator(draw_center_crop_pad)
def CenterCropPad(x: Approx, shape: Approx, *, axes: Sequence[int] | None = None) -> Approx:
    axis_pads = [(0, 0)] * x.ndim
    for axis, dimension in zip(_normalize_axes(axes, x.ndim), to_integers(shape), strict=True):
        difference, sign = abs(dimension - x.shape[axis]), 1 if dimension > x.shape[axis] else -1
        axis_pads[axis] = sign * (difference // 2), sign * (difference - difference // 2)
    return _crop_and_pad(x, axis_pads)
