"""Finds generated cases that resemble a case from a file, so that experiments can vary it through choices.

An edit cannot add an attribute or keep related inputs consistent, so edits alone leave most quantities untested.
"""

import math
import re
from collections import Counter
from heapq import nlargest
from random import Random
from typing import Any

from conformance.core.case import Case
from conformance.core.conditions import Quantities
from conformance.generation.cases import GENERATOR_KEY, SCALE_KEY
from conformance.operators.registry import Operator
from conformance.sampling.choices import Choice, Choices
from conformance.sampling.draw import Scale
from conformance.triage.failing_case import TracedCase
from conformance.triage.quantities import compute_quantities
from conformance.triage.variants import draw_fresh_case

_POPULATION_SIZE, _PASS_COUNT, _MAX_OPTION_COUNT = 60, 3, 8
_SUBJECT = re.compile(r"(?:\w+\()*(\w*(?:\.dtype|\.rank)?)")  # `pads` in `min(pads)`
_RESULT_COUNT = 12


def list_similar_cases(entry: Operator, case: Case, random: Random) -> list[TracedCase]:
    """Moves one choice at a time toward the quantities of `case`. The most similar case comes first."""
    target = compute_quantities(case, with_outputs=False)
    cases: dict[tuple[int, ...], tuple[TracedCase, Quantities]] = {}

    def add_case(choices: Choices) -> tuple[int, ...]:
        traced = draw_fresh_case(entry, random, {**choices, GENERATOR_KEY: Choice(0, 1)})
        key = tuple(choice.value for choice in traced.choices.values() if not choice.is_seed)
        if key not in cases:
            is_single = len(traced.case.nodes) == 1
            cases[key] = traced, compute_quantities(traced.case, with_outputs=False) if is_single else {}
        return key

    for _ in range(_POPULATION_SIZE):
        add_case({SCALE_KEY: Choice(random.choice((Scale.SMALL, Scale.SMALL, Scale.TILED)), len(Scale))})
    # A value that few generated cases have survived shrinking for a reason.
    counts = Counter(name for _, each in cases.values() for name in target if each.get(name) == target[name])
    weights = {name: math.log((len(cases) + 2) / (counts[name] + 1)) ** 2 for name in target}
    subjects = {name: _SUBJECT.findall(name)[0] for name in target}
    subject_counts = Counter(subjects.values())  # the quantities of one subject are correlated
    weights = {name: weights[name] / subject_counts[subjects[name]] for name in target}

    def compute_score(key: tuple[int, ...]) -> float:
        return sum(weights[name] * _compare(target[name], cases[key][1].get(name)) for name in target)

    scores = {key: compute_score(key) for key in cases}
    best = max(scores, key=scores.__getitem__)
    for _ in range(_PASS_COUNT):
        previous = best
        for name, choice in cases[best][0].choices.items():
            is_fixed = choice.is_seed or name in (GENERATOR_KEY, SCALE_KEY)
            for value in range(0 if is_fixed else min(choice.option_count, _MAX_OPTION_COUNT)):
                key = add_case({**cases[best][0].choices, name: choice._replace(value=value)})
                scores[key] = compute_score(key)
                best = max(best, key, key=scores.__getitem__)
        if best == previous:
            break
    return [cases[key][0] for key in nlargest(_RESULT_COUNT, scores, scores.__getitem__)]


def _compare(a: Any, b: Any) -> float:
    """Returns 1 for equal values, and up to a half for numbers of the same sign."""
    if a == b:
        return 1
    are_comparable = isinstance(a, int | float) and isinstance(b, int | float) and 0 < a * b < math.inf
    return 0.5 / (1 + abs(math.log(abs(a)) - math.log(abs(b)))) if are_comparable else 0
