"""The CPU reference is exact for quantised products, whatever the host's instruction set."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from conformance.core.case import Case, Node
from conformance.oracle.cpu import open_cpu_session, run_cpu_session
from conformance.oracle.exact_products import rewrite_quantized_products

DEPTH = 8
PRODUCT = DEPTH * 255 * 127  # each pair of terms exceeds int16
A, B = np.full((2, DEPTH), 255, np.uint8), np.full((DEPTH, 3), 127, np.int8)
IMAGE, FILTERS = A.reshape(2, DEPTH, 1, 1), B.reshape(3, DEPTH, 1, 1)
ONE, ONES, STEP = np.array(1, np.float32), np.ones(3, np.float32), np.array(PRODUCT / 200, np.float32)
U0, S0 = np.array(0, np.uint8), np.array(0, np.int8)


def make_contrib_case(op, inputs, **attributes):
    return Case.single(op, inputs, attributes, domain="com.microsoft", opset=1)


PRODUCTS = [
    (Case.single("MatMulInteger", [A, B], opset=10), PRODUCT),
    (Case.single("MatMulInteger", [A, B, U0, np.full(3, -1, np.int8)]), DEPTH * 255 * 128),
    (Case.single("MatMulInteger", [B.T, A.T]), PRODUCT),
    (Case.single("ConvInteger", [IMAGE, FILTERS]), PRODUCT),
    (Case.single("ConvInteger", [FILTERS, IMAGE]), PRODUCT),
    (Case.single("QLinearMatMul", [A, ONE, U0, B, ONE, S0, STEP, U0]), 200),
    (Case.single("QLinearConv", [IMAGE, ONE, U0, FILTERS, ONE, S0, STEP, U0]), 200),
    (make_contrib_case("QGemm", [A, ONE, U0, B, ONE, S0]), PRODUCT),
    (make_contrib_case("MatMulIntegerToFloat", [A, B, ONE, ONES]), PRODUCT),
    (make_contrib_case("DynamicQuantizeMatMul", [A.astype(np.float32), B, ONES]), PRODUCT),
    (make_contrib_case("QAttention", [A[None, :1], B, 0 * ONES, ONE, ONES], num_heads=1), PRODUCT),
]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("constants", [(), ("input_1", "input_3")])
@pytest.mark.parametrize(("case", "expected"), PRODUCTS, ids=[case.name for case, _ in PRODUCTS])
def test_mixed_sign_products_do_not_saturate(case, expected, constants, optimize):
    (output,) = run_cpu_session(replace(case, constants=frozenset(constants)), optimize=optimize)
    np.testing.assert_array_equal(output, expected)
    assert rewrite_quantized_products(case.serialized) != case.serialized  # holds on hosts with VNNI too


def test_a_product_that_the_optimiser_fuses_does_not_saturate():
    nodes = (
        Node("DequantizeLinear", ("a", "one", "u0"), ("x",)),
        Node("DequantizeLinear", ("b", "one", "s0"), ("w",)),
        Node("MatMul", ("x", "w"), ("y",)),
    )
    inputs = {"a": A, "b": B, "one": ONE, "u0": U0, "s0": S0}
    case = Case("qdq", nodes, inputs, ("y",), {"": 19}, constants=frozenset({"one", "u0", "s0"}))
    np.testing.assert_array_equal(run_cpu_session(case, optimize=True)[0], PRODUCT)


def test_computed_operands_in_a_subgraph_of_a_function():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19, "local": 1]>
        main (bool c, uint8[2, 8] a, int8[3, 8] b) => (int32[2, 3] y) { y = local.project(c, a, b) }
        <domain: "local", opset_import: ["": 19]>
        project (c, a, b) => (y) {
            w = Transpose(b)
            y = If(c) <
                then_branch = first () => (int32[2, 3] p) { p = MatMulInteger(a, w) },
                else_branch = second () => (int32[2, 3] r) { q = MatMulInteger(a, w) r = Neg(q) }
            >
        }""")
    session = open_cpu_session(model.SerializeToString())
    for condition, expected in ((True, PRODUCT), (False, -PRODUCT)):
        (output,) = session.run(None, {"c": np.array(condition), "a": A, "b": B.T.copy()})
        np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize("is_linked", [False, True])
def test_weights_in_external_data(tmp_path, is_linked):
    """The Hugging Face cache links each file of a model to a directory of blobs."""
    model = replace(PRODUCTS[0][0], constants=frozenset({"input_1"})).to_model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("output_0", TensorProto.INT32, None))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    if is_linked:
        (snapshot := tmp_path / "snapshot").mkdir()
        for name in ("model.onnx", "weights.bin"):
            (snapshot / name).symlink_to(tmp_path / name)
        path = snapshot / "model.onnx"
    np.testing.assert_array_equal(open_cpu_session(path).run(None, {"input_0": A})[0], PRODUCT)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_accuracy_level_does_not_quantise_the_input(bits):
    a = np.random.default_rng(0).uniform(0.5, 1, (7, 64)).astype(np.float32)
    inputs = [a, np.full((4, 2, 4 * bits), 255, np.uint8), np.ones((4, 2), np.float32)]
    case = make_contrib_case("MatMulNBits", inputs, K=64, N=4, bits=bits, block_size=32, accuracy_level=4)
    (output,) = run_cpu_session(replace(case, constants=frozenset({"input_1", "input_2"})))
    np.testing.assert_allclose(output[:, 0], a.sum(1) * (2 ** (bits - 1) - 1), rtol=1e-5)


def test_wrongly_declared_outputs_do_not_affect_the_reference():
    case = Case.single("Neg", [ONES], declared_outputs={"output_0": (ONES.dtype, [5, "n"])})
    dimensions = case.to_model().graph.output[0].type.tensor_type.shape.dim
    assert [x.dim_value or x.dim_param for x in dimensions] == [5, "n"]
    assert run_cpu_session(case)[0].tolist() == [-1, -1, -1]
