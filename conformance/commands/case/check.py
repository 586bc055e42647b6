"""`conformance case check`: prints every validation error, with its line."""

from collections.abc import Iterable
from pathlib import Path

from conformance.casefile.files import find_case_files
from conformance.casefile.reader import CaseFile
from conformance.casefile.source import ParseError
from conformance.core.text import escape_line, format_count


def print_diagnostic(location: object, message: str) -> None:
    print(escape_line(f"{location}: {message}", None))


def open_case_file(path: Path) -> CaseFile | None:
    """Prints the file's errors and ignored keys. Returns None if it is not JSONC."""
    try:
        file = CaseFile(path)
    except ParseError as error:
        print_diagnostic(f"{path}:{error.line}", error.message)
        return None
    errors = [(each.json_path, each.message) for entry in file.entries for each in entry.errors]
    warnings = [(each.json_path, f"note: {each.message}") for each in file.warnings]
    for line, message in sorted(
        {(file.source.get_line(json_path), message) for json_path, message in errors + warnings}
    ):
        print_diagnostic(f"{path}:{line}", message)
    return file


def check_case_files(paths: Iterable[Path]) -> int:
    file_count = valid_count = invalid_count = unreadable_count = 0
    for path in find_case_files(paths):
        file_count += 1
        if file := open_case_file(path):
            valid_count += sum(entry.case is not None for entry in file.entries)
            invalid_count += sum(entry.case is None for entry in file.entries)
        else:
            unreadable_count += 1
    summary = f"{format_count(file_count, 'file')}: {format_count(valid_count, 'valid case')}"
    summary += f", {format_count(invalid_count, 'invalid case')}" if invalid_count else ""
    print(summary + (f", {format_count(unreadable_count, 'unreadable file')}" if unreadable_count else ""))
    return 2 if invalid_count or unreadable_count else 0
