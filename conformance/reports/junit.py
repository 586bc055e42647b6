"""JUnit XML: a test for each finding, each operator that has passes, and each case from a file."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import Verdict
from conformance.reports import formatting
from conformance.reports.model import FileResult, Finding, Report
from conformance.reports.status import is_blocking, is_failure, is_unchecked


def render_junit(report: Report, directory: Path) -> str:
    root = Element("testsuites", name="conformance", time=f"{report.seconds:.3f}")
    suite = SubElement(root, "testsuite", name=formatting.format_target(report), time=f"{report.seconds:.3f}")
    properties = SubElement(suite, "properties")
    for name, value in {"adapter": report.target.adapter, "seed": report.seed, **report.counts}.items():
        SubElement(properties, "property", name=escape_line(name), value=escape_line(value))

    run_test = _add_test(suite, "conformance", "the run is complete and a case passed on the GPU")
    if not report.complete or is_unchecked(report):
        SubElement(run_test, "error", message=formatting.format_outcome(report))
    for finding in report.findings:
        test = _add_test(suite, finding.operator or "conformance", formatting.format_cause(finding))
        status = _add_status(test, report, finding, formatting.format_signature(finding))
        status.text = "\n".join(
            formatting.align_rows(formatting.list_full_details(report, finding, directory))
        )
    for operator, results in report.operators.items():
        if pass_count := sum(counts.get(Verdict.PASS, 0) for counts in results.types.values()):
            test = _add_test(suite, operator, f"{operator} pass")
            SubElement(test, "system-out").text = format_count(pass_count, "case")
    for result in report.files:
        test = _add_test(suite, result.operator or "conformance", f"{result.name} ({result.origin})".strip())
        if result.verdict != Verdict.PASS:
            _add_status(test, report, result, escape_line(result.message))

    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {name: str(sum(1 for _ in suite.iter(tag))) for name, tag in tags.items()}
    root.attrib.update(totals)
    suite.attrib.update(totals)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_test(suite: Element, class_name: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=escape_line(class_name), name=escape_line(name))


def _add_status(test: Element, report: Report, result: Finding | FileResult, message: str) -> Element:
    message = message or formatting.VERDICT_DESCRIPTIONS[result.verdict]
    if is_blocking(report, result):
        tag = "failure" if is_failure(report, result) else "error"
        return SubElement(test, tag, type=result.verdict.value, message=message)
    reason = f"{result.verdict}: {message}" if result.known is None else f"known: {escape_line(result.known)}"
    return SubElement(test, "skipped", message=reason)
