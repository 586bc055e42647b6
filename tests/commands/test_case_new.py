import pytest

from conformance.casefile import read_cases
from conformance.cli import main
from conformance.commands.case.new import format_commented_case, make_starter_case
from conformance.commands.case.reference_outputs import ReferenceWorker
from conformance.core.case import Case
from conformance.operators.registry import get_operators


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_case_can_be_recorded_and_run(tmp_path, case_executor):
    assert main(["case", "new", "concat", "--type", "int8", "--opset", "13"]) == 0
    path = tmp_path / "concat.jsonc"
    comments = [line for line in path.read_text().splitlines() if "//" in line]
    assert any("axis (int, required)" in line for line in comments)
    assert main(["case", "record", "concat.jsonc"]) == 0
    assert [line for line in path.read_text().splitlines() if "//" in line] == comments
    (case,) = read_cases(path)
    assert (case.element_type, case.opsets[""], list(case.expected)) == ("int8", 13, ["output_0"])
    assert case_executor.evaluate(case).verdict == "pass"
    assert len(case.inputs) > 1


def test_a_file_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "add.jsonc").write_text("mine")
    assert main(["case", "new", "Add"]) == 2
    assert (tmp_path / "add.jsonc").read_text() == "mine"
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Sofmax"], 'did you mean "Softmax"'),
        (["Add", "--type", "half"], 'did you mean "float16"'),
        (["Not", "--type", "float32"], "X (bool)"),
        (["Gelu", "--opset", "13"], "needs opset 20"),
        (["StringConcat"], "no type that a case can hold"),
    ],
)
def test_invalid_arguments_are_explained(arguments, message, capsys):
    assert main(["case", "new", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_every_operator_under_test_gets_a_valid_case(tmp_path):
    with ReferenceWorker() as worker:
        for label in get_operators():
            (tmp_path / "a.jsonc").write_text(
                format_commented_case(*make_starter_case(worker, label, None, None), "a.jsonc")
            )
            (case,) = read_cases(tmp_path / "a.jsonc")
            assert isinstance(case, Case), case
            assert label in case.operator.split("+")
