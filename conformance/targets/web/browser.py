"""Starts a headless Chromium or Firefox that has WebGPU, reaches one server only and exits with this process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from conformance.core.errors import UserError
from conformance.targets import drivers
from conformance.targets.environment import BROWSER_VARIABLES, find_installed_browser

_CHROMIUM_FLAGS = (
    "--headless",
    "--no-first-run",
    "--no-default-browser-check",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-background-timer-throttling",
    "--disable-breakpad",
    "--disable-component-extensions-with-background-pages",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-default-apps",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-field-trial-config",
    "--disable-quic",
    "--disable-renderer-backgrounding",
    "--disable-sync",
    "--password-store=basic",
    "--use-mock-keychain",
    # On Windows, these keep the browser from relaunching itself as another process.
    "--do-not-de-elevate",
    "--edge-skip-compat-layer-relaunch",
    "--enable-webgpu-developer-features",  # exposes the adapter's full name
    "--disable-gpu-watchdog",  # the worker has its own timeout
    # Optimising the runtime's WebAssembly costs three times what the cases themselves do.
    "--js-flags=--no-wasm-tier-up --no-wasm-dynamic-tiering --wasm-lazy-validation",
    # Each WebUI feature would start a renderer.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,SpareRendererForSitePerProcess,"
    "OptimizationHints,NetworkTimeServiceQuerying,MediaRouter,Translate,AimEnabled,PreconnectToSearch",
)
_HARDWARE_FLAGS = ("--enable-gpu", "--ignore-gpu-blocklist")
_VULKAN_FLAGS = (
    "--enable-features=Vulkan",
    "--use-angle=vulkan",
    "--disable-vulkan-surface",
    "--enable-dawn-features=vulkan_enable_f16_on_nvidia",  # NVIDIA GPUs have float16 on the other systems
)
# Needed for SwiftShader and for a GPU that is on Dawn's blocklist. The page hides the features that it adds.
_UNSAFE_WEBGPU_FLAG = "--enable-unsafe-webgpu"
_SWIFTSHADER_FLAGS = (
    _UNSAFE_WEBGPU_FLAG,
    # SwiftShader zeroes workgroup memory with one store for each element, which takes a second to compile.
    # Without the extension, Dawn's shader compiler zeroes it in a loop.
    "--disable-dawn-features=use_vulkan_zero_initialize_workgroup_memory_extension",
)

_FIREFOX_PREFERENCES = {
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
    # No name resolves. The server's address is numeric.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "browser.aboutwelcome.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.newtab.preload": False,
    "browser.preonboarding.enabled": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.max_script_run_time": 0,
    "termsofuse.bypassNotification": True,
    "toolkit.telemetry.unified": False,
    "javascript.options.wasm_optimizingjit": False,  # as in Chromium
}


def find_browser_executable(browser: str = "chromium") -> str:
    if executable := find_installed_browser(browser):
        return executable
    variable = BROWSER_VARIABLES[browser]
    if configured := os.environ.get(variable):
        raise UserError(f"{variable} is {configured!r}, which is not an executable; correct it or unset it")
    if browser == "firefox":
        raise UserError(
            f"Firefox not found: install it (conda install -c conda-forge firefox), or set {variable}"
        )
    from playwright.sync_api import sync_playwright

    def get_playwright_executable() -> str:
        with sync_playwright() as playwright:
            return playwright.chromium.executable_path

    with ThreadPoolExecutor(1) as thread:  # Playwright takes over the event loop of the thread that starts it
        executable = thread.submit(get_playwright_executable).result()
    if not Path(executable).exists():
        raise UserError(
            f"no browser found: install Chromium or Chrome, run `playwright install chromium`, or set {variable}"
        )
    return executable


def prepare_browser(browser: str | None, adapter_filter: str | None) -> dict[str, str]:
    """The entries of `TargetSpec.prepared` that `Browser` needs."""
    prepared = {
        "browser": browser or "chromium",
        "executable": find_browser_executable(browser or "chromium"),
    }
    if browser == "firefox" and sys.platform == "linux":
        # Firefox hides the adapter's name from the page, so the adapter is selected by its Vulkan driver.
        adapter = drivers.select_adapter(
            adapter_filter, "Firefox", Path(prepared["executable"]), lambda adapter: adapter.index == 0
        )
        prepared |= {"adapter": adapter.name, "environment": json.dumps(adapter.environment)}
    return prepared


def list_gpu_flag_sets(browser: str) -> list[tuple[str, ...]]:
    """The flags to try in turn: for the GPU as a stock browser uses it, for a blocklisted GPU, for SwiftShader."""
    if browser == "firefox":
        return [()]
    if sys.platform == "linux" and not drivers.list_gpu_device_files():
        return [_SWIFTSHADER_FLAGS]
    hardware_flags = _HARDWARE_FLAGS + (_VULKAN_FLAGS if sys.platform == "linux" else ())
    return [hardware_flags, (*hardware_flags, _UNSAFE_WEBGPU_FLAG), _SWIFTSHADER_FLAGS]


def build_chromium_arguments(profile: Path, url: str) -> list[str]:
    server = urlsplit(url).netloc
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [
        *_CHROMIUM_FLAGS,
        *["--no-sandbox"] * is_root,  # Chromium does not start as root with its sandbox on
        f"--user-data-dir={profile}",
        f"--host-resolver-rules=MAP {server} {server}, MAP * ~NOTFOUND",
    ]


def _create_firefox_profile(profile: Path) -> list[str]:
    """Returns the arguments that start Firefox with it."""
    profile.mkdir()
    lines = (
        f"user_pref({json.dumps(name)}, {json.dumps(value)});\n"
        for name, value in _FIREFOX_PREFERENCES.items()
    )
    (profile / "user.js").write_text("".join(lines), "utf-8")
    return [
        "--headless",
        "--no-remote",
        *["--wait-for-browser"] * (sys.platform == "win32"),
        "--profile",
        str(profile),
    ]


class Browser:
    """Shows one page. No automation protocol is attached, because it would copy each tensor and log line."""

    def __init__(self, prepared: Mapping[str, str], flags: Sequence[str], url: str) -> None:
        self._name, self._executable = prepared["browser"], prepared["executable"]
        directory = tempfile.mkdtemp(prefix="ortweb-")
        profile = Path(directory, "profile")
        if self._name == "firefox":
            arguments = _create_firefox_profile(profile)
        else:
            arguments = build_chromium_arguments(profile, url)
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")), directory]
        self._supervisor = subprocess.Popen(
            [*supervisor, self._executable, *arguments, *flags, url],
            env={
                **os.environ,
                **dict.fromkeys(("TMPDIR", "TEMP", "CHROME_CONFIG_HOME"), directory),
                "MOZ_CRASHREPORTER_DISABLE": "1",
                **json.loads(prepared.get("environment", "{}")),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # on Windows, ignores Ctrl-C
        )

    def check_running(self) -> None:
        if self._supervisor.poll() is not None:
            assert self._supervisor.stdout
            lines = self._supervisor.stdout.read().decode(errors="replace").strip().splitlines()
            reason = next((line for line in lines if "FATAL" in line), lines[-1] if lines else "no output")
            raise UserError(
                f"{self._executable} did not start ({reason[:400]}); "
                f"set {BROWSER_VARIABLES[self._name]} to a working browser, or use --browser none"
            )

    def close(self) -> None:
        with self._supervisor:  # closes its stdin, and waits for it
            pass
