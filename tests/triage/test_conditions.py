"""Conditions by experiment, on a backend with planted bugs."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from buggy_backend import INDEPENDENT_BUGS

import conformance
from conformance import Case, Verdict
from conformance.core.conditions import evaluate_condition, parse_condition
from conformance.core.outcome import Outcome
from conformance.execution.worker import Worker
from conformance.operators.registry import get_operators
from conformance.oracle.cpu import run_cpu_session
from conformance.triage import confirmation
from conformance.triage.candidates import iter_candidates
from conformance.triage.failing_case import Reproducer
from conformance.triage.features import CaseFeatures, normalize_message
from conformance.triage.projection import list_similar_cases
from conformance.triage.quantities import compute_quantities
from conformance.triage.variants import iter_dimension_sweep


@pytest.fixture
def find_bugs(monkeypatch, tmp_path):
    def run(bugs, *paths, **options):
        monkeypatch.setenv("PLANTED_BUGS", bugs)
        options = {"jobs": 1, "out": tmp_path / "out", **options}
        if not paths:
            options = {"source": "generated", "examples": 48, **options}
        report = conformance.run(*paths, target="backend:buggy_backend", **options)
        return [finding for finding in report.findings if finding.verdict == Verdict.VALUE]

    return run


def make_conv(channel_count, **attributes):
    inputs = [np.ones((1, channel_count, 4, 4), np.float32), np.ones((2, channel_count, 3, 3), np.float32)]
    return Case.single("Conv", inputs, attributes)


@pytest.mark.parametrize("operator", INDEPENDENT_BUGS)
def test_three_independent_bugs_are_three_findings_with_their_true_conditions(find_bugs, tmp_path, operator):
    findings = find_bugs("independent", op=operator)

    assert sorted(tuple(finding.conditions) for finding in findings) == sorted(INDEPENDENT_BUGS[operator])
    for finding in findings:
        support = finding.support
        assert support.matching == support.matching_failed > 0
        assert support.neighbours == support.neighbours_passed > 0
        assert finding.confirmed and finding.nearest_passing and finding.controls
        (reproducer,) = conformance.read_cases(tmp_path / "out" / finding.reproducer)
        assert all(condition in CaseFeatures(reproducer) for condition in finding.conditions)


def test_one_bug_of_two_sibling_operators_is_one_finding(find_bugs):
    (finding,) = find_bugs("channels", op="Conv,FusedConv")
    assert (finding.operator, finding.sibling_operators) == ("Conv", ["FusedConv"])
    assert finding.conditions == ["W.shape[1] % 3 == 0"]


def test_one_bug_of_a_pool_and_its_global_variant_is_one_finding(find_bugs):
    (finding,) = find_bugs("global pool", op="AveragePool,GlobalAveragePool")
    assert (finding.operator, finding.sibling_operators) == ("AveragePool", ["GlobalAveragePool"])


def test_different_bugs_of_an_operator_and_its_fused_variant_are_separate_findings(find_bugs):
    findings = find_bugs("variants", op="Conv,FusedConv")
    assert sorted((each.operator, *each.conditions) for each in findings) == [
        ("Conv", "B is given", "group > 1"),
        ("FusedConv", "Z is given"),
    ]


def test_a_bug_that_the_run_met_in_one_operator_is_looked_for_in_its_siblings(find_bugs):
    options = {"op": ["ReduceL1", "ReduceL2", "ReduceSum"], "examples": 7, "seed": 0}
    assert [each.operator for each in find_bugs("rare sibling", shrink=False, **options)] == ["ReduceL2"]
    (finding,) = find_bugs("rare sibling", **options)
    assert {finding.operator, *finding.sibling_operators} == {"ReduceL1", "ReduceL2"}


def test_a_threshold_on_a_shape_is_looked_for_in_operators_with_other_inputs(find_bugs):
    options = {"op": ["MultiHeadAttention", "GroupQueryAttention"], "examples": 7, "seed": 0}
    assert len(find_bugs("long sequences", shrink=False, **options)) == 1
    findings = find_bugs("long sequences", **options)
    assert sorted((each.operator, *each.conditions) for each in findings) == [
        ("GroupQueryAttention", "query.shape[1] > 31"),
        ("MultiHeadAttention", "query.shape[1] > 31"),
    ]


def test_a_bug_that_needs_an_optional_input_does_not_join_an_inexact_rule(find_bugs):
    findings = find_bugs("optional argument", op="Gemm", seed=0)
    assert sorted(len(each.nodes[0].inputs) for each in findings) == [2, 3]
    assert all(each.conditions for each in findings)


def test_a_bug_in_the_graphs_of_other_operators_is_one_finding_of_its_own_operator(find_bugs, tmp_path):
    (finding,) = find_bugs("transpose", op="Abs,MatMul,Softmax")
    assert (finding.operator, finding.conditions) == ("Transpose", ["data.rank > 2"])
    assert finding.count > 1
    assert conformance.read_cases(tmp_path / "out" / finding.reproducer)[0].name not in (
        "Abs",
        "MatMul",
        "Softmax",
    )


def test_a_bug_that_depends_on_the_values_is_one_finding_with_an_honest_count(find_bugs):
    (finding,) = find_bugs("intermittent", op="Neg")
    assert finding.conditions == ["X.rank > 2"]
    assert 0 < finding.support.matching_failed < finding.support.matching


def test_an_inexact_rule_does_not_hide_another_bug_that_it_matches(find_bugs):
    findings = find_bugs("masked", op="Conv", examples=64)
    assert any("W.shape[0] % 4 == 0" in each.conditions for each in findings)
    assert any("pads" in " ".join(each.conditions) for each in findings)


def test_a_merged_rule_does_not_cover_a_frequent_bug_before_its_investigation(find_bugs):
    frequent, intermittent = find_bugs("widened", op="Conv", seed=4)
    assert frequent.conditions == ["X.rank == 4", "X.shape[0] > 1", "group == 1"]
    assert "max(strides) > 1" in intermittent.conditions


def test_a_bug_of_huge_tensors_does_not_join_an_inexact_rule(find_bugs):
    small, huge = sorted(find_bugs("large", op="Neg", examples=80), key=lambda finding: finding.size)
    assert small.size < 100
    assert huge.size > 2_000_000 and huge.conditions


def test_two_bugs_that_need_earlier_cases_are_two_findings(tmp_path):
    report = conformance.run(
        source="generated", op="Neg", examples=64, jobs=1, target="backend:stateful_backend", out=tmp_path
    )
    findings = [finding for finding in report.findings if finding.history]
    assert sorted(finding.mismatch.got == "NaN" for finding in findings) == [False, True]
    assert all(finding.confirmed and finding.history == 1 for finding in findings)


def test_float16_is_no_condition_of_an_error_that_its_tolerance_hides(find_bugs):
    (finding,) = find_bugs("subtle", op="Softmax")
    assert finding.conditions == ["input.rank > 2"]


@pytest.mark.parametrize(
    ("bugs", "operator", "expected"),
    [
        ("dilated", "MaxPool", ["the kernel is dilated"]),
        ("end pads", "Conv", ["max(pads) > 0", "max(pads.begin) == 0"]),
    ],
)
def test_a_condition_on_windows_covers_every_axis(find_bugs, bugs, operator, expected):
    (finding,) = find_bugs(bugs, op=operator, examples=200)
    assert finding.conditions == expected


def test_siblings_with_different_thresholds_are_separate_findings(find_bugs):
    findings = find_bugs("thresholds", op="Abs,Neg")
    assert sorted((each.operator, each.sibling_operators, *each.conditions) for each in findings) == [
        ("Abs", [], "X.rank > 3"),
        ("Neg", [], "X.rank > 1"),
    ]


def test_a_case_from_a_file_gets_conditions_and_a_nearest_passing_case(find_bugs, tmp_path):
    conformance.write_case(make_conv(6, strides=[2, 2]), tmp_path / "conv.jsonc")
    (finding,) = find_bugs("channels", tmp_path / "conv.jsonc")
    assert finding.conditions == ["W.shape[1] % 3 == 0"]
    assert finding.notes[0].startswith("the nearest passing case has W.shape[1] == ")


def test_a_float_attribute_of_a_case_from_a_file_gets_a_threshold(find_bugs, tmp_path):
    case = Case.single("LeakyRelu", [np.ones(1, np.float32)], {"alpha": 4e-4})
    conformance.write_case(case, tmp_path / "case.jsonc")
    (finding,) = find_bugs("small alpha", tmp_path / "case.jsonc")
    for alpha, expected in ((1e-5, True), (8e-4, True), (0.01, False)):
        features = CaseFeatures(Case.single("LeakyRelu", [np.ones(1, np.float32)], {"alpha": alpha}))
        assert features.meets_all(finding.conditions) == expected


def test_a_trailing_empty_input_name_is_a_condition(find_bugs, tmp_path):
    case = make_conv(2)
    case = replace(case, nodes=(replace(case.nodes[0], inputs=(*case.nodes[0].inputs, "")),))
    conformance.write_case(case, tmp_path / "conv.jsonc")
    (finding,) = find_bugs("empty name", tmp_path / "conv.jsonc")
    assert finding.conditions == ["the last input has an empty name"]


def test_an_omitted_attribute_is_no_condition_if_its_default_fails_too(find_bugs, tmp_path):
    inputs = [np.ones((1, 2), np.float32), *[np.ones(2, np.float32)] * 4]
    conformance.write_case(Case.single("BatchNormalization", inputs, opset=15), tmp_path / "case.jsonc")
    (finding,) = find_bugs("matrix", tmp_path / "case.jsonc")
    assert finding.conditions == ["X.rank < 3", "X.shape[1] % 2 == 0"]


def test_shrinking_keeps_ordinary_inputs_ordinary(find_bugs, tmp_path):
    conformance.write_case(Case.single("Neg", [np.full(50, 0.123, np.float32)]), tmp_path / "case.jsonc")
    (finding,) = find_bugs("long rows", tmp_path / "case.jsonc")
    assert (finding.size, finding.input_class) == (41, "ordinary")


def test_shrinking_makes_large_values_ordinary_if_the_bug_does_not_need_them(find_bugs, tmp_path):
    conformance.write_case(Case.single("Neg", [np.full(200, 500, np.float32)]), tmp_path / "case.jsonc")
    (finding,) = find_bugs("long rows", tmp_path / "case.jsonc")
    assert (finding.size, finding.input_class) == (41, "ordinary")


def test_a_failure_that_was_not_rerun_is_not_confirmed(find_bugs):
    (finding,) = find_bugs("channels", op="Conv", shrink=False)
    assert (finding.confirmed, finding.support) == (None, None)
    assert len(finding.conditions) <= 3


@pytest.mark.parametrize("is_cpu_optimizer_wrong", [False, True])
def test_a_failure_that_the_optimized_cpu_shares_is_the_optimizers(
    monkeypatch, case_executor, is_cpu_optimizer_wrong
):
    def run_optimized(case, optimize):
        return [x + is_cpu_optimizer_wrong for x in run_cpu_session(case, optimize=optimize)]

    monkeypatch.setattr(confirmation, "run_cpu_session", run_optimized)
    monkeypatch.setattr(Worker, "call", lambda _, function, case: function(case_executor, case))
    for optimize in (False, True):
        reproducer = Reproducer(replace(make_conv(2), optimize=optimize), Outcome(Verdict.VALUE), True)
        is_optimizers = confirmation.is_optimizer_failure(Worker(None), reproducer)
        assert is_optimizers == (optimize and is_cpu_optimizer_wrong)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("W.shape[1] % 3 == 0", True),
        ("W.shape[1] % 4 == 0", False),
        ("X.shape[-1] > W.shape[-1]", True),
        ("X.shape[1] % W.shape[0] != 0", False),
        ("X.shape != W.shape", True),
        ("Y.shape[2] == 1", True),
        ("group == 1", True),  # the schema's default
        ("max(dilations) == 1", True),
        ("strides[1] > 1", True),
        ("auto_pad == 'NOTSET'", True),
        ("X.dtype != 'float32'", False),
        ("max(abs(X)) < 2", True),
        ("B is omitted", True),
        ("prod(X.shape[2:]) == 16", True),
        ("max(abs(inputs[*])) == 1", True),
        ("input shapes differ", True),
        ("input float types differ", False),
        ("square(X) overflows", False),
        ("B.rank != 1", False),  # undefined
        ("X.dtype > 3", False),
        ("unknown text", False),
        ("strides>1", True),  # format 1
        ("rank>=5", False),
    ],
)
def test_stored_conditions_keep_their_meaning(condition, expected):
    assert str(parse_condition(condition)) == condition
    assert (condition in CaseFeatures(make_conv(6, strides=[2, 2]))) == expected


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (11, np.float16, []),
        (-12, np.float16, ["exp(abs(X))"]),
        (256, np.float16, ["square(X)", "exp(abs(X))"]),
        (256, np.float32, ["exp(abs(X))"]),
    ],
)
def test_overflow_conditions_depend_on_the_dtype(value, dtype, expected):
    features = CaseFeatures(Case.single("Neg", [np.array([value], dtype)]))
    assert [name for name in ("square(X)", "exp(abs(X))") if f"{name} overflows" in features] == expected


def test_a_string_in_a_condition_may_hold_spaces_and_operators():
    assert evaluate_condition("equation == 'ij, jk -> ik'", {"equation": "ij, jk -> ik"})
    assert not evaluate_condition("size % divisor == 0", {"size": 4, "divisor": 0})


def test_optional_outputs_are_conditions():
    inputs = [np.ones((2, 2), np.float32), np.ones(2, np.float32)]
    features = CaseFeatures(Case.single("LayerNormalization", inputs, outputs=[True, False, True]))
    assert "Mean is omitted" in features and "InvStdDev is given" in features
    assert "Mean is given" not in features


def test_a_rule_covers_other_sizes_than_that_of_the_only_failing_case(find_bugs, tmp_path):
    conformance.write_case(make_conv(9), tmp_path / "case.jsonc")
    (finding,) = find_bugs("odd channels", tmp_path / "case.jsonc")
    for channel_count, is_failing in {6: True, 8: False, 9: True, 12: False, 15: True}.items():
        features = CaseFeatures(make_conv(channel_count))
        assert all(condition in features for condition in finding.conditions) == is_failing


def test_a_race_has_a_signature_of_its_own():
    assert normalize_message(Verdict.VALUE, "varies between runs, and differs") == "varies between runs"
    assert normalize_message(Verdict.VALUE, "the mean error is 3") == ""


def test_an_edit_on_which_the_references_disagree_is_invalid(case_executor):
    inputs = [np.ones(shape, np.float32) for shape in ((1, 1, 1), (1, 3, 1), (1, 3, 1))]
    case = Case.single("GRU", inputs, {"hidden_size": 1, "activations": ["Affine", "Tanh"]}, opset=14)
    assert case_executor.evaluate(case).verdict == Verdict.DISPUTED
    assert case_executor.evaluate(case, strict=True).verdict == Verdict.INVALID


def test_sums_that_overflow_are_conditions():
    x, small = np.float16([4e4, 4e4]), np.float16([1, 2])
    assert "sum(abs(A)) overflows" in CaseFeatures(Case.single("Add", [x, small]))
    assert "sum of input maxima overflows" not in CaseFeatures(Case.single("Add", [x, small]))
    assert "sum of input maxima overflows" in CaseFeatures(Case.single("Add", [x[:1], x[:1]]))
    assert "sum(abs(A)) overflows" not in CaseFeatures(Case.single("Add", [x[:1], x[:1]]))


def test_similar_generated_cases_have_the_unusual_attributes_of_a_case():
    case = Case.single("Pad", [np.ones(3, np.float16), np.int64([-1, 1])], {"mode": "wrap"}, opset=19)
    nearest, *_ = list_similar_cases(get_operators()["Pad"], case, Random(0))
    features = CaseFeatures(nearest.case)
    assert nearest.is_specification_case
    assert all(each in features for each in ("mode == 'wrap'", "min(pads) < 0", "data.dtype == 'float16'"))


def test_a_relation_is_no_candidate_if_a_side_is_constant_among_the_failures():
    def list_relations(pairs):
        samples = [{"group": a, "stride": b} for a, b in [*pairs, (1, 2), (3, 2)]]
        is_failing = np.arange(len(samples)) < len(pairs)
        return [str(each) for each, _, _ in iter_candidates(samples, is_failing, 1) if len(each.names) > 1]

    assert list_relations([(1, 1)] * 4) == []
    assert list_relations([(1, 1), (2, 2), (3, 3)]) == ["group == stride"]


@pytest.mark.parametrize(
    ("equation", "shapes", "condition", "expected"),
    [
        ("...i,...i->...", [(2, 3, 4), (1, 3, 4)], "equation broadcasts its ellipsis", True),
        ("i...,...j->...", [(5, 2, 3), (2, 3, 4)], "equation broadcasts its ellipsis", False),
        ("i...,...j->...", [(5, 2, 3), (2, 3, 4)], "ellipsis.size == 6", True),
        ("i...,...j->...", [(5, 2, 3), (2, 3, 4)], "equation has an index before an input ellipsis", True),
        ("...ij -> j...", [(2, 3)], "ellipsis.rank == 0", True),
        ("...ij -> j...", [(2, 3)], "equation has an index before the output ellipsis", True),
        ("...i,i", [(2, 3), (3,)], "equation has an operand without an ellipsis", True),
        ("...i,i", [(2, 3), (3,)], "equation has an index before the output ellipsis", False),
        ("ii->i", [(2, 2)], "equation repeats an index in one operand", True),
    ],
)
def test_conditions_describe_an_equation(equation, shapes, condition, expected):
    case = Case.single("Einsum", [np.ones(shape, np.float32) for shape in shapes], {"equation": equation})
    assert (condition in CaseFeatures(case)) == expected


@pytest.mark.parametrize(
    ("op", "domain", "attributes", "expected"),
    [
        ("LayerNormalization", "", {}, 101),
        ("LayerNormalization", "", {"axis": 1}, 1.02),
        ("InstanceNormalization", "", {}, 101),
        ("InstanceNormalization", "com.ms.internal.nhwc", {}, 1.04),
        ("GroupNormalization", "", {"num_groups": 1}, 1.02),
        ("GroupNorm", "com.microsoft", {"groups": 2, "channels_last": 0}, 101),
        ("RMSNormalization", "", {}, None),
    ],
)
def test_ratio_of_mean_to_deviation_follows_the_normalized_axes(op, domain, attributes, expected):
    opset = {"": 23, "com.microsoft": 1}.get(domain, 17)
    case = Case.single(op, [np.float32([[[0, 2], [100, 102]]])], attributes, domain=domain, opset=opset)
    quantities = compute_quantities(case, with_outputs=False)
    assert quantities.get("max(abs(mean)/std)") == (expected and pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("op", "value", "dtype", "expected"),
    [
        ("RMSNormalization", 0, np.float16, True),
        ("RMSNormalization", 0, np.float32, False),
        ("RMSNormalization", 3, np.float16, False),
        ("LayerNormalization", 3, np.float16, True),
    ],
)
def test_underflow_of_the_variance_depends_on_the_dtype_and_the_mean(op, value, dtype, expected):
    case = Case.single(op, [np.full((1, 2), value, dtype), np.ones(2, dtype)], {"epsilon": 1e-12}, opset=23)
    assert ("variance + epsilon underflows" in CaseFeatures(case)) == expected


@pytest.mark.parametrize("size", [6, 3], ids=["distinct", "equal to the rank"])
def test_dimension_sweep_changes_a_dimension_with_and_without_the_size_that_equals_it(size):
    case = Case.single("Resize", [np.ones((size, 1, 1), np.float32), None, None, np.int64([size, 1, 1])])
    variants = [list(each.case.inputs.values()) for each in iter_dimension_sweep(case)]
    assert {(len(x), int(sizes[0])) for x, sizes in variants} >= {(size + 1, size), (size + 1, size + 1)}


@pytest.mark.parametrize(
    ("dimensions", "expected"), [([6], "static"), (["n"], "rankOnly"), (None, "rankOnly")]
)
def test_an_edit_keeps_shapes_static_that_were_declared_one_by_one(dimensions, expected):
    case = Case.single("Neg", [np.ones(6, np.float32)], declared={"input_0": dimensions})
    assert next(iter_dimension_sweep(case)).case.declared == expected
