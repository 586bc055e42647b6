"""Scatter operators."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import BOOL, FLOAT64, INT64, UINT64, Array, get_integer_range, is_float
from conformance.operators.gathering import (
    compute_element_coordinates,
    draw_element_shapes,
    normalize_indices,
)
from conformance.operators.registry import operator
from conformance.rounding import Approx
from conformance.rounding.candidates import AmbiguousApprox
from conformance.rounding.formats import MAX_FINITE, MIN_NORMAL
from conformance.rounding.functions import where
from conformance.sampling.draw import Call, Draw, Scale
from conformance.sampling.indices import (
    draw_axis_indices,
    draw_flat_indices,
    draw_index_dtype,
    draw_index_tuples,
    draw_negative_indices,
)
from conformance.sampling.values import FULL_RANGES, STRESS_RANGES, Range, ValueRanges

_FACTOR_RANGES = ValueRanges(
    (Range("ramp", 1, 2), Range("signed-magnitudes", 0.5, 2, 3), Range("signed-magnitudes", 0.95, 1.05, 3)),
    (Range("ramp", 1, 3), Range("integers", -3, 3, 3), Range("integers", 1, 2)),
)
_RANGES_BY_REDUCTION = {"add": STRESS_RANGES, "mean": STRESS_RANGES, "mul": _FACTOR_RANGES}
_MAX_REDUCED_ROWS = 100_000  # reducing more update rows than this is slow with a sort or atomics


def _reduce_at(combine: np.ufunc, data: Array, targets: Array, updates: Array) -> Array:
    result = data.copy()
    combine.at(result, targets, updates)
    return result


def _replace_elements(data: Approx, targets: Array, updates: Approx, shape: Sequence[int]) -> Approx:
    """Where `targets` repeats an index, ONNX allows any of its updates. A sequential kernel keeps the last."""
    result = data.rearrange(np.copy)
    result.value[targets], result.error[targets] = updates.value, updates.error
    is_overwritten = result.value[targets] != updates.value
    if not is_overwritten.any():
        return result.reshape(*shape)
    return AmbiguousApprox(
        result.reshape(*shape), targets[is_overwritten], updates[is_overwritten], is_order_dependent=True
    )


def _add_updates(data: Approx, targets: Array, updates: Approx, steps: Array) -> tuple[Approx, Array]:
    """Returns the sums and the sums of magnitudes. Atomics add in any order, and round each step to the type."""
    total = _reduce_at(np.add, data.value, targets, updates.value)
    magnitude = _reduce_at(
        np.add, np.abs(data.value, dtype=FLOAT64), targets, np.abs(updates.value, dtype=FLOAT64)
    )
    error = _reduce_at(np.add, data.error, targets, updates.error)
    if is_float(data.dtype):
        error += data.epsilon * (
            np.minimum(steps, 2 * np.sqrt(steps)) * magnitude + steps / 4 * np.abs(total)
        )
        error += np.minimum(magnitude, steps * MIN_NORMAL[data.dtype])
    return Approx(total, error, data.dtype), magnitude


def _average_updates(data: Approx, targets: Array, updates: Approx, steps: Array) -> Approx:
    if is_float(data.dtype):
        return where(steps == 0, data, _add_updates(data, targets, updates, steps)[0] / (steps + 1))
    wide = UINT64 if data.dtype == UINT64 else INT64
    total, magnitude = _add_updates(data.with_dtype(wide), targets, updates.with_dtype(wide), steps)
    mean = Approx(total.value // (steps + 1).astype(wide), total.error, data.dtype)
    return mean.mask_undefined((steps > 0) & (magnitude >= get_integer_range(wide)[1]))


def _multiply_updates(data: Approx, targets: Array, updates: Approx, steps: Array) -> Approx:
    product = _reduce_at(np.multiply, data.value, targets, updates.value)
    first, factors = (np.abs(x.value, dtype=FLOAT64) for x in (data, updates))
    error = np.zeros(data.shape)
    if data.error.any() or updates.error.any():
        upper = _reduce_at(np.multiply, first + data.error, targets, factors + updates.error)
        error = upper - _reduce_at(np.multiply, first, targets, factors)
    if not is_float(data.dtype):
        return Approx(product, error, data.dtype)
    # The extreme partial products, from multiplying all large or all small factors first.
    max_partial = _reduce_at(np.multiply, np.maximum(first, 1), targets, np.maximum(factors, 1))
    min_partial = _reduce_at(np.multiply, np.minimum(first, 1), targets, np.minimum(factors, 1))
    flushed = np.where(
        (steps > 0) & (min_partial < MIN_NORMAL[data.dtype]),
        np.abs(product) + MIN_NORMAL[data.dtype] * max_partial,
        0,
    )
    error += np.expm1(steps * data.epsilon) * np.abs(product) + flushed * (product != 0)
    return Approx(product, error, data.dtype).mask_undefined(max_partial > MAX_FINITE[data.dtype])


def _reduce_updates(data: Approx, targets: Array, updates: Approx, reduction: str) -> Approx:
    if reduction in ("max", "min"):
        extreme = _reduce_at(
            np.maximum if reduction == "max" else np.minimum, data.value, targets, updates.value
        )
        return Approx(extreme, _reduce_at(np.maximum, data.error, targets, updates.error), data.dtype)
    steps = np.bincount(targets, minlength=data.size)
    if reduction == "mul":
        return _multiply_updates(data, targets, updates, steps)
    if reduction == "mean" and data.dtype != BOOL:
        return _average_updates(data, targets, updates, steps)
    if reduction != "add":
        raise ValueError(f"there is no reduction {reduction!r} of {data.dtype}")
    total, magnitude = _add_updates(data, targets, updates, steps)
    return total.mask_undefined(magnitude > MAX_FINITE.get(data.dtype, math.inf))


def _scatter_updates(
    data: Approx, indices: Approx, coordinates: Sequence[Array], updates: Approx, reduction: str
) -> Approx:
    """`coordinates` index the leading axes of `data`. An inexact index makes the whole result undefined."""
    # An added leading axis gives index tuples of length 0 their shape.
    leading_index = np.zeros(np.shape(coordinates[0]) if len(coordinates) else indices.shape[:-1], INT64)
    targets = np.arange(data.size).reshape(1, *data.shape)[(leading_index, *coordinates)]
    if targets.shape != updates.shape or data.dtype != updates.dtype:
        raise ValueError("the shape or type of updates is inconsistent with indices and data")
    flat = data.reshape(-1), targets.reshape(-1), updates.reshape(-1)
    if reduction == "none":
        result = _replace_elements(*flat, data.shape)
    else:
        result = _reduce_updates(*flat, reduction).reshape(*data.shape)
    return result.mask_undefined(np.True_) if indices.error.any() else result


def _draw_reduction(draw: Draw, rows: int) -> str | None:
    if draw.opset < 16 or rows > _MAX_REDUCED_ROWS or not draw.boolean(0.6, label="has_reduction"):
        return None
    names = ["add", "mul", "none", "add", *["max", "min"] * (draw.opset >= 18)]
    return draw.choice(*names, *["mean"] * 4 * (draw.opset >= 29 and draw.dtype != BOOL), label="reduction")


def draw_scatter_nd(draw: Draw) -> Call:
    shape = draw.shape(1, 6, label="data.shape")
    length = (
        0
        if draw.opset >= 29 and draw.boolean(0.1, label="has_empty_tuples")
        else draw.integer(1, len(shape), label="tuple_length")
    )
    capacity, width = math.prod(shape[:length]), math.prod(shape[length:])
    reduction = _draw_reduction(draw, capacity)
    distinct = reduction in (None, "none")
    max_count = (
        capacity
        if distinct
        else capacity * draw.choice(2, 8, 40, weights=(6, 2, 1), label="collision_factor")
    )
    max_count = max_count if draw.is_within_size_limit(max_count, width) else capacity
    index_shape = []
    for _ in range(draw.choice(1, 2, 0, 3, weights=(6, 3, 1, 1), label="indices.rank") if capacity else 1):
        index_shape.append(
            0
            if not max_count or (draw.allow_empty and draw.boolean(0.2, label="indices.is_empty"))
            else draw.integer(1, max_count, label="indices.shape")
        )
        max_count //= max(index_shape[-1], 1)
    values = _RANGES_BY_REDUCTION.get(reduction or "none", FULL_RANGES)
    data, updates = (
        draw.tensor(shape, values=values, label="data"),
        draw.tensor(index_shape + shape[length:], values=values, label="updates"),
    )
    indices = draw_index_tuples(draw, index_shape, shape[:length], distinct=distinct)
    return Call([data, indices, updates], {"reduction": reduction})


@operator(draw_scatter_nd)
def ScatterND(data: Approx, indices: Approx, updates: Approx, *, reduction: str = "none") -> Approx:
    components = np.moveaxis(normalize_indices(indices, data.shape[: indices.shape[-1]]), -1, 0)
    return _scatter_updates(data, indices, list(components), updates, reduction)


def draw_scatter_elements(draw: Draw) -> Call:
    shape, index_shape, axis = draw_element_shapes(draw)
    scatter_axis, reduction = axis or 0, _draw_reduction(draw, math.prod(index_shape))
    size = shape[scatter_axis]
    if reduction in (None, "none"):
        index_shape[scatter_axis] = min(index_shape[scatter_axis], size)
        ramp = np.indices([*index_shape[:scatter_axis], size, *index_shape[scatter_axis:][1:]], sparse=True)[
            scatter_axis
        ]
        lanes = np.broadcast_to(ramp, [*index_shape[:scatter_axis], size, *index_shape[scatter_axis:][1:]])
        indices = (
            draw.random_generator(label="indices")
            .permuted(lanes, axis=scatter_axis)
            .take(np.arange(index_shape[scatter_axis]), scatter_axis)
        )
        indices = (draw_negative_indices(draw, indices, size) if draw.opset >= 11 else indices).astype(
            draw_index_dtype(draw)
        )
    else:
        index_shape[scatter_axis] *= (
            draw.choice(1, 4, 20, weights=(6, 2, 1), label="collision_factor")
            if draw.scale == Scale.SMALL
            else 1
        )
        indices = draw_axis_indices(draw, index_shape, size)
    values = _RANGES_BY_REDUCTION.get(reduction or "none", FULL_RANGES)
    inputs = [
        draw.tensor(shape, values=values, label="data"),
        indices,
        draw.tensor(index_shape, values=values, label="updates"),
    ]
    return Call(inputs, {"axis": axis, "reduction": reduction})


@operator(draw_scatter_elements, "Scatter")
@operator(draw_scatter_elements)
def ScatterElements(
    data: Approx, indices: Approx, updates: Approx, *, axis: int = 0, reduction: str = "none"
) -> Approx:
    return _scatter_updates(
        data, indices, compute_element_coordinates(data.shape, indices, axis), updates, reduction
    )


def draw_tensor_scatter(draw: Draw) -> Call:
    shape = draw.shape(2, 6, label="past_cache.shape")
    axis = draw.integer(1, len(shape) - 1, label="axis") - len(shape) * draw.boolean(
        0.35, label="axis.is_negative"
    )
    axis_attribute = axis if len(shape) == 2 or draw.boolean(0.7, label="has_axis") else None
    axis, mode = (
        axis_attribute or -2,
        draw.choice(None, "linear", "circular", weights=(1, 1, 2), label="mode"),
    )
    cache, capacity = draw.tensor(shape, values=FULL_RANGES, label="past_cache"), shape[axis]
    shape[axis] = draw.integer(int(capacity > 0 and not draw.allow_empty), capacity, label="sequence_length")
    max_start = 3 * capacity if mode == "circular" else capacity - shape[axis]
    starts = draw.optional(draw_flat_indices(draw, shape[0], max_start + 1), 0.8, label="has_write_indices")
    return Call(
        [cache, draw.tensor(shape, values=FULL_RANGES, label="update"), starts],
        {"axis": axis_attribute, "mode": mode},
    )


@operator(draw_tensor_scatter)
def TensorScatter(
    cache: Approx,
    update: Approx,
    write_indices: Approx | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Approx:
    starts = write_indices or Approx.exact(np.zeros(cache.shape[0]), INT64)
    if axis % cache.ndim == 0 or mode not in ("linear", "circular") or (starts.value < 0).any():
        raise ValueError("axis, mode or write_indices is invalid")
    coordinates = list(np.indices(update.shape, sparse=True))
    coordinates[axis] = coordinates[axis] + starts.value[coordinates[0]]
    if mode == "circular":
        coordinates[axis] %= cache.shape[axis]
    return _scatter_updates(cache, starts, coordinates, update, "none")
