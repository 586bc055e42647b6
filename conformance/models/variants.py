"""Resolves the model argument, which is a file, a directory or a Hugging Face model id, to ONNX files."""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.core.errors import UserError

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_MAX_HUB_TIMEOUT = 86_400  # seconds
_HUB_FILE_PATTERNS = ["*.onnx", "*.onnx_data*", "*.data", "*.json", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # for reports: never an absolute path
    files: dict[str, Path]  # by their paths relative to the directory; a single file has the key ""


def import_extra(module_name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise UserError(
            f"{purpose} needs {module_name}; run pip install '.[models]' in the checkout"
        ) from None


def resolve_source(argument: Path) -> ModelSource:
    is_local_name = not argument.is_absolute() and ".." not in argument.parts and argument.name
    name = (
        argument.as_posix()
        if is_local_name
        else argument.resolve().name
        if argument.is_dir()
        else argument.name
    )
    directory = _download_repository(name) if _is_hub_id(argument) else argument
    if not directory.is_dir():
        return ModelSource(name, {"": argument})
    paths = (path.relative_to(directory) for path in directory.rglob("*.onnx", case_sensitive=False))
    visible_paths = sorted(path for path in paths if not any(part.startswith(".") for part in path.parts))
    files = {path.as_posix(): directory / path for path in visible_paths if not (directory / path).is_dir()}
    if not files:
        raise UserError(f"{argument} holds no .onnx file; export the model to ONNX first")
    if len(files) == 1:
        ((relative_path, path),) = files.items()
        return ModelSource(f"{name}/{relative_path}", {"": path})
    return ModelSource(name, files)


def _is_hub_id(argument: Path) -> bool:
    """A mistyped local path is not sent to the hub: it ends in .onnx, or its parent directory exists."""
    is_local = argument.suffix.lower() == ".onnx" or argument.parent.exists()
    return not is_local and _HUB_ID.fullmatch(argument.as_posix()) is not None


def limit_hub_timeout() -> None:
    """httpcore2 2.19 can raise OverflowError for a timeout above 24 days. huggingface_hub reads it on import."""
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > _MAX_HUB_TIMEOUT:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT)


def _download_repository(repository: str) -> Path:
    limit_hub_timeout()
    hub = import_extra("huggingface_hub", "a Hugging Face model id")
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=_HUB_FILE_PATTERNS))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{repository} is not a local path, and its download from the hub failed: {reason}"
        ) from None
