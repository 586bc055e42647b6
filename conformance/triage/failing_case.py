"""What a case source hands to triage, and the reproducer that triage makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from conformance.core.case import Case
from conformance.core.outcome import Outcome
from conformance.generation.cases import GENERATOR_KEY
from conformance.operators.registry import Operator
from conformance.sampling.choices import Choices


@dataclass(frozen=True)
class TracedCase:
    """A case with the generator and choices that produced it, if there are any."""

    case: Case
    entry: Operator | None = None
    choices: Choices = field(default_factory=dict)

    @property
    def is_specification_case(self) -> bool:
        """False for a case from a file, and for a model layer, whose sizes stay realistic whatever its choices are."""
        generator = self.choices.get(GENERATOR_KEY)
        return self.entry is not None and (generator is None or generator.value == 0)


@dataclass(frozen=True)
class FailingCase:
    """`load_history` returns the cases that the same worker had run before this one."""

    case: Case
    outcome: Outcome
    entry: Operator | None = None
    choices: Choices = field(default_factory=dict)
    load_history: Callable[[], Sequence[TracedCase]] = list

    @property
    def traced(self) -> TracedCase:
        return TracedCase(self.case, self.entry, self.choices)


@dataclass(frozen=True)
class Reproducer:
    case: Case
    outcome: Outcome
    confirmed: bool | None  # whether it failed again in a fresh context; None if it was not rerun
    generated: TracedCase | None = None  # the smallest failing case that its generator produced
    trials: Sequence[tuple[Case, Outcome]] = ()  # what shrinking executed

    @property
    def is_standalone(self) -> bool:
        return bool(self.confirmed) and not self.case.history
