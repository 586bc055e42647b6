"""Executes a batch of cases in a worker, which returns a small record of each."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.core.verdicts import DIVERGENCES, Verdict
from conformance.execution.executor import CaseExecutor
from conformance.execution.worker import Worker
from conformance.generation.cases import GeneratedCase, generate_case
from conformance.generation.constraints import UNCONSTRAINED, Constraints
from conformance.generation.stream import MUTATION_PERIOD, format_origin, generate_cases, is_mutated_case
from conformance.generation.tiling import extract_tile_outputs
from conformance.operators.registry import Operator, get_operators
from conformance.sampling.choices import make_replay_source
from conformance.sampling.draw import Scale
from conformance.sweeps.coverage import CoverageFilter
from conformance.sweeps.fault_kinds import get_fault_kinds
from conformance.sweeps.refusals import LEARNING_PERIOD, RefusalLearner, is_exploring
from conformance.triage.features import extract_features

HYPOTHESIS, SAMPLER = "hypothesis", "sampler"
MAX_SEARCH_LENGTH = 250  # a crash makes the next worker replay the search up to that case
BATCH_SIZE = 8 * LEARNING_PERIOD  # of the sampler's cases
_MIN_EXAMPLES_FOR_SEARCH = 8  # Hypothesis begins with the simplest case


class Record(NamedTuple):
    """What the parent keeps of a case. `Batch.get_case` rebuilds the case from `case_index`."""

    case_index: int
    verdict: Verdict
    element_type: str
    opset: int
    fingerprint: bytes  # equal for cases that do not count as distinct
    kinds: tuple[str, ...]
    tolerance_ratio: float
    size: int
    outcome: Outcome | None  # None for a pass
    features: frozenset[str]  # empty for a pass
    engine: str | None  # None for a case from a file
    new_slots: Sequence[int] = ()  # the coverage slots that it is the first to reach, in a campaign


class _SearchStep(NamedTuple):
    """Sent before a Hypothesis case is executed, so that the parent can rebuild it after a crash."""

    case_index: int
    choice_values: tuple[int, ...]


class _RefusalUpdate(NamedTuple):
    start_index: int
    features: frozenset[str]


type _Message = Record | _SearchStep | _RefusalUpdate | None


@dataclass(frozen=True)
class Batch:
    """The cases at `indices`: of `file_cases` if given, else of the operator's generator.

    Hypothesis draws those in `search_indices`, which come last, and the sampler draws the others.
    """

    operator: str
    indices: range
    seed: int = 0
    file_cases: Sequence[Case] | None = None
    coverage: CoverageFilter | None = None
    search_indices: range = range(0)
    selection: Constraints = UNCONSTRAINED
    # Filled by `execute`, by case index, and shared with copies of the batch.
    _choice_values: dict[int, tuple[int, ...]] = field(default_factory=dict)
    _ratios: dict[int, float] = field(default_factory=dict)
    _refused_features: dict[int, frozenset[str]] = field(default_factory=dict)  # each holds from its index on

    def execute(self, worker: Worker) -> Iterator[Record | None]:
        """Yields one item for each index: None if a campaign skipped the case. Raises `ProcessTerminated`."""
        for item in chain.from_iterable(worker.stream(_run_batch, self)):
            if isinstance(item, _SearchStep):
                self._choice_values[item.case_index] = item.choice_values
                continue
            if isinstance(item, _RefusalUpdate):
                self._refused_features[item.start_index] = item.features
                continue
            if item is not None and item.engine == HYPOTHESIS:
                self._ratios[item.case_index] = item.tolerance_ratio
            yield item

    def get_entry(self) -> Operator | None:
        return get_operators()[self.operator] if self.file_cases is None else None

    def get_case(self, index: int) -> GeneratedCase:
        entry = self.get_entry()
        if entry is not None and index in self._choice_values:
            from conformance.generation.search import MAX_SCALE

            source = make_replay_source(self._choice_values[index])
            origin = format_origin(entry, self.seed, index)
            return generate_case(entry, source, origin=origin, max_scale=MAX_SCALE)
        with closing(replace(self, indices=range(index, index + 1))._generate_cases()) as cases:
            return next(cases)

    def resume_after(self, index: int) -> Batch:
        return replace(self, indices=range(index + 1, self.indices.stop))

    def make_record(self, index: int, case: Case, outcome: Outcome, new_slots: Sequence[int] = ()) -> Record:
        is_pass = outcome.verdict == Verdict.PASS
        engine = (
            None if self.file_cases is not None else HYPOTHESIS if index in self.search_indices else SAMPLER
        )
        # In a generated graph, the ratio includes the rounding errors of other operators.
        has_own_ratio = engine is None or len(case.nodes) == 1
        # The ratio of a random result differs between runs, so it must not steer the search.
        is_repeatable = engine is None or not get_operators()[self.operator].is_random
        return Record(
            index,
            outcome.verdict,
            case.element_type,
            case.opsets.get(case.nodes[0].domain, 1),
            _get_fingerprint(case),
            get_fault_kinds(case, is_mutation=engine == SAMPLER and is_mutated_case(index)),
            outcome.tolerance_ratio if has_own_ratio and is_repeatable else 0,
            case.size,
            None if is_pass else outcome,
            frozenset() if is_pass else extract_features(case, self.operator),
            engine,
            new_slots,
        )

    def _get_ratio(self, index: int) -> float:
        return self._ratios.get(index, 0)

    def _get_refused_features(self, index: int) -> frozenset[str]:
        start = max((start for start in self._refused_features if start <= index), default=-1)
        return self._refused_features.get(start, frozenset())

    def _get_constraints(self, index: int) -> Constraints:
        if not self._refused_features or is_exploring(index):
            return self.selection
        return replace(self.selection, refused_features=self._get_refused_features(index))

    def _generate_cases(self) -> Generator[GeneratedCase]:
        """Yields the cases at `indices`. A Hypothesis case needs its predecessors' ratios in `_ratios`."""
        entry = self.get_entry()
        if entry is None:
            assert self.file_cases is not None
            yield from (GeneratedCase(self.file_cases[index], {}, Scale.SMALL) for index in self.indices)
            return
        sampled_indices = [index for index in self.indices if index not in self.search_indices]
        yield from generate_cases(entry, self.seed, sampled_indices, self._get_constraints)
        if self.indices and self.indices[-1] in self.search_indices:
            from conformance.generation.search import search_cases

            search = search_cases(
                entry, self.seed, self.search_indices, self._get_ratio, self._get_constraints
            )
            with closing(search):
                for index, generated in zip(range(self.search_indices.start, self.indices.stop), search):
                    if index in self.indices:
                        yield generated


def split_batches(
    operator: str,
    seed: int,
    example_count: int,
    hypothesis_share: float,
    selection: Constraints = UNCONSTRAINED,
) -> Iterator[Batch]:
    """Yields batches for an operator's cases. Each learns on its own, so their bounds are fixed.

    A search is never split. It joins the sampler's preceding batch, whose worker has compiled the shaders.
    """
    period = int(MAX_SEARCH_LENGTH / hypothesis_share) // MUTATION_PERIOD * MUTATION_PERIOD
    for start in range(0, example_count, period):
        stop = min(start + period, example_count)
        has_search = example_count >= _MIN_EXAMPLES_FOR_SEARCH
        search_start = start + int((stop - start) * (1 - hypothesis_share)) if has_search else stop
        starts = range(start, max(search_start, start + 1), BATCH_SIZE)
        for first in starts[:-1]:
            yield Batch(operator, range(first, first + BATCH_SIZE), seed, selection=selection)
        yield Batch(
            operator,
            range(starts[-1], stop),
            seed,
            search_indices=range(search_start, stop),
            selection=selection,
        )


def _run_batch(executor: CaseExecutor, batch: Batch) -> Iterator[list[_Message]]:
    """Yields before each execution, since the parent attributes a crash to the first case without a record."""
    learner = RefusalLearner(batch.operator)
    # A generated history only leaves values in pooled buffers, which a target that poisons them overwrites.
    skips_history = batch.file_cases is None and executor.poisons_buffers
    messages: list[_Message] = []
    for chunk in _iter_chunks(batch, executor.batch_size):
        cases = {
            index: replace(each.case, history=()) if skips_history and each.case.history else each.case
            for index, each, new_slots in chunk
            if new_slots is not None
        }
        yield messages + [
            _SearchStep(index, tuple(choice.value for choice in generated.choices.values()))
            for index, generated, _ in chunk
            if index in batch.search_indices
        ]
        outcomes, messages = executor.evaluate_batch(list(cases.values())), []
        for index, generated, new_slots in chunk:
            if new_slots is None:
                messages.append(None)
                continue
            if (outcome := outcomes.get(cases[index])) is None:
                if messages:
                    yield messages
                    messages = []
                outcome = _evaluate_case(executor, cases[index], generated.tile)
            messages.append(record := batch.make_record(index, generated.case, outcome, new_slots))
            batch._ratios[index] = record.tolerance_ratio
            if batch.file_cases is None:
                learner.add_result(generated.case, record.verdict)
        if chunk and (next_index := chunk[-1][0] + 1) % LEARNING_PERIOD == 0:
            previous = batch._get_refused_features(next_index)
            if (features := learner.update_features(previous)) != previous:
                batch._refused_features[next_index] = features
                messages.append(_RefusalUpdate(next_index, features))
    yield messages


def _evaluate_case(executor: CaseExecutor, case: Case, tile: Case | None) -> Outcome:
    """A tiled case passes on its tile's references if its outputs repeat exactly. Else it is checked in full."""
    if tile is not None and (outputs := executor.try_run_on_gpu(case)) is not None:
        tile_outputs = extract_tile_outputs(case, tile, outputs)
        if tile_outputs is not None:
            outcome = executor.compute_references(tile).classify_outputs(tile_outputs)
            if outcome.verdict not in DIVERGENCES:
                return outcome
    return executor.evaluate(case)


def _iter_chunks(batch: Batch, size: int) -> Iterator[list[tuple[int, GeneratedCase, list[int] | None]]]:
    """Each case with its index and new coverage slots, which are None if a campaign skips it.

    A chunk ends where the next case depends on the results: after an awaited case or a learning period. A case
    from a file is a chunk of its own, because it may depend on the state that the previous one leaves.
    """
    coverage, chunk = batch.coverage, []
    with closing(batch._generate_cases()) as cases:
        for index, generated in zip(batch.indices, cases):
            if coverage is not None and coverage.is_past_deadline():
                break
            is_searched = index in batch.search_indices
            new_slots = (
                [] if coverage is None else coverage.admit(index, generated.case, is_required=is_searched)
            )
            chunk.append((index, generated, new_slots))
            ends_period = (index + 1) % LEARNING_PERIOD == 0
            if generated.is_awaited or batch.file_cases is not None or len(chunk) >= size or ends_period:
                yield chunk
                chunk = []
    yield chunk


def _get_fingerprint(case: Case) -> bytes:
    nodes = [(node.domain, node.op, node.inputs, sorted(node.attributes.items())) for node in case.nodes]
    tensors = [(x.shape, x.dtype.num) for x in case.inputs.values()]
    return blake2b(repr((nodes, sorted(case.opsets.items()), tensors)).encode(), digest_size=8).digest()
