"""Option defaults from `[tool.conformance]`."""

from pathlib import Path

import pytest

from conformance.cli import main, parse_options
from conformance.core.errors import UserError


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_settings(settings):
    Path("pyproject.toml").write_text(f"[tool.conformance]\n{settings}\n", encoding="utf-8-sig")


def test_command_line_overrides_file():
    write_settings(
        'seed = 3\nfail-on = ["fallback", "disputed"]\noption = {a = 1}\nno-shrink = true\ndim = ["n=1"]'
    )
    expected = {"seed": 3, "fail_on": ["fallback", "disputed"], "options": {"a": "1"}, "no_shrink": True}
    assert parse_options("run", []).items() >= expected.items()
    actual = parse_options("run", ["--seed", "0", "--option", "b=2"])
    assert (actual["seed"], actual["options"]) == (0, {"b": "2"})
    assert parse_options("model", ["model.onnx"])["dims"] == {"n": 1}


def test_command_table_overrides_top_level():
    write_settings('seed = 3\nop = ["Add"]\n[tool.conformance.run]\nseed = 4\nop = []')
    assert (parse_options("run", [])["seed"], parse_options("model", ["model.onnx"])["seed"]) == (4, 3)
    assert (parse_options("run", [])["op"], parse_options("ops", [])["op"]) == ([], ["Add"])


def test_file_supplies_required_option():
    write_settings('bisect.good = "1.17.1"')
    assert parse_options("bisect", ["case.jsonc", "--bad", "1.18.0"])["good"] == "1.17.1"


def test_subcommand_reads_only_its_own_table():
    write_settings('target = "invalid"\ncase.new.output = "a.jsonc"\ncase.export.format = "script"')
    assert main(["case", "new", "Neg"]) == 0
    assert main(["case", "export", "a.jsonc"]) == 0
    assert list(Path("export").rglob("*.py"))


def test_paths_are_relative_to_nearest_file(tmp_path, monkeypatch):
    write_settings('known = "known.toml"\npaths = ["cases"]')
    Path("a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    actual = parse_options("run", [])
    resolved_paths = [path.resolve() for path in (actual["known"], *actual["paths"])]
    assert resolved_paths == [tmp_path / "known.toml", tmp_path / "cases"]
    actual = parse_options("run", ["local", "--known", "local.toml"])
    assert (actual["known"], actual["paths"]) == (Path("local.toml"), (Path("local"),))
    Path("../pyproject.toml").write_text("invalid TOML of another project")
    assert parse_options("run", [])["known"] is None


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ('paths = ["a"]', ["--source", "cases"], ((), "cases")),
        ('source = "cases"', ["b"], ((Path("b"),), None)),
    ],
)
def test_case_selection_on_command_line_replaces_default(monkeypatch, settings, arguments, expected):
    calls = []

    def record_call(*paths, source, **keywords):
        calls.append((paths, source))
        raise UserError("not run")

    monkeypatch.setattr("conformance.api.run", record_call)
    write_settings(settings)
    assert (main(["run", *arguments]), calls) == (2, [expected])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("sead = 1", "did you mean 'seed'"),
        ("fail_on = []", "did you mean 'fail-on'"),
        ("rum.seed = 1", "did you mean 'run'"),
        ("run.dim = 1", "run has no option 'dim'"),
        ('seed = "x"', "seed: 'x' is not a valid integer"),
        ("seed = 1.5", "seed: '1.5' is not a valid integer"),
        ("seed = true", "seed must be"),
        ("timeout = nan", "timeout: must be finite"),
        ('source = "case"', "did you mean 'cases'"),
        ('no-shrink = "no"', "true or false"),
        ('known = ["a", "b"]', "one path"),
        ("seed = ", "line 2"),
    ],
)
def test_error_names_file_and_cause(settings, message):
    write_settings(settings)
    with pytest.raises(UserError, match=rf"pyproject\.toml.*{message}"):
        parse_options("run", [])


def test_help_ignores_invalid_file():
    write_settings("sead = 1")
    assert main(["run", "-h"]) == 0
