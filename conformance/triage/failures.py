"""Failures as the pipeline records them, and their known-failure entries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.core.case import Case
from conformance.core.conditions import Features
from conformance.core.outcome import Outcome
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.operators.registry import NHWC
from conformance.reports.known import KnownFailures, has_signature
from conformance.reports.model import InputClass, KnownFailure
from conformance.reports.ranking import classify_inputs
from conformance.reports.signatures import get_raising_op_type, get_signature_key, is_compiler_error
from conformance.triage.failing_case import FailingCase
from conformance.triage.features import CaseFeatures, normalize_message
from conformance.triage.operator_variants import convert_to_operator, get_base_operator


@dataclass(frozen=True, order=True)
class FailureSignature:
    operator: str
    verdict: Verdict
    message: str  # normalized

    @property
    def message_key(self) -> str:
        return get_signature_key(self.message)

    def identifies_bug(self, target_name: str) -> bool:
        """An operator has one race. In ONNX Runtime, an error message identifies the check that failed."""
        if self.message == RACE_MESSAGE:
            return True
        is_specific = bool(self.message) and not is_compiler_error(self.message)
        return self.verdict == Verdict.ERROR and is_specific and target_name.startswith("ort-")

    def matches_outcome(self, outcome: Outcome) -> bool:
        key = get_signature_key(normalize_message(outcome.verdict, outcome.message))
        return (outcome.verdict, key) == (self.verdict, self.message_key)

    def is_subject_in(self, case: Case) -> bool:
        """Returns whether `case` has a node of the operator, or of each operator of a graph's label."""
        return {node.label for node in case.nodes}.issuperset(self.operator.split("+"))


@dataclass(eq=False)
class Failure:
    """One failing case or, for a verdict that does not fail the run, all with the same dtype and opset."""

    source_operator: str  # whose cases it is among, which decides its shard
    signature: FailureSignature
    features: Features
    rank: tuple[Any, ...]  # the lowest is investigated first
    load_case: Callable[[], FailingCase]
    digest: str | None = None  # of a case from a file
    count: int = 1


def list_active_entries(
    known: KnownFailures, signature: FailureSignature, is_related: Callable[[str], bool] = lambda label: False
) -> list[tuple[KnownFailure, Case]]:
    """Returns the entries for `signature`, each with its failing reproducer.

    An entry's operator may be a variant of the signature's, or one whose label `is_related` accepts.
    """
    base_operator, entries = get_base_operator(signature.operator), []
    for index, reproducer in sorted(known.active_reproducers.copy().items()):
        entry = known.entries[index]
        labels = entry.operator, *entry.sibling_operators
        if (
            entry.conditions is not None
            and has_signature(entry, entry.operator, signature.verdict, signature.message)
            and any(get_base_operator(label) == base_operator or is_related(label) for label in labels)
        ):
            entries.append((entry, reproducer))
    return entries


def match_known_failure(
    known: KnownFailures, signature: FailureSignature, case: Case, digest: str | None = None
) -> KnownFailure | None:
    """A fused, global or NHWC variant also matches an entry of its base operator that has a condition or a message."""
    if not known.entries:
        return None
    operator, verdict, message = signature.operator, signature.verdict, signature.message
    features = CaseFeatures(case, operator)
    if entry := known.match(operator, verdict, message, features, digest):
        return entry
    base_operator = get_base_operator(operator)
    transposed = convert_to_operator(case, operator, base_operator) if operator.startswith(NHWC) else None
    others = [(base_operator, CaseFeatures(transposed) if transposed else features)]
    if "+" in operator:
        others += [(other, CaseFeatures(case, other)) for other in operator.split("+")]
    for other, features in others:
        entry = known.match(other, verdict, message, features, digest)
        if entry is not None and (entry.conditions or entry.signature):
            return entry
    return None if digest else _match_by_message(known, signature, case)


def _match_by_message(known: KnownFailures, signature: FailureSignature, case: Case) -> KnownFailure | None:
    """An entry whose bug needs empty, large or extreme inputs covers only cases that have such inputs."""
    if not signature.identifies_bug(known.target_name):
        return None
    op_type = get_raising_op_type(signature.message)
    for entry, reproducer in list_active_entries(known, signature, lambda label: op_type in label.split("+")):
        if classify_inputs(reproducer) == InputClass.ORDINARY or classify_inputs(case) != InputClass.ORDINARY:
            return entry
    return None
