"""Runs nodes alone on the reference values, so that no node inherits another's error."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np

from conformance.core.case import Case
from conformance.core.conditions import Features
from conformance.core.dtypes import FLOAT16, Array
from conformance.core.errors import ContextLost, UserError
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.models.rounding_noise import may_quantize_input
from conformance.models.steps import Step, batch_steps, make_case, run_steps
from conformance.models.tensors import MAX_INLINE_ELEMENTS, Origin, Tensor
from conformance.models.values import FLOAT16_MAX
from conformance.oracle.cpu import NoOutput
from conformance.oracle.references import References
from conformance.processes.supervisor import ProcessTerminated
from conformance.triage.features import extract_features, normalize_message

# A batch is one worker's task. Its bytes decide its time, so a low limit keeps all workers busy.
_MAX_BATCH_STEPS, _MAX_BATCH_BYTES = 64, 4 << 20
# A node with more input elements is compared with the CPU alone: its definition needs about 40 bytes for each.
_MAX_SAMPLE_ELEMENTS, _MAX_EXHAUSTIVE_ELEMENTS = 1 << 24, 1 << 27


@dataclass(frozen=True)
class NodeOutcome:
    outcome: Outcome
    features: Features
    element_type: str
    actual_outputs: Sequence[Tensor] = ()  # of a failing node; with content only if they hold dimensions
    stays_in_range: bool = False  # whether the target gave outputs, all within float16's range
    quantizes_input: bool = False  # whether `accuracy_level` changes the target's result

    @property
    def is_divergent(self) -> bool:
        return self.outcome.verdict in DIVERGENCES


@dataclass
class NodeChecker:
    """The results by node index. A node that is executed several times has its worst verdict."""

    steps: dict[int, Step] = field(default_factory=dict)  # without content, in execution order
    outcomes: dict[bytes, NodeOutcome] = field(default_factory=dict)  # by step identity
    layer_outcomes: dict[bytes, NodeOutcome] = field(default_factory=dict)  # by layer identity; none diverges
    _max_element_count: int = _MAX_SAMPLE_ELEMENTS
    _executions: defaultdict[int, list[Step]] = field(default_factory=lambda: defaultdict(list))
    _examples: dict[tuple[str, Verdict, str, Features], Step] = field(default_factory=dict)  # with content
    _hung_operators: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add_steps(self, steps: Iterable[Step]) -> None:
        for step in map(Step.drop_content, steps):
            self.steps.setdefault(step.index, step)
            self._executions[step.index].append(step)

    def start_exhaustive_check(self) -> None:
        """Raises the size limit, and forgets the outcomes that it affected."""
        self._max_element_count = _MAX_EXHAUSTIVE_ELEMENTS
        for step in (step for steps in self._executions.values() for step in steps):
            node_outcome = self.outcomes.get(step.identity)
            if (
                node_outcome
                and not node_outcome.is_divergent
                and _count_elements(step) > _MAX_SAMPLE_ELEMENTS
            ):
                del self.outcomes[step.identity]

    def iter_batches(self, steps: Iterable[Step]) -> Iterator[list[Step]]:
        """Batches of those steps that can run as cases and have no outcome yet."""

        def iter_new_steps() -> Iterator[Step]:
            identities = set(self.outcomes)
            for step in steps:
                self.add_steps([step])
                if not step.skip_reason and step.identity not in identities:
                    identities.add(step.identity)
                    yield step

        return batch_steps(iter_new_steps(), _MAX_BATCH_STEPS, _MAX_BATCH_BYTES)

    def check_batch(self, worker: Worker, steps: Sequence[Step]) -> None:
        """A crash or hang costs one step; a new process runs the rest."""
        while steps:
            is_hang_expected = steps[0].node.label in self._hung_operators
            count = next(
                (
                    i
                    for i, s in enumerate(steps)
                    if (s.node.label in self._hung_operators) != is_hang_expected
                ),
                len(steps),
            )
            finished_count = 0
            with worker.reduce_timeout(is_hang_expected):
                try:
                    for node_outcome in worker.stream(_check_steps, steps[:count], self._max_element_count):
                        self._record_outcome(steps[finished_count], node_outcome)
                        finished_count += 1
                except ProcessTerminated as termination:
                    if finished_count < count:
                        case = make_case([step := steps[finished_count]])
                        outcome = worker.classify_termination(termination, case)
                        self._record_outcome(
                            step, NodeOutcome(outcome, extract_features(case), case.element_type)
                        )
                        finished_count += 1
            steps = steps[finished_count:]

    def _record_outcome(self, step: Step, node_outcome: NodeOutcome) -> None:
        with self._lock:
            self.outcomes[step.identity] = node_outcome
            if not node_outcome.is_divergent:
                self.layer_outcomes.setdefault(step.layer_identity, node_outcome)
                return
            if node_outcome.outcome.verdict == Verdict.HANG:
                self._hung_operators.add(step.node.label)
            key = _get_example_key(step, node_outcome)
            self._examples[key] = min(
                self._examples.get(key, step), step, key=lambda each: (each.nbytes, each.index)
            )

    def get_outcome(self, index: int) -> tuple[Step, NodeOutcome] | None:
        """The worst execution of a node. One that was not run has the outcome of an identical layer that passed."""
        results = [
            (step, outcome)
            for step in self._executions.get(index, ())
            if not step.skip_reason
            and (outcome := self.outcomes.get(step.identity) or self.layer_outcomes.get(step.layer_identity))
        ]
        return max(results, key=lambda result: _get_severity(result[1].outcome.verdict), default=None)

    def was_run(self, index: int) -> bool:
        return any(step.identity in self.outcomes for step in self._executions.get(index, ()))

    def list_outcomes(self, index: int) -> list[NodeOutcome]:
        return [
            self.outcomes[step.identity] for step in self._executions[index] if step.identity in self.outcomes
        ]

    def get_example(self, step: Step, node_outcome: NodeOutcome) -> tuple[Step, Outcome]:
        """The smallest step, with its content, that fails as `step` does."""
        example = self._examples.get(_get_example_key(step, node_outcome), step)
        return example, self.outcomes.get(example.identity, node_outcome).outcome

    def find_indices(self, verdicts: Iterable[Verdict]) -> list[int]:
        verdicts = set(verdicts)
        results = filter(None, map(self.get_outcome, sorted(self.steps)))
        return [step.index for step, node_outcome in results if node_outcome.outcome.verdict in verdicts]


def _get_example_key(step: Step, node_outcome: NodeOutcome) -> tuple[str, Verdict, str, Features]:
    verdict, message = node_outcome.outcome.verdict, node_outcome.outcome.message
    return step.node.label, verdict, normalize_message(verdict, message), node_outcome.features


def _count_elements(step: Step) -> int:
    """Of the inputs, with packed weights unpacked."""
    attributes = step.node.attributes
    unpacked_count = attributes["K"] * attributes["N"] if step.node.op == "MatMulNBits" else 0
    return int(max(sum(tensor.size for tensor in step.inputs.values()), unpacked_count))


def _get_severity(verdict: Verdict) -> int:
    return 2 if verdict in DIVERGENCES else -1 if verdict == Verdict.INVALID else verdict != Verdict.PASS


class _RecordingReferences(References):
    actual_outputs: Sequence[Array] = ()

    def classify_outputs(self, outputs: Sequence[Array]) -> Outcome:
        self.actual_outputs = outputs
        return super().classify_outputs(outputs)


def _check_steps(
    executor: CaseExecutor, steps: Sequence[Step], max_element_count: int
) -> Iterator[NodeOutcome]:
    for batch in batched(steps, executor.batch_size):
        cases = [make_case([step]) for step in batch]
        executor.prefetch(cases)
        for step in batch:
            yield _check_case(executor, step, cases.pop(0), _count_elements(step) > max_element_count)


def _check_case(executor: CaseExecutor, step: Step, case: Case, is_too_large: bool) -> NodeOutcome:
    # The CPU reads fed weights from their file; as constants they would be copied several times.
    references = _RecordingReferences(
        case, executor.compute_references(replace(case, constants=frozenset())).cpu
    )
    if is_too_large and not isinstance(references.cpu, NoOutput):
        references.specification_outputs = NoOutput("the node is too large")
    outcome = references.get_rejection() or executor.run_and_classify(references)
    executor.close_session()
    outputs = references.actual_outputs
    actual_outputs = [
        Tensor(
            x.shape,
            x.dtype,
            expected.origin,
            x if expected.origin == Origin.SHAPE and x.size <= MAX_INLINE_ELEMENTS else None,
        )
        for x, expected in zip(outputs, step.outputs.values())
    ]
    stays_in_range = bool(outputs) and all(_is_in_range(x) for x in outputs if x.dtype == FLOAT16)
    if outcome.verdict not in DIVERGENCES:
        outcome, actual_outputs = replace(outcome, mismatch=None), []
    quantizes_input = may_quantize_input(step.node) and _depends_on_accuracy_level(executor, step, outputs)
    return NodeOutcome(
        outcome, extract_features(case), case.element_type, actual_outputs, stays_in_range, quantizes_input
    )


def _depends_on_accuracy_level(executor: CaseExecutor, step: Step, outputs: Sequence[Array]) -> bool:
    """True without `outputs` too: the node then ran on the target's CPU, whose kernel quantises."""
    if not outputs:
        return True
    attributes = {name: value for name, value in step.node.attributes.items() if name != "accuracy_level"}
    try:
        exact = run_steps(
            executor, [replace(step, node=replace(step.node, attributes=attributes))], list(step.outputs)
        )
    except (ContextLost, UserError):
        raise
    except Exception:
        return True
    return not all(map(np.array_equal, exact.values(), outputs))


def _is_in_range(array: Array) -> bool:
    """On the bits, since NumPy's float16 arithmetic is slow. A target may saturate instead of giving infinity."""
    return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < np.float16(FLOAT16_MAX).view(np.uint16))
