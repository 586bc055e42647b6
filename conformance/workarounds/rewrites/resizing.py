"""Resize as a weighted sum of gathered taps."""

from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT32, INT32, INT64, is_float
from conformance.workarounds.builder import Builder, Value, require
from conformance.workarounds.registry import rewrite

_TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_CROP = "tf_crop_and_resize"


def _compute_source_positions(b: Builder, mode: str, length: Value, new_length: Value, scale: Value) -> Value:
    indices = b.Range(0, new_length, 1)
    if mode == "asymmetric":
        return indices / scale
    if mode == "align_corners":
        return indices * (length - 1) / b.maximum(new_length - 1, 1)
    positions = (indices + 0.5) / scale - 0.5
    return positions if mode == "half_pixel" else b.Where(b.Greater(new_length, 1), positions, 0)


def _compute_crop_positions(b: Builder, start: Value, end: Value, length: Value, new_length: Value) -> Value:
    offsets = b.Range(0, new_length, 1) * (end - start) * (length - 1) / b.maximum(new_length - 1, 1)
    return b.Where(
        b.Greater(new_length, 1), start * (length - 1) + offsets, (start + end) * 0.5 * (length - 1)
    )


def _evaluate_cubic_filter(b: Builder, distance: Value, a: float) -> Value:
    inner = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * a
    return b.Where(b.Less(distance, 1), inner, b.Where(b.Less(distance, 2), outer, 0))


@rewrite("Resize")
def interpolate_with_gather(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    nearest_mode: str = "",
) -> Value:
    """Gather, Mul and ReduceSum along each resized axis."""
    require(b.opset >= 11 and is_float(x.dtype) and x.dtype.itemsize <= 4 and mode in ("linear", "cubic"))
    has_sizes = sizes is not None and not sizes.is_empty
    # With `scales`, runtimes disagree on whether `roi` changes the output's shape.
    crop = roi if coordinate_transformation_mode == _CROP and has_sizes else None
    require(crop or coordinate_transformation_mode in _TRANSFORMATIONS)
    require(keep_aspect_ratio_policy == "stretch")
    parameter = sizes if has_sizes else scales
    assert parameter is not None and x.info.shape is not None
    y, outside_masks, axes = x.widen(), [], [each % x.rank for each in axes or range(x.rank)]
    for index, axis in enumerate(axes):
        constant, crop_indices = parameter.info.constant, [index, index + len(axes)]
        is_cropped = crop and (crop.info.constant is None or crop.constant[crop_indices].tolist() != [0, 1])
        if (
            not is_cropped
            and constant is not None
            and constant[index] == (x.info.shape[axis] if has_sizes else 1)
        ):
            continue
        length, given = (
            x.get_dimension(axis).cast(FLOAT32),
            b.Gather(parameter, np.array(index, INT64)).cast(FLOAT32),
        )
        new_length, scale = (given, given / length) if has_sizes else (b.Floor(length * given), given)
        if crop:
            start, end = (b.Gather(crop, np.array(each, INT64)).cast(FLOAT32) for each in crop_indices)
            positions = _compute_crop_positions(b, start, end, length, new_length)
            is_outside = b.Or(b.Less(positions, 0), b.Greater(positions, length - 1))
            outside_masks.append(b.unsqueeze(is_outside, *range(1, x.rank - axis)))
        else:
            positions = _compute_source_positions(
                b, coordinate_transformation_mode, length, new_length, scale
            )
        positions = b.unsqueeze(positions, 1)
        filter_scale = b.minimum(scale, 1) if antialias else b.add_constant(np.ones((), FLOAT32))
        radius = b.Ceil((1 if mode == "linear" else 2) / filter_scale)
        taps = b.Floor(positions) + b.Range(1 - radius, radius + 1, 1)  # [new_length, tap count]
        distance = b.Abs(taps - positions) * filter_scale
        weights = (
            b.Relu(1 - distance) if mode == "linear" else _evaluate_cubic_filter(b, distance, cubic_coeff_a)
        )
        clamped = b.minimum(b.maximum(taps, 0), length - 1)
        weights = b.Where(b.Equal(clamped, taps), weights, 0) if exclude_outside else weights
        weights = weights / b.apply_with_axes("ReduceSum", weights, [1])
        products = b.Gather(y, clamped.cast(INT32), axis=axis) * b.unsqueeze(
            weights, *range(2, x.rank - axis + 1)
        )
        y = b.apply_with_axes("ReduceSum", products, [axis + 1], keepdims=0)
    for is_outside in outside_masks:
        y = b.Where(is_outside, extrapolation_value, y)
    return y.cast(x.dtype)
