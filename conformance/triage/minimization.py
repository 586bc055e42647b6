"""Reduces one failing case to a minimal reproducer that fails again in a fresh context."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from conformance.core.case import Case
from conformance.core.dtypes import FLOATS
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.execution.worker import Worker
from conformance.generation.stale_memory import make_mask_case
from conformance.operators.registry import get_families
from conformance.reports.model import InputClass
from conformance.reports.ranking import classify_inputs
from conformance.triage.confirmation import add_expected_outputs, confirm_failure
from conformance.triage.failing_case import FailingCase, Reproducer, TracedCase
from conformance.triage.shrink_choices import ChoiceShrinker
from conformance.triage.shrink_structure import DOMAIN_PRESERVING_EDITS, remove_nodes, shrink_structure
from conformance.triage.trials import ShrinkBudget, ShrinkTrials, has_same_signature

_RACE_REPEATS = 25
_REPLAYS_TO_BISECT = 8  # bisecting a long history may cost this many times as much as finding it
_HISTORY_BUDGET_SHARE = 0.25  # for shrinking each case that remains in a history
_MAX_SHRUNK_HISTORY_LENGTH = 3
_RECENT_CASE_COUNT = 32  # this many are tried as the history before all earlier cases are
# A much larger case dominates a replay's time, and its pooled buffers are of other sizes.
_MAX_REPLAYED_SIZE, _REPLAYED_SIZE_FACTOR = 500_000, 16
_EDIT_BUDGET_SHARE = 0.25  # added for editing a case after its choices are shrunk


def minimize_failure(
    worker: Worker,
    budget: ShrinkBudget,
    failing: FailingCase,
    is_excluded: Callable[[Case], bool] = lambda case: False,
) -> Reproducer:
    """Shrinking avoids the cases for which `is_excluded` holds, such as those that trigger another bug."""
    original, outcome = failing.case, failing.outcome
    is_race = outcome.message.startswith(RACE_MESSAGE)
    get_input_class = lru_cache(maxsize=2)(classify_inputs)  # of the current case and the last candidate

    def repeat_race(case: Case) -> Case:
        return replace(case, repeats=_RACE_REPEATS) if is_race else case

    def is_rejected(case: Case) -> bool:
        """Ranking and known failures take a reproducer's unusual inputs to be necessary."""
        current = trials.failing[-1] if trials.failing else original
        is_unusual = get_input_class(current) == InputClass.ORDINARY != get_input_class(case)
        return is_unusual or (needs_history and not case.history) or is_excluded(case)

    def confirm_case(case: Case) -> Reproducer | None:
        """A case that fails without the history which `original` needs has shrunk into another bug."""
        if needs_history and not is_stateful(worker, FailingCase(case, outcome)):
            return None
        return confirm_failure(worker, case, outcome)

    needs_history = budget.confirm and bool(original.history) and is_stateful(worker, failing)
    # A generator offers small candidates too. Edits of a huge case may all be large.
    is_generated = failing.entry is not None
    trials = ShrinkTrials(
        worker, outcome, budget.trials, never_overspends=is_generated, is_excluded=is_rejected
    )
    with worker.reduce_timeout(outcome.verdict == Verdict.HANG):
        generated = _shrink_generated(failing.traced, trials, repeat_race)
        trials.remaining = max(trials.remaining, 0) + _EDIT_BUDGET_SHARE * budget.trials
        edits = DOMAIN_PRESERVING_EDITS if generated.is_specification_case else None
        shrink_structure(generated.case, trials, edits, repeat_race)
    steps = [original := repeat_race(original), *trials.failing]
    if not budget.confirm:
        return Reproducer(add_expected_outputs(worker, steps[-1], outcome), outcome, None)
    if reproducer := confirm_case(steps[-1]):
        return replace(reproducer, generated=generated, trials=trials.results)
    if len(steps) > 1 and (reproducer := confirm_failure(worker, original, outcome)):
        return _find_last_confirmed(steps[:-1], reproducer, confirm_case)
    return (
        (None if is_race else _minimize_with_history(worker, failing, budget))
        or confirm_failure(worker, replace(original, repeats=_RACE_REPEATS), outcome)
        or Reproducer(original, outcome, False)
    )


def isolate_nodes(worker: Worker, budget: ShrinkBudget, failing: FailingCase) -> Case:
    """Returns the smallest subgraph of a failing graph that still fails."""
    trials = ShrinkTrials(worker, failing.outcome, budget.trials)
    with worker.reduce_timeout(failing.outcome.verdict == Verdict.HANG):
        return shrink_structure(failing.case, trials, [remove_nodes])


def is_stateful(worker: Worker, failing: FailingCase) -> bool:
    """Returns whether the case passes in a fresh context, without its own history."""
    worker.reset_context()
    return not has_same_signature(worker.evaluate(replace(failing.case, history=())), failing.outcome)


def _shrink_generated(traced: TracedCase, trials: ShrinkTrials, embed: Callable[[Case], Case]) -> TracedCase:
    if traced.entry is None:
        return traced
    shrinker = ChoiceShrinker(traced.entry, traced, lambda case: trials.fails(embed(case)))
    return shrinker.shrink(lambda: trials.is_exhausted)


def _find_last_confirmed(
    steps: Sequence[Case], best: Reproducer, confirm_case: Callable[[Case], Reproducer | None]
) -> Reproducer:
    """Bisects shrink `steps` whose later members fail only after the candidates that ran before them."""
    low, high = 0, len(steps)
    while high - low > 1:
        middle = (low + high) // 2
        reproducer = confirm_case(steps[middle])
        low, high, best = (middle, high, reproducer) if reproducer else (low, middle, best)
    return best


def _get_op_types(case: Case) -> set[str]:
    return {node.op for node in case.nodes}


def _minimize_list[Item](items: list[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Delta debugging: removes ever shorter slices of `items` while the remainder fails."""
    step = (len(items) + 1) // 2
    while len(items) > 1 and step:
        candidates = (items[:start] + items[start + step :] for start in range(0, len(items), step))
        shorter = next(filter(fails, candidates), None)
        items, step = (shorter, min(step, (len(shorter) + 1) // 2)) if shorter else (items, step // 2)
    return items


def _prepend_history(history: Sequence[TracedCase], case: Case) -> Case:
    return replace(case, history=(*(traced.case for traced in history), *case.history))


def _make_mask_history(case: Case) -> list[TracedCase]:
    """Replaying the real history may not leave the same values in the same buffers."""
    dtypes = [x.dtype for x in case.inputs.values() if x.dtype in FLOATS]
    return [TracedCase(make_mask_case(case.inputs.values(), dtype)) for dtype in dtypes[:1]]


def _minimize_with_history(worker: Worker, failing: FailingCase, budget: ShrinkBudget) -> Reproducer | None:
    history, case = list(failing.load_history()), failing.case
    max_size = max(_MAX_REPLAYED_SIZE, _REPLAYED_SIZE_FACTOR * case.size)
    earlier = [traced for traced in history if traced.case.size <= max_size]
    trials = ShrinkTrials(worker, failing.outcome, math.inf, resets_context=True)
    same_op, same_family = (
        [traced for traced in earlier if get_keys(traced.case) & get_keys(case)]
        for get_keys in (_get_op_types, get_families)
    )
    recent = slice(-_RECENT_CASE_COUNT, None)
    masks = [] if failing.outcome.is_finite else _make_mask_history(case)
    candidates = (masks, history[-1:], same_op[recent], same_op, earlier[recent], same_family, earlier)
    histories = (each for each in candidates if 0 < len(each) <= budget.max_history_length)
    found = next((each for each in histories if trials.fails(_prepend_history(each, case))), None)
    if found is None:
        return None
    trials.remaining = _REPLAYS_TO_BISECT * trials.total_cost
    history = _minimize_list(found, lambda part: trials.fails(_prepend_history(part, case)))
    trials.remaining = _HISTORY_BUDGET_SHARE * budget.trials
    case = _shrink_generated(failing.traced, trials, lambda last: _prepend_history(history, last)).case
    for index, traced in enumerate(history[:_MAX_SHRUNK_HISTORY_LENGTH]):
        trials.remaining = max(trials.remaining, 0) + _HISTORY_BUDGET_SHARE * budget.trials

        def embed(candidate: Case, index: int = index) -> Case:
            return _prepend_history([*history[:index], TracedCase(candidate), *history[index + 1 :]], case)

        history[index] = shrunk = _shrink_generated(traced, trials, embed)
        if not shrunk.is_specification_case:
            history[index] = TracedCase(shrink_structure(shrunk.case, trials, embed=embed))
    return confirm_failure(worker, _prepend_history(history, case), failing.outcome)
