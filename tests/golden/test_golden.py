"""Files that release 0.1.0 wrote, and the names that its documentation shows, keep working.

`data/` was written by 0.1.0 on `golden_backend`. Never regenerate it. These tests use only the command line and the
documented API.
"""

import hashlib
import importlib
import inspect
import json
import shutil
import tomllib
import typing
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

import conformance

DATA_DIRECTORY = Path(__file__).parent / "data"
TARGET = "backend:golden_backend"
TARGET_OPTIONS = "--target --shaders --adapter --option --timeout"
GATE_OPTIONS = "--seed --jobs --known --fail-on --out"
COMMAND_OPTIONS = {
    "run": f"--source --op --examples --time --shard --no-shrink {GATE_OPTIONS} {TARGET_OPTIONS}",
    "model": f"--inputs --dim {GATE_OPTIONS} {TARGET_OPTIONS}",
    "accept": "--known --reason --out",
    "merge": "--out",
    "compare": "",
    "ops": f"--op --jobs --json {TARGET_OPTIONS}",
    "doctor": TARGET_OPTIONS,
    "bisect": "--good --bad --jsep --adapter --option --timeout",
    "case new": "--output --opset --type",
    "case check": "",
    "case record": "--overwrite",
    "case export": "--output --format --case --target --option --overwrite",
    "case schema": "",
}
SHARED_KEYWORDS = "target adapter shaders options seed jobs timeout known fail_on out progress"
MODULE_NAMES = {
    "conformance": "run check_model exit_code load_report read_cases write_case Case Report Finding Verdict UserError",
    "conformance.strategies": "cases",
    "conformance.targets.protocol": "Target Session TargetSpec TargetInfo PlacedNode Declined ContextLost",
    "onnx_wgsl": "Session Device Unsupported InvalidInput ShaderError NoAdapter",
    "onnx_wgsl.backend": "prepare",
    "onnx_wgsl.linker": "shader_paths",
}


@pytest.fixture(autouse=True)
def copy_data(tmp_path, monkeypatch):
    """Runs each test in a copy of `data/`."""
    monkeypatch.chdir(shutil.copytree(DATA_DIRECTORY, tmp_path / "data"))
    monkeypatch.syspath_prepend(Path(__file__).parent)


def run_command(*arguments):
    """Calls the installed console script's function, and returns the exit code."""
    (script,) = entry_points(group="console_scripts", name="conformance")
    try:
        return script.load()(list(arguments))
    except SystemExit as error:
        return error.code


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def assert_contains(actual, stored, location="report"):
    """`actual` is JSON data or a report object. It may have more keys than `stored`."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            member = actual[key] if isinstance(actual, dict) else getattr(actual, key)
            assert_contains(member, value, f"{location}.{key}")
    elif isinstance(stored, list):
        for index, (member, value) in enumerate(zip(actual, stored, strict=True)):
            assert_contains(member, value, f"{location}[{index}]")
    else:
        assert actual == stored, location


@pytest.mark.parametrize(
    ("directory", "exit_code"), [("run", 1), ("shards/1", 0), ("merged", 1), ("model", 1)]
)
def test_stored_report_loads_every_field(directory, exit_code):
    report = conformance.load_report(directory)
    assert_contains(report, read_json(f"{directory}/report.json"))
    assert conformance.exit_code(report) == exit_code


def test_stored_shards_merge_to_stored_result():
    assert run_command("merge", "shards/1", "shards/2", "--out", "actual") == 1
    stored = read_json("merged/report.json")
    assert_contains(read_json("actual/report.json"), stored)
    assert Path("actual", stored["findings"][0]["reproducer"]).is_file()


def test_new_run_matches_and_replaces_stored_report():
    stored = read_json("run/report.json")
    shutil.copytree("run", "before")
    assert run_command("run", "cases", "--target", TARGET, "--jobs", "1", "--out", "run") == 1
    actual = read_json("run/report.json")
    assert_contains(actual, {key: stored[key] for key in ("format", "target", "seed", "counts", "complete")})
    assert actual.keys() >= stored.keys()
    assert actual["findings"][0].keys() >= stored["findings"][0].keys()
    operators = {
        name for each in actual["findings"] for name in (each["operator"], *each["sibling_operators"])
    }
    assert operators == {each["operator"] for each in stored["findings"]}
    assert not list(Path("run").glob("*-2.*"))
    assert run_command("compare", "before", "before") == 0


def test_stored_reproducers_fail_again():
    findings = read_json("run/report.json")["findings"]
    paths = [f"run/{finding['reproducer']}" for finding in findings]
    texts = "".join(Path(path).read_text(encoding="utf-8") for path in paths)
    assert all(f'"{key}"' in texts for key in ("seed", "file", "history", "nodes"))
    paths += Path("model/findings").glob("*.jsonc")
    report = conformance.run(*paths, target=TARGET, jobs=1, shrink=False, out="actual")
    assert report.counts == {"value": len(paths)}


def test_accept_reads_stored_report_and_known_failures():
    stored = Path("run-known.toml").read_text(encoding="utf-8")
    assert run_command("accept", "run", "--known", "run-known.toml") == 0
    assert Path("run-known.toml").read_text(encoding="utf-8") == stored
    assert run_command("accept", "run", "--known", "actual.toml", "--reason", "Recorded by 0.1.0") == 0
    actual, expected = (tomllib.loads(text) for text in (Path("actual.toml").read_text("utf-8"), stored))
    assert sorted(actual["failure"], key=str) == sorted(expected["failure"], key=str)


@pytest.mark.parametrize(
    ("directory", "known", "options"),
    [
        ("run/findings", "run-known.toml", {"target": TARGET}),
        ("conditions", "conditions-known.toml", {"target": TARGET, "options": {"mode": "throw"}}),
        ("executor", "executor-known.toml", {"fail_on": "unsupported"}),
    ],
)
def test_stored_known_failures_cover_their_cases(directory, known, options):
    paths = [directory, "cases/00-neg.jsonc"]
    report = conformance.run(*paths, known=known, jobs=1, out="actual", **options)
    assert [(each.operator, each.message) for each in report.findings if each.known is None] == []
    assert report.findings
    assert conformance.exit_code(report) == 0


def test_stored_conditions_exclude_other_cases():
    conformance.write_case(conformance.Case.single("Abs", [np.ones(2, "float32")]), Path("other.jsonc"))
    options = {"target": TARGET, "options": {"mode": "throw"}, "jobs": 1, "shrink": False, "out": "actual"}
    report = conformance.run("other.jsonc", known="conditions-known.toml", **options)
    assert conformance.exit_code(report) == 1


def test_stored_known_failure_covers_model_node():
    report = conformance.check_model(
        "model.onnx", target=TARGET, known="model-known.toml", jobs=1, out="model"
    )
    assert [(each.operator, each.node, each.known) for each in report.findings] == [
        ("Softsign", "soft", "Recorded by 0.1.0")
    ]
    assert conformance.exit_code(report) == 0
    stored, actual = (read_json(each / "model/report.json")["model"] for each in (DATA_DIRECTORY, Path()))
    assert actual.keys() >= stored.keys()


def test_seeded_tensors_keep_their_values():
    records = read_json("seeded-tensors.json")
    cases = [{"name": str(index), "inputs": [each["tensor"]]} for index, each in enumerate(records)]
    Path("seeded.jsonc").write_text(json.dumps([{"operator": "Identity", "cases": cases}]), encoding="utf-8")
    for record, case in zip(records, conformance.read_cases(Path("seeded.jsonc")), strict=True):
        (tensor,) = case.feeds.values()
        digest = hashlib.sha256(json.dumps(tensor.tolist()).encode()).hexdigest()
        assert (tensor.dtype.name, digest[:16]) == (record["tensor"]["type"], record["sha256"]), record


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_keeps_its_options(command, capsys):
    assert run_command(*command.split(), "--help") == 0
    assert set(COMMAND_OPTIONS[command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_keeps_its_names(module_name):
    module = importlib.import_module(module_name)
    assert [name for name in MODULE_NAMES[module_name].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize(
    ("function_name", "keywords"),
    [("run", "source op examples time shard shrink"), ("check_model", "inputs dims")],
)
def test_function_keeps_its_keywords(function_name, keywords):
    parameters = inspect.signature(getattr(conformance, function_name)).parameters
    *_, variadic_parameter = parameters.values()
    (shared_options,) = typing.get_args(variadic_parameter.annotation)
    assert set(f"{SHARED_KEYWORDS} {keywords}".split()) <= {*parameters, *shared_options.__annotations__}


def test_documented_case_api():
    case = conformance.Case.single("Softmax", [np.ones(2, "float32")], {"axis": 0}, opset=21)
    conformance.write_case(case, Path("written.jsonc"), comment="A comment")
    (actual,) = conformance.read_cases(Path("written.jsonc"))
    assert (actual.to_model(), len(actual.outputs)) == (case.to_model(), 1)
    Path("invalid.jsonc").write_text('[{"operator": "Nope", "cases": [{"inputs": []}]}]', encoding="utf-8")
    (problem,) = conformance.read_cases(Path("invalid.jsonc"))
    assert problem.origin == "invalid.jsonc:1"
    assert "Nope" in problem.message
