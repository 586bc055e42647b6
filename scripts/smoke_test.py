"""Runs `doctor`, `run` and `model` of the installed package on each named target, outside the checkout.

Usage: python scripts/smoke_test.py TARGET... [--adapter TEXT]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

_MODEL = """
<ir_version: 10, opset_import: ["" : 17]>
classifier (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] weights = {0.5, -1, 2, 0.25}> {
    logits = MatMul(x, weights)
    y = Softmax(logits)
}
"""
_OPERATORS = "Neg,Relu,Sigmoid"  # correct on every target


def run_commands(target_options: list[str], directory: Path) -> None:
    def run_command(*arguments: str) -> None:
        command = [sys.executable, "-m", "conformance", *arguments, *target_options]
        print("$ conformance", *command[3:], flush=True)
        subprocess.run(command, cwd=directory, check=True)

    run_command("doctor")
    run_command("run", "--op", _OPERATORS, "--source", "generated", "--examples", "20", "--seed", "1")
    report = json.loads((directory / "reports/latest/report.json").read_bytes())
    if not report["counts"].get("pass"):
        raise SystemExit(f"no case passed: {report['counts']}")
    onnx.save(onnx.parser.parse_model(_MODEL), directory / "model.onnx")
    run_command("model", "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="TARGET")
    arguments, options = parser.parse_known_args()
    for target in arguments.targets:
        # The name has a space and characters outside every 8-bit code page.
        with tempfile.TemporaryDirectory(prefix="smoke test größe 模型 ") as directory:
            run_commands(["--target", target, *options], Path(directory))


if __name__ == "__main__":
    main()
