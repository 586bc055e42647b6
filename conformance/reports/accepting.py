"""Adds a report's failures to a known-failure file, preserving its comments and reasons."""

import codecs
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, Table

from conformance.casefile import compute_case_digest, dump_inline_case
from conformance.core.atomic import write_atomically
from conformance.core.errors import UserError
from conformance.core.verdicts import Verdict
from conformance.reports import formatting
from conformance.reports.known import FORMAT, KnownFailures, find_matched_entries, read_text
from conformance.reports.merge import coalesce_findings
from conformance.reports.model import Finding, KnownFailure, Report
from conformance.reports.reproducers import read_reproducer
from conformance.reports.status import is_failure
from conformance.reports.storage import resolve_reproducer_path

_MAX_REPRODUCER_CHARACTERS = 200_000
_HEADER = """\
# Accepted failures, for `conformance run --known`. An entry covers the generated cases that have its operator,
# verdict and signature and meet its conditions, and the file cases that it lists. Its controls must keep passing.
# Delete an entry when a run reports that it no longer fails.
"""
_KEYS = ("operator", "sibling_operators", "verdict", "signature", "conditions", "reason")
_CASE_KEYS = ("cases", "reproducer", "controls")


class KnownFailureEditor:
    """`added` and `updated` list the entries that `accept_failures` changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path) if path.exists() else ""
        self._known = KnownFailures.parse(text, path)
        self._is_new = not text.strip()
        self._document = tomlkit.parse(_HEADER if self._is_new else text.removesuffix("\n") + "\n")
        self.added: list[KnownFailure] = []
        self.updated: list[KnownFailure] = []

    def accept_failures(self, report: Report, directory: Path, reason: str | None = None) -> None:
        """`directory` contains the report's reproducers."""
        for check in report.known_checks:
            if check.reproducer_verdict == Verdict.PASS:
                fixed = report.known_failures[check.index : check.index + 1]
                self._known.fixed_indices |= {i for i, e in enumerate(self._known.entries) if e in fixed}
        for finding in coalesce_findings(report.findings):
            if finding.known is not None or (
                is_failure(report, finding) and finding.verdict != Verdict.INVALID
            ):
                for entry in _make_entries(report, directory, finding, reason):
                    self._merge_entry(entry, finding)

    def _merge_entry(self, entry: KnownFailure, finding: Finding) -> None:
        if entry in self._known.entries and self._known.entries.index(entry) not in self._known.fixed_indices:
            return
        signature = entry.operator, entry.verdict, finding.signature
        existing = self._known.match(*signature, entry.conditions or ())
        if existing is not None and (entry.conditions is not None or existing.cases is None):
            self._update_entry(existing, entry, finding)
        elif entry.conditions is not None or not all(
            self._known.match(*signature, (), digest) for digest in finding.file_cases
        ):
            self._add_entry(entry, finding)

    def _update_entry(self, existing: KnownFailure, entry: KnownFailure, finding: Finding) -> None:
        """Adds what `existing` lacks. This migrates an entry of format 1."""
        siblings = sorted({*existing.sibling_operators, *entry.sibling_operators} - {existing.operator})
        updated = replace(existing, sibling_operators=siblings)
        is_migrated = existing.reproducer is None and not existing.controls
        if is_migrated:
            updated = replace(updated, reproducer=entry.reproducer, controls=entry.controls)
        if entry.cases and not set(finding.file_cases) <= set(existing.cases or ()):
            updated = replace(updated, cases=entry.cases | (existing.cases or {}))
        if updated != existing:
            index = self._known.entries.index(existing)
            table = self._get_tables()[index]
            for key, value in _iter_toml_items(updated):
                if getattr(updated, key) != getattr(existing, key) or (
                    key == "conditions" and key not in table
                ):
                    table[key] = value
            self._known.entries[index] = updated
            self.updated.append(updated)

    def _add_entry(self, entry: KnownFailure, finding: Finding) -> None:
        table = tomlkit.table()
        table.trivia.indent = "\n"
        for node in finding.nodes:
            table.add(tomlkit.comment(f"For instance: {formatting.format_node(node)}"))
        for key, value in _iter_toml_items(entry):
            table[key] = value
        self._get_tables().append(table)
        self._known.entries.append(entry)
        self.added.append(entry)

    def _get_tables(self) -> list[Table]:
        self._document["format"] = FORMAT
        tables = self._document.setdefault("failure", tomlkit.aot())
        if not isinstance(tables, AoT):
            raise UserError(f"cannot add to {self._path}: write each of its entries as a [[failure]] table")
        return tables

    def save_file(self) -> None:
        """Keeps the file's byte-order mark and line endings."""
        if not (self.added or self.updated or self._is_new):
            return
        self._document["format"] = FORMAT
        text = tomlkit.dumps(self._document)
        KnownFailures.parse(text, self._path)
        try:
            original = self._path.read_bytes() if self._path.exists() else b""
            content = text.encode(errors="replace").replace(b"\n", b"\r\n" if b"\r\n" in original else b"\n")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(
                self._path.resolve(), codecs.BOM_UTF8 * original.startswith(codecs.BOM_UTF8) + content
            )
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None


def _make_entries(
    report: Report, directory: Path, finding: Finding, reason: str | None
) -> list[KnownFailure]:
    if finding.controls is None and (entries := find_matched_entries(report.known_failures, finding)):
        return entries
    summary = ": ".join(
        filter(None, [formatting.format_problem(finding), formatting.format_signature(finding)])
    )
    reason = finding.known or reason or f"Seen on {formatting.format_target(report)}: {summary}"
    entry = KnownFailure(finding.operator, finding.verdict, reason, finding.conditions, finding.signature)
    if finding.controls is None and not finding.file_cases:  # release 0.1.0 stored neither
        return [entry]
    names = {result.digest: f"{result.origin}: {result.name}" for result in report.files}
    cases = {digest: names.get(digest, finding.origin) for digest in finding.file_cases}
    reproducer = None
    if (path := resolve_reproducer_path(directory, finding)) and not finding.real_data:
        case = read_reproducer(path)
        cases.setdefault(compute_case_digest(case), "the reproducer")
        # An unconfirmed reproducer might pass alone, which would disable the entry's conditions.
        if finding.confirmed or (finding.confirmed is None and not finding.has_conditions):
            reproducer = dump_inline_case(case, _MAX_REPRODUCER_CHARACTERS)
    return [
        replace(
            entry,
            conditions=finding.conditions if finding.has_conditions else None,
            sibling_operators=finding.sibling_operators,
            cases=cases,
            reproducer=reproducer,
            controls=finding.controls or [],
        )
    ]


def _iter_toml_items(entry: KnownFailure) -> Iterator[tuple[str, Any]]:
    for key in (*_KEYS, *_CASE_KEYS):
        value = getattr(entry, key)
        if value is None or (value == [] and key != "conditions"):
            continue
        if key == "cases":
            value = _make_inline_table(value)
        elif key == "reproducer":
            value = _make_literal_string(value)
        elif key == "controls":
            value = tomlkit.array().multiline(True)
            value.extend(map(_make_literal_string, entry.controls))
        yield key, str(value) if key == "verdict" else value


def _make_inline_table(items: Mapping[str, str]) -> Any:
    """Parses the table, because tomlkit takes quadratic time to add its keys one by one."""
    pairs = (
        f"{tomlkit.key(key).as_string()} = {tomlkit.string(text).as_string()}" for key, text in items.items()
    )
    return tomlkit.value(f"{{{', '.join(pairs)}}}")


def _make_literal_string(text: str) -> Any:
    """A literal string needs no escapes for JSON's quotes."""
    return tomlkit.string(text, literal="'" not in text and text.isprintable())
