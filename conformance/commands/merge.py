"""`conformance merge`"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conformance.core.errors import UserError
from conformance.reports.directory import ReportDirectory
from conformance.reports.merge import merge_shards
from conformance.reports.model import Report
from conformance.reports.reproducers import read_reproducer
from conformance.reports.status import exit_code
from conformance.reports.storage import load_report, resolve_report_path, resolve_reproducer_path
from conformance.reports.terminal import print_report


def merge_shard_directories(shard_paths: Sequence[Path], output_directory: Path) -> int:
    merged = merge_shards([(str(path), _load_shard(path, output_directory)) for path in shard_paths])
    reproducers = {f.reproducer: read_reproducer(f.reproducer) for f in merged.findings if f.reproducer}
    merged = ReportDirectory(output_directory).save(merged, reproducers)
    print_report(merged, output_directory)
    return exit_code(merged)


def _load_shard(path: Path, output_directory: Path) -> Report:
    """Returns the report with its reproducer paths relative to the working directory."""
    report, directory = load_report(path), resolve_report_path(path).parent
    if directory.resolve() == output_directory.resolve():
        raise UserError(f"{directory} is both a shard and --out; merge into another directory")
    for index, finding in enumerate(report.findings):
        if finding.reproducer is not None:
            if (file := resolve_reproducer_path(directory, finding)) is None:
                raise UserError(f"{directory} lacks its reproducer {finding.reproducer!r}")
            report.findings[index] = replace(finding, reproducer=str(file))
    return report
