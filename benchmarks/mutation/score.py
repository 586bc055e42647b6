"""Classifies mutants as caught, benign or missed, and formats the scores as Markdown."""

import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutation.mutants import KINDS, Mutant
from benchmarks.mutation.suites import DEFAULT_RUN
from benchmarks.mutation.trial import Result

CAUGHT, MISSED = "caught", "missed"
BENIGN_CLASSES = ("equivalent", "speed", "rounding", "indeterminate")


def load_reasons() -> dict[str, tuple[str, str]]:
    """Returns the claimed class and its reason, by mutant id."""
    groups = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text("utf-8"))
    return {
        name: (claimed_class, reason)
        for claimed_class, reasons in groups.items()
        for name, reason in reasons.items()
    }


@dataclass(frozen=True)
class ScoredMutant:
    mutant: Mutant
    results: Mapping[str, Result]  # by suite
    claimed_class: str = MISSED
    reason: str = ""

    @property
    def has_changed_output(self) -> bool:
        return any(result.changed_count or result.detection for result in self.results.values())

    @property
    def status(self) -> str:
        """A benign `claimed_class` is accepted only if the measurements support it."""
        default_run_result = self.results[DEFAULT_RUN]
        if any(result.detection for result in self.results.values()):
            return CAUGHT if default_run_result.detection else MISSED
        is_as_accurate = default_run_result.tolerance_ratio <= max(
            2 * default_run_result.original_tolerance_ratio, 0.5
        )
        evidence = dict(
            zip(
                BENIGN_CLASSES,
                (
                    not self.has_changed_output,
                    is_as_accurate,
                    is_as_accurate,
                    not default_run_result.changed_value_count,
                ),
            )
        )
        return self.claimed_class if evidence.get(self.claimed_class) else MISSED


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |"
    yield ""


def _format_share(part: int, total: int) -> str:
    return f"{part} ({part / total:.1%})" if total else "0"


def _make_score_row(title: str, group: Sequence[ScoredMutant], suites: Sequence[str]) -> list[object]:
    non_benign_count = sum(each.status not in BENIGN_CLASSES for each in group)
    caught_counts = (sum(bool(each.results[suite].detection) for each in group) for suite in suites)
    return [
        title,
        len(group),
        non_benign_count,
        *(_format_share(count, non_benign_count) for count in caught_counts),
    ]


def _make_survivor_row(each: ScoredMutant) -> list[object]:
    mutant, default_run_result = each.mutant, each.results[DEFAULT_RUN]
    location = f"{mutant.file.removeprefix('runtime/onnx_wgsl/').removeprefix('shaders/')}:{mutant.line}"
    peer_notes = [f"Caught by {suite}." for suite, result in each.results.items() if result.detection]
    reason = " ".join([each.reason or "No reason is recorded.", *peer_notes])
    return [
        mutant.id,
        location,
        mutant.edit,
        f"{default_run_result.changed_count} of {default_run_result.case_count}",
        each.status,
        reason,
    ]


def format_report(scored: Sequence[ScoredMutant], suites: Sequence[str]) -> Iterator[str]:
    groups = {kind: [each for each in scored if each.mutant.kind == kind] for kind in KINDS}
    groups["in shaders"] = [each for each in scored if each.mutant.is_in_shader]
    groups["in launch code"] = [each for each in scored if not each.mutant.is_in_shader]
    rows = [_make_score_row(title, group, suites) for title, group in {**groups, "**all**": scored}.items()]
    yield from _format_table(
        ["Kind", "Mutants", "Change behaviour", *(f"Caught by {name}" for name in suites)], rows
    )
    verdicts = Counter(
        each.results[DEFAULT_RUN].detection.split(":")[0] for each in scored if each.status == CAUGHT
    )
    yield "Caught as: " + ", ".join(f"{count} `{verdict}`" for verdict, count in verdicts.most_common()) + "."
    strict_count = sum(each.has_changed_output or each.status == MISSED for each in scored)
    strict_share = _format_share(verdicts.total(), strict_count)
    yield f"If any changed bit counts as behaviour, a default run catches {strict_share}.\n"
    survivors = [each for each in scored if each.status != CAUGHT]
    survivors.sort(
        key=lambda each: ((MISSED, *BENIGN_CLASSES).index(each.status), each.mutant.file, each.mutant.line)
    )
    header = ["Survivor", "Location", "Edit", "Cases changed", "Class", "Reason"]
    yield from _format_table(header, map(_make_survivor_row, survivors))
