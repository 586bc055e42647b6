"""Text formatting for messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest_name(word: str, names: Iterable[str]) -> str:
    """Returns the suggestion that ends an error message about the unknown name `word`."""
    choices = list(names)
    close = get_close_matches(word[:100].lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


MAX_LINE_LENGTH = 1000


def escape_line(text: object, max_length: int | None = MAX_LINE_LENGTH) -> str:
    """Returns `text` as one line of at most `max_length` characters, with non-printable ones escaped."""
    line = str(text)
    if max_length is not None and len(line) > max_length:
        line = line[:max_length] + "..."
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[str], max_count: int) -> str:
    names = list(items)
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )
