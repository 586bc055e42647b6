"""Merges the findings of one cause, and the shards of one run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from conformance.core.errors import UserError
from conformance.core.text import escape_line, format_list
from conformance.reports.known import update_stale_entries
from conformance.reports.model import FileResult, Finding, OperatorResults, Report
from conformance.reports.ranking import rank_findings

_MIN_FAILURE_RATE = 0.8  # of the cases that meet a finding's conditions, for it to absorb narrower findings


def coalesce_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merges each finding into the most general one with its signature whose conditions it meets, and ranks."""
    groups_by_key: defaultdict[Any, list[list[Finding]]] = defaultdict(list)
    for finding in sorted(
        findings, key=lambda f: (len(set(f.conditions)), sorted(f.conditions), _get_example_key(f))
    ):
        groups = groups_by_key[_get_group_key(finding)]
        if group := next((group for group in groups if _is_generalization(group[0], finding)), None):
            group.append(finding)
        else:
            groups.append([finding])
    return rank_findings(_merge_findings(group) for groups in groups_by_key.values() for group in groups)


def _get_group_key(f: Finding) -> tuple[Any, ...]:
    identity = None if f.has_conditions else f.origin
    # Conditions do not tell a stale shader, which gives finite values, from a read of stale memory.
    is_stale_memory = f.history > 0 and f.mismatch is not None and not f.mismatch.is_finite
    is_unconfirmed = f.confirmed is False
    return (
        f.operator,
        f.verdict,
        f.signature,
        f.known,
        f.node,
        f.component,
        is_unconfirmed,
        identity,
        is_stale_memory,
    )


def _is_generalization(general: Finding, finding: Finding) -> bool:
    support = general.support
    if support is not None and support.matching_failed < _MIN_FAILURE_RATE * support.matching:
        return set(general.conditions) == set(finding.conditions)
    return set(general.conditions) <= set(finding.conditions)


def _merge_findings(group: Sequence[Finding]) -> Finding:
    return replace(
        min(group, key=_get_example_key),
        conditions=group[0].conditions,
        count=sum(finding.count for finding in group),
        sibling_operators=sorted({operator for finding in group for operator in finding.sibling_operators}),
        file_cases=sorted(digest for finding in group for digest in finding.file_cases),
    )


def _get_example_key(finding: Finding) -> tuple[Any, ...]:
    """Lowest for the best example of a cause. It ignores the reproducer's name, which differs among shards."""
    usability = (finding.reproducer is None, not finding.confirmed)
    complexity = (len(finding.conditions), finding.history, finding.size)
    return *usability, *complexity, finding.origin, repr(replace(finding, reproducer=None))


def normalize_report(report: Report) -> Report:
    """Sorts the fields that were filled in order of completion."""
    return replace(
        report,
        counts=_sum_counts([report.counts]),
        engines=_sum_counts([report.engines]),
        operators=join_operator_results([report.operators]),
        files=sorted(report.files, key=_get_file_key),
        known_checks=sorted({c.index: c for c in report.known_checks}.values(), key=lambda c: c.index),
    )


def _get_file_key(result: FileResult) -> tuple[Any, ...]:
    path, _, line = result.origin.rpartition(":")
    location = (path, len(line), line) if line.isdigit() else (result.origin, 0, "")
    return *location, result.name, result.operator, result.verdict, result.message


def merge_shards(shards: Sequence[tuple[str, Report]]) -> Report:
    """Returns the report of the whole run. `shards` pairs each report with its name for error messages."""
    _check_same_run(shards)
    _check_shard_indices(shards)
    reports = [report for _, report in shards]
    merged = replace(
        reports[0],
        counts=_sum_counts(report.counts for report in reports),
        engines=_sum_counts(report.engines for report in reports),
        distinct=sum(report.distinct for report in reports),
        findings=coalesce_findings(finding for report in reports for finding in report.findings),
        operators=join_operator_results([report.operators for report in reports]),
        files=[result for report in reports for result in report.files],
        known_checks=[check for report in reports for check in report.known_checks],
        shard=None,
        seconds=sum(report.seconds for report in reports),
    )
    adapters = sorted({report.target.adapter for report in reports} - {""})
    merged.target = replace(merged.target, adapter="; ".join(adapters))
    return normalize_report(update_stale_entries(merged))


def _get_shared_settings(report: Report) -> dict[str, Any]:
    """Returns the settings that shards must share. The adapter may differ among the runners of one pool."""
    return {
        "number of shards": report.shard and report.shard[1],
        "target": f"{report.target.name} {report.target.version}",
        "target options": report.target_arguments,
        "seed": report.seed,
        "--fail-on": sorted(map(str, report.fail_on)),
        "known failures": report.known_failures,
        **report.selection,
    }


def _check_same_run(shards: Sequence[tuple[str, Report]]) -> None:
    first_name, first_settings = shards[0][0], _get_shared_settings(shards[0][1])
    for name, report in shards:
        if report.shard is None or not 1 <= report.shard[0] <= report.shard[1]:
            raise UserError(f"{name} is not a shard: its run had no --shard")
        if not report.complete:
            raise UserError(f"{name} is incomplete: its run was interrupted; run that shard again")
        settings = _get_shared_settings(report)
        for key in first_settings | settings:
            if first_settings.get(key) != settings.get(key):
                values = (
                    f"{escape_line(first_settings.get(key), 200)} and {escape_line(settings.get(key), 200)}"
                )
                raise UserError(f"{first_name} and {name} are not of one run; they differ in {key}: {values}")


def _check_shard_indices(shards: Sequence[tuple[str, Report]]) -> None:
    names: dict[int, str] = {}
    for name, report in shards:
        assert report.shard is not None
        index, total = report.shard
        if index in names:
            raise UserError(f"shard {index}/{total} is given twice: {names[index]} and {name}")
        names[index] = name
    if len(names) < total:
        missing = [f"{i}/{total}" for i in range(1, min(total, len(names) + 10) + 1) if i not in names]
        raise UserError(f"only {len(names)} of {total} shards are given; missing: {format_list(missing, 10)}")


def _sum_counts(counters: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return {str(key): count for key, count in sorted(total.items())}


def join_operator_results(tables: Sequence[Mapping[str, OperatorResults]]) -> dict[str, OperatorResults]:
    results = {}
    for operator in sorted({name for table in tables for name in table}):
        parts = [table[operator] for table in tables if operator in table]
        types = sorted({name for part in parts for name in part.types})
        results[operator] = OperatorResults(
            types={name: _sum_counts(part.types.get(name, {}) for part in parts) for name in types},
            kinds=_sum_counts(part.kinds for part in parts),
            distinct=sum(part.distinct for part in parts),
            allowance_used=max(part.allowance_used for part in parts),
        )
    return results
