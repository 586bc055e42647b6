"""Compares outputs with one reference's, element by element."""

from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT64, Array, get_dtype_name, is_float
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.oracle.mismatch import describe_mismatch
from conformance.rounding import Approx
from conformance.rounding.candidates import AmbiguousApprox
from conformance.rounding.distributions import RandomApprox
from conformance.rounding.formats import is_all_finite

UNDEFINED_MESSAGE = "differs only where WebGPU or ONNX leaves the result undefined"
ORDER_DEPENDENT_MESSAGE = (
    "differs from the CPU where indices repeat; ONNX does not define which update is kept"
)


def has_same_type(actual: Array | None, expected: Approx) -> bool:
    """Returns whether the element type and the shape are equal."""
    return actual is not None and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)


def compute_distance(actual: Array, expected: Array) -> Array:
    """Returns |actual - expected|. It is 0 for equal infinities or two NaNs, and at least 1 for distinct integers."""
    distance = np.abs(actual.astype(FLOAT64) - expected.astype(FLOAT64, copy=False))
    if not is_float(expected.dtype):
        return np.maximum(distance, actual != expected)
    if is_all_finite(distance):
        return distance
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, distance)


def find_defined_elements(actual: Array, expected: Approx) -> Array:
    """Returns where the tolerance applies: not to undefined elements, nor to an overflow that it admits."""
    is_defined = np.isfinite(expected.error)
    if is_float(expected.dtype) and (is_infinite := np.isinf(actual)).any():
        return is_defined & ~(is_infinite & expected.may_overflow() & ((actual > 0) == (expected.value > 0)))
    return is_defined


def compare_outputs(
    names: Sequence[str], outputs: Sequence[Array], reference: Sequence[Approx | None]
) -> Outcome:
    """None in `reference` stands for an output that the reference does not provide."""
    if len(outputs) != len(reference):
        return Outcome(Verdict.SHAPE, f"the output count is {len(outputs)}, expected {len(reference)}")
    pairs = [(name, actual, x) for name, actual, x in zip(names, outputs, reference) if x is not None]
    for name, actual, expected in pairs:
        if actual.dtype != expected.dtype:
            actual_name, expected_name = get_dtype_name(actual.dtype), get_dtype_name(expected.dtype)
            return Outcome(Verdict.DTYPE, f"{name} is {actual_name}, expected {expected_name}")
        if actual.shape != expected.shape:
            return Outcome(
                Verdict.SHAPE, f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}"
            )
    max_ratio, indeterminate = 0.0, None
    with np.errstate(all="ignore"):
        for name, actual, expected in pairs:
            if not actual.size:
                continue
            if isinstance(expected, RandomApprox) and (message := expected.find_distribution_error(actual)):
                return Outcome(Verdict.VALUE, f"{name}: {message}")
            if (actual == expected.value).all():
                continue
            outcome = _compare_values(name, actual, expected)
            if outcome.verdict == Verdict.VALUE:
                return outcome
            if outcome.verdict == Verdict.INDETERMINATE:
                indeterminate = indeterminate or outcome
            max_ratio = max(max_ratio, outcome.tolerance_ratio)
    return indeterminate or Outcome(Verdict.PASS, tolerance_ratio=max_ratio)


def _compare_values(name: str, actual: Array, expected: Approx) -> Outcome:
    if isinstance(expected, AmbiguousApprox):
        outcome = _compare_values(name, actual, expected.select_matching(actual))
        if outcome.verdict != Verdict.VALUE and expected.is_order_dependent:
            sequential = _compare_values(name, actual, expected.get_preferred())
            if sequential.verdict == Verdict.VALUE:
                return Outcome(Verdict.INDETERMINATE, ORDER_DEPENDENT_MESSAGE, sequential.mismatch)
        return outcome
    distance = compute_distance(actual, expected.value)
    is_defined: Array | bool = True
    if not ((distance <= expected.error).all() and is_all_finite(expected.error)):
        is_defined = find_defined_elements(actual, expected)
        if (is_wrong := is_defined & ~(distance <= expected.error)).any():
            return Outcome(Verdict.VALUE, "", describe_mismatch(name, actual, expected, distance, is_wrong))
        if (differs := ~is_defined & ~_is_close(actual, expected)).any():
            mismatch = describe_mismatch(name, actual, expected, distance, differs)
            return Outcome(Verdict.INDETERMINATE, UNDEFINED_MESSAGE, mismatch)
    ratio = np.fmax.reduce(distance / expected.error, None, where=is_defined, initial=0)
    return Outcome(Verdict.PASS, tolerance_ratio=float(ratio))


def _is_close(actual: Array, expected: Approx) -> Array:
    """Distinguishes `pass` from `indeterminate` for undefined elements."""
    if not is_float(expected.dtype):
        return actual == expected.value
    rounded = expected.to_array().astype(FLOAT64)
    return np.isclose(actual.astype(FLOAT64), rounded, expected.epsilon**0.5, 0, equal_nan=True)
