"""Validation errors of case files, and helpers for their messages."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from conformance.core.text import escape_line

# The keys and indices from the root of a document to a value.
type JsonPath = tuple[str | int, ...]
_TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}


class ValidationError(Exception):
    def __init__(self, message: str, json_path: JsonPath = ()) -> None:
        super().__init__(message, json_path)
        self.message = message
        self.json_path = json_path


def format_value(value: Any) -> str:
    """Formats a JSON value as one line of at most 60 characters."""
    text = json.dumps(value[:60] if isinstance(value, list | str) else value, ensure_ascii=False)
    return escape_line(text if len(text) <= 60 else text[:57] + "...")


def find_closest_name(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowercase = {name.lower(): name for name in known}
    word = word[:100].lower()
    if word not in by_lowercase and _TYPE_NAMES.get(word) in by_lowercase:
        return _TYPE_NAMES[word]
    matches = get_close_matches(word, by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def format_unknown_name(kind: str, word: Any, known: Iterable[str]) -> str:
    """Returns an error message that suggests the closest name in `known`, or lists them all."""
    choices = list(known)
    message = f"unknown {kind} {format_value(word)}"
    if match := find_closest_name(str(word), choices):
        return f"{message}; did you mean {format_value(match)}?"
    return f"{message}; choose from {escape_line(', '.join(choices))}" if 0 < len(choices) <= 16 else message
