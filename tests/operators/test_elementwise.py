"""Accuracy of the executor that generated cases cannot require, since tolerances admit WGSL's coarser builtins."""

import math

import numpy as np
import onnx
import pytest

from conformance import Verdict
from conformance.core.case import Case
from conformance.oracle.cpu import run_on_cpu
from conformance.oracle.references import References
from onnx_wgsl import backend
from onnx_wgsl.errors import InvalidInput

RANDOM = np.random.default_rng(0)
EPSILON = np.finfo(np.float32).eps


def as_float32(values):
    return np.array(values, np.float32)


def run_on_executor(op, *inputs, opset=29, **attributes):
    case = Case.single(op, inputs, attributes, opset=opset)
    return backend.prepare(onnx.load_from_string(case.serialized)).run(list(case.feeds.values()))[0]


def draw_magnitudes(low, high):
    return as_float32(np.exp(RANDOM.uniform(math.log(low), math.log(high), 3000)))


def draw_signed(low, high):
    return as_float32(draw_magnitudes(low, high) * RANDOM.choice([-1, 1], 3000))


ANGLES = np.concatenate([draw_signed(1e-9, 3e38), as_float32(np.arange(1, 999) * np.pi / 2)])
WITHIN_ONE = np.concatenate([draw_signed(1e-30, 1), draw_signed(0.1, 1), 1 - draw_magnitudes(1e-7, 0.1)])
REALS = np.concatenate([draw_signed(1e-30, 1e37), draw_signed(0.1, 12)])
ACCURATE = {
    "Sin": (np.sin, ANGLES),
    "Cos": (np.cos, ANGLES),
    "Tan": (np.tan, ANGLES),
    "Asin": (np.arcsin, WITHIN_ONE),
    "Acos": (np.arccos, WITHIN_ONE),
    "Atanh": (np.arctanh, WITHIN_ONE),
    "Log1p": (np.log1p, WITHIN_ONE),
    "Expm1": (np.expm1, WITHIN_ONE),
    "Sinh": (np.sinh, WITHIN_ONE),
    "Atan": (np.arctan, REALS),
    "Asinh": (np.arcsinh, REALS),
    "Tanh": (np.tanh, REALS),
    "Erf": (np.vectorize(math.erf), REALS),
    "Log": (np.log, np.concatenate([abs(REALS), 1 + draw_signed(1e-7, 0.5)])),
    "Acosh": (np.arccosh, 1 + abs(REALS)),
}


@pytest.mark.parametrize("op", ACCURATE)
def test_relative_error_is_a_few_units_over_the_whole_range(op):
    function, x = ACCURATE[op]
    np.testing.assert_allclose(run_on_executor(op, x), function(x.astype(float)), rtol=8 * EPSILON)


def test_gelu_keeps_its_negative_tail():
    x = as_float32([-1, -3, -6, -12])
    np.testing.assert_allclose(
        run_on_executor("Gelu", x), [v * math.erfc(-v / 2**0.5) / 2 for v in x.tolist()], rtol=1e-4
    )


def test_float_remainders_are_exact():
    a, b = draw_signed(1e-20, 1e38), draw_signed(1e-20, 1e20)
    np.testing.assert_array_equal(run_on_executor("Mod", a, b, fmod=1), np.fmod(a, b))


def test_powers_keep_sign_and_all_integer_digits():
    assert run_on_executor("Pow", as_float32([-3, -2, -1]), np.int64([2, 3, 2**40 + 1])).tolist() == [
        9,
        -8,
        -1,
    ]
    assert run_on_executor("Pow", np.int64([3, -3, 49]), as_float32([39, 39, 0.5])).tolist() == [
        3**39,
        -(3**39),
        7,
    ]


def test_quantisation_rounds_the_correctly_rounded_quotient():
    scales = draw_magnitudes(1e-3, 1e3)
    x = as_float32((RANDOM.integers(-30000, 30000, scales.size) + 0.5) * scales)
    codes = run_on_executor("QuantizeLinear", x, scales, np.zeros(scales.size, np.int16), axis=0)
    np.testing.assert_array_equal(codes, np.rint(x / scales))


def test_every_float16_survives_a_round_trip_through_its_bits():
    bits = np.arange(2**16, dtype=np.uint16)
    numbers = bits[~np.isnan(bits.view(np.float16))]
    np.testing.assert_array_equal(run_on_executor("BitCast", numbers, to=10), numbers.view(np.float16))
    np.testing.assert_array_equal(run_on_executor("BitCast", numbers.view(np.float16), to=4), numbers)


@pytest.mark.parametrize("length", [1, 33, 127, 131, 1024, 5 * 127, 70_001])
def test_transforms_are_accurate_at_any_length(length):
    x = as_float32(RANDOM.normal(size=(2, length, 2)))
    np.testing.assert_allclose(
        run_on_executor("DFT", x) @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-5 * length**0.5
    )


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [as_float32([1])], {"approximate": "fast"}),
        ("SwiGLU", [as_float32([1, 2]), as_float32([1])], {}),
        ("BitCast", [as_float32([1])], {"to": 7}),
        ("Range", [as_float32(0), as_float32(1), as_float32(0)], {}),
        ("QuantizeLinear", [as_float32([[1, 2, 3]]), as_float32([1, 2])], {}),
        ("Pack", [np.uint8([1])], {"bits": 2, "radix": 3}),
        ("Unpack", [np.uint8([1]), np.int64(9)], {"bits": 1}),
        ("DequantizePacked", [np.zeros(17, np.uint8)], {"format": "gguf:q4_0", "shape": [32]}),
        ("STFT", [as_float32([[[1], [2]]]), np.int64(1), as_float32([1, 1, 1])], {}),
    ],
)
def test_invalid_input_is_rejected(op, inputs, attributes):
    with pytest.raises(InvalidInput):
        run_on_executor(op, *map(np.asarray, inputs), **attributes)


def test_the_one_overflowing_quotient_does_not_crash_the_cpu_reference(case_executor):
    case = Case.single("Div", [np.int32([-(2**31), -7]), np.int32([-1, 2])], {}, opset=19)
    assert case_executor.evaluate(case).verdict == Verdict.PASS


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "naive"),
    [
        ("Pow", [[-3], [2]], {}, as_float32([np.nan])),
        ("Sin", [[1e6]], {}, as_float32([-0.471397])),
        ("Tanh", [[100]], {}, as_float32([np.nan])),
        ("Softplus", [[100]], {}, as_float32([np.inf])),
        ("Asinh", [[-1e4]], {}, as_float32([-np.inf])),
        ("Mod", [[1e7], [0.3]], {"fmod": 1}, as_float32([0])),
        ("Round", [[2.5]], {}, as_float32([3])),
        ("QuantizeLinear", [[5], 2], {}, np.uint8([3])),
    ],
)
def test_tolerances_reject_naive_formulas(op, inputs, attributes, naive):
    case = Case.single(op, [as_float32(x) for x in inputs], attributes, opset=19)
    assert References(case, run_on_cpu(case)).classify_outputs([naive]).verdict == Verdict.VALUE
