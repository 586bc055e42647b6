"""Launches kernels."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from onnx_wgsl.accessors import BufferFormat
from onnx_wgsl.device import Device, active_device
from onnx_wgsl.dtypes import DType, get_storage_type
from onnx_wgsl.errors import ShaderError
from onnx_wgsl.recording import Slot, active_recording
from onnx_wgsl.storage import Storage
from onnx_wgsl.symbolic import get_value

GROUP_SIZE = 64  # as in lib/index.wgsl
MAP_ENTRIES = ("unary", "binary", "ternary")  # as in map.wgsl
MAX_LOOP_ITERATIONS = 50_000  # of all loops in one invocation; lavapipe stops them at 65,535


class TensorLike(Protocol):
    storage: Storage
    dtype: DType

    def to_dense(self) -> "TensorLike": ...


def launch_kernel(
    kernel: str,
    placeholders: Mapping[str, DType | str] | None = None,
    /,
    *,
    threads: int = 0,
    workgroups: int = 0,
    **arguments: Any,
) -> None:
    """Runs `kernel` ("file" or "file.entry") on at least `threads` threads, or on `workgroups` workgroups.

    Each keyword fills the binding or `Params` field of that name. A binding takes a tensor, which is made dense
    first, or a tensor's `storage`, which the kernel addresses through a `Walk`. None binds an empty buffer.
    `Params.threads` and `Params.workgroups` are filled in, and so is `Params.narrow`, from the first tensor that
    the kernel writes.
    """
    workgroups = workgroups or -(-threads // GROUP_SIZE)
    if workgroups == 0:
        return
    device = active_device.get()
    names = {
        name: get_storage_type(value).wgsl if isinstance(value, np.dtype) else value
        for name, value in (placeholders or {}).items()
    }
    interface = device.get_interface(kernel, names)
    storages = []
    for _, name, writable in interface.bindings:
        if name not in arguments:
            raise ShaderError(f"{kernel}: the host gives no buffer for {name}")
        value: Storage | TensorLike | None = arguments[name]
        if value is None:
            value = Storage(0)
        elif not isinstance(value, Storage):
            if writable:
                arguments.setdefault("narrow", get_storage_type(value.dtype).narrow)
            value = value.storage if writable else value.to_dense().storage
        storages.append(value)
    buffers = [storage.buffer for storage in storages]
    bound = (
        (binding.slot, storage, binding.is_raw) for binding, storage in zip(interface.bindings, storages)
    )
    pipeline = device.get_pipeline(kernel, names, (), get_formats(device, bound))
    params = interface.flatten({"threads": threads, "workgroups": workgroups, **arguments})
    recording = active_recording.get()
    values = map(get_value, params) if recording is not None and recording.trace.is_symbolic else params
    device.dispatch(pipeline, buffers, interface.pack(values), get_value(workgroups))
    if recording is not None:
        recording.add_launch(pipeline, storages, params, workgroups)


def get_formats(device: Device, bound: Iterable[tuple[int, Storage | Slot, bool]]) -> list[BufferFormat]:
    """Returns the formats that need accessors, among (binding slot, memory, whether the kernel unpacks it)."""
    return [
        BufferFormat(slot, None if is_raw else memory.packed, device.count_segments(memory.nbytes))
        for slot, memory, is_raw in bound
        if (memory.packed is not None and not is_raw) or memory.nbytes > device.segment_bytes
    ]
