"""The options that every command on the pipeline shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.core.defaults import DEFAULT_OUTPUT_DIRECTORY, DEFAULT_TIMEOUT
from conformance.core.verdicts import Verdict
from conformance.targets.protocol import TargetSpec


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    target: TargetSpec = field(default_factory=TargetSpec)
    seed: int = 0
    jobs: int | None = None  # None for one worker for each core
    timeout: float = DEFAULT_TIMEOUT
    seconds: float | None = None  # the time budget of a campaign
    known: Path | None = None
    fail_on: Sequence[Verdict] = ()
    shard: tuple[int, int] | None = None
    shrink: bool = True
    out: Path | None = DEFAULT_OUTPUT_DIRECTORY  # None to write no report
