"""Subnormals, the ends of the finite range, infinities and repeated indices hide no wrong result."""

import ml_dtypes
import numpy as np
import pytest
from classifying import as_float16, as_float32, classify
from onnx import TensorProto

from conformance import Case, Verdict
from conformance.core.case import Node
from conformance.oracle.cpu import run_on_cpu
from conformance.oracle.references import ORDER_DEPENDENT_MESSAGE, References

INF = np.inf
LOWEST = np.finfo(np.float32).min
SUBNORMAL = float(np.float16(1e-5))


@pytest.mark.parametrize(
    ("op", "inputs", "accepted", "rejected"),
    [
        ("Identity", [[SUBNORMAL]], [SUBNORMAL, 0], [SUBNORMAL / 2, 2 * SUBNORMAL, 7]),
        ("Mul", [[SUBNORMAL], [1000]], [1000 * SUBNORMAL, 0], [0.005, 0.015, 7]),
        ("Mul", [[1e-3], [1e-2]], [1e-5, 0], [5e-6, 5e-5, -1e-5]),
        ("Mul", [[0], [3]], [0], [1e-5]),
        (
            "Add",
            [[SUBNORMAL], [2 * SUBNORMAL]],
            [0, SUBNORMAL, 2 * SUBNORMAL, 3 * SUBNORMAL],
            [4 * SUBNORMAL],
        ),
        ("Sign", [[SUBNORMAL]], [1, 0], [0.5, 2, -1]),
        ("Sqrt", [[SUBNORMAL]], [SUBNORMAL**0.5, 0], [1e-3, 5e-3]),
        ("ReduceSum", [[1, 2, 0.5, SUBNORMAL]], [3.5], [3.6, 7]),
        ("MatMul", [[[0.9, 0.1, SUBNORMAL, 2e-6]], [1, 2, 3, 4]], [1.1], [1.2, 7]),
        ("MatMul", [[[SUBNORMAL, -SUBNORMAL]], [1000, 1000]], [0, 0.01, -0.01], [0.03, 7]),
    ],
)
def test_a_subnormal_is_exact_or_zero(op, inputs, accepted, rejected):
    case = Case.single(op, [as_float16(x) for x in inputs])
    assert {classify(case, as_float16([x])).verdict for x in accepted} == {Verdict.PASS}
    assert {classify(case, as_float16([x])).verdict for x in rejected} == {Verdict.VALUE}


def test_a_subnormal_may_change_an_index_or_a_shape():
    x = as_float16([-1, 0, SUBNORMAL, -2])
    verdicts = [classify(Case.single("ArgMax", [x]), np.int64([index])).verdict for index in range(4)]
    assert verdicts == [Verdict.VALUE, Verdict.PASS, Verdict.PASS, Verdict.VALUE]
    non_zero = Case.single("NonZero", [x])
    assert classify(non_zero, np.int64([[0, 2, 3]])).verdict == Verdict.PASS
    assert classify(non_zero, np.int64([[0, 3]])).verdict == Verdict.PASS
    assert classify(non_zero, np.int64([[7, 7, 7]])).verdict == Verdict.VALUE


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Mul", [[1, 0], LOWEST], [LOWEST, 0]),
        ("Add", [[-3, 3], LOWEST], [LOWEST, LOWEST]),
        ("Softmax", [[LOWEST, LOWEST]], [0.5, 0.5]),
        ("Softmax", [[1, 1, -INF]], [0.5, 0.5, 0]),
        ("LogSoftmax", [[1, -INF]], [0, -INF]),
        ("Add", [[1, 2], [0, -INF]], [1, -INF]),
        ("Sum", [[1, 2], [0, -INF], [1, 1]], [2, -INF]),
        ("Mul", [[-INF], 0.125], [-INF]),
        ("Div", [[-INF], 8], [-INF]),
        ("Max", [[-INF, -INF], [LOWEST, -INF]], [LOWEST, -INF]),
        ("ReduceMax", [[-INF, 2]], [2]),
        ("Exp", [[-INF]], [0]),
        ("Sigmoid", [[-INF, INF]], [0, 1]),
        ("Identity", [[-INF]], [-INF]),
    ],
)
def test_masks_have_defined_results(op, inputs, expected):
    case = Case.single(op, [as_float32(x) for x in inputs])
    assert classify(case, as_float32(expected)).verdict == Verdict.PASS
    for index in range(len(expected)):
        for wrong in (7, np.nan, -INF if np.isfinite(expected[index]) else LOWEST):
            output = as_float32(expected)
            output[index] = wrong
            assert classify(case, output).verdict == Verdict.VALUE, (index, wrong)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Mul", [[0], -INF]),
        ("Add", [[INF], -INF]),
        ("Add", [[LOWEST], LOWEST]),
        ("Div", [[1], 0]),
        ("Log", [[0]]),
        ("Exp", [[1000]]),
        ("Pow", [[0], -1]),
        ("Softmax", [[-INF]]),
    ],
)
def test_nan_results_and_overflows_are_indeterminate(op, inputs):
    case = Case.single(op, [as_float32(x) for x in inputs])
    assert classify(case, as_float32([7])).verdict == Verdict.INDETERMINATE


def test_a_result_at_the_overflow_threshold_is_accurate_or_infinite():
    case = Case.single("Add", [as_float16([-65504]), as_float16([-3])])
    verdicts = [classify(case, as_float16([x])).verdict for x in (-65504, -INF, INF, 7)]
    assert verdicts == [Verdict.PASS, Verdict.INDETERMINATE, Verdict.VALUE, Verdict.VALUE]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_exported_attention_mask_leaves_the_softmax_checked(dtype):
    nodes = (
        Node("Sub", ("one", "is_token"), ("is_padding",)),
        Node("Mul", ("is_padding", "lowest"), ("mask",)),
        Node("Add", ("scores", "mask"), ("logits",)),
        Node("Softmax", ("logits",), ("weights",)),
    )
    values = {"one": 1, "lowest": np.finfo(dtype).min, "is_token": [1, 1, 0], "scores": [2, 2, -20]}
    case = Case(
        "mask", nodes, {name: np.array(x, dtype) for name, x in values.items()}, ("weights",), {"": 17}
    )
    assert classify(case, np.array([0.5, 0.5, 0], dtype)).verdict == Verdict.PASS
    assert classify(case, np.array([0.4, 0.4, 0.2], dtype)).verdict == Verdict.VALUE


@pytest.mark.parametrize("mask", [[0, -INF], [0, LOWEST], [LOWEST, LOWEST]])
def test_attention_with_a_mask_is_checked(mask):
    keys = np.ones((1, 1, 2, 1), np.float32)
    inputs = [keys[:, :, :1], keys, as_float32([1, 2]).reshape(keys.shape), as_float32([mask])]
    assert (
        classify(Case.single("Attention", inputs, opset=23), as_float32([[[[7]]]])).verdict == Verdict.VALUE
    )


@pytest.mark.parametrize(("op", "indices"), [("ScatterND", [[0], [0], [1]]), ("ScatterElements", [0, 0, 1])])
def test_repeated_indices_allow_each_update_and_nothing_else(op, indices):
    case = Case.single(op, [as_float32([9, 9]), np.int64(indices), as_float32([1, 3, 5])])
    references = References(case, run_on_cpu(case))
    last, first = [as_float32([3, 5])], [as_float32([1, 5])]
    assert references.run_count > 1
    assert references.classify_runs([last]).verdict == Verdict.PASS
    stable = references.classify_runs([first])
    assert (stable.verdict, stable.message) == (Verdict.INDETERMINATE, ORDER_DEPENDENT_MESSAGE)
    varying = references.classify_runs([last, first])
    assert varying.verdict == Verdict.VALUE and "varies between runs" in varying.message
    for output in ([2, 5], [9, 5], [1, 3]):
        assert references.classify_runs([[as_float32(output)]]).verdict == Verdict.VALUE


@pytest.mark.parametrize(
    ("to", "dtype", "expected", "neighbor"),
    [
        (TensorProto.BFLOAT16, ml_dtypes.bfloat16, [1.296875, 1000], 1.3046875),
        (TensorProto.FLOAT8E4M3FN, ml_dtypes.float8_e4m3fn, [1.25, 448], 1.375),
        (TensorProto.FLOAT8E8M0, ml_dtypes.float8_e8m0fnu, [2, 1024], 1),
        (TensorProto.FLOAT4E2M1, ml_dtypes.float4_e2m1fn, [1.5, 6], 1),
    ],
)
def test_casts_to_emulated_floats_are_exact(to, dtype, expected, neighbor):
    case = Case.single("Cast", [as_float32([1.3, 1000])], {"to": to}, opset=24)
    assert classify(case, np.array(expected, dtype)).verdict == Verdict.PASS
    assert classify(case, np.array([neighbor, expected[1]], dtype)).verdict == Verdict.VALUE
