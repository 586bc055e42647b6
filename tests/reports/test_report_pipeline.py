"""Shards, escaping and the documented CI walk-through, in real runs on edited shaders."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from report_samples import (
    MARKUP_TEXT,
    read_files,
    use_temporary_directory,  # noqa: F401
)

from conformance.casefile import write_case
from conformance.cli import main
from conformance.core.case import Case, Node
from conformance.reports.storage import load_report

ROOT = Path(__file__).parents[2]
SHADER = ROOT / "shaders/movement/concat.wgsl"
WRONG_AFTER_FOUR_INPUTS = (" + p.first_column + ", " + ")


def plant_faults(*faults):
    source = SHADER.read_text()
    for old, new in faults:
        assert old in source
        source = source.replace(old, new)
    Path("my shaders").mkdir(exist_ok=True)
    Path("my shaders", SHADER.name).write_text(source)
    return ["--shaders", "my shaders"]


def run_command(*arguments, exit_code):
    command = [sys.executable, "-m", "conformance", "run", "--jobs", "1", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout


def load_without_timing(path):
    """The experiments and the search for controls have time limits."""
    report = load_report(path)
    return replace(
        report, seconds=0, findings=[replace(each, controls=None, support=None) for each in report.findings]
    )


def test_shards_merge_into_the_unsharded_report():
    entry = '[[failure]]\noperator = "Add"\nverdict = "value"\nreason = "Fixed since"'
    Path("known.toml").write_text(entry)
    settings = 'op = ["Add", "Concat"]\nexamples = 60\nseed = 3\nknown = "known.toml"'
    Path("pyproject.toml").write_text(f"[tool.conformance]\n{settings}")
    shaders = plant_faults(WRONG_AFTER_FOUR_INPUTS)
    run_command(*shaders, "--out", "whole", exit_code=1)
    run_command(*shaders, "--shard", "1/2", "--out", "1", exit_code=0)
    run_command(*shaders, "--shard", "2/2", "--out", "2", exit_code=1)
    assert main(["merge", "1", "2", "--out", "merged"]) == 1
    merged, whole = map(load_without_timing, ("merged", "whole"))
    assert merged == whole and merged.unmatched_known == ["Add value"]
    assert read_files("merged/findings") == read_files("1/findings") | read_files("2/findings")


@pytest.mark.skipif(sys.platform == "win32", reason="the walk-through is a POSIX shell script")
def test_documented_walk_through_gives_its_exit_codes():
    script = re.search(
        r"to a green run.*?```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text("utf-8"), re.DOTALL
    )[1]
    script = re.sub(r"# exit (\d).*", r'; echo "exit $? expected \1"', script)
    script = script.replace("sed -i ", "sed -i.bak ")  # the only form that both GNU and BSD sed accept
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    exit_codes = re.findall(r"exit (\d+) expected (\d)", result.stdout)
    assert exit_codes == [("1", "1"), ("0", "0"), ("1", "1")], result.stdout + result.stderr


def test_names_are_escaped_and_replay_keeps_every_file(tmp_path):
    name = MARKUP_TEXT.replace("\0", "")
    inputs = {f"{name}{i}": np.full(1, i, np.float32) for i in range(5)}
    node = Node("Concat", tuple(inputs), (name,), {"axis": 0}, name=name)
    file = Path("<img src=x> `a`.jsonc")
    write_case(Case(name, (node,), inputs, (name,), {"": 13}), file)
    Path("pyproject.toml").write_text('[tool.conformance]\nsource = "generated"')
    out = Path("reports/latest")
    user_files = {"notes.txt": b"mine", "findings/mine.jsonc": b"mine"}
    (out / "findings").mkdir(parents=True)
    for path, text in user_files.items():
        (out / path).write_bytes(text)

    output = run_command(str(file), *plant_faults(WRONG_AFTER_FOUR_INPUTS), exit_code=1)
    assert all(line.isprintable() for line in output.split("\n"))
    assert name in json.loads((out / "report.json").read_text())["files"][0]["name"]
    assert "<img" in ElementTree.parse(out / "junit.xml").findall(".//testcase")[-1].get("name")
    page = (out / "report.html").read_text()
    assert "&lt;img" in page and "<img" not in page
    assert {path.name for path in tmp_path.iterdir()} == {
        file.name,
        "my shaders",
        "pyproject.toml",
        "reports",
    }

    before = read_files(out / "findings")
    run_command(*shlex.split(re.search(r"repeat \| conformance run (.*)", output)[1]), exit_code=1)
    assert (
        read_files(out / "findings").items() >= before.items()
        and read_files(out).items() >= user_files.items()
    )
