"""The Hypothesis engine: steering, repeatability, and recovery from a crash."""

import math
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, target

from conformance import Verdict
from conformance.execution.worker import Worker
from conformance.generation.search import search_cases
from conformance.generation.stream import generate_cases
from conformance.operators import interpreter
from conformance.operators.registry import get_operators
from conformance.oracle.comparison import compare_outputs
from conformance.strategies import cases
from conformance.sweeps.batches import MAX_SEARCH_LENGTH, Batch
from conformance.targets import TargetSpec
from conformance.triage.trials import hash_case

MAX_CASE_COUNT = 1000


def evaluate_inaccurate_pool(case):
    """An AveragePool whose relative error grows with its strides and pads, and rarely exceeds the tolerance."""
    if len(case.nodes) > 1 or case.size > 100_000:
        return False, 0
    attributes, (expected,) = case.nodes[0].attributes, interpreter.evaluate_case(case)
    ulps = math.prod(attributes.get("strides", [1])) * (1 + sum(attributes.get("pads", [0]))) / 12
    with np.errstate(all="ignore"):
        actual = (expected.value * (1 + ulps * float(np.finfo(expected.dtype).eps))).astype(expected.dtype)
    outcome = compare_outputs(case.outputs, [actual], [expected])
    return outcome.verdict == Verdict.VALUE, outcome.tolerance_ratio


def count_sampled_cases(entry, seed):
    generated_cases = islice(generate_cases(entry, seed, count()), MAX_CASE_COUNT)
    failing = (n for n, each in enumerate(generated_cases, 1) if evaluate_inaccurate_pool(each.case)[0])
    return next(failing, MAX_CASE_COUNT)


def count_searched_cases(entry, seed):
    for start in range(0, MAX_CASE_COUNT, MAX_SEARCH_LENGTH):
        indices, ratios = range(start, start + MAX_SEARCH_LENGTH), {}
        with closing(search_cases(entry, seed, indices, ratios.__getitem__)) as search:
            for index, generated in zip(indices, search):
                is_failing, ratios[index] = evaluate_inaccurate_pool(generated.case)
                if is_failing:
                    return index + 1
    return MAX_CASE_COUNT


def test_the_steered_search_finds_a_rare_loss_of_accuracy_in_fewer_cases_than_the_sampler():
    entry, seeds = get_operators()["AveragePool"], range(5)
    searched = [count_searched_cases(entry, seed) for seed in seeds]
    sampled = [count_sampled_cases(entry, seed) for seed in seeds]
    print(f"searched {searched}, sampled {sampled}")
    assert max(searched) < MAX_CASE_COUNT
    assert 2 * sum(searched) < sum(sampled)


@pytest.mark.parametrize(("ratio", "awaited_count"), [(0, 3), (0.5, 21)])
def test_a_search_reads_ratios_only_after_an_awaited_case(ratio, awaited_count):
    ratios, pending, awaited_indices = {}, [], []
    for index, generated in enumerate(
        search_cases(get_operators()["Conv"], 0, range(40), ratios.__getitem__)
    ):
        pending.append(index)
        if generated.is_awaited:
            ratios.update(dict.fromkeys(pending, ratio))
            awaited_indices.append(index)
    assert (awaited_indices[0], len(awaited_indices)) == (19, awaited_count)


def test_a_search_resumed_in_new_workers_draws_the_same_cases_and_the_parent_can_rebuild_them():
    def execute(interrupted_indices):
        whole = batch = Batch("Softmax", range(24), seed=3, search_indices=range(24))
        records = []
        with Worker(TargetSpec()) as worker:
            while batch.indices:
                with closing(batch.execute(worker)) as stream:
                    for record in stream:
                        records.append(record)
                        if record.case_index in interrupted_indices:
                            break
                batch = batch.resume_after(records[-1].case_index)
        return records, [whole.get_case(index).case for index in whole.indices]

    (records, rebuilt), (resumed_records, resumed) = execute(()), execute((5, 17))
    assert any(record.tolerance_ratio > 0 for record in records)
    assert records == resumed_records
    assert list(map(hash_case, rebuilt)) == list(map(hash_case, resumed))
    assert [case.size for case in rebuilt] == [record.size for record in records]
    assert len(set(map(hash_case, rebuilt))) > 20


def test_hypothesis_can_target_a_strategys_choices():
    def get_mean_rank(is_targeted):
        ranks = []

        @settings(
            max_examples=150,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=HealthCheck,
        )
        @given(cases("Neg"))
        def record_rank(case):
            ranks.append(max(x.ndim for x in case.inputs.values()))
            if is_targeted:
                target(ranks[-1])

        record_rank()
        return np.mean(ranks[-50:])

    assert get_mean_rank(is_targeted=True) > get_mean_rank(is_targeted=False)
