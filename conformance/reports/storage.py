"""Reads and writes `report.json`."""

import json
from pathlib import Path

import msgspec

from conformance.core.errors import UserError
from conformance.reports.model import FORMAT, Finding, Report

REPORT_FILE = "report.json"


def serialize_report(report: Report) -> str:
    """Returns strict JSON, with non-finite floats as the strings "NaN", "Infinity" and "-Infinity"."""
    data = msgspec.to_builtins(report, enc_hook=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    strict_data = json.loads(json.dumps(data), parse_constant=str)
    return json.dumps({"format": report.format} | strict_data, indent=1) + "\n"


def resolve_report_path(path: Path | str) -> Path:
    """`path` is a report file or its directory."""
    return Path(path, REPORT_FILE) if Path(path).is_dir() else Path(path)


def load_report(path: Path | str) -> Report:
    path = resolve_report_path(path)
    try:
        data = json.loads(path.read_bytes())
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format number")
        if version > FORMAT:
            raise UserError(f"{path} has format {version} and this release reads up to {FORMAT}; upgrade it")
        return msgspec.convert(data, Report, strict=False)  # not strict, so that "NaN" converts to a float
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not a report of conformance: {error}") from None


def resolve_reproducer_path(directory: Path, finding: Finding) -> Path | None:
    """Returns the finding's reproducer if it is a file inside `directory`."""
    if finding.reproducer is None:
        return None
    path = directory / finding.reproducer
    try:
        return path if path.is_file() and path.resolve().is_relative_to(directory.resolve()) else None
    except OSError:
        return None
