"""The Markdown summary, in GitHub's dialect. Users' text appears only in code spans and blocks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from conformance.core.text import escape_line
from conformance.reports import fix_formatting, formatting, model_formatting
from conformance.reports.model import Report

_MAX_SECTION_CHARACTERS = 40_000  # GitHub drops a step summary of more than 1 MiB
_MAX_ITEMS = 50


def render_markdown(report: Report, directory: Path) -> str:
    sections = formatting.split_sections(report)
    blocks = [
        f"## Conformance · {formatting.format_outcome(report)}",
        f"{format_code(formatting.format_run_line(report))}: {formatting.format_totals(report)}",
        _format_counts(report),
        *_format_section("Findings", _format_findings(report, sections, directory), "\n\n"),
        *_format_section("Model", [_format_rows(model_formatting.list_rows(report))] if report.model else []),
        *(
            f"### {title}\n\n{_format_rows(rows)}"
            for title, rows in fix_formatting.iter_sections(report, directory)
        ),
        *_format_section("Invalid cases", (f"- {format_code(line)}" for line in sections.invalid)),
        *_format_section(
            "Reruns",
            (
                f"- {label}: {format_code(text)}"
                for label, text in formatting.list_rerun_rows(report, directory)
            ),
        ),
        *_format_section("Known failures", _format_known(sections)),
        *_format_section("Other results", _format_non_failing(sections)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def format_code(text: str) -> str:
    """Returns a code span. In a table cell, the caller must also escape "|"."""
    line = escape_line(text, None)
    fence = _make_backtick_fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line or not line else f"`{line}`"


def _format_section(title: str, items: Iterable[str], separator: str = "\n") -> list[str]:
    """Returns a heading and as many items as fit, or nothing if there are no items."""
    all_items = list(items)
    included, capacity = [], _MAX_SECTION_CHARACTERS
    for item in all_items[:_MAX_ITEMS]:
        if (capacity := capacity - len(item)) < 0:
            break
        included.append(item)
    omitted_count = len(all_items) - len(included)
    footer = f"{omitted_count:,} more are in the full report." if omitted_count else ""
    return [f"### {title}", separator.join(included), footer] if all_items else []


def _make_backtick_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _format_rows(rows: Iterable[tuple[str, str]]) -> str:
    return format_code_block("\n".join(formatting.align_rows(rows)))


def format_code_block(text: str, language: str = "text") -> str:
    fence = _make_backtick_fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _format_counts(report: Report) -> str:
    rows = [
        f"| {v} | {count:,} | {formatting.VERDICT_DESCRIPTIONS[v]} |"
        for v, count in formatting.sort_counts(report.counts)
    ]
    return "\n".join(["| Verdict | Cases | Meaning |", "|---|--:|---|", *rows]) if rows else ""


def _format_findings(report: Report, sections: formatting.Sections, directory: Path) -> Iterator[str]:
    for rank, finding in enumerate(sections.failures, 1):
        body = _format_rows(formatting.list_full_details(report, finding, directory))
        summary = f"{formatting.format_problem(finding)} ({formatting.format_extent(finding)})"
        yield f"**{rank}. {finding.verdict}** in {format_code(finding.operator)}: {summary}\n\n{body}"


def _format_known(sections: formatting.Sections) -> Iterator[str]:
    for f in sections.known:
        cause, reason = format_code(formatting.format_cause(f)), format_code(escape_line(f.known))
        yield f"- {cause} ({formatting.format_extent(f)}): {reason}"


def _format_non_failing(sections: formatting.Sections) -> Iterator[str]:
    for verdict, findings in sections.non_failing.items():
        yield f"- **{verdict}**: {format_code(formatting.format_operator_counts(findings, 30))}"
