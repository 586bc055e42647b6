from dataclasses import replace

import numpy as np
import pytest

from benchmarks.mutation.coverage import CoverageMap
from benchmarks.mutation.mutants import ROOT, sample_mutants
from benchmarks.mutation.python_edits import generate_python_mutants
from benchmarks.mutation.score import BENIGN_CLASSES, MISSED, ScoredMutant, load_reasons
from benchmarks.mutation.shader_edits import generate_shader_mutants
from benchmarks.mutation.suites import DEFAULT_RUN, NODE_TESTS, Example
from benchmarks.mutation.trial import Result
from conformance.execution.pool import WorkerPool
from conformance.targets import TargetSpec

LAUNCH_CODE = """
LIMIT = 9
def Op(x: Tensor, axis: int = 1):
    if x.size > LIMIT:
        raise InvalidInput(f"{x.size - 1}")
    return x.widen()[axis - 2]
"""
SHADER = """
@compute @workgroup_size(64)
fn main() {  // 1 + 1
    for (var k = 0u; k < p.depth; k++) { sum += x[k]; }
    workgroupBarrier();
}
"""


def get_edits(mutants):
    return {(mutant.kind, mutant.before, mutant.after) for mutant in mutants}


def test_launch_code_is_mutated_outside_its_validation():
    assert get_edits(generate_python_mutants("op.py", LAUNCH_CODE)) == {
        ("constants", "1", "2"),
        ("constants", "2", "3"),
        ("signs", "axis - 2", "(axis + 2)"),
        ("float16", "x.widen()", "x"),
    }


def test_shaders_are_mutated_outside_comments_and_attributes():
    assert get_edits(generate_shader_mutants("op.wgsl", SHADER)) == {
        ("constants", "0u", "1u"),
        ("bounds", "<", "<="),
        ("signs", "+=", "-="),
        ("strides", "[k]", "[(k) + 1]"),
        ("barriers", "workgroupBarrier();", ""),
        ("float16", "sum += x[k];", "sum = f32_narrow(sum + (x[k]), p.narrow);"),
    }


def test_unrelated_edit_keeps_sample():
    def sample_ids(text):
        return [mutant.id for mutant in sample_mutants(generate_shader_mutants("op.wgsl", text), 0, 4)]

    assert sample_ids(SHADER) == sample_ids("// A new first line.\n" + SHADER)


def test_benign_class_requires_measurements():
    def get_status(claimed_class, default_run_result, peer=None):
        return ScoredMutant(
            None, {DEFAULT_RUN: default_run_result, NODE_TESTS: peer or Result()}, claimed_class, "why"
        ).status

    assert get_status("equivalent", Result(case_count=9)) == "equivalent"
    assert get_status(MISSED, Result(case_count=9)) == MISSED
    assert get_status("equivalent", Result(case_count=9, changed_count=1)) == MISSED
    assert get_status("indeterminate", Result(changed_count=1, changed_value_count=1)) == MISSED
    assert (
        get_status("rounding", Result(changed_count=1, tolerance_ratio=0.9, original_tolerance_ratio=0.1))
        == MISSED
    )
    assert get_status("rounding", Result(), Result(detection="fails")) == MISSED
    assert {claimed_class for claimed_class, _ in load_reasons().values()} <= {MISSED, *BENIGN_CLASSES}


def test_peer_suite_uses_its_own_tolerance():
    ort = Example("", b"", {}, expected=[np.float32([5])])
    assert ort.accepts([np.float32([-7])]) and not ort.accepts([np.float32([5.002])])
    node_test = replace(ort, tolerances=(1e-3, 1e-7))
    assert node_test.accepts([np.float32([5.002])]) and not node_test.accepts([np.float32([-7])])


@pytest.fixture(scope="module")
def run_edit(tmp_path_factory):
    with WorkerPool(TargetSpec(), 1) as pool:
        output_directory = tmp_path_factory.mktemp("mutation")
        CoverageMap(pool, output_directory, ["Floor"])  # the next map loads this operator from the cache
        coverage = CoverageMap(pool, output_directory, ["Floor", "HardSigmoid"])

        def run(file, old, new):
            text = (ROOT / file).read_text()
            start = text.index(old)
            generate_mutants = generate_shader_mutants if file.endswith(".wgsl") else generate_python_mutants
            mutant = next(each for each in generate_mutants(file, text) if each.span[0] == start)
            trial = coverage.create_trial(replace(mutant, after=new), 100)
            assert len(trial.chunks) == 1
            return trial.run(pool.workers[0])

        yield run


@pytest.mark.parametrize(
    ("file", "old", "faulty", "equivalent", "invalid"),
    [
        ("shaders/elementwise/arithmetic.wgsl", "floor(a); }", "ceil", "1.0 * floor", "undefined"),
        ("runtime/onnx_wgsl/ops/activations.py", "0.2, beta", "0.3", "1 / 5", "undefined"),
    ],
)
def test_mutants_are_caught_survive_or_do_not_compile(run_edit, file, old, faulty, equivalent, invalid):
    assert run_edit(file, old, faulty).detection.startswith("value")
    survivor = run_edit(file, old, equivalent)
    assert survivor.case_count > 50 and not survivor.changed_count and not survivor.detection
    assert run_edit(file, old, invalid).compile_error
