import json
import os
import pickle
from pathlib import Path

import jsonschema
import numpy as np
import pyjson5
import pytest

from conformance.casefile import BUNDLED_CASES_DIRECTORY, Problem, find_case_files, read_cases
from conformance.casefile.definitions import MAX_FILE_BYTES
from conformance.casefile.json_schema import format_json_schema
from conformance.cli import main
from conformance.core.case import Case


def make_tensor(data=(1, 2), dims=(2,), type="float32", **extra_keys):
    return {"data": data, "dims": dims, "type": type, **extra_keys}


def make_seeded_tensor(**extra_keys):
    return {"seed": 1, "dims": [2], "type": "float32", **extra_keys}


def make_group(operator="Abs", inputs=None, case=None, **extra_keys):
    return {
        "operator": operator,
        "cases": [{"inputs": inputs or [make_tensor()], **(case or {})}],
        **extra_keys,
    }


def make_attributes(name, data, type):
    return [{"name": name, "data": data, "type": type}]


def make_graph_group(*nodes, **case):
    nodes = [{"operator": op, "inputs": inputs, "outputs": outputs} for op, inputs, outputs in nodes]
    return {"nodes": nodes, "cases": [{"inputs": [make_tensor(name="x")], **case}]}


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        (tmp_path / "a.jsonc").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_cases(tmp_path / "a.jsonc")

    return read_content


CONTRIB_OPSET = {"domain": "com.microsoft", "version": 1}
GRAPH_WITH_EXTERNAL_DATA = 'g () => (float[1] w) <float[1] w = ["location": "w.bin"]> {}'
INVALID_GROUPS = [
    (make_group("Sofmax"), 'did you mean "Softmax"'),
    (make_group("matmul"), 'did you mean "MatMul"'),
    (make_group("BiasAdd"), 'is in the domain "com.microsoft"'),
    (make_group("Gelu", opset={"version": 13}), "needs opset 20"),
    (make_group(opset={"version": 999}), "opset 999 does not exist"),
    (make_group("Gelu", opset={"domain": "com.microsft", "version": 1}), 'did you mean "com.microsoft"'),
    (
        make_group("QuickGelu", opset=CONTRIB_OPSET, attributes=make_attributes("alhpa", 1, "float")),
        'did you mean "alpha"',
    ),
    (make_group("Softmax", attributes=make_attributes("axis", 0.5, "int")), "0.5 is not an integer"),
    (
        make_group("Softmax", attributes=make_attributes("axis", [0], "ints")),
        'has the type "int", not "ints"',
    ),
    (make_group("Softmax", attributes=make_attributes("axis", [0], "int")), "takes one value"),
    (make_group("Softmax", attributes=make_attributes("axis", 0, "int") * 2), "given twice"),
    (make_group("Softmax", attributes=make_attributes("axis", 3, "int")), "Softmax cannot take these inputs"),
    (
        make_group("If", attributes=make_attributes("then_branch", "g () => {", "graph")),
        "not in ONNX's text syntax",
    ),
    (make_group("If", attributes=make_attributes("then_branch", "(" * 9999, "graph")), "nested deeper"),
    (
        make_group("If", attributes=make_attributes("then_branch", GRAPH_WITH_EXTERNAL_DATA, "graph")),
        "external data",
    ),
    (make_group("Cast", attributes=make_attributes("to", 8, "int")), "is a string tensor"),
    (make_group("SequenceConstruct"), "is a sequence"),
    (make_group("Cast"), 'needs the attribute "to"'),
    (make_group("Add"), "Add has 2 inputs (A, B), not 1"),
    (make_group("Add", [make_tensor(), {"data": None, "type": "float32"}]), "B of Add is not optional"),
    (make_group("Add", [make_tensor(), make_tensor(type="int32")]), "is int32, but must match A: float32"),
    (make_group("Add", [make_tensor(), make_tensor([1, 2, 3], [3])]), "Add cannot take these inputs"),
    (make_group("Not"), "cannot be float32; it takes bool"),
    (make_group("Expand", [make_tensor(), make_tensor([2**40, 2], type="int64")]), "too large"),
    (make_group(inputs=[make_tensor(type="flaot32")]), 'did you mean "float32"'),
    (make_group(inputs=[make_tensor(type="float")]), 'did you mean "float32"'),
    (make_group(inputs=[make_tensor(dims=[3])]), 'need 3 elements, but "data" has 2'),
    (make_group(inputs=[make_tensor(dims=[-2])]), "must be from 0"),
    (make_group(inputs=[make_tensor([[1], [2]], [2, 1])]), "one flat list"),
    (make_group(inputs=[make_tensor([1, None])]), "null is not a number"),
    (make_group(inputs=[make_tensor([1, "1,5"])]), '"1,5" is not a number'),
    (make_group(inputs=[make_tensor([1, 1e5], type="float16")]), "does not fit float16"),
    (make_group(inputs=[make_tensor([1, 1.5], type="int32")]), "not an integer"),
    (make_group(inputs=[make_tensor([1, 128], type="int8")]), "128 does not fit int8"),
    (make_group(inputs=[make_tensor([1, -1], type="uint8")]), "-1 does not fit uint8"),
    (make_group(inputs=[make_tensor([1], [1] * 33)]), "rank 33 exceeds the limit"),
    (make_group(inputs=[make_tensor(seed=1)]), "exactly one of"),
    (make_group(inputs=[make_seeded_tensor(dims=[10**6, 10**6])]), "exceed the limit"),
    (make_group("Sum", [make_seeded_tensor(dims=[2**28])] * 2), "elements in total"),
    (make_group(inputs=[make_seeded_tensor(low=2)]), "in order"),
    (make_group(inputs=[make_seeded_tensor(distribution="magnitudes")]), "above 0"),
    (make_group(inputs=[make_seeded_tensor(distribution="integers", high=1e30)]), "cannot range"),
    (make_group(inputs=[{"file": "../x.npy", "dims": [1], "type": "int8"}]), "outside the directory"),
    (make_group(inputs=[{"file": "a.jsonc", "dims": [1], "type": "int8"}]), "not a readable .npy"),
    (make_group(case={"ouputs": []}), 'did you mean "outputs"'),
    (make_group(case={"expected": []}), 'did you mean "outputs"'),
    (make_group(case={"attributes": []}), "belongs in the group"),
    (make_group(case={"outputs": [{"dims": [2], "type": "float32"}]}), 'has no "data"'),
    (make_group(case={"history": [make_group("Abz")]}), 'did you mean "Abs"'),
    (make_group(inputShapeDefinitions=[[3]]), "do not fit [3]"),
    (make_group(inputShapeDefinitions=[[2], [2]]), "lists 2 inputs"),
    (make_group(repeats=0), "must be from 1"),
    ({"operator": "Abs", "cases": []}, '"cases" is empty'),
    ({"cases": [{"inputs": []}]}, 'either "operator"'),
    (make_graph_group(("Abs", ["z"], ["y"])), 'unknown tensor "z"'),
    (make_graph_group(("Abs", ["x"], ["x"])), 'two tensors named "x"'),
    (make_graph_group(("Abs", ["x"], ["y"]), ("Not", ["y"], ["z"])), "cannot be float32"),
    (make_graph_group(("Abs", ["x"], ["y"]), outputs=[{"name": "w"}]), 'unknown output "w"'),
    (7, "not 7"),
]


@pytest.mark.parametrize(
    ("invalid_group", "message"), INVALID_GROUPS, ids=[message for _, message in INVALID_GROUPS]
)
def test_validation_error_invalidates_only_its_case(read_content, invalid_group, message):
    before, problem, after = read_content([make_group(), invalid_group, make_group()])
    assert message in problem.message
    assert isinstance(before, Case)
    assert isinstance(after, Case)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "empty"),
        ("// only this\n", 1, "empty"),
        ("{}", 1, "a list of one or more groups"),
        ('[\n{"a": 1\n"b": 2}]', 3, "comma or closing bracket is missing"),
        ('[\n{"a": [1,\n2', 2, "ends before"),
        ('[\n{"a": "b\n}]', 2, "no closing quote"),
        ("[\n\n1..2]", 3, "cannot read the number"),
        ("[{“a”: 1}]", 1, "straight quotes"),
        ("[{}]\n\n]", 3, "follows the end"),
        ("[" * 100_000, 1, "limit of 32"),
        ("[{}]".encode("utf-16"), 1, "not UTF-8"),
        ('[{"operator": "Abs",\n"operator": "Neg", "cases": [{"inputs": []}]}]', 2, "given twice"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_syntax_error_reports_line_and_cause(read_content, text, line, message):
    (problem,) = read_content(text)
    assert problem.origin.endswith(f"a.jsonc:{line}")
    assert message in problem.message


def test_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "a.jsonc").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert "limit of 64 MiB" in read_cases(tmp_path / "a.jsonc")[0].message


def test_reader_never_raises_on_mutated_values(read_content):
    def iter_mutations(value):
        yield from (None, -1, "", [], {}, [[]], 10**30)
        if isinstance(value, dict):
            yield from (value | {key: other} for key in value for other in iter_mutations(value[key]))
        elif isinstance(value, list) and value:
            yield from ([other, *value[1:]] for other in iter_mutations(value[0]))

    for path in find_case_files([BUNDLED_CASES_DIRECTORY / "examples"]):
        for sample in pyjson5.decode(path.read_text()):
            for mutation in iter_mutations(sample):
                for result in read_content([mutation]):
                    assert isinstance(result, Problem) or result.serialized


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_bom_comments_and_line_endings_are_accepted(read_content, newline):
    text = """\ufeff// a "comment [ with {brackets
    [{name: 'a // b ]', "operator": "Abs", "comment": "stray", "platformCondition": "^iOS$", "cases": [
      /* } */ {"name": "c", "inputs": [{"data": [1, // one ]
         NaN, true, "-Infinity",], "dims": [4], "type": "float32",},],},
      {"inputs": [{"data": [257], "dims": [], "type": "uint8"}]}
    ]}] // end"""
    first, second = read_content(text.replace("\n", newline))
    np.testing.assert_array_equal(first.inputs["input_0"], [1, np.nan, 1, -np.inf])
    assert (first.name, first.origin[-2:], second.origin[-2:]) == ("a // b ]: c", ":3", ":5")
    assert second.inputs["input_0"] == 1


def test_unlisted_outputs_are_inferred(read_content):
    axis = make_attributes("num_outputs", 2, "int")
    cases = read_content(
        [
            make_group("Split", attributes=axis),
            make_group("Split", [make_tensor(), make_tensor([1, 0, 1], [3], "int64")]),
            make_group("TopK", [make_tensor(), make_tensor([1], [1], "int64")]),
            make_graph_group(("Abs", ["x"], ["a"]), ("Neg", ["a"], ["b"]), ("Exp", ["a"], ["c"])),
        ]
    )
    assert [len(case.outputs) for case in cases] == [2, 3, 2, 2]


def test_int32_axes_are_valid_although_onnx_cannot_infer_from_them(read_content):
    inputs = [
        make_tensor(),
        make_tensor([1, 1], type="int64"),
        make_tensor([0], []),
        make_tensor([0], [1], "int32"),
    ]
    assert isinstance(read_content([make_group("Pad", inputs)])[0], Case)


def test_large_seeded_tensor_is_lazy(read_content):
    (case,) = read_content([make_group(inputs=[make_seeded_tensor(dims=[300, 1000], low=2, high=3)])])
    values = case.inputs["input_0"]
    assert values.shape == (300, 1000)
    assert 2 <= values.min() < values.max() <= 3
    assert len(pickle.dumps(case)) < 2000


def test_tensor_symlink_outside_directory_is_rejected(tmp_path):
    np.save(tmp_path / "outside.npy", np.zeros(1, np.int8))
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/x.npy").symlink_to(tmp_path / "outside.npy")
    text = json.dumps([make_group(inputs=[{"file": "x.npy", "dims": [1], "type": "int8"}])])
    (tmp_path / "cases/a.jsonc").write_text(text)
    assert "outside the directory" in read_cases(tmp_path / "cases/a.jsonc")[0].message


def test_json_file_is_read_or_named_as_skipped(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps([make_group()]))
    (tmp_path / "truncated.JSON").write_text('[{"cases": [')
    (tmp_path / "settings.json").write_text("{}")
    (tmp_path / "schema.json").write_text(format_json_schema())
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [type(read_cases(path)[0]) for path in find_case_files([tmp_path])] == [Case, Problem]
    assert capsys.readouterr().err.endswith(f"list: {tmp_path / 'settings.json'}\n")


def test_find_case_files(tmp_path):
    for name in ("b.jsonc", "sub/a.jsonc", ".hidden/c.jsonc", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_case_files([tmp_path / "gone", tmp_path, tmp_path / "sub/../b.jsonc", tmp_path / "empty"])
    assert [str(path.relative_to(tmp_path)) for path in found] == ["b.jsonc", "empty", "gone", "sub/a.jsonc"]
    assert "no case file" in read_cases(found[1])[0].message
    assert "No such file" in read_cases(found[2])[0].message


def test_check_lists_every_error_with_its_line(tmp_path, capsys):
    path = tmp_path / "a.jsonc"
    path.write_text(r"""[{"operator": "Gemm", "\u001b[2J": 1,
      "attributes": [{"name": "transb", "data": 1, "type": "int"}],
      "cases": [
        {"inputs": [{"data": [1], "dims": [1, 1], "type": "flaot32"},
                    {"data": [true], "dims": [1, 1], "type": "bool"}],
         "ouputs": []},
        {"inputs": [{"data": [1], "dims": [2], "type": "float32"}]}]}]""")
    assert main(["case", "check", str(path), str(BUNDLED_CASES_DIRECTORY / "examples")]) == 2
    *lines, summary = capsys.readouterr().out.splitlines()
    expected = [(1, r"\u001b"), (2, '"transB"'), (4, '"float32"'), (5, "cannot be bool"), (6, '"outputs"')]
    expected += [(7, "2 to 3 inputs"), (7, "need 2 elements")]
    assert len(lines) == len(expected)
    for line, (line_number, text) in zip(lines, expected):
        assert line.startswith(f"{path}:{line_number}: ")
        assert text in line
    assert summary.endswith("2 invalid cases")


def test_bundled_cases_are_valid_and_fit_the_schema():
    assert main(["case", "check", str(BUNDLED_CASES_DIRECTORY)]) == 0
    validator = jsonschema.Draft7Validator(json.loads(format_json_schema()))
    for path in find_case_files([BUNDLED_CASES_DIRECTORY]):
        validator.validate(pyjson5.decode(path.read_text()))
    assert not validator.is_valid([make_group(case={"ouputs": []})])


def test_the_committed_schema_is_current():
    assert (BUNDLED_CASES_DIRECTORY / "schema.json").read_text() == format_json_schema(), (
        "conformance case schema > cases/schema.json"
    )


@pytest.mark.skipif("ORT_OP_CASES" not in os.environ, reason="ORT_OP_CASES is not set")
def test_onnx_runtimes_own_files_load():
    results = [
        each for path in find_case_files([Path(os.environ["ORT_OP_CASES"])]) for each in read_cases(path)
    ]
    problems = [each for each in results if isinstance(each, Problem)]
    assert len(results) > 600
    assert all("cannot be int32" in each.message or each.operator == "ImageScaler" for each in problems)
