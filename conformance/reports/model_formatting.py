"""Formats the model part of a report. Every returned text has been through `escape_line`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from conformance.core.text import escape_line, format_count, format_list
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports.formatting import VERDICT_DESCRIPTIONS
from conformance.reports.model import Finding, Report
from conformance.reports.model_results import CpuNode, ErrorPoint, ModelOutput, ModelResults, ModelRun
from conformance.reports.status import is_failure

_MAX_LINES = 5
_MAX_MESSAGE_LENGTH = 500
_FLOAT16_MAX = 65504
VARIANT_COLUMNS = ("File", "Nodes", "Result", "Error", "Noise floor", "On the CPU")


def list_rows(report: Report) -> list[tuple[str, str]]:
    """Labelled lines. A report of cases has none."""
    if (model := report.model) is None:
        return []
    if not model.variants:
        return list_model_rows(report, model)
    table = _align_columns([VARIANT_COLUMNS, *(list_variant_cells(report, each) for each in model.variants)])
    heading = f"{model.path}, {format_count(len(model.variants), 'file')}"
    return _label_lines({"model": [heading], "files": table, "blocked": model.unchecked})


def list_model_rows(report: Report, model: ModelResults) -> list[tuple[str, str]]:
    """The lines of one file."""
    has_wrong_output = any(not output.close for output in model.outputs)
    return _label_lines(
        {
            "model": [f"{model.path}, {format_count(model.nodes, 'node')}"],
            "inputs": list(_iter_input_lines(model)),
            "runs": _align_columns(list(map(_list_run_cells, model.runs))),
            "outputs": list(_iter_output_lines(model, _list_findings(report, model))),
            "float16": [] if has_wrong_output else list(_iter_range_lines(model)),
            "grows": list(map(_format_error_increase, model.jumps)),
            "on CPU": list(_iter_placement_lines(model)),
            "nodes": list(_iter_node_lines(model)),
            "blocked": model.unchecked,
        }
    )


def list_variant_cells(report: Report, variant: ModelResults) -> Sequence[str]:
    findings = _list_findings(report, variant)
    verdicts = dict.fromkeys(finding.verdict for finding in findings if is_failure(report, finding))
    if verdicts or variant.unchecked or variant.whole_verdict is None:
        result = ", ".join(verdicts) or "not checked"
    else:
        result = "known failure" if any(finding.known for finding in findings) else "pass"
    output = select_worst_output(variant)
    errors = map(_format_error, (output.error, output.noise_floor) if output else (None, None))
    return (
        escape_line(variant.path),
        f"{variant.nodes:,}",
        result,
        *errors,
        f"{len(list_real_work(variant)):,}",
    )


def select_worst_output(model: ModelResults) -> ModelOutput | None:
    return max(model.outputs, key=lambda each: (not each.close, not each.is_noisy, each.error), default=None)


def format_bytes(byte_count: int | None) -> str:
    if byte_count is None:
        return "unknown"
    power = min(int(math.log10(max(byte_count, 1))) // 3, 3)
    return f"{byte_count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def list_real_work(model: ModelResults) -> list[CpuNode]:
    """The CPU nodes that operate on data, in descending order of transferred bytes."""
    return sorted(
        (node for node in model.cpu_nodes if not node.harmless), key=lambda node: -node.transferred_bytes
    )


def _list_findings(report: Report, model: ModelResults) -> list[Finding]:
    return [finding for finding in report.findings if model is report.model or finding.variant == model.path]


def _label_lines(lines_by_label: dict[str, Sequence[str]]) -> list[tuple[str, str]]:
    return [
        ("" if index else label, escape_line(line, _MAX_MESSAGE_LENGTH))
        for label, lines in lines_by_label.items()
        for index, line in enumerate(lines)
    ]


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths) if width).rstrip() for row in rows
    ]


def _format_error(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"


def _iter_input_lines(model: ModelResults) -> Iterator[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for each in model.inputs:
        description = f"synthetic, {each.made_up}" if each.made_up else f"from {each.source or '--inputs'}"
        names.setdefault((each.tensor, description), []).append(each.name)
    yield from (
        f"{format_list(group, 2)} {tensor}: {description}" for (tensor, description), group in names.items()
    )
    if model.random_nodes:
        yield f"{format_list(model.random_nodes, 2)}: replaced by the same noise on the target and the CPU"


def _list_run_cells(run: ModelRun) -> Sequence[str]:
    if run.skip_reason:
        return run.label, run.first_input, "skipped", run.skip_reason
    errors = f"error {_format_error(run.error)}, noise floor {_format_error(run.noise_floor)} ({run.tensor})"
    return run.label, run.first_input, run.verdict or "-", errors if run.tensor else ""


def _iter_output_lines(model: ModelResults, findings: Sequence[Finding]) -> Iterator[str]:
    if model.whole_verdict not in (None, Verdict.PASS):
        yield f"{VERDICT_DESCRIPTIONS[model.whole_verdict]}: {' '.join(model.whole_message.split())}"
        if model.whole_verdict in DIVERGENCES and any(
            each.node and each.verdict in DIVERGENCES for each in findings
        ):
            yield "a node in this message may not be at fault; the findings name those that fail alone"
    wrong_outputs = sorted(
        (output for output in model.outputs if not output.close), key=lambda each: -each.error
    )
    yield from map(_format_difference, wrong_outputs[:_MAX_LINES])
    if len(wrong_outputs) > _MAX_LINES:
        yield f"{len(wrong_outputs) - _MAX_LINES:,} more are wrong"
    if wrong_outputs:
        return
    outputs = [output for output in model.outputs if not output.is_intermediate]
    if noisy_names := [output.name for output in outputs if output.is_noisy]:
        yield (
            f"{format_list(noisy_names, 3)}: rounding alone changes the values, so the comparison is coarse"
        )
    if names := [output.name for output in model.outputs if output.is_intermediate and not output.is_noisy]:
        yield f"compared instead, the last tensors with a low noise floor: {format_list(names, 3)}"
    if (worst := select_worst_output(model)) and not worst.is_noisy:
        floor = "" if worst.noise_floor is None else f", with a noise floor of {worst.noise_floor:.2g}"
        yield f"within tolerance of the CPU's: the largest error is {worst.error:.2g} in relative L2{floor}"


def _format_difference(output: ModelOutput) -> str:
    if output.got != output.wanted:
        return f"{output.name} is {output.got}, and {output.wanted} on the CPU"
    if not math.isfinite(output.error):
        return f"{output.name} has infinite or NaN elements that differ from the CPU's"
    floor = "" if output.noise_floor is None else f", with a noise floor of {output.noise_floor:.2g}"
    return f"{output.name} is wrong: it differs from the CPU's by {output.error:.2g} in relative L2{floor}"


def _iter_range_lines(model: ModelResults) -> Iterator[str]:
    for each in model.float16_ranges:
        share = each.magnitude / _FLOAT16_MAX
        extent = f"{share:.1%} of the maximum" if share <= 1 else f"{share:.3g} times the maximum"
        yield f"{each.operator} {each.node} reaches {each.magnitude:.5g}, {extent}"


def _format_error_increase(point: ErrorPoint) -> str:
    error = (
        f"{point.error:.2g}" if math.isfinite(point.error) else "another shape, or values that are not finite"
    )
    return f"at {point.operator} {point.node}, from {point.inherited:.2g} to {error}"


def _format_operator_counts(nodes: Sequence[CpuNode]) -> str:
    counts = Counter(node.operator for node in nodes)
    return format_list((f"{name} ({count:,})" for name, count in counts.most_common()), 8)


def _iter_placement_lines(model: ModelResults) -> Iterator[str]:
    if work := list_real_work(model):
        total = format_bytes(sum(node.transferred_bytes for node in model.cpu_nodes))
        operators = _format_operator_counts(work)
        yield f"{format_count(len(work), 'node')} of real work, with {total} transferred: {operators}"
        for node in (each for each in work[:_MAX_LINES] if each.transferred_bytes):
            transfers = f"{format_bytes(node.bytes_in)} from the GPU, {format_bytes(node.bytes_out)} back"
            yield f"  {node.operator} {node.node}: {transfers}"
    if shape_nodes := [node for node in model.cpu_nodes if node.harmless]:
        operators = _format_operator_counts(shape_nodes)
        yield f"{format_count(len(shape_nodes), 'node')} on shapes and constants only: {operators}"


def _iter_node_lines(model: ModelResults) -> Iterator[str]:
    if model.represented_nodes:
        count = format_count(model.represented_nodes, "node")
        yield f"sampled: {count} did not run alone, and each has the verdict of an identical layer that did"
    for each in model.unjudged:
        yield f"{format_count(len(each.nodes), 'node')} skipped ({format_list(each.nodes, 3)}): {each.reason}"
