import os
import subprocess
import sys

import pytest

import conformance
from conformance.casefile import BUNDLED_CASES_DIRECTORY, find_case_files
from conformance.cli import main
from conformance.operators.registry import resolve_labels

COMMAND = [sys.executable, "-m", "conformance"]
# A library that catches KeyboardInterrupt, and is being imported when SIGINT reaches the process group.
CATCH_ALL_LIBRARY = """
import os, signal, time
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(0.1)
except BaseException:
    print("caught")
"""
DOUBLE_INTERRUPT_SCRIPT = """
import os, signal, time
from conformance.cli.process import install_interrupt_handler
from conformance.processes.launching import start_fork_server
signal.signal(signal.SIGINT, signal.default_int_handler)
install_interrupt_handler()
start_fork_server()
time.sleep(0.3)
try:
    import catch_all
    time.sleep(20)
except KeyboardInterrupt:
    os.killpg(0, signal.SIGINT)
    time.sleep(0.1)
    print("saved")
"""


def test_interrupt_is_deferred_during_import_and_repeat_is_ignored(tmp_path):
    (tmp_path / "catch_all.py").write_text(CATCH_ALL_LIBRARY)
    command = [sys.executable, "-c", DOUBLE_INTERRUPT_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, start_new_session=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "saved\n", "")


def test_closed_pipe_keeps_report_and_exit_code(tmp_path):
    command = [*COMMAND, "run", "--op", "Neg", "--examples", "4", "--jobs", "1", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 0
    assert conformance.load_report(tmp_path).complete


@pytest.mark.parametrize(
    ("path", "op", "message"),
    [
        ("mistyped.jsonc", (), "No such file"),
        (".", (), "no case file"),
        (BUNDLED_CASES_DIRECTORY / "device-limits.jsonc", "Acosh", "case of Acosh"),
    ],
)
def test_empty_selection_writes_no_report(tmp_path, path, op, message):
    with pytest.raises(conformance.UserError, match=message):
        conformance.run(tmp_path / path, op=op, out=tmp_path / "out")
    assert not (tmp_path / "out/report.json").exists()


def test_case_discovery_skips_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonc")
    (tmp_path / "a.jsonc").touch()
    assert find_case_files([tmp_path]) == [tmp_path / "a.jsonc"]


def test_operator_label_accepts_default_domain():
    assert resolve_labels(["ai.onnx.relu", "RELU"]) == ["Relu"]


def test_help_imports_no_heavy_library():
    script = "import sys, conformance.cli; conformance.cli.main(['--help']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "conformance.cli.run" in words  # the list of commands imports every command's module
    assert {"numpy", "jinja2", "onnx"}.isdisjoint(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Usage:"),
        ("rum", "No such command 'rum'"),
        ("run --sead 1", "--seed"),
        ("run --jobs 0", "'--jobs': must be above 0"),
        ("run --shard 3/2", "expected I/N"),
        ("run --option a", "expected NAME=VALUE"),
        ("model model.onnx --dim n=-1", "non-negative integer"),
        ("merge", "Missing argument"),
    ],
)
def test_usage_error_exits_2(capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_an_internal_error_does_not_exit_as_a_divergence(monkeypatch, capsys):
    monkeypatch.setattr("conformance.api.run_sweep", lambda *_, **__: 1 / 0)
    assert main(["run", "--op", "Abs"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err
