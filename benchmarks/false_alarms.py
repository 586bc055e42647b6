"""Measures false alarms: divergences of generated cases on the `wgsl` target, which is taken to be correct."""

import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from conformance import Report, load_report
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.operators.registry import get_operators

_LISTED_VERDICTS = (Verdict.INVALID, Verdict.DISPUTED, Verdict.INDETERMINATE)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("run", context_settings={"ignore_unknown_options": True})
@click.option("--out", "output_directory", type=click.Path(path_type=Path), required=True)
@click.option("--first-seed", type=int, required=True, help="Use seeds that have guided no change.")
@click.option("--cases", "min_case_count", default=1_000_000, show_default=True)
@click.option(
    "--examples", "example_count", default=300, show_default=True, help="For each operator and seed."
)
@click.option("--max-seconds", type=float, default=float("inf"), help="Start no seed that would end later.")
@click.argument("run_arguments", nargs=-1, type=click.UNPROCESSED)
def run_seeds(
    output_directory: Path,
    first_seed: int,
    min_case_count: int,
    example_count: int,
    max_seconds: float,
    run_arguments: Sequence[str],
) -> None:
    """Run consecutive seeds. RUN_ARGUMENTS, such as --adapter and --jobs, go to `conformance run`."""
    reports: list[Report] = []
    deadline, seed_seconds = time.monotonic() + max_seconds, 0.0
    while (
        count_cases(reports) < min_case_count and (start_time := time.monotonic()) + seed_seconds < deadline
    ):
        seed = first_seed + len(reports)
        directory = output_directory / f"seed-{seed}"
        command = [sys.executable, "-m", "conformance", "run", "--source", "generated", "--no-shrink"]
        command += [
            "--examples",
            str(example_count),
            "--seed",
            str(seed),
            "--out",
            str(directory),
            *run_arguments,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode not in (0, 1):
            raise click.ClickException(
                f"seed {seed} exited with {result.returncode}:\n{result.stderr[-2000:]}"
            )
        reports.append(load_report(directory))
        seed_seconds = time.monotonic() - start_time
        click.echo(f"seed {seed}: {seed_seconds:.0f} s, {dict(reports[-1].counts)}", err=True)
    print_summary(reports)


@main.command("summarize")
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def summarize_reports(directories: Sequence[Path]) -> None:
    """Add up every report.json under DIRECTORIES."""
    paths = {path.resolve() for directory in directories for path in directory.rglob("report.json")}
    print_summary([load_report(path) for path in sorted(paths)])


def count_cases(reports: Sequence[Report]) -> int:
    return sum(sum(report.counts.values()) for report in reports)


def print_summary(reports: Sequence[Report]) -> None:
    """Prints Markdown tables and the findings. Exits with 1 if there is a divergence."""
    counts_by_adapter: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for report in reports:
        counts_by_adapter[report.target.adapter].update(report.counts)
    total_counts = sum(counts_by_adapter.values(), Counter())
    print(
        "| Adapter | Cases | Divergences | `invalid` | `disputed` | `indeterminate` |\n|---|--:|--:|--:|--:|--:|"
    )
    for adapter, counts in (*counts_by_adapter.items(), ("Total", total_counts)):
        cells = [counts.total(), sum(counts[x] for x in DIVERGENCES), *(counts[x] for x in _LISTED_VERDICTS)]
        print(f"| {adapter} | {' | '.join(f'{cell:,}' for cell in cells)} |")
    print_tolerance_ratios(reports)
    for report in reports:
        for finding in report.findings:
            detail = finding.message.partition("\n")[0][:200]
            if mismatch := finding.mismatch:
                detail += f" actual {mismatch.got}, expected {mismatch.wanted} ± {mismatch.allowed}"
            print(
                f"\n{finding.verdict} × {finding.count}: {finding.origin}, on {report.target.adapter}: {detail}"
            )
    sys.exit(int(any(total_counts[verdict] for verdict in DIVERGENCES)))


def print_tolerance_ratios(reports: Sequence[Report]) -> None:
    """For each family, summarises the largest error-to-tolerance ratio of each of its operators."""
    ratios_by_family: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for label, entry in get_operators().items():
        if ratio := max(
            (x.operators[label].allowance_used for x in reports if label in x.operators), default=0
        ):
            ratios_by_family[entry.family][label] = ratio
    print("\n| Family | Operators that round | Median | Minimum | Maximum |\n|---|--:|--:|---|---|")
    for family, ratios in sorted(ratios_by_family.items()):
        lowest, highest = (
            f"{ratios[x]:.2f} {x}" for x in (min(ratios, key=ratios.get), max(ratios, key=ratios.get))
        )
        print(
            f"| {family} | {len(ratios)} | {statistics.median(ratios.values()):.2f} | {lowest} | {highest} |"
        )


if __name__ == "__main__":
    main()
