"""Operators that sample images at positions given as inputs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOATS, INT32, Array, is_float
from conformance.operators.interpolation import (
    POSITION_ERROR,
    compute_filter_weights,
    sample_with_uncertainty,
    sum_weighted_taps,
)
from conformance.operators.registry import operator
from conformance.operators.windows import compute_windows, draw_windows
from conformance.rounding import Approx
from conformance.rounding.functions import cast, combine, where
from conformance.rounding.products import add_bias
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import (
    FULL_RANGES,
    SMALL_RANGES,
    STRESS_RANGES,
    Range,
    ValueRanges,
    make_bounded_ranges,
)

_GRID_RANGES = ValueRanges(
    (Range("uniform", -1, 1, 2), Range("uniform", -1.5, 1.5, 3), Range("uniform", -6, 6)), ()
)


def _apply_padding_mode(indices: Array, length: int, padding: str, aligned: bool) -> Array:
    if padding != "reflection":
        return indices.clip(0, length - 1)
    period = max(2 * length - 2, 1) if aligned else 2 * length
    folded = indices % period
    return np.where(folded < length, folded, period - folded - (not aligned))


def _interpolate_points(x: Approx, mode: str, padding: str, aligned: bool, *positions: Array) -> Approx:
    """Samples [batch, channel, *dimensions] at `positions`, each [batch, point]. Returns [batch, channel, point]."""
    batch, channels, *dimensions = x.shape
    count, cubic = positions[0].shape[1], -0.75 if mode == "cubic" else None
    flat, weights = np.zeros((batch, count, 1), np.int64), np.ones((batch, count, 1))
    for length, position in zip(dimensions, positions):
        position = np.nan_to_num(position).clip(-1e9, 1e9)[..., None]
        radius = {"nearest": 0, "linear": 1, "cubic": 2}[mode]
        cells = np.floor(position) + np.arange(1 - radius, radius + 1) if radius else np.rint(position)
        axis_weights = compute_filter_weights(cells - position, cubic) if radius else np.ones(cells.shape)
        indices = _apply_padding_mode(cells.astype(np.int64), length, padding, aligned)
        axis_weights = axis_weights * (indices == cells) if padding == "zeros" else axis_weights
        shape = (batch, count, flat.shape[2] * cells.shape[2])
        flat = (flat[..., None] * length + indices[:, :, None]).reshape(shape)
        weights = (weights[..., None] * axis_weights[:, :, None]).reshape(shape)
    images = x.reshape(batch, channels, math.prod(dimensions))
    taps = images[np.arange(batch)[:, None, None, None], np.arange(channels)[:, None, None], flat[:, None]]
    if mode == "nearest":
        return where(weights[:, None, :, 0] > 0, taps[..., 0], 0)
    # The cubic polynomial cancels near its roots, also where zero padding has removed the large weights.
    weight_scale = None if cubic is None else weights[:, None] != 0
    return sum_weighted_taps(taps, weights[:, None], 3, cubic is not None, weight_scale)


def _sample_points(
    x: Approx, positions: Sequence[Approx], mode: str, padding: str = "zeros", aligned: bool = False
) -> Approx:
    values, uncertainties = [p.value for p in positions], [p.error for p in positions]
    is_undefined = ~np.isfinite(np.sum(uncertainties, 0))[:, None]
    return sample_with_uncertainty(
        partial(_interpolate_points, x, mode, padding, aligned), values, uncertainties
    ).mask_undefined(is_undefined)


def draw_grid_sample(draw: Draw) -> Call:
    rank = draw.choice(2, 3, weights=(5, 1), label="spatial_rank") if draw.opset >= 20 else 2
    linear, cubic = ("linear", "cubic") if draw.opset >= 20 else ("bilinear", "bicubic")
    mode = (
        draw.choice(None, linear, "nearest", *[cubic] * (rank == 2), label="mode")
        if is_float(draw.dtype)
        else "nearest"
    )
    batch, dimensions = draw.integer(1, 2, label="batch_size"), draw.integers(rank, 1, 7, label="X.shape")
    channels, *points = draw.dimensions(
        rank + 1, empty=False, grow=draw.scale < Scale.LARGE, label="grid.shape"
    )
    x = draw.tensor(
        [batch, channels, *dimensions], values=FULL_RANGES if mode == "nearest" else STRESS_RANGES, label="X"
    )
    grid = draw.tensor(
        [batch, *points, rank], draw.dtype if is_float(draw.dtype) else FLOAT32, _GRID_RANGES, label="grid"
    )
    padding = draw.choice(None, "zeros", "border", "reflection", weights=(1, 1, 2, 2), label="padding_mode")
    return Call(
        [x, grid], {"mode": mode, "padding_mode": padding, "align_corners": draw.flag(label="align_corners")}
    )


@operator(draw_grid_sample, types=(*FLOATS, INT32))
def GridSample(
    x: Approx, grid: Approx, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Approx:
    batch, channels, *dimensions = x.shape
    points = grid.reshape(batch, math.prod(grid.shape[1:-1]), len(dimensions))
    positions = []
    for axis, length in enumerate(dimensions):
        coordinate, half = points[..., -1 - axis], (length - bool(align_corners)) / 2
        uncertainty = half * coordinate.error + 4 * grid.epsilon * (
            half * (np.abs(coordinate.value) + 1) + 0.5
        )
        positions.append(Approx(coordinate.value * half + (length - 1) / 2, uncertainty, grid.dtype))
    mode = mode.removeprefix("bi")
    source = x if is_float(x.dtype) or mode == "nearest" else x.with_dtype(FLOAT32)
    result = _sample_points(source, positions, mode, padding_mode, bool(align_corners))
    return cast(result, x.dtype).reshape(batch, channels, *grid.shape[1:-1])


def draw_affine_grid(draw: Draw) -> Call:
    rank, aligned = draw.choice(2, 3, label="spatial_rank"), draw.flag(label="align_corners")
    batch, *dimensions = draw.dimensions(rank + 1, empty=False, grow=draw.scale < Scale.HUGE, label="size")
    dimensions = [
        length + 1 if aligned else length for length in dimensions
    ]  # align_corners is undefined for a dimension of 1
    theta = draw.tensor([batch, rank, rank + 1], values=SMALL_RANGES, label="theta")
    return Call(
        [theta, as_int64([batch, draw.integer(1, 3, label="channel_count"), *dimensions])],
        {"align_corners": aligned},
    )


@operator(draw_affine_grid)
def AffineGrid(theta: Approx, size: Approx, *, align_corners: int = 0) -> Approx:
    batch, _, *dimensions = size.value.tolist()
    coordinates = [np.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in dimensions]
    base = np.stack([*np.meshgrid(*coordinates, indexing="ij")[::-1], np.ones(dimensions)], -1).reshape(
        -1, len(dimensions) + 1
    )
    # The ONNX function body computes the coordinates by accumulating a rounded step.
    steps = np.array([*dimensions[::-1], 0]) * POSITION_ERROR / 8
    grid = Approx(base, 3 * theta.epsilon + steps, theta.dtype) @ theta.transpose(0, 2, 1)
    return grid.reshape(batch, *dimensions, len(dimensions))


def draw_deform_conv(draw: Draw) -> Call:
    batch, group, offset_group = (
        draw.integer(1, 2, label="batch_size"),
        draw.integer(1, 2, label="group"),
        draw.integer(1, 2, label="offset_group"),
    )
    channels, maps = (
        group * offset_group * draw.integer(1, 2, label="channel_factor"),
        group * draw.integer(1, 3, label="feature_map_factor"),
    )
    dimensions = [
        min(length, 20)
        for length in draw.dimensions(2, empty=False, grow=draw.scale == Scale.TILED, label="X.shape")
    ]
    attributes = draw_windows(draw, dimensions)
    attributes = {"kernel_shape": [1, 1]} if "auto_pad" in attributes else attributes
    windows = compute_windows(dimensions, **attributes)
    taps = offset_group * math.prod(windows.kernel)
    inputs = [
        draw.tensor([batch, channels, *dimensions], values=SMALL_RANGES, label="X"),
        draw.tensor([maps, channels // group, *windows.kernel], values=SMALL_RANGES, label="W"),
        draw.tensor(
            [batch, 2 * taps, *windows.output_shape], values=make_bounded_ranges(-2, 2), label="offset"
        ),
        draw.tensor([maps], values=SMALL_RANGES, label="B") if draw.boolean(label="has_B") else None,
        draw.tensor([batch, taps, *windows.output_shape], values=make_bounded_ranges(0, 1), label="mask")
        if draw.boolean(label="has_mask")
        else None,
    ]
    groups = {
        "group": group if group > 1 else None,
        "offset_group": offset_group if offset_group > 1 else None,
    }
    return Call(inputs, attributes | groups)


@operator(draw_deform_conv)
def DeformConv(
    x: Approx,
    w: Approx,
    offset: Approx,
    bias: Approx | None = None,
    mask: Approx | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **placement: Any,
) -> Approx:
    batch, channels, *dimensions = x.shape
    windows, rank, images = (
        compute_windows(dimensions, kernel_shape or w.shape[2:], **placement),
        len(dimensions),
        batch * offset_group,
    )
    taps, count = math.prod(windows.kernel), math.prod(windows.output_shape)
    offsets, cells = (
        offset.reshape(images, taps, rank, count),
        np.indices((*windows.kernel, *windows.output_shape)),
    )
    regular = [
        windows.get_input_indices(axis)[cells[rank + axis], cells[axis]].reshape(taps, count)
        for axis in range(rank)
    ]
    positions = [(offsets[:, :, axis] + regular[axis]).reshape(images, taps * count) for axis in range(rank)]
    columns = _sample_points(x.reshape(images, channels // offset_group, *dimensions), positions, "linear")
    if mask is not None:
        columns = columns * mask.reshape(images, 1, taps * count)
    maps, depth = w.shape[0], channels // group * taps
    y = w.reshape(group, maps // group, depth) @ columns.reshape(batch, group, depth, count)
    y = add_bias(y.reshape(batch, maps, count), bias and bias.reshape(maps, 1), depth)
    return y.reshape(batch, maps, *windows.output_shape)


def _draw_regions(draw: Draw, scale: float) -> tuple[Array, Array, Array]:
    """Returns images, boxes and batch indices. Box corners are multiples of 1/4, and may be outside the image."""
    batch, count, dimensions = (
        draw.integer(1, 2, label="batch_size"),
        draw.integer(1, 4, label="num_rois"),
        draw.integers(2, 1, 9, label="X.shape"),
    )
    random = draw.random_generator(label="rois")
    corners = random.integers(-6, 4 * np.array(dimensions[::-1]) + 6, (count, 2, 2)) / (4 * scale)
    boxes = np.sort(corners, 1).reshape(count, 4).astype(draw.dtype)
    return (
        draw.tensor(
            [batch, draw.dimension(empty=False, max_size=5, label="channel_count"), *dimensions], label="X"
        ),
        boxes,
        random.integers(0, batch, count),
    )


def draw_roi_align(draw: Draw) -> Call:
    scale = draw.choice(None, 0.5, 2.0, label="spatial_scale")
    x, boxes, batch_indices = _draw_regions(draw, scale or 1)
    transformation = (
        draw.choice(None, "half_pixel", "output_half_pixel", label="coordinate_transformation_mode")
        if draw.opset >= 16
        else None
    )
    attributes = {
        "spatial_scale": scale,
        "mode": draw.choice(None, "avg", "max", label="mode"),
        "output_height": draw.optional(
            draw.integer(1, 4, label="output_height"), 0.8, label="has_output_height"
        ),
        "output_width": draw.optional(
            draw.integer(1, 4, label="output_width"), 0.8, label="has_output_width"
        ),
        "sampling_ratio": draw.choice(None, 1, 2, 3, 0, label="sampling_ratio"),
        "coordinate_transformation_mode": transformation,
    }
    return Call([x, boxes, as_int64(batch_indices)], attributes)


def _compute_corner_terms(image: Approx, rows: Array, columns: Array) -> Approx:
    """Returns the weighted neighbours of each sample, as [channel, row, column, corner]."""
    neighbors = []
    for positions, length in zip((rows, columns), image.shape[1:]):
        clipped = positions.clip(0, length - 1)
        low, counts = np.floor(clipped).astype(np.int64), (positions >= -1) & (positions <= length)
        neighbors.append(
            [(low, (1 - clipped + low) * counts), (np.minimum(low + 1, length - 1), (clipped - low) * counts)]
        )
    parts = [
        sum_weighted_taps(
            image[:, row[:, None], column, None], np.outer(row_weights, column_weights)[..., None], 3, False
        )
        for row, row_weights in neighbors[0]
        for column, column_weights in neighbors[1]
    ]
    return combine(lambda arrays: np.stack(arrays, -1), parts)


@operator(draw_roi_align)
def RoiAlign(
    x: Approx,
    rois: Approx,
    batch_indices: Approx,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Approx:
    """In mode "max", runtimes and ONNX's node test take the maximum over weighted neighbours, not over samples."""
    is_half_pixel, bins = (
        opset >= 16 and coordinate_transformation_mode == "half_pixel",
        np.array([output_height, output_width]),
    )
    result = Approx.exact(np.zeros((len(rois.value), x.shape[1], *bins)), x.dtype)

    def average_bins(image: Approx, positions: Sequence[Array], uncertainty: float) -> Approx:
        """The rounding of the box shifts all samples alike. That of each position does not cancel within a bin."""
        own, shared = np.full(2, uncertainty / 4), np.full(2, uncertainty * 3 / 4)

        def sample_points(rows: Array, columns: Array) -> Approx:
            return _compute_corner_terms(image, rows, columns).sum(-1)

        errors = sample_with_uncertainty(sample_points, positions, list(own)).error
        errors = (errors - sample_points(*positions).error).reshape(
            x.shape[1], output_height, len(positions[0]) // output_height, output_width, -1
        )
        region = sample_with_uncertainty(partial(pool_bins, image), positions, list(shared))
        return Approx(region.value, region.error + errors.mean((2, 4)), region.dtype)

    def pool_bins(image: Approx, rows: Array, columns: Array) -> Approx:
        terms = _compute_corner_terms(image, rows, columns).reshape(
            x.shape[1], output_height, len(rows) // output_height, output_width, -1
        )
        return terms.max((2, 4)) if mode == "max" else terms.mean((2, 4)) * 4

    for roi_index, (box, index) in enumerate(
        zip(rois.value * spatial_scale - is_half_pixel / 2, batch_indices.value, strict=True)
    ):
        start, size = box[1::-1], (box[2:] - box[:2])[::-1]
        size = size if is_half_pixel else np.maximum(size, 1)
        uncertainty = (
            4 * rois.epsilon * (np.abs(box).max() + 1) + 2 * spatial_scale * rois.error[roi_index].max()
        )
        samples = np.full(2, sampling_ratio) if sampling_ratio > 0 else np.ceil(size / bins).astype(np.int64)
        if samples.min() > 0:
            positions = [a + (np.arange(n) + 0.5) * b / n for a, b, n in zip(start, size, samples * bins)]
            if mode == "max":
                region = sample_with_uncertainty(partial(pool_bins, x[index]), positions, [uncertainty] * 2)
            else:
                region = average_bins(x[index], positions, uncertainty)
            result.value[roi_index], result.error[roi_index] = region.value, region.error
        remainders = np.abs(size - bins * np.round(size / bins))
        if not np.isfinite(uncertainty) or (
            sampling_ratio <= 0
            and ((remainders < uncertainty) & ((remainders > 0) | rois.error[roi_index].any())).any()
        ):
            result.error[roi_index] = np.nan  # the sample count depends on rounding
    return result


def draw_roi_pool(draw: Draw) -> Call:
    scale = draw.choice(None, 0.5, 2.0, label="spatial_scale")
    x, boxes, batch_indices = _draw_regions(draw, scale or 1)
    rois = np.column_stack([batch_indices, boxes]).astype(draw.dtype)
    return Call(
        [x, rois], {"pooled_shape": draw.integers(2, 1, 4, label="pooled_shape"), "spatial_scale": scale}
    )


@operator(draw_roi_pool)
def MaxRoiPool(x: Approx, rois: Approx, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Approx:
    """Follows Caffe's ROIPooling: corners are rounded and inclusive, and an empty bin is 0."""
    result = Approx.exact(np.zeros((len(rois.value), x.shape[1], *pooled_shape)), x.dtype)
    for roi_index, (index, *box) in enumerate(rois.value.tolist()):
        left, top, right, bottom = (int(c * spatial_scale + math.copysign(0.5, c)) for c in box)
        spans = [
            [
                slice(max(first + k * size // bins, 0), max(first - (k + 1) * -size // bins, 0))
                for k in range(bins)
            ]
            for first, size, bins in zip(
                (top, left), (max(bottom - top + 1, 1), max(right - left + 1, 1)), pooled_shape
            )
        ]
        for row, column in np.ndindex(*pooled_shape):
            if (cells := x[int(index), :, spans[0][row], spans[1][column]]).size:
                largest = cells.max((1, 2))
                result.value[roi_index, :, row, column], result.error[roi_index, :, row, column] = (
                    largest.value,
                    largest.error,
                )
    return result.mask_undefined(np.reshape(rois.error.any(1), (-1, 1, 1, 1)))
