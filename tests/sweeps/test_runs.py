import subprocess
import sys
from dataclasses import replace

import pytest

import conformance
from conformance import Verdict
from conformance.casefile import Problem
from conformance.core.verdicts import DIVERGENCES
from planting import ADD_WRONG_STRIDE, plant

GOOD = '[{"name": "n", "operator": "Neg", "cases": [{"name": "c", "inputs": [%s]}]}]'


def test_the_same_seed_gives_the_same_report_whatever_the_jobs(tmp_path):
    shaders = plant(tmp_path / "shaders", ADD_WRONG_STRIDE)
    options = {
        "source": "generated",
        "op": "Add,Concat",
        "examples": 60,
        "shaders": shaders,
        "out": tmp_path / "out",
    }
    one, three, other = (
        conformance.run(seed=seed, jobs=jobs, **options) for seed, jobs in [(5, 1), (5, 3), (6, 1)]
    )
    assert replace(one, seconds=0) == replace(three, seconds=0)
    assert one.operators != other.operators


def test_the_bundled_cases_all_pass(tmp_path):
    report = conformance.run(source="cases", out=tmp_path)
    assert [result for result in report.files if result.verdict != Verdict.PASS] == []
    assert report.counts["pass"] > 60


def test_onnx_runtimes_own_cases(tmp_path, ort_op_cases):
    report = conformance.run(ort_op_cases, out=tmp_path)
    assert len({result.origin.rpartition(":")[0] for result in report.files}) == 103
    assert sum(report.counts.values()) == 634
    assert not DIVERGENCES & report.counts.keys()
    assert report.counts["pass"] >= 610


def test_a_bad_file_is_named_and_the_others_still_run(tmp_path):
    (tmp_path / "good.jsonc").write_text(GOOD % '{"data": [1], "dims": [1], "type": "float32"}')
    (tmp_path / "short.jsonc").write_text(GOOD % '\n{"data": [1], "dims": [2], "type": "float32"}')
    (tmp_path / "torn.jsonc").write_text('[\n{"name": ')
    command = [sys.executable, "-m", "conformance", "run", tmp_path, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "short.jsonc:2" in result.stdout
    assert "torn.jsonc:2" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr
    assert conformance.load_report(tmp_path / "out").counts == {"invalid": 2, "pass": 1}
    assert isinstance(conformance.read_cases(tmp_path / "torn.jsonc")[0], Problem)


def test_a_campaign_covers_its_operators_and_tries_earlier_failures_first(tmp_path):
    options = {"source": "generated", "op": "Add,Neg", "out": tmp_path / "out"}
    first = conformance.run(
        time=600, examples=40, shaders=plant(tmp_path / "shaders", ADD_WRONG_STRIDE), **options
    )
    assert set(first.operators) == {"Add", "Neg"}
    failed = [finding for finding in first.findings if finding.verdict == Verdict.VALUE]
    second = conformance.run(time=600, examples=8, **options)
    retried = [result.verdict for result in second.files]
    assert retried == [Verdict.PASS] * len(
        [finding for finding in failed if finding.operator in ("Add", "Neg")]
    )
    assert retried


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "Concatt"}, "did you mean Concat"),
        ({"target": "cuda"}, "unknown target"),
        ({"adapter": "no such adapter", "op": "Neg"}, "no adapter matches"),
        ({"fail_on": "fallbak"}, "fallback"),
        ({"examples": 0}, "above 0"),
    ],
)
def test_a_run_that_cannot_start_says_why(tmp_path, options, message):
    with pytest.raises(conformance.UserError, match=message):
        conformance.run(out=tmp_path, **options)


def test_the_same_seed_gives_the_same_cases_of_random_operators(tmp_path):
    options = {
        "source": "generated",
        "op": "RandomNormal,RandomUniformLike,Dropout",
        "examples": 44,
        "jobs": 1,
    }
    first, second = (conformance.run(out=tmp_path / name, **options) for name in ("first", "second"))
    assert first.operators == second.operators
