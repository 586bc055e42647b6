"""Normalisation over trailing or given axes, and over windows of channels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from conformance.core.case import trim_omitted
from conformance.core.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS
from conformance.operators.reduction import compute_norm, compute_power
from conformance.operators.registry import MICROSOFT, NodeInvocation, operator
from conformance.rounding import Approx
from conformance.rounding.functions import sqrt, where
from conformance.rounding.statistics import (
    compute_moments,
    compute_root_mean_square,
    compute_squares,
    standardize_values,
)
from conformance.sampling.draw import Call, Draw
from conformance.sampling.rows import STATISTICS_RANGES, draw_rows
from conformance.sampling.values import SMALL_RANGES, Range, ValueRanges

_CENTERED_RANGES = ValueRanges(
    (Range("ramp", -48, 48), Range("normal", -3, 3, 5), Range("uniform", -9, 9)), ()
)


def draw_epsilon(draw: Draw) -> float | None:
    return draw.choice(None, 0.5, 1e-2, 1e-6, 1e-12, weights=(4, 1, 2, 1, 1), label="epsilon")


def _get_trailing_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, rank), rank))


def draw_layer_norm(draw: Draw, statistic_count: int, biased: bool = False) -> Call:
    rank = draw.rank(1, label="rank")
    axis = draw.axis(rank, label="axis") if draw.boolean(0.6, label="has_axis") else None
    axes = _get_trailing_axes(-1 if axis is None else axis, rank)
    shape = draw_rows(draw, rank, axes, empty=False)
    inputs = [draw.tensor(shape, values=STATISTICS_RANGES, label="X")]
    for _ in range(1 + (biased and draw.boolean(0.6, label="has_B"))):
        broadcast = (
            draw.broadcastable_shape(shape if biased else shape[axes[0] :], label="parameter.shape")
            if all(shape) and draw.boolean(0.08, label="parameter.is_broadcast")
            else None
        )
        inputs.append(
            draw.tensor(
                shape[axes[0] :] if broadcast is None else broadcast, values=SMALL_RANGES, label="parameter"
            )
        )
    attributes = {
        "axis": axis,
        "epsilon": draw_epsilon(draw),
        "stash_type": draw.optional(1, 0.15, label="stash_type"),
    }
    return Call(
        inputs,
        attributes,
        trim_omitted([True, *(draw.boolean(0.25, label="has_statistic") for _ in range(statistic_count))]),
    )


@operator(partial(draw_layer_norm, statistic_count=2, biased=True))
def LayerNormalization(
    x: Approx,
    scale: Approx,
    bias: Approx | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Approx, ...]:
    moments = compute_moments(
        x, _get_trailing_axes(axis, x.ndim), epsilon, FLOAT32 if stash_type == 1 else x.dtype
    )
    return standardize_values(x, moments, scale, bias), moments.mean, moments.inverse_deviation


@operator(partial(draw_layer_norm, statistic_count=0))
@operator(
    partial(draw_layer_norm, statistic_count=1), "SimplifiedLayerNormalization", types=FLOATS, opsets=[17]
)
def RMSNormalization(
    x: Approx, scale: Approx, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Approx, Approx]:
    moments = compute_root_mean_square(
        x, _get_trailing_axes(axis, x.ndim), epsilon, FLOAT32 if stash_type == 1 else x.dtype
    )
    result = standardize_values(x, moments, scale)
    if scale.dtype != x.dtype:
        result = result.with_dtype(scale.dtype).add_rounding_error(2)
    return result, moments.inverse_deviation


def draw_skip_norm(draw: Draw, centered: bool) -> Call:
    rank = draw.choice(3, 2, weights=(4, 1), label="rank")
    shape = draw_rows(draw, rank, [-1], empty=False)
    skip = (
        draw.choice(shape, [1, *shape[1:]], shape[1:], weights=(6, 1, 1), label="skip.shape")
        if rank == 3 and all(shape)
        else shape
    )
    inputs = [
        draw.tensor(shape, values=STATISTICS_RANGES, label="input"),
        draw.tensor(
            skip, values=draw.choice(SMALL_RANGES, STATISTICS_RANGES, label="skip.value_ranges"), label="skip"
        ),
        draw.tensor(shape[-1:], values=SMALL_RANGES, label="gamma"),
    ]
    optional = [
        draw.tensor(shape[-1:], values=SMALL_RANGES, label="beta_or_bias")
        if draw.boolean(0.6, label="has_beta_or_bias")
        else None
        for _ in range(1 + centered)
    ]
    outputs = trim_omitted(
        [
            True,
            draw.boolean(0.05, label="has_mean"),
            draw.boolean(0.05, label="has_inv_std_var"),
            draw.boolean(0.4, label="has_input_skip_bias_sum"),
        ]
    )
    return Call([*inputs, *optional], {"epsilon": draw_epsilon(draw)}, outputs)


def _add_skip(x: Approx, skip: Approx, bias: Approx | None) -> Approx:
    skip = skip.broadcast_to(x.shape)
    if bias is None:
        return x + skip
    # A kernel may add the three terms in any order.
    return (x + skip + bias).add_rounding_error(0, x.epsilon * (np.abs(x.value) + np.abs(bias.value)))


@operator(partial(draw_skip_norm, centered=True), domain=MICROSOFT)
def SkipLayerNormalization(
    x: Approx,
    skip: Approx,
    gamma: Approx,
    beta: Approx | None = None,
    bias: Approx | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Approx, ...]:
    total = _add_skip(x, skip, bias)
    moments = compute_moments(total, -1, epsilon, x.dtype)
    return standardize_values(total, moments, gamma, beta), moments.mean, moments.inverse_deviation, total


@operator(partial(draw_skip_norm, centered=False), domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Approx, skip: Approx, gamma: Approx, bias: Approx | None = None, *, epsilon: float = 1e-12
) -> tuple[Approx, ...]:
    total = _add_skip(x, skip, bias)
    moments = compute_root_mean_square(total, -1, epsilon, x.dtype)
    return standardize_values(total, moments, gamma), moments.mean, moments.inverse_deviation, total


def draw_mean_variance(draw: Draw) -> Call:
    has_axes = draw.boolean(0.7, label="has_axes")
    rank = draw.rank(1, label="rank") if has_axes else 4
    axes = draw.axes(rank, 1, label="axes") if has_axes else None
    shape = draw_rows(draw, rank, axes or (0, 2, 3), empty=False)
    if draw.opset >= 29:
        return Call(
            [draw.tensor(shape, values=STATISTICS_RANGES, label="X")],
            {"axes": axes, "epsilon": draw_epsilon(draw)},
        )
    draw.dtype = FLOAT32  # the older function bodies add a float32 constant, whatever the type
    shape[axes[0] if axes else 0] += 2  # the older formula is ill-conditioned for a row with zero variance
    return Call([draw.tensor(shape, values=_CENTERED_RANGES, label="centered_X")], {"axes": axes})


def _find_epsilon_fault(invocation: NodeInvocation) -> str | None:
    x, axes = invocation.inputs[0], tuple(invocation.attributes.get("axes", (0, 2, 3)))
    if x is None or (
        x.size
        and all(-x.ndim <= a < x.ndim for a in axes)
        and not np.ptp(x.astype(FLOAT64), axes or None).all()
    ):
        return "it omits epsilon, and returns NaN for a row of equal values"
    return None


@operator(draw_mean_variance, cpu_fault=_find_epsilon_fault)
def MeanVarianceNormalization(
    x: Approx, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9, opset: int
) -> Approx:
    reduced_axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    if opset < 29:  # ONNX defines a one-pass variance in the element type
        mean = x.mean(reduced_axes, True)
        return (x - mean) / (sqrt(compute_squares(x).mean(reduced_axes, True) - mean * mean) + epsilon)
    mean, variance, _ = compute_moments(x, reduced_axes, 0)
    deviation = sqrt(variance)
    divisor = Approx(deviation.value + epsilon, np.minimum(deviation.error, deviation.value), FLOAT32)
    return (
        ((x.with_dtype(FLOAT32) - mean) / divisor)
        .add_rounding_error(8)
        .with_dtype(x.dtype)
        .add_rounding_error()
    )


def draw_lp_norm(draw: Draw) -> Call:
    rank = draw.rank(1, label="rank")
    axis = draw.axis(rank, label="axis") if draw.boolean(0.7, label="has_axis") else None
    x = draw.tensor(draw_rows(draw, rank, [-1 if axis is None else axis]), label="input")
    return Call([x], {"axis": axis, "p": draw.choice(None, 1, 2, weights=(2, 3, 1), label="p")})


@operator(draw_lp_norm)
def LpNormalization(x: Approx, *, axis: int = -1, p: int = 2) -> Approx:
    if p not in (1, 2):
        raise ValueError(f"p is {p}")
    zeros = ~np.asarray(x.value.any(axis, keepdims=True))
    result = where(zeros, x, (x / compute_norm(x, (axis,), p)).add_rounding_error())
    return result.mask_undefined(zeros & x.error.any(axis, keepdims=True))


def draw_lrn(draw: Draw) -> Call:
    """Runtimes commonly reject an even `size`, and ranks other than 4."""
    attributes = {
        "size": draw.choice(1, 3, 5, 7, 15, weights=(1, 5, 5, 2, 1), label="size"),
        "alpha": draw.choice(None, 1.0, 0.02, label="alpha"),
        "beta": draw.choice(None, 0.5, 1.0, 1.5, label="beta"),
        "bias": draw.choice(None, 2.0, 0.25, label="bias"),
    }
    return Call([draw.tensor(draw.dimensions(4, label="X.shape"), label="X")], attributes)


def _find_lrn_fault(invocation: NodeInvocation) -> str | None:
    if (x := invocation.inputs[0]) is None or x.size == 0:
        return None
    if x.ndim != 4 or invocation.attributes.get("size", 1) % 2 == 0:
        return "it supports only rank 4 and an odd size"
    attributes = {"alpha": 1e-4, "bias": 1.0, **invocation.attributes}
    bases = attributes["bias"] + attributes["alpha"] / attributes["size"] * np.square(x, dtype=FLOAT64)
    if (bases.max(1) > 30 * bases.min(1)).any():
        return "it updates the window sum by subtraction, which cancels after a large element"
    return None


@operator(draw_lrn, cpu_fault=_find_lrn_fault)
def LRN(x: Approx, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Approx:
    if x.size == 0:
        return x
    pads = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    padded = compute_squares(x.with_dtype(FLOAT32)).rearrange(lambda array: np.pad(array, pads))
    sums = padded.rearrange(lambda array: sliding_window_view(array, size, 1)).sum(-1)
    base = (sums * alpha / size + bias).with_dtype(x.dtype).add_rounding_error(size * (x.dtype == FLOAT16))
    factor = compute_power(base, -beta)
    return (x.with_dtype(FLOAT32) * factor).with_dtype(x.dtype).add_rounding_error(3)
