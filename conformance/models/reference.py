"""The reference results of a model's runs, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from conformance.core.dtypes import DType, get_dtype_name
from conformance.models.distances import Distance, measure_distance
from conformance.models.runs import Run
from conformance.models.steps import Step
from conformance.models.tensors import Tensor


@dataclass(frozen=True)
class ExpectedTensor:
    tensor: Tensor  # float32 if `dtype` is float16
    dtype: DType  # the model's type
    has_float16_range: bool  # it is float16, or a cast of float16
    noise_floor: Distance
    int8_noise_floor: Distance | None = None  # for a target that quantises the inputs of MatMulNBits

    def __str__(self) -> str:
        return f"{get_dtype_name(self.dtype)}{list(self.tensor.shape)}"

    def measure_distance(self, actual: Tensor | None) -> Distance:
        return measure_distance(
            actual and actual.read(), self.tensor.read(), self.dtype, self.has_float16_range
        )


@dataclass
class ReferenceRun:
    run: Run
    outputs: Mapping[str, ExpectedTensor] = field(default_factory=dict)  # by key
    unchecked_reasons: list[str] = field(default_factory=list)  # why an output has no finite reference
    magnitudes: dict[str, float] = field(
        default_factory=dict
    )  # of each float tensor that a node writes, by key
    float16_keys: set[str] = field(default_factory=set)
    peak_keys: set[str] = field(default_factory=set)  # float16 tensors that are larger than their inputs
    noise_floors: dict[str, float] = field(default_factory=dict)  # L2 estimates for data-dependent tensors
    overflow_indices: list[int] = field(
        default_factory=list
    )  # nodes that exceed float16's range from within it
    repeated_scatter_indices: list[int] = field(default_factory=list)  # scatter nodes with repeated indices
    is_discontinuous: bool = False  # whether a node rounds, compares or selects by computed floats
    steps: list[Step] = field(default_factory=list)  # without content
    sampled_steps: list[Step] = field(default_factory=list)  # with content
    seconds: float = 0.0


@dataclass(frozen=True)
class SkippedRun:
    label: str
    reason: str
