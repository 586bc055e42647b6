"""Keeps a closed pipe or a repeated Ctrl-C from terminating a command before it saves its report."""

import _thread
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import Any, TextIO, cast

_GRACE_PERIOD_SECONDS = 5  # to stop the workers and save the report


class _PipeSafeStream:
    """A text stream that discards output after its reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise
        return len(text)


@contextmanager
def suppress_broken_pipe() -> Iterator[None]:
    stdout, stderr = (cast(TextIO, _PipeSafeStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


def _is_importing(frame: FrameType | None) -> bool:
    return any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))


def _resend_signal(signal_number: int) -> None:
    if sys.platform == "win32":  # where `os.kill` terminates the process
        _thread.interrupt_main(signal.Signals(signal_number))
    else:  # `interrupt_main` would not interrupt a blocking call
        os.kill(os.getpid(), signal_number)


def install_interrupt_handler() -> None:
    """SIGINT and SIGTERM raise KeyboardInterrupt. Further signals within the grace period are ignored."""
    last_interrupt_time = -math.inf

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal last_interrupt_time
        if _is_importing(frame):  # deferred: a library may catch the exception, or convert it to ImportError
            threading.Timer(0.02, _resend_signal, (signal_number,)).start()
        elif time.monotonic() - last_interrupt_time > _GRACE_PERIOD_SECONDS:
            last_interrupt_time = time.monotonic()
            raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)
