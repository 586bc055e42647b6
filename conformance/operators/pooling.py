"""Pooling over sliding windows, and its inverses MaxUnpool and Col2Im."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOATS, INT64, Array, get_integer_range, is_float
from conformance.operators.reduction import compute_norm
from conformance.operators.registry import NodeInvocation, operator
from conformance.operators.windows import Windows, compute_windows, draw_windows
from conformance.rounding import Approx
from conformance.rounding.statistics import find_first_extreme
from conformance.rounding.summation import compute_summation_error
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.values import FULL_RANGES, STRESS_RANGES, Range, ValueRanges

_LP_POOL_RANGES = ValueRanges(
    (Range("ramp", 1, 9), Range("normal", -3, 3, 6), Range("uniform", -120, 120)), ()
)


def _draw_pool(
    draw: Draw, values: ValueRanges, *, dilations: int, ceil_mode: int
) -> tuple[Array, dict[str, Any]]:
    """`dilations` and `ceil_mode` are the first opsets in which the operator has those attributes."""
    rank = draw.choice(1, 2, 3, weights=(3, 6, 1.5), label="rank")
    batch, increments = (
        min(draw.dimension(label="batch"), 2),
        draw.integers(rank, 0, 4, label="increments") if draw.scale == Scale.SMALL else [0] * rank,
    )
    channels, *dimensions = draw.dimensions(rank + 1, empty=False, label="dimensions")
    dimensions = [dimension + increment for dimension, increment in zip(dimensions, increments)]
    attributes = draw_windows(
        draw, dimensions, dilations=draw.opset >= dilations, ceil_mode=draw.opset >= ceil_mode, pooling=True
    )
    windows = compute_windows(dimensions, **attributes)
    if not draw.is_within_size_limit(
        batch, channels, *windows.output_shape, max(math.prod(windows.kernel) // 4, 1)
    ):
        attributes = {
            "kernel_shape": [
                min(dimension, 2) if axis == 0 else 1 for axis, dimension in enumerate(dimensions)
            ]
        }
    elif (
        "dilations" not in attributes
        and "auto_pad" in attributes
        and draw.opset >= dilations
        and draw.boolean(0.3, label="has_same_dilations")
    ):
        attributes["dilations"] = [
            draw.integer(1, 2, label="dilations") if dimension > 2 * taps else 1
            for dimension, taps in zip(dimensions, windows.kernel)
        ]
    return draw.tensor([batch, channels, *dimensions], values=values, label="input"), attributes


def _find_same_padding_fault(invocation: NodeInvocation) -> str | None:
    if not invocation.attributes.get("auto_pad", "").startswith("SAME") or invocation.inputs[0] is None:
        return None
    if max(invocation.attributes.get("dilations", [1])) > 1:
        return "it ignores dilations in SAME padding"
    kernel = invocation.attributes["kernel_shape"]
    steps = zip(
        invocation.inputs[0].shape[2:], kernel, invocation.attributes.get("strides", [1] * len(kernel))
    )
    if any((dimension - 1) // stride * stride + taps < dimension for dimension, taps, stride in steps):
        return "it pads by a negative amount where SAME windows do not reach the end of an axis"
    return None


def _flatten_kernel_axes(gathered: Array, rank: int) -> Array:
    return gathered.reshape(*gathered.shape[:-rank], math.prod(gathered.shape[-rank:]))


def _gather_windows(x: Approx, windows: Windows, fill: float = 0) -> Approx:
    """Returns the shape [..., *output_shape, kernel size]."""
    rank = len(windows.kernel)
    return Approx(
        _flatten_kernel_axes(windows.gather(x.value, fill), rank),
        _flatten_kernel_axes(windows.gather(x.error), rank),
        x.dtype,
    )


def draw_max_pool(draw: Draw) -> Call:
    x, attributes = _draw_pool(draw, FULL_RANGES, dilations=10, ceil_mode=10)
    has_indices = draw.opset >= 8 and draw.boolean(0.25, label="has_indices")
    return Call(
        [x],
        {**attributes, "storage_order": draw.flag(label="storage_order") if has_indices else None},
        1 + has_indices,
    )


@operator(draw_max_pool, cpu_fault=_find_same_padding_fault)
def MaxPool(x: Approx, *, outputs: int, storage_order: int = 0, **window_attributes: Any) -> list[Approx]:
    dimensions = x.shape[2:]
    windows = compute_windows(dimensions, **window_attributes)
    taps = _gather_windows(x, windows, -math.inf if is_float(x.dtype) else get_integer_range(x.dtype)[0])
    flat_indices = np.arange(math.prod(dimensions)).reshape(dimensions, order="F" if storage_order else "C")
    window_indices = _flatten_kernel_axes(windows.gather(flat_indices, -1), len(dimensions))
    maximum = taps.max(-1).mask_undefined((window_indices < 0).all(-1))
    if outputs == 1:
        return [maximum]
    first, is_uncertain = find_first_extreme(taps, largest=True)
    tied = np.count_nonzero(taps.value == maximum.value[..., None], axis=-1) > 1  # ONNX defines no tie-break
    image_indices = np.take_along_axis(
        np.broadcast_to(window_indices, taps.shape), first.reshape(*maximum.shape, 1), -1
    )[..., 0]
    images = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(dimensions))
    indices = Approx.exact(images * flat_indices.size + image_indices, INT64)
    return [maximum, indices.mask_undefined(tied | is_uncertain.reshape(tied.shape).astype(bool))]


def draw_average_pool(draw: Draw) -> Call:
    x, attributes = _draw_pool(draw, STRESS_RANGES, dilations=19, ceil_mode=10)
    return Call([x], {**attributes, "count_include_pad": draw.flag(label="count_include_pad")})


@operator(draw_average_pool, cpu_fault=_find_same_padding_fault)
def AveragePool(x: Approx, *, count_include_pad: int = 0, **window_attributes: Any) -> Approx:
    windows = compute_windows(x.shape[2:], **window_attributes)
    counts = np.ones(())
    for axis, dimension in enumerate(x.shape[2:]):
        before, after = (windows.pads_begin[axis], windows.pads_end[axis]) if count_include_pad else (0, 0)
        positions = windows.get_input_indices(axis)
        counts = np.multiply.outer(counts, ((positions >= -before) & (positions < dimension + after)).sum(1))
    return _gather_windows(x, windows).sum(-1) / counts


def draw_lp_pool(draw: Draw) -> Call:
    x, attributes = _draw_pool(draw, _LP_POOL_RANGES, dilations=18, ceil_mode=18)
    return Call([x], {**attributes, "p": draw.choice(None, 1, 2, 3, label="p")})


@operator(draw_lp_pool, cpu_fault=_find_same_padding_fault)
def LpPool(x: Approx, *, p: float = 2, **window_attributes: Any) -> Approx:
    return compute_norm(
        _gather_windows(x, compute_windows(x.shape[2:], **window_attributes)), (x.ndim,), p, uses_pow=True
    )[..., 0]


def _compute_unpooled_shape(
    shape: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    pads: Sequence[int] | None,
) -> list[int]:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    steps = zip(shape[2:], kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
    return [*shape[:2], *((dimension - 1) * stride + taps - a - b for dimension, taps, stride, a, b in steps)]


def draw_unpool(draw: Draw) -> Call:
    rank = draw.choice(1, 2, 3, weights=(2, 4, 1), label="rank")
    shape = draw.dimensions(rank + 2, empty=False, grow=draw.scale < Scale.HUGE, label="shape")
    kernel = draw.integers(rank, 1, 3, label="kernel")
    strides = draw.optional(draw.integers(rank, 1, 2, label="strides"), label="has_strides")
    pads = draw.optional(
        [draw.integer(0, (taps - 1) // 2, label="pads") for taps in kernel * 2], 0.4, label="has_pads"
    )
    default_shape = _compute_unpooled_shape(shape, kernel, strides, pads)
    output_shape = draw.optional(
        [
            *default_shape[:2],
            *(dimension + draw.integer(0, 1, label="output_shape") for dimension in default_shape[2:]),
        ],
        0.3,
        label="has_output_shape",
    )
    indices = draw.random_generator(label="indices").choice(
        math.prod(output_shape or default_shape), shape, replace=False
    )
    inputs = [
        draw.tensor(shape, values=FULL_RANGES, label="input"),
        as_int64(indices),
        None if output_shape is None else as_int64(output_shape),
    ]
    return Call(inputs, {"kernel_shape": kernel, "strides": strides, "pads": pads})


@operator(draw_unpool)
def MaxUnpool(
    x: Approx,
    indices: Approx,
    output_shape: Approx | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Approx:
    shape = (
        output_shape.value.tolist()
        if output_shape
        else _compute_unpooled_shape(x.shape, kernel_shape, strides, pads)
    )
    if indices.shape != x.shape or (indices.value < 0).any():
        raise ValueError("indices must have the input's shape, and not be negative")

    def scatter(values: Array) -> Array:
        flat = np.zeros(math.prod(shape), values.dtype)
        flat[indices.value] = values
        return flat.reshape(shape)

    return x.rearrange(scatter)


def draw_col2im(draw: Draw) -> Call:
    rank, batch = draw.choice(2, 3, weights=(4, 1), label="rank"), draw.integer(1, 2, label="batch")
    channels, *dimensions = draw.dimensions(
        rank + 1, empty=False, grow=draw.scale < Scale.HUGE, label="dimensions"
    )
    attributes = draw_windows(draw, dimensions)
    attributes = {"kernel_shape": [1] * rank} if "auto_pad" in attributes else attributes
    windows = compute_windows(dimensions, **attributes)
    x = draw.tensor(
        [batch, channels * math.prod(windows.kernel), math.prod(windows.output_shape)], label="input"
    )
    return Call([x, as_int64(dimensions), as_int64(attributes.pop("kernel_shape"))], attributes)


def _find_col2im_fault(invocation: NodeInvocation) -> str | None:
    dilations = invocation.attributes.get("dilations", [1])
    return (
        "it computes wrong offsets for dilations on more than two axes"
        if len(dilations) > 2 and max(dilations) > 1
        else None
    )


@operator(draw_col2im, types=FLOATS, cpu_fault=_find_col2im_fault)
def Col2Im(x: Approx, image_shape: Approx, block_shape: Approx, **window_attributes: Any) -> Approx:
    dimensions = image_shape.value.tolist()
    windows, size = (
        compute_windows(dimensions, block_shape.value.tolist(), **window_attributes),
        math.prod(dimensions),
    )
    taps = math.prod(windows.kernel)
    window_indices = windows.gather(np.arange(size).reshape(dimensions), size).reshape(-1, taps).T.ravel()
    columns = x.reshape(x.shape[0] * (x.shape[1] // taps), len(window_indices))
    bins = (np.arange(len(columns.value))[:, None] * (size + 1) + window_indices).ravel()

    def sum_into_image(values: Array) -> Array:
        totals = np.bincount(bins, values.ravel(), len(values) * (size + 1)).reshape(len(values), size + 1)
        return totals[:, :size].reshape(x.shape[0], x.shape[1] // taps, *dimensions)

    total = sum_into_image(columns.value)
    rounding = (
        compute_summation_error(total, sum_into_image(np.abs(columns.value)), taps, x.dtype)
        if is_float(x.dtype)
        else 0
    )
    return Approx(total, sum_into_image(columns.error) + rounding, x.dtype)
