"""One GPU: its pipelines, its buffers and the dispatches that are not yet submitted."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import wgpu

from onnx_wgsl.accessors import BufferFormat, add_accessors, get_segment_slot
from onnx_wgsl.adapters import choose_adapter, describe_adapter, get_limits, open_device
from onnx_wgsl.buffers import Buffer, BufferPool, round_to_size_class
from onnx_wgsl.commands import Commands, Dispatch, Span
from onnx_wgsl.dtypes import Array
from onnx_wgsl.errors import ShaderError, Unsupported
from onnx_wgsl.interface import Interface, find_bindings
from onnx_wgsl.linker import Fragment, Linker

POISON = 0x7FA0DEAD  # an unlikely integer, and a signaling NaN, whose bits any arithmetic changes
GROUPS_PER_ROW = 1024  # as in lib/index.wgsl

_POISON_BLOCK = np.full(1 << 16, POISON, np.uint32)
_PARAMS_BYTES = 1024
_PARAMS_RING_BYTES = 256 << 10
_MAX_PENDING_BYTES = 64 << 20
_MAX_STAGED_BYTES = 64 << 20
_MAX_IDLE_BYTES = 256 << 20
_MAX_POISONED_IDLE_BYTES = 32 << 20  # large test cases are rare, and do not repeat
_MAX_BIND_GROUPS = 8192
_MAX_PIPELINES = 256  # each takes about 0.8 MB on lavapipe, and generated chains have no other bound
_MAX_BUFFER_BYTES = 1 << 33  # kernels address at most 2^31 words

active_device: ContextVar["Device"] = ContextVar("active_device")


class Pipeline(NamedTuple):
    handle: Any
    layout: Any
    interface: Interface


def compute_grid(workgroups: int) -> tuple[int, int]:
    return min(workgroups, GROUPS_PER_ROW), -(-workgroups // GROUPS_PER_ROW)


def pad_params(params: bytes) -> bytes:
    """Pads to the alignment of a dynamic offset."""
    return params + bytes(-len(params) % 256)


class Device:
    """`shaders` overrides bundled shaders by file name. `poison` fills each new buffer with `POISON`.

    With `default_limits`, buffers too stay within WebGPU's default limits, and not only the workgroups.
    """

    def __init__(
        self,
        *,
        adapter: str | None = None,
        shaders: Path | None = None,
        poison: bool = False,
        default_limits: bool = False,
    ) -> None:
        self.poison = poison
        self._lock = threading.RLock()
        self._linker = Linker(shaders)
        selected = choose_adapter(adapter)
        self.description = describe_adapter(selected)
        self.is_software = selected.info["adapter_type"] == "CPU"
        limits = get_limits(selected, default_limits)
        self.segment_bytes = limits["max-storage-buffer-binding-size"]
        self.max_binding_count = limits["max-storage-buffers-per-shader-stage"]
        self._gpu = open_device(selected, limits)
        self.commands = Commands(self._gpu)
        max_idle_bytes = _MAX_POISONED_IDLE_BYTES if poison else _MAX_IDLE_BYTES
        self.pool = BufferPool(self._gpu, self.segment_bytes, max_idle_bytes)
        self._linked: dict[tuple[Any, ...], Pipeline] = {}
        self.pipelines: dict[str, Pipeline] = {}  # by source
        self._layouts: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._params_ring = self.create_params_buffer(bytes(_PARAMS_RING_BYTES))
        self._params = bytearray()
        self._pending: list[Dispatch] = []
        self._pending_bytes = 0  # written since the pool last recycled buffers
        self._staged_bytes = 0  # written since the host last waited for the GPU

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Makes this the device that kernels run on, and locks out other threads."""
        with self._lock:
            token = active_device.set(self)
            try:
                yield
            finally:
                active_device.reset(token)

    def get_pipeline(
        self,
        kernel: str,
        placeholders: dict[str, str],
        fragments: Sequence[Fragment] = (),
        formats: Sequence[BufferFormat] = (),
    ) -> Pipeline:
        """`kernel` is a file's stem, followed by ".entry" unless the entry point is `main`."""
        request = (kernel, *placeholders.items(), *fragments, *formats)
        if request not in self._linked:
            if len(self.pipelines) >= _MAX_PIPELINES:
                self.pipelines.clear()
                self._linked.clear()
            stem, _, entry = kernel.partition(".")
            helpers = [name for buffer_format in formats for name in buffer_format.helpers]
            source = self._linker.link(stem, entry or "main", placeholders, fragments, helpers)
            interface = Interface(source)
            for buffer_format in formats:
                source = add_accessors(source, buffer_format, self.segment_bytes)
            if source not in self.pipelines:
                try:
                    self.pipelines[source] = Pipeline(*self._compile(source, entry or "main"), interface)
                except wgpu.GPUError as error:
                    raise ShaderError(f"{stem}.wgsl does not compile: {error}") from None
            self._linked[request] = self.pipelines[source]
        return self._linked[request]

    def get_interface(self, kernel: str, placeholders: dict[str, str]) -> Interface:
        return self._linker.get_interface(kernel, placeholders)

    def _compile(self, source: str, entry: str) -> tuple[Any, Any]:
        slots = tuple((binding.slot, binding.writable) for binding in find_bindings(source))
        if len(slots) > self.max_binding_count:
            raise Unsupported(
                f"a kernel's tensors take {len(slots)} bindings of up to {self.segment_bytes:,} bytes "
                f"(maxStorageBufferBindingSize), past maxStorageBuffersPerShaderStage of {self.max_binding_count}"
            )
        if slots not in self._layouts:
            kinds: dict[int, dict[str, Any]] = {0: {"type": "uniform", "has_dynamic_offset": True}}
            kinds |= {
                slot: {"type": "storage" if writable else "read-only-storage"} for slot, writable in slots
            }
            entries = [
                {"binding": slot, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
                for slot, kind in kinds.items()
            ]
            group = self._gpu.create_bind_group_layout(entries=entries)
            self._layouts[slots] = group, self._gpu.create_pipeline_layout(bind_group_layouts=[group])
        group, layout = self._layouts[slots]
        stage = {"module": self._gpu.create_shader_module(code=source), "entry_point": entry}
        return self._gpu.create_compute_pipeline(layout=layout, compute=stage), group

    def count_segments(self, nbytes: int) -> int:
        return 1 if nbytes <= self.segment_bytes else int(-(-nbytes // self.segment_bytes))

    def get_capacity(self, nbytes: int) -> int:
        """Returns the size of a buffer for `nbytes`. Poisoning adds a guard word, to detect a write past the end."""
        return min(
            round_to_size_class(nbytes + 8 * self.poison), self.count_segments(nbytes) * self.segment_bytes
        )

    def allocate(self, nbytes: int, contents: Array | None = None) -> Buffer:
        if nbytes > (limit := min(self.max_binding_count * self.segment_bytes, _MAX_BUFFER_BYTES)):
            raise Unsupported(
                f"a tensor takes {nbytes:,} bytes on the GPU, past the {limit:,} that a kernel can address "
                f"with a maxStorageBufferBindingSize of {self.segment_bytes:,}"
            )
        if self._pending_bytes > _MAX_PENDING_BYTES:
            self.submit()
        try:
            buffer = self.pool.acquire(
                self.get_capacity(nbytes), for_host=self.poison or contents is not None
            )
        except wgpu.GPUError as error:
            raise Unsupported(f"the adapter cannot allocate {nbytes:,} bytes: {error}") from None
        if self.poison and contents is not None and buffer.size <= _POISON_BLOCK.nbytes:
            contents = np.concatenate(
                (contents, _POISON_BLOCK[: buffer.size // 4 - len(contents)])
            )  # saves a write
        if contents is not None:
            self.write(buffer, contents)
        if self.poison:
            start = 0 if contents is None else contents.nbytes
            for offset in range(start, buffer.size, _POISON_BLOCK.nbytes):
                self.write(buffer, _POISON_BLOCK[: (buffer.size - offset) // 4], offset)
        return buffer

    def write(self, buffer: Buffer, words: Array, offset: int = 0) -> None:
        """`offset` is in bytes. wgpu stages a copy of each write, so a long one is split into parts."""
        while words.size:
            if self._staged_bytes >= _MAX_STAGED_BYTES:
                self.commands.finish_writes()
                self._staged_bytes = 0
            segment, start = divmod(offset, self.segment_bytes)
            part = words[: min(self.segment_bytes - start, _MAX_STAGED_BYTES) // 4]
            self.commands.write(buffer.segments[segment], part, start)
            self._staged_bytes += part.nbytes
            self._pending_bytes += part.nbytes
            words, offset = words[len(part) :], offset + part.nbytes

    def create_params_buffer(self, contents: bytes) -> Any:
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        buffer = self._gpu.create_buffer(size=len(contents) + _PARAMS_BYTES, usage=usage)
        self.commands.write(buffer, contents)
        return buffer

    def get_bind_group(self, pipeline: Pipeline, buffers: Sequence[Buffer], params: Any) -> Any:
        key = (pipeline.layout, params, *buffers)
        if (group := self._bind_groups.get(key)) is None:
            segments = [
                (get_segment_slot(binding.slot, index), segment, segment.size)
                for binding, buffer in zip(pipeline.interface.bindings, buffers)
                for index, segment in enumerate(buffer.segments)
            ]
            entries = [(0, params, _PARAMS_BYTES), *segments]
            group = self._bind_groups[key] = self.commands.create_bind_group(pipeline.layout, entries)
        return group

    def dispatch(self, pipeline: Pipeline, buffers: Sequence[Buffer], params: bytes, workgroups: int) -> None:
        if len(self._params) >= _PARAMS_RING_BYTES:
            self.commands.submit(self._take_pending())  # without recycling, since `buffers` are still in use
        group = self.get_bind_group(pipeline, buffers, self._params_ring)
        self._pending.append(Dispatch(pipeline.handle, group, len(self._params), compute_grid(workgroups)))
        self._params += pad_params(params)

    def enqueue(self, dispatches: Sequence[Dispatch]) -> None:
        """Starts the GPU on a long list, so that it works while the caller prepares the read."""
        self._pending += dispatches if self._pending else self.commands.submit_leading(dispatches)

    def _take_pending(self) -> list[Dispatch]:
        pending, params = self._pending, self._params
        self._pending, self._params = [], bytearray()
        self.commands.write(self._params_ring, params)
        return pending

    def submit(self) -> None:
        self.commands.submit(self._take_pending())
        self._recycle()

    def _recycle(self) -> None:
        self._pending_bytes = 0
        if self.pool.recycle() or len(self._bind_groups) > _MAX_BIND_GROUPS:
            self._bind_groups.clear()

    def read(self, ranges: Sequence[tuple[Buffer, int, int]]) -> list[Array]:
        """Submits the pending dispatches, and returns the words of each (buffer, byte offset, byte count)."""
        total, limit = sum(size for _, _, size in ranges), self.segment_bytes
        if total == 0:
            self.submit()
            return [np.empty(0, np.uint32) for _ in ranges]
        if total > limit and len(ranges) > 1:
            return [*self.read(ranges[: len(ranges) // 2]), *self.read(ranges[len(ranges) // 2 :])]
        if total > limit:
            ((buffer, offset, size),) = ranges
            segments = [(buffer, start, min(size - start, limit)) for start in range(offset, size, limit)]
            return [np.concatenate(self.read(segments))]
        spans = [
            Span(buffer.segments[offset // limit], offset % limit, size) for buffer, offset, size in ranges
        ]
        parts = self.commands.submit_and_read(self._take_pending(), spans)
        self._staged_bytes = 0
        self._recycle()
        return parts
