"""When a failure outside an entry's conditions counts as the entry's bug."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from conformance.core.case import Case, Node
from conformance.core.mismatch import Mismatch
from conformance.core.outcome import Outcome
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.reports.known import KnownFailures
from conformance.reports.model import KnownFailure
from conformance.reports.signatures import get_signature_key
from conformance.triage.causes import Cause
from conformance.triage.experiments import Experiment
from conformance.triage.failing_case import Reproducer, TracedCase
from conformance.triage.failures import FailureSignature, match_known_failure
from conformance.triage.rediscovery import explain_rediscovery, mark_rediscovery
from conformance.triage.trials import ShrinkBudget

COMPILER_ERROR = "Neg: Error while parsing WGSL: :… error: no matching overload for … where: ✓ …"


def make_case(*shape):
    return Case.single("Neg", [np.ones(shape, np.float32)])


def make_entry(signature):
    return KnownFailure("Neg", Verdict.ERROR, "old", ["X.rank == 3"], signature, cases={})


@pytest.mark.parametrize(
    ("conditions", "entry_shape", "expected"),
    [
        (["X.rank > 2"], (1, 1, 1), True),
        (["X.rank > 3"], (1, 1, 1), False),
        ([], (1, 1, 1), False),
        (["X.rank > 2"], (1, 1, 0), False),
    ],
)
def test_cause_is_known_if_its_conditions_hold_for_the_entry_reproducer(conditions, entry_shape, expected):
    reproducer = Reproducer(make_case(1, 1, 1, 1), Outcome(Verdict.ERROR), True)
    cause = Cause(FailureSignature("Neg", Verdict.ERROR, "bad rank"), reproducer, conditions)
    note = explain_rediscovery(cause, make_entry("bad rank"), make_case(*entry_shape), None, [])
    assert (note is not None) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"message": "Relu: bad rank"}, True),
        ({"message": "other"}, False),
        ({"target_name": "wgsl"}, False),
        ({"digest": "abc"}, False),
        ({"entry_shape": (1, 1, 0)}, False),
        ({"entry_shape": None}, False),
        ({"message": COMPILER_ERROR, "entry_message": COMPILER_ERROR}, False),
    ],
)
def test_error_is_known_by_a_message_that_identifies_its_bug(changes, expected):
    known = KnownFailures([make_entry(changes.get("entry_message", "Neg: bad rank"))])
    known.target_name = changes.get("target_name", "ort-webgpu")
    if entry_shape := changes.get("entry_shape", (1, 1, 1)):
        known.active_reproducers[0] = make_case(*entry_shape)
    signature = FailureSignature("Neg", Verdict.ERROR, changes.get("message", "Neg: bad rank"))
    entry = match_known_failure(known, signature, make_case(1, 1, 1, 1), changes.get("digest"))
    assert (entry is not None) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Neg: Shape mismatch", "Clip: Shape mismatch", True),
        ("LSTM: Unsupported activation: Elu", "LSTM: Unsupported activation: Affine", True),
        (COMPILER_ERROR, COMPILER_ERROR.replace("✓", "✗"), True),
        (COMPILER_ERROR, COMPILER_ERROR.replace("no matching overload for", "cannot index type"), False),
        (
            "WGSL does not compile: index … out of bounds",
            "WGSL does not compile: index -… out of bounds",
            True,
        ),
        ("Neg: Unsupported", "Neg: Overflow", False),
    ],
)
def test_signature_key_ignores_what_varies_within_one_bug(first, second, expected):
    assert (get_signature_key(first) == get_signature_key(second)) == expected


@pytest.mark.parametrize(
    ("node_count", "conditions", "expected_reason"),
    [(2, ["X.rank == 3"], "old"), (2, ["optimised"], None), (1, ["X.rank == 3"], None)],
)
def test_error_that_needs_a_graph_is_known_under_any_operator(node_count, conditions, expected_reason):
    def make_chain(op, count):
        nodes = tuple(Node(op, (f"x{index}",), (f"x{index + 1}",)) for index in range(count))
        return Case(op, nodes, {"x0": np.ones(1, np.float32)}, (f"x{count}",), {"": 17})

    known = KnownFailures([make_entry("Neg: cannot reuse a buffer")])
    known.target_name, known.active_reproducers[0] = "ort-webgpu", make_chain("Neg", 2)
    reproducer = Reproducer(make_chain("Abs", node_count), Outcome(Verdict.ERROR), True)
    cause = Cause(
        FailureSignature("Abs", Verdict.ERROR, "Abs: cannot reuse a buffer"), reproducer, conditions
    )
    mark_rediscovery(cause, known, {}, [])
    assert cause.known == expected_reason


@pytest.mark.parametrize("reproducer_op", ["Neg", "Abs"])
@pytest.mark.parametrize("pass_count", [0, 1])
@pytest.mark.parametrize(
    ("condition", "shape", "expected"), [("X.rank == 4", (1, 1, 1, 1), True), ("X.rank == 1", (1,), False)]
)
def test_cause_is_known_if_one_rule_explains_it_and_the_entry(
    condition, shape, expected, pass_count, reproducer_op
):
    """At the entry's rank of 3 and at the cause's rank, `pass_count` of every three cases pass."""
    signature = FailureSignature("Neg", Verdict.ERROR, "bad rank")
    experiment = Experiment(signature, None, ShrinkBudget(), lambda case: False)
    experiment.samples.append(anchor := experiment.make_failing_sample(TracedCase(make_case(*shape))))
    for rank, _, repeat in product(range(5), range(20), range(3)):
        traced, is_failing = (
            TracedCase(make_case(*[1] * rank)),
            rank in (3, len(shape)) and repeat >= pass_count,
        )
        if is_failing and rank == 3:
            experiment.known_samples.append(experiment.make_failing_sample(traced))
        else:
            experiment.samples.append(replace(experiment.make_failing_sample(traced), is_failing=is_failing))
    reproducer = Reproducer(make_case(*shape), Outcome(Verdict.ERROR), True)
    cause = Cause(signature, reproducer, [condition], experiment=experiment, samples=[anchor])
    entry = replace(make_entry("bad rank"), operator=reproducer_op, sibling_operators=["Neg"])
    entry_reproducer = Case.single(reproducer_op, [np.ones((1, 1, 1), np.float32)])
    note = explain_rediscovery(cause, entry, entry_reproducer, None, [])
    assert (note is not None) == expected


@pytest.mark.parametrize(("shape", "expected"), [((1, 4, 4, 3), True), ((1, 3, 4, 4), False)])
def test_conditions_on_axes_describe_the_nhwc_variant_in_the_standard_layout(shape, expected):
    entry = KnownFailure("InstanceNormalization", Verdict.VALUE, "old", ["input.shape[1] == 3"], "", cases={})
    inputs = [np.ones(each, np.float32) for each in (shape, shape[-1:], shape[-1:])]
    case = Case.single("InstanceNormalization", inputs, domain="com.ms.internal.nhwc", opset=17)
    signature = FailureSignature(case.operator, Verdict.VALUE, "")
    assert (match_known_failure(KnownFailures([entry]), signature, case) is not None) == expected


def test_an_nhwc_node_with_its_own_attribute_matches_the_standard_entry_in_a_graph():
    entry = KnownFailure("Conv", Verdict.CRASH, "old", ["X.shape[1] == 3"], "", cases={})
    inputs = [np.ones((1, 4, 3), np.float32), np.ones((2, 3, 1), np.float32)]
    case = Case.single("Conv", inputs, {"activation": "Relu"}, domain="com.ms.internal.nhwc", opset=11)
    graph = replace(case, nodes=(*case.nodes, Node("Neg", ("output_0",), ("y",))), outputs=("y",))
    signature = FailureSignature(case.operator, Verdict.CRASH, "")
    assert match_known_failure(KnownFailures([entry]), signature, graph) is entry


@pytest.mark.parametrize(
    ("value", "actual", "is_entry_overflow", "expected_reason"),
    [
        (np.float16(300), "Infinity", True, "old"),
        (np.float16(300), "Infinity", False, None),
        (np.float16(300), 7.0, True, None),
        (np.float16(3), "NaN", True, None),
        (np.float32(300), "NaN", True, None),
    ],
)
def test_float16_overflow_is_known_if_the_entry_is_one(value, actual, is_entry_overflow, expected_reason):
    entry = KnownFailure("Neg", Verdict.VALUE, "old", ["max(X) > 10000"], "", cases={})
    known = KnownFailures([entry])
    known.active_reproducers[0] = Case.single("Neg", [np.float16([6e4])])
    known.overflow_entries += [entry] * is_entry_overflow
    mismatch = Mismatch("Y", [1, 1], [0, 0], actual, 1.0, 0.1, 60.0, 1, "", None)
    case = Case.single("Neg", [np.full((1, 1), value)])
    reproducer = Reproducer(case, Outcome(Verdict.VALUE, mismatch=mismatch), True)
    cause = Cause(FailureSignature("Neg", Verdict.VALUE, ""), reproducer, ["X.rank == 2"])
    mark_rediscovery(cause, known, {}, [])
    assert cause.known == expected_reason


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["X.dtype != 'float16'", "X.rank > 1"], True),
        (["X.dtype != 'float16'", "X.rank > 2"], False),
        (["X.dtype != 'float16'"], False),
        (["X.dtype == 'int32'", "X.rank > 1"], False),
    ],
)
def test_wrong_values_of_an_entry_are_known_in_float16_too(conditions, expected):
    entry = KnownFailure("Neg", Verdict.VALUE, "old", conditions, "", cases={})
    reproducer = Reproducer(Case.single("Neg", [np.ones((1, 1), np.float16)]), Outcome(Verdict.VALUE), True)
    cause = Cause(FailureSignature("Neg", Verdict.VALUE, ""), reproducer, ["X.size == 1"])
    assert (explain_rediscovery(cause, entry, make_case(2, 2, 2), None, []) is not None) == expected


@pytest.mark.parametrize(
    ("entry_message", "message", "expected"),
    [
        (RACE_MESSAGE, RACE_MESSAGE, True),
        (RACE_MESSAGE, "", False),
        ("", RACE_MESSAGE, False),
        ("", "", False),
    ],
)
def test_only_a_known_race_covers_a_file_case_that_it_does_not_list(entry_message, message, expected):
    entry = KnownFailure("Neg", Verdict.VALUE, "old", [], entry_message, cases={"listed": "a case"})
    signature = FailureSignature("Neg", Verdict.VALUE, message)
    assert (
        match_known_failure(KnownFailures([entry]), signature, make_case(2), "other") is not None
    ) == expected


@pytest.mark.parametrize("operator", ["Neg", "Neg+Transpose"])
@pytest.mark.parametrize(("message", "expected"), [("Neg: bad rank", True), ("Abs: bad rank", False)])
def test_error_is_known_if_the_kernel_of_the_entry_raises_it_for_another_operator(
    operator, message, expected
):
    known = KnownFailures([replace(make_entry("Neg: bad rank"), operator=operator)])
    known.target_name, known.active_reproducers[0] = "ort-webgpu", make_case(1, 1, 1)
    case = Case.single("Abs", [np.ones(1, np.float32)])
    entry = match_known_failure(known, FailureSignature("Abs", Verdict.ERROR, message), case)
    assert (entry is not None) == expected
