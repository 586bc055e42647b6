"""Every tolerance admits WGSL's accuracy, and rejects a slightly wrong kernel."""

from dataclasses import replace

import numpy as np
import pytest
from classifying import classify

from conformance import Case, Verdict
from conformance.core.dtypes import BOOL, FLOAT16, FLOAT32, is_float
from conformance.generation.stream import generate_cases
from conformance.operators.registry import get_operators
from conformance.oracle.cpu import NoOutput
from conformance.oracle.references import References
from conformance.rounding.formats import MIN_NORMAL

ULP = 2.0**-23  # of a float32 in [1, 2)


@pytest.mark.parametrize(
    ("op", "inputs", "function", "float32_error", "float16_error"),
    [
        ("Add", [1, 0.0123], np.add, ULP, 2**-10),
        ("Mul", [1.01, 1.07], np.multiply, ULP, 2**-10),
        ("Div", [3.2, 3], np.divide, 2.5 * ULP, 2.5 * 2**-10),
        ("Sqrt", [1.1], np.sqrt, 4.5 * ULP, 4.5 * 2**-10),
        ("Exp", [2.1], np.exp, 7.2 * 8 * ULP, 5.2 * 8 * 2**-10),
        ("Log", [1.1], np.log, 2**-21, 2**-7),
        ("Log", [3], np.log, 3 * ULP, 3 * 2**-10),
        ("Sin", [3], np.sin, 2**-11, 2**-7),
        ("Cos", [3], np.cos, 2**-11, 2**-7),
        ("Tanh", [0.001], np.tanh, 1e-5, 2**-10),
        ("Tanh", [5], np.tanh, 1e-5, 2.5 * 2**-10),
        ("Atan", [1.6], np.arctan, 4096 * ULP, 5 * 2**-10),
        ("Asin", [0.01], np.arcsin, 6.81e-5, 3.91e-3),
        ("Asin", [0.85], np.arcsin, 4096 * ULP, 5 * 2**-10),
        ("Acos", [0.995], np.arccos, 6.77e-5, 5e-3),
        # 3 ULP of log2(1000), a rounded product, and 3 + 2|x| or 1 + 2|x| ULP of exp2
        ("Pow", [1000, 1.5], np.power, 60 * ULP * 1000**1.5, 58 * 2**-10 * 1000**1.5),
    ],
)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_wgsl_accuracy_passes_and_four_times_it_fails(
    op, inputs, function, float32_error, float16_error, dtype
):
    arrays = [np.array([x], dtype) for x in inputs]
    exact, error = (
        function(*(x.astype(float) for x in arrays)),
        float32_error if dtype == FLOAT32 else float16_error,
    )
    for sign in (-1, 1):
        limit = exact + sign * error
        inside = limit.astype(dtype)
        if abs(inside - exact) > error:
            inside = np.nextafter(inside, exact.astype(dtype))
        case = Case.single(op, arrays)
        assert classify(case, inside).verdict == Verdict.PASS
        assert classify(case, (exact + sign * 4 * error).astype(dtype)).verdict == Verdict.VALUE


# The relative errors that at least half of an operator's generated cases must detect.
DEFAULT_ERRORS = {FLOAT32: 1e-4, FLOAT16: 0.04}
# WGSL allows `sin`, `cos` and `atan` an error of about 2^-11 in float32.
TRIGONOMETRIC = {"Acos", "Asin", "Atan", "Cos", "Sin", "Tan", "DFT", "STFT"}
WINDOWS = {"BlackmanWindow", "HammingWindow", "HannWindow"}
# These chain several float16 sums, each of which amplifies the error of the one before.
CHAINED = {"Det", "GRU", "LSTM", "SoftmaxCrossEntropyLoss", "Tan"}


def get_planted_error(label, dtype):
    is_attention = label.endswith("Attention")
    if dtype == FLOAT16:
        return 0.15 if is_attention or label in CHAINED else DEFAULT_ERRORS[dtype]
    if label in TRIGONOMETRIC | WINDOWS:
        return 1e-2
    return 1e-3 if is_attention or label == "Det" else DEFAULT_ERRORS[dtype]


def plant_error(label, value, dtype):
    """Scales floats, and changes the last element of other types in one bit."""
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return (value * (1 + get_planted_error(label, dtype))).astype(dtype)
    wrong, bit = value.copy(), 2 if label in WINDOWS else 1  # a window near 1 may truncate to 0 or 1
    wrong.flat[-1] = not wrong.flat[-1] if dtype == BOOL else int(wrong.flat[-1]) ^ bit
    return wrong


def has_checkable_elements(x):
    """A relative error does not show in zeros, infinities or values that may be flushed."""
    is_defined = np.isfinite(x.error)
    if not is_float(x.dtype):
        return is_defined.any()
    is_normal = np.isfinite(x.value) & (np.abs(x.value) > 100 * MIN_NORMAL[x.dtype])
    return x.dtype in DEFAULT_ERRORS and (is_defined & is_normal).any()


@pytest.mark.parametrize("label", [label for label in get_operators() if not label.startswith("Random")])
def test_a_slightly_wrong_kernel_fails(label):
    detections = {}
    for generated in generate_cases(replace(get_operators()[label], uses_layers=False), 0, range(24)):
        if generated.scale:
            continue
        references = References(generated.case, NoOutput("not needed"))
        expected = references.specification_outputs
        for index, x in enumerate(expected):
            if has_checkable_elements(x):
                outputs = [y.to_array() for y in expected]
                outputs[index] = plant_error(label, x.value, x.dtype)
                is_detected = references.classify_outputs(outputs).verdict == Verdict.VALUE
                detections.setdefault(x.dtype.name if x.epsilon else "exact", []).append(is_detected)
    assert detections
    rates = {kind: np.mean(results) for kind, results in detections.items() if len(results) > 2}
    assert min(rates.values()) >= 0.5, rates


@pytest.mark.parametrize("scale", [3, 5, 1.5])
def test_linear_upsampling_admits_an_inexact_division(scale):
    """WGSL may compute `index / scale` 2.5 ULP too low, which reads a little of the previous element."""
    x = np.tile(np.float32([0.001, 3]), 100)
    positions = np.arange(int(x.size * scale)) / scale
    case = Case.single("Upsample", [x[None], np.float32([1, scale])], {"mode": "linear"}, opset=9)
    for relative_error, verdict in ((2.5 * ULP, Verdict.PASS), (1e-5, Verdict.VALUE)):
        output = np.interp(positions * (1 - relative_error), np.arange(x.size), x).astype(np.float32)
        assert classify(case, output[None]).verdict == verdict


@pytest.mark.parametrize(
    ("op", "method", "mean"), [("RandomUniform", "random", 0.5), ("RandomNormal", "standard_normal", 0)]
)
def test_a_random_output_must_have_the_mean_and_the_spread_of_its_distribution(op, method, mean):
    case = Case.single(op, [], {"shape": [50_000]})
    samples = getattr(np.random.default_rng(0), method)(50_000, np.float32)
    assert classify(case, samples).verdict == Verdict.PASS
    for wrong in (
        np.full_like(samples, mean),
        (samples - mean) * 0.9 + mean,
        np.minimum(samples + 0.05, samples.max()),
    ):
        assert classify(case, wrong).verdict == Verdict.VALUE


def test_dropout_in_training_mode_keeps_or_drops_each_element_at_its_ratio():
    x, random = np.linspace(1, 2, 4000, dtype=np.float32), np.random.default_rng(0)
    case = Case.single("Dropout", [x, np.array(0.25, np.float32), np.array(True)])
    kept, too_few = (random.random(x.size) >= ratio for ratio in (0.25, 0.4))
    assert classify(case, kept * x / np.float32(0.75)).verdict == Verdict.PASS
    for wrong in (kept * x, x / np.float32(0.75), too_few * x / np.float32(0.75), np.full_like(x, 7)):
        assert classify(case, wrong).verdict == Verdict.VALUE


def test_bernoulli_gives_zeros_and_ones_with_the_probabilities_of_its_input():
    probabilities = np.linspace(0.01, 0.99, 4000, dtype=np.float32)
    case, fractions = Case.single("Bernoulli", [probabilities]), np.random.default_rng(0).random(4000)
    assert classify(case, np.float32(fractions < probabilities)).verdict == Verdict.PASS
    for wrong in (np.float32(fractions > probabilities), np.float32(probabilities > 0.5), probabilities):
        assert classify(case, wrong).verdict == Verdict.VALUE


def test_multinomial_draws_each_class_with_its_probability():
    probabilities, random = [0.1, 0.7, 0.2], np.random.default_rng(0)
    case = Case.single("Multinomial", [np.log(np.float32([probabilities]))], {"sample_size": 2000})
    for weights, verdict in (
        (probabilities, Verdict.PASS),
        (None, Verdict.VALUE),
        ([0, 1, 0], Verdict.VALUE),
    ):
        assert classify(case, random.choice(3, (1, 2000), p=weights).astype(np.int32)).verdict == verdict


def test_cubic_sampling_admits_cancellation_at_the_edge_of_the_filter():
    """1.999 pixels outside the image, the only weight is -7.5e-7, a difference of terms near 10."""
    grid = np.float32([-1 - 2 * 1.999, -1]).reshape(1, 1, 1, 2)
    attributes = {"mode": "cubic", "align_corners": 1}
    case = Case.single("GridSample", [np.ones((1, 1, 2, 2), np.float32), grid], attributes, opset=20)
    assert classify(case, np.float32([[[[-3e-7]]]])).verdict == Verdict.PASS
    assert classify(case, np.float32([[[[1e-5]]]])).verdict == Verdict.VALUE


@pytest.mark.parametrize(
    ("mode", "ulps", "expected"), [("linear", 1, "pass"), ("linear", 16, "value"), ("nearest", 1, "value")]
)
def test_an_interpolation_to_the_same_size_may_round(mode, ulps, expected):
    x = np.float32([[[0.3, 0.7]]])
    case = Case.single("Resize", [x, None, np.ones(3, np.float32)], {"mode": mode}, opset=19)
    assert classify(case, x + ulps * np.spacing(x)).verdict == expected
