"""Matrix products and convolutions: what generated cases and node tests miss."""

import numpy as np
import pytest

import onnx_wgsl
from conformance.core.case import Case
from conformance.core.verdicts import Verdict
from conformance.operators import interpreter
from conformance.oracle.comparison import compare_outputs
from onnx_wgsl.kernels import contraction, tiling
from onnx_wgsl.ops import convolution


def make_integer_tensor(*shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def run_first_output(case_executor, case):
    return case_executor.target.load(case.serialized, optimize=False).run(case.feeds)[0]


def assert_exact(case_executor, case):
    np.testing.assert_array_equal(
        run_first_output(case_executor, case), interpreter.evaluate_case(case)[0].value
    )


@pytest.mark.parametrize("kernel", [None, tiling.DIRECT, tiling.STAGED], ids=["plain", "direct", "staged"])
@pytest.mark.parametrize(
    "case",
    [
        Case.single("MatMul", [make_integer_tensor(2, 1, 65, 19), make_integer_tensor(3, 19, 129)]),
        Case.single("MatMul", [make_integer_tensor(3, 70_001), make_integer_tensor(70_001, 2)]),
        Case.single(
            "Gemm",
            [make_integer_tensor(300, 17), make_integer_tensor(63, 300), make_integer_tensor(17, 1)],
            {"transA": 1, "transB": 1},
        ),
        Case.single(
            "Conv",
            [make_integer_tensor(2, 10, 9, 21), make_integer_tensor(34, 5, 3, 2), make_integer_tensor(34)],
            {"group": 2, "pads": [1, 0, 2, 1]},
        ),
    ],
    ids=["broadcast", "long", "transposed", "windows"],
)
def test_each_kernel_is_exact(case_executor, monkeypatch, kernel, case):
    monkeypatch.setattr(contraction, "choose_tiling", lambda *sizes: kernel)
    assert_exact(case_executor, case)


def test_conv_transpose_splits_output_channels_at_the_binding_limit(case_executor, monkeypatch):
    monkeypatch.setattr(convolution, "MAX_PRODUCT_BYTES", 250)
    inputs = [make_integer_tensor(1, 4, 5), make_integer_tensor(4, 5, 3), make_integer_tensor(10)]
    assert_exact(case_executor, Case.single("ConvTranspose", inputs, {"group": 2, "strides": [2]}))


def test_grouped_matmul_sums_past_the_loop_iteration_limit(case_executor):
    inputs = [
        make_integer_tensor(2, 70_000),
        make_integer_tensor(2, 70_000, 1),
        np.array([[1], [0]]),
        make_integer_tensor(2, 1),
    ]
    assert_exact(case_executor, Case.single("GroupedMatMul", inputs, opset=29))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case.single("MatMul", [np.float16([6e4, 6e4, -6e4]), np.float16([1, 1, 1])]), 6e4),
        (Case.single("MatMul", [np.int64([2**40 + 1, -3]), np.int64([2**20, 5])]), 2**60 + 2**20 - 15),
        (Case.single("MatMulInteger", [np.full(999, 255, np.uint8)] * 2), 999 * 255 * 255),
        (Case.single("Det", [np.float32([[0, 2, 0], [0, 0, 3], [-1, 0, 0]])]), -6),
        (Case.single("Det", [np.float32([[0, 1], [0, 2]])]), 0),
        (Case.single("Det", [make_integer_tensor(0, 0)]), 1),
        (Case.single("Einsum", [np.float32([[1, 2], [3, 4]])], {"equation": "aB"}), [[1, 3], [2, 4]]),
        (
            Case.single(
                "Conv",
                [make_integer_tensor(1, 1, 0), make_integer_tensor(1, 1, 2), np.float32([7])],
                {"pads": [1, 1]},
            ),
            [[[7]]],
        ),
        (
            Case.single(
                "MatMulNBits",
                [
                    make_integer_tensor(1, 16),
                    make_integer_tensor(0, 1, 8, dtype=np.uint8),
                    make_integer_tensor(0),
                    None,
                    None,
                    np.float32([1, 2]),
                ],
                {"K": 16, "N": 2, "block_size": 16},
                domain="com.microsoft",
                opset=1,
            ),
            [[1, 2]],
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_edge_case_values(case_executor, case, expected):
    output = run_first_output(case_executor, case)
    assert output.tolist() == expected
    assert compare_outputs(case.outputs, [output], interpreter.evaluate_case(case)).verdict == Verdict.PASS


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        ("MatMul", [(2, 1), (3, 2)], {}, "cannot multiply"),
        ("Gemm", [(1, 2), (2, 2), (3, 2)], {}, "cannot broadcast"),
        ("Conv", [(1, 3, 4), (2, 2, 1)], {}, "3 channels"),
        ("Conv", [(1, 1, 4), (1, 1, 2)], {"strides": [0]}, "strides"),
        ("Conv", [(1, 1, 1), (1, 1, 4)], {}, "does not fit"),
        ("ConvTranspose", [(1, 2, 4), (2, 3, 2), (2,)], {}, "bias"),
        ("Einsum", [(2, 3)], {"equation": "ii->i"}, "differ in length"),
        ("Einsum", [(2, 3)], {"equation": "ij->k"}, "unknown label"),
        ("Det", [(2, 3)], {}, "square"),
    ],
)
def test_invalid_input_is_rejected(op, shapes, attributes, message):
    case = Case.single(op, [make_integer_tensor(*shape) for shape in shapes], attributes)
    with pytest.raises(onnx_wgsl.InvalidInput, match=message):
        onnx_wgsl.Session(case.serialized).run(case.feeds)
    with pytest.raises(ValueError):
        interpreter.evaluate_case(case)
