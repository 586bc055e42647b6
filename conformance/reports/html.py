"""The HTML page: one file with no script, whose size does not grow with the number of cases."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conformance.core.mismatch import Mismatch, Number
from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports import fix_formatting, formatting, model_formatting
from conformance.reports.chart import make_error_chart
from conformance.reports.model import Report
from conformance.reports.status import exit_code

_TYPE_FAMILIES = ("float", "bfloat", "int", "uint", "bool")
_MAX_SOURCE_CHARACTERS = 12_000


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""
    tooltip: str = ""
    shade: float = 0.0  # from 0 for the minimum value to 1 for the maximum


def render_html(report: Report, directory: Path, files: Mapping[str, bytes]) -> str:
    """`files` maps each reproducer's relative path to its content."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["escape_line"] = escape_line
    sections = formatting.split_sections(report)
    types = {name for results in report.operators.values() for name in results.types}
    columns = sorted(types, key=_get_type_key)
    failing_nodes = [name for f in report.findings if f.verdict in DIVERGENCES for name in f.model_nodes]
    return environment.get_template("page.html").render(
        report=report,
        directory=directory,
        sections=sections,
        formatting=formatting,
        format_count=format_count,
        model_formatting=model_formatting,
        fix_formatting=fix_formatting,
        make_error_chart=lambda model: make_error_chart(model, failing_nodes),
        passed=exit_code(report) == 0,
        get_verdict_style=lambda verdict: _get_cell_style(report, sections, None, {verdict: 1}),
        types=columns,
        matrix=_build_matrix(report, sections, columns),
        kinds=sorted({kind for results in report.operators.values() for kind in results.kinds}),
        file_problems=[result for result in report.files if result.verdict != Verdict.PASS],
        build_value_grids=_build_value_grids,
        format_source=lambda name: _format_source(files[name]),
    )


def _get_type_key(name: str) -> tuple[int, int, str]:
    family = next(
        (i for i, start in enumerate(_TYPE_FAMILIES) if name.startswith(start)), len(_TYPE_FAMILIES)
    )
    return family, len(name), name


def _build_matrix(report: Report, sections: formatting.Sections, types: list[str]) -> dict[str, list[Cell]]:
    """Operators that fail come first, in order of rank."""
    rows = {
        operator: [
            _make_matrix_cell(report, sections, operator, results.types.get(name, {})) for name in types
        ]
        for operator, results in report.operators.items()
    }
    ranks = {finding.operator: rank for rank, finding in reversed(list(enumerate(sections.failures)))}
    operators = sorted(rows, key=lambda name: ranks.get(name, len(sections.failures)))
    return {
        name: rows[name]
        for name in sorted(operators, key=lambda name: all(c.style != "bad" for c in rows[name]))
    }


def _make_matrix_cell(
    report: Report, sections: formatting.Sections, operator: str, counts: Mapping[str, int]
) -> Cell:
    total, passed = sum(counts.values()), counts.get(Verdict.PASS, 0)
    if not total:
        return Cell("")
    text = f"{total:,}" if passed == total else f"{passed:,}/{total:,}"
    return Cell(
        text, _get_cell_style(report, sections, operator, counts), formatting.format_verdict_counts(counts)
    )


def _get_cell_style(
    report: Report, sections: formatting.Sections, operator: str | None, counts: Mapping[str, int]
) -> str:
    verdicts = {verdict for verdict, _ in formatting.sort_counts(counts)}
    if failing_verdicts := verdicts & {*DIVERGENCES, *report.fail_on, Verdict.INVALID}:
        failing = {f.operator for f in sections.failures if f.verdict in failing_verdicts}
        known = {f.operator for f in sections.known if f.verdict in failing_verdicts}
        accepted = known and (not failing or (operator in known and operator not in failing))
        return "known" if accepted else "bad"
    return "good" if verdicts == {Verdict.PASS} else "mixed" if Verdict.PASS in verdicts else "idle"


def _build_value_grids(mismatch: Mismatch) -> dict[str, list[list[Cell]]]:
    """Returns the actual and expected values on one colour scale, with enough digits to distinguish them."""
    picture = mismatch.picture
    rows = zip(picture.got, picture.wanted, picture.wrong)
    pairs = [(actual, expected) for row in rows for actual, expected, wrong in zip(*row) if wrong]
    precisions = (
        n
        for n in (4, 6)
        if all(formatting.format_number(a, n) != formatting.format_number(b, n) for a, b in pairs)
    )
    digits = next(precisions, 9)
    scale = [x for row in picture.wanted for x in row if not isinstance(x, str) and math.isfinite(x)]
    low, high = min(scale, default=0), max(scale, default=0)

    def make_cell(value: Number, wrong: bool) -> Cell:
        shade = 0.0 if isinstance(value, str) or low == high else (value - low) / (high - low)
        style = "wrong" if wrong else ""
        return Cell(formatting.format_number(value, digits), style, shade=round(min(1.0, max(0.0, shade)), 2))

    return {
        title: [list(map(make_cell, row, wrong_flags)) for row, wrong_flags in zip(values, picture.wrong)]
        for title, values in (("Actual", picture.got), ("Expected", picture.wanted))
    }


def _format_source(content: bytes) -> str:
    text = content.decode()
    lines = [escape_line(line, None) for line in text[:_MAX_SOURCE_CHARACTERS].expandtabs(2).splitlines()]
    return "\n".join(lines + ["... (truncated)"] * (len(text) > _MAX_SOURCE_CHARACTERS))
