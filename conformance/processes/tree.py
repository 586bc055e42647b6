"""Operations on a process together with its descendants, such as a worker and its browser."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def list_process_tree(pid: int) -> list[psutil.Process]:
    """Descendants first, so that killing in this order orphans none."""
    try:
        root = psutil.Process(pid)
        return [*root.children(recursive=True), root]
    except psutil.Error:
        return []


def kill_process_tree(pid: int) -> None:
    """On POSIX `pid` leads a process group, which also holds the descendants that it has orphaned."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    else:
        for process in list_process_tree(pid):
            with suppress(psutil.Error):
                process.kill()


def measure_cpu_seconds(pid: int) -> float:
    seconds = 0.0
    for process in list_process_tree(pid):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # user and system, with those of reaped children
    return seconds


def measure_queued_seconds(pid: int) -> float:
    """How long the tree's live threads have waited for a core. Only Linux reports it; elsewhere it is 0."""
    nanoseconds = 0
    for process in list_process_tree(pid):
        with suppress(OSError):
            paths = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            nanoseconds += sum(int(path.read_bytes().split()[1]) for path in paths)
    return nanoseconds / 1e9
