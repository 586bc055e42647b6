"""Runs cases on the references and on the target, in this process."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from conformance.core.case import Case, get_operator_label
from conformance.core.dtypes import Array
from conformance.core.errors import ContextLost, UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.cpu_crashes import can_cpu_run_nodes
from conformance.oracle.cpu import TERMINATED, NoOutput, run_cpu_session, run_on_cpu
from conformance.oracle.exact_products import HOST_DEPENDENT_OPERATORS
from conformance.oracle.references import References
from conformance.processes.phases import Phase, PhaseCallback
from conformance.targets.protocol import Declined, PlacedNode, RunRequest, RunResult, Session, Target

_MAX_MESSAGE_LENGTH = 2000
_MAX_BATCHED_CASE_SIZE = 100_000  # input elements; beyond that, a batch saves little of the time
_MAX_MIXED_ERROR_RATIO = 2
_FATAL_ERRORS = (ContextLost, UserError)  # they concern the target as a whole, so they are no case's verdict


class _Execution(NamedTuple):
    cpu_nodes: Sequence[PlacedNode]
    distinct_outputs: Sequence[Sequence[Array]]  # of the first run, and of each repeat that differs from it


class CaseExecutor:
    """Calls `on_phase(phase, element_count)` before each phase, so that a crash can be attributed."""

    def __init__(self, target: Target | None, on_phase: PhaseCallback = lambda phase, size: None) -> None:
        self.target = target
        self.on_phase = on_phase
        self._session_key: tuple[bytes, bool] | None = None
        self._session: Session | None = None
        self._skip_prefetch = False
        self._prefetched: dict[Case, RunResult | None] = {}
        self._prefetched_references: dict[Case, References] = {}

    @property
    def batch_size(self) -> int:
        """How many cases `prefetch` should get at once."""
        return getattr(self.target, "batch_size", 1)

    @property
    def poisons_buffers(self) -> bool:
        return getattr(self.target, "poisons_buffers", False)

    def prefetch(self, cases: Sequence[Case]) -> bool:
        """Runs `cases` through the target's `run_batch`, ahead of `evaluate`. Returns False if it is skipped.

        `evaluate` repeats a case alone if its result from the batch diverges, since batching may be the cause.
        """
        self._prefetched, self._prefetched_references = {}, {}
        if self._skip_prefetch or len(cases) < 2:
            self._skip_prefetch = False
            return False
        model_counts = Counter(case.serialized for case in cases)  # cases with one model share a session
        cases = [case for case in cases if model_counts[case.serialized] == 1 and _is_batchable(case)]
        if len(cases) > 1:
            requests = [RunRequest(case.serialized, case.feeds, case.optimize) for case in cases]
            self.close_session()
            self.on_phase(Phase.BATCH, sum(case.size for case in cases))
            self._prefetched = dict(zip(cases, self.target.run_batch(requests), strict=True))  # type: ignore[union-attr]
            self.on_phase(Phase.TESTER, 0)
        return True

    def evaluate_batch(self, cases: Sequence[Case]) -> dict[Case, Outcome]:
        """Returns the outcomes that a batch decides. The other cases need `evaluate`.

        Each step runs on all cases in turn, which keeps its code in the processor's caches.
        """
        if not self.prefetch(cases):
            return {}
        pending, outcomes = self._prefetched_references, {}
        for case in cases:
            if case.size <= _MAX_BATCHED_CASE_SIZE:
                self.on_phase(Phase.BATCH, case.size)
                pending[case] = References(case, run_on_cpu(case))
        for case, references in pending.items():
            self.on_phase(Phase.BATCH, case.size)
            references.precompute_groups()
        for case, references in list(pending.items()):
            self.on_phase(Phase.BATCH, case.size)
            if outcome := references.get_rejection() or self._classify_prefetched(references):
                outcomes[case] = outcome
                del pending[case]
        self.on_phase(Phase.TESTER, 0)
        return outcomes

    def compute_references(self, case: Case, *, cpu: bool = True) -> References:
        """`cpu=False` is for a case that has terminated the CPU provider's process."""
        self.on_phase(Phase.CPU, case.size)
        cpu_outputs = run_on_cpu(case) if cpu else TERMINATED
        self.on_phase(Phase.TESTER, case.size)
        return References(case, cpu_outputs)

    def evaluate(self, case: Case, cpu: bool = True, strict: bool = False) -> Outcome:
        """Raises `ContextLost` if the target cannot continue."""
        references = self._prefetched_references.pop(case, None) or self.compute_references(case, cpu=cpu)
        if strict and isinstance(references.cpu, NoOutput) and references.cpu.rejects_case:
            return Outcome(Verdict.INVALID, references.cpu.reason)
        if strict and len(references.agreement_groups) > 1:
            return Outcome(Verdict.INVALID, "the references disagree")
        return references.get_rejection() or self.run_and_classify(references)

    def run_and_classify(self, references: References) -> Outcome:
        """Runs `references.case` on the target."""
        if outcome := self._classify_prefetched(references):
            return outcome
        case, run_count = references.case, references.run_count
        for earlier_case in case.history:
            self.replay_history(earlier_case)
        try:
            execution = self._execute_case(case, run_count, references)
        except _FATAL_ERRORS:
            raise
        except Declined as refusal:
            return Outcome(Verdict.UNSUPPORTED, format_exception(refusal))
        except Exception as error:
            return self._classify_error(references, format_exception(error))
        return _classify_execution(references, execution)

    def try_run_on_gpu(self, case: Case) -> Sequence[Array] | None:
        """Returns the outputs of `case`, or None if it needs `evaluate`: it raised, or ran partly on the CPU."""
        try:
            execution = self._execute_case(case, case.repeats)
        except _FATAL_ERRORS:
            raise
        except Exception:
            return None
        return None if execution.cpu_nodes else execution.distinct_outputs[0]

    def replay_history(self, case: Case) -> None:
        """Runs `case` only for the state that it leaves in the target."""
        try:
            with self._open_session(case, case.repeats) as session:
                run = getattr(session, "run_for_state", session.run)
                for _ in range(case.repeats if len(session.cpu_nodes) < len(case.nodes) else 0):
                    run(case.feeds)
        except _FATAL_ERRORS:
            raise
        except Exception:
            return

    def skip_next_prefetch(self) -> None:
        self._skip_prefetch = True

    def reset(self) -> bool:
        """Asks the target for a fresh context. Returns False if only a new process provides one."""
        self.close_session()
        reset = getattr(self.target, "reset", None)
        if reset is not None:
            reset()
        return reset is not None

    def close(self) -> None:
        self.close_session()
        if self.target is not None:
            self.target.close()

    def close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with suppress(Exception):
                session.close()

    def _classify_prefetched(self, references: References) -> Outcome | None:
        """Returns None if the case must run alone."""
        case = references.case
        if (result := self._prefetched.pop(case, None)) is None or references.run_count > 1:
            return None
        has_gpu_nodes = len(result.cpu_nodes) < len(case.nodes)
        outcome = _classify_execution(
            references, _Execution(result.cpu_nodes, [result.outputs] * has_gpu_nodes)
        )
        is_final = outcome.verdict not in DIVERGENCES or getattr(self.target, "has_exact_batches", False)
        return outcome if is_final else None

    def _find_cpu_failure(self, references: References) -> NoOutput | None:
        """A CPU provider whose values are known to be wrong on the case was not run, and may or may not fail."""
        case, cpu_outputs = references.case, references.cpu
        if isinstance(cpu_outputs, NoOutput) and cpu_outputs.has_known_fault:
            self.on_phase(Phase.CPU, case.size)
            cpu_outputs = run_cpu_session(case)
            self.on_phase(Phase.TESTER, case.size)
        return cpu_outputs if isinstance(cpu_outputs, NoOutput) else None

    def _is_cpu_failing(self, references: References, cpu_nodes: Sequence[PlacedNode]) -> bool:
        """Returns whether the target's CPU provider would fail on one of `cpu_nodes`, as the reference does."""
        failure, op_types = self._find_cpu_failure(references), {node.op for node in cpu_nodes}
        if failure == TERMINATED:
            return not can_cpu_run_nodes(references.case, op_types)
        return failure is not None and any(map(failure.is_raised_by, op_types))

    def _classify_error(self, references: References, message: str) -> Outcome:
        if failure := self._find_cpu_failure(references):
            references = References(references.case, failure)
        return references.classify_error(message)

    @contextmanager
    def _open_session(self, case: Case, run_count: int) -> Iterator[Session]:
        """Consecutive cases with the same model share a session, as an application's inputs do."""
        assert self.target is not None
        session_key = (case.serialized, case.optimize)
        self.on_phase(Phase.TARGET, case.size * run_count)
        try:
            if self._session is None or self._session_key != session_key:
                self.close_session()
                self._session = self.target.load(case.serialized, optimize=case.optimize)
                self._session_key = session_key
            yield self._session
        except Exception:
            self.close_session()
            raise
        finally:
            self.on_phase(Phase.TESTER, case.size)

    def _execute_case(self, case: Case, run_count: int, references: References | None = None) -> _Execution:
        """With `references`, it does not run a graph whose nodes on the CPU would fail."""
        with self._open_session(case, run_count) as session:
            cpu_nodes = session.cpu_nodes
        if len(cpu_nodes) >= len(case.nodes) or (
            cpu_nodes and references and self._is_cpu_failing(references, cpu_nodes)
        ):
            return _Execution(cpu_nodes, [])
        with self._open_session(case, run_count) as session:
            distinct_outputs = list(_iter_distinct_outputs(session, case, run_count))
            return _Execution(session.cpu_nodes, distinct_outputs)


def _is_batchable(case: Case) -> bool:
    return not case.history and case.repeats == 1 and case.size <= _MAX_BATCHED_CASE_SIZE


def _iter_distinct_outputs(session: Session, case: Case, run_count: int) -> Iterator[Sequence[Array]]:
    first = session.run(case.feeds)
    yield first
    for _ in range(run_count - 1):
        outputs = session.run(case.feeds)
        if [(x.shape, x.tobytes()) for x in outputs] != [(x.shape, x.tobytes()) for x in first]:
            yield outputs


def _classify_execution(references: References, execution: _Execution) -> Outcome:
    if execution.distinct_outputs:
        outcome = references.classify_runs(execution.distinct_outputs)
        # The runtime's CPU provider runs quantised products as they are, so it can be wrong where the reference is not.
        is_cpu_exact = HOST_DEPENDENT_OPERATORS.isdisjoint(node.op for node in execution.cpu_nodes)
        # That provider may use up the whole tolerance, and the GPU's nodes then round on top of its error.
        is_wrong = outcome.verdict in DIVERGENCES and not 1 < outcome.error_ratio <= _MAX_MIXED_ERROR_RATIO
        if not execution.cpu_nodes or (is_wrong and is_cpu_exact and references.cpu_is_right):
            return outcome
    return _describe_fallback(references.case, execution.cpu_nodes)


def _describe_fallback(case: Case, cpu_nodes: Sequence[PlacedNode]) -> Outcome:
    op_types = list(dict.fromkeys(node.op for node in cpu_nodes))
    node = next((node for node in case.nodes if node.op in op_types), case.nodes[0])
    message = f"{', '.join(op_types)} ran on the CPU"
    return Outcome(Verdict.FALLBACK, message, operator=get_operator_label(node.op, node.domain))


def format_exception(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__)[:_MAX_MESSAGE_LENGTH]
