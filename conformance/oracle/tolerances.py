"""Tolerances for the references that carry none of their own: the CPU's outputs and a case's expected outputs."""

from collections.abc import Sequence

import numpy as np

from conformance.core.dtypes import FLOAT64, Array, is_float
from conformance.operators.interpreter import apply_default_tolerance
from conformance.oracle.comparison import compute_distance, find_defined_elements, has_same_type
from conformance.rounding import Approx
from conformance.rounding.formats import get_finite_magnitude

# The CPU's approximations are not bound by WGSL's accuracy table, so it may use this multiple of a tolerance.
_CPU_TOLERANCE_FACTOR = 4
# ONNX Runtime's own test runner accepts this error, so the expected outputs in its files are no more accurate.
_EXPECTED_OUTPUT_TOLERANCE = 1e-3


def widen_to_cpu(cpu: Sequence[Array], specification: Sequence[Approx]) -> list[Approx] | None:
    """Returns `specification` with tolerances that include `cpu`, or None if the two disagree."""
    widened = []
    for output, expected in zip(cpu, specification):
        if not has_same_type(output, expected):
            return None
        with np.errstate(all="ignore"):
            distance = compute_distance(output, expected.value)
            if not (distance <= expected.error).all():
                distance = np.where(find_defined_elements(output, expected), distance, 0)
                factor = _CPU_TOLERANCE_FACTOR if is_float(expected.dtype) else 1
                if not ((distance <= factor * expected.error) | (distance == 0)).all():
                    return None
                if (distance > expected.error).any():
                    expected = Approx(expected.value, np.maximum(expected.error, distance), expected.dtype)
        widened.append(expected)
    return widened


def attach_tolerances(
    outputs: Sequence[Array | None], specification: Sequence[Approx] | None
) -> list[Approx | None]:
    """Both the reference that computed `outputs` and the target round, so the specification's bound counts twice."""
    results: list[Approx | None] = []
    for index, output in enumerate(outputs):
        if output is not None and specification is not None and has_same_type(output, specification[index]):
            rounding = 2 * specification[index].error
            magnitude = np.nan_to_num(get_finite_magnitude(output.astype(FLOAT64)))
            error = rounding + specification[index].epsilon * magnitude * (rounding > 0)
            results.append(Approx(output, error, output.dtype))
        else:
            results.append(None if output is None else apply_default_tolerance(output))
    return results


def widen_for_case_file(reference: Approx, stored: Array) -> Approx:
    """Admits the expected output `stored`, which was computed elsewhere and may have few digits."""
    if not (is_float(reference.dtype) and has_same_type(stored, reference)):
        return reference
    magnitude = np.nan_to_num(get_finite_magnitude(reference.value))
    slack = max(_EXPECTED_OUTPUT_TOLERANCE, reference.epsilon) * magnitude + _get_decimal_error(stored)
    return Approx(reference.value, _CPU_TOLERANCE_FACTOR * reference.error + slack, reference.dtype)


def _get_decimal_error(stored: Array) -> float:
    """Returns the error of rounding to the decimals that `stored` uses. Integers count as accurate."""
    values = stored[np.isfinite(stored)]
    for decimals in range(8):
        if np.array_equal(values.astype(FLOAT64).round(decimals).astype(values.dtype), values):
            unit = 10.0**-decimals
            return unit / 2 + 1e-6 if decimals in (1, 2) else min(unit, _EXPECTED_OUTPUT_TOLERANCE)
    return 0.0
