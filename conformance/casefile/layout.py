"""Pretty-prints JSON: values that fit stay on one line, and long lists of numbers are wrapped."""

import json
import textwrap
from typing import Any

from conformance.core.text import escape_line

LINE_WIDTH = 110


class CommentedObject(dict[str, Any]):
    """An object with a comment above it, and above any of its keys."""

    comment = ""
    key_comments: dict[str, str] | None = None


def format_comment(text: str, indent: str = "") -> str:
    return "".join(f"{indent}// {escape_line(line, None)}".rstrip() + "\n" for line in text.splitlines())


def format_json(value: Any, indent: str = "", indent_unit: str = "  ", prefix_length: int = 0) -> str:
    """Formats `value` for a line that starts with `indent` and `prefix_length` more characters."""
    if not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    items = list(value.values()) if isinstance(value, dict) else value
    if not _has_comments(value) and len(line := json.dumps(value)) + len(indent) + prefix_length < LINE_WIDTH:
        return line
    inner_indent = indent + indent_unit
    if isinstance(value, dict):
        comments = getattr(value, "key_comments", None) or {}
        members = [
            f"{format_comment(comments.get(key, ''), inner_indent)}{inner_indent}{json.dumps(key)}: "
            + format_json(item, inner_indent, indent_unit, len(key) + 4)
            for key, item in value.items()
        ]
    elif all(isinstance(item, int | float) or (isinstance(item, str) and " " not in item) for item in items):
        elements = json.dumps(value)[1:-1]
        members = [
            textwrap.fill(
                elements,
                LINE_WIDTH,
                initial_indent=inner_indent,
                subsequent_indent=inner_indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        ]
    else:
        members = [
            format_comment(getattr(item, "comment", ""), inner_indent)
            + inner_indent
            + format_json(item, inner_indent, indent_unit)
            for item in items
        ]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n" + ",\n".join(members) + f"\n{indent}{closing}"


def _has_comments(value: Any) -> bool:
    if getattr(value, "key_comments", None):
        return True
    items = value.values() if isinstance(value, dict) else value
    return any(getattr(x, "comment", "") or _has_comments(x) for x in items if isinstance(x, dict | list))
