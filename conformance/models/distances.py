"""Measures how far a tensor is from its reference."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT64, Array, DType, is_float
from conformance.models.values import FLOAT16_MAX

_MASK_MAGNITUDE = 1e30
_FLOAT16_MIN_NORMAL = 2.0**-14
_CHUNK_SIZE = 1 << 16
_SAMPLE_SIZE = 4099


class Distance(NamedTuple):
    l2: float  # relative to the reference's norm
    peak: float  # the largest error, relative to its element's magnitude plus a typical one
    scale: float  # the relative difference of the RMS values; it is defined for different shapes too
    log_scale: float = 0.0  # the absolute logarithm of their ratio


UNBOUNDED = Distance(math.inf, math.inf, math.inf, math.inf)


def get_max_distance(distances: Iterable[Distance]) -> Distance:
    return Distance(*map(max, zip(*distances)))


@np.errstate(all="ignore")
def measure_distance(actual: Any, expected: Array, dtype: DType, has_float16_range: bool = False) -> Distance:
    """`dtype` is the model's type of the tensor. `actual` is None if it could not be computed.

    Where `expected` is infinite or as large as a mask value, `actual` need only be so too, with the same sign.
    Where it is NaN, `actual` is ignored. With `has_float16_range`, a subnormal may be zero.
    """
    if actual is None:
        return UNBOUNDED
    if actual.shape != expected.shape:
        actual_rms, expected_rms = (np.sqrt(np.mean(np.square(x, dtype=FLOAT64))) for x in (actual, expected))
        ratio = actual_rms / expected_rms
        return UNBOUNDED._replace(
            scale=_replace_nan(abs(ratio - 1)), log_scale=_replace_nan(abs(np.log(ratio)))
        )
    limit = FLOAT16_MAX if dtype == FLOAT16 else _MASK_MAGNITUDE
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    typical_magnitude = _estimate_typical_magnitude(expected, limit)
    squared_error = squared_actual = squared_expected = peak = 0.0
    for start in range(0, expected.size, _CHUNK_SIZE):
        actual_chunk, expected_chunk = (x[start : start + _CHUNK_SIZE] for x in (actual, expected))
        a, e = actual_chunk.astype(FLOAT64), expected_chunk.astype(FLOAT64)
        magnitudes = np.abs(e)
        if not magnitudes.max() < limit:
            is_extreme, is_ordinary = magnitudes >= limit, magnitudes < limit
            if not (a[is_extreme] * np.sign(e[is_extreme]) >= limit / 2).all():
                return UNBOUNDED
            a, e, magnitudes = a[is_ordinary], e[is_ordinary], magnitudes[is_ordinary]
        error = np.abs(a - e)
        if not is_float(dtype):
            error = np.maximum(error, actual_chunk != expected_chunk)  # float64 cannot hold every int64
        elif has_float16_range:
            error[(magnitudes < _FLOAT16_MIN_NORMAL) & ((a == 0) | (error <= 2.0**-24))] = 0
        squared_error += _sum_squares(error)
        squared_actual, squared_expected = (
            squared_actual + _sum_squares(a),
            squared_expected + _sum_squares(e),
        )
        peak = max(peak, _replace_nan((error / (magnitudes + typical_magnitude)).max(initial=0)))
    l2 = _replace_nan(math.sqrt(_replace_nan(squared_error / (squared_expected or expected.size or 1))))
    ratio = math.sqrt(squared_actual / squared_expected) if squared_expected else 1 + l2
    return Distance(l2, peak, min(_replace_nan(abs(ratio - 1)), l2), _replace_nan(abs(np.log(ratio))))


@np.errstate(all="ignore")
def estimate_relative_error(actual: Any, expected: Array) -> float:
    """The L2 distance of an evenly spaced sample. It guides searches and decides no verdict."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if actual is expected:
        return 0.0
    a, e = (_sample_elements(x) for x in (actual, expected))
    if not np.abs(e).max(initial=0) < _MASK_MAGNITUDE:
        a, e = a[np.abs(e) < _MASK_MAGNITUDE], e[np.abs(e) < _MASK_MAGNITUDE]
    a -= e
    return math.sqrt(_replace_nan(_sum_squares(a) / (_sum_squares(e) or 1)))


def _sum_squares(array: Array) -> Any:
    """Without BLAS, whose threads cost more than they save on a chunk."""
    return np.einsum("i,i", array, array)


def _sample_elements(array: Array) -> Array:
    return array.reshape(-1)[:: array.size // _SAMPLE_SIZE | 1].astype(FLOAT64)


def _estimate_typical_magnitude(expected: Array, limit: float) -> float:
    """An upper quantile, which outliers and mask values do not dominate as they do the RMS."""
    for elements in (_sample_elements(expected), expected):
        magnitudes = np.abs(elements.astype(FLOAT64, copy=False))
        magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < limit)]
        if magnitudes.size:
            return float(np.partition(magnitudes, index := magnitudes.size * 3 // 4)[index])
    return 1.0


def _replace_nan(value: Any) -> float:
    return math.inf if math.isnan(value) else float(value)
