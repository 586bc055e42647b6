"""Known-failure files: accepted failures, each with its reason, in TOML.

Format 2 adds optional keys to the entries of format 1, so one parser reads both.
"""

from __future__ import annotations

import tomllib
from collections.abc import Container, Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from conformance.core.errors import UserError
from conformance.core.text import escape_line, suggest_name
from conformance.core.verdicts import RACE_MESSAGE, Verdict
from conformance.reports.formatting import format_cause
from conformance.reports.model import Finding, KnownFailure, Report
from conformance.reports.signatures import get_signature_key

if TYPE_CHECKING:
    from conformance.core.case import Case

FORMAT = 2


class KnownFailures:
    """The entries of one file, and by index what a run has established about them.

    `fixed_indices` are those whose reproducer passes; their conditions match nothing. `active_reproducers` has
    those whose reproducer still fails and whose controls still pass.
    """

    def __init__(self, entries: Iterable[KnownFailure] = ()) -> None:
        self.entries = list(entries)
        self.fixed_indices: set[int] = set()
        self.active_reproducers: dict[int, Case] = {}
        self.target_name = ""  # on which `active_reproducers` fail
        self.overflow_entries: list[KnownFailure] = []  # those whose active reproducer overflows float16

    @classmethod
    def load(cls, path: Path | str) -> KnownFailures:
        return cls.parse(read_text(Path(path)), path)

    @classmethod
    def parse(cls, text: str, path: Path | str) -> KnownFailures:
        try:
            data = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(f"{path} is not a known-failure file, which is TOML: {error}") from None
        version = data.get("format", 1)
        if type(version) is int and version > FORMAT:
            raise UserError(f"{path} has format {version} and this release reads up to {FORMAT}; upgrade it")
        try:
            return cls(_parse_entries(data))
        except ValueError as error:
            raise UserError(f"{path}: {escape_line(error)}") from None

    def match(
        self,
        operator: str,
        verdict: Verdict,
        signature: str,
        features: Container[str],
        digest: str | None = None,
    ) -> KnownFailure | None:
        """Returns the first entry that covers a failure. `digest` is given for a case from a file."""
        for index, entry in enumerate(self.entries):
            if entry.verdict == verdict and digest in (entry.cases or ()):
                return entry
            if (
                (digest is None or _matches_files_by_conditions(entry))
                and entry.conditions is not None
                and index not in self.fixed_indices
                and has_signature(entry, operator, verdict, signature)
                and all(condition in features for condition in entry.conditions)
            ):
                return entry
        return None


def _matches_files_by_conditions(entry: KnownFailure) -> bool:
    """Format 1 lists no cases. A case that passed once is no evidence against a race."""
    return entry.cases is None or entry.signature == RACE_MESSAGE


def find_matched_entries(entries: Sequence[KnownFailure], finding: Finding) -> list[KnownFailure]:
    """Returns the entries that made `finding` known."""
    entries = [
        entry for entry in entries if (entry.reason, entry.verdict) == (finding.known, finding.verdict)
    ]
    by_digest = [
        entry for entry in entries if any(digest in (entry.cases or ()) for digest in finding.file_cases)
    ]
    by_signature = [
        entry
        for entry in entries
        if entry.conditions is not None
        and (finding.count > len(finding.file_cases) or _matches_files_by_conditions(entry))
        and has_signature(entry, finding.operator, finding.verdict, finding.signature)
    ]
    by_conditions = [
        entry for entry in by_signature if set(entry.conditions or ()) <= set(finding.conditions)
    ]
    return by_digest + (by_conditions or by_signature)


def update_stale_entries(report: Report) -> Report:
    """Fills `stale_known` and `unmatched_known`."""
    stale, unmatched = [], []
    matched = [entry for f in report.findings for entry in find_matched_entries(report.known_failures, f)]
    verdicts = {check.index: check.reproducer_verdict for check in report.known_checks}
    for index, entry in enumerate(report.known_failures if report.complete else ()):
        if entry in matched:
            continue
        if verdicts.get(index) == Verdict.PASS:
            stale.append(format_cause(entry))
        elif entry.reproducer is None and was_operator_run(entry.operator, report.operators):
            unmatched.append(format_cause(entry))
    return replace(report, stale_known=stale, unmatched_known=unmatched)


def was_operator_run(label: str, operators: Container[str]) -> bool:
    """A graph's label joins those of its nodes with "+"."""
    return label in operators or all(part in operators for part in label.split("+"))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def has_signature(entry: KnownFailure, operator: str, verdict: Verdict, signature: str) -> bool:
    has_operator = operator == entry.operator or operator in entry.sibling_operators
    has_any_message = entry.signature is None or (verdict == Verdict.VALUE and not entry.signature)
    return (
        has_operator
        and entry.verdict == verdict
        and (has_any_message or get_signature_key(entry.signature or "") == get_signature_key(signature))
    )


def _parse_entries(data: dict[str, Any]) -> Iterable[KnownFailure]:
    _check_keys(data, ["format", "failure"], "the file")
    if type(data.get("format", 1)) is not int:
        raise ValueError("format must be an integer")
    tables = data.get("failure", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError("each entry must start with [[failure]], in double brackets")
    for number, table in enumerate(tables, 1):
        operator = f" ({table['operator']})" if "operator" in table else ""
        yield _parse_entry(table, f"failure {number}{operator}")


def _parse_entry(table: dict[str, Any], location: str) -> KnownFailure:
    _check_keys(table, [field.name for field in fields(KnownFailure)], location)
    if not str(table.get("reason", "")).strip():
        raise ValueError(f"{location} has no reason")
    verdicts = [str(verdict) for verdict in Verdict if verdict != Verdict.PASS]
    if (verdict := table.get("verdict", verdicts[0])) not in verdicts:
        raise ValueError(
            f"{location} cannot have the verdict {verdict!r}; {suggest_name(str(verdict), verdicts)}"
        )
    try:
        return msgspec.convert(({"conditions": None} if "cases" in table else {}) | table, KnownFailure)
    except msgspec.ValidationError as error:
        raise ValueError(f"{location}: {error}") from None


def _check_keys(table: dict[str, Any], keys: list[str], location: str) -> None:
    """A misspelt `conditions` would otherwise widen an entry to the whole operator."""
    for key in table:
        if key not in keys:
            raise ValueError(f"{location} has the unknown key {key!r}; {suggest_name(key, keys)}")
