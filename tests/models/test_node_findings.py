"""Which nodes are reported, and what the reproducers hold."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from faulty_backend import SECRET
from small_models import (
    FAULTY_TARGET,
    get_failing_nodes,
    list_divergences,
    make_chain,
    make_normal,
    save_model,
)

import conformance
from conformance.cli import main


def run_reproducer(tmp_path, finding):
    return conformance.run(
        tmp_path / "out" / finding.reproducer, target=FAULTY_TARGET, out=tmp_path / "again"
    ).counts


def test_wrong_shape_is_attributed_to_its_producer_and_not_the_node_that_throws(check_with_faults, tmp_path):
    text = """g (float[1, 96, 50] x, float[1, 96, 100] skip) => (float[1, 96, 100] sum) {
        up = ConvTranspose <strides = [2], pads = [1, 1], output_padding = [1], group = 96> (x, private_w, b)
        active = Relu (up)
        sum = Add (active, skip)
    }"""
    report = check_with_faults(
        "short", save_model(tmp_path, text, private_w=make_normal(96, 1, 3), b=make_normal(96))
    )
    (finding,) = list_divergences(report)
    assert (finding.node, finding.verdict, finding.real_data) == ("up", "shape", False)
    assert finding.consequences == ["Add sum fails because ConvTranspose up is one short on axis 2"]
    assert report.model.whole_verdict == "error"
    (file,) = (tmp_path / "out" / "findings").iterdir()
    assert file.stat().st_size < 2000
    assert "private" not in file.read_text()
    assert run_reproducer(tmp_path, finding) == {"shape": 1}


def test_all_failing_nodes_share_a_finding_that_holds_no_real_value(check_with_faults, tmp_path):
    text = """g (float[4, 300] x) => (float[4, 300] e) {
        a = Softsign (x)  b = MatMul (a, w)  c = Softsign (b)  d = Softsign (k)  e = Add (c, d)
    }"""
    inputs = {"x": np.full((4, 300), SECRET)}
    report = check_with_faults(
        "softsign",
        save_model(tmp_path, text, w=make_normal(300, 300), k=np.array(SECRET)),
        inputs=inputs,
        jobs=2,
    )
    (finding,) = list_divergences(report)
    assert (finding.model_nodes, finding.count, finding.size) == (["a", "c", "d"], 3, 1)
    assert finding.consequences == ["the error reaches the output e"]
    assert report.counts == {"pass": 2, "value": 3}
    for file in filter(os.path.isfile, (tmp_path / "out").rglob("*")):
        assert not any(digits in file.read_text() for digits in ("7312", "42238", "62383")), file


def test_a_fault_that_needs_an_earlier_node_gets_it_in_the_reproducer(check_with_faults, tmp_path):
    text = "g (float[5] x, float[5, 5] z) => (float[5, 5] c) { a = Neg (x)  b = Add (a, z)  c = Neg (b) }"
    (finding,) = list_divergences(check_with_faults("stale", save_model(tmp_path, text)))
    assert (finding.node, finding.history, finding.confirmed, finding.real_data) == ("c", 1, True, False)


def test_node_checks_continue_after_a_crash_and_a_hang(check_with_faults, tmp_path):
    text = "g (float[1] x) => (float[1] d) { a = Tanh (x)  b = Sigmoid (a)  c = Softsign (b)  d = Neg (c) }"
    report = check_with_faults("crash,hang", save_model(tmp_path, text), timeout=1)
    assert get_failing_nodes(report) == {"a": "crash", "b": "hang"}
    assert report.counts["pass"] == 2


def test_nodes_in_bodies_and_functions_are_named(check_with_faults, tmp_path):
    text = """g (float[3] x, float[4, 3] rows) => (float[3] y, float[3] z, float[3] s, float[3] f)
        <bool yes = {1}, int64 count = {5}> {
        y = If (yes) <
            then_branch = t () => (float[3] a) <float[3] w = {1, 2, 3}> { m = Mul (x, w) [soft] a = Softsign (m) },
            else_branch = e () => (float[3] b) { [other] b = Softsign (x) }
        >
        z = Loop (count, , y) <body = l (int64 i, bool c, float[3] v) => (bool d, float[3] u) {
            d = Identity (c)  [soft] u = Softsign (v)
        }>
        s = Scan <num_scan_inputs = 1, body = n (float[3] h, float[3] row) => (float[3] k) {
            j = Add (h, row)  k = Softsign (j)
        }> (x, rows)
        f = local.Twice <by = 3.0> (z)
    }
    <domain: "local", opset_import: ["": 19]>
    Twice <by> (p) => (r) { c = Constant <value_float: float = @by> ()  q = Mul (p, c)  [soft] r = Softsign (q) }
    """
    report = check_with_faults("softsign", save_model(tmp_path, text))
    assert get_failing_nodes(report).keys() == {
        "y/then_branch/soft",
        "z/body/soft",
        "s/body/Softsign#1",
        "f/soft",
    }
    assert "Loop z fails because of this, in its body" in list_divergences(report)[0].consequences
    assert {each.reason: each.nodes for each in report.model.unjudged} == {
        "a node in its body fails": ["y", "z", "s"],
        "these inputs do not reach it": ["y/else_branch/other"],
    }
    healthy = conformance.check_model(tmp_path / "model.onnx", out=tmp_path / "wgsl", jobs=1)
    assert healthy.counts == {"pass": 11}
    assert all(output.close for output in healthy.model.outputs)


def test_a_fault_of_fusion_is_minimized_to_its_nodes(check_with_faults, tmp_path):
    text = f"""g (float[9, 40] x) => (float[9, 40] y) {{
        {make_chain(29, "x")}  m = Mul (v29, w)  r = Relu (m)  y = MatMul (r, k)
    }}"""
    report = check_with_faults("fusion", save_model(tmp_path, text, w=make_normal(40), k=make_normal(40, 40)))
    (finding,) = list_divergences(report)
    assert (finding.operator, finding.model_nodes, finding.only_in_graph) == ("Mul+Relu", ["m", "r"], True)
    assert (finding.size, finding.real_data) == (2, False)
    assert run_reproducer(tmp_path, finding) == {"value": 1}


def test_a_fault_that_spans_many_nodes_is_found(check_with_faults, tmp_path):
    text = f"g (float[4] x) => (float[4] y) {{ early = Exp (x)  {make_chain(50, 'early')}  y = Sub (early, v50) }}"
    (finding,) = list_divergences(check_with_faults("reuse", save_model(tmp_path, text)))
    assert {"early", "y"} <= set(finding.model_nodes)
    assert len(finding.model_nodes) == 42


def test_an_accepted_failure_is_known_and_shows_no_values(check_with_faults, tmp_path):
    path = save_model(tmp_path, "g (float[9] x) => (float[9] y) { y = Softsign (x) }")
    assert conformance.exit_code(check_with_faults("softsign", path)) == 1
    assert main(["accept", str(tmp_path / "out"), "--known", str(tmp_path / "known.toml")]) == 0
    report = check_with_faults("softsign", path, known=tmp_path / "known.toml", seed=1)
    (finding,) = report.findings
    assert (conformance.exit_code(report), finding.node, finding.mismatch, finding.reproducer) == (
        0,
        "y",
        None,
        None,
    )


def test_an_accepted_failure_does_not_hide_one_of_the_end_to_end_run(check_with_faults, tmp_path):
    path = save_model(tmp_path, "g (float[9] x) => (float[9] y) { y = Softsign (x) }")
    known = tmp_path / "known.toml"
    known.write_text('[[failure]]\noperator = "Softsign"\nverdict = "value"\nreason = "old"')
    report = check_with_faults("softsign,memory", path, known=known)
    assert [finding.operator for finding in report.findings if finding.known is None] == ["model"]


def test_an_accepted_node_does_not_hide_a_wrong_fusion_before_the_same_output(check_with_faults, tmp_path):
    text = """g (float[40] x) => (float[40] y) {
        a = Softsign (x)  b = Mul (a, x)  n = Neg (b)  c = Mul (n, x)  r = Relu (c)  y = Add (r, a)
    }"""
    known = tmp_path / "known.toml"
    known.write_text('[[failure]]\noperator = "Softsign"\nverdict = "value"\nreason = "old"')
    path = save_model(tmp_path, text)
    assert conformance.exit_code(check_with_faults("softsign", path, known=known)) == 0
    report = check_with_faults("softsign,fusion", path, known=known)
    assert [finding.model_nodes for finding in report.findings if finding.known is None] == [["c", "r"]]


def test_a_quantized_model_passes_where_the_cpu_provider_would_saturate(tmp_path):
    weights = ", ".join(["127, -127"] * 32)
    text = f"""g (float[n, 32] x) => (float[n, 2] y) <int8[32, 2] w = {{{weights}}}> {{
        a = Sigmoid (x)  q, scale, zero = DynamicQuantizeLinear (a)  p = MatMulInteger (q, w, zero)
        f = Cast <to = 1> (p)  y = Mul (f, scale)
    }}"""
    report = conformance.check_model(save_model(tmp_path, text), target="ort-webgpu", out=tmp_path / "out")
    assert conformance.exit_code(report) == 0


def test_a_model_with_int8_activations_and_weights_passes(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y) <int8[2, 2] w = {127, -127, 3, 4}, float s = {0.02}, int8 z = {0}> {
        a = Tanh (x)  q = QuantizeLinear (a, s, z)  p = QLinearMatMul (q, s, z, w, s, z, s, z)
        y = DequantizeLinear (p, s, z)
    }"""
    report = conformance.check_model(save_model(tmp_path, text), target="ort-webgpu", out=tmp_path / "out")
    assert conformance.exit_code(report) == 0


def test_wrong_shape_arithmetic_explains_the_node_that_uses_it(check_with_faults, tmp_path):
    text = """g (float[n] x) => (float[n] y) <int64[1] one = {1}> {
        dimensions = Shape (x)  same = Div (dimensions, one)  y = Reshape (x, same)
    }"""
    (finding,) = list_divergences(check_with_faults("divide", save_model(tmp_path, text)))
    assert finding.consequences == ["Reshape y fails because Div same gives [7], not [8]"]


@pytest.mark.parametrize("element", ["float", "float16"])
def test_real_work_on_the_cpu_is_distinguished_from_shape_arithmetic(tmp_path, element):
    text = f"""g ({element}[n, 100] x) => ({element}[n, 100] y) {{
        a = Exp (x)  b = Hardmax (a)  dimensions = Shape (a)  c = Reshape (b, dimensions)  y = Mul (c, a)
    }}"""
    path = save_model(tmp_path, text)
    report = conformance.check_model(
        path, target="ort-webgpu", out=tmp_path / "out", jobs=1, fail_on="fallback"
    )
    nbytes = 400 if element == "float" else 200
    nodes = {node.node: (node.harmless, node.bytes_in, node.bytes_out) for node in report.model.cpu_nodes}
    assert nodes["b"] == (False, nbytes, nbytes)
    assert all(harmless for name, (harmless, _, _) in nodes.items() if name != "b")
    assert [f.node for f in report.findings if f.known is None] == ["b"]
    assert conformance.exit_code(report) == 1
    assert conformance.load_report(tmp_path / "out").model == report.model


def test_a_parameter_shrinks_with_the_dimension_that_it_refers_to(tmp_path):
    text = """g (float[3, 400] x) => (float[3, 390] y)
        <int64[1] start = {389}, int64[1] end = {-999}, int64[1] axis = {1}, int64[1] step = {-1}> {
        y = Slice (x, start, end, axis, step)
    }"""
    report = conformance.check_model(
        save_model(tmp_path, text), target="ort-webgpu@0.5.0", out=tmp_path / "out", jobs=1
    )
    (finding,) = list_divergences(report)
    assert (finding.node, finding.real_data) == ("y", False)
    assert finding.size <= 8


def test_names_stay_text(check_with_faults, tmp_path):
    text = 'g (float[2] x) => (float[2] y) { ["<img src=x>```/../a"] y = Softsign (x) }'
    (finding,) = list_divergences(check_with_faults("softsign", save_model(tmp_path, text)))
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<img" not in page
    assert page.count("&lt;img src=x&gt;") >= 2  # the finding, and the chart
    assert finding.reproducer.count("/") == 1


def test_ctrl_c_leaves_a_partial_report_and_no_temporary_files(tmp_path, tmp_path_factory):
    path = save_model(
        tmp_path, f"g (float[500] x) => (float[500] y) {{ {make_chain(299, 'x')}  y = Sigmoid (v299) }}"
    )
    temporary_directory = tmp_path_factory.mktemp("tmp")  # short, since it holds a Unix socket
    environment = {
        **os.environ,
        "FAULTS": "hang",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": str(temporary_directory),
    }
    command = [
        sys.executable,
        "-m",
        "conformance",
        "model",
        path,
        "--target",
        FAULTY_TARGET,
        "--out",
        tmp_path,
        "--jobs",
        "1",
    ]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while len(list(temporary_directory.glob("conformance-*/*"))) < 3 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (process.returncode, report["complete"]) == (130, False)
    skipped_count = sum(len(each["nodes"]) for each in report["model"]["unjudged"])
    assert report["counts"].get("pass", 0) + skipped_count == 300
    assert not list(temporary_directory.glob("conformance-*"))


def test_real_data_needs_the_flag(check_with_faults, tmp_path):
    x = make_normal(40, 50)
    x[0, 0] = SECRET
    path = save_model(tmp_path, "g (float[40, 50] x) => (float[40, 50] y) { y = Neg (x) }")
    (finding,) = list_divergences(check_with_faults("secret", path, inputs={"x": x}))
    assert (finding.reproducer, finding.mismatch, finding.real_data) == (None, None, False)
    assert "--keep-real-data" in finding.notes[-1]
    assert "exceeds the tolerance in 1 of 1 element," in finding.notes[-2]
    for file in filter(os.path.isfile, (tmp_path / "out").rglob("*")):
        assert not any(text in file.read_text() for text in ("7312", str(tmp_path))), file

    (finding,) = list_divergences(check_with_faults("secret", path, inputs={"x": x}, keep_real_data=True))
    assert (finding.real_data, finding.size, finding.confirmed) == (True, 1, True)
    assert run_reproducer(tmp_path, finding) == {"value": 1}
    export = [
        "case",
        "export",
        str(tmp_path / "out" / finding.reproducer),
        "--output",
        str(tmp_path / "export"),
    ]
    assert main(export) == 2
    assert main([*export, "--keep-real-data"]) == 0


def test_identical_layers_are_sampled_unless_one_fails(check_with_faults, tmp_path):
    text = f"g (float[9] x) => (float[9] y) {{ {make_chain(70, 'x')}  a = Softsign (v70)  y = Softsign (a) }}"
    healthy = check_with_faults("", save_model(tmp_path, text))
    assert (healthy.counts, healthy.model.represented_nodes) == ({"pass": 72}, 69)
    failing = check_with_faults("softsign", tmp_path / "model.onnx")
    assert (get_failing_nodes(failing), failing.model.represented_nodes) == ({"a": "value", "y": "value"}, 0)


def test_node_that_the_outputs_hide_fails_and_ranks_lower(check_with_faults, tmp_path):
    text = """g (float[9] x) => (float[9] y) {
        hidden = Softsign (x)  sign = Sign (hidden)  offset = Exp (x)  y = Div (sign, offset)
    }"""
    report = check_with_faults("softsign", save_model(tmp_path, text))
    assert (conformance.exit_code(report), report.model.outputs[0].close) == (1, True)
    assert "within their noise floors" in report.findings[0].notes[-1]
    text = "g (float[9] x) => (float[9] y, float[9] z) { hidden = Softsign (x)  y = Sign (hidden)  z = Div (x, x) }"
    report = check_with_faults("softsign,divide", save_model(tmp_path, text))
    assert [finding.node for finding in report.findings] == ["z", "hidden"]
