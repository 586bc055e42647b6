from pathlib import Path

import pytest
from report_samples import (
    MARKUP_TEXT,
    make_concat_finding,
    make_finding,
    make_report,
    save_report,
    use_temporary_directory,  # noqa: F401
)

from conformance.cli import main
from conformance.core.errors import UserError
from conformance.core.verdicts import Verdict
from conformance.reports.known import KnownFailures, update_stale_entries
from conformance.reports.model import KnownFailure, KnownFailureCheck

FILE = Path("known-failures.toml")
FORMAT_1 = """\
# Ours.
format = 1

[[failure]]
operator = "Concat"
verdict = "value"
conditions = ["input 1 is empty", "type float32"]
reason = "Reported upstream"  # in May

[[failure]]
operator = "Pad"
verdict = "error"
signature = "bad pads"
reason = "Old"\
"""


def load_known(text):
    FILE.write_bytes(text.encode())
    return KnownFailures.load(FILE)


@pytest.mark.parametrize(
    "text", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n")], ids=["clean", "windows"]
)
def test_an_entry_matches_its_cause_and_no_other(text):
    known, features = load_known(text), {"input 1 is empty", "type float32", "rank>=3"}
    assert known.match("Concat", Verdict.VALUE, "any", features).reason == "Reported upstream"
    assert known.match("Pad", Verdict.ERROR, "bad pads", ()).reason == "Old"
    assert not known.match("Concat", Verdict.VALUE, "", features - {"type float32"})
    assert not known.match("Concat", Verdict.SHAPE, "", features)
    assert not known.match("Split", Verdict.VALUE, "", features)
    assert not known.match("Pad", Verdict.ERROR, "out of memory", features)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("conditions", "condition", r"failure 1 \(Concat\).*did you mean 'conditions'"),
        ('"error"', '"eror"', "did you mean 'error'"),
        ('"error"', '"pass"', "cannot have the verdict 'pass'"),
        ('reason = "Old"', "", r"failure 2 \(Pad\) has no reason"),
        ('"Old"', '" "', "has no reason"),
        ('["input 1 is empty", "type float32"]', '"empty"', "Expected `array.*conditions"),
        ('"Pad"', "Pad", "line 11"),
        ("[[failure]]", "[[failures]]", "did you mean 'failure'"),
        ("format = 1", "format = 3", "upgrade"),
    ],
)
def test_invalid_entry_is_explained(old, new, message):
    with pytest.raises(UserError, match=message):
        load_known(FORMAT_1.replace(old, new))


def test_entry_without_reproducer_is_never_reported_as_fixed():
    entries = load_known(FORMAT_1).entries
    pad = make_finding("Pad", "error", signature="bad pads", known="Old")
    report = update_stale_entries(make_report(pad, passes=["Concat"], known_failures=entries))
    assert (report.stale_known, report.unmatched_known) == (
        [],
        ["Concat value when input 1 is empty, type float32"],
    )


@pytest.mark.parametrize(("verdict", "expected"), [("pass", ["Add value"]), ("value", []), ("fallback", [])])
def test_entry_is_stale_only_if_its_reproducer_passes(verdict, expected):
    entry = KnownFailure("Add", Verdict.VALUE, "old", reproducer="[]")
    checks = [KnownFailureCheck(0, Verdict(verdict), 0, 0)]
    report = update_stale_entries(make_report(known_failures=[entry], known_checks=checks))
    assert (report.stale_known, report.unmatched_known) == (expected, [])


def test_format_2_entry_matches_file_cases_by_digest_only():
    known = load_known(FORMAT_1 + '\ncases = {abc = "a.jsonc:1"}')
    assert known.match("Pad", Verdict.ERROR, "another message", (), "abc")
    assert not known.match("Pad", Verdict.CRASH, "bad pads", (), "abc")
    assert not known.match("Pad", Verdict.ERROR, "bad pads", (), "def")
    assert not known.match("Pad", Verdict.ERROR, "bad pads", ())


def test_accept_writes_failures_only_and_is_idempotent():
    markup_finding = make_finding(MARKUP_TEXT, "error", [MARKUP_TEXT + "\x7f😀\\"], signature=MARKUP_TEXT)
    others = [make_finding(verdict=verdict) for verdict in ("fallback", "invalid")]
    save_report(make_report(make_concat_finding(), markup_finding, *others), "reports/latest")
    assert main(["accept"]) == 0
    text, known = FILE.read_text(), KnownFailures.load(FILE)
    assert len(known.entries) == 2
    assert known.match(MARKUP_TEXT, Verdict.ERROR, MARKUP_TEXT, markup_finding.conditions)
    assert "the last column" in known.match("Concat", Verdict.VALUE, "", ["input 1 is empty"]).reason
    assert main(["accept"]) == 0 and FILE.read_text() == text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_accept_preserves_comments_and_line_endings(newline):
    before = FORMAT_1.replace("\n", newline)
    load_known(before)
    save_report(make_report(make_finding("Pad", "error", ["rank>=3"], signature="bad pads"), make_finding()))
    assert main(["accept", "out", "--reason", "New"]) == 0
    after = FILE.read_bytes().decode()
    assert after.startswith(before.replace("format = 1", "format = 2")) and after.count("\n") == after.count(
        newline
    )
    assert [entry.reason for entry in KnownFailures.load(FILE).entries] == [
        "Reported upstream",
        "Old",
        "New",
    ]


@pytest.mark.parametrize("text", ["my notes", "failure = []", "[project]\nname = 'x'"])
def test_accept_rejects_file_that_it_cannot_extend(text):
    FILE.write_text(text)
    save_report(make_report(make_finding()))
    assert main(["accept", "out"]) == 2 and FILE.read_text() == text
