"""Error bounds for operations over whole rows: means, variances, products and orderings."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from conformance.core.dtypes import FLOAT32, FLOAT64, Array, DType, get_integer_range, is_float
from conformance.rounding.approx import Approx, Axes
from conformance.rounding.formats import EPSILON, MAX_FINITE, MIN_NORMAL, get_finite_magnitude
from conformance.rounding.functions import exp, inverse_sqrt, log

# A mean is moderate up to this magnitude, or this many standard deviations. Only then may a formula cancel it.
_MAX_MODERATE_MEAN = 16
_MAX_MODERATE_DEVIATIONS = 64
# A one-pass variance that loses more than this fraction of its value is wrong, whatever the mean.
_MAX_CANCELLED_FRACTION = 0.75


def mask_overflow(result: Approx, magnitude: Array) -> Approx:
    """Marks `result` undefined where intermediates of `magnitude` overflow. For float16, kernels can use float32."""
    limit = MAX_FINITE[FLOAT32] if is_float(result.dtype) else get_integer_range(result.dtype)[1]
    return result.mask_undefined(magnitude > limit)


def compute_sum(x: Approx, axes: Axes, keepdims: bool = True) -> Approx:
    return mask_overflow(
        x.sum(axes, keepdims), np.add.reduce(get_finite_magnitude(x.value), axes, keepdims=keepdims)
    )


def compute_squares(x: Approx) -> Approx:
    return mask_overflow(x * x, np.square(x.value, dtype=FLOAT64))


def compute_product(x: Approx, fold: Callable[[np.ufunc, Array], Array], term_count: int) -> Approx:
    """`fold` reduces or accumulates up to `term_count` elements with the given function, in any order."""
    value, magnitude = fold(np.multiply, x.value), np.abs(x.value, dtype=FLOAT64)
    error = fold(np.multiply, magnitude + x.error) - fold(np.multiply, magnitude)
    largest = fold(np.multiply, np.maximum(magnitude, 1))
    if is_float(x.dtype):
        relative = np.expm1(x.epsilon * max(term_count - 1, 0))  # factors near 1 can all round the same way
        may_flush = (
            fold(np.multiply, np.where(magnitude > 0, np.minimum(magnitude, 1), 1)) < MIN_NORMAL[FLOAT32]
        )
        error = error + relative * (np.abs(value) + error) + may_flush * MIN_NORMAL[FLOAT32] * largest
    return mask_overflow(Approx(value, error, x.dtype).add_rounding_error(0), largest)


def compute_shifted_log_sum(x: Approx, axes: Axes) -> tuple[Approx, Approx]:
    """Returns the maximum and log(sum(exp(x - maximum))). Any shift is valid, so the maximum is exact."""
    maximum = x.value.max(axes, keepdims=True, initial=-math.inf)
    shift = Approx.exact(np.where(np.isfinite(maximum), maximum, 0), x.dtype)
    return shift, log(exp(x - shift).sum(axes, keepdims=True))


class Moments(NamedTuple):
    """In float32, with the axes kept."""

    mean: Approx
    variance: Approx
    inverse_deviation: Approx


def compute_moments(x: Approx, axes: Axes, epsilon: float, precision: DType = FLOAT32) -> Moments:
    """The bounds admit two passes, Welford's method and, for a moderate mean, E[x²] - E[x]².

    `precision` is the type in which a kernel may compute a tree sum, and may store a moderate mean.
    """
    mean = Approx.exact(x.value, FLOAT32).mean(axes, True)
    count = x.size // max(mean.size, 1)

    def compute_mean(values: Array) -> Array:
        return np.asarray(values.sum(axes, keepdims=True) / count)

    variance = compute_mean(np.square(x.value - mean.value))
    deviation, size = np.sqrt(variance), np.abs(mean.value)
    moderate_mean = np.where(
        size <= _MAX_MODERATE_MEAN, size, np.minimum(size, _MAX_MODERATE_DEVIATIONS * deviation)
    )
    depth = 4 + math.log2(max(count, 1))
    relative = EPSILON[FLOAT32] * (depth + math.sqrt(count) / 4 + count / 8)
    storage_error = (EPSILON[precision] - EPSILON[FLOAT32]) * depth
    stored_mean_error = storage_error * (moderate_mean + deviation)

    deviation_error = mean.error + np.sqrt(compute_mean(np.square(x.error)))
    lower = np.maximum(deviation - deviation_error, 0) ** 2 * (1 - relative - storage_error)
    upper = (
        (deviation + deviation_error) ** 2 * (1 + relative + storage_error)
        + stored_mean_error**2
        + MIN_NORMAL[FLOAT32]
    )
    cancelled = np.minimum(3 * relative * moderate_mean**2, _MAX_CANCELLED_FRACTION * (lower + epsilon))
    lower, upper = lower - cancelled, upper + cancelled
    inverse = 1 / np.sqrt(variance + epsilon)
    spread = np.maximum(1 / np.sqrt(lower + epsilon) - inverse, inverse - 1 / np.sqrt(upper + epsilon))
    magnitude = (variance + size**2) * count
    return Moments(
        Approx(mean.value, mean.error + stored_mean_error + compute_mean(x.error), FLOAT32),
        mask_overflow(Approx(variance, np.maximum(upper - variance, variance - lower), FLOAT32), magnitude),
        mask_overflow(Approx(inverse, spread, FLOAT32).add_rounding_error(8), magnitude),
    )


def compute_root_mean_square(x: Approx, axes: Axes, epsilon: float, precision: DType = FLOAT32) -> Moments:
    """Returns the moments about zero."""
    sums = compute_sum(compute_squares(x.with_dtype(FLOAT32)), axes)
    count = x.size // max(sums.size, 1)
    square = (sums / count).add_rounding_error(
        (EPSILON[precision] / EPSILON[FLOAT32] - 1) * (2 + math.log2(max(count, 1)))
    )
    return Moments(Approx.exact(np.zeros(sums.shape), FLOAT32), square, inverse_sqrt(square + epsilon))


def standardize_values(x: Approx, moments: Moments, scale: Approx, bias: Approx | None = None) -> Approx:
    """Returns (x - mean) / deviation * scale + bias, in the type of `x`."""
    scores = (
        ((x.with_dtype(FLOAT32) - moments.mean) * moments.inverse_deviation)
        .with_dtype(x.dtype)
        .add_rounding_error(3)
    )
    scaled = scores * scale.broadcast_to(x.shape)
    return scaled if bias is None else scaled + bias.broadcast_to(x.shape)


def rank_values(x: Approx, descending: bool) -> tuple[Array, Array]:
    """Returns the indices of a stable sort of the last axis, and whether errors could change each of them."""
    keys = x.value if not descending else -x.value if is_float(x.dtype) else ~x.value
    order = np.argsort(keys, kind="stable")
    is_uncertain = np.zeros(order.shape, bool)
    if x.error.any():
        values, errors = (np.take_along_axis(each, order, -1) for each in (x.value.astype(FLOAT64), x.error))
        values = -values if descending else values
        highest_before = np.maximum.accumulate(values + errors, -1)[..., :-1]
        lowest_after = np.minimum.accumulate((values - errors)[..., ::-1], -1)[..., -2::-1]
        crossing = ~(highest_before <= lowest_after)
        is_uncertain[..., :-1] |= crossing
        is_uncertain[..., 1:] |= crossing
    return order, is_uncertain


def find_first_extreme(x: Approx, largest: bool) -> tuple[Array, Array]:
    """Returns the index of the first extreme element on the last axis, and whether errors could change it."""
    index = np.asarray(x.value.argmax(-1) if largest else x.value.argmin(-1))
    if not x.error.any():
        return index, np.zeros(index.shape, bool)
    return index, np.asarray(find_possible_extremes(x, largest).sum(-1) != 1)


def find_possible_extremes(x: Approx, largest: bool) -> Array:
    """Returns which elements may be the first extreme on the last axis. None may in a row with undefined ones."""
    values = x.value.astype(FLOAT64) * (1 if largest else -1)
    lower, upper = values - x.error, values + x.error
    # An element must be able to exceed all earlier ones, and to equal all later ones.
    is_possible = upper >= lower.max(-1, keepdims=True)
    is_possible[..., 1:] &= upper[..., 1:] > np.maximum.accumulate(lower, -1)[..., :-1]
    return is_possible
