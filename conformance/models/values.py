"""The values of one tensor during an interpretation of a model, and the base class of perturbations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.dtypes import FLOAT16, Array, DType
from conformance.models.cpu_kernels import get_dtype, promote_array
from conformance.models.graph import ModelNode
from conformance.models.tensors import Origin, Tensor

FLOAT16_MAX = 65504.0
_FLOAT16_OVERFLOW = 65520.0  # the smallest magnitude that rounds to infinity


@dataclass(eq=False, slots=True)
class Value:
    """`arrays` holds the reference, then the result under each perturbation, or None where that has none."""

    arrays: list[Any]
    dtype: DType  # the model's type; the arrays of a float16 tensor are float32
    origin: Origin
    weight: Tensor | None = None
    magnitude: float = 0.0  # the reference's largest finite absolute value; 0 for large weights and integers
    is_finite: bool = True

    def __post_init__(self) -> None:
        array = self.arrays[0]
        if (self.weight is None or self.weight.is_small) and self.dtype.kind == "f" and array.size:
            self.magnitude = max(float(array.max()), -float(array.min()))
            if not math.isfinite(self.magnitude):
                self.is_finite = False
                self.magnitude = float(np.abs(array).max(initial=0, where=np.isfinite(array)))

    @property
    def overflows(self) -> bool:
        return self.magnitude >= _FLOAT16_OVERFLOW and self.dtype == FLOAT16

    def to_model_array(self, index: int = 0) -> Any:
        """`arrays[index]` in the model's type."""
        array = self.arrays[index]
        with np.errstate(over="ignore"):
            return array.astype(FLOAT16) if self.dtype == FLOAT16 and array is not None else array


def make_value(array: Any, origin: Origin, array_count: int, weight: Tensor | None = None) -> Value:
    """A value that no perturbation changes."""
    return Value([promote_array(array)] * array_count, get_dtype(array), origin, weight)


class Perturbation:
    """A change to some nodes' inputs or outputs, whose effect is computed beside the reference."""

    def perturb_inputs(self, node: ModelNode, arrays: list[Any], values: Sequence[Value]) -> list[Any]:
        """Returns `arrays` itself if they are unchanged. `values` holds their references."""
        return arrays

    def perturb_output(self, node: ModelNode, inputs: Sequence[Any], array: Array, value: Value) -> Array:
        """Called for float outputs. It must not modify `array`."""
        return array
