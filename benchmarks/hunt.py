"""Runs a campaign on a real runtime, and publishes its confirmed findings under reports/."""

import argparse
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import conformance
from conformance.casefile import compute_case_digest
from conformance.core.text import escape_line, format_count
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.reports import formatting
from conformance.reports.directory import ReportDirectory
from conformance.reports.markdown import format_code
from conformance.reports.model import Finding, Report
from conformance.reports.ranking import rank_findings
from conformance.reports.reproducers import read_reproducer
from conformance.reports.storage import serialize_report
from conformance.targets import split_name
from conformance.targets.protocol import TargetInfo
from conformance.triage.features import CaseFeatures
from conformance.triage.operator_variants import get_base_operator

REPORTS_DIRECTORY = Path(__file__).parents[1] / "reports"
_SUMMARY_FILE = "findings.json"
_TOP_COUNT = 10
_UNLIMITED_SECONDS = 86_400  # a run needs a time limit to be a campaign


def get_faulty_operators(findings: Sequence[Finding]) -> set[str]:
    """A graph counts for no operator, and an operator in the NHWC domain counts as the standard one."""
    labels = {label for f in findings for label in (f.operator, *f.sibling_operators) if "+" not in label}
    return {label.removeprefix("com.ms.internal.nhwc.") for label in labels}


def _format_cell(text: str) -> str:
    return format_code(escape_line(text, 160)).replace("|", "\\|") if text else ""


def _format_result(finding: Finding) -> str:
    text = formatting.format_signature(finding)
    if (worst := finding.mismatch) is not None:
        text = (
            f"{formatting.format_number(worst.got, 7)} instead of {formatting.format_number(worst.wanted, 7)}"
        )
    if finding.history:
        text = f"after {format_count(finding.history, 'other case')}: {text}"
    return f"{formatting.format_problem(finding)}: {_format_cell(text)}"


def group_by_bug(findings: Sequence[Finding], directory: Path) -> list[list[Finding]]:
    """Groups the findings of one operator whose reproducers meet each other's conditions.

    They are one bug that shows as several messages or verdicts. `directory` has the reproducers.
    """
    features = {
        f.reproducer: CaseFeatures(read_reproducer(directory / str(f.reproducer)), f.operator)
        for f in findings
    }

    def covers(first: Finding, second: Finding) -> bool:
        return (
            not _get_base_operators(first).isdisjoint(_get_base_operators(second))
            and bool(first.conditions)
            and all(condition in features[second.reproducer] for condition in first.conditions)
        )

    groups: list[list[Finding]] = []
    for finding in findings:
        if group := next((g for g in groups if covers(g[0], finding) and covers(finding, g[0])), None):
            group.append(finding)
        else:
            groups.append([finding])
    return groups


def _get_base_operators(finding: Finding) -> set[str]:
    return {get_base_operator(label) for label in (finding.operator, *finding.sibling_operators)}


def _format_row(rank: int, findings: Sequence[Finding], last_cell: str) -> str:
    labels = dict.fromkeys(label for f in findings for label in (f.operator, *f.sibling_operators))
    cells = [
        str(rank),
        ", ".join(map(_format_cell, labels)),
        _format_cell(", ".join(findings[0].conditions)),
        "<br>".join(dict.fromkeys(map(_format_result, findings))),
        last_cell,
    ]
    return f"| {' | '.join(cells)} |\n"


def _format_runtime_page(report: Report, directory: Path) -> str:
    target, seconds = " ".join(report.target_arguments), report.selection["time"]
    limits = f"--examples {report.selection['examples']}" + f" --time {seconds:g}" * (
        seconds < _UNLIMITED_SECONDS
    )
    rows = []
    for rank, group in enumerate(group_by_bug(report.findings, directory), 1):
        finding, links = group[0], ", ".join(f"[file]({each.reproducer})" for each in group)
        support = finding.support
        failure_rate = f"{support.matching_failed}/{support.matching}" if support else ""
        case = _format_cell("; ".join(map(formatting.format_node, finding.nodes)))
        rows.append(_format_row(rank, group, f"{failure_rate} | {case} | {links}"))
    return f"""\
# Findings on {_format_runtime(report)}

{len(rows)} confirmed bugs in {len(get_faulty_operators(report.findings))} operators, \
on {report.target.adapter}.
The campaign ran {formatting.format_totals(report)}: {formatting.format_verdict_counts(report.counts)}.

```sh
python -m benchmarks.hunt {target.removeprefix("--target ")} {limits}    # regenerates this directory
conformance run FILE {target}    # repeats one finding
conformance case export FILE --format issue    # writes its bug report
```

"Failing" counts the fresh cases that met the conditions and failed.

| # | Operator | When | Result | Failing | Smallest case | Reproducer |
|--:|---|---|---|--:|---|---|
{"".join(rows)}"""


def _is_same_bug(first: Finding, second: Finding) -> bool:
    """Campaigns share their reproducers, but fit conditions separately."""
    return (first.operator, first.verdict) == (second.operator, second.verdict) and (
        first.nodes == second.nodes
        or (first.signature, first.conditions) == (second.signature, second.conditions)
    )


def _get_support_margin(finding: Finding) -> int:
    """Returns by how many the fresh cases that confirm the conditions outnumber those that contradict them."""
    if (support := finding.support) is None:
        return 0
    return 2 * (support.matching_failed + support.neighbours_passed) - support.matching - support.neighbours


def _format_top_findings(reports: dict[str, Report]) -> str:
    """One row for each operator. It links every runtime that has the bug, and has the best supported conditions."""
    top: dict[str, Finding] = {}
    for finding in rank_findings(f for report in reports.values() for f in report.findings):
        top.setdefault(finding.operator, finding)
    rows = []
    for rank, finding in enumerate(list(top.values())[:_TOP_COUNT], 1):
        matches = {
            name: other
            for name, report in reports.items()
            for other in report.findings
            if _is_same_bug(finding, other)
        }
        links = [
            f"[{_format_runtime(reports[name])}]({name}/{other.reproducer})"
            for name, other in matches.items()
        ]
        rows.append(_format_row(rank, [max(matches.values(), key=_get_support_margin)], ", ".join(links)))
    return "| # | Operator | When | Result | Reproducers |\n|--:|---|---|---|---|\n" + "".join(rows)


def _format_runtime(report: Report) -> str:
    return formatting.format_target(report) + " in Firefox" * bool(_get_runtime_key(report)[1])


def _format_campaigns(reports: dict[str, Report], root: Path) -> str:
    rows = [
        f"| [{_format_runtime(report)}]({name}/README.md) | {report.target.adapter} "
        f"| {sum(report.counts.values()):,} | {len(group_by_bug(report.findings, root / name))} "
        f"| {len(get_faulty_operators(report.findings))} |\n"
        for name, report in reports.items()
    ]
    header = "| Runtime | Adapter | Cases | Bugs | Operators affected |\n|---|---|--:|--:|--:|\n"
    return header + "".join(rows)


def update_index(root: Path) -> None:
    """Rewrites the two tables of README.md, which follow its `<!-- NAME -->` markers."""
    paths = sorted(root.glob(f"*/{_SUMMARY_FILE}"), reverse=True)
    reports = {path.parent.name: conformance.load_report(path) for path in paths}
    text = (root / "README.md").read_text(encoding="utf-8")
    for name, table in (
        ("top", _format_top_findings(reports)),
        ("campaigns", _format_campaigns(reports, root)),
    ):
        before, marker, after = text.partition(f"<!-- {name} -->\n\n")
        text = before + marker + table + re.sub(r"\A(?:\|.*\n)*", "", after)
    (root / "README.md").write_text(text, encoding="utf-8")


def _get_runtime_key(report: Report) -> tuple[str, str]:
    """The target's name, and a suffix for its directory in a browser other than the default."""
    return report.target.name, "-firefox" * report.target.browser.startswith("Firefox")


def _list_published_directories(root: Path, name: str, browser_suffix: str) -> list[Path]:
    pattern = rf"{re.escape(name)}-\d[\d.]*{browser_suffix}"
    return [path for path in root.iterdir() if re.fullmatch(pattern, path.name)]


def seed_campaign(output_directory: Path, name: str) -> None:
    """Saves every runtime's published reproducers as the previous report, whose failures a campaign runs first."""
    published = map(read_reproducer, sorted(REPORTS_DIRECTORY.glob("*-[0-9]*/*.jsonc")))
    cases = {compute_case_digest(case): case for case in published}
    findings = [
        Finding(case.nodes[0].label, Verdict.VALUE, 1, node=key, reproducer=key)
        for key, case in cases.items()
    ]
    report = Report(TargetInfo(name, "", ""), 0, findings=findings)
    ReportDirectory(output_directory).save(report, cases, formats=())


def publish_report(report_directory: Path, root: Path = REPORTS_DIRECTORY) -> Path:
    """Replaces the published directory of the report's runtime, including that of another version."""
    report = conformance.load_report(report_directory)
    if not report.complete:
        raise SystemExit("the campaign was interrupted, so the published findings are unchanged")
    name, browser_suffix = _get_runtime_key(report)
    for old_directory in _list_published_directories(root, name, browser_suffix):
        shutil.rmtree(old_directory)
    directory = root / re.sub(r"[^\w.]+", "-", f"{name}-{report.target.version}{browser_suffix}")
    directory.mkdir(parents=True, exist_ok=True)
    findings = []
    for finding in report.findings:
        if finding.verdict in DIVERGENCES and finding.confirmed and finding.reproducer:
            reproducer = report_directory / finding.reproducer
            for path in reproducer.parent.glob(f"{reproducer.stem}.*"):
                shutil.copy(path, directory)
            findings.append(replace(finding, reproducer=reproducer.name, origin="", controls=None))
    report = replace(report, findings=findings, operators={}, files=[], retained_reproducers=[])
    summary_text = json.dumps(json.loads(serialize_report(report)), separators=(",", ":"))
    (directory / _SUMMARY_FILE).write_text(summary_text + "\n", encoding="utf-8")
    (directory / "README.md").write_text(_format_runtime_page(report, directory), encoding="utf-8")
    update_index(root)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--examples", type=int, default=100, metavar="N", help="for each operator")
    parser.add_argument("--time", type=float, default=_UNLIMITED_SECONDS, metavar="SECONDS")
    parser.add_argument("--browser", choices=["chromium", "firefox"])
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to keep the campaign's full report")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        out = arguments.out or Path(temporary_directory)
        seed_campaign(out, split_name(arguments.target)[0])
        conformance.run(
            target=arguments.target,
            browser=arguments.browser,
            source="generated",
            examples=arguments.examples,
            time=arguments.time,
            jobs=arguments.jobs,
            out=out,
            progress=True,
        )
        print(publish_report(out))


if __name__ == "__main__":
    main()
