"""Runs one suite on one mutant, in a worker, until a case detects it."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.mutation.builds import Build, CompileError, get_original_build
from benchmarks.mutation.mutants import Mutant
from benchmarks.mutation.suites import (
    BUNDLED_CASES,
    DEFAULT_RUN,
    Chunk,
    Example,
    get_example,
    list_fixed_chunks,
)
from benchmarks.mutation.traces import get_line_ids, hash_outputs, load_trace
from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.verdicts import DIVERGENCES
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.oracle.cpu import NoOutput
from conformance.processes.phases import Phase
from conformance.processes.supervisor import ProcessTerminated

_LARGE_CASE_SIZE = 50_000  # input elements
_MAX_MEMORY_BYTES = 8 << 30  # limits the allocations of a mutant with a wrong size


@dataclass
class Result:
    detection: str = ""  # the verdict and the case name; empty if the mutant survives
    compile_error: str = ""
    case_count: int = 0  # cases that cover the edit
    changed_count: int = 0  # cases whose outputs differ in any bit
    changed_value_count: int = 0  # cases that differ in an element that the specification determines
    tolerance_ratio: float = 0  # the maximum over the changed cases
    original_tolerance_ratio: float = 0


@dataclass(frozen=True)
class Trial:
    mutant: Mutant
    suite: str
    directory: Path  # the trace cache
    chunks: Sequence[Chunk] = ()  # of generated cases
    examples: int = 0  # for each operator
    cpu_crash_cases: set[str] = field(default_factory=set)

    def run(self, worker: Worker) -> Result:
        while True:
            last_item: Any = ""
            try:
                for item in worker.stream(_run_cases, self):
                    last_item = item
                return last_item
            except ProcessTerminated as termination:
                if termination.phase == Phase.TARGET:
                    return Result(
                        detection=f"{termination.outcome.verdict}: {termination.outcome.message[:80]}"
                    )
                if termination.phase != Phase.CPU or last_item in self.cpu_crash_cases:
                    raise
                self.cpu_crash_cases.add(last_item)

    def iter_covering_examples(self, executor: CaseExecutor) -> Iterator[tuple[Example, int]]:
        """Yields each example that covers the edit, with the hash of its original outputs.

        A small generated case usually detects a mutant, so those come first.
        """
        line_ids, labels = (
            get_line_ids(self.mutant.file, self.mutant.statement_lines),
            {chunk.source for chunk in self.chunks},
        )
        fixed = list_fixed_chunks(BUNDLED_CASES if self.suite == DEFAULT_RUN else self.suite, self.directory)
        deferred = []
        for chunk in [*self.chunks[: len(labels)], *fixed, *self.chunks[len(labels) :]]:
            executor.on_phase(Phase.TESTER, 0)
            trace = load_trace(get_original_build(executor.target), chunk, self.directory)
            for index in trace.get_covering_indices(line_ids):
                if chunk.source in labels and chunk.start + index >= self.examples:
                    break
                example = get_example(chunk, index, self.directory)
                if chunk.source == BUNDLED_CASES and labels.isdisjoint(example.case.operator.split("+")):
                    continue
                if example.case and example.case.size > _LARGE_CASE_SIZE:
                    deferred.append((chunk, index, trace.digests[index]))
                else:
                    yield example, trace.digests[index]
        yield from ((get_example(chunk, index, self.directory), digest) for chunk, index, digest in deferred)


def _run_cases(executor: CaseExecutor, trial: Trial) -> Iterator[str | Result]:
    """Yields each case's name before its CPU reference runs, so that a crash can be attributed; then the result."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    result, original = Result(), get_original_build(executor.target)
    try:
        mutated = Build(executor.target, trial.mutant)
        for example, original_hash in trial.iter_covering_examples(executor):
            executor.on_phase(Phase.TARGET, example.case.size * example.case.repeats if example.case else 0)
            outputs = mutated.run(example)
            executor.on_phase(Phase.TESTER, 0)
            result.case_count += 1
            if hash_outputs(outputs) == original_hash:
                continue
            result.changed_count += 1
            original_outputs = original.run(example)
            if trial.suite == DEFAULT_RUN:
                yield example.name
                cpu = example.name not in trial.cpu_crash_cases
                may_diverge = _measure_change(executor, example.case, cpu, outputs, original_outputs, result)
                verdict = may_diverge and _get_new_divergence(executor, mutated, example.case, cpu)
            else:
                verdict = not example.accepts(outputs) and example.accepts(original_outputs) and "fails"
            if verdict:
                result.detection = f"{verdict}: {example.name}"
                break
        mutated.release_pipelines()
    except CompileError as error:
        result = replace(result, compile_error=str(error))
    yield result


def _measure_change(
    executor: CaseExecutor,
    case: Case,
    cpu: bool,
    outputs: Sequence[Array] | Exception,
    original_outputs: Sequence[Array] | Exception,
    result: Result,
) -> bool:
    """Records the size of the change in `result`. Returns whether `outputs` may be a divergence."""
    references = executor.compute_references(case, cpu=cpu)
    if references.get_rejection():
        return False
    if (
        isinstance(outputs, Exception)
        or (outcome := references.classify_outputs(outputs)).verdict in DIVERGENCES
    ):
        result.changed_value_count += 1
        return True
    if isinstance(original_outputs, Exception) or isinstance(references.specification_outputs, NoOutput):
        result.changed_value_count += 1
        return False
    result.changed_value_count += any(
        not new.shape == old.shape == bounds.shape or ((new != old) & np.isfinite(bounds.error)).any()
        for new, old, bounds in zip(outputs, original_outputs, references.specification_outputs)
    )
    original_ratio = references.classify_outputs(original_outputs).tolerance_ratio
    result.tolerance_ratio = max(result.tolerance_ratio, outcome.tolerance_ratio)
    result.original_tolerance_ratio = max(result.original_tolerance_ratio, original_ratio)
    return False


def _get_new_divergence(executor: CaseExecutor, mutated: Build, case: Case, cpu: bool) -> str:
    """Returns the mutant's verdict if it diverges and the original does not, else an empty string."""
    with mutated.activate():
        verdict = executor.evaluate(case, cpu).verdict
        executor.close_session()
    is_new = verdict in DIVERGENCES and executor.evaluate(case, cpu).verdict not in DIVERGENCES
    executor.close_session()
    return verdict if is_new else ""
