"""Divides a time budget among the operators, by how much new coverage each has recently gained."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from conformance.core.verdicts import DIVERGENCES, GPU_VERDICTS
from conformance.generation.constraints import UNCONSTRAINED, Constraints
from conformance.generation.stream import MUTATION_PERIOD
from conformance.sweeps.batches import MAX_SEARCH_LENGTH, Batch, Record
from conformance.sweeps.coverage import COVERAGE_SLOTS, CoverageFilter

_MIN_BATCH_SIZE = 2 * MUTATION_PERIOD
_MIN_SEARCH_LENGTH = 6 * MUTATION_PERIOD
_BATCH_SECONDS = 0.4
_REFUSALS_TO_AVOID = 4  # cases of an element type or opset that must miss the GPU before it is avoided
_FAILURES_TO_HALVE_WEIGHT = 10


@dataclass
class _Progress:
    next_index: int = 0
    search_count: int = 0  # indices assigned to Hypothesis
    seconds: float = 0.0
    running_batch_count: int = 0
    finished_count: int = 0  # indices that were executed or skipped
    novelty: float = 1.0  # moving average of the share of cases that covered a new slot
    failure_count: int = 0
    gpu_counts: Counter[str | int] = field(default_factory=Counter)  # by element type, and by opset
    refusal_counts: Counter[str | int] = field(default_factory=Counter)
    covered: bytearray = field(default_factory=lambda: bytearray(COVERAGE_SLOTS))

    @property
    def weighted_seconds(self) -> float:
        if self.gpu_counts:
            weight = (0.2 + self.novelty) / (1 + self.failure_count / _FAILURES_TO_HALVE_WEIGHT)
        else:
            weight = 0.3 / (1 + self.refusal_counts.total() / 4)
        return (self.seconds + self.running_batch_count * _BATCH_SECONDS) / weight

    @property
    def avoided(self) -> frozenset[str | int]:
        refused = (key for key, count in self.refusal_counts.items() if count >= _REFUSALS_TO_AVOID)
        return frozenset(key for key in refused if self.gpu_counts and not self.gpu_counts[key])

    @property
    def batch_size(self) -> int:
        if not self.seconds:
            return _MIN_BATCH_SIZE
        size = min(_BATCH_SECONDS * self.finished_count / self.seconds, 8 * self.finished_count)
        return max(_MIN_BATCH_SIZE, int(size) // MUTATION_PERIOD * MUTATION_PERIOD)


class Campaign:
    """`get_deadline` returns when generation must end. That moves as failures add to the time for shrinking."""

    def __init__(
        self,
        labels: Sequence[str],
        seed: int,
        get_deadline: Callable[[], float],
        max_examples: int | None,
        hypothesis_share: float,
        selection: Constraints = UNCONSTRAINED,
    ) -> None:
        self._selection = selection
        self._progress = {label: _Progress() for label in labels}
        self._seed, self._get_deadline = seed, get_deadline
        self._max_examples, self._hypothesis_share = max_examples, hypothesis_share

    def generate_batches(self) -> Iterator[Batch]:
        while time.monotonic() < (deadline := self._get_deadline()):
            unfinished = [item for item in self._progress.items() if item[1].next_index != self._max_examples]
            if not unfinished:
                return
            label, progress = min(unfinished, key=lambda item: item[1].weighted_seconds)
            start, size = progress.next_index, progress.batch_size
            search_length = min(max(size, _MIN_SEARCH_LENGTH), MAX_SEARCH_LENGTH)
            is_search = progress.search_count + search_length / 2 <= self._hypothesis_share * (
                start + search_length / 2
            )
            stop = start + (search_length if is_search else size)
            indices = range(start, min(stop, self._max_examples or stop))
            progress.next_index = indices.stop
            progress.search_count += len(indices) * is_search
            progress.running_batch_count += 1
            coverage = CoverageFilter(deadline, progress.covered, progress.avoided)
            yield Batch(
                label,
                indices,
                self._seed,
                coverage=coverage,
                search_indices=indices if is_search else range(0),
                selection=self._selection,
            )

    def add_results(self, batch: Batch, records: Sequence[Record], seconds: float) -> None:
        progress = self._progress[batch.operator]
        progress.running_batch_count -= 1
        progress.seconds += seconds
        progress.finished_count += len(batch.indices)
        for record in records:
            is_on_gpu = record.verdict in GPU_VERDICTS
            counts = progress.gpu_counts if is_on_gpu else progress.refusal_counts
            counts.update((record.element_type, record.opset))
            progress.failure_count += record.verdict in DIVERGENCES
            progress.novelty += ((is_on_gpu and bool(record.new_slots)) - progress.novelty) / 32
            for slot in record.new_slots if is_on_gpu else ():
                progress.covered[slot] = 1
