"""The runs of a timed session."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.models.baseline import Baseline
from conformance.models.end_to_end import SessionResult
from conformance.models.reference import ReferenceRun
from conformance.workarounds.candidates import repeat_runs

_MIN_REPEATS, _MAX_REPEATS, _TIMING_SECONDS = 3, 30, 3.0


@dataclass(frozen=True)
class Schedule:
    """`cycle` is repeated after `warmup`. A decoder's cycle is its prompt and its steps."""

    warmup: Sequence[ReferenceRun]
    cycle: Sequence[ReferenceRun]

    @classmethod
    def from_baseline(cls, baseline: Baseline) -> "Schedule":
        references = baseline.references[:-1]  # without the repeat of the first
        first_step = next((index for index, each in enumerate(references) if each.run.feedback), None)
        return (
            cls(references, references[first_step - 1 :])
            if first_step
            else cls(references[:1], references[:1])
        )

    def iter_runs(self, max_repeats: int = _MAX_REPEATS) -> Iterator[ReferenceRun]:
        yield from self.warmup
        yield from repeat_runs(self.cycle, _MIN_REPEATS, max_repeats, _TIMING_SECONDS)

    def summarize(self, session: SessionResult) -> tuple[float, float, float, float | None]:
        """The milliseconds of the load, the first run and the cycle's first run; and a decoder's tokens a second."""
        seconds, period = session.run_seconds[len(self.warmup) :], len(self.cycle)
        step_seconds = [each for index, each in enumerate(seconds) if index % period]
        times = session.load_seconds, session.run_seconds[0], statistics.median(seconds[::period])
        load_ms, first_run_ms, median_ms = (max(round(1000 * each, 3), 0.001) for each in times)
        return (
            load_ms,
            first_run_ms,
            median_ms,
            round(1 / statistics.median(step_seconds), 3) if step_seconds else None,
        )
