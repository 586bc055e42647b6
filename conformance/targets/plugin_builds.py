"""Resolves `ort-webgpu`, `ort-webgpu@VERSION` or `ort-webgpu@PATH` to the plugin's shared library."""

import hashlib
import re
import subprocess
import sys
import zipfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from conformance.core.errors import UserError
from conformance.targets.environment import get_cache_entry, require_extra

PACKAGE = "onnxruntime-ep-webgpu"
VERSION_PATTERN = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}((a|b|rc|\.dev|\.post)[0-9]{1,12})*")
_LIBRARY_NAME = {
    "win32": "onnxruntime_providers_webgpu.dll",
    "darwin": "libonnxruntime_providers_webgpu.dylib",
}.get(sys.platform, "libonnxruntime_providers_webgpu.so")


def find_library(source: str) -> Path:
    """`source` is empty for the installed package, a version, or the path of a library, directory or wheel."""
    if not source:
        require_extra("ort-webgpu", "onnxruntime_ep_webgpu")
        import onnxruntime_ep_webgpu

        return Path(onnxruntime_ep_webgpu.get_library_path())
    if VERSION_PATTERN.fullmatch(source):
        return get_cache_entry(PACKAGE, source, partial(_download_release, source)) / _LIBRARY_NAME
    path = Path(source).expanduser().resolve()
    if path.suffix == ".whl" and path.is_file():
        key = "local-" + hashlib.sha256(path.read_bytes()).hexdigest()[:32]
        return get_cache_entry(PACKAGE, key, lambda entry, _: _extract_wheel(path, entry)) / _LIBRARY_NAME
    library = path / _LIBRARY_NAME if path.is_dir() else path
    if not library.is_file():
        raise UserError(
            f"{library} does not exist; after ort-webgpu@ write a full version such as 0.5.0, "
            f"or the path of {_LIBRARY_NAME}, its directory or a wheel"
        )
    return library


def _download_release(version: str, entry: Path, download_directory: Path) -> None:
    if not find_spec("pip"):
        raise UserError(
            f"pip is needed to fetch {PACKAGE} {version}: install it, or give the path of a wheel"
        )
    print(f"fetching {PACKAGE} {version} with pip", file=sys.stderr)
    command = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    result = subprocess.run(
        [*command, "--dest", download_directory, f"{PACKAGE}=={version}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        raise UserError(
            f"pip could not fetch {PACKAGE} {version}; `pip index versions {PACKAGE}` lists the published versions"
        )
    _extract_wheel(next(download_directory.glob("*.whl")), entry)


def _extract_wheel(wheel: Path, entry: Path) -> None:
    """Extracts the whole package, because on Windows the library needs the DLLs beside it."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                if match := re.fullmatch(r"onnxruntime_ep_webgpu/(\w[\w.-]*)", name):
                    (entry / match[1]).write_bytes(archive.read(name))
    except zipfile.BadZipFile as error:
        raise UserError(f"{wheel} is not a wheel ({error})") from None
    if not (entry / _LIBRARY_NAME).is_file():
        raise UserError(f"{wheel.name} has no {_LIBRARY_NAME}; use a wheel of {PACKAGE} for this platform")
