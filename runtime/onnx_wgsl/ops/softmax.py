"""Softmax, LogSoftmax and Hardmax."""

import math

from onnx_wgsl.dtypes import INT64
from onnx_wgsl.kernels.reduce import softmax
from onnx_wgsl.kernels.sort import find_extreme_index
from onnx_wgsl.layout import normalize_axis
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply


def _get_row_axes(x: Tensor, axis: int | None, opset: int) -> list[int]:
    """Before opset 13, a row spans all axes from `axis` on."""
    if opset >= 13:
        return [normalize_axis(-1 if axis is None else axis, x.ndim)]
    return list(range(normalize_axis(1 if axis is None else axis, x.ndim), x.ndim))


@operator()
def Softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return softmax(x, _get_row_axes(x, axis, opset))


@operator()
def LogSoftmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return softmax(x, _get_row_axes(x, axis, opset), logarithm=True)


@operator()
def Hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _get_row_axes(x, axis, opset)
    if x.size == 0:
        return x
    row = [dimension if i in axes else 1 for i, dimension in enumerate(x.shape)]
    positions = Tensor.arange(math.prod(row), INT64).reshape(*row)
    return apply("equal", positions, find_extreme_index(x, axes, largest=True), dtype=x.dtype)
