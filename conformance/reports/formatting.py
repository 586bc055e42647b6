"""Text that every output format shares. All of it has been through `escape_line`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from conformance.core.mismatch import EVERY_ELEMENT, Mismatch, Number
from conformance.core.shell import format_shell_command
from conformance.core.text import escape_line, format_count, format_list
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports.model import ConditionSupport, FileResult, Finding, KnownFailure, NodeSummary, Report
from conformance.reports.status import count_passed_controls, exit_code, is_blocking, is_failure, is_unchecked

type Row = tuple[str, str]  # a label and one line; an empty label continues the previous row

VERDICT_DESCRIPTIONS = {
    Verdict.PASS: "ran on the GPU and agrees",
    Verdict.VALUE: "wrong values",
    Verdict.SHAPE: "wrong shape",
    Verdict.DTYPE: "wrong element type",
    Verdict.ERROR: "the target raised an error",
    Verdict.CRASH: "the target crashed",
    Verdict.OVERFLOW: "float16 overflow",
    Verdict.HANG: "the target timed out",
    Verdict.FALLBACK: "ran on the target's CPU",
    Verdict.UNSUPPORTED: "not supported by the target",
    Verdict.INDETERMINATE: "differs only where the true value is undefined",
    Verdict.DISPUTED: "the references disagree",
    Verdict.INVALID: "not a valid case",
}
MAX_MESSAGE_LINES = 20
OPTIMIZER_SUFFIX = " in ONNX Runtime's optimiser, not WebGPU"
UNCONFIRMED_NOTE = "did not fail again in a fresh process"
REAL_DATA_NOTE = "random data does not reproduce the failure, so the reproducer holds real weights or inputs"


def format_number(value: Number, digits: int = 9) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else escape_line(value)


def sort_counts(counts: Mapping[str, int]) -> list[tuple[Verdict, int]]:
    return [(verdict, counts[verdict]) for verdict in Verdict if counts.get(verdict)]


def format_verdict_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {verdict}" for verdict, count in sort_counts(counts))


def format_target(report: Report) -> str:
    return escape_line(f"{report.target.name} {report.target.version}".strip())


def format_run_line(report: Report) -> str:
    shard = ", shard {}/{}".format(*report.shard) if report.shard else ""
    adapter = f" on {escape_line(report.target.adapter)}" if report.target.adapter else ""
    browser = f" in {escape_line(report.target.browser)}" if report.target.browser else ""
    library = f" ({escape_line(report.target.library)})" if report.target.library else ""
    return f"{format_target(report)}{library}{browser}{adapter}, seed {report.seed}{shard}"


def format_totals(report: Report) -> str:
    if report.profile_errors is not None:
        return f"{format_count(len(report.profiles), 'model')} in {report.seconds:.1f} s"
    cases = format_count(sum(report.counts.values()), "node" if report.model else "case")
    return f"{cases} ({report.distinct:,} distinct) in {report.seconds:.1f} s"


def format_outcome(report: Report) -> str:
    code = exit_code(report)
    known_count = sum(finding.known is not None for finding in report.findings)
    suffix = f" ({format_count(known_count, 'known failure')})" if known_count else ""
    if not report.complete:
        return "Interrupted: the report is partial"
    if report.profile_errors is not None:
        return f"Not profiled: {escape_line(report.profile_errors[0])}" if code else "Profiled"
    if report.fix and code == 0:
        count = len(report.workarounds)
        return (
            f"Fixed: {format_count(count, 'verified workaround')}"
            if count
            else f"Passed{suffix}: no fix is needed"
        )
    if report.fix and code == 1:
        return f"Failed: no workaround for {escape_line(', '.join(report.fix.unresolved))}"
    if code == 1:
        return (
            f"Failed: {format_count(sum(is_failure(report, f) for f in report.findings), 'finding')}{suffix}"
        )
    if code == 0:
        return f"Passed{suffix}" if any(report.counts.values()) else "Passed: this shard has no cases"
    if report.model and report.model.unchecked:
        return f"Not checked: {escape_line(report.model.unchecked[0])}"
    invalid_count = sum(f.count for f in report.findings if is_blocking(report, f))
    reasons = [format_count(invalid_count, "invalid case")] if invalid_count else []
    reasons += ["no case passed on the GPU"] if is_unchecked(report) else []
    return f"Error: {', and '.join(reasons)}{suffix}"


def format_cause(result: Finding | KnownFailure) -> str:
    """For instance "Concat error when input 1 is empty: buffer too small"."""
    when = f" when {', '.join(result.conditions)}" if result.conditions else ""
    if isinstance(result, KnownFailure) and result.conditions is None:
        when = f" in {format_list((result.cases or {}).values(), 1)}"
    signature = f": {result.signature}" if result.signature else ""
    return escape_line(f"{result.operator} {result.verdict}{when}{signature}")


def format_problem(finding: Finding) -> str:
    location = OPTIMIZER_SUFFIX if finding.component == "optimizer" else ""
    return VERDICT_DESCRIPTIONS[finding.verdict] + location


def format_headline(finding: Finding) -> str:
    return f"{escape_line(finding.operator)}: {format_problem(finding)}"


def format_when_clause(finding: Finding) -> str:
    return escape_line(f" when {', '.join(finding.conditions)}", 200) if finding.conditions else ""


def format_signature(finding: Finding) -> str:
    """Returns the mismatch pattern, or the first line of the message."""
    text = finding.mismatch.pattern if finding.mismatch else finding.message or finding.signature
    return escape_line(text.strip().partition("\n")[0], 200)


def list_details(finding: Finding) -> Iterator[Row]:
    yield from _label_lines("case", map(format_node, finding.nodes))
    if finding.conditions:
        yield "when", escape_line(", ".join(finding.conditions))
    if finding.support is not None:
        yield "tested", format_support(finding.support)
    yield from _label_lines("passes", map(format_node, finding.nearest_passing))
    if finding.sibling_operators:
        yield "also in", escape_line(", ".join(finding.sibling_operators))
    if finding.mismatch is not None:
        yield from _list_mismatch_rows(finding.mismatch)
    yield from _label_lines("message", finding.message.strip().expandtabs(4).splitlines())
    if finding.only_in_graph:
        yield "note", "each node passes alone; the failure needs the graph or the optimiser"
    if finding.real_data:
        yield "note", REAL_DATA_NOTE
    if finding.history:
        yield (
            "note",
            f"fails only after {format_count(finding.history, 'other case')}, which the reproducer holds",
        )
    yield from (("note", escape_line(note)) for note in finding.notes)
    if finding.confirmed is False:
        yield "note", UNCONFIRMED_NOTE
    if finding.known is not None:
        yield "known", escape_line(finding.known)


def format_support(support: ConditionSupport) -> str:
    text = f"{support.matching_failed:,} of {format_count(support.matching, 'matching case')} failed"
    text = text if support.matching else "no other matching case was run"
    if support.neighbours:
        text += f"; {support.neighbours_passed:,} of {format_count(support.neighbours, 'other case')} passed"
    return text


def _list_mismatch_rows(mismatch: Mismatch) -> Iterator[Row]:
    tensor = f"{mismatch.output}{mismatch.shape}"
    if mismatch.pattern.startswith(EVERY_ELEMENT):
        yield "wrong", escape_line(f"all of {tensor}{mismatch.pattern.removeprefix(EVERY_ELEMENT)}")
    else:
        yield (
            "wrong",
            escape_line(f"{format_count(mismatch.wrong, 'element')} of {tensor}: {mismatch.pattern}"),
        )
    values = f"actual {format_number(mismatch.got)}, expected {format_number(mismatch.wanted)}"
    ratio = f" (the error is {format_number(mismatch.excess, 3)} times that)" if mismatch.allowed else ""
    yield "worst", f"at {mismatch.index}: {values}, tolerance {format_number(mismatch.allowed, 3)}{ratio}"


def _label_lines(label: str, lines: Iterable[str]) -> Iterator[Row]:
    all_lines = list(lines)
    for index, line in enumerate(all_lines[:MAX_MESSAGE_LINES]):
        yield "" if index else label, escape_line(line)
    if len(all_lines) > MAX_MESSAGE_LINES:
        yield "", f"({format_count(len(all_lines) - MAX_MESSAGE_LINES, 'more line')} in report.json)"


def format_node(node: NodeSummary) -> str:
    arguments = [
        *node.inputs,
        *(f"{name}={escape_line(value, 120)}" for name, value in node.attributes.items()),
    ]
    return escape_line(f"{node.operator}({', '.join(arguments)}), opset {node.opset}")


def _format_path_argument(path: Path) -> str:
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)


def list_repeat_arguments(report: Report, finding: Finding, path: Path) -> list[str]:
    arguments = ["conformance", "run", _format_path_argument(path), *report.target_arguments]
    if finding.verdict not in DIVERGENCES and finding.verdict in report.fail_on:
        arguments += ["--fail-on", finding.verdict]
    return arguments


def format_repeat_command(report: Report, finding: Finding, directory: Path) -> str | None:
    if finding.reproducer is None:
        return None
    arguments = list_repeat_arguments(report, finding, directory / finding.reproducer)
    return escape_line(format_shell_command(arguments), None)


def format_export_command(finding: Finding, directory: Path) -> str | None:
    if finding.reproducer is None or finding.verdict not in DIVERGENCES:
        return None
    arguments = [_format_path_argument(directory / finding.reproducer), "--format", "issue"]
    arguments += ["--keep-real-data"] * finding.real_data
    return escape_line(format_shell_command(["conformance", "case", "export", *arguments]), None)


def list_full_details(report: Report, finding: Finding, directory: Path) -> list[Row]:
    """Adds the rows that a reproducer's header omits: the model's nodes, the origin and the commands."""
    trailing_rows = {
        "first": escape_line(finding.origin),
        "repeat": format_repeat_command(report, finding, directory),
        "issue": format_export_command(finding, directory),
    }
    return [
        *_label_lines("file", filter(None, [finding.variant])),
        *_label_lines("node", finding.model_nodes or filter(None, [finding.node])),
        *_label_lines("causes", finding.consequences),
        *list_details(finding),
        *((label, text) for label, text in trailing_rows.items() if text),
    ]


def list_rerun_rows(report: Report, directory: Path) -> Iterator[Row]:
    """Describes the reruns of known failures and of earlier runs' reproducers."""
    yield from (("no longer fails", escape_line(entry)) for entry in report.stale_known)
    for entry in report.unmatched_known:
        yield "not seen", f"{escape_line(entry)} (the entry has no reproducer to rerun)"
    passed_count = count_passed_controls(report)
    if total_count := passed_count + sum(check.failed_controls for check in report.known_checks):
        yield "controls", f"{passed_count:,} of {format_count(total_count, 'control case')} passed"
    if retained := report.retained_reproducers:
        location = escape_line((directory / retained[0].path).parent)
        yield "kept", f"{format_count(len(retained), 'reproducer')} of earlier runs, in {location}"
    if failing := [str(directory / each.path) for each in retained if each.verdict in DIVERGENCES]:
        yield "still fails", escape_line(format_list(failing, 3))


def format_extent(finding: Finding) -> str:
    unit = "subgraph" if finding.only_in_graph else "node" if finding.model_nodes else "case"
    return format_count(finding.count, unit)


def group_rows(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Returns the lines of each label."""
    lines_by_label: dict[str, list[str]] = {}
    current_label = ""
    for label, text in rows:
        current_label = label or current_label
        lines_by_label.setdefault(current_label, []).append(text)
    return lines_by_label


def align_rows(rows: Iterable[Row]) -> list[str]:
    return [f"{label:>7} | {text}".rstrip() for label, text in rows]


@dataclass(frozen=True)
class Sections:
    """A report's findings, partitioned for display. Each list is in order of rank."""

    failures: list[Finding]  # these make the run exit 1
    invalid: list[str]  # one line each, with the origin and the reason
    known: list[Finding]
    non_failing: dict[Verdict, list[Finding]]


def split_sections(report: Report) -> Sections:
    failures = [f for f in report.findings if is_failure(report, f) and f.verdict != Verdict.INVALID]
    non_failing: dict[Verdict, list[Finding]] = {verdict: [] for verdict in Verdict}
    for finding in report.findings:
        if finding.known is None and not is_blocking(report, finding):
            non_failing[finding.verdict].append(finding)
    return Sections(
        failures=failures,
        invalid=list(_iter_invalid_lines(report)),
        known=[finding for finding in report.findings if finding.known is not None],
        non_failing={verdict: findings for verdict, findings in non_failing.items() if findings},
    )


def _iter_invalid_lines(report: Report) -> Iterator[str]:
    origins = {result.origin for result in report.files}
    generated_findings = [finding for finding in report.findings if finding.origin not in origins]
    results: list[FileResult | Finding] = [*report.files, *generated_findings]
    for result in results:
        if result.verdict == Verdict.INVALID and result.known is None:
            location = result.origin or result.operator
            message = " ".join(result.message.removeprefix(f"{location}:").split())
            yield f"{escape_line(location)}: {escape_line(message)}"


def format_operator_counts(findings: Iterable[Finding], max_count: int) -> str:
    """For instance "Conv (120), Pad (3)"."""
    cases: Counter[str] = Counter()
    for finding in findings:
        cases[finding.operator] += finding.count
    return format_list(
        (f"{escape_line(name) or '?'} ({count:,})" for name, count in cases.most_common()), max_count
    )
