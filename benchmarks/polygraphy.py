"""Times `conformance model` beside Polygraphy, from command to reproducer, on MiniLM with one faulty node injected.

usage: python -m benchmarks.polygraphy PYTHON, which has polygraphy, onnx_graphsurgeon and the ort-webgpu extra.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.model_faults import download_minilm
from benchmarks.processes import time_command
from conformance.core.verdicts import DIVERGENCES
from conformance.targets import prepare_target
from conformance.targets.protocol import TargetSpec

_FAULTY_NODE_NAME = "injected/Slice"
_INSERTION_NODE_NAME = "/encoder/layer.2/output/LayerNorm/Add_1"
_TOKEN_COUNT = 8

# Polygraphy cannot select a plugin provider, so its check is a script, with a tolerance that suits MiniLM.
_CHECK_SCRIPT = """
import sys
import numpy as np, onnxruntime as ort, onnxruntime_ep_webgpu as plugin
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, CompareFunc, DataLoader

ort.register_execution_provider_library("webgpu", plugin.get_library_path())
options = ort.SessionOptions()
devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
options.add_provider_for_devices(devices[:1], {})
model = "polygraphy_debug.onnx"
runners = [OnnxrtRunner(SessionFromOnnx(model)), OnnxrtRunner(lambda: ort.InferenceSession(model, options))]
results = Comparator.run(runners, data_loader=DataLoader())
agree = Comparator.compare_accuracy(results, compare_func=CompareFunc.simple(atol=1e-3, rtol=1e-3))
sys.exit(0 if all(map(bool, agree if isinstance(agree, list) else [agree])) else 1)
"""


def inject_fault(path: Path) -> None:
    """Halfway through the model, reverses all but the last hidden unit with a Slice, and pads to the original size."""
    model = onnx.load(download_minilm())
    index, node = next(
        (index, node) for index, node in enumerate(model.graph.node) if node.name == _INSERTION_NODE_NAME
    )
    values = {"starts": 382, "ends": np.iinfo(np.int64).min, "axes": 2, "steps": -1}
    model.graph.initializer.extend(numpy_helper.from_array(np.array([v]), name) for name, v in values.items())
    model.graph.initializer.append(numpy_helper.from_array(np.array([0, 0, 0, 0, 0, 1]), "pads"))
    reversal = helper.make_node("Slice", ["unreversed", *values], ["reversed"], _FAULTY_NODE_NAME)
    padding = helper.make_node("Pad", ["reversed", "pads"], [node.output[0]], "injected/Pad")
    node.output[0] = "unreversed"
    model.graph.node.insert(index + 1, reversal)
    model.graph.node.insert(index + 2, padding)
    onnx.save(model, path)


def time_polygraphy(python: str, model: Path) -> tuple[float, Path]:
    (model.parent / "check.py").write_text(_CHECK_SCRIPT)
    shapes = [f"{name}:[1,{_TOKEN_COUNT}]" for name in ("input_ids", "attention_mask", "token_type_ids")]
    commands: list[list[object]] = [
        [
            "surgeon",
            "sanitize",
            model,
            "--fold-constants",
            "-o",
            "folded.onnx",
            "--override-input-shapes",
            *shapes,
        ],
        ["debug", "reduce", "folded.onnx", "-o", "reduced.onnx", "--check", python, "check.py"],
    ]
    driver = prepare_target(TargetSpec("ort-webgpu")).environment
    environment = {**os.environ, **driver, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    start_time = time.perf_counter()
    for arguments in commands:
        command = [python, Path(python).with_name("polygraphy"), *arguments]
        subprocess.run(
            list(map(str, command)), cwd=model.parent, env=environment, check=True, capture_output=True
        )
    return time.perf_counter() - start_time, model.with_name("reduced.onnx")


def main(python: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        inject_fault(model := Path(directory, "injected.onnx"))
        polygraphy_seconds, reduced = time_polygraphy(str(Path(python).absolute()), model)
        node_names = [node.name for node in onnx.load(reduced).graph.node]
        conformance_seconds, report = time_command("model", model, "--target", "ort-webgpu")
    failing_nodes = [name for f in report.findings if f.verdict in DIVERGENCES for name in f.model_nodes]
    print(
        f"Polygraphy: {polygraphy_seconds:.1f} s, leaving {len(node_names)} nodes: {', '.join(node_names[:5])}"
    )
    print(f"conformance model: {conformance_seconds:.1f} s, reporting {', '.join(failing_nodes)}")
    print(f"ratio: {conformance_seconds / polygraphy_seconds:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
