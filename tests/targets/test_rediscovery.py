"""Generated cases alone find faults that real runtimes are known to have."""

import numpy as np
import pytest
from runtimes import NATIVE, PLUGIN_0_5, start_target

import conformance
from benchmarks.rediscovery import FAULTS
from conformance.core.case import Node
from conformance.execution.executor import CaseExecutor


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.op}-{fault.verdict}")
def test_a_known_fault_is_found_and_shrunk(fault, tmp_path):
    example_count = None if fault.op in ("ConvTranspose", "Slice") else 47  # rare triggers need the default
    # Triage of the build's other wrong values would take most of the time.
    entry = f'operator = "{fault.op}"\nverdict = "value"\nconditions = []\nreason = "other bugs"'
    (known := tmp_path / "known.toml").write_text(
        "format = 2\n" + f"[[failure]]\n{entry}" * (fault.verdict == "shape")
    )
    options = {"examples": example_count, "jobs": 1, "known": known, "out": tmp_path / "out"}
    report = conformance.run(target=fault.target, source="generated", op=fault.op, **options)
    case = fault.load_reproducer(tmp_path / "out")
    assert report.complete and len(case.nodes) == 1 and case.size <= 16
    if fault.is_fixed:
        with start_target(NATIVE) as newest:
            assert CaseExecutor(newest).evaluate(case).verdict == "pass"


def test_the_plugin_reports_the_shader_compiler_message(tmp_path):
    case = conformance.Case.single(
        "Pow", [np.ones((1, 4), np.float32), np.ones((1, 1), np.float32)], opset=15
    )
    conformance.write_case(case, tmp_path / "pow.jsonc")
    report = conformance.run(tmp_path / "pow.jsonc", target=PLUGIN_0_5, shrink=False, out=tmp_path / "out")
    assert report.counts == {"error": 1}
    assert "type mismatch" in report.findings[0].message


def test_a_node_that_fails_on_an_unknown_shape_is_isolated_from_its_graph(tmp_path):
    nodes = (Node("Squeeze", ("x", "axes"), ("y",)), Node("BatchNormalization", ("y", *"wwww"), ("z",)))
    inputs = {"x": np.float32([[[3, 5]]]), "axes": np.array([0]), "w": np.float32([1, 2])}
    conformance.write_case(conformance.Case("graph", nodes, inputs, ("z",), {"": 15}), tmp_path / "a.jsonc")
    report = conformance.run(tmp_path / "a.jsonc", target=PLUGIN_0_5, out=tmp_path / "out")
    assert [(each.operator, each.verdict) for each in report.findings] == [("BatchNormalization", "value")]
