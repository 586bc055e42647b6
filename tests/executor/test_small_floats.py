"""bfloat16 and the floats of at most 8 bits, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx_wgsl
from conformance import Case
from onnx_wgsl.dtypes import BFLOAT16, FLOAT8_E8M0, MINIFLOATS


def run_case(op, inputs, attributes=None):
    case = Case.single(op, inputs, attributes, opset=28)
    return onnx_wgsl.Session(case.serialized).run(case.feeds)[0]


@pytest.mark.parametrize("dtype", sorted({BFLOAT16, *MINIFLOATS} - {FLOAT8_E8M0}, key=str), ids=str)
@pytest.mark.parametrize("saturate", [0, 1])
def test_cast_rounds_at_and_beside_every_tie(dtype, saturate):
    patterns = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32(
        [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    )
    x = patterns.view(np.float32)
    x, limit = x[~np.isnan(x)], np.float32(ml_dtypes.finfo(dtype).max)
    expected = (np.clip(x, -limit, limit) if saturate and dtype != BFLOAT16 else x).astype(dtype)
    actual = run_case("Cast", [x], {"to": helper.np_dtype_to_tensor_dtype(dtype), "saturate": saturate})
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("round_mode", "exponents"),
    [
        ("up", [-127, -126, 0, 1, 1, 127]),
        ("nearest", [-127, -126, 0, 0, 1, 127]),
        ("down", [-127, -127, 0, 0, 0, 127]),
    ],
)
def test_cast_to_a_power_of_two(round_mode, exponents):
    x = np.float32([0, 1.5 * 2.0**-127, 1, 1.25, 1.5, np.inf])
    actual = run_case("Cast", [x], {"to": TensorProto.FLOAT8E8M0, "round_mode": round_mode})
    assert (actual.view(np.uint8) - np.int32(127)).tolist() == exponents


def test_bfloat16_results_are_rounded_and_their_bits_can_be_cast():
    a, b = np.random.default_rng(0).standard_normal((2, 1000)).astype(BFLOAT16)
    np.testing.assert_array_equal(run_case("Mul", [a, b]).view(np.uint16), (a * b).view(np.uint16))
    np.testing.assert_array_equal(run_case("BitCast", [a], {"to": TensorProto.INT16}), a.view(np.int16))
    assert run_case("BitCast", [a.view(np.int16)], {"to": TensorProto.BFLOAT16}).tobytes() == a.tobytes()
