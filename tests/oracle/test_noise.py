"""The whole-tensor test rejects errors of 4% in long float16 sums, and accepts correct kernels."""

import numpy as np
import pytest
from classifying import classify

from conformance import Case, Verdict
from conformance.oracle.cpu import run_on_cpu


def draw_float16(*shape, seed=0, low=None):
    random = np.random.default_rng([seed, *shape])
    return (random.normal(size=shape) if low is None else random.uniform(low, 1, shape)).astype(np.float16)


def make_matmul(depth, rows=8, columns=8, **options):
    return Case.single(
        "MatMul", [draw_float16(rows, depth, **options), draw_float16(depth, columns, **options)]
    )


def get_scaled_output(case, factor):
    return (run_on_cpu(case)[0].astype(float) * factor).astype(np.float16)


def accumulate_in_float16(case):
    a, b = case.inputs.values()
    return (a[:, :, None] * b).cumsum(1)[:, -1]


@pytest.mark.parametrize("factor", [0.96, 1.04, 1.15])
@pytest.mark.parametrize("low", [None, 0])
@pytest.mark.parametrize("depth", [768, 4096, 32768])
def test_a_biased_product_fails(depth, low, factor):
    case = make_matmul(depth, low=low)
    assert classify(case, get_scaled_output(case, factor)).verdict == Verdict.VALUE


@pytest.mark.parametrize("depth", [768, 4096, 16384])
def test_a_noisy_product_fails(depth):
    case = make_matmul(depth, 48, 48)
    outcome = classify(case, get_scaled_output(case, 1 + 0.04 * np.sign(draw_float16(48, 48))))
    assert outcome.verdict == Verdict.VALUE
    assert outcome.mismatch.wrong > 0


@pytest.mark.parametrize(
    "case",
    [
        Case.single("Gemm", [draw_float16(8, 4096), draw_float16(4096, 8), draw_float16(8)]),
        Case.single("Conv", [draw_float16(1, 128, 6, 6), draw_float16(8, 128, 3, 3)]),
        Case.single("ConvTranspose", [draw_float16(1, 1024, 3, 3), draw_float16(1024, 4, 2, 2)]),
        Case.single("ReduceMean", [draw_float16(64, 4096), np.int64([1])]),
    ],
    ids=lambda case: case.name,
)
def test_other_long_sums_are_tested_too(case):
    assert classify(case, get_scaled_output(case, 1.002)).verdict == Verdict.PASS
    assert classify(case, get_scaled_output(case, 1.04)).verdict == Verdict.VALUE


@pytest.mark.parametrize("depth", [64, 768, 4096, 14336])
@pytest.mark.parametrize("size", [1, 3, 12])
def test_a_float16_accumulator_passes(depth, size):
    for seed in range(12 // size):
        case = make_matmul(depth, size, size, seed=seed)
        assert classify(case, accumulate_in_float16(case)).verdict == Verdict.PASS


def test_equal_elements_count_as_one_sample():
    for seed in range(4):
        a, b = draw_float16(1, 4096, seed=seed).repeat(16, 0), draw_float16(4096, 1, seed=seed).repeat(16, 1)
        case = Case.single("MatMul", [a, b])
        assert classify(case, accumulate_in_float16(case)).verdict == Verdict.PASS


def test_subnormal_attention_weights_may_be_flushed_but_hide_no_bias():
    weights = np.exp(1.5 * draw_float16(16, 2048).astype(float))
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float16)
    is_subnormal, values = weights < np.finfo(np.float16).tiny, draw_float16(2048, 16)
    assert is_subnormal.mean() > 0.2
    case = Case.single("MatMul", [weights, values])
    flushed = Case.single("MatMul", [np.where(is_subnormal, 0, weights), values])
    assert classify(case, get_scaled_output(flushed, 1)).verdict == Verdict.PASS
    assert classify(case, get_scaled_output(case, 1.15)).verdict == Verdict.VALUE
