"""Reductions, normalisations, scans and sorting: inputs that generated cases and node tests lack."""

import math

import numpy as np
import pytest

import onnx_wgsl
from conformance.core.case import Case
from conformance.core.verdicts import Verdict
from conformance.operators import interpreter
from conformance.oracle.comparison import compare_outputs


def as_float32(values):
    return np.array(values, np.float32)


def run_on_executor(case_executor, case):
    return case_executor.target.load(case.serialized, optimize=False).run(case.feeds)


def get_verdict(case, output):
    return compare_outputs(case.outputs, [output], interpreter.evaluate_case(case)).verdict


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "opset", "expected"),
    [
        ("ReduceMean", [np.full(5000, 6e4, np.float16)], {}, 13, [6e4]),
        ("ReduceMean", [np.int32([-7, 2])], {}, 13, [-2]),
        ("ReduceSum", [np.int64([2**60, 1, 2**60])], {}, 13, [2**61 + 1]),
        ("ReduceL2", [np.int32([3, 4])], {}, 13, [5]),
        ("ReduceLogSum", [np.int32([9, 12])], {}, 13, [3]),
        ("ReduceLogSumExp", [np.int32([1000, 1000, 1000])], {}, 13, [1001]),
        ("Softmax", [as_float32([-3.4e38, 0, 3.4e38])], {}, 13, [0, 0, 1]),
        ("LogSoftmax", [as_float32([-3.4e38] * 4)], {}, 13, [-math.log(4)] * 4),
        (
            "LRN",
            [as_float32([[1, 2, 3]])],
            {"size": 2, "alpha": 2.0, "beta": 1.0},
            13,
            [[1 / 6, 2 / 14, 3 / 10]],
        ),
        (
            "GroupNormalization",
            [as_float32([[1, 3, 7, 5]]), as_float32([1, 2]), as_float32([0, 10])],
            {"num_groups": 2, "epsilon": 0.0},
            18,
            [[-1, 1, 12, 8]],
        ),
        ("ArgMax", [as_float32([-0.0, 0.0, -1])], {}, 13, [0]),
        ("NonZero", [as_float32(3)], {}, 13, np.zeros((0, 1))),
    ],
)
def test_edge_values(case_executor, op, inputs, attributes, opset, expected):
    case = Case.single(op, inputs, attributes, opset=opset)
    for output in (run_on_executor(case_executor, case)[0], interpreter.evaluate_case(case)[0].value):
        assert output.shape == np.shape(expected)
        if output.dtype.kind == "f":
            np.testing.assert_allclose(output, expected, rtol=1e-6)
        else:
            np.testing.assert_array_equal(output, expected)


def test_rows_longer_than_a_software_adapter_loops(case_executor):
    x = np.random.default_rng(0).normal(size=300_000).astype(np.float32)
    for case in (
        Case.single("ReduceSum", [x]),
        Case.single("ArgMin", [x]),
        Case.single("Softmax", [x]),
        Case.single("CumSum", [x, np.array(0)]),
    ):
        assert get_verdict(case, run_on_executor(case_executor, case)[0]) == Verdict.PASS


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "outputs"),
    [
        ("ReduceSum", [as_float32([1]), np.int64([1])], {}, 1),
        ("ArgMax", [as_float32([])], {}, 1),
        ("TopK", [as_float32([1]), np.int64([2])], {}, 2),
        (
            "GroupNormalization",
            [as_float32([[1, 2, 3]]), as_float32([1] * 3), as_float32([1] * 3)],
            {"num_groups": 2},
            1,
        ),
        ("LayerNormalization", [as_float32([1, 2, 3]), as_float32([1, 2])], {}, 1),
        ("LpNormalization", [as_float32([1])], {"p": 3}, 1),
        ("NegativeLogLikelihoodLoss", [as_float32([[1, 2]]), np.int64([0, 1])], {}, 1),
    ],
)
def test_invalid_input_is_rejected(case_executor, op, inputs, attributes, outputs):
    case = Case.single(op, inputs, attributes, outputs=outputs)
    with pytest.raises(onnx_wgsl.InvalidInput):
        run_on_executor(case_executor, case)
    with pytest.raises(ValueError):
        interpreter.evaluate_case(case)


@pytest.mark.parametrize("width", [8, 384, 4096])
@pytest.mark.parametrize(("mean", "expected"), [(0, Verdict.PASS), (10, Verdict.PASS), (3000, Verdict.VALUE)])
def test_one_pass_variance_is_a_fault_only_under_a_large_mean(width, mean, expected):
    x = np.random.default_rng(0).normal(mean, 1, (16, width)).astype(np.float32)
    centre, square = (each.cumsum(-1)[:, -1:] / np.float32(width) for each in (x, x * x))
    output = (x - centre) / np.sqrt(np.maximum(square - centre * centre, 0) + np.float32(1e-5))
    assert get_verdict(Case.single("LayerNormalization", [x, np.ones(width, np.float32)]), output) == expected


def test_a_long_float16_running_sum_is_a_fault():
    x = np.random.default_rng(0).uniform(1, 2, 5000).astype(np.float16)
    case = Case.single("ReduceSum", [x])
    assert get_verdict(case, x.cumsum()[-1:]) == Verdict.VALUE
    assert get_verdict(case, x.sum(dtype=np.float32, keepdims=True).astype(np.float16)) == Verdict.PASS


@pytest.mark.parametrize("mask", [-1e4, np.finfo(np.float32).min])
def test_a_mask_does_not_loosen_the_rest_of_a_softmax_row(mask):
    case = Case.single("Softmax", [as_float32([0, mask, 0, mask])])
    assert get_verdict(case, as_float32([0.5, 0, 0.5, 0])) == Verdict.PASS
    assert get_verdict(case, as_float32([0.50001, 0, 0.5, 0])) == Verdict.VALUE
    assert get_verdict(case, as_float32([0.5, 1e-30, 0.5, 0])) == Verdict.VALUE
