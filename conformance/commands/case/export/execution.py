"""Runs an exported script or page, as its recipient would."""

import os
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from conformance.commands.case.export.script import Runtime
from conformance.core.errors import UserError
from conformance.targets.protocol import TargetSpec

_START_UP_SECONDS = 90
_PACKAGE_PATH = "/node_modules/onnxruntime-web/dist"
_RESULT_HOOK = b"""<script>
const postResult = () => fetch("/", {method: "POST", body: log.textContent + verdict.textContent});
setInterval(() => verdict.textContent === "Running" || postResult(), 200);
</script>"""


class ScriptStatus(Enum):
    PASS = "PASS"
    FAIL = "FAIL"  # includes an exception, a crash and a timeout
    FALLBACK = "FALLBACK"


@dataclass(frozen=True)
class ScriptResult:
    status: ScriptStatus
    output: str


def run_script(content: bytes, runtime: Runtime, spec: TargetSpec, timeout: float) -> ScriptResult:
    """`spec` must be prepared. Raises `UserError` if the script does not get as far as the model."""
    if runtime.is_web:
        return _run_page(content, spec, timeout + _START_UP_SECONDS)
    return _run_python(content, spec, timeout + _START_UP_SECONDS)


def _run_python(content: bytes, spec: TargetSpec, timeout: float) -> ScriptResult:
    environment = {**os.environ, **spec.environment, "PYTHONIOENCODING": "utf-8"}
    if "library" in spec.prepared:
        environment["WEBGPU_PLUGIN"] = spec.prepared["library"]
    with tempfile.TemporaryDirectory(prefix="conformance-") as directory:
        (path := Path(directory, "reproducer.py")).write_bytes(content)
        try:
            process = subprocess.run(
                [sys.executable, path], env=environment, capture_output=True, timeout=timeout
            )
            stdout, stderr, exit_code = process.stdout, process.stderr, process.returncode
        except subprocess.TimeoutExpired as error:
            stdout, stderr, exit_code = error.stdout or b"", f"no result within {timeout:g} s".encode(), 1
    lines = stdout.decode(errors="replace").splitlines()
    error_lines = stderr.decode(errors="replace").strip().splitlines()[-1:]
    if not lines:  # the script prints its versions once the runtime is open
        raise UserError(f"the script cannot start: {''.join(error_lines)}")
    if (status := lines[-1].partition(":")[0]) in ScriptStatus:
        return ScriptResult(ScriptStatus(status), "\n".join(lines))
    ending = error_lines if exit_code == 1 else [f"the process terminated with status {exit_code}"]
    return ScriptResult(ScriptStatus.FAIL, "\n".join(lines + ending))


class _PageHandler(SimpleHTTPRequestHandler):
    """Serves the page at "/", and the build where the page expects npm to have installed it."""

    def __init__(self, page: bytes, results: queue.Queue[str], *arguments: Any, directory: str) -> None:
        self._page, self._results = page, results
        super().__init__(*arguments, directory=directory)

    def do_GET(self) -> None:
        if self.path != "/":
            self.path = self.path.removeprefix(_PACKAGE_PATH)
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(self._page + _RESULT_HOOK)

    def do_POST(self) -> None:
        self._results.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Disables the request log."""


def _run_page(content: bytes, spec: TargetSpec, timeout: float) -> ScriptResult:
    from conformance.targets.web.browser import list_gpu_flag_sets

    for flags in list_gpu_flag_sets(spec.prepared["browser"]):
        output = _load_page(content, spec, flags, timeout)
        if output is None:
            return ScriptResult(ScriptStatus.FAIL, f"no result within {timeout:g} s")
        if "adapter: " in output:
            status = ScriptStatus(output.splitlines()[-1])
            return ScriptResult(status, output)
    raise UserError(f"the page cannot start: {output}")


def _load_page(content: bytes, spec: TargetSpec, flags: tuple[str, ...], timeout: float) -> str | None:
    """Returns the page's log and verdict, or None after `timeout` seconds."""
    from conformance.targets.web.browser import Browser
    from conformance.targets.web.builds import find_build

    results: queue.Queue[str] = queue.Queue()
    handler = partial(_PageHandler, content, results, directory=str(find_build(spec.name).bundle.parent))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with closing(Browser(spec.prepared, flags, f"http://127.0.0.1:{server.server_port}/")) as browser:
                for _ in range(round(timeout)):
                    browser.check_running()
                    with suppress(queue.Empty):
                        return results.get(timeout=1)
                return None
        finally:
            server.shutdown()
