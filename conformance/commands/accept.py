"""`conformance accept`"""

from pathlib import Path

from conformance.core.text import escape_line, format_count
from conformance.reports.accepting import KnownFailureEditor
from conformance.reports.formatting import format_cause
from conformance.reports.storage import load_report, resolve_report_path


def accept_report(report_path: Path, known_path: Path, reason: str | None) -> int:
    report, editor = load_report(report_path), KnownFailureEditor(known_path)
    editor.accept_failures(report, resolve_report_path(report_path).parent, reason)
    editor.save_file()
    for label, entries in (("updated", editor.updated), ("accepted", editor.added)):
        for entry in entries:
            scope = "under any conditions, " if entry.conditions == [] else ""
            print(f"{label}: {format_cause(entry)} ({scope}{format_count(len(entry.controls), 'control')})")
    print(f"Added {format_count(len(editor.added), 'known failure')} to {escape_line(known_path)}")
    return 0
