"""Makes a generator's choices with Hypothesis."""

from bisect import bisect, bisect_left
from collections.abc import Callable, Sequence
from zlib import crc32

from hypothesis import HealthCheck, Phase, Verbosity, settings

from conformance.sampling.choices import SEED_COUNT

_CASE_SEED_COUNT = 1 << 10


def make_settings(max_examples: int, *phases: Phase) -> settings:
    """Returns settings that do not depend on the user's Hypothesis profile or on a clock, and write no file."""
    return settings(
        settings.get_profile("default"),
        max_examples=max_examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        print_blob=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )


class HypothesisEngine:
    """Draws an index by bisecting the options at half of their weight, with one weighted boolean for each step.

    That keeps the generator's distribution, and index 0 is the simplest for Hypothesis too. `st.integers` has no
    weights, and mixes in constants from the imported modules, which differ between workers.

    Tensor seeds derive from `salt` and one drawn index, so a small change of structure keeps the values.
    """

    def __init__(self, draw_boolean: Callable[[float], bool], salt: str = "") -> None:
        self._draw_boolean = draw_boolean
        self.booleans: list[bool] = []  # those drawn so far
        self._seed = crc32(f"{salt} {self.draw_index(_CASE_SEED_COUNT)}".encode())

    def draw_boolean(self, probability: float) -> bool:
        self.booleans.append(value := self._draw_boolean(min(max(probability, 0.0), 1.0)))
        return value

    def draw_index(self, count: int) -> int:
        return self.draw_weighted_index(range(1, count + 1))

    def draw_weighted_index(self, cumulative_weights: Sequence[float]) -> int:
        low, high = 0, bisect_left(cumulative_weights, cumulative_weights[-1])
        while low < high:
            start, end = cumulative_weights[low - 1] if low else 0, cumulative_weights[high]
            middle = max(bisect(cumulative_weights, (start + end) / 2, low, high) - 1, low)
            if self.draw_boolean((end - cumulative_weights[middle]) / (end - start) if end > start else 0):
                low = middle + 1
            else:
                high = middle
        return low

    def draw_seed(self) -> int:
        self._seed = crc32(self._seed.to_bytes(4))
        return self._seed % SEED_COUNT
