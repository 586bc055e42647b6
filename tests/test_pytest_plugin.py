"""The plugin, in pytest sessions of their own."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUGIN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"][
    "conformance"
]

BACKEND = """
import os
from onnx.backend.base import BackendRep

class Prepared(BackendRep):
    def __init__(self, model):
        self.op = model.graph.node[0].op_type

    def run(self, inputs):
        if self.op == "Abs":
            os.abort()
        return list(inputs.values() if isinstance(inputs, dict) else inputs)

def prepare(model, *arguments, **keywords):
    return Prepared(model)

def supports_device(device):
    return True
"""


def make_group(operator, name="one"):
    return {
        "operator": operator,
        "cases": [{"name": name, "inputs": [{"data": [-1], "dims": [1], "type": "float32"}]}],
    }


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "tsconfig.jsonc").write_text("{}")
    (tmp_path / "test_plain.py").write_text("def test_plain(): pass")

    def run_pytest(*options):
        command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "-v", "-rsx", *options]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    return run_pytest


def test_unused_plugin_imports_no_library(tmp_path, run_pytest):
    (tmp_path / "a.jsonc").write_text(json.dumps([make_group("Abs")]))
    (tmp_path / "test_light.py").write_text("import sys\ndef test_light(): assert 'numpy' not in sys.modules")
    assert " 2 passed in " in run_pytest().stdout


def test_listed_directories_run_on_the_executor(tmp_path, run_pytest):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/a.jsonc").write_text(json.dumps([make_group("Identity", "a::b[0]\n")] * 2))
    (tmp_path / "other.jsonc").write_text(json.dumps([make_group("Abz")]))
    (tmp_path / "pytest.ini").write_text("[pytest]\nconformance_cases = cases")
    output = run_pytest().stdout
    assert "cases/a.jsonc::a:b(0)\\n #2 PASSED" in output
    assert " 3 passed in " in output


def test_verdicts_become_outcomes_and_crash_fails_one_test(tmp_path, run_pytest):
    (tmp_path / "faulty.py").write_text(BACKEND)
    (tmp_path / "a.jsonc").write_text(
        json.dumps([make_group(op, op) for op in ("Abs", "Identity", "Neg", "Relu", "Abz")])
    )
    (tmp_path / "known.toml").write_text('[[failure]]\noperator = "Relu"\nverdict = "value"\nreason = "old"')
    (tmp_path / "pyproject.toml").write_text('[tool.conformance]\nknown = "known.toml"')
    (tmp_path / "latest/findings").mkdir(parents=True)
    (tmp_path / "latest/report.json").touch()
    (tmp_path / "latest/findings/old.jsonc").write_text(json.dumps([make_group("Neg")]))
    result = run_pytest("--conformance-target", "backend:faulty")
    for text in (
        "Abs FAILED",
        "SIGABRT",
        "Identity PASSED",
        "actual -1, expected 1",
        "Relu XFAIL (old)",
        'mean "Abs"',
    ):
        assert text in result.stdout
    assert " 3 failed, 2 passed, 1 xfailed in " in result.stdout


def test_invalid_option_is_reported_without_traceback(tmp_path, run_pytest):
    (tmp_path / "a.jsonc").write_text(json.dumps([make_group("Abs")]))
    result = run_pytest("--conformance", "--conformance-fail-on", "falback")
    assert result.returncode
    assert "did you mean 'fallback'" in result.stdout + result.stderr
    assert "pytest_items.py" not in result.stdout + result.stderr
