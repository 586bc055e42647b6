"""The interface between the pipeline and whatever supplies its cases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from conformance.core.case import Case
from conformance.core.verdicts import Verdict
from conformance.execution.pool import WorkerPool
from conformance.execution.worker import Worker
from conformance.pipeline.results import ResultStore
from conformance.reports.model import Finding, Report
from conformance.triage.causes import Cause
from conformance.triage.failing_case import FailingCase, Reproducer
from conformance.triage.minimization import minimize_failure
from conformance.triage.trials import ShrinkBudget

type FindingWithCase = tuple[Finding, Case | None]  # the case is the reproducer to write


class TaskRunner(Protocol):
    """The part of `Pipeline` that a source uses."""

    @property
    def pool(self) -> WorkerPool: ...

    def run_tasks[Task](
        self, tasks: Iterable[Task], run_task: Callable[[Worker, Task], None], note: Callable[[], str] = str
    ) -> None: ...

    def triage_failures(self, source: "CaseSource") -> None: ...

    def get_search_deadline(self) -> float: ...


class CaseSource(ABC):
    """Executes cases on the pipeline's workers, adds their results to `results`, and supplies their shrinker."""

    shrink_budget = ShrinkBudget()
    isolates_nodes = False  # whether triage first reduces each failing graph to the nodes at fault
    generated_operators: Sequence[str] = ()  # triage looks in these for the bugs of their siblings

    def __init__(self, fail_on: Sequence[Verdict] = ()) -> None:
        self.results = ResultStore(fail_on)

    @abstractmethod
    def execute_cases(self, pipeline: TaskRunner) -> None: ...

    def get_progress(self) -> tuple[int, int | None]:
        """The number of finished cases, and the total if it is known."""
        return self.results.counts.total(), None

    def shrink_case(
        self,
        worker: Worker,
        budget: ShrinkBudget,
        failing_case: FailingCase,
        is_excluded: Callable[[Case], bool],
    ) -> Reproducer:
        return minimize_failure(worker, budget, failing_case, is_excluded)

    def list_findings(self, causes: Sequence[Cause]) -> Iterable[FindingWithCase]:
        """An override may annotate findings, withhold a reproducer, or add findings that have no cause."""
        return ((cause.to_finding(""), cause.reproducer.case) for cause in causes)

    def complete_report(self, report: Report) -> Report:
        """Adds this source's sections. It is also called after an interrupt, wherever execution stopped."""
        return report
