"""The contents of `report.json`. Field names are its keys, so they must not change."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from conformance.core.mismatch import Mismatch
from conformance.core.verdicts import Verdict
from conformance.reports.fix_results import FixResults, Profile, Workaround
from conformance.reports.model_results import ModelResults
from conformance.targets.protocol import TargetInfo

FORMAT = 1


class InputClass(StrEnum):
    """How typical a reproducer's inputs are of real models, from most to least."""

    ORDINARY = "ordinary"
    LARGE = "large"
    EXTREME = "extreme"
    EMPTY = "empty"


@dataclass(frozen=True)
class NodeSummary:
    operator: str
    opset: int
    attributes: dict[str, str]
    inputs: list[str]  # "float32[2, 0]"; "-" if omitted; the tensor name for another node's output


@dataclass(frozen=True)
class ConditionSupport:
    """The results of testing a finding's conditions on fresh cases."""

    matching: int  # cases that meet the conditions
    matching_failed: int
    neighbours: int  # cases that violate a condition
    neighbours_passed: int


@dataclass(frozen=True)
class Finding:
    """The failures that share one cause: the same operator, verdict and signature, under `conditions`."""

    operator: str
    verdict: Verdict
    count: int
    node: str | None = None  # the node's name, from `conformance model`
    reproducer: str | None = None  # relative to the report
    conditions: list[str] = field(default_factory=list)
    signature: str = ""  # an error message without its numbers and names
    message: str = ""
    nodes: list[NodeSummary] = field(default_factory=list)  # of the reproducer
    mismatch: Mismatch | None = None
    origin: str = ""  # of the first failing case
    size: int = 0  # elements in the reproducer's inputs
    history: int = 0  # cases that must run before the reproducer
    confirmed: bool | None = None  # whether the reproducer failed again in a fresh context; None if not rerun
    known: str | None = None  # the reason from the known-failure file
    model_nodes: list[str] = field(default_factory=list)  # all of the model's nodes with this cause
    consequences: list[str] = field(default_factory=list)  # failures of other nodes that it causes
    only_in_graph: bool = False  # each of the nodes passes alone
    real_data: bool = False  # whether the reproducer holds weights or inputs of the model
    variant: str = ""  # the ONNX file, when a directory of variants is checked
    notes: list[str] = field(default_factory=list)
    component: str = ""  # "optimizer" if the CPU provider fails too with its graph optimiser on
    sibling_operators: list[str] = field(default_factory=list)  # other operators that show the same bug
    support: ConditionSupport | None = None  # None if the conditions were not tested
    nearest_passing: list[NodeSummary] = field(default_factory=list)  # the closest case that passes
    input_class: InputClass = InputClass.ORDINARY
    controls: list[str] | None = None  # passing cases, each as the text of a case file; None if not collected
    file_cases: list[str] = field(default_factory=list)  # the digest of each member that came from a file

    @property
    def has_conditions(self) -> bool:
        """False if only cases from files failed and no condition is known, so that nothing generalises."""
        return bool(self.conditions) or self.count > len(self.file_cases)


@dataclass
class OperatorResults:
    types: dict[str, dict[str, int]] = field(default_factory=dict)  # element type -> verdict -> case count
    kinds: dict[str, int] = field(default_factory=dict)  # fault kind -> cases that exercised it on the GPU
    distinct: int = 0
    allowance_used: float = 0.0  # the largest error-to-tolerance ratio among passes


@dataclass(frozen=True)
class FileResult:
    """One case from a case file, or a file that could not be read."""

    origin: str  # "path:line"
    name: str
    operator: str
    verdict: Verdict
    message: str = ""
    known: str | None = None
    digest: str = ""  # the case's identity, from `casefile.compute_case_digest`


@dataclass(frozen=True)
class KnownFailure:
    """One entry of a known-failure file."""

    operator: str
    verdict: Verdict
    reason: str
    conditions: list[str] | None = field(default_factory=list)  # None covers only `cases`
    signature: str | None = None  # None matches any
    sibling_operators: list[str] = field(default_factory=list)
    cases: dict[str, str] | None = None  # digest -> description; None matches file cases by `conditions`
    reproducer: str | None = None  # the text of a case file
    controls: list[str] = field(default_factory=list)  # cases that must keep passing, in the same form


@dataclass(frozen=True)
class KnownFailureCheck:
    """The result of rerunning an entry's reproducer and controls."""

    index: int  # in `Report.known_failures`
    reproducer_verdict: Verdict | None  # None if the entry has no reproducer
    passed_controls: int
    failed_controls: int


@dataclass(frozen=True)
class RetainedReproducer:
    """A reproducer that an earlier run left in the report directory."""

    path: str  # relative to the report
    verdict: Verdict | None = None  # of its rerun; None if this run did not rerun it


@dataclass
class Report:
    target: TargetInfo
    seed: int
    counts: dict[str, int] = field(default_factory=dict)  # cases by verdict
    distinct: int = 0
    findings: list[Finding] = field(default_factory=list)  # in order of rank
    operators: dict[str, OperatorResults] = field(default_factory=dict)
    files: list[FileResult] = field(default_factory=list)
    known_failures: list[KnownFailure] = field(default_factory=list)  # every entry of the file
    known_checks: list[KnownFailureCheck] = field(default_factory=list)
    stale_known: list[str] = field(default_factory=list)  # entries whose reproducer passes
    unmatched_known: list[str] = field(default_factory=list)  # entries with no reproducer and no match
    retained_reproducers: list[RetainedReproducer] = field(default_factory=list)
    target_arguments: list[str] = field(default_factory=list)  # the options that select this target again
    selection: dict[str, Any] = field(default_factory=dict)  # what selected the cases; equal among shards
    fail_on: list[Verdict] = field(default_factory=list)  # in addition to the divergences
    shard: tuple[int, int] | None = None  # (I, N), counted from 1
    complete: bool = True  # False after an interrupt
    seconds: float = 0.0
    model: ModelResults | None = None  # from `conformance model`
    engines: dict[str, int] = field(default_factory=dict)  # generated cases, by the engine that drew them
    workarounds: list[Workaround] = field(default_factory=list)  # from `conformance fix`; cheapest first
    fix: FixResults | None = None  # from `conformance fix`
    profile_errors: list[str] | None = None  # from `conformance profile`: why models have no profile
    profiles: list[Profile] = field(default_factory=list)  # from `conformance profile`
    format: int = FORMAT
