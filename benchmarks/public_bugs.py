"""Checks that generated cases alone, under default settings, find each bug of cases/public-bugs/."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.processes import time_python
from conformance import Case, load_report, read_cases
from conformance.core.dtypes import Array
from conformance.operators.interpreter import compute_all_tensors


class Reproducer(NamedTuple):
    case: Case
    message: str
    is_nan: bool  # the worst element
    inputs: list[Array]  # of the operator under test, without the omitted ones


class Bug(NamedTuple):
    target: str
    op: str
    verdict: str
    is_trigger: Callable[[Reproducer], object]


BUGS = {
    "conv-batch-two": Bug("ort-web@1.16.3", "Conv", "value", lambda r: len(r.inputs[0]) > 1),
    "conv-nine-channels": Bug(
        "ort-web@1.31.1", "Conv", "value", lambda r: (size := r.inputs[1].shape[1]) % 3 == 0 and size % 4
    ),
    "conv-reads-past-weights": Bug("ort-web@1.20.1", "Conv", "value", lambda r: r.case.history and r.is_nan),
    "conv-two-million-positions": Bug("ort-web-jsep@1.24.3", "Conv", "value", lambda r: r.case.size > 1e6),
    "convtranspose-3d": Bug("ort-web@1.25.1", "ConvTranspose", "error", lambda r: r.inputs[0].ndim == 5),
    "gqa-inner-cache-grows": Bug(
        "ort-web@1.31.1", "GroupQueryAttention", "error", lambda r: "re-use buffer" in r.message
    ),
    "scatternd-repeated-index": Bug(
        "ort-web@1.21.0-dev.20241205-d27fecd3d3",
        "ScatterND",
        "value",
        lambda r: "varies between runs" in r.message,
    ),
    "softmax-row-of-lowest": Bug(
        "ort-web@1.23.2", "Softmax", "value", lambda r: np.any(r.inputs[0] < -3.4e38)
    ),
    "unsqueeze-scalar-axes": Bug("ort-web@1.19.2", "Unsqueeze", "error", lambda r: r.inputs[-1].ndim == 0),
    "upscale-reused-dim-names": Bug(
        "ort-web@1.17.0", "ConvTranspose", "error", lambda r: r.case.declared_outputs
    ),
}


def is_reported(bug: Bug, report_directory: Path) -> bool:
    """Whether a finding has the bug's verdict, and a reproducer with its trigger."""
    for finding in load_report(report_directory).findings:
        if finding.verdict == bug.verdict and finding.reproducer:
            case = list(read_cases(report_directory / finding.reproducer))[-1]
            assert isinstance(case, Case)
            tensors = compute_all_tensors(case)
            inputs = [
                tensors[name] for node in case.nodes if node.op == bug.op for name in node.inputs if name
            ]
            is_nan = finding.mismatch is not None and finding.mismatch.got == "NaN"
            if inputs and bug.is_trigger(Reproducer(case, finding.message, is_nan, inputs)):
                return True
    return False


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BUGS)))
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), show_default=True)
@click.option("--out", type=click.Path(path_type=Path), help="Keep the reports here.")
def main(names: tuple[str, ...], seeds: tuple[int, ...], out: Path | None) -> None:
    print("| Bug | Target | Seed | Found | Seconds |\n|---|---|--:|---|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in names or BUGS:
            for seed in seeds:
                bug, directory = BUGS[name], Path(out or temporary_directory, f"{name}-{seed}")
                options = ["--op", bug.op, "--target", bug.target, "--seed", seed, "--out", directory]
                seconds = time_python("-m", "conformance", "run", "--source", "generated", *options)
                result = "yes" if is_reported(bug, directory) else "no"
                print(f"| {name} | `{bug.target}` | {seed} | {result} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
