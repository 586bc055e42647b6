"""Builds a kernel's WGSL source from the files in `shaders/`.

A file with a `@compute` function or a binding is a kernel; every other file is part of one shared library.
Linking takes an entry point and only what it reaches, from the kernel's file first and then the library.
On the way, placeholders are replaced in names, part by part: with T=f32, `T_add` becomes `f32_add`. Where the
library has no `f32_add`, its template `Any_add` is used, with Any=f32.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from onnx_wgsl.errors import ShaderError
from onnx_wgsl.interface import Interface

_PACKAGED = Path(__file__).parent / "shaders"
BUNDLED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "shaders"

_MAX_CACHED_PARTS = 256
_TYPES = ("f32", "i32", "u32", "int64", "uint64")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PUNCTUATION = re.compile(r"[{};]")
_DECLARED = re.compile(r"\b(?:fn|struct|alias|const|override|var\s*(?:<[^>]*>)?)\s*(\w+)")
_DIRECTIVE = re.compile(r"(?:enable|requires|diagnostic)\b")
_NAME = re.compile(r"(?<![\w.])[A-Za-z]\w*")
_LOCAL = re.compile(r"(?:\b(?:let|var)\s+|[(,]\s*(?=\w+\s*:))(\w+)")
_PLACEHOLDER = re.compile(r"(?<![A-Za-z0-9])[A-Z][A-Za-z0-9]*")


@dataclass(frozen=True)
class ShaderFile:
    directives: list[str]
    declarations: dict[str, str]

    @classmethod
    def parse(cls, path: Path, text: str) -> "ShaderFile":
        text = _COMMENT.sub("", text)
        file, depth, start = cls([], {}), 0, 0
        for mark in _PUNCTUATION.finditer(text):
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
            if depth == 0:
                part, start = text[start : mark.end()].strip(), mark.end()
                if _DIRECTIVE.match(part):
                    file.directives.append(part)
                elif declared := _DECLARED.search(part):
                    file.declarations[declared[1]] = part
                elif part != ";":
                    raise ShaderError(f"{path}: not a declaration: {part[:60]!r}")
        if suffix := text[start:].strip():
            raise ShaderError(f"{path}: unbalanced braces or a missing semicolon after {suffix[:60]!r}")
        return file

    def add_suffix(self, suffix: str) -> "ShaderFile":
        def rename(match: re.Match[str]) -> str:
            return match[0] + suffix * (match[0] in self.declarations)

        renamed = {name + suffix: _NAME.sub(rename, text) for name, text in self.declarations.items()}
        return ShaderFile(self.directives, renamed)


class Fragment(NamedTuple):
    """A function that is linked separately from the kernel. Names in the nth fragment get the suffix `_n`."""

    file: str
    function: str
    placeholders: tuple[tuple[str, str], ...]


def shader_paths(overrides: Path | None = None) -> dict[str, Path]:
    """Returns every shader's path by file stem. A file under `overrides` replaces the bundled one of that name."""
    paths = {path.stem: path for path in sorted(BUNDLED.rglob("*.wgsl"))}
    if overrides is None:
        return paths
    edited = sorted(overrides.rglob("*.wgsl"))
    if not edited:
        raise ShaderError(f"{overrides} is not a directory with .wgsl files")
    for path in edited:
        if path.stem not in paths:
            raise ShaderError(f"{path} replaces nothing: no shader under {BUNDLED} has that name")
        if paths[path.stem] in edited and paths[path.stem] != path:
            raise ShaderError(f"{path} and {paths[path.stem]} replace the same shader")
        paths[path.stem] = path
    return paths


class Linker:
    def __init__(self, overrides: Path | None = None) -> None:
        self._interfaces: dict[tuple[object, ...], Interface] = {}
        self._collect_cached = lru_cache(_MAX_CACHED_PARTS)(self._collect_reachable)
        self._kernels: dict[str, ShaderFile] = {}
        self._library: dict[str, tuple[str, ShaderFile]] = {}
        for stem, path in shader_paths(overrides).items():
            file = ShaderFile.parse(path, path.read_text("utf-8-sig", errors="replace"))
            if any("@compute" in text or "@binding" in text for text in file.declarations.values()):
                self._kernels[stem] = file
                continue
            for name, text in file.declarations.items():
                if name in self._library:
                    raise ShaderError(f"{path}: another library file declares {name} too")
                self._library[name] = (text, file)

    def get_interface(self, kernel: str, placeholders: Mapping[str, str]) -> Interface:
        """`kernel` is a file's stem, followed by ".entry" unless the entry point is `main`."""
        request = (kernel, *placeholders.items())
        if request not in self._interfaces:
            stem, _, entry = kernel.partition(".")
            self._interfaces[request] = Interface(self.link(stem, entry or "main", placeholders))
        return self._interfaces[request]

    def link(
        self,
        kernel: str,
        entry: str,
        placeholders: Mapping[str, str],
        fragments: Sequence[Fragment] = (),
        helpers: Sequence[str] = (),
    ) -> str:
        """`helpers` are library functions to include, although the entry point does not call them."""
        files = [
            self._collect_cached(file, function, names, ()).add_suffix(f"_{number}")
            for number, (file, function, names) in enumerate(fragments)
        ]
        files.append(self._collect_cached(kernel, entry, tuple(placeholders.items()), tuple(helpers)))
        directives = dict.fromkeys(directive for file in files for directive in file.directives)
        return "\n".join([*directives, *(text for file in files for text in file.declarations.values())])

    def _collect_reachable(
        self, kernel: str, entry: str, names: tuple[tuple[str, str], ...], helpers: tuple[str, ...]
    ) -> ShaderFile:
        file, placeholders = self._kernels.get(kernel), dict(names)
        if file is None or entry not in file.declarations:
            raise ShaderError(f"{kernel}.wgsl has no function {entry}")
        directives = dict.fromkeys(file.directives)
        parts: dict[str, str] = {}
        pending, seen = [*helpers, entry], {*helpers, entry}
        while pending:
            name = pending.pop()
            kind, _, suffix = name.partition("_")
            replacements = placeholders
            if name in file.declarations:
                text, source_file = file.declarations[name], file
            elif name in self._library:
                text, source_file = self._library[name]
            elif kind in _TYPES and f"Any_{suffix}" in self._library:
                text, source_file = self._library[f"Any_{suffix}"]
                replacements = {**placeholders, "Any": kind}
            else:
                continue  # a builtin or a local name
            text = parts[name] = _replace_placeholders(text, replacements)
            directives.update(dict.fromkeys(source_file.directives))
            # A parameter or local of a library function does not refer to the kernel's binding of that name.
            known = seen if source_file is file else seen.union(_LOCAL.findall(text))
            new_names = [match for match in dict.fromkeys(_NAME.findall(text)) if match not in known]
            seen.update(new_names)
            pending.extend(new_names)
        return ShaderFile(list(directives), dict(reversed(parts.items())))


def _replace_placeholders(text: str, replacements: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: replacements.get(match[0], match[0]), text)
