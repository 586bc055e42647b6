"""Reproducer files: their names, and the comment header that describes the finding and its target."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.reports import formatting
from conformance.reports.model import Finding, Report
from conformance.targets.protocol import TargetSpec

if TYPE_CHECKING:
    from conformance.core.case import Case

_ROW = re.compile(r"// +([\w ]*) \| (.*)")


@dataclass(frozen=True)
class ReproducerHeader:
    title: str
    rows: dict[str, list[str]]  # the lines of each label
    target_arguments: list[str]
    fail_on: str | None  # the verdict, if it is a failure only because of --fail-on


def make_file_stem(finding: Finding) -> str:
    """Depends only on the cause, so that it is the same in every run."""
    conditions = sorted(finding.conditions)
    cause = json.dumps([finding.operator, finding.verdict, finding.signature, conditions, finding.node])
    text = " ".join([finding.operator[:30], finding.verdict, *conditions]).lower()
    slug = "-".join(re.findall("[a-z0-9]+", text))
    slug = slug if len(slug) <= 50 else slug[:51].rpartition("-")[0]
    return f"{slug}-{hashlib.sha256(cause.encode()).hexdigest()[:6]}"


def format_header(report: Report, finding: Finding, file_name: str) -> str:
    rows = [
        *formatting.list_details(finding),
        ("adapter", escape_line(report.target.adapter)),
        # Always in POSIX syntax, so that `parse_header` reads it on every system.
        (
            "repeat",
            escape_line(shlex.join(formatting.list_repeat_arguments(report, finding, Path(file_name))), None),
        ),
    ]
    title = f"{formatting.format_headline(finding)} on {formatting.format_target(report)}"
    return "\n".join([title, *formatting.align_rows(rows)])


def parse_header(text: str) -> ReproducerHeader | None:
    """Returns None if `text` is not a reproducer's."""
    lines = list(takewhile(lambda line: line.startswith("//"), text.removeprefix("\ufeff").splitlines()))
    rows = formatting.group_rows((match[1], match[2]) for line in lines if (match := _ROW.fullmatch(line)))
    with suppress(KeyError, ValueError):
        match shlex.split(rows["repeat"][0]):
            case ["conformance", "run", _, *arguments, "--fail-on", verdict]:
                return ReproducerHeader(lines[0].removeprefix("// "), rows, arguments, verdict)
            case ["conformance", "run", _, *arguments]:
                return ReproducerHeader(lines[0].removeprefix("// "), rows, arguments, None)
    return None


def strip_header(text: str) -> str:
    return re.sub(r"\A(?://.*\n)*", "", text)


def read_reproducer(path: Path | str) -> "Case":
    from conformance.casefile import Problem, read_cases

    cases = read_cases(path)
    if len(cases) != 1:
        raise UserError(f"{path} is not a reproducer: it holds {len(cases)} cases")
    if isinstance(cases[0], Problem):
        raise UserError(f"{cases[0].origin}: {cases[0].message}")
    return cases[0]


def parse_target_arguments(arguments: Sequence[str]) -> TargetSpec:
    """The inverse of `format_target_arguments`."""
    pairs = list(zip(arguments[::2], arguments[1::2]))
    values = {"name" if flag == "--target" else flag.removeprefix("--"): value for flag, value in pairs}
    options = dict(value.partition("=")[::2] for flag, value in pairs if flag == "--option")
    try:
        return msgspec.convert(
            values | {"options": options}, TargetSpec, strict=False, dec_hook=lambda _, x: Path(x)
        )
    except msgspec.ValidationError as error:
        raise UserError(f"invalid target options {escape_line(shlex.join(arguments))}: {error}") from None
