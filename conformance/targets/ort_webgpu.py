"""The `ort-webgpu` target: ONNX Runtime's WebGPU plugin execution provider, in this process."""

import ctypes
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, RuntimeException

from conformance.core.dtypes import Array
from conformance.core.errors import UserError
from conformance.targets import (
    drivers,
    ort_batching,
    ort_common,
    ort_options,
    packing,
    plugin_builds,
    split_name,
)
from conformance.targets.probe import ProbeProcess, call_in_subprocess
from conformance.targets.protocol import (
    Declined,
    PlacedNode,
    RunRequest,
    RunResult,
    Session,
    Target,
    TargetInfo,
    TargetSpec,
)

_LOG_FATAL_ONLY = 4
_OPTIMIZATION_LEVELS = {
    "disabled": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
# Without full validation, Dawn reports a shader compilation error only as a failed lookup in this table.
_SHADER_ERROR_MARKER = "raw_hash_map"


def prepare(spec: TargetSpec) -> TargetSpec:
    source = split_name(spec.name)[1]
    library = plugin_builds.find_library(source)
    options = ort_options.parse_options(spec.options)
    if options.keep_kv_cache_on_gpu:
        raise UserError("--option kvCacheLocation applies to the browser targets only")
    if options.provider_options:
        ort_options.check_option_names(options, ort_options.read_provider_option_names(library), "ort-webgpu")
    is_local = bool(source) and not plugin_builds.VERSION_PATTERN.fullmatch(source)
    if is_local:
        spec = replace(spec, name=f"ort-webgpu@{Path(source).expanduser().resolve()}")
        call_in_subprocess(_check_library, str(library))
    adapter = drivers.select_adapter(
        spec.adapter, "ort-webgpu", library, partial(_is_adapter_usable, library)
    )
    return replace(
        spec,
        environment={**spec.environment, **adapter.environment},
        prepared={
            "library": str(library),
            "version_suffix": "+local" * is_local,
            "adapter": adapter.name,
            "adapter_index": str(adapter.index),
            "features": json.dumps(adapter.features),
        },
    )


def open_target(spec: TargetSpec) -> Target:
    if not spec.prepared:
        spec = prepare(spec)
        os.environ.update(spec.environment)
    target = PluginTarget(spec)
    target.check_placement()
    return target


@cache
def _register_library(library: str) -> None:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.set_default_logger_severity(_LOG_FATAL_ONLY)
    ort.register_execution_provider_library("webgpu", library)


def _check_library(library: str) -> None:
    try:
        _register_library(library)
    except Exception as error:
        reason = ort_common.simplify_message(str(error))
        raise UserError(
            f"{library} is not a plugin that onnxruntime {ort.__version__} loads: {reason}"
        ) from None


def _find_device(library: str) -> Any:
    _register_library(library)
    for device in ort.get_ep_devices():
        if device.ep_name == "WebGpuExecutionProvider":
            return device
    raise RuntimeError("the plugin found no WebGPU device")


def _start_plugin(library: str, adapter_index: int) -> None:
    PluginTarget(TargetSpec("ort-webgpu", prepared={"library": library, "adapter_index": str(adapter_index)}))


def _is_adapter_usable(library: Path, adapter: drivers.Adapter) -> bool:
    try:
        call_in_subprocess(_start_plugin, str(library), adapter.index, environment=adapter.environment)
    except UserError:
        return False
    return True


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Dawn and the drivers print warnings about their limits whenever a device opens."""
    saved_descriptor = os.dup(2)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


class PluginTarget:
    def __init__(self, spec: TargetSpec) -> None:
        self._spec = spec
        self.options = ort_options.parse_options(spec.options)
        self.batch_size = ort_batching.get_batch_size(self.options)
        adapter_index = spec.prepared["adapter_index"]
        self._provider_options = {"preserveDevice": "1", "adapterIndex": adapter_index}
        self._provider_options |= self.options.provider_options
        self._validation_process: ProbeProcess | None = None
        adapter, features = spec.prepared.get("adapter", ""), json.loads(spec.prepared.get("features", "[]"))
        if self._provider_options["adapterIndex"] != adapter_index:
            adapter, features = f"adapterIndex {self._provider_options['adapterIndex']}", []
        try:
            with _suppress_stderr():
                self._device = _find_device(spec.prepared["library"])
                version = self._device.ep_metadata["version"] + spec.prepared.get("version_suffix", "")
                self.info = TargetInfo("ort-webgpu", version, adapter, tuple(features))
                self._canary = self._create_session(ort_common.CANARY.serialized, False, False)
                self._canary.run(ort_common.CANARY.feeds)
        except Exception as error:
            raise UserError(f"ort-webgpu cannot start: {ort_common.simplify_message(str(error))}") from error

    def check_placement(self) -> None:
        if not self.options.use_cpu and not ort_common.is_placement_reported(
            self._canary, partial(self.load, optimize=False)
        ):
            raise UserError(
                f"onnxruntime {ort.__version__} does not report which nodes the plugin runs, so fallback "
                f"cannot be detected; run pip install --upgrade onnxruntime"
            )

    def load(self, model: bytes | Path, *, optimize: bool) -> Session:
        return ort_common.load_session(
            partial(self._create_session, model), optimize, partial(self.check_features, model)
        )

    def run_batch(self, requests: Sequence[RunRequest]) -> list[RunResult | None]:
        create_session = partial(self._create_session, optimize=False, use_cpu=False)
        return ort_batching.run_batch(requests, create_session, "shader-f16" in self.info.features)

    def check_features(self, model: bytes | Path) -> None:
        """Called after a failure. Raises `Declined` if the model needs a feature that the adapter lacks."""
        if self.info.features and "shader-f16" not in self.info.features and ort_common.uses_float16(model):
            raise Declined(
                "the adapter does not support shader-f16; use a GPU or lavapipe 26 "
                "(conda install -c conda-forge mesa-lavapipe)"
            )

    def _create_session(self, model: bytes | Path, optimize: bool, use_cpu: bool) -> "PluginSession":
        """A model's quantised products fall back to the CPU provider, and would saturate on x86 without VNNI."""
        if isinstance(model, Path) and optimize:
            try:
                return self._open_session(model, optimize, use_cpu, has_uint8_weights=True)
            except ort_common.LoadError as error:
                if "Failed to find kernel" not in str(error):  # int8 activations need int8 weights
                    raise
        return self._open_session(model, optimize, use_cpu, has_uint8_weights=False)

    def _open_session(
        self, model: bytes | Path, optimize: bool, use_cpu: bool, has_uint8_weights: bool
    ) -> "PluginSession":
        options = ort.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        options.intra_op_num_threads = 0 if self.options.use_cpu else 1
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.x64quantprecision", str(int(has_uint8_weights)))
        level = self.options.optimization_level if optimize else "disabled"
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _OPTIMIZATION_LEVELS[level])
        profile_directory = None
        if self.options.enable_profiling:
            profile_directory = tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True)
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(profile_directory.name, "profile"))
        try:
            if not (use_cpu or self.options.use_cpu):
                options.add_provider_for_devices([self._device], self._provider_options)
            session = ort.InferenceSession(model, options, enable_fallback=False)
        except Exception as error:
            # These two classes come from a kernel's constructor, which runs after the provider took its node.
            error_class = (
                RuntimeError if isinstance(error, RuntimeException | EPFail) else ort_common.LoadError
            )
            raise error_class(ort_common.simplify_message(str(error))) from None
        return PluginSession(self, session, model, optimize, profile_directory)

    def get_compiler_message(self, model: bytes | Path, optimize: bool, feeds: Mapping[str, Array]) -> str:
        """Needs full validation, which hides crashes and applies to a whole process, so it runs in another."""
        if self._provider_options.get("validationMode") != "full":
            spec = replace(self._spec, options={**self._spec.options, "validationMode": "full"})
            self._validation_process = self._validation_process or ProbeProcess()
            with suppress(UserError):
                return self._validation_process.call(_get_error_message, spec, model, optimize, dict(feeds))
        return ""

    def close(self) -> None:
        """The provider keeps its device until the process ends."""
        self._canary.close()
        if self._validation_process:
            self._validation_process.close()


def _get_error_message(
    spec: TargetSpec, model: bytes | Path, optimize: bool, feeds: Mapping[str, Array]
) -> str:
    target = PluginTarget(spec)
    try:
        target.load(model, optimize=optimize).run(feeds)
    except Exception as error:
        return str(error)
    return ""


class PluginSession:
    def __init__(
        self,
        target: PluginTarget,
        session: Any,
        model: bytes | Path,
        optimize: bool,
        profile_directory: tempfile.TemporaryDirectory[str] | None,
    ) -> None:
        self._target, self._session, self._model, self._optimize = target, session, model, optimize
        self._profile_directory = profile_directory
        self._has_packed_outputs = any("int4" in output.type for output in session.get_outputs())
        partitions = session.get_provider_graph_assignment_info()
        cpu_partitions = [each for each in partitions if each.ep_name == ort_common.CPU_PROVIDER]
        nodes = [PlacedNode(node.op_type, node.name) for each in cpu_partitions for node in each.get_nodes()]
        has_gpu_nodes = len(cpu_partitions) < len(partitions)
        self.cpu_nodes = (
            [] if target.options.use_cpu else ort_common.filter_cpu_nodes(nodes, has_gpu_nodes, model)
        )

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        try:
            if self._has_packed_outputs or any(x.dtype in packing.PACKED_DTYPES for x in feeds.values()):
                return list(map(_to_array, self._session.run_with_ort_values(None, _to_ort_values(feeds))))
            return self._session.run(None, {name: np.asarray(x) for name, x in feeds.items()})
        except Exception as error:
            message = str(error)
        self._target.check_features(self._model)
        if _SHADER_ERROR_MARKER in message:
            message = self._target.get_compiler_message(self._model, self._optimize, feeds) or message
        raise RuntimeError(ort_common.simplify_message(message))

    def run_for_state(self, feeds: Mapping[str, Array]) -> None:
        """Fetches one output, since all processes share NVIDIA's 1,500 downloads a second. Every node still runs."""
        self._session.run_with_ort_values([self._session.get_outputs()[0].name], _to_ort_values(feeds))

    def end_profiling(self) -> list[dict[str, Any]]:
        """The trace events of every run so far."""
        return json.loads(Path(self._session.end_profiling()).read_bytes())

    def close(self) -> None:
        self._session = None
        if self._profile_directory:
            self._profile_directory.cleanup()


def _to_ort_values(feeds: Mapping[str, Array]) -> dict[str, Any]:
    return {name: _to_ort_value(x) for name, x in feeds.items()}


def _to_ort_value(tensor: Array) -> Any:
    """Copies the bytes, because ONNX Runtime converts no NumPy array of 4-bit elements."""
    value = ort.OrtValue.ortvalue_from_shape_and_type(
        tensor.shape, helper.np_dtype_to_tensor_dtype(tensor.dtype)
    )
    data = packing.to_bytes(tensor)
    ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _to_array(value: Any) -> Array:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return packing.from_bytes(data, helper.tensor_dtype_to_np_dtype(value.element_type()), value.shape())
