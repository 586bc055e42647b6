"""`conformance bisect`: finds the two consecutive versions between which a case's verdict changes."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from conformance.casefile import Problem, find_case_files, read_cases
from conformance.core.case import Case
from conformance.core.errors import UserError
from conformance.core.text import escape_line, format_count, format_list
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.pipeline.pipeline import Pipeline
from conformance.pipeline.settings import PipelineSettings
from conformance.reports.bisections import Bisection, save_bisection
from conformance.reports.formatting import format_verdict_counts
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetDisconnected, TargetSpec
from conformance.targets.web import npm, transformers_js

# Returns a version's verdict on each case. Raises `UserError` for a build that cannot run.
type VersionEvaluator = Callable[[str], Sequence[Verdict]]
_CORRECT_VERDICTS = (Verdict.PASS, Verdict.FALLBACK)
_PACKAGES = {
    **dict.fromkeys(("ort-web", "ort-web-jsep", "ort-web-jspi"), npm.ORT_WEB),
    transformers_js.FAMILY: transformers_js.PACKAGE,
}


def bisect_versions(path: Path, spec: TargetSpec, good: str, bad: str, timeout: float) -> Iterator[str]:
    """Yields progress lines. `spec` names a target without its version; a `FAMILY@` before a version overrides it."""
    cases_by_file = [_read_valid_cases(file) for file in find_case_files([path])]
    families = {version.partition("@")[0] for version in (good, bad) if "@" in version} or {spec.name}
    if len(families) > 1 or not families <= _PACKAGES.keys():
        raise UserError(f"--good and --bad must be versions of the same one of {', '.join(_PACKAGES)}")
    family = families.pop()
    package = _PACKAGES[family]
    good, bad = (npm.resolve_version(package, version.rpartition("@")[2]) for version in (good, bad))
    versions = npm.list_versions(package)
    for version in (good, bad):
        if version not in versions:
            raise UserError(npm.format_not_published(f"{package}@{version}"))
    if good == bad:
        raise UserError("--good and --bad are the same version")
    verdicts_by_build: dict[str, list[Verdict]] = {}  # versions of transformers.js share builds

    def evaluate_version(version: str) -> list[Verdict]:
        prepared_spec = prepare_target(replace(spec, name=f"{family}@{version}"))
        if prepared_spec.name not in verdicts_by_build:
            verdicts_by_build[prepared_spec.name] = _evaluate_cases(cases_by_file, prepared_spec, timeout)
        return verdicts_by_build[prepared_spec.name]

    all_cases = [case for cases in cases_by_file for case in cases]
    case_names = [case.name for case in all_cases]
    bisection, changed_indices = yield from search_versions(versions, good, bad, evaluate_version, case_names)
    for index in changed_indices:
        save_bisection(all_cases[index], family, bisection)


def _read_valid_cases(file: Path) -> list[Case]:
    cases = []
    for entry in read_cases(file):
        if isinstance(entry, Problem):
            raise UserError(escape_line(f"{entry.origin}: {entry.message}"))
        cases.append(entry)
    return cases


def _evaluate_cases(cases_by_file: list[list[Case]], spec: TargetSpec, timeout: float) -> list[Verdict]:
    verdicts = []
    with Pipeline(PipelineSettings(target=spec, jobs=1, timeout=timeout, out=None)).open_workers() as pool:
        (worker,) = pool.workers
        for cases in cases_by_file:
            worker.reset_context()
            verdicts += [worker.evaluate(case).verdict for case in cases]
    return verdicts


def search_versions(
    versions: Sequence[str],
    good: str,
    bad: str,
    evaluate_version: VersionEvaluator,
    case_names: Sequence[str],
) -> Generator[str, None, tuple[Bisection, list[int]]]:
    """`versions` is in order of publication. Returns the result, and the indices of the cases that it applies to."""
    start, end = versions.index(good), versions.index(bad)
    version_range = list(versions[start : end + 1] if start < end else reversed(versions[end : start + 1]))
    width = max(map(len, version_range))
    verdicts_by_version: dict[str, Sequence[Verdict]] = {}

    def format_line(version: str, label: str, text: str) -> str:
        return f"{version:{width}}  {label:7}  {text}"

    def format_verdicts(version: str) -> str:
        verdicts = [verdicts_by_version[version][i] for i in tracked_indices]
        return verdicts[0] if len(verdicts) == 1 else format_verdict_counts(Counter(map(str, verdicts)))

    verdicts_by_version[good], verdicts_by_version[bad] = evaluate_version(good), evaluate_version(bad)
    tracked_indices = _find_regressed_cases(verdicts_by_version[good], verdicts_by_version[bad])
    if not tracked_indices:
        raise UserError(_format_no_change(good, bad, verdicts_by_version[good], verdicts_by_version[bad]))
    yield f"Following {format_list((repr(escape_line(case_names[i], 80)) for i in tracked_indices), 5)}"
    yield f"{format_count(len(version_range) - 2, 'version')} published in between"
    yield format_line(good, "good", format_verdicts(good))
    yield format_line(bad, "bad", format_verdicts(bad))

    def is_worse(version: str) -> bool:
        verdicts_by_version[version] = evaluate_version(version)
        worse = [
            i
            for i in tracked_indices
            if _get_severity(verdicts_by_version[version][i]) > _get_severity(verdicts_by_version[good][i])
        ]
        if worse and all(
            verdicts_by_version[version][i] == Verdict.UNSUPPORTED != verdicts_by_version[bad][i]
            for i in worse
        ):
            raise UserError("it declines the case")
        return bool(worse)

    def narrow_range(candidates: list[str]) -> Generator[str, None, list[str]]:
        while len(candidates) > 2:
            middle = len(candidates) // 2
            version = candidates[middle]
            try:
                worse = is_worse(version)
            except TargetDisconnected:
                raise
            except UserError as reason:
                del candidates[middle]
                yield format_line(version, "skipped", escape_line(reason))
            else:
                candidates = candidates[: middle + 1] if worse else candidates[middle:]
                yield format_line(version, "bad" if worse else "good", format_verdicts(version))
        return candidates

    good_boundary, bad_boundary = yield from narrow_range(version_range.copy())
    yield ""
    if start < end:
        yield f"Last good version:  {good_boundary} ({format_verdicts(good_boundary)})"
        yield f"First bad version:  {bad_boundary} ({format_verdicts(bad_boundary)})"
    else:
        yield f"Last bad version:   {bad_boundary} ({format_verdicts(bad_boundary)})"
        yield f"First good version: {good_boundary} ({format_verdicts(good_boundary)})"
    if skipped := version_range[version_range.index(good_boundary) + 1 : version_range.index(bad_boundary)]:
        yield f"The change may lie in a skipped version between them: {', '.join(skipped)}"
    changed_indices = [
        i
        for i in tracked_indices
        if _get_severity(verdicts_by_version[bad_boundary][i])
        > _get_severity(verdicts_by_version[good_boundary][i])
    ]
    return Bisection(good_boundary, bad_boundary, is_fix=end < start), changed_indices


def _get_severity(verdict: Verdict) -> int:
    return 2 if verdict in DIVERGENCES else int(verdict != Verdict.PASS)


def _find_regressed_cases(good: Sequence[Verdict], bad: Sequence[Verdict]) -> list[int]:
    """The indices of the cases that start to diverge or, if there are none, that stop passing."""
    pairs = list(enumerate(zip(good, bad)))
    diverging = [i for i, (before, after) in pairs if before in _CORRECT_VERDICTS and after in DIVERGENCES]
    return diverging or [i for i, (before, after) in pairs if before == Verdict.PASS != after]


def _format_no_change(
    good: str, bad: str, good_verdicts: Sequence[Verdict], bad_verdicts: Sequence[Verdict]
) -> str:
    good_counts, bad_counts = (
        format_verdict_counts(Counter(map(str, each))) for each in (good_verdicts, bad_verdicts)
    )
    results = f"{good}: {good_counts}; {bad}: {bad_counts}"
    advice = (
        "swap --good and --bad"
        if _find_regressed_cases(bad_verdicts, good_verdicts)
        else "choose other versions"
    )
    return f"no case passes on the good version and fails on the bad one ({results}); {advice}"
