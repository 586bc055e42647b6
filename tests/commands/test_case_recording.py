import numpy as np
import pytest

from conformance.casefile import read_cases
from conformance.cli import main
from conformance.commands.case.reference_outputs import ReferenceWorker

X = '{"data": [1, -2], "dims": [2], "type": "float32"}'
Y = '{"data": [-1, 2], "dims": [2], "type": "float32"}'
WRONG_OUTPUT = '{"data": [5, 5], "dims": [2], "type": "float32"}'
FIRST_HALF = '{"data": [1], "dims": [1], "type": "float32"}'


def make_neg_file(case):
    return '[{"operator": "Neg", "cases": [' + case.replace("X", X).replace("Y", Y) + "]}]"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.jsonc"


def run_record(path, text, *options):
    path.write_bytes(text.encode())
    return main(["case", "record", str(path), *options]), path.read_bytes().decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"inputs": [X] }', '{"inputs": [X], "outputs": [Y] }'),
        ('{"inputs": [X] /* a, } */}', '{"inputs": [X], /* a, } */ "outputs": [Y]}'),
        ('{\n\t"inputs": [X] // a, b \n}', '{\n\t"inputs": [X], // a, b \n\t"outputs": [Y]\n}'),
        ('{\r\n  "inputs": [X],\r\n  // é\r\n}', '{\r\n  "inputs": [X],\r\n  // é\r\n  "outputs": [Y],\r\n}'),
        ('{"outputs": [], "inputs": [X]}', '{"outputs": [Y], "inputs": [X]}'),
        ('{"inputs": [X], "outputs": [/* a */ {}]}', '{"inputs": [X], "outputs": [/* a */ Y]}'),
        ('{"inputs": [X],\n"outputs": [ // a\n]}', '{"inputs": [X],\n"outputs": // a\n[Y]}'),
    ],
)
def test_only_the_outputs_are_added(path, before, after):
    assert run_record(path, "\ufeff/* é */" + make_neg_file(before)) == (
        0,
        "\ufeff/* é */" + make_neg_file(after),
    )


def test_permissions_and_symlinks_are_preserved(path, tmp_path):
    link_target = tmp_path / "real.jsonc"
    link_target.touch(0o600)
    path.symlink_to(link_target)
    assert run_record(path, make_neg_file('{"inputs": [X]}'))[0] == 0
    assert path.is_symlink()
    assert link_target.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [path, link_target]


def test_stored_outputs_change_only_with_overwrite(path):
    text = make_neg_file('{"inputs": [X], "outputs": [' + WRONG_OUTPUT + "]}")
    assert run_record(path, text) == (0, text)
    assert run_record(path, text, "--overwrite") == (0, make_neg_file('{"inputs": [X], "outputs": [Y]}'))


def test_stored_output_keeps_its_formatting(path):
    stored = FIRST_HALF.replace("[1], ", "[1.000], ", 1)
    text = f"""[{{"operator": "Split", "opset": {{"version": 13}}, "cases": [
      {{"inputs": [{X}], "outputs": [{stored}, {{}}]}}]}}]"""
    exit_code, after = run_record(path, text)
    assert exit_code == 0
    assert stored in after
    assert read_cases(path)[0].expected["output_1"] == [-2]


def test_graphs_and_large_outputs(path):
    text = """[{"nodes": [{"operator": "Neg", "inputs": ["x"], "outputs": ["y"]}], "cases": [
      {"inputs": [{"name": "x", "seed": 1, "dims": [5000], "type": "float16"}]},
      {"inputs": [{"name": "x", "seed": 1, "dims": [], "type": "int64"}], "outputs": [{"name": "y"}]}]}]"""
    exit_code, after = run_record(path, text)
    assert exit_code == 0
    assert len(after) < 1000
    for case in read_cases(path):
        np.testing.assert_array_equal(case.expected["y"], -case.inputs["x"])


def test_case_is_not_recorded_if_references_disagree(path, capsys):
    text = """[{"operator": "AveragePool", "opset": {"version": 19}, "attributes": [
      {"name": "auto_pad", "data": "SAME_UPPER", "type": "string"},
      {"name": "kernel_shape", "data": [2], "type": "ints"},
      {"name": "dilations", "data": [2], "type": "ints"}],
      "cases": [{"inputs": [{"data": [1, 2, 3], "dims": [1, 1, 3], "type": "float32"}]}]}]"""
    assert run_record(path, text) == (2, text)
    assert "a.jsonc:5: not recorded: the references disagree" in capsys.readouterr().out


def test_invalid_case_is_skipped_and_others_are_recorded(path):
    assert run_record(path, make_neg_file('{"inputs": []},\n{"inputs": [X]}')) == (
        2,
        make_neg_file('{"inputs": []},\n{"inputs": [X], "outputs": [Y]}'),
    )


def test_concurrent_edit_is_not_overwritten(path, monkeypatch):
    iter_outputs = ReferenceWorker.iter_outputs
    monkeypatch.setattr(
        ReferenceWorker,
        "iter_outputs",
        lambda *arguments: path.write_text("edited") and iter_outputs(*arguments),
    )
    assert run_record(path, make_neg_file('{"inputs": [X]}')) == (2, "edited")
