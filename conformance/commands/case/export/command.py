"""`conformance case export`"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.casefile.errors import ValidationError, format_value
from conformance.casefile.files import find_case_files, replace_file, slugify
from conformance.commands.case.check import open_case_file, print_diagnostic
from conformance.commands.case.export.bug_report import BugReportSettings, make_bug_report
from conformance.commands.case.export.onnx_directory import make_onnx_files
from conformance.commands.case.export.ort_jsonc import (
    format_ort_jsonc,
    iter_unsupported_features,
    list_dropped_keys,
)
from conformance.commands.case.reference_outputs import ReferenceWorker
from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.core.text import escape_line
from conformance.reports.reproducers import ReproducerHeader, parse_header

_REAL_DATA_MARKER = "holds real weights or inputs"  # release 0.1.0 marks real data only in the header


@dataclass
class Exporter:
    format: str
    output_directory: Path
    bug_report: BugReportSettings = field(default_factory=BugReportSettings)
    name_filter: str = ""
    overwrite: bool = False
    keep_real_data: bool = False
    _worker: ReferenceWorker = field(default_factory=ReferenceWorker)
    _used_names: set[str] = field(default_factory=set)
    _last_numbers: dict[str, int] = field(default_factory=dict)  # of the names with each stem
    _source_paths: set[Path] = field(default_factory=set)
    _has_failed: bool = False

    def export_files(self, paths: Iterable[Path]) -> int:
        """A case that cannot be exported is named and sets exit code 2; the others are written."""
        files = find_case_files(paths)
        self._source_paths = {path.resolve() for path in files}
        with self._worker:
            for path in files:
                self._export_file(path)
        if not self._used_names and not self._has_failed:
            raise UserError(f"no case has {format_value(self.name_filter)} in its name")
        return 2 if self._has_failed else 0

    def _export_file(self, path: Path) -> None:
        file = open_case_file(path)
        entries = [entry for entry in file.entries if self.name_filter in entry.name] if file else []
        self._has_failed |= file is None or any(entry.case is None for entry in entries)
        header = parse_header(file.source.text) if file else None
        ort_cases: list[Case] = []
        for case in (entry.case for entry in entries if entry.case):
            try:
                self._check_real_data(case, header)
                if self.format == "ort":
                    ort_cases += self._iter_ort_cases(case)
                elif self.format == "onnx":
                    self._export_onnx_directory(case)
                else:
                    is_issue = self.format == "issue"
                    name = self._reserve_name(path.stem if header and is_issue else case.name)
                    self._write_files(
                        make_bug_report(case, header, name, self.bug_report, self._worker, is_issue)
                    )
            except ValidationError as error:
                self._report_error(case.origin, error.message)
        if ort_cases:
            self._write_files({f"{self._reserve_name(path.stem)}.jsonc": format_ort_jsonc(ort_cases)})

    def _check_real_data(self, case: Case, header: ReproducerHeader | None) -> None:
        notes = header.rows.get("note", ()) if header else ()
        has_real_data = any(each.real_data for each in (case, *case.history)) or any(
            _REAL_DATA_MARKER in note for note in notes
        )
        if has_real_data and not self.keep_real_data:
            raise ValidationError("it holds a model's real weights or inputs; --keep-real-data exports them")

    def _iter_ort_cases(self, case: Case) -> Iterator[Case]:
        """Yields the history, then the case."""
        cases = [self._add_expected_outputs(each) for each in (*case.history, case)]
        if feature := next((feature for each in cases for feature in iter_unsupported_features(each)), None):
            raise ValidationError(f"ONNX Runtime's format cannot hold {feature}; try --format onnx or script")
        _print_dropped_keys(case, list_dropped_keys(case))
        yield from cases

    def _export_onnx_directory(self, case: Case) -> None:
        files = make_onnx_files(self._add_expected_outputs(case))
        used_keys = {
            "history": case.history,
            "repeats": case.repeats > 1,
            "outputDefinitions": case.declared_outputs,
        }
        _print_dropped_keys(case, [key for key, value in used_keys.items() if value])
        directory = f"test_{self._reserve_name(case.name).replace('-', '_')}"
        self._write_files({f"{directory}/{name}": content for name, content in files.items()})

    def _add_expected_outputs(self, case: Case) -> Case:
        if case.expected.keys() >= set(case.outputs):
            return case
        return replace(case, expected={**self._worker.compute_outputs(case).outputs, **case.expected})

    def _reserve_name(self, text: str) -> str:
        name = stem = slugify(text)
        while name in self._used_names:
            self._last_numbers[stem] = number = self._last_numbers.get(stem, 1) + 1
            name = f"{stem}-{number}"
        self._used_names.add(name)
        return name

    def _write_files(self, files: Mapping[str, bytes]) -> None:
        """Writes nothing if any of `files` would replace a different file."""
        contents = {self.output_directory / name: content for name, content in files.items()}
        for path, content in contents.items():
            if path.resolve() in self._source_paths:
                return self._report_error(
                    path, "this would replace the case file itself; choose another --output"
                )
            if path.exists() and not self.overwrite and path.read_bytes() != content:
                return self._report_error(path, "a different file exists; --overwrite replaces it")
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        for name in dict.fromkeys(Path(name).parts[0] for name in files):
            print(escape_line(f"wrote {self.output_directory / name}", None))

    def _report_error(self, location: object, reason: str) -> None:
        self._has_failed = True
        print_diagnostic(location, f"not exported: {reason}")


def _print_dropped_keys(case: Case, keys: Sequence[str]) -> None:
    if keys:
        names = ", ".join(map(format_value, keys))
        print_diagnostic(case.origin, f"note: this format has no {names}; a script keeps all of a case")
