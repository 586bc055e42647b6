"""Times greedy decoding on the executor and on ONNX Runtime's plugin provider, on the same adapter.

usage: python -m benchmarks.decoding [--tokens N] [--prompt N] [--rounds N] MODEL...

MODEL is an ONNX file, or LAYERSxHIDDEN for a float16 decoder with random weights. Both runtimes get a KV cache that
grows by one token a step, first on the GPU and then through host memory. The logits always return to the host.
The runtimes alternate, each in a new process, and a row gives the median of the rounds.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.decoder import build_decoder
from benchmarks.processes import select_plugin_adapter

# Takes the feeds, and returns the logits as an array, followed by the present KV cache.
type Step = Callable[[dict[str, Any]], list[Any]]


def open_executor(path: Path, cache_on_device: bool) -> Step:
    import onnx_wgsl

    session = onnx_wgsl.Session(path)
    names = session.output_names[1:] if cache_on_device else ()
    return lambda feeds: session.run(feeds, keep_on_device=names)


def open_provider(path: Path, cache_on_device: bool) -> Step:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    device = next(device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name())
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {})
    session = ort.InferenceSession(path, options, enable_fallback=False)
    if not cache_on_device:
        return lambda feeds: session.run(None, feeds)
    logits_name, *cache_names = (output.name for output in session.get_outputs())

    def run_with_binding(feeds: dict[str, Any]) -> list[Any]:
        binding = session.io_binding()
        for name, value in feeds.items():
            bind = binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input
            bind(name, value)
        binding.bind_output(logits_name)
        for name in cache_names:
            binding.bind_output(name, "webgpu")
        session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        return [logits.numpy(), *cache]

    return run_with_binding


RUNTIMES = {"wgsl": open_executor, "ort-webgpu": open_provider}


def create_empty_cache(graph: onnx.GraphProto) -> dict[str, Any]:
    cache = {}
    for value in graph.input:
        if value.name.startswith("past"):
            declared = value.type.tensor_type
            _, head_count, _, head_size = (dimension.dim_value for dimension in declared.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            cache[value.name] = np.zeros((1, head_count, 0, head_size or 64), dtype)
    return cache


def measure_decoding(
    path: Path, runtime: str, cache_on_device: bool, prompt_length: int, count: int
) -> float:
    """Returns the median seconds per token over `count` tokens."""
    graph = onnx.load(path, load_external_data=False).graph
    cache = create_empty_cache(graph)
    past_names = [output.name.replace("present", "past_key_values") for output in graph.output[1:]]
    run_step = RUNTIMES[runtime](path, cache_on_device)
    token_ids, durations = np.random.default_rng(0).integers(100, 20000, (1, prompt_length)), []
    for total_length in range(prompt_length, prompt_length + count + 1):
        feeds = {"input_ids": token_ids, "attention_mask": np.ones((1, total_length), np.int64), **cache}
        start_time = time.perf_counter()
        logits, *present = run_step(feeds)
        durations.append(time.perf_counter() - start_time)
        token_ids, cache = logits[:, -1:].argmax(-1), dict(zip(past_names, present))
    return statistics.median(durations[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(select_plugin_adapter())
    print(
        "| Model | KV cache | `wgsl`, ms a token | `ort-webgpu`, ms a token | Speedup |\n|---|---|---|---|---|"
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for model, cache_on_device in product(arguments.models, (True, False)):
            path = Path(model) if model.endswith(".onnx") else Path(directory, f"{model}.onnx")
            if not model.endswith(".onnx") and not path.exists():
                onnx.save(build_decoder(*map(int, model.split("x"))), path)
            options = (cache_on_device, arguments.prompt, arguments.tokens)
            rounds = [
                [pool.submit(measure_decoding, path, name, *options).result() for name in RUNTIMES]
                for _ in range(arguments.rounds)
            ]
            ours, theirs = np.median(rounds, axis=0)
            location = "GPU" if cache_on_device else "host"
            print(f"| {model} | {location} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
