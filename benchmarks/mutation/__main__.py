"""Mutates the shaders and their launch code, and counts the mutants that each suite detects."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.mutation.coverage import CoverageMap
from benchmarks.mutation.mutants import (
    ROOT,
    Mutant,
    get_relative_path,
    list_launch_files,
    list_shader_files,
    sample_mutants,
)
from benchmarks.mutation.python_edits import generate_python_mutants
from benchmarks.mutation.score import MISSED, ScoredMutant, format_report, load_reasons
from benchmarks.mutation.shader_edits import generate_shader_mutants
from benchmarks.mutation.suites import BUNDLED_CASES, DEFAULT_RUN, list_fixed_chunks, list_peer_suites
from benchmarks.mutation.trial import Result, Trial
from conformance.core.defaults import DEFAULT_TIMEOUT
from conformance.core.errors import UserError
from conformance.core.verdicts import Verdict
from conformance.execution.pool import WorkerPool
from conformance.execution.worker import Worker
from conformance.processes.launching import get_core_count, start_fork_server
from conformance.targets import TargetSpec, prepare_target

Results = dict[str, dict[str, Result]]  # by mutant, then by suite


def generate_all_mutants() -> Iterator[Mutant]:
    for paths, generate_mutants in (
        (list_shader_files(), generate_shader_mutants),
        (list_launch_files(), generate_python_mutants),
    ):
        for path in paths:
            yield from generate_mutants(get_relative_path(path), path.read_text("utf-8"))


def _load_results(log_path: Path) -> Results:
    """A mutant's last line in the log overrides its earlier lines."""
    entries = map(json.loads, log_path.read_text().splitlines() if log_path.exists() else ())
    return {name: {suite: Result(**each) for suite, each in suites.items()} for name, suites in entries}


def _has_compile_error(results: dict[str, Result]) -> bool:
    return any(result.compile_error for result in results.values())


def _run_mutants(
    pool: WorkerPool, coverage: CoverageMap, mutants: Sequence[Mutant], log_path: Path, examples: int | None
) -> None:
    for source in (BUNDLED_CASES, *list_peer_suites()):
        list_fixed_chunks(source, coverage.directory)

    def run_mutant(worker: Worker, mutant: Mutant) -> None:
        trial, worker.timeout = coverage.create_trial(mutant, examples), DEFAULT_TIMEOUT
        results = {DEFAULT_RUN: (default_run_result := trial.run(worker))}
        with worker.reduce_timeout(default_run_result.detection.startswith(Verdict.HANG)):
            for suite in () if default_run_result.compile_error else list_peer_suites():
                results[suite] = Trial(trial.mutant, suite, coverage.directory).run(worker)
        with log_path.open("a") as stream:
            stream.write(
                json.dumps([mutant.id, {suite: asdict(each) for suite, each in results.items()}]) + "\n"
            )
        outcome = (
            "does not compile" if _has_compile_error(results) else default_run_result.detection or "survives"
        )
        print(f"{mutant.id} {mutant.file}:{mutant.line} {mutant.edit}: {outcome}", file=sys.stderr)

    pool.run_tasks(sorted(mutants, key=lambda mutant: (Path(mutant.file).stem, mutant.line)), run_mutant)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the sample of mutants")
    parser.add_argument("--count", type=int, default=340, help="mutants that compile (default: %(default)s)")
    parser.add_argument("--examples", type=int, help="stop each operator's run early, for a lower bound")
    parser.add_argument("--jobs", type=int, default=get_core_count())
    parser.add_argument("--adapter", help="a substring of the adapter's name")
    parser.add_argument("--out", type=Path, default=ROOT / "reports" / "mutation", help="results and caches")
    parser.add_argument("--resume", action="store_true", help="run only mutants that have no stored result")
    parser.add_argument(
        "--only", metavar="ID,...", help="rerun these mutants, or `missed`; other results are kept"
    )
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    start_fork_server("benchmarks.mutation.coverage")
    log_path, mutants, reasons = arguments.out / "results.jsonl", list(generate_all_mutants()), load_reasons()
    suites, rerun_ids = (
        [DEFAULT_RUN, *list_peer_suites()],
        set(arguments.only.split(",") if arguments.only else ()),
    )
    if unknown := rerun_ids - {MISSED, *(mutant.id for mutant in mutants)}:
        raise UserError(f"no mutant has the id {min(unknown)!r}")
    if not (arguments.resume or rerun_ids):
        log_path.unlink(missing_ok=True)

    def select_mutants(results: Results) -> list[Mutant]:
        compilable = (mutant for mutant in mutants if not _has_compile_error(results.get(mutant.id, {})))
        return sample_mutants(compilable, arguments.seed, arguments.count)

    def score_mutants(results: Results) -> list[ScoredMutant]:
        done = (
            mutant for mutant in select_mutants(results) if results.get(mutant.id, {}).keys() >= {*suites}
        )
        return [ScoredMutant(mutant, results[mutant.id], *reasons.get(mutant.id, ())) for mutant in done]

    def list_pending(results: Results) -> list[Mutant]:
        done = {each.mutant.id for each in score_mutants(results)}
        return [mutant for mutant in select_mutants(results) if mutant.id not in done]

    if MISSED in rerun_ids:
        rerun_ids |= {
            each.mutant.id for each in score_mutants(_load_results(log_path)) if each.status == MISSED
        }
    with WorkerPool(prepare_target(TargetSpec(adapter=arguments.adapter)), arguments.jobs) as pool:
        coverage = CoverageMap(pool, arguments.out)
        _run_mutants(
            pool,
            coverage,
            [mutant for mutant in mutants if mutant.id in rerun_ids],
            log_path,
            arguments.examples,
        )
        while not rerun_ids and (
            pending_mutants := list_pending(_load_results(log_path))
        ):  # the sample replaces mutants that do not compile
            _run_mutants(pool, coverage, pending_mutants, log_path, arguments.examples)
        print(f"Seed {arguments.seed}, out of {len(mutants):,} possible edits, on {pool.info.adapter}.\n")
    print("\n".join(format_report(score_mutants(_load_results(log_path)), suites)))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
