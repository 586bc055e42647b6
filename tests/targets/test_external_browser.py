"""`--browser none`, driven from a separately started browser."""

import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright
from runtimes import JSEP
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from conformance.core.errors import UserError
from conformance.targets.web.browser import find_browser_executable
from conformance.targets.web.server import PageServer

TIMEOUT_MS = 240_000


@contextmanager
def start_command(*arguments):
    """Yields the `conformance` process and a tab that has opened its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    command = [sys.executable, "-m", "conformance", *arguments, "--target", JSEP, "--browser", "none"]
    command += ["--port", str(port)]
    executable = find_browser_executable()
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        sync_playwright() as playwright,
    ):
        try:
            url = next(line.strip() for line in process.stderr if line.startswith("http"))
            assert url.startswith(f"http://127.0.0.1:{port}/")
            page = playwright.chromium.launch(
                executable_path=executable, args=["--enable-unsafe-webgpu"]
            ).new_page()
            page.goto(url)
            yield process, page
        finally:
            process.kill()


def start_run(*arguments):
    return start_command("run", "--source", "generated", "--op", "Neg", *arguments)


def test_a_model_is_fixed_in_the_users_browser(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]> g(float[4] x) => (float[4] y)
        <int64[1] starts = {-1}, int64[1] ends = {-9}, int64[1] axes = {0}, int64[1] steps = {-1}>
        { r = Sin(x)  y = Slice(r, starts, ends, axes, steps) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "reverse.onnx")
    with start_command("fix", str(path), "--out", str(tmp_path / "out")) as (process, page):
        expect(page.locator("#status")).to_contain_text("The run has ended", timeout=TIMEOUT_MS)
        assert process.wait() == 0
    (workaround,) = json.loads((tmp_path / "out/report.json").read_text())["workarounds"]
    assert workaround["model"] == "fixed/reverse.onnx"


def test_a_run_completes_in_the_users_browser(tmp_path):
    with start_run("--examples", "10", "--out", str(tmp_path)) as (process, page):
        expect(page.locator("#status")).to_contain_text("The run has ended", timeout=TIMEOUT_MS)
        assert process.wait() == 0
        assert page.inner_text("#target") == JSEP
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["complete"] and report["counts"]["pass"] > 0


def test_closing_the_tab_gives_a_partial_report(tmp_path):
    with start_run("--examples", "100000", "--out", str(tmp_path)) as (process, page):
        while int(page.inner_text("#runs")) < 150:
            assert process.poll() is None
            time.sleep(0.1)
        page.close()
        assert "tab was closed" in process.stderr.read()
        assert process.wait() == 2
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["complete"] and report["counts"]["pass"] > 0
    assert "crash" not in report["counts"]


def test_the_server_needs_the_token_and_serves_only_the_builds_files(tmp_path):
    (tmp_path / "ort.js").write_text("bundle")
    (tmp_path / "notes.txt").write_text("private")
    fetch = build_opener(ProxyHandler({})).open
    with closing(PageServer()) as server:
        prefix = server.add_build(tmp_path)
        origin, token, _ = server.url.rsplit("/", 2)
        assert fetch(f"{server.url}{prefix}ort.js").read() == b"bundle"
        statuses = {"": 403, f"{prefix}ort.js": 403, f"{token[:-1]}/": 403}
        statuses |= {f"{token}/../server.py": 404, f"{token}/{prefix}notes.txt": 404}
        for path, status in statuses.items():
            with pytest.raises(HTTPError, match=str(status)):
                fetch(f"{origin}/{path}")
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"{origin.replace('http', 'ws')}/control", proxy=None)
        with pytest.raises(UserError, match="choose another --port"):
            PageServer(int(origin.rpartition(":")[2]))
