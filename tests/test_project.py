"""Packaging, documentation and published reports."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from conformance import read_cases
from onnx_wgsl.linker import shader_paths
from scripts import operator_table

ROOT = Path(__file__).parents[1]


def test_operator_table_is_current():
    assert (ROOT / "docs/operators.md").read_text() == operator_table.format_page() + "\n", "run `make docs`"


def test_executor_imports_no_tester_or_reference_runtime():
    for path in (ROOT / "runtime").rglob("*.py"):
        assert not re.search(
            r"^\s*(from|import) (conformance|onnxruntime)", path.read_text(), re.MULTILINE
        ), path


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "reports/README.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_link_targets_exist(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name for path in (tmp_path / "site").iterdir() if "dist-info" not in path.name} == {
        "conformance",
        "onnx_wgsl",
    }
    assert len(list((tmp_path / "site/onnx_wgsl/shaders").rglob("*.wgsl"))) == len(shader_paths())
    script = (
        "import sys; sys.path.insert(0, 'site'); import conformance.cli, onnx_wgsl.linker;"
        "assert 'site' in onnx_wgsl.linker.BUNDLED.parts;"
        "sys.exit(conformance.cli.main(['run', '--op', 'Concat', '--examples', '8']))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "reports/latest/report.json").read_text())
    assert report["counts"]["pass"] > 8


@pytest.mark.parametrize("table", sorted(ROOT.glob("reports/ort-*/README.md")), ids=lambda x: x.parent.name)
def test_published_reproducers_pass_on_the_executor(table, case_executor):
    names = re.findall(r"\[file\]\((.*?)\)", table.read_text())
    assert sorted(names) == sorted(path.name for path in table.parent.glob("*.jsonc"))
    verdicts = {name: case_executor.evaluate(*read_cases(table.parent / name)).verdict for name in names}
    assert {name: verdict for name, verdict in verdicts.items() if verdict != "pass"} == {}
