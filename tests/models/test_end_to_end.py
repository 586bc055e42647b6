"""The end-to-end runs decide the verdict."""

import numpy as np
import pytest
from small_models import get_failing_nodes, make_normal, save_model

import conformance
from conformance.cli import main

LAYER = "g ({0}[n, 300] x) => ({0}[n, 300] y) {{ h = MatMul (x, w)  y = Tanh (h) }}"
CHAOTIC = """g (float[400] x) => (float[400] y) <float gain = {30000000}> {
    a = Elu <alpha = 0.9> (x)  b = Mul (a, gain)  y = Cos (b)
}"""
RMS_NORM = """g (float16[4, 64] x) => (float16[4, 64] y) {
    masked = Add (mask, mask)  weights = Exp (masked)  a = Mul (x, gain)  b = Add (a, weights)
    squares = Mul (b, b)  mean = ReduceMean <axes = [-1]> (squares)  root = Sqrt (mean)  y = Div (b, root)
}"""
DECODER = """g (
    int64[batch, sequence] input_ids, int64[batch, total_sequence] attention_mask,
    float[batch, 1, past_sequence, head] "past_key_values.0.key", float[batch, 1, past_sequence, head] past_value
) => (float[batch, sequence, 16] y, float[batch, 1, total_sequence, head] "present.0.key",
      float[batch, 1, total_sequence, head] present_value) <int64[1] one = {1}, int64 axis = {1}> {
    x = Gather (table, input_ids)  count = ReduceSum <keepdims = 0> (attention_mask, one)
    last = Sub (count, one)  lengths = Cast <to = 6> (last)
    shape = Shape (attention_mask)  size = Gather (shape, axis)  total = Cast <to = 6> (size)
    y, "present.0.key", present_value = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1, local_window_size = 80>
        (x, x, x, "past_key_values.0.key", past_value, lengths, total)
}"""
MERGED_DECODER = """g (
    float[1, sequence, 4] inputs_embeds, float[1, past_sequence, 4] past_key, bool[1] use_cache_branch
) => (float[1, total, 4] present_key) {
    present_key = If (use_cache_branch) <
        then_branch = t () => (float[1, total, 4] a) {
            [step] s = Softsign (inputs_embeds)  a = Concat <axis = 1> (past_key, s)
        },
        else_branch = e () => (float[1, total, 4] b) { b = Relu (inputs_embeds) }
    >
}"""


def save_layer(directory, dtype="float32"):
    return save_model(
        directory, LAYER.format(dtype.removesuffix("32")), w=(make_normal(300, 300) / 17).astype(dtype)
    )


@pytest.mark.parametrize(
    ("fault", "dtype", "verdict", "text"),
    [
        ("zeros", "float32", "value", "by 1 in relative L2"),
        ("scale", "float16", "value", "by 0.02 in relative L2"),
        ("element", "float16", "value", "'y' of the run 'first shape'"),
        ("nan", "float32", "value", "NaN"),
        ("dtype", "float32", "dtype", "is float64[1, 300]"),
        ("no-outputs", "float32", "shape", "returned 0 outputs"),
        ("second-run", "float32", "value", "pass in a new session"),
        ("second-shape", "float32", "value", "'second shape'"),
        ("third-run", "float32", "error", "buffer destroyed"),
        ("memory", "float32", "error", "out of memory"),
        ("unimplemented", "float32", "error", "no such kernel"),
    ],
)
def test_wrong_run_fails_without_a_failing_node(check_with_faults, tmp_path, fault, dtype, verdict, text):
    report = check_with_faults(fault, save_layer(tmp_path, dtype))
    (finding,) = report.findings
    assert (conformance.exit_code(report), finding.operator, finding.verdict) == (1, "model", verdict)
    assert text in " ".join([finding.message, *finding.notes])
    assert report.counts == {"pass": 2, verdict: 1}


def test_session_runs_two_shapes_and_a_repeat(check_with_faults, tmp_path):
    report = check_with_faults("", save_layer(tmp_path), inputs={"x": make_normal(3, 300)})
    assert [(run.first_input, run.verdict) for run in report.model.runs] == [
        (f"x float32[{rows}, 300]", "pass") for rows in (3, 6, 3)
    ]
    assert 0 < report.model.outputs[0].noise_floor < 1e-4
    assert conformance.load_report(tmp_path / "out").model == report.model


@pytest.mark.parametrize(
    ("fault", "nodes", "reason"),
    [
        ("decline", "y = Neg (x)", "declines the model (no such feature)"),
        ("", "y = local.Unknown (x)", "the CPU cannot run Unknown 'y'"),
        ("", "a = Abs (x)  b = Neg (a)  y = Log (b)", "not finite on the CPU, from Log 'y' on"),
    ],
)
def test_unchecked_model_exits_2(check_with_faults, tmp_path, fault, nodes, reason):
    report = check_with_faults(fault, save_model(tmp_path, f"g (float[9] x) => (float[9] y) {{ {nodes} }}"))
    assert conformance.exit_code(report) == 2
    assert reason in report.model.unchecked[0]


def test_inputs_are_redrawn_until_the_reference_is_finite(check_with_faults, tmp_path):
    text = "g (float[4, 64] x) => (float[4, 64] y) { l = Log (x)  y = Softsign (l) }"
    report = check_with_faults("softsign", save_model(tmp_path, text))
    assert get_failing_nodes(report) == {"y": "value"}
    assert "uniform" in report.model.inputs[0].made_up


def test_random_nodes_get_the_same_noise(check_with_faults, tmp_path):
    text = """g (float[n, 50] x) => (float[n, 50] y, float[2, 3] u, float[n, 50] b, int32[n, 2] m, float[n, 50] d)
        <float ratio = {0.5}, bool training = {1}> {
        noise = RandomNormalLike (x)  y = Add (x, noise)  u = RandomUniform <shape = [2, 3], high = 5.0> ()
        p = Sigmoid (x)  b = Bernoulli (p)  m = Multinomial <sample_size = 2> (x)  d = Dropout (x, ratio, training)
    }"""
    report = check_with_faults("", save_model(tmp_path, text))
    assert (conformance.exit_code(report), report.model.random_nodes) == (0, ["noise", "u", "b", "m", "d"])
    assert [(output.close, output.is_noisy) for output in report.model.outputs] == [(True, False)] * 5
    assert conformance.exit_code(check_with_faults("nan", tmp_path / "model.onnx")) == 1


def test_noisy_output_is_checked_through_the_tensors_before_it(check_with_faults, tmp_path):
    report = check_with_faults("rounding", save_model(tmp_path, CHAOTIC))
    assert conformance.exit_code(report) == 0
    assert [(each.name, each.is_noisy) for each in report.model.outputs] == [("y", True), ("b", False)]
    for fault in ("zeros", "scale"):
        assert conformance.exit_code(check_with_faults(fault, tmp_path / "model.onnx")) == 1


def test_shape_that_rounding_changes_is_not_a_failure(check_with_faults, tmp_path):
    text = """g (float[200] x) => (int64[1, n] y) {
        a = Elu <alpha = 0.9> (x)  c = Elu <alpha = 1.0> (x)
        d = Mul (c, alpha)  same = Equal (a, d)  y = NonZero (same)
    }"""
    path = save_model(tmp_path, text, alpha=np.array(0.9, np.float32))
    report = check_with_faults("rounding", path, inputs={"x": -np.linspace(0.5, 1, 200)})
    assert report.model.outputs[0].got != report.model.outputs[0].wanted
    assert conformance.exit_code(report) == 0


def test_decoder_prompt_outgrows_the_window_and_feeds_its_cache_back(check_with_faults, tmp_path):
    path = save_model(tmp_path, DECODER, table=make_normal(50, 16))
    report = check_with_faults("", path)
    labels = ["first shape", "prompt of 89", "step 1", "step 2", "step 3", "repeat"]
    assert [(run.label, run.verdict) for run in report.model.runs] == [(label, "pass") for label in labels]
    assert get_failing_nodes(check_with_faults("window", path)) == {"y": "value"}


def test_merged_decoder_takes_both_branches(check_with_faults, tmp_path):
    report = check_with_faults("softsign", save_model(tmp_path, MERGED_DECODER))
    assert get_failing_nodes(report) == {"present_key/then_branch/step": "value"}
    assert [run.verdict for run in report.model.runs] == ["pass", "pass", "value", "value", "value", "pass"]


def test_overflow_names_the_first_harmful_tensor(tmp_path, capsys):
    weights = {"gain": np.array(800, "float16"), "mask": np.full(64, -60000, "float16")}
    x = np.linspace(-1, 1, 256).reshape(4, 64)
    options = {"target": "ort-webgpu", "jobs": 1, "out": tmp_path / "out"}
    report = conformance.check_model(
        save_model(tmp_path, RMS_NORM, 17, **weights), inputs={"x": x}, **options
    )
    (finding,) = (each for each in report.findings if each.verdict == "overflow")
    assert (conformance.exit_code(report), finding.model_nodes) == (1, ["squares"])
    assert "'squares' reaches 640,000" in finding.message
    assert finding.consequences == ["the overflow reaches the output y"]

    np.savez(tmp_path / "small.npz", x=x / 8)
    arguments = [
        "--inputs",
        str(tmp_path / "small.npz"),
        "--target",
        "ort-webgpu",
        "--out",
        str(tmp_path / "out"),
    ]
    assert main(["model", str(tmp_path / "model.onnx"), "--jobs", "1", *arguments]) == 0
    assert "Mul squares reaches 10000, 15.3% of the maximum" in capsys.readouterr().out


def test_overflow_before_a_noisy_output_fails(check_with_faults, tmp_path):
    text = """g (float16[400] x) => (float16[400] y) {
        a = Exp (x)  b = Mul (a, gain)  big = Mul (b, b)  c = Min (big, b)  y = Cos (c)
    }"""
    report = check_with_faults("", save_model(tmp_path, text, gain=np.array(9000, "float16")))
    assert get_failing_nodes(report) == {"big": "overflow"}


def test_int8_noise_is_allowed_only_to_a_target_that_quantizes(check_with_faults, tmp_path):
    text = """g (float[8, 256] x) => (float[8, 64] y) {
        y = com.microsoft.MatMulNBits <K = 256, N = 64, bits = 4, block_size = 32, accuracy_level = 4> (x, w, scales)
    }"""
    w = np.random.default_rng(0).integers(0, 256, (64, 8, 16), np.uint8)
    path = save_model(tmp_path, text, w=w, scales=make_normal(64 * 8))
    (quantized,), (exact,) = (check_with_faults(fault, path).model.outputs for fault in ("", "exact"))
    assert quantized.close and exact.close
    assert exact.noise_floor < 1e-5 < 1e-3 < quantized.noise_floor


def test_scatter_with_repeated_indices_is_named_when_an_output_is_wrong(check_with_faults, tmp_path):
    text = (
        "g (float[4] x, int64[3, 1] i, float[3] u) => (float[4] y) { s = ScatterND (x, i, u)  y = Exp (s) }"
    )
    inputs = {"i": [[1], [2], [-3]]}
    assert conformance.exit_code(check_with_faults("", save_model(tmp_path, text), inputs=inputs)) == 0
    report = check_with_faults("reverse", tmp_path / "model.onnx", inputs=inputs)
    assert [(each.operator, each.node, each.verdict) for each in report.findings] == [
        ("ScatterND", "s", "value")
    ]
    assert "indices repeat" in report.findings[0].message


def test_directory_gets_one_table_of_variants(tmp_path, monkeypatch, capsys):
    save_layer(tmp_path / "repository" / "healthy")
    save_model(tmp_path / "repository" / "wrong", "g (float[9] z) => (float[9] y) { y = Softsign (z) }")
    save_model(
        tmp_path / "repository" / "rejected",
        "g (float[n] v) => (float[3] y) { y = Add (v, w) }",
        w=make_normal(3),
    )
    (tmp_path / "repository" / "empty.onnx").touch()
    monkeypatch.setenv("FAULTS", "softsign")
    arguments = ["--target", "backend:faulty_backend", "--jobs", "1", "--out", str(tmp_path / "out")]
    assert main(["model", str(tmp_path / "repository"), *arguments]) == 1
    rows = [line.split()[1:4] for line in capsys.readouterr().out.splitlines()[2:6]]
    assert rows == [
        ["empty.onnx", "0", "not"],
        ["healthy/model.onnx", "2", "pass"],
        ["rejected/model.onnx", "1", "not"],
        ["wrong/model.onnx", "1", "value"],
    ]
    assert [each.variant for each in conformance.load_report(tmp_path / "out").findings] == [
        "wrong/model.onnx"
    ]
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "out").rglob("*.*"))


def test_the_phase_of_a_real_bin_is_not_a_failure(tmp_path):
    """The CPU leaves a residue in the imaginary part of bin 0, where the executor gives exactly 0."""
    text = """g (float[1, 2000, 1] x) => (float[1, 397, 11, 2] spectrum, float[1, 11, 2] share) {
        spectrum = STFT <onesided = 1> (x, step, window)
        is_positive = Greater (spectrum, zero)
        positive = Cast <to = 1> (is_positive)
        share = ReduceMean <axes = [1], keepdims = 0> (positive)
    }"""
    window = np.hanning(21)[:20].astype("float32")
    path = save_model(tmp_path, text, opset=17, step=np.array(5), window=window, zero=np.array(0, "float32"))
    x = (np.sin(np.arange(2000) / 30) / 100 - 0.03).astype("float32").reshape(1, -1, 1)
    assert conformance.exit_code(conformance.check_model(path, inputs={"x": x}, out=tmp_path / "out")) == 0
