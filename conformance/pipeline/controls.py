"""Collects control cases: passing cases inside and around a finding's conditions."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import filterfalse, islice

from conformance.casefile import dump_inline_case, parse_inline_case
from conformance.core.case import Case
from conformance.core.dtypes import is_float
from conformance.core.errors import UserError
from conformance.core.outcome import Outcome
from conformance.core.tensor_specs import TensorSpec
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.worker import Worker
from conformance.generation.stream import HUGE_CASE_INDEX, generate_cases
from conformance.operators.registry import get_operators
from conformance.pipeline.source import FindingWithCase, TaskRunner
from conformance.reports.known import KnownFailures, find_matched_entries
from conformance.reports.model import Finding
from conformance.triage.features import CaseFeatures
from conformance.triage.trials import get_execution_cost

_MAX_INSIDE_COUNT, _MAX_OUTSIDE_COUNT = 12, 6
_CANDIDATE_COUNT = HUGE_CASE_INDEX  # stops just before the huge case
_CANDIDATE_SEED = -1  # fixed, so that every shard and run selects the same controls
_MAX_ELEMENTS = 20_000
_MAX_CHARACTERS = 4000
# A search stops after consecutive failures of this total cost. A wrong result or an error costs 1.
_MAX_FAILURE_COST = 8


def add_controls(
    pipeline: TaskRunner,
    findings: list[FindingWithCase],
    known: KnownFailures,
    failing_verdicts: Container[Verdict],
) -> None:
    """Updates the items of `findings` for which `conformance accept` would write or migrate an entry."""

    def needs_controls(finding: Finding) -> bool:
        entries = find_matched_entries(known.entries, finding)
        is_recorded = any(entry.cases is not None or entry.reproducer or entry.controls for entry in entries)
        return finding.verdict in failing_verdicts and finding.verdict != Verdict.INVALID and not is_recorded

    def update_finding(worker: Worker, index: int) -> None:
        finding, case = findings[index]
        finding = replace(finding, controls=_collect_controls(worker, finding, case))
        if finding.known is not None and finding.confirmed is None and case is not None:
            worker.reset_context()
            with worker.reduce_timeout(finding.verdict == Verdict.HANG):
                finding = replace(finding, confirmed=worker.evaluate(case).verdict == finding.verdict or None)
        findings[index] = finding, case

    indices = [index for index, (finding, _) in enumerate(findings) if needs_controls(finding)]
    for index in set(range(len(findings))).difference(indices):
        findings[index] = replace(findings[index][0], controls=None), findings[index][1]
    pipeline.run_tasks(indices, update_finding, lambda: "collecting controls")


def _collect_controls(worker: Worker, finding: Finding, reproducer: Case | None) -> list[str]:
    """Returns the controls as inline case files. `finding.controls` are the passing cases of triage."""

    def is_inside(case: Case) -> bool:
        return CaseFeatures(case, finding.operator).meets_all(finding.conditions)

    @cache
    def list_candidates() -> list[Case]:
        return [*_iter_variants(reproducer), *_iter_generated_cases(finding.operator)]

    passed = {text: parse_inline_case(text, "control") for text in finding.controls or ()}
    outside = [text for text, case in passed.items() if not is_inside(case)][:_MAX_OUTSIDE_COUNT]
    inside: list[str] = []
    support = finding.support
    with worker.reduce_timeout(finding.verdict == Verdict.HANG):
        # Inside the conditions of a failure that does not repeat, a pass proves nothing.
        if finding.confirmed is not False and not (
            support and 0 < support.matching == support.matching_failed
        ):
            candidates = filter(is_inside, [*passed.values(), *list_candidates()])
            inside += islice(_iter_passing_cases(worker, candidates), _MAX_INSIDE_COUNT)
        if finding.conditions and not outside:
            neighbours = filterfalse(is_inside, list_candidates())
            outside += islice(_iter_passing_cases(worker, neighbours), _MAX_OUTSIDE_COUNT)
    return inside + outside


def _iter_variants(reproducer: Case | None) -> Iterator[Case]:
    """Yields the reproducer with other floating-point values. It also serves operators without a generator."""
    if reproducer is None or reproducer.real_data or reproducer.size > _MAX_ELEMENTS:
        return
    names = [name for name, tensor in reproducer.inputs.items() if is_float(tensor.dtype)]
    for low, high in ((0.25, 2), (-3, 3)) if names else ():
        specs = {name: TensorSpec("uniform", low, high, seed) for seed, name in enumerate(names)}
        inputs = {
            name: specs[name].make_tensor(tensor.shape, tensor.dtype) if name in specs else tensor
            for name, tensor in reproducer.inputs.items()
        }
        yield replace(
            reproducer, inputs=inputs, tensor_specs={**reproducer.tensor_specs, **specs}, history=()
        )


def _iter_generated_cases(label: str) -> Iterator[Case]:
    entries = [get_operators()[name] for name in label.split("+") if name in get_operators()]
    for entry in entries:
        indices = range(_CANDIDATE_COUNT // len(entries))
        for generated in generate_cases(replace(entry, uses_layers=False), _CANDIDATE_SEED, indices):
            case = generated.case
            # Any other graph may contain another operator's bug.
            if 0 < case.size <= _MAX_ELEMENTS and case.operator in (label, entry.label) and not case.history:
                yield case


def _iter_passing_cases(worker: Worker, cases: Iterable[Case]) -> Iterator[str]:
    """Executes each case as it will be read back. It must pass twice, since it will gate later runs."""
    failure_cost, seen = 0, set()
    for case in cases:
        if failure_cost >= _MAX_FAILURE_COST:
            return
        text = dump_inline_case(replace(case, name="control", expected={}), _MAX_CHARACTERS)
        if text is None or text in seen:
            continue
        seen.add(text)
        try:
            case = parse_inline_case(text, "control")
        except UserError:  # other values made a variant invalid
            continue
        verdict = worker.evaluate(case).verdict
        if verdict == Verdict.PASS and (verdict := worker.evaluate(case).verdict) == Verdict.PASS:
            failure_cost = 0
            yield text
        elif verdict in DIVERGENCES:
            failure_cost += get_execution_cost(worker, case, Outcome(verdict))
