"""The options of `conformance run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from conformance.pipeline.settings import PipelineSettings

type Source = Literal["cases", "generated"]


@dataclass(frozen=True, kw_only=True)
class RunSettings(PipelineSettings):
    paths: Sequence[Path] = ()
    source: Source | None = None
    operators: Sequence[str] = ()
    element_types: Sequence[str] = ()
    opsets: Sequence[int] = ()
    examples: int | None = None
