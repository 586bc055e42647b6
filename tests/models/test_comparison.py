"""The tolerance of an output whose noise floor is as large as its signal."""

import numpy as np
import pytest

from conformance import Verdict
from conformance.core.dtypes import FLOAT32
from conformance.models.comparison import compare_tensor
from conformance.models.distances import measure_distance
from conformance.models.reference import ExpectedTensor
from conformance.models.tensors import Origin, store_tensor


@pytest.mark.parametrize(
    ("noise_gain", "target_gain", "verdict"),
    [
        (1.5, 4.5, Verdict.PASS),
        (1.5, 1 / 4.5, Verdict.PASS),
        (1.5, 8, Verdict.VALUE),
        (1, 1.3, Verdict.PASS),
        (1, 1.7, Verdict.VALUE),
        (1, 0.6, Verdict.VALUE),
        (1e6, 0, Verdict.VALUE),
        (1e6, np.nan, Verdict.VALUE),
    ],
)
def test_the_rms_may_differ_as_much_as_rounding_changes_it(tmp_path, noise_gain, target_gain, verdict):
    reference, perturbed, actual = np.random.default_rng(0).standard_normal((3, 5000), FLOAT32)
    floor = measure_distance(noise_gain * perturbed, reference, FLOAT32)
    expected = ExpectedTensor(store_tensor(reference, Origin.DATA, tmp_path), FLOAT32, False, floor)
    actual = store_tensor(target_gain * actual, Origin.DATA, tmp_path)
    assert compare_tensor(0, "y", "y", actual, expected).verdict == verdict
