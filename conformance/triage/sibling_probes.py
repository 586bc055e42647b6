"""Looks for a cause's bug in related operators, so that a run with another seed does not report it as new."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from heapq import nsmallest
from itertools import chain, islice, takewhile
from random import Random

from conformance.core.verdicts import Verdict
from conformance.execution.worker import Worker
from conformance.generation.cases import SCALE_KEY
from conformance.operators.registry import Operator, get_operators
from conformance.sampling.choices import Choice
from conformance.sampling.draw import Scale
from conformance.triage.causes import Cause
from conformance.triage.experiments import MAX_PROBE_SIZE
from conformance.triage.failing_case import FailingCase, TracedCase
from conformance.triage.failures import Failure
from conformance.triage.features import CaseFeatures, extract_features, normalize_message
from conformance.triage.operator_variants import convert_to_operator, get_base_operator
from conformance.triage.quantities import describe_shape, get_first_input_name
from conformance.triage.rules import Rule, matches_rule
from conformance.triage.variants import draw_fresh_case, is_defined

_PROBE_COUNT = 6  # for each sibling
_SHAPE_PROBE_COUNT, _CANDIDATE_COUNT = 12, 200  # executed and generated, for a rule on shapes
_LAST_WORD = re.compile(r"[A-Z][a-z]{3,}$")  # "Attention" in GroupQueryAttention, but not "Mul" in MatMul


def probe_siblings(
    worker: Worker, cause: Cause, causes: Sequence[Cause], labels: Collection[str]
) -> Iterator[Failure]:
    """Yields, for each operator among `labels`, at most one failure like that of `cause` which no cause explains."""
    subject = get_operators().get(cause.signature.operator)
    if cause.known is not None or subject is None:
        return
    bases = _list_bases(cause)
    for entry in get_operators().values():
        if entry is subject or entry.label not in labels:
            continue
        is_sibling = _is_sibling(entry, subject)
        if is_sibling or _has_same_last_word(entry, subject):
            converted = _iter_converted_cases(cause, entry, bases) if is_sibling else ()
            yield from islice(_iter_failures(worker, cause, causes, entry, converted), 1)


def _iter_failures(
    worker: Worker, cause: Cause, causes: Sequence[Cause], entry: Operator, converted: Iterable[TracedCase]
) -> Iterator[Failure]:
    signature = replace(cause.signature, operator=entry.label)
    explained = [
        () if signature.identifies_bug(worker.info.name) else other.conditions
        for other in causes
        if (other.signature.operator, other.signature.verdict, other.signature.message_key)
        == (entry.label, signature.verdict, signature.message_key)
    ]

    def is_unexplained(traced: TracedCase) -> bool:
        return not any(map(CaseFeatures(traced.case, entry.label).meets_all, explained))

    # A converted case that another cause explains shows that the run has already met the bug in `entry`.
    converted = filter(partial(_is_probe, entry), converted)
    similar = _iter_cases_of_similar_shape(worker, cause, entry)
    for index, traced in enumerate(
        chain(takewhile(is_unexplained, converted), filter(is_unexplained, similar))
    ):
        case = traced.case
        with worker.reduce_timeout(signature.verdict == Verdict.HANG):
            outcome = worker.evaluate(case, strict=traced.entry is None)
        if signature.matches_outcome(outcome):
            yield Failure(
                entry.label,
                replace(signature, message=normalize_message(outcome.verdict, outcome.message)),
                extract_features(case),
                (False, case.size, index, cause.signature.operator),
                partial(FailingCase, case, outcome, traced.entry, traced.choices),
                count=0,
            )


def _is_sibling(first: Operator, second: Operator) -> bool:
    return first.family == second.family or get_base_operator(first.label) == get_base_operator(second.label)


def _has_same_last_word(first: Operator, second: Operator) -> bool:
    return any(second.name.endswith(word) for word in _LAST_WORD.findall(first.name))


def _is_probe(entry: Operator, traced: TracedCase) -> bool:
    return traced.case.size <= MAX_PROBE_SIZE and traced.case.operator == entry.label


def _list_bases(cause: Cause) -> list[TracedCase]:
    """Returns failing cases of the specification generator, whose choices mean the same to a sibling's."""
    samples = cause.experiment.samples if cause.experiment else ()
    failing = (
        each.load_case()
        for each in samples
        if each.is_failing and each.size <= MAX_PROBE_SIZE and each.matches_rule(cause.rule)
    )
    bases = [each for each in failing if each.is_specification_case]
    return bases[:: len(bases) // _PROBE_COUNT + 1]


def _iter_converted_cases(cause: Cause, entry: Operator, bases: Sequence[TracedCase]) -> Iterator[TracedCase]:
    """Yields the reproducer as a case of `entry`, then the cases that the choices of `bases` give."""
    case = convert_to_operator(cause.reproducer.case, cause.signature.operator, entry.label)
    if case is not None and is_defined(case):
        yield TracedCase(case)
    random = Random(entry.label)
    yield from (draw_fresh_case(entry, random, base.choices) for base in bases)


def _iter_cases_of_similar_shape(worker: Worker, cause: Cause, entry: Operator) -> Iterator[TracedCase]:
    """Operators with different inputs can share a kernel, which a threshold on the first input's shape selects."""
    if cause.signature.verdict != Verdict.VALUE:
        return
    name = get_first_input_name(cause.reproducer.case, cause.signature.operator)
    rule = tuple(each for each in cause.rule if all(x.startswith(f"{name}.shape[") for x in each.names))
    if any(each.comparison == ">" and each.right not in ("0", "1") for each in rule):
        yield from worker.compute(_list_matching_cases, entry, rule, name)


def _list_matching_cases(entry: Operator, rule: Rule, input_name: str) -> list[TracedCase]:
    """Returns fresh cases whose first input meets `rule`, which calls that input `input_name`.

    Those with the fewest arguments come first, since an optional one often selects another kernel.
    """

    def is_matching(traced: TracedCase) -> bool:
        case = traced.case
        if not (_is_probe(entry, traced) and case.nodes[0].inputs):
            return False
        tensor = case.inputs.get(case.nodes[0].inputs[0])
        return tensor is not None and matches_rule(rule, dict(describe_shape(input_name, tensor, None)))

    def count_arguments(traced: TracedCase) -> int:
        return len(traced.case.inputs) + len(traced.case.nodes[0].attributes)

    random, overrides = Random(entry.label), {SCALE_KEY: Choice(Scale.TILED, len(Scale))}
    candidates = (draw_fresh_case(entry, random, overrides) for _ in range(_CANDIDATE_COUNT))
    return nsmallest(_SHAPE_PROBE_COUNT, filter(is_matching, candidates), count_arguments)
