from dataclasses import replace

import numpy as np
import pytest
from classifying import as_float32, classify

from conformance import Case, Verdict
from conformance.core.tensor_specs import TensorSpec
from conformance.oracle.cpu import NoOutput


def with_expected(case, output):
    return replace(case, expected={"output_0": output})


ADD = Case.single("Add", [as_float32([1, 2]), as_float32([0.25, 1 / 3])])
SUM = as_float32([1.25, 2 + 1 / 3])


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        (SUM, Verdict.PASS),
        (
            as_float32([1.25, np.nextafter(SUM[1], as_float32(3))]),
            Verdict.PASS,
        ),  # rounded up rather than to nearest
        (SUM * as_float32(1 + 1e-6), Verdict.VALUE),
        (as_float32([1.25, np.nan]), Verdict.VALUE),
        (-SUM, Verdict.VALUE),
        (SUM[None], Verdict.SHAPE),
        (SUM.astype(np.float16), Verdict.DTYPE),
    ],
)
def test_verdicts(output, verdict):
    assert classify(ADD, output).verdict == verdict


def test_integers_and_movement_are_exact():
    big = np.array([2**62], np.int64)
    assert classify(Case.single("Add", [big, np.array([1])]), big).verdict == Verdict.VALUE
    x = as_float32([0.1])
    assert classify(Case.single("Identity", [x]), np.nextafter(x, as_float32(1))).verdict == Verdict.VALUE


def test_only_elements_that_depend_on_nan_are_indeterminate():
    case = Case.single("Mul", [as_float32([np.nan, 3]), as_float32(2)])
    assert classify(case, as_float32([0, 6])).verdict == Verdict.INDETERMINATE
    assert classify(case, as_float32([0, 7])).verdict == Verdict.VALUE


def test_a_finite_mean_must_be_finite_but_an_overflowing_sum_need_not():
    x = [np.array([40000, 40000], np.float16)]
    assert classify(Case.single("ReduceMean", x), np.array([np.inf], np.float16)).verdict == Verdict.VALUE
    assert (
        classify(Case.single("ReduceSum", x), np.array([65504], np.float16)).verdict == Verdict.INDETERMINATE
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_long_product_may_be_summed_in_any_order_but_not_lose_its_tail(dtype):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(dtype) for shape in [(8, 1536), (1536, 8)])
    terms = a.astype(np.float32)[:, :, None] * b.astype(np.float32)
    case = Case.single("MatMul", [a, b])
    assert classify(case, terms.cumsum(1)[:, -1].astype(dtype)).verdict == Verdict.PASS
    dropped_count = 1 if dtype == np.float32 else 64
    assert classify(case, terms[:, :-dropped_count].sum(1).astype(dtype)).verdict == Verdict.VALUE


def test_a_tie_is_disputed_unless_the_target_matches_neither():
    assert classify(ADD, SUM, cpu=[SUM + 1]).verdict == Verdict.DISPUTED
    assert classify(ADD, SUM + 1, cpu=[SUM + 1]).verdict == Verdict.DISPUTED
    assert classify(ADD, SUM + 2, cpu=[SUM + 1]).verdict == Verdict.VALUE


def test_expected_outputs_break_a_tie():
    assert classify(with_expected(ADD, SUM), SUM + 1, cpu=[SUM + 1]).verdict == Verdict.VALUE
    assert classify(with_expected(ADD, SUM + 1), SUM + 1, cpu=[SUM + 1]).verdict == Verdict.PASS


def test_expected_outputs_may_be_rounded_and_do_not_loosen_the_tolerance():
    case = with_expected(ADD, as_float32([1.25, 2.33]))
    assert classify(case, SUM).verdict == Verdict.PASS
    assert classify(case, as_float32([1.25, 2.33])).verdict == Verdict.VALUE


def test_outvoted_outputs_make_the_case_invalid():
    outcome = classify(with_expected(ADD, as_float32([1.25, 2.4])), SUM)
    assert outcome.verdict == Verdict.INVALID
    assert "written as 2.4" in outcome.message


def test_the_specification_suffices_and_a_case_without_references_is_invalid():
    assert classify(ADD, SUM + 1, cpu=NoOutput("no kernel")).verdict == Verdict.VALUE
    assert (
        classify(Case.single("Add", [as_float32([1, 2]), as_float32([1, 2, 3])])).verdict == Verdict.INVALID
    )


@pytest.mark.parametrize(
    ("index", "value", "pattern"),
    [
        (np.s_[-1, -3:], 0.5, "the last 3"),
        (np.s_[1], 0.5, "one row"),
        (np.s_[:, 2], 0, "one column: zeros"),
        (np.s_[:], 0, "all zeros"),
    ],
)
def test_the_pattern_of_wrong_elements(index, value, pattern):
    x = np.arange(1, 21, dtype=np.float32).reshape(4, 5)
    output = x.copy()
    output[index] = value
    assert classify(Case.single("Identity", [x]), output).mismatch.pattern == pattern


def test_a_power_of_zero_has_only_a_rounding_tolerance():
    case = Case.single("Pow", [as_float32([0, 0, 0]), as_float32([0.41, 0.01, 2])])
    assert classify(case, as_float32([2e-16, 0, 0])).verdict == Verdict.PASS
    assert classify(case, as_float32([0, 0.41, 0])).verdict == Verdict.VALUE
    assert classify(case, as_float32([0, 0, 2e-16])).verdict == Verdict.VALUE


def test_a_large_periodic_case_is_checked_in_every_period():
    spec = TensorSpec("uniform", -3, 3, period=101)
    case = Case.single(
        "Tanh", [spec.make_tensor([300, 101], np.dtype("float32"))], tensor_specs={"input_0": spec}
    )
    output = np.tanh(case.inputs["input_0"]) + np.float32(5e-6)
    assert classify(case, output).verdict == Verdict.PASS
    assert classify(case, output + np.float32(1e-4)).verdict == Verdict.VALUE
    output[-1, -1] += 1e-4
    assert classify(case, output).mismatch.index == [299, 100]
