"""Finds the installed GPU drivers, and selects one of their adapters."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from conformance.core.errors import UserError
from conformance.targets.environment import CHECKOUT_DRIVERS, find_installed_browser, get_cache_directory
from conformance.targets.probe import call_in_subprocess

_BACKEND = {"darwin": "Metal", "win32": "D3D12"}.get(sys.platform, "Vulkan")
INSTALL_DRIVER_ADVICE = (
    "install your GPU's Vulkan driver or, with no GPU, a recent lavapipe "
    "(conda install -c conda-forge mesa-lavapipe) or Chromium, which includes SwiftShader"
    if _BACKEND == "Vulkan"
    else f"install or update a GPU driver that supports {_BACKEND}"
)
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # in order of precedence
_ADAPTER_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # in WebGPU's order of preference


@dataclass(frozen=True)
class Adapter:
    name: str
    adapter_type: str
    features: list[str]
    index: int  # among the adapters of its driver
    driver: str  # the path of a Vulkan driver's manifest; "" on a system that has no choice of drivers

    @property
    def has_float16(self) -> bool:
        return "shader-f16" in self.features

    @property
    def environment(self) -> dict[str, str]:
        return _get_driver_environment(self.driver)


def _get_driver_environment(driver: str) -> dict[str, str]:
    return dict.fromkeys(_DRIVER_VARIABLES, driver) if driver else {}


def list_gpu_device_files() -> list[str]:
    """Linux only. Empty on a machine, or in a container, that has no GPU."""
    patterns = ("dri/renderD*", "nvidia[0-9]*", "dxg")
    return sorted(str(path) for pattern in patterns for path in Path("/dev").glob(pattern))


def _find_manifests(search_paths: Iterable[str | Path]) -> list[str]:
    paths = (Path(path) for path in search_paths if path)
    files = (file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path]))
    return list(dict.fromkeys(str(file.resolve()) for file in files if file.is_file()))


def _list_configured_drivers() -> list[str]:
    configured = next(filter(None, map(os.environ.get, _DRIVER_VARIABLES)), "")
    return _find_manifests(configured.split(os.pathsep)) if _BACKEND == "Vulkan" else []


def list_installed_drivers() -> list[str]:
    if _BACKEND != "Vulkan":
        return [""]
    prefixes = [CHECKOUT_DRIVERS, *CHECKOUT_DRIVERS.glob("*/"), sys.prefix, os.environ.get("CONDA_PREFIX")]
    data_directories = [Path(prefix, "share") for prefix in prefixes if prefix]
    data_directories += map(Path, filter(None, os.environ.get("XDG_DATA_DIRS", "").split(os.pathsep)))
    data_directories += [user_data_path(), Path("/etc"), Path("/usr/local/share"), Path("/usr/share")]
    browser_directories = [
        *map(Path, ("/usr/lib/chromium", "/usr/lib64/chromium-browser", "/opt/google/chrome"))
    ]
    if browser := find_installed_browser():
        browser_directories.append(Path(browser).resolve().parent)
    return _find_manifests(
        [
            *_list_configured_drivers(),
            *os.environ.get("VK_ADD_DRIVER_FILES", "").split(os.pathsep),
            *(directory / "vulkan/icd.d" for directory in data_directories),
            *(directory / "vk_swiftshader_icd.json" for directory in browser_directories),
        ]
    )


def _enumerate_adapters(driver: str) -> list[Adapter]:
    import wgpu

    adapters = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] == _BACKEND]
    adapters.sort(key=lambda adapter: _ADAPTER_TYPES.index(adapter.info["adapter_type"]))
    return [
        Adapter(
            ", ".join(filter(None, (adapter.info["device"], adapter.info["description"]))),
            adapter.info["adapter_type"],
            sorted(set(adapter.features) & set(wgpu.FeatureName)),
            index,
            driver,
        )
        for index, adapter in enumerate(adapters)
    ]


def _list_driver_adapters(driver: str) -> list[Adapter]:
    try:
        return call_in_subprocess(_enumerate_adapters, driver, environment=_get_driver_environment(driver))
    except UserError:
        return []


def list_adapters(drivers: Iterable[str]) -> list[Adapter]:
    """In order of preference: hardware, then software with float16, then other software."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        adapters = [adapter for found in pool.map(_list_driver_adapters, drivers) for adapter in found]
    return sorted(adapters, key=lambda each: (_ADAPTER_TYPES.index(each.adapter_type), not each.has_float16))


def _iter_candidate_adapters() -> Iterator[Adapter]:
    configured = _list_configured_drivers()
    yield from list_adapters(configured)
    yield from list_adapters(driver for driver in list_installed_drivers() if driver not in configured)


def _search_adapters(name_filter: str | None, runtime: str, is_usable: Callable[[Adapter], bool]) -> Adapter:
    unmatched, rejected = [], []
    for adapter in _iter_candidate_adapters():
        if (
            name_filter or ""
        ).casefold() not in f"{adapter.name} {adapter.adapter_type} {_BACKEND}".casefold():
            unmatched.append(adapter.name)
        elif is_usable(adapter):
            return adapter
        else:
            rejected.append(adapter.name)
    if unmatched and not rejected:
        raise UserError(f"no adapter matches {name_filter!r}; choose from: {'; '.join(unmatched)}")
    problem = f"rejects {'; '.join(rejected)}" if rejected else "found no adapter"
    raise UserError(f"{runtime} {problem}: {'omit --adapter, or ' * bool(unmatched)}{INSTALL_DRIVER_ADVICE}")


def select_adapter(
    name_filter: str | None, runtime: str, binary: Path, is_usable: Callable[[Adapter], bool]
) -> Adapter:
    """The search takes seconds, so its result is cached until the runtime's `binary`, a driver or a GPU changes."""
    files = [binary, *map(Path, filter(None, list_installed_drivers()))]
    cache_key: list[Any] = [name_filter, platform.node(), list_gpu_device_files(), _list_configured_drivers()]
    cache_key += [(str(file), file.stat().st_mtime_ns) for file in files]
    cache_file = None
    with suppress(UserError, OSError, ValueError, TypeError):  # a cache miss, or no usable cache
        digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]
        cache_file = get_cache_directory("adapters") / f"{digest}.v2.json"
        return Adapter(**json.loads(cache_file.read_bytes()))
    adapter = _search_adapters(name_filter, runtime, is_usable)
    # A GPU that gave no adapter may only be busy or inaccessible for now, so that result is not cached.
    is_stable = (
        name_filter
        or adapter.adapter_type != "CPU"
        or _list_configured_drivers()
        or not list_gpu_device_files()
    )
    if cache_file and is_stable:
        with suppress(OSError):
            cache_file.write_text(json.dumps(asdict(adapter)))
    return adapter
