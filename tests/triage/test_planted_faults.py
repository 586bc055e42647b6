import pytest

import conformance
from conformance import Verdict
from conformance.core.dtypes import FLOAT32
from conformance.core.tensor_specs import TensorSpec
from planting import ADD_WRONG_STRIDE, CONCAT_STOPS_AT_EMPTY, SCATTER_CLAMPS_WRONG_AXIS, plant


def list_value_findings(report):
    return [finding for finding in report.findings if finding.verdict == Verdict.VALUE]


@pytest.mark.parametrize(
    ("operator", "fault"),
    [("Concat", CONCAT_STOPS_AT_EMPTY), ("ScatterND", SCATTER_CLAMPS_WRONG_AXIS), ("Add", ADD_WRONG_STRIDE)],
)
def test_generated_cases_find_and_shrink_the_fault(tmp_path, operator, fault):
    shaders, out = plant(tmp_path / "shaders", fault), tmp_path / "out"
    report = conformance.run(source="generated", op=operator, examples=48, shaders=shaders, out=out)

    assert conformance.exit_code(report) == 1
    own_findings = [finding for finding in list_value_findings(report) if finding.operator == operator]
    assert len(own_findings) == 1
    for finding in own_findings:
        assert finding.confirmed
        (case,) = conformance.read_cases(out / finding.reproducer)
        assert max(x.size for x in [*case.inputs.values(), *case.expected.values()]) <= 16
        rerun = conformance.run(out / finding.reproducer, shaders=shaders, out=tmp_path / "rerun")
        assert rerun.counts == {"value": 1}
        assert conformance.run(out / finding.reproducer, out=tmp_path / "rerun").counts == {"pass": 1}


def test_two_faults_of_one_operator_are_two_findings(tmp_path):
    past_four_inputs = ("concat", "p.first_column + column]", "column]")
    shaders = plant(tmp_path / "shaders", CONCAT_STOPS_AT_EMPTY, past_four_inputs)
    report = conformance.run(
        source="generated", op="Concat", examples=64, shaders=shaders, out=tmp_path / "out"
    )
    conditions = [finding.conditions for finding in list_value_findings(report)]
    assert any("min(inputs[*].size) == 0" in each for each in conditions)
    assert any("len(inputs) > 4" in each for each in conditions)


def test_an_element_that_is_never_written_is_reported(tmp_path):
    shaders = plant(tmp_path / "shaders", ("map", "i >= p.threads", "i + 1u >= p.threads"))
    report = conformance.run(source="generated", op="Mul", examples=20, shaders=shaders, out=tmp_path / "out")
    assert "never written" in list_value_findings(report)[0].mismatch.pattern


def test_a_shader_that_does_not_compile_is_an_error_with_the_compiler_message(tmp_path):
    shaders = plant(tmp_path / "shaders", ("concat", "slot++;", "slot += undeclared;"))
    report = conformance.run(
        source="generated", op="Concat", examples=8, shaders=shaders, out=tmp_path / "out"
    )
    (finding,) = report.findings
    assert finding.verdict == Verdict.ERROR
    assert "undeclared" in finding.message


def test_a_shader_that_replaces_nothing_is_refused(tmp_path):
    (tmp_path / "concatt.wgsl").write_text("")
    with pytest.raises(conformance.UserError, match="replaces nothing"):
        conformance.run(op="Concat", examples=1, shaders=tmp_path, out=tmp_path / "out")


def test_a_failing_case_from_a_file_is_shrunk_too(tmp_path):
    path = tmp_path / "big.jsonc"
    inputs = [
        TensorSpec("normal", -3, 3, seed).make_tensor(shape, FLOAT32)
        for seed, shape in enumerate([(6, 40), (40,)])
    ]
    conformance.write_case(conformance.Case.single("Add", inputs), path)
    report = conformance.run(
        path, shaders=plant(tmp_path / "shaders", ADD_WRONG_STRIDE), out=tmp_path / "out"
    )
    assert list_value_findings(report)[0].size <= 4


def test_shrinking_a_file_case_drops_the_axes_before_its_axis(tmp_path):
    inputs = [TensorSpec("ramp", 1, 9).make_tensor((1, 2, size), FLOAT32) for size in (0, 2)]
    path = str(tmp_path / "deep.jsonc")
    conformance.write_case(conformance.Case.single("Concat", inputs, {"axis": 2}), path)
    shaders = plant(tmp_path / "shaders", CONCAT_STOPS_AT_EMPTY)
    (node,) = list_value_findings(conformance.run(path, shaders=shaders, out=tmp_path / "out"))[0].nodes
    assert (node.inputs, node.attributes) == (["float32[0]", "float32[1]"], {"axis": "0"})
