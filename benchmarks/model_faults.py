"""Injects one fault at a time into MiniLM's kernels, and checks which nodes `conformance model` reports.

usage: python -m benchmarks.model_faults [NAME...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import conformance
from conformance.core.verdicts import DIVERGENCES
from onnx_wgsl.linker import shader_paths


class Fault(NamedTuple):
    operators: str  # MiniLM's operators that execute the faulty code
    shader: str
    original: str
    replacement: str


FAULTS = {
    "broadcast": Fault(
        "Add Sub Mul Div Pow",
        "map",
        "(a[address.x], b[address.y]))",
        "(a[address.x], b[address.y - address.y % 2]))",
    ),
    "subtract": Fault(
        "Sub",
        "float",
        "fn f32_neg(",
        "fn f32_sub(a: f32, b: f32) -> f32 { return a - b * 1.001; }\nfn f32_neg(",
    ),
    "divide": Fault("Div", "float", "(a * scale) / (b * scale)", "a * f32_narrow(1.0 / b, 16u)"),
    "power": Fault("Pow", "exponential", "uint64(u32(b), 0u)); }", "uint64(u32(b), 0u)) * sign(a); }"),
    "root": Fault("Sqrt", "exponential", "select(a, sqrt(a), is_finite(a))", "sqrt(a + 1e-4)"),
    "erf": Fault("Erf", "exponential", "0.225637768", "0.225737768"),
    "softmax": Fault("Softmax", "normalize", "1.0 / (1.0 + row.y)", "1.0 / (1.001 + row.y)"),
    "mean": Fault("ReduceMean", "folds", "total / p.divisor", "total / (p.divisor - 1.0)"),
    "product": Fault("MatMul", "contract_tiles", "fma(Quad(x), y,", "fma(Quad(f32_narrow(x, 16u)), y,"),
    "gather": Fault("Gather", "gather", "= data[source]", "= data[source - i32(i % 384u == 383u)]"),
    "copy": Fault(
        "Transpose Slice",
        "copy",
        "source[address.x]",
        "source[address.x - i32(i > 0u && i == p.threads - 1u)]",
    ),
}


def download_minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def check_with_fault(fault: Fault, directory: Path) -> conformance.Report:
    source = shader_paths()[fault.shader].read_text()
    if fault.original not in source:
        raise SystemExit(f"{fault.shader}.wgsl does not contain {fault.original!r}")
    (directory / f"{fault.shader}.wgsl").write_text(source.replace(fault.original, fault.replacement))
    return conformance.check_model(download_minilm(), shaders=directory, out=directory / "report")


def main(names: list[str]) -> int:
    missed_count = 0
    print(
        "| Fault | Failing nodes | Only those of the kernel | Largest reproducer | Seconds |\n|---|---|---|--:|--:|"
    )
    for name in names or FAULTS:
        with tempfile.TemporaryDirectory() as directory:
            report = check_with_fault(FAULTS[name], Path(directory))
            failures = [finding for finding in report.findings if finding.verdict in DIVERGENCES]
            max_reproducer_size = max(
                (file.stat().st_size for file in Path(directory).glob("report/findings/*")), default=0
            )
        failing_node_counts = Counter(finding.operator for finding in failures for _ in finding.model_nodes)
        is_exact = bool(failing_node_counts) and failing_node_counts.keys() <= set(
            FAULTS[name].operators.split()
        )
        missed_count += not is_exact
        nodes = ", ".join(f"{count} {operator}" for operator, count in failing_node_counts.items())
        real_data_note = " (real data)" * any(finding.real_data for finding in failures)
        size = f"{max_reproducer_size:,} B{real_data_note}"
        print(
            f"| {name} | {nodes} | {'yes' if is_exact else 'NO'} | {size} | {report.seconds:.1f} |",
            flush=True,
        )
    return 1 if missed_count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
