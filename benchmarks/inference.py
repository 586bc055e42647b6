"""Times one model on the executor or on ONNX Runtime's plugin provider, from host inputs to host outputs.

usage: python -m benchmarks.inference WORKLOAD wgsl|ort-webgpu, which prints the median seconds of a run.
BENCHMARK_MODELS may name a directory that has the models already, each as OWNER/NAME/onnx/model.onnx.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import onnx_wgsl
from conformance.core.case import Case
from conformance.core.dtypes import Array
from conformance.targets import TargetSpec, open_target, prepare_target

type Workload = tuple[bytes | Path, dict[str, Array]]

_MIN_TOTAL_SECONDS = 3


def _download_model(repository: str) -> Path:
    if directory := os.environ.get("BENCHMARK_MODELS"):
        return Path(directory, repository, "onnx", "model.onnx")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, "onnx/model.onnx"))


def _load_minilm(batch: int, tokens: int) -> Workload:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return _download_model("Xenova/all-MiniLM-L6-v2"), feeds


def _load_kokoro() -> Workload:
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    feeds = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": style,
        "speed": np.ones(1, np.float32),
    }
    return _download_model("onnx-community/Kokoro-82M-v1.0-ONNX"), feeds


def _build_layer(op: str, shapes: list[tuple[int, ...]], **attributes: object) -> Workload:
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    case = Case.single(op, inputs, attributes, opset=19, constants=frozenset({"input_1"}))
    return case.serialized, case.feeds


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "MiniLM 1x32": partial(_load_minilm, 1, 32),
    "MiniLM 8x256": partial(_load_minilm, 8, 256),
    "Kokoro": _load_kokoro,
    "MatMul 1024": partial(_build_layer, "MatMul", [(1024, 1024)] * 2),
    "MatMul 4096": partial(_build_layer, "MatMul", [(4096, 4096)] * 2),
    "Conv 3x3 on 64x256x256": partial(
        _build_layer, "Conv", [(1, 64, 256, 256), (64, 64, 3, 3)], pads=[1] * 4
    ),
}


def measure_median_seconds(workload: str, runtime: str) -> float:
    model, feeds = WORKLOADS[workload]()
    if runtime == "wgsl":
        run = onnx_wgsl.Session(model).run
    else:
        run = open_target(prepare_target(TargetSpec(runtime))).load(model, optimize=True).run
    run(feeds)
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < _MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        run(feeds)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


if __name__ == "__main__":
    print(measure_median_seconds(*sys.argv[1:]))
