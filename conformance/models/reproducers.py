"""Shrinks failing steps to a case with random data, which the user can publish."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.casefile.writer import MAX_LISTED_ELEMENTS_WITH_SPEC
from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.models.random_data import iter_random_variants, list_data_names, randomize_inputs
from conformance.models.steps import Step, make_case
from conformance.triage.failing_case import FailingCase, Reproducer, TracedCase
from conformance.triage.minimization import minimize_failure
from conformance.triage.trials import ShrinkBudget, ShrinkTrials

_SECOND_BUDGET = ShrinkBudget(trials=40)
_MAX_DRAW_COST = 200


def make_failing_case(case: Case, outcome: Outcome, history: Sequence[Step] = ()) -> FailingCase:
    """`history` holds the steps that may have left state in the target. They are replayed with random data."""

    def load_history() -> list[TracedCase]:
        cases = ((step, make_case([step])) for step in history)
        return [TracedCase(_randomize_all(each, list_data_names([step], each))) for step, each in cases]

    return FailingCase(case, outcome, load_history=load_history)


def shrink_steps(
    worker: Worker,
    budget: ShrinkBudget,
    steps: Sequence[Step],
    case: Case,
    outcome: Outcome,
    history: Sequence[Step],
) -> Reproducer:
    """`case` was made from `steps`. The result's case has `real_data` if random data does not show the fault."""

    def randomize(case: Case, names: Sequence[str]) -> tuple[Case, list[str]]:
        trials = ShrinkTrials(worker, outcome, _MAX_DRAW_COST)
        with worker.reduce_timeout(outcome.verdict == Verdict.HANG):
            return randomize_inputs(case, names, trials.fails) if names else (case, [])

    data_names = list_data_names(steps, case)
    randomized, real_names = randomize(case, data_names)
    if real_names and real_names == data_names and not ShrinkTrials(worker, outcome, 1).fails(case):
        randomized, real_names = _randomize_all(case, data_names), []  # the history may be the cause
    reproducer = minimize_failure(worker, budget, make_failing_case(randomized, outcome, history))
    # Random data is likelier to fail in a small case, and a large tensor without a spec would make a large file.
    shrunk = reproducer.case
    if real_names:  # shrinking may rename inputs and derive new ones, so only specs and parameters are safe
        real_names = [
            name
            for name, x in shrunk.inputs.items()
            if x.size
            and name not in shrunk.tensor_specs
            and not _is_same_parameter(name, x, case, data_names)
        ]
    large_names = [
        name
        for name, x in shrunk.inputs.items()
        if x.size > MAX_LISTED_ELEMENTS_WITH_SPEC and name not in shrunk.tensor_specs
    ]
    if reproducer.confirmed and (names := list(dict.fromkeys([*real_names, *large_names]))):
        redrawn, kept_names = randomize(shrunk, names)
        if kept_names != names:
            second = minimize_failure(worker, _SECOND_BUDGET, make_failing_case(redrawn, outcome, history))
            if second.confirmed:
                reproducer, real_names = second, [name for name in real_names if name in kept_names]
    case = replace(reproducer.case, real_data=bool(real_names))
    # The outcome of an unconfirmed reproducer is the original's, whose mismatch shows real values.
    outcome = reproducer.outcome if reproducer.confirmed else replace(reproducer.outcome, mismatch=None)
    return replace(reproducer, case=case, outcome=outcome)


def _randomize_all(case: Case, names: Sequence[str]) -> Case:
    return replace(next(iter_random_variants(case, names)), real_data=False)


def _is_same_parameter(name: str, array: Array, original: Case, data_names: Sequence[str]) -> bool:
    parameter = None if name in data_names else original.inputs.get(name)
    return parameter is not None and array.dtype == parameter.dtype and array.size <= parameter.size
