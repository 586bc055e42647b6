"""Resize and Upsample."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOATS, INT8, INT32, UINT8, Array, get_integer_range, is_float
from conformance.operators.interpolation import (
    POSITION_ERROR,
    compute_filter_weights,
    sample_with_uncertainty,
    sum_weighted_taps,
)
from conformance.operators.registry import NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.functions import where
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import FULL_RANGES, STRESS_RANGES

_DTYPES = (*FLOATS, INT32, UINT8, INT8)
_CROP = "tf_crop_and_resize"
_NEAREST_RULES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _draw_image(draw: Draw, mode: str) -> tuple[list[int], list[int]]:
    """Returns a shape and the axes to resize, limited to the layouts that runtimes support for `mode`."""
    layouts = [([2, 3], 4), ([0, 1], 2)]
    if mode != "cubic":
        layouts += [([1, 2], 4), ([2], 3), ([2, 3, 4], 5), ([0, 1, 2], 3)]
    if mode == "nearest":
        layouts = [([0], 1), *layouts, ([0, 1, 2, 3], 4)]
    axes, rank = draw.choice(
        *layouts, weights=[6 if layout == ([2, 3], 4) else 1 for layout in layouts], label="layout"
    )
    return draw.dimensions(rank, empty=False, grow=draw.scale < Scale.HUGE, label="X.shape"), axes


def _draw_scales(draw: Draw, shape: Sequence[int], axes: Sequence[int], *, shrink: bool) -> list[float]:
    """Avoids a scale other than 1 that leaves a dimension unchanged: runtimes differ on whether it applies."""
    scales = [1.0] * len(shape)
    for axis in axes:
        scale = draw.choice(
            2.0, 1.0, 3.0, 1.5, 1.7, 4.0, *[0.5, 0.5, 0.75, 0.6, 0.25] * shrink, label="scales"
        )
        resized = math.floor(shape[axis] * scale + 1e-3)
        is_unambiguous = resized == math.floor(shape[axis] * scale - 1e-3) or scale * 4 % 1 == 0
        fits = draw.is_within_size_limit(*shape, math.ceil(math.prod(scales) * scale))
        scales[axis] = scale if is_unambiguous and fits and resized not in (0, shape[axis]) else 1.0
    return scales


def draw_upsample(draw: Draw) -> Call:
    mode = (
        draw.choice(None, "nearest", "linear", weights=(1, 1, 2), label="mode")
        if is_float(draw.dtype)
        else None
    )
    shape, axes = _draw_image(draw, mode or "nearest")
    scales = _draw_scales(draw, shape, axes, shrink=draw.opset >= 10)
    x = draw.tensor(shape, values=STRESS_RANGES if mode == "linear" else FULL_RANGES, label="X")
    if draw.opset < 9:
        return Call([x], {"mode": mode, "scales": scales})
    return Call([x, np.array(scales, FLOAT32)], {"mode": mode})


def draw_resize(draw: Draw) -> Call:
    if draw.opset < 11:
        return draw_upsample(draw)
    mode = (
        draw.choice("nearest", "linear", "cubic", weights=(3, 4, 2), label="mode")
        if is_float(draw.dtype)
        else "nearest"
    )
    shape, resized = _draw_image(draw, mode)
    transformations = [None, "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel", _CROP]
    transformations += ["half_pixel_symmetric"] * (draw.opset >= 19)
    transformation = draw.choice(
        *transformations,
        *["tf_half_pixel_for_nn"] * (draw.opset < 13 and mode == "nearest"),
        label="coordinate_transformation_mode",
    )
    crop = transformation == _CROP
    antialias = draw.opset >= 18 and mode != "nearest" and not crop and draw.boolean(0.2, label="antialias")
    has_axes = draw.opset >= 18 and draw.boolean(0.25, label="has_axes")
    axes = (
        [resized[index] for index in draw.permutation(len(resized), label="axes")]
        if has_axes
        else list(range(len(shape)))
    )
    attributes = {
        "mode": None if mode == "nearest" and not draw.boolean(label="has_mode") else mode,
        "coordinate_transformation_mode": transformation,
        "nearest_mode": draw.choice(None, *_NEAREST_RULES, label="nearest_mode")
        if mode == "nearest"
        else None,
        "cubic_coeff_a": draw.choice(None, -0.5, -0.75, label="cubic_coeff_a") if mode == "cubic" else None,
        "exclude_outside": draw.flag(label="exclude_outside") if mode == "cubic" or antialias else None,
        "extrapolation_value": draw.choice(None, 10.0, label="extrapolation_value") if crop else None,
        "antialias": 1 if antialias else None,
        "axes": [axis - len(shape) * draw.boolean(0.3, label="axes.is_negative") for axis in axes]
        if has_axes
        else None,
    }
    omitted = np.empty(0, FLOAT32) if draw.opset < 13 else None
    roi, scales, sizes = omitted, omitted, None
    if crop:
        starts = [
            draw.choice(0.25, 0, 0.4, -0.3, 1.2, label="roi.start") if axis in resized else 0 for axis in axes
        ]
        roi = np.array(
            starts
            + [draw.choice(1, 0.75, 0.6, 1.2, label="roi.end") if axis in resized else 1 for axis in axes],
            FLOAT32,
        )
    if crop or draw.boolean(label="has_sizes"):
        lengths = [
            draw.integer(1, min(2 * n + 3, n + 70), label="sizes") if axis in resized else n
            for axis, n in enumerate(shape)
        ]
        lengths = (
            lengths if draw.is_within_size_limit(*lengths) else [min(pair) for pair in zip(lengths, shape)]
        )
        sizes = as_int64([lengths[axis] for axis in axes])
        if has_axes and not crop and draw.scale == Scale.SMALL:
            ratios = [lengths[axis] / shape[axis] for axis in axes]
            dimensions = [[shape[axis] * ratio for axis in axes] for ratio in (min(ratios), max(ratios))]
            is_resized = all(
                round(new) not in (0, shape[a]) and new % 1 != 0.5
                for each in dimensions
                for new, a in zip(each, axes)
            )
            attributes["keep_aspect_ratio_policy"] = (
                draw.choice(None, "not_larger", "not_smaller", label="keep_aspect_ratio_policy")
                if is_resized
                else None
            )
    else:
        scales = np.array(_draw_scales(draw, shape, resized, shrink=True), FLOAT32)[axes]
    return Call(
        [
            draw.tensor(shape, values=FULL_RANGES if mode == "nearest" else STRESS_RANGES, label="X"),
            roi,
            scales,
            sizes,
        ],
        attributes,
    )


def _compute_positions(transformation: str, length: int, resized: int, scale: float, roi: Array) -> Array:
    index = np.arange(resized, dtype=np.float64)
    if transformation == "align_corners":
        return index * (length - 1) / max(resized - 1, 1)
    if transformation == _CROP:
        fraction = index / (resized - 1) if resized > 1 else index + 0.5
        return (roi[0] + fraction * (roi[1] - roi[0])) * (length - 1)
    offsets = {
        "half_pixel": -0.5,
        "pytorch_half_pixel": -0.5 if resized > 1 else -0.5 / scale,
        "half_pixel_symmetric": length / 2 * (1 - resized / (scale * length)) - 0.5,
        "tf_half_pixel_for_nn": 0,
        "asymmetric": -0.5 / scale,
    }
    return np.round((index + 0.5) / scale + offsets[transformation], 10)


def _resample_axis(x: Approx, axis: int, scale: float, resolved: dict[str, Any], positions: Array) -> Approx:
    length, mode = x.shape[axis], resolved["mode"]
    broadcast_shape = (-1, *[1] * (x.ndim - axis - 1))
    if mode == "nearest":
        rule = _NEAREST_RULES[resolved["nearest_mode"] or ("floor" if scale >= 1 else "ceil")]
        result = x.rearrange(lambda a: a.take(rule(positions).astype(np.int64), axis, mode="clip"))
    else:
        cubic = {"linear": None, "cubic": resolved["cubic_coeff_a"]}[mode]
        stretch = 1 / min(scale, 1) if resolved["antialias"] else 1
        radius = math.ceil(stretch * (1 if cubic is None else 2))
        indices = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
        weights = compute_filter_weights((indices - positions[:, None]) / stretch, cubic)
        if resolved["exclude_outside"]:
            weights = weights * ((indices >= 0) & (indices < length))
        weights = (weights / weights.sum(1, keepdims=True)).reshape(len(positions), *broadcast_shape)
        result = sum_weighted_taps(
            x.rearrange(lambda a: a.take(indices, axis, mode="clip")), weights, axis + 1, cubic is not None
        )
    if resolved["coordinate_transformation_mode"] != _CROP:
        return result
    extrapolated = result.make_constant(resolved["extrapolation_value"])
    if mode != "nearest":  # a separable kernel may also filter extrapolation_value
        extrapolated = extrapolated.add_rounding_error(4 * x.ndim)
    return where(
        ((positions >= 0) & (positions <= length - 1)).reshape(broadcast_shape), result, extrapolated
    )


def _find_resize_fault(invocation: NodeInvocation) -> str | None:
    if (
        invocation.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        and min(invocation.attributes.get("axes", [0])) < 0
    ):
        return "it ignores negative axes in keep_aspect_ratio_policy"
    if is_cropped_to_same_size(invocation.attributes, invocation.inputs):
        return "it may skip the crop of an axis whose size is unchanged"
    return None


def is_cropped_to_same_size(attributes: Mapping[str, Any], inputs: Sequence[Array | None]) -> bool:
    """Returns whether a Resize node crops an axis and gives it its original size."""
    if attributes.get("coordinate_transformation_mode") != _CROP or len(inputs) < 4:
        return False
    x, roi, _, sizes = inputs
    if x is None or roi is None or sizes is None or roi.size != 2 * sizes.size:
        return False
    axes = zip(attributes.get("axes", range(x.ndim)), sizes, roi.reshape(2, -1).T.tolist())
    return any(x.shape[axis] == size and bounds != [0, 1] for axis, size, bounds in axes)


_DEFAULT_ATTRIBUTES: dict[str, Any] = {
    "antialias": 0,
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "extrapolation_value": 0.0,
    "keep_aspect_ratio_policy": "stretch",
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
}


def _compute_output_sizes(
    dimensions: Array, scales: Approx | None, sizes: Approx | None, policy: str
) -> tuple[Array, Array]:
    provided = [x for x in (scales, sizes) if x is not None and x.size]
    if len(provided) != 1 or provided[0].shape != dimensions.shape:
        raise ValueError("exactly one of scales and sizes must have a value for each axis")
    if provided[0] is scales:
        return np.floor(dimensions.astype(FLOAT32) * scales.to_array()).astype(np.int64), scales.value
    ratios = np.where(dimensions > 0, provided[0].value / dimensions, 1)
    if policy == "stretch":
        return provided[0].value, ratios
    ratio = {"not_larger": ratios.min(), "not_smaller": ratios.max()}[policy]
    return np.floor(dimensions * ratio + 0.5).astype(np.int64), np.full(len(dimensions), ratio)


@operator(draw_resize, types=_DTYPES, cpu_fault=_find_resize_fault)
def Resize(
    x: Approx,
    roi: Approx | None = None,
    scales: Approx | None = None,
    sizes: Approx | None = None,
    *,
    opset: int,
    axes: Sequence[int] | None = None,
    **attributes: Any,
) -> Approx:
    """As in all runtimes, `roi` does not affect the output size, and an axis with a scale of 1 is unchanged."""
    if opset < 11:
        assert roi is not None
        return Upsample(x, roi, **attributes)
    resolved = _DEFAULT_ATTRIBUTES | attributes
    transformation = resolved["coordinate_transformation_mode"]
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    cropped = transformation == _CROP and roi is not None and roi.size
    regions = roi.value.reshape(2, len(axes)).T if roi and cropped else np.tile([0, 1], (len(axes), 1))
    lengths, ratios = _compute_output_sizes(
        np.array(x.shape)[axes], scales, sizes, resolved["keep_aspect_ratio_policy"]
    )
    y = unchanged = x if is_float(x.dtype) or resolved["mode"] == "nearest" else x.with_dtype(FLOAT32)
    for axis, resized, scale, region in zip(axes, lengths.tolist(), ratios.tolist(), regions):
        length = x.shape[axis]
        if resized == 0:
            y = y[(*[slice(None)] * axis, slice(0))]
        elif (resized, scale) != (length, 1) or (sizes and sizes.size and tuple(region) != (0, 1)):
            positions = _compute_positions(transformation, length, resized, scale, region)
            # A position that float32 holds exactly selects one element in mode "nearest". The other modes are
            # continuous, so they get the error of a division unless that is by a power of two.
            is_exact_scale = transformation != _CROP and scale * 64 % 1 == 0 and length * resized < 1 << 18
            uncertainty = POSITION_ERROR * (
                np.abs(positions) + (length if transformation in (_CROP, "half_pixel_symmetric") else 1)
            )
            if resolved["mode"] != "nearest":
                is_exact_scale &= math.frexp(scale)[0] == 0.5 and transformation != "align_corners"
            is_exact = (positions * 64 % 1 == 0) & is_exact_scale
            if transformation == _CROP:
                is_exact = (positions == 0) & (region[0] == 0)
            y = sample_with_uncertainty(
                partial(_resample_axis, y, axis, scale, resolved),
                [positions],
                [np.where(is_exact, 0, uncertainty)],
            )
    if y is unchanged and resolved["mode"] != "nearest":  # a kernel may still add up its taps
        y = y.add_rounding_error(x.ndim)
    if y.dtype == x.dtype:
        return y
    return Approx(
        np.clip(np.round(y.value), *get_integer_range(x.dtype)), np.ceil(y.error) + 1, x.dtype
    )  # kernels round or truncate


@operator(draw_upsample, types=_DTYPES)
def Upsample(x: Approx, scales: Approx | Sequence[float], *, mode: str = "nearest") -> Approx:
    """ONNX does not define the rounding of mode "nearest". This is the rule on which runtimes agree."""
    scales = scales if isinstance(scales, Approx) else Approx.from_array(np.array(scales, FLOAT32))
    return Resize(
        x, None, scales, opset=11, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=""
    )
