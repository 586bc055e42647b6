"""Encodes and submits dispatches, and reads results back.

These calls are made for every dispatch and every case, so they call the C library under wgpu-py directly,
whose wrappers cost several times as much. pyproject.toml pins wgpu's minor version for that reason.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import ffi, lib
from wgpu.backends.wgpu_native._api import libf as checked  # raises wgpu's validation errors

from onnx_wgsl.buffers import round_to_size_class
from onnx_wgsl.c_types import preload_c_types
from onnx_wgsl.dtypes import Array

_DISPATCHES_PER_SUBMISSION = 20  # the GPU runs these while the next are encoded; the first has half as many
_MAX_RETAINED_STAGING_BYTES = 64 << 20


preload_c_types()  # on import, so that forked processes share it


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    params_offset: int
    grid: tuple[int, int]


class Span(NamedTuple):
    buffer: Any
    offset: int
    size: int


class Commands:
    def __init__(self, gpu: Any) -> None:
        self._gpu, self._device, self._queue = gpu, gpu._internal, gpu.queue._internal
        self._staging: Any = None
        self._statuses: list[int] = []
        record = self._statuses.append
        signature = "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"
        self._on_mapped = ffi.callback(signature, lambda status, *_: record(status))
        mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._mapping = ffi.new("WGPUBufferMapCallbackInfo *", {"mode": mode, "callback": self._on_mapped})

    def write(self, buffer: Any, contents: Array | bytes | bytearray, offset: int = 0) -> None:
        """Executes before any dispatch that is not yet submitted."""
        if len(data := ffi.from_buffer(contents)):
            checked.wgpuQueueWriteBuffer(self._queue, buffer._internal, offset, data, len(data))

    def finish_writes(self) -> None:
        """Waits for the writes so far, so that wgpu frees its staging copies of them."""
        self._submit((), ())
        checked.wgpuDevicePoll(self._device, True, ffi.NULL)

    def create_bind_group(self, layout: Any, bindings: Sequence[tuple[int, Any, int]]) -> Any:
        """Each binding is (slot, buffer, byte count)."""
        entries = ffi.new("WGPUBindGroupEntry[]", len(bindings))
        for entry, (slot, buffer, size) in zip(entries, bindings):
            entry.binding, entry.buffer, entry.size = slot, buffer._internal, size
        fields = {"layout": layout._internal, "entryCount": len(bindings), "entries": entries}
        group = checked.wgpuDeviceCreateBindGroup(self._device, ffi.new("WGPUBindGroupDescriptor *", fields))
        return ffi.gc(group, lib.wgpuBindGroupRelease)

    def submit(self, dispatches: Sequence[Dispatch], to_staging: Sequence[Span] = ()) -> None:
        self._submit(self.submit_leading(dispatches), to_staging)

    def submit_leading(self, dispatches: Sequence[Dispatch]) -> Sequence[Dispatch]:
        """Returns the dispatches of the last submission, which it leaves to the caller."""
        start = 0
        if len(dispatches) > _DISPATCHES_PER_SUBMISSION:
            for end in range(_DISPATCHES_PER_SUBMISSION // 2, len(dispatches), _DISPATCHES_PER_SUBMISSION):
                self._submit(dispatches[start:end], ())
                start = end
        return dispatches[start:]

    def _submit(self, dispatches: Sequence[Dispatch], to_staging: Sequence[Span]) -> None:
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL)
        if dispatches:
            compute, offsets = (
                lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL),
                ffi.new("uint32_t *"),
            )
            current = None
            for pipeline, bind_group, offsets[0], (columns, rows) in dispatches:
                if pipeline is not current:
                    lib.wgpuComputePassEncoderSetPipeline(compute, (current := pipeline)._internal)
                lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bind_group, 1, offsets)
                lib.wgpuComputePassEncoderDispatchWorkgroups(compute, columns, rows, 1)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
        staging_offset = 0
        for buffer, offset, size in to_staging:
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, buffer._internal, offset, self._staging._internal, staging_offset, size
            )
            staging_offset += size
        try:
            finished = checked.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        checked.wgpuQueueSubmit(self._queue, 1, [finished])
        lib.wgpuCommandBufferRelease(finished)

    def submit_and_read(self, dispatches: Sequence[Dispatch], spans: Sequence[Span]) -> list[Array]:
        """Submits `dispatches`, waits for them, and returns the words of each span."""
        total = sum(span.size for span in spans)
        if self._staging is None or self._staging.size < total:
            usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
            self._staging = self._gpu.create_buffer(
                size=round_to_size_class(max(total, 1 << 16)), usage=usage
            )
        self.submit(dispatches, spans)
        staging = self._staging._internal
        checked.wgpuBufferMapAsync(staging, lib.WGPUMapMode_Read, 0, total, self._mapping[0])
        while not self._statuses:
            checked.wgpuDevicePoll(self._device, True, ffi.NULL)
        if (status := self._statuses.pop()) != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError(f"the GPU did not return its results (map status {status})")
        mapped = np.frombuffer(ffi.buffer(lib.wgpuBufferGetMappedRange(staging, 0, total), total), np.uint32)
        parts, staging_offset = [], 0
        for span in spans:
            parts.append(mapped[staging_offset : staging_offset + span.size // 4].copy())
            staging_offset += span.size // 4
        lib.wgpuBufferUnmap(staging)
        if self._staging.size > _MAX_RETAINED_STAGING_BYTES:
            self._staging = None
        return parts
