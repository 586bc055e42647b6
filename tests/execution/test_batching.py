"""A target's `run_batch` changes no verdict."""

import numpy as np
import pytest

from conformance import Case, Verdict
from conformance.execution.executor import CaseExecutor
from conformance.targets import open_target
from conformance.targets.protocol import PlacedNode, RunRequest, RunResult, TargetSpec


class NegatingTarget:
    """Computes Neg. It is wrong on inputs of length 3, and `batch_results` overrides its batched results by length."""

    batch_size = 8
    cpu_nodes = ()

    def __init__(self, batch_results=None):
        self.batch_results = batch_results or {}
        self.single_run_lengths = []

    def compute_outputs(self, feeds):
        (x,) = feeds.values()
        return [x if len(x) == 3 else -x]

    def run_batch(self, requests):
        return [
            self.batch_results.get(
                len(request.feeds["input_0"]), RunResult(self.compute_outputs(request.feeds), ())
            )
            for request in requests
        ]

    def load(self, model, *, optimize):
        return self

    def run(self, feeds):
        self.single_run_lengths.append(len(feeds["input_0"]))
        return self.compute_outputs(feeds)

    def close(self):
        pass


def make_case(length, **fields):
    return Case.single("Neg", [np.ones(length, np.float32)], **fields)


def evaluate_batch(target, cases):
    executor = CaseExecutor(target)
    executor.prefetch(cases)
    return [executor.evaluate(case).verdict for case in cases]


def test_only_a_diverging_case_runs_again_alone():
    target = NegatingTarget()
    assert evaluate_batch(target, [make_case(n) for n in (2, 3, 4)]) == ["pass", "value", "pass"]
    assert target.single_run_lengths == [3]


@pytest.mark.parametrize("result", [None, RunResult([np.zeros(2, np.float32)], ())])
def test_a_missing_or_wrong_batched_result_is_not_a_finding(result):
    target = NegatingTarget({2: result})
    assert evaluate_batch(target, [make_case(2), make_case(4)]) == ["pass", "pass"]
    assert target.single_run_lengths == [2]


def test_a_wrong_result_of_an_exact_batch_stands():
    target = NegatingTarget({2: RunResult([np.zeros(2, np.float32)], ())})
    target.has_exact_batches = True
    assert evaluate_batch(target, [make_case(2), make_case(4)]) == ["value", "pass"]


def test_a_wgsl_batch_leaves_out_only_the_request_that_raises():
    gather = Case.single("Gather", [np.float32([1, 2]), np.int64([5])])
    requests = [RunRequest(case.serialized, case.feeds) for case in (make_case(2), gather, make_case(1))]
    first, second, third = open_target(TargetSpec("wgsl")).run_batch(requests)
    assert (first.outputs[0].tolist(), second, third.outputs[0].tolist()) == ([-1, -1], None, [-1])


def test_batched_placement_is_kept():
    target = NegatingTarget({2: RunResult([], [PlacedNode("Neg")])})
    assert evaluate_batch(target, [make_case(2), make_case(4)]) == [Verdict.FALLBACK, Verdict.PASS]


def test_repeated_cases_and_shared_sessions_are_not_batched():
    target = NegatingTarget()
    evaluate_batch(target, [make_case(1), make_case(2, repeats=2), make_case(4), make_case(5), make_case(5)])
    assert target.single_run_lengths == [2, 2, 5, 5]


def test_a_batch_decides_only_the_cases_that_need_no_run_of_their_own():
    target = NegatingTarget()
    executor = CaseExecutor(target)
    cases = [make_case(2), make_case(3), make_case(4, repeats=2), make_case(5)]
    outcomes = executor.evaluate_batch(cases)
    assert {cases.index(case): outcome.verdict for case, outcome in outcomes.items()} == {
        0: "pass",
        3: "pass",
    }
    assert target.single_run_lengths == []
    assert [executor.evaluate(case).verdict for case in cases[1:3]] == ["value", "pass"]
