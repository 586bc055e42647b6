"""Runs `conformance model` on the collection of `build_models.py`, and prints one Markdown row for each file.

usage: python -m benchmarks.model_table DIRECTORY [PATTERN ...] [--target T] [--baseline] [--jobs J]

`--baseline` also times a script that runs the model once on ONNX Runtime's CPU and once on the target, with the
inputs of the check's first run. Memory is the peak private resident memory of all processes together.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from conformance import exit_code, load_report
from conformance.core.verdicts import DIVERGENCES
from conformance.models.inputs import UserInputs
from conformance.models.loading import load_model
from conformance.models.runs import RunPlanner
from conformance.reports.model_formatting import select_worst_output
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetSpec

BASELINE_SCRIPT = """
import os, sys
import numpy as np, onnxruntime as ort
path, feeds, target = sys.argv[1], dict(np.load(sys.argv[2])), sys.argv[3]
os.environ.update(each.split("=", 1) for each in sys.argv[4:])
ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
if target == "wgsl":
    import onnx_wgsl
    onnx_wgsl.Session(path).run(feeds)
else:
    import onnxruntime_ep_webgpu as plugin
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()][:1], {})
    ort.InferenceSession(path, options).run(None, feeds)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    return_code: int


def measure_process_tree(*arguments: object) -> Usage:
    start_time, cpu_seconds, peak_bytes = time.perf_counter(), {}, 0
    process = psutil.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            private_bytes = 0
            for each in (process, *process.children(recursive=True)):
                cpu_seconds[each.pid], memory = sum(each.cpu_times()[:2]), each.memory_info()
                private_bytes += memory.rss - getattr(memory, "shared", 0)
            peak_bytes = max(peak_bytes, private_bytes)
        time.sleep(0.1)
    return Usage(
        time.perf_counter() - start_time, sum(cpu_seconds.values()), peak_bytes / 1e6, process.returncode
    )


def measure_baseline(path: Path, target: str, directory: Path) -> Usage:
    planner = RunPlanner(load_model(path, directory), UserInputs(), 0, path)
    run = planner.create_run(next(planner.iter_alternatives([]))[0], 0, {}, directory)
    np.savez(directory / "inputs.npz", **{name: tensor.read() for name, tensor in run.feeds.items()})
    environment = map("=".join, prepare_target(TargetSpec(target)).environment.items())
    return measure_process_tree("-c", BASELINE_SCRIPT, path, directory / "inputs.npz", target, *environment)


def measure_model(path: Path, arguments: argparse.Namespace, directory: Path) -> list[str]:
    options = [
        "--target",
        arguments.target,
        "--out",
        directory / "report",
        *["--jobs", arguments.jobs] * bool(arguments.jobs),
    ]
    usage = measure_process_tree("-m", "conformance", "model", path, *options)
    if not (directory / "report" / "report.json").exists():
        return [f"{usage.return_code}: no report"]
    report = load_report(directory / "report")
    causes = dict.fromkeys(
        f"{each.operator} {each.verdict}" for each in report.findings if each.verdict in DIVERGENCES
    )
    result = ": ".join(
        filter(None, [str(exit_code(report)), ", ".join([*causes, *report.model.unchecked])[:200]])
    )
    output = select_worst_output(report.model)
    marker = " (before the output)" if output and output.is_intermediate else ""
    cells = [
        result,
        *([f"{output.error:.2g}{marker}", f"{output.noise_floor:.2g}"] if output else ["-", "-"]),
    ]
    cells += [f"{usage.seconds:.1f}", f"{usage.cpu_seconds:.1f}", f"{usage.megabytes:,.0f}"]
    if (
        arguments.baseline
        and not (baseline := measure_baseline(path, arguments.target, directory)).return_code
    ):
        cells += [
            f"{usage.seconds / baseline.seconds:.1f}",
            f"{usage.cpu_seconds / baseline.cpu_seconds:.1f}",
        ]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "patterns", nargs="*", default=["**/*.onnx"], help="glob patterns inside the directory"
    )
    parser.add_argument("--target", default="wgsl")
    parser.add_argument("--baseline", action="store_true")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    columns = ["File", "Exit code", "Error", "Noise floor", "Seconds", "CPU seconds", "MB"]
    columns += ["Seconds / baseline", "CPU seconds / baseline"] * arguments.baseline
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for path in (
        path for pattern in arguments.patterns for path in sorted(arguments.directory.glob(pattern))
    ):
        with tempfile.TemporaryDirectory() as directory:
            cells = measure_model(path, arguments, Path(directory))
        print(f"| {path.relative_to(arguments.directory).as_posix()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
