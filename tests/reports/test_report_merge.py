from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_samples import (
    make_concat_finding,
    make_finding,
    make_report,
    read_files,
    save_report,
    use_temporary_directory,  # noqa: F401
)

from conformance.cli import main
from conformance.core.verdicts import Verdict
from conformance.reports.comparison import Comparison, compare_reports
from conformance.reports.merge import coalesce_findings
from conformance.reports.model import FileResult, KnownFailure
from conformance.reports.storage import load_report
from conformance.targets.protocol import TargetInfo

findings = st.builds(
    make_finding,
    verdict=st.sampled_from(["value", "error"]),
    conditions=st.lists(st.sampled_from("abc"), unique=True),
    count=st.integers(1, 5),
    size=st.integers(0, 2),
    known=st.sampled_from([None, "old"]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(findings, max_size=8).flatmap(lambda some: st.tuples(st.just(some), st.permutations(some))))
def test_coalescing_ignores_order_and_loses_no_case(orders):
    coalesced = coalesce_findings(orders[0])
    assert coalesced == coalesce_findings(orders[1]) == coalesce_findings(coalesced)
    assert sum(f.count for f in coalesced) == sum(f.count for f in orders[0])


def test_general_finding_absorbs_narrower_one_and_keeps_smallest_reproducer():
    unrelated = [
        make_finding(conditions="b"),
        make_finding(conditions="a", known="old"),
        make_finding(conditions="a", signature="x"),
    ]
    small = make_finding(conditions="a", size=4, reproducer="small")
    related = [
        replace(small, size=9, reproducer="large"),
        small,
        make_finding(conditions="ac", reproducer="special"),
    ]
    coalesced = coalesce_findings(unrelated + related)
    assert len(coalesced) == 4 and replace(small, count=3) in coalesced


def test_merged_shards_equal_unsharded_run():
    relu = make_finding("Relu", conditions="a", reproducer="own", size=2)
    in_graph = make_finding("Relu", conditions="ab", reproducer="graph")
    pad = make_finding("Pad", known="old")
    known = {"known_failures": [KnownFailure(name, Verdict.VALUE, "old") for name in ("Pad", "Add")]}
    files = [FileResult(f"a.jsonc:{line}", "a", "Add", Verdict.PASS) for line in (9, 10)]
    whole = coalesce_findings([relu, in_graph, pad, make_concat_finding()])
    save_report(
        make_report(*whole, passes=["Add", "Pad"], files=files, unmatched_known=["Add value"], **known),
        "all",
        5000,
    )
    first = make_report(in_graph, pad, make_concat_finding(), files=files[1:], shard=(1, 3), **known)
    second = make_report(
        relu, passes=["Pad"], files=files[:1], unmatched_known=["Pad value"], shard=(2, 3), **known
    )
    for report in (first, second):
        report.operators["Pad"].kinds = {"rank": int(report is first)}
        report.operators["Relu"].kinds = {"rank": int(report is first)}
    for name, report in {"1": first, "2": second, "3": make_report(passes=(), shard=(3, 3), **known)}.items():
        save_report(report, name, 5000)
    assert main(["merge", "3", "1", "2/report.json", "--out", "merged"]) == 1
    assert Path("merged/report.json").read_text() == Path("all/report.json").read_text()
    assert read_files("merged/findings") == read_files("all/findings")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"shard": None}, "not a shard"),
        ({"shard": (1, 2)}, "shard 1/2 is given twice"),
        ({"shard": (2, 3)}, "number of shards"),
        ({"complete": False}, "incomplete"),
        ({"seed": 8}, "seed: 7 and 8"),
        ({"selection": {"examples": 5}}, "examples"),
        ({"target": TargetInfo("wgsl", "0.2.0", "llvmpipe")}, "target"),
        ({"known_failures": [KnownFailure("Add", Verdict.VALUE, "old")]}, "known failures"),
    ],
)
def test_mismatched_shards_are_rejected(second, message, capsys):
    save_report(make_report(shard=(1, 2)), "1", formats=[])
    save_report(make_report(**{"shard": (2, 2)} | second), "2", formats=[])
    assert main(["merge", "1", "2", "--out", "merged"]) == 2
    assert message in capsys.readouterr().err and not Path("merged").exists()


def test_missing_shards_and_reproducers_are_named(capsys):
    saved = save_report(make_report(make_concat_finding(), shard=(2, 3)), "2")
    assert main(["merge", "2"]) == 2 and "missing: 1/3, 3/3" in capsys.readouterr().err
    assert main(["merge", "2", "--out", "2"]) == 2 and load_report("2") == saved
    Path("2", saved.findings[0].reproducer).unlink()
    assert main(["merge", "2"]) == 2 and "lacks its reproducer" in capsys.readouterr().err


def test_shards_that_are_all_empty_do_not_pass():
    save_report(make_report(passes=(), shard=(1, 1)))
    assert main(["merge", "out"]) == 2


def compare_findings(old, new, verdict=None, **fields):
    return compare_reports(
        make_report(*old, **fields), make_report(*new), lambda *_: False, lambda _: verdict
    )


@pytest.mark.parametrize(
    ("verdict", "group"),
    [("pass", "fixed"), ("value", "still_failing"), ("fallback", "not_run"), (None, "not_run")],
)
def test_absent_finding_is_classified_by_its_rerun(verdict, group):
    assert compare_findings([make_finding()], [], verdict) == Comparison(**{group: [make_finding()]})


def test_finding_is_new_unless_old_conditions_cover_it():
    narrow, wide = make_finding(conditions="ab"), make_finding(conditions="a")
    assert compare_findings([wide], [narrow]).unchanged == [narrow]
    assert compare_findings([narrow], [wide]).new == [wide]


def test_file_case_that_passed_before_is_new_under_old_conditions():
    files = [FileResult("a.jsonc:1", "a", "Add", Verdict.PASS, digest="abc")]
    assert compare_findings([make_finding()], [make_finding(count=2, file_cases=["abc"])], files=files).new
