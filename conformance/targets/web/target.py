"""Sessions of onnxruntime-web, which run in a frame of the browser's page."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from conformance.casefile.attributes import iter_stored_tensors
from conformance.core.dtypes import DTYPES_BY_NAME, Array, get_dtype_name
from conformance.core.errors import UserError
from conformance.targets import ort_batching, ort_common, packing
from conformance.targets.ort_options import parse_options
from conformance.targets.protocol import (
    ContextLost,
    Declined,
    PlacedNode,
    RunRequest,
    RunResult,
    Session,
    TargetDisconnected,
    TargetInfo,
    TargetSpec,
)
from conformance.targets.web import npm
from conformance.targets.web.builds import find_build
from conformance.targets.web.frame import MAX_MESSAGE_BYTES, CommandError, Frame
from conformance.targets.web.poison import poison_buffer_pool

_PROVIDER_LINE = re.compile(r"placed on \[(\w+)\]")
_NODE_LINE = re.compile(r"\]\s+(\w+) \((.*)\)")
_FALLBACK_REFUSAL = "fallback to CPU EP has been explicitly disabled"


class _RuntimeState(Enum):
    HEALTHY = auto()
    UNVERIFIED = auto()  # a command failed, and may have left the runtime unusable
    CORRUPT = auto()


class WebTarget:
    def __init__(self, spec: TargetSpec) -> None:
        self.options = parse_options(spec.options)
        self.batch_size = ort_batching.get_batch_size(self.options)
        self._build = build = find_build(spec.name)
        self._session_ids = itertools.count()
        self._can_require_gpu = self._was_all_on_gpu = False
        self._cpu_nodes_by_file: dict[object, list[PlacedNode]] = {}
        self.frame = frame = Frame(spec, build.bundle.parent)
        with ExitStack() as cleanup_on_failure:
            cleanup_on_failure.callback(frame.close)
            try:
                version = self._start_runtime()
                self._check_placement()
                self._can_require_gpu = self._is_fallback_refused()
            except TargetDisconnected:
                raise
            except (RuntimeError, Declined, ContextLost) as error:
                raise UserError(f"{spec.name} cannot run in {frame.browser}: {error}") from None
            cleanup_on_failure.pop_all()
        version = build.source if npm.VERSION_PATTERN.fullmatch(build.source) else f"{version}+local"
        library = spec.prepared.get("library", "")
        self.info = TargetInfo(build.family, version, frame.adapter, frame.features, frame.browser, library)

    def _start_runtime(self) -> str:
        self._state = _RuntimeState.HEALTHY
        reply, _ = self.call(
            "startRuntime",
            bundle=self._build.bundle.name,
            label=self._build.target_name,
            providerOptions=self.options.provider_options,
            enableProfiling=self.options.enable_profiling,
            keepKvCacheOnGpu=self.options.keep_kv_cache_on_gpu,
        )
        # It stays open, because some builds destroy the device and its shaders with their last session.
        self._canary = self._create_canary_session()
        poison_buffer_pool(self)
        return reply["version"]

    def _create_canary_session(self) -> "WebSession":
        return WebSession(self, ort_common.CANARY.serialized, optimize=False, use_cpu=False)

    def _check_placement(self) -> None:
        load = partial(self.load, optimize=False)
        if not self.options.use_cpu and not ort_common.is_placement_reported(self._canary, load):
            raise RuntimeError("it runs nothing on the GPU, or does not log where nodes run")

    def _is_fallback_refused(self) -> bool:
        """Whether the build honours `session.disable_cpu_ep_fallback`, and stays usable after it refuses a model."""
        reload_count = self.frame.reload_count
        try:
            self.release_session(self._load_model(ort_common.CPU_CANARY.serialized, require_gpu=True)[0])
        except CommandError as error:
            self.recover()
            return _FALLBACK_REFUSAL in str(error) and reload_count == self.frame.reload_count
        return False

    def call(
        self, command: str, parts: Sequence[bytes] = (), **arguments: Any
    ) -> tuple[dict[str, Any], list[memoryview]]:
        try:
            return self.frame.call(command, parts, **arguments)
        except CommandError as error:
            self._state = _RuntimeState.CORRUPT if error.is_fatal else _RuntimeState.UNVERIFIED
            raise

    def reset(self) -> None:
        try:
            self.frame.reload()
            self._start_runtime()
        except (RuntimeError, Declined) as error:
            raise ContextLost(f"the page did not reload: {error}") from None

    def set_options(self, options: Mapping[str, str]) -> None:
        self.options = parse_options(options)
        self.batch_size = ort_batching.get_batch_size(self.options)
        self.reset()

    def recover(self) -> None:
        """After a failed command, reloads the frame unless it can still create and run a session."""
        if self._state is _RuntimeState.UNVERIFIED:
            self._state = _RuntimeState.HEALTHY
            with suppress(RuntimeError, Declined), closing(self._create_canary_session()) as session:
                if ort_common.is_canary_correct(session):
                    return
            self._state = _RuntimeState.CORRUPT
        if self._state is _RuntimeState.CORRUPT:
            self.reset()

    def create_session(
        self, model: bytes | Path, optimize: bool, use_cpu: bool
    ) -> tuple[int, list[PlacedNode]]:
        """Returns the session's id and the nodes that it runs on the CPU.

        Only a verbose session logs its placement. That triples the cost of optimising a small model, and the
        native provider then logs each dispatch too, so it is avoided where the placement is known without it.
        """
        try:
            if use_cpu or self.options.use_cpu:
                return self._load_model(model, optimize=optimize, use_cpu=True)[0], []
            if isinstance(model, Path):
                return self._create_file_session(model, optimize)
            if not optimize:
                return self._create_verbose_session(model, optimize)
            if (session_id := self._try_create_gpu_session(model)) is not None:
                return session_id, []
            session_id, cpu_nodes = self._create_verbose_session(model, optimize)
            self._was_all_on_gpu = not cpu_nodes
            return session_id, cpu_nodes
        except CommandError as error:
            cpu_nodes, has_gpu_nodes = parse_placement(error.placement_log)
            if error.is_fatal or (has_gpu_nodes and not cpu_nodes):  # the WebGPU provider took every node
                raise
            raise ort_common.LoadError(str(error)) from None

    def _create_verbose_session(self, model: bytes | Path, optimize: bool) -> tuple[int, list[PlacedNode]]:
        session_id, placement_log = self._load_model(model, optimize=optimize, log_placement=True)
        return session_id, ort_common.filter_cpu_nodes(*parse_placement(placement_log), model)

    def _create_file_session(self, path: Path, optimize: bool) -> tuple[int, list[PlacedNode]]:
        status, options = path.stat(), self.options
        version = path, status.st_ino, status.st_size, status.st_mtime_ns
        key = version, optimize and options.optimization_level, tuple(options.provider_options.items())
        if key in self._cpu_nodes_by_file:
            return self._load_model(path, optimize=optimize)[0], self._cpu_nodes_by_file[key]
        session_id, self._cpu_nodes_by_file[key] = self._create_verbose_session(path, optimize)
        return session_id, self._cpu_nodes_by_file[key]

    def _try_create_gpu_session(self, model: bytes) -> int | None:
        """Returns None if the optimised model may have CPU nodes, or if the last one had, since a refusal is slow."""
        if not (self._can_require_gpu and self._was_all_on_gpu) or ort_common.is_foldable(model):
            return None
        try:
            session_id, placement_log = self._load_model(model, optimize=True, require_gpu=True)
        except CommandError as error:
            if _FALLBACK_REFUSAL in str(error) and not error.is_fatal:
                self._state = _RuntimeState.HEALTHY
            self.recover()
            return None
        if placement_log:  # a warning about the CPU nodes of a subgraph, which the option ignores
            self.release_session(session_id)
            return None
        return session_id

    def _load_model(
        self,
        model: bytes | Path,
        *,
        optimize: bool = False,
        use_cpu: bool = False,
        log_placement: bool = False,
        require_gpu: bool = False,
    ) -> tuple[int, list[str]]:
        """Returns the session's id and the runtime's log of its node placement."""
        locations = []
        if isinstance(model, Path):
            path, model = model, model.read_bytes()
            for location, file in _iter_external_files(model, path):
                self.call("storeExternalFile", [file.read_bytes()], location=location)
                locations.append(location)
        session_id = next(self._session_ids)
        reply, _ = self.call(
            "createSession",
            [model],
            sessionId=session_id,
            optimizationLevel=self.options.optimization_level if optimize else "disabled",
            useCpu=use_cpu,
            logPlacement=log_placement,
            requireGpu=require_gpu,
            externalFiles=locations,
        )
        return session_id, reply["placement"]

    def release_session(self, session_id: int) -> None:
        if self._state is not _RuntimeState.CORRUPT:
            self.frame.send("releaseSession", sessionId=session_id, noReply=True)

    def load(self, model: bytes | Path, *, optimize: bool) -> Session:
        return ort_common.load_session(
            partial(WebSession, self, model), optimize, partial(self.check_features, model)
        )

    def run_batch(self, requests: Sequence[RunRequest]) -> list[RunResult | None]:
        create_session = partial(WebSession, self, optimize=False, use_cpu=False)
        return ort_batching.run_batch(requests, create_session, "shader-f16" in self.info.features)

    def check_features(self, model: bytes | Path) -> None:
        """Called after a failure. Raises `Declined` if the model needs a feature that the adapter lacks."""
        if (
            "shader-f16" not in self.frame.features
            and not self.options.use_cpu
            and ort_common.uses_float16(model)
        ):
            advice = "" if self.frame.browser.startswith("Firefox") else "--browser firefox with "
            raise Declined(
                f"the adapter does not support shader-f16; use a GPU, or {advice}lavapipe 26"
            ) from None

    def close(self) -> None:
        self.frame.close()


class WebSession:
    """If the frame has been reloaded, `run` creates the session again."""

    def __init__(self, target: WebTarget, model: bytes | Path, optimize: bool, use_cpu: bool) -> None:
        self._target, self._model = target, model
        self._create_session = partial(target.create_session, model, optimize, use_cpu)
        target.recover()
        self._create()

    def _create(self) -> None:
        self._id, self.cpu_nodes = self._create_session()
        self._reload_count = self._target.frame.reload_count

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        self._target.recover()
        if self._reload_count != self._target.frame.reload_count:
            self._create()
        inputs = [
            {"name": name, "type": get_dtype_name(x.dtype), "dims": x.shape} for name, x in feeds.items()
        ]
        parts = [packing.to_bytes(x) for x in feeds.values()]
        try:
            reply, output_parts = self._target.call("runSession", parts, sessionId=self._id, inputs=inputs)
        except CommandError:
            self._target.check_features(self._model)
            raise
        self.last_run_ms: float = reply["milliseconds"]  # measured in the page, without the transfer to it
        return [
            packing.from_bytes(part, DTYPES_BY_NAME[output["type"]], output["dims"])
            for output, part in zip(reply["outputs"], output_parts)
        ]

    def end_profiling(self) -> list[dict[str, Any]]:
        """The trace events of every run so far. The runtime prints them to the console."""
        reply, _ = self._target.call("endProfiling", sessionId=self._id)
        return json.loads(reply["trace"] or "[]") + reply["kernelEvents"]

    def close(self) -> None:
        self._target.release_session(self._id)


def parse_placement(log: Sequence[str]) -> tuple[list[PlacedNode], bool]:
    """The nodes that the log lists under the CPU provider, and whether any other provider has a node."""
    provider, cpu_nodes, has_gpu_nodes = "", [], False
    for line in log:
        if node := _NODE_LINE.search(line):
            if provider == ort_common.CPU_PROVIDER:
                cpu_nodes.append(PlacedNode(*node.groups()))
        elif heading := _PROVIDER_LINE.search(line):
            provider = heading[1]
            has_gpu_nodes |= provider != ort_common.CPU_PROVIDER
    return cpu_nodes, has_gpu_nodes


def _iter_external_files(model: bytes, path: Path) -> Iterator[tuple[str, Path]]:
    if b"location" not in model:  # avoids parsing a model that embeds its weights
        return
    tensors = filter(uses_external_data, iter_stored_tensors(onnx.load_from_string(model).graph))
    for location in sorted({ExternalDataInfo(tensor).location for tensor in tensors}):
        file = (path.parent / location).resolve()
        # In a download cache, the model and its data are symbolic links into one other directory.
        if not (file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent):
            raise UserError(f"the model's external data {location!r} is outside its directory")
        if file.stat().st_size > MAX_MESSAGE_BYTES:
            raise Declined(f"a browser cannot hold a file larger than 2 GiB, such as {location!r}")
        yield location, file
