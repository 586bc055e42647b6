"""Wraps each published `value` finding without a history as a model, and counts those that get a workaround.

usage: python -m benchmarks.workarounds reports/ort-webgpu-0.6.0 [NAME_PART...]

The models of one runtime share a process, and a search stops at its first workaround.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from conformance import Case, load_report
from conformance.commands.model import open_pipeline
from conformance.core.verdicts import Verdict
from conformance.models.check import create_checks
from conformance.models.settings import ModelSettings
from conformance.operators.interpreter import evaluate_case
from conformance.pipeline.source import CaseSource
from conformance.reports.model import Report
from conformance.reports.reproducers import read_reproducer
from conformance.targets.protocol import TargetSpec
from conformance.workarounds.search import WorkaroundSearch


def iter_findings(directory: Path, report: Report) -> Iterator[tuple[str, Case]]:
    for finding in report.findings:
        if finding.verdict == Verdict.VALUE and finding.reproducer and not finding.history:
            yield Path(finding.reproducer).stem, read_reproducer(directory / finding.reproducer)


def get_target(report: Report) -> TargetSpec:
    arguments = dict(zip(report.target_arguments[::2], report.target_arguments[1::2]))
    return TargetSpec(arguments["--target"], browser=arguments.get("--browser"))


def save_as_model(case: Case, path: Path) -> Path:
    """An exported model declares the types and ranks of its outputs."""
    outputs = {
        name: (y.dtype, [f"{name}_{axis}" for axis in range(y.ndim)])
        for name, y in zip(case.outputs, evaluate_case(case))
    }
    onnx.save(replace(case, declared_outputs=outputs).to_model(), path)
    return path


def describe_result(report: Report) -> tuple[str, Sequence[str]]:
    """The outcome, with the workaround's changes or the rejected candidates."""
    assert report.fix is not None
    for workaround in report.workarounds[:1]:
        if workaround.target:
            return "another build", workaround.changes
        return "on the GPU" if workaround.stays_on_gpu else "partly on the CPU", workaround.changes
    outcome = "none" if report.fix.unresolved else "unchecked" if report.fix.unchecked else "passes"
    return outcome, report.fix.rejected


def main(directory: Path, name_parts: list[str]) -> None:
    published = load_report(directory / "findings.json")
    target, counts = get_target(published), Counter[str]()
    with TemporaryDirectory() as out:
        settings = ModelSettings(path=directory, target=target, jobs=1, shrink=False, out=Path(out))
        with open_pipeline(settings, None) as (pipeline, scratch):

            def iter_sources() -> Iterator[CaseSource]:
                for name, case in iter_findings(directory, published):
                    if not any(part in name for part in name_parts or [""]):
                        continue
                    path = save_as_model(case, scratch / f"{name}.onnx")
                    (check,) = create_checks(replace(settings, path=path, inputs=case.feeds), scratch)
                    check.variant = name
                    pipeline.pool.workers[0].reset_context()
                    yield check
                    yield (search := WorkaroundSearch(pipeline, check, stops_at_first=True))
                    report = replace(pipeline.build_report()[0], fix=None, workarounds=[])
                    outcome, details = describe_result(search.complete_report(report))
                    counts[outcome] += 1
                    print(f"{name}: {outcome}: {'; '.join(details)}", flush=True)

            pipeline.run_sources(iter_sources())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{directory.name}, {counts.total()} findings: {summary}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
