"""Accepts the failures of one run, then lists what other seeds report as new. Also checks two planted regressions."""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import conformance
from conformance.reports import formatting
from conformance.reports.status import is_blocking
from onnx_wgsl.linker import shader_paths

_ACCEPTED_BUG = "return floor(a + 0.5)"
_REGRESSIONS = {
    "Round always returns 42": "return 42",
    "a file case that passed now fails": "return floor(a + 0.5) + select(a - a, a, a == 77.25)",
}


def write_faulty_round_shader(directory: Path, statement: str = _ACCEPTED_BUG) -> Path:
    """Returns `directory`, for `--shaders`. By default the kernel rounds ties up."""
    source = shader_paths()["arithmetic"].read_text(encoding="utf-8")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "arithmetic.wgsl").write_text(source.replace("return round(a)", statement), encoding="utf-8")
    return directory


@dataclass(frozen=True)
class GateBenchmark:
    output_directory: Path
    run_arguments: Sequence[str]
    deadline: float  # on the monotonic clock

    def run_command(self, *arguments: object) -> int | None:
        """Returns the exit code of `conformance`, or None if the deadline came first."""
        if (timeout := self.deadline - time.monotonic()) <= 0:
            return None
        command = [sys.executable, "-m", "conformance", *map(str, arguments)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
        except subprocess.TimeoutExpired:
            return None
        if result.returncode not in (0, 1):
            print(result.stdout[-1000:], result.stderr[-2000:], file=sys.stderr)
        return result.returncode

    def run_seed(self, seed: int, *arguments: object) -> str:
        """Returns a line for the run, and one for each new finding if `arguments` are given."""
        directory = self.output_directory / f"seed-{seed}"
        shutil.rmtree(directory, ignore_errors=True)
        exit_code = self.run_command(
            "run", *self.run_arguments, "--seed", seed, "--out", directory, *arguments
        )
        if exit_code is None or not (directory / "report.json").exists():
            return f"seed {seed}: {'not finished' if exit_code is None else f'exit {exit_code}'}"
        report = conformance.load_report(directory)
        findings = [finding for finding in report.findings if is_blocking(report, finding)]
        lines = [f"seed {seed}: exit {exit_code}, {len(findings)} new; {formatting.format_totals(report)}"]
        for finding in findings if "--known" in arguments else ():
            nodes = "; ".join(map(formatting.format_node, finding.nodes))
            lines.append(
                f"    {formatting.format_cause(finding)}\n        {nodes[:200]}\n        {finding.reproducer}"
            )
        lines += [f"    no longer fails: {cause}" for cause in report.stale_known]
        return "\n".join(lines)

    def check_regressions(self) -> None:
        """Accepts a Round kernel of `wgsl` that rounds ties up, then breaks it further."""
        directory = self.output_directory / "regressions"
        shutil.rmtree(directory, ignore_errors=True)
        cases, shaders, known = directory / "cases", directory / "shaders", directory / "known.toml"
        for name, values in {"ties": [0.5, 1.5, 2.5], "others": [1.25, 77.25]}.items():
            case = conformance.Case.single("Round", [np.array(values, np.float32)])
            conformance.write_case(case, cases / f"{name}.jsonc")

        def run_with_statement(statement: str, *arguments: object) -> int | None:
            write_faulty_round_shader(shaders, statement)
            return self.run_command(
                "run", cases, "--shaders", shaders, "--out", directory / "report", *arguments
            )

        run_with_statement(_ACCEPTED_BUG)
        self.run_command("accept", directory / "report", "--known", known)
        for name, statement in {"the accepted bug": _ACCEPTED_BUG, **_REGRESSIONS}.items():
            print(f"{name}: exit {run_with_statement(statement, '--known', known)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to `conformance run`."
    )
    parser.add_argument("--target", default="ort-webgpu")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=10, metavar="N", help="how many, after the accepted one")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N", help="the seed that is accepted")
    parser.add_argument("--concurrent-seeds", type=int, default=1, metavar="N")
    parser.add_argument("--jobs-per-seed", type=int, metavar="N", help="the accepted run uses --jobs")
    parser.add_argument(
        "--time-limit", type=float, default=86_400, metavar="SECONDS", help="for the whole script"
    )
    parser.add_argument("--skip-regressions", action="store_true")
    options, run_arguments = parser.parse_known_args()
    deadline = time.monotonic() + options.time_limit
    benchmark = GateBenchmark(options.out, ["--target", options.target, *run_arguments], deadline)
    known = options.out / "known-failures.toml"
    known.unlink(missing_ok=True)

    print(benchmark.run_seed(options.first_seed), flush=True)
    if benchmark.run_command("accept", options.out / f"seed-{options.first_seed}", "--known", known) != 0:
        raise SystemExit("the first run's failures could not be accepted")
    arguments = ["--known", known, *(["--jobs", options.jobs_per_seed] if options.jobs_per_seed else [])]
    seeds = range(options.first_seed + 1, options.first_seed + 1 + options.seeds)
    with ThreadPoolExecutor(options.concurrent_seeds) as threads:
        for text in threads.map(lambda seed: benchmark.run_seed(seed, *arguments), seeds):
            print(text, flush=True)
    if not options.skip_regressions:
        benchmark.check_regressions()


if __name__ == "__main__":
    main()
