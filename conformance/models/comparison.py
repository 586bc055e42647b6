"""Decides whether a tensor of an end-to-end run is within its noise floor."""

import math
from dataclasses import dataclass

import numpy as np

from conformance.core.dtypes import FLOAT16, FLOAT32, is_float
from conformance.core.verdicts import Verdict
from conformance.models.distances import UNBOUNDED, Distance, get_max_distance
from conformance.models.reference import ExpectedTensor
from conformance.models.rounding_noise import ROUNDING_UNITS
from conformance.models.tensors import Tensor

# The tolerances, as multiples of the noise floor.
L2_MARGIN, _PEAK_MARGIN, _SCALE_MARGIN = 4, 8, 4
_SCALE_TOLERANCE = (
    0.5  # of the L2 floor: rounding noise barely changes a tensor's RMS, but a wrong factor does
)
_MIN_SCALE_SIZE = 256  # with fewer elements, the RMS is as noisy as the elements are
MAX_USABLE_FLOOR = 0.1
_NOISY_LOG_SCALE_TOLERANCES = (math.log(1.5), math.log(1000))  # the minimum and maximum
_GROSS_ERROR_RATIO = 100  # of the noise floor


@dataclass(frozen=True)
class Comparison:
    run_index: int
    key: str
    name: str
    actual: Tensor
    expected: ExpectedTensor
    distance: Distance
    noise_floor: Distance
    verdict: Verdict
    is_intermediate: bool = False  # it stands in for an output that is too noisy

    @property
    def is_wrong(self) -> bool:
        return self.verdict != Verdict.PASS

    @property
    def is_noisy(self) -> bool:
        """Whether correct runs differ so much that only the type, finiteness and RMS say anything."""
        return self.noise_floor.l2 > MAX_USABLE_FLOOR

    def is_gross(self, is_discontinuous: bool) -> bool:
        """Whether it is wrong by more than any other sample of the rounding noise could account for."""
        if self.verdict == Verdict.DTYPE or (self.is_wrong and math.isinf(self.distance.scale)):
            return True
        is_far = self.distance.l2 > _GROSS_ERROR_RATIO * self.noise_floor.l2
        return self.is_wrong and is_far and not is_discontinuous


def compare_tensor(
    run_index: int,
    key: str,
    name: str,
    actual: Tensor,
    expected: ExpectedTensor,
    is_intermediate: bool = False,
) -> Comparison:
    """An intermediate tensor may have another float type, as it does after a conversion to mixed precision."""
    noise_floor = get_noise_floor(expected)
    if actual.dtype == expected.dtype or (
        is_intermediate and is_float(actual.dtype) and is_float(expected.dtype)
    ):
        distance = expected.measure_distance(actual)
        verdict = classify_distance(distance, actual, expected)
    else:
        distance, verdict = UNBOUNDED, Verdict.DTYPE
    return Comparison(run_index, key, name, actual, expected, distance, noise_floor, verdict, is_intermediate)


def get_noise_floor(expected: ExpectedTensor) -> Distance:
    """At least the rounding of the tensor itself. Integers have no minimum."""
    if not is_float(expected.dtype):
        return expected.noise_floor
    unit = ROUNDING_UNITS[FLOAT16 if expected.has_float16_range else FLOAT32]
    return get_max_distance([expected.noise_floor, Distance(unit / 2, unit, unit / 4)])


def classify_distance(distance: Distance, actual: Tensor, expected: ExpectedTensor) -> Verdict:
    floor, has_scale = get_noise_floor(expected), is_float(expected.dtype) and actual.size >= _MIN_SCALE_SIZE
    if actual.shape != expected.tensor.shape:
        is_data_dependent = math.isinf(floor.l2) and len(actual.shape) == len(expected.tensor.shape)
        if not is_data_dependent:
            return Verdict.SHAPE
    l2_tolerance = L2_MARGIN * floor.l2
    if floor.l2 > MAX_USABLE_FLOOR:
        scale_tolerance = float(np.clip(_SCALE_MARGIN * floor.log_scale, *_NOISY_LOG_SCALE_TOLERANCES))
        is_finite = math.isfinite(distance.scale) or not (actual.size and expected.tensor.size)
        is_close = is_finite and not (has_scale and distance.log_scale > scale_tolerance)
        if has_scale:  # a change of the RMS that rounding explains is part of the L2 distance too
            l2_tolerance += min(
                distance.scale, math.expm1(min(_SCALE_MARGIN * floor.log_scale, scale_tolerance))
            )
    else:
        scale_tolerance = max(_SCALE_MARGIN * floor.scale, _SCALE_TOLERANCE * floor.l2)
        is_close = distance.peak <= _PEAK_MARGIN * floor.peak and not (
            has_scale and distance.scale > scale_tolerance
        )
    return Verdict.PASS if is_close and distance.l2 <= l2_tolerance else Verdict.VALUE
