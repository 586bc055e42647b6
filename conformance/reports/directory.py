"""The directory that `--out` names: `report.json`, the other formats and the reproducers."""

from __future__ import annotations

import itertools
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports import html, junit, markdown
from conformance.reports.manifest import FINDINGS, OwnedFiles, lock_owned_files
from conformance.reports.merge import normalize_report
from conformance.reports.model import Finding, Report, RetainedReproducer
from conformance.reports.reproducers import (
    ReproducerHeader,
    format_header,
    make_file_stem,
    parse_header,
    strip_header,
)
from conformance.reports.storage import REPORT_FILE, load_report, resolve_reproducer_path, serialize_report

if TYPE_CHECKING:
    from conformance.core.case import Case

FORMATS = ("junit", "markdown", "html")  # in addition to report.json, which is always written


@dataclass(frozen=True)
class StoredReproducer:
    """A reproducer of a new failure, written by an earlier run and unchanged since."""

    name: str  # relative to the report
    content_hash: str
    header: ReproducerHeader


class ReportDirectory:
    """Create it before a run, so that an unusable directory is reported before any work is done.

    `keep` are the run's input paths. If they include a reproducer of this directory, none is removed.
    """

    def __init__(self, path: Path | str, keep: Iterable[Path | str] = ()) -> None:
        self.path = Path(path)
        self._input_paths = list(keep)
        self._rerun_verdicts: dict[str, Verdict] = {}  # by content hash: a concurrent run may reuse a name
        with self._convert_os_errors():
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise UserError(f"{self.path} is not a directory; choose another --out")
            self.path.mkdir(parents=True, exist_ok=True)
            findings = self.path / FINDINGS
            if findings.is_symlink() or (findings.exists() and not findings.is_dir()):
                raise UserError(f"{findings} is a file or a link; move it, or choose another --out")
            for directory in filter(Path.is_dir, (self.path, findings)):
                tempfile.TemporaryFile(dir=directory).close()
            with lock_owned_files(self.path) as owned:
                if not owned.is_writable(REPORT_FILE):
                    raise UserError(
                        f"{self.path / REPORT_FILE} was edited, or not written by conformance, so it is not "
                        "replaced; move it, or choose another --out"
                    )

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def is_replay(self) -> bool:
        """Whether the run's inputs include this directory's reproducers."""
        findings = (self.path / FINDINGS).resolve()
        paths = (Path(os.path.realpath(path)) for path in self._input_paths)
        return any(path.is_relative_to(findings) or findings.is_relative_to(path) for path in paths)

    def list_previous_failures(self) -> list[tuple[Finding, Path]]:
        """Returns the last report's divergences, each with the path of its reproducer."""
        try:
            findings = load_report(self.path).findings
        except UserError:
            return []
        failures = (finding for finding in findings if finding.verdict in DIVERGENCES)
        return [(f, path) for f in failures if (path := resolve_reproducer_path(self.path, f))]

    def list_stored_reproducers(self) -> list[StoredReproducer]:
        with self._convert_os_errors(), lock_owned_files(self.path) as owned:
            return self._list_stored_reproducers(owned)

    def record_rerun(self, reproducer: StoredReproducer, verdict: Verdict) -> None:
        """`save` removes `reproducer` if `verdict` is a pass."""
        self._rerun_verdicts[reproducer.content_hash] = verdict

    def save(
        self, report: Report, reproducers: Mapping[str, Case], formats: Collection[str] = FORMATS
    ) -> Report:
        """A finding's `reproducer` is a key of `reproducers` in `report`, and a relative path in the result."""
        files: dict[str, bytes] = {}
        target_arguments, directory = report.target_arguments, self.path
        if report.model is not None:  # a model's report must not disclose the user's paths
            report = replace(report, target_arguments=list(map(_remove_absolute_path, target_arguments)))
            directory = _get_relative_path(directory) or Path()
        with self._convert_os_errors(), lock_owned_files(self.path) as owned:
            stored = self._retain_reproducers(owned, keep_all=not report.complete or self.is_replay)
            findings = [
                replace(
                    f, reproducer=self._add_reproducer(report, f, reproducers[f.reproducer], files, owned)
                )
                if f.reproducer is not None
                else f
                for f in report.findings
            ]
            retained = [
                RetainedReproducer(each.name, self._rerun_verdicts.get(each.content_hash))
                for each in stored
                if each.name not in files
            ]
            report = normalize_report(replace(report, findings=findings, retained_reproducers=retained))
            for name, text in _render_formats(report, directory, formats, files).items():
                files[_choose_writable_name(self.path / name, owned)] = text.encode()
            owned.replace_files(files)
        if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
            _append_step_summary(Path(summary_path), markdown.render_markdown(report, directory))
        return replace(report, target_arguments=target_arguments)

    def _list_stored_reproducers(self, owned: OwnedFiles) -> list[StoredReproducer]:
        non_failing_verdicts = set(Verdict) - DIVERGENCES
        return [
            StoredReproducer(name, content_hash, header)
            for name, content_hash in sorted(owned.hashes.items())
            if name.endswith(".jsonc")
            and (header := parse_header((self.path / name).read_text(encoding="utf-8", errors="replace")))
            and "known" not in header.rows  # only an example: the known-failure file holds the reproducer
            and (header.fail_on or non_failing_verdicts.isdisjoint(name.split("-")))
        ]

    def _retain_reproducers(self, owned: OwnedFiles, *, keep_all: bool) -> list[StoredReproducer]:
        stored = [
            each
            for each in self._list_stored_reproducers(owned)
            if keep_all or self._rerun_verdicts.get(each.content_hash) != Verdict.PASS
        ]
        # A reproducer's .npy files share its stem. They stay too if the user has edited the reproducer.
        user_files = {f"{FINDINGS}/{path.name}" for path in self.path.glob(f"{FINDINGS}/*.jsonc")} - set(
            owned.hashes
        )
        stems = {name.partition(".")[0] for name in (*user_files, *(each.name for each in stored))}
        owned.retained = {
            name
            for name in owned.hashes
            if name.startswith(f"{FINDINGS}/") and (keep_all or name.partition(".")[0] in stems)
        }
        return stored

    def _add_reproducer(
        self, report: Report, finding: Finding, case: Case, files: dict[str, bytes], owned: OwnedFiles
    ) -> str:
        """Adds the case file and its tensors to `files`, under the first name that replaces no other case."""
        from conformance.casefile import serialize_case_files

        stems = _iter_numbered_stems(make_file_stem(finding))
        while True:
            file_name = f"{next(stems)}.jsonc"
            name, header = f"{FINDINGS}/{file_name}", format_header(report, finding, file_name)
            case_files = {
                path.as_posix(): content
                for path, content in serialize_case_files(case, Path(name), header).items()
            }
            if (
                finding.known is None
                and not self.is_replay
                and name in owned.retained
                and _is_same_reproducer((self.path / name).read_bytes(), case_files[name])
            ):
                owned.retained.remove(name)
            if all(key not in files and owned.can_store(key, content) for key, content in case_files.items()):
                files.update(case_files)
                return name

    @contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write the report to {self.path}: {error.strerror or error}") from None


def _is_same_reproducer(old_content: bytes, new_content: bytes) -> bool:
    """Whether both have the same case and target. The rest of the header may differ."""
    old, new = (
        (strip_header(text), (header := parse_header(text)) and header.target_arguments)
        for text in (old_content.decode(errors="replace"), new_content.decode())
    )
    return old == new


def _render_formats(
    report: Report, directory: Path, formats: Collection[str], files: Mapping[str, bytes]
) -> dict[str, str]:
    texts = {}
    if "junit" in formats:
        texts["junit.xml"] = junit.render_junit(report, directory)
    if "markdown" in formats:
        texts["summary.md"] = markdown.render_markdown(report, directory)
    if "html" in formats:
        texts["report.html"] = html.render_html(report, directory, files)
    return texts | {REPORT_FILE: serialize_report(report)}


def _get_relative_path(path: Path) -> Path | None:
    """Returns None for an absolute path outside the working directory."""
    if not path.is_absolute():
        return path
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else None


def _remove_absolute_path(argument: str) -> str:
    """Handles "PATH", "TARGET@PATH" and "NAME=PATH"."""
    prefix, text = re.split(r"\A([\w.-]+[@=]|)", argument, maxsplit=1)[1:]
    if not Path(text).is_absolute():
        return argument
    return f"{prefix}.{os.sep}{_get_relative_path(Path(text)) or Path(text).name}"


def _iter_numbered_stems(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def _choose_writable_name(path: Path, owned: OwnedFiles) -> str:
    name = next(filter(owned.is_writable, (stem + path.suffix for stem in _iter_numbered_stems(path.stem))))
    if name != path.name:
        _print_warning(f"{path} was edited, or not written by conformance; writing {name} instead")
    return name


def _append_step_summary(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}")
    except OSError as error:
        _print_warning(f"cannot append to the step summary {path}: {error.strerror}")


def _print_warning(message: str) -> None:
    print(f"conformance: {escape_line(message)}", file=sys.stderr)
