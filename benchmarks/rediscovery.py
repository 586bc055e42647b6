"""Times how long generated cases alone, under default settings, take to find faults that real runtimes have."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.processes import time_python
from conformance import Case, load_report, read_cases

DECEMBER = "ort-web@1.21.0-dev.20241205-d27fecd3d3"
JANUARY = "ort-web@1.21.0-dev.20250114-228dd16893"
_SEEDS = range(5)


def _has_empty_input(case: Case) -> bool:
    return any(x.size == 0 for x in case.inputs.values())


def _has_1d_output_padding(case: Case) -> bool:
    return case.nodes[0].attributes.get("output_padding") == [1]


def _has_negative_step(case: Case) -> bool:
    return bool(np.any(case.inputs.get("input_4", 0) < 0))


def _has_no_history(case: Case) -> bool:
    return not case.history


class Fault(NamedTuple):
    target: str
    op: str
    verdict: str
    is_trigger: Callable[[Case], bool]
    is_fixed: bool  # in onnxruntime-web 1.31.1

    def load_reproducer(self, report_directory: Path) -> Case:
        """Returns the report's smallest matching reproducer. Raises `ValueError` if the run missed the fault."""
        findings = load_report(report_directory).findings
        matching = [each for each in findings if (each.operator, each.verdict) == (self.op, self.verdict)]
        cases = [case for each in matching for case in read_cases(report_directory / (each.reproducer or ""))]
        return min(
            (c for c in cases if isinstance(c, Case) and self.is_trigger(c)), key=lambda case: case.size
        )


FAULTS = [
    Fault("ort-web@1.17.1", "Concat", "error", _has_empty_input, True),
    Fault(DECEMBER, "ScatterND", "value", _has_no_history, True),
    Fault(JANUARY, "ConvTranspose", "shape", _has_1d_output_padding, True),
    Fault(JANUARY, "ScatterND", "fallback", _has_no_history, False),
    Fault("ort-webgpu@0.5.0", "Slice", "value", _has_negative_step, False),
    Fault("ort-webgpu@0.5.0", "MatMul", "crash", _has_empty_input, False),
]


def _measure_run(fault: Fault, seed: int) -> tuple[float, int]:
    arguments = ["--target", fault.target, "--source", "generated", "--op", fault.op, "--seed", seed]
    with tempfile.TemporaryDirectory() as report_directory:
        return time_python(
            "-m", "conformance", "run", *arguments, "--out", report_directory
        ), fault.load_reproducer(Path(report_directory)).size


def main() -> None:
    print("| Target | Operator | Verdict | Seconds | Elements in the reproducer |\n|---|---|---|---|---|")
    for fault in FAULTS:
        columns = zip(*(_measure_run(fault, seed) for seed in _SEEDS))
        seconds, sizes = (", ".join(f"{value:.0f}" for value in column) for column in columns)
        print(f"| `{fault.target}` | {fault.op} | `{fault.verdict}` | {seconds} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
