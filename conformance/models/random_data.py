"""Replaces a case's weights and inputs with seeded random data on which it still fails."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.core.case import Case
from conformance.core.dtypes import BOOL, INT32, INT64, Array, get_integer_range, is_float
from conformance.core.tensor_specs import TensorSpec
from conformance.models.steps import Step, collect_inputs
from conformance.models.tensors import Origin, Tensor

_MAX_PARAMETER_SIZE = 16
# By operator, the inputs of other types than int64 that set a shape, and so cannot be random.
_PARAMETER_POSITIONS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (1,)}
_INT32_PARAMETER_OPERATORS = frozenset({"Slice", "CumSum", "Pad"})
# Sequence lengths, which must agree with the shapes even where they are computed from a mask.
_LENGTH_POSITIONS = {"GroupQueryAttention": (5, 6), "LSTM": (4,), "GRU": (4,), "RNN": (4,)}
_VARIANT_COUNT = 6


def list_data_names(steps: Sequence[Step], case: Case) -> list[str]:
    """The inputs of `make_case(steps)` other than shapes, axes and the like, which are as public as attributes."""
    inputs = collect_inputs(steps)
    parameter_keys = {
        key
        for step in steps
        for position, key in enumerate(step.node.inputs)
        if key in inputs and _is_parameter(step.node.op, position, inputs[key])
    }
    return [
        name
        for name, (key, tensor) in zip(case.inputs, inputs.items())
        if key not in parameter_keys and tensor.size
    ]


def _is_parameter(op: str, position: int, tensor: Tensor) -> bool:
    if tensor.size > _MAX_PARAMETER_SIZE or tensor.origin == Origin.DATA:
        return position in _LENGTH_POSITIONS.get(op, ())
    is_int32_parameter = tensor.origin == Origin.SHAPE or (position > 0 and op in _INT32_PARAMETER_OPERATORS)
    positions = (*_PARAMETER_POSITIONS.get(op, ()), *_LENGTH_POSITIONS.get(op, ()))
    return tensor.dtype == INT64 or (tensor.dtype == INT32 and is_int32_parameter) or position in positions


def iter_random_variants(case: Case, names: Collection[str]) -> Iterator[Case]:
    """`case` with random values for `names`: first in a default range, then in the range of the real values."""
    bounds = {name: _compute_bounds(case.inputs[name]) for name in names}
    for variant in range(_VARIANT_COUNT):
        specs = {
            name: _make_spec(case.inputs[name], *bounds[name], variant, position)
            for position, name in enumerate(names)
        }
        arrays = {
            name: spec.make_tensor(case.inputs[name].shape, case.inputs[name].dtype)
            for name, spec in specs.items()
        }
        yield replace(
            case, inputs={**case.inputs, **arrays}, tensor_specs={**case.tensor_specs, **specs}, expected={}
        )


def randomize_inputs(
    case: Case, names: Sequence[str], is_failing: Callable[[Case], bool]
) -> tuple[Case, list[str]]:
    """Replaces as many of `names` as the failure allows. Also returns the names that keep their real values."""
    if variant := next(filter(is_failing, iter_random_variants(case, names)), None):
        return variant, []
    real_names: list[str] = []
    for name in names:
        variant = (
            next(filter(is_failing, iter_random_variants(case, [name])), None) if len(names) > 1 else None
        )
        case, real_names = (variant, real_names) if variant else (case, [*real_names, name])
    return case, real_names


def _compute_bounds(array: Array) -> tuple[float, float]:
    values = array[np.isfinite(array)] if is_float(array.dtype) else array
    values = values.astype(np.int8) if values.dtype.kind == "V" else values
    return (float(values.min()), float(values.max())) if values.size else (0, 0)


def _make_spec(array: Array, minimum: float, maximum: float, variant: int, position: int) -> TensorSpec:
    """It reveals only the first digit of the real values' bounds."""
    seed, dtype = variant * 100 + position, array.dtype
    if is_float(dtype):
        if variant == 0:
            return TensorSpec("uniform", 0.5, 2, seed) if minimum >= 0 else TensorSpec("normal", -3, 3, seed)
        limit = float(np.finfo(dtype).max)
        low, high = (
            max(_round_to_digit(minimum, math.floor), -limit),
            min(_round_to_digit(maximum, math.ceil), limit),
        )
        return TensorSpec("normal" if variant % 2 else "uniform", low, high, seed)
    if dtype == BOOL or dtype.itemsize == 1:
        return TensorSpec("integers", *get_integer_range(dtype), seed)
    # They may be indices, so they stay within the real bounds.
    low, high = (int(_round_to_digit(bound, math.trunc)) for bound in (min(minimum, 0), max(maximum, 0)))
    return TensorSpec("ramp" if variant == 1 and high - low < 2**31 else "integers", low, high, seed)


def _round_to_digit(value: float, round_value: Callable[[float], int]) -> float:
    exponent = math.floor(math.log10(abs(value))) if value else 0
    return float(f"{round_value(value / 10.0**exponent)}e{exponent}")
