"""Runs a browser until stdin closes, then kills its processes and removes its profile directory.

This script runs in its own session, so it cleans up even if the worker that started it gets SIGKILL.
Usage: supervisor.py PROFILE_DIRECTORY BROWSER_COMMAND...
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_MAX_LOG_BYTES = 2000


def _kill_process_tree(process_id: int) -> None:
    if sys.platform == "win32":
        subprocess.run(
            ["taskkill", "/F", "/T", "/PID", str(process_id)], stdin=subprocess.DEVNULL, capture_output=True
        )
    else:
        with contextlib.suppress(OSError):
            os.killpg(process_id, signal.SIGKILL)


def supervise_browser(directory: str, command: list[str]) -> None:
    """Writes the end of the browser's output to stdout, to explain a failed start."""
    log_path = Path(directory, "output.log")
    try:
        with log_path.open("wb") as log:
            browser = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
    except OSError as error:
        output = str(error).encode()
    else:

        def kill_at_end_of_input() -> None:
            os.read(0, 1)
            _kill_process_tree(browser.pid)

        threading.Thread(target=kill_at_end_of_input, daemon=True).start()
        browser.wait()
        _kill_process_tree(browser.pid)
        output = log_path.read_bytes()[-_MAX_LOG_BYTES:]
    # A terminating process can still create files, and on Windows it locks them.
    for _ in range(100):
        time.sleep(0.03)
        shutil.rmtree(directory, ignore_errors=True)
        if not Path(directory).exists():
            break
    with contextlib.suppress(OSError):
        os.write(1, output)


if __name__ == "__main__":
    supervise_browser(sys.argv[1], sys.argv[2:])
