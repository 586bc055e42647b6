"""Runs the baseline script for the duration of a campaign, and counts the operators that it flags.

The script runs in all its modes (edge values, float16), on every core, and is restarted after a crash.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks import naive_loop
from conformance import Case
from conformance.core.verdicts import DIVERGENCES
from conformance.execution.worker import Worker
from conformance.processes.launching import get_core_count
from conformance.targets import TargetSpec, prepare_target

_MODES = [("float32", False), ("float32", True), ("float16", False), ("float16", True), ("int32", True)]
_EXAMPLES = 50
_MAX_CONFIRMATIONS = 40  # alarms to confirm for each operator

Alarm = tuple[str, int, int, str, bool]  # the arguments of `make_case`


def _run_round(seed: int, deadline: float) -> tuple[int, list[Alarm]]:
    dtype, edge = _MODES[seed % len(_MODES)]
    case_keys = [(op, i) for op in naive_loop.GENERATORS for i in range(_EXAMPLES)]
    alarms, case_count = [], 0
    while case_count < len(case_keys) and (remaining_seconds := deadline - time.monotonic()) > 0:
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory, "log.jsonl")
            log_path.touch()
            arguments = [
                "-n",
                _EXAMPLES,
                "--seed",
                seed,
                "--dtype",
                dtype,
                "--start",
                case_count,
                "--log",
                log_path,
            ]
            command = [
                sys.executable,
                naive_loop.__file__,
                "--preserve-device",
                *map(str, arguments),
                *["--edge"] * edge,
            ]
            crashed = False
            with suppress(subprocess.TimeoutExpired):
                crashed = (
                    subprocess.run(command, capture_output=True, timeout=remaining_seconds).returncode != 0
                )
            rows = [json.loads(line) for line in log_path.read_text().splitlines()]
        flagged = [(row["op"], row["i"]) for row in rows if row["gpu_vs_cpu"] in ("value", "shape", "error")]
        case_count += len(rows) + crashed
        alarms += [
            (op, i, seed, dtype, edge) for op, i in flagged + case_keys[case_count - 1 : case_count] * crashed
        ]
    return case_count, alarms


def _is_confirmed(worker: Worker, alarm: Alarm) -> bool:
    inputs, attributes = naive_loop.make_case(*alarm)
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    case = Case.single(alarm[0], arrays, attributes, opset=naive_loop.OPSET, optimize=True)
    return worker.evaluate(case).verdict in DIVERGENCES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=600, metavar="SECONDS")
    parser.add_argument("--jobs", type=int, default=get_core_count())
    arguments = parser.parse_args()
    plugin = prepare_target(TargetSpec("ort-webgpu"))
    os.environ.update(plugin.environment, ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1")
    deadline, seeds = time.monotonic() + arguments.time, itertools.count()

    def run_rounds(_: int) -> list[tuple[int, list[Alarm]]]:
        return [
            _run_round(seed, deadline)
            for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds)
        ]

    with ThreadPoolExecutor(arguments.jobs) as threads:
        rounds = [each for results in threads.map(run_rounds, range(arguments.jobs)) for each in results]
    by_operator: defaultdict[str, list[Alarm]] = defaultdict(list)
    for alarm in (alarm for _, alarms in rounds for alarm in alarms):
        by_operator[alarm[0]].append(alarm)
    with Worker(plugin) as worker:
        samples = {
            op: alarms[:: len(alarms) // _MAX_CONFIRMATIONS + 1] for op, alarms in sorted(by_operator.items())
        }
        confirmed = [
            op for op, alarms in samples.items() if any(_is_confirmed(worker, alarm) for alarm in alarms)
        ]
    print(f"{sum(case_count for case_count, _ in rounds):,} cases; alarms in {len(by_operator)} operators")
    print(f"faults confirmed in {len(confirmed)}: {', '.join(confirmed)}")


if __name__ == "__main__":
    main()
