"""Edits values in the text of a case file, preserving its comments and formatting."""

import re
from collections.abc import Mapping
from typing import Any

from conformance.casefile.errors import JsonPath
from conformance.casefile.layout import format_json
from conformance.casefile.source import COMMENT_OR_STRING, Source, Span

_INDENT = re.compile(r"[ \t]+")


class Editor:
    def __init__(self, source: Source) -> None:
        self._source, self._text = source, source.text
        self._edits: list[tuple[Span, str]] = []
        newline, indent_unit = (
            re.search(r"\r\n?|\n", self._text),
            re.search(r'[\r\n]([ \t]+)["{]', self._text),
        )
        self._newline = newline[0] if newline else "\n"
        self._indent_unit = indent_unit[1] if indent_unit else "  "

    def apply_edits(self) -> str:
        pieces, offset = [], 0
        for span, text in sorted(self._edits, key=lambda edit: edit[0]):
            pieces += [self._text[offset : span.start], text.replace("\n", self._newline)]
            offset = span.end
        return "".join([*pieces, self._text[offset:]])

    def get_value(self, json_path: JsonPath) -> Any:
        value = self._source.value
        for key in json_path:
            value = value[key]
        return value

    def replace(self, json_path: JsonPath, value: Any) -> None:
        """Replaces a value. Comments inside the old value move in front of the new one."""
        span = self._source.spans[json_path]
        indent = self._get_indent(span.start)
        comments = [match["comment"] for match in COMMENT_OR_STRING.finditer(self._text, *span)]
        preserved = "".join(re.sub(r"\r\n?", "\n", f"{comment}\n{indent}") for comment in comments if comment)
        self._edits.append(
            (span, preserved + format_json(value, indent, self._indent_unit, len(str(json_path[-1])) + 4))
        )

    def update(self, json_path: JsonPath, members: Mapping[str, Any]) -> None:
        """Sets keys of the object at `json_path`."""
        old = self.get_value(json_path)
        if not old:
            return self.replace(json_path, dict(members))
        for key in members.keys() & old.keys():
            if repr(old[key]) != repr(members[key]):
                self.replace((*json_path, key), members[key])
        if new := {key: value for key, value in members.items() if key not in old}:
            self._append_members(json_path, max(self._source.spans[*json_path, key] for key in old), new)

    def _append_members(self, json_path: JsonPath, last: Span, members: Mapping[str, Any]) -> None:
        """Inserts `members` after the object's last value and its trailing comments."""
        span = self._source.spans[json_path]
        tail = self._text[last.end : span.end - 1]
        has_comma = "," in COMMENT_OR_STRING.sub("", tail)
        indent = self._get_indent(last.start)
        is_multiline = bool(re.search(r"[\r\n\u2028\u2029]", tail))
        if is_multiline and self._source.get_line_at(last.start) == self._source.get_line_at(span.start):
            indent += self._indent_unit
        separator = f"\n{indent}" if is_multiline else " "
        text = ",".join(
            f'{separator}"{key}": {format_json(value, indent, self._indent_unit, len(key) + 4)}'
            for key, value in members.items()
        )
        # Trailing whitespace stays on its line.
        end = last.end + len(re.sub(r"[\r\n]\s*\Z" if is_multiline else r"\s*\Z", "", tail))
        if not has_comma:
            self._edits.append((Span(last.end, last.end), ","))
        self._edits.append((Span(end, end), text + "," * has_comma))

    def _get_indent(self, offset: int) -> str:
        match = _INDENT.match(self._text, self._source.get_line_start(offset), offset)
        return match[0] if match else ""
