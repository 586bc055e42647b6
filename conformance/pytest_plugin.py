"""The entry point of the pytest plugin. Every pytest session imports it, so it imports no heavy library."""

from pathlib import Path

import pytest

# Options of `conformance run`, each offered as --conformance-NAME.
RUN_OPTIONS = {
    "target": ("T", "the runtime under test (default: wgsl); implies --conformance"),
    "known": ("FILE", "accepted failures, which become xfail"),
    "fail-on": ("VERDICT,...", "more verdicts that fail a test"),
    "shaders": ("DIR", "override the bundled shaders by file name"),
    "adapter": ("TEXT", "use the adapter whose name contains TEXT"),
    "browser": ("NAME", "the browser of a web target"),
    "option": ("NAME=VALUE", "a provider option"),
    "timeout": ("SECONDS", "the time limit of a case"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance", "ONNX conformance cases")
    group.addoption("--conformance", action="store_true", help="collect JSONC case files as tests")
    for name, (metavar, summary) in RUN_OPTIONS.items():
        group.addoption(f"--conformance-{name}", action="append", default=[], metavar=metavar, help=summary)
    parser.addini("conformance_cases", "case files and directories that are always collected", type="paths")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (".jsonc", ".json") or not _is_selected(file_path, parent):
        return None
    from conformance.casefile.files import is_case_file
    from conformance.pytest_items import CaseFileTests

    return CaseFileTests.from_parent(parent, path=file_path) if is_case_file(file_path) else None


def _is_selected(path: Path, parent: pytest.Collector) -> bool:
    config = parent.config
    listed_paths = (listed_path.resolve() for listed_path in config.getini("conformance_cases"))
    if any(map(path.resolve().is_relative_to, listed_paths)):
        return True
    if not (config.getoption("--conformance") or config.getoption("--conformance-target")):
        return False
    is_argument = parent.session.isinitpath
    if is_argument(path):
        return True
    if (path.parent.parent / "report.json").exists() and not any(map(is_argument, path.parents[:2])):
        return False  # a reproducer in a report directory
    content = path.read_bytes()
    return b"operator" in content or b"inputs" in content  # other tools' settings are JSONC too
