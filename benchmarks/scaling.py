"""Times each command on a usual input and on one of ten times its size."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from benchmarks.gate import write_faulty_round_shader
from benchmarks.processes import time_python

_FACTOR = 10


def write_chain_model(path: Path, node_count: int) -> Path:
    steps = [
        f"x{i + 1} = {('Tanh(x{})', 'Add(x{}, x0)', 'Softmax(x{})')[i % 3].format(i)}"
        for i in range(node_count)
    ]
    text = f'<ir_version: 9, opset_import: ["": 19]> g (float[8, 64] x0) => (float[8, 64] x{node_count})'
    onnx.save(onnx.parser.parse_model(f"{text} {{ {' '.join(steps)} }}"), path)
    return path


def _write_round_cases(path: Path, case_count: int) -> Path:
    """Every case has a tie, and no outputs."""
    cases = [
        {"name": f"case {i}", "inputs": [{"data": [0.5, i, i + 0.25], "dims": [3], "type": "float32"}]}
        for i in range(case_count)
    ]
    path.write_text(json.dumps([{"name": "Round", "operator": "Round", "cases": cases}], indent=1), "utf-8")
    return path


def _iter_commands(directory: Path, size: int) -> Iterator[tuple[str, list[object]]]:
    """`size` counts cases or nodes. A command may read what an earlier one wrote."""
    cases, known = _write_round_cases(directory / "round.jsonc", size), directory / "known.toml"
    passed, failed, out = (directory / name for name in ("passed", "failed", "out"))
    run_faulty = ["run", cases, "--shaders", write_faulty_round_shader(directory / "shaders")]
    model = write_chain_model(directory / "chain.onnx", size)
    yield "`case record`", ["case", "record", cases]
    yield "`case check`", ["case", "check", cases]
    for name in ("ort", "onnx"):
        yield (
            f"`case export --format {name}`",
            ["case", "export", cases, "--format", name, "-o", directory / name],
        )
    yield "`run`, all passing", ["run", cases, "--out", passed]
    yield "`run`, all failing", [*run_faulty, "--out", failed]
    yield "`accept`", ["accept", failed, "--known", known]
    yield "`run --known`", [*run_faulty, "--known", known, "--out", out]
    shards = [directory / f"shard-{index}" for index in (1, 2)]
    for index, shard in enumerate(shards, 1):
        yield f"`run --shard {index}/2`", [*run_faulty, "--shard", f"{index}/2", "--out", shard]
    yield "`merge`", ["merge", *shards, "--out", directory / "merged"]
    yield "`compare`", ["compare", failed, passed]
    for name in ("model", "fix", "profile"):
        yield f"`{name}`", [name, model, "--out", directory / name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=500, help="the usual number of cases or nodes")
    size = parser.parse_args().size
    print(f"| Command | {size:,} | {size * _FACTOR:,} | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        commands = zip(_iter_commands(Path(first), size), _iter_commands(Path(second), size * _FACTOR))
        for (name, small), (_, large) in commands:
            few, many = (time_python("-m", "conformance", *arguments) for arguments in (small, large))
            print(f"| {name} | {few:.1f} s | {many:.1f} s | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    main()
