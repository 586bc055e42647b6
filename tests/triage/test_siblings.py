"""Merging the causes of related operators, on synthetic samples."""

from types import SimpleNamespace

import numpy as np
import pytest

from conformance.core.case import Case
from conformance.core.conditions import parse_condition
from conformance.core.mismatch import Mismatch
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.operators.interpreter import evaluate_case
from conformance.targets.protocol import TargetInfo
from conformance.triage.causes import Cause
from conformance.triage.failing_case import Reproducer
from conformance.triage.failures import FailureSignature
from conformance.triage.operator_variants import convert_to_operator
from conformance.triage.other_causes import is_rule_necessary
from conformance.triage.rules import Sample, needs_own_argument
from conformance.triage.siblings import _find_common_rule

WORKER = SimpleNamespace(info=TargetInfo("mock", "", ""), compute=lambda function, *args: function(*args))


def make_cause(label, verdict, quantity, failing_count=20, passing_count=20):
    """Returns a cause whose rule is `quantity > 0`, and its evidence."""
    domain, _, op = label.rpartition(".")
    case = Case.single(op, [np.ones(1, np.float32)], domain=domain, opset=17)
    values = [2] * failing_count + [0] * passing_count
    samples = [Sample({quantity: value}, value > 0, None, 1) for value in values]
    reproducer = Reproducer(case, Outcome(verdict), True)
    signature = FailureSignature(label, verdict, "")
    return Cause(signature, reproducer, [f"{quantity} > 0"], samples=samples[:1]), samples


@pytest.mark.parametrize(("quantity", "expected"), [("axis", ["axis > 0"]), ("step", None)])
def test_wrong_shapes_in_one_family_merge_only_under_a_precise_rule(quantity, expected):
    evidence = dict(
        make_cause(label, Verdict.SHAPE, name, 3, 3) for label, name in (("Pad", "axis"), ("Slice", quantity))
    )
    rule = _find_common_rule(WORKER, *evidence, evidence)
    assert (rule and list(map(str, rule))) == expected


@pytest.mark.parametrize(("siblings", "expected"), [(["ConvTranspose"], ["group > 0"]), ([], None)])
def test_a_variant_of_a_sibling_operator_joins_the_finding(siblings, expected):
    labels = "Conv", "com.ms.internal.nhwc.ConvTranspose"
    evidence = dict(make_cause(label, Verdict.VALUE, "group") for label in labels)
    leader, cause = evidence
    leader.sibling_operators = siblings
    rule = _find_common_rule(WORKER, leader, cause, evidence)
    assert (rule and list(map(str, rule))) == expected


def find_common_conditions(leader, cause, worker=WORKER):
    """Without evidence, only the reproducers and the conditions can show one bug."""
    rule = _find_common_rule(worker, leader, cause, {})
    return rule and list(map(str, rule))


def make_unfitted_cause(case, conditions, outcome):
    signature = FailureSignature(case.operator, outcome.verdict, outcome.message)
    return Cause(signature, Reproducer(case, outcome, True), conditions)


def make_conv():
    x = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    return Case.single("Conv", [x, np.ones((4, 2, 1), np.float32)], opset=11)


def test_conversion_to_the_nhwc_domain_moves_the_channels():
    converted = convert_to_operator(make_conv(), "Conv", "com.ms.internal.nhwc.Conv")
    (expected,), (actual,) = evaluate_case(make_conv()), evaluate_case(converted)
    assert np.array_equal(actual.value, expected.value.transpose(0, 2, 1))
    assert convert_to_operator(converted, converted.operator, "Conv").inputs["input_0"].shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("nhwc_condition", "expected"), [("X.shape[1] > 2", ["X.shape[-1] > 2"]), ("X.shape[-1] > 2", None)]
)
def test_causes_in_two_layouts_merge_if_each_rule_holds_for_the_other_reproducer(nhwc_condition, expected):
    converted = convert_to_operator(make_conv(), "Conv", "com.ms.internal.nhwc.Conv")
    leader = make_unfitted_cause(make_conv(), ["X.shape[-1] > 2"], Outcome(Verdict.VALUE))
    cause = make_unfitted_cause(converted, [nhwc_condition], Outcome(Verdict.VALUE))
    assert find_common_conditions(leader, cause) == expected


@pytest.mark.parametrize(("actual", "expected"), [("Infinity", ["sum(abs(X)) overflows"]), (1.0, None)])
def test_float16_overflows_of_two_variants_merge_under_their_shared_conditions(actual, expected):
    outcome = Outcome(Verdict.VALUE, mismatch=Mismatch("Y", [1], [0], actual, 6e4, 30, 99, 1, "", None))
    inputs, shared = [np.full((1, 1, 2), 6e4, np.float16)], "sum(abs(X)) overflows"
    pool = Case.single("AveragePool", inputs, {"kernel_shape": [2]})
    leader = make_unfitted_cause(pool, ["max(kernel_shape) > 1", shared], outcome)
    cause = make_unfitted_cause(Case.single("GlobalAveragePool", inputs), [shared], outcome)
    assert find_common_conditions(leader, cause) == expected


@pytest.mark.parametrize(
    ("raising_op", "expected"), [("ReduceMax", ["data.size == 0"]), ("LogSoftmax", None)]
)
def test_an_error_joins_the_finding_of_the_kernel_that_raised_it(raising_op, expected):
    worker = SimpleNamespace(info=TargetInfo("ort-webgpu", "", ""))
    leader, cause = (
        make_unfitted_cause(
            Case.single(op, [np.ones(0, np.float32)]),
            [condition],
            Outcome(Verdict.ERROR, f"{kernel}: empty input"),
        )
        for op, condition, kernel in (
            ("ReduceMax", "data.size == 0", "ReduceMax"),
            ("LogSoftmax", "input.size == 0", raising_op),
        )
    )
    assert find_common_conditions(leader, cause, worker) == expected


@pytest.mark.parametrize(("min_failing_size", "expected"), [(4, True), (1, False)])
def test_a_rule_is_necessary_if_edits_outside_it_pass(min_failing_size, expected):
    def evaluate(case, strict):
        return Outcome(Verdict.VALUE if case.size >= min_failing_size else Verdict.PASS)

    worker = SimpleNamespace(compute=WORKER.compute, evaluate=evaluate)
    case, signature = Case.single("Neg", [np.ones(4, np.float32)]), FailureSignature("Neg", Verdict.VALUE, "")
    assert is_rule_necessary(worker, signature, case, (parse_condition("X.size > 3"),)) == expected


@pytest.mark.parametrize(("other_rule", "expected"), [(["X.rank > 2"], True), (["clip < 1.5"], False)])
def test_an_argument_is_incidental_if_both_rules_name_another(other_rule, expected):
    other = Sample({"clip is given": True}, True, None, 1)
    anchor = Sample({"clip is given": True, "B is given": True}, True, None, 1)
    rule, other_rule = (
        tuple(map(parse_condition, each)) for each in (["B is given", "clip is given"], other_rule)
    )
    assert needs_own_argument(rule, anchor, other, other_rule) == expected
