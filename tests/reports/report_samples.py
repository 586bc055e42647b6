"""Synthetic reports for tests."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from conformance.core.case import Case
from conformance.core.mismatch import Mismatch, Picture
from conformance.core.verdicts import Verdict
from conformance.reports.directory import ReportDirectory
from conformance.reports.model import FileResult, Finding, NodeSummary, OperatorResults, Report
from conformance.targets.protocol import TargetInfo

MARKUP_TEXT = (
    '../<img src=x onerror="document.title=1"></pre>]]>`|[a](b)\x1b[2J\x00\u202e\n::error::```\n# $(id)'
)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Isolates commands from this project's pyproject.toml and from the step summary of its CI job."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def make_finding(operator="Add", verdict="value", conditions=(), count=1, **fields):
    return Finding(operator, Verdict(verdict), count, conditions=list(conditions), **fields)


def make_concat_finding(**fields):
    picture = Picture(
        0,
        0,
        [[1.0, 2.0, 0.0], [4.0, 5.0, "NaN"]],
        [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]],
        [[False, False, True]] * 2,
    )
    mismatch = Mismatch("output_0", [2, 3], [0, 2], 0.0, 3.0, 0.5, 6.0, 2, "the last column", picture)
    node = NodeSummary("Concat", 13, {"axis": "-1"}, ["float32[2, 3]", "float32[2, 0]"])
    fields = {"nodes": [node], "mismatch": mismatch, "reproducer": "tail", "origin": "Concat #4"} | fields
    return make_finding("Concat", "value", ["input 1 is empty"], 9, **fields)


def make_report(*findings, passes=("Add",), **fields):
    """Returns a report whose counts match `findings`, with ten passes for each operator in `passes`."""
    counts, operators = Counter(), {}
    rows = [(name, "pass", 10) for name in passes] + [
        (f.operator, f.verdict.value, f.count) for f in findings
    ]
    for operator, verdict, count in rows:
        counts[verdict] += count
        results = operators.setdefault(operator, OperatorResults({"float32": Counter()}, {"rank": 1}))
        results.types["float32"][verdict] += count
    fields = {"target": TargetInfo("wgsl", "0.1.0", "llvmpipe"), "seed": 7, "operators": operators} | fields
    return Report(counts=dict(counts), distinct=counts.total(), findings=list(findings), **fields)


def make_markup_report():
    node = NodeSummary(MARKUP_TEXT, 1, {MARKUP_TEXT: MARKUP_TEXT}, [MARKUP_TEXT])
    text = {
        "node": MARKUP_TEXT,
        "signature": MARKUP_TEXT,
        "message": MARKUP_TEXT,
        "origin": MARKUP_TEXT,
        "nodes": [node],
    }
    report = make_report(
        make_finding(MARKUP_TEXT, "error", [MARKUP_TEXT], reproducer=MARKUP_TEXT, **text),
        make_finding(MARKUP_TEXT, "crash", [MARKUP_TEXT], known=MARKUP_TEXT, **text),
        make_finding(MARKUP_TEXT, "fallback", [MARKUP_TEXT], **text),
        passes=[MARKUP_TEXT],
        target=TargetInfo(MARKUP_TEXT, MARKUP_TEXT, MARKUP_TEXT),
        target_arguments=["--shaders", MARKUP_TEXT],
        files=[FileResult(MARKUP_TEXT + "\udc80", MARKUP_TEXT, MARKUP_TEXT, Verdict.INVALID, MARKUP_TEXT)],
        stale_known=[MARKUP_TEXT],
    )
    report.operators[MARKUP_TEXT].kinds[MARKUP_TEXT] = 1
    report.operators[MARKUP_TEXT].types[MARKUP_TEXT] = {"pass": 1}
    return report


def save_report(report, path="out", size=3, keep=(), **options):
    x = np.arange(size, dtype=np.float32)
    cases = {
        f.reproducer: Case.single("Relu", [x], name=f.reproducer) for f in report.findings if f.reproducer
    }
    return ReportDirectory(path, keep).save(report, cases, **options)


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {os.path.relpath(path, directory): path.read_bytes() for path in files}
