"""The seeded sampler's cases. Each depends only on the seed, the operator, its index and the constraints."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random

from conformance.generation.cases import (
    DTYPE_KEY,
    GENERATOR_KEY,
    OPSET_KEY,
    SCALE_KEY,
    GeneratedCase,
    generate_case,
)
from conformance.generation.constraints import Constraints, ConstraintSource, get_no_constraints
from conformance.generation.exports import DYNAMIC_CHOICES, FUSIBLE_CHOICES, HISTORY_CHOICES
from conformance.operators.registry import Operator
from conformance.sampling.choices import Choice, Choices, make_sampler_source
from conformance.sampling.draw import Scale

# The last case of each period is a mutation of the one before it, to expose stale shader caches.
MUTATION_PERIOD = 4
# Each operator's case past 4 million elements. A default run has at least 75 sampler cases an operator.
HUGE_CASE_INDEX = 48
_FIRST_RANDOM_HUGE_INDEX = 100
MAX_REFUSED_ATTEMPTS = 20  # after so many draws, a case with a refused feature is accepted

_MAX_GUIDED_ATTEMPTS = 8  # after so many draws that the user did not select, a case is drawn freely
_SELECTION_SAMPLE_SIZE = 40
# The operator's most common layers take these in turn.
_EXPORT_SCHEDULE = (DYNAMIC_CHOICES, HISTORY_CHOICES | DYNAMIC_CHOICES, HISTORY_CHOICES) * 3


def is_mutated_case(index: int) -> bool:
    return index % MUTATION_PERIOD == MUTATION_PERIOD - 1


def format_origin(entry: Operator, seed: int, index: int) -> str:
    return f"generated {entry.label} #{index}, seed {seed}"


def generate_cases(
    entry: Operator,
    seed: int,
    indices: Iterable[int],
    get_constraints: ConstraintSource = get_no_constraints,
) -> Iterator[GeneratedCase]:
    """`get_constraints(index)` is called just before that case is drawn. `can_select` must hold of its result."""
    previous_index, generated = -1, None
    for index in indices:
        random, constraints = Random(f"{seed} {entry.label} {index}"), get_constraints(index)
        draw_overrides: Callable[[], Choices] = partial(_get_scheduled_choices, entry, index, constraints)
        if is_mutated_case(index):
            if generated is None or previous_index != index - 1:
                generated = next(generate_cases(entry, seed, [index - 1], get_constraints))
            if generated.scale < Scale.LARGE:  # a larger parent is too costly to repeat
                draw_overrides = partial(_mutate_choices, generated.choices, random)
        origin = format_origin(entry, seed, index)
        max_scale = (
            Scale.HUGE if index == HUGE_CASE_INDEX or index >= _FIRST_RANDOM_HUGE_INDEX else Scale.LARGE
        )
        generated = _sample_case(entry, random, draw_overrides, origin, max_scale, constraints)
        previous_index = index
        yield generated


def can_select(entry: Operator, constraints: Constraints) -> bool:
    """Returns whether the operator's generators draw the selected types and opsets often enough to search them."""
    if constraints.opsets and constraints.opsets.isdisjoint(entry.model_opsets):
        return False
    if not constraints.element_types:
        return True
    source = make_sampler_source(Random(entry.label))
    cases = (
        generate_case(entry, source, max_scale=Scale.SMALL, constraints=constraints).case
        for _ in range(_SELECTION_SAMPLE_SIZE)
    )
    selected = filter(constraints.is_selected, cases)
    return all(next(selected, None) for _ in range(2))


def _sample_case(
    entry: Operator,
    random: Random,
    draw_overrides: Callable[[], Choices],
    origin: str,
    max_scale: Scale,
    constraints: Constraints,
) -> GeneratedCase:
    source, unselected_count, refused_count = make_sampler_source(random), 0, 0
    while True:
        overrides = draw_overrides() if unselected_count < _MAX_GUIDED_ATTEMPTS else None
        generated = generate_case(entry, source, overrides, origin, max_scale, constraints)
        is_huge = generated.scale == Scale.HUGE  # too costly to draw again and again
        if not constraints.is_selected(generated.case):
            unselected_count += _MAX_GUIDED_ATTEMPTS // 2 if is_huge else 1
        elif refused_count < MAX_REFUSED_ATTEMPTS and constraints.is_refused(generated.case, entry.label):
            refused_count += MAX_REFUSED_ATTEMPTS // 4 if is_huge else 1
        else:
            return generated


def _get_scheduled_choices(entry: Operator, index: int, constraints: Constraints) -> Choices:
    """Fixes some choices of the first cases, which also get the most widely supported dtype and opset.

    Two cases of each period take the next slot: one for each layer, then those of `_EXPORT_SCHEDULE`.
    """
    period, offset = divmod(index, MUTATION_PERIOD)
    slot, layer_count = 2 * period + offset - 1, len(entry.layers)
    values: dict[str, int]
    if index == HUGE_CASE_INDEX:
        generator = next((i for i, layer in enumerate(entry.layers, 1) if layer.huge), 0)
        values = {GENERATOR_KEY[0]: generator, SCALE_KEY[0]: Scale.HUGE}
    elif offset not in (1, 2) or not layer_count or slot >= layer_count + len(_EXPORT_SCHEDULE):
        return {}
    elif slot < layer_count:
        values = {GENERATOR_KEY[0]: slot + 1, **FUSIBLE_CHOICES}
        values |= {SCALE_KEY[0]: Scale.LARGE} if entry.layers[slot].is_large else {}
    else:
        common_count = sum(layer.weight == entry.layers[0].weight for layer in entry.layers)
        values = {
            GENERATOR_KEY[0]: 1 + slot % common_count,
            SCALE_KEY[0]: Scale.SMALL,
            **_EXPORT_SCHEDULE[slot - layer_count],
        }
    values |= {OPSET_KEY[0]: 0} if not constraints.opsets else {}
    values |= {DTYPE_KEY[0]: 0} if not constraints.element_types else {}
    return {(label, 0): Choice(value, value + 1) for label, value in values.items()}


def _mutate_choices(choices: Choices, random: Random) -> Choices:
    """Changes one of `choices`, and drops their seeds."""
    overrides = {key: choice for key, choice in choices.items() if not choice.is_seed}
    if keys := [key for key in overrides if key not in (GENERATOR_KEY, SCALE_KEY)]:
        value, option_count = overrides[key := random.choice(keys)]
        overrides[key] = Choice(
            (value + random.randrange(1, min(option_count, 5))) % option_count, option_count
        )
    return overrides
