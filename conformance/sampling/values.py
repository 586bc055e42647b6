"""Weighted sets of value ranges. Shrinking moves toward the first range of a set."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from conformance.core.dtypes import BOOL, FLOAT16, DType, get_integer_range, is_float


class Range(NamedTuple):
    distribution: str  # a distribution of `conformance.core.tensor_specs`
    low: float
    high: float
    weight: float = 1


@dataclass(frozen=True, eq=False)
class ValueRanges:
    floats: tuple[Range, ...]
    integers: tuple[Range, ...]


@cache
def clip_ranges_to_dtype(values: ValueRanges, dtype: DType) -> tuple[tuple[Range, ...], tuple[float, ...]]:
    """Returns the ranges of `values`, clipped to the finite values of `dtype`, and their weights."""
    if dtype == BOOL:
        return (Range("ramp", 0, 1), Range("integers", 0, 1)), (1, 6)
    max_float = 6e4 if dtype == FLOAT16 else 1e38
    dtype_min, dtype_max = (-max_float, max_float) if is_float(dtype) else get_integer_range(dtype)
    ranges = []
    for distribution, low, high, weight in values.floats if is_float(dtype) else values.integers:
        if distribution.endswith("magnitudes"):
            low = max(low, 1e-4) if dtype == FLOAT16 else low
            distribution = "magnitudes" if dtype_min == 0 else distribution
        if dtype == FLOAT16 and low > max_float / 4:  # two such values overflow a float16 accumulator
            weight *= 3
        if max(low, dtype_min) <= min(high, dtype_max):
            ranges.append(Range(distribution, max(low, dtype_min), min(high, dtype_max), weight))
    return tuple(ranges), tuple(entry.weight for entry in ranges)


@cache
def make_bounded_ranges(low: float, high: float) -> ValueRanges:
    """Returns ranges with no value outside [low, high]."""
    return ValueRanges((Range("uniform", low, high),), (Range("integers", low, high),))


_RAMP = Range("ramp", 1, 97)
_NORMAL = Range("normal", -3, 3, 8)
_SMALL_INTEGERS = Range("integers", -9, 9, 4)
_REPEATED_VALUES = Range("integers", -2, 2)

# For operators that only move or compare elements.
FULL_RANGES = ValueRanges(
    (_RAMP, _NORMAL, _REPEATED_VALUES, Range("uniform", -9, -1), Range("signed-magnitudes", 1e-30, 1e30, 2)),
    (
        _RAMP,
        _SMALL_INTEGERS,
        Range("integers", -(2**63), 2**64 - 1, 4),
        Range("integers", 2**32 - 4, 2**32 + 4),
        Range("integers", 2**53 - 4, 2**53 + 4),
    ),
)
# For sums, means, norms and activations: numerically unstable formulas fail, but results stay finite.
STRESS_RANGES = ValueRanges(
    (
        _RAMP,
        _NORMAL,
        _REPEATED_VALUES,
        Range("uniform", -9, -1),
        Range("uniform", -120, 120, 2),
        Range("uniform", 999, 1001),
        Range("signed-magnitudes", 1e-6, 1e6),
        Range("uniform", 2e4, 6e4),
    ),
    (_RAMP, _SMALL_INTEGERS, Range("integers", -1000, 1000), Range("integers", 2**32 - 4, 2**32 + 4)),
)
# For weights, and for operators that multiply many values.
SMALL_RANGES = ValueRanges(
    (Range("ramp", 1, 5), _NORMAL, _REPEATED_VALUES), (Range("ramp", 1, 5), _SMALL_INTEGERS)
)
POSITIVE_RANGES = ValueRanges(
    (_RAMP, Range("uniform", 0.1, 4, 6), Range("magnitudes", 1e-6, 1e6, 2)),
    (_RAMP, Range("integers", 1, 9, 3), Range("magnitudes", 1, 2**62, 2)),
)
