"""Starts worker processes. It imports no large library, so that a command can start the fork server first."""

import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# A forked worker is ready in milliseconds, which is what makes crashes and fresh processes cheap.
context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_lock = threading.Lock()


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _child_environment() -> Iterator[None]:
    """Gives children this process's import path, and keeps them from importing the user's script."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONSAFEPATH": "1",
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with _lock:
        main, previous_values = sys.modules["__main__"], {name: os.environ.get(name) for name in variables}
        sys.modules["__main__"] = types.ModuleType("__main__")
        os.environ.update(variables)
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            for name, value in previous_values.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})


def start_fork_server(*modules: str) -> None:
    """The fork server imports the workers' code and `modules`, concurrently with this process's imports."""
    if context.get_start_method() == "forkserver":
        from multiprocessing import forkserver, resource_tracker

        context.set_forkserver_preload(["conformance.sweeps.preload", *modules])
        with _child_environment():
            resource_tracker.ensure_running()  # first, because starting it unblocks SIGINT
            # The server inherits the mask, so SIGINT cannot interrupt its imports.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                forkserver.ensure_running()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_process(function: Callable[..., None], *arguments: Any) -> Any:
    start_fork_server()
    process = context.Process(target=function, args=arguments)
    with _child_environment():
        process.start()
    return process
