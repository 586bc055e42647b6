"""Compares the choice shrinker with Hypothesis's on planted crashes: `python -m benchmarks.shrinking [TARGET]`.

A predicate says whether a case crashes, so the counts are exact. The cost of one crash is measured on TARGET.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import hypothesis
import numpy as np
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes

from conformance.core.case import Case
from conformance.execution.worker import Worker
from conformance.generation.cases import GeneratedCase, generate_case
from conformance.generation.stream import generate_cases
from conformance.operators.registry import Operator, get_operators
from conformance.sampling.choices import choose_simplest
from conformance.sampling.hypothesis_engine import make_settings
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetSpec
from conformance.triage.failing_case import TracedCase
from conformance.triage.features import CaseFeatures
from conformance.triage.shrink_choices import ChoiceShrinker, get_complexity
from conformance.triage.trials import hash_case

type Predicate = Callable[[Case], bool]

_CASES_PER_BUG = 4
_MAX_TRIALS = 400
_MAX_START_SIZE = 25_000
_BUGS = {
    "Add": ["A.shape != B.shape", "A.size > 1", "B.size > 1"],
    "Concat": ["len(inputs) > 2", "min(inputs[*].size) == 0"],
    "Conv": ["max(strides) > 1", "W.shape[1] % 3 == 0"],
    "GroupQueryAttention": ["local_window_size > 0"],
    "MatMul": ["A.rank > 2", "A.shape[-1] % 4 == 3"],
    "Neg": ["X.rank > 2"],
    "ReduceSum": ["data.dtype == 'float16'", "data.size > 23"],
    "Resize": ["mode == 'cubic'", "X.size > 3"],
    "Slice": ["min(steps) < -1"],
    "Softmax": ["input.shape[-1] > 32"],
}


class _BudgetExhausted(BaseException):
    pass


def shrink_with_choices(entry: Operator, start: GeneratedCase, crashes: Predicate) -> None:
    ChoiceShrinker(entry, TracedCase(start.case, entry, start.choices), crashes).shrink(lambda: False)


def shrink_with_hypothesis(entry: Operator, start: GeneratedCase, crashes: Predicate) -> None:
    """Hypothesis has no public way to start from a given case, so this writes it into the example database.

    Like the choice shrinker, it executes only candidates that are simpler than the best so far.
    """
    best, results = start, {tuple(choice.value for choice in start.choices.values()): True}

    @st.composite
    def draw_case(draw: st.DrawFn) -> GeneratedCase:
        return generate_case(entry, lambda option_count, _: draw(st.integers(0, option_count - 1)))

    def is_interesting(generated: GeneratedCase) -> bool:
        nonlocal best
        values = tuple(choice.value for choice in generated.choices.values())
        if values not in results:
            results[values] = get_complexity(generated) < get_complexity(best) and crashes(generated.case)
            best = generated if results[values] else best
        return results[values]

    database = InMemoryExampleDatabase()
    database.save(b"start", choices_to_bytes([*next(iter(results)), 0]))  # an exact match counts as shrunk
    settings = hypothesis.settings(make_settings(5, Phase.reuse, Phase.shrink), database=database)
    hypothesis.find(draw_case(), is_interesting, settings=settings, database_key=b"start")


def has_bug(label: str, case: Case) -> bool:
    features = CaseFeatures(case, label)
    return all(condition in features for condition in _BUGS[label])


def measure_shrinker(shrink: Callable[..., None], entry: Operator, start: GeneratedCase) -> list[float]:
    """Returns the trial count, the crash count, the final input size plus 1, and the CPU seconds."""
    hashes: set[int] = set()
    sizes, start_time = [start.case.size], time.process_time()

    def crashes(case: Case) -> bool:
        if len(hashes) == _MAX_TRIALS:
            raise _BudgetExhausted
        is_crash = hash_case(case) not in hashes and has_bug(entry.label, case)
        hashes.add(hash_case(case))
        sizes.extend([case.size] * is_crash)
        return is_crash

    with suppress(_BudgetExhausted):
        shrink(entry, start, crashes)
    return [len(hashes), len(sizes) - 1, sizes[-1] + 1, time.process_time() - start_time]


def measure_restart_seconds(target: str) -> float:
    case, durations = generate_case(get_operators()["Neg"], choose_simplest).case, []
    with Worker(prepare_target(TargetSpec(target))) as worker:
        for _ in range(6):
            worker.close()
            start_time = time.monotonic()
            worker.evaluate(case)
            durations.append(time.monotonic() - start_time)
    return statistics.median(durations)


def main() -> None:
    starts: list[tuple[Operator, GeneratedCase]] = []
    for label in _BUGS:
        entry = get_operators()[label]
        generated = generate_cases(entry, 0, range(100, 1000))
        failing = (
            each for each in generated if each.case.size < _MAX_START_SIZE and has_bug(label, each.case)
        )
        starts += [(entry, each) for each in islice(failing, _CASES_PER_BUG)]
    print(f"Means over {len(starts)} cases; that of the sizes is geometric.\n")
    print("| Shrinker | Trials | Crashes | Final input elements | CPU seconds |\n|---|---|---|---|---|")
    for shrink in (shrink_with_choices, shrink_with_hypothesis):
        columns: Any = np.array([measure_shrinker(shrink, *start) for start in starts]).T
        trials, crashes, _, seconds = columns.mean(axis=1)
        size = statistics.geometric_mean(columns[2]) - 1
        print(f"| {shrink.__name__} | {trials:.0f} | {crashes:.1f} | {size:.0f} | {seconds:.2f} |")
    for target in sys.argv[1:]:
        print(f"\nRestarting {target} after a crash takes {measure_restart_seconds(target):.2f} s.")


if __name__ == "__main__":
    main()
