"""Distinguishes the files that a run wrote into a directory from the user's.

The manifest holds the hash of each file written. A file with any other content is the user's.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from conformance.core.atomic import write_atomically

MANIFEST = "conformance-manifest.json"
FINDINGS = "findings"
# Manifest entries with any other name are ignored, so an edited manifest cannot reach other files.
_OWNED_NAME = re.compile(rf"(report|junit|summary)(-\d+)?\.(json|xml|md|html)|{FINDINGS}/\w[\w.-]*", re.ASCII)


class OwnedFiles:
    """Names are relative to the directory. `retained` are owned files that are neither replaced nor removed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.hashes = {
            name: digest for name, digest in self._read_manifest() if self._hash_file(name) == digest
        }
        self.retained: set[str] = set()

    def is_writable(self, name: str) -> bool:
        is_replaceable = name in self.hashes and name not in self.retained
        return is_replaceable or not os.path.lexists(self._directory / name)

    def can_store(self, name: str, content: bytes) -> bool:
        return self.is_writable(name) or self._hash_file(name) == hash_content(content)

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        """Writes `files` in order, then removes the owned files that are not retained."""
        new_hashes = {
            name: hash_content(content) for name, content in files.items() if self.is_writable(name)
        }
        self._write_manifest([*self.hashes.items(), *new_hashes.items()])  # valid if a write below fails
        for name in new_hashes:
            (self._directory / name).parent.mkdir(exist_ok=True)
            write_atomically(self._directory / name, files[name])
        for name in self.hashes.keys() - new_hashes.keys() - self.retained:
            (self._directory / name).unlink(missing_ok=True)
        self._write_manifest([*((name, self.hashes[name]) for name in self.retained), *new_hashes.items()])

    def _read_manifest(self) -> list[tuple[str, str]]:
        try:
            entries = json.loads((self._directory / MANIFEST).read_bytes())["files"]
            return [(e["path"], str(e["sha256"])) for e in entries if _OWNED_NAME.fullmatch(e["path"])]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return []

    def _write_manifest(self, entries: Collection[tuple[str, str]]) -> None:
        files = [{"path": name, "sha256": digest} for name, digest in sorted(set(entries))]
        text = json.dumps({"format": 1, "files": files}, indent=1) + "\n"
        write_atomically(self._directory / MANIFEST, text.encode())

    def _hash_file(self, name: str) -> str | None:
        path = self._directory / name
        try:
            is_linked = path.is_symlink() or ("/" in name and path.parent.is_symlink())
            return hash_content(path.read_bytes()) if path.is_file() and not is_linked else None
        except OSError:
            return None


@contextmanager
def lock_owned_files(directory: Path) -> Iterator[OwnedFiles]:
    """Serialises the runs that share `directory`."""
    if sys.platform == "win32":
        yield OwnedFiles(directory)
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield OwnedFiles(directory)
    finally:
        os.close(descriptor)


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
