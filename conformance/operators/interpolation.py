"""Interpolation at positions that a kernel computes in float32 precision."""

from collections.abc import Callable, Sequence

import numpy as np

from conformance.core.dtypes import FLOAT32, Array, is_float
from conformance.rounding import Approx
from conformance.rounding.formats import EPSILON

POSITION_ERROR = 4 * EPSILON[FLOAT32]  # relative to the largest term of a position's formula


def compute_filter_weights(distances: Array, cubic: float | None) -> Array:
    """Returns the weights of a triangle filter, or of Keys' cubic filter with the coefficient `cubic`."""
    t = np.abs(distances)
    if cubic is None:
        return np.maximum(1 - t, 0)
    inner, outer = (cubic + 2) * t**3 - (cubic + 3) * t**2 + 1, cubic * (t**3 - 5 * t**2 + 8 * t - 4)
    return np.where(t <= 1, inner, np.where(t < 2, outer, 0))


def sum_weighted_taps(
    taps: Approx, weights: Array, axis: int, cubic: bool, weight_scale: Array | None = None
) -> Approx:
    """Kernels compute `weights` in the element type, with errors relative to `weight_scale` or the largest weight."""
    value = (taps.value * weights).sum(axis)
    weight_error = (16 if cubic else 3) * taps.epsilon
    if weight_scale is None:
        weight_scale = np.abs(weights).max(axis - taps.ndim, keepdims=True)
    error = taps.error * np.abs(weights) + weight_error * weight_scale * np.abs(taps.value)
    return Approx(value, error.sum(axis), taps.dtype).add_rounding_error(np.log2(2 * taps.shape[axis]))


def sample_with_uncertainty(
    sample: Callable[..., Approx], positions: Sequence[Array], uncertainties: Sequence[Array]
) -> Approx:
    """Returns `sample(*positions)`, with a tolerance for each position varying by its uncertainty."""
    result = sample(*positions)
    error = result.error
    for index, uncertainty in enumerate(uncertainties):
        if np.any(uncertainty):
            finite = np.nan_to_num(uncertainty, nan=0, posinf=0)
            shifted = (
                sample(*positions[:index], positions[index] + sign * finite, *positions[index + 1 :])
                for sign in (-1, 1)
            )
            deviations = (
                _compute_distance(other, result) + np.maximum(other.error - result.error, 0)
                for other in shifted
            )
            error = error + np.maximum(*deviations)
    return Approx(result.value, error, result.dtype)


def _compute_distance(a: Approx, b: Approx) -> Array:
    distance = np.abs(np.subtract(a.value, b.value, dtype=np.float64))
    return distance if is_float(a.dtype) else np.where(a.value != b.value, np.inf, 0)
