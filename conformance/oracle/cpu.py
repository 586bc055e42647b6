"""ONNX Runtime's CPU provider as a reference. Its results do not depend on the host's instruction set."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from conformance.core.case import Case
from conformance.core.dtypes import UINT8, Array
from conformance.operators import interpreter
from conformance.operators.registry import NodeInvocation, get_operators
from conformance.oracle.exact_products import iter_subgraphs, rewrite_quantized_products

# Fragments of the error messages that report a missing feature, as opposed to an invalid case.
_UNSUPPORTED_FRAGMENTS = (
    "not_implemented",
    "not a registered",
    "not supported",
    "unsupported",
    "only *guarantees*",
    "not implemented",
    "only support",
    "does not support",
    "doesn't support",
    "no corresponding numpy type",
)
# A serialized model that contains none of these has no quantised product, and need not be parsed.
_QUANTIZED_MARKERS = (b"Integer", b"QLinear", b"DynamicQuantize", b"QGemm", b"QAttention", b"accuracy_level")


@dataclass(frozen=True)
class NoOutput:
    """Why a reference has no outputs for a case."""

    reason: str
    rejects_case: bool = False  # the reference considers the case invalid
    has_known_fault: bool = False  # the reference was not run, because of a known fault

    def is_raised_by(self, op_type: str) -> bool:
        return f"while running {op_type} node" in self.reason


TERMINATED = NoOutput("it crashed or hung")


def get_session_options(*, optimize: bool = False, thread_count: int = 1) -> Any:
    """Returns new `SessionOptions`. A `thread_count` of 0 uses every core."""
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads, options.inter_op_num_threads = thread_count, 1
    if thread_count != 1:  # each node's session has its own pool, which would spin while the next node runs
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("mlas.disable_kleidiai", "1")  # these Arm kernels quantise differently
    return options


def open_cpu_session(
    model: Path | bytes, *, data_directory: Path | None = None, thread_count: int = 1
) -> Any:
    """Returns the reference `InferenceSession`: graph optimisations off, and quantised products exact.

    `data_directory` holds the external data of a serialized `model`.
    """
    options = get_session_options(thread_count=thread_count)
    serialized = model if isinstance(model, bytes) else model.read_bytes()
    is_quantized = any(marker in serialized for marker in _QUANTIZED_MARKERS)
    if is_quantized and (rewritten := rewrite_quantized_products(serialized)) is not serialized:
        if isinstance(model, Path):
            rewritten, data_directory = locate_external_data(rewritten, model)
        model = rewritten
    del serialized
    if data_directory is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(data_directory))
    return _create_session(model, options)


def locate_external_data(serialized: bytes, path: Path) -> tuple[bytes, Path]:
    """Returns an edited copy of the model at `path`, and the `data_directory` with which it loads.

    ONNX Runtime follows a symbolic link to external data only into the directory of the resolved model file,
    which is how the Hugging Face cache stores models. A serialized model has no such file.
    """
    if not path.is_symlink():
        return serialized, path.parent
    model, directory = onnx.load_model_from_string(serialized), path.resolve().parent
    graphs = [model.graph]
    for graph in graphs:
        graphs.extend(subgraph for node in graph.node for subgraph in iter_subgraphs(node))
        for entry in (x for tensor in graph.initializer for x in tensor.external_data if x.key == "location"):
            if not (link := path.parent / entry.value).is_symlink():
                return serialized, path.parent
            entry.value = os.path.relpath(link.resolve(), directory)
    return model.SerializeToString(), directory


def _create_session(model: Path | bytes, options: Any) -> Any:
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _open_optimized_session(case: Case) -> Any:
    options = get_session_options(optimize=True)
    if not any(marker in case.serialized for marker in (*_QUANTIZED_MARKERS, b"DequantizeLinear")):
        return _create_session(case.serialized, options)
    # The optimiser fuses new quantised products, so the rewrite applies to its output.
    with TemporaryDirectory() as directory:
        optimized_path = Path(directory, "optimized.onnx")
        options.optimized_model_filepath = str(optimized_path)
        _create_session(case.serialized, options)
        return open_cpu_session(optimized_path.read_bytes())


def run_on_cpu(case: Case) -> list[Array] | NoOutput:
    """Returns the reference outputs, unless the CPU has a known fault on `case`."""
    if fault := find_known_cpu_fault(case):
        return NoOutput(fault, has_known_fault=True)
    return run_cpu_session(case)


def run_cpu_session(case: Case, *, optimize: bool = False) -> list[Array] | NoOutput:
    """Runs `case` regardless of known faults. With `optimize`, the result is not a reference."""
    # ONNX Runtime's Python API cannot feed the types that ml_dtypes adds to NumPy.
    if unfeedable := {name for name, x in case.feeds.items() if x.dtype.isbuiltin == 2}:
        case = replace(case, constants=case.constants | unfeedable)
    if case.declared_outputs and not optimize:
        case = replace(case, declared_outputs={})
    try:
        session = _open_optimized_session(case) if optimize else open_cpu_session(case.serialized)
        outputs = session.run(None, case.feeds)
        if any(x.dtype == UINT8 for x in outputs if isinstance(x, np.ndarray)) and any(
            "float8" in declared.type for declared in session.get_outputs()
        ):
            return NoOutput("its Python API returns float8 tensors as uint8")
        return outputs
    except Exception as error:
        reason = str(error).strip()
        is_unsupported = any(fragment in reason.lower() for fragment in _UNSUPPORTED_FRAGMENTS)
        return NoOutput(reason, rejects_case=not is_unsupported)


def find_known_cpu_fault(case: Case) -> str | None:
    """Returns the description of the first `cpu_fault` that a node of `case` triggers."""
    tensors = case.inputs
    for node in case.nodes:
        entry = get_operators().get(node.label)
        if entry is None or entry.cpu_fault is None:
            continue
        if not tensors.keys() >= {*filter(None, node.inputs)}:
            try:
                tensors = interpreter.compute_all_tensors(case)
            except Exception:
                return None  # the case is invalid, which the CPU reports
        inputs = [tensors.get(name) for name in node.inputs]
        invocation = NodeInvocation(inputs, dict(node.attributes), case.opsets.get(node.domain, 1))
        if fault := entry.cpu_fault(invocation):
            return fault
    return None
