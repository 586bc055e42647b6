"""Formats commands for the user's shell."""

import re
import shlex
import sys
from collections.abc import Iterable


def format_shell_command(arguments: Iterable[str]) -> str:
    """For a POSIX shell, or on Windows for both cmd and PowerShell."""
    if sys.platform == "win32":
        return " ".join(map(quote_windows_argument, arguments))
    return shlex.join(arguments)


def quote_windows_argument(argument: str) -> str:
    if re.fullmatch(r"[\w./\\:=+-][\w./\\:=+@-]*", argument):
        return argument
    # Each shell interprets some of these inside double quotes. Only PowerShell has quotes that are literal.
    if re.search(r'[$`%"“”„]', argument):
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", argument) + "'"
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", argument) + '"'
