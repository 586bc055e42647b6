"""Convolutions, as contractions over views of their windows."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_wgsl.dtypes import FLOAT32, DType
from onnx_wgsl.errors import InvalidInput, Unsupported
from onnx_wgsl.kernels.contraction import contract
from onnx_wgsl.kernels.windows import Axis, compute_transposed_axes, compute_window_axes
from onnx_wgsl.launch import launch_kernel
from onnx_wgsl.layout import encode_walk
from onnx_wgsl.ops.slicing import Pad
from onnx_wgsl.registry import operator
from onnx_wgsl.tensor import Tensor, read_ints

MAX_PRODUCT_BYTES = 128 << 20  # ConvTranspose computes larger intermediate products in chunks
_MAX_OVERLAPS = 60_000  # within lavapipe's loop iteration limit


@operator()
def Conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window_attributes: Any,
) -> Tensor:
    _check_shapes(x, w, bias, group, kernel_shape, transposed=False)
    axes = compute_window_axes(x.shape[2:], w.shape[2:], **window_attributes)
    rank, batch, channels, maps = len(axes), x.shape[0], w.shape[1], w.shape[0] // group
    dimensions, ones = [axis.windows for axis in axes], [1] * rank
    pads = [0, 0, *(axis.before for axis in axes), 0, 0, *(axis.after for axis in axes)]
    x = Pad(x, pads) if any(pads) else x
    image, channel, *steps = x.strides
    windows = x.view(
        (batch, group, 1, *dimensions, channels, *w.shape[2:]),
        (
            *(image, channel * channels, 0),
            *(step * axis.stride for step, axis in zip(steps, axes)),
            channel,
            *(step * axis.dilation for step, axis in zip(steps, axes)),
        ),
    )
    filters = w.reshape(group, maps, *ones, *w.shape[1:])
    y = contract(filters, windows, 1 + rank, bias and bias.reshape(group, maps, *ones), x.dtype)
    return y.reshape(batch, group * maps, *dimensions)


@operator()
def ConvTranspose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window_attributes: Any,
) -> Tensor:
    _check_shapes(x, w, bias, group, kernel_shape, transposed=True)
    axes = compute_transposed_axes(x.shape[2:], w.shape[2:], **window_attributes)
    rank, batch, channels, maps = len(axes), x.shape[0], w.shape[0] // group, w.shape[1]
    dimensions, ones = [axis.dimension for axis in axes], [1] * rank
    images = x.reshape(batch, group, channels, 1, *ones, *x.shape[2:]).move_axis(2, -1)
    filters = w.reshape(group, channels, *w.shape[1:], *ones).move_axis(1, -1)
    bias = bias and bias.reshape(group, maps, *ones)

    def convolve_maps(selected: slice) -> Tensor:
        # [batch, group, maps, *kernel, *windows]
        y = contract(filters[:, selected], images, 1, dtype=FLOAT32)
        for done, axis in enumerate(axes[:-1]):
            y = _overlap_add(y, done - rank, axis, None, FLOAT32)
        return _overlap_add(y, -1, axes[-1], bias and bias[:, selected], x.dtype)

    bytes_per_map = (
        4 * batch * group * math.prod(max(axis.kernel * axis.windows, axis.dimension) for axis in axes)
    )
    step = max(MAX_PRODUCT_BYTES // max(bytes_per_map, 1), 1)
    if maps <= step:
        y = convolve_maps(slice(None))
    else:
        y = Tensor.empty((batch, group, maps, *dimensions), x.dtype)
        for start in range(0, maps, step):
            y[:, :, start : start + step] = convolve_maps(slice(start, start + step))
    return y.reshape(batch, group * maps, *dimensions)


def _overlap_add(source: Tensor, position: int, axis: Axis, bias: Tensor | None, dtype: DType) -> Tensor:
    """Sums the taps in axis 3 and the windows in the negative axis `position` into the latter axis."""
    if min(axis.windows, axis.span // axis.stride) > _MAX_OVERLAPS:
        raise Unsupported(f"more than {_MAX_OVERLAPS:,} windows overlap")
    shape, strides = list(source.shape), list(source.strides)
    steps = strides[position], strides.pop(3)
    del shape[3]
    shape[position], strides[position] = axis.dimension, 0
    result, first_elements = Tensor.empty(shape, dtype), source.view(shape, strides)
    launch_kernel(
        "overlap_add",
        threads=result.size,
        has_bias=bias is not None,
        inner=result.strides[position],
        span=axis.span,
        steps=steps,
        walks=[encode_walk(first_elements, (bias or first_elements).expand(result.shape))],
        result=result,
        source=source.storage,
        bias=(bias or source).storage,
        **axis._asdict(),
    )
    return result


def _check_shapes(
    x: Tensor, w: Tensor, bias: Tensor | None, group: int, kernel_shape: Sequence[int], *, transposed: bool
) -> None:
    mismatch = f"weights {list(w.shape)} in {group} group(s) do not fit"
    if x.ndim < 3 or w.ndim != x.ndim or group < 1 or w.shape[0] % group:
        raise InvalidInput(f"{mismatch} the input {list(x.shape)}")
    channels, maps = (w.shape[0], w.shape[1] * group)[:: 1 if transposed else -1]
    if x.shape[1] != channels:
        raise InvalidInput(f"{mismatch} the input's {x.shape[1]} channels")
    if bias is not None and bias.shape != (maps,):
        raise InvalidInput(f"{mismatch} the bias {list(bias.shape)}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidInput(f"{mismatch} kernel_shape {list(kernel_shape)}")


@operator()
def Col2Im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **window_attributes: Any) -> Tensor:
    kernel = read_ints(block_shape)
    axes = compute_window_axes(read_ints(image_shape), kernel, **window_attributes)
    channels = x.shape[1] // math.prod(kernel)
    y = x.reshape(x.shape[0], 1, channels, *kernel, *(axis.windows for axis in axes))
    for position, axis in enumerate(axes, -len(axes)):
        y = _overlap_add(y, position, axis, None, x.dtype if position == -1 else FLOAT32)
    return y[:, 0]
