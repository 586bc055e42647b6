"""Measures each figure of docs/benchmarks.md beside its peer, on the same adapter, and prints a table."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import naive_loop
from benchmarks.inference import WORKLOADS
from benchmarks.processes import (
    measure_peak_memory,
    select_plugin_adapter,
    time_command,
    time_python,
    use_empty_shader_cache,
)
from benchmarks.scaling import write_chain_model
from conformance.casefile import BUNDLED_CASES_DIRECTORY
from conformance.processes.launching import get_core_count

Row = tuple[str, str, str, str]  # the work, ours, the peer's, how they compare

_EXAMPLES = 300
_WARM_ROUND_COUNT = 3
_GENERATED = ("run", "--source", "generated", "--op", ",".join(naive_loop.GENERATORS))
_IMPORT_AND_OPEN = (
    "import numpy, onnx, onnxruntime, hypothesis, wgpu; wgpu.gpu.request_adapter_sync().request_device_sync()"
)


def _format_rate_row(work: str, ours: float, peer: float) -> Row:
    return work, f"{ours:,.0f} cases/s", f"{peer:,.0f} cases/s", f"{ours / peer:.1f}× as fast"


def _format_time_row(work: str, ours: float, peer: float) -> Row:
    our_text, peer_text = (f"{t:.2f} s" if t >= 1 else f"{t * 1000:.3g} ms" for t in (ours, peer))
    return work, our_text, peer_text, f"{peer / ours:.2f}× as fast"


def _count_distinct_baseline_cases() -> int:
    cases = ((op, *naive_loop.make_case(op, i)) for op in naive_loop.GENERATORS for i in range(_EXAMPLES))
    return len(
        {repr((op, [x is None or x.shape for x in inputs], attributes)) for op, inputs, attributes in cases}
    )


def _measure_case_rate(*arguments: object) -> float:
    seconds, report = time_command(*_GENERATED, *arguments)
    return report.distinct / seconds


def measure_generated() -> Iterator[Row]:
    """Each run follows one of the baseline, since a shared host's speed drifts. The two share no shader."""
    distinct, examples = _count_distinct_baseline_cases(), ("--examples", _EXAMPLES)

    def measure_round() -> tuple[float, float]:
        peer = distinct / time_python(naive_loop.__file__, "-n", _EXAMPLES, "--preserve-device")
        return _measure_case_rate(*examples), peer

    with use_empty_shader_cache():
        yield _format_rate_row("Generated cases on `wgsl`, cold", *measure_round())
        rounds = [measure_round() for _ in range(_WARM_ROUND_COUNT)]
        for number, rates in enumerate(rounds, 1):
            yield _format_rate_row(f"Generated cases on `wgsl`, warm, round {number}", *rates)
        peer = statistics.median(peer for _, peer in rounds)
        yield _format_rate_row(
            "Generated cases on `wgsl`, `--time 30`, warm", _measure_case_rate("--time", 30), peer
        )
        if get_core_count() < 8:
            return
        plugin = ("--target", "ort-webgpu")
        _measure_case_rate(*plugin, *examples, "--no-shrink")
        for name, options in (("--no-shrink", (*examples, "--no-shrink")), ("--time 30", ("--time", 30))):
            rate = _measure_case_rate(*plugin, *options)
            yield _format_rate_row(f"Generated cases on `ort-webgpu`, `{name}`, warm", rate, peer)


def measure_files() -> Iterator[Row]:
    if directory := os.environ.get("ORT_OP_CASES"):
        with use_empty_shader_cache():
            ours = time_command("run", directory)[0]
        with use_empty_shader_cache():
            yield _format_time_row(
                "ONNX Runtime's 634 op cases, cold",
                ours,
                time_python("-m", "benchmarks.plugin_cases", directory),
            )


def _measure_inference(names: list[str]) -> Iterator[Row]:
    for name in names:
        command = [sys.executable, "-m", "benchmarks.inference", name]
        seconds = (
            subprocess.check_output([*command, runtime], text=True) for runtime in ("wgsl", "ort-webgpu")
        )
        yield _format_time_row(name, *(float(text.split()[-1]) for text in seconds))


def measure_models() -> Iterator[Row]:
    return _measure_inference(list(WORKLOADS)[:3])


def measure_kernels() -> Iterator[Row]:
    return _measure_inference(list(WORKLOADS)[3:])


def measure_startup() -> Iterator[Row]:
    seconds = min(time_python("-m", "conformance", "--help") for _ in range(5))
    yield "`conformance --help`", f"{seconds * 1000:.0f} ms", "", ""
    small = BUNDLED_CASES_DIRECTORY / "known-faults" / "concat-empty.jsonc"
    ours = min(time_command("run", small)[0] for _ in range(5))
    yield _format_time_row(
        "One small case file; imports and adapter",
        ours,
        min(time_python("-c", _IMPORT_AND_OPEN) for _ in range(5)),
    )


def measure_scaling() -> Iterator[Row]:
    def format_row(work: str, many: tuple[float, ...], few: tuple[float, ...]) -> Row:
        texts = [
            f"{seconds:.1f} s, {parent:.0f} MB and {worker:.0f} MB a worker"
            for seconds, parent, worker in (many, few)
        ]
        return work, *texts, f"{many[0] / few[0]:.1f}× the time"  # type: ignore[return-value]

    few, many = (measure_peak_memory(*_GENERATED, "--examples", examples) for examples in (200, 2000))
    yield format_row("60,000 cases; 6,000", many, few)
    with tempfile.TemporaryDirectory() as directory:
        few, many = (
            measure_peak_memory("model", write_chain_model(Path(directory, "chain.onnx"), nodes))
            for nodes in (500, 5000)
        )
    yield format_row("`conformance model`, 5,000 nodes; 500", many, few)
    seconds, parent, worker = measure_peak_memory("run")
    yield "The default run", f"{seconds:.1f} s, {parent:.0f} MB and {worker:.0f} MB a worker", "", ""


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    group.__name__.removeprefix("measure_"): group
    for group in (
        measure_generated,
        measure_files,
        measure_models,
        measure_kernels,
        measure_startup,
        measure_scaling,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all by default")
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := set(names) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    adapter = select_plugin_adapter()
    print(f"{adapter}; {get_core_count()} cores\n\n| Work | Ours | Peer | |\n|---|---|---|---|")
    for name in names:
        for row in GROUPS[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
