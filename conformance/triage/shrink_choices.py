"""Shrinks a generated case through its choices, so that every candidate is valid.

Hypothesis's shrinker needs more trials and more crashes; `benchmarks/shrinking.py` compares the two.
"""

from collections.abc import Callable, Iterator, Sequence

from conformance.core.case import Case
from conformance.generation.cases import GeneratedCase, generate_case
from conformance.operators.registry import Operator
from conformance.sampling.choices import SEED_COUNT, Choice, ChoiceKey, Choices, choose_simplest
from conformance.triage.failing_case import TracedCase

_SEED_ATTEMPTS = 3


class ChoiceShrinker:
    def __init__(self, entry: Operator, start: TracedCase, fails: Callable[[Case], bool]) -> None:
        self._entry, self.best, self._fails = entry, start, fails

    def shrink(self, is_exhausted: Callable[[], bool]) -> TracedCase:
        previous = None
        while previous is not self.best and not is_exhausted():
            previous = self.best
            self._reset_keys(self._list_nonzero_keys())
            for step in (self._drop_iterations, self._lower_together, self._lower_each):
                if not is_exhausted():
                    step()
        return self.best

    def _list_nonzero_keys(self) -> list[ChoiceKey]:
        return [key for key, choice in self.best.choices.items() if choice.value]

    def _try_choices(self, choices: Choices) -> bool:
        """A smaller tensor may lack the values that trigger the fault, so other seeds are tried too."""
        seeds = [key for key, choice in choices.items() if choice.is_seed and choice.value]
        for attempt in range(_SEED_ATTEMPTS if seeds and self.best.case.size > 16 else 1):
            reseeded = {key: Choice((choices[key].value + attempt) % SEED_COUNT, SEED_COUNT) for key in seeds}
            candidate = generate_case(
                self._entry, choose_simplest, {**choices, **reseeded}, self.best.case.origin
            )
            if get_complexity(candidate) >= get_complexity(self.best):
                return False
            if self._fails(candidate.case):
                self.best = TracedCase(candidate.case, self._entry, candidate.choices)
                return True
            if candidate.case.size * 2 > self.best.case.size:
                break
        return False

    def _try_value(self, keys: Sequence[ChoiceKey], value: int) -> bool:
        choices = self.best.choices
        return self._try_choices({**choices, **{key: choices[key]._replace(value=value) for key in keys}})

    def _reset_keys(self, keys: Sequence[ChoiceKey]) -> None:
        """Sets all `keys` to 0 if the case still fails, else each half in turn."""
        keys = [key for key in keys if key in self._list_nonzero_keys()]
        if keys and not self._try_value(keys, 0) and len(keys) > 1:
            self._reset_keys(keys[: len(keys) // 2])
            self._reset_keys(keys[len(keys) // 2 :])

    def _lower_each(self) -> None:
        for key in self._list_nonzero_keys():
            choice = self.best.choices.get(key)
            if choice is None or choice.is_seed:
                continue
            low = 0  # the highest value that is known not to fail
            for value in (1, 2, 3):
                if value < choice.value and not self._try_value([key], value):
                    low = value
                else:
                    break
            while key in self.best.choices and (high := self.best.choices[key].value) > low + 1:
                middle = (low + high) // 2
                if not self._try_value([key], middle) or self.best.choices.get(key, choice).value >= high:
                    low = middle

    def _lower_together(self) -> None:
        """Halves the choices that share a label, for dimensions that must stay equal or ordered."""
        for label in dict.fromkeys(label for label, _ in self._list_nonzero_keys()):
            while len(keys := [key for key in self._list_nonzero_keys() if key[0] == label]) > 1:
                choices = self.best.choices
                lowered = {s: choices[s]._replace(value=choices[s].value // 2) for s in keys}
                if choices[keys[0]].is_seed or not self._try_choices({**choices, **lowered}):
                    break

    def _drop_iterations(self) -> None:
        """Lowers a loop count and removes an early iteration of that loop, instead of the last."""
        for key in self._list_nonzero_keys():
            while key in self._list_nonzero_keys() and any(
                map(self._try_choices, self._iter_without_one_iteration(key))
            ):
                pass

    def _iter_without_one_iteration(self, count_key: ChoiceKey) -> Iterator[Choices]:
        choices = self.best.choices
        lowered = {**choices, count_key: choices[count_key]._replace(value=choices[count_key].value - 1)}
        kept = generate_case(self._entry, choose_simplest, lowered).choices
        shortened = {label for label, occurrence in choices if occurrence and (label, occurrence) not in kept}
        for dropped in range(
            min(max((occurrence for label, occurrence in choices if label in shortened), default=0), 8)
        ):
            yield {
                (label, occurrence - (label in shortened and occurrence > dropped)): choice
                for (label, occurrence), choice in lowered.items()
                if label not in shortened or occurrence != dropped
            }


def get_complexity(generated: GeneratedCase | TracedCase) -> tuple[int, ...]:
    """Every accepted step lowers this. A dimension of 0 counts as 1, so that the others still matter."""
    case, values = generated.case, [choice.value for choice in generated.choices.values()]
    element_count = sum(_count_elements(x.shape) for x in case.inputs.values())
    return len(case.nodes), element_count, sum(map(bool, values)), sum(values)


def _count_elements(shape: Sequence[int]) -> int:
    return max(shape[0], 1) * _count_elements(shape[1:]) if shape else 1
