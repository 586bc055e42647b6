"""Targets that crash, hang, or depend on earlier cases."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import conformance
from conformance import Case, Verdict

TARGET = "backend:misbehaving_backend"


def run_with_fault(monkeypatch, fault, *paths, **options):
    monkeypatch.setenv("BACKEND_FAULT", fault)
    return conformance.run(*paths, target=TARGET, **options)


def get_single_finding(report, verdict):
    (finding,) = [finding for finding in report.findings if finding.verdict == verdict]
    return finding


def test_a_crash_costs_one_case_and_is_shrunk(monkeypatch, tmp_path):
    report = run_with_fault(monkeypatch, "crash", source="generated", op="Neg", examples=40, out=tmp_path)
    assert sum(report.counts.values()) == 40
    assert report.counts["pass"] > 0
    finding = get_single_finding(report, Verdict.CRASH)
    assert "SIGSEGV" in finding.message
    assert finding.nodes[0].inputs == ["float32[1, 1, 1]"]
    assert finding.conditions == ["X.rank > 2"]


def test_a_hang_costs_one_case(monkeypatch, tmp_path):
    for length in (2, 3, 4):
        conformance.write_case(
            Case.single("Neg", [np.ones(length, np.float32)]), tmp_path / f"{length}.jsonc"
        )
    report = run_with_fault(
        monkeypatch, "hang", tmp_path, timeout=2, shrink=False, jobs=1, out=tmp_path / "out"
    )
    assert report.counts == {"hang": 1, "pass": 2}
    assert conformance.exit_code(report) == 1


def test_a_fault_that_needs_an_earlier_case_gets_it_in_the_reproducer(monkeypatch, tmp_path):
    report = run_with_fault(
        monkeypatch, "stale", source="generated", op="Neg", examples=24, jobs=1, out=tmp_path / "out"
    )
    finding = get_single_finding(report, Verdict.VALUE)
    assert (finding.history, finding.confirmed) == (1, True)
    path = tmp_path / "out" / finding.reproducer
    (case,) = conformance.read_cases(path)
    assert case.size == case.history[0].size == 1
    assert run_with_fault(monkeypatch, "stale", path, out=tmp_path / "again").counts == {"value": 1}


def test_the_earlier_case_may_be_an_old_one_of_a_related_operator(monkeypatch, tmp_path):
    monkeypatch.setattr("conformance.sweeps.history._MAX_HISTORY_LENGTH", 20)
    options = {"source": "generated", "op": "Abs,Add,Neg", "examples": 24, "jobs": 1, "out": tmp_path}
    finding = get_single_finding(run_with_fault(monkeypatch, "shared", **options), Verdict.VALUE)
    (case,) = conformance.read_cases(tmp_path / finding.reproducer)
    assert (finding.confirmed, [each.operator for each in case.history]) == (True, ["Abs"])


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_a_run_leaves_no_process(tmp_path, stop_signal):
    arguments = [
        "run",
        "--target",
        TARGET,
        "--source",
        "generated",
        "--op",
        "Neg",
        "--out",
        tmp_path,
        "--jobs",
        "2",
    ]
    environment = {**os.environ, "BACKEND_FAULT": "slow", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-m", "conformance", *arguments, "--examples", "100000"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        text=True,
    ) as process:
        while "pass" not in (line := process.stdout.readline()):
            assert line, "the run ended early"
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, stop_signal)
        output = process.communicate(timeout=60)[0]
    deadline = time.monotonic() + 20
    while (alive := list(filter(is_running, descendants))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(descendants) >= 2
    assert not alive
    if stop_signal != signal.SIGKILL:
        report = json.loads((tmp_path / "report.json").read_text())
        assert (process.returncode, report["complete"]) == (130, False)
        assert report["counts"]["pass"] > 0
        assert "Traceback" not in output


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
