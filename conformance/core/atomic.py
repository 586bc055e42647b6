"""Atomic file writes."""

import os
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """An existing file keeps its permissions. A symbolic link at `path` is replaced, not followed."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            stream.write(contents)
            if path.exists():  # else a power failure has no earlier contents to lose
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
