"""Groups the references of a case by agreement, and classifies a target's outputs against the majority."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, RACE_MESSAGE, Verdict
from conformance.operators import interpreter
from conformance.oracle.comparison import ORDER_DEPENDENT_MESSAGE, compare_outputs
from conformance.oracle.cpu import NoOutput
from conformance.oracle.noise import check_noise
from conformance.oracle.periodic import extract_period
from conformance.oracle.subnormals import select_readings
from conformance.oracle.tolerances import attach_tolerances, widen_for_case_file, widen_to_cpu
from conformance.rounding import Approx
from conformance.rounding.candidates import AmbiguousApprox

__all__ = [
    "CPU",
    "EXPECTED_OUTPUTS",
    "ORDER_DEPENDENT_MESSAGE",
    "SPECIFICATION",
    "AgreementGroup",
    "References",
]

SPECIFICATION, CPU, EXPECTED_OUTPUTS = "the specification", "ONNX Runtime CPU", "the expected outputs"

# From these element counts, outputs that equal the CPU's pass without evaluating the slower specification.
_LARGE_INPUT_SIZE, _LARGE_OUTPUT_SIZE = 20_000, 1_000_000
_SCATTER_OPERATORS = frozenset({"Scatter", "ScatterElements", "ScatterND"})
_RACE_RUN_COUNT = 16


@dataclass(frozen=True)
class AgreementGroup:
    """References that agree, and their outputs."""

    references: tuple[str, ...]
    outputs: Sequence[Approx | None]


class References:
    def __init__(self, case: Case, cpu: Sequence[Array] | NoOutput) -> None:
        self.case, self.cpu = case, cpu

    @cached_property
    def specification_outputs(self) -> list[Approx] | NoOutput:
        try:
            return interpreter.evaluate_case(self.case)
        except Exception as error:
            return NoOutput(f"{type(error).__name__}: {error}")

    @cached_property
    def agreement_groups(self) -> list[AgreementGroup]:
        """By descending size. Groups of equal size are ordered: specification, CPU, expected outputs."""
        specification = (
            None if isinstance(self.specification_outputs, NoOutput) else self.specification_outputs
        )
        groups = [] if specification is None else [AgreementGroup((SPECIFICATION,), specification)]
        if not isinstance(self.cpu, NoOutput):
            widened = specification and widen_to_cpu(self.cpu, specification)
            if widened is None:
                groups.append(AgreementGroup((CPU,), attach_tolerances(self.cpu, specification)))
            else:
                groups = [AgreementGroup((SPECIFICATION, CPU), widened)]
        if self.case.expected:
            for index, group in enumerate(groups):
                if self._compare_expected_outputs(group).verdict not in DIVERGENCES:
                    groups[index] = replace(group, references=(*group.references, EXPECTED_OUTPUTS))
                    break
            else:
                stored = attach_tolerances(
                    [self.case.expected.get(x) for x in self.case.outputs], specification
                )
                outputs = [x and widen_for_case_file(x, x.to_array()) for x in stored]
                groups.append(AgreementGroup((EXPECTED_OUTPUTS,), outputs))
        return sorted(groups, key=lambda group: -len(group.references))

    @property
    def cpu_is_right(self) -> bool:
        """If not, a graph that ran partly on a runtime's CPU provider may be wrong without a GPU fault."""
        return {CPU, SPECIFICATION}.issubset(self.agreement_groups[0].references)

    @property
    def run_count(self) -> int:
        """How many times to run the case. A race between writes to one element shows only in some runs."""
        if any(node.op in _SCATTER_OPERATORS for node in self.case.nodes):
            outputs = self.specification_outputs
            if isinstance(outputs, list) and any(isinstance(x, AmbiguousApprox) for x in outputs):
                return max(self.case.repeats, _RACE_RUN_COUNT)
        return self.case.repeats

    def get_rejection(self) -> Outcome | None:
        """Returns an `invalid` outcome if no reference accepts the case, or its expected outputs are outvoted."""
        if not isinstance(self.cpu, NoOutput) and not self.case.expected:
            return None
        if isinstance(self.cpu, NoOutput) and isinstance(self.specification_outputs, NoOutput):
            if self.cpu.rejects_case or not self.agreement_groups:
                reasons = f"{CPU}: {self.cpu.reason}; {SPECIFICATION}: {self.specification_outputs.reason}"
                return Outcome(Verdict.INVALID, f"no reference accepts the case ({reasons})")
            return None
        majority = self.agreement_groups[0]
        if not self.case.expected or len(majority.references) == 1 or EXPECTED_OUTPUTS in majority.references:
            return None
        outcome = self._compare_expected_outputs(majority)
        detail = outcome.message
        if (worst := outcome.mismatch) is not None:
            detail = f"{worst.output}{worst.index} is written as {worst.got}, and they compute {worst.wanted}"
        return Outcome(
            Verdict.INVALID, f"{CPU} and {SPECIFICATION} outvote {EXPECTED_OUTPUTS}: {detail}", worst
        )

    def precompute_groups(self) -> None:
        """Computes `agreement_groups` now, unless `classify_outputs` may not need them."""
        if isinstance(self.cpu, NoOutput) or not self._is_large(self.cpu):
            _ = self.agreement_groups

    def classify_outputs(self, outputs: Sequence[Array]) -> Outcome:
        if self._is_large(outputs) and not self.case.expected and (outcome := self._try_fast_pass(outputs)):
            return outcome
        majority_size = len(self.agreement_groups[0].references)
        groups = [group for group in self.agreement_groups if len(group.references) == majority_size]
        outcomes = [self._compare_with_group(outputs, group) for group in groups]
        matched = [group for group, outcome in zip(groups, outcomes) if outcome.verdict not in DIVERGENCES]
        if len(groups) == 1 or not matched:
            return outcomes[0]
        tied = " and ".join(group.references[0] for group in groups)
        return Outcome(Verdict.DISPUTED, f"{tied} disagree; the target matches {matched[0].references[0]}")

    def classify_runs(self, distinct_runs: Sequence[Sequence[Array]]) -> Outcome:
        """Classifies the outputs of a first run, and of each later run that differs from it."""
        outcomes = []
        for outputs in distinct_runs:
            outcomes.append(outcome := self.classify_outputs(outputs))
            if outcome.verdict in DIVERGENCES:
                return outcome
        racing = next((x for x in outcomes if x.message == ORDER_DEPENDENT_MESSAGE), None)
        if racing is not None and len(outcomes) > 1:
            return Outcome(Verdict.VALUE, f"{RACE_MESSAGE}, and {racing.message}", racing.mismatch)
        return next((x for x in outcomes if x.verdict != Verdict.PASS), outcomes[0])

    def classify_error(self, message: str) -> Outcome:
        """An error is `disputed` if the CPU also rejects a case that only one reference accepts."""
        if (
            isinstance(self.cpu, NoOutput)
            and self.cpu.rejects_case
            and len(self.agreement_groups[0].references) == 1
        ):
            return Outcome(Verdict.DISPUTED, f"{CPU} rejects the case too: {message}")
        return Outcome(Verdict.ERROR, message)

    def _is_large(self, outputs: Sequence[Array]) -> bool:
        return self.case.size >= _LARGE_INPUT_SIZE or any(np.size(x) >= _LARGE_OUTPUT_SIZE for x in outputs)

    def _compare_with_group(self, outputs: Sequence[Array], group: AgreementGroup) -> Outcome:
        outcome = compare_outputs(self.case.outputs, outputs, group.outputs)
        is_exact = outcome.verdict == Verdict.PASS and not outcome.tolerance_ratio
        if is_exact or SPECIFICATION not in group.references:
            return outcome
        bounds = cast(Sequence[Approx], group.outputs)
        cpu = cast(Sequence[Array], self.cpu) if CPU in group.references else None
        is_order_dependent = outcome.message == ORDER_DEPENDENT_MESSAGE
        if not is_order_dependent and (selected := select_readings(self.case, outputs, bounds, cpu)):
            narrowed = compare_outputs(self.case.outputs, outputs, selected)
            if narrowed.verdict != outcome.verdict:
                return narrowed
        return (
            outcome
            if outcome.verdict in DIVERGENCES
            else check_noise(self.case, outputs, bounds, cpu) or outcome
        )

    def _compare_expected_outputs(self, group: AgreementGroup) -> Outcome:
        stored, by_name = self.case.expected, dict(zip(self.case.outputs, group.outputs))
        widened = [(x := by_name[name]) and widen_for_case_file(x, stored[name]) for name in stored]
        return compare_outputs(list(stored), list(stored.values()), widened)

    def _try_fast_pass(self, outputs: Sequence[Array]) -> Outcome | None:
        """Returns `pass` if that follows without evaluating the specification on every element."""
        if isinstance(self.cpu, NoOutput) or len(outputs) != len(self.cpu):
            return None
        if all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(outputs, self.cpu)):
            return Outcome(Verdict.PASS)
        if len(outputs) > 1 or (period := extract_period(self.case, [outputs[0], self.cpu[0]])) is None:
            return None
        case, (output, cpu_output) = period
        references = References(case, [cpu_output])
        outcome = references.classify_outputs([output])
        return outcome if outcome.verdict == Verdict.PASS and references.cpu_is_right else None
