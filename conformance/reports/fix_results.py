"""The `workarounds` and `profiles` keys of `report.json`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workaround:
    model: str | None = None  # relative to the report; None if the file is unchanged
    options: dict[str, str] = field(default_factory=dict)  # as `--option` takes them
    target: str | None = None  # another build, as `--target` takes it
    changes: list[str] = field(default_factory=list)  # one description for each kind of change
    stays_on_gpu: bool = True  # False if the change moves computation to the CPU
    median_ms: float | None = None
    original_median_ms: float | None = None  # None if the original model does not run on the target
    size_bytes: int = 0  # with external data
    original_size_bytes: int = 0
    original_model: str = ""  # the file name
    external_data: list[str] = field(default_factory=list)  # locations, relative to the model


@dataclass(frozen=True)
class FixResults:
    """What `conformance fix` tried, beyond the verified workarounds."""

    unresolved: list[str] = field(default_factory=list)  # the failing models that have no workaround
    unchecked: list[str] = field(default_factory=list)  # the other models that could not be checked
    rejected: list[str] = field(default_factory=list)  # each candidate that failed, with the reason


@dataclass(frozen=True)
class Transfer:
    node: str  # the CPU node that forces it; empty for an input or output of the model
    operator: str
    bytes: int
    direction: str = ""  # "to CPU" or "to GPU"
    ms: float = 0.0  # a copy to the CPU includes the wait for the GPU work queued before it


@dataclass(frozen=True)
class NodeTime:
    """The time of one node or, in `Profile.operators`, of all nodes of an operator on one device."""

    name: str
    operator: str
    device: str  # "GPU" or "CPU"
    ms: float  # on the host: the computation for a CPU node, the submission for a GPU node
    gpu_ms: float | None = None  # from timestamp queries
    transfer_ms: float = 0.0  # of the transfers that it forces
    count: int = 1


@dataclass(frozen=True)
class Profile:
    model: str
    first_run_ms: float
    median_ms: float
    cpu_median_ms: float
    transfers: list[Transfer] = field(default_factory=list)  # costliest first
    load_ms: float = 0.0
    cpu_load_ms: float = 0.0
    cpu_first_run_ms: float = 0.0
    size_bytes: int = 0  # with external data
    distance: float | None = None  # relative L2 of the first output from the first model's on the CPU
    prompt_token_count: int = 0  # for a decoder, whose `median_ms` is the time of the prompt
    tokens_per_second: float | None = None
    cpu_tokens_per_second: float | None = None
    parts: dict[str, float] = field(default_factory=dict)  # milliseconds of a profiled run, by kind of work
    operators: list[NodeTime] = field(default_factory=list)  # costliest first
    nodes: list[NodeTime] = field(default_factory=list)  # costliest first
    trace: str | None = None  # relative to the report
    improvements: list[Workaround] = field(default_factory=list)  # verified, and each removes transfers
    notes: list[str] = field(default_factory=list)
