from pathlib import Path

from report_samples import make_finding, make_report, save_report, use_temporary_directory  # noqa: F401

from benchmarks.hunt import publish_report


def test_publishing_replaces_the_runtime_and_updates_the_index():
    Path("published/wgsl-0.0.1").mkdir(parents=True)
    Path("published/README.md").write_text("<!-- top -->\n\n| old |\n\ntext\n\n<!-- campaigns -->\n\n")
    findings = [
        make_finding("Acos", "error", reproducer="a", confirmed=True, message="a | b"),
        make_finding("Conv", conditions=["group > 1"], reproducer="b", confirmed=True),
        make_finding("Relu", reproducer="c", confirmed=False),
    ]
    save_report(make_report(*findings, selection={"time": 5, "examples": 8}))
    directory = publish_report(Path("out"), Path("published"))
    assert sorted(path.name for path in directory.parent.iterdir()) == [
        "README.md",
        "wgsl-0.1.0",
    ]
    assert len(list(directory.glob("*.jsonc"))) == 2
    index = Path("published/README.md").read_text()
    assert "| 1 | `Conv` | `group > 1` |" in index and "`a \\| b`" in index
    assert "| old |" not in index and "\n\ntext\n" in index


def test_findings_whose_reproducers_meet_each_others_conditions_share_a_row():
    conditions = {"value": "X.size > 2", "error": "X.rank == 1", "crash": "X.size > 3"}
    findings = [
        make_finding("Relu", verdict, [condition], reproducer=verdict, confirmed=True)
        for verdict, condition in conditions.items()
    ]
    Path("published").mkdir()
    Path("published/README.md").write_text("<!-- top -->\n\n<!-- campaigns -->\n\n")
    save_report(make_report(*findings, selection={"time": 5, "examples": 8}), size=3)
    page = (publish_report(Path("out"), Path("published")) / "README.md").read_text()
    assert [row.count("[file]") for row in page.splitlines() if "[file]" in row] == [2, 1]
