"""WGSL may replace a subnormal by zero, and by nothing else.

An error bound covers both readings, but also the values around them, and is undefined where they enclose
a pole. This module evaluates each reading on its own, and keeps the one that a target's element matches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import FLOAT64, FLOATS, Array
from conformance.operators import interpreter
from conformance.operators.registry import get_families
from conformance.oracle.comparison import compute_distance, has_same_type
from conformance.oracle.periodic import ELEMENTWISE_FAMILIES
from conformance.rounding import Approx
from conformance.rounding.formats import MIN_NORMAL

# One WGSL operation each, so a subnormal result too is either accurate or zero.
_PRIMITIVES = frozenset({"Add", "Sub", "Mul", "Div", "Reciprocal", "Cast", "CastLike"})
# In these, an output element reads at most one element of each input, so the readings cannot mix.
_UNMIXED_FAMILIES = ELEMENTWISE_FAMILIES | {"gathering", "joining", "shaping", "slicing"}
_MIXING_OPERATORS = frozenset(
    {"BiasSplitGelu", "Clip", "Max", "Min"}
)  # min and max may return either subnormal
_MAX_INDEPENDENT_INPUTS = 3


def select_readings(
    case: Case, outputs: Sequence[Array], bounds: Sequence[Approx], cpu: Sequence[Array] | None
) -> Sequence[Approx] | None:
    """Returns `bounds` narrowed to the readings nearest to `outputs`, or None if subnormals do not matter."""
    if len(outputs) != len(bounds):
        return None
    names = [name for name, x in case.inputs.items() if _has_subnormals(x)]
    is_primitive = len(case.nodes) == 1 and case.nodes[0].op in _PRIMITIVES
    if not (names or is_primitive):
        return None
    is_elementwise = (
        len(case.nodes) == 1
        and case.nodes[0].op not in _MIXING_OPERATORS
        and len(names) <= _MAX_INDEPENDENT_INPUTS
        and not _UNMIXED_FAMILIES.isdisjoint(get_families(case))
    )
    with np.errstate(all="ignore"):
        if not any(_needs_readings(*pair, is_elementwise, bool(names)) for pair in zip(outputs, bounds)):
            return None
        readings = list(_evaluate_readings(case, names, is_elementwise)) if names else [bounds]
        selected = []
        for index, (actual, bound) in enumerate(zip(outputs, bounds)):
            candidates = [reading[index] for reading in readings]
            if is_primitive and bound.dtype in FLOATS:
                candidates = [x for candidate in candidates for x in _split_subnormal_results(candidate)]
            if cpu is not None and not is_primitive:  # a target as accurate as the CPU passes
                first = candidates[0]
                error = np.maximum(
                    first.error, np.fmin(compute_distance(cpu[index], first.value), bound.error)
                )
                candidates[0] = Approx(first.value, error, first.dtype)
            selected.append(_select_nearest(actual, bound, candidates, is_elementwise))
        return selected


def _has_subnormals(x: Array) -> bool:
    """Tests the bit patterns, since NumPy's float16 arithmetic is slow."""
    if not (x.dtype in FLOATS and x.size):
        return False
    unsigned = f"u{x.itemsize}"
    min_normal = int(np.array(MIN_NORMAL[x.dtype], x.dtype).view(unsigned))
    # The shift drops the sign, and the subtraction wraps zero to the maximum.
    return bool(((np.atleast_1d(x).view(unsigned) << 1) - 1).min() < 2 * min_normal - 1)


def _needs_readings(actual: Array, bound: Approx, is_elementwise: bool, has_subnormal_inputs: bool) -> bool:
    """False if `actual` has only ordinary rounding errors, or if the readings could not narrow `bound`."""
    if not has_same_type(actual, bound):
        return has_subnormal_inputs
    is_affected = is_elementwise | ~np.isfinite(bound.error)
    if not has_subnormal_inputs:
        is_affected = np.abs(bound.value) < (MIN_NORMAL[bound.dtype] if bound.dtype in FLOATS else 0)
    if not is_affected.any():
        return False
    distance = compute_distance(actual[is_affected], bound.value[is_affected])
    return not (distance <= 4 * bound.epsilon * np.abs(bound.value[is_affected], dtype=FLOAT64)).all()


def _evaluate_readings(case: Case, names: Sequence[str], is_elementwise: bool) -> Iterator[list[Approx]]:
    """Yields the outputs with no input flushed, then with each subset of `names` flushed, or with all of them."""
    for count in range(len(names) + 1) if is_elementwise else (0, len(names)):
        for subset in combinations(names, count):
            inputs = dict(case.inputs)
            for name in subset:
                x = inputs[name]
                inputs[name] = np.where(np.abs(x) < MIN_NORMAL[x.dtype], np.copysign(0, x), x).astype(x.dtype)
            try:
                yield interpreter.evaluate_case(replace(case, inputs=inputs), may_flush=False)
            except Exception:
                if not subset:  # otherwise the flushed input is invalid, as a step of zero is
                    raise


def _split_subnormal_results(x: Approx) -> tuple[Approx, Approx]:
    """Returns `x` without the tolerance for flushing, and `x` flushed."""
    min_normal = MIN_NORMAL[x.dtype]
    is_subnormal = np.abs(x.value) < min_normal
    # Subnormals have a fixed spacing, and a quotient may be 2.5 times that from the exact value.
    error = np.where(is_subnormal, np.minimum(x.error, 3 * x.epsilon * min_normal * (x.value != 0)), x.error)
    return Approx(x.value, error, x.dtype), Approx(
        np.where(is_subnormal, 0, x.value), error * ~is_subnormal, x.dtype
    )


def _select_nearest(
    actual: Array, bound: Approx, candidates: Sequence[Approx], is_elementwise: bool
) -> Approx:
    """Prefers a matching candidate, then an undefined one. Where readings can mix, a defined `bound` is kept."""
    candidates = [x for x in candidates if has_same_type(actual, x)]
    if not candidates:
        return bound
    value, error = candidates[0].value, candidates[0].error
    for candidate in candidates[1:]:
        is_matched = np.isfinite(error) & (compute_distance(actual, value) <= error)
        is_better = ~is_matched & (
            (compute_distance(actual, candidate.value) <= candidate.error) | ~np.isfinite(candidate.error)
        )
        value, error = (
            np.where(is_better, candidate.value, value),
            np.where(is_better, candidate.error, error),
        )
    if not is_elementwise and has_same_type(actual, bound):
        is_defined = np.isfinite(bound.error)
        value, error = np.where(is_defined, bound.value, value), np.where(is_defined, bound.error, error)
    return Approx(value, error, bound.dtype)
