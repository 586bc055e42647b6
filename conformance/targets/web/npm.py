"""Queries and downloads npm packages with the user's own npm client and its settings."""

import json
import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from conformance.core.errors import UserError

ORT_WEB = "onnxruntime-web"
VERSION_PATTERN = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}(-[0-9A-Za-z][0-9A-Za-z.-]{0,60})?")
TAGS = ("latest", "dev", "next")
INSTALL_ADVICE = f"npm is needed to fetch {ORT_WEB}: install Node.js, or give the path of a build"
_TIMEOUT_SECONDS = 900


def _run_npm(command: str, package: str, *arguments: str) -> Any:
    executable = shutil.which("npm")
    if executable is None:
        raise UserError(INSTALL_ADVICE)
    try:
        result = subprocess.run(
            [executable, command, package, *arguments, "--json", "--ignore-scripts", "--no-update-notifier"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=_TIMEOUT_SECONDS,
        )
        output = json.loads(result.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        raise UserError(f"`npm {command} {package}` gave no output; run it to see why") from None
    if not result.returncode:
        return output
    error = output.get("error", {})
    if error.get("code") in ("ETARGET", "E404"):
        raise UserError(format_not_published(package))
    summary = " ".join(str(error.get("summary")).split())
    raise UserError(f"npm could not fetch {package} ({summary}); check your network and npm's settings")


def format_not_published(package_version: str) -> str:
    package = package_version.rpartition("@")[0] or package_version
    return f"{package_version} is not published; `npm view {package} versions` lists the versions that are"


def resolve_version(package: str, text: str) -> str:
    """Accepts a full version or one of `TAGS`."""
    version = text.strip().removeprefix("v")
    if version in TAGS:
        version = str(_run_npm("view", f"{package}@{version}", "version"))
    if not VERSION_PATTERN.fullmatch(version):
        example = "1.22.0" if package == ORT_WEB else "3.8.1"
        raise UserError(
            f"{text!r} is not a version of {package}; write it in full, as in {example}, or 'latest'"
        )
    return version


def list_versions(package: str) -> list[str]:
    """In order of publication."""
    output = _run_npm("view", package, "versions", "time")
    times = output.get("time", {}) if isinstance(output, dict) else {}
    if not times:
        raise UserError(f"your npm registry gives no publication dates for {package}; use one that does")
    versions = (each for each in output["versions"] if each in times and VERSION_PATTERN.fullmatch(each))
    return sorted(versions, key=lambda version: (datetime.fromisoformat(times[version]), version))


def download_package(package: str, version: str, directory: Path) -> Path:
    print(f"fetching {package} {version} with npm", file=sys.stderr)
    _run_npm("pack", f"{package}@{version}", f"--pack-destination={directory}")
    return next(directory.glob("*.tgz"))
