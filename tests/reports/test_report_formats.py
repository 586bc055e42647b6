import io
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report_samples import (
    make_concat_finding,
    make_finding,
    make_markup_report,
    make_report,
    use_temporary_directory,  # noqa: F401
)

from conformance.core.verdicts import Verdict
from conformance.reports import junit, markdown
from conformance.reports.model import FileResult
from conformance.reports.status import exit_code
from conformance.reports.terminal import Progress, print_report


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_report(report, directory="out", stream=None):
    stream = stream or io.StringIO()
    print_report(report, directory, stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("report", "code"),
    [
        (make_report(), 0),
        (make_report(make_finding(verdict="hang")), 1),
        (make_report(make_finding(known="old")), 0),
        (make_report(make_finding(known="old"), passes=()), 2),
        (make_report(make_finding(known="old", controls=["[]"]), passes=()), 0),
        (make_report(make_finding(verdict="indeterminate"), passes=()), 2),
        (make_report(make_finding(verdict="disputed"), passes=()), 2),
        (make_report(make_finding(verdict="overflow")), 1),
        (make_report(make_finding(known="old"), make_finding()), 1),
        (make_report(make_finding(verdict="fallback")), 0),
        (make_report(make_finding(verdict="fallback"), fail_on=[Verdict.FALLBACK]), 1),
        (make_report(make_finding(verdict="fallback", known="old"), fail_on=[Verdict.FALLBACK]), 0),
        (make_report(make_finding(verdict="invalid")), 2),
        (make_report(make_finding(verdict="invalid"), make_finding()), 1),
        (make_report(make_finding(verdict="fallback"), passes=()), 2),
        (make_report(passes=()), 2),
        (make_report(passes=(), shard=(2, 2)), 0),
        (make_report(make_finding(), complete=False), 130),
    ],
)
def test_every_format_agrees_with_the_exit_code(report, code):
    assert exit_code(report) == code
    prefix = {0: "Passed", 1: "Failed", 2: "Error", 130: "Interrupted"}[code]
    assert capture_report(report).splitlines()[-1].startswith(prefix)
    assert markdown.render_markdown(report, Path()).startswith(f"## Conformance · {prefix}")
    root = ElementTree.fromstring(junit.render_junit(report, Path()))
    assert (int(root.get("failures")) + int(root.get("errors")) > 0) == (code != 0)


def test_divergence_shows_case_conditions_values_and_command():
    text = capture_report(
        make_report(make_concat_finding(), target_arguments=["--shaders", "it's $mine"]), "my out"
    )
    assert text.splitlines()[:6] == [
        "value: Concat: wrong values (#1, 9 cases)",
        "   case | Concat(float32[2, 3], float32[2, 0], axis=-1), opset 13",
        "   when | input 1 is empty",
        "  wrong | 2 elements of output_0[2, 3]: the last column",
        "  worst | at [0, 2]: actual 0, expected 3, tolerance 0.5 (the error is 6 times that)",
        "  first | Concat #4",
    ]
    command = re.search(r"repeat \| (.*)", text)[1]
    assert shlex.split(command) == ["conformance", "run", "my out/tail", "--shaders", "it's $mine"]


def test_many_fallbacks_are_summarized():
    fallbacks = [make_finding(f"Op{i}", "fallback") for i in range(500)]
    invalid_file = FileResult("a.jsonc:3", "a", "", Verdict.INVALID, "a comma is missing")
    text = capture_report(make_report(*fallbacks, make_concat_finding(), files=[invalid_file]))
    assert len(text.splitlines()) < 20
    assert "invalid: a.jsonc:3: a comma is missing" in text and "500 fallback" in text


def test_colour_is_for_terminals_only(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" in capture_report(make_report(), stream=Terminal())
    assert "\x1b" not in capture_report(make_report())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in capture_report(make_report(), stream=Terminal())


def test_progress_updates_are_throttled(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    log, terminal = io.StringIO(), Terminal()
    for stream in (log, terminal):
        progress = Progress(stream, clock=(step / 100 for step in range(10**6)).__next__)
        for done in range(2500):
            progress.update(done, 2500, {"pass": done}, "Add\n" * 50)
        progress.close()
    assert log.getvalue().count("\n") == 2 and "\x1b" not in log.getvalue()
    assert "\n" not in terminal.getvalue() and 200 < terminal.getvalue().count("\r") < 260


def test_terminal_escapes_control_characters():
    lines = capture_report(make_markup_report()).split("\n")
    assert all(line.isprintable() and not line.lstrip().startswith("::") for line in lines)


def test_junit_escapes_markup():
    root = ElementTree.fromstring(junit.render_junit(make_markup_report(), Path()).encode())
    assert root.find(".//img") is None and "<img" in root.find(".//failure").text
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "1", "1", "2"]


def test_markdown_puts_user_text_in_code():
    text = markdown.render_markdown(make_markup_report(), Path())
    without_blocks = re.sub(r"(?ms)^(`{3,})text\n.*?^\1$", "", text)
    outside_code = re.sub(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)", "", without_blocks)
    assert "<img" in text and all(line.isprintable() for line in text.split("\n"))
    assert not re.search(r"[<`\[$]|::", outside_code)


def test_markdown_fits_a_step_summary():
    report = make_report(*(make_finding(f"Op{i}", "error", message="x" * 900 + "\n") for i in range(3000)))
    text = markdown.render_markdown(report, Path())
    assert len(text.encode()) < 2**20 and "more are in the full report" in text
