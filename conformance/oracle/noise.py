"""Tests a whole output for bias and for excess noise, which worst-case bounds on its elements cannot detect."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import FLOAT16, FLOAT64, Array, is_float
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.operators import interpreter
from conformance.oracle.mismatch import describe_mismatch
from conformance.rounding import Approx
from conformance.rounding.formats import EPSILON
from conformance.rounding.summation import use_statistical_bounds

# Up to this relative RMS error, which a few float16 roundings cause, an output passes without the test.
_NEGLIGIBLE_ERROR = 4 * EPSILON[FLOAT16]
# Errors are clipped to this multiple of their statistical bound, so that outliers cannot decide the test. They
# occur where rounding inverts a comparison, and the worst-case bounds have already checked them.
_MAX_BOUND_MULTIPLE = 4
# Multiples of the 5σ random bound: the RMS error may be 2σ in a large tensor, and a mean error 7.5 standard errors.
_RMS_LIMIT, _SAMPLING_LIMIT = 0.4, 1.5


def check_noise(
    case: Case, outputs: Sequence[Array], specification: Sequence[Approx], cpu: Sequence[Array] | None
) -> Outcome | None:
    """Returns a `value` outcome if outputs that are within their tolerances are too inaccurate as a whole."""
    if not any(x.dtype == FLOAT16 for x in (*outputs, *case.inputs.values())):
        return None  # the worst-case bounds of float32 are tight enough
    with np.errstate(all="ignore"):
        indices = [index for index, pair in enumerate(zip(outputs, specification)) if _is_inaccurate(*pair)]
        if not indices:
            return None
        with use_statistical_bounds(0):
            systematic = interpreter.evaluate_case(case)
        with use_statistical_bounds(1):
            total = interpreter.evaluate_case(case)
        for index in indices:
            actual, expected = outputs[index], specification[index]
            random_bound = np.maximum(total[index].error - systematic[index].error, 0)
            systematic_bound = systematic[index].error
            if cpu is not None:  # a target as accurate as the CPU passes
                systematic_bound = np.fmax(systematic_bound, np.abs(cpu[index] - expected.value))
            if failure := _test_output(actual, expected, systematic_bound, random_bound):
                message, tolerance = failure
                distance = np.abs(actual - expected.value)
                bounded = Approx(expected.value, tolerance, expected.dtype)
                mismatch = describe_mismatch(
                    case.outputs[index], actual, bounded, distance, distance > tolerance
                )
                return Outcome(Verdict.VALUE, message, mismatch)
    return None


def _compute_norm(x: Array) -> float:
    return math.sqrt(np.square(x).sum())


def _is_inaccurate(actual: Array, expected: Approx) -> bool:
    if not (is_float(actual.dtype) and expected.error.any()):
        return False
    errors, values = actual.astype(FLOAT64) - expected.value, expected.value
    if not (is_defined := np.isfinite(errors + expected.error)).all():
        errors, values = errors[is_defined], values[is_defined]
    return _compute_norm(errors) > _NEGLIGIBLE_ERROR * _compute_norm(values)


def _test_output(
    actual: Array, expected: Approx, systematic_bound: Array, random_bound: Array
) -> tuple[str, Array] | None:
    """Returns the description of the failed test, and tolerances that some elements of `actual` exceed."""
    all_errors = actual - expected.value
    is_defined = np.isfinite(all_errors + expected.error + systematic_bound + random_bound)
    values, errors, systematic, random = (
        np.asarray(x)[is_defined] for x in (expected.value, all_errors, systematic_bound, random_bound)
    )
    limit = _MAX_BOUND_MULTIPLE * (systematic + random)
    errors, signal = np.clip(errors, -limit, limit), _compute_norm(values)
    if not (signal and random.any()):
        return None
    # Elements that are equal up to a sign and a power of two have the same rounding errors.
    duplication = values.size / np.unique(np.abs(np.frexp(values)[0])).size

    gain = np.vdot(errors, values) / signal**2
    sampling_error = _SAMPLING_LIMIT * math.sqrt(duplication) * _compute_norm(random * values)
    max_gain = math.hypot(np.vdot(systematic, np.abs(values)), sampling_error) / signal**2
    if abs(gain) > max_gain:
        direction = "large" if gain > 0 else "small"
        message = (
            f"the output as a whole is {abs(gain):.1%} too {direction}; rounding explains {max_gain:.1%}"
        )
        return message, np.where(is_defined, max_gain * np.abs(expected.value), np.nan)

    # Few independent elements, or a few with most of the variance, make the RMS itself vary more.
    sample_count = max((_compute_norm(random) ** 2 / _compute_norm(random**2)) ** 2 / duplication, 1)
    random_weight = _RMS_LIMIT + _SAMPLING_LIMIT / math.sqrt(sample_count)
    rms, max_rms = _compute_norm(errors) / signal, _compute_norm(systematic + random_weight * random) / signal
    if rms > max_rms:
        message = f"the RMS error is {rms:.1%} of the output; rounding explains {max_rms:.1%}"
        return message, np.where(is_defined, systematic_bound + random_weight * random_bound, np.nan)
    return None
