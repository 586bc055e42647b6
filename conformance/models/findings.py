"""Describes a model check's findings, and keeps the user's data and paths out of them."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.core.case import Case
from conformance.core.text import format_count, format_list
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.models.comparison import L2_MARGIN, Comparison
from conformance.models.diagnosis import Diagnosis
from conformance.pipeline.source import FindingWithCase
from conformance.reports.known import KnownFailures
from conformance.reports.model import Finding
from conformance.triage.causes import Cause
from conformance.triage.features import normalize_message

END_TO_END_OPERATOR = "model"  # of a finding that no node accounts for
_HIDDEN_NOTE = "the model's outputs are within their noise floors on these inputs"
_STATEFUL_NOTE = "the same inputs pass in a new session, so the fault depends on the session's earlier runs"
_REAL_DATA_NOTE = (
    "random data does not show the fault, so there is no reproducer; "
    "--keep-real-data writes one that holds the model's weights and inputs"
)

type Members = Sequence[tuple[int, ...]]  # the node indices of each failing node or subgraph


@dataclass(frozen=True)
class FindingBuilder:
    diagnosis: Diagnosis
    known: KnownFailures
    model_path: Path
    keep_real_data: bool

    def list_findings(self, causes: Sequence[tuple[Cause, Members]]) -> list[FindingWithCase]:
        """Those that account for a wrong output or a failed run come first, then the others in file order."""
        ranked = sorted((self._describe_cause(*each) for each in causes), key=lambda item: item[0])
        node_items, explanations = [item for _, item in ranked], list(self._iter_explanation_findings())
        end_to_end = self._iter_end_to_end_findings([*explanations, *(finding for finding, _ in node_items)])
        return [*((finding, None) for finding in (*explanations, *end_to_end)), *node_items]

    def _describe_cause(
        self, cause: Cause, members: Members
    ) -> tuple[tuple[bool, bool, int], FindingWithCase]:
        """Also returns the finding's rank."""
        diagnosis, model, finding = self.diagnosis, self.diagnosis.baseline.model, cause.to_finding("")
        indices = list(dict.fromkeys(index for member in sorted(members) for index in member))
        is_divergent = finding.verdict in DIVERGENCES
        reached_names = diagnosis.list_reached_names(indices) if is_divergent else []
        consequences = [line for index in indices for line in diagnosis.shape_errors.get(index, ())]
        consequences += [
            f"{model.nodes[index].node.label} {model.nodes[index].name} fails because of this, in its body"
            for index, inner_indices in (diagnosis.find_nested_failures().items() if is_divergent else ())
            if not set(indices).isdisjoint(inner_indices)
        ]
        is_hidden = is_divergent and bool(diagnosis.comparisons) and diagnosis.failing_run_index is None
        subgraphs = {tuple(step.index for step in window.steps) for window, _ in diagnosis.subgraph_failures}
        names = [model.nodes[index].name for index in indices]
        finding = replace(
            finding,
            node=names[0],
            model_nodes=names,
            consequences=consequences + self._describe_reach("the error", reached_names),
            only_in_graph=is_divergent and not subgraphs.isdisjoint(members),
            message=remove_directories(finding.message, self.model_path),
            notes=finding.notes + [_HIDDEN_NOTE] * is_hidden,
        )
        has_effect = bool(reached_names or (diagnosis.failure and finding.verdict != Verdict.VALUE))
        item = _withhold_real_data(finding, cause.reproducer.case, self.keep_real_data)
        return (not is_divergent, not has_effect, min(indices)), item

    def _iter_explanation_findings(self) -> Iterator[Finding]:
        for each in self.diagnosis.explanations:
            nodes = [self.diagnosis.baseline.model.nodes[index] for index in each.node_indices]
            subject = "the overflow" if each.verdict == Verdict.OVERFLOW else "the order"
            yield replace(
                self._make_finding(nodes[0].node.label, each.verdict, each.message, each.notes),
                count=len(nodes),
                node=nodes[0].name,
                model_nodes=[node.name for node in nodes],
                consequences=self._describe_reach(subject, each.tensor_names),
            )

    def _iter_end_to_end_findings(self, findings: Sequence[Finding]) -> Iterator[Finding]:
        """A wrong output or a failed run that `findings` do not account for."""
        diagnosis, is_stateful = self.diagnosis, self.diagnosis.passes_in_new_session
        notes = [_STATEFUL_NOTE] * is_stateful
        if diagnosis.searched_window_count:
            subgraphs = format_count(diagnosis.searched_window_count, "subgraph")
            notes.append(f"no node that ran alone accounts for it, nor any of {subgraphs}")
        for wrong in (diagnosis.wrong_comparisons if is_stateful else diagnosis.list_unexplained())[:1]:
            message = describe_comparison(wrong, diagnosis.baseline.runs[wrong.run_index].label)
            yield self._make_finding(END_TO_END_OPERATOR, wrong.verdict, message, notes)
        # Wrong values can make a later node throw, but accepting them as known does not accept that.
        has_cause = diagnosis.shape_errors or any(
            each.verdict in DIVERGENCES
            and (each.known is None or each.verdict not in (Verdict.VALUE, Verdict.OVERFLOW))
            for each in findings
        )
        if (failure := diagnosis.failure) and (is_stateful or not has_cause):
            message = remove_directories(failure.message, self.model_path)
            yield self._make_finding(END_TO_END_OPERATOR, failure.verdict, message, notes)

    def _make_finding(self, operator: str, verdict: Verdict, message: str, notes: Sequence[str]) -> Finding:
        signature = normalize_message(verdict, message)
        entry = self.known.match(operator, verdict, signature, ())
        reason = entry.reason if entry else None
        return Finding(
            operator, verdict, 1, signature=signature, message=message, notes=list(notes), known=reason
        )

    def _describe_reach(self, subject: str, names: Sequence[str]) -> list[str]:
        noun = "output" if self.diagnosis.baseline.model.output_keys.keys() >= set(names) else "tensor"
        return [f"{subject} reaches the {noun}{'s' * (len(names) > 1)} {format_list(names, 3)}"] * bool(names)


def _withhold_real_data(finding: Finding, case: Case, keep_real_data: bool) -> FindingWithCase:
    """Only a shrunk divergence has a reproducer. One with real data needs `keep_real_data`."""
    is_shrunk = finding.verdict in DIVERGENCES and finding.confirmed is not None
    if is_shrunk and (keep_real_data or not case.real_data):
        return replace(finding, real_data=case.real_data), case
    notes = [note for note in finding.notes if " == " not in note]  # those may quote an input's value
    if is_shrunk and (worst := finding.mismatch) is not None:
        notes.append(
            f"the error exceeds the tolerance in {worst.wrong:,} of {format_count(math.prod(worst.shape), 'element')}, "
            f"by a factor of up to {float(worst.excess):.3g}"
        )
    return replace(finding, mismatch=None, notes=notes + [_REAL_DATA_NOTE] * is_shrunk), None


def remove_directories(text: str, model_path: Path) -> str:
    """Makes the paths that a runtime's message may quote relative."""
    if not text:
        return text
    directories = {model_path.absolute().parent, model_path.resolve().parent, Path.cwd(), Path.home()}
    directories.add(Path(tempfile.gettempdir()))
    for directory in sorted(
        (each for each in directories if each != each.parent), key=lambda each: -len(each.parts)
    ):
        text = text.replace(str(directory / "_")[:-1], "")
    return text


def describe_comparison(comparison: Comparison, run_label: str) -> str:
    subject = f"the {'tensor' if comparison.is_intermediate else 'output'} {comparison.name!r} of the run {run_label!r}"
    distance, floor = comparison.distance, comparison.noise_floor
    if comparison.verdict != Verdict.VALUE:
        return f"{subject} is {comparison.actual}, and {comparison.expected} on the CPU"
    if math.isinf(distance.scale):
        return f"{subject} has infinite or NaN elements that differ from the CPU's"
    text = f"{subject} differs from the CPU's by {distance.l2:.2g} in relative L2, with a noise floor of {floor.l2:.2g}"
    if distance.l2 > L2_MARGIN * floor.l2:
        return text
    return (
        f"{text}; its RMS differs by {distance.scale:.2g} (floor {floor.scale:.2g}), "
        f"and its worst element by {distance.peak:.2g} (floor {floor.peak:.2g})"
    )
