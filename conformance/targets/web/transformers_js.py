"""Resolves `transformers.js@VERSION` to the onnxruntime-web build and bundle that this version imports."""

import json
import re
import sys
import tarfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from conformance.core.errors import UserError
from conformance.targets.environment import get_cache_entry
from conformance.targets.web import npm

FAMILY = "transformers.js"
PACKAGE = "@huggingface/transformers"
# Its only session option for WebGPU: the `present` outputs stay on the GPU, and are fed back from there.
OPTIONS = {"kvCacheLocation": "gpu-buffer"}

_FAMILIES_BY_IMPORT = {
    "onnxruntime-web": "ort-web-jsep",
    "onnxruntime-web/all": "ort-web-jsep",
    "onnxruntime-web/webgpu": "ort-web",
    "onnxruntime-web/jspi": "ort-web-jspi",
    "#onnxruntime-webgpu": "ort-web",  # an alias of onnxruntime-web/webgpu in package.json
}
_IMPORT_PATTERN = re.compile(r"""^import .* from ['"](#?onnxruntime-web[^'"]*)['"]""", re.MULTILINE)


class Release(NamedTuple):
    version: str
    target_name: str


def resolve_release(text: str) -> Release:
    if not text:
        raise UserError(f"name a version, as in {FAMILY}@3.8.1 or {FAMILY}@latest")
    if re.match(r"v?[0-2]\.", text):
        raise UserError(f"{FAMILY} {text} has no WebGPU backend; that starts at 3.0.0")
    version = npm.resolve_version(PACKAGE, text)
    entry = get_cache_entry(FAMILY, version, partial(_write_target_name, version))
    release = Release(version, (entry / "target").read_text("utf-8"))
    print(f"{FAMILY} {version} uses {release.target_name}", file=sys.stderr)
    return release


def _write_target_name(version: str, entry: Path, download_directory: Path) -> None:
    with tarfile.open(npm.download_package(PACKAGE, version, download_directory)) as archive:

        def read_member(name: str) -> str:
            file = archive.extractfile(f"package/{name}")
            return file.read().decode() if file else ""

        try:
            ort_version = json.loads(read_member("package.json"))["dependencies"][npm.ORT_WEB]
            family = _FAMILIES_BY_IMPORT[_IMPORT_PATTERN.findall(read_member("src/backends/onnx.js"))[0]]
        except LookupError:
            ort_version = ""
    if not npm.VERSION_PATTERN.fullmatch(ort_version):
        raise UserError(
            f"cannot tell which build {FAMILY} {version} imports; "
            f"run `npm ls {npm.ORT_WEB}` in your project and use --target ort-web@VERSION"
        )
    (entry / "target").write_text(f"{family}@{ort_version}", "utf-8")
