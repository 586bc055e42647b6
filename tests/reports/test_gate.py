"""Known failures, `compare` and retained reproducers, in real runs on a backend with planted bugs."""

import tomllib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from report_samples import use_temporary_directory  # noqa: F401

import conformance
from conformance.cli import main
from conformance.core.outcome import Outcome
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.pipeline.gate import Gate
from conformance.pipeline.settings import PipelineSettings
from conformance.reports.known import KnownFailures
from conformance.targets.protocol import TargetInfo

KNOWN = Path("known-failures.toml")
GENERATED = {"source": "generated", "op": "Neg", "examples": 60}


@pytest.fixture
def run_with_bugs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def run_with_bugs(bugs, *paths, **options):
        monkeypatch.setenv("BUGS", bugs)
        known = KNOWN if KNOWN.exists() else None
        return conformance.run(*paths, target="backend:gate_backend", jobs=1, known=known, **options)

    return run_with_bugs


def write_neg_case(name, shape):
    conformance.write_case(
        conformance.Case.single("Neg", [np.ones(shape, np.float32)]), f"cases/{name}.jsonc"
    )


def list_new_failures(report):
    return [each for each in report.findings if each.known is None and each.verdict == "value"]


def test_entry_covers_its_bug_on_other_seeds_and_no_other_bug(run_with_bugs):
    assert conformance.exit_code(run_with_bugs("rank-3", **GENERATED)) == 1
    assert main(["accept"]) == 0
    for seed in (1, 2):
        report = run_with_bugs("rank-3", **GENERATED, seed=seed)
        assert (conformance.exit_code(report), report.stale_known) == (0, [])
    assert list_new_failures(run_with_bugs("rank-3", **GENERATED, seed=3, time=1)) == []
    assert list_new_failures(run_with_bugs("rank-3 scalar", **GENERATED, seed=1))


def test_entry_is_stale_only_when_its_reproducer_passes(run_with_bugs):
    run_with_bugs("rank-3", **GENERATED)
    main(["accept"])
    write_neg_case("vector", [2])
    assert run_with_bugs("rank-3", "cases").stale_known == []
    assert len(run_with_bugs("", "cases").stale_known) == 1


def test_entry_of_a_race_holds_although_its_reproducer_passes(run_with_bugs):
    run_with_bugs("rank-3", **GENERATED)
    main(["accept"])
    KNOWN.write_text(KNOWN.read_text().replace('signature = ""', 'signature = "varies between runs"'))
    write_neg_case("vector", [2])
    assert run_with_bugs("", "cases").stale_known == []


@pytest.mark.parametrize(("signature", "expected"), [(RACE_MESSAGE, 0), ("", 1)])
def test_control_that_races_is_a_regression_unless_its_entry_is_a_race(run_with_bugs, signature, expected):
    run_with_bugs("rank-3", **GENERATED)
    main(["accept"])
    KNOWN.write_text(KNOWN.read_text().replace('signature = ""', f'signature = "{signature}"'))
    (entry,) = KnownFailures.load(KNOWN).entries
    race = Outcome(Verdict.VALUE, RACE_MESSAGE)
    worker = SimpleNamespace(
        evaluate=lambda case: race, reset_context=lambda: None, info=TargetInfo("mock", "", "")
    )
    worker.reduce_timeout = lambda hang_expected: nullcontext()
    runner = SimpleNamespace(run_tasks=lambda tasks, run_task: [run_task(worker, task) for task in tasks])
    assert entry.controls
    assert len(Gate(KnownFailures([entry]), PipelineSettings()).check_entry(runner, 0)) == expected


def test_file_case_is_accepted_by_identity(run_with_bugs):
    write_neg_case("failing", [2, 2, 2])
    run_with_bugs("rank-3", "cases")
    main(["accept"])
    Path("cases/failing.jsonc").rename("cases/renamed.jsonc")
    assert conformance.exit_code(run_with_bugs("rank-3", "cases")) == 0
    write_neg_case("other", [2, 2, 3])
    report = run_with_bugs("rank-3", "cases")
    assert conformance.exit_code(report) == 1
    assert [each.known is None for each in report.files] == [True, False]
    assert main(["accept"]) == 0
    assert conformance.exit_code(run_with_bugs("rank-3", "cases")) == 0


def test_format_1_entry_is_migrated_and_then_detects_regressions(run_with_bugs):
    entry = '[[failure]]\noperator = "Neg"\nverdict = "value"\nconditions = []\nreason = "Old"  # mine\n'
    KNOWN.write_text(f"format = 1\n\n{entry}")
    write_neg_case("failing", [2, 2, 2])
    assert conformance.exit_code(run_with_bugs("rank-3", "cases")) == 0
    assert main(["accept"]) == 0
    text = KNOWN.read_text()
    (migrated,) = tomllib.loads(text)["failure"]
    assert text.startswith(f"format = 2\n\n{entry}")
    assert migrated["cases"] and migrated["reproducer"] and migrated["controls"]
    assert conformance.exit_code(run_with_bugs("rank-3", "cases")) == 0

    (regression,) = list_new_failures(run_with_bugs("always", "cases"))
    assert regression.origin == "a control of known failure 1"
    assert main(["accept"]) == 0
    assert list_new_failures(run_with_bugs("always", "cases")) == []


def test_damaged_control_is_reported_before_the_run(run_with_bugs):
    KNOWN.write_text('[[failure]]\noperator = "Neg"\nverdict = "value"\nreason = "a"\ncontrols = ["[{"]')
    with pytest.raises(conformance.UserError, match="failure 1, control 1: not valid JSONC"):
        run_with_bugs("", **GENERATED)


def test_compare_and_cleanup_rerun_the_reproducer(run_with_bugs, capsys):
    write_neg_case("failing", [2, 2, 2])
    write_neg_case("passing", [2])
    reproducer = Path("old", run_with_bugs("rank-3", "cases", out="old").findings[0].reproducer)
    for bugs, label in (("rank-3", "unchanged"), ("", "fixed")):
        run_with_bugs(bugs, "cases/passing.jsonc", out="new")
        assert main(["compare", "old", "new"]) == 0
        assert f"{label}: Neg value" in capsys.readouterr().out

    run_with_bugs("", **GENERATED | {"op": "Abs"}, out="old")
    report = run_with_bugs("rank-3", "cases/passing.jsonc", out="old")
    assert reproducer.exists() and report.retained_reproducers[0].verdict == "value"
    run_with_bugs("", "cases/passing.jsonc", out="old")
    assert not reproducer.exists()
