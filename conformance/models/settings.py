"""The options of a model check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.pipeline.settings import PipelineSettings


@dataclass(frozen=True, kw_only=True)
class ModelSettings(PipelineSettings):
    path: Path  # an ONNX file, a directory or a Hugging Face model id
    inputs: Path | Mapping[str, Any] | None = None  # an .npz file, or arrays by input name
    input_files: Mapping[str, Path] = field(default_factory=dict)  # .npy, image and audio files by input name
    text: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    keep_real_data: bool = False
