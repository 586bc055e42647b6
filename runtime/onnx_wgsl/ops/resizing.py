"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onnx_wgsl.dtypes import FLOAT32, DType, is_float
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import normalize_axes
from onnx_wgsl.ops.pooling import MAX_TAPS
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_ints

MODES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}  # as in interpolation.wgsl
_HALF = Fraction(1, 2)
_ONE = 1 << 32  # in the kernel's fixed point


class _CoordinateMap(NamedTuple):
    """Output `i` of an axis reads the input at `start + i * step`."""

    start: Fraction
    step: Fraction


def _map_coordinates(
    transformation: str, dimension: int, resized: int, scale: Fraction, roi: Sequence[Fraction]
) -> _CoordinateMap:
    centered = _HALF / scale - _HALF
    match transformation:
        case "half_pixel":
            return _CoordinateMap(centered, 1 / scale)
        case "pytorch_half_pixel":
            return _CoordinateMap(centered * (resized > 1), 1 / scale)
        case "half_pixel_symmetric":
            return _CoordinateMap(centered + (dimension - resized / scale) / 2, 1 / scale)
        case "asymmetric":
            return _CoordinateMap(Fraction(0), 1 / scale)
        case "tf_half_pixel_for_nn":
            return _CoordinateMap(_HALF / scale, 1 / scale)
        case "align_corners":
            return _CoordinateMap(Fraction(0), Fraction(dimension - 1, max(resized - 1, 1)))
        case "tf_crop_and_resize":
            first, last = (end * (dimension - 1) for end in roi)
            return (
                _CoordinateMap(first, (last - first) / (resized - 1))
                if resized > 1
                else _CoordinateMap((first + last) / 2, _HALF)
            )
    raise InvalidInput(f"unknown coordinate_transformation_mode {transformation!r}")


def _find_interior_range(line: _CoordinateMap, dimension: int, resized: int) -> tuple[int, int]:
    """Returns the range of outputs whose source position is inside the input."""
    if line.step == 0:
        return 0, resized * (0 <= line.start <= dimension - 1)
    low, high = sorted((edge - line.start) / line.step for edge in (0, dimension - 1))
    return min(max(math.ceil(low), 0), resized), min(max(math.floor(high) + 1, 0), resized)


def _to_fixed_point(value: Fraction | int) -> tuple[int, int]:
    high, low = divmod(round(value * _ONE), _ONE)
    return low, high % _ONE


def _get_rounding_offset(nearest_mode: str, resized: int) -> Fraction:
    """The fixed-point step has up to half a unit of error, so a position within `slack` of a tie counts as the tie."""
    slack = Fraction(resized + 2, _ONE)
    offsets = {
        "round_prefer_floor": _HALF - slack,
        "round_prefer_ceil": _HALF + slack,
        "floor": slack,
        "ceil": 1 - slack,
    }
    if nearest_mode not in offsets:
        raise InvalidInput(f"unknown nearest_mode {nearest_mode!r}")
    return offsets[nearest_mode]


def _read_fractions(values: Tensor | Sequence[float] | None) -> list[Fraction]:
    listed = values.to_numpy().reshape(-1).tolist() if isinstance(values, Tensor) else values or []
    if not all(map(math.isfinite, listed)):
        raise InvalidInput("scales and roi must be finite")
    return list(map(Fraction, listed))


def _compute_targets(
    dimensions: Sequence[int], scales: Sequence[Fraction], sizes: Sequence[int], policy: str
) -> list[tuple[int, Fraction]]:
    """Returns each axis's output dimension and scale."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(dimensions) or min(scales, default=1) <= 0:
        raise InvalidInput(f"give {len(dimensions)} positive scales or as many sizes, but not both")
    if scales:
        return [
            (int(np.float32(dimension) * np.float32(scale)), scale)
            for dimension, scale in zip(dimensions, scales)
        ]
    if any(size and not dimension for size, dimension in zip(sizes, dimensions)):
        raise InvalidInput("an empty axis cannot be made longer")
    ratios = [
        Fraction(size, dimension) if dimension else Fraction(1) for size, dimension in zip(sizes, dimensions)
    ]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(dimension * ratio + _HALF), ratio) for dimension in dimensions]


@operator(since=11)
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode not in MODES:
        raise InvalidInput(f"unknown mode {mode!r}")
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    crop = coordinate_transformation_mode == "tf_crop_and_resize"
    region = (crop and _read_fractions(roi)) or [Fraction(end) for end in (0, 1) for _ in axes]
    if len(region) != 2 * len(axes):
        raise InvalidInput(f"roi must hold {2 * len(axes)} numbers")
    dimensions = [int(x.shape[axis]) for axis in axes]  # `Fraction` takes no symbols
    targets = _compute_targets(
        dimensions,
        _read_fractions(scales),
        list(map(int, read_ints(sizes))) if sizes else [],
        keep_aspect_ratio_policy,
    )
    passes = []
    for index, (axis, dimension, (resized, scale)) in enumerate(zip(axes, dimensions, targets)):
        ends = region[index :: len(axes)]
        if resized == dimension and scale == 1 and (ends == [0, 1] or not (sizes and sizes.size)):
            continue
        line = _map_coordinates(
            coordinate_transformation_mode, dimension, resized, scale or Fraction(1), ends
        )
        filter_scale = min(float(scale), 1.0) if antialias and scale else 1.0
        rule = nearest_mode or ("floor" if scale >= 1 else "ceil")  # an empty mode selects opset 10's rule
        params = {
            "start": _to_fixed_point(line.start),
            "step": _to_fixed_point(line.step),
            "rounding": _to_fixed_point(_get_rounding_offset(rule, resized)),
            "inside": _find_interior_range(line, dimension, resized) if crop else (0, resized),
            "extrapolation": extrapolation_value,
            "mode": MODES[mode],
            "cubic_coefficient": cubic_coeff_a,
            "filter_scale": filter_scale,
            "radius": math.ceil(MODES[mode] / filter_scale),
            "exclude_outside": exclude_outside,
        }
        passes.append((scale, axis, resized, params))
    if mode == "nearest" or not passes:
        return _run_passes(x, passes, x.dtype)
    if is_float(x.dtype):
        return _run_passes(x.widen(), passes, x.dtype)
    limits = (Tensor.from_host(bound, FLOAT32) for bound in (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))
    return apply("clip", apply("round", _run_passes(x.cast(FLOAT32), passes, FLOAT32)), *limits).cast(x.dtype)


def _run_passes(x: Tensor, passes: list[tuple[Fraction, int, int, dict[str, Any]]], dtype: DType) -> Tensor:
    """Runs the downsampling passes first. Only the last pass rounds to `dtype`."""
    for left, (_, axis, resized, params) in zip(
        range(len(passes), 0, -1), sorted(passes, key=lambda p: p[:2])
    ):
        if 2 * params["radius"] > MAX_TAPS:
            raise Unsupported(f"a filter over more than {MAX_TAPS:,} elements is not implemented")
        result = Tensor.empty(
            (*x.shape[:axis], resized, *x.shape[axis + 1 :]), x.dtype if left > 1 else dtype
        )
        launch_kernel(
            "resize.filtered" if params["mode"] else "resize.nearest",
            {"T": x.dtype},
            threads=result.size,
            dimension=x.shape[axis],
            resized=resized,
            inner=result.strides[axis],
            result=result,
            source=x,
            **params,
        )
        x = result
    return x


@operator("Resize", since=10)
@operator(since=7)
def Upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    return Resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="")
