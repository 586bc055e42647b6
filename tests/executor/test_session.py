import numpy as np
import onnx
import pytest

import onnx_wgsl
from conformance import Case
from onnx_wgsl import backend


def run_case(case, device=None):
    return onnx_wgsl.Session(case.serialized, device=device).run(case.feeds)


def test_a_new_shape_compiles_nothing():
    device = onnx_wgsl.Device()
    for shape in [(2, 3), (), (7, 1, 5), (2,) * 8]:
        x = np.ones(shape, np.float32)
        np.testing.assert_array_equal(
            run_case(Case.single("Add", [x, x.sum(0) if shape else x]), device)[0],
            x + x.sum(0) if shape else 2,
        )
    assert len(device.pipelines) == 1


def test_more_than_65535_workgroups():
    x = np.arange(65_536 * 64 + 3, dtype=np.int32)
    np.testing.assert_array_equal(run_case(Case.single("Add", [x, np.int32([1])]))[0], x + 1)


def test_more_inputs_than_binding_slots():
    inputs = [np.full((2, i % 3), i, np.int64) << 40 for i in range(35)]
    np.testing.assert_array_equal(
        run_case(Case.single("Concat", inputs, {"axis": 1}))[0], np.concatenate(inputs, 1)
    )


def test_rank_8_with_no_axes_to_merge():
    x = np.arange(256, dtype=np.uint8).reshape((2,) * 8)
    np.testing.assert_array_equal(run_case(Case.single("Transpose", [x]))[0], x.T)


def test_every_float16_is_stored_and_rounded_as_numpy_does():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            run_case(Case.single("Mul", [x, np.float16([1.5])]))[0], x * np.float16(1.5)
        )


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case.single("ImageDecoder", [np.uint8([1])]), "ImageDecoder"),
        (Case.single("Neg", [np.float64([1])]), "float64"),
        (Case.single("Cast", [np.float32([1])], {"to": onnx.TensorProto.STRING}), "string"),
        (Case.single("Neg", [np.float32([1])], {"colour": 1}), "attribute colour"),
        (
            Case.single(
                "MultiHeadAttention", [np.float32([[[1]]])] * 3, domain="com.microsoft", opset=1, outputs=4
            ),
            "output 3",
        ),
    ],
)
def test_what_is_not_implemented_is_rejected_before_any_work(case, reason):
    with pytest.raises(onnx_wgsl.Unsupported, match=reason):
        onnx_wgsl.Session(case.serialized)
    assert not backend.is_compatible(case.to_model())


def test_a_missing_output_is_an_error_and_not_unsupported():
    with pytest.raises(onnx_wgsl.InvalidInput, match="the node has 2 outputs, and the operator gives 1"):
        run_case(Case.single("Neg", [np.float32([1])], outputs=2))


def test_a_long_chain_reuses_its_buffers():
    device, created = onnx_wgsl.Device(), set()
    acquire = device.pool.acquire
    device.pool.acquire = lambda *args, **keywords: (
        created.add(buffer := acquire(*args, **keywords)) or buffer
    )
    steps = "\n".join(f"x{i + 1} = Concat<axis = 0>(x{i})" for i in range(2000))
    model = onnx.parser.parse_model(
        f'<opset_import: ["": 19]> g (float[3] x0) => (float[3] x2000) {{ {steps} }}'
    )
    np.testing.assert_array_equal(
        onnx_wgsl.Session(model, device=device).run({"x0": np.float32([1, 2, 3])})[0], [1, 2, 3]
    )
    assert len(created) <= 4


def test_the_backend_interface():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert backend.run_node(node, [np.float32([5]), np.float32([2])]).c == 3
    prepared = backend.prepare(Case.single("Neg", [np.float32([1])]).to_model())
    assert prepared.run({"input_0": np.float32([4])})[0] == -4
    with pytest.raises(onnx_wgsl.InvalidInput, match="the model takes float32"):
        prepared.run([np.float16([4])])


def test_the_pipeline_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(onnx_wgsl.device, "_MAX_PIPELINES", 2)
    device, x = onnx_wgsl.Device(), np.float32([-1.5, 2.5])
    functions = {"Abs": np.abs, "Neg": np.negative, "Floor": np.floor}
    sessions = {
        name: onnx_wgsl.Session(Case.single(name, [x]).serialized, device=device) for name in functions
    }
    for _ in range(3):  # the replays keep their pipelines
        for name, session in sessions.items():
            np.testing.assert_array_equal(session.run({"input_0": x})[0], functions[name](x))
            assert len(device.pipelines) <= 2
