import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import conformance
from conformance.casefile import BUNDLED_CASES_DIRECTORY, read_cases, write_case
from conformance.cli import main
from conformance.commands.case.export.script import Runtime, render_script
from conformance.core.case import Case
from conformance.reports import bisections
from conformance.targets import TargetSpec

EXAMPLES = BUNDLED_CASES_DIRECTORY / "examples"
KNOWN_FAULTS = BUNDLED_CASES_DIRECTORY / "known-faults"
MARKUP_NAME = '../</script><b>"""\n\x1b[2J'


@pytest.fixture
def export(tmp_path):
    def export(*arguments):
        return main(["case", "export", *map(str, arguments), "--output", str(tmp_path / "out")])

    return export


def test_strict_jsonc_holds_only_onnx_runtimes_keys(export, tmp_path, capsys):
    assert export(EXAMPLES) == 2
    output = capsys.readouterr().out
    for arguments in ("hold a graph", "hold NaN", "hold a tensor or graph attribute", 'has no "repeats"'):
        assert arguments in output
    case_count = 0
    for path in (tmp_path / "out").iterdir():
        for group in json.loads(path.read_text()):
            assert group.keys() <= {
                "name",
                "operator",
                "attributes",
                "opset",
                "inputShapeDefinitions",
                "cases",
            }
            for case in group["cases"]:
                case_count += 1
                assert case.keys() == {"name", "inputs", "outputs"}
                assert all(
                    {"data", "type"} <= x.keys() <= {"data", "dims", "type"}
                    for x in case["inputs"] + case["outputs"]
                )
    assert case_count == 9
    matmul = read_cases(tmp_path / "out/values.jsonc")[1]
    np.testing.assert_allclose(matmul.expected["output_0"], np.matmul(*matmul.inputs.values()), atol=1e-4)


def test_onnx_directories_pass_the_checker_and_run(export, tmp_path):
    assert export(EXAMPLES, "--format", "onnx") == 0
    directories = list((tmp_path / "out").iterdir())
    assert len(directories) == 13
    for directory in directories:
        onnx.checker.check_model(directory / "model.onnx", full_check=True)
        inputs, outputs = (
            {
                x.name: numpy_helper.to_array(x)
                for x in map(onnx.load_tensor, directory.glob(f"*/{role}_*.pb"))
            }
            for role in ("input", "output")
        )
        results = onnxruntime.InferenceSession(directory / "model.onnx").run(list(outputs), inputs)
        for actual, expected in zip(results, outputs.values(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_names_are_sanitized_and_existing_files_are_preserved(export, tmp_path, capsys):
    (path,) = write_case(
        Case.single("Identity", [np.int64([2**62 + 1])], name=MARKUP_NAME), tmp_path / "a.jsonc"
    )
    arguments = (path, "--format", "script", "--target", "ort-web@1.17.1")
    assert export(*arguments) == export(*arguments) == 0
    (page,) = (tmp_path / "out").iterdir()
    assert page.name == "case-script-b-2j.html"
    assert "<b>" not in page.read_text()
    page.write_text("mine")
    assert (export(*arguments), page.read_text()) == (2, "mine")
    assert export(*arguments, "--overwrite") == 0
    before = path.read_bytes()
    assert main(["case", "export", str(path), "--output", str(tmp_path), "--overwrite"]) == 2
    assert path.read_bytes() == before
    assert "\x1b" not in capsys.readouterr().out


def run_python(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)


def test_script_passes_on_correct_runtime(export, tmp_path):
    assert export(EXAMPLES, "--format", "script", "--target", "wgsl", "--case", "seeded inputs") == 0
    result = run_python(tmp_path / "out/case-seeded-inputs.py")
    assert (result.returncode, result.stdout.split()[-1]) == (0, "PASS")


def test_script_detects_off_by_one_in_int64(tmp_path):
    case = Case.single("Identity", [np.int64([1, 2**62])], name=MARKUP_NAME)
    case = replace(case, expected={"output_0": np.int64([1, 2**62 + 1])}, history=(case,))
    (tmp_path / "a.py").write_bytes(
        render_script(case, {"output_0": np.zeros(2)}, Runtime.from_spec(TargetSpec()))
    )
    result = run_python(tmp_path / "a.py")
    assert result.returncode == 1
    assert f"at [1]: actual {2**62}, expected {2**62 + 1}" in result.stdout


@pytest.mark.parametrize("subject", ["the output as a whole", "the RMS error"])
def test_script_tests_a_whole_output_within_its_tolerances(tmp_path, subject):
    case = Case.single("Identity", [np.float32([1, 2])], expected={"output_0": np.float32([1.05, 2.1])})
    message = f"{subject} is 4.8% too small; rounding explains 1.0%"
    script = render_script(case, {"output_0": np.ones(2)}, Runtime.from_spec(TargetSpec()), message)
    (tmp_path / "a.py").write_bytes(script)
    assert "is 0.0476; rounding explains 0.01\nFAIL" in run_python(tmp_path / "a.py").stdout


def read_exported_file(tmp_path, pattern):
    (path,) = (tmp_path / "out").glob(pattern)
    return path.read_text(encoding="utf-8")


def find_reproducer(tmp_path, case_path, target):
    report = conformance.run(case_path, target=target, jobs=1, shrink=False, out=tmp_path / "report")
    return tmp_path / "report" / report.findings[0].reproducer


def test_issue_for_plugin_finding_is_standalone(export, tmp_path):
    path = find_reproducer(tmp_path, KNOWN_FAULTS / "slice-negative-step.jsonc", "ort-webgpu@0.5.0")
    assert export(path, "--format", "issue") == 0
    issue = read_exported_file(tmp_path, "*.md")
    assert issue.startswith("# [WebGPU] Slice: wrong values")
    assert "onnxruntime-ep-webgpu==0.5.0" in issue and "**Adapter:**" in issue
    assert read_exported_file(tmp_path, "*.py").strip() in issue
    assert "at [0]: actual 2.0, expected 1.0" in issue
    assert "conformance" not in issue


def test_issue_for_web_finding_uses_its_target_and_bisection(export, tmp_path, monkeypatch):
    monkeypatch.setattr(bisections, "get_cache_directory", lambda name: tmp_path)
    path = find_reproducer(tmp_path, KNOWN_FAULTS / "concat-empty.jsonc", "ort-web@1.17.1")
    bisections.save_bisection(read_cases(path)[0], "ort-web", bisections.Bisection("1.17.0", "1.17.1"))
    assert export(path, "--format", "issue") == 0
    issue = read_exported_file(tmp_path, "*.md")
    assert issue.startswith("# [Web] [WebGPU] Concat")
    assert "**First bad version:** `1.17.1`" in issue
    assert 'Kernel "[Concat] " failed' in issue.partition("It prints:")[2]
    assert "onnxruntime-web@1.17.1" in read_exported_file(tmp_path, "*.html")


def write_reproducer(tmp_path, case, note=""):
    header = f"Neg: wrong values on wgsl 0.1.0\n   note | {note}\n repeat | conformance run a.jsonc"
    return write_case(case, tmp_path / "a.jsonc", header)[0]


def test_reproducer_whose_script_passes_is_not_exported(export, tmp_path, capsys):
    path = write_reproducer(tmp_path, Case.single("Neg", [np.float32([1])]))
    assert export(path, "--format", "script") == 2
    assert "the script prints PASS on wgsl" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    assert export(path, "--format", "issue", "--no-run") == 0
    assert "It prints" not in read_exported_file(tmp_path, "*.md")


@pytest.mark.parametrize(
    ("real_data", "note"), [(True, ""), (False, "the reproducer holds real weights or inputs")]
)
def test_real_data_needs_the_flag(export, tmp_path, capsys, real_data, note):
    path = write_reproducer(tmp_path, Case.single("Neg", [np.float32([1])], real_data=real_data), note)
    assert [export(path, "--format", name) for name in ("ort", "onnx", "script", "issue")] == [2] * 4
    assert "--keep-real-data" in capsys.readouterr().out and not (tmp_path / "out").exists()
    assert export(path, "--keep-real-data") == 0
