"""Markdown for onnxruntime's issue forms: one heading for each field."""

import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnxruntime

from conformance.commands.case.export.script import Runtime
from conformance.core.case import Case
from conformance.core.mismatch import Mismatch
from conformance.core.outcome import Outcome
from conformance.core.text import escape_line
from conformance.reports import formatting
from conformance.reports.bisections import Bisection
from conformance.reports.markdown import format_code, format_code_block
from conformance.reports.model import Finding
from conformance.reports.reproducers import ReproducerHeader
from conformance.targets.protocol import TargetInfo
from conformance.triage.causes import summarize_nodes

_MAX_INLINE_CHARACTERS = 50_000  # GitHub limits an issue to 65,536 characters
_MAX_OUTPUT_LINES = 30
_EXPERIMENT_LABELS = ("when", "tested", "passes", "also in")  # a single rerun cannot establish these
_SECTION_TITLES = {
    "case": "Smallest failing case",
    "when": "Condition",
    "tested": "Test of the condition",
    "passes": "Nearest passing case",
    "also in": "Also affects",
    "wrong": "Wrong elements",
    "worst": "Largest error",
    "message": "Message",
    "note": "Note",
    "adapter": "Adapter",
    "browser": "Browser",
}
_PLATFORMS = {"Darwin": "Mac"}
_ARCHITECTURES = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}


@dataclass(frozen=True)
class Failure:
    """What the issue states. It comes from a rerun if there was one, and otherwise from the reproducer's header."""

    headline: str
    version: str
    rows: Mapping[str, Sequence[str]]
    mismatch: Mismatch | None = None
    is_rerun: bool = False

    @classmethod
    def from_header(cls, header: ReproducerHeader) -> "Failure":
        headline, _, target = header.title.rpartition(" on ")
        return cls(headline, target.partition(" ")[2], header.rows)

    @classmethod
    def from_outcome(
        cls, case: Case, outcome: Outcome, info: TargetInfo, header: ReproducerHeader | None
    ) -> "Failure":
        finding = Finding(
            outcome.operator or case.operator,
            outcome.verdict,
            1,
            message=outcome.message,
            nodes=summarize_nodes(case),
            mismatch=outcome.mismatch,
            history=len(case.history),
            component="optimizer" if header and formatting.OPTIMIZER_SUFFIX in header.title else "",
        )
        rows = {label: header.rows[label] for label in _EXPERIMENT_LABELS if header and label in header.rows}
        rows |= formatting.group_rows(
            [*formatting.list_details(finding), ("adapter", info.adapter), ("browser", info.browser)]
        )
        return cls(formatting.format_headline(finding), info.version, rows, outcome.mismatch, is_rerun=True)


def format_issue(
    failure: Failure,
    runtime: Runtime,
    script_name: str,
    script: str,
    output: str | None,
    bisection: Bisection | None,
) -> str:
    """`output` is what the script printed, or None if it was not run."""
    when = f" when {format_code(' '.join(failure.rows['when']))}" if "when" in failure.rows else ""
    prefix = "" if formatting.OPTIMIZER_SUFFIX in failure.headline else "[WebGPU] "
    fields = {
        "Describe the issue": "\n\n".join(_iter_description(failure, runtime, bisection)),
        "To reproduce": "\n\n".join(_iter_instructions(runtime, script_name, script, output)),
        "Urgency": "The result is wrong and no error is raised."
        if "worst" in failure.rows
        else "_No response_",
        **_list_system_fields(failure, runtime),
    }
    title = f"# {'[Web] ' * runtime.is_web}{prefix}{_escape_markdown(failure.headline)}{when}"
    return "\n\n".join([title, *(f"### {label}\n\n{text}" for label, text in fields.items())]) + "\n"


def _escape_markdown(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\`*_[]<>&#@|~" else character for character in text)


def _iter_description(failure: Failure, runtime: Runtime, bisection: Bisection | None) -> Iterator[str]:
    yield f"{_escape_markdown(failure.headline)}, on {format_code(f'{runtime.package} {failure.version}')}."
    items = [
        f"- **{title}:** {' '.join(map(format_code, lines))}"
        for label, title in _SECTION_TITLES.items()
        if any(lines := failure.rows.get(label, ()))
    ]
    if runtime.options:
        items.append(
            f"- **Options:** {' '.join(format_code(f'{k}={v}') for k, v in runtime.options.items())}"
        )
    if bisection is not None:
        good, bad = format_code(bisection.good_version), format_code(bisection.bad_version)
        items.append(
            f"- **Fixed in:** {good} (last bad version: {bad})"
            if bisection.is_fix
            else f"- **First bad version:** {bad} (last good version: {good})"
        )
    yield "\n".join(items)
    if failure.mismatch is not None:
        picture = failure.mismatch.picture
        yield f"Around the largest error, from row {picture.first_row} and column {picture.first_column}:"
        yield format_code_block(
            "\n".join([*_format_grid("expected", picture.wanted), *_format_grid("actual", picture.got)])
        )


def _format_grid(label: str, rows: Iterable[Sequence[int | float | str]]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield f"{'' if index else label:8}" + "".join(f" {formatting.format_number(x, 7):>13}" for x in row)


def _iter_instructions(runtime: Runtime, script_name: str, script: str, output: str | None) -> Iterator[str]:
    name = format_code(script_name)
    if runtime.is_web:
        yield f"Save the page as {name}, run these commands in its directory, and open it from `localhost:8000`."
        yield format_code_block(f"{runtime.install_command}\npython3 -m http.server --bind 127.0.0.1", "sh")
    else:
        yield f"Save the script as {name}, and run:"
        yield format_code_block(f"{runtime.install_command}\npython {script_name}".strip(), "sh")
    if len(script) > _MAX_INLINE_CHARACTERS:
        yield f"{name} is too large to include, and is attached."
    else:
        block = format_code_block(script.rstrip(), "html" if runtime.is_web else "python")
        yield f"<details><summary>{script_name}</summary>\n\n{block}\n\n</details>"
    if output is not None:
        yield "It prints:"
        yield format_code_block("\n".join(map(escape_line, output.splitlines()[-_MAX_OUTPUT_LINES:])))


def _list_system_fields(failure: Failure, runtime: Runtime) -> dict[str, str]:
    installation = {
        "ONNX Runtime Installation": "Built from Source"
        if "+local" in failure.version
        else "Released Package"
    }
    version = format_code(failure.version)
    if runtime.is_web:
        return installation | {
            "ONNX Runtime Version or Commit ID": version,
            "Execution Provider": "'webgpu' (WebGPU)",
        }
    system, machine = platform.system(), platform.machine().lower()
    host_fields = {
        "Platform": _PLATFORMS.get(system, system),
        "OS Version": format_code(platform.platform(terse=True)),
        "ONNX Runtime Version or Commit ID": format_code(onnxruntime.__version__),
        "Architecture": _ARCHITECTURES.get(machine, "Other / Unknown"),
    }
    # Without a rerun, this host is not known to be the one that failed.
    host = host_fields if failure.is_rerun else dict.fromkeys(host_fields, "_No response_")
    return {
        **{label: host[label] for label in ("Platform", "OS Version")},
        **installation,
        "ONNX Runtime Version or Commit ID": host["ONNX Runtime Version or Commit ID"],
        "ONNX Runtime API": "Python",
        "Architecture": host["Architecture"],
        "Execution Provider": "Other / Unknown (WebGPU)",
        "Execution Provider Library Version": format_code(f"{runtime.package} {failure.version}"),
    }
