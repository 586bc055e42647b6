"""What each worker has run in its current context, for faults that depend on earlier cases."""

from conformance.core.case import Case
from conformance.execution.worker import Worker
from conformance.operators.registry import get_families, get_operators
from conformance.sweeps.batches import Batch
from conformance.triage.failing_case import TracedCase

type History = list[tuple[Batch, int]]  # each case as its batch and index, in execution order

_MAX_HISTORY_LENGTH = 2000


class WorkerHistories:
    def __init__(self) -> None:
        self._histories: dict[Worker, tuple[int, History]] = {}

    def get_history(self, worker: Worker) -> History:
        """Empty once the worker has a new process or context."""
        if worker not in self._histories or self._histories[worker][0] != worker.start_count:
            self._histories[worker] = worker.start_count, []
        return self._histories[worker][1]


def rebuild_case(batch: Batch, index: int) -> TracedCase:
    generated = batch.get_case(index)
    return TracedCase(generated.case, batch.get_entry(), generated.choices)


def list_earlier_cases(case: Case, history: History, length: int) -> list[TracedCase]:
    """The last cases of `history[:length]`, preceded by older ones of the same operator family.

    A cached shader outlasts any number of unrelated cases.
    """
    recent_start, families = max(length - _MAX_HISTORY_LENGTH, 0), get_families(case)
    related = {label for label, entry in get_operators().items() if entry.family in families}
    older = [item for item in history[:recent_start] if item[0].operator in related][:_MAX_HISTORY_LENGTH]
    return [rebuild_case(*item) for item in (*older, *history[recent_start:length])]
