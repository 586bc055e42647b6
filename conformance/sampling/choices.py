"""The choices that determine a generated case.

A choice is a non-negative integer, and 0 is the simplest value. Its key is its label path and occurrence
number, so shrinking or mutation can change one choice while the others keep their meaning.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from typing import NamedTuple, Protocol

SEED_COUNT = 1 << 16


class Engine(Protocol):
    """The primitive distributions from which every choice is sampled."""

    def draw_boolean(self, probability: float) -> bool: ...

    def draw_index(self, count: int) -> int:
        """Returns an index below `count`, uniformly distributed."""

    def draw_weighted_index(self, cumulative_weights: Sequence[float]) -> int: ...

    def draw_seed(self) -> int:
        """Returns a seed below `SEED_COUNT`, from which NumPy fills a tensor."""


class Choice(NamedTuple):
    value: int
    option_count: int

    @property
    def is_seed(self) -> bool:
        return self.option_count == SEED_COUNT


type ChoiceKey = tuple[str, int]  # label path, occurrence number
type Choices = Mapping[ChoiceKey, Choice]  # in draw order
type Sampler = Callable[[Engine], int]  # the distribution of one choice
type Source = Callable[[int, Sampler], int]  # returns a choice's value, given its option count and sampler


class RandomEngine:
    """The seeded sampler's engine."""

    def __init__(self, random: Random) -> None:
        self._random = random.random

    def draw_boolean(self, probability: float) -> bool:
        return self._random() < probability

    def draw_index(self, count: int) -> int:
        return int(self._random() * count)

    def draw_weighted_index(self, cumulative_weights: Sequence[float]) -> int:
        return bisect(cumulative_weights, self._random() * cumulative_weights[-1])

    def draw_seed(self) -> int:
        return int(self._random() * SEED_COUNT)


def choose_simplest(option_count: int, sampler: Sampler) -> int:
    return 0


def make_engine_source(engine: Engine) -> Source:
    return lambda option_count, sampler: sampler(engine)


def make_sampler_source(random: Random) -> Source:
    return make_engine_source(RandomEngine(random))


def make_replay_source(values: Iterable[int]) -> Source:
    """Returns a source that repeats recorded choice values in draw order."""
    remaining = iter(values)
    return lambda option_count, sampler: next(remaining)


class Chooser:
    """Takes each choice from `overrides` if its key is there, else from `source`, and records it."""

    def __init__(self, source: Source, overrides: Choices | None = None) -> None:
        self.choices: dict[ChoiceKey, Choice] = {}
        self._source = source
        self._overrides = overrides or {}
        self._occurrences: dict[str, int] = {}

    def choose(self, label: str, option_count: int, sampler: Sampler) -> int:
        occurrence = self._occurrences[label] = self._occurrences.get(label, -1) + 1
        if option_count <= 1:
            return 0
        key = label, occurrence
        override = self._overrides.get(key)
        value = self._source(option_count, sampler) if override is None else override.value
        value = min(int(value), option_count - 1)
        self.choices[key] = Choice(value, option_count)
        return value
