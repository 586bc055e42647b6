"""`conformance fix` on small models. Each patched file is checked again with plain ONNX Runtime on the CPU."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import conformance
from conformance.cli import main
from conformance.workarounds import search
from planting import plant

PLUGIN = "ort-webgpu@0.5.0"
REVERSAL = """g(float[batch, length] x) => (float[batch, length] y) {
    scaled = Mul(x, gain)  y = Slice(scaled, start, end, axis, step)
}"""
# The plugin is wrong for this start, which is past the end of a reversed axis.
REVERSAL_BOUNDS = {"start": [0], "end": [-(2**62)], "axis": [1], "step": [-1]}
RMS_NORM = """g(float16[batch, 64] x) => (float16[batch, 64] y) {
    a = Mul(x, gain)  squares = Mul(a, a)  mean = ReduceMean<axes = [-1]>(squares)
    root = Sqrt(mean)  normalized = Div(a, root)  y = MatMul(normalized, weights)
}"""


def save_model(path, text, has_external_data=False, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17], metadata_props: ["k": "v"]> {text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.array(x), name) for name, x in weights.items())
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=has_external_data, location="model.onnx_data")
    return path


def run_on_cpu(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def test_failing_node_gets_rewrite_and_option(tmp_path, capsys):
    path = save_model(tmp_path / "model.onnx", REVERSAL, gain=np.float32(2), **REVERSAL_BOUNDS)
    original = path.read_bytes()
    assert main(["fix", str(path), "--target", PLUGIN, "--jobs", "1", "--out", str(tmp_path / "out")]) == 0
    workarounds = json.loads((tmp_path / "out/report.json").read_text())["workarounds"]
    (rewritten,) = (each for each in workarounds if each["model"] and not each["options"])
    (forced,) = (each for each in workarounds if "forceCpuNodeNames" in each["options"])
    assert (rewritten["stays_on_gpu"], forced["stays_on_gpu"], rewritten["target"]) == (True, False, None)
    for shape in [(1, 1), (3, 200), (0, 5)]:  # none of them was tried by the search
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_array_equal(
            run_on_cpu(tmp_path / "out" / rewritten["model"], x), run_on_cpu(path, x)
        )
    assert path.read_bytes() == original
    assert f'"forceCpuNodeNames": ["{forced["options"]["forceCpuNodeNames"]}"]' in capsys.readouterr().out
    assert conformance.exit_code(conformance.load_report(tmp_path / "out")) == 0


def test_overflow_gets_float32_region_with_same_layout(tmp_path):
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float16)
    path = save_model(tmp_path / "in/model.onnx", RMS_NORM, True, gain=np.float16(800), weights=weights)
    report = conformance.fix_model(path, out=tmp_path / "out", jobs=1)
    (workaround,) = report.workarounds
    assert (workaround.model, workaround.external_data) == ("fixed/model.onnx", ["model.onnx_data"])
    fixed_path = tmp_path / "out/fixed/model.onnx"
    original, fixed = (onnx.load(each, load_external_data=False) for each in (path, fixed_path))
    assert (fixed.metadata_props, fixed.opset_import) == (original.metadata_props, original.opset_import)
    for field in ("input", "output", "initializer"):
        assert getattr(fixed.graph, field) == getattr(original.graph, field)
    assert list(fixed.graph.node[-1].input) == ["normalized", "weights"]  # the product stays in float16
    x = np.random.default_rng(1).normal(size=(5, 64)).astype(np.float16)
    np.testing.assert_allclose(run_on_cpu(fixed_path, x), run_on_cpu(path, x), atol=0.05)
    assert conformance.exit_code(report) == 0

    # The patched file needs nothing, and fixing it in place leaves it as it is.
    contents = fixed_path.read_bytes()
    report = conformance.fix_model(fixed_path, out=tmp_path / "out", jobs=1)
    assert (report.workarounds, conformance.exit_code(report), fixed_path.read_bytes()) == ([], 0, contents)


def test_model_without_workaround_exits_1(tmp_path):
    shaders = tmp_path / "shaders"
    plant(shaders, ("arithmetic", "floor(a); }", "ceil(a); }"))
    path = save_model(tmp_path / "model.onnx", "g(float[8] x) => (float[8] y) { y = Floor(x) }")
    report = conformance.fix_model(path, shaders=shaders, out=tmp_path / "out", jobs=1)
    assert (report.workarounds, report.fix.unresolved, conformance.exit_code(report)) == (
        [],
        ["model.onnx"],
        1,
    )
    assert "no rewrite repairs Floor#0" in report.fix.rejected[0]


@pytest.mark.parametrize("command", ["fix", "profile"])
def test_invalid_model_exits_2(tmp_path, capsys, command):
    (tmp_path / "model.onnx").write_text("text")
    assert main([command, str(tmp_path / "model.onnx"), "--out", str(tmp_path / "out")]) == 2
    assert "is not an ONNX model" in capsys.readouterr().err


def test_search_stops_if_no_candidate_could_be_verified(tmp_path):
    text = REVERSAL.replace("Mul(x, gain)", "Div(x, gain)")
    path = save_model(tmp_path / "model.onnx", text, gain=np.float32([0, 1, 2]), **REVERSAL_BOUNDS)
    inputs = {"x": np.ones((2, 3), np.float32)}
    report = conformance.fix_model(path, target=PLUGIN, inputs=inputs, out=tmp_path / "out", jobs=1)
    assert (report.workarounds, report.fix.unresolved) == ([], ["model.onnx"])
    (rejection,) = report.fix.rejected
    assert "not finite on the CPU" in rejection


def test_slow_search_ends_after_its_first_workaround(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MIN_SEARCH_SECONDS", -1)
    monkeypatch.setattr(search, "_MAX_SEARCH_FACTOR", -1)
    path = save_model(tmp_path / "model.onnx", REVERSAL, gain=np.float32(2), **REVERSAL_BOUNDS)
    report = conformance.fix_model(path, target=PLUGIN, out=tmp_path / "out", jobs=1)
    assert [each.model for each in report.workarounds] == ["fixed/model.onnx"]
    assert [each.partition(".")[0] for each in report.fix.rejected] == ["Session options", "Other builds"]
