"""The host's optional packages, installed browsers and cache directory."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from conformance.core.errors import UserError

# `make test` installs drivers and Firefox here, if the package runs from a checkout.
CHECKOUT_DRIVERS = Path(__file__).parents[2] / ".drivers"
BROWSER_VARIABLES = {"chromium": "CONFORMANCE_CHROMIUM", "firefox": "CONFORMANCE_FIREFOX"}

_BROWSER_COMMANDS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "microsoft-edge"),
    "firefox": (str(CHECKOUT_DRIVERS / "firefox/bin/firefox"), "firefox"),
}
_MACOS_APPLICATIONS = {
    "chromium": [
        f"{name}.app/Contents/MacOS/{name}" for name in ("Google Chrome", "Chromium", "Microsoft Edge")
    ],
    "firefox": ["Firefox.app/Contents/MacOS/firefox"],
}
_WINDOWS_APPLICATIONS = {
    "chromium": [
        "Google/Chrome/Application/chrome.exe",
        "Chromium/Application/chrome.exe",
        "Microsoft/Edge/Application/msedge.exe",
    ],
    "firefox": ["Mozilla Firefox/firefox.exe"],
}


def get_cache_directory(name: str) -> Path:
    directory = Path(os.environ.get("CONFORMANCE_CACHE") or user_cache_path("onnx-webgpu-conformance")) / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot create {directory}: {error.strerror}; set CONFORMANCE_CACHE to a writable directory"
        ) from error
    return directory.resolve()


def get_cache_entry(package: str, key: str, populate: Callable[[Path, Path], None]) -> Path:
    """On a cache miss, calls `populate(entry_directory, download_directory)`. The entry appears atomically."""
    entry = get_cache_directory(package) / key
    if entry.is_dir():
        return entry
    try:
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=entry.parent) as download_directory:
            staged_entry = Path(download_directory, "entry")
            staged_entry.mkdir()
            populate(staged_entry, Path(download_directory))
            staged_entry.rename(entry)
    except OSError as error:
        if not entry.is_dir():  # otherwise a concurrent process created it
            raise UserError(f"cannot write {entry}: {error.strerror}; set CONFORMANCE_CACHE") from error
    return entry


def require_extra(extra: str, *modules: str) -> None:
    if not all(find_spec(module) for module in modules):
        raise UserError(
            f'this target needs the {extra} extra: in the project\'s checkout, run pip install ".[{extra}]"'
        )


def _list_application_paths(browser: str) -> list[str]:
    """The install locations of macOS and Windows, which are not on PATH: system-wide, then per user."""
    if sys.platform == "darwin":
        roots, applications = ["/Applications", str(Path.home() / "Applications")], _MACOS_APPLICATIONS
    else:
        variables = ("PROGRAMFILES", "PROGRAMFILES(X86)", "LOCALAPPDATA")
        roots, applications = (
            [os.environ[name] for name in variables if name in os.environ],
            _WINDOWS_APPLICATIONS,
        )
    return [str(Path(root, application)) for application in applications[browser] for root in roots]


def find_installed_browser(browser: str = "chromium") -> str | None:
    if configured := os.environ.get(BROWSER_VARIABLES[browser]):
        return shutil.which(configured)
    candidates = (*_BROWSER_COMMANDS[browser], *_list_application_paths(browser))
    return next(filter(None, map(shutil.which, candidates)), None)
