"""Finds and writes case files."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from conformance.casefile.definitions import MAX_FILE_BYTES
from conformance.core.atomic import write_atomically
from conformance.core.text import escape_line, format_list

_PACKAGE = Path(__file__).resolve().parent.parent
BUNDLED_CASES_DIRECTORY = _PACKAGE / "cases" if (_PACKAGE / "cases").is_dir() else _PACKAGE.parent / "cases"
_JSON_SUFFIXES = (".json", ".json5")
_CASES_KEY = re.compile(rb"""\bcases["']?\s*:\s*\[""")
_NON_CASE_JSON_NAME = re.compile(r"report\.json|conformance-manifest\.json|(.*\.)?schema\.json")


def find_case_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Returns the named files, and the case files under the named directories, except hidden ones.

    A missing path, or a directory without a case file, is listed too: reading it gives a `Problem`.
    JSON files that are not case files are named on standard error.
    """
    files: dict[str, Path] = {}
    skipped: list[str] = []
    for path in map(Path, paths):
        case_files = []
        for file in sorted(_walk_files(path)):
            if is_case_file(file):
                case_files.append(file)
            elif file.suffix.lower() in _JSON_SUFFIXES and not _NON_CASE_JSON_NAME.fullmatch(file.name):
                skipped.append(str(file))
        for file in case_files or [path]:
            files.setdefault(os.path.realpath(file), file)
    if skipped:
        message = f'conformance: skipped JSON without a "cases" list: {format_list(skipped, 20)}'
        print(escape_line(message, None), file=sys.stderr)
    return sorted(files.values())


def is_case_file(path: Path) -> bool:
    """Whether `path` is a `.jsonc` file, or a JSON file that has a "cases" list or cannot be read."""
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return path.suffix.lower() == ".jsonc"
    try:
        with path.open("rb") as stream:
            return _CASES_KEY.search(stream.read(MAX_FILE_BYTES)) is not None
    except OSError:
        return True


def _walk_files(root: Path) -> Iterator[Path]:
    """Follows symbolic links, and visits each directory once."""
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        files = (Path(directory, name) for name in names if not name.startswith("."))
        # A broken link is kept, so that it is reported. Reading a pipe would block.
        yield from (file for file in files if file.is_file() or not file.exists())


def slugify(text: str) -> str:
    """Converts `text` to a short, safe path component."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "case"


def replace_file(path: Path, content: bytes) -> None:
    """Writes atomically, following a symbolic link and keeping an existing file's permissions."""
    write_atomically(path.resolve(), content)
