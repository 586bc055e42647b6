"""Formats the workarounds and profiles of a report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from conformance.core.shell import format_shell_command
from conformance.core.text import escape_line, format_count
from conformance.reports.fix_results import NodeTime, Profile, Workaround
from conformance.reports.fix_snippets import format_javascript, format_python
from conformance.reports.model import Report

type Row = tuple[str, str]

_SOFTWARE_ADAPTER = re.compile(r"llvmpipe|lavapipe|swiftshader|software|basic render|\bwarp\b", re.IGNORECASE)
_MAX_LISTED = 6
_MAX_PARTS_DEVIATION = 0.2


def iter_sections(report: Report, directory: Path) -> Iterator[tuple[str, list[Row]]]:
    """Yields the title and the escaped (label, text) rows of each section. Every format renders them."""
    for title, rows in _iter_raw_sections(report, directory):
        yield escape_line(title), [(label, escape_line(text, None)) for label, text in rows]


def _iter_raw_sections(report: Report, directory: Path) -> Iterator[tuple[str, Iterable[Row]]]:
    if report.fix and report.fix.rejected:
        yield "Rejected workarounds", _label_lines("tried", report.fix.rejected)
    for number, workaround in enumerate(report.workarounds, 1):
        yield f"Workaround {number} (verified)", _iter_workaround_rows(report, workaround, directory)
    if report.profile_errors:
        yield "Not profiled", _label_lines("error", report.profile_errors)
    for profile in report.profiles:
        yield f"Profile of {profile.model}", _iter_profile_rows(profile, directory)
        for workaround in profile.improvements:
            yield (
                f"Fewer transfers for {profile.model} (verified)",
                _iter_workaround_rows(report, workaround, directory),
            )
    if len(report.profiles) > 1:
        yield "Variants", _label_lines("", _format_variant_table(report.profiles))
    if (report.profiles or report.workarounds) and _SOFTWARE_ADAPTER.search(report.target.adapter):
        yield "Software adapter", [("", "This adapter runs on the CPU. Its times do not predict hardware.")]


def _label_lines(label: str, lines: Iterable[str]) -> list[Row]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _format_bytes(count: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("MB", 1e6), ("kB", 1e3)) if count >= size), ("B", 1))
    return f"{count / size:,.{0 if size == 1 else 1}f} {unit}"


def _format_ms(ms: float) -> str:
    return f"{ms:,.{0 if ms >= 100 else 1}f} ms"


def _format_cost(workaround: Workaround) -> str:
    latency = "latency not measured" if workaround.median_ms is None else _format_ms(workaround.median_ms)
    if workaround.median_ms is not None and workaround.original_median_ms:
        latency += f" ({workaround.median_ms / workaround.original_median_ms - 1:+.0%})"
    growth = workaround.size_bytes / max(workaround.original_size_bytes, 1) - 1
    size = f"{_format_bytes(workaround.size_bytes)} ({growth:+.1%})" if workaround.model else "same file"
    return f"{latency}, {size}" + ("" if workaround.stays_on_gpu else "; some nodes run on the CPU")


def _iter_workaround_rows(report: Report, workaround: Workaround, directory: Path) -> Iterator[Row]:
    model_path = (directory / workaround.model).as_posix() if workaround.model else workaround.original_model
    yield from _label_lines("change", workaround.changes)
    if workaround.model:
        yield "model", model_path
    arguments = ["--target", workaround.target] if workaround.target else []
    arguments += [word for item in workaround.options.items() for word in ("--option", "=".join(item))]
    if arguments:
        yield "options", format_shell_command(arguments)
    yield "cost", _format_cost(workaround)
    yield from _label_lines("js", format_javascript(workaround, report.target, model_path))
    if not (workaround.target or "").startswith(("ort-web@", "ort-web-")):  # Python has no web builds
        yield from _label_lines("python", format_python(workaround, model_path))


def _format_node_time(time: NodeTime) -> str:
    subject = f"{time.operator} {time.name}" if time.name else f"{time.operator} ({time.count})"
    text = f"{subject}: {_format_ms(time.ms)} " + ("on the CPU" if time.device == "CPU" else "to submit")
    text += "" if time.gpu_ms is None else f", {_format_ms(time.gpu_ms)} on the GPU"
    return text + (f", {_format_ms(time.transfer_ms)} in transfers" if time.transfer_ms else "")


def _iter_profile_rows(profile: Profile, directory: Path) -> Iterator[Row]:
    steady = (
        f"prompt of {profile.prompt_token_count} tokens" if profile.prompt_token_count else "steady state"
    )
    for label, load_ms, first_ms, median_ms, rate in (
        ("target", profile.load_ms, profile.first_run_ms, profile.median_ms, profile.tokens_per_second),
        (
            "CPU",
            profile.cpu_load_ms,
            profile.cpu_first_run_ms,
            profile.cpu_median_ms,
            profile.cpu_tokens_per_second,
        ),
    ):
        text = (
            f"load {_format_ms(load_ms)}, first run {_format_ms(first_ms)}, {steady} {_format_ms(median_ms)}"
        )
        yield label, text + (f", {rate:,.1f} tokens/s" if rate else "")
    if profile.parts:
        total_ms = sum(profile.parts.values())
        parts = sorted(profile.parts.items(), key=lambda item: -item[1])
        yield "parts", ", ".join(f"{name} {_format_ms(ms)}" for name, ms in parts)
        rate = profile.tokens_per_second
        latency_ms, subject = (1000 / rate, "time of a token") if rate else (profile.median_ms, "latency")
        yield "", f"in all {_format_ms(total_ms)}, {total_ms / latency_ms:.0%} of the measured {subject}"
        if abs(total_ms / latency_ms - 1) > _MAX_PARTS_DEVIATION:
            yield "", "the two come from separate sessions and disagree; repeat it on an idle machine"
    yield from _label_lines("op", map(_format_node_time, profile.operators[:_MAX_LISTED]))
    yield from _label_lines("node", map(_format_node_time, profile.nodes[:3]))
    if transfers := profile.transfers:
        yield (
            "copies",
            f"{format_count(len(transfers), 'transfer')}, {_format_bytes(sum(x.bytes for x in transfers))}",
        )
    for each in transfers[:_MAX_LISTED]:
        cause = f"{each.operator} {each.node}" if each.node else "an input or output"
        yield "", f"{_format_ms(each.ms)}, {_format_bytes(each.bytes)} {each.direction} for {cause}"
    yield from _label_lines("note", profile.notes)
    if profile.trace:
        yield "trace", f"{(directory / profile.trace).as_posix()} (opens in Perfetto)"


def _format_variant_table(profiles: Sequence[Profile]) -> list[str]:
    rows = [["model", "size", "first run", "target", "CPU", "tokens/s", "distance"]]
    for each in profiles:
        times = map(_format_ms, (each.first_run_ms, each.median_ms, each.cpu_median_ms))
        rate = f"{each.tokens_per_second:,.1f}" if each.tokens_per_second else "-"
        distance = "-" if each.distance is None else f"{each.distance:.2g}"
        rows.append([each.model, _format_bytes(each.size_bytes), *times, rate, distance])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return [
        *lines,
        f"distance: relative L2 of the first output on the target from {profiles[0].model} on the CPU",
    ]
