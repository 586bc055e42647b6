"""Resolves `ort-web@VERSION` or `ort-web@PATH` to a bundle, with its WebAssembly in the same directory."""

import hashlib
import re
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from conformance.core.errors import UserError
from conformance.targets import split_name
from conformance.targets.environment import get_cache_directory, get_cache_entry
from conformance.targets.ort_options import OrtOptions, check_option_names, read_provider_option_names
from conformance.targets.web import npm

_CACHE_NAME = f"{npm.ORT_WEB}-v2"  # changes whenever `_EXTRACTED_FILES` does
_EXTRACTED_FILES = re.compile(r"package/dist/(ort\.(webgpu|all|jspi)\.min\.js|ort-wasm[\w.-]*\.(wasm|mjs))")
# In order of preference. Since the WebGPU bundle became the native provider, JSEP is in the `all` bundle.
_BUNDLE_STEMS = {
    "ort-web": ["ort.webgpu"],
    "ort-web-jsep": ["ort.webgpu", "ort.all"],
    "ort-web-jspi": ["ort.jspi"],
}
# The bundle sets these itself, or needs more than a provider option to use them.
_RESERVED_OPTIONS = {
    "adapterIndex",
    "dawnBackendType",
    "dawnProcTable",
    "deviceId",
    "enableGraphCapture",
    "powerPreference",
    "webgpuDevice",
    "webgpuInstance",
}


@dataclass(frozen=True)
class Build:
    family: str  # a key of `_BUNDLE_STEMS`
    source: str  # an exact version or an absolute path
    bundle: Path

    @property
    def target_name(self) -> str:
        return f"{self.family}@{self.source}"

    def check_options(self, options: OrtOptions) -> None:
        """Refuses each option that the runtime would ignore."""
        if not options.provider_options:
            return
        script = self.bundle.read_text("utf-8")
        if _is_jsep(script):
            check_option_names(options, ["preferredLayout"], self.target_name)
            return
        stems = set(re.findall(r"(ort-wasm[\w.-]*)\.(?:mjs|wasm)", script))
        binaries = [file for file in self.bundle.parent.glob("*.wasm") if file.stem in stems]
        provider_names = set().union(*map(read_provider_option_names, binaries)) - _RESERVED_OPTIONS
        # The V2 API creates the provider with the session, after the `extra` entries are set. The older API
        # creates it before, so only the options that the bundle passes on by name take effect.
        has_v2_api = "_OrtAppendExecutionProviderV2" in script
        names = {name for name in provider_names if has_v2_api or re.search(rf"[\"']{name}[\"']", script)}
        for name in options.provider_options.keys() & provider_names - names:
            raise UserError(
                f"{self.target_name} has no option {name!r}: its JavaScript API does not pass it to the provider; "
                f"use ort-web@1.31.1 or later"
            )
        check_option_names(options, names, self.target_name)


def find_build(target_name: str) -> Build:
    family, source = split_name(target_name)
    if not source:
        raise UserError(
            f"name a version or a build, as in {family}@1.22.0, {family}@latest or {family}@./dist"
        )
    path = Path(source).expanduser()
    if not _is_version(source) and (path.exists() or re.search(r"[/\\]", source)):
        source, directory = str(path.resolve()), _find_local_directory(path.resolve())
    else:
        source = version = npm.resolve_version(npm.ORT_WEB, source)

        def populate(entry: Path, download_directory: Path) -> None:
            _extract_archive(npm.download_package(npm.ORT_WEB, version, download_directory), entry)

        directory = get_cache_entry(_CACHE_NAME, version, populate)
    return Build(family, source, _find_bundle(directory, family, source))


def list_cached_versions() -> list[str]:
    names = (path.name for path in get_cache_directory(_CACHE_NAME).iterdir())
    return sorted(filter(npm.VERSION_PATTERN.fullmatch, names))


def _is_version(text: str) -> bool:
    return (text in npm.TAGS or npm.VERSION_PATTERN.fullmatch(text) is not None) and not text.endswith(".tgz")


def _is_jsep(script: str) -> bool:
    return re.search(r"ort-wasm[\w-]*\.jsep\.", script) is not None


def _find_local_directory(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist; give a build's dist directory, or the .tgz from `npm pack`")
    if path.is_dir():
        return next((dist for dist in (path / "js/web/dist", path / "dist") if dist.is_dir()), path)
    key = "local-" + hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    return get_cache_entry(_CACHE_NAME, key, lambda entry, _: _extract_archive(path, entry))


def _extract_archive(archive: Path, directory: Path) -> None:
    try:
        with tarfile.open(archive, "r|gz") as members:
            for member in members:
                match = _EXTRACTED_FILES.fullmatch(member.name)
                if match and member.isfile() and (source := members.extractfile(member)):
                    with (directory / match[1]).open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(
            f"{archive} is not a .tgz from `npm pack` ({error}); give that or a directory"
        ) from None


def _find_bundle(directory: Path, family: str, source: str) -> Path:
    needs_jsep = family == "ort-web-jsep"
    for stem in _BUNDLE_STEMS[family]:
        files = filter(Path.is_file, (directory / f"{stem}.min.js", directory / f"{stem}.js"))
        newest = max(files, key=lambda file: file.stat().st_mtime, default=None)
        if newest and (not needs_jsep or _is_jsep(newest.read_text("utf-8"))):
            return newest
    expected = "JSEP bundle" if needs_jsep else f"{_BUNDLE_STEMS[family][0]}.min.js"
    raise UserError(f"{source} has no {expected}; choose another version, or build js/web first")
