"""`conformance profile`. No assertion depends on a measured time."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import conformance
from conformance.cli import main
from conformance.profiling.trace import analyze_trace

QUANTIZED = """g(float[4, 64] x) => (float[4, 32] y) {
    a = Relu(x)
    [quantize] q, scale, zero = DynamicQuantizeLinear(a)
    [multiply] sums = MatMulInteger(q, w, zero)
    wide = Cast<to = 1>(sums)  y = Mul(wide, scale)
}"""
FLOAT = "g(float[4, 64] x) => (float[4, 32] y) { a = Relu(x)  y = MatMul(a, w) }"
WEIGHTS = np.random.default_rng(0).integers(-60, 60, (64, 32))


def save_model(path, text, dtype):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS.astype(dtype), "w"))
    onnx.save(model, path)
    return path


def test_variants_transfers_and_improvement(tmp_path, capsys):
    save_model(tmp_path / "model.onnx", FLOAT, np.float32)
    save_model(tmp_path / "a<b>.onnx", QUANTIZED, np.int8)
    out = tmp_path / "out"
    assert main(["profile", str(tmp_path), "--target", "ort-webgpu@0.5.0", "--out", str(out)]) == 0
    reference, quantized = conformance.load_report(out).profiles
    assert (reference.model, quantized.model) == ("model.onnx", "a<b>.onnx")
    assert reference.distance < 1e-5 < quantized.distance < 0.05
    assert (reference.transfers, reference.improvements) == ([], [])
    transfers = {(each.node, each.operator, each.bytes, each.direction) for each in quantized.transfers}
    assert transfers == {
        ("quantize", "DynamicQuantizeLinear", 4 * 64 * 4, "to CPU"),
        ("quantize", "DynamicQuantizeLinear", 4, "to GPU"),
        ("multiply", "MatMulInteger", 4 * 32 * 4, "to GPU"),
    }
    (improvement,) = quantized.improvements
    assert improvement.changes[-1] == "0 transfers instead of 3"
    assert any(event["name"] == "model_run" for event in json.loads((out / quantized.trace).read_text()))
    page = (out / "report.html").read_text()
    assert "Time by operator in a&lt;b&gt;.onnx" in page and "<b>.onnx" not in page
    assert "Variants" in capsys.readouterr().out


def test_target_without_trace_gives_latency(tmp_path):
    report = conformance.profile_models(
        save_model(tmp_path / "m.onnx", FLOAT, np.float32), out=tmp_path / "out"
    )
    (profile,) = report.profiles
    assert min(profile.first_run_ms, profile.median_ms, profile.cpu_median_ms) > 0
    assert (profile.trace, conformance.exit_code(report)) == (None, 0)


@pytest.mark.parametrize("target", ["ort-web@1.31.1", "ort-web-jsep@1.31.1"])
def test_named_and_unnamed_nodes_get_gpu_timestamps(target, tmp_path):
    text = "g(float[4, 64] x) => (float[4, 32] y) { a = Sin(x)  b = Sin(a)  [product] y = MatMul(b, w) }"
    path = save_model(tmp_path / "m.onnx", text, np.float32)
    (profile,) = conformance.profile_models(path, target=target, out=tmp_path / "out").profiles
    assert sorted(each.operator for each in profile.nodes if each.gpu_ms is not None) == [
        "MatMul",
        "Sin",
        "Sin",
    ]
    assert not profile.notes


def make_event(
    name, start, duration, operator=None, provider="WebGpu", inputs=(), outputs=(), category="Node"
):
    arguments = {"op_name": operator, "provider": f"{provider}ExecutionProvider", "output_size": "8"}
    arguments |= {"input_type_shape": list(inputs), "output_type_shape": list(outputs)}
    name += "_kernel_time" * (category == "Node")
    return {"cat": category, "name": name, "ts": start * 1000, "dur": duration * 1000, "args": arguments}


def test_parts_add_up_and_transfers_follow_graph_edges():
    tensor = [{"float": [2]}]
    trace = [
        make_event("model_run", 0, 50, category="Session"),
        make_event("model_run", 100, 20, category="Session"),
        make_event("SequentialExecutor::Execute", 100, 17, category="Session"),
        make_event("first", 100, 4, "Round", "CPU", outputs=tensor),
        make_event("second", 104, 3, "Round", "CPU", outputs=tensor),
        make_event("Memcpy", 107, 8, "MemcpyFromHost", outputs=tensor),
        make_event("reader", 115, 2, "Neg", inputs=tensor),
        *(make_event("reader&Neg&Unary", 9000 + index, 5, category="Api") for index in range(2)),
    ]
    breakdown = analyze_trace(trace, 1, {"reader": {"first"}})
    assert breakdown.parts == {"transfers": 8, "CPU nodes": 7, "GPU submission": 2, "inputs and outputs": 3}
    assert [each.node for each in breakdown.transfers] == ["first"]
    actual = [
        (each.operator, each.count, each.ms, each.gpu_ms, each.transfer_ms) for each in breakdown.operators
    ]
    assert actual == [("Round", 2, 7, None, 8), ("Neg", 1, 2, 5, 0)]


def test_gpu_times_are_medians_and_match_unnamed_nodes_by_order():
    trace = [make_event("model_run", 10 * index, 9, category="Session") for index in range(3)]
    trace += [make_event(name, 11, 1, name[:3]) for name in ("Neg_0", "Neg_1", "Add_2", "Add_3")]
    trace += [make_event("&Neg&Unary", 0, ms, category="Api") for ms in (90, 80, 1, 2, 1, 2)]
    trace += [make_event("&Add&Binary", 0, ms, category="Api") for ms in (1, 2, 3) * 3]
    gpu_times = {each.name: each.gpu_ms for each in analyze_trace(trace, 0, {}).nodes}
    assert gpu_times == {"Neg_0": 1, "Neg_1": 2, "Add_2": 3, "Add_3": 3}
