"""Variants of a case for experiments: through its generator's choices if it has any, else by editing it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from typing import Any

import numpy as np

from conformance.casefile.validity import validate_case
from conformance.core.case import Case, Node
from conformance.core.dtypes import FLOAT16, FLOAT32, INT8, INT64, UINT8, get_integer_range
from conformance.core.tensor_specs import TensorSpec
from conformance.generation.cases import GENERATOR_KEY, SCALE_KEY, generate_case
from conformance.operators import interpreter
from conformance.operators.registry import Operator
from conformance.sampling.choices import SEED_COUNT, Choices, make_sampler_source
from conformance.sampling.draw import Scale
from conformance.triage.failing_case import TracedCase
from conformance.triage.quantities import fill_default_attributes
from conformance.triage.shrink_structure import (
    MAX_PARAMETER_SIZE,
    remove_inputs,
    replace_inputs,
    replace_node,
    resize_axes,
    substitute_size,
)

type _Edit = Callable[[], Case]

_REDRAW_SHARES = (0.1, 0.25, 0.5)
_SWEEP_OFFSETS = (1, -1, 2, 3, 4, -2, 6, 8, 9, 12, -3, 5)
_FLOAT_FACTORS = (0.01, 0.5, 2, 100)  # by which an edit scales a float attribute
_MAX_EDIT_COUNT = 3
_CHOICE_CHANGE_SHARE = 0.7  # of single changes; the others are edits
_VALUE_REDRAW_COUNT, _VALUE_REDRAW_SHARE = 5, 0.7
_VALUE_RANGES = ((-3, 3), (-1, 1), (0.25, 4), (-8, 0))
_INTEGER_BOUNDS = (2**15 - 1, 2**16, 2**24, 2**31 - 1, 2**31, 2**32)
_MAGNITUDES = (3, 30, 150, 3e3, 3e4, 1e6, 1e12)


def draw_fresh_case(entry: Operator, random: Random, overrides: Choices | None = None) -> TracedCase:
    scale = overrides[SCALE_KEY].value if overrides and SCALE_KEY in overrides else Scale.SMALL
    source, origin = make_sampler_source(random), f"experiment on {entry.label}"
    generated = generate_case(entry, source, overrides, origin, Scale(max(scale, Scale.TILED)))
    return TracedCase(generated.case, entry, generated.choices)


def iter_single_changes(base: TracedCase, random: Random) -> Iterator[TracedCase]:
    """Yields valid cases that differ from `base` in one choice or edit. Each choice is varied before any repeats."""
    yield from (TracedCase(case) for edit in _iter_magnitude_edits(base.case) if (case := apply_edit(edit)))
    if base.entry is None:
        edits = list(_iter_edits(base.case))
        random.shuffle(edits)
        edits[:0] = [partial(_redraw_values, base.case, random)] * _VALUE_REDRAW_COUNT
        yield from (TracedCase(case) for edit in edits if (case := apply_edit(edit)))
        return
    yield from (TracedCase(case) for edit in _iter_setting_edits(base.case) if (case := apply_edit(edit)))
    keys = [key for key, choice in base.choices.items() if not choice.is_seed and key != SCALE_KEY]
    random.shuffle(keys)
    for offset in (1, -1, 2, 3):
        for key in keys:
            choice = base.choices[key]
            if 0 <= choice.value + offset < choice.option_count:
                changed = choice._replace(value=choice.value + offset)
                yield draw_fresh_case(base.entry, random, {**base.choices, key: changed})


def iter_explicit_defaults(case: Case) -> Iterator[TracedCase]:
    """Shrinking removes attributes, so without this case their absence looks like a condition."""
    nodes = tuple(fill_default_attributes(case, node) for node in case.nodes)
    if explicit := apply_edit(partial(replace, case, nodes=nodes)):
        yield TracedCase(explicit)


def iter_dimension_sweep(case: Case) -> Iterator[TracedCase]:
    """Yields a shrunk `case` with other sizes of each dimension above 1, which the failure evidently needs.

    Consecutive sizes tell a threshold from a divisor. A parameter that equals the dimension, such as an output
    size, stays in one variant and follows it in another.
    """
    sizes = sorted({size for x in case.inputs.values() for size in x.shape if size > 1}, reverse=True)
    for offset, size in product(_SWEEP_OFFSETS, sizes):
        if (new_size := size + offset) > 1:
            inputs = {name: substitute_size(x, size, new_size) for name, x in case.inputs.items()}
            bases = [case]
            if any(inputs[name] is not x for name, x in case.inputs.items()):
                bases.append(replace_inputs(case, inputs))
            for base in bases:
                if changed := _resize_equal_axes(base, size, new_size):
                    yield TracedCase(changed)


def _resize_equal_axes(case: Case, size: int, new_size: int) -> Case | None:
    """The length of an integer vector, such as a shape, may equal `size` by chance. Then it stays."""
    axes = [(name, axis) for name, x in case.inputs.items() for axis, n in enumerate(x.shape) if n == size]
    if changed := apply_edit(partial(resize_axes, case, axes, new_size)):
        return changed
    vectors = {name for name, x in case.inputs.items() if x.dtype == INT64 and x.ndim == 1}
    data_axes = [(name, axis) for name, axis in axes if name not in vectors]
    if 0 < len(data_axes) < len(axes):
        return apply_edit(partial(resize_axes, case, data_axes, new_size))
    return None


def draw_variant(base: TracedCase, random: Random) -> TracedCase | None:
    """Redraws the seeds and some choices of `base`, or applies a few edits. None if that gives no valid case."""
    if base.entry is not None:
        share = random.choice(_REDRAW_SHARES)
        kept = {key: c for key, c in base.choices.items() if not c.is_seed and random.random() >= share}
        return draw_fresh_case(base.entry, random, kept)
    case = base.case
    for _ in range(random.randint(1, _MAX_EDIT_COUNT)):
        case = apply_edit(random.choice(list(_iter_edits(case)))) or case
    if random.random() < _VALUE_REDRAW_SHARE:
        case = apply_edit(partial(_redraw_values, case, random)) or case
    return None if case is base.case else TracedCase(case)


def draw_single_change(base: TracedCase, random: Random) -> TracedCase | None:
    """Changes one choice of `base` or applies one edit, and keeps its values, on which the failure may depend.

    An edit may violate the operator's definition. Few are selected, so the caller checks only those, with `is_defined`.
    """
    keys = [key for key, choice in base.choices.items() if not choice.is_seed and key != GENERATOR_KEY]
    if base.entry is not None and keys and random.random() < _CHOICE_CHANGE_SHARE:
        changed_key = random.choice(keys)
        return draw_fresh_case(
            base.entry, random, {k: c for k, c in base.choices.items() if k != changed_key}
        )
    case = apply_edit(random.choice(list(_iter_edits(base.case))), evaluate=False)
    return None if case is None else TracedCase(case)


def iter_edited_cases(case: Case) -> Iterator[Case]:
    """Yields every single edit, those of settings and attributes first. `is_defined` may reject one."""
    return filter(None, (apply_edit(edit, evaluate=False) for edit in _iter_edits(case)))


def is_defined(case: Case) -> bool:
    with suppress(Exception):  # a definition raises whatever NumPy does on invalid arguments
        interpreter.evaluate_case(case)
        return True
    return False


def apply_edit(edit: _Edit, *, evaluate: bool = True) -> Case | None:
    """Returns None if the edited case is not valid."""
    with suppress(Exception):
        case = replace(edit(), expected={})
        if not validate_case(case) and (not evaluate or is_defined(case)):
            return case
    return None


def _iter_setting_edits(case: Case) -> Iterator[_Edit]:
    yield partial(replace, case, optimize=not case.optimize)
    yield partial(replace, case, declared="none" if case.declared == "static" else "static")
    if case.constants:
        yield partial(replace, case, constants=frozenset())


def _iter_magnitude_edits(case: Case) -> Iterator[_Edit]:
    """Lowers a large integer parameter, and scales down a large first input, to find where the bug begins."""
    for name, parameter in list(case.inputs.items())[1:]:
        if parameter.dtype == INT64 and parameter.size <= MAX_PARAMETER_SIZE:
            for bound in _INTEGER_BOUNDS:
                if not np.array_equal(clipped := np.clip(parameter, -bound, bound), parameter):
                    yield partial(_set_input, case, name, clipped)
    name, tensor = next(iter(case.inputs.items()), ("", None))
    if tensor is None or tensor.dtype not in (FLOAT16, FLOAT32):
        return
    peak = float(np.abs(tensor).max(initial=0))
    for magnitude in (each for each in _MAGNITUDES if _MAGNITUDES[1] < peak < np.inf and 2 * each < peak):
        scaled = np.asarray(tensor.astype(np.float64) * (magnitude / peak), tensor.dtype)
        yield partial(replace_inputs, case, {**case.inputs, name: scaled})


def _iter_edits(case: Case) -> Iterator[_Edit]:
    yield from _iter_setting_edits(case)
    yield partial(_swap_float_dtypes, case)
    for node in case.nodes:
        yield partial(remove_inputs, case, node, len(node.inputs) - 1, len(node.inputs))
        for name, value in node.attributes.items():
            for changed in (None, *_iter_adjacent_values(value)):
                yield partial(_set_attribute, case, node, name, changed)
    for name, tensor in case.inputs.items():
        if tensor.dtype == INT64 and tensor.ndim <= 1 and tensor.size <= MAX_PARAMETER_SIZE:
            for changed in _iter_adjacent_values(tensor.tolist()):
                yield partial(_set_input, case, name, changed)
    axes = [
        (name, axis, size) for name, x in case.inputs.items() for axis, size in enumerate(x.shape) if size
    ]
    for size in sorted({size for _, _, size in axes}):
        equal = [(name, axis) for name, axis, length in axes if length == size]
        # Coupled dimensions are equal, or at the same position of two tensors.
        groups = {(member,) for member in equal} | {tuple(equal)}
        groups |= {(a, b) for a in equal[:8] for b in equal[:8] if a[0] < b[0]}
        for group in sorted(groups):
            for new_size in sorted({size - 1, size + 1, size + 2, 2 * size, size // 2} - {0, size}):
                yield partial(resize_axes, case, group, new_size)


def _iter_adjacent_values(value: Any) -> Iterator[Any]:
    if isinstance(value, int):
        yield from sorted({value - 1, value + 1, -value, 1} - {value})
    elif isinstance(value, float) and value:
        yield from (float(f"{value * factor:.6g}") for factor in _FLOAT_FACTORS)
    elif isinstance(value, list) and len(value) <= MAX_PARAMETER_SIZE:
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in _iter_adjacent_values(item))


def _redraw_values(case: Case, random: Random) -> Case:
    """Without this, all failing variants share the reproducer's values, which then look like a condition."""
    inputs = dict(case.inputs)
    for name, tensor in case.inputs.items():
        if tensor.dtype in (FLOAT16, FLOAT32, INT8, UINT8) and random.random() < _VALUE_REDRAW_SHARE:
            is_quantized = tensor.itemsize == 1
            low, high = get_integer_range(tensor.dtype) if is_quantized else random.choice(_VALUE_RANGES)
            spec = TensorSpec("uniform", low, high, random.randrange(SEED_COUNT))
            inputs[name] = spec.make_tensor(tensor.shape, tensor.dtype)
    return replace_inputs(case, inputs)


def _set_attribute(case: Case, node: Node, name: str, value: Any) -> Case:
    attributes = {key: item for key, item in {**node.attributes, name: value}.items() if item is not None}
    return replace_node(case, node, replace(node, attributes=attributes))


def _set_input(case: Case, name: str, value: Any) -> Case:
    return replace_inputs(case, {**case.inputs, name: np.array(value, INT64)})


def _swap_float_dtypes(case: Case) -> Case:
    swapped = {FLOAT32: FLOAT16, FLOAT16: FLOAT32}
    with np.errstate(over="raise"):
        inputs = {
            name: x.astype(swapped[x.dtype]) if x.dtype in swapped else x for name, x in case.inputs.items()
        }
    return replace_inputs(case, inputs)
