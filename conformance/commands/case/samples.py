"""Generates small candidate cases for an operator, the most readable first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

import numpy as np

from conformance.casefile.schemas import Parameter, Schema
from conformance.casefile.writer import dump_case, is_single_operator_case
from conformance.core.case import Case
from conformance.core.dtypes import BOOL, DTYPES_BY_NAME, Array, DType, is_float
from conformance.generation.cases import generate_case
from conformance.operators.registry import Operator
from conformance.sampling.choices import RandomEngine, Sampler

_SHAPES = ([2, 3], [2, 2], [1, 2, 2], [1, 2, 2, 2])
_CASE_COUNT = 60


def iter_sample_cases(
    schema: Schema, opset: int, dtype: DType | None, entry: Operator | None
) -> Iterator[Case]:
    """The schema alone suffices only if all inputs have one type and no attribute is required."""
    required = [parameter for parameter in schema.inputs if not parameter.optional]
    is_simple = (
        len({parameter.type_variable for parameter in required}) == 1 and not schema.required_attributes
    )
    if entry is not None and not is_simple:
        is_variadic = any(parameter.variadic for parameter in schema.inputs)  # prefer at least two inputs
        yield from sorted(
            _generate_cases(entry, opset, dtype), key=lambda case: is_variadic and len(case.inputs) < 2
        )
    yield from _iter_cases_from_schema(schema, opset, dtype)
    if entry is not None and is_simple:
        yield from _generate_cases(entry, opset, dtype)


def _iter_cases_from_schema(schema: Schema, opset: int, dtype: DType | None) -> Iterator[Case]:
    definition = schema.definition
    parameters = [
        *schema.inputs[: definition.min_input],
        *(each for each in schema.inputs[:1] if each.variadic),
    ]
    if not all(each.element_types for each in parameters):
        return
    # The second input, and those after it, have the first one's shape, its last dimension, [1] or [].
    shape_choices = sorted(product(range(4), repeat=2), key=sum)
    for (second, later), shape, step in product(shape_choices, _SHAPES, (1, 0.125)):
        options: list[list[int]] = [shape, shape[-1:], [1], []]
        shapes = [shape, options[second], *[options[later]] * len(parameters)]
        inputs = [
            None if each.optional else _make_ramp(each, shapes[index], dtype, index, step)
            for index, each in enumerate(parameters)
        ]
        default_values: dict[str, Any] = {
            "int": 1,
            "float": 1.0,
            "ints": [1] * max(len(shape) - 2, 1),
            "floats": [1.0],
        }
        attributes = {
            name: default_values.get(schema.attribute_types[name], "") for name in schema.required_attributes
        }
        outputs = max(definition.min_output, 1)
        yield Case.single(
            definition.name, inputs, attributes, opset=opset, domain=definition.domain, outputs=outputs
        )


def _make_ramp(
    parameter: Parameter, shape: list[int], expected: DType | None, start: int, step: float
) -> Array:
    allowed = [DTYPES_BY_NAME[name] for name in parameter.element_types]
    dtype = expected if expected is not None and expected in allowed else allowed[0]
    values = np.arange(math.prod(shape)).reshape(shape) + start + 1
    return np.asarray(values % 2 if dtype == BOOL else values * step if is_float(dtype) else values).astype(
        dtype
    )


def _generate_cases(entry: Operator, opset: int, dtype: DType | None) -> list[Case]:
    types = [each for each in entry.get_dtypes(opset) if dtype is None or each == dtype][:1]
    if not types:
        return []
    restricted, random = (
        replace(entry, uses_layers=False, explicit_opsets=[opset], explicit_dtypes=types),
        Random(0),
    )

    def choose_simple_value(options: int, sampler: Sampler) -> int:
        return sampler(RandomEngine(random)) if random.random() < 0.6 else 0

    cases = (generate_case(restricted, choose_simple_value).case for _ in range(_CASE_COUNT))
    return sorted(
        (
            replace(case, constants=frozenset(), optimize=False, repeats=1, history=(), declared_outputs={})
            for case in cases
            if case.size < 2000
        ),
        key=_get_complexity,
    )


def _get_complexity(case: Case) -> tuple[bool, int]:
    sizes = [x.size for x in case.inputs.values()] or [4]
    is_trivial = min(sizes) == 0 or max(sizes) < 4 or not is_single_operator_case(case)
    return is_trivial, len(dump_case(replace(case, declared="none")))
