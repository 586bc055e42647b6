"""The interface of a linked kernel, parsed from its source: storage bindings and the fields of `struct Params`."""

import re
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from onnx_wgsl.errors import ShaderError

WALK_WORDS = 36  # `Walk` in lib/index.wgsl

_BINDING = re.compile(r"@binding\((\d+)\)[^;]*?var\s*<\s*storage\s*(?:,\s*(\w+)\s*)?>\s*(\w+)")
_PARAMS = re.compile(r"struct\s+Params\s*\{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+):((?:array<)?\w+(?:<\w+>)?(?:,\d+>)?)")
_TYPE = re.compile(r"(?:array<)?(?:vec([234])<)?(f32|i32|u32|Walk)>?(?:,(\d+)>)?")
_CODES = {"f32": "f", "i32": "i", "u32": "I", "Walk": "i"}


class Binding(NamedTuple):
    slot: int
    name: str
    writable: bool

    @property
    def is_raw(self) -> bool:
        """Whether the kernel unpacks the elements itself."""
        return self.name.startswith("packed_")


def find_bindings(source: str) -> tuple[Binding, ...]:
    declarations = _BINDING.findall(source)
    return tuple(
        sorted(Binding(int(slot), name, access == "read_write") for slot, access, name in declarations)
    )


class _Field(NamedTuple):
    name: str
    width: int  # words in a vector, or in one row of an array
    rows: int  # 0 unless it is an array
    padding: tuple[int, ...]  # zeros that align it


class Interface:
    """A field is a scalar, a vector, or an array of `vec4` or `Walk`. Short values are padded with zeros."""

    def __init__(self, source: str) -> None:
        self.bindings = find_bindings(source)
        params = _PARAMS.search(source)
        self._fields: list[_Field] = []
        self.codes = ""  # the `struct` format character of each word
        for name, declared in _FIELD.findall("".join(params[1].split()) if params else ""):
            parts = _TYPE.fullmatch(declared)
            if parts is None:
                raise ShaderError(f"Params.{name}: the host cannot fill a {declared}")
            width = WALK_WORDS if parts[2] == "Walk" else int(parts[1] or 1)
            rows = int(parts[3] or 0)
            padding = -len(self.codes) % (width if width < 3 else 4)
            self.codes += _CODES[parts[2]] * (padding + width * max(rows, 1))
            self._fields.append(_Field(name, width, rows, (0,) * padding))
        self._layout = struct.Struct(f"<{self.codes}")

    def flatten(self, arguments: Mapping[str, Any]) -> list[Any]:
        """Returns the value of each word of `Params`."""
        words: list[Any] = []
        for name, width, rows, padding in self._fields:
            if name not in arguments:
                raise ShaderError(f"the host gives no value for Params.{name}")
            value = arguments[name]
            if width == 1:
                words.append(value)
                continue
            words += padding
            end = len(words) + width * max(rows, 1)
            for row in value if rows else (value,):
                words += row
                words += (0,) * (width - len(row))
            words += (0,) * (end - len(words))
        return words

    def pack(self, words: Iterable[Any]) -> bytes:
        return self._layout.pack(*words)
