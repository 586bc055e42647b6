"""Matrix products and convolutions of quantized tensors."""

from typing import Any

import numpy as np

from onnx_wgsl.dtypes import INT32
from onnx_wgsl.kernels.contraction import matmul
from onnx_wgsl.ops.convolution import Conv
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, apply


def _align_to_axis(parameter: Tensor, after: int) -> Tensor:
    """Reshapes a vector to broadcast along the axis that is followed by `after` axes."""
    if parameter.size == 1:
        return parameter.reshape()
    return parameter.reshape(parameter.size, *[1] * after) if parameter.ndim == 1 else parameter


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None, after: int = 0) -> Tensor:
    x = x.reinterpret(INT32)
    return (
        x if zero_point is None else x - _align_to_axis(zero_point, after).reinterpret(INT32).expand(x.shape)
    )


def _requantize(sums: Tensor, left: Tensor, right: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    limits, factor = np.iinfo(zero_point.dtype), left.widen() * right / _align_to_axis(scale, 1)
    zero = _align_to_axis(zero_point, 1).reinterpret(INT32)
    return apply(
        "requantize_sum", sums, factor, zero, alpha=limits.min, beta=limits.max, stored_dtype=zero_point.dtype
    )


@operator()
def MatMulInteger(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return matmul(_subtract_zero_point(a, a_zero, 1), _subtract_zero_point(b, b_zero))


@operator()
def QLinearMatMul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    return _requantize(
        MatMulInteger(a, b, a_zero, b_zero),
        _align_to_axis(a_scale, 1),
        _align_to_axis(b_scale, 0),
        scale,
        zero,
    )


@operator()
def ConvInteger(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return Conv(_subtract_zero_point(x, x_zero), _subtract_zero_point(w, w_zero, w.ndim - 1), **attributes)


@operator()
def QLinearConv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = Conv(
        _subtract_zero_point(x, x_zero), _subtract_zero_point(w, w_zero, w.ndim - 1), bias, **attributes
    )
    return _requantize(sums, x_scale.reshape(), _align_to_axis(w_scale, x.ndim - 2), scale, zero)
