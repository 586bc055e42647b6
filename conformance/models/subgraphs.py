"""Searches overlapping windows of the graph for faults that need several nodes or the optimiser.

A window is anomalous if its optimised run fails, or is much further from the CPU than its unoptimised run. That only
guides the search: a subgraph fails if it exceeds the error bounds that are propagated through its nodes.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from conformance.core.case import Case, ShapeDeclaration
from conformance.core.dtypes import FLOAT16, Array, is_float
from conformance.core.errors import ContextLost, UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.models.distances import measure_distance
from conformance.models.graph import Model
from conformance.models.steps import Step, batch_steps, collect_outputs, make_case, run_steps
from conformance.processes.phases import Phase
from conformance.processes.supervisor import ProcessTerminated
from conformance.rounding.formats import EPSILON
from conformance.targets.protocol import Declined

_FIRST_SIZE, _GROWTH_FACTOR, _OVERLAP = 32, 4, 0.3
_MAX_WINDOW_BYTES = 512 << 20
_FAILING_SECONDS = 60  # to minimise one failing window
_ANOMALOUS_SECONDS = 60  # to minimise all windows of a pass that are only anomalous
_CLOSE_ULPS, _MAX_CLOSE_ERROR = 256, 4e-3  # a window within both is not worth a search
_ANOMALOUS_ERROR_RATIO = 8


@dataclass(frozen=True)
class Window:
    steps: Sequence[Step]
    output_keys: Sequence[str]
    declared: ShapeDeclaration

    def make_case(self) -> Case:
        return make_case(self.steps, self.output_keys, optimize=True, declared=self.declared)


def iter_passes(node_count: int) -> Iterator[tuple[int, ShapeDeclaration]]:
    """Window sizes up to the entire graph. Optimisers behave differently where they do not know the shapes."""
    size = _FIRST_SIZE
    while True:
        yield from ((size, "static"), (size, "rankOnly"))
        if size >= node_count:
            return
        size *= _GROWTH_FACTOR


class SubgraphSearch:
    def __init__(self, model: Model, excluded_indices: Collection[int]) -> None:
        self._model, self._excluded_indices = model, set(excluded_indices)
        self.failures: list[tuple[Window, Outcome]] = []
        self.window_count = 0
        self._anomalous_seconds = 0.0

    def iter_windows(self, steps: Iterable[Step], size: int, declared: ShapeDeclaration) -> Iterator[Window]:
        self._anomalous_seconds = _ANOMALOUS_SECONDS
        runnable = (step for step in steps if not (step.skip_reason or step.index in self._excluded_indices))
        return (
            self._make_window(batch, declared)
            for batch in batch_steps(runnable, size, _MAX_WINDOW_BYTES, _OVERLAP)
        )

    def _make_window(self, steps: Sequence[Step], declared: ShapeDeclaration) -> Window:
        indices = {step.index for step in steps}
        read_keys = {key for step in steps for key in step.inputs}.difference(self._model.graph.outputs)
        internal_keys = {
            key for key in read_keys if all(node.index in indices for node in self._model.consumers[key])
        }
        return Window(steps, [key for key in collect_outputs(steps) if key not in internal_keys], declared)

    def examine_window(self, worker: Worker, window: Window) -> None:
        self.window_count += 1
        is_anomalous = partial(_is_anomalous, worker)

        def is_failing(part: Window) -> bool:
            return is_anomalous(part) and _evaluate_window(worker, part).verdict in DIVERGENCES

        while steps := [step for step in window.steps if step.index not in self._excluded_indices]:
            if not is_anomalous(part := self._make_window(steps, window.declared)):
                return
            if len(steps) > _FIRST_SIZE or _evaluate_window(worker, part).verdict not in DIVERGENCES:
                # Error bounds widen with each node, so a smaller part may still exceed them.
                start_time = time.monotonic()
                part = self._minimize_window(part, is_anomalous, self._anomalous_seconds)
                self._anomalous_seconds -= time.monotonic() - start_time
                if _evaluate_window(worker, part).verdict not in DIVERGENCES:
                    return
            part = self._minimize_window(part, is_failing, _FAILING_SECONDS)
            indices = {step.index for step in part.steps}
            outcome = _evaluate_window(worker, part)
            if outcome.verdict in DIVERGENCES and not indices <= self._excluded_indices:
                self.failures.append((part, outcome))
            self._excluded_indices |= indices

    def _minimize_window(self, window: Window, predicate: Callable[[Window], bool], seconds: float) -> Window:
        """Removes ever shorter ranges of steps, as long as `predicate` holds for the rest."""
        deadline, length = time.monotonic() + seconds, len(window.steps) // 2
        while length and time.monotonic() < deadline:
            previous_count = end = len(window.steps)
            while end > 0 and time.monotonic() < deadline:
                start = max(end - length, 0)
                remaining = [*window.steps[:start], *window.steps[end:]]
                if remaining and predicate(smaller := self._make_window(remaining, window.declared)):
                    window = smaller
                end = start
            length = length // 2 or int(len(window.steps) < previous_count)
        return window


def _is_anomalous(worker: Worker, window: Window) -> bool:
    try:
        return bool(worker.call(_compare_runs, window))
    except ProcessTerminated as termination:
        return termination.phase == Phase.TARGET


def _compare_runs(executor: CaseExecutor, window: Window) -> bool:
    expected = collect_outputs(window.steps)
    try:
        optimized = run_steps(
            executor, window.steps, window.output_keys, optimize=True, declared=window.declared
        )
        errors = {key: _measure_error(x, expected[key].read()) for key, x in optimized.items()}
        if max(errors.values()) <= 1:
            return False
        unoptimized = run_steps(
            executor, window.steps, list(expected)
        )  # as outputs, no tensors share a buffer
    except (ContextLost, UserError):
        raise
    except Exception as error:
        return not isinstance(error, Declined)
    return any(
        error > max(1, _ANOMALOUS_ERROR_RATIO * _measure_error(unoptimized[key], expected[key].read()))
        for key, error in errors.items()
    )


def _measure_error(actual: Array, expected: Array) -> float:
    """The largest element error, in units of what counts as close."""
    if actual.dtype != expected.dtype:
        return math.inf
    peak = measure_distance(actual, expected, expected.dtype, expected.dtype == FLOAT16).peak
    if not is_float(expected.dtype):
        return math.inf if peak else 0
    return peak / min(_CLOSE_ULPS * EPSILON[expected.dtype], _MAX_CLOSE_ERROR)


def _evaluate_window(worker: Worker, window: Window) -> Outcome:
    with worker.override_timeout(worker.timeout * (1 + len(window.steps) // _FIRST_SIZE)):
        try:
            return worker.call(_evaluate_case, window)
        except ProcessTerminated as termination:
            return termination.outcome if termination.phase == Phase.TARGET else Outcome(Verdict.INVALID)


def _evaluate_case(executor: CaseExecutor, window: Window) -> Outcome:
    return executor.evaluate(window.make_case())
