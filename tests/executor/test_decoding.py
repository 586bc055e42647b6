"""Decoding: the one-token kernels, a KV cache that stays on the GPU, and replay as the cache grows."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnx_wgsl
from benchmarks.decoder import build_decoder
from benchmarks.decoding import create_empty_cache
from conformance import Case
from conformance.core.case import Node
from onnx_wgsl.graph import Graph
from onnx_wgsl.kernels.decoding import DecodeStep
from onnx_wgsl.node_fusion import fuse_nodes
from onnx_wgsl.ops import matmul_nbits

MICROSOFT = "com.microsoft"
SILU = [("s", "Sigmoid", "a"), ("g", "Mul", "a", "s")]


@pytest.fixture(scope="module")
def device():
    return onnx_wgsl.Device(poison=True)


def run_case(case, device):
    return onnx_wgsl.Session(case.serialized, device=device).run(case.feeds)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 0.03)])
@pytest.mark.parametrize("cache_on_device", [True, False])
def test_decoding_matches_the_cpu_without_the_interpreter(
    device, monkeypatch, dtype, tolerance, cache_on_device
):
    model = build_decoder(2, 256, dtype, vocabulary_size=500)
    session = onnx_wgsl.Session(model, device=device)
    cpu = onnxruntime.InferenceSession(model.SerializeToString())
    cache = cpu_cache = create_empty_cache(model.graph)
    keep_on_device = session.output_names[1:] if cache_on_device else ()
    token_ids = np.array([[3, 14, 15, 92, 65]])
    for total_length in range(5, 22):
        if total_length == 9:
            monkeypatch.setattr(Graph, "run", None)
        feeds = {"input_ids": token_ids, "attention_mask": np.ones((1, total_length), np.int64)}
        logits, *present = session.run(feeds | cache, keep_on_device=keep_on_device)
        expected, *cpu_present = cpu.run(None, feeds | cpu_cache)
        for actual, reference in zip([logits, *present], [expected, *cpu_present]):
            np.testing.assert_allclose(actual, reference, rtol=0, atol=tolerance * abs(reference).max())
        assert isinstance(present[0], onnx_wgsl.DeviceArray) == cache_on_device
        token_ids, cache, cpu_cache = (
            expected[:, -1:].argmax(-1),
            dict(zip(cache, present)),
            dict(zip(cache, cpu_present)),
        )


def test_device_arrays_keep_their_values_across_runs(device):
    case = Case.single("Add", [np.zeros(3, np.float32)] * 2)
    session = onnx_wgsl.Session(case.serialized, device=device)
    history = [np.float32([1, 2, 3])] * 2
    for _ in range(6):
        history += session.run(dict(zip(case.feeds, history[-2:])), keep_on_device=session.output_names)
    assert [np.asarray(x)[0] for x in history] == [1, 1, 2, 3, 5, 8, 13, 21]
    for first, second, expected in [(2, 2, 4), (3, 3, 6), (3, 4, 8)]:  # one array as both inputs, then two
        assert session.run(dict(zip(case.feeds, (history[first], history[second]))))[0][0] == expected
    with pytest.raises(onnx_wgsl.InvalidInput, match="another Device"):
        onnx_wgsl.Session(case.serialized).run(dict(zip(case.feeds, history[-2:])))
    with pytest.raises(onnx_wgsl.InvalidInput, match="keep_on_device names 'sum'"):
        session.run(case.feeds, keep_on_device=["sum"])


def test_an_input_that_stays_on_the_device_is_a_copy(device):
    case = Case.single("Identity", [np.zeros(3, np.float32)])
    session = onnx_wgsl.Session(case.serialized, device=device)
    outputs = [
        session.run({"input_0": np.float32([n] * 3)}, keep_on_device=session.output_names)[0]
        for n in range(4)
    ]
    assert [x.to_numpy()[0] for x in outputs] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("size", "past_length", "attributes"),
    [
        (8, 3, {"do_rotary": 1}),
        (24, 70, {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (80, 300, {"local_window_size": 130, "smooth_softmax": 1}),
        (256, 65, {"scale": 0.01}),
    ],
)
@pytest.mark.parametrize("is_software", [True, False])
def test_one_token_attention_matches_the_general_kernels(
    device, monkeypatch, size, past_length, attributes, is_software
):
    def draw(*shape):
        return np.random.default_rng(shape).standard_normal(shape, np.float32)

    inputs = [
        *(draw(2, 1, 10 * size), None, None, draw(2, 2, past_length, size), -draw(2, 2, past_length, size)),
        *(np.int32([past_length, 1]), np.int32(past_length + 1), draw(400, 3), -draw(400, 3), None),
        draw(1, 6, 1, past_length + 1),
    ]
    case = Case.single(
        "GroupQueryAttention",
        inputs,
        attributes | {"num_heads": 6, "kv_num_heads": 2},
        domain=MICROSOFT,
        outputs=3,
    )
    monkeypatch.setattr(device, "is_software", is_software)
    actual = run_case(case, device)
    monkeypatch.setattr(DecodeStep, "is_supported", False)
    for x, expected in zip(actual, run_case(case, device), strict=True):
        np.testing.assert_allclose(x, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("column_count", [1, 6, 259])
@pytest.mark.parametrize(("bits", "block_size", "depth"), [(4, 32, 96), (4, 128, 2208), (8, 16, 48)])
@pytest.mark.parametrize("zero_dtype", [None, np.uint8, np.float32])
def test_packed_matvec_matches_dequantized_weights(
    device, monkeypatch, column_count, bits, block_size, depth, zero_dtype
):
    rng, blocks = np.random.default_rng(0), -(-depth // block_size)
    zero_count = -(-blocks * bits // 8) if zero_dtype == np.uint8 else blocks
    inputs = [
        rng.integers(-3, 4, (3, depth)).astype(np.float32),
        rng.integers(0, 256, (column_count, blocks, block_size * bits // 8), np.uint8),
        rng.integers(-4, 5, column_count * blocks).astype(np.float32),
        zero_dtype and rng.integers(0, 256, column_count * zero_count).astype(zero_dtype),
        None,
        np.arange(column_count, dtype=np.float32),
    ]
    attributes = {"K": depth, "N": column_count, "bits": bits, "block_size": block_size}
    case = Case.single("MatMulNBits", inputs, attributes, domain=MICROSOFT)
    actual = run_case(case, device)
    monkeypatch.setattr(matmul_nbits, "_MAX_MATVEC_ROWS", 0)
    np.testing.assert_array_equal(actual, run_case(case, device))


def build_projections(dtype, depth, extra_nodes, outputs, has_bias=False):
    """Three products of `x` with 4-bit weights: `a` and `b` have 8 columns, and `c` has 3."""
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for name, column_count in {"a": 8, "b": 8, "c": 3}.items():
        blocks = -(-depth // 32)
        own = {
            f"{name}_codes": rng.integers(0, 256, (column_count, blocks, 16), np.uint8),
            f"{name}_scales": rng.uniform(-0.1, 0.1, column_count * blocks).astype(dtype),
            f"{name}_zeros": rng.integers(0, 256, (column_count, -(-blocks // 2)), np.uint8),
        }
        inputs = ["x", *own]
        if has_bias:
            own[f"{name}_bias"] = rng.standard_normal(column_count).astype(dtype)
            inputs += ["", f"{name}_bias"]
        attributes = {"K": depth, "N": column_count, "bits": 4, "block_size": 32}
        nodes.append(helper.make_node("MatMulNBits", inputs, [name], domain=MICROSOFT, **attributes))
        weights |= own
    nodes += [helper.make_node(op, inputs, [output]) for output, op, *inputs in extra_nodes]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "projections",
        [helper.make_tensor_value_info(name, element_type, None) for name in ("x", "skip")],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    )


@pytest.mark.parametrize(
    ("extra_nodes", "outputs", "expected_op_types"),
    [
        ([], "a b c", "MatMulNBits Split"),
        # A weight with a second reader stays whole, and its product takes the Add.
        ([("y", "Add", "skip", "a")], "y b c a_scales", "MatMulNBits Split MatMulNBits"),
        ([("y", "Add", "a", "b")], "y c a_scales b_scales", "MatMulNBits MatMulNBits MatMulNBits"),
        ([("y", "Add", "a", "skip")], "y a b c a_scales", "MatMulNBits MatMulNBits Split Add"),
        ([("y", "Add", "a", "a")], "y b c a_scales", "MatMulNBits MatMulNBits Split Add"),
        ([*SILU, ("y", "Mul", "g", "b")], "y c c_scales", "MatMulNBits MatMulNBits"),
        (
            [*SILU, ("y", "Mul", "b", "g"), ("z", "Add", "y", "skip")],
            "z c c_scales",
            "MatMulNBits MatMulNBits",
        ),
        (
            [("s", "Sigmoid", "b"), ("g", "Mul", "s", "b"), ("y", "Mul", "a", "g")],
            "y c c_scales",
            "MatMulNBits MatMulNBits",
        ),
        *(
            (
                [*SILU, ("y", "Mul", "g", "b")],
                f"y {name} c c_scales",
                "MatMulNBits Split MatMulNBits Sigmoid Mul Mul",
            )
            for name in "absg"
        ),
    ],
)
@pytest.mark.parametrize(("dtype", "depth", "has_bias"), [(np.float16, 96, False), (np.float32, 40, True)])
def test_fused_products_equal_the_separate_ones(
    device, extra_nodes, outputs, expected_op_types, dtype, depth, has_bias
):
    model = build_projections(dtype, depth, extra_nodes, outputs.split(), has_bias)
    assert [node.op_type for node in fuse_nodes(model.graph).nodes] == expected_op_types.split()
    fused, plain = (onnx_wgsl.Session(model, device=device, optimize=flag) for flag in (True, False))
    rng = np.random.default_rng(1)
    for row_count, skip_shape in [(1, (1, 8)), (3, (3, 8)), (3, (8,)), (1, (2, 1, 8)), (20, (20, 8))]:
        shapes = {"x": (row_count, depth), "skip": skip_shape}
        feeds = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
        for actual, expected in zip(fused.run(feeds), plain.run(feeds), strict=True):
            np.testing.assert_allclose(
                actual, expected, rtol=2e-3, atol=np.finfo(dtype).resolution, strict=True
            )


@pytest.mark.parametrize("column_count", [8, 9])  # a poisoned device gives each another entry point
@pytest.mark.parametrize("row_count", [1, 3, 20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 3e-3)])
def test_a_skip_norm_between_products_is_folded_into_them(device, column_count, row_count, dtype, tolerance):
    rng = np.random.default_rng(0)

    def make_product(name, source, depth, columns):
        weights[f"{name}_codes"] = rng.integers(0, 256, (columns, depth // 32, 16), np.uint8)
        weights[f"{name}_scales"] = rng.uniform(-0.1, 0.1, columns * depth // 32).astype(dtype)
        inputs, attributes = (
            (source, f"{name}_codes", f"{name}_scales"),
            {"K": depth, "N": columns, "block_size": 32},
        )
        return Node("MatMulNBits", inputs, (name,), attributes, MICROSOFT)

    weights = {"gamma": rng.uniform(0.5, 2, 160).astype(dtype)}
    outputs = ("normalized", "", "", "total")
    nodes = (
        make_product("h", "x", 32, 160),
        Node(
            "SkipSimplifiedLayerNormalization", ("skip", "h", "gamma"), outputs, {"epsilon": 4.0}, MICROSOFT
        ),
        make_product("y", "normalized", 160, column_count),
    )
    feeds = {
        name: rng.standard_normal((1, row_count, n)).astype(dtype)
        for name, n in {"x": 32, "skip": 160}.items()
    }
    case = Case(
        "norm", nodes, feeds | weights, ("y", "total"), {"": 21, MICROSOFT: 1}, constants=frozenset(weights)
    )
    assert [node.op_type for node in fuse_nodes(case.to_model().graph).nodes] == ["MatMulNBits"] * 2
    plain = onnx_wgsl.Session(case.serialized, device=device, optimize=False).run(feeds)
    for actual, expected in zip(run_case(case, device), plain, strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * abs(expected).max(), strict=True
        )


@pytest.mark.parametrize(
    ("attributes", "expected_node_count"), [({"axis": -1, "num_outputs": 2}, 1), ({"num_outputs": 2}, 5)]
)
@pytest.mark.parametrize("column_count", [6, 8])
def test_a_gate_on_the_halves_of_one_product_is_folded(device, attributes, expected_node_count, column_count):
    rng = np.random.default_rng(0)
    weights = {
        "codes": rng.integers(0, 256, (column_count, 1, 16), np.uint8),
        "scales": rng.uniform(-0.1, 0.1, column_count).astype(np.float32),
    }
    nodes = (
        Node(
            "MatMulNBits", ("x", *weights), ("h",), {"K": 32, "N": column_count, "block_size": 32}, MICROSOFT
        ),
        Node("Split", ("h",), ("a", "b"), attributes),
        *(Node(op, tuple(inputs), (output,)) for output, op, *inputs in [*SILU, ("y", "Mul", "g", "b")]),
    )
    inputs = {"x": rng.standard_normal((2, 32), np.float32), **weights}
    case = Case("gate", nodes, inputs, ("y",), {"": 21, MICROSOFT: 1}, constants=frozenset(weights))
    assert len(fuse_nodes(case.to_model().graph).nodes) == expected_node_count
    plain = onnx_wgsl.Session(case.serialized, device=device, optimize=False).run(case.feeds)
    np.testing.assert_allclose(run_case(case, device), plain, rtol=1e-5, atol=1e-6, strict=True)
