"""The interface of a runtime under test. Targets run in worker processes, and may crash or hang there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from conformance.core.errors import ContextLost as ContextLost
from conformance.core.errors import UserError

if TYPE_CHECKING:
    from conformance.core.dtypes import Array


BROWSERS = ("chromium", "firefox", "none")


class Declined(Exception):
    """The target refuses to load the model, or its adapter lacks a feature: `unsupported`.

    Any other exception is an `error`.
    """


class TargetDisconnected(ContextLost, UserError):
    """The user closed the target's browser tab. The case gets no verdict, and the run ends."""


@dataclass(frozen=True)
class TargetSpec:
    """The user's choice of target. It is sent to the workers, which open it."""

    name: str = "wgsl"  # as typed after --target
    adapter: str | None = None
    shaders: Path | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)  # set in each worker before it opens
    prepared: Mapping[str, str] = field(default_factory=dict)  # results of `prepare`, for `open_target`
    browser: str | None = None  # one of `BROWSERS`; None means Chromium
    port: int | None = None  # of the server for `--browser none`
    max_jobs: int | None = None  # set by `prepare` if the target limits the number of workers


@dataclass(frozen=True)
class TargetInfo:
    name: str
    version: str
    adapter: str
    features: tuple[str, ...] = ()  # the adapter's WebGPU features; empty if unknown
    browser: str = ""
    library: str = ""  # the library version that selected this build, such as "transformers.js 4.4.0"


@dataclass(frozen=True)
class PlacedNode:
    op: str
    name: str = ""


@dataclass(frozen=True)
class RunRequest:
    model: bytes
    feeds: Mapping[str, Array]
    optimize: bool = False


@dataclass(frozen=True)
class RunResult:
    outputs: Sequence[Array]  # empty if every node is on the CPU
    cpu_nodes: Sequence[PlacedNode]


class Session(Protocol):
    """Optional members:

    - `run_for_state(feeds)` runs every node, and need not download the outputs.
    - `end_profiling() -> list[dict]`, with `--option enableProfiling=1`.
    """

    @property
    def cpu_nodes(self) -> Sequence[PlacedNode]:
        """The nodes that the target assigned to its CPU."""

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        """The model's outputs, in order."""

    def close(self) -> None: ...


class Target(Protocol):
    """Optional members:

    - `reset()` gives a fresh context faster than a new process would.
    - `set_options(options)` replaces the `--option` values, and gives a fresh context too.
    - `run_batch(requests: Sequence[RunRequest]) -> list[RunResult | None]` runs up to `batch_size` independent
      models faster than `load` and `run` would. The caller runs a request alone if its result is None.
    - `has_exact_batches` says that a batch runs each model unchanged. A wrong result then stands without a rerun,
      in which a race might not show.
    - `poisons_buffers` says that every buffer is filled before use, so no earlier case can leave values in it.
    """

    @property
    def info(self) -> TargetInfo: ...

    def load(self, model: bytes | Path, *, optimize: bool) -> Session:
        """A model given by path may have external data beside it."""

    def close(self) -> None: ...


def format_target_arguments(spec: TargetSpec) -> list[str]:
    """The options that select this target on the command line."""
    arguments = ["--target", spec.name] if spec.name != "wgsl" else []
    for flag in ("adapter", "shaders", "browser", "port"):
        if value := getattr(spec, flag):
            arguments += [f"--{flag}", str(value)]
    for name, value in spec.options.items():
        arguments += ["--option", f"{name}={value}"]
    return arguments
