"""Pooling over sliding windows, and its inverse."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_wgsl.dtypes import INT64
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.windows import Axis, compute_transposed_axes, compute_window_axes
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.ops.scattering import ScatterElements
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints

MAX_TAPS = 30_000  # within lavapipe's loop iteration limit
_UNIT_AXIS = Axis(dimension=1, kernel=1, stride=1, dilation=1, before=0, after=0, windows=1)


def _pool(
    entry: str, x: Tensor, kernel_shape: Sequence[int], window_attributes: dict[str, Any], **params: float
) -> tuple[Tensor, Tensor]:
    """Returns the result and the indices, which only the `indexed_maximum` entry point writes."""
    axes = compute_window_axes(x.shape[2:], kernel_shape, **window_attributes)
    if len(axes) > 3 or math.prod(kernel_shape) > MAX_TAPS:
        raise Unsupported(f"windows of more than 3 axes or {MAX_TAPS:,} elements are not implemented")
    shape = (*x.shape[:2], *(axis.windows for axis in axes))
    result, indices = Tensor.empty(shape, x.dtype), Tensor.empty(shape, INT64)
    columns: dict[str, Any] = dict(zip(Axis._fields, zip(*[_UNIT_AXIS] * (3 - len(axes)), *axes)))
    columns |= {"storage_order": 0, "count_include_pad": 0, "power": 0, **params}
    launch_kernel(
        f"pool.{entry}",
        {"T": x.dtype},
        threads=result.size,
        result=result,
        images=x,
        indices=indices,
        **columns,
    )
    return result, indices


@operator()
def MaxPool(
    x: Tensor, *, kernel_shape: Sequence[int], outputs: int, storage_order: int = 0, **window_attributes: Any
) -> tuple[Tensor, Tensor]:
    entry = "indexed_maximum" if outputs > 1 else "maximum"
    return _pool(entry, x, kernel_shape, window_attributes, storage_order=storage_order)


@operator()
def AveragePool(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **window_attributes: Any
) -> Tensor:
    return _pool("average", x, kernel_shape, window_attributes, count_include_pad=count_include_pad)[0]


@operator()
def LpPool(x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **window_attributes: Any) -> Tensor:
    return _pool("norm", x, kernel_shape, window_attributes, power=p)[0]


@operator()
def MaxUnpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    **window_attributes: Any,
) -> Tensor:
    if indices.shape != x.shape:
        raise InvalidInput(f"indices of shape {list(indices.shape)} do not match the input's {list(x.shape)}")
    dimensions = [
        axis.dimension for axis in compute_transposed_axes(x.shape[2:], kernel_shape, **window_attributes)
    ]
    shape = read_ints(output_shape) if output_shape else [*x.shape[:2], *dimensions]
    zeros = Tensor.full([math.prod(shape)], 0, x.dtype)
    return ScatterElements(zeros, indices.reshape(x.size), x.reshape(x.size)).reshape(*shape)
