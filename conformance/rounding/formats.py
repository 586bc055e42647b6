"""The limits of the floating-point types."""

import math

import ml_dtypes
import numpy as np

from conformance.core.dtypes import ALL_FLOATS, Array

_FORMATS = {dtype: ml_dtypes.finfo(dtype) for dtype in ALL_FLOATS}
EPSILON = {dtype: float(info.eps) for dtype, info in _FORMATS.items()}
MIN_NORMAL = {dtype: float(info.tiny) for dtype, info in _FORMATS.items()}
MAX_FINITE = {dtype: float(info.max) for dtype, info in _FORMATS.items()}


def is_all_finite(magnitude: Array) -> bool:
    """Returns whether the non-negative `magnitude` has no infinite or NaN element."""
    return bool(np.maximum.reduce(magnitude, None, initial=0) < math.inf)


def get_finite_magnitude(value: Array) -> Array:
    """Returns |value| in float64, with 0 for infinities, which have no rounding error."""
    magnitude = np.abs(value, dtype=np.float64)
    return magnitude if is_all_finite(magnitude) else np.where(magnitude == math.inf, 0, magnitude)


def compute_gap(a: Array, b: Array) -> Array:
    """Returns |a - b| in float64, which is 0 for equal infinities."""
    gap = np.abs(np.subtract(a, b, dtype=np.float64))
    return gap if is_all_finite(gap) else np.where(a == b, 0, gap)
