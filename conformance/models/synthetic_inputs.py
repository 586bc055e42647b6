"""Generates small, valid inputs from a model's declarations and the names that exporters commonly use."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from conformance.core.dtypes import BOOL, Array, DType, is_float
from conformance.core.errors import UserError
from conformance.models.graph import Declaration, Model

MAX_INPUT_ELEMENTS = 1 << 28
# The float distributions after the first, a normal one, are for models whose reference is not finite on it.
_UNIFORM_RANGES = ((0.1, 0.9), (1.1, 2.0), (-0.9, -0.1))
DISTRIBUTION_COUNT = 1 + len(_UNIFORM_RANGES)
_DEFAULT_VOCABULARY_SIZE = 100
_VALUE_PRESERVING_OPERATORS = frozenset({"Cast", "Reshape", "Identity", "Flatten", "Squeeze", "Unsqueeze"})
_TOTAL_LENGTH = re.compile(r"total|past.*\+|\+.*past")


class Axis(Enum):
    """The role of a dynamic dimension."""

    BATCH = auto()
    SEQUENCE = auto()
    PAST = auto()
    TOTAL = auto()
    HEAD = auto()
    CHANNEL = auto()
    SPATIAL = auto()
    SAMPLE = auto()


@dataclass(frozen=True)
class Sizes:
    """The sizes of the dynamic dimensions, by role."""

    batch: int = 1
    sequence: int = 8
    past: int = 0
    head: int = 64
    is_second_shape: bool = False  # selects other image and audio sizes


def is_cache(declaration: Declaration) -> bool:
    return (
        re.search("past|cache", declaration.name.lower()) is not None
        and len(declaration.dimensions or ()) >= 3
    )


def classify_axis(declaration: Declaration, axis: int) -> Axis:
    symbols = [str(each).lower() for each in declaration.dimensions or ()]
    name, symbol, rank = declaration.name.lower(), symbols[axis], len(symbols)
    if "batch" in symbol or (axis == 0 and rank > 1 and not re.search("seq|len|time", symbol)):
        return Axis.BATCH
    if is_cache(declaration):
        length_axes = [index for index, each in enumerate(symbols) if re.search("past|seq|len", each)]
        return Axis.PAST if axis in (length_axes or [rank - 2]) else Axis.HEAD
    if _TOTAL_LENGTH.search(symbol) or ("mask" in name and "encoder" not in name and axis == rank - 1):
        return Axis.TOTAL
    if "past" in symbol:
        return Axis.PAST
    if "channel" in symbol or (rank == 4 and axis == 1 and "mask" not in name):
        return Axis.CHANNEL
    if re.search("height|width", symbol) or (rank == 4 and "mask" not in name):
        return Axis.SPATIAL
    return Axis.SAMPLE if re.search("input_values|audio|wave", name) and axis == rank - 1 else Axis.SEQUENCE


class InputGenerator:
    """Generates the inputs of one run. `symbol_sizes` holds the named dimensions that are already fixed."""

    def __init__(
        self, model: Model, sizes: Sizes, symbol_sizes: Mapping[str, int], seed: tuple[int, ...]
    ) -> None:
        self._model, self._sizes, self._symbol_sizes = model, sizes, dict(symbol_sizes)
        self._random = np.random.default_rng([each % 2**64 for each in seed])

    def generate_input(
        self, declaration: Declaration, distribution: int, has_feedback: bool
    ) -> tuple[Array, str]:
        """The values and their description. A cache that no output feeds gets a past of its own."""
        name, dtype = declaration.name, declaration.dtype
        if dtype is None or dtype.kind == "O" or declaration.dimensions is None:
            reason = (
                "its rank is not declared" if dtype and dtype.kind != "O" else "it is not a numeric tensor"
            )
            raise UserError(f"cannot generate the input {name!r}, as {reason}; supply it with --inputs")
        shape = [
            self._get_size(declaration, axis, has_feedback) for axis in range(len(declaration.dimensions))
        ]
        if math.prod(shape) > MAX_INPUT_ELEMENTS:
            raise UserError(
                f"the input {name!r} would be {shape}, past the limit of {MAX_INPUT_ELEMENTS:,} elements"
            )
        values, description = self._generate_values(declaration, shape, dtype, distribution)
        return np.broadcast_to(values, shape).astype(dtype), description

    def _get_size(self, declaration: Declaration, axis: int, has_feedback: bool) -> int:
        assert declaration.dimensions is not None
        if isinstance(symbol := declaration.dimensions[axis], int):
            return symbol
        sizes, role = self._sizes, classify_axis(declaration, axis)
        if role == Axis.TOTAL and sizes.past:  # exporters also give a mask the symbol of the new tokens
            return sizes.past + sizes.sequence
        is_photo = re.search("pixel|image", declaration.name.lower()) is not None
        size = {
            Axis.BATCH: sizes.batch,
            Axis.PAST: sizes.past
            or (0 if has_feedback or "encoder" not in declaration.name else Sizes.sequence),
            Axis.HEAD: sizes.head,
            Axis.CHANNEL: 3,
            Axis.SPATIAL: ((64, 96), (224, 160))[is_photo][sizes.is_second_shape],
            Axis.SAMPLE: (4000, 5120)[sizes.is_second_shape],
        }.get(role, sizes.sequence)
        return self._symbol_sizes.setdefault(symbol, size) if symbol else size

    def _generate_values(
        self, declaration: Declaration, shape: list[int], dtype: DType, distribution: int
    ) -> tuple[Array | int, str]:
        name, size, past = declaration.name.lower(), math.prod(shape), self._sizes.past
        if not size:
            return 0, "an empty past" if is_cache(declaration) else "empty"
        if "mask" in name:
            mask = np.ones(shape)
            if "attention" in name and len(shape) == 2 and self._sizes.is_second_shape:
                mask[1:, shape[1] - shape[1] // 3 :] = 0  # padding, as in a real batch
            return mask, "ones"
        if dtype == BOOL and size == 1:
            return (1, "true") if past and "cache" in name else (0, "false")
        if is_float(dtype) or "float" in dtype.name:
            if distribution:
                low, high = _UNIFORM_RANGES[distribution - 1]
                return self._random.uniform(low, high, shape), f"random, uniform from {low} to {high}"
            if size == 1 or ("scale" in name and size <= 4):
                return 1, "1"
            return self._random.normal(0, 0.25, shape), "random, normal with σ = 0.25"
        if re.search("type_id|segment", name):
            return 0, "zeros"
        if "position" in name and shape:
            return past + np.arange(shape[-1]), f"positions from {past}"
        if re.search("len(gth)?s?$|^seqlens_k$", name):
            length = past * ("past" in name or "total" in name or "seqlens" in name)
            length += self._sizes.sequence * ("past" not in name) - ("seqlens" in name)
            return length, f"the length {length}"
        if re.fullmatch("sr|sampl(e|ing)_rate", name):
            return 16000, "16000"
        row_count = find_table_size(self._model, self._model.input_keys[declaration.name])
        if row_count is None and size == 1:
            return 1, "1"
        default_bound = _DEFAULT_VOCABULARY_SIZE if re.search("ids|token", name) or dtype.itemsize == 1 else 2
        bound = 2 if dtype == BOOL else min(row_count or default_bound, 2 ** (8 * dtype.itemsize - 1))
        description = f"random {'ids' if row_count else 'integers'} below {bound}"
        return self._random.integers(bound > 2, bound, shape), description


def find_table_size(model: Model, key: str) -> int | None:
    """The row count of the smallest embedding table that the tensor `key` indexes."""
    row_counts: list[int] = []
    pending = [key]
    while pending:
        key = pending.pop()
        for node in (consumer.node for consumer in model.consumers.get(key, ())):
            table = model.weights.get(node.inputs[0]) if node.inputs[1:2] == (key,) else None
            if node.op in _VALUE_PRESERVING_OPERATORS and node.inputs[0] == key:
                pending.append(node.outputs[0])
            elif node.op in ("Gather", "GatherBlockQuantized") and table and not node.attributes.get("axis"):
                row_counts += table.shape[:1]
    return min(row_counts, default=None) or None
