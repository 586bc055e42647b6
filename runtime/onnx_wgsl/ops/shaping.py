"""Constants, shapes, and operators that return a view of their input."""

import math
from collections.abc import Sequence

from onnx_wgsl.dtypes import FLOAT32, INT64
from onnx_wgsl.errors import InvalidInput
from onnx_wgsl.layout import broadcast_shapes, normalize_axes, normalize_axis
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints


def read_distinct_axes(axes: Tensor | Sequence[int] | None, rank: int) -> list[int]:
    """None selects all axes."""
    normalized = normalize_axes(range(rank) if axes is None else read_ints(axes), rank)
    if len(set(normalized)) < len(normalized):
        raise InvalidInput(f"axes {normalized} name an axis twice")
    return normalized


def read_dimensions(shape: Tensor | Sequence[int]) -> list[int]:
    dimensions = read_ints(shape)
    if min(dimensions, default=0) < 0:
        raise InvalidInput(f"{dimensions} has a negative size")
    return dimensions


@operator()
def Constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    plain = (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)
    provided = [Tensor.from_host(numbers, dtype) for numbers, dtype in plain if numbers is not None]
    if len(provided) + (value is not None) != 1:
        raise InvalidInput("exactly one value attribute must be given")
    return value or provided[0]


@operator()
def ConstantOfShape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (value or Tensor.from_host(0, FLOAT32)).reshape().expand(read_dimensions(shape))


@operator()
def Identity(x: Tensor) -> Tensor:
    return x


@operator()
def Shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Tensor.from_host(x.shape[start:end], INT64)


@operator()
def Size(x: Tensor) -> Tensor:
    return Tensor.from_host(x.size, INT64)


@operator()
def Reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    dimensions = read_ints(shape)
    if dimensions.count(-1) > 1 or (not allowzero and 0 in dimensions[x.ndim :]):
        raise InvalidInput(f"cannot reshape {list(x.shape)} to {dimensions}")
    return x.reshape(
        *(dimension if dimension or allowzero else x.shape[axis] for axis, dimension in enumerate(dimensions))
    )


@operator()
def Flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator()
def Squeeze(x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Tensor:
    ones = [axis for axis, dimension in enumerate(x.shape) if dimension == 1]
    dropped = ones if axes is None else normalize_axes(read_ints(axes), x.ndim)
    if not set(dropped) <= set(ones):
        raise InvalidInput(f"cannot squeeze axes {dropped} of {list(x.shape)}")
    return x.reshape(*(dimension for axis, dimension in enumerate(x.shape) if axis not in dropped))


@operator()
def Unsqueeze(x: Tensor, axes: Tensor | Sequence[int]) -> Tensor:
    added, dimensions = read_ints(axes), list(x.shape)
    for axis in sorted(read_distinct_axes(added, x.ndim + len(added))):
        dimensions.insert(axis, 1)
    return x.reshape(*dimensions)


@operator()
def Transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(*(reversed(range(x.ndim)) if perm is None else perm))


@operator()
def Expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(broadcast_shapes(x.shape, read_dimensions(shape)))
