import json

import pytest
from runtimes import KNOWN_FAULTS

from conformance.cli import main
from conformance.commands.bisect import search_versions
from conformance.core.errors import UserError
from conformance.core.verdicts import Verdict


def run_bisection(verdicts, good, bad):
    """Versions are "0", "1" and so on. "-" is a build that cannot run."""
    by_version = {str(i): verdict for i, verdict in enumerate(verdicts.split())}

    def evaluate_version(version):
        if by_version[version] == "-":
            raise UserError("it cannot run")
        return [Verdict.PASS, Verdict(by_version[version])]

    return list(search_versions(list(by_version), str(good), str(bad), evaluate_version, ["control", "case"]))


@pytest.mark.parametrize(
    ("verdicts", "good", "bad", "conclusion"),
    [
        ("pass pass pass value value value value", 0, 6, "First bad version:  3 (value)"),
        ("error error pass pass pass pass", 5, 0, "First good version: 2 (pass)"),
        ("pass pass fallback value value", 0, 4, "First bad version:  2 (fallback)"),
        ("fallback pass fallback shape shape", 0, 4, "First bad version:  3 (shape)"),
        ("pass pass unsupported unsupported", 0, 3, "First bad version:  2 (unsupported)"),
        ("pass pass - pass crash", 0, 4, "First bad version:  4 (crash)"),
        ("pass - unsupported value", 0, 3, "The change may lie in a skipped version between them: 1, 2"),
    ],
)
def test_bisection(verdicts, good, bad, conclusion):
    assert run_bisection(verdicts, good, bad)[-1] == conclusion


@pytest.mark.parametrize(("verdicts", "advice"), [("value pass", "swap"), ("pass pass", "other versions")])
def test_the_endpoints_are_checked(verdicts, advice):
    with pytest.raises(UserError, match=advice):
        run_bisection(verdicts, 0, 1)


def test_bisect_finds_the_release_that_fixed_concat(capsys):
    assert (
        main(["bisect", str(KNOWN_FAULTS / "concat-empty.jsonc"), "--good", "1.17.3", "--bad", "1.17.1"]) == 0
    )
    last_bad, first_good = capsys.readouterr().out.splitlines()[-2:]
    assert last_bad.startswith("Last bad") and "error" in last_bad
    assert first_good.startswith("First good") and "pass" in first_good


def test_ops_measures_each_type_and_opset(capsys):
    command = ["ops", "--target", "ort-webgpu", "--op", "concat,ConvTranspose", "--jobs", "1"]
    assert main([*command, "--json"]) == 0
    measured = json.loads(capsys.readouterr().out)["operators"]
    assert (measured["Concat"]["13"]["float32"], measured["Concat"]["13"]["int16"]) == ("gpu", "cpu")
    assert measured["ConvTranspose"]["11"]["float32"] == "gpu"
    assert main(command) == 0
    assert ["Concat", "7,11,13", "gpu"] in [row.split()[:3] for row in capsys.readouterr().out.splitlines()]


def test_doctor_says_what_works_and_how_to_fix_the_rest(capsys):
    assert main(["doctor", "--target", "backend:no_such_module"]) == 2
    adapters, targets = capsys.readouterr().out.split("Targets\n")
    missing, *others = targets.splitlines()
    assert "SwiftShader" in adapters
    assert "FAILS" in missing and "PYTHONPATH" in missing
    assert len(others) >= 3 and all(" works " in line for line in others)


def test_bisect_searches_transformers_js_versions(capsys):
    case_file = str(KNOWN_FAULTS / "scatternd-shader-cache.jsonc")
    assert main(["bisect", case_file, "--good", "transformers.js@3.3.0", "--bad", "3.2.3"]) == 0
    last_bad, first_good = capsys.readouterr().out.splitlines()[-2:]
    assert "3.2.4" in last_bad and "3.3.0" in first_good
