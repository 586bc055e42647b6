"""The distributions of the random operators."""

import math

import numpy as np
import onnx
import pytest

import onnx_wgsl
from conformance import Case

SAMPLE_COUNT = 100_000


def run_case(op, inputs, attributes, **options):
    case = Case.single(op, inputs, attributes, **options)
    return onnx_wgsl.Session(case.serialized).run(case.feeds)


@pytest.mark.parametrize(
    ("op", "attributes", "cdf"),
    [
        ("RandomUniform", {"low": -2.0, "high": 6.0}, lambda x: (x + 2) / 8),
        ("RandomNormal", {"mean": 3.0, "scale": 2.0}, lambda x: (1 + math.erf((x - 3) / 8**0.5)) / 2),
    ],
)
def test_samples_follow_the_distribution_and_are_uncorrelated(op, attributes, cdf):
    (samples,) = run_case(op, [], attributes | {"shape": [SAMPLE_COUNT], "seed": 1.0})
    quantiles = np.array([cdf(x) for x in np.sort(samples).tolist()])
    kolmogorov_distance = abs(quantiles - np.linspace(0, 1, SAMPLE_COUNT)).max()
    assert kolmogorov_distance < 2 / SAMPLE_COUNT**0.5
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 4 / SAMPLE_COUNT**0.5


def test_the_generator_is_philox():
    """The first word of Philox4x32-10 for a key and counter of zero is 0x6627e8d5."""
    assert run_case("RandomUniform", [], {"shape": [1], "seed": 0.0})[0][0] == 0x6627E8 / 2**24


def test_bernoulli_and_multinomial_frequencies():
    probabilities = np.float32([0, 0.1, 0.25, 0, 0.65])
    (flags,) = run_case("Bernoulli", [np.tile(probabilities, (SAMPLE_COUNT, 1))], {"seed": 2.0})
    np.testing.assert_allclose(flags.mean(0), probabilities, rtol=0.04)
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities[None]) + 7
    (classes,) = run_case("Multinomial", [logits], {"sample_size": SAMPLE_COUNT, "seed": 2.0})
    np.testing.assert_allclose(np.bincount(classes[0]) / SAMPLE_COUNT, probabilities, rtol=0.04)


def test_dropout_in_training_mode():
    x = np.arange(1, SAMPLE_COUNT, dtype=np.float32)
    y, mask = run_case("Dropout", [x, np.array(0.75, np.float32), np.array(True)], {"seed": 3}, outputs=2)
    assert mask.mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(y, 4 * x * mask)


@pytest.mark.parametrize("seed", ["seed = 5.0, ", ""])
def test_each_run_is_new_and_a_seed_repeats_the_sequence(seed):
    model = onnx.parser.parse_model(
        f'<opset_import: ["": 19]> g () => (float[4] y) {{ x = RandomNormal<{seed}shape = [4]>()  y = Neg(x) }}'
    )
    first, second = (
        [session.run({})[0].tobytes() for _ in range(5)] for session in map(onnx_wgsl.Session, [model] * 2)
    )
    assert len(set(first)) == 5
    assert (first == second) == bool(seed)
