from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pyjson5
import pytest

from conformance.casefile import BUNDLED_CASES_DIRECTORY, dump_case, find_case_files, read_cases, write_case
from conformance.core.case import Case, Node
from conformance.core.dtypes import (
    DTYPES_BY_NAME,
    EMULATED_FLOATS,
    FLOAT32,
    INT4,
    UINT4,
    get_integer_range,
    is_float,
)
from conformance.core.tensor_specs import TensorSpec

X = np.float32([1, 2])


def get_case_state(case):
    tensors = [
        (name, x.dtype, x.shape, x.tobytes())
        for each in (case.inputs, case.expected)
        for name, x in each.items()
    ]
    return (
        case.name,
        case.serialized,
        tensors,
        case.real_data,
        case.optimize,
        case.repeats,
        [get_case_state(each) for each in case.history],
    )


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(case, comment=""):
        files = write_case(case, tmp_path / "new/a.jsonc", comment)
        (loaded,) = read_cases(files[0])
        assert get_case_state(loaded) == get_case_state(case)
        return files

    return round_trip


@pytest.mark.parametrize("dtype", DTYPES_BY_NAME.values(), ids=DTYPES_BY_NAME)
@pytest.mark.parametrize("count", [0, 3000, 5000])
def test_every_type_keeps_its_bits(round_trip, dtype, count):
    if is_float(dtype):
        values = np.frombuffer(np.random.default_rng(0).bytes(count * dtype.itemsize), dtype)
        values = np.append(
            np.array([-0.0, np.inf, -np.inf, np.nan, 7.038531e-26], dtype), values[np.isfinite(values)]
        )
    else:
        values = TensorSpec("integers", *get_integer_range(dtype)).make_tensor([max(count, 1)], dtype)
    files = round_trip(Case.single("Identity", [values[:count]], expected={"output_0": values[:count]}))
    assert len(files) == 1 + (count == 5000)


@pytest.mark.parametrize("dtype", EMULATED_FLOATS, ids=str)
@pytest.mark.parametrize("count", [300, 5000])
def test_small_floats_round_trip(round_trip, dtype, count):
    limit = float(ml_dtypes.finfo(dtype).max)
    values = np.append(np.linspace(0.5, 6, count), limit).astype(dtype)
    round_trip(Case.single("Identity", [values], opset=24, expected={"output_0": values}))


def test_bundled_cases_round_trip(round_trip):
    for path in find_case_files([BUNDLED_CASES_DIRECTORY]):
        for case in read_cases(path):
            round_trip(case)


def test_single_node_case_uses_only_onnxruntime_keys():
    tensor_spec = TensorSpec("ramp", 1, 9)
    inputs = [tensor_spec.make_tensor([2], FLOAT32), None, np.array(0.1, np.float32)]
    case = Case.single(
        "Clip", inputs, opset=13, tensor_specs={"input_0": tensor_spec}, expected={"output_0": X / 10}
    )
    assert pyjson5.decode(dump_case(case)) == [
        {
            "name": "Clip",
            "operator": "Clip",
            "attributes": [],
            "opset": {"domain": "", "version": 13},
            "inputShapeDefinitions": [[2], [], []],
            "cases": [
                {
                    "name": "Clip",
                    "inputs": [
                        {"data": [1, 2], "dims": [2], "type": "float32"},
                        {"data": None, "type": "float32"},
                        {"data": [0.1], "dims": [], "type": "float32"},
                    ],
                    "outputs": [{"data": [0.1, 0.2], "dims": [2], "type": "float32"}],
                }
            ],
        }
    ]


def test_large_tensor_is_written_as_spec_only_if_spec_matches(round_trip):
    tensor_spec = TensorSpec("normal", -0.1, 3, 7)
    values = tensor_spec.make_tensor([100, 100], FLOAT32)
    (file,) = round_trip(Case.single("Abs", [values], tensor_specs={"input_0": tensor_spec}))
    assert file.stat().st_size < 500
    assert len(round_trip(Case.single("Abs", [values + 1], tensor_specs={"input_0": tensor_spec}))) == 2


@pytest.mark.parametrize(
    "case",
    [
        Case("same input twice", (Node("Add", ("x", "x"), ("y",)),), {"x": X}, ("y",), {"": 13}),
        Case.single("LayerNormalization", [X, X], {"epsilon": 1e-12}, outputs=[True, False, True]),
        Case.single("IsNaN", [np.uint32([0xFFC00000, 0x7F800001]).view(np.float32)]),
        Case.single("LeakyRelu", [X], {"alpha": float("inf")}, declared="rankOnly"),
        Case.single("Add", [X, X], declared={"input_0": ["n"]}, constants=frozenset({"input_1"})),
        Case.single("Abs", [X], declared_outputs={"output_0": (FLOAT32, ["n", 3])}, real_data=True),
        Case.single("Constant", [], {"value": np.array([-8, 7], INT4)}),
        Case.single("Constant", [], {"value": np.ones(5000, UINT4)}),
        Case.single("Constant", [], {"value_ints": [-(2**63)] * 30}),
        Case.single("Constant", [], {"value_floats": [0.1, float("nan")] * 30}),
        replace(
            Case.single("Gelu", [X], domain="com.microsoft", opset=1), opsets={"": 13, "com.microsoft": 1}
        ),
    ],
    ids=lambda case: case.name,
)
def test_edge_cases_round_trip(round_trip, case):
    round_trip(case)


def test_graph_without_text_form_round_trips(round_trip):
    branch = onnx.parser.parse_graph("g () => (float[2] a) { a = Neg(x) }")
    branch.node[0].metadata_props.add(key="k", value="v")
    node = Node("If", ("c",), ("y",), {"then_branch": branch, "else_branch": branch})
    round_trip(Case("if", (node,), {"c": np.array(True), "x": X}, ("y",), {"": 21}))


def test_control_characters_are_escaped(round_trip):
    text = 'a\nb\r]*/ \u2028 [{"x"\x1b[2J \\ \udc80 é\\'
    (file,) = round_trip(Case.single("Abs", [X], name=text.replace("\udc80", "")), comment=text)
    assert "\x1b" not in file.read_text()
