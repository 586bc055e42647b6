"""Parses JSONC text, and records the source span of each value."""

import re
import stat
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

import pyjson5

from conformance.casefile.definitions import MAX_FILE_BYTES, MAX_NESTING
from conformance.casefile.errors import JsonPath, ValidationError, format_value

_COMMENT = r"//[^\n\r\u2028\u2029]*+|/\*.*?\*/"
_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_WHITESPACE = re.compile(rf"(?:[\s\ufeff]++|{_COMMENT})*+", re.DOTALL)
COMMENT_OR_STRING = re.compile(rf"(?P<comment>{_COMMENT})|{_STRING}", re.DOTALL)
_SCALAR = re.compile(rf"{_STRING}|[^\s\ufeff,:\]}}/]++", re.DOTALL)
# Everything up to the next bracket that is not in a string or a comment.
_SCALARS = re.compile(rf"""(?:[^\[\]{{}}"'/]++|{_COMMENT}|{_STRING})*+""", re.DOTALL)
# Keyed by a substring of the parser's message.
_SYNTAX_ERRORS = {
    "nesting": f"brackets are nested deeper than the limit of {MAX_NESTING}",
    "NumericLiteral": "cannot read the number at {}",
    "Unclosed b'string": "the string at {} has no closing quote on its line",
    "Unclosed": "the file ends before the bracket or comment at {} is closed",
    "Extra data": "{} follows the end of the list",
    "Expected b'comma": "a comma or closing bracket is missing before {}",
    "Expected b'colon": "a colon is missing before {}",
    "Expected b'JSON5Value": "expected a value, found {}",
    "Expected b'IdentifierStart": "expected a key in straight quotes, found {}",
}


class Span(NamedTuple):
    start: int
    end: int


class ParseError(Exception):
    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message, line)
        self.message = message
        self.line = line


class Source:
    """`text` keeps its byte-order mark and line endings. The items of a flat list get no span."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.spans: dict[JsonPath, Span] = {}
        self.repeated_keys: dict[JsonPath, list[ValidationError]] = {}
        self._line_starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text))]
        self.value = self._decode_text()
        self._scan_value((), self._skip_whitespace(0))

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            if stat.S_ISDIR(path.stat().st_mode):
                raise ParseError("this directory contains no case file")
            with path.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ParseError(f"cannot be read: {error.strerror}") from None
        if len(content) > MAX_FILE_BYTES:
            raise ParseError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            return cls(content.decode())
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ParseError("this is not UTF-8 text; save the file as UTF-8", line) from None

    def get_line(self, json_path: JsonPath) -> int:
        """Returns the line of the value at `json_path`, or of its nearest ancestor that has a span."""
        while json_path not in self.spans:
            json_path = json_path[:-1]
        return self.get_line_at(self.spans[json_path].start)

    def get_line_at(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def get_line_start(self, offset: int) -> int:
        return self._line_starts[self.get_line_at(offset) - 1]

    def _decode_text(self) -> Any:
        if self._skip_whitespace(0) == len(self.text):
            raise ParseError("the file is empty; it should hold a list of groups: [{...}]")
        try:
            return pyjson5.decode(self.text + "\n", maxdepth=MAX_NESTING)
        except pyjson5.Json5DecoderException as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: pyjson5.Json5DecoderException) -> ParseError:
        message = error.message or ""
        near = re.search(r"near (\d+)", message)
        offset = min(max(int(near[1]) - 1, 0), len(self.text)) if near else 0
        if isinstance(error, pyjson5.Json5ExtraData):
            offset = self._skip_whitespace(offset + 1)
        template = next(
            (text for fragment, text in _SYNTAX_ERRORS.items() if fragment in message), "cannot read {}"
        )
        excerpt = format_value(re.split(r"[\r\n]", self.text[offset : offset + 24])[0])
        return ParseError(f"not valid JSONC: {template.format(excerpt)}", self.get_line_at(offset))

    def _skip_whitespace(self, offset: int) -> int:
        return _match_end(_WHITESPACE, self.text, offset)

    def _scan_value(self, json_path: JsonPath, start: int) -> int:
        """Records the spans of the well-formed value at `start`, and returns its end offset."""
        text = self.text
        if text[start] not in "[{":
            end = _match_end(_SCALAR, text, start)
        elif text[start] == "[" and text[stop := _match_end(_SCALARS, text, start + 1)] == "]":
            end = stop + 1
        else:
            end = self._scan_members(json_path, start)
        self.spans[json_path] = Span(start, end)
        return end

    def _scan_members(self, json_path: JsonPath, start: int) -> int:
        text, offset = self.text, self._skip_whitespace(start + 1)
        seen: set[str | int] = set()
        while text[offset] not in "]}":
            key: str | int = len(seen)
            if text[start] == "{":
                end = _match_end(_SCALAR, text, offset)
                (key,) = pyjson5.decode(f"{{{text[offset:end]}:0}}")
                offset = self._skip_whitespace(self._skip_whitespace(end) + 1)
                if key in seen:
                    error = ValidationError(f"{format_value(key)} is given twice", (*json_path, key))
                    self.repeated_keys.setdefault(json_path, []).append(error)
            seen.add(key)
            offset = self._skip_whitespace(self._scan_value((*json_path, key), offset))
            if text[offset] == ",":
                offset = self._skip_whitespace(offset + 1)
        return offset + 1


def _match_end(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    assert match
    return match.end()
