"""Operators that sample images at positions given by an input."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_wgsl.dtypes import FLOAT32, INT32, DType, is_float
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.checks import check_shape
from onnx_wgsl.kernels.contraction import contract, matmul
from onnx_wgsl.kernels.windows import compute_window_axes
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.ops.resizing import MODES
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply, read_ints

_PADDINGS = ("zeros", "border", "reflection")  # as in sample.wgsl


def _sample(x: Tensor, points: Tensor, mode: str, dtype: DType, **params: Any) -> Tensor:
    """`scale` and `shift` in `params` have one value per spatial axis of `x`."""
    batch, channels, *dimensions = x.shape
    if len(dimensions) > 3:
        raise Unsupported("sampling over more than 3 axes is not implemented")
    absent = 3 - len(dimensions)
    result = Tensor.empty((batch, channels, *points.shape[1:-1]), dtype)
    launch_kernel(
        "sample.filtered" if MODES[mode] else "sample.nearest",
        {"T": x.dtype},
        threads=result.size,
        channels=channels,
        count=math.prod(points.shape[1:-1]),
        rank=len(dimensions),
        mode=MODES[mode],
        dimension=[1] * absent + dimensions,
        taps=[1] * absent + [2 * MODES[mode]] * len(dimensions),
        result=result,
        images=x,
        points=points,
        **params | {name: [0] * absent + params[name] for name in ("scale", "shift")},
    )
    return result


@operator()
def GridSample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    dimensions = x.shape[2:]
    check_shape("grid", grid, x.shape[0], *[None] * len(dimensions), len(dimensions))
    if mode not in MODES or padding_mode not in _PADDINGS:
        raise InvalidInput(f"unknown mode {mode!r} or padding_mode {padding_mode!r}")
    source = x.cast(FLOAT32) if MODES[mode] and not is_float(x.dtype) else x
    return _sample(
        source,
        grid,
        mode,
        source.dtype,
        padding=_PADDINGS.index(padding_mode),
        margin=0.0 if align_corners else 0.5,
        scale=[(dimension - bool(align_corners)) / 2 for dimension in dimensions],
        shift=[(dimension - 1) / 2 for dimension in dimensions],
    ).cast(x.dtype)


@operator()
def AffineGrid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *dimensions = read_ints(size)
    rank = len(dimensions)
    check_shape("theta", theta, batch, rank, rank + 1)
    base = Tensor.empty((*dimensions, rank + 1), FLOAT32)
    base[..., rank] = 1
    for axis, dimension in enumerate(dimensions):
        centers = apply(
            "to_grid_coordinate", Tensor.arange(dimension), dtype=FLOAT32, alpha=dimension, beta=align_corners
        )
        base[..., rank - 1 - axis] = centers.reshape(dimension, *[1] * (rank - 1 - axis))
    grid = matmul(base.reshape(math.prod(dimensions), rank + 1), theta.widen().permute(0, 2, 1))
    return grid.cast(theta.dtype).reshape(batch, *dimensions, rank)


@operator()
def DeformConv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window_attributes: Any,
) -> Tensor:
    batch, channels, *dimensions = x.shape
    axes = compute_window_axes(dimensions, kernel_shape or w.shape[2:], **window_attributes)
    rank, kernel, windows = len(axes), w.shape[2:], [axis.windows for axis in axes]
    taps, count, images = math.prod(kernel), math.prod(windows), batch * offset_group
    check_shape("offset", offset, batch, offset_group * taps * rank, *windows)
    points = offset.widen().reshape(images, *kernel, rank, *windows).move_axis(1 + rank, -1)
    placed = Tensor.empty(points.shape, FLOAT32)
    for index, axis in enumerate(axes):
        regular = (
            Tensor.arange(axis.kernel)[:, None] * axis.dilation + Tensor.arange(axis.windows) * axis.stride
        )
        broadcast = regular.reshape(axis.kernel, *[1] * (rank - 1), axis.windows, *[1] * (rank - 1 - index))
        placed[..., rank - 1 - index] = points[..., index] + (broadcast - axis.before).cast(FLOAT32)
    grouped = x.widen().reshape(images, channels // offset_group, *dimensions)
    columns = _sample(
        grouped, placed, "linear", FLOAT32, padding=0, margin=0, scale=[1] * rank, shift=[0] * rank
    )
    if mask is not None:
        columns = columns * mask.widen().reshape(images, 1, *kernel, *windows)
    maps, depth = w.shape[0] // group, channels // group * taps
    y = contract(
        w.widen().reshape(group, maps, 1, depth),
        columns.reshape(batch, group, 1, depth, count).move_axis(-1, -2),
        1,
        bias and bias.widen().reshape(group, maps, 1),
        x.dtype,
    )
    return y.reshape(batch, w.shape[0], *windows)


def _pool_regions(
    entry: str, x: Tensor, boxes: Tensor, batch_indices: Tensor, bins: Sequence[int], **params: float
) -> Tensor:
    batch_size, channels, height, width = check_shape("the input", x, None, None, None, None)
    count, _ = check_shape("rois", boxes, None, 4)
    check_shape("batch_indices", batch_indices, count)
    result = Tensor.empty((count, channels, *bins), x.dtype)
    arguments: dict[str, Any] = {"samples": 0, "take_maximum": 0, "shift": 0, "min_size": 0, **params}
    launch_kernel(
        f"regions.{entry}",
        threads=result.size,
        batch_size=batch_size,
        channels=channels,
        dimension=(width, height),
        bins=bins[::-1],
        result=result,
        images=x,
        boxes=boxes,
        batch_indices=batch_indices.cast(INT32),
        **arguments,
    )
    return result


@operator()
def RoiAlign(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    centered = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    return _pool_regions(
        "align",
        x,
        rois,
        batch_indices,
        (output_height, output_width),
        samples=sampling_ratio,
        take_maximum=mode == "max",
        scale=spatial_scale,
        shift=0.5 if centered else 0,
        min_size=-1e30 if centered else 1,
    )


@operator()
def MaxRoiPool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    check_shape("rois", rois, None, 5)
    return _pool_regions("maximum", x, rois[:, 1:], rois[:, 0], pooled_shape, scale=spatial_scale)
