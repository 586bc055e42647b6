"""Terminal output: the progress line and the final report."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports import fix_formatting, formatting, model_formatting
from conformance.reports.model import Finding, Report
from conformance.reports.status import exit_code

RED, GREEN, YELLOW, BOLD = "1;31", "1;32", "33", "1"
_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.1, 10.0
_MAX_LIST_LINES = 20
_MAX_DETAILED_FINDINGS = 20
_RECAP_LENGTH = 3

Paint = Callable[[str, str], str]


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def make_painter(stream: TextIO) -> Paint:
    is_legacy_console = sys.platform == "win32" and os.environ.keys().isdisjoint(
        {"WT_SESSION", "TERM_PROGRAM"}
    )
    if _is_terminal(stream) and not is_legacy_console and not os.environ.get("NO_COLOR"):
        return lambda text, color: f"\x1b[{color}m{text}\x1b[0m"
    return lambda text, color: text


class Progress:
    """Redraws one line on a terminal. On any other stream it writes a line every ten seconds."""

    def __init__(self, stream: TextIO | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream or sys.stderr
        self._clock = clock
        self._is_terminal = _is_terminal(self._stream)
        self._start_time = clock()
        self._next_update_time = self._start_time + (0 if self._is_terminal else _LOG_INTERVAL)

    def update(self, done_count: int, total: int | None, counts: Mapping[str, int], note: str = "") -> None:
        now = self._clock()
        if now < self._next_update_time:
            return
        self._next_update_time = now + (_TERMINAL_INTERVAL if self._is_terminal else _LOG_INTERVAL)
        fraction = f"{done_count:,}/{total:,}" if total else f"{done_count:,}"
        parts = (
            f"[{now - self._start_time:.0f} s] {fraction}",
            formatting.format_verdict_counts(counts),
            escape_line(note),
        )
        line = "  ".join(filter(None, parts))
        width = shutil.get_terminal_size().columns - 1
        self._stream.write(f"\r{line[:width]:{width}}" if self._is_terminal else line + "\n")
        self._stream.flush()

    def close(self) -> None:
        if self._is_terminal:
            self._stream.write(f"\r{' ' * (shutil.get_terminal_size().columns - 1)}\r")
            self._stream.flush()


def print_report(report: Report, directory: os.PathLike[str] | str, stream: TextIO | None = None) -> None:
    """Prints the results that do not fail the run, then the failures in order of rank, then the summary."""
    stream, directory = stream or sys.stdout, Path(directory)
    paint = make_painter(stream)
    sections = formatting.split_sections(report)
    divergences = [finding for finding in sections.failures if finding.verdict in DIVERGENCES]
    other_failures = [finding for finding in sections.failures if finding.verdict not in DIVERGENCES]
    titles = [_format_title(rank, finding, paint) for rank, finding in enumerate(divergences, 1)]
    summaries = [title + formatting.format_when_clause(f) for title, f in zip(titles, divergences)]
    blocks = [
        formatting.align_rows(model_formatting.list_rows(report)),
        list(_format_non_failing(report, sections, paint)),
        _truncate_lines([f"{paint('known:', YELLOW)} {_format_known(f)}" for f in sections.known]),
        [
            f"{paint(f'{label}:', YELLOW)} {text}"
            for label, text in formatting.list_rerun_rows(report, directory)
        ],
        [f"{paint('invalid:', RED)} {line}" for line in sections.invalid],
        *(
            [title, *formatting.align_rows(formatting.list_full_details(report, finding, directory))]
            for title, finding in zip(titles, divergences[:_MAX_DETAILED_FINDINGS])
        ),
        summaries[_MAX_DETAILED_FINDINGS:],
        _truncate_lines([f"{paint(f'{f.verdict}:', RED)} {_format_brief(f)}" for f in other_failures]),
        *(
            [paint(title, BOLD), *formatting.align_rows(rows)]
            for title, rows in fix_formatting.iter_sections(report, directory)
        ),
        # The end of a long output is what stays on the screen.
        ["Top findings:", *summaries[:_RECAP_LENGTH]] if len(summaries) > _RECAP_LENGTH else [],
        _format_summary(report, directory, paint),
    ]
    print("\n\n".join("\n".join(block) for block in blocks if block), file=stream, flush=True)


def _truncate_lines(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_LIST_LINES
    if omitted_count <= 1:
        return lines
    return [*lines[:_MAX_LIST_LINES], f"... and {omitted_count:,} more in the report"]


def _format_non_failing(report: Report, sections: formatting.Sections, paint: Paint) -> Iterator[str]:
    for verdict, findings in sections.non_failing.items():
        if report.model and verdict == Verdict.FALLBACK:
            continue  # the model's rows list the nodes on the CPU
        cases = format_count(sum(finding.count for finding in findings), "node" if report.model else "case")
        yield f"{paint(f'{verdict}:', YELLOW)} {cases}, {formatting.VERDICT_DESCRIPTIONS[verdict]}"
        if len(findings) <= 3:
            yield from formatting.align_rows(("", _format_brief(finding)) for finding in findings)
        else:
            yield from formatting.align_rows([("", formatting.format_operator_counts(findings, 10))])


def _format_brief(finding: Finding) -> str:
    subject = formatting.format_operator_counts([finding], 1) + formatting.format_when_clause(finding)
    return ": ".join(filter(None, (subject, formatting.format_signature(finding))))


def _format_known(finding: Finding) -> str:
    return f"{formatting.format_cause(finding)} ({formatting.format_extent(finding)}): {escape_line(finding.known)}"


def _format_title(rank: int, finding: Finding, paint: Paint) -> str:
    headline = paint(formatting.format_headline(finding), BOLD)
    return f"{paint(f'{finding.verdict}:', RED)} {headline} (#{rank}, {formatting.format_extent(finding)})"


def _format_summary(report: Report, directory: Path, paint: Paint) -> list[str]:
    counts = formatting.format_verdict_counts(report.counts)
    return [
        f"Target: {formatting.format_run_line(report)}",
        ": ".join(filter(None, (formatting.format_totals(report), counts))),
        f"Report: {escape_line(directory)}",
        paint(formatting.format_outcome(report), RED if exit_code(report) else GREEN),
    ]
