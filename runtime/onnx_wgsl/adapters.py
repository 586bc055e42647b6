"""Chooses an adapter, and opens it with WebGPU's default workgroup limits."""

import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

from onnx_wgsl.errors import NoAdapter

_MAX_SEGMENT_BYTES = 1 << 30
_MAX_BINDING_COUNT = 48

# wgpu takes the adapter's own limit for each one that is not named.
_DEFAULT_LIMITS = {
    "max-bind-groups": 4,
    "max-buffer-size": 256 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 65536,
    "max-uniform-buffers-per-shader-stage": 12,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}


@cache
def list_adapters() -> list[Any]:
    """Returns the adapters, best first. OpenGL is excluded: browsers do not use it, and probing it is slow."""
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # Mesa warns on stderr without it
    with suppress(RuntimeError):  # raised if the program has already created a wgpu instance
        set_instance_extras(backends=["Primary"])
    adapters = wgpu.gpu.enumerate_adapters_sync()
    return sorted(adapters, key=lambda adapter: _PREFERENCE.get(adapter.info["adapter_type"], 2))


def describe_adapter(adapter: Any) -> str:
    info = adapter.info
    return f"{info['device']}, {info['description']}, {info['backend_type']}"


def choose_adapter(name: str | None = None) -> Any:
    """Returns the best adapter whose description contains `name`, ignoring case."""
    for adapter in list_adapters():
        if (name or "").lower() in describe_adapter(adapter).lower():
            return adapter
    if list_adapters():
        raise NoAdapter(
            f"no adapter matches {name!r}; found: {'; '.join(map(describe_adapter, list_adapters()))}"
        )
    for variable in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        if drivers := os.environ.get(variable):
            raise NoAdapter(f"no GPU adapter found with {variable}={drivers}; correct it, or unset it")
    raise NoAdapter(
        "no GPU adapter found; install your GPU's Vulkan driver, or Mesa's software one "
        "(apt install mesa-vulkan-drivers)"
    )


def get_limits(adapter: Any, default_limits: bool) -> dict[str, int]:
    """Raises the buffer limits to the adapter's, unless `default_limits`. The binding size is a power of two."""
    if default_limits:
        return _DEFAULT_LIMITS
    limits = adapter.limits
    size = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _MAX_SEGMENT_BYTES)
    return _DEFAULT_LIMITS | {
        "max-buffer-size": limits["max-buffer-size"],
        "max-storage-buffer-binding-size": 1 << size.bit_length() - 1,
        "max-storage-buffers-per-shader-stage": min(
            limits["max-storage-buffers-per-shader-stage"], _MAX_BINDING_COUNT
        ),
    }


def open_device(adapter: Any, limits: dict[str, int]) -> Any:
    features = [feature for feature in ["shader-f16"] if feature in adapter.features]
    return adapter.request_device_sync(required_features=features, required_limits=limits)
