"""Convolutions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.dtypes import Array
from conformance.operators.matrices import FACTOR_RANGES, draw_factors, draw_tile_dimension
from conformance.operators.registry import operator
from conformance.operators.windows import compute_spans, compute_windows, draw_windows
from conformance.rounding import Approx
from conformance.rounding.products import add_bias
from conformance.sampling.draw import Call, Draw, Scale

_MAX_GATHERED_ELEMENTS = 1 << 22  # in all windows together; larger inputs are multiplied in channel slices


@dataclass(frozen=True)
class ConvSpec:
    """The shapes and attributes of a convolution."""

    input_shape: list[int]
    weight_shape: list[int]
    output_channels: int
    attributes: dict[str, Any]


def _draw_dimensions(draw: Draw, rank_weights: Sequence[float]) -> tuple[int, int, int, int, list[int]]:
    """Returns the batch size, group count, input and output channels per group, and spatial shape."""
    rank = draw.choice(*range(1, len(rank_weights) + 1), weights=rank_weights, label="rank")
    group = draw.choice(1, 2, 3, 4, 8, weights=(14, 3, 2, 2, 0.5), label="group")
    batch = draw.choice(1, 2, 3, weights=(6, 3, 1), label="batch")
    if draw.scale == Scale.TILED and draw.boolean(0.6, label="is_tile_aligned"):
        dimensions = [
            *draw.integers(rank - 1, 1, 3, label="short_dimensions"),
            draw_tile_dimension(draw, 128 >> rank - 1),
        ]
        dimensions = [dimensions[axis] for axis in draw.permutation(rank, label="axis_order")]
        channels = draw.choice(draw_tile_dimension(draw, 32), 3, 1, weights=(6, 1, 1), label="channels")
        return min(batch, 2), min(group, 2), channels, draw_tile_dimension(draw, 64), dimensions
    if draw.scale == Scale.HUGE:
        return 1, 1, 1, 1, draw.dimensions(rank, empty=False, label="huge_dimensions")
    if draw.scale > Scale.SMALL:
        channels, output_channels, *dimensions = draw.dimensions(
            2 + rank, empty=False, label="large_dimensions"
        )
        return 1, min(group, 2), channels, output_channels, dimensions
    channels, output_channels = (
        draw.choice(1, 2, 3, 4, 5, 6, 7, 8, 9, weights=(4, 3, 3, 4, 1, 1, 1, 2, 1), label="channel_count")
        for _ in range(2)
    )
    if group > 1 and draw.boolean(0.45, label="is_depthwise"):
        channels, output_channels = 1, draw.choice(1, 2, weights=(3, 1), label="output_channels")  # depthwise
    if draw.allow_empty:
        batch, channels, output_channels = draw.choice(
            (0, channels, output_channels),
            (batch, 0, output_channels),
            (batch, channels, 0),
            label="empty_dimension",
        )
    return (
        batch,
        group,
        channels,
        output_channels,
        [draw.integer(1, (16, 9, 5, 3)[rank - 1], label="spatial_dimension") for _ in range(rank)],
    )


def _vary_default_attributes(draw: Draw, attributes: dict[str, Any], group: int) -> dict[str, Any]:
    """Sometimes sets the default attributes explicitly or omits `kernel_shape`, as exporters do."""
    rank = len(attributes["kernel_shape"])
    if draw.boolean(0.2, label="has_explicit_defaults"):
        attributes = {"strides": [1] * rank, "dilations": [1] * rank, "group": 1} | attributes
    return (
        attributes
        | {"kernel_shape": draw.optional(attributes["kernel_shape"], 0.6, label="has_kernel_shape")}
        | ({"group": group} if group > 1 else {})
    )


def draw_conv_spec(draw: Draw, rank_weights: Sequence[float] = (6, 11, 3, 0.3)) -> ConvSpec:
    """`rank_weights[i]` is the weight of spatial rank `i + 1`."""
    batch, group, channels, output_channels, dimensions = _draw_dimensions(draw, rank_weights)
    attributes = draw_windows(draw, dimensions)
    windows = compute_windows(dimensions, **attributes)
    padded = map(sum, zip(windows.pads_begin, dimensions, windows.pads_end))
    if draw.scale > Scale.SMALL and not draw.is_within_size_limit(
        *padded, max(channels, output_channels) // 4 + 1
    ):
        attributes = {"kernel_shape": [min(dimension, 2) for dimension in dimensions]}
    w = [group * output_channels, channels, *attributes["kernel_shape"]]
    return ConvSpec(
        [batch, group * channels, *dimensions],
        w,
        group * output_channels,
        _vary_default_attributes(draw, attributes, group),
    )


def draw_conv_transpose_spec(draw: Draw, rank_weights: Sequence[float] = (10, 10, 1.5)) -> ConvSpec:
    batch, group, channels, output_channels, dimensions = _draw_dimensions(draw, rank_weights)
    max_extent = (
        1 if draw.scale == Scale.HUGE else 2 if draw.scale > Scale.SMALL and len(dimensions) > 1 else 5
    )
    kernel = [
        min(draw.choice(1, 2, 3, 4, 5, weights=(3, 4, 5, 2, 1), label="kernel"), max_extent)
        for _ in dimensions
    ]
    attributes: dict[str, Any] = {"kernel_shape": kernel}
    strides = dilations = [1] * len(dimensions)
    output_padding = [0] * len(dimensions)
    if draw.boolean(0.75, label="has_strides"):
        strides = attributes["strides"] = [
            min(draw.choice(1, 2, 3, 4, weights=(2, 7, 3, 1), label="strides"), max_extent)
            for _ in dimensions
        ]
        if draw.boolean(0.65, label="uses_output_padding"):
            output_padding = attributes["output_padding"] = [
                draw.integer(1, s - 1, label="output_padding")
                if s > 1 and draw.boolean(0.8, label="has_output_padding")
                else 0
                for s in strides
            ]
    if draw.boolean(0.25, label="has_dilations"):
        dilations = attributes["dilations"] = [
            min(draw.integer(1, 3, label="dilations"), max_extent) for _ in dimensions
        ]
    extents = [span + padding for span, padding in zip(compute_spans(kernel, dilations), output_padding)]
    full_sizes = [
        (dimension - 1) * stride + extent for dimension, stride, extent in zip(dimensions, strides, extents)
    ]
    # ONNX does not define the window positions if the requested output is larger than they cover.
    is_covered = all(extent >= stride for extent, stride in zip(extents, strides))
    mode = draw.choice("plain", "pads", "auto_pad", "output_shape", weights=(3, 4, 2, 1.5), label="mode")
    if mode == "pads":
        before = [draw.integer(0, min(full_size - 1, 3), label="before") for full_size in full_sizes]
        attributes["pads"] = before + [
            draw.integer(0, min(full_size - 1 - pad_begin, 3), label="pads")
            for full_size, pad_begin in zip(full_sizes, before)
        ]
    elif mode == "auto_pad":
        attributes["auto_pad"] = (
            draw.choice("SAME_UPPER", "SAME_LOWER", "VALID", weights=(3, 3, 1), label="auto_pad")
            if is_covered
            else "VALID"
        )
    elif mode == "output_shape":
        attributes["output_shape"] = [
            full_size - draw.integer(0, min(full_size - dimension, 3), label="output_shape")
            for full_size, dimension in zip(full_sizes, dimensions)
        ]
        attributes["auto_pad"] = draw.choice(
            None, "SAME_UPPER", "SAME_LOWER", weights=(3, 1, 1), label="output_shape.auto_pad"
        )
    w = [group * channels, output_channels, *kernel]
    return ConvSpec(
        [batch, group * channels, *dimensions],
        w,
        group * output_channels,
        _vary_default_attributes(draw, attributes, group),
    )


def draw_conv_call(draw: Draw, spec: ConvSpec) -> Call:
    bias = (
        draw.tensor([spec.output_channels], values=FACTOR_RANGES, label="bias")
        if draw.boolean(label="has_bias")
        else None
    )
    return Call([*draw_factors(draw, spec.input_shape, spec.weight_shape), bias], spec.attributes)


def _add_channel_bias(y: Approx, bias: Approx | None, term_count: int) -> Approx:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError(f"bias shape {bias.shape} does not match {y.shape[1]} output channels")
    return add_bias(y, bias and bias.reshape(bias.size, *[1] * (y.ndim - 2)), term_count)


def _get_kernel_shape(w: Approx, kernel_shape: Sequence[int] | None) -> tuple[int, ...]:
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} does not match weight shape {w.shape}")
    return w.shape[2:]


@operator(lambda draw: draw_conv_call(draw, draw_conv_spec(draw)))
def Conv(
    x: Approx,
    w: Approx,
    bias: Approx | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **window_attributes: Any,
) -> Approx:
    kernel = _get_kernel_shape(w, kernel_shape)
    windows = compute_windows(x.shape[2:], kernel, **window_attributes)
    rank, batch, channels, output_channels = len(kernel), x.shape[0], w.shape[1], w.shape[0] // group
    position_count = math.prod(windows.output_shape)

    def convolve(images: Array, filters: Array) -> Array:
        """Computes in float64, in which sums of 8-bit products are exact."""
        images, filters = np.asarray(images, float), np.asarray(filters, float)
        patches = windows.gather(images.reshape(batch, group, channels, *x.shape[2:]))
        patches = patches.transpose(0, 1, 2, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank))
        filters = filters.reshape(group, output_channels, channels, *kernel)
        step = max(_MAX_GATHERED_ELEMENTS * channels // max(patches.size, 1), 1)
        total = np.zeros((batch, group, output_channels, position_count))
        for start in range(0, channels, step):
            depth = min(step, channels - start) * math.prod(kernel)
            left, right = filters[:, :, start : start + step], patches[:, :, start : start + step]
            total += left.reshape(group, output_channels, depth) @ right.reshape(
                batch, group, depth, position_count
            )
        return total.reshape(batch, w.shape[0], *windows.output_shape)

    if x.shape[1] != group * channels:
        raise ValueError(f"{x.shape[1]} input channels do not match weight shape {w.shape} and group {group}")
    term_count = math.prod(w.shape[1:])
    return _add_channel_bias(x.sum_products(w, convolve, term_count), bias, term_count)


@operator(lambda draw: draw_conv_call(draw, draw_conv_transpose_spec(draw)))
def ConvTranspose(
    x: Approx,
    w: Approx,
    bias: Approx | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Approx:
    kernel, (batch, _, *dimensions) = _get_kernel_shape(w, kernel_shape), x.shape
    rank, channels, output_channels = len(dimensions), w.shape[0] // group, w.shape[1]
    steps, dilation_array = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
    covered = steps * (np.array(dimensions) - 1) + 1
    full_size = covered + dilation_array * (np.array(kernel) - 1) + (output_padding or 0)
    if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        output = np.array(output_shape[-rank:]) if output_shape else steps * dimensions
        excess = np.maximum(full_size - output, 0)
        before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
    else:
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        output = full_size - before - after
    if x.shape[1] != w.shape[0] or min(*output, *before, *steps - 1, *dilation_array - 1) < 0:
        raise ValueError(f"weight shape {w.shape} or the attributes do not match input shape {x.shape}")

    def scatter_products(images: Array, filters: Array) -> Array:
        images = images.reshape(batch, group, channels, math.prod(dimensions))
        filters = (
            filters.reshape(group, channels, output_channels, math.prod(kernel)).transpose(3, 0, 2, 1).copy()
        )
        accumulator = np.zeros((batch, group * output_channels, *np.maximum(full_size, before + output)))
        for tap, weights in zip(np.ndindex(*kernel), filters):
            region = (
                slice(offset, offset + max(length, 0), step)
                for offset, length, step in zip(dilation_array * tap, covered, steps)
            )
            accumulator[(slice(None), slice(None), *region)] += (weights @ images).reshape(
                batch, group * output_channels, *dimensions
            )
        return accumulator[(slice(None), slice(None), *map(slice, before, before + output))]

    term_count = channels * math.prod(
        -(-taps * math.gcd(step, dilation) // step)
        for taps, step, dilation in zip(kernel, steps, dilation_array)
    )
    return _add_channel_bias(x.sum_products(w, scatter_products, int(term_count)), bias, int(term_count))
