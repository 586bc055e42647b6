"""The `model` key of `report.json`. The field names are its JSON keys. Errors are relative, in the L2 norm."""

from __future__ import annotations

from dataclasses import dataclass, field

from conformance.core.verdicts import Verdict


@dataclass(frozen=True)
class ModelInput:
    name: str
    tensor: str  # "int64[1, 8]"
    made_up: str | None = None  # the description of synthetic values
    source: str = ""  # of the values that the user supplied


@dataclass(frozen=True)
class ModelRun:
    """One call of the end-to-end session, with the tensor that is furthest from its reference."""

    label: str
    first_input: str
    verdict: Verdict | None = None  # None if the session did not reach it
    tensor: str = ""
    error: float | None = None
    noise_floor: float | None = None
    skip_reason: str = ""  # why the CPU has no reference for it


@dataclass(frozen=True)
class ModelOutput:
    """An output against the CPU's, in the first run where it is wrong, or else where its error is largest."""

    name: str
    got: str  # the actual type and shape
    wanted: str  # the expected type and shape
    error: float
    close: bool  # whether it is within its tolerance
    noise_floor: float | None = None
    run: str = ""
    is_noisy: bool = False  # the noise floor is too high for an element-wise comparison
    is_intermediate: bool = False  # a tensor that is compared instead of a noisy output


@dataclass(frozen=True)
class TensorRange:
    tensor: str
    node: str
    operator: str
    magnitude: float  # the largest absolute value, computed in float32


@dataclass(frozen=True)
class ErrorPoint:
    """A node's accumulated error when the target's nodes feed each other."""

    node: str
    operator: str
    error: float
    inherited: float  # the largest error of its inputs
    rise: float  # `error` as a multiple of `inherited`, or of one ULP


@dataclass(frozen=True)
class CpuNode:
    """The byte counts are None for a node that the optimiser created."""

    node: str
    operator: str
    harmless: bool  # it operates only on shapes and constants
    bytes_in: int | None  # downloaded from the GPU for it
    bytes_out: int | None  # uploaded again

    @property
    def transferred_bytes(self) -> int:
        return (self.bytes_in or 0) + (self.bytes_out or 0)


@dataclass(frozen=True)
class SkippedNodes:
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class ModelResults:
    path: str
    nodes: int  # at any depth, without constants
    inputs: list[ModelInput] = field(default_factory=list)  # of the first run
    whole_verdict: Verdict | None = None  # `pass` if every run finished; None if the model was not loaded
    whole_message: str = ""
    cpu_objection: str = ""  # why the CPU cannot run the file either
    outputs: list[ModelOutput] = field(default_factory=list)
    beyond_drift: bool = False  # an output is wrong, and no node accounts for it
    errors: list[ErrorPoint] = field(default_factory=list)  # in execution order
    jumps: list[ErrorPoint] = field(default_factory=list)  # the largest error increases
    cpu_nodes: list[CpuNode] = field(default_factory=list)
    unjudged: list[SkippedNodes] = field(default_factory=list)  # the nodes that did not run alone
    unchecked: list[str] = field(default_factory=list)  # why the model could not be checked, with the fix
    runs: list[ModelRun] = field(default_factory=list)
    represented_nodes: int = 0  # how many nodes have the verdict of an identical layer that ran alone
    random_nodes: list[str] = field(default_factory=list)  # replaced by inputs
    float16_ranges: list[TensorRange] = field(default_factory=list)  # the largest float16 tensors
    variants: list[ModelResults] = field(default_factory=list)  # of a directory: one for each file
