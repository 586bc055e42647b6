"""Decides, in a worker, which of a campaign's cases to execute."""

import time
from dataclasses import dataclass

import numpy as np

from conformance.core.case import Case
from conformance.generation.stream import MUTATION_PERIOD
from conformance.triage.features import extract_features

_SLOT_BITS = 16
COVERAGE_SLOTS = 1 << _SLOT_BITS
_UNFILTERED_INTERVAL = 4  # one mutation period in this many is always executed, since features are incomplete
_MAX_SKIPPED_TIME_SHARE = 0.1  # for generating skipped cases; so a fast target executes most cases


@dataclass
class CoverageFilter:
    deadline: float  # on the monotonic clock
    covered: bytearray  # one slot for each hash of a pair of features
    avoided: frozenset[str | int]  # element types and opsets that the target does not run on its GPU
    _start_time: float = 0.0
    _previous_time: float = 0.0
    _skipped_seconds: float = 0.0
    _was_skipped: bool = False
    _is_filtering: bool = False

    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def admit(self, index: int, case: Case, *, is_required: bool) -> list[int] | None:
        """Returns the slots that `case` newly covers, or None to skip it.

        With `is_required`, a case that covers no new slot is admitted too.
        """
        now = time.monotonic()
        self._start_time = self._start_time or now
        self._skipped_seconds += (now - self._previous_time) * self._was_skipped
        self._previous_time, self._was_skipped = now, False
        if index % MUTATION_PERIOD == 0:
            has_time = self._skipped_seconds <= _MAX_SKIPPED_TIME_SHARE * (now - self._start_time)
            self._is_filtering = has_time and index // MUTATION_PERIOD % _UNFILTERED_INTERVAL > 0
        if case.element_type in self.avoided or case.opsets.get(case.nodes[0].domain) in self.avoided:
            return None
        new_slots = self._mark_covered(case)
        self._was_skipped = self._is_filtering and not new_slots and not is_required
        return None if self._was_skipped else new_slots

    def _mark_covered(self, case: Case) -> list[int]:
        hashes = np.fromiter((hash(feature) | 1 for feature in extract_features(case)), np.int64)
        odd_hashes = hashes.view(np.uint64)
        slots = (odd_hashes[:, None] * odd_hashes >> 64 - _SLOT_BITS).view(np.int64).ravel()
        covered = np.frombuffer(self.covered, np.bool_)
        new_slots = slots[~covered.take(slots)]
        covered[new_slots] = True
        return list(set(new_slots.tolist()))
