"""Softmax, LogSoftmax, Hardmax and the loss operators."""

import math
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from conformance.core.dtypes import INT32, INT64
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import softmax, where
from conformance.rounding.statistics import (
    compute_shifted_log_sum,
    compute_sum,
    find_first_extreme,
    find_possible_extremes,
)
from conformance.sampling.draw import Call, Draw
from conformance.sampling.rows import STATISTICS_RANGES, TIE_RANGES, draw_rows
from conformance.sampling.values import Range, ValueRanges, make_bounded_ranges

# The largest row maximum for which the tolerance admits x - (maximum + logarithm) as LogSoftmax.
_MAX_TYPICAL_LOGIT = 128
_WEIGHT_RANGES = ValueRanges((Range("ramp", 1, 5), Range("uniform", 0.1, 4, 3)), ())


def _get_row_axes(rank: int, axis: int | None, opset: int) -> tuple[int, ...]:
    """Before opset 13, a row spans all axes from `axis` on."""
    if opset >= 13:
        return (normalize_axis_index(-1 if axis is None else axis, rank),)
    return tuple(range(normalize_axis_index(1 if axis is None else axis, rank), rank))


def draw_softmax(draw: Draw, values: ValueRanges = STATISTICS_RANGES) -> Call:
    rank = draw.rank(1, label="rank")
    has_axis = draw.boolean(0.7, label="has_axis") or (rank == 1 and draw.opset < 13)
    axis = draw.axis(rank, negative=draw.opset >= 11, label="axis") if has_axis else None
    x = draw.tensor(
        draw_rows(draw, rank, _get_row_axes(rank, axis, draw.opset)), values=values, label="input"
    )
    if draw.boolean(0.12, label="is_masked"):  # an additive attention mask
        mask = draw.choice(-1e4, np.finfo(draw.dtype).min, -np.inf, label="mask_value")
        x = np.where(draw.random_generator(label="mask").random(x.shape) < 0.4, mask, x).astype(draw.dtype)
    return Call([x], {"axis": axis})


@operator(draw_softmax)
def Softmax(x: Approx, *, axis: int | None = None, opset: int) -> Approx:
    return softmax(x, _get_row_axes(x.ndim, axis, opset))


@operator(draw_softmax)
def LogSoftmax(x: Approx, *, axis: int | None = None, opset: int) -> Approx:
    maximum, logarithm = compute_shifted_log_sum(x, _get_row_axes(x.ndim, axis, opset))
    return (x - maximum - logarithm).add_rounding_error(
        0, x.epsilon * np.minimum(np.abs(maximum.value), _MAX_TYPICAL_LOGIT)
    )


@operator(partial(draw_softmax, values=TIE_RANGES))
def Hardmax(x: Approx, *, axis: int | None = None, opset: int) -> Approx:
    axes = _get_row_axes(x.ndim, axis, opset)
    if x.size == 0:
        return x
    rows = x.reshape(math.prod(x.shape[: axes[0]]), -1, math.prod(x.shape[axes[-1] + 1 :])).transpose(0, 2, 1)
    index, is_uncertain = find_first_extreme(rows, True)
    result = Approx.exact(np.arange(rows.shape[-1]) == index[..., None], x.dtype)
    if is_uncertain.any():
        is_possible = find_possible_extremes(rows, True)
        result = Approx(result.value, is_possible & is_uncertain[..., None], x.dtype)
        result = result.mask_undefined(~is_possible.any(-1, keepdims=True))
    return result.transpose(0, 2, 1).reshape(*x.shape)


def draw_loss(draw: Draw, outputs: int = 1) -> Call:
    draw.allow_empty = False  # runtimes commonly reject empty inputs
    shape = draw_rows(draw, draw.rank(2, 6, label="rank"), [1])
    classes, label_dtype = shape[1], draw.choice(INT64, INT32, label="target.dtype")
    labels = draw.tensor(
        [shape[0], *shape[2:]], label_dtype, make_bounded_ranges(0, classes - 1), label="target"
    )
    ignore_index = draw.choice(
        None,
        draw.integer(0, classes - 1, label="ignored_class"),
        -1,
        classes + 3,
        weights=(3, 2, 1, 1),
        label="ignore_index",
    )
    if ignore_index is not None and draw.boolean(0.8, label="has_ignored_targets"):
        labels = np.where(
            draw.random_generator(label="ignored_targets").random(labels.shape) < 0.3, ignore_index, labels
        ).astype(label_dtype)
    weights = (
        draw.tensor([classes], values=_WEIGHT_RANGES, label="weight")
        if draw.boolean(label="has_weight")
        else None
    )
    attributes = {
        "ignore_index": ignore_index,
        "reduction": draw.choice(None, "none", "sum", "mean", label="reduction"),
    }
    return Call(
        [draw.tensor(shape, label="input"), labels, weights],
        attributes,
        draw.integer(1, outputs, label="output_count"),
    )


@operator(draw_loss)
def NegativeLogLikelihoodLoss(
    x: Approx,
    labels: Approx,
    weights: Approx | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Approx:
    is_counted = labels.value.astype(INT64) != ignore_index
    classes = np.where(is_counted, labels.value, 0)
    if labels.shape != (x.shape[0], *x.shape[2:]) or (classes < 0).any():
        raise ValueError("labels must be non-negative and have the input's shape without its class axis")
    scores = x.rearrange(lambda array: np.take_along_axis(array, classes[:, None], 1)[:, 0])
    sample_weights = where(is_counted, x.make_constant(1) if weights is None else weights[classes], 0)
    losses = where(is_counted, -scores if weights is None else -scores * sample_weights, 0)
    losses = losses.mask_undefined(labels.error != 0)
    if reduction == "none":
        return losses
    total = compute_sum(losses, None, False)
    return {"sum": total, "mean": total / sample_weights.sum()}[reduction]


@operator(partial(draw_loss, outputs=2))
def SoftmaxCrossEntropyLoss(
    x: Approx,
    labels: Approx,
    weights: Approx | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Approx, Approx]:
    logarithms = LogSoftmax(x, axis=1, opset=13).mask_overflow()
    loss = NegativeLogLikelihoodLoss(
        logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logarithms
