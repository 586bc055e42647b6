"""Reruns a reproducer: on the target in a fresh context, and on the CPU provider with its optimiser on."""

from contextlib import suppress
from dataclasses import replace

from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.oracle.cpu import NoOutput, run_cpu_session
from conformance.processes.phases import Phase
from conformance.processes.supervisor import ProcessTerminated
from conformance.triage.failing_case import Reproducer
from conformance.triage.trials import has_same_signature

_MAX_EXPECTED_ELEMENTS = 256


def confirm_failure(worker: Worker, case: Case, original: Outcome) -> Reproducer | None:
    case = add_expected_outputs(worker, case, original)
    worker.reset_context()
    outcome = worker.evaluate(case)
    return Reproducer(case, outcome, True) if has_same_signature(outcome, original) else None


def add_expected_outputs(worker: Worker, case: Case, outcome: Outcome) -> Case:
    """ONNX Runtime's own runner needs expected outputs. A disputed case gets none, since they would decide it."""
    if not case.expected and outcome.verdict not in (Verdict.DISPUTED, Verdict.INVALID):
        with suppress(ProcessTerminated):
            return replace(case, expected=worker.call(_compute_agreed_outputs, case))
    return case


def is_optimizer_failure(worker: Worker, reproducer: Reproducer) -> bool:
    """Returns whether the CPU provider is right without its optimiser, and shares the failure with it."""
    case, verdict = reproducer.case, reproducer.outcome.verdict
    if not case.optimize or verdict not in DIVERGENCES:
        return False
    try:
        if not worker.call(_is_cpu_right, case):
            return False
    except ProcessTerminated:
        return False
    try:
        return bool(worker.call(_classify_optimized_cpu, case) == verdict)
    except ProcessTerminated as termination:
        return termination.outcome.verdict == verdict


def _compute_agreed_outputs(executor: CaseExecutor, case: Case) -> dict[str, Array]:
    groups = executor.compute_references(case).agreement_groups
    if len(groups) != 1 or sum(x.size for x in groups[0].outputs if x) > _MAX_EXPECTED_ELEMENTS:
        return {}
    return {name: x.to_array() for name, x in zip(case.outputs, groups[0].outputs) if x}


def _is_cpu_right(executor: CaseExecutor, case: Case) -> bool:
    references = executor.compute_references(case)
    return not isinstance(references.cpu, NoOutput) and references.cpu_is_right


def _classify_optimized_cpu(executor: CaseExecutor, case: Case) -> Verdict:
    references = executor.compute_references(case)
    executor.on_phase(Phase.CPU, case.size)
    outputs = run_cpu_session(case, optimize=True)
    executor.on_phase(Phase.TESTER, case.size)
    return Verdict.ERROR if isinstance(outputs, NoOutput) else references.classify_outputs(outputs).verdict
