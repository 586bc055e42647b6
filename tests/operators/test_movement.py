"""Movement, indexing and control flow: explicit expected values, and inputs that generators never produce."""

import numpy as np
import onnx
import pytest

from conformance.core.case import Case
from conformance.core.dtypes import UINT4
from conformance.operators import interpreter
from conformance.sampling.draw import as_int64
from onnx_wgsl import Session
from onnx_wgsl.device import Device
from onnx_wgsl.errors import InvalidInput

f32 = np.float32
ROW, MATRIX = f32([1, 2, 3]), f32([[1, 2, 3], [4, 5, 6]])
COUNTING_BODY = onnx.parser.parse_graph("""
    body (int64 i, bool going, float[3] x) => (bool stop, float[3] y, float[3] seen) {
        stop = Less (i, i)
        y = Add (x, x)
        seen = Identity (x)
    }
""")


def run_case(case):
    return Session(case.serialized).run(case.feeds)


def get_case_id(value):
    return value.operator if isinstance(value, Case) else ""


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        # Unlike in NumPy, a start before the first element is clamped onto it.
        (Case.single("Slice", [ROW, as_int64([-9]), as_int64([-9]), as_int64([0]), as_int64([-1])]), [[1]]),
        (
            Case.single("Pad", [ROW, as_int64([5, 4])], {"mode": "reflect"}),
            [[2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3]],
        ),
        (Case.single("Pad", [ROW[:1], as_int64([2, 1])], {"mode": "reflect"}), [[1, 1, 1, 1]]),
        (Case.single("Pad", [ROW, as_int64([-1, 3])], {"mode": "wrap"}), [[2, 3, 2, 3, 2]]),
        (Case.single("Pad", [ROW, as_int64([-5, 4]), f32(7)]), [[7, 7]]),
        (Case.single("OneHot", [as_int64([-1, 2**32]), as_int64(2), f32([0, 1])]), [[[0, 1], [0, 0]]]),
        (Case.single("OneHot", [as_int64([-1]), as_int64(2), f32([0, 1])], opset=9), [[[0, 0]]]),
        (
            Case.single(
                "ScatterElements",
                [np.int8([100, -3]), as_int64([0, 0, 1]), np.int8([120, 127, -4])],
                {"reduction": "mean"},
                opset=29,
            ),
            [[115, -4]],
        ),
        (
            Case.single(
                "GatherBlockQuantized",
                [np.full((2, 1), 5, UINT4), as_int64([-2, 2, -3, 2**32]), f32([[2], [3]])],
                domain="com.microsoft",
                opset=1,
                constants=frozenset({"input_0"}),
            ),
            [[[10], [0], [0], [0]]],
        ),
        # With a trip count and no condition input, the body's condition is ignored.
        (
            Case.single("Loop", [as_int64(2), None, ROW], {"body": COUNTING_BODY}, outputs=2),
            [[4, 8, 12], [[1, 2, 3], [2, 4, 6]]],
        ),
    ],
    ids=get_case_id,
)
def test_specification_edge_cases(case, expected):
    assert [y.tolist() for y in run_case(case)] == expected
    assert [y.value.tolist() for y in interpreter.evaluate_case(case)] == expected


def test_a_loop_that_never_runs_gives_its_declared_shape():
    state, scanned = run_case(
        Case.single("Loop", [as_int64(0), None, ROW], {"body": COUNTING_BODY}, outputs=2)
    )
    assert (state.tolist(), scanned.shape, scanned.dtype) == ([1, 2, 3], (0, 3), f32)


def test_scatter_updates_past_the_loop_iteration_limit():
    count = 70_001
    inputs = [as_int64([5, 7]), np.ones((count, 1), np.int64), np.arange(count, dtype=np.int64) << 20]
    (result,) = run_case(Case.single("ScatterND", inputs, {"reduction": "add"}))
    assert result.tolist() == [5, 7 + (count * (count - 1) // 2 << 20)]


def test_shape_does_not_upload_its_input(monkeypatch):
    sizes, allocate = [], Device.allocate
    monkeypatch.setattr(
        Device, "allocate", lambda self, size, data: sizes.append(size) or allocate(self, size, data)
    )
    assert run_case(Case.single("Shape", [np.zeros((50, 70), f32)]))[0].tolist() == [50, 70]
    assert sizes == [16]


@pytest.mark.parametrize(
    "case",
    [
        Case.single("Gather", [ROW, as_int64([3])]),
        Case.single("Gather", [ROW, as_int64([2**32])]),
        Case.single("GatherElements", [MATRIX, as_int64([[0, 0, 0, 0]])]),
        Case.single("GatherND", [MATRIX, as_int64([[2, 0]])]),
        Case.single("GatherND", [MATRIX, as_int64([[0, 0, 0]])]),
        Case.single("ScatterND", [MATRIX, as_int64([[-3, 0]]), f32([1])]),
        Case.single("ScatterND", [MATRIX, as_int64([[0]]), f32([1])]),
        Case.single("ScatterElements", [ROW, as_int64([0]), f32([1])], {"reduction": "sum"}),
        Case.single("TensorScatter", [MATRIX, MATRIX, as_int64([0, 1])], {"axis": 1}, opset=24),
        Case.single("Reshape", [MATRIX, as_int64([4, -1])]),
        Case.single("Reshape", [MATRIX, as_int64([-1, -1])]),
        Case.single("Squeeze", [MATRIX, as_int64([0])]),
        Case.single("Unsqueeze", [ROW, as_int64([0, -3])]),
        Case.single("Expand", [ROW, as_int64([2])]),
        Case.single("Slice", [ROW, as_int64([0]), as_int64([1]), as_int64([0]), as_int64([0])]),
        Case.single("Split", [ROW, as_int64([1, 1])], outputs=2),
        Case.single("Split", [ROW], outputs=2, opset=13),
        Case.single("Pad", [ROW, as_int64([-2, -2])]),
        Case.single("Pad", [ROW[:0], as_int64([1, 1])], {"mode": "edge"}),
        Case.single("Tile", [MATRIX, as_int64([2])]),
        Case.single("DepthToSpace", [np.zeros((1, 6, 1, 1), f32)], {"blocksize": 2}),
        Case.single("ReverseSequence", [MATRIX, as_int64([1, 1])]),
    ],
    ids=get_case_id,
)
def test_invalid_input_is_rejected(case):
    with pytest.raises(InvalidInput):
        run_case(case)
    with pytest.raises((ValueError, IndexError)):
        interpreter.evaluate_case(case)
