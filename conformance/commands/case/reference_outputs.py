"""Computes a case's reference outputs in a worker process, since the CPU reference can crash."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.casefile.errors import ValidationError
from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.outcome import Outcome
from conformance.core.verdicts import Verdict
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.operators.registry import get_operators
from conformance.oracle.comparison import compare_outputs
from conformance.oracle.cpu import NoOutput, find_known_cpu_fault
from conformance.oracle.references import CPU, SPECIFICATION, References
from conformance.processes.supervisor import ProcessTerminated

_BATCH_SIZE = 256


@dataclass(frozen=True)
class ReferenceOutputs:
    """The outputs of the largest agreement group."""

    outputs: dict[str, Array]
    tolerances: dict[str, Array]  # for each element; infinite where any value is accepted
    disagreement: str  # how the specification and the CPU disagree, if they do
    warning: str  # why only one of the two has outputs, if so


class ReferenceWorker(Worker):
    def __init__(self) -> None:
        super().__init__(None)

    def compute_outputs(self, case: Case) -> ReferenceOutputs:
        """Raises a `ValidationError` if the case is invalid, or no majority agrees on its outputs."""
        (result,) = self.iter_outputs([case])
        if isinstance(result, str):
            raise ValidationError(result)
        return result

    def iter_outputs(self, cases: Sequence[Case]) -> Iterator[ReferenceOutputs | str]:
        """Yields the outputs of each case, or the reason that it has none.

        It sends cases in batches: on a busy machine, a round trip takes longer than a small case does.
        """
        index = 0
        while index < len(cases):
            try:
                for result in self.stream(_iter_outputs, cases[index : index + _BATCH_SIZE]):
                    index += 1
                    yield result
            except ProcessTerminated as termination:
                if index < len(cases):
                    index += 1
                    yield f"a reference crashed on this case: {termination}"


def _iter_outputs(executor: CaseExecutor, cases: Sequence[Case]) -> Iterator[ReferenceOutputs | str]:
    for case in cases:
        yield _compute_outputs(executor, case)


def _compute_outputs(executor: CaseExecutor, case: Case) -> ReferenceOutputs | str:
    references = executor.compute_references(case)
    if rejection := references.get_rejection():
        return rejection.message
    majority, *others = references.agreement_groups
    disagreement = _describe_disagreement(references)
    if others and len(others[0].references) == len(majority.references):
        return f"the references disagree: {disagreement or f'{majority.references[0]} and {others[0].references[0]}'}"
    outputs, tolerances = {}, {}
    for name, output in zip(case.outputs, majority.outputs):
        if output is None:
            return f"no reference computes {name}"
        with np.errstate(all="ignore"):
            outputs[name] = np.asarray(output.value).astype(output.dtype)
            # Storing the value in its type rounds it once more.
            rounding = np.abs(outputs[name] - output.value) if output.dtype.kind == "f" else 0
            tolerances[name] = np.nan_to_num(output.error + rounding, nan=np.inf, posinf=np.inf)
    results = {CPU: references.cpu, SPECIFICATION: references.specification_outputs}
    missing = [
        f"{source} has no output ({result.reason[:200]})"
        for source, result in results.items()
        if isinstance(result, NoOutput)
    ]
    return ReferenceOutputs(
        outputs, tolerances, disagreement, f"one reference only: {missing[0]}" if missing else ""
    )


def _describe_disagreement(references: References) -> str:
    """A reference that rejects the case disagrees. One that does not implement the operator does not."""
    case, cpu, specification = references.case, references.cpu, references.specification_outputs
    if isinstance(cpu, NoOutput):
        if find_known_cpu_fault(case):
            return f"{CPU} is known to depart from {SPECIFICATION} here: {cpu.reason}"
        return f"{CPU} rejects the case: {cpu.reason}" if cpu.rejects_case else ""
    if isinstance(specification, NoOutput):
        defined = all(node.label in get_operators() for node in case.nodes)
        return f"{SPECIFICATION} rejects the case: {specification.reason}" if defined else ""
    group = next(group for group in references.agreement_groups if SPECIFICATION in group.references)
    outcome = compare_outputs(case.outputs, cpu, group.outputs)
    return "" if outcome.verdict == Verdict.PASS else _describe_difference(outcome)


def _describe_difference(outcome: Outcome) -> str:
    if worst := outcome.mismatch:
        return f"{worst.output}{worst.index} is {worst.got} by {CPU} and {worst.wanted} by {SPECIFICATION}"
    return f"by {CPU}, {outcome.message} by {SPECIFICATION}"
