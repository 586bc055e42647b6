"""Times whole processes, with the driver's shader cache cold or warm."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from conformance import Report, load_report
from conformance.targets import TargetSpec, prepare_target


def select_plugin_adapter() -> str:
    """Makes this process and its children use the driver that the plugin accepts. Returns the adapter's name."""
    plugin = prepare_target(TargetSpec("ort-webgpu"))
    os.environ.update(plugin.environment, ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1")
    return plugin.prepared["adapter"]


@contextmanager
def use_empty_shader_cache() -> Iterator[None]:
    """Within the context, the first process has a cold shader cache and later processes a warm one."""
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(MESA_SHADER_CACHE_DIR=directory, __GL_SHADER_DISK_CACHE_PATH=directory)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original_environment)


def time_python(*arguments: object) -> float:
    """Returns the wall-clock seconds of a Python process. Exit codes 1 and 2 mean findings, not errors."""
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode not in (0, 1, 2) or "Traceback" in result.stderr:
        raise RuntimeError(f"{arguments} exited with {result.returncode}:\n{result.stderr[-2000:]}")
    return time.perf_counter() - start_time


def time_command(*arguments: object) -> tuple[float, Report]:
    with tempfile.TemporaryDirectory() as output_directory:
        return time_python("-m", "conformance", *arguments, "--out", output_directory), load_report(
            Path(output_directory)
        )


def measure_peak_memory(*arguments: object) -> tuple[float, float, float]:
    """Returns the seconds, and the peak resident megabytes of the command and of its largest worker."""
    start_time, parent_rss, worker_rss = time.perf_counter(), 0, 0
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "conformance", *map(str, arguments), "--out", output_directory]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                parent_rss = max(parent_rss, process.memory_info().rss)
                worker_rss = max(
                    [worker_rss, *(child.memory_info().rss for child in process.children(recursive=True))]
                )
            time.sleep(0.05)
    return time.perf_counter() - start_time, parent_rss / 1e6, worker_rss / 1e6
