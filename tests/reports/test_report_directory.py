import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from report_samples import (
    make_concat_finding,
    make_finding,
    make_markup_report,
    make_report,
    read_files,
    save_report,
    use_temporary_directory,  # noqa: F401
)

from conformance.casefile import read_cases
from conformance.core.errors import UserError
from conformance.core.verdicts import Verdict
from conformance.reports import manifest
from conformance.reports.directory import ReportDirectory
from conformance.reports.manifest import MANIFEST
from conformance.reports.model import OperatorResults
from conformance.reports.model_results import ModelResults
from conformance.reports.storage import load_report, serialize_report

OUT = Path("out")
REPORT_FILES = {"report.json", "junit.xml", "summary.md", "report.html", MANIFEST}


def test_saved_report_and_reproducer_round_trip():
    saved = save_report(make_report(make_concat_finding(), shard=(1, 2)), size=5000)
    assert load_report(OUT) == load_report(OUT / "report.json") == saved
    path = saved.findings[0].reproducer
    assert path.startswith("findings/concat-value-input-1-is-empty-")
    assert read_cases(OUT / path)[0].inputs["input_0"].size == 5000
    assert "the last column" in (OUT / path).read_text()
    assert ReportDirectory(OUT).list_previous_failures() == [(saved.findings[0], OUT / path)]


def test_format_1_report_loads_every_field():
    path = Path(__file__).with_name("format-1") / "report.json"
    stored, loaded = json.loads(path.read_text()), json.loads(serialize_report(load_report(path)))

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old

    assert contains(loaded, stored)
    assert load_report(path).findings[0].mismatch.picture.got[1][2] == "NaN"


def test_json_is_strict():
    report = make_report(operators={"Add": OperatorResults(allowance_used=float("inf"))})
    assert json.loads(serialize_report(report), parse_constant=pytest.fail)
    assert load_report(save_report(report) and OUT).operators == report.operators


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a report"),
        ("[]", "no format number"),
        pytest.param("[" * 100_000, "not a report", id="deep"),
        ('{"format": 2}', "upgrade"),
        ('{"format": 1}', "missing required field `target`"),
        (
            serialize_report(make_report(make_finding())).replace('"count": 1', '"count": "x"'),
            r"findings\[0\].count",
        ),
    ],
)
def test_invalid_report_is_explained_and_preserved(text, message):
    directory = ReportDirectory(OUT)
    (OUT / "report.json").write_text(text)
    with pytest.raises(UserError, match=message):
        load_report(OUT)
    assert directory.list_previous_failures() == []
    with pytest.raises(UserError, match="not written by conformance"):
        ReportDirectory(OUT)
    assert (OUT / "report.json").read_text() == text


def test_unusable_directory_is_rejected_before_the_run():
    Path("file").write_text("mine")
    for path in ("file", "file/below"):
        with pytest.raises(UserError, match="file"):
            ReportDirectory(path)


def save_after_passing_rerun(report):
    directory = ReportDirectory(OUT)
    for reproducer in directory.list_stored_reproducers():
        directory.record_rerun(reproducer, Verdict.PASS)
    directory.save(report, {})


def test_concurrent_runs_keep_each_others_reproducers():
    def save_finding(index):
        return save_report(make_report(make_concat_finding()), size=5000 + index).findings[0].reproducer

    with ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(save_finding, range(4)))
    assert [read_cases(OUT / path)[0].size for path in paths] == [5000, 5001, 5002, 5003]
    assert len(load_report(OUT).retained_reproducers) == 3


def test_same_case_replaces_its_reproducer_only_on_the_same_target():
    save_report(make_report(make_concat_finding()))
    assert save_report(make_report(make_concat_finding(message="new"))).retained_reproducers == []
    other = make_report(make_concat_finding(), target_arguments=["--target", "ort-webgpu"])
    assert len(save_report(other).retained_reproducers) == 1


def test_model_report_contains_no_absolute_path(tmp_path):
    arguments = ["--shaders", str(tmp_path / "edited"), "--target", f"ort-webgpu@{tmp_path.parent}/a.so"]
    report = make_report(make_concat_finding(), model=ModelResults("m.onnx", 1), target_arguments=arguments)
    assert save_report(report, tmp_path / "out").target_arguments == arguments
    assert not any(str(tmp_path.parent).encode() in content for content in read_files(OUT).values())


def test_reproducer_is_kept_until_its_rerun_passes():
    save_report(make_report(make_concat_finding()), size=5000)
    assert any(name.endswith(".npy") for name in read_files(OUT))
    before = read_files(OUT / "findings")
    save_report(make_report(make_finding(verdict="fallback", reproducer="fallback")))
    save_report(make_report(make_concat_finding(known="old")), size=5000)
    save_report(make_report())
    assert read_files(OUT / "findings") == before
    save_after_passing_rerun(make_report())
    assert set(read_files(OUT)) == REPORT_FILES
    save_report(make_report(), formats=[])
    assert set(read_files(OUT)) == {"report.json", MANIFEST}


def test_user_files_and_edited_files_are_preserved(capsys):
    first = save_report(make_report(make_concat_finding())).findings[0].reproducer
    user_files = {
        first: b"// edited",
        "summary.md": b"mine",
        "notes.txt": b"mine",
        "findings/mine.jsonc": b"[]",
    }
    for name, text in user_files.items():
        (OUT / name).write_bytes(text)
    second = save_report(make_report(make_concat_finding())).findings[0].reproducer
    assert second != first and len(read_cases(OUT / second)) == 1
    assert "writing summary-2.md instead" in capsys.readouterr().err
    save_after_passing_rerun(make_report())
    assert read_files(OUT).items() >= user_files.items()
    assert set(read_files(OUT)) == {*REPORT_FILES, *user_files, "summary-2.md"}


def test_manifest_entries_and_symlinks_cannot_modify_other_files(tmp_path):
    (OUT / "findings").mkdir(parents=True)
    names = [
        "../secret",
        str(tmp_path / "secret"),
        "findings/../../secret",
        "notes.txt",
        "findings/a",
        "junit.xml",
    ]
    digest = hashlib.sha256(b"mine").hexdigest()
    for path in (Path("secret"), OUT / "notes.txt"):
        path.write_text("mine")
    listing = json.dumps({"files": [{"path": name, "sha256": digest} for name in names]})
    Path("listing").write_text(listing)
    for name, target in (("findings/a", "secret"), ("junit.xml", "secret"), (MANIFEST, "listing")):
        (OUT / name).symlink_to(tmp_path / target)
    save_report(make_report(make_concat_finding()))
    assert [(OUT / name).read_text() for name in names] == ["mine"] * len(names)
    assert Path("listing").read_text() == listing


def test_symlinked_findings_directory_is_rejected(tmp_path):
    OUT.mkdir()
    (OUT / "findings").symlink_to(tmp_path)
    with pytest.raises(UserError, match="link"):
        ReportDirectory(OUT)


def test_previous_failures_exclude_paths_outside_the_directory():
    directory = ReportDirectory(OUT)
    Path("outside.jsonc").write_text("[]")
    paths = ["../outside.jsonc", "findings/gone.jsonc", "\0", "x" * 5000]
    (OUT / "report.json").write_text(
        serialize_report(make_report(*(make_finding(reproducer=path) for path in paths)))
    )
    assert directory.list_previous_failures() == []


@pytest.mark.parametrize("replayed", ["{}", "findings", "."])
def test_replay_keeps_every_reproducer(replayed):
    saved = save_report(make_report(make_concat_finding(), make_finding(reproducer="other")))
    before = read_files(OUT / "findings")
    for _ in range(3):
        save_report(
            make_report(make_concat_finding()),
            size=2,
            keep=[OUT / replayed.format(saved.findings[0].reproducer)],
        )
        assert read_files(OUT / "findings").items() >= before.items()
    assert len(read_files(OUT / "findings")) == len(before) + 1


def test_reproducer_names_are_stable_and_unique():
    alone = save_report(make_report(make_concat_finding()), "a").findings[0].reproducer
    duplicate = replace(make_concat_finding(reproducer="twin"), count=1, origin="elsewhere")
    paths = [
        f.reproducer
        for f in save_report(
            make_report(duplicate, make_concat_finding(), make_finding(reproducer="x")), "b"
        ).findings
    ]
    assert paths[0] == alone and len(set(paths)) == 3


def test_markup_affects_neither_paths_nor_reproducer_syntax(tmp_path):
    path = save_report(make_markup_report()).findings[0].reproducer
    assert set(read_files(tmp_path)) == {f"out/{name}" for name in (*REPORT_FILES, path)}
    assert read_cases(OUT / path)[0].operator == "Relu"


@pytest.mark.parametrize("writes", range(7))
def test_failed_save_leaves_a_usable_directory(writes, monkeypatch):
    save_report(make_report(make_finding(reproducer="old")))
    remaining_writes, write = iter(range(writes)), manifest.write_atomically

    def write_until_full(path, data):
        if next(remaining_writes, None) is None:
            raise OSError(28, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(manifest, "write_atomically", write_until_full)
        save_report(make_report(make_concat_finding()))
    assert (OUT / load_report(OUT).findings[0].reproducer).exists()
    save_after_passing_rerun(make_report())
    assert set(read_files(OUT)) == REPORT_FILES


def test_the_step_summary_is_appended_to(monkeypatch):
    Path("step.md").write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    save_report(make_report())
    assert Path("step.md").read_text() == "earlier step\n\n" + (OUT / "summary.md").read_text()


def test_an_interrupted_run_keeps_the_earlier_reproducers():
    earlier = save_report(make_report(make_concat_finding()))
    save_report(make_report(complete=False))
    assert (OUT / earlier.findings[0].reproducer).exists()
