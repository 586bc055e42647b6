"""Operators that select elements by value."""

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT32, INT64, Array
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.functions import cast
from conformance.rounding.statistics import rank_values
from conformance.sampling.draw import Call, Draw, Scale, as_int64
from conformance.sampling.rows import TIE_RANGES, draw_rows
from conformance.sampling.values import FULL_RANGES, make_bounded_ranges


def _make_index_output(values: Array, *sources: Approx) -> Approx:
    """The indices are undefined if any of `sources` has a nonzero error bound."""
    return Approx(values, np.nan if any(source.error.any() for source in sources) else 0, INT64)


def _inject_zeros(draw: Draw, x: Array) -> Array:
    """Sets none, some or all elements of `x` to zero. Negative floats become negative zeros."""
    zero_fraction = draw.choice(0.0, 0.5, 0.95, 1.0, weights=(2, 6, 1, 1), label="zero_fraction")
    return (
        np.asarray(x * (draw.random_generator(label="zero_mask").random(x.shape) >= zero_fraction))
        if zero_fraction
        else x
    )


def draw_top_k(draw: Draw) -> Call:
    draw.scale = min(draw.scale, Scale.LARGE)
    rank = draw.rank(1, label="rank")
    axis = (
        draw.axis(rank, negative=draw.opset >= 11, label="axis")
        if draw.boolean(0.7, label="has_axis")
        else None
    )
    sort_axis = -1 if axis is None else axis
    shape = draw_rows(draw, rank, [sort_axis], empty=False)
    k = draw.choice(
        draw.integer(1, shape[sort_axis], label="any_k"), shape[sort_axis], weights=(4, 1), label="k"
    )
    x = (
        _inject_zeros(draw, draw.tensor(shape, values=TIE_RANGES, label="sparse_input"))
        if draw.boolean(0.1, label="is_sparse")
        else draw.tensor(shape, values=TIE_RANGES, label="input")
    )
    if draw.opset < 10:
        return Call([x], {"axis": axis, "k": k}, 2)
    if draw.opset < 11:
        return Call([x, as_int64([k])], {"axis": axis}, 2)
    attributes = {
        "axis": axis,
        "largest": draw.choice(None, 0, 1, label="largest"),
        "sorted": draw.choice(None, int(k > 1), label="sorted"),
    }
    return Call([x, as_int64([k])], attributes, 2)


@operator(draw_top_k)
def TopK(
    x: Approx, count: Approx | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Approx]:
    k = k if count is None else count.value.item()
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, and the axis has {x.shape[axis]} elements")
    rows = x.rearrange(lambda array: array.swapaxes(axis, -1))
    order, uncertain = (array[..., :k] for array in rank_values(rows, bool(largest)))
    values = rows.rearrange(lambda array: np.take_along_axis(array, order, -1))
    error = np.where(uncertain, rows.error.max(-1, keepdims=True, initial=0), values.error)
    results = Approx(values.value, error, x.dtype), Approx.exact(order, INT64).mask_undefined(uncertain)
    unordered = np.array(not sorted and k > 1)
    return [
        result.mask_undefined(unordered).rearrange(lambda array: array.swapaxes(axis, -1))
        for result in results
    ]


def draw_unique(draw: Draw) -> Call:
    draw.scale = min(draw.scale, Scale.TILED)
    shape = draw.shape(1, label="shape")
    axis = draw.axis(len(shape), label="axis") if draw.boolean(label="has_axis") else None
    if axis is not None:
        shape = [dimension or 1 for dimension in shape]  # runtimes differ on whether empty slices are equal
    x = draw.tensor(shape, values=TIE_RANGES, label="input")
    if axis is not None and draw.boolean(
        0.7, label="has_repeated_slices"
    ):  # slices that repeat, or differ in only a few elements
        random = draw.random_generator(label="random")
        repeated = x.take(random.integers(0, max(shape[axis] // 2, 1), shape[axis]), axis)
        x = np.where(random.random(shape) < shape[axis] / (3 * x.size), x, repeated)
    elif draw.boolean(0.2, label="is_sparse"):
        x = _inject_zeros(draw, x)
    outputs = [True, *(not draw.boolean(0.2, label="omits_output") for _ in range(3))]
    return Call(
        [x], {"axis": axis, "sorted": draw.choice(None, 0, 1, weights=(2, 3, 1), label="sorted")}, outputs
    )


@operator(draw_unique)
def Unique(x: Approx, *, axis: int | None = None, sorted: int = 1) -> list[Approx]:
    if axis is None:
        x, axis = x.reshape(x.size), 0
    _, first_indices, inverse, counts = np.unique(x.value, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first_indices)
        first_indices, inverse, counts = first_indices[order], np.argsort(order)[inverse], counts[order]
    values = Approx(x.value.take(first_indices, axis), x.error.max(initial=0), x.dtype)
    return [values, *(_make_index_output(array.reshape(-1), x) for array in (first_indices, inverse, counts))]


def draw_non_zero(draw: Draw) -> Call:
    draw.scale = min(draw.scale, Scale.LARGE)
    return Call(
        [_inject_zeros(draw, draw.tensor(draw.shape(1, label="shape"), values=FULL_RANGES, label="input"))]
    )


@operator(draw_non_zero)
def NonZero(x: Approx) -> Approx:
    return _make_index_output(np.argwhere(x.value).T, cast(x, BOOL))


def draw_compress(draw: Draw) -> Call:
    x = draw.tensor(draw.shape(1, label="shape"), values=FULL_RANGES, label="input")
    axis = (
        draw.axis(x.ndim, negative=draw.opset >= 11, label="axis")
        if draw.boolean(0.7, label="has_axis")
        else None
    )
    length = x.size if axis is None else x.shape[axis]
    length -= (
        draw.integer(0, length, label="omitted_count")
        if draw.boolean(0.25, label="is_condition_short")
        else 0
    )
    return Call([x, ~draw.tensor([length], BOOL, label="condition")], {"axis": axis})


@operator(draw_compress)
def Compress(x: Approx, condition: Approx, *, axis: int | None = None) -> Approx:
    mask = condition.value[: x.size if axis is None else x.shape[axis]]
    return x.rearrange(lambda array: np.compress(mask, array, axis)).mask_undefined(
        np.array(condition.error.any())
    )


def draw_non_max_suppression(draw: Draw) -> Call:
    images, classes = (
        draw.dimension(max_size=3, empty=False, label="images"),
        draw.dimension(max_size=4, empty=False, label="classes"),
    )
    count = (
        draw.dimension(label="count")
        if draw.scale == Scale.SMALL
        else draw.integer(60, 200, label="large_count")
    )
    centered = draw.flag(label="centered")
    # Integer coordinates keep every IoU either far from the thresholds or exactly on one.
    max_coordinate = draw.choice(4, 9, 20, label="max_coordinate")
    boxes = draw.tensor(
        [images, count, 4], FLOAT32, make_bounded_ranges(0, max_coordinate), label="boxes"
    ).round() + (centered or 0)
    scores = draw.tensor([images, classes, count], FLOAT32, make_bounded_ranges(0, 1), label="scores")
    if draw.boolean(0.2, label="has_tied_scores"):
        scores = (scores * 4).round() / 4
    shape = draw.choice([1], [], label="shape")
    optional_inputs = [
        np.full(
            shape,
            draw.choice(1000, draw.integer(0, count + 1, label="max_output_count"), label="max_output_boxes"),
            INT64,
        )
        if not draw.boolean(0.04, label="omits_max_output_boxes")
        else None,
        np.full(
            shape, draw.choice(0.5, 0.0, 103 / 1024, 307 / 1024, 717 / 1024, label="iou_threshold"), FLOAT32
        )
        if not draw.boolean(0.1, label="omits_iou_threshold")
        else None,
        np.full(shape, draw.choice(0.3, -1.0, 0.8, label="score_threshold"), FLOAT32)
        if draw.boolean(label="has_score_threshold")
        else None,
    ]
    return Call([boxes, scores, *optional_inputs], {"center_point_box": centered})


@operator(draw_non_max_suppression)
def NonMaxSuppression(
    boxes: Approx,
    scores: Approx,
    max_output_boxes: Approx | None = None,
    iou_threshold: Approx | None = None,
    score_threshold: Approx | None = None,
    *,
    center_point_box: int = 0,
) -> Approx:
    if boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not match scores of shape {scores.shape}")
    limit, threshold, min_score = (
        default if parameter is None else parameter.value.item()
        for parameter, default in ((max_output_boxes, 0), (iou_threshold, 0), (score_threshold, -np.inf))
    )
    first, second = boxes.value[..., :2], boxes.value[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for image, class_index in np.ndindex(scores.shape[:2]):
        low, high, row = lows[image], highs[image], scores.value[image, class_index]
        areas = (high - low).clip(0).prod(-1)
        candidates = np.argsort(-row, kind="stable")[: np.count_nonzero(row > min_score)]
        for _ in range(int(limit)):
            if candidates.size == 0:
                break
            best, candidates = candidates[0], candidates[1:]
            selected.append((image, class_index, best))
            overlap = (
                (np.minimum(high[best], high[candidates]) - np.maximum(low[best], low[candidates]))
                .clip(0)
                .prod(-1)
            )
            candidates = candidates[~(overlap / (areas[best] + areas[candidates] - overlap) > threshold)]
    return _make_index_output(np.array(selected, INT64).reshape(-1, 3), boxes, scores)
